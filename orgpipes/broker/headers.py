"""Takes a message's headers apart and puts them together as bytes, as pika would change the types of some."""

from collections.abc import Iterable, Iterator
from copy import copy

from pika import data
from pika.spec import BasicProperties

# By type, the bytes in a value. Any other type starts with its own length, in four bytes.
_VALUE_BYTES = {"V": 0, "tbB": 1, "suU": 2, "Iif": 4, "D": 5, "lLdT": 8}
_VALUE_BYTES_BY_TYPE = {ord(letter): size for letters, size in _VALUE_BYTES.items() for letter in letters}


def split(encoded: bytes, properties: BasicProperties) -> Iterator[tuple[str | bytes, bytes]]:
    """Yield each header's key and bytes. `properties` is what `encoded` was decoded to."""
    start, table_end = _table_bounds(encoded, properties)
    start += 4
    while start < table_end:
        key, type_at = data.decode_short_string(encoded, start)
        size = _VALUE_BYTES_BY_TYPE.get(encoded[type_at])
        if size is None:
            size = 4 + int.from_bytes(encoded[type_at + 1 : type_at + 5])
        end = type_at + 1 + size
        yield key, encoded[start:end]
        start = end


def encode(key: str, value: object) -> bytes:
    pieces: list[bytes] = []
    data.encode_short_string(pieces, key)
    data.encode_value(pieces, value)
    return b"".join(pieces)


def join(properties: BasicProperties, fields: Iterable[bytes]) -> bytes:
    """Encode the properties, with these headers in place of their own."""
    others = copy(properties)
    others.headers = {}
    return replace(b"".join(others.encode()), others, fields)


def replace(encoded: bytes, properties: BasicProperties, fields: Iterable[bytes]) -> bytes:
    start, end = _table_bounds(encoded, properties)
    table = b"".join(fields)
    return encoded[:start] + len(table).to_bytes(4) + table + encoded[end:]


def _table_bounds(encoded: bytes, properties: BasicProperties) -> tuple[int, int]:
    """Find the headers, which follow these two properties and start with their length."""
    start = len(b"".join(BasicProperties(properties.content_type, properties.content_encoding).encode()))
    return start, start + 4 + int.from_bytes(encoded[start : start + 4])
