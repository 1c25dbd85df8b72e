"""Splits a file into records, whichever format it has: JSON, a log's lines, CSV, gcloud's YAML or Avro.

A record is passed on as UTF-8 bytes. As text, one emoji would make it four times as large.
"""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import fastavro
import msgspec
import yaml
from msgspec import Raw

from republisher_job.contract.rawjson import (
    MAX_DEPTH,
    NO_BREAK_SPACES,
    TOO_DEEP,
    Malformed,
    compact,
    encode,
    fold,
)
from republisher_job.errors import CannotRunError

MAX_RECORD_BYTES = 32_000_000  # once unpacked; room for a 10 MB message in base64 or indented
MAX_RECORD_VALUES = 2_000_000  # each takes up to 200 bytes of memory; 10 MB of contacts has fewer
MAX_YAML_VALUES = 1000  # a pulled message, with Pub/Sub's most attributes, has about 220 keys and values
CHUNK = 65_536

NOT_A_PULL = "only `gcloud pubsub subscriptions pull` is read as YAML; export this with --format=json"
PRINTED_TABLE = (
    "this is a table printed for reading, from which the attributes would be lost;"
    " export the messages again with --format=json"
)
SPLIT_INTO_COLUMNS = (
    "the CSV spreads the payload over columns, which loses its types; download these logs as JSON"
)

_CODE_FENCE = re.compile(rb"^```\w*[ \t]*$", re.M)  # around what was copied from a chat or a ticket
# What `gcloud pubsub subscriptions pull` prints by default: a table, or in screen-reader mode a list.
_GCLOUD_DEFAULT = re.compile(r"\A[^{]*^([│|] *DATA *[│|] *MESSAGE_ID *[│|]|DATA: )", re.M)
_GCLOUD_YAML = re.compile(r"\A\s*---[ \t]*\n|^message:[ \t]*$", re.M)
_YAML_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)  # all strings, so `no` and `007` stay as typed
# Joined files leave byte-order marks between records, and web pages leave no-break spaces.
_GAP = re.compile(rb"(?:[\s,]++|\xef\xbb\xbf|\xc2\xa0)*+")
_LOG_PREFIX = re.compile(rb'\[[^\n\[\]{}"]{1,80}\] *\S')  # such as "[ERROR] failed", which opens no array
# Anything but the next JSON record, on the same line or indented under it.
_MORE_WORDS = re.compile(rb"[ ,]*(\t+\S|[^\s,{\xef]|\n[ \t]+\w)")
_NEXT_OBJECT = re.compile(rb"[ ,]*(?:\n([ \t]+))?(?=\{)")  # on the same line, or on an indented one
_AVRO_CODECS: dict[bytes, Callable[[], Any]] = {
    b"deflate": lambda: zlib.decompressobj(wbits=-15),
    b"bzip2": bz2.BZ2Decompressor,
    b"xz": lzma.LZMADecompressor,
}
# These take no bytes in an Avro file, so a tiny array of them could fill the memory.
_EMPTY_AVRO_TYPE = re.compile(rb'"(items|type)":"null"|"fields":\[\]|"size":0\b')
_decode_raw = msgspec.json.Decoder(Raw).decode


class TextLine(NamedTuple):
    """A line that is not JSON, with the indented lines that continue it."""

    text: bytes


Record = tuple[int, bytes | TextLine | Malformed]  # its first line, and its JSON, its text or its fault
IsWhole = Callable[[bytes], bool]  # says whether an object is a record by itself


class TooLargeError(Malformed):
    """Reading the file stops here, because finding the next record would mean reading this one."""


class BrokenJsonError(Malformed):
    def __init__(self, problem: str, position: int) -> None:
        super().__init__(problem)
        self.position = position


def records(stream: io.BufferedReader, request_field: str, is_whole: IsWhole) -> Iterator[Record]:
    """Tell the format from the first bytes, and yield its records."""
    line = 0
    try:
        unpacked: Any = gzip.GzipFile(fileobj=stream) if stream.peek(2)[:2] == b"\x1f\x8b" else stream
        is_avro = unpacked.peek(4)[:4] == b"Obj\x01"
        found = _read_avro(unpacked) if is_avro else _read_text(unpacked, request_field, is_whole)
        for line, record in found:
            yield line, record
    except (EOFError, gzip.BadGzipFile, zlib.error):
        yield line + 1, Malformed("the gzip file is damaged or cut short, so the rest of it was not read")
    except UnicodeDecodeError:
        yield line + 1, Malformed("the text is damaged; save the file as UTF-8")
    except Malformed as fault:  # one after which the next record cannot be found
        yield line + 1, fault


