"""Streams the messages out of files, folders, gs:// names and standard input, each with its place."""

import io
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any
from uuid import uuid4

from msgspec import Raw

from republisher_job.contract import schema
from republisher_job.contract.decision import RecordedMessage
from republisher_job.contract.rawjson import (
    TOO_DEEP,
    Fields,
    Malformed,
    encode,
    fields,
    find,
    fold,
    is_null,
    items,
    spelling,
    starts_with,
)
from republisher_job.errors import CannotRunError, TooManyBadRecordsError
from republisher_job.settings import JobSettings
from republisher_job.sources import formats
from republisher_job.sources.formats import PRINTED_TABLE, TextLine, checked_json
from republisher_job.sources.record import (
    LOGGER_KEYS,
    PayloadKeys,
    RecordReader,
    decode_base64,
    key_pattern,
    text_of,
    time_of,
)

MAX_BAD_RECORDS = 1000
NOT_A_RECORD = "not a JSON object, nor CSV under a header with a data column, nor a log line with a payload"
OTHER_KEY = "if the request has another key, give it as --request-field"
NO_START = "this is the end of some JSON whose start is missing"
NO_HEADER = "this is a row of CSV; give it a header in which the payload's column is named data"
_NULL = Raw(b"null")
_NOTIFICATION_KEY = re.compile(rb'"(incident|jsonPayload|textPayload)"\s*:')
# The parts of a log entry that Google fills in with lists and maps.
_GOOGLES_KEY = re.compile(
    r"(resource|httprequest|operation|sourcelocation|protopayload|metadata|split|errorgroups|apphub\w*|otel)\b"
)

Found = list[RecordedMessage | Malformed]
# A place is FILE:LINE, then FILE:LINE#2 for a line's second record, so that --only can name just one.
Placed = tuple[str, RecordedMessage | Malformed]


class MessageFinder:
    """Tells which tool wrapped a record, and takes off its wrapping: a pull, a row, a log or an alert."""

    def __init__(self, settings: JobSettings) -> None:
        self.settings, self._keys = settings, PayloadKeys(settings)

    def find(self, record: bytes | TextLine) -> Found:
        """Find a record's message, or those of a page. An unrelated line of a log has none."""
        try:
            return self._in_line(record.text) if isinstance(record, TextLine) else self._in_json(record)
        except RecursionError:  # JSON in strings in JSON
            return [Malformed(TOO_DEEP)]
        except Malformed as fault:
            return [fault]

    def is_whole(self, text: bytes) -> bool:
        """Say whether an object is a record by itself: a payload, a log entry or an empty page."""
        is_empty_page = re.fullmatch(rb'\{\s*("nextPageToken": ?"[^"]*"\s*)?\}', text)
        return bool(is_empty_page or self._keys.may_hold_payload(text) or _NOTIFICATION_KEY.search(text))

    def _in_line(self, line: bytes) -> Found:
        if not self._keys.may_hold_payload(line):
            is_end_of_json = b'":' in line and line.count(b"}") > line.count(b"{")
            return [Malformed(NO_START)] if is_end_of_json else []
        bar = "│".encode()
        if line.startswith(b"DATA: ") or (line.startswith(bar) and line.count(bar) > 2):
            raise Malformed(PRINTED_TABLE)  # a log viewer's frame has only two bars
        if b'""%s""' % self._keys.request_key.encode() in line.lower().replace(b"_", b""):
            raise Malformed(NO_HEADER)
        record = RecordReader(self._keys)
        record.add_text(line)
        return [record.message()]

    def _in_json(self, text: bytes) -> Found:
        raw = checked_json(text)
        found = fields(raw, "the record")
        keys = set(map(fold, found))
        if self._keys.request_key in keys:
            record = RecordReader(self._keys)
            record.add_object(raw, found, rounded=False)
            return [record.message()]
        if keys <= {"entries", "receivedmessages", "nextpagetoken"}:  # a page from REST, perhaps empty
            page = items(find(found, "entries") or find(found, "receivedMessages"), "the page")
            return [message for item in page for message in self.find(bytes(item))]
        if "specversion" in keys and (event := _object(found, "data")):  # a CloudEvent
            return self._in_json(bytes(event))
        if keys & {"jsonpayload", "textpayload"}:
            return self._in_log(_log_entry_fields(found), find(found, "timestamp"))
        if incident := _object(found, "incident"):
            return self._in_alert(fields(incident, "incident"))
        if envelope := self._envelope(found):
            return self._in_envelope(envelope)
        if keys & LOGGER_KEYS:
            return self._in_log(found, find(found, "timestamp"))
        return [RecordedMessage(bytes(raw))]  # the contract says what it lacks

    def _envelope(self, found: Fields) -> Fields | None:
        """Return the fields of a Pub/Sub message or of a table's row, if the record is one."""
        is_log = bool(LOGGER_KEYS.intersection(map(fold, found.keys() - {"message"})))
        if not is_log and (wrapped := _object(found, "message")):
            inner = fields(wrapped, "message")
            outer = {key: raw for key, raw in found.items() if raw is not wrapped}
            return None if spelling(inner, self._keys.request_key) else outer | inner
        if (data := find(found, "data")) is None:
            return None
        if is_log:
            return found if self._keys.may_hold_payload(data) else None
        # A payload whose request has another key has a `data` too.
        is_body = starts_with(data, b'"') or self._keys.may_hold_payload(data)
        return found if is_body or not schema.likeliest_request(found) else None

    def _in_envelope(self, found: Fields) -> Found:
        data = find(found, "data")
        if data is None or is_null(data):
            raise Malformed("the message has no data")
        body = text_of(data, "data") if starts_with(data, b'"') else bytes(data)
        if starts_with(data, b'"') and not re.match(rb"\s*\{", body):
            body = decode_base64(body)
        if self._is_notification(body):
            return self._in_json(body)
        record = RecordReader(self._keys)
        record.add_envelope(body, {key: raw for key, raw in found.items() if raw is not data})
        return [record.message()]

    def _is_notification(self, body: bytes) -> bool:
        """Say whether an alert's channel or a log sink published this message."""
        with suppress(Malformed):  # the contract says what is wrong with it
            if _NOTIFICATION_KEY.search(body):
                keys = set(map(fold, fields(checked_json(body), "data")))
                is_wrapper = keys & {"incident", "jsonpayload", "textpayload"}
                return bool(is_wrapper) and self._keys.request_key not in keys
        return False

    def _in_log(self, found: Fields, time: Raw | None) -> Found:
        if not any(map(self._keys.may_hold_payload, found.values())):
            return []
        record = RecordReader(self._keys)
        record.add_members(found, rounded=True)  # even a bare line may have been copied out of a jsonPayload
        return [record.message(time_of(time))]

    def _in_alert(self, incident: Fields) -> Found:
        """Read a Monitoring alert. Its summary, documentation and labels may each hold a copy."""
        labels = _object(incident, "metric.labels")
        found = fields(labels, "labels") if labels else {}
        found["summary"] = incident.get("summary", _NULL)
        found["content"] = find(incident, "documentation.content") or incident.get("documentation", _NULL)
        advice = "take it from the log entry that raised the alert"
        try:
            messages = self._in_log(found, find(incident, "started_at"))
        except Malformed as fault:
            raise Malformed(f"{fault}; {advice}") from None
        return messages or [Malformed(f"the alert holds no payload; {advice}; {OTHER_KEY}")]


