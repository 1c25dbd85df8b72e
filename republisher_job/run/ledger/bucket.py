"""A ledger in Cloud Storage.

An object cannot be appended to, and takes one write a second, so each write is a new object: sent/GROUP/N.
Loading many small objects is slow, so a finished group is written again as one, sent/GROUP.all. Readers then
pass over the small ones, which are left for the bucket's lifetime rule to delete.
"""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from io import BytesIO

from google.api_core.exceptions import NotFound, PreconditionFailed

from republisher_job import storage
from republisher_job.errors import CannotRunError
from republisher_job.run.ledger.bucket_lock import CALL_LIMITS, ROLE, BucketLock
from republisher_job.run.ledger.records import HEADER, damaged
from republisher_job.run.ledger.store import new_file_name
from republisher_job.run.plan import Share
from republisher_job.run.stop import Stop

WRITES_PER_GROUP = 1000
DOWNLOAD_THREADS = 10  # the client keeps this many connections


class BucketStore:
    def __init__(self, url: str) -> None:
        name, path = storage.split_url(url)
        self._url = url
        self._root = f"{path.rstrip('/')}/" if path.strip("/") else ""
        with storage.explained(url, ROLE):
            self._bucket = storage.client().bucket(name)
        self._bucket_lock: BucketLock | None = None
        self._grouping = threading.Lock()
        self._group = new_file_name()
        self._lines: list[bytes] = []

    def lock(self, share: Share, stop: Stop) -> None:
        self._bucket_lock = BucketLock(self._url, self._bucket, f"{self._root}locks/", share)
        self._bucket_lock.acquire(stop)

    def check_lock(self) -> None:
        if self._bucket_lock:
            self._bucket_lock.check()

    def read(self) -> Iterator[tuple[str, Iterator[bytes]]]:
        with storage.explained(self._url, ROLE), ThreadPoolExecutor(DOWNLOAD_THREADS) as threads:
            names = self._names_to_read()
            for name, content in zip(names, threads.map(self._download, names), strict=True):
                url = f"gs://{self._bucket.name}/{name}"
                if content is None or name.endswith("/"):  # the console keeps a folder as an empty object
                    continue
                yield url, BytesIO(content)
                # Storage writes an object whole or not at all, so no crash can leave part of one.
                if len(content) <= len(HEADER) or not content.endswith(b"\n"):
                    raise damaged(url, "is cut short")

    def write(self, line: bytes) -> None:
        with self._grouping:
            self._lines.append(line)
            if len(self._lines) < WRITES_PER_GROUP:
                name, content = f"{self._group}/{len(self._lines)}", line
            else:
                name, content = self._finish_group()
        self._upload(name, content)

    def close(self) -> None:
        with self._grouping:
            name, content = self._finish_group()
        if content:
            with suppress(CannotRunError):  # the small objects say the same
                self._upload(name, content)
        if self._bucket_lock:  # last, so that the next run finds every record
            self._bucket_lock.release()

    def _finish_group(self) -> tuple[str, bytes]:
        finished = f"{self._group}.all", b"".join(self._lines)
        self._group, self._lines = new_file_name(), []
        return finished

    def _upload(self, name: str, lines: bytes) -> None:
        blob = self._bucket.blob(f"{self._root}sent/{name}")
        # The name is ours alone, so the precondition fails only on a retry of a write that had worked.
        with storage.explained(self._url, ROLE), suppress(PreconditionFailed):
            blob.upload_from_string(HEADER + lines, if_generation_match=0, **CALL_LIMITS)

    def _names_to_read(self) -> list[str]:
        listing = self._bucket.list_blobs(prefix=f"{self._root}sent/", delimiter="/", **CALL_LIMITS)
        names = {blob.name for blob in listing}
        for group in listing.prefixes:
            if f"{group.removesuffix('/')}.all" not in names:
                names.update(blob.name for blob in self._bucket.list_blobs(prefix=group, **CALL_LIMITS))
        return sorted(names)

    def _download(self, name: str) -> bytes | None:
        try:
            return bytes(self._bucket.blob(name).download_as_bytes(**CALL_LIMITS))
        except NotFound:  # its lifetime ended after the listing
            return None
