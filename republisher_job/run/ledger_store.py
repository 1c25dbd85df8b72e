"""Where a ledger is kept: what any store must do, and the store that is a folder."""

import fcntl
import os
import re
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Protocol
from uuid import uuid4

from republisher_job.errors import CannotRunError

HEADER = b"republisher-ledger 2\n"
NAME_TIME = "%Y%m%dT%H%M%SZ"


@dataclass(frozen=True)
class Share:
    """Which part of the work is this task's."""

    index: int = 0
    tasks: int = 1

    @property
    def lock_name(self) -> str:
        return f"{self.index}-of-{self.tasks}"

    def conflicts_with(self, lock_name: str) -> bool:
        """Say whether that lock's holder could meet our contacts. Other parts of the same split cannot."""
        return lock_name == self.lock_name or not lock_name.endswith(f"-of-{self.tasks}")


class LedgerStore(Protocol):
    place: str

    def lock(self, share: Share) -> None:
        """Keep out every other task that could meet the same contacts, or raise and name the one at work."""

    def check_lock(self) -> None:
        """Raise if another task may have taken the lock over."""

    def contents(self) -> tuple[list[str], dict[str, int]]:
        """List the names under sent/, and the least number of lines that each group of them must have."""

    def read(self, names: Sequence[str]) -> Iterator[Iterator[bytes]]:
        """Yield the lines of each of these files."""

    def append(self, line: bytes) -> None:
        """Return once the line would survive a crash."""

    def add_mark(self, name: str) -> bool:
        """Create an empty file. False if it was there already."""

    def close(self, mark_to_remove: str | None) -> None: ...


def new_group() -> str:
    """Name a run's own lines. No two runs write to one group, so a write that is cut short is its last."""
    return f"{datetime.now(UTC):{NAME_TIME}}-{uuid4().hex[:12]}"


def group_of(name: str) -> str:
    """A group is one file in a folder, and GROUP.all or GROUP/1, GROUP/2... in a bucket."""
    return name.partition("/")[0].removesuffix(".all")


def this_execution() -> str:
    if execution := os.getenv("CLOUD_RUN_EXECUTION"):
        return f"execution {execution}"
    return f"process {os.getpid()} on {socket.gethostname()}"


def in_use(place: str, holder: str) -> CannotRunError:
    return CannotRunError(
        f"The ledger {place} is in use by {holder or 'another run'}. Nothing was sent."
        " Wait for that to end, or cancel it, and run again."
    )


def damaged(name: str, problem: str) -> CannotRunError:
    return CannotRunError(
        f"The ledger's {name} {problem}, so nothing is sent. Restore it from a copy. Or move it out of the"
        " ledger, with its namesake under counts/, which lets its contacts be sent again."
    )


class FolderStore:
    """One file a run, and file locks, which the system frees when a process dies.

    Each sent/NAME has a counts/NAME that reads `republisher-count 2 LINES`.
    """

    def __init__(self, place: str) -> None:
        self._folder = Path(os.path.expanduser(place))  # noqa: PTH111 - Path's own raises on an unknown user
        self.place = str(self._folder)
        self._open_files = ExitStack()
        self._writing = threading.Lock()
        self._files: tuple[IO[bytes], IO[bytes]] | None = None  # this run's count, and its lines
        self._lines_written = 0

    def lock(self, share: Share) -> None:
        with self._explained():
            for name in "locks", "sent", "counts", "leases":
                (self._folder / name).mkdir(parents=True, exist_ok=True)
            own = self._folder / "locks" / share.lock_name
            lock_file = self._open_files.enter_context(own.open("a"))
            self._take(lock_file, fcntl.LOCK_EX)
            lock_file.truncate(0)
            print(this_execution(), end="", file=lock_file, flush=True)
            for path in own.parent.iterdir():
                if path != own and share.conflicts_with(path.name):
                    with path.open() as other:
                        self._take(other, fcntl.LOCK_SH)
            group = new_group()
            self._files = self._create("counts", group), self._create("sent", group)
            _write_durably(self._files[1], HEADER)

    def check_lock(self) -> None:
        """Do nothing: a file lock lasts as long as its process."""

    def contents(self) -> tuple[list[str], dict[str, int]]:
        counts = {}
        with self._explained():
            for name in self._names("counts"):
                text = (self._folder / "counts" / name).read_bytes()
                # A count that a power cut has spoilt promises nothing. Version 1 let its file be deleted.
                count = re.fullmatch(rb"republisher-count ([12]) (\d{1,18})\n", text)
                if count and (count[1] == b"2" or (self._folder / "sent" / name).exists()):
                    counts[name] = int(count[2])
            return self._names("sent"), counts

    def read(self, names: Sequence[str]) -> Iterator[Iterator[bytes]]:
        return map(self._lines, names)

    def append(self, line: bytes) -> None:
        assert self._files
        count_file, file = self._files
        with self._explained(), self._writing:
            _write_durably(file, line)
            self._lines_written += 1
            with suppress(OSError):  # the line is safe, and a count that is too low does no harm
                os.pwrite(count_file.fileno(), b"republisher-count 2 %d\n" % self._lines_written, 0)

    def add_mark(self, name: str) -> bool:
        with self._explained():
            is_new = not (self._folder / name).exists()
            (self._folder / name).touch()
        return is_new

    def close(self, mark_to_remove: str | None) -> None:
        # On a full disk, the write that failed has said so.
        with self._writing, suppress(OSError), self._open_files:
            if mark_to_remove:
                (self._folder / mark_to_remove).unlink()

    def _create(self, folder: str, name: str) -> IO[bytes]:
        return self._open_files.enter_context((self._folder / folder / name).open("xb", buffering=0))

    def _take(self, file: IO[str], kind: int) -> None:
        try:
            fcntl.flock(file, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            raise in_use(self.place, Path(file.name).read_text()) from None

    def _names(self, folder: str) -> list[str]:
        try:
            return sorted(path.name for path in (self._folder / folder).iterdir() if path.name[0] != ".")
        except FileNotFoundError:  # a dry run before the first real one
            return []

    def _lines(self, name: str) -> Iterator[bytes]:
        with self._explained(), (self._folder / "sent" / name).open("rb") as file:
            yield from file

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CannotRunError(
                f"Cannot use {error.filename or self._folder} for the ledger: {error.strerror}."
                " Correct that, or REPUBLISHER_LEDGER, and run again."
            ) from None


def _write_durably(file: IO[bytes], content: bytes) -> None:
    while content:
        content = content[file.write(content) :]
    os.fsync(file.fileno())
