"""Reads the one message that a record holds, perhaps in several copies, and all that is beside it.

What is beside the payload is either read, as its attributes are, or passed to the message contract, which
holds the input if that may matter.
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
    Fields,
    Malformed,
    compact,
    encode,
    fields,
    fold,
    has_no_break_spaces,
    is_null,
    items,
    sorted_hash,
    spelling,
    starts_with,
)
from republisher_job.settings import PLACEHOLDER, JobSettings
from republisher_job.sources.formats import checked_json, json_end

MAX_BROKEN = 500  # pieces of JSON in one text; each may be scanned to its end
MAX_BESIDE = 10_000  # values in the words around a payload
EXACT_DOUBLES = 2**53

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

LOGGER_KEYS = {"level", "severity", "msg", "message", "logname", "insertid"}  # one marks a JSON log line
_ATTRIBUTE_COLUMN = re.compile(r"(?:^|\.)attributes\.(.+)", re.I)
_UNDER_ATTRIBUTES = re.compile(r"attr(?:ibute)?s?[._/](.+)", re.I)
_BIGQUERY_TIME = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(\.\d+)?")  # `bq` prints UTC with no zone
_STRING_OR_NUMBER = re.compile(rb'"(?:[^"\\]++|\\.)*+"|(-?\d[\d.eE+-]*)')

# How a payload appears in a log's text.
_JSON_START = rb'"?\{\s*(?:\\n\s*)?\\?"'
_PYTHON_BYTES = rb"b'\{(?:[^'\\]++|\\[\\'nrtx])*+'"
_BASE64 = rb"e(?:yJ|wo|yA)(?:[\w+/-]++|\\/)++=*"  # an opening brace, then a quote, a newline or a space
_AFTER_A_KEY = rb"""(?:[\\"']*\s*[:=]|[&%\xe2\\])"""  # also with HTML's, a URL's or curly quotes
# Where a shortened copy ends: at an ellipsis, a line's end, or the next label.
_END_OF_CUT = re.compile(rb"\.\.\.|\xe2\x80\xa6|\n|\} fired for |[, ]\w{1,64}=|\Z")

# How anything else does: as NAME=VALUE or NAME: VALUE, or as a list or a map with no name.
_NAME = rb"""\b(\w[\w.]{0,63}+)[\\"']{0,3} ?[:=]\s{0,20}[\\"']{0,3}"""
_NAME_AT_THE_END = re.compile(_NAME + rb"\Z")
_LIST_OR_MAP = rb"\[[^\]]{0,1000}\]?|\{[^}]{0,1000}\}?|\(['\d][\w'-]{0,100},"
_NAMED_VALUE = re.compile(_NAME + rb"(?=(?:map|\[\]\w+)?(%s|[\w.-]{1,100}(?:,\d)?))" % _LIST_OR_MAP)
_UNNAMED_VALUE = re.compile(rb"""(?<![\w=])(?<!: )(\[\s*(\d+[\],\s]|["'])|\{\\?["'])""")
_PAIR = re.compile(r"""([\w.-]+)['"]?[:=] ?['"]?([^\s,'"\]}]*)""")  # in a map that Go or Python printed
_SOME_LIST = Raw(b"[null]")  # stands for a list or a map that is not JSON


def key_pattern(name: str) -> bytes:
    """Make a regular expression for a key in any letter case, with or without underscores."""
    return f"(?i:{'_*'.join(map(re.escape, fold(name)))})".encode()


class PayloadKeys:
    """The names by which a payload and its attributes are recognised, from the settings."""

    def __init__(self, settings: JobSettings) -> None:
        self.settings = settings
        self.request_key = fold(settings.request_field)
        names = "mode", "group", "orderingKey", *PLACEHOLDER.findall(settings.topic_name)
        self.attribute_names = {fold(name): name for name in names}
        key = key_pattern(settings.request_field)
        self._mention = re.compile(re.escape(self.request_key.encode()) + _AFTER_A_KEY).search
        self.pieces = re.compile(
            rb'(?P<python>%s)|(?P<json>%s)|(?P<base64>%s)|(?P<cut>%s\\*"\s*:)'
            % (_PYTHON_BYTES, _JSON_START, _BASE64, key)
        )

    def may_hold_payload(self, text: Raw | bytes) -> bool:
        """Look for the request's key, even in a form that we cannot read, which must then be refused."""
        in_base64 = (_start_of_base64(each[0]) for each in re.finditer(_BASE64, text))
        return any(self._mention(each.lower().replace(b"_", b"")) for each in chain([bytes(text)], in_base64))

    def possible_attributes(self, name: str, value: str) -> list[tuple[str, str]]:
        """List the attributes that a named text may stand for."""
        if under := _UNDER_ATTRIBUTES.search(name):
            return [(under[1], value)]
        if _is_attributes_name(name) and value.strip("{} "):
            return _PAIR.findall(value) or [(name, value)]
        attribute = self.attribute_names.get(fold(name.rpartition(".")[2]))
        return [(attribute, value)] if attribute and value else []


class RecordReader:
    """Collects what one record says about its message. `rounded` means that a log stored it as fields."""

    def __init__(self, keys: PayloadKeys) -> None:
        self._keys, self._settings = keys, keys.settings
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
        whole = b"\n".join(map(_without_layout, copies)) if self._cut_copies else b""
        if any(_without_layout(cut) not in whole for cut in self._cut_copies):
            raise Malformed(f"the record holds an {request} that is cut short")
        if not copies:
            raise Malformed(f"the record names {request}, but holds no JSON object with that key")
        hashes = (sorted_hash(b"", compact(copy), plain_numbers=True) for copy in copies)
        if len(copies) > 1 and len(set(hashes)) > 1:
            raise Malformed(TWO_PAYLOADS)

    def add_envelope(self, body: bytes, others: Fields) -> None:
        self._copies.append(body)
        for key, raw in others.items():
            self._add_beside("messageId" if fold(key) == "id" else key, raw)
        # BigQuery and Cloud Storage put the ordering key among the attributes.
        if spelling(others, "subscription_name"):
            self._ordering_key = self._attributes.pop("ordering_key", self._ordering_key)

    def add_members(self, found: Fields, rounded: bool) -> None:
        is_go_message = "Data" in found
        for key, raw in found.items():
            self._add("messageId" if is_go_message and key == "ID" else key, raw, rounded)

    def add_object(self, raw: Raw, found: Fields, rounded: bool) -> None:
        """Read an object, which is a payload if it has the request's key."""
        keys = set(map(fold, found))
        if self._keys.request_key not in keys:
            self.add_members(found, rounded)
            return
        if "subscriptionname" in keys or keys >= {"messageid", "publishtime"}:
            raise Malformed(TABLE_SCHEMA)
        if keys & (LOGGER_KEYS | {"attributes"} | set(self._keys.attribute_names)):
            # A logger has mixed the payload's fields with its own.
            failures = schema.failures_field(self._settings)
            top = failures[1:].partition(".")[0] if failures.startswith("/") else "data"
            own = {self._keys.request_key, "success", "data", fold(top)}
            raw = Raw(encode({key: value for key, value in found.items() if fold(key) in own}))
            self.add_members({key: value for key, value in found.items() if fold(key) not in own}, rounded)
        self._copies.append(self._as_logged(raw) if rounded else bytes(raw))

    def _add(self, name: str, raw: Raw, rounded: bool) -> None:
        copies_before = len(self._copies) + len(self._cut_copies)
        if self._keys.may_hold_payload(raw):
            if starts_with(raw, b"{"):
                self.add_object(raw, fields(raw, "the record"), rounded)
            elif starts_with(raw, b"["):
                for item in items(raw, "the record"):
                    self._add(name, item, rounded)
            else:
                self.add_text(text_of(raw, name))
        if copies_before == len(self._copies) + len(self._cut_copies):
            self._add_beside(name, raw)

    def _add_beside(self, name: str, raw: Raw) -> None:
        """Read a value that holds no payload, or keep it for the contract to judge."""
        key = fold(name.rpartition(".")[2])
        if is_null(raw):
            return
        if column := _ATTRIBUTE_COLUMN.search(name):
            self._add_attributes({column[1]: text_of(raw, "an attribute").decode()})
        elif key == "attributes":
            self._add_attributes(_attributes(raw))
        elif key == "orderingkey":
            ordering_key = text_of(raw, "the ordering key").decode()
            if self._ordering_key not in ("", ordering_key):
                raise Malformed("the record holds two ordering keys")
            self._ordering_key = ordering_key
        elif key == "messageid":
            message_id = bytes(raw).strip(b'"').decode()
            if message_id.isdigit():  # any other is not Pub/Sub's, or a spreadsheet has rounded it
                self._id = message_id
        elif key == "publishtime":
            self._publish_time = self._publish_time or time_of(raw)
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
        self._beside.append((name or "unnamed", raw))
        if starts_with(raw, b'"'):
            self.add_text(text_of(raw, name))
        for path, leaf in schema.leaves([(name, raw)]):
            if starts_with(leaf, b'"'):
                self._possible_attributes += self._keys.possible_attributes(path, text_of(leaf, "").decode())

    def add_text(self, text: bytes) -> None:
        """Read the JSON in a text, whether plain, quoted or in base64, and the words around it."""
        words_start = at = 0
        broken: list[int] = []  # where each piece of broken JSON starts
        while piece := self._keys.pieces.search(text, at):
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
                copy_start = next((each for each in broken if each >= words_start), start)
                self._add_words(text[words_start:copy_start])
                end = _END_OF_CUT.search(text, start)
                at = max(at, end.start() if end else at)
                self._cut_copies.append(text[start:at])
            elif self._keys.may_hold_payload(piece[0]):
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
        self._add(name[1].decode() if name else "", checked_json(value), rounded=False)

    def _add_words(self, words: bytes) -> None:
        """Keep what may be about the message in text that is not JSON."""
        if _UNNAMED_VALUE.search(words):
            self._beside.append(("unnamed", _SOME_LIST))
        for found in _NAMED_VALUE.finditer(words):
            name, value = found[1].decode(), found[2].replace(b" ", b"")
            text = found[2].decode(errors="replace")
            if value in schema.NO_VALUE:
                continue
            if attributes := self._keys.possible_attributes(name, text):
                self._possible_attributes += attributes
            elif value[:1] in b"[{(":  # a whole list is kept, since it may only repeat the payload's failures
                self._beside.append((name, Raw(value) if re.fullmatch(rb"\[.+\]", value) else _SOME_LIST))
            elif not name[0].isdigit():  # the 30 of 09:30:00 is no contact
                self._beside.append((name, Raw(encode(text))))
            if len(self._beside) + len(self._possible_attributes) > MAX_BESIDE:
                raise Malformed(f"the record holds over {MAX_BESIDE:,} values beside its payload")

    def _as_logged(self, raw: Raw) -> bytes:
        """Undo what storing a payload as fields did to it, or refuse if that cannot be undone."""
        data = _STRING_OR_NUMBER.sub(_whole_number, bytes(raw))
        names = self._settings.request_field, self._settings.contact_id_field
        # The first of our keys that has a capital shows whether the keys still have theirs.
        telling = next((name for name in names if name != name.lower()), None)
        if telling and f'"{telling.lower()}":'.encode() in data and not self._settings.accept_lowercase_keys:
            raise Malformed(LOWERCASE_KEYS)
        return data


def _is_attributes_name(name: str) -> bool:
    return bool(re.search(r"attrs|attributes", name, re.I))


def text_of(raw: Raw, what: str) -> bytes:
    if not starts_with(raw, b'"'):
        raise Malformed(f"{what} is not a string")
    return msgspec.json.decode(raw, type=str).encode()


def _attributes(raw: Raw) -> dict[str, str]:
    try:
        text = text_of(raw, "attributes").strip() if starts_with(raw, b'"') else raw
        return msgspec.json.decode(text or b"null", type=dict[str, str] | None) or {}
    except msgspec.DecodeError:
        raise Malformed("attributes is not a JSON object of strings") from None


def time_of(raw: Raw | None) -> datetime | None:
    """Read RFC 3339, BigQuery's spelling of it, or a count since 1970."""
    with suppress(ValueError, OverflowError, OSError):
        if raw and starts_with(raw, b'"'):
            text = text_of(raw, "the time").decode().replace(" UTC", "Z")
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


def decode_base64(text: bytes) -> bytes:
    """Decode either alphabet, and nothing else: gcloud writes the URL-safe one, and REST the standard one."""
    letters = text.translate(None, b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(letters + b"=" * (-len(letters) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise Malformed("data is neither a JSON object nor base64") from None


def _start_of_base64(text: bytes) -> bytes:
    """Decode as much as there is of base64 that may be cut short."""
    letters = text.translate(None, b"\\=")
    return decode_base64(letters[:-1] if len(letters) % 4 == 1 else letters)


def _without_layout(text: bytes) -> bytes:
    return text.translate(None, b" \t\r\n\\")
