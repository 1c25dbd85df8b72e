"""The watcher's one kind of periodic work, and the log in which it tells how that goes.

The log is on stderr: one JSON object a line, or text on a terminal.
The watcher runs for months, so a lasting problem is told once.
"""

import io
import json
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from datetime import UTC, datetime

from orgpipes import audit
from orgpipes.checks.finding import Finding, gravest_first
from orgpipes.errors import Refusal
from orgpipes.report import findings as report
from orgpipes.text import printable

RETRY_SECONDS = 5

_LOG_LEVELS = {"stop": "error", "error": "error", "warning": "warning", "note": "info"}
_NOT_IN_MESSAGE = ("audit", "time", "who", "action")


@dataclass
class Source:
    """Something that the watcher reads or writes, and whether that worked the last time."""

    name: str  # its label in the metrics
    title: str  # its name in the log
    problem: str = ""
    last_success: float = 0  # Unix time
    failures: int = 0  # in a row
    failures_allowed: int = 2  # a restart or a failover costs a try or two, and should fail no health check

    @property
    def is_up(self) -> bool:
        return not self.problem

    @property
    def is_healthy(self) -> bool:
        return self.failures <= self.failures_allowed

    def report(self, problem: str) -> None:
        """Take in how one try went. "" is a success. A problem is logged once, however long it lasts."""
        earlier, self.problem = self.problem, problem
        if problem:
            self.failures += 1
        else:
            self.last_success, self.failures = time.time(), 0
        # Last, so that whoever has read the line finds the same in the metrics.
        if problem and problem != earlier:
            log(f"{problem.rstrip('.')}. Still trying.", "error")
        elif earlier and not problem:
            log(f"{self.title} is back.")


class Task:
    """Runs `work` again and again in a thread of its own, so that no slow task holds up another.

    `work` returns the seconds until its next run. If it raises Refusal, the source is down until a run works.
    """

    def __init__(
        self,
        source: Source,
        work: Callable[[], float],
        retry_seconds: float = RETRY_SECONDS,
        *,
        must_finish: bool = False,
    ) -> None:
        self.source, self._work, self._retry_seconds = source, work, retry_seconds
        self._must_finish = must_finish
        self._is_woken, self._is_stopping = threading.Event(), False
        self._running = threading.Lock()

    def start(self) -> Future[None]:
        """Start the thread. The future ends only if the work crashes."""
        crash: Future[None] = Future()

        def run() -> None:
            try:
                while not self._is_stopping:
                    self._is_woken.wait(self.run_once())
                    self._is_woken.clear()
            except Exception as error:
                crash.set_exception(error)

        threading.Thread(target=run, daemon=True).start()
        return crash

    def run_once(self) -> float:
        with self._running:
            try:
                pause = self._work()
            except Refusal as refusal:
                self.source.report(str(refusal))
                return self._retry_seconds
            self.source.report("")
            return pause

    def wake(self) -> None:
        """End the pause, or leave out the next one if a run is in progress."""
        self._is_woken.set()

    def stop(self) -> None:
        """Let no other run start."""
        self._is_stopping = True

    def finish(self) -> None:
        """Wait for the run in progress, if it changes something and so must not be cut short."""
        if self._must_finish:
            self._running.acquire()


class FindingLog:
    """Logs a finding when it first appears, and again only after it has been gone."""

    def __init__(self) -> None:
        self._recent: set[tuple[str, str]] = set()
        self._earlier: set[tuple[str, str]] = set()

    def add(self, findings: Iterable[Finding]) -> None:
        by_key = {(finding.code, finding.object): finding for finding in findings}
        known = self._recent | self._earlier
        new = (finding for key, finding in by_key.items() if key not in known)
        for level, line in report.lines(gravest_first(new)):
            log(f"{level}: {line}", _LOG_LEVELS[level])
        self._recent.update(by_key)

    def forget_those_gone(self) -> None:
        """Forget the findings that have not been added since the last call."""
        self._earlier, self._recent = self._recent, set()


def log(text: str, level: str = "info", entry: audit.Entry | None = None) -> None:
    """Write one line. The keys of `entry` are added to its JSON."""
    now = datetime.now(UTC)
    stream = sys.stderr.stream if isinstance(sys.stderr, _LinesToLog) else sys.stderr
    if stream.isatty():
        line = f"{now.astimezone():%Y-%m-%d %H:%M:%S %z} {level:7} {printable(text)}"
    else:
        time = now.isoformat(timespec="seconds")
        line = json.dumps({"time": time, "level": level, "message": text, **(entry or {})})
    stream.write(f"{line}\n")  # one write, or another thread's line could land inside this one
    stream.flush()


@contextmanager
def in_one_format() -> Iterator[None]:
    """Bring into the log's format what the code shared with other commands writes on stderr."""
    with audit.written_by(_log_audit_entry), redirect_stderr(_LinesToLog()):
        yield


class _LinesToLog(io.StringIO):
    def __init__(self) -> None:
        super().__init__()
        self.stream = sys.stderr

    def write(self, text: str) -> int:
        if text.strip():
            log(text.strip())
        return len(text)


def _log_audit_entry(entry: audit.Entry) -> None:
    """Write an audit line, with its own keys beside those that every line has."""
    facts = (
        f"{key} {json.dumps(value) if isinstance(value, dict) else value}"
        for key, value in entry.items()
        if key not in _NOT_IN_MESSAGE and value
    )
    log(f"{entry['action']}: {', '.join(facts)}", "info", entry)
