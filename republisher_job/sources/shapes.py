"""Finds the message in one record, whichever tool wrapped it.

A record holds one message, perhaps in several copies. All that is beside the payload is either read, as its
attributes are, or passed to the message contract, which holds the input if that may matter.
"""

import base64
import re
from contextlib import suppress
from datetime import UTC, datetime
from itertools import chain

import msgspec
from msgspec import Raw

from republisher_job.contract import schema
from republisher_job.contract.decision import RecordedMessage
from republisher_job.contract.message import first_published
from republisher_job.contract.rawjson import (
    NO_BREAK_SPACES,
    TOO_DEEP,
    Fields,
    Malformed,
    compact,
    encode,
    fields,
    find,
    fold,
    has_members,
    has_no_break_spaces,
    is_null,
    items,
    sorted_hash,
    spelling,
    starts_with,
)
from republisher_job.settings import PLACEHOLDER, JobSettings
from republisher_job.sources.formats import NOT_UTF8, PRINTED_TABLE, TextLine, check_values, json_end

MAX_BROKEN = 500  # pieces of JSON in one text; each may be scanned to its end
MAX_BESIDE = 10_000
EXACT_DOUBLES = 2**53

NOT_A_RECORD = "not a JSON object, nor CSV under a header with a data column, nor a log line with a payload"
OTHER_KEY = "if the request has another key, give it as --request-field"
LOWERCASE_KEYS = (
    "a log sink made this payload's keys lower-case, so firstName would be sent as firstname;"
    " export it from Cloud Logging instead, or pass --accept-lowercase-keys to send it as it is"
)
ROUNDED = (
    "jsonPayload holds a number of 2^53 or more, which Cloud Logging has already rounded, so ids"
    " may be wrong; take this message from another source"
)
TABLE_SCHEMA = (
    "BigQuery has spread the payload over a table's columns, which makes its numbers into strings and drops"
    " other fields; take it from a table with a data column, or from a dead-letter subscription"
)
UNKNOWN_ESCAPES = (
    "the payload is in single quotes, so its backslashes or apostrophes may have been doubled;"
    " save the JSON itself, without the quotes"
)
TWO_PAYLOADS = "the record holds payloads that differ; put each in a record of its own"

_LOGGER_KEYS = {"level", "severity", "msg", "message", "logname", "insertid"}  # one marks a JSON log line
_NOTIFICATION_KEY = re.compile(rb'"(incident|jsonPayload|textPayload)"\s*:')
_ATTRIBUTE_COLUMN = re.compile(r"(?:^|\.)attributes\.(.+)", re.I)
_BIGQUERY_TIME = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d+)?")  # `bq` prints UTC with no zone
_STRING_OR_NUMBER = re.compile(rb'"(?:[^"\\]++|\\.)*+"|(-?\d[\d.eE+-]*)')

# How a payload appears in a log's text.
_JSON_START = rb'"?\{\s*(?:\\n\s*)?\\?"'
_PYTHON_BYTES = rb"b'\{(?:[^'\\]++|\\.)*+'"
_BASE64 = rb"e(?:yJ|wo|yA)(?:[\w+/-]++|\\/)++=*"  # an opening brace, then a quote, a newline or a space
_AFTER_A_KEY = rb"""(?:[\\"']*\s*[:=]|[&%\xe2\\])"""  # also with HTML's, a URL's or curly quotes
# Where a shortened copy ends: at an ellipsis, a line's end, or the next label.
_END_OF_CUT = re.compile(rb"\.\.\.|\xe2\x80\xa6|\n|\} fired for |[, ]\w{1,64}=|\Z")

