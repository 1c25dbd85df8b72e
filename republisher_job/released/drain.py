"""The two kinds of run, as adapters over today's one pipeline."""

import threading
from collections.abc import Callable, Sequence
from functools import cache
from typing import Protocol

from republisher_job.contract.message import Attributes
from republisher_job.released.audit import AuditLog
from republisher_job.run.from_files import FileSource
from republisher_job.run.leases import Leases
from republisher_job.run.ledger.contacts import ContactLedger
from republisher_job.run.pipeline import Pipeline, SourceOfInputs
from republisher_job.run.plan import Share, window_for
from republisher_job.run.publisher import BatchPublisher
from republisher_job.run.pubsub import PubSubConnection
from republisher_job.run.rate import RateLimiter
from republisher_job.run.stop import GRACE_SECONDS, Stop
from republisher_job.run.subscription import SubscriptionSource
from republisher_job.run.triage import Triage
from republisher_job.settings import JobSettings


class InputSource(Protocol):
    def work(self, size: int) -> None: ...

    def ending(self) -> str: ...


class _PipelineRun:
    """Several threads may call `work`. The first runs the pipeline, and the others wait for it."""

    def __init__(
        self,
        open_source: Callable[[], tuple[SourceOfInputs, Triage]],
        settings: JobSettings,
        publishes: PubSubConnection,
        audit: AuditLog,
        rate_limiter: RateLimiter | None,
        stop: Stop,
        ledger: ContactLedger | None,
    ) -> None:
        self._open_source, self._settings = cache(open_source), settings
        self._audit, self._stop, self._burst = audit, stop, rate_limiter.burst if rate_limiter else None
        self._publisher = BatchPublisher(settings, publishes, ledger, rate_limiter, audit, stop)
        self._lock = threading.Lock()
        self._ending = "no_answer"
        audit._has_outputs_to_show = settings.show_outputs

    def work(self, size: int) -> None:
        """Work on `size` inputs at a time until the run ends."""
        if not self._lock.acquire(blocking=False):
            with self._lock:
                return
        try:
            with self._stop.on_error():
                sized = self._settings.model_copy(update={"max_outstanding_messages": size})
                source, triage = self._open_source()
                window = window_for(sized, self._burst)
                self._ending = Pipeline(
                    source, triage, self._publisher, self._audit, window, self._stop
                ).run()
        finally:
            self._lock.release()

    def ending(self) -> str:
        """Say why the inputs ran out."""
        return self._ending


class Drain(_PipelineRun):
    def __init__(
        self,
        settings: JobSettings,
        pulls: PubSubConnection,
        publishes: PubSubConnection,
        leases: Leases,
        audit: AuditLog,
        rate_limiter: RateLimiter | None,
        stop: Stop,
        contact_ledger: ContactLedger | None = None,
    ) -> None:
        def open_source() -> tuple[SourceOfInputs, Triage]:
            source = SubscriptionSource(settings, pulls, leases, stop)
            return source, Triage(settings, contact_ledger, False, source.may_be_ordered)

        super().__init__(open_source, settings, publishes, audit, rate_limiter, stop, contact_ledger)

    def work(self, size: int) -> None:
        super().work(size)
        if self._ending == "max_inputs":
            self._stop.request("max_inputs", GRACE_SECONDS)


class FileReplay(_PipelineRun):
    def __init__(
        self,
        settings: JobSettings,
        names: Sequence[str],
        supplied: Attributes,
        share: Share,
        publishes: PubSubConnection,
        audit: AuditLog,
        rate_limiter: RateLimiter | None,
        stop: Stop,
        ledger: ContactLedger | None,
    ) -> None:
        def open_source() -> tuple[SourceOfInputs, Triage]:
            return FileSource(settings, names, supplied, share), Triage(settings, ledger, from_files=True)

        super().__init__(open_source, settings, publishes, audit, rate_limiter, stop, ledger)
