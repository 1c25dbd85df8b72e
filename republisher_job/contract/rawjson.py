"""JSON taken apart and reshaped without decoding its values, so numbers and strings keep their text."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from decimal import Decimal
from hashlib import sha256
from typing import Any

import msgspec
from msgspec import Raw

MAX_DEPTH = 100
TOO_DEEP = f"nested deeper than {MAX_DEPTH} levels"
NO_BREAK_SPACES = (
    "the JSON has no-break spaces (U+00A0), as text copied from a web page or a chat may;"
    " replace them with plain spaces, or copy it again from its source"
)
# msgspec's sort takes quadratic time on nearly sorted keys, and recurses until the process crashes.
# So it is given no more than this at once.
MAX_SORTED_BYTES = 12_000
_LONGEST_INTEGER = 4000  # digits; a little under the most that msgspec decodes

Fields = dict[str, Raw]
encode = msgspec.json.Encoder().encode
encode_lines = msgspec.json.Encoder().encode_lines  # compact JSON holds no newline of its own
_encode_sorted = msgspec.json.Encoder(order="sorted").encode
_object = msgspec.json.Decoder(Fields)
_array = msgspec.json.Decoder(list[Raw])
_ONE_KIND_OF_BRACKET = bytes.maketrans(b"{}", b"[]")
_NOT_BRACKETS_OR_QUOTES = bytes(set(range(256)) - set(b'[]{}"'))


class Malformed(Exception):
    """Why a message cannot be replayed. It reaches logs, so it gives positions and never values."""


def compact(data: bytes) -> bytes:
    """Check that this is JSON and drop its whitespace. The other functions here take compact JSON."""
    try:
        data.decode()
        data = msgspec.json.format(data, indent=-1)
    except UnicodeDecodeError as error:
        raise Malformed(f"not UTF-8 text (byte {error.start}); save it as UTF-8") from None
    except RecursionError:
        raise Malformed(TOO_DEEP) from None
    except msgspec.DecodeError as error:
        if has_no_break_spaces(data):
            raise Malformed(NO_BREAK_SPACES) from None
        raise Malformed(f"not JSON: {str(error).removeprefix('JSON is malformed: ').lower()}") from None
    if _is_too_deep(data):
        raise Malformed(TOO_DEEP)
    return data


def has_no_break_spaces(data: bytes) -> bool:
    """Look for one where JSON has its spaces. Its strings may have been changed too, so it is not mended."""
    return bool(re.search(rb'"[:,] *\xc2\xa0|\xc2\xa0["{}\[\]]', data))


def _is_too_deep(data: bytes) -> bool:
    """Keep only the brackets outside strings, then remove the innermost pairs, a level at a time."""
    if b"\\" in data:  # far quicker than finding nothing to replace
        data = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    brackets = data.translate(_ONE_KIND_OF_BRACKET, _NOT_BRACKETS_OR_QUOTES).replace(b'""', b"")
    if b'"' in brackets:
        brackets = b"".join(brackets.split(b'"')[::2])
    levels_left = MAX_DEPTH
    while levels_left and len(brackets) > 2 * levels_left:
        brackets = brackets.replace(b"[]", b"")
        levels_left -= 1
    return len(brackets) > 2 * levels_left


def fields(raw: Raw | bytes, what: str) -> Fields:
    try:
        found = _object.decode(raw)
    except msgspec.ValidationError:
        raise Malformed(f"{what} is not an object") from None
    # Only a repeated or an escaped key changes the length, so the slow count is rare.
    if len(encode(found)) != len(raw) and len(found) != json.loads(
        bytes(raw), object_pairs_hook=len, parse_int=len
    ):
        raise Malformed(f"{what} repeats a key")
    return found


def fields_of_lines(lines: bytes, what: str) -> list[Fields]:
    """Return the `fields` of each line. Checking them together is quicker."""
    try:
        found = _object.decode_lines(lines)
    except msgspec.ValidationError:
        found = []
    if len(encode_lines(found)) == len(lines):
        return found
    return [fields(line, what) for line in lines.splitlines()]


def items(raw: Raw | None, what: str) -> list[Raw]:
    """Return a list's items. Go writes an empty list as null, or leaves it out."""
    try:
        return [] if raw is None or is_null(raw) else _array.decode(raw)
    except msgspec.ValidationError:
        raise Malformed(f"{what} is not a list") from None


def is_null(raw: Raw) -> bool:
    return len(raw) == 4 and bytes(raw) == b"null"


def starts_with(raw: Raw, mark: bytes) -> bool:
    return memoryview(raw)[: len(mark)] == mark


def has_members(raw: Raw) -> bool:
    """Say whether this is a list or a map that is not empty."""
    return len(raw) > 2 and memoryview(raw)[0] in b"[{"


def fold(key: str) -> str:
    return key.replace("_", "").lower()


