"""JSON taken apart without decoding its values, so numbers and strings keep their exact text."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import accumulate

import msgspec
from msgspec import Raw

MAX_DEPTH = 100
TOO_DEEP = f"nested deeper than {MAX_DEPTH} levels"
NO_BREAK_SPACES = (
    "the JSON has no-break spaces (U+00A0), as text copied from a web page or a chat may;"
    " replace them with plain spaces, or copy it again from its source"
)

Fields = dict[str, Raw]
encode = msgspec.json.Encoder().encode
_object = msgspec.json.Decoder(Fields).decode
_objects = msgspec.json.Decoder(list[Fields]).decode
_array = msgspec.json.Decoder(list[Raw]).decode
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")  # as signed bytes: one level in, one out
_FILLER = bytes(set(range(256)) - set(b'[]{}"'))


class Malformed(Exception):
    """Why a message cannot be replayed. It reaches logs, so it gives positions and never values."""


def compact(data: bytes) -> bytes:
    """Check that this is JSON and drop its whitespace. The other functions here take compact JSON."""
    try:
        data.decode()
        if _depth(data) > MAX_DEPTH:
            raise Malformed(TOO_DEEP)
        return msgspec.json.format(data, indent=-1)
    except UnicodeDecodeError as error:
        raise Malformed(f"not UTF-8 text (byte {error.start})") from None
    except msgspec.DecodeError as error:
        if has_no_break_spaces(data.decode()):
            raise Malformed(NO_BREAK_SPACES) from None
        raise Malformed(f"not JSON: {str(error).removeprefix('JSON is malformed: ').lower()}") from None


def has_no_break_spaces(text: str) -> bool:
    """Look for one where JSON has its spaces. Its strings may have been changed too, so it is not mended."""
    return bool(re.search(r'"[:,] *\xa0|\xa0["{}\[\]]', text))


def _depth(data: bytes) -> int:
    """Find the deepest nesting without parsing: keep the brackets outside strings, and add them up."""
    if b"\\" in data:  # far quicker than finding nothing to replace
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = data.translate(_STEPS, _FILLER).replace(b'""', b"")
    return max(accumulate(memoryview(re.sub(rb'"[^"]*"?', b"", marks)).cast("b")), default=0)


def fields(raw: Raw | bytes, what: str) -> Fields:
    try:
        found = _object(raw)
    except msgspec.ValidationError:
        raise Malformed(f"{what} is not an object") from None
    # Only a repeated or an escaped key changes the length, so the slow count is rare.
    if len(encode(found)) != len(raw) and len(found) != json.loads(
        bytes(raw), object_pairs_hook=len, parse_int=len
    ):
        raise Malformed(f"{what} repeats a key")
    return found


def each_fields(raws: list[Raw], what: str) -> Iterator[Fields]:
    """Yield `fields` of each, checked a thousand at a time, which is quicker and still small in memory."""
    for start in range(0, len(raws), 1000):
        batch = raws[start : start + 1000]
        text = encode(batch)
        try:
            found = _objects(text)
        except msgspec.ValidationError:
            found = []
        yield from found if len(encode(found)) == len(text) else (fields(raw, what) for raw in batch)


def items(raw: Raw | None, what: str) -> list[Raw]:
    """Return a list's items. Go writes an empty list as null, or leaves it out."""
    try:
        return [] if raw is None or is_null(raw) else _array(raw)
    except msgspec.ValidationError:
        raise Malformed(f"{what} is not a list") from None


def is_null(raw: Raw) -> bool:
    return len(raw) == 4 and bytes(raw) == b"null"


def starts_with(raw: Raw, mark: bytes) -> bool:
    return memoryview(raw)[: len(mark)] == mark


def fold(key: str) -> str:
    return key.replace("_", "").lower()


def spelling(found: Iterable[str], name: str) -> str | None:
    """Find the key that spells `name` in any letter case, with or without underscores."""
    wanted = fold(name)
    keys = [key for key in found if fold(key) == wanted]
    if len(keys) > 1:
        raise Malformed(f"one object spells {name} in two ways")
    return keys[0] if keys else None


def pick(found: Fields, name: str) -> Raw | None:
    """Return the value under any spelling of `name`; None if it is missing or null."""
    key = spelling(found, name)
    return None if key is None or is_null(found[key]) else found[key]
