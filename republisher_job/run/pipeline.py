"""Moves inputs from a source to their acks: take, plan, publish, finish.

One thread owns all the state here. The blocking calls run on workers, and their answers come back as values.
"""

import time
from collections.abc import Collection, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Protocol

from republisher_job.contract.message import MAX_REQUEST_BYTES
from republisher_job.errors import RunFailedError
from republisher_job.run.plan import Window
from republisher_job.run.publisher import BatchPublisher
from republisher_job.run.report import RunReport
from republisher_job.run.stop import GRACE_SECONDS, LAST_ACK_SECONDS, Stop
from republisher_job.run.triage import ACKED_OUTCOMES, InputPlan, InputResult, JobInput, TakenInputs, Triage
from republisher_job.run.workers import CallWorkers

MAX_BYTES_IN_HAND = 5 * MAX_REQUEST_BYTES
ACK_REFUSED = "Pub/Sub refused its ack as expired"


class SourceOfInputs(Protocol):
    def take(self, count: int, idle_seconds: float) -> TakenInputs:
        """Give at most `count` inputs. The run has had nothing to do for `idle_seconds`."""

    def finish(self, inputs: Sequence[JobInput]) -> Collection[str]:
        """Take back inputs that need nothing more. Return the ids of any that will come again even so."""


class Pipeline:
    def __init__(
        self,
        source: SourceOfInputs,
        triage: Triage,
        publisher: BatchPublisher,
        report: RunReport,
        window: Window,
        stop: Stop,
    ) -> None:
        self._source, self._triage, self._publisher = source, triage, publisher
        self._report, self._window, self._stop = report, window, stop
        self._workers = CallWorkers(window.requests + 2, stop)  # one more takes, and one more acks
        self._in_hand: list[InputPlan] = []  # in the order taken, until they are given back to the source
        self._waiting: list[InputPlan] = []  # those in hand that wait for room in the window
        self._in_flight: list[list[InputPlan]] = []  # the batches in the window
        self._being_acked: list[InputPlan] = []
        self._round_trip = float("inf")  # the quickest that a batch has been sent, in seconds
        self._is_taking = False
        self._busy_at = time.monotonic()
        self._ending: str | None = None

    def run(self) -> str:
        """Work until the source or the run ends, and say why the inputs ran out."""
        try:
            with closing(self._workers):
                while time.monotonic() < self._stop.deadline + LAST_ACK_SECONDS:
                    self._publish()
                    self._finish()
                    self._take()
                    if not self._workers.unanswered:
                        break
                    self._workers.handle_next_answer(seconds=0.05)
        finally:
            self._report.finished(map(_released, [*self._being_acked, *self._in_hand]))
        return self._ending or "error"

    def _take(self) -> None:
        if self._in_hand or self._being_acked:
            self._busy_at = time.monotonic()
        if self._is_taking or self._ending or self._stop.reason:
            return
        count = int(min(self._window.to_take(len(self._in_hand)), self._triage.inputs_wanted))
        if count and sum(len(plan.input.message.data) for plan in self._in_hand) < MAX_BYTES_IN_HAND:
            self._is_taking = True
            idle_seconds = time.monotonic() - self._busy_at
            self._workers.start(partial(self._source.take, count, idle_seconds), self._on_taken)

    def _on_taken(self, taken: TakenInputs) -> None:
        self._is_taking = False
        self._report.took(len(taken.inputs))
        plans = list(map(self._plan, taken.inputs))
        to_ack = [plan for plan in plans if plan.result.outcome in ACKED_OUTCOMES]
        left = [plan for plan in plans if plan.result.outcome not in ACKED_OUTCOMES]
        self._in_hand += to_ack
        self._waiting += [plan for plan in to_ack if plan.outputs]
        self._report.finished((plan.input, plan.result) for plan in left)
        if not self._triage.inputs_wanted:
            self._ending = "max_inputs"
        # On a live subscription, arrivals that are only left would keep the run going for ever.
        elif to_ack or any(each.is_backlog for each in taken.inputs):
            self._busy_at = time.monotonic()
        elif taken.ending in ("idle", "end_of_files"):
            self._ending = self._triage.incomplete or taken.ending
        else:
            self._ending = taken.ending

    def _plan(self, taken: JobInput) -> InputPlan:
        if self._stop.error:
            return InputPlan(taken, InputResult("released"))
        plan = self._triage.plan(taken)
        if plan.stop:
            ending, advice = plan.stop
            self._stop.request(ending, GRACE_SECONDS, RunFailedError(advice))
        return plan

    def _publish(self) -> None:
        # At a limited rate, the end of the run would cut a newly started input off half sent.
        if self._workers.has_failed or (self._stop.reason and self._publisher.is_rate_limited):
            return
        while self._waiting and len(self._in_flight) < self._window.requests:
            in_flight = [plan for batch in self._in_flight for plan in batch]
            with_outputs = sum(1 for plan in (*self._in_hand, *self._being_acked) if plan.outputs)
            room = self._window.room(len(in_flight), unacked=with_outputs - len(self._waiting))
            most_outputs = self._window.outputs_to_batch(self._round_trip)
            if not (batch := next_batch(self._waiting, in_flight, room, most_outputs)):
                return
            self._in_flight.append(batch)
            on_sent = partial(self._on_sent, batch, time.monotonic())
            self._workers.start(partial(self._publisher.send, batch), on_sent)
            started = set(batch)
            self._waiting = [plan for plan in self._waiting if plan not in started]

    def _on_sent(self, batch: list[InputPlan], started: float, _: None) -> None:
        self._in_flight.remove(batch)
        self._round_trip = min(self._round_trip, time.monotonic() - started)

    def _finish(self) -> None:
        """Give finished inputs back, with one call on its way at a time, which keeps the acks in order."""
        if self._being_acked:
            return
        unsent = set(self._waiting).union(*self._in_flight)
        finished, rest = split_safe_to_ack(self._in_hand, unsent)
        is_busy = self._waiting and self._in_flight and not self._stop.reason
        more_will_follow = is_busy and self._window.reads_ahead
        if len(finished) >= (self._window.inputs if more_will_follow else 1):  # each call costs CPU time
            self._being_acked, self._in_hand = finished, rest
            inputs = [plan.input for plan in finished]
            self._workers.start(partial(self._source.finish, inputs), self._on_finished)

    def _on_finished(self, refused: Collection[str]) -> None:
        # The run goes on after a refusal, since it knows the input as a duplicate when that returns.
        plans, self._being_acked = self._being_acked, []
        self._busy_at = time.monotonic()
        self._report.finished(
            _released(plan, ACK_REFUSED) if plan.input.id in refused else (plan.input, plan.result)
            for plan in plans
        )


