"""The two sources of a run's inputs: a subscription, with the leases on what it gave, and files."""

import math
import os
import pickle
import tempfile
import threading
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any, NamedTuple

from republisher_job.contract.decision import (
    BadRecord,
    Decision,
    LedgerKeys,
    Reject,
    Republish,
    decide,
    decide_record,
    ledger_keys,
)
from republisher_job.contract.message import MAX_REQUEST_BYTES, Attributes, PubSubMessage, first_published
from republisher_job.contract.rawjson import Malformed
from republisher_job.errors import AbandonedError, CannotRunError, RunFailedError, TooManyBadRecordsError
from republisher_job.log import Interval, log
from republisher_job.run.ledger import Share, bits_of
from republisher_job.settings import DEFAULT_IDLE_SECONDS, LEDGER_OFF, LONGEST_LEASE_SECONDS, JobSettings

if TYPE_CHECKING:  # this is slow to import, and `inspect` connects to nothing
    from republisher_job.run.pubsub import PubSubConnection
    from republisher_job.sources.files import Placed

EVERY_CONTACT = ~0  # as bits
SHORTEST_LEASE_SECONDS = 10
LONGEST_ACK_DEADLINE_SECONDS = 600
REDELIVERY_SECONDS = 5  # allowed for Pub/Sub to notice that a lease has ended
POLL_SECONDS = 2  # the end of the idle time, in which pulls ask for an answer at once


class Dispute(NamedTuple):
    """The records of one request disagree about who failed."""

    reason: str
    contacts: int  # a bit for each position that they disagree about


@dataclass(frozen=True, slots=True)
class JobInput:
    """An input as a source gives it, with what the message contract makes of it."""

    id: str  # Pub/Sub's message id, or FILE:LINE
    message: PubSubMessage
    decision: Decision
    keys: LedgerKeys | None = None  # if it has contacts, even if all of them failed
    delivery_attempt: int = 0  # 0 on a subscription with no dead-letter policy
    is_backlog: bool = True  # False if it arrived after the run began
    dispute: Dispute | None = None


class TakenInputs(NamedTuple):
    inputs: Sequence[JobInput]
    ending: str | None = None  # why there are no more


def read_files(
    names: list[str], supplied: Attributes, settings: JobSettings, skip_bad: bool = False
) -> Iterator[JobInput]:
    """Yield each input with its dispute. A first reading finds those, before anything is sent."""
    from republisher_job.sources import files  # the file readers are slow to import

    max_bad = None if skip_bad else files.MAX_BAD_RECORDS
    first, second = files.read(names, max_bad, settings), files.read(names, max_bad, settings)
    if settings.repeats in ("send", "send-new"):  # the operator has said what to do with a dispute
        yield from _as_inputs(first, supplied, settings)
        return
    with ExitStack() as stack:
        if any(map(is_pipe, names)):
            spool = stack.enter_context(closing(Spool()))
            first, second = map(spool.add, first), iter(spool)
        inputs = _as_inputs(second, supplied, settings)
        try:
            disputes = _disputes(_as_inputs(first, supplied, settings), settings)
        except TooManyBadRecordsError:  # name them, but send nothing, since an unread record could disagree
            yield from (each for each in inputs if isinstance(each.decision, Reject))
            raise
        for each in inputs:
            dispute = each.keys and disputes.get(each.keys.with_attributes)
            yield replace(each, dispute=dispute) if dispute else each


def _as_inputs(
    records: Iterable["Placed"], supplied: Attributes, settings: JobSettings
) -> Iterator[JobInput]:
    for place, found in records:
        if isinstance(found, Malformed):
            yield JobInput(place, PubSubMessage(b""), BadRecord(str(found)))
        else:
            message, decision = decide_record(found, supplied, settings)
            yield JobInput(place, message, decision, ledger_keys(decision, settings, message.id))


def is_pipe(name: str) -> bool:
    """Say whether this name can be read only once."""
    is_on_disk = os.path.isfile(name) or os.path.isdir(name)  # noqa: PTH112, PTH113 - Path's own can raise
    return name == "-" or not (is_on_disk or name.startswith("gs://"))


