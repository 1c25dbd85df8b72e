"""Finds the messages in one record, whichever Google tool wrapped them."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

import msgspec
from msgspec import Raw

from republisher_job.contract.message import PubSubMessage
from republisher_job.contract.rawjson import (
    NO_BREAK_SPACES,
    Fields,
    Malformed,
    compact,
    encode,
    fields,
    fold,
    has_no_break_spaces,
    items,
    spelling,
    starts_with,
)
from republisher_job.contract.schema import likeliest_request
from republisher_job.settings import JobSettings
from republisher_job.sources.embedded import CutShort, decode_base64, embedded_json, key_pattern

EXACT_DOUBLES = 2**53
NOT_A_RECORD = "not a JSON object, nor CSV under a header with a data column, nor a log line with a payload"
PRINTED_TABLE = (
    "this is a table printed for reading, from which the attributes would be lost;"
    " export the messages again with --format=json"
)
LOWERCASE_KEYS = (
    "a log sink made this payload's keys lower-case, so firstName would be sent as firstname;"
    " export it from Cloud Logging instead, or pass --accept-lowercase-keys to send it as it is"
)
_OTHER_KEY = "if the request has another key, give it as --request-field"
_LOGGER_KEYS = {"level", "severity", "msg", "message"}  # one of these marks a line of a JSON log
_NOTIFICATION_KEYS = {"incident", "jsonPayload", "textPayload"}
_NOTIFICATION_KEY = re.compile(rb'"(incident|jsonPayload|textPayload)"\s*:')
_BIGQUERY_TIME = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d+)?")  # `bq` prints UTC with no zone

Found = PubSubMessage | CutShort
Messages = list[PubSubMessage | Malformed]


class MessageFinder:
    """A payload is an object with the request's key, which the settings name."""

    def __init__(self, settings: JobSettings) -> None:
        self._settings, self._request = settings, settings.request_field
        # eyJ starts JSON in base64.
        self._may_hold_payload = re.compile(f"{key_pattern(self._request)}|eyJ".encode()).search

    def in_record(self, record: bytes) -> Messages:
        """Find the messages in one JSON record."""
        raw = compact(record)
        found = fields(raw, "the record")
        if not found.keys() - {"nextPageToken"}:  # REST's answer to an empty pull, or an empty page of logs
            return []
        if spelling(found, self._request):
            return [PubSubMessage(raw)]
        is_log_page = found.keys() <= {"entries", "nextPageToken"}
        if page := "entries" if is_log_page else spelling(found, "receivedMessages"):
            return [message for each in items(found[page], page) for message in self._in_page_item(each)]
        if "specversion" in found and (event := _object(found, "data")):  # a CloudEvent
            return self.in_record(bytes(event))
        if pick(found, "jsonPayload") or pick(found, "textPayload"):
            return self._in_log_entry(found)
        if incident := _object(found, "incident"):
            return self._in_alert(incident)
        if wrapped := _object(found, "message"):
            return self._unwrap_notification(_envelope(fields(wrapped, "message")))
        if spelling(found, "data") and not self._is_payload_by_another_name(found):
            return self._unwrap_notification(_envelope(found))
        if _LOGGER_KEYS & set(map(fold, found)):
            # It may have been copied out of a jsonPayload, so its numbers may have been rounded.
            logged = self._results(list(self._search(Raw(raw), rounded=True)), "the line")
            return logged or [self._no_payload()]
        return [PubSubMessage(raw)]  # the contract says what it lacks

    def in_line(self, line: str) -> Messages:
        """Find the payloads in a line that was pasted from a log."""
        is_table_row = line.startswith("│") and line.count("│") > 2  # a log viewer's frame has only two
        if is_table_row or line.startswith("DATA: "):
            return [Malformed(PRINTED_TABLE)]
        found = list(self._search_text(line)) if self._may_hold_payload(line.encode()) else []
        return self._results(found, "the line") or [
            Malformed(f"{NOT_A_RECORD}; {_OTHER_KEY}" if '{"' in line else NOT_A_RECORD)
        ]

    def _is_payload_by_another_name(self, found: Fields) -> bool:
        """Tell a payload whose request has another key from an envelope, since both have `data`."""
        data = pick(found, "data")
        if data and (starts_with(data, b'"') or self._may_hold_payload(memoryview(data))):
            return False
        return likeliest_request({key: raw for key, raw in found.items() if fold(key) != "data"}) is not None

    def _in_page_item(self, item: Raw) -> Messages:
        try:
            return self.in_record(bytes(item))
        except Malformed as fault:  # it must not hide the others
            return [fault]

    def _in_log_entry(self, entry: Fields) -> Messages:
        structured, text = pick(entry, "jsonPayload"), pick(entry, "textPayload")
        if structured and starts_with(structured, b'"{'):  # Log Analytics exports its JSON column as text
            structured = Raw(compact(_text(structured, "jsonPayload").encode()))
        found = [each for raw in (structured, text) if raw for each in self._search(raw, rounded=True)]
        if not found:
            raise self._no_payload()
        return self._results(found, "the log entry", _time(pick(entry, "timestamp")))

    def _in_alert(self, incident: Raw) -> Messages:
        """Find a Monitoring alert's payloads. Its summary, labels and documentation may each hold a copy."""
        found = list(self._search(incident, rounded=True))
        advice = "take it from the log entry that raised the alert"
        if not found:
            raise Malformed(f"the alert holds no payload; {advice}; {_OTHER_KEY}")
        whole: dict[bytes, PubSubMessage] = {}
        for each in found:
            if isinstance(each, PubSubMessage) and (each.attributes or each.data not in whole):
                whole[each.data] = each
        opened = _time(pick(fields(incident, "incident"), "started_at"))
        results = self._results(list(whole.values()), "the alert", opened)
        if any(isinstance(each, CutShort) and not any(map(each.is_start_of, whole)) for each in found):
            results.append(Malformed(f"the alert's payload is cut short; {advice}"))
        return results

    def _unwrap_notification(self, message: PubSubMessage) -> Messages:
        """Look inside a message that an alert's channel or a log sink published."""
        if not _NOTIFICATION_KEY.search(message.data):
            return [message]
        try:
            found = fields(compact(message.data), "data")
            is_notification = found.keys() & _NOTIFICATION_KEYS and not spelling(found, self._request)
        except Malformed:
            return [message]  # the contract says what is wrong with it
        return self.in_record(message.data) if is_notification else [message]

    def _search(self, raw: Raw, rounded: bool) -> Iterator[Found]:
        """Yield every payload under a value. `rounded` says that a log stored it as fields, not as text."""
        if not self._may_hold_payload(memoryview(raw)):
            return
        if starts_with(raw, b'"'):
            yield from self._search_text(_text(raw, "the entry"))
        elif starts_with(raw, b"["):
            for item in items(raw, "the entry"):
                yield from self._search(item, rounded)
        elif starts_with(raw, b"{"):
            found = fields(raw, "the entry")
            if spelling(found, self._request):
                data = self._as_logged(raw) if rounded else bytes(raw)
                yield PubSubMessage(data, _logged_beside(found, "data").attributes)
                return
            for key, value in found.items():
                for each in self._search(value, rounded):
                    if isinstance(each, CutShort) or each.attributes or each.ordering_key:
                        yield each
                    else:
                        yield replace(_logged_beside(found, key), data=each.data)

    def _search_text(self, text: str) -> Iterator[Found]:
        for each in embedded_json(text, self._request):
            if isinstance(each, CutShort):
                yield each
            else:
                yield from self._search(Raw(each), rounded=False)

    def _as_logged(self, raw: Raw) -> bytes:
        """Undo what storing a payload as fields did to it, or refuse if that cannot be undone."""
        data = _whole_numbers(raw)
        names = self._request, self._settings.contact_id_field
        # The first of our keys that has a capital shows whether the keys still have theirs.
        telling = next((name for name in names if name != name.lower()), None)
        if telling and f'"{telling.lower()}":'.encode() in data and not self._settings.accept_lowercase_keys:
            raise Malformed(LOWERCASE_KEYS)
        return data

    def _results(self, found: list[Found], what: str, at: datetime | None = None) -> Messages:
        """List the messages, each dated `at` unless it has its own time, and one fault for any cut short."""
        results: Messages = [
            replace(each, publish_time=each.publish_time or at)
            for each in found
            if isinstance(each, PubSubMessage)
        ]
        broken = [each.text for each in found if isinstance(each, CutShort)]
        if any(has_no_break_spaces(text.encode()) for text in broken):
            results.append(Malformed(NO_BREAK_SPACES))
        elif broken:
            holds = "also holds" if results else "holds"
            results.append(Malformed(f"{what} {holds} an {self._request} that is cut short"))
        return results

    def _no_payload(self) -> Malformed:
        return Malformed(f"the log entry holds no complete JSON with an {self._request}; {_OTHER_KEY}")


