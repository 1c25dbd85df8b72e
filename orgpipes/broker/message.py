"""One message: where it belongs, how often and since when it has failed, and its properties as bytes."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from pika import data
from pika.exceptions import InvalidFrameError
from pika.spec import BasicProperties

# CC and BCC would route copies, and hide that the origin is gone. The counts belong to the queue just left.
_DROPPED_HEADERS = ("CC", "BCC", "x-delivery-count", "x-acquired-count")


class Incoming(BasicProperties):
    """Keeps the bytes it was decoded from: pika alone would change the types of some headers."""

    raw = b"\0\0"
    opaque = False

    def decode(self, encoded: bytes, offset: int = 0) -> Any:
        self.raw = encoded[offset:]
        try:
            super().decode(encoded, offset)
        except InvalidFrameError:
            self.opaque = True  # headers nested too deeply, for which pika would discard the message
        return self


@dataclass(frozen=True, slots=True)
class Message:
    queue: str  # where it is now
    exchange: str
    routing_key: str
    properties: Incoming
    body: bytes
    tag: int = 0

    @property
    def origin(self) -> str:
        """Its own queue. Dead-lettering makes that the routing key, and the retry exchange goes by it."""
        return self.routing_key if self.queue.startswith("org.") else self.queue

    @property
    def retries(self) -> int:
        """Each rejection earns a retry, so this includes the one that it is waiting for."""
        return sum(
            _number(death.get("count")) for death in self._deaths() if death.get("queue") == self.origin
        )

    @property
    def born(self) -> float | None:
        """The earliest time that it bears."""
        times = [
            death["time"].timestamp() for death in self._deaths() if isinstance(death.get("time"), datetime)
        ]
        return min([*times, self.properties.timestamp] if self.properties.timestamp else times, default=None)

    @property
    def deliveries(self) -> int:
        return _number((self.properties.headers or {}).get("x-delivery-count"))

    def _deaths(self) -> list[dict[str, Any]]:
        deaths = (self.properties.headers or {}).get("x-death")
        return [death for death in deaths if isinstance(death, dict)] if isinstance(deaths, list) else []


class Outgoing(BasicProperties):
    """A message's properties byte for byte, less what would copy it or, in the parking queue, expire it."""

    def __init__(self, message: Message) -> None:
        super().__init__()
        self._source = message.properties

    def encode(self) -> list[bytes]:
        if self._source.opaque:
            return [self._source.raw]
        plain = copy(self._source)
        plain.expiration = None
        if plain.headers is None:
            return plain.encode()
        plain.headers = {}
        encoded = b"".join(plain.encode())
        start = len(b"".join(BasicProperties(plain.content_type, plain.content_encoding).encode()))
        table = b"".join(field for key, field in _fields(plain.raw, start) if key not in _DROPPED_HEADERS)
        return [encoded[:start], len(table).to_bytes(4), table, encoded[start + 4 :]]


def _fields(raw: bytes, table: int) -> Iterator[tuple[object, bytes]]:
    start = table + 4
    limit = start + int.from_bytes(raw[table:start])
    while start < limit:
        key, end = data.decode_short_string(raw, start)
        end = data.decode_value(raw, end)[1]
        yield key, raw[start:end]
        start = end


def _number(value: object) -> int:
    return int(value) if isinstance(value, int) else 0
