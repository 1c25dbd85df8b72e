"""Works out what each input needs: whether it is selected, whether it was seen before, and what to send."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import compress
from typing import Literal, NamedTuple

from republisher_job.contract.decision import BadRecord, Decision, Hold, Reject, Republish, Skip, ledger_keys
from republisher_job.contract.message import ERROR_ATTRIBUTE, Output, PubSubMessage, original, with_reason
from republisher_job.run.ledger.contacts import ContactLedger
from republisher_job.run.ledger.records import bits_of, positions_of
from republisher_job.run.plan import selected
from republisher_job.settings import JobSettings

InputOutcome = Literal[
    "republished", "no_work", "duplicate", "malformed",
    "filtered", "held_back", "previewed", "still_malformed", "released",
]  # fmt: skip
ACKED_OUTCOMES = ("republished", "no_work", "duplicate", "malformed")  # the others stay where they are
NO_TIME = "its record has no publish time to filter by"


@dataclass(frozen=True, slots=True)
class JobInput:
    """An input as a source gives it, with what the message contract makes of it."""

    id: str  # Pub/Sub's message id, or FILE:LINE
    message: PubSubMessage
    decision: Decision
    delivery_attempt: int = 0  # 0 on a subscription with no dead-letter policy
    is_backlog: bool = True  # False if it arrived after the run began


class TakenInputs(NamedTuple):
    inputs: Sequence[JobInput]
    ending: str | None = None  # why there are no more


@dataclass(frozen=True, slots=True)
class InputResult:
    """What an input's log line says, and what the summary adds up."""

    outcome: InputOutcome
    topic: str = ""
    kept: int = 0
    dropped: int = 0
    already_sent: int = 0
    reason: str = ""
    warnings: tuple[str, ...] = ()
    would_be: InputOutcome | None = None  # in a dry run, the outcome of a real one


@dataclass(frozen=True, slots=True, eq=False)
class InputPlan:
    """What to send for an input, and its result if all of that is sent."""

    input: JobInput
    result: InputResult
    outputs: Callable[[], Iterable[Output]] | None = None
    identity: bytes = b""
    ledger_key: bytes = b""
    positions: Sequence[int] = ()  # of each output's contact in the request's list
    stop: tuple[str, str] | None = None  # if the run must stop here: its ending, and the way out