def pick(found: Fields, name: str) -> Raw | None:
    key = spelling(found, name)
    return None if key is None or bytes(found[key]) == b"null" else found[key]


def _object(found: Fields, name: str) -> Raw | None:
    raw = pick(found, name)
    return raw if raw and starts_with(raw, b"{") else None


def _envelope(found: Fields) -> PubSubMessage:
    """Read a message from an object that has its data, attributes and ordering key."""
    found = _spelt_once(found)
    data, attributes = pick(found, "data"), _attributes(found)
    key = pick(found, "orderingKey")
    ordering_key = _text(key, "the ordering key") if key else ""
    if spelling(found, "subscription_name"):  # BigQuery and Cloud Storage put the key among the attributes
        ordering_key = attributes.pop("ordering_key", ordering_key)
    if data is None:
        raise Malformed("the message has no data")
    if starts_with(data, b'"'):
        text = _text(data, "data")
        body = text.encode() if text.lstrip().startswith("{") else decode_base64(text)
    else:
        body = bytes(data)
    return PubSubMessage(body, attributes, ordering_key, publish_time=_time(pick(found, "publishTime")))


def _spelt_once(found: Fields) -> Fields:
    """Drop a second spelling that has the same value. A push body has publishTime and publish_time."""
    first: dict[str, str] = {}
    return {
        key: raw
        for key, raw in found.items()
        if first.setdefault(fold(key), key) == key or raw != found[first[fold(key)]]
    }


