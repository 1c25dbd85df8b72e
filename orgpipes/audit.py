"""One JSON line on stderr for each change: when, who, which org and queue, and how many. Never a body."""

import getpass
import json
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

VERSION = 1

Entry = dict[str, object]


def _write_json(entry: Entry) -> None:
    sys.stderr.write(json.dumps(entry) + "\n")
    sys.stderr.flush()


_write: Callable[[Entry], None] = _write_json


@contextmanager
def written_by(write: Callable[[Entry], None]) -> Iterator[None]:
    """Send the entries of every thread to a service's own log."""
    global _write
    _write = write
    try:
        yield
    finally:
        _write = _write_json


def log_change(action: str, org: int | None, queue: str | None, count: int, **details: object) -> None:
    _write(
        {
            "audit": VERSION,
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "who": _who(),
            "action": action,
            "org": org,
            "queue": queue,
            "count": count,
            **details,
        }
    )


def _who() -> str:
    try:
        user = os.environ.get("GITHUB_ACTOR") or os.environ.get("SUDO_USER") or getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = str(os.getuid())
    return f"{user}@{socket.gethostname()}"