def _object(found: Fields, name: str) -> Raw | None:
    raw = find(found, name)
    return raw if raw and starts_with(raw, b"{") else None


def _log_entry_fields(entry: Fields) -> Fields:
    """Choose the fields of a Cloud Logging entry that are not Google's. Each label counts as a field."""
    found = {key: raw for key, raw in entry.items() if not _GOOGLES_KEY.match(fold(key))}
    for key, raw in list(found.items()):
        if fold(key) == "jsonpayload" and starts_with(raw, b'"{'):  # Log Analytics exports it as text
            found[key] = checked_json(text_of(raw, key))
        elif fold(key) == "labels" and starts_with(raw, b"{"):
            found |= {f"labels.{name}": value for name, value in fields(found.pop(key), key).items()}
    return found


def read(
    names: Iterable[str], max_bad: int | None = MAX_BAD_RECORDS, settings: JobSettings | None = None
) -> Iterator[Placed]:
    """Yield each message or fault with its place.

    After `max_bad` bad records it raises, since the files are then probably the wrong ones.
    """
    settings = settings or JobSettings()
    names_a_request = re.compile(key_pattern(settings.request_field)).search
    bad = 0
    for name in names:
        for place, found in _read_name(name, settings):
            if isinstance(found, Malformed) or not names_a_request(found.data):
                bad += 1
            if max_bad is not None and bad > max_bad:
                raise TooManyBadRecordsError(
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
    times_seen: Counter[bytes] = Counter()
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
            yield line, found if isinstance(found, Malformed) else _with_id(found, address, times_seen)


def _with_id(message: RecordedMessage, address: str, times_seen: Counter[bytes]) -> RecordedMessage:
    """Make an id for a record that has no message id.

    Equal payloads may be two failures, so only a record's time or its file tells that it is the same one.
    Its line does not count, so that mending another record changes nothing.
    """
    if message.id:
        return message
    head = encode([sorted(message.attributes.items()), message.ordering_key, message.publish_time])
    content = sha256(head + message.data).digest()
    if not message.publish_time:
        times_seen[content] += 1
        file = address.encode(errors="surrogateescape")
        content = sha256(b"%s %d %s" % (content, times_seen[content], file)).digest()
    return replace(message, id=content[:16].hex())


def _open_all(name: str) -> Iterator[tuple[str, str, Any]]:
    """Yield each file's name as it was given, its full address and its bytes."""
    if not name:  # as a path, that would be the whole current folder
        raise CannotRunError("A file name is empty. Check the variable that should hold it.")
    if name == "-":
        # Not sys.stdin's own buffer: Python aborts if it exits while a thread is waiting on that.
        with open(sys.stdin.fileno(), "rb", closefd=False) as stream:
            yield "stdin", uuid4().hex, stream  # a second paste may be a second failure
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