def spelling(found: Iterable[str], name: str) -> str | None:
    """Find the key that spells `name` in any letter case, with or without underscores."""
    wanted, spelt = fold(name), None
    for key in found:
        if fold(key) == wanted:
            if spelt is not None:
                raise Malformed(f"one object spells {name} in two ways")
            spelt = key
    return spelt


def find(found: Fields, name: str) -> Raw | None:
    """Find the value of a key, or else of a dotted path such as contact.id. A null is returned as it is."""
    if (key := spelling(found, name)) is not None:
        return found[key]
    first, dot, rest = name.partition(".")
    if not dot:
        return None
    if (key := spelling(found, first)) is not None and starts_with(found[key], b"{"):
        return find(fields(found[key], f"the {first} of {name}"), rest)
    return find(found, name.replace(".", ""))  # a failure may hold contact.id as contactId


def _plain_number(number: str) -> Raw:
    """Write 19.90 as 19.9 and 1e3 as 1000, since Go, Cloud Logging and BigQuery spell them differently."""
    exponent = number.lower().partition("e")[2]
    if len(exponent.lstrip("+-0")) > 3:  # beyond any double, and too long to write out
        return Raw(number)
    digits = format(Decimal(number), "f")
    return Raw(digits.rstrip("0").removesuffix(".") if "." in digits else digits)


_decode_exact = msgspec.json.Decoder(float_hook=Raw).decode
_decode_plain = msgspec.json.Decoder(float_hook=_plain_number).decode


def sorted_hash(prefix: bytes, raw: Raw | bytes, plain_numbers: bool) -> bytes:
    """Hash a value with its keys sorted, since logs and BigQuery reorder them.

    Ledgers and consumers store these hashes, so they must never change.
    """
    digest = sha256(prefix)
    try:
        for piece in _sorted_pieces(Raw(raw), _decode_plain if plain_numbers else _decode_exact):
            digest.update(piece)
    except msgspec.DecodeError:  # an integer with thousands of digits
        digest = sha256(prefix + bytes(raw))
    return digest.digest()


def _sorted_pieces(raw: Raw, decode: Callable[[Raw | bytes], Any]) -> Iterator[bytes]:
    """Yield the text of a value with its keys sorted, in small pieces."""
    if len(raw) <= MAX_SORTED_BYTES or not has_members(raw):
        yield _encode_sorted(decode(raw))
    elif starts_with(raw, b"{"):
        members = _object.decode(raw)
        if len(raw) - len(encode(members)) > _LONGEST_INTEGER:
            decode(raw)  # a repeated key may hide a longer integer, which must raise as it does anywhere else
        for number, key in enumerate(sorted(members)):
            yield (b"," if number else b"{") + encode(key) + b":"
            yield from _sorted_pieces(members[key], decode)
        yield b"}"
    else:
        values = _array.decode(raw)
        step = max(1, len(values) * MAX_SORTED_BYTES // (2 * len(raw)))  # so that most slices are small
        for start in range(0, len(values), step):
            some = values[start : start + step]
            if sum(map(len, some)) <= MAX_SORTED_BYTES:
                yield (b"," if start else b"[") + _encode_sorted(decode(encode(some)))[1:-1]
                continue
            for number, value in enumerate(some, start):
                yield b"," if number else b"["
                yield from _sorted_pieces(value, decode)
        yield b"]"


Render = Callable[[Fields], Raw]  # from {"request": ..., "contact": ...}


def compile_template(text: str) -> Render:
    """Compile JSON in which "$request" and "$contact", with optional .paths, stand for the input."""
    template = compact(text.encode())
    fields(template, "the template")
    return _compile(Raw(template))


def _compile(raw: Raw) -> Render:
    text = bytes(raw)
    if text.startswith(b"{"):
        members = {key: _compile(value) for key, value in fields(raw, "the template").items()}
        return lambda scope: _render_object(members, scope)
    if text.startswith(b"["):
        elements = [_compile(value) for value in items(raw, "the template")]
        return lambda scope: Raw(encode([element(scope) for element in elements]))
    if text.startswith(b'"$$'):
        return lambda _: Raw(b'"' + text[2:])
    if text.startswith(b'"$'):
        reference = msgspec.json.decode(text, type=str)
        if reference.split(".")[0] not in ("$request", "$contact"):
            raise Malformed(f"{reference} must start with $request or $contact; write $$ for a dollar sign")
        return lambda scope: _look_up(reference, scope)
    return lambda _: raw


def _render_object(members: dict[str, Render], scope: Fields) -> Raw:
    built: Fields = {}
    for key, member in members.items():
        built |= fields(member(scope), f"the template's {key}") if key[:3] == "..." else {key: member(scope)}
    return Raw(encode(built))


def _look_up(reference: str, scope: Fields) -> Raw:
    root, *path = reference[1:].split(".")
    value = scope[root]
    for name in path:
        if (member := find(fields(value, f"a parent of the template's {reference}"), name)) is None:
            raise Malformed(f"the template's {reference} is missing")
        value = member
    return value
