"""The parts from which a program could put together a run that works batch by batch."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from republisher_job.contract.decision import Reject, Republish, Skip
from republisher_job.contract.message import MAX_REQUEST_MESSAGES, Output, PubSubMessage
from republisher_job.errors import RunFailedError
from republisher_job.released.audit import AuditEntry, AuditLog
from republisher_job.released.members import has, publish
from republisher_job.released.outbox import PackedRequest, RequestPacker
from republisher_job.run.leases import Leases
from republisher_job.run.ledger.contacts import ContactLedger
from republisher_job.run.ledger.records import bits_of
from republisher_job.run.pubsub import PubSubConnection
from republisher_job.run.rate import OrderingKeyLimiter, RateLimiter
from republisher_job.run.report import log_outputs
from republisher_job.run.stop import GRACE_SECONDS, AckExpiredError, Stop
from republisher_job.run.triage import ACKED_OUTCOMES, JobInput, Triage
from republisher_job.settings import JobSettings


@dataclass(slots=True, eq=False)
class PendingInput:
    """An input that is acked once its outputs are confirmed, here or by the thread that sends the same."""

    entry: AuditEntry
    ordering_key: str
    outputs: Iterable[Output] | None = None  # None when there is nothing more to send
    ledger_key: bytes = b""
    wanted: int = 0  # a bit for each position in its contact list that the ledger must have
    unrecorded: Sequence[int] = ()  # the positions of the outputs that are still to go


class Router:
    def __init__(
        self, settings: JobSettings, audit: AuditLog, ledger: ContactLedger | None, stop: Stop
    ) -> None:
        self._settings, self._audit, self._ledger, self._stop = settings, audit, ledger, stop
        self._lock = threading.Lock()
        self._confirmed: dict[bytes, bool] = {}  # by identity; False while its outputs are on their way
        self._triage = Triage(settings, ledger, from_files=False)
        self._to_show = settings.show_outputs

    def route(
        self, entry: AuditEntry, message: PubSubMessage, decision: Republish | Skip | Reject
    ) -> PendingInput | None:
        """Return what the input needs before its ack, or None if it is to stay where it is."""
        with self._lock:
            plan = self._triage._plan_real_run(JobInput(entry.message_id, message, decision))
            self._confirmed.setdefault(plan.identity, False)
            if self._to_show and isinstance(decision, Republish):
                self._to_show = False
                log_outputs(entry.message_id, decision)
        for name in "outcome", "topic", "kept", "dropped", "already_sent", "reason", "warnings":
            setattr(entry, name, getattr(plan.result, name))
        entry.identity, entry.mode = plan.identity, message.attributes.get("mode", "")
        if plan.stop:
            self._stop.request(plan.stop[0], GRACE_SECONDS, RunFailedError(plan.stop[1]))
        if entry.outcome not in ACKED_OUTCOMES:
            self._audit.close(entry, entry.outcome)
            return None
        if self._settings.dry_run:
            self._audit.close(entry, "previewed")
            return None
        wanted = bits_of(decision.positions) if plan.ledger_key and isinstance(decision, Republish) else 0
        outputs = plan.outputs() if plan.outputs else None
        return PendingInput(entry, message.ordering_key, outputs, plan.ledger_key, wanted, plan.positions)

    def is_finished(self, pending: PendingInput) -> bool:
        """Say whether every contact of this input is confirmed and recorded, by whichever thread."""
        entry = pending.entry
        if pending.outputs is not None:
            return False
        if self._ledger and not has(self._ledger, pending.ledger_key, pending.wanted):
            return False
        if entry.outcome == "duplicate" and not pending.ledger_key:
            return self._confirmed[entry.identity]
        self._confirmed[entry.identity] = True
        return True


class Sender:
    def __init__(
        self,
        settings: JobSettings,
        connection: PubSubConnection,
        router: Router,
        audit: AuditLog,
        ledger: ContactLedger | None,
        rate_limiter: RateLimiter | None,
        stop: Stop,
    ) -> None:
        self._settings, self._connection, self._router = settings, connection, router
        self._audit, self._ledger, self._rate_limiter, self._stop = audit, ledger, rate_limiter, stop
        self._key_limiter = OrderingKeyLimiter(stop)

    def send(self, batch: list[PendingInput], turn: threading.Lock) -> Iterator[list[AuditEntry]]:
        """Yield the inputs as they become safe to ack. Threads that share `turn` publish one at a time."""
        waiting = batch
        for request in self._requests(batch):
            self._publish(request, turn)
            if request.completes:
                finished, waiting = split_finished(waiting, self._router.is_finished)
                yield finished
        while waiting:  # these have nothing to send, or another thread is sending their contacts
            finished, waiting = split_finished(waiting, self._router.is_finished)
            yield finished
            if waiting and self._stop.reason:
                return
            self._stop.sleep(0.005 if waiting else 0)

    def _requests(self, batch: list[PendingInput]) -> Iterator[PackedRequest[PendingInput]]:
        most = self._rate_limiter.burst if self._rate_limiter else MAX_REQUEST_MESSAGES
        packer: RequestPacker[PendingInput] = RequestPacker(most)
        for pending in batch:
            if self._stop.reason and self._rate_limiter:
                break  # at a limited rate, the end of the run would cut this input off half sent
            if pending.outputs is not None:
                topic = self._settings.path("topics", pending.entry.topic)
                yield from packer.add(pending, topic, pending.ordering_key, pending.outputs)
        yield from packer.flush()

    def _publish(self, request: PackedRequest[PendingInput], turn: threading.Lock) -> None:
        contacts = sum(count for pending, count in request.counts if pending.entry.outcome == "republished")
        if self._rate_limiter:
            self._rate_limiter.wait(contacts)
        self._key_limiter.wait(request.ordering_key, request.size)
        sent = []
        for pending, count in request.counts:
            if pending.ledger_key:
                sent.append((pending.ledger_key, bits_of(pending.unrecorded[:count])))
                pending.unrecorded = pending.unrecorded[count:]
        # The turn covers the record too, so a crash doubles no more than the outstanding inputs.
        with turn:
            self._stop.check_time_to_publish()
            if self._ledger:
                self._ledger.check()
            publish(self._connection, request.topic, request.frames)
            self._audit.published(contacts)
            if self._ledger and sent:
                self._ledger.record(sent)
        for pending in request.completes:
            pending.outputs = None


def split_finished(
    batch: list[PendingInput], is_finished: Callable[[PendingInput], bool]
) -> tuple[list[AuditEntry], list[PendingInput]]:
    """Split a batch into the inputs to ack now and the rest.

    With message ordering and exactly-once delivery, Pub/Sub refuses an ack that overtakes one of its key.
    """
    finished, waiting = [], []
    waiting_keys = set()
    for pending in batch:
        if is_finished(pending) and pending.ordering_key not in waiting_keys:
            finished.append(pending.entry)
        else:
            waiting.append(pending)
            if pending.ordering_key:
                waiting_keys.add(pending.ordering_key)
    return finished, waiting


class IdleClock:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._lock = threading.Lock()
        self._pauses = 0
        self.restart()

    def restart(self) -> None:
        self._started = time.monotonic()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keep the time from running out while a thread is at work."""
        with self._lock:
            self._pauses += 1
        try:
            yield
        finally:
            with self._lock:
                self._pauses -= 1

    def seconds_left(self) -> float:
        return self._seconds if self._pauses else self._seconds - (time.monotonic() - self._started)