# How anything else does: as NAME=VALUE or NAME: VALUE, or as a list or a map with no name.
_NAME = rb"""\b(\w{1,64}+)[\\"']{0,3} ?[:=] ?[\\"']{0,3}"""
_NAME_AT_THE_END = re.compile(_NAME + rb"\Z")
_NAMED_VALUE = re.compile(
    _NAME + rb"(?=(?:map|\[\]\w+)?(\[[^\]]{0,1000}\]?|\{[^}]{0,1000}\}?|[\w.-]{1,100}))"
)
_UNNAMED_VALUE = re.compile(rb"""(?<![\w=])(?<!: )(\[\s*(\d+[\],\s]|["'])|\{\\?["'])""")
_PAIR = re.compile(r"""([\w.-]+)['"]?[:=] ?['"]?([^\s,'"\]}]*)""")  # in a map that Go or Python printed
_NO_VALUE = {b"", b"0", b"[]", b"{}", b'""', b"null", b"nil", b"None", b"false"}
_SOME_LIST = Raw(b"[null]")  # stands for a list or a map that is not JSON

Found = list[RecordedMessage | Malformed]


def key_pattern(name: str) -> bytes:
    """Make a regular expression for a key in any letter case, with or without underscores."""
    return f"(?i:{'_*'.join(map(re.escape, fold(name)))})".encode()


class MessageFinder:
    """A payload is an object with the request's key, which the settings name."""

    def __init__(self, settings: JobSettings) -> None:
        self.settings = settings
        self.request_key = fold(settings.request_field)
        self.attribute_names = {"mode", "group", *PLACEHOLDER.findall(settings.topic_name)}
        key = key_pattern(settings.request_field)
        # It also finds what we cannot read, such as a Go struct or HTML, so that that is refused.
        self._mention = re.compile(re.escape(self.request_key.encode()) + _AFTER_A_KEY).search
        self.pieces = re.compile(
            rb'(?P<python>%s)|(?P<json>%s)|(?P<base64>%s)|(?P<cut>%s\\*"\s*:)'
            % (_PYTHON_BYTES, _JSON_START, _BASE64, key)
        )

    def find(self, record: bytes | TextLine) -> Found:
        """Find a record's message, or those of a page. An unrelated line of a log has none."""
        try:
            return self._in_line(record.text) if isinstance(record, TextLine) else self._in_json(record)
        except RecursionError:  # JSON in strings in JSON
            return [Malformed(TOO_DEEP)]
        except Malformed as fault:
            return [fault]

    def may_hold_payload(self, text: Raw | bytes) -> bool:
        in_base64 = (_start_of_base64(each[0]) for each in re.finditer(_BASE64, text))
        return any(self._mention(each.lower().replace(b"_", b"")) for each in chain([bytes(text)], in_base64))

    def _in_line(self, line: bytes) -> Found:
        if not self.may_hold_payload(line):
            is_end_of_json = b'":' in line and line.count(b"}") > line.count(b"{")
            return (
                [Malformed("this is the end of some JSON whose start is missing")] if is_end_of_json else []
            )
        bar = "│".encode()
        if line.startswith(b"DATA: ") or (line.startswith(bar) and line.count(bar) > 2):
            raise Malformed(PRINTED_TABLE)  # a log viewer's frame has only two bars
        if b'""%s""' % self.request_key.encode() in line.lower().replace(b"_", b""):
            raise Malformed(
                "this is a row of CSV; give it a header in which the payload's column is named data"
            )
        record = _RecordReader(self)
        record.add_text(line)
        return [record.message()]

    def _in_json(self, text: bytes) -> Found:
        raw = _checked(text)
        found = fields(raw, "the record")
        keys = set(map(fold, found))
        record = _RecordReader(self)
        if self.request_key in keys:
            record.add_object(raw, found, rounded=False)
        elif keys <= {"entries", "receivedmessages", "nextpagetoken"}:  # a page from REST, perhaps empty
            page = items(find(found, "entries") or find(found, "receivedMessages"), "the page")
            return [message for item in page for message in self.find(bytes(item))]
        elif "specversion" in keys and (event := _object(found, "data")):  # a CloudEvent
            return self._in_json(bytes(event))
        elif keys & {"jsonpayload", "textpayload"}:
            return self._in_log(_log_entry_fields(found), find(found, "timestamp"))
        elif incident := _object(found, "incident"):
            return self._in_alert(fields(incident, "incident"))
        elif envelope := self._envelope(found):
            return self._in_envelope(envelope)
        elif keys & _LOGGER_KEYS:
            return self._in_log(found, find(found, "timestamp"))
        else:
            return [RecordedMessage(bytes(raw))]  # the contract says what it lacks
        return [record.message()]

    def _envelope(self, found: Fields) -> Fields | None:
        """Return the fields of a Pub/Sub message or of a table's row, if the record is one."""
        is_log = bool(_LOGGER_KEYS.intersection(map(fold, found.keys() - {"message"})))
        if not is_log and (wrapped := _object(found, "message")):
            inner = fields(wrapped, "message")
            outer = {key: raw for key, raw in found.items() if raw is not wrapped}
            return None if spelling(inner, self.request_key) else outer | inner
        if (data := find(found, "data")) is None:
            return None
        if is_log:
            return found if self.may_hold_payload(data) else None
        # A payload whose request has another key has a `data` too.
        is_body = starts_with(data, b'"') or self.may_hold_payload(data)
        return found if is_body or not schema.likeliest_request(found) else None

    def _in_envelope(self, found: Fields) -> Found:
        data = find(found, "data")
        if data is None or is_null(data):
            raise Malformed("the message has no data")
        body = _text(data, "data") if starts_with(data, b'"') else bytes(data)
        if starts_with(data, b'"') and not re.match(rb"\s*\{", body):
            body = _decode_base64(body)
        if self._is_notification(body):
            return self._in_json(body)
        record = _RecordReader(self)
        record.add_envelope(body, {key: raw for key, raw in found.items() if raw is not data})
        return [record.message()]

    def _is_notification(self, body: bytes) -> bool:
        """Say whether an alert's channel or a log sink published this message."""
        with suppress(Malformed):  # the contract says what is wrong with it
            if _NOTIFICATION_KEY.search(body):
                keys = set(map(fold, fields(_checked(body), "data")))
                return (
                    bool(keys & {"incident", "jsonpayload", "textpayload"}) and self.request_key not in keys
                )
        return False

    def _in_log(self, found: Fields, time: Raw | None) -> Found:
        if not any(map(self.may_hold_payload, found.values())):
            return []
        record = _RecordReader(self)
        record.add_members(found, rounded=True)  # even a bare line may have been copied out of a jsonPayload
        return [record.message(_time(time))]

    def _in_alert(self, incident: Fields) -> Found:
        """Read a Monitoring alert. Its summary, documentation and labels may each hold a copy."""
        labels = _object(incident, "metric.labels")
        found = fields(labels, "labels") if labels else {}
        found["summary"] = find(incident, "summary") or Raw(b"null")
        found["content"] = find(incident, "documentation.content") or incident.get(
            "documentation", Raw(b"null")
        )
        advice = "take it from the log entry that raised the alert"
        try:
            messages = self._in_log(found, find(incident, "started_at"))
        except Malformed as fault:
            raise Malformed(f"{fault}; {advice}") from None
        return messages or [Malformed(f"the alert holds no payload; {advice}; {OTHER_KEY}")]


