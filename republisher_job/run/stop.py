"""The one switch that ends a run early, and the time left to finish the inputs in hand."""

import threading
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from republisher_job.errors import RunFailedError

GRACE_SECONDS = 5  # with the release, inside the 10 s that Cloud Run leaves after SIGTERM
LAST_PUBLISH_SECONDS = 2  # before the deadline, for that publish to be confirmed and recorded
LAST_PULL_SECONDS = 2  # after a stop, for a pull that is on its way to be answered
LAST_ACK_SECONDS = 0.4  # after the deadline, for an ack that is on its way


class AckExpiredError(RunFailedError):
    """A subscription with exactly-once delivery refused acks, and will deliver those inputs again."""

    ack_ids: Collection[str] = ()


class AbandonedError(Exception):
    """The time to finish ran out. The run releases whatever the thread holds."""


class Stop:
    def __init__(self) -> None:
        self.reason: str | None = None
        self.error: Exception | None = None
        self.deadline = float("inf")
        self._publish_until = float("inf")
        self.abandoned = threading.Event()

    def request(self, reason: str, grace: float, error: Exception | None = None) -> None:
        """Ask the run to end within `grace` seconds. It takes no lock, so a signal handler may call it."""
        self.deadline = min(self.deadline, time.monotonic() + grace)
        publishing_seconds = max(grace - LAST_PUBLISH_SECONDS, grace / 2)
        self._publish_until = min(self._publish_until, time.monotonic() + publishing_seconds)
        self.error = self.error or error
        self.reason = self.reason or reason

    def check_time_to_publish(self) -> None:
        """Start no publish that the deadline may cut off: Pub/Sub could take it, with nothing recorded."""
        if time.monotonic() > self._publish_until:
            raise AbandonedError

    def sleep(self, seconds: float) -> None:
        if self.abandoned.wait(seconds):
            raise AbandonedError

    @contextmanager
    def on_error(self) -> Iterator[None]:
        """Turn an error in one thread into a stop of the whole run."""
        try:
            yield
        except AbandonedError:
            pass
        except Exception as error:
            self.request("error", GRACE_SECONDS, error)
