"""One task from start to summary: the checks, the clock and the signals."""

import os
import signal
import threading
import time
from collections.abc import Sequence

from republisher_job.contract.message import Attributes
from republisher_job.log import log
from republisher_job.run.leases import Leases
from republisher_job.run.ledger.contacts import ContactLedger
from republisher_job.run.pipeline import Pipeline, SourceOfInputs
from republisher_job.run.plan import TaskLimits, limits_for, output_topics, window_for
from republisher_job.run.publisher import BatchPublisher
from republisher_job.run.pubsub import PubSubConnection
from republisher_job.run.rate import RateLimiter
from republisher_job.run.report import RunReport
from republisher_job.run.stop import GRACE_SECONDS, LAST_ACK_SECONDS, LAST_PULL_SECONDS, Stop
from republisher_job.run.subscription import SubscriptionSource
from republisher_job.run.summary import summarise
from republisher_job.run.triage import Triage
from republisher_job.settings import JobSettings

PROGRESS_SECONDS = 10


def run(settings: JobSettings, files: Sequence[str] = (), supplied: Attributes | None = None) -> int:
    """Replay the files, or else the subscription, and return the exit code."""
    index, count = int(os.getenv("CLOUD_RUN_TASK_INDEX", "0")), int(os.getenv("CLOUD_RUN_TASK_COUNT", "1"))
    limits = limits_for(settings, index, count, from_files=bool(files))
    if index >= limits.share.tasks:
        return summarise("spare_task", None, RunReport(), bool(files))
    return Task(settings, limits, files, supplied or {}).run()


class Task:
    def __init__(
        self, settings: JobSettings, limits: TaskLimits, files: Sequence[str], supplied: Attributes
    ) -> None:
        self._settings, self._limits, self._files, self._supplied = settings, limits, files, supplied
        self._subscription = settings.path("subscriptions", settings.subscription)
        self._stop, self._report = Stop(), RunReport(settings.show_outputs)
        self._ledger = ContactLedger(settings.ledger) if settings.ledger else None
        # Closing a connection cancels its calls, and these three must end at different times.
        self._pulls = PubSubConnection(self._stop)
        self._publishes = PubSubConnection(self._stop)
        self._acks = PubSubConnection(Stop())
        self._leases = Leases(self._acks, self._subscription, limits.lease_seconds)
        self._ending = "error"

    def run(self) -> int:
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: self._stop.request("signal", GRACE_SECONDS))
        self._log_start()
        worker = threading.Thread(target=self._work, daemon=True)
        worker.start()
        self._watch(worker)
        self._shut_down(worker)
        return summarise(self._stop.reason or self._ending, self._stop.error, self._report, bool(self._files))

    def _log_start(self) -> None:
        settings = self._settings
        verb = "Dry run of" if settings.dry_run else "Replaying" if self._files else "Draining"
        inputs = ", ".join(self._files) or self._subscription
        log("INFO", "start", f"{verb} {inputs}.", settings=settings.to_env())
        if self._files and not settings.ledger:
            log("WARNING", "ledger", "With no REPUBLISHER_LEDGER, a second run sends these files again.")

    def _work(self) -> None:
        settings, report, stop = self._settings, self._report, self._stop
        with stop.on_error():
            self._check_resources()
            if self._ledger:
                self._ledger.open(settings, self._limits.share, stop)
            rate = self._limits.contacts_per_second
            rate_limiter = RateLimiter(rate, stop) if rate else None
            publisher = BatchPublisher(settings, self._publishes, self._ledger, rate_limiter, report, stop)
            window = window_for(settings, rate_limiter.burst if rate_limiter else None)
            self._ending = Pipeline(*self._source_and_triage(), publisher, report, window, stop).run()

    def _check_resources(self) -> None:
        topics = list(output_topics(self._settings))
        if not self._files:
            self._pulls.check(self._subscription)
            topics.append(self._settings.errors_topic)
        if not self._settings.dry_run:
            for topic in topics:
                self._pulls.check(self._settings.path("topics", topic))

    def _source_and_triage(self) -> tuple[SourceOfInputs, Triage]:
        settings = self._settings
        if self._files:
            from republisher_job.run.from_files import FileSource  # the file readers are slow to import

            files = FileSource(settings, self._files, self._supplied, self._limits.share)
            return files, Triage(settings, self._ledger, from_files=True)
        source = SubscriptionSource(settings, self._pulls, self._leases, self._stop)
        source.warn_of_a_short_idle_time()
        return source, Triage(settings, self._ledger, from_files=False, is_ordered=source.may_be_ordered)

    def _watch(self, worker: threading.Thread) -> None:
        started = reported = time.monotonic()
        while worker.is_alive() and not self._stop.reason:
            worker.join(0.05)
            now = time.monotonic()
            if self._limits.stop_after_seconds and now - started > self._limits.stop_after_seconds:
                self._stop.request("timeout", self._limits.finish_seconds)
            if now - reported > PROGRESS_SECONDS:
                reported = now
                log("INFO", "progress", self._report.describe(), **self._report.counts())

    def _shut_down(self, worker: threading.Thread) -> None:
        """Let the inputs in hand finish until the deadline, and release the rest."""
        # If a pull is cancelled as it is answered, its inputs stay leased with nobody to release them.
        worker.join(min(LAST_PULL_SECONDS, self._stop.deadline - time.monotonic()))
        self._pulls.close()
        while worker.is_alive() and time.monotonic() < self._stop.deadline:  # a signal can bring it forward
            worker.join(0.05)
        self._stop.abandoned.set()
        self._publishes.close()
        worker.join(2 * LAST_ACK_SECONDS)  # the pipeline waits half of this for an ack, and then reports
        patience = 2 if self._stop.reason == "signal" else 20
        if not self._leases.release(patience):
            seconds = self._limits.lease_seconds
            log("WARNING", "lease", f"Held inputs were not released; they return within {seconds} s.")
        self._acks.close()
        if self._ledger:
            self._ledger.close(patience)