class Spool:
    """A list in a temporary file. Add every item before reading any."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - it lasts until `close`
        self._offsets: list[int] = []

    def add(self, item: Any) -> Any:
        self._offsets.append(self._file.tell())
        try:
            pickle.dump(item, self._file)
            self._file.flush()
        except OSError as error:
            raise CannotRunError(f"Cannot write a temporary file: {error.strerror}. Set TMPDIR.") from None
        return item

    def __getitem__(self, index: int) -> Any:
        self._file.seek(self._offsets[index])
        return pickle.load(self._file)

    def close(self) -> None:
        with suppress(OSError):  # on a full disk, the write that failed has said so
            self._file.close()


def _disputes(inputs: Iterable[JobInput], settings: JobSettings) -> dict[bytes, Dispute]:
    """Find the requests whose records disagree about who failed."""
    anyway = settings.model_copy(update={"send_anyway": True})
    first: dict[bytes, tuple[str, int | None]] = {}
    disputes: dict[bytes, Dispute] = {}
    for each in inputs:
        keys = each.keys
        kept: int | None = bits_of(each.decision.positions) if isinstance(each.decision, Republish) else 0
        if not keys:  # a record that is in doubt may name failures that the others lack
            keys, kept = ledger_keys(decide(each.message, anyway), settings), None
        if not keys:
            continue
        request = keys.with_attributes
        first_id, first_kept = first.setdefault(request, (each.id, kept))
        if kept == first_kept:
            continue
        if kept is None or first_kept is None:
            differing, fact = EVERY_CONTACT, "may disagree about who failed"
        else:
            differing, fact = kept ^ first_kept, f"disagree about {name_contacts(kept ^ first_kept)}"
        earlier = disputes[request].contacts if request in disputes else 0
        reason = f"{first_id} and {each.id} have one request, and {fact}; remove the wrong record"
        disputes[request] = Dispute(reason, earlier | differing)
    return disputes


def name_contacts(bits: int) -> str:
    first, more = (bits & -bits).bit_length(), bits.bit_count() - 1
    return f"contact {first} of the list" + (f" and {more:,} more" if more else "")


class FileSource:
    """Nothing is acked: every input stays in its file."""

    def __init__(self, names: list[str], supplied: Attributes, settings: JobSettings, share: Share) -> None:
        self._inputs, self._share = read_files(names, supplied, settings), share
        self._records_read = 0

    def take(self, count: int, idle_seconds: float) -> TakenInputs:
        inputs, size = [], 0
        for each in self._inputs:
            self._records_read += 1
            # Inputs are shared out by request, so that no two tasks meet the same contact.
            number = int(each.keys.request, 16) if each.keys else self._records_read
            if number % self._share.tasks == self._share.index:
                inputs.append(each)
                size += len(each.message.data)
            if len(inputs) == count or size > MAX_REQUEST_BYTES // 2:
                return TakenInputs(inputs)
        return TakenInputs(inputs, "end_of_files" if self._records_read else "no_records")

    def ack(self, inputs: Sequence[JobInput]) -> Collection[str]:
        return ()


class SubscriptionSource:
    """Every input is leased until its ack. At the end of the run, the task releases those that remain."""

    def __init__(
        self, settings: JobSettings, pulls: "PubSubConnection", leases: "Leases", follows_a_kill: bool
    ) -> None:
        self._settings, self._pulls, self._leases = settings, pulls, leases
        self._path = settings.path("subscriptions", settings.subscription)
        self._started = datetime.now(UTC)
        description = pulls.describe(self._path)  # None if this account may not read it
        is_unordered = settings.ignore_ordering or (description and not description.enable_message_ordering)
        self.may_be_ordered = not is_unordered
        self._hidden_until = time.monotonic() + self._seconds_to_outwait(description, follows_a_kill)
        self.has_seen_everything = not follows_a_kill  # else not until it has gone idle
        self._largest_size = MAX_REQUEST_BYTES // 10  # in the last pull; until then, a careful guess

    def take(self, count: int, idle_seconds: float) -> TakenInputs:
        """Give at most `count` inputs. The run has had nothing to do for `idle_seconds`."""
        seconds_left = max(self._settings.idle_seconds - idle_seconds, self._hidden_until - time.monotonic())
        count = min(count, max(1, MAX_REQUEST_BYTES // self._largest_size))
        if seconds_left > POLL_SECONDS:
            pulled = self._pulls.pull(self._path, count, min(60, seconds_left - POLL_SECONDS / 2))
        else:  # a pull that waits times out both when nothing is there and when Pub/Sub is not answering
            pulled = self._pulls.pull(self._path, count, seconds=None)
        leased = [each for each in pulled or () if self._leases.take(each.message.message_id, each.ack_id)]
        inputs = list(map(self._input, leased))
        if inputs:
            self._largest_size = max(len(each.message.data) for each in inputs) + 1
        if seconds_left <= 0:
            self.has_seen_everything |= pulled is not None
            return TakenInputs(inputs, "no_answer" if pulled is None else "idle")
        if not inputs:  # one empty pull does not mean an empty subscription
            time.sleep(0.1)
        return TakenInputs(inputs)

    def ack(self, inputs: Sequence[JobInput]) -> Collection[str]:
        """Ack these inputs, and return the ids of any that will come again even so."""
        return self._leases.ack([each.id for each in inputs])

    def _seconds_to_outwait(self, description: Any | None, follows_a_kill: bool) -> float:
        """Say for how long the run must go on, since Pub/Sub may be hiding what an earlier one took."""
        if description:
            backoff = description.retry_policy.maximum_backoff.ToTimedelta().total_seconds()
            hidden = math.ceil(max(description.ack_deadline_seconds, LONGEST_LEASE_SECONDS) + backoff)
        else:
            hidden = LONGEST_ACK_DEADLINE_SECONDS if follows_a_kill else 0
        seconds: int = hidden + REDELIVERY_SECONDS
        if self._settings.idle_seconds >= seconds or not hidden:
            return 0
        text = f"Pub/Sub can hide the inputs that an earlier run left for {hidden} s"
        # An idle time below the default is the operator's choice not to wait.
        if self._settings.idle_seconds < DEFAULT_IDLE_SECONDS and not follows_a_kill:
            advice = f"To find them all, pass --idle-seconds={seconds}."
            log("WARNING", "idle", f"{text}, and this run may end sooner. {advice}")
            return 0
        cause = "The last run did not release its inputs. " if follows_a_kill else ""
        if follows_a_kill and self._settings.ledger == LEDGER_OFF:
            cause = "With no ledger, nothing shows whether the last run was killed. "
        log("INFO", "idle", f"{cause}{text}, so this run waits for them.")
        return seconds

    def _input(self, received: Any) -> JobInput:
        pulled = received.message
        attributes, arrived = dict(pulled.attributes), pulled.publish_time.ToDatetime(UTC)
        published = first_published(attributes, arrived)
        message = PubSubMessage(pulled.data, attributes, pulled.ordering_key, published, pulled.message_id)
        decision = decide(message, self._settings)
        keys = ledger_keys(decision, self._settings, message.id)
        is_backlog = arrived < self._started
        return JobInput(message.id, message, decision, keys, received.delivery_attempt, is_backlog)


InputSource = FileSource | SubscriptionSource


class Leases:
    """Every input that the task holds: renewed while it does, and released together at the end."""

    def __init__(self, connection: "PubSubConnection", subscription: str, idle_seconds: float) -> None:
        self._connection, self._subscription = connection, subscription
        # Shorter than the idle time, so the next run outwaits the leases of a killed one.
        self.seconds = int(max(SHORTEST_LEASE_SECONDS, min(LONGEST_LEASE_SECONDS, idle_seconds / 2)))
        self._lock = threading.Lock()
        self._ack_ids: dict[str, str] = {}  # each held input's latest, by message id
        self._being_acked: set[str] = set()  # ack ids
        self._not_renewed: set[str] = set()  # still on the subscription's own deadline
        self._ending = threading.Event()
        self._released = False
        self._renewer = threading.Thread(target=self._renew_then_release, daemon=True)
        self._renewer.start()

    def take(self, message_id: str, ack_id: str) -> bool:
        """Hold an input. False if this is a redelivery of one that is held and still has its ack to come."""
        with self._lock:
            earlier = self._ack_ids.get(message_id)
            self._ack_ids[message_id] = ack_id
            self._not_renewed.add(message_id)
            return earlier is None or earlier in self._being_acked

    def ack(self, message_ids: list[str]) -> set[str]:
        """Ack these inputs, and return those that Pub/Sub refuses as expired."""
        with self._lock:
            acking = {self._ack_ids[key]: key for key in message_ids if key in self._ack_ids}
            self._being_acked.update(acking)
        refused = self._connection.ack(self._subscription, list(acking))
        with self._lock:
            self._being_acked.difference_update(acking)
            for ack_id, message_id in acking.items():
                if self._ack_ids.get(message_id) == ack_id:  # if not, it has been delivered again already
                    del self._ack_ids[message_id]
        return {acking[ack_id] for ack_id in refused}

    def release(self, patience: float) -> bool:
        """Hand back what is still held. If that fails, the leases lapse and the inputs return later."""
        self._ending.set()
        self._renewer.join(patience)
        return self._released

    def _renew_then_release(self) -> None:
        # One thread does both, so a late renewal cannot undo the release.
        renewal = Interval(self.seconds / 3)
        while not self._ending.wait(0.25):
            self._set_deadline(self.seconds, everything=renewal.is_due())
        self._released = self._set_deadline(0, everything=True)

    def _set_deadline(self, seconds: int, everything: bool) -> bool:
        with self._lock:
            message_ids = self._ack_ids if everything else self._not_renewed & self._ack_ids.keys()
            ack_ids = [self._ack_ids[message_id] for message_id in message_ids]
            self._not_renewed.clear()
        try:
            self._connection.lease(self._subscription, ack_ids, seconds)
        except AbandonedError:
            return False
        except (RunFailedError, CannotRunError) as error:
            log("WARNING", "lease", f"Leases were not changed, so inputs may be delivered again. {error}")
            return False
        return True
