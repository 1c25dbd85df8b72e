"""A ledger in a folder: one file a run, and file locks, which the system frees when a process dies.

Beside each file is a count of its lines, which shows if the file later loses some.
"""

import fcntl
import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from republisher_job.errors import CannotRunError
from republisher_job.run.ledger import records, store
from republisher_job.run.plan import Share
from republisher_job.run.stop import AbandonedError, Stop


class FolderStore:
    def __init__(self, place: str) -> None:
        self._folder = Path(os.path.expanduser(place))  # noqa: PTH111 - Path's own raises on an unknown user
        self._open_files = ExitStack()
        self._writing = threading.Lock()
        self._file: IO[bytes] | None = None
        self._count_file: IO[bytes] | None = None
        self._lines_written = 0
        self._write_error: OSError | None = None

    def lock(self, share: Share, stop: Stop) -> None:
        with self._explained():
            for name in "locks", "sent", "counts":
                (self._folder / name).mkdir(parents=True, exist_ok=True)
            own = self._folder / "locks" / store.lock_name(share)
            lock_file = self._open_files.enter_context(own.open("a"))
            self._take(lock_file, fcntl.LOCK_EX)
            lock_file.truncate(0)
            print(store.this_execution(), end="", file=lock_file, flush=True)
            for path in own.parent.iterdir():
                if path != own and store.conflicts(path.name, share):
                    with path.open() as other:
                        self._take(other, fcntl.LOCK_SH)
            name = store.new_file_name()
            self._count_file, self._file = self._create("counts", name), self._create("sent", name)
            _append(self._file, records.HEADER)

    def check_lock(self) -> None:
        """Do nothing: a file lock lasts as long as its process."""

    def read(self) -> Iterator[tuple[str, Iterator[bytes]]]:
        with self._explained():
            try:
                paths = sorted((self._folder / "sent").iterdir())
            except FileNotFoundError:  # a dry run before the first real one
                return
        for path in paths:
            if not path.name.startswith("."):
                yield str(path), self._lines(path)

    def write(self, line: bytes) -> None:
        # One write at a time, so that a crash can cut only the last one short.
        with self._explained(), self._writing:
            if not self._file or not self._count_file or self._file.closed:
                raise AbandonedError
            if self._write_error:  # after half a line, another would read as damage
                raise self._write_error
            try:
                _append(self._file, line)
            except OSError as error:
                self._write_error = error
                raise
            self._lines_written += 1
            with suppress(OSError):  # the line is safe, and a count that is too low does no harm
                os.pwrite(self._count_file.fileno(), records.to_count(self._lines_written), 0)

    def close(self) -> None:
        with self._writing, suppress(OSError):  # on a full disk, the write that failed has said so
            self._open_files.close()

    def _create(self, folder: str, name: str) -> IO[bytes]:
        return self._open_files.enter_context((self._folder / folder / name).open("xb", buffering=0))

    def _take(self, file: IO[str], kind: int) -> None:
        try:
            fcntl.flock(file, kind | fcntl.LOCK_NB)
        except BlockingIOError:
            raise store.in_use(str(self._folder), Path(file.name).read_text()) from None

    def _lines(self, path: Path) -> Iterator[bytes]:
        expected, found = 0, -1  # the header is no record
        with self._explained():
            with suppress(FileNotFoundError):  # earlier releases kept no count
                expected = records.parse_count((self._folder / "counts" / path.name).read_bytes())
            with path.open("rb") as file:
                for line in file:
                    found += line.endswith(b"\n")
                    yield line
        if expected > max(0, found):
            raise records.damaged(str(path), f"has only {max(0, found):,} of its {expected:,} records")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CannotRunError(
                f"Cannot use {error.filename or self._folder} for the ledger: {error.strerror}."
                " Correct that, or REPUBLISHER_LEDGER, and run again."
            ) from None


def _append(file: IO[bytes], content: bytes) -> None:
    while content:
        content = content[file.write(content) :]
    os.fsync(file.fileno())
