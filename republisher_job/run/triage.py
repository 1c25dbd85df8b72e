"""Works out what each input needs: whether it is selected, whether it was sent before, and what to send.

In doubt an input stays where it is, and nothing of it is sent.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Literal

from republisher_job.contract.decision import BadRecord, Hold, LedgerKeys, Reject, Republish, Skip
from republisher_job.contract.message import ERROR_ATTRIBUTE, Attributes, Output, with_reason
from republisher_job.run.inputs import JobInput, name_contacts
from republisher_job.run.ledger import Ledger, bits_of, entries_for, positions_of
from republisher_job.settings import ALL_REPEATS, JobSettings, split_pair

InputOutcome = Literal[
    "republished", "no_work", "duplicate", "discarded", "malformed",
    "filtered", "held", "repeat", "held_back", "previewed", "still_malformed", "released",
]  # fmt: skip
# The others stay where they are.
ACKED_OUTCOMES = ("republished", "no_work", "duplicate", "discarded", "malformed")
MODES = frozenset({"tx", "bulk"})


@dataclass(frozen=True, slots=True)
class InputResult:
    """What an input's log line says, and what the summary adds up."""

    outcome: InputOutcome
    topic: str = ""
    kept: int = 0
    dropped: int = 0
    already_sent: int = 0
    reason: str = ""
    new_contacts: int = 0  # those of a repeat that were not sent before
    withheld: int = 0  # its contacts that another record says have failed
    would_be: InputOutcome | None = None  # in a dry run, the outcome of a real one


@dataclass(slots=True, eq=False)
class InputPlan:
    """What to send for an input, its result if all of that is sent, and how far it has got."""

    input: JobInput
    result: InputResult
    outputs: Callable[[], Iterable[Output]] | None = None
    positions: Sequence[int] = ()  # of each output's contact in the request's list
    discarded: int = 0  # a bit for each contact that the operator chose not to send again
    all_failed: bool = False  # the ledger must learn that, since a later message may disagree
    confirmed: int = 0  # outputs that Pub/Sub has confirmed
    is_safe: bool = False  # all are confirmed and recorded

    @property
    def unconfirmed(self) -> int:
        """A malformed input has one output, which is no contact."""
        return (len(self.positions) or bool(self.outputs)) - self.confirmed


