"""The work that reads messages over AMQP: counting the unrouted ones, and enforcing the retry limit."""

from collections import Counter
from functools import partial

from orgpipes.checks.finding import Finding
from orgpipes.retries.retry_limit import LimitResult, RetryLimiter
from orgpipes.retries.unrouted import count_unrouted
from orgpipes.watch.background import Repeated
from orgpipes.watch.log import log_findings
from orgpipes.watch.look import Look
from orgpipes.watch.sources import Source

LIMIT_PAUSE_SECONDS = 5  # the limiter reads a queue only when its delay calls for it


class UnroutedCounter:
    def __init__(self, pause: float) -> None:
        self.source = Source("unrouted", "The count of unrouted messages")
        self.by_org: Counter[int | None] | None = None
        self._pause = pause
        self._runs: Repeated[Counter[int | None]] = Repeated()

    def step(self, look: Look) -> None:
        if self._runs.has_ended():
            self._runs.pause(self._pause)
            self.by_org = None
            with self.source.outage_logged():
                self.by_org = self._runs.take_result()
                self.source.succeeded()
        if self._runs.is_due():
            self._runs.start(partial(count_unrouted, look.config.amqp, look.live))


class LimitEnforcer:
    def __init__(self, pause: float) -> None:
        self.source = Source("retry_limit", "The retry limit")
        self.findings: tuple[Finding, ...] = ()
        self.slowed_orgs: frozenset[int] = frozenset()
        self._pause = min(pause, LIMIT_PAUSE_SECONDS)
        self._limiter = RetryLimiter()
        self._runs: Repeated[LimitResult] = Repeated()

    def step(self, look: Look) -> None:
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
