"""One message: where it belongs, how often and since when it has failed, and its properties as bytes."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from pika import data
from pika.exceptions import InvalidFrameError
from pika.spec import BasicProperties

from orgpipes.topology import names
from orgpipes.topology.safeguards import UNREJECTED_CAUSES

ID_DIGITS = 12
UNKNOWN = "unknown"
OLD_SECONDS = 7 * 86_400  # nothing sends an older message on unless it is asked for by age or id

# Parking publishes a message anew, so a confirmation carries the name of its own exchange in this header.
EXCHANGE_HEADER = "x-orgpipes-exchange"
# A release removes x-death, because clients discard a message by its count. These keep the rest of it.
ROUTING_KEY_HEADER = "x-orgpipes-routing-key"
FIRST_FAILURE_HEADER = "x-orgpipes-first-failure"

_DEATH_HEADERS = (
    "x-death",
    *(f"x-{which}-death-{fact}" for which in ("first", "last") for fact in ("exchange", "queue", "reason")),
)
# CC and BCC would route copies, and hide that the origin is gone. The counts belong to the queue just left.
_DROPPED_HEADERS = ("CC", "BCC", "x-delivery-count", "x-acquired-count", EXCHANGE_HEADER)

# Headers are taken apart and put together as bytes, as pika would change the types of some.
# By type, the bytes in a value. Any other type starts with its own length, in four bytes.
_VALUE_BYTES = {"V": 0, "tbB": 1, "suU": 2, "Iif": 4, "D": 5, "lLdT": 8}
_VALUE_BYTES_BY_TYPE = {ord(letter): size for letters, size in _VALUE_BYTES.items() for letter in letters}


def is_work_queue(name: str) -> bool:
    """Tell a queue that is for consumers from one that keeps failed or unrouted messages."""
    return not name.startswith("org.") and name != names.UNROUTED


class ReceivedProperties(BasicProperties):
    """Keeps the bytes it was decoded from, because pika would change the types of some headers."""

    raw = b"\0\0"

    def decode(self, encoded: bytes, offset: int = 0) -> Any:
        self.raw = encoded[offset:]
        try:
            super().decode(self.raw)
        except InvalidFrameError:  # left to itself, pika would discard the message
            # A header that is nested too deeply for pika is then only in `raw`.
            readable = [field for _, field in _split_headers(self.raw, self) if _is_readable(field)]
            super().decode(_replace_headers(self.raw, self, readable))
        return self


@dataclass(frozen=True, slots=True)
class QueuedMessage:
    queue: str  # where it is now
    exchange: str
    routing_key: str
    properties: ReceivedProperties
    body: bytes
    tag: int = 0
    queue_org: int | None = None  # for a queue whose name does not tell

    @property
    def id(self) -> str:
        """A digest of what stays the same while it is retried, parked or saved. Exact copies share it."""
        identity = repr((self.origin, self.properties.message_id)).encode() + self.body
        return hashlib.sha256(identity).hexdigest()[:ID_DIGITS]

    @property
    def org(self) -> int | None:
        """The org whose exchange it last passed or, if it passed none, whose queue it is in."""
        orgs = (names.org_of(self.exchange), self.queue_org, names.org_of(self.queue))
        return next((org for org in orgs if org is not None), None)

    @property
    def origin(self) -> str:
        """The routing key that sends it on. Dead-lettering makes that the name of the queue it failed in."""
        if is_work_queue(self.queue):
            return self.queue
        if self.routing_key == self.queue:  # as after a move in the management page
            queues = (str(death["queue"]) for death in self._deaths() if "queue" in death)
            return next(filter(is_work_queue, queues), self.routing_key)
        return self.routing_key

    @property
    def confirm_exchange(self) -> str | None:
        """For a confirmation that found no route, the exchange that Proca published it to."""
        org = self.org
        if org is None or self.queue not in (names.UNROUTED, names.parked(org)):
            return None
        exchange = self.exchange if self.queue == names.UNROUTED else self.headers.get(EXCHANGE_HEADER)
        own = (names.exchange(org, "confirm.supporter"), names.exchange(org, "confirm.action"))
        return exchange if exchange in own else None

    @property
    def source(self) -> str:
        """The queue that it failed in or, for an unrouted confirmation, its exchange."""
        return self.confirm_exchange or str(self.origin)

    @property
    def headers(self) -> dict[Any, Any]:
        return self.properties.headers or {}

    @property
    def fingerprint(self) -> bytes:
        """A digest of all that is the same in each queue to which RabbitMQ sent the message at one time."""
        address = repr((self.exchange, self.routing_key)).encode()
        return hashlib.sha256(address + ForwardedProperties(self).encoded + self.body).digest()

    @property
    def retries(self) -> int:
        """How often its origin rejected it, so the retry that it is waiting for counts too."""
        in_origin = (death for death in self._deaths() if death.get("queue") == self.origin)
        return sum(_number(d.get("count")) for d in in_origin if d.get("reason") not in UNREJECTED_CAUSES)

    @property
    def cause(self) -> str:
        """Why it last left a work queue: "rejected", one of UNREJECTED_CAUSES, or "" if it never did."""
        latest = {fact: self.headers.get(f"x-last-death-{fact}") for fact in ("queue", "reason")}
        for death in (latest, *self._deaths()):
            is_from_work_queue = is_work_queue(str(death.get("queue")))
            if is_from_work_queue and death.get("reason") in ("rejected", *UNREJECTED_CAUSES):
                return str(death["reason"])
        return ""

    @property
    def dead_letter_cause(self) -> str:
        """Why RabbitMQ took it out of its work queue, or UNKNOWN."""
        return self.cause if self.cause in UNREJECTED_CAUSES else UNKNOWN

    @property
    def died_unrejected(self) -> bool:
        """Whether it has the header by which RabbitMQ picks the messages for org.N.dead."""
        return self.headers.get("x-last-death-reason") in UNREJECTED_CAUSES

    @property
    def published_key(self) -> str:
        """The routing key that it was first published with, such as petition.no_to_gmo."""
        if isinstance(kept := self.headers.get(ROUTING_KEY_HEADER), str):
            return kept
        for death in self._deaths():
            keys = death.get("routing-keys")
            key = keys[0] if isinstance(keys, list) and keys else None
            if isinstance(key, str) and key != self.origin:  # each retry has the origin as its key
                return key
        return self.origin if self.routing_key == self.queue else self.routing_key

    @property
    def first_failure(self) -> datetime | None:
        moments = (self.headers.get(FIRST_FAILURE_HEADER), *(death.get("time") for death in self._deaths()))
        return min((moment for moment in moments if isinstance(moment, datetime)), default=None)

    def age(self, now: float) -> float | None:
        """Count the seconds since its first failure or its publication, whichever is known and earlier."""
        failed_at = self.first_failure.timestamp() if self.first_failure else None
        since = min(filter(None, (failed_at, self.properties.timestamp, self._created_at())), default=None)
        return None if since is None else max(0, now - since)

    def is_old(self, now: float) -> bool:
        return (self.age(now) or 0) > OLD_SECONDS

    @property
    def deliveries(self) -> int:
        """A quorum queue's own count of the times that the message was put back."""
        return _number(self.headers.get("x-delivery-count"))

    def _created_at(self) -> float | None:
        """Date an unrouted confirmation by its action: it has never failed, and Proca sets no timestamp."""
        if self.confirm_exchange:
            with suppress(ValueError, LookupError, TypeError, RecursionError):
                created = datetime.fromisoformat(json.loads(self.body)["action"]["createdAt"])
                return created.replace(tzinfo=created.tzinfo or UTC).timestamp()
        return None

    def _deaths(self) -> list[dict[str, Any]]:
        deaths = self.headers.get("x-death")
        return [death for death in deaths if isinstance(death, dict)] if isinstance(deaths, list) else []


