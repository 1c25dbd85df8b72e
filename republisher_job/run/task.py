"""One task from start to summary: the checks before the first pull, the clock and the signals."""

import os
import signal
import time
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote

from republisher_job.contract.message import Attributes
from republisher_job.errors import AbandonedError, CannotRunError
from republisher_job.log import Interval, log
from republisher_job.run.inputs import FileSource, InputSource, Leases, SubscriptionSource, is_pipe
from republisher_job.run.ledger import FolderStore, Ledger, LedgerStore, Share
from republisher_job.run.pipeline import Pipeline, Stop, Window
from republisher_job.run.pubsub import PubSubConnection
from republisher_job.run.report import RunReport, log_repeat_commands, summarise
from republisher_job.run.triage import Triage
from republisher_job.settings import LEDGER_OFF, PLACEHOLDER, JobSettings

PROGRESS_SECONDS = 10
LAST_PULL_SECONDS = 2  # after a stop, for a pull that is on its way to be answered
CLOSING_SECONDS = 2  # after a signal, for the release of the inputs, and again for that of the ledger


def run(settings: JobSettings, files: list[str], supplied: Attributes, command: Sequence[str]) -> int:
    """Replay the files, or else the subscription, and return the exit code. `command` would do it again."""
    _refuse_an_unsafe_retry(settings)
    index, count = int(os.getenv("CLOUD_RUN_TASK_INDEX", "0")), int(os.getenv("CLOUD_RUN_TASK_COUNT", "1"))
    share = Share(index, 1 if needs_one_task(settings, bool(files)) else count)
    if index >= share.tasks:
        return summarise("spare_task", None, RunReport())
    return Task(settings, share, files, supplied).run(command)


def needs_one_task(settings: JobSettings, from_files: bool) -> bool:
    if settings.dry_run or settings.max_inputs or settings.only:
        return True  # tasks cannot share a count, or tell each other which ids they have found
    if from_files:
        return False
    if settings.ledger != LEDGER_OFF:
        return True  # Pub/Sub could give two tasks the same contact at the same moment
    # What one task leaves in the subscription, the next would take again.
    return bool(settings.where or settings.published_after or settings.published_before)


def timeout_margin(timeout_seconds: float) -> float:
    """Say how long before its timeout a task stops. The timeout also covers a start-up we cannot see."""
    return min(60, timeout_seconds / 2)


def _refuse_an_unsafe_retry(settings: JobSettings) -> None:
    """Cloud Run starts a failed task again, three times by default, and work that is left fails a task."""
    sends_more = settings.resend or settings.max_inputs or settings.ledger == LEDGER_OFF
    if os.getenv("CLOUD_RUN_TASK_ATTEMPT", "0") != "0" and sends_more and not settings.dry_run:
        raise CannotRunError(
            "Cloud Run is retrying a failed task, which would send more than was asked, so nothing is sent."
            " Read the first attempt's summary, and set the job's maximum retries to 0."
        )


def _ledger_store(settings: JobSettings) -> "LedgerStore | None":
    place = settings.ledger
    if place == LEDGER_OFF:
        return None
    if place and place.startswith("gs://"):
        from republisher_job.run.ledger_bucket import BucketStore  # Google's client is slow to import

        return BucketStore(place, settings.ledger_days)
    if place:
        return FolderStore(place)
    if os.getenv("CLOUD_RUN_JOB"):
        raise CannotRunError(
            "On Cloud Run the default ledger would vanish with the task."
            " Set REPUBLISHER_LEDGER to gs://BUCKET/PREFIX, or to off."
        )
    state = os.getenv("XDG_STATE_HOME", "")
    home = state if Path(state).is_absolute() else "~/.local/state"  # as the XDG specification asks
    return FolderStore(f"{home}/republisher/{quote(settings.project, safe='')}")