def next_batch(
    waiting: Iterable[InputPlan], in_flight: Iterable[InputPlan], room: int, most_outputs: int
) -> list[InputPlan]:
    """Choose inputs that can share a publish request. None overtakes an earlier one of its ordering key."""
    busy_keys = {plan.input.message.ordering_key for plan in in_flight}
    batch: list[InputPlan] = []
    outputs = 0
    for plan in waiting:
        key = plan.input.message.ordering_key
        if len(batch) >= room or (batch and outputs + plan.result.kept > most_outputs):
            break
        if (key and key in busy_keys) or (batch and _destination(plan) != _destination(batch[0])):
            busy_keys.add(key)
        else:
            batch.append(plan)
            outputs += plan.result.kept
    return batch


def split_safe_to_ack(
    in_hand: Iterable[InputPlan], unsent: Collection[InputPlan]
) -> tuple[list[InputPlan], list[InputPlan]]:
    """Split the inputs into those that are safe to ack and the rest.

    An input waits for an earlier one that is identical or has the same request, since that one may be sending
    its contacts. It also waits for an earlier one of its ordering key, or Pub/Sub would refuse its ack.
    """
    finished, rest = [], []
    blocked: set[str | bytes] = set()
    for plan in in_hand:
        ties = plan.identity, plan.ledger_key, plan.input.message.ordering_key
        if plan in unsent or not blocked.isdisjoint(ties):
            rest.append(plan)
            blocked.update(filter(None, ties))
        else:
            finished.append(plan)
    return finished, rest


def _destination(plan: InputPlan) -> tuple[str, str]:
    return plan.result.topic, plan.input.message.ordering_key


def _released(plan: InputPlan, reason: str = "") -> tuple[JobInput, InputResult]:
    return plan.input, replace(plan.result, outcome="released", reason=plan.result.reason or reason)
