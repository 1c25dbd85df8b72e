"""Counts parked and unrouted messages by org, cause and age, at a bounded cost, for monitoring."""

import time
from collections import Counter
from functools import partial
from typing import NamedTuple

from orgpipes.broker.amqp import AmqpConnection
from orgpipes.broker.message import UNKNOWN, QueuedMessage
from orgpipes.config.stack import AmqpSettings
from orgpipes.messages.reader import QueueReader
from orgpipes.topology import names
from orgpipes.topology.live import Live

MOST_QUEUES_READ = 20  # in one call; the others get their turn in the next
MOST_MESSAGES_READ = 50_000  # of one queue
KEPT_SECONDS = 3600  # how long a count stands while its queue's depth does not change
REST_FACTOR = 50  # a queue that only grows is left alone for this many times as long as its read took


class Kind(NamedTuple):
    place: str  # parked, dead or unrouted
    org: int | None
    cause: str = UNKNOWN  # or why RabbitMQ took it out of its work queue
    is_old: bool = False


class _Count(NamedTuple):
    kinds: Counter[Kind]
    depth: int  # by the statistics
    read_at: float
    read_seconds: float


class ParkedCounter:
    """Remembers each queue's count from one call to the next. Use one thread at a time."""

    def __init__(self) -> None:
        self._counts: dict[str, _Count] = {}

    def count(self, settings: AmqpSettings, live: Live) -> Counter[Kind]:
        """Count them all, connecting only if any must be read. Those not read count as recent."""
        depths = {name: queue.messages or 0 for name, queue in live.queues.items() if _place(name)}
        for name in [name for name, known in self._counts.items() if depths.get(name, 0) < known.depth]:
            del self._counts[name]  # some have left, and nothing tells which
        due = [name for name in depths if depths[name] and self._is_due(name, depths[name])]
        due.sort(key=lambda name: self._counts[name].read_at if name in self._counts else -1)
        if due:
            with AmqpConnection(settings) as connection:
                reader = QueueReader(settings, live, connection)
                for name in due[:MOST_QUEUES_READ]:
                    self._read(reader, name, depths[name])
        kinds: Counter[Kind] = Counter()
        for name, depth in depths.items():
            known = self._counts[name].kinds if name in self._counts else Counter()
            kinds += known + Counter({Kind(_place(name), names.org_of(name)): max(depth - known.total(), 0)})
        return kinds

    def _is_due(self, name: str, depth: int) -> bool:
        if (known := self._counts.get(name)) is None:
            return True
        is_whole = known.kinds.total() == min(depth, MOST_MESSAGES_READ) and known.depth == depth
        rest = KEPT_SECONDS if is_whole else REST_FACTOR * known.read_seconds
        return time.monotonic() > known.read_at + rest

    def _read(self, reader: QueueReader, name: str, depth: int) -> None:
        began = time.monotonic()
        kinds, _ = reader.count_by(partial(_kind, time.time()), name, MOST_MESSAGES_READ)
        self._counts[name] = _Count(kinds, depth, time.monotonic(), time.monotonic() - began)


def _kind(now: float, message: QueuedMessage) -> Kind:
    return Kind(_place(message.queue), message.org, message.dead_letter_cause, message.is_old(now))


def _place(queue: str) -> str:
    org = names.org_of(queue)
    if queue == names.UNROUTED or (org is not None and queue in (names.parked(org), names.dead(org))):
        return queue.rpartition(".")[2]
    return ""
