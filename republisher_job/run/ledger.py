"""The ledger: which contacts were sent, for which message, so that no run sends them again unasked.

It is kept in files under sent/, in a folder or a bucket. This is version 2 of their format:

    republisher-ledger 2
    CRC32 KEY:FIRST:BITS KEY:FIRST:BITS ...

Each line is one write, and its numbers are hexadecimal. A request includes its contact list, so a position
in that list stands for a contact: bit n of BITS is the contact at position FIRST + n. `LedgerKeys` says what
a KEY is a hash of. Version 1 has the same lines, with only the `request` key.

Under counts/ is the least number of lines that each file has, which shows if lines or files are lost.
"""

import fcntl
import os
import re
import socket
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from hashlib import sha256
from pathlib import Path
from typing import IO, TYPE_CHECKING, TypeAlias
from uuid import uuid4
from zlib import crc32

from republisher_job.contract.decision import LedgerKeys
from republisher_job.errors import CannotRunError, RunFailedError
from republisher_job.log import log

if TYPE_CHECKING:  # Google's client is slow to import
    from republisher_job.run.ledger_bucket import BucketStore

HEADER = b"republisher-ledger 2\n"
NAME_TIME = "%Y%m%dT%H%M%SZ"
_HEADERS = (HEADER, b"republisher-ledger 1\n")
_PART_OF_A_LINE = re.compile(rb"[0-9a-f: ]*\0*")  # a power cut can leave zeros where the rest should be
Entry = tuple[bytes, int]  # a key, and a bit for each contact's position
LedgerStore: TypeAlias = "FolderStore | BucketStore"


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


class Ledger:
    """With no store it remembers only this run. `record` may run on another thread than the rest."""

    def __init__(self, store: "LedgerStore | None" = None) -> None:
        self._store = store
        self._bits: dict[bytes, int] = {}  # what is recorded, and what this run has claimed
        self._failure: RunFailedError | None = None
        self._lease_mark: str | None = None
        self.is_on = store is not None
        self.is_new = False

    def open(self, share: Share, dry_run: bool = False, resend: bool = False) -> None:
        """Lock the ledger, then load it. A dry run writes nothing, so it needs no lock."""
        if not self._store:
            log("WARNING", "ledger", "The ledger is off, so another run would send the same inputs again.")
            return
        place = self._store.place
        if not dry_run:
            self._store.lock(share)
        if resend:
            log("WARNING", "ledger", f"--resend: contacts are sent even if {place} has them.")
        elif contacts := self._load(self._store):
            log("INFO", "ledger", f"Contacts in the ledger {place}: {contacts:,}.", contacts=contacts)
        else:
            self.is_new = True
            text = (
                f"The ledger {place} is new: it knows of no contact that was sent."
                " If these inputs were replayed before, cancel this run and check --ledger."
            )
            log("WARNING", "ledger", text, contacts=0)

    def done_for_message(self, keys: LedgerKeys) -> int:
        """Give the contacts that were sent or discarded for this very message."""
        return self._bits.get(keys.message, 0)

    def sent_for_request(self, keys: LedgerKeys) -> int:
        """Give the contacts that were sent for any message. Version 1 does not say with which attributes."""
        return self._bits.get(keys.with_attributes, 0) | self._bits.get(keys.request, 0)

    def knows_message(self, keys: LedgerKeys) -> bool:
        return keys.message in self._bits

    def has_all_failed(self, keys: LedgerKeys) -> bool:
        return keys.all_failed in self._bits

    def claim(self, entries: Iterable[Entry]) -> None:
        """Count these entries as recorded for the rest of this run."""
        for key, bits in entries:
            self._bits[key] = self._bits.get(key, 0) | bits

    def check(self) -> None:
        """Raise unless a contact that is sent now can be recorded."""
        if self._failure:
            raise self._failure
        if self._store:
            self._store.check_lock()

    def record(self, entries: Sequence[Entry]) -> None:
        """Return once the entries would survive a crash. Make one call at a time."""
        assert self._store
        try:
            self._store.append(to_line(entries))
        except CannotRunError as error:
            self._failure = RunFailedError(f"The ledger cannot be written, so nothing more is sent. {error}")
            raise self._failure from None

    def note_leases(self, subscription: str) -> bool:
        """Note that this run leases inputs. True if an earlier one may never have released its own."""
        self._lease_mark = f"leases/{sha256(subscription.encode()).hexdigest()[:32]}"
        return not self._store or not self._store.add_mark(self._lease_mark)

    def close(self, patience: float, left_no_lease: bool = False) -> None:
        """Unlock the ledger, waiting at most `patience` seconds. A lock that is left behind expires."""
        if self._store:
            mark = self._lease_mark if left_no_lease else None
            closing = threading.Thread(target=self._store.close, args=[mark], daemon=True)
            closing.start()
            closing.join(patience)

    def _load(self, store: LedgerStore) -> int:
        """Read every file, and return the number of contacts that were sent."""
        names, counts = store.contents()
        lines_found: Counter[str] = Counter()
        contacts = 0
        for name, lines in zip(names, store.read(names), strict=True):
            # A group is one file in a folder, and GROUP.all or GROUP/1, GROUP/2... in a bucket.
            group = name.partition("/")[0].removesuffix(".all")
            for version, entries in parse(f"{store.place}/sent/{name}", lines):
                lines_found[group] += 1
                self.claim(entries)
                # Version 2 has two entries for each contact.
                contacts += sum(bits.bit_count() for _, bits in entries[::version])
        for group, expected in counts.items():
            if lines_found[group] < expected:
                problem = f"has only {lines_found[group]:,} of its {expected:,} records"
                raise damaged(f"{store.place}/sent/{group}", problem)
        return contacts


