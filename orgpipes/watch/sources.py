"""Whether each thing that the watcher reads could be read the last time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from orgpipes.errors import Refusal
from orgpipes.watch.log import log, still_trying

FAILURES_UNTIL_UNHEALTHY = 3


@dataclass
class Source:
    name: str  # its label in the metrics
    title: str  # its name in the log
    problem: str = ""
    last_success: float = 0  # Unix time
    failures: int = 0  # in a row

    @property
    def is_up(self) -> bool:
        return not self.problem

    @property
    def is_healthy(self) -> bool:
        """A restart or a failover costs a read or two, and is no reason to fail a health check."""
        return self.failures < FAILURES_UNTIL_UNHEALTHY

    def succeeded(self) -> None:
        if self.problem:
            log(f"{self.title} is back.")
        self.problem, self.last_success, self.failures = "", time.time(), 0

    @contextmanager
    def outage_logged(self) -> Iterator[None]:
        """Swallow a Refusal, and mark the source as down. A reason is logged once, however long it lasts."""
        try:
            yield
        except Refusal as refusal:
            if str(refusal) != self.problem:
                log(still_trying(refusal), "error")
            self.problem = str(refusal)
            self.failures += 1