def _attributes(found: Fields) -> dict[str, str]:
    raw = pick(found, "attributes")
    try:
        text = _text(raw, "attributes").strip() if raw and starts_with(raw, b'"') else raw
        return msgspec.json.decode(text or "null", type=dict[str, str] | None) or {}
    except msgspec.DecodeError:
        raise Malformed("attributes is not a JSON object of strings") from None


def _time(raw: Raw | None) -> datetime | None:
    """Read RFC 3339, BigQuery's spelling of it, or an alert's seconds since 1970."""
    with suppress(ValueError, OverflowError, OSError):
        if raw and starts_with(raw, b'"'):
            text = _text(raw, "the time").replace(" UTC", "Z")
            time = datetime.fromisoformat(f"{text}Z" if _BIGQUERY_TIME.fullmatch(text) else text)
            return time if time.tzinfo else None
        if raw:
            return datetime.fromtimestamp(int(bytes(raw)), UTC)
    return None


def _logged_beside(found: Fields, payload_key: str) -> PubSubMessage:
    """Read the attributes and ordering key that were logged next to a payload, as in a pubsub.Message."""
    # Some loggers put the payload itself in `attributes`, and it must not be copied to each output.
    others = {key: value for key, value in found.items() if key != payload_key and fold(key) != "data"}
    return _envelope(others | {"data": Raw(b"{}")})


def _whole_numbers(raw: Raw) -> bytes:
    """Undo what storing numbers as doubles did to them, or refuse if that cannot be undone."""

    def exact(text: str) -> int | Raw:
        if abs(number := float(text)) >= EXACT_DOUBLES:
            raise Malformed(
                "jsonPayload holds a number of 2^53 or more, which Cloud Logging has already rounded, so ids"
                " may be wrong; take this message from another source"
            )
        return int(number) if number.is_integer() else Raw(text)

    return encode(json.loads(bytes(raw), parse_int=exact, parse_float=exact))


def _text(raw: Raw, what: str) -> str:
    if not starts_with(raw, b'"'):
        raise Malformed(f"{what} is not a string")
    return msgspec.json.decode(raw, type=str)
