"""Parks the messages that have been rejected `retryLimit` times, unless their consumer is down.

It counts each fail queue over AMQP, twice in each delay, so that no message goes round unseen. The statistics
will not do: they are samples, and a retry loop can keep step with them for ever.

A few failing messages are taken to be bad. Once there are many, the consumer must show that it works in two
periods in a row before any is parked. The second period lasts a whole retry delay, so a message that failed
only during an outage has had a retry since.
"""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field

from orgpipes.broker.amqp import AmqpConnection, ChannelClosedError, QueueBusyError
from orgpipes.broker.management import Management
from orgpipes.broker.message import QueuedMessage
from orgpipes.checks.finding import Finding
from orgpipes.checks.health import delay_seconds, is_outage, quorum_refusal
from orgpipes.config.stack import Config
from orgpipes.errors import Refusal
from orgpipes.messages.mover import Mover
from orgpipes.messages.reader import QueueReader
from orgpipes.topology import names
from orgpipes.topology.live import LAG_SECONDS, MANY, Live

# A message cannot expire while we hold it, so a read must be short. The others reach the front in their turn.
MOST_READ = 2_000
LONGEST_PAUSE_SECONDS = 30  # between two counts of one fail queue
PAUSE_SECONDS = (0.1, 10)  # between two calls of `enforce`; the longer one keeps the connection alive
SHORTEST_PERIOD_SECONDS = 10  # the broker's count of acks lags by up to five
GOOD_PERIODS_NEEDED = 2


@dataclass
class Period:
    ends_at: float
    most_failing: int
    acks: int = 0

    @property
    def is_good(self) -> bool:
        return not is_outage(self.most_failing, rejections=self.most_failing, acks=self.acks)


@dataclass
class ConsumerHealth:
    """What is known about the consumer of one work queue."""

    is_down: bool = False
    # Or a quiet org's outage would be parked one message at a time, with never many waiting.
    parked_since_last_ack: int = 0
    total_acks: int = 0
    period: Period | None = None  # None while few messages fail
    good_periods: int = 0
    longest_delay: float = 0  # a waiting message keeps the delay that applied when it was rejected

    @property
    def allows_parking(self) -> bool:
        return self.period is None or self.good_periods >= GOOD_PERIODS_NEEDED

    @property
    def is_worth_keeping(self) -> bool:
        return self.period is not None or self.parked_since_last_ack > 0

    def observe(self, now: float, waiting: int, total_acks: int, delay: float) -> None:
        """Take in one look: how many of the queue's messages wait to retry, and its count of acks."""
        new_acks = max(total_acks - self.total_acks, 0)  # the count restarts with the broker
        self.total_acks = total_acks
        if new_acks:
            self.parked_since_last_ack = 0
        failing = waiting + self.parked_since_last_ack
        if self.period is None:
            if failing >= MANY:
                self.period = Period(now + SHORTEST_PERIOD_SECONDS, failing)
                self.good_periods, self.longest_delay = 0, delay
            return
        self.longest_delay = max(self.longest_delay, delay)
        self.period.acks += new_acks
        self.period.most_failing = max(self.period.most_failing, failing)
        if self.period.is_good:
            self.is_down = False
        if now >= self.period.ends_at:
            self._end_period(self.period, now, failing)

    def _end_period(self, period: Period, now: float, failing: int) -> None:
        self.is_down = not period.is_good
        self.good_periods = self.good_periods + 1 if period.is_good else 0
        if self.good_periods >= GOOD_PERIODS_NEEDED and failing < MANY:
            self.period = None
        else:
            self.period = Period(now + max(self.longest_delay, SHORTEST_PERIOD_SECONDS), failing)


@dataclass
class FailQueue:
    """What is remembered of one org's fail queue from one read to the next."""

    limit: int = 0
    delay: float = 0
    next_read: float = 0
    consumers: dict[str, ConsumerHealth] = field(default_factory=dict)  # by work queue
    refusal: str = ""  # why the last read could not park all that it should
    is_busy: bool = False  # that was only because another client had the queue
    first_message: object = None
    first_since: float = 0  # when that message was first seen at the front


@dataclass(frozen=True)
class LimitResult:
    findings: tuple[Finding, ...] = ()
    down_orgs: frozenset[int] = frozenset()
    # Counting a queue hides from the statistics that it is idle, so only these reads can tell it is blocked.
    blocked_orgs: frozenset[int] = frozenset()
    is_refused: bool = False  # the broker will not let some org's messages be parked


