"""A ledger in Cloud Storage, and its lock. Slow to import.

An object cannot be appended to, and takes one write a second, so each line is a new object: sent/GROUP/N.
Loading many small objects is slow, so a finished group is written again as one, sent/GROUP.all. Readers then
pass over the small ones, which are left for the bucket's lifetime rule to delete.

An empty object counts/GROUP/N says that the group has at least N lines. One follows its first and last line.
"""

import re
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from io import BytesIO
from typing import Any
from uuid import uuid4

from google.api_core.exceptions import NotFound, PreconditionFailed
from google.cloud.storage.retry import DEFAULT_RETRY  # type: ignore[import-untyped]

from republisher_job import storage
from republisher_job.errors import CannotRunError, RunFailedError
from republisher_job.log import log
from republisher_job.run.ledger import HEADER, NAME_TIME, Share, damaged, in_use, new_group, this_execution

ROLE = "roles/storage.objectUser"
CALL_LIMITS = {"timeout": 10, "retry": DEFAULT_RETRY.with_timeout(20)}
WRITES_PER_GROUP = 1000
DOWNLOAD_THREADS = 10  # the client keeps this many connections
RENEW_SECONDS = 3.0  # how often the lock's holder rewrites it
TRUSTED_SECONDS = 15.0  # the holder sends nothing this long after its last renewal
EXPIRY_SECONDS = 30.0  # and a waiter takes the lock over after this long
_NUMBERED = re.compile(r"([^/]+)/(\d+)")


class BucketStore:
    def __init__(self, url: str, retention_days: int) -> None:
        name, path = storage.split_url(url)
        self.place = url.rstrip("/")
        self._root = f"{path.rstrip('/')}/" if path.strip("/") else ""
        self._retention = timedelta(days=retention_days)
        with storage.explained(url, ROLE):
            self._bucket = storage.client().bucket(name)
        self._lock: BucketLock | None = None
        self._writing = threading.Lock()
        self._group = new_group()
        self._lines: list[bytes] = []

    def lock(self, share: Share) -> None:
        self._lock = BucketLock(self.place, self._bucket, f"{self._root}locks/", share)
        self._lock.acquire()

    def check_lock(self) -> None:
        if self._lock:
            self._lock.check()

    def contents(self) -> tuple[list[str], dict[str, int]]:
        with storage.explained(self.place, ROLE):
            counted = self._list("counts/")[0]  # first, since another task may be adding lines
            names, groups = self._list("sent/", delimiter="/")
            for group in groups.difference(name.replace(".all", "/") for name in names):
                names += [group + name for name in self._list(f"sent/{group}")[0]]
        # The bucket's lifetime rule may have deleted any part of an older group.
        oldest = f"{datetime.now(UTC) - self._retention:{NAME_TIME}}"
        counts = {name.partition("/")[0]: 0 for name in counted if name > oldest}
        # Lines are written in turn, so a line's number is a count too. That was not so in version 1.
        for numbered in filter(None, map(_NUMBERED.fullmatch, counted + names)):
            if numbered[1] in counts:
                counts[numbered[1]] = max(counts[numbered[1]], int(numbered[2]))
        return sorted(names), counts

    def read(self, names: Sequence[str]) -> Iterator[Iterator[bytes]]:
        with storage.explained(self.place, ROLE), ThreadPoolExecutor(DOWNLOAD_THREADS) as threads:
            yield from threads.map(self._download, names)

    def append(self, line: bytes) -> None:
        with self._writing:
            self._create(f"sent/{self._group}/{len(self._lines) + 1}", HEADER + line)
            self._lines.append(line)
            if len(self._lines) == 1:
                self._write_count()
            if len(self._lines) == WRITES_PER_GROUP:
                self._finish_group()

    def add_mark(self, name: str) -> bool:
        return self._create(name, b"")

    def close(self, mark_to_remove: str | None) -> None:
        with self._writing:
            self._finish_group()
        if mark_to_remove:
            with suppress(CannotRunError), storage.explained(self.place, ROLE):  # the next run then waits
                self._bucket.blob(self._root + mark_to_remove).delete(**CALL_LIMITS)
        if self._lock:  # last, so that the next run finds every record
            self._lock.release()

    def _finish_group(self) -> None:
        if len(self._lines) > 1:
            self._write_count()
        if self._lines:
            with suppress(CannotRunError):  # the small objects say the same
                self._create(f"sent/{self._group}.all", HEADER + b"".join(self._lines))
        self._group, self._lines = new_group(), []

    def _write_count(self) -> None:
        with suppress(CannotRunError):  # the lines are safe, and a count that is too low does no harm
            self._create(f"counts/{self._group}/{len(self._lines)}", b"")

    def _create(self, name: str, content: bytes) -> bool:
        """Write an object. False if it exists, as on a retry of a write that had worked."""
        blob = self._bucket.blob(self._root + name)
        with storage.explained(self.place, ROLE), suppress(PreconditionFailed):
            blob.upload_from_string(content, if_generation_match=0, **CALL_LIMITS)
            return True
        return False

    def _list(self, folder: str, delimiter: str | None = None) -> tuple[list[str], set[str]]:
        """List a folder's objects and, with a delimiter, its folders, by their names within it."""
        prefix = self._root + folder
        listing = self._bucket.list_blobs(prefix=prefix, delimiter=delimiter, **CALL_LIMITS)
        # The console keeps a folder as an empty object.
        names = [blob.name.removeprefix(prefix) for blob in listing if not blob.name.endswith("/")]
        return names, {name.removeprefix(prefix) for name in listing.prefixes}

    def _download(self, name: str) -> Iterator[bytes]:
        try:
            content = self._bucket.blob(f"{self._root}sent/{name}").download_as_bytes(**CALL_LIMITS)
        except NotFound:  # its lifetime ended after the listing
            return iter(())
        # Storage writes an object whole or not at all, so no crash can leave part of one.
        if content == HEADER or not content.endswith(b"\n"):
            raise damaged(f"{self.place}/sent/{name}", "is cut short")
        return BytesIO(content)