class Task:
    def __init__(self, settings: JobSettings, share: Share, files: list[str], supplied: Attributes) -> None:
        self._settings, self._share, self._files, self._supplied = settings, share, files, supplied
        self._subscription = settings.path("subscriptions", settings.subscription)
        self._stop, self._report = Stop(), RunReport(settings.show_outputs)
        self._ledger = Ledger(_ledger_store(settings))
        # Closing a connection cancels its calls, and these three must end at different times.
        self._pulls, self._publishes, self._acks = PubSubConnection(), PubSubConnection(), PubSubConnection()
        self._leases = Leases(self._acks, self._subscription, settings.idle_seconds)
        self._source: InputSource | None = None
        self._started, self._progress = time.monotonic(), Interval(PROGRESS_SECONDS)

    def run(self, command: Sequence[str]) -> int:
        settings = self._settings
        verb = "Dry run of" if settings.dry_run else "Replaying" if self._files else "Draining"
        inputs = ", ".join(self._files) or self._subscription
        log("INFO", "start", f"{verb} {inputs}.", settings=settings.to_env())
        ending = "error"
        try:
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, self._on_signal)
            ending = self._prepare().run(self._watch_the_clock)
        except AbandonedError:
            pass
        except Exception as error:
            self._stop.request("error", error)
        self._shut_down()
        if not settings.dry_run:
            # Another run knows a repeat only by the ledger, and only in an input that keeps its id.
            can_find_again = self._ledger.is_on and not any(map(is_pipe, self._files))
            log_repeat_commands(self._report, command, can_find_again)
        return summarise(self._stop.reason or ending, self._stop.error, self._report, self._ledger.is_new)

    def _on_signal(self, *_: object) -> None:
        is_preparing = not (self._source or self._stop.reason)
        self._stop.request("signal")
        if is_preparing:  # nothing is taken yet, so there is nothing to finish
            raise AbandonedError

    def _prepare(self) -> Pipeline:
        settings, ledger = self._settings, self._ledger
        self._check_resources()
        ledger.open(self._share, settings.dry_run, settings.resend)
        if self._files:
            self._source = FileSource(self._files, self._supplied, settings, self._share)
            triage = Triage(settings, ledger, from_files=True)
        else:
            follows_a_kill = not settings.dry_run and ledger.note_leases(self._subscription)
            self._source = source = SubscriptionSource(settings, self._pulls, self._leases, follows_a_kill)
            triage = Triage(settings, ledger, from_files=False, is_ordered=source.may_be_ordered)
        window = Window.of(settings, self._share.tasks)
        return Pipeline(
            settings, window, self._source, triage, self._publishes, ledger, self._report, self._stop
        )

    def _check_resources(self) -> None:
        settings = self._settings
        is_template = PLACEHOLDER.search(settings.topic_name)
        topics = list(settings.allowed_topics) if is_template else [settings.topic_name]
        if not self._files:
            self._pulls.check_access(self._subscription)
            topics.append(settings.errors_topic)
        for topic in () if settings.dry_run else topics:
            self._pulls.check_access(settings.path("topics", topic))
            self._pulls.check_keeps_messages(settings.path("topics", topic))

    def _watch_the_clock(self) -> None:
        now, timeout = time.monotonic(), self._settings.timeout_seconds
        if timeout and now - self._started > timeout - timeout_margin(timeout):
            # The inputs in hand get half of what is left: one that is cut off is partly sent.
            self._stop.request("timeout", grace=timeout_margin(timeout) / 2)
        # Not at once: if a pull is cancelled as it is answered, nobody can release its inputs.
        if now > self._stop.requested_at + LAST_PULL_SECONDS:
            self._pulls.close()
        if self._progress.is_due():
            log("INFO", "progress", self._report.describe(), **self._report.counts())

    def _shut_down(self) -> None:
        self._pulls.close()
        self._publishes.close()
        patience = CLOSING_SECONDS if self._stop.reason == "signal" else 20
        if not (released := self._leases.release(patience)):
            seconds = self._leases.seconds
            log("WARNING", "lease", f"Held inputs were not released; they return within {seconds} s.")
        self._acks.close()
        nothing_is_hidden = isinstance(self._source, SubscriptionSource) and self._source.has_seen_everything
        self._ledger.close(patience, left_no_lease=released and nothing_is_hidden)
