"""What became of each input: one log line apiece, and the counts that the summary adds up."""

import threading
import time
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice
from typing import get_args

from republisher_job.contract.decision import Republish
from republisher_job.log import format_line, log, write_lines
from republisher_job.run.triage import ACKED_OUTCOMES, InputOutcome, InputResult, JobInput

_TOTALS = ("kept", "dropped", "already_sent", "published", "warned", "would_reject")
MAX_MODES = 20  # a mode comes from outside, and the summary must stay one log entry
SHOWN_OUTPUTS = 100
SHOWN_CHARACTERS = 30_000  # even when escaped, within Cloud Logging's 256 KB an entry


@dataclass(slots=True)
class ModeCount:
    mode: str
    topic: str
    inputs: int = 0
    kept: int = 0


class RunReport:
    """Any thread may use it."""

    def __init__(self, show_outputs: bool = False) -> None:
        self._lock = threading.RLock()
        self._counts: Counter[str] = Counter()
        self._modes: dict[tuple[str, str], ModeCount] = {}
        self._first = self._last = 0.0
        self._has_outputs_to_show = show_outputs
        self.highest_attempt = 0  # among the inputs that stay in the subscription
        self.has_wrong_schema = False  # a dry run met an input at which a real run stops

    def took(self, count: int) -> None:
        with self._lock:
            self._counts["taken"] += count
            if count and not self._first:
                self._first = time.monotonic()

    def published(self, count: int) -> None:
        with self._lock:
            self._counts["published"] += count

    def finished(self, results: Iterable[tuple[JobInput, InputResult]]) -> None:
        """Count these inputs, and log a line for each."""
        lines = []
        with self._lock:
            for taken, result in results:
                self.count(taken, result)
                lines.append(_input_line(taken, result))
                if self._has_outputs_to_show and result.would_be and isinstance(taken.decision, Republish):
                    self._has_outputs_to_show = False
                    log_outputs(taken.id, taken.decision)
            if lines:
                write_lines("input", lines)

    def count(self, taken: JobInput, result: InputResult) -> None:
        with self._lock:
            self._last = time.monotonic()
            self._counts[result.outcome] += 1
            self._counts["warned"] += bool(result.warnings)
            self._counts["would_reject"] += result.would_be == "malformed"
            self.has_wrong_schema |= result.would_be == "released"
            if result.outcome not in ACKED_OUTCOMES:
                self.highest_attempt = max(self.highest_attempt, taken.delivery_attempt)
            if result.outcome != "released":
                self._count_contacts(taken.message.attributes.get("mode", ""), result)

    def counts(self) -> dict[str, int]:
        with self._lock:
            return {name: self._counts[name] for name in ("taken", *get_args(InputOutcome), *_TOTALS)}

    def by_mode_and_topic(self) -> list[ModeCount]:
        with self._lock:
            return [replace(self._modes[key]) for key in sorted(self._modes)]

    def describe(self) -> str:
        counts = self.counts()
        inputs = f"{counts['taken']:,} taken"
        outcomes = [f"{counts[name]:,} {name}" for name in get_args(InputOutcome) if counts[name]]
        if outcomes:
            inputs += f" ({', '.join(outcomes).replace('_', ' ')})"
        if counts["warned"]:
            inputs += f"; {counts['warned']:,} had warnings"
        if counts["would_reject"]:
            inputs += f"; {counts['would_reject']:,} would go to the errors topic"
        contacts = f"{counts['kept']:,} kept, {counts['dropped']:,} dropped as failed"
        if counts["already_sent"]:
            contacts += f", {counts['already_sent']:,} already sent"
        return f"Inputs: {inputs}. Contacts: {contacts}, {counts['published']:,} published."

    def working_seconds(self) -> float:
        return round(max(0.0, self._last - self._first), 3)

    def _count_contacts(self, mode: str, result: InputResult) -> None:
        self._counts["kept"] += result.kept
        self._counts["dropped"] += result.dropped
        self._counts["already_sent"] += result.already_sent
        if result.kept:
            key = mode, result.topic
            if key not in self._modes and len(self._modes) >= MAX_MODES and mode != "bulk":
                key = "(other)", result.topic
            mode_count = self._modes.setdefault(key, ModeCount(*key))
            mode_count.inputs += 1
            mode_count.kept += result.kept


def _input_line(taken: JobInput, result: InputResult) -> str:
    said = f"previewed, would be {result.would_be}" if result.would_be else result.outcome
    text = f"Input {taken.id} {said}: {result.kept} kept, {result.dropped} dropped"
    if result.already_sent:
        text += f", {result.already_sent} already sent"
    notes = [note for note in (result.reason, *result.warnings) if note]
    details = {
        "would_be": result.would_be,
        "already_sent": result.already_sent,
        "topic": result.topic,
        "reason": result.reason,
        "warnings": result.warnings,
        "delivery_attempt": taken.delivery_attempt,
    }
    return format_line(
        "ERROR" if result.reason else "WARNING" if notes or result.outcome == "released" else "INFO",
        "input",
        "; ".join([text, *notes]),
        message_id=taken.id,
        outcome=result.outcome,
        kept=result.kept,
        dropped=result.dropped,
        **{name: value for name, value in details.items() if value},
    )


def log_outputs(input_id: str, decision: Republish) -> None:
    """Log one input's outputs. Each body is text, since Cloud Logging would round its numbers."""
    for number, (data, attributes) in enumerate(islice(decision.outputs(), SHOWN_OUTPUTS), 1):
        body = data.decode()
        if len(body) > SHOWN_CHARACTERS:
            body = f"{body[:SHOWN_CHARACTERS]}... (cut short)"
        text = f"Output {number} of {decision.kept:,}: {body}"
        log("INFO", "output", text, message_id=input_id, topic=decision.topic, attributes=attributes)