class BucketLock:
    """An object that its holder keeps rewriting, so a crashed holder shows.

    Waiters watch its generation and not its time, so no two clocks have to agree.
    """

    def __init__(self, url: str, bucket: Any, folder: str, share: Share) -> None:
        self._url, self._bucket, self._folder, self._share = url, bucket, folder, share
        self._name = folder + share.lock_name
        self._metadata = {"holder": this_execution(), "token": uuid4().hex}
        self._generation = 0  # as a precondition, 0 means that the object must not exist
        self._renewed_at = float("-inf")
        self._writing = threading.Lock()
        self._released = threading.Event()

    def acquire(self) -> None:
        with storage.explained(self._url, ROLE):
            self._wait_for_holders()
            written = self._write()
            # Listings are strongly consistent, so of two tasks that start together, one sees the other.
            rivals = [blob for blob in self._conflicting() if not self._is_ours(blob)]
        if rivals or not written:
            raise in_use(self._url, _holder(rivals[0]) if rivals else "")
        threading.Thread(target=self._keep_renewing, daemon=True).start()

    def check(self) -> None:
        """Raise well before a waiter would take the lock for expired."""
        if time.monotonic() - self._renewed_at > TRUSTED_SECONDS:
            raise RunFailedError(
                f"The lock on the ledger {self._url} was lost or could not be renewed, so nothing more is"
                " sent. Check the bucket, and run again."
            )

    def release(self) -> None:
        self._released.set()
        with self._writing, suppress(CannotRunError), storage.explained(self._url, ROLE):
            if self._generation:
                self._delete(self._name, self._generation)

    def _wait_for_holders(self) -> None:
        """Return when every conflicting lock is gone or has expired. Raise if one is renewed."""
        locks = self._conflicting()
        first_seen = {(blob.name, blob.generation) for blob in locks}
        if locks:
            waiting = f"Waiting up to {EXPIRY_SECONDS:.0f} s to see whether it is still running."
            log("INFO", "ledger", f"The ledger is locked by {_holder(locks[0])}. {waiting}")
        expires_at = time.monotonic() + EXPIRY_SECONDS
        while locks and time.monotonic() < expires_at:
            time.sleep(EXPIRY_SECONDS / 30)
            locks = self._conflicting()
            for blob in locks:
                if (blob.name, blob.generation) not in first_seen:
                    raise in_use(self._url, _holder(blob))
        for blob in locks:
            self._delete(blob.name, blob.generation)

    def _keep_renewing(self) -> None:
        while not self._released.wait(RENEW_SECONDS):
            # If Storage stays down, `check` stops the run.
            with suppress(CannotRunError), storage.explained(self._url, ROLE):
                if not self._write():
                    self._renewed_at = float("-inf")
                    return

    def _write(self) -> bool:
        """Create or renew the lock. False if it is someone else's."""
        with self._writing:
            if self._released.is_set():
                return False
            started = time.monotonic()
            blob = self._bucket.blob(self._name)
            blob.metadata = self._metadata
            try:
                holder = self._metadata["holder"]
                blob.upload_from_string(holder, if_generation_match=self._generation, **CALL_LIMITS)
            except PreconditionFailed:
                # A write of ours whose answer was lost also fails the precondition.
                blob = self._bucket.get_blob(self._name, **CALL_LIMITS)
                if not blob or not self._is_ours(blob):
                    return False
            self._generation, self._renewed_at = blob.generation, started
            return True

    def _delete(self, name: str, generation: int) -> None:
        with suppress(NotFound, PreconditionFailed):  # another task was quicker
            self._bucket.blob(name).delete(if_generation_match=generation, **CALL_LIMITS)

    def _conflicting(self) -> list[Any]:
        locks = self._bucket.list_blobs(prefix=self._folder, **CALL_LIMITS)
        return [blob for blob in locks if self._share.conflicts_with(blob.name.removeprefix(self._folder))]

    def _is_ours(self, blob: Any) -> bool:
        return bool(blob.metadata == self._metadata)


def _holder(blob: Any) -> str:
    return str((blob.metadata or {}).get("holder", "another run"))
