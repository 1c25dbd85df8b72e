"""Streams the messages out of files, folders, gs:// names and standard input, each with its place."""

import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from republisher_job.contract.message import PubSubMessage
from republisher_job.contract.rawjson import Malformed, encode
from republisher_job.errors import CannotRunError
from republisher_job.settings import JobSettings
from republisher_job.sources import avro, gcloud_yaml, tables
from republisher_job.sources.embedded import key_pattern
from republisher_job.sources.jsonstream import TextLine, split_json
from republisher_job.sources.limits import MAX_RECORD_BYTES
from republisher_job.sources.shapes import PRINTED_TABLE, MessageFinder

MAX_BAD_RECORDS = 1000
Record = tuple[int, str | dict[str, Any] | Malformed]  # a line, and its text, a parsed row or a fault
_GZIP_MAGIC = b"\x1f\x8b"
_CODE_FENCE = re.compile(r"```\w*\s*")  # around what was copied from a chat or a ticket
# What `gcloud pubsub subscriptions pull` prints by default: a table, or in screen-reader mode a list.
_GCLOUD_DEFAULT = re.compile(r"\A[^{]*^([│|] *DATA *[│|] *MESSAGE_ID *[│|]|DATA: )", re.M)


def read(
    names: Iterable[str], max_bad: int | None = MAX_BAD_RECORDS, settings: JobSettings | None = None
) -> Iterator[tuple[str, PubSubMessage | Malformed]]:
    """Yield each message or fault with its place, as FILE:LINE.

    After `max_bad` records that hold no payload it raises CannotRunError, since the files are then
    probably the wrong ones.
    """
    settings = settings or JobSettings()
    names_a_request = re.compile(key_pattern(settings.request_field).encode()).search
    bad = 0
    for name in names:
        for place, found in _read_name(name, settings):
            if isinstance(found, Malformed) or not names_a_request(found.data):
                bad += 1
            if max_bad is not None and bad > max_bad:
                raise CannotRunError(
                    f"Stopped at {place}, after {max_bad:,} bad records. "
                    "Check that these are the right files, or export only the entries that hold a payload."
                )
            yield place, found


def _read_name(name: str, settings: JobSettings) -> Iterator[tuple[str, PubSubMessage | Malformed]]:
    finder = MessageFinder(settings)
    try:
        for file, stream in _open_all(name):
            for line, record in _unpacked_records(stream, settings.request_field):
                for found in _messages(record, finder):
                    yield f"{file}:{line}", found
    except OSError as error:
        raise CannotRunError(f"Cannot read {error.filename or name}: {error.strerror}.") from None


def _open_all(name: str) -> Iterator[tuple[str, Any]]:
    if not name:  # as a path, that would be the whole current folder
        raise CannotRunError("A file name is empty. Check the variable that should hold it.")
    if name == "-":
        yield "stdin", sys.stdin.buffer
    elif name.startswith("gs://"):
        from republisher_job.sources.buckets import open_objects  # slow to import

        yield from open_objects(name)
    else:
        for path in _files_under(Path(name)):
            with path.open("rb") as stream:
                yield str(path), stream


def _files_under(path: Path) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for child in sorted(path.iterdir()):
        if not child.name.startswith("."):
            yield from _files_under(child)


def _unpacked_records(stream: io.BufferedReader, request_field: str) -> Iterator[Record]:
    if not stream.peek(2).startswith(_GZIP_MAGIC):
        yield from _records(stream, request_field)
        return
    line = 0
    try:
        unpacked: Any = gzip.GzipFile(fileobj=stream)
        with unpacked:
            for line, record in _records(unpacked, request_field):
                yield line, record
    except (EOFError, gzip.BadGzipFile, zlib.error):
        yield line + 1, Malformed("the gzip file is damaged or cut short, so the rest of it was not read")


def _records(stream: io.BufferedReader, request_field: str) -> Iterator[Record]:
    """Tell the format from the first bytes, and yield its records."""
    start = stream.peek(4)[:4]
    if start == avro.MAGIC:
        yield from avro.read_avro(stream)
        return
    # Bytes that do not decode are passed on, so that the fault is reported with its line.
    text = io.TextIOWrapper(stream, json.detect_encoding(start), errors="surrogateescape")
    try:
        head = text.read(65_536)
        if "\0" in head:
            yield 1, Malformed("not a text, gzip or Avro file; unpack it, or export it as JSON or CSV")
        elif _GCLOUD_DEFAULT.match(head):
            yield 1, Malformed(PRINTED_TABLE)
        elif head.lstrip()[:1] not in "{[" and (header := tables.find_header(head)):
            yield from tables.read_csv(_lines(head, text), header, request_field)
        elif gcloud_yaml.is_yaml(head):
            yield from gcloud_yaml.read_yaml(_lines(head, text))
        else:
            yield from split_json(head, text.read)
    except UnicodeDecodeError:
        yield 1, Malformed("the text is damaged; save the file as UTF-8")
    finally:
        text.detach()  # the caller closes the stream


def _lines(head: str, text: io.TextIOWrapper) -> Iterator[str]:
    """Yield the lines. One that is over the size limit is cut just past it, for the reader to refuse."""
    rest = iter(lambda: text.readline(MAX_RECORD_BYTES + 1), "")
    *whole, unfinished = head.split("\n")
    lines = chain((f"{line}\n" for line in whole), [unfinished + next(rest, "")], rest)
    return ("\n" if _CODE_FENCE.fullmatch(line) else line for line in lines)


def _messages(
    record: str | dict[str, Any] | Malformed, finder: MessageFinder
) -> list[PubSubMessage | Malformed]:
    try:
        match record:
            case Malformed():
                return [record]
            case TextLine() if _CODE_FENCE.fullmatch(record):
                return []
            case TextLine():
                return finder.in_line(record)
            case str():
                return finder.in_record(record.encode())
            case _:
                return finder.in_record(encode(record))
    except UnicodeEncodeError:
        return [Malformed("not UTF-8 text; save the file as UTF-8")]
    except Malformed as fault:
        return [fault]
