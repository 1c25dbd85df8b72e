"""Parks the messages that have been rejected `retryLimit` times, unless their consumer is down."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from orgpipes.broker.amqp import AmqpConnection, AmqpError, ChannelClosedError
from orgpipes.broker.management import Management
from orgpipes.broker.message import QueuedMessage
from orgpipes.checks.backlogs import quorum_refusal
from orgpipes.checks.finding import Finding
from orgpipes.errors import Refusal
from orgpipes.retries.consumer_health import ConsumerHealth
from orgpipes.retries.limits import delay_seconds
from orgpipes.retries.scanner import QueueScanner
from orgpipes.retries.twins import may_be_twin
from orgpipes.settings.stack import Config
from orgpipes.topology import names
from orgpipes.topology.live import LAG_SECONDS, Live

# A message cannot expire while we hold it, so a read must be short. The others reach the front in their turn.
MOST_READ = 2_000
LONGEST_PAUSE_SECONDS = 30


@dataclass(frozen=True)
class LimitResult:
    findings: tuple[Finding, ...] = ()
    down_orgs: frozenset[int] = frozenset()


class RetryLimiter:
    """Remembers how each consumer has been doing from one call to the next. Use one thread at a time."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._next_read: dict[int, float] = {}
        self._health: defaultdict[int, dict[str, ConsumerHealth]] = defaultdict(dict)  # by org and queue
        self._refusals: dict[int, Finding] = {}

    def enforce(self, config: Config, live: Live) -> LimitResult:
        """Read the fail queues that are due for it. Connects only if there is one."""
        limits = _limits(config, live)
        quorum = {org: finding for org in limits if (finding := quorum_refusal(org, live))}
        orgs = [org for org in limits if org not in quorum]
        if due := [org for org in orgs if self._is_due(org, live)]:
            with AmqpConnection(config.amqp) as connection, Management(config.management) as api:
                scanner = QueueScanner(config.amqp, live, connection, send_overdue=True)
                for org in due:
                    self._enforce_for(org, limits[org], scanner, api)
        down = [(org, queue) for org in orgs for queue, health in self._health[org].items() if health.is_down]
        refusals = [self._refusals[org] for org in orgs if org in self._refusals]
        findings = (*quorum.values(), *refusals, *(_endpoint_down(org, queue) for org, queue in down))
        return LimitResult(findings, frozenset(org for org, _ in down))

    def _is_due(self, org: int, live: Live) -> bool:
        queue = live.queues[names.fail(org)]
        is_in_doubt = org in self._refusals or any(health.period for health in self._health[org].values())
        if (queue.messages == 0 and not is_in_doubt) or self._clock() < self._next_read.get(org, 0):
            return False
        delay = delay_seconds(live, names.fail(org))
        # Nothing goes round in a queue that has no delay or is blocked, and a read would hide the block.
        return delay is not None and (queue.messages == 0 or queue.idle_seconds <= delay + LAG_SECONDS)

    def _enforce_for(self, org: int, limit: int, scanner: QueueScanner, api: Management) -> None:
        """Park what is over the limit. Trouble with one org's queues must not cost the others their limit."""
        delay = delay_seconds(scanner.live, names.fail(org)) or 0
        # Twice in each delay, so that no message goes round unseen.
        self._next_read[org] = self._clock() + min(delay / 2, LONGEST_PAUSE_SECONDS)
        self._refusals.pop(org, None)
        try:
            self._park_over_limit(org, limit, delay, scanner, api)
        except Refusal as refusal:
            if isinstance(refusal, AmqpError) and not isinstance(refusal, ChannelClosedError):
                raise  # the connection is of no use to any org
            self._refusals[org] = _not_enforced(org, str(refusal))
        healths = self._health[org]
        self._health[org] = {queue: health for queue, health in healths.items() if health.is_worth_keeping}

    def _park_over_limit(
        self, org: int, limit: int, delay: float, scanner: QueueScanner, api: Management
    ) -> None:
        healths, depth = self._health[org], scanner.depth(names.fail(org))

        def observe(waiting: Counter[str]) -> None:
            for queue in waiting.keys() | healths.keys():
                health = healths.setdefault(queue, ConsumerHealth())
                health.observe(self._clock(), waiting[queue], _total_acks(api, scanner.live, queue), delay)

        def handle(read: list[QueuedMessage]) -> list[QueuedMessage]:
            # To be sure of a twin takes a read of all org.N.dead, and these were not rejected anyway.
            messages = [message for message in read if not may_be_twin(message, scanner.live)]
            observe(_estimate_retrying(messages, scale=max(depth / len(read), 1)))
            over = [m for m in messages if m.retries >= limit and healths[m.origin].allows_parking]
            parked = scanner.park_each(over)
            for message in parked:
                healths[message.origin].parked_since_last_ack += 1
            if len(parked) < len(over):
                why = f"{names.parked(org)} is full, they are too large, or they bear another user's user_id."
                self._refusals[org] = _not_enforced(org, f"Some messages were not parked: {why}")
            return parked

        if depth:
            scanner.scan(org, names.fail(org), handle, "retry-limit", first=MOST_READ, with_twins=True)
        else:
            observe(Counter())


def _limits(config: Config, live: Live) -> dict[int, int]:
    orgs = (names.org_of(name) for name in live.queues if names.is_fail_queue(name))
    limits = {org: config.settings.retry_limit_of(org) for org in orgs if org is not None}
    return {org: limit for org, limit in limits.items() if limit}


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


def _endpoint_down(org: int, queue: str) -> Finding:
    return Finding(
        "endpoint-down",
        str(queue),
        "has nearly all its messages rejected, so the retry limit parks none of them.",
        f"Fix its consumer. If the messages are at fault after all, see: orgpipes retries show --org {org}",
        org,
    )