class Triage:
    """Remembers the inputs so far, so give it them in order, from one thread."""

    def __init__(
        self, settings: JobSettings, ledger: Ledger, from_files: bool, is_ordered: bool = False
    ) -> None:
        self._settings, self._ledger = settings, ledger
        self._from_files, self._is_ordered = from_files, is_ordered
        self._only = set(settings.only)
        self.not_found = self._only - {ALL_REPEATS}  # the ids that no input has had yet
        self._blocked_keys: set[str] = set()  # ordering keys with an input that a real run leaves
        self._malformed_in_a_row = 0
        self.refused_in_a_row = 0  # by Pub/Sub; whoever sees a contact confirmed resets it
        self.inputs_wanted = settings.max_inputs or float("inf")
        self.may_hide_inputs = False  # an input was left, and Pub/Sub holds back later ones of its key
        self.stop_advice: str | None = None  # set when so much is malformed that the run must stop

    def plan(self, taken: JobInput) -> InputPlan:
        self.not_found.discard(taken.id)
        if taken.keys and taken.dispute:
            still_unsent = taken.dispute.contacts & ~self._ledger.sent_for_request(taken.keys)
            taken = taken if still_unsent else replace(taken, dispute=None)
        return self._note_if_left(self._plan_unselected(taken) or self._plan_selected(taken))

    def plan_refused(self, plan: InputPlan, reason: str) -> InputPlan:
        """Plan again for an input of which Pub/Sub refused an output."""
        if plan.result.outcome == "malformed":
            reason = f"{plan.result.reason}; the errors topic refused its copy"
            return self._note_if_left(_left(plan.input, "still_malformed", reason))
        if plan.confirmed:
            reason += f", after {plan.confirmed:,} of its outputs were sent"
        self.refused_in_a_row += 1
        return self._note_if_left(self._plan_malformed(plan.input, reason, self.refused_in_a_row))

    def _note_if_left(self, plan: InputPlan) -> InputPlan:
        key, outcome = plan.input.message.ordering_key, plan.result.outcome
        if key and self._is_ordered and outcome not in ACKED_OUTCOMES:
            self.may_hide_inputs = True
            if outcome != "previewed":
                self._blocked_keys.add(key)
        return plan

    def _plan_unselected(self, taken: JobInput) -> InputPlan | None:
        message, settings = taken.message, self._settings
        after, before = settings.published_after, settings.published_before
        if not self._is_named(taken):
            return _left(taken, "filtered")
        if isinstance(taken.decision, BadRecord):
            return _left(taken, "malformed", taken.decision.reason)
        if settings.where and not _matches(message.attributes, settings.where):
            return _left(taken, "filtered")
        if after or before:
            if not message.publish_time:
                way_out = f"run without the filter, with --only={taken.id}"
                return _left(taken, "held", f"it has no publish time to filter by; {way_out}")
            if (after and message.publish_time < after) or (before and message.publish_time >= before):
                return _left(taken, "filtered")
        if message.ordering_key in self._blocked_keys:
            # When Pub/Sub redelivers an input it redelivers the later ones of its key, even if acked.
            return _left(taken, "held_back")
        return None

    def _is_named(self, taken: JobInput) -> bool:
        if not self._only or taken.id in self._only:
            return True
        return ALL_REPEATS in self._only and self._sent_for_others(taken) is not None

    def _plan_selected(self, taken: JobInput) -> InputPlan:
        plan = self._plan_real_run(taken)
        outcome = plan.result.outcome
        # These would meet each run of a file. If they counted, it would stop at the same inputs every time.
        if not (self._from_files and outcome in ("duplicate", "repeat", "held")):
            self.inputs_wanted -= 1
        stays_in_its_file = self._from_files and outcome == "malformed"
        if self._settings.dry_run and outcome in ACKED_OUTCOMES and not stays_in_its_file:
            return InputPlan(taken, replace(plan.result, outcome="previewed", would_be=outcome))
        return plan

    def _plan_real_run(self, taken: JobInput) -> InputPlan:
        if taken.dispute and self._sent_for_others(taken) is not None:  # discarding it would hide that
            return _left(taken, "held", taken.dispute.reason)
        match decision := taken.decision:
            case Skip():
                return self._plan_no_work(taken, decision)
            case Hold():
                return _left(taken, "held", decision.reason)
            case Reject():
                self._malformed_in_a_row += ERROR_ATTRIBUTE not in taken.message.attributes
                return self._plan_malformed(taken, decision.reason, self._malformed_in_a_row)
        self._malformed_in_a_row = 0
        assert taken.keys
        return self._plan_contacts(taken, decision, taken.keys)

    def _plan_malformed(self, taken: JobInput, reason: str, in_a_row: int) -> InputPlan:
        if self._from_files:
            return _left(taken, "malformed", reason)
        if ERROR_ATTRIBUTE in taken.message.attributes:
            # It came from the errors topic, so sending it there again could loop for ever.
            return _left(taken, "still_malformed", reason)
        if in_a_row > (limit := self._settings.max_malformed_in_a_row):
            self.stop_advice = (
                f"More than {limit} inputs in a row are malformed ({reason}). Correct the settings,"
                " which `republisher inspect` can check, or raise REPUBLISHER_MAX_MALFORMED_IN_A_ROW."
            )
            return _left(taken, "released", reason)
        topic = self._settings.errors_topic
        copy = with_reason(taken.message, reason, self._settings.path("topics", topic), taken.id)
        result = InputResult("malformed", topic, reason=reason)
        return InputPlan(taken, result, lambda: [(copy.data, copy.attributes)])

    def _plan_no_work(self, taken: JobInput, decision: Skip) -> InputPlan:
        result = InputResult("no_work", dropped=decision.dropped)
        if not taken.keys:
            return InputPlan(taken, result)
        if sent := self._sent_for_others(taken) or 0:
            if self._settings.repeats == "keep":
                return _kept_as_repeat(taken, 0, sent)
            if self._settings.repeats == "discard":
                result = replace(result, outcome="discarded", reason=_why_a_repeat(0, sent))
        is_new = not self._ledger.knows_message(taken.keys)
        if is_new and not sent and taken.dispute:
            return _left(taken, "held", taken.dispute.reason)
        self._ledger.claim(entries_for(taken.keys, 0, sent, is_new))
        return InputPlan(taken, result, discarded=sent, all_failed=is_new)

    def _plan_contacts(self, taken: JobInput, decision: Republish, keys: LedgerKeys) -> InputPlan:
        """Plan to send the contacts that did not fail, less those that are done."""
        wanted, choice = bits_of(decision.positions), self._settings.repeats
        earlier = self._sent_for_others(taken)
        if earlier is not None and choice == "keep":
            return _kept_as_repeat(taken, wanted, earlier)
        # With no ledger, only the operator knows what an earlier run sent.
        is_repeat = earlier is not None or (not self._ledger.is_on and taken.id in self._only)
        sent_for_others, discarded = earlier or 0, 0
        if is_repeat and choice != "send":
            discarded = wanted if choice == "discard" else wanted & sent_for_others
        done = self._ledger.done_for_message(keys)
        unsent = wanted & ~discarded & ~done
        withheld = unsent & taken.dispute.contacts if taken.dispute else 0
        if taken.dispute and withheld and withheld == unsent:
            return _left(taken, "held", taken.dispute.reason)
        unsent &= ~withheld
        mismatch = mode_mismatch(taken.message.attributes, decision.topic)
        if unsent and mismatch and not self._settings.ignore_mode:
            return _left(taken, "held", mismatch)
        self._ledger.claim(entries_for(keys, unsent, discarded))

        positions = decision.positions if unsent == wanted else positions_of(unsent)
        outcome: InputOutcome = "republished" if unsent else "discarded" if discarded else "duplicate"
        already_sent = (wanted & ~unsent & (done | sent_for_others)).bit_count()
        result = InputResult(outcome, decision.topic, len(positions), decision.dropped, already_sent)
        if taken.dispute and withheld:
            result = replace(result, reason=taken.dispute.reason, withheld=withheld.bit_count())
        elif choice == "discard" and sent_for_others & ~wanted:  # discarding it takes no contact back
            result = replace(result, reason=_why_a_repeat(wanted, sent_for_others))
        return InputPlan(taken, result, _outputs_at(positions, decision), positions, discarded)

    def _sent_for_others(self, taken: JobInput) -> int | None:
        """Give the contacts that other messages sent for this request, or None if this one is no repeat."""
        if not taken.keys:
            return None
        own = self._ledger.done_for_message(taken.keys)
        others = self._ledger.sent_for_request(taken.keys) & ~own
        if not isinstance(taken.decision, Republish):
            return others if others and not self._ledger.knows_message(taken.keys) else None
        if own:  # a message that was begun goes on, unless another has since sent some of its contacts
            return others if others & bits_of(taken.decision.positions) else None
        return others if others or self._ledger.has_all_failed(taken.keys) else None