class RetryLimiter:
    """Stays connected while any org has a limit that it can apply. Use one thread at a time."""

    def __init__(self, clock: Callable[[], float] = time.monotonic, most_read: int = MOST_READ) -> None:
        self._clock, self._most_read = clock, most_read
        self._queues: dict[int, FailQueue] = {}  # by org
        self._quorum_refusals: list[Finding] = []
        self._config: Config | None = None
        self._live = Live("")
        self._marker = f"{names.LIMIT_MARKER}{secrets.token_hex(4)}"
        self._open = ExitStack()
        self._clients: tuple[AmqpConnection, Management] | None = None
        self._reader: QueueReader | None = None

    @property
    def pause(self) -> float:
        """Give the seconds until `enforce` should be called again."""
        shortest, longest = PAUSE_SECONDS
        waits = (queue.next_read - self._clock() for queue in self._queues.values())
        return max(min([longest, *waits]), shortest)

    def enforce(self, config: Config, live: Live) -> LimitResult:
        """Count the fail queues that are due for it, and read those that hold anything."""
        if config != self._config:
            self.close()
        if config != self._config or live is not self._live:
            self._follow(config, live)
        try:
            blocked = self._read_those_due(config) if self._queues else set()
        except Refusal:
            self.close()
            raise
        queues = self._queues.items()
        refusals = [_not_enforced(org, queue.refusal) for org, queue in queues if queue.refusal]
        down = {org for org, queue in queues if any(health.is_down for health in queue.consumers.values())}
        is_refused = any(queue.refusal and not queue.is_busy for _, queue in queues)
        return LimitResult(
            (*self._quorum_refusals, *refusals), frozenset(down), frozenset(blocked), is_refused
        )

    def close(self) -> None:
        self._clients = self._reader = None
        self._open.close()

    def _follow(self, config: Config, live: Live) -> None:
        """Work out which fail queues to read. Nothing goes round in one that has no delay."""
        known, self._queues, self._quorum_refusals = self._queues, {}, []
        self._config, self._live, self._reader = config, live, None
        for org in map(names.org_of, filter(names.is_fail_queue, live.queues)):
            if org is None or not (limit := config.settings.retry_limit_of(org)):
                continue
            if refusal := quorum_refusal(org, limit, live):
                self._quorum_refusals.append(refusal)
            elif (delay := delay_seconds(names.fail(org), live)) is not None:
                queue = self._queues[org] = known.get(org) or FailQueue()
                queue.next_read = min(queue.next_read, self._clock() + delay / 2)
                queue.limit, queue.delay = limit, delay
        if not self._queues:
            self.close()

    def _read_those_due(self, config: Config) -> set[int]:
        """Return the orgs whose first message has outstayed the delay."""
        if self._clients is None:
            connection = self._open.enter_context(AmqpConnection(config.amqp, heartbeat=True))
            self._clients = connection, self._open.enter_context(Management(config.management))
        connection, api = self._clients
        reader = self._reader or QueueReader(config.amqp, self._live, connection, send_overdue=True)
        self._reader = reader
        # This empty queue tells `status` that the limit is applied. The limit itself can do without it.
        with suppress(ChannelClosedError):
            connection.ask("queue_declare", self._marker, exclusive=True)
        blocked = set()
        for org, queue in self._queues.items():
            if self._clock() < queue.next_read:
                continue
            queue.next_read = self._clock() + min(queue.delay / 2, LONGEST_PAUSE_SECONDS)
            queue.refusal, queue.is_busy = "", False
            try:
                self._park_over_limit(org, queue, reader, api)
            except Refusal as refusal:  # one org's trouble must not cost the others their limit
                connection.ask("basic_qos")  # raises if the connection is of no use to any org
                queue.refusal, queue.is_busy = str(refusal), isinstance(refusal, QueueBusyError)
                self._reader = None  # it may recall a queue that is gone
            if queue.first_message and self._clock() > queue.first_since + queue.delay + LAG_SECONDS:
                blocked.add(org)
                queue.first_message = None
        return blocked

    def _park_over_limit(self, org: int, queue: FailQueue, reader: QueueReader, api: Management) -> None:
        last_first, queue.first_message = queue.first_message, None
        if not (depth := reader.depth(names.fail(org))):
            if any(health.period for health in queue.consumers.values()):
                self._observe(queue, Counter(), api)
            return
        mover = Mover(reader)

        def over_the_limit(read: list[QueuedMessage]) -> list[QueuedMessage]:
            queue.first_message = (read[0].fingerprint, read[0].first_failure, read[0].retries)
            if queue.first_message != last_first:
                queue.first_since = self._clock()
            self._observe(queue, _estimate_retrying(read, scale=max(depth / self._most_read, 1)), api)
            return [m for m in read if m.retries >= queue.limit and queue.consumers[m.origin].allows_parking]

        def park(messages: Sequence[QueuedMessage]) -> list[str]:
            answers = mover.park(messages)
            for message, stays in zip(messages, answers, strict=True):
                if stays:
                    queue.refusal = f"Some messages were not parked: {stays}."
                else:
                    queue.consumers[message.origin].parked_since_last_ack += 1
            return answers

        mover.move(names.fail(org), "retry-limit", over_the_limit, park, first=self._most_read)
        queue.consumers = {name: each for name, each in queue.consumers.items() if each.is_worth_keeping}

    def _observe(self, queue: FailQueue, waiting: Counter[str], api: Management) -> None:
        for name in waiting.keys() | queue.consumers.keys():
            health = queue.consumers.setdefault(name, ConsumerHealth())
            health.observe(self._clock(), waiting[name], _total_acks(api, self._live, name), queue.delay)


def _estimate_retrying(read: list[QueuedMessage], scale: float) -> Counter[str]:
    """Count the retrying messages by origin, taking those that were read as a sample of them all."""
    sample = Counter(message.origin for message in read)
    return Counter({origin: round(number * scale) for origin, number in sample.items()})


def _total_acks(api: Management, live: Live, queue: str) -> int:
    if queue not in live.queues:
        return 0
    row = api.call("GET", "queues", api.vhost, queue, allow=(404,), params={"columns": "message_stats.ack"})
    return int(((row or {}).get("message_stats") or {}).get("ack", 0))


def _not_enforced(org: int, reason: str) -> Finding:
    return Finding("retry-limit-refused", names.fail(org), "is not held to its retry limit.", reason, org)