class AckQueue:
    """One for each pulling thread. It has one call on its way at a time, which keeps the acks in order."""

    def __init__(self, leases: Leases, audit: AuditLog, idle: IdleClock, stop: Stop) -> None:
        self._leases, self._audit, self._idle, self._stop = leases, audit, idle, stop
        self._thread = ThreadPoolExecutor(1)
        self._on_its_way: Future[None] | None = None

    def add(self, entries: list[AuditEntry]) -> None:
        if entries:
            self.wait()
            self._on_its_way = self._thread.submit(self._ack, entries)

    def wait(self) -> None:
        if self._on_its_way:
            self._on_its_way.result()

    def close(self) -> None:
        self._thread.shutdown()

    def _ack(self, entries: list[AuditEntry]) -> None:
        with self._stop.on_error(), self._idle.paused():
            refused = self._leases.try_ack([entry.message_id for entry in entries])
            for entry in entries:
                if entry.message_id in refused:
                    # The run goes on, since it knows the input as a duplicate when that returns.
                    entry.outcome = "released"
                    entry.reason = entry.reason or "Pub/Sub refused its ack as expired"
            self._audit.close_all(entries)
            self._idle.restart()
            if any(times > 1 for times in refused.values()):
                raise AckExpiredError("Pub/Sub twice refused an input's ack as expired. Run again.")
