"""Streams the messages out of files, folders, gs:// names and standard input, each with its place."""

import io
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any
from uuid import uuid4

from republisher_job.contract.decision import RecordedMessage
from republisher_job.contract.rawjson import Malformed, encode
from republisher_job.errors import CannotRunError
from republisher_job.settings import JobSettings
from republisher_job.sources import formats
from republisher_job.sources.record import key_pattern
from republisher_job.sources.shapes import NOT_A_RECORD, OTHER_KEY, MessageFinder

MAX_BAD_RECORDS = 1000

# A place is FILE:LINE, then FILE:LINE#2 for a line's second record, so that --only can name just one.
Placed = tuple[str, RecordedMessage | Malformed]


def read(
    names: Iterable[str], max_bad: int | None = MAX_BAD_RECORDS, settings: JobSettings | None = None
) -> Iterator[Placed]:
    """Yield each message or fault with its place.

    After `max_bad` bad records it raises CannotRunError, since the files are then probably the wrong ones.
    """
    settings = settings or JobSettings()
    names_a_request = re.compile(key_pattern(settings.request_field)).search
    bad = 0
    for name in names:
        for place, found in _read_name(name, settings):
            if isinstance(found, Malformed) or not names_a_request(found.data):
                bad += 1
            if max_bad is not None and bad > max_bad:
                raise CannotRunError(
                    f"Stopped at {place}, after {max_bad:,} bad records."
                    " Check that these are the right files."
                )
            yield place, found


def _read_name(name: str, settings: JobSettings) -> Iterator[Placed]:
    finder = MessageFinder(settings)
    first_unrelated, has_found = "", False
    try:
        for file, address, stream in _open_all(name):
            last_line = number = 0
            for line, found in _read_file(stream, address, finder):
                last_line, number = line, number + 1 if line == last_line else 1
                place = f"{file}:{line}#{number}".removesuffix("#1")
                if found is None:
                    first_unrelated = first_unrelated or place
                else:
                    has_found = True
                    yield place, found
    except OSError as error:
        raise CannotRunError(f"Cannot read {error.filename or name}: {error.strerror}.") from None
    if first_unrelated and not has_found:
        problem = f"no record holds JSON with an {settings.request_field}; {OTHER_KEY}"
        yield first_unrelated, Malformed(problem)


def _read_file(
    stream: io.BufferedReader, address: str, finder: MessageFinder
) -> Iterator[tuple[int, RecordedMessage | Malformed | None]]:
    """Yield each record's line, with its message, its fault, or None for an unrelated part of a log."""
    ids = _RecordIds(address)
    is_export = False  # a file that starts with a message in JSON is no log, so other text in it is damage
    records = formats.records(stream, finder.settings.request_field, finder.is_whole)
    for number, (line, record) in enumerate(records):
        is_text = isinstance(record, formats.TextLine)
        messages = [record] if isinstance(record, Malformed) else finder.find(record)
        if number == 0:
            is_export = bool(messages) and not is_text
        if not messages and record != b"{}":  # REST's answer to an empty pull
            yield line, Malformed(NOT_A_RECORD) if is_export and is_text else None
        for found in messages:
            yield line, found if isinstance(found, Malformed) or found.id else ids.with_id(found)


class _RecordIds:
    """Makes an id for a record that has no message id.

    Equal payloads may be two failures, so only a record's time or its file tells that it is the same one.
    Its line does not count, so that mending another record changes nothing.
    """

    def __init__(self, address: str) -> None:
        self._address = address.encode(errors="surrogateescape")
        self._times_seen: Counter[bytes] = Counter()

    def with_id(self, message: RecordedMessage) -> RecordedMessage:
        head = encode([sorted(message.attributes.items()), message.ordering_key, message.publish_time])
        content = sha256(head + message.data).digest()
        if not message.publish_time:
            self._times_seen[content] += 1
            content = sha256(b"%s %d %s" % (content, self._times_seen[content], self._address)).digest()
        return replace(message, id=content[:16].hex())


def _open_all(name: str) -> Iterator[tuple[str, str, Any]]:
    """Yield each file's name as it was given, its full address and its bytes."""
    if not name:  # as a path, that would be the whole current folder
        raise CannotRunError("A file name is empty. Check the variable that should hold it.")
    if name == "-":
        yield "stdin", uuid4().hex, sys.stdin.buffer  # a second paste may be a second failure
    elif name.startswith("gs://"):
        from republisher_job.storage import open_objects  # slow to import

        for url, download in open_objects(name):
            yield url, url, download
    else:
        for path in _files_under(Path(name)):
            with path.open("rb") as stream:
                yield str(path), str(path.resolve()), stream


def _files_under(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for child in sorted(path.iterdir()):
        if not child.name.startswith("."):
            yield from _files_under(child)
