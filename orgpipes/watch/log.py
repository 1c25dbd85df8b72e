"""The watcher's log, on stderr: one JSON object a line, or text on a terminal.

The watcher runs for months, so a lasting problem is told once.
"""

import io
import json
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stderr
from datetime import UTC, datetime

from orgpipes import audit
from orgpipes.checks.finding import Finding, gravest_first
from orgpipes.errors import Refusal
from orgpipes.report import findings as report
from orgpipes.text import printable

_LOG_LEVELS = {"stop": "error", "error": "error", "warning": "warning", "note": "info"}
_NOT_IN_MESSAGE = ("audit", "time", "who", "action")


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


def log_findings(findings: Iterable[Finding]) -> None:
    for level, line in report.lines(gravest_first(findings)):
        log(f"{level}: {line}", _LOG_LEVELS[level])


def still_trying(refusal: Refusal) -> str:
    return f"{str(refusal).rstrip('.')}. Still trying."


class ProblemLog:
    """Logs a problem when it first appears, and again only after it has been gone."""

    def __init__(self) -> None:
        self._recent: set[str] = set()
        self._earlier: set[str] = set()

    def add(self, problems: Iterable[str]) -> None:
        for problem in problems:
            if problem not in self._recent and problem not in self._earlier:
                log(problem, "error")
            self._recent.add(problem)

    def forget_those_gone(self) -> None:
        """Forget the problems that have not been added since the last call."""
        self._earlier, self._recent = self._recent, set()
