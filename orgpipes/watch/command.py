"""Runs the user's command after the wanted objects have changed."""

import subprocess
import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from orgpipes.settings.stack import Settings
from orgpipes.topology.fleet import wanted_for
from orgpipes.topology.orgs import Database, Org
from orgpipes.watch.background import in_background
from orgpipes.watch.log import log

LONGEST_BURST_POLLS = 5  # so that a database that never goes quiet is still acted on
LONGEST_RETRY_SECONDS = 60


@dataclass(frozen=True)
class Watcher:
    """Decides when the command runs."""

    seen: int  # the hash of the topology at the last poll
    pending: bool = False  # it has changed since the command last started, or that run failed
    unsettled: int = 0  # polls in a row that saw a change
    failures: int = 0
    not_before: float = 0

    def polled(self, topology: int) -> "Watcher":
        if topology == self.seen:
            return replace(self, unsettled=0)
        return replace(self, seen=topology, pending=True, unsettled=self.unsettled + 1, not_before=0)

    def due(self, now: float) -> bool:
        is_in_a_burst = 0 < self.unsettled < LONGEST_BURST_POLLS
        return self.pending and not is_in_a_burst and now >= self.not_before

    def started(self) -> "Watcher":
        return replace(self, pending=False, unsettled=0)

    def ended(self, succeeded: bool, now: float) -> "Watcher":
        if succeeded:
            return replace(self, failures=0)
        pause = 0 if self.pending else min(2**self.failures, LONGEST_RETRY_SECONDS)
        return replace(self, pending=True, failures=self.failures + 1, not_before=now + pause)


class TopologyHasher:
    """Hashes the wanted objects, which a change such as an org's new name leaves alone."""

    def __init__(self) -> None:
        # Working out an org's objects takes longer than reading its row, and few rows change.
        self._hashes: dict[Org, int] = {}
        self._settings: Settings | None = None

    def hash(self, database: Database, settings: Settings) -> int:
        known = self._hashes if settings is self._settings else {}
        self._hashes = {org: known.get(org) or hash(wanted_for(org, settings)) for org in database.orgs}
        self._settings = settings
        return hash(tuple(self._hashes.values()))


class CommandRunner:
    """Polls go on while the command runs. Otherwise a flag that it read, and that went back, is missed."""

    def __init__(self, command: Sequence[str], at_start: bool, database: Database, settings: Settings):
        self._command = command
        self._hasher = TopologyHasher()
        self._watcher = Watcher(self._hasher.hash(database, settings), pending=at_start)
        self._running: Future[bool] | None = None

    def polled(self, database: Database, settings: Settings) -> None:
        self._watcher = self._watcher.polled(self._hasher.hash(database, settings))

    def run_if_due(self) -> None:
        if self._running and self._running.done():
            self._watcher = self._watcher.ended(self._running.result(), time.monotonic())
            self._running = None
        if not self._running and self._watcher.due(time.monotonic()):
            self._watcher = self._watcher.started()
            # No daemon thread: after Ctrl-C a deploy needs time to release its lock.
            self._running = in_background(self._run, daemon=False)

    def finish(self) -> None:
        """Wait for the run in progress."""
        if self._running:
            self._running.result()

    def _run(self) -> bool:
        log(f"Running {self._command[0]}.")  # not its arguments, which may hold a token
        try:
            code = subprocess.run(self._command, stdin=subprocess.DEVNULL).returncode
        except OSError as error:
            log(f"It could not start: {error.strerror}. It will be run again.", "error")
            return False
        if code:
            log(f"It failed with exit code {code}, and will be run again.", "error")
        else:
            log("It succeeded.")
        return code == 0