class _RecordReader:
    """Collects what one record says about its message. `rounded` means that a log stored it as fields."""

    def __init__(self, finder: MessageFinder) -> None:
        self._finder, self._settings = finder, finder.settings
        self._copies: list[bytes] = []
        self._cut_copies: list[bytes] = []  # each from the request's key on
        self._attributes: dict[str, str] = {}
        self._ordering_key = self._id = ""
        self._publish_time: datetime | None = None
        self._beside: list[tuple[str, Raw]] = []
        self._possible_attributes: list[tuple[str, str]] = []

    def message(self, logged_at: datetime | None = None) -> RecordedMessage:
        """Return the message, or refuse unless the record holds exactly one, whole."""
        self._check_copies()
        time = first_published(self._attributes, self._publish_time or logged_at)
        return RecordedMessage(
            self._copies[0],
            self._attributes,
            self._ordering_key,
            time,
            self._id,
            self._beside,
            self._possible_attributes,
        )

    def _check_copies(self) -> None:
        request, copies = self._settings.request_field, set(self._copies)
        if any(map(has_no_break_spaces, self._cut_copies)):
            raise Malformed(NO_BREAK_SPACES)
        for cut in self._cut_copies:
            if not any(_without_layout(cut) in _without_layout(copy) for copy in copies):
                raise Malformed(f"the record holds an {request} that is cut short")
        if not copies:
            raise Malformed(f"the record names {request}, but holds no JSON object with that key")
        if (
            len(copies) > 1
            and len({sorted_hash(b"", compact(each), plain_numbers=True) for each in copies}) > 1
        ):
            raise Malformed(TWO_PAYLOADS)

    def add_envelope(self, body: bytes, others: Fields) -> None:
        self._copies.append(body)
        for key, raw in others.items():
            self._add_beside("messageId" if fold(key) == "id" else key, raw)
        if spelling(
            others, "subscription_name"
        ):  # BigQuery and Cloud Storage put the key among the attributes
            self._ordering_key = self._attributes.pop("ordering_key", self._ordering_key)

    def add_members(self, found: Fields, rounded: bool) -> None:
        is_go_message = "Data" in found
        for key, raw in found.items():
            self._add("messageId" if is_go_message and key == "ID" else key, raw, rounded)

    def add_object(self, raw: Raw, found: Fields, rounded: bool) -> None:
        keys = set(map(fold, found))
        if self._finder.request_key not in keys:
            self.add_members(found, rounded)
            return
        if "subscriptionname" in keys or keys >= {"messageid", "publishtime"}:
            raise Malformed(TABLE_SCHEMA)
        if keys & (_LOGGER_KEYS | {"attributes", "orderingkey"} | self._finder.attribute_names):
            # A logger has mixed the payload's fields with its own.
            failures = schema.failures_field(self._settings)
            top = failures[1:].partition(".")[0] if failures.startswith("/") else "data"
            own = {self._finder.request_key, "success", "data", fold(top)}
            raw = Raw(encode({key: value for key, value in found.items() if fold(key) in own}))
            self.add_members({key: value for key, value in found.items() if fold(key) not in own}, rounded)
        self._copies.append(self._as_logged(raw) if rounded else bytes(raw))

    def _add(self, name: str, raw: Raw, rounded: bool) -> None:
        copies_before = len(self._copies) + len(self._cut_copies)
        if self._finder.may_hold_payload(raw):
            if starts_with(raw, b"{"):
                self.add_object(raw, fields(raw, "the record"), rounded)
            elif starts_with(raw, b"["):
                for item in items(raw, "the record"):
                    self._add(name, item, rounded)
            else:
                self.add_text(_text(raw, name))
        if copies_before == len(self._copies) + len(self._cut_copies):
            self._add_beside(name, raw)

    def _add_beside(self, name: str, raw: Raw) -> None:
        """Read a value that holds no payload, or keep it for the contract to judge."""
        key = fold(name.rpartition(".")[2])
        if is_null(raw):
            return
        if column := _ATTRIBUTE_COLUMN.search(name):
            self._add_attributes({column[1]: _text(raw, "an attribute").decode()})
        elif key == "attributes":
            self._add_attributes(_attributes(raw))
        elif key == "orderingkey":
            ordering_key = _text(raw, "the ordering key").decode()
            if self._ordering_key not in ("", ordering_key):
                raise Malformed("the record holds two ordering keys")
            self._ordering_key = ordering_key
        elif key == "messageid":
            self._id = self._id or bytes(raw).strip(b'"').decode()
        elif key == "publishtime":
            self._publish_time = self._publish_time or _time(raw)
        else:
            self._add_unread(name, raw)

    def _add_attributes(self, attributes: dict[str, str]) -> None:
        if any(self._attributes.setdefault(name, value) != value for name, value in attributes.items()):
            raise Malformed("the record holds two values of one attribute")

    def _add_unread(self, name: str, raw: Raw) -> None:
        if starts_with(raw, b"{") and (not name or _is_attributes_name(name)):
            with suppress(Malformed):
                self._possible_attributes += _attributes(raw).items()
                return
        if has_members(raw) or (self._is_failures_name(name) and bytes(raw) not in _NO_VALUE):
            self._beside.append((name or "unnamed", raw))
        elif starts_with(raw, b'"'):
            self.add_text(_text(raw, name))
        for path, leaf in schema.leaves([(name, raw)]):
            parent, _, key = path.rpartition(".")
            if starts_with(leaf, b'"') and (
                _is_attributes_name(parent) or key in self._finder.attribute_names
            ):
                self._possible_attributes.append((key, _text(leaf, key).decode()))

    def _is_failures_name(self, name: str) -> bool:
        return schema.last_name(name) == schema.last_name(schema.failures_field(self._settings))

    def add_text(self, text: bytes) -> None:
        """Read the JSON in a text, whether plain, quoted or in base64, and the words around it."""
        words_start = at = 0
        broken: list[int] = []  # where each piece of broken JSON starts
        while piece := self._finder.pieces.search(text, at):
            start, at = piece.span()
            if piece.lastgroup == "json":
                value = _whole_json(text, piece)
                if value is None:
                    at = start + 1
                    broken.append(start)
                    if len(broken) > MAX_BROKEN:
                        raise Malformed(f"the record has over {MAX_BROKEN} pieces of broken JSON")
                    continue
                at = start + len(value)
                self._add_json_in_text(text[words_start:start], value, text[at : at + 1])
            elif piece.lastgroup == "cut":
                self._add_words(text[words_start : next((b for b in broken if b >= words_start), start)])
                end = _END_OF_CUT.search(text, start)
                at = max(at, end.start() if end else at)
                self._cut_copies.append(
                    text[start : min(at, start + 10_000)]
                )  # enough to tell it from others
            elif self._finder.may_hold_payload(piece[0]):
                self._add_words(text[words_start:start])
                decode = _python_bytes if piece.lastgroup == "python" else _start_of_base64
                self.add_text(decode(piece[0]))
            else:
                continue
            words_start = at
        self._add_words(text[words_start:])

    def _add_json_in_text(self, words_before: bytes, value: bytes, after: bytes) -> None:
        is_in_single_quotes = words_before.endswith(b"'") or after == b"'"
        if is_in_single_quotes and (b"\\" in value or b"''" in value):
            raise Malformed(UNKNOWN_ESCAPES)
        self._add_words(words_before)
        name = _NAME_AT_THE_END.search(words_before[-80:])
        self._add(name[1].decode() if name else "", _checked(value), rounded=False)

    def _add_words(self, words: bytes) -> None:
        """Keep what may be about the message in text that is not JSON."""
        if _UNNAMED_VALUE.search(words):
            self._beside.append(("unnamed", _SOME_LIST))
        for found in _NAMED_VALUE.finditer(words):
            name, value = found[1].decode(), found[2].replace(b" ", b"")
            text = found[2].decode(errors="replace")
            if value in _NO_VALUE:
                continue
            if _is_attributes_name(name):
                self._possible_attributes += _PAIR.findall(text) or [(name, text)]
            elif name in self._finder.attribute_names or fold(name) == "orderingkey":
                self._possible_attributes.append((name, text))
            elif value[:1] in b"[{":  # a whole list is kept, since it may only repeat the payload's failures
                self._beside.append((name, Raw(value) if re.fullmatch(rb"\[.+\]", value) else _SOME_LIST))
            elif self._is_failures_name(name):
                self._beside.append((name, Raw(encode(text))))
            if len(self._beside) + len(self._possible_attributes) > MAX_BESIDE:
                raise Malformed(f"the record holds over {MAX_BESIDE:,} lists and maps beside its payload")

    def _as_logged(self, raw: Raw) -> bytes:
        """Undo what storing a payload as fields did to it, or refuse if that cannot be undone."""
        data = _STRING_OR_NUMBER.sub(_whole_number, bytes(raw))
        names = self._settings.request_field, self._settings.contact_id_field
        # The first of our keys that has a capital shows whether the keys still have theirs.
        telling = next((name for name in names if name != name.lower()), None)
        if telling and f'"{telling.lower()}":'.encode() in data and not self._settings.accept_lowercase_keys:
            raise Malformed(LOWERCASE_KEYS)
        return data