class ForwardedProperties(BasicProperties):
    """A message's properties byte for byte, less what would copy it or, in the parking queue, expire it.

    With `reset_retries`, RabbitMQ's record of its failures goes too.
    """

    def __init__(self, message: QueuedMessage, to_exchange: str = "", reset_retries: bool = False) -> None:
        super().__init__()
        source = copy(message.properties)
        source.expiration = None
        added = _added_headers(message, to_exchange, reset_retries)
        if source.headers is None:
            source.headers = added or None
            self.encoded = b"".join(source.encode())
            return
        dropped = {*_DROPPED_HEADERS, *added, *(_DEATH_HEADERS if reset_retries else ())}
        fields = [field for key, field in _split_headers(source.raw, source) if key not in dropped]
        fields += [_encode_header(key, value) for key, value in added.items()]
        self.encoded = _join_headers(source, fields)

    def encode(self) -> list[bytes]:
        return [self.encoded]


def _added_headers(message: QueuedMessage, to_exchange: str, reset_retries: bool) -> dict[str, object]:
    """Keep in headers of our own what the message would otherwise lose on its way."""
    added: dict[str, object] = {}
    if message.confirm_exchange not in (None, to_exchange):
        added[EXCHANGE_HEADER] = message.confirm_exchange
    loses_its_key = reset_retries or message.routing_key != message.origin
    if loses_its_key and message.published_key != message.origin:
        added[ROUTING_KEY_HEADER] = message.published_key
    if reset_retries and message.first_failure:
        added[FIRST_FAILURE_HEADER] = message.first_failure
    if to_exchange.endswith(".parked") and message.age(0) is None:  # or it would never grow old
        added[FIRST_FAILURE_HEADER] = datetime.now(UTC)
    return added


def _is_readable(field: bytes) -> bool:
    try:
        data.decode_table(len(field).to_bytes(4) + field, 0)
    except InvalidFrameError:
        return False
    return True


def _number(value: object) -> int:
    return int(value) if isinstance(value, int) else 0


def _split_headers(encoded: bytes, properties: BasicProperties) -> Iterator[tuple[str | bytes, bytes]]:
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


def _encode_header(key: str, value: object) -> bytes:
    pieces: list[bytes] = []
    data.encode_short_string(pieces, key)
    data.encode_value(pieces, value)
    return b"".join(pieces)


def _join_headers(properties: BasicProperties, fields: Iterable[bytes]) -> bytes:
    """Encode the properties, with these headers in place of their own."""
    others = copy(properties)
    others.headers = {}
    return _replace_headers(b"".join(others.encode()), others, fields)


def _replace_headers(encoded: bytes, properties: BasicProperties, fields: Iterable[bytes]) -> bytes:
    start, end = _table_bounds(encoded, properties)
    table = b"".join(fields)
    return encoded[:start] + len(table).to_bytes(4) + table + encoded[end:]


def _table_bounds(encoded: bytes, properties: BasicProperties) -> tuple[int, int]:
    """Find the headers, which follow these two properties and start with their length."""
    start = len(b"".join(BasicProperties(properties.content_type, properties.content_encoding).encode()))
    return start, start + 4 + int.from_bytes(encoded[start : start + 4])
