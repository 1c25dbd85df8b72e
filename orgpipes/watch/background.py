"""Slow work runs in threads of its own, so that the database is polled on time."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Generic, TypeVar

Result = TypeVar("Result")


def in_background(work: Callable[[], Result], daemon: bool = True) -> Future[Result]:
    """Start the work. Unlike an executor's thread, a daemon does not hold up the exit after Ctrl-C."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=daemon).start()
    return future


class Repeated(Generic[Result]):
    """Work that runs in the background again and again, one run at a time."""

    def __init__(self) -> None:
        self._running: Future[Result] | None = None
        self._not_before = 0.0

    def is_due(self) -> bool:
        return self._running is None and time.monotonic() >= self._not_before

    def start(self, work: Callable[[], Result]) -> None:
        self._running = in_background(work)

    def has_ended(self) -> bool:
        return self._running is not None and self._running.done()

    def take_result(self) -> Result:
        """Return what the run that has ended gave, or raise what it raised."""
        assert self._running is not None
        finished, self._running = self._running, None
        return finished.result()

    def finish(self) -> None:
        """Wait for the run in progress."""
        if self._running:
            wait([self._running])

    def pause(self, seconds: float) -> None:
        self._not_before = time.monotonic() + seconds

    def start_over(self) -> None:
        """Ignore the run in progress, and make the next one due at once."""
        self._running, self._not_before = None, 0
