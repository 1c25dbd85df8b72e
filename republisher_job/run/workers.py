"""Runs blocking calls on threads, and brings each answer back to the thread that asked."""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

from republisher_job.run.stop import GRACE_SECONDS, AbandonedError, Stop

Answer = TypeVar("Answer")


class CallWorkers:
    """Its threads are daemons, unlike a ThreadPoolExecutor's, so a stuck call cannot keep the job alive."""

    def __init__(self, threads: int, stop: Stop) -> None:
        self._threads, self._stop = threads, stop
        self._calls: SimpleQueue[tuple[Callable[[], Any], Callable[[Any], None]] | None] = SimpleQueue()
        self._answers: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.unanswered = 0
        self.has_failed = False
        for _ in range(threads):
            threading.Thread(target=self._work, daemon=True).start()

    def start(self, call: Callable[[], Answer], then: Callable[[Answer], None]) -> None:
        """Start a call. If it raises, the run is asked to stop and `then` is never called."""
        self.unanswered += 1
        self._calls.put((call, then))

    def handle_next_answer(self, seconds: float) -> None:
        """Wait this long at most for a call to end, and run its `then` on this thread."""
        with suppress(Empty):
            handle = self._answers.get(timeout=seconds)
            self.unanswered -= 1
            handle()

    def close(self) -> None:
        for _ in range(self._threads):
            self._calls.put(None)

    def _work(self) -> None:
        while task := self._calls.get():
            self._answers.put(self._answer(*task))
            del task  # an idle thread must not keep its last inputs in memory

    def _answer(self, call: Callable[[], Any], then: Callable[[Any], None]) -> Callable[[], None]:
        try:
            return partial(then, call())
        except Exception as error:
            return partial(self._fail, error)

    def _fail(self, error: Exception) -> None:
        if not isinstance(error, AbandonedError):
            self.has_failed = True
            self._stop.request("error", GRACE_SECONDS, error)
