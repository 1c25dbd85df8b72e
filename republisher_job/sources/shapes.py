"""Tells which tool wrapped a record, and takes off its wrapping: a pull, a table's row, a log or an alert."""

import re
from contextlib import suppress

from msgspec import Raw

from republisher_job.contract import schema
from republisher_job.contract.decision import RecordedMessage
from republisher_job.contract.rawjson import (
    TOO_DEEP,
    Fields,
    Malformed,
    fields,
    find,
    fold,
    is_null,
    items,
    spelling,
    starts_with,
)
from republisher_job.settings import JobSettings
from republisher_job.sources.formats import PRINTED_TABLE, TextLine, checked_json
from republisher_job.sources.record import (
    LOGGER_KEYS,
    PayloadKeys,
    RecordReader,
    decode_base64,
    text_of,
    time_of,
)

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


class MessageFinder:
    """Finds messages by the names in the settings."""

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