def entries_for(keys: LedgerKeys, sent: int, discarded: int, all_failed: bool = False) -> list[Entry]:
    """List what to record. Entries come in pairs, of which the first has the contacts that were sent."""
    entries = [(keys.with_attributes, sent), (keys.message, sent | discarded)]
    return [*entries, (keys.with_attributes, 0), (keys.all_failed, 1)] if all_failed else entries


def bits_of(positions: Sequence[int]) -> int:
    """Set one bit for each of these ascending positions."""
    first, span = positions[0], positions[-1] - positions[0] + 1
    if span == len(positions):
        return ((1 << span) - 1) << first
    digits = bytearray(b"0" * span)  # adding the bits one by one would take quadratic time
    for position in positions:
        digits[first - position - 1] = ord("1")
    return int(digits, 2) << first


def positions_of(bits: int) -> list[int]:
    return [position for position, digit in enumerate(reversed(f"{bits:b}")) if digit == "1"]


def to_line(entries: Iterable[Entry]) -> bytes:
    fields = []
    for key, bits in entries:
        first = max(0, (bits & -bits).bit_length() - 1)  # the lowest bit that is set
        fields.append(b"%s:%x:%x" % (key, first, bits >> first))
    text = b" ".join(fields)
    return b"%08x %s\n" % (crc32(text), text)


def parse(name: str, lines: Iterator[bytes]) -> Iterator[tuple[int, list[Entry]]]:
    """Yield the file's version with each line's entries.

    The last write may be cut short, and is then left out. Any other damage raises.
    """
    header = next(lines, b"")
    if not any(known.startswith(header.rstrip(b"\0")) for known in _HEADERS):
        raise CannotRunError(
            f"{name} is not a ledger file of version 1 or 2. If a newer republisher wrote it, use that one."
            " Otherwise move it out of the ledger."
        )
    if len(header) > len(HEADER):  # the header is a write of its own, so these zeros cover later ones
        raise damaged(name, "has been overwritten with zeros")
    version = 2 if header == HEADER else 1
    for number, line in enumerate(lines, 2):
        if _PART_OF_A_LINE.fullmatch(line):  # it has no end, so it is the last
            continue
        checksum, _, text = line.removesuffix(b"\n").partition(b" ")
        if checksum != b"%08x" % crc32(text):
            raise damaged(name, f"is damaged at line {number}")
        fields = (field.split(b":") for field in text.split())
        yield version, [(key, int(bits, 16) << int(first, 16)) for key, first, bits in fields]


def new_group() -> str:
    """Name a run's own lines. No two runs write to one group, so a write that is cut short is its last."""
    return f"{datetime.now(UTC):{NAME_TIME}}-{uuid4().hex[:12]}"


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
        """Keep out every other task that could meet the same contacts, or raise and name the one at work."""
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
        """List the names under sent/, and the least number of lines that each must have."""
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
        """Create an empty file. False if it was there already."""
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
