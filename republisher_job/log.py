"""A run's log: one Cloud Logging JSON object a line, or plain text on a terminal."""

import os
import sys
import threading
import time
from datetime import UTC, datetime
from functools import lru_cache
from typing import TextIO

from republisher_job.contract.rawjson import encode

_RESULTS = ("input", "output", "summary")  # these go to stdout; progress and problems go to stderr
_lock = threading.Lock()


class Interval:
    """Says when something that is done every so many seconds is due."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._done_at = seconds, time.monotonic()

    def is_due(self) -> bool:
        if due := time.monotonic() - self._done_at > self._seconds:
            self._done_at = time.monotonic()
        return due


def log(severity: str, event: str, message: str, **details: object) -> None:
    write_lines(event, [format_line(severity, event, message, **details)])


def format_line(severity: str, event: str, message: str, **details: object) -> str:
    now = datetime.now(UTC)
    if _is_terminal(_stream(event)):
        return f"{now:%H:%M:%S} {severity:7} {printable(message)}\n"
    entry = {"severity": severity, "message": message, "time": now, "event": event, **details}
    entry["execution"] = os.getenv("CLOUD_RUN_EXECUTION", "local")
    entry["task"] = int(os.getenv("CLOUD_RUN_TASK_INDEX", "0"))
    try:
        return encode(entry).decode() + "\n"
    except UnicodeEncodeError:  # a file name that is not UTF-8
        escaped = {key: printable(value) for key, value in entry.items() if isinstance(value, str)}
        return encode(entry | escaped).decode() + "\n"


def write_lines(event: str, lines: list[str]) -> None:
    stream = _stream(event)
    with _lock:
        stream.write("".join(lines))
        stream.flush()


def printable(text: str) -> str:
    """Escape what could steer a terminal, since names and attribute values come from outside."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def _stream(event: str) -> TextIO:
    return sys.stdout if event in _RESULTS else sys.stderr


@lru_cache(2)
def _is_terminal(stream: TextIO) -> bool:
    """Ask once: each system call makes a busy thread queue for Python's interpreter lock again."""
    return stream.isatty()
