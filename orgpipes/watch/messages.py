"""The work that reads messages over AMQP: counting some, and enforcing the retry limit."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

from orgpipes.checks.finding import Finding
from orgpipes.retries.dead_letters import count_causes
from orgpipes.retries.retry_limit import LimitResult, RetryLimiter
from orgpipes.retries.unrouted import count_unrouted
from orgpipes.settings.stack import AmqpSettings
from orgpipes.topology.live import Live
from orgpipes.watch.background import Repeated
from orgpipes.watch.log import log_findings
from orgpipes.watch.look import BrokerLook
from orgpipes.watch.sources import Source

LIMIT_PAUSE_SECONDS = 5  # the limiter reads a queue only when its delay calls for it


Key = TypeVar("Key")


class MessageCounter(Generic[Key]):
    """Reads messages and puts them back, to count them by what the broker's statistics do not tell."""

    def __init__(self, source: Source, count: Callable[[AmqpSettings, Live], Counter[Key]], pause: float):
        self.source = source
        self.by_org: Counter[Key] | None = None  # None where they could not be read
        self._count, self._pause = count, pause
        self._runs: Repeated[Counter[Key]] = Repeated()

    def step(self, look: BrokerLook) -> None:
        if not look.config.amqp.url:  # a choice, not an outage
            self.source.succeeded()
            return
        if self._runs.has_ended():
            self._runs.pause(self._pause)
            counts = None
            with self.source.outage_logged():
                counts = self._runs.take_result()
                self.source.succeeded()
            self.by_org = counts
        if self._runs.is_due():
            self._runs.start(partial(self._count, look.config.amqp, look.live))


class UnroutedCounter(MessageCounter[int | None]):
    def __init__(self, pause: float) -> None:
        super().__init__(Source("unrouted", "The count of unrouted messages"), count_unrouted, pause)


class DeadLetterCounter(MessageCounter[tuple[int, str]]):
    """Counts by org and cause."""

    def __init__(self, pause: float) -> None:
        super().__init__(Source("dead_letters", "The count of dead letters"), count_causes, pause)


class LimitEnforcer:
    def __init__(self, pause: float) -> None:
        self.source = Source("retry_limit", "The retry limit")
        self.findings: tuple[Finding, ...] = ()
        self.slowed_orgs: frozenset[int] = frozenset()
        self._pause = min(pause, LIMIT_PAUSE_SECONDS)
        self._limiter = RetryLimiter()
        self._runs: Repeated[LimitResult] = Repeated()

    def step(self, look: BrokerLook) -> None:
        if self._runs.has_ended():
            self._runs.pause(self._pause)
            with self.source.outage_logged():
                result = self._runs.take_result()
                self.source.succeeded()
                self._log_new(result.findings)
                self.findings, self.slowed_orgs = result.findings, result.down_orgs
        if self._runs.is_due():
            self._runs.start(partial(self._limiter.enforce, look.config, look.live))

    def finish(self) -> None:
        """Wait for the move in hand."""
        self._runs.finish()

    def _log_new(self, findings: tuple[Finding, ...]) -> None:
        known = {(finding.code, finding.object) for finding in self.findings}
        log_findings(finding for finding in findings if (finding.code, finding.object) not in known)
