"""What became of each input: one log line apiece, the summary that adds them up, and the exit code."""

import shlex
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import get_args

from republisher_job.contract.decision import Republish
from republisher_job.errors import CannotRunError, RunFailedError
from republisher_job.log import format_line, log, write_lines
from republisher_job.run.triage import ACKED_OUTCOMES, InputOutcome, InputPlan, InputResult
from republisher_job.settings import ALL_REPEATS

ENDINGS = {
    "idle": "Nothing new arrived.",
    "end_of_files": "Reached the end of the files.",
    "spare_task": "Task 0 does this run alone.",
    "no_answer": "Pub/Sub did not answer the last pulls; work may remain, so run again.",
    "no_match": "No input matched the filters; work may remain, so check them.",
    "not_found": "An input that --only names was not found; work may remain, so check the ids.",
    "no_records": "The files hold no messages; check that the export finished.",
    "held_back": (
        "Inputs with an ordering key were left, which holds back later ones; work may remain. "
        "If the subscription has no message ordering, add --ignore-ordering."
    ),
    "inputs_left": "Some inputs were not replayed; work may remain, so read their log lines.",
    "max_inputs": "Reached the maximum number of inputs; work may remain.",
    "timeout": "Stopped before the task timeout; work may remain, so run again.",
    "signal": "Stopped by a signal; work may remain, so run again.",
    "malformed": "Stopped on malformed inputs; work may remain.",
    "error": "Stopped on an error; work may remain.",
}
_DONE = ("idle", "end_of_files", "spare_task")
_OUTCOMES = get_args(InputOutcome)
_TOTALS = ("kept", "dropped", "already_sent", "withheld", "published", "would_reject")
_NOT_REPLAYED = ("malformed", "held", "repeat", "still_malformed", "released", "would_reject", "withheld")
MAX_MODES = 20  # a mode comes from outside, and the summary must stay one log entry
MAX_IDS_IN_A_COMMAND = 20
SHOWN_OUTPUTS = 100
SHOWN_CHARACTERS = 30_000  # even when escaped, within Cloud Logging's 256 KB an entry


@dataclass(slots=True)
class ModeCount:
    mode: str
    topic: str
    inputs: int = 0
    kept: int = 0


class RunReport:
    def __init__(self, show_outputs: bool = False) -> None:
        self._counts: Counter[str] = Counter()
        self._first_taken_at = 0.0
        self._has_outputs_to_show = show_outputs
        self.modes: dict[tuple[str, str], ModeCount] = {}
        self.working_seconds = 0.0  # from the first input taken to the last one finished
        self.highest_attempt = 0  # among the inputs that stay in the subscription
        self.repeats: list[str] = []  # their ids
        self.new_contacts = 0  # those of the repeats that were not sent before
        self.has_dispute = False

    def took(self, count: int) -> None:
        self._counts["taken"] += count
        if count and not self._first_taken_at:
            self._first_taken_at = time.monotonic()

    def published(self, contacts: int) -> None:
        self._counts["published"] += contacts

    def finished(self, plans: Iterable[InputPlan]) -> None:
        """Count these inputs, and log a line for each."""
        lines = []
        for plan in plans:
            self.count(plan)
            lines.append(_input_line(plan))
            decision = plan.input.decision
            if self._has_outputs_to_show and plan.result.would_be and isinstance(decision, Republish):
                self._has_outputs_to_show = False
                _log_outputs(plan.input.id, decision)
        if lines:
            write_lines("input", lines)

    def count(self, plan: InputPlan) -> None:
        taken, result = plan.input, plan.result
        self.working_seconds = time.monotonic() - self._first_taken_at
        self._counts[result.outcome] += 1
        self._counts["would_reject"] += result.would_be == "malformed"
        self._counts["withheld"] += result.withheld
        self.has_dispute |= taken.dispute is not None
        if result.outcome == "repeat":
            self.repeats.append(taken.id)
            self.new_contacts += result.new_contacts
        if result.outcome not in ACKED_OUTCOMES:
            self.highest_attempt = max(self.highest_attempt, taken.delivery_attempt)
        if result.outcome != "released":
            self._count_contacts(taken.message.attributes.get("mode", ""), result)

    def counts(self) -> dict[str, int]:
        return {name: self._counts[name] for name in ("taken", *_OUTCOMES, *_TOTALS)}

    def describe(self) -> str:
        counts = self._counts
        inputs = f"{counts['taken']:,} taken"
        if outcomes := [f"{counts[name]:,} {name}" for name in _OUTCOMES if counts[name]]:
            inputs += f" ({', '.join(outcomes).replace('_', ' ')})"
        if counts["would_reject"]:
            inputs += f"; {counts['would_reject']:,} would go to the errors topic"
        contacts = f"{counts['kept']:,} kept, {counts['dropped']:,} dropped as failed"
        if counts["already_sent"]:
            contacts += f", {counts['already_sent']:,} already sent"
        if counts["withheld"]:
            contacts += f", {counts['withheld']:,} withheld"
        return f"Inputs: {inputs}. Contacts: {contacts}, {counts['published']:,} published."

    def _count_contacts(self, mode: str, result: InputResult) -> None:
        self._counts["kept"] += result.kept
        self._counts["dropped"] += result.dropped
        self._counts["already_sent"] += result.already_sent
        if result.kept:
            key = mode, result.topic
            if key not in self.modes and len(self.modes) >= MAX_MODES:
                key = "(other)", result.topic
            mode_count = self.modes.setdefault(key, ModeCount(*key))
            mode_count.inputs += 1
            mode_count.kept += result.kept