def _matches(attributes: Attributes, where: Sequence[str]) -> bool:
    """Every name in `where` must match one of its values, and * matches any."""
    pairs = list(map(split_pair, where))
    matched = {name for name, value in pairs if name in attributes and value in (attributes[name], "*")}
    return all(name in matched for name, _ in pairs)


def mode_mismatch(attributes: Attributes, topic: str) -> str | None:
    """Say if the topic is named for the other mode. Bulk messages on the tx topic delay urgent ones."""
    mode = attributes.get("mode", "").lower()
    if mode not in MODES:
        return None
    named = MODES.intersection(topic.rpartition("/")[2].split("."))
    if not named or mode in named:
        return None
    return (
        f"mode={mode} would go to the {min(named)} topic {topic}; give the {mode} topic as --topic-name,"
        " or add --ignore-mode to send it here"
    )


def _kept_as_repeat(taken: JobInput, wanted: int, sent: int) -> InputPlan:
    new = (wanted & ~sent).bit_count()
    return InputPlan(taken, InputResult("repeat", reason=_why_a_repeat(wanted, sent), new_contacts=new))


def _why_a_repeat(wanted: int, sent: int) -> str:
    reason = "its request was sent before, so this is either a copy or a second failure"
    if not sent:
        reason = "an earlier message with its request says that every contact failed"
    for differing, how in (sent & ~wanted, "sent then, failed here"), (wanted & ~sent, "not sent then"):
        if differing:
            reason += f"; the two disagree about {name_contacts(differing)} ({how})"
    return reason


def _left(taken: JobInput, outcome: InputOutcome, reason: str = "") -> InputPlan:
    return InputPlan(taken, InputResult(outcome, reason=reason))


def _outputs_at(positions: Sequence[int], decision: Republish) -> Callable[[], Iterable[Output]] | None:
    if not positions:
        return None
    if len(positions) == len(decision.positions):
        return decision.outputs
    return lambda: compress(decision.outputs(), map(set(positions).__contains__, decision.positions))
