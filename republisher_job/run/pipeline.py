"""The loop that moves each input to its ack: take, plan, publish, record, ack.

An input is acked only when Pub/Sub has confirmed all its outputs, the ledger has recorded them, and no
earlier input that it depends on is unfinished. `split_safe_to_ack` is that rule.

One thread owns all the state here. The blocking calls run on workers, and their answers come back as values.
"""

import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from republisher_job.contract.message import MAX_REQUEST_BYTES, MAX_REQUEST_MESSAGES
from republisher_job.errors import AbandonedError, RunFailedError
from republisher_job.log import log
from republisher_job.run.inputs import InputSource, JobInput, TakenInputs
from republisher_job.run.ledger import Entry, Ledger, bits_of, entries_for
from republisher_job.run.pubsub import (
    OutputRefusedError,
    PublishRequest,
    PubSubConnection,
    Throttle,
    publish_requests,
)
from republisher_job.run.report import RunReport
from republisher_job.run.triage import ACKED_OUTCOMES, InputPlan, InputResult, Triage
from republisher_job.settings import JobSettings

GRACE_SECONDS = 5  # with the release, inside the 10 s that Cloud Run leaves after SIGTERM
LAST_PUBLISH_SECONDS = 2  # before the deadline, for that publish to be confirmed and recorded
# No input is taken, or joins those in flight, once this much is. It keeps the task within its memory.
MAX_BYTES = MAX_REQUEST_BYTES // 2
# Inputs share a request up to this many outputs. A small request is confirmed sooner, but each costs a call.
BATCH_OUTPUTS = 200
LARGE_BATCH_OUTPUTS = 500  # when Pub/Sub is near
NEAR_SECONDS = 0.015  # with a round trip under this, the calls' CPU time limits the speed
ACK_REFUSED = "Pub/Sub refused its ack as expired"
Answer = TypeVar("Answer")


class Stop:
    """The one switch that ends a run early, and the time left to finish the inputs in hand."""

    def __init__(self) -> None:
        self.reason: str | None = None
        self.error: Exception | None = None
        self.requested_at = self.publish_until = self.deadline = float("inf")

    def request(self, reason: str, error: Exception | None = None, grace: float | None = None) -> None:
        """Ask the run to end within `grace` seconds. It takes no lock, so a signal handler may call it."""
        now, grace = time.monotonic(), grace or GRACE_SECONDS
        self.requested_at = min(self.requested_at, now)
        # Pub/Sub could take a publish that the deadline cuts off, with nothing recorded.
        self.publish_until = min(self.publish_until, now + max(grace - LAST_PUBLISH_SECONDS, grace / 2))
        self.deadline = min(self.deadline, now + grace)
        self.error = self.error or error
        self.reason = self.reason or reason


