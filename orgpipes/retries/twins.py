"""Keeps a dead letter that nobody rejected from being moved twice.

RabbitMQ puts such a message in two queues. The *copy* stays in org.N.dead, or in orgpipes.unrouted where its
key tells no org. The *twin* waits in org.N.fail, and is dropped when the delay ends. Only the copy is ever
moved. A twin is acked only while its copy is in our hands, or has just been moved.
"""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Self

from orgpipes.audit import log_change
from orgpipes.broker.amqp import AmqpConnection, QueueBusyError
from orgpipes.broker.message import QueuedMessage
from orgpipes.checks.retry_loop import is_somebody_elses
from orgpipes.settings.stack import AmqpSettings
from orgpipes.topology import names
from orgpipes.topology.live import Live

SETTLE_SECONDS = 0.3  # RabbitMQ fills the two queues one after the other

# Yields those of a queue's messages that the connection does not hold yet.
ReadNew = Callable[[AmqpConnection, str], Iterable[QueuedMessage]]


def may_be_twin(message: QueuedMessage, live: Live) -> bool:
    return names.is_fail_queue(message.queue) and _other_queue(message, live) is not None


def _other_queue(message: QueuedMessage, live: Live) -> str | None:
    """Name the queue to which RabbitMQ would also have sent this message, if the broker has that queue."""
    org = names.org_of(message.exchange)
    if org is None or message.exchange != names.fail(org) or not message.died_unrejected:
        return None
    if message.queue == names.fail(org):
        key_tells_org = re.match(rf"[^.]*\.{org}\.", str(message.routing_key))
        has_dead_queue = names.dead(org) in live.queues and not is_somebody_elses(org, live)
        other = names.dead(org) if key_tells_org and has_dead_queue else names.UNROUTED
    elif message.queue in (names.dead(org), names.UNROUTED):
        other = names.fail(org)
    else:
        return None
    return other if other in live.queues else None


@dataclass
class HeldQueue:
    """A queue whose messages we hold unacked, so that nobody else can move them meanwhile."""

    reader: AmqpConnection
    tags: defaultdict[bytes, list[int]] = field(default_factory=lambda: defaultdict(list))  # by fingerprint


class TwinMatcher:
    """Matches the messages of one scan with their other halves. It opens no queue until it needs one."""

    def __init__(self, settings: AmqpSettings, live: Live, read_new: ReadNew) -> None:
        self._settings, self._live, self._read_new = settings, live, read_new
        self._held: dict[str, HeldQueue] = {}
        self._connections = ExitStack()
        self._dropped: Counter[str] = Counter()  # by fail queue
        self.unreadable: dict[str, str] = {}  # by queue, the reason

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._connections.close()
        for queue, number in self._dropped.items():
            log_change("drop-twin", names.org_of(queue), queue, number)

    def sort_out_twins(self, batch: list[QueuedMessage]) -> tuple[list[QueuedMessage], list[QueuedMessage]]:
        """Split a batch into the twins and the rest. A message that is in doubt is in neither."""
        twins, rest, caught_up = [], [], set()
        for message in batch:
            other = _other_queue(message, self._live)
            if other is None or not names.is_fail_queue(message.queue):
                rest.append(message)
                continue
            copy = self._claim(other, message)
            if not copy and other not in caught_up:  # it may have arrived since the last read
                caught_up.add(other)
                self._catch_up(other)
                copy = self._claim(other, message)
            if copy:
                twins.append(message)
            elif other not in self.unreadable:
                rest.append(message)
        return twins, rest

    def hold_twin_of(self, copy: QueuedMessage) -> bool:
        """Take hold of a message's twin, if it has one. Say whether the message may now be moved."""
        fail = self._queue_of_twin(copy)
        if fail and fail not in self._held:  # once is enough: a scan reads only what was there when it began
            self._catch_up(fail)
        return fail not in self.unreadable

    def ack(
        self, reader: AmqpConnection, moved: Sequence[QueuedMessage], twins: Sequence[QueuedMessage] = ()
    ) -> None:
        """Ack what `reader` delivered: the moved messages, each after its own twin, and the `twins`."""
        tags = defaultdict(list)
        for copy in moved:
            if (fail := self._queue_of_twin(copy)) and (tag := self._claim(fail, copy)):
                tags[fail].append(tag)
        for queue, own in tags.items():
            self._held[queue].reader.ack(
                [QueuedMessage(queue, "", "", moved[0].properties, b"", t) for t in own]
            )
            self._held[queue].reader.count(queue)  # the reply proves that the broker has the acks
            self._dropped[queue] += len(own)
        reader.ack([*moved, *twins])
        self._dropped.update(twin.queue for twin in twins)

    def _queue_of_twin(self, copy: QueuedMessage) -> str | None:
        return None if names.is_fail_queue(copy.queue) else _other_queue(copy, self._live)

    def _claim(self, queue: str, message: QueuedMessage) -> int | None:
        """Return the tag of an equal message. Each is given out once, since equal messages are distinct."""
        tags = self._held[queue].tags.get(message.fingerprint) if queue in self._held else None
        return tags.pop() if tags else None

    def _catch_up(self, queue: str) -> None:
        if queue in self.unreadable:
            return
        if queue not in self._held:
            self._held[queue] = HeldQueue(self._connections.enter_context(AmqpConnection(self._settings)))
        held = self._held[queue]
        time.sleep(SETTLE_SECONDS)
        try:
            for message in self._read_new(held.reader, queue):
                if message.died_unrejected:
                    held.tags[message.fingerprint].append(message.tag)
        except QueueBusyError as error:
            self.unreadable[queue] = str(error)