def _read_text(stream: io.BufferedReader, request_field: str, is_whole: IsWhole) -> Iterator[Record]:
    # Bytes that do not decode are passed on, so that the fault is reported with its line.
    with io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)[:4]), errors="surrogateescape") as text:
        head = text.read(CHUNK)
        if "\0" in head:
            yield 1, Malformed("not a text, gzip or Avro file; unpack it, or export it as JSON or CSV")
        elif _GCLOUD_DEFAULT.match(head):
            yield 1, Malformed(PRINTED_TABLE)
        elif header := _find_header(head):
            yield from _read_csv(_lines(head, text), *header, request_field)
        elif _GCLOUD_YAML.search(head):
            yield from _read_yaml(_lines(head, text))
        else:
            yield from split_json(map(_utf8, chain([head], iter(lambda: text.read(CHUNK), ""))), is_whole)


def _lines(head: str, text: io.TextIOWrapper) -> Iterator[bytes]:
    """Yield the lines. One that is over the size limit is cut just past it, for the reader to refuse."""
    rest = iter(lambda: _utf8(text.readline(MAX_RECORD_BYTES + 1)), b"")
    lines = chain(io.BytesIO(_utf8(head) + next(rest, b"")), rest)
    return (b"\n" if _CODE_FENCE.match(line) else line for line in lines)


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _check_size(size: int) -> None:
    if size > MAX_RECORD_BYTES:
        raise TooLargeError(
            f"a record is larger than {MAX_RECORD_BYTES:,} bytes, so the rest of the file was not read"
        )


def _check_values(count: int) -> None:
    if count > MAX_RECORD_VALUES:
        raise TooLargeError(f"a record holds more than {MAX_RECORD_VALUES:,} values")


def checked_json(text: bytes) -> Raw:
    """Check JSON against the limits, and drop its whitespace."""
    _check_values(sum(map(text.count, (b",", b"[", b"{"))))
    return Raw(compact(text))


def json_end(text: bytes, start: int) -> int:
    """Find where the JSON value at `start` ends. This builds nothing, so it needs no memory."""
    view = memoryview(text)[start:]
    try:
        return start + len(_decode_raw(view))
    except RecursionError:
        raise Malformed(TOO_DEEP) from None
    except msgspec.DecodeError as error:
        found = re.fullmatch(r"JSON is malformed: (.*) \(byte (\d+)\)", str(error))
    if not found:
        raise BrokenJsonError("it is cut short", len(text))
    if found[1] == "trailing characters":  # the byte that it names is just past the first of them
        return start + len(_decode_raw(view[: int(found[2]) - 1]))
    raise BrokenJsonError(found[1], start + int(found[2]))


def split_json(chunks: Iterator[bytes], is_whole: IsWhole) -> Iterator[Record]:
    """Split JSON (compact, indented, one a line or in an array) and the lines of a log."""
    text = _Window(chunks)
    array_line = 0  # where the array that we are in opened
    while first := text.skip_gap():
        line = text.line
        if first == b"[" and not array_line and not _LOG_PREFIX.match(text.peek(100)):
            array_line = line
            text.advance(1)
        elif first == b"]" and array_line:
            array_line = 0
            text.advance(1)
        elif array_line:
            yield line, text.take_value()
        elif first == b"{":
            yield from text.take_objects(is_whole)
        elif first == b"`" and (fence := _CODE_FENCE.match(text.peek(20))):
            text.advance(fence.end())
        else:
            yield line, TextLine(text.take_lines())
    if array_line:
        yield array_line, Malformed("the array that opens here never closes, so the file may be cut short")