def _input_line(plan: InputPlan) -> str:
    taken, result = plan.input, plan.result
    said = f"previewed, would be {result.would_be}" if result.would_be else result.outcome
    text = f"Input {taken.id} {said}: {result.kept} kept, {result.dropped} dropped"
    if result.already_sent:
        text += f", {result.already_sent} already sent"
    details = {
        "would_be": result.would_be,
        "already_sent": result.already_sent,
        "topic": result.topic,
        "reason": result.reason,
        "delivery_attempt": taken.delivery_attempt,
    }
    return format_line(
        "ERROR" if result.reason else "WARNING" if result.outcome == "released" else "INFO",
        "input",
        f"{text}; {result.reason}" if result.reason else text,
        message_id=taken.id,
        outcome=result.outcome,
        kept=result.kept,
        dropped=result.dropped,
        **{name: value for name, value in details.items() if value},
    )


def _log_outputs(input_id: str, decision: Republish) -> None:
    """Log one input's outputs. Each body is text, since Cloud Logging would round its numbers."""
    for number, (data, attributes) in enumerate(islice(decision.outputs(), SHOWN_OUTPUTS), 1):
        body = data.decode()
        if len(body) > SHOWN_CHARACTERS:
            body = f"{body[:SHOWN_CHARACTERS]}... (cut short)"
        text = f"Output {number} of {len(decision.positions):,}: {body}"
        log("INFO", "output", text, message_id=input_id, topic=decision.topic, attributes=attributes)


def log_repeat_commands(report: RunReport, command: Sequence[str], can_find_again: bool) -> None:
    """Give the commands that settle the run's repeats, and that leave every other input alone."""
    if not (ids := report.repeats):
        return
    names = [ALL_REPEATS] if can_find_again and len(ids) > MAX_IDS_IN_A_COMMAND else dict.fromkeys(ids)
    selected = shlex.join([*command, *(f"--only={name}" for name in names)])
    choices = {
        "send": "If they failed a second time, send them again",
        "discard": "If they are copies, discard them",
    }
    if (new := report.new_contacts) and can_find_again:
        choices["send-new"] = f"To send only their contacts that were not sent before ({new:,})"
    for choice, advice in choices.items():
        line = f"{selected} --repeats={choice}"
        log("WARNING", "repeats", f"Repeats kept: {len(ids):,}. {advice}: {line}", command=line)


def summarise(ending: str, error: Exception | None, report: RunReport, ledger_is_new: bool = False) -> int:
    """Log the summary, and return the exit code."""
    if isinstance(error, RunFailedError | CannotRunError):
        log("ERROR", "error", str(error))
    if report.highest_attempt:
        log(
            "WARNING",
            "attempts",
            f"Inputs left in the subscription have used up to {report.highest_attempt} delivery attempts, and"
            " each run adds one. At the subscription's limit they move to its dead-letter topic.",
            delivery_attempt=report.highest_attempt,
        )
    counts, modes = report.counts(), [report.modes[key] for key in sorted(report.modes)]
    ending, code = _verdict(ending, error, counts)
    sentences = [report.describe()]
    sentences += [f"Mode {each.mode or '(none)'} to {each.topic}: {each.kept:,}." for each in modes]
    if ledger_is_new:
        sentences.append("The ledger was new.")
    log(
        "ERROR" if code else "INFO" if ending in _DONE else "WARNING",
        "summary",
        " ".join([*sentences, ENDINGS[ending]]),
        ended_by=ending,
        work_may_remain=ending not in _DONE,
        working_seconds=round(report.working_seconds, 3),
        **counts,
        by_mode_and_topic=modes,
    )
    if error and not isinstance(error, RunFailedError | CannotRunError):
        raise error  # a fault in this program, so show where
    return code


def _verdict(ending: str, error: Exception | None, counts: dict[str, int]) -> tuple[str, int]:
    """Give the ending, which says "done" only if the counts agree, and the exit code.

    That is 0 if all that was asked is done, 2 if the run could not start and changed nothing, or else 1.
    """
    if isinstance(error, CannotRunError):
        return ending, 1 if counts["published"] or any(counts[name] for name in ACKED_OUTCOMES) else 2
    if ending in _DONE and counts["taken"] and counts["filtered"] == counts["taken"]:
        return "no_match", 1
    if any(counts[name] for name in _NOT_REPLAYED):
        return "inputs_left" if ending in _DONE else ending, 1
    return ending, 0 if ending in (*_DONE, "max_inputs") else 1