def _checked(text: bytes) -> Raw:
    """Check JSON against the limits, and drop its whitespace."""
    check_values(sum(map(text.count, (b",", b"[", b"{"))))
    try:
        return Raw(compact(text))
    except Malformed as fault:
        raise Malformed(NOT_UTF8) if str(fault).startswith("not UTF-8") else fault from None


def _is_attributes_name(name: str) -> bool:
    return bool(re.search(r"attrs|attributes", name, re.I))


def _object(found: Fields, name: str) -> Raw | None:
    raw = find(found, name)
    return raw if raw and starts_with(raw, b"{") else None


def _text(raw: Raw, what: str) -> bytes:
    if not starts_with(raw, b'"'):
        raise Malformed(f"{what} is not a string")
    return msgspec.json.decode(raw, type=str).encode()


def _log_entry_fields(entry: Fields) -> Fields:
    """Choose the fields of a Cloud Logging entry that the program wrote. The others are Google's."""
    labels = _object(entry, "labels")
    found = fields(labels, "labels") if labels else {}
    for name in "jsonPayload", "textPayload":
        found[name] = find(entry, name) or Raw(b"null")
    if starts_with(found["jsonPayload"], b'"{'):  # Log Analytics exports its JSON column as text
        found["jsonPayload"] = _checked(_text(found["jsonPayload"], "jsonPayload"))
    return found