class _Window:
    """The part of the stream that is in memory, and our place in it."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks, self._text, self._at = chunks, b"", 0
        self.line = 1
        self._indent = 0  # of the current line

    def _read_more(self) -> bool:
        """Drop what has been passed, and double the rest, up to the limit on a record's size."""
        pieces = [self._text[self._at :]]
        size = before = len(pieces[0])
        _check_size(size)
        for chunk in self._chunks:
            pieces.append(chunk)
            size += len(chunk)
            if size > min(2 * before, MAX_RECORD_BYTES):
                break
        self._text, self._at = b"".join(pieces), 0
        return size > before

    def peek(self, count: int) -> bytes:
        while len(self._text) - self._at < count and self._read_more():
            pass
        return self._text[self._at : self._at + count]

    def advance(self, count: int) -> bytes:
        _check_size(count)
        passed = self._text[self._at : self._at + count]
        self._at += count
        self.line += passed.count(b"\n")
        return passed

    def skip_gap(self) -> bytes:
        """Move to the first byte of the next record and return it, or nothing at the end."""
        while True:
            found = _GAP.match(self._text, self._at)
            gap = self.advance(len(found[0]) if found else 0)
            _, newline, indent = gap.rpartition(b"\n")
            self._indent = len(indent) if newline else self._indent + len(indent)
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def take_objects(self, is_whole: IsWhole) -> Iterator[Record]:
        """Take the objects on this line. All that is no record by itself may be about the one beside it."""
        line, value = self.line, self.take_value()
        while isinstance(value, bytes):
            after = self.peek(1000)
            if _MORE_WORDS.match(after):
                yield line, TextLine(value + self.take_lines())
                return
            gap = _NEXT_OBJECT.match(after)
            if not gap or (gap[1] and len(gap[1]) <= self._indent):
                break
            self.advance(gap.end())
            next_line, following = self.line, self.take_value()
            if isinstance(following, Malformed):  # it may have been about this one, so both are refused
                yield line, following
                return
            if not (is_whole(value) and is_whole(following)):
                yield line, TextLine(value + gap[0] + following + self.take_lines())
                return
            yield line, value
            line, value = next_line, following
        yield line, value

    def take_value(self) -> bytes | Malformed:
        """Take one JSON value. If it is broken, pass its lines and return the fault."""
        try:
            return self.advance(self._value_length())
        except TooLargeError:
            raise
        except Malformed as fault:
            self.take_lines()
            return fault

    def _value_length(self) -> int:
        while True:
            try:
                return json_end(self._text, self._at) - self._at
            except BrokenJsonError as error:
                if self._text.startswith("\xa0".encode(), error.position):
                    raise Malformed(NO_BREAK_SPACES) from None
                line = self.line + self._text.count(b"\n", self._at, error.position - 1)
                may_continue = error.position > len(self._text) - 10
                if not (may_continue and self._read_more()):
                    raise Malformed(f"not JSON: {error} on line {line}") from None

    def take_lines(self) -> bytes:
        """Take the rest of this line, the lines indented further than it, and a closing brace after them."""
        next_record = re.compile(rb"\n[ \t]{0,%d}[^\s}]" % self._indent)
        while not (found := next_record.search(self._text, self._at)) and self._read_more():
            pass
        return self.advance((found.start() if found else len(self._text)) - self._at)


def _find_header(head: str) -> tuple[int, str] | None:
    """Find the CSV line that names a payload's column, and the separator that the spreadsheet chose."""
    for number, line in enumerate(head.split("\n")[:10], 1):
        if "{" in line:  # a payload, which the header would have come before
            return None
        for separator in sorted(",;\t|", key=line.count, reverse=True):
            names = [_column_name(cell.strip(' "\xa0')) for cell in line.split(separator)]
            if any(fold(name) == "data" or _is_log_column(name) for name in names):
                return number, separator
    return None


def _column_name(title: str) -> str:
    """Read a title such as Ordering Key as ordering_key is read. An attribute's own name stays as it is."""
    top, dot, path = title.partition(".")
    return top.replace(" ", "_") + dot + path


def _is_log_column(name: str) -> bool:
    return fold(name.partition(".")[0]) in ("jsonpayload", "textpayload")


def _read_csv(
    lines: Iterator[bytes], header_line: int, separator: str, request_field: str
) -> Iterator[Record]:
    """Read a BigQuery subscription's rows, or the log entries that Logs Explorer downloads."""
    titles: list[str] = []
    names: list[str] = []
    for line, cells in _csv_rows(lines, separator):
        if not names:
            titles = cells if line >= header_line else []
            names = list(map(_column_name, titles))
        elif not any(cells) or cells == titles:  # joined files repeat the header
            continue
        elif len(cells) < len(names) or any(cells[len(names) :]):
            yield line, Malformed(f"the row has {len(cells)} cells and the header has {len(names)}")
        else:
            record = _csv_record(names, cells, request_field)
            cells.clear()  # or a large row would stay in memory while the next is read
            yield line, record


def _csv_rows(lines: Iterator[bytes], separator: str) -> Iterator[tuple[int, list[str]]]:
    size = cells = 0  # of the current row, which may span lines

    def measured(text: bytes) -> str:
        nonlocal size, cells
        size += len(text)
        cells += text.count(separator.encode())
        _check_size(size)
        _check_values(cells)
        return text.decode("latin-1")  # csv needs text, and this keeps it at one byte a character

    csv.field_size_limit(MAX_RECORD_BYTES)
    reader = csv.reader(map(measured, lines), delimiter=separator, skipinitialspace=True)
    line = 1
    for row in reader:
        row[:] = (cell.encode("latin-1").decode(errors="surrogateescape").strip() for cell in row)
        yield line, row
        line, size, cells = reader.line_num + 1, 0, 0


def _csv_record(names: list[str], cells: list[str], request_field: str) -> bytes | Malformed:
    """Write a row as JSON. A log's nested field has a column such as jsonPayload.a.b."""
    record: dict[str, Any] = {}
    nested: dict[str, dict[str, Any]] = {}
    for name, cell in zip(names, cells, strict=False):
        top, _, path = name.partition(".")
        if not cell:
            record.setdefault(top, None)
        elif fold(request_field) in map(fold, name.split(".")):
            return Malformed(SPLIT_INTO_COLUMNS)
        elif path and (_is_log_column(name) or top == "labels"):
            nested.setdefault(top, {})[path] = _list_or_text(cell)
        elif record.get(name) not in (None, cell):
            return Malformed("two columns have one name and different values; remove one of them")
        else:
            record[name] = cell
    return _as_json(record | nested)