class Triage:
    """Remembers the inputs so far, so give it them in order, from one thread."""

    def __init__(
        self, settings: JobSettings, ledger: ContactLedger | None, from_files: bool, is_ordered: bool = False
    ) -> None:
        self._settings, self._ledger = settings, ledger
        self._from_files, self._is_ordered = from_files, is_ordered
        self._seen: set[bytes] = set()
        self._blocked_keys: set[str] = set()  # ordering keys with an input that a real run leaves
        self._malformed_in_a_row = 0
        self.inputs_wanted = settings.max_inputs or float("inf")
        self.incomplete: str | None = None  # the run's ending, if its source has inputs that it cannot reach

    def plan(self, taken: JobInput) -> InputPlan:
        plan = self._plan_unselected(taken) or self._plan_selected(taken)
        key, outcome = taken.message.ordering_key, plan.result.outcome
        if key and self._is_ordered and outcome not in ACKED_OUTCOMES:
            self.incomplete = "held_back"
            if outcome != "previewed":
                self._blocked_keys.add(key)
        return plan

    def _plan_unselected(self, taken: JobInput) -> InputPlan | None:
        message, settings = taken.message, self._settings
        if isinstance(taken.decision, BadRecord):
            return InputPlan(taken, InputResult("malformed", reason=taken.decision.reason))
        if not message.publish_time and (settings.published_after or settings.published_before):
            self.incomplete = "inputs_left"
            return InputPlan(taken, InputResult("filtered", warnings=(NO_TIME,)))
        if not selected(message.attributes, message.publish_time, settings):
            return InputPlan(taken, InputResult("filtered"))
        if message.ordering_key in self._blocked_keys:
            # When Pub/Sub redelivers an input it redelivers the later ones of its key, even if acked.
            return InputPlan(taken, InputResult("held_back"))
        return None

    def _plan_selected(self, taken: JobInput) -> InputPlan:
        plan = self._plan_real_run(taken)
        # A duplicate stays in its file. If it counted, each run would stop at the same inputs.
        if not (self._from_files and plan.result.outcome == "duplicate"):
            self.inputs_wanted -= 1
        if self._settings.dry_run and self._can_preview(plan):
            return InputPlan(taken, replace(plan.result, outcome="previewed", would_be=plan.result.outcome))
        return plan

    def _can_preview(self, plan: InputPlan) -> bool:
        """Say whether a dry run reports this as a preview. A fault that stays put is reported as it is."""
        if isinstance(plan.input.decision, Hold):
            return True
        is_bad_record = self._from_files and plan.result.outcome == "malformed"
        return plan.result.outcome in ACKED_OUTCOMES and not is_bad_record

    def _plan_real_run(self, taken: JobInput) -> InputPlan:
        match decision := taken.decision:
            case Skip():
                result = InputResult("no_work", dropped=decision.dropped)
                return InputPlan(taken, result)
            case Hold():
                advice = f"Input {taken.id} was not sent: {decision.reason}."
                result = InputResult("released", reason=decision.reason)
                return InputPlan(taken, result, stop=("wrong_schema", advice))
            case Reject() if self._from_files:
                return InputPlan(taken, InputResult("malformed", reason=decision.reason))
            case Reject() if ERROR_ATTRIBUTE in taken.message.attributes:
                # It came from the errors topic, so sending it there again could loop for ever.
                return InputPlan(taken, InputResult("still_malformed", reason=decision.reason))
        if self._identity(taken) in self._seen:
            return InputPlan(taken, InputResult("duplicate"), identity=self._identity(taken))
        self._seen.add(self._identity(taken))
        if isinstance(decision, Reject):
            return self._plan_error_copy(taken, decision)
        self._malformed_in_a_row = 0
        return self._plan_contacts(taken, decision)

    def _identity(self, taken: JobInput) -> bytes:
        if isinstance(decision := taken.decision, Republish):
            keys = ledger_keys(decision, self._settings)
            return keys.with_attributes + b"%x" % bits_of(decision.positions)
        message = taken.message
        return sha256(
            repr((original(message.attributes), message.ordering_key)).encode() + message.data
        ).digest()

    def _plan_error_copy(self, taken: JobInput, decision: Reject) -> InputPlan:
        self._malformed_in_a_row += 1
        if self._malformed_in_a_row > (limit := self._settings.max_malformed_in_a_row):
            advice = (
                f"More than {limit} inputs in a row are malformed ({decision.reason}). Correct the settings,"
                " which `republisher inspect` can check, or raise REPUBLISHER_MAX_MALFORMED_IN_A_ROW."
            )
            return InputPlan(
                taken, InputResult("released", reason=decision.reason), stop=("malformed", advice)
            )
        topic = self._settings.errors_topic
        copy = with_reason(taken.message, decision.reason, self._settings.path("topics", topic), taken.id)
        result = InputResult("malformed", topic, reason=decision.reason)
        return InputPlan(taken, result, lambda: [(copy.data, copy.attributes)], self._identity(taken))

    def _plan_contacts(self, taken: JobInput, decision: Republish) -> InputPlan:
        """Plan to send the contacts that did not fail, less those that the ledger has."""
        key, positions = b"", decision.positions
        outputs: Callable[[], Iterable[Output]] = decision.outputs
        if self._ledger:
            key = ledger_keys(decision, self._settings).request
            unsent = self._ledger.claim(key, bits_of(positions))
            if unsent.bit_count() < decision.kept:
                positions = positions_of(unsent)
                outputs = _only(positions, decision)
        result = InputResult(
            "republished" if positions else "duplicate",
            decision.topic,
            kept=len(positions),
            dropped=decision.dropped,
            already_sent=decision.kept - len(positions),
        )
        return InputPlan(taken, result, outputs if positions else None, self._identity(taken), key, positions)


def _only(positions: Sequence[int], decision: Republish) -> Callable[[], Iterable[Output]]:
    wanted = set(positions)
    return lambda: compress(decision.outputs(), (position in wanted for position in decision.positions))