@dataclass(frozen=True)
class Window:
    """How much a task has on its way at once. An input is in flight until its outputs are confirmed."""

    inputs: int  # in flight
    requests: int  # in flight
    reads_ahead: bool  # it hides the time of a pull, but a limited run would only hold inputs longer
    contacts_per_second: float | None = None

    @classmethod
    def of(cls, settings: JobSettings, tasks: int = 1) -> "Window":
        inputs, rate = settings.max_outstanding_messages, settings.contacts_per_second
        requests = min(inputs, settings.subscription_num_goroutines)
        if rate:  # few inputs are then part sent at any moment, so a stop cuts few of them off
            return cls(inputs, min(requests, max(1, inputs // 5)), False, rate / tasks)
        return cls(inputs, requests, reads_ahead=not settings.max_inputs)

    @property
    def request_outputs(self) -> int:
        """The most outputs in one request: at a limited rate, a tenth of a second's."""
        if self.contacts_per_second:
            return max(1, min(MAX_REQUEST_MESSAGES, int(self.contacts_per_second / 10)))
        return MAX_REQUEST_MESSAGES

    def batch_outputs(self, round_trip_seconds: float) -> int:
        outputs = LARGE_BATCH_OUTPUTS if round_trip_seconds < NEAR_SECONDS else BATCH_OUTPUTS
        # With fewer requests than inputs, larger requests are needed to fill the window.
        return min(self.request_outputs, outputs * self.inputs // self.requests)

    def to_take(self, waiting: int, in_hand: int) -> int:
        """Say how many inputs to ask the source for now."""
        if not self.reads_ahead:
            return max(0, self.inputs - in_hand)
        has_enough = waiting >= 4 * self.inputs or in_hand >= 12 * self.inputs
        return 0 if has_enough else min(4 * self.inputs, MAX_REQUEST_MESSAGES)

    def room(self, in_flight: int, at_risk: int) -> int:
        """Say how many more inputs may start. `at_risk` are those that a crash would send twice."""
        return min(self.inputs - in_flight, 4 * self.inputs - at_risk)


@dataclass(eq=False)
class Batch:
    """Inputs with one topic and ordering key, whose outputs share requests. These are sent in turn."""

    plans: list[InputPlan]
    requests: Iterator[PublishRequest]
    sent_at: float = 0


class Pipeline:
    def __init__(
        self,
        settings: JobSettings,
        window: Window,
        source: InputSource,
        triage: Triage,
        connection: PubSubConnection,
        ledger: Ledger,
        report: RunReport,
        stop: Stop,
    ) -> None:
        self._settings, self._window, self._source, self._triage = settings, window, source, triage
        self._connection, self._ledger, self._report, self._stop = connection, ledger, report, stop
        self._workers = Workers(window.requests + 3, stop)  # one more each takes, records and acks
        self._throttle = Throttle()
        # An input is in hand from its plan until its ack starts. The next four lists say where it is.
        self._in_hand: list[InputPlan] = []  # in the order taken
        self._waiting: list[InputPlan] = []
        self._in_flight: list[Batch] = []
        self._to_record: list[InputPlan] = []
        self._being_recorded: list[InputPlan] = []
        self._being_acked: list[InputPlan] = []
        self._entries: list[Entry] = []  # for the ledger's next write
        self._unrecorded_contacts = 0
        self._suspects: set[InputPlan] = set()  # of a refused request; each is tried again alone
        self._refused_acks: set[str] = set()
        self._round_trip = float("inf")  # the quickest that a request has been confirmed, in seconds
        self._is_taking = self._is_recording = False
        self._busy_at = time.monotonic()
        self._ending: str | None = None

    def run(self, on_each_turn: Callable[[], None] = lambda: None) -> str:
        """Work until the source or the run ends, and say why the inputs ran out."""
        try:
            with closing(self._workers):
                while time.monotonic() < self._stop.deadline:
                    self._publish()
                    self._record()
                    self._ack()
                    self._take()
                    if not self._workers.unanswered:
                        break
                    on_each_turn()
                    self._workers.handle_answers(seconds=0.05)
                    if self._triage.stop_advice:
                        self._stop.request("malformed", RunFailedError(self._triage.stop_advice))
        finally:
            self._report.finished(map(_released, [*self._being_acked, *self._in_hand]))
            if contacts := self._unrecorded_contacts:
                text = "Contacts that were sent but not recorded, which a later run may send again"
                log("WARNING", "ledger", f"{text}: {contacts:,}.", unrecorded=contacts)
        return self._ending or "error"

    def _take(self) -> None:
        now = time.monotonic()
        if self._in_hand or self._being_acked:
            self._busy_at = now
        if self._is_taking or self._ending or self._stop.reason:
            return
        room = self._window.to_take(len(self._waiting), len(self._in_hand))
        count = int(min(room, self._triage.inputs_wanted))
        if count and _size(self._in_hand + self._being_acked) < MAX_BYTES:
            self._is_taking = True
            self._workers.start(partial(self._source.take, count, now - self._busy_at), self._on_taken)

    def _on_taken(self, taken: TakenInputs) -> None:
        self._is_taking = False
        self._report.took(len(taken.inputs))
        plans = [self._plan(each) for each in taken.inputs]
        to_ack = [plan for plan in plans if plan.result.outcome in ACKED_OUTCOMES]
        self._report.finished(plan for plan in plans if plan.result.outcome not in ACKED_OUTCOMES)
        self._in_hand += to_ack
        for plan in to_ack:
            if plan.outputs:
                self._waiting.append(plan)
            else:
                self._note_confirmed(plan, 0)
        if not self._triage.inputs_wanted:
            self._ending = "max_inputs"
        # On a live subscription, arrivals that are only left would keep the run going for ever.
        elif to_ack or any(each.is_backlog for each in taken.inputs):
            self._busy_at = time.monotonic()
        elif taken.ending == "idle" and self._triage.may_hide_inputs:
            self._ending = "held_back"
        elif taken.ending in ("idle", "end_of_files") and self._triage.not_found:
            self._ending = "not_found"
        else:
            self._ending = taken.ending

    def _plan(self, taken: JobInput) -> InputPlan:
        if self._stop.error or self._triage.stop_advice:
            return InputPlan(taken, InputResult("released"))
        return self._triage.plan(taken)

    def _publish(self) -> None:
        # At a limited rate, the end of the run would cut a newly started input off half sent.
        if self._workers.has_failed or (self._stop.reason and self._window.contacts_per_second):
            return
        while self._waiting and len(self._in_flight) < self._window.requests:
            in_flight = [plan for batch in self._in_flight for plan in batch.plans]
            room = self._window.room(len(in_flight), self._at_risk(len(in_flight)))
            if room <= 0 or _size(in_flight) >= MAX_BYTES:
                return
            most_outputs = 0 if self._suspects else self._window.batch_outputs(self._round_trip)
            if not (plans := next_batch(self._waiting, in_flight, room, most_outputs)):
                return
            self._waiting = [plan for plan in self._waiting if plan not in plans]
            self._suspects.difference_update(plans)
            self._in_flight.append(Batch(plans, self._requests_for(plans)))
            self._start_request(self._in_flight[-1])

    def _at_risk(self, in_flight: int) -> int:
        """Count the inputs that were started and are not yet recorded or, without a ledger, acked."""
        if self._ledger.is_on:
            return in_flight + len(self._to_record) + len(self._being_recorded)
        return sum(1 for plan in self._in_hand + self._being_acked if plan.outputs) - len(self._waiting)

    def _requests_for(self, plans: list[InputPlan]) -> Iterator[PublishRequest]:
        topic, ordering_key = _destination(plans[0])
        unconfirmed = (islice(plan.outputs(), plan.confirmed, None) for plan in plans if plan.outputs)
        path, outputs = self._settings.path("topics", topic), chain.from_iterable(unconfirmed)
        return publish_requests(path, ordering_key, outputs, self._window.request_outputs)

    def _start_request(self, batch: Batch) -> None:
        batch.sent_at = time.monotonic()
        self._workers.start(partial(self._send_next, batch), partial(self._on_answered, batch))

    def _send_next(self, batch: Batch) -> int | OutputRefusedError:
        """Send a batch's next request, on a worker, and return the number of outputs confirmed."""
        request = next(batch.requests)
        if self._window.contacts_per_second:
            self._throttle.wait("", request.outputs / self._window.contacts_per_second)
        self._throttle.wait_for_ordering_key(request)
        if time.monotonic() > self._stop.publish_until:
            raise AbandonedError
        self._ledger.check()
        try:
            self._connection.publish(request)
        except OutputRefusedError as refusal:
            return refusal.with_traceback(None)
        return request.outputs

    def _on_answered(self, batch: Batch, answer: int | OutputRefusedError) -> None:
        if isinstance(answer, OutputRefusedError):
            self._in_flight.remove(batch)
            self._on_refused([plan for plan in batch.plans if plan.unconfirmed], str(answer))
            return
        self._round_trip = min(self._round_trip, time.monotonic() - batch.sent_at)
        for plan in batch.plans:
            if outputs := min(answer, plan.unconfirmed):
                self._note_confirmed(plan, outputs)
                answer -= outputs
        if batch.plans[-1].unconfirmed:
            self._start_request(batch)
        else:
            self._in_flight.remove(batch)

    def _note_confirmed(self, plan: InputPlan, outputs: int) -> None:
        positions = plan.positions[plan.confirmed : plan.confirmed + outputs]
        plan.confirmed += outputs
        if positions:
            self._report.published(len(positions))
            self._triage.refused_in_a_row = 0
        if not (self._ledger.is_on and plan.input.keys and (positions or plan.discarded or plan.all_failed)):
            plan.is_safe = not plan.unconfirmed
            return
        sent = bits_of(positions) if positions else 0
        self._entries += entries_for(plan.input.keys, sent, plan.discarded, plan.all_failed)
        self._unrecorded_contacts += len(positions)
        if not plan.unconfirmed:
            self._to_record.append(plan)

    def _on_refused(self, plans: list[InputPlan], reason: str) -> None:
        """Find the input at fault and set it aside. Pub/Sub refuses a request whole, so none of it went."""
        if len(plans) > 1:
            self._suspects.update(plans)
            self._waiting[:0] = plans
            return
        place = self._in_hand.index(plans[0])
        plan = self._triage.plan_refused(plans[0], reason)
        if plan.outputs:
            self._in_hand[place] = plan
            self._waiting.insert(0, plan)
        else:
            del self._in_hand[place]
            self._report.finished([plan])

    def _record(self) -> None:
        """Write all that was confirmed since the last write. The next publishes do not wait for it."""
        if self._entries and not self._is_recording:
            entries, self._entries = self._entries, []
            self._being_recorded, self._to_record = self._to_record, []
            self._is_recording = True
            on_recorded = partial(self._on_recorded, self._unrecorded_contacts)
            self._workers.start(partial(self._ledger.record, entries), on_recorded)

    def _on_recorded(self, contacts: int, _: None) -> None:
        self._unrecorded_contacts -= contacts
        for plan in self._being_recorded:
            plan.is_safe = True
        self._being_recorded, self._is_recording = [], False

    def _ack(self) -> None:
        """Ack finished inputs, with one call on its way at a time, which keeps the acks in order."""
        if self._being_acked:
            return
        finished, rest = split_safe_to_ack(self._in_hand)
        is_busy = self._waiting and self._in_flight and not self._stop.reason
        more_will_follow = is_busy and self._window.reads_ahead
        if len(finished) >= (self._window.inputs if more_will_follow else 1):  # each call costs CPU time
            self._being_acked, self._in_hand = finished, rest
            inputs = [plan.input for plan in finished]
            self._workers.start(partial(self._source.ack, inputs), self._on_acked)

    def _on_acked(self, refused: Collection[str]) -> None:
        # The run goes on after a first refusal, since it knows the input as a duplicate when that returns.
        if not self._refused_acks.isdisjoint(refused):
            error = RunFailedError("Pub/Sub twice refused an input's ack as expired. Run again.")
            self._stop.request("error", error)
        self._refused_acks.update(refused)
        plans, self._being_acked = self._being_acked, []
        self._busy_at = time.monotonic()
        self._report.finished(
            _released(plan, ACK_REFUSED) if plan.input.id in refused else plan for plan in plans
        )


def split_safe_to_ack(in_hand: Iterable[InputPlan]) -> tuple[list[InputPlan], list[InputPlan]]:
    """Split the inputs into those that are safe to ack and the rest.

    An input waits for an earlier one with the same request, since that one may be sending its contacts.
    It also waits for an earlier one of its ordering key, or Pub/Sub would refuse its ack.
    """
    finished, rest = [], []
    blocked: set[str | bytes] = set()
    for plan in in_hand:
        ties = plan.input.keys and plan.input.keys.with_attributes, plan.input.message.ordering_key
        if plan.is_safe and blocked.isdisjoint(ties):
            finished.append(plan)
        else:
            rest.append(plan)
            blocked.update(filter(None, ties))
    return finished, rest


def next_batch(
    waiting: Iterable[InputPlan], in_flight: Iterable[InputPlan], room: int, most_outputs: int
) -> list[InputPlan]:
    """Choose inputs that can share a publish request. None overtakes an earlier one of its ordering key."""
    busy_keys = {plan.input.message.ordering_key for plan in in_flight}
    batch: list[InputPlan] = []
    outputs = 0
    for plan in waiting:
        key = plan.input.message.ordering_key
        if len(batch) >= room or (batch and outputs + plan.unconfirmed > most_outputs):
            break
        if (key and key in busy_keys) or (batch and _destination(plan) != _destination(batch[0])):
            busy_keys.add(key)
        else:
            batch.append(plan)
            outputs += plan.unconfirmed
    return batch


def _destination(plan: InputPlan) -> tuple[str, str]:
    return plan.result.topic, plan.input.message.ordering_key


def _size(plans: Iterable[InputPlan]) -> int:
    return sum(len(plan.input.message.data) for plan in plans)


def _released(plan: InputPlan, reason: str = "") -> InputPlan:
    result = replace(plan.result, outcome="released", reason=plan.result.reason or reason)
    return InputPlan(plan.input, result)


class Workers:
    """Runs blocking calls on threads, and brings each answer back to the thread that asked.

    Its threads are daemons, unlike a ThreadPoolExecutor's, so a stuck call cannot keep the job alive.
    """

    def __init__(self, threads: int, stop: Stop) -> None:
        self._threads, self._stop = threads, stop
        self._calls: SimpleQueue[tuple[Callable[[], Any], Callable[[Any], None]] | None] = SimpleQueue()
        self._answers: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.unanswered = 0
        self.has_failed = False
        for _ in range(threads):
            threading.Thread(target=self._work, daemon=True).start()

    def start(self, call: Callable[[], Answer], then: Callable[[Answer], None]) -> None:
        """Start a call. If it raises, the run is asked to stop and `then` is never called."""
        self.unanswered += 1
        self._calls.put((call, then))

    def handle_answers(self, seconds: float) -> None:
        """Wait this long at most for a call to end, then run the `then` of all that have."""
        with suppress(Empty):
            handle = self._answers.get(timeout=seconds)
            while True:
                self.unanswered -= 1
                handle()
                handle = self._answers.get_nowait()

    def close(self) -> None:
        for _ in range(self._threads):
            self._calls.put(None)

    def _work(self) -> None:
        while task := self._calls.get():
            call, then = task
            try:
                self._answers.put(partial(then, call()))
            except Exception as error:
                self._answers.put(partial(self._fail, error))
            del task, call, then  # an idle thread must not keep its last inputs in memory

    def _fail(self, error: Exception) -> None:
        if not isinstance(error, AbandonedError):
            self.has_failed = True
            self._stop.request("error", error)