def _list_or_text(cell: str) -> Raw | str:
    """Read a list as JSON. It was not logged as text, so its numbers may have been rounded."""
    with suppress(Malformed):
        if cell.startswith("["):
            return Raw(compact(_utf8(cell)))
    return cell


def _as_json(row: Any) -> bytes | Malformed:
    try:
        return encode(row)
    except UnicodeEncodeError:
        return Malformed("not UTF-8 text; save the file as UTF-8")


def _read_yaml(lines: Iterator[bytes]) -> Iterator[Record]:
    """Read what `gcloud pubsub subscriptions pull` prints. Each document is parsed alone."""
    document, start = bytearray(), 1
    for number, line in enumerate(chain(lines, [b"---"]), 1):
        if line.rstrip() != b"---":
            document += line
            _check_size(len(document))
            continue
        if record := _yaml_record(bytes(document)):
            yield start, record
        document, start = bytearray(), number + 1


def _yaml_record(text: bytes) -> bytes | Malformed | None:
    try:
        if fault := _unsafe_to_load(text):
            return fault
        document = yaml.load(text, _YAML_LOADER)
    except yaml.YAMLError:
        has_odd_spaces = re.search(rb"^[ \w]*:?(\t|\xc2\xa0)", text, re.M)
        cause = "; replace its tabs or no-break spaces with plain spaces" if has_odd_spaces else ""
        return Malformed(f"not valid YAML in UTF-8{cause}")
    if not document:
        return None
    is_pulled_message = isinstance(document, dict) and isinstance(document.get("message"), dict)
    return _as_json(document) if is_pulled_message else Malformed(NOT_A_PULL)


def _unsafe_to_load(text: bytes) -> Malformed | None:
    """Look for deep nesting, aliases and too many values, against which the loader has no guard."""
    depth = 0
    for number, event in enumerate(yaml.parse(text, _YAML_LOADER)):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH or isinstance(event, yaml.AliasEvent):
            return Malformed(f"{TOO_DEEP}, or uses YAML aliases")
        if number > MAX_YAML_VALUES:
            return Malformed(NOT_A_PULL)
    return None


def _read_avro(stream: io.BufferedReader) -> Iterator[Record]:
    """Yield each record with its number, since Avro has no lines."""
    try:
        yield from enumerate(map(encode, _avro_rows(stream)), 1)
    except (Malformed, CannotRunError):  # a file that could not be fetched may well be whole
        raise
    except Exception as error:  # fastavro raises whatever the damage leads to
        raise Malformed(f"the Avro file cannot be read from here on ({type(error).__name__})") from None


def _avro_rows(stream: io.BufferedReader) -> Iterator[Any]:
    """Read block by block, since `fastavro.reader` would unpack one of any size."""
    stream.read(4)
    header = _AvroValue(stream).decode({"type": "map", "values": "bytes"})
    codec, schema_text = header.get("avro.codec", b"null"), bytes(checked_json(header["avro.schema"]))
    if codec != b"null" and codec not in _AVRO_CODECS:
        raise Malformed("the Avro file's compression cannot be read; export it with DEFLATE, or with none")
    if b'"array"' in schema_text and _EMPTY_AVRO_TYPE.search(schema_text):
        raise Malformed("the Avro schema has an array and a type that is always empty; export this as JSON")
    schema, end_of_block = fastavro.parse_schema(json.loads(schema_text)), stream.read(16)
    while stream.peek(1):
        count, block = _AvroValue(stream).decode("long"), _AvroValue(stream).decode("bytes")
        if stream.read(16) != end_of_block:
            raise ValueError
        if codec != b"null":
            block = _AVRO_CODECS[codec]().decompress(block, MAX_RECORD_BYTES + 1)
        _check_size(len(block))
        rows = io.BytesIO(block)
        yield from (_AvroValue(rows).decode(schema) for _ in range(count))


class _AvroValue:
    """A stream that gives fastavro no more than one record may hold."""

    def __init__(self, stream: io.BufferedIOBase) -> None:
        self._stream, self._bytes, self._reads = stream, 0, 0

    def read(self, size: int) -> bytes:
        self._bytes += size
        self._reads += 1
        _check_size(self._bytes)
        _check_values(self._reads)
        return self._stream.read(max(size, 0))  # a damaged length must not mean "all the rest"

    def decode(self, schema: Any) -> Any:
        return fastavro.schemaless_reader(self, schema, None)  # type: ignore[arg-type]