def _attributes(raw: Raw) -> dict[str, str]:
    try:
        text = _text(raw, "attributes").strip() if starts_with(raw, b'"') else raw
        return msgspec.json.decode(text or b"null", type=dict[str, str] | None) or {}
    except msgspec.DecodeError:
        raise Malformed("attributes is not a JSON object of strings") from None


def _time(raw: Raw | None) -> datetime | None:
    """Read RFC 3339, BigQuery's spelling of it, or a count since 1970."""
    with suppress(ValueError, OverflowError, OSError):
        if raw and starts_with(raw, b'"'):
            text = _text(raw, "the time").decode().replace(" UTC", "Z")
            time = datetime.fromisoformat(f"{text}Z" if _BIGQUERY_TIME.fullmatch(text) else text)
            return time if time.tzinfo else None
        if raw:
            count, per_second = int(bytes(raw)), 1
            while count / per_second > 1e11:  # as seconds that is past the year 5000, so the unit is smaller
                per_second *= 1000
            return datetime.fromtimestamp(count / per_second, UTC)
    return None


def _whole_number(token: re.Match[bytes]) -> bytes:
    """Write 1.0 and 1.2e+07 as whole numbers again, since a log stores every number as a double."""
    if token[1] is None:
        return token[0]
    if abs(number := float(token[1])) >= EXACT_DOUBLES:
        raise Malformed(ROUNDED)
    return b"%d" % number if number.is_integer() else token[1]


def _whole_json(text: bytes, start: re.Match[bytes]) -> bytes | None:
    try:
        end = json_end(text, start.start())
    except Malformed:  # most braces in a log line are not ours
        return None
    return text[start.start() : end] if end > start.end() else None  # or the quote was only prose


def _python_bytes(literal: bytes) -> bytes:
    try:
        return literal[2:-1].decode("unicode_escape").encode("latin-1")
    except UnicodeError:
        raise Malformed(UNKNOWN_ESCAPES) from None


def _decode_base64(text: bytes) -> bytes:
    """Decode either alphabet, and nothing else: gcloud writes the URL-safe one, and REST the standard one."""
    letters = text.translate(None, b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(letters + b"=" * (-len(letters) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise Malformed("data is neither a JSON object nor base64") from None


def _start_of_base64(text: bytes) -> bytes:
    """Decode as much as there is of base64 that may be cut short."""
    letters = text.translate(None, b"\\=")
    return _decode_base64(letters[:-1] if len(letters) % 4 == 1 else letters)


def _without_layout(text: bytes) -> bytes:
    return text.translate(None, b" \t\r\n\\")
