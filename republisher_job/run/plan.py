"""How one task shares out and limits its work, worked out from the settings alone."""

from collections import defaultdict
from dataclasses import dataclass
from datetime import datetime

from republisher_job.contract.message import MAX_REQUEST_MESSAGES, Attributes
from republisher_job.settings import LONGEST_LEASE_SECONDS, PLACEHOLDER, JobSettings, split_pair

SHORTEST_LEASE_SECONDS = 10
# Inputs share a request up to this many outputs. A small request is confirmed sooner, but each costs a call.
BATCH_OUTPUTS = 200
LARGE_BATCH_OUTPUTS = 500  # when Pub/Sub is near, or each request costs a write to the ledger too
NEAR_SECONDS = 0.015  # with a round trip under this, the calls' CPU time limits the speed


@dataclass(frozen=True)
class Share:
    """Which part of the work is this task's."""

    index: int = 0
    tasks: int = 1


@dataclass(frozen=True)
class Window:
    """How much a task has on its way at once. An input is in flight from its publish until its record."""

    inputs: int  # in flight
    requests: int  # in flight
    batch_outputs: int
    large_batch_outputs: int
    reads_ahead: bool

    def outputs_to_batch(self, round_trip_seconds: float) -> int:
        return self.large_batch_outputs if round_trip_seconds < NEAR_SECONDS else self.batch_outputs

    def to_take(self, in_hand: int) -> int:
        """Say how many inputs to ask the source for now. Reading ahead hides the time of a pull."""
        if not self.reads_ahead:
            return max(0, self.inputs - in_hand)
        return min(2 * self.inputs, MAX_REQUEST_MESSAGES) if in_hand < 4 * self.inputs else 0

    def room(self, in_flight: int, unacked: int) -> int:
        """Say how many more inputs may start. Without a ledger, a crash doubles all that are unacked."""
        return min(self.inputs - in_flight, 4 * self.inputs - unacked)


@dataclass(frozen=True)
class TaskLimits:
    contacts_per_second: float | None
    lease_seconds: int
    stop_after_seconds: float | None
    finish_seconds: float  # after that, for inputs in hand: one that is cut off is partly sent twice
    share: Share = Share()


def limits_for(
    settings: JobSettings, task_index: int, task_count: int, from_files: bool = False
) -> TaskLimits:
    tasks = 1 if _needs_one_task(settings, from_files) else task_count
    rate, timeout = settings.contacts_per_second, settings.timeout_seconds
    margin = min(60, timeout / 2) if timeout else 0
    return TaskLimits(
        contacts_per_second=rate and rate / tasks,
        # Shorter than the idle time, so the next run outwaits the leases of a killed one.
        lease_seconds=int(max(SHORTEST_LEASE_SECONDS, min(LONGEST_LEASE_SECONDS, settings.idle_seconds / 2))),
        # The task's clock also covers its start-up, which we cannot see.
        stop_after_seconds=timeout and timeout - margin,
        finish_seconds=margin / 2,
        share=Share(task_index, tasks),
    )


def _needs_one_task(settings: JobSettings, from_files: bool) -> bool:
    if settings.dry_run or settings.max_inputs:
        return True  # tasks cannot share a count
    if from_files:
        return False
    if settings.ledger:
        return True  # Pub/Sub could give two tasks the same contact at the same moment
    # What one task leaves in the subscription, the next would take again.
    return bool(settings.where or settings.published_after or settings.published_before)


def window_for(settings: JobSettings, burst: int | None = None) -> Window:
    """Size the window. `burst` is the most messages that a rate limit allows in one request."""
    inputs = settings.max_outstanding_messages
    requests = min(inputs, settings.subscription_num_goroutines)
    if burst:  # few inputs are then part sent at any moment, so a stop cuts few of them off
        return Window(inputs, min(requests, max(1, inputs // 5)), burst, burst, reads_ahead(settings))
    # With fewer requests than inputs, larger requests are needed to fill the window.
    small = min(MAX_REQUEST_MESSAGES, BATCH_OUTPUTS * inputs // requests)
    large = min(MAX_REQUEST_MESSAGES, LARGE_BATCH_OUTPUTS * inputs // requests)
    return Window(inputs, requests, large if settings.ledger else small, large, reads_ahead(settings))


def reads_ahead(settings: JobSettings) -> bool:
    """Say whether to take inputs while others are published. A limited run would only hold them longer."""
    return not (settings.max_inputs or settings.contacts_per_second)


def output_topics(settings: JobSettings) -> tuple[str, ...]:
    return settings.allowed_topics if PLACEHOLDER.search(settings.topic_name) else (settings.topic_name,)


def selected(attributes: Attributes, published: datetime | None, settings: JobSettings) -> bool:
    """Apply the filters. Every name in `where` must match one of its values, and * matches any."""
    after, before = settings.published_after, settings.published_before
    if after and (published is None or published < after):
        return False
    if before and (published is None or published >= before):
        return False
    wanted = defaultdict(set)
    for name, value in map(split_pair, settings.where):
        wanted[name].add(value)
    return all(name in attributes and values & {attributes[name], "*"} for name, values in wanted.items())
