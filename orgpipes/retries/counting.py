"""Counts a queue's messages by what only a read can tell, and moves none."""

from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from orgpipes.broker.amqp import AmqpConnection, ChannelClosedError, QueueBusyError
from orgpipes.broker.message import QueuedMessage
from orgpipes.retries.limits import is_harmless_to_read
from orgpipes.retries.scanner import depth_when_unread
from orgpipes.settings.stack import AmqpSettings
from orgpipes.topology.live import Live

Key = TypeVar("Key")


def count_by(
    key: Callable[[QueuedMessage], Key], settings: AmqpSettings, live: Live, queue: str, most: int | None
) -> Counter[Key | None]:
    """Read up to `most` messages, and put them back. Those that were not read are counted under None."""
    counts: Counter[Key | None] = Counter()
    depth = live.queues[queue].messages or 0
    with AmqpConnection(settings) as connection, suppress(QueueBusyError, ChannelClosedError):
        # This count stands if another client has the queue, or we may not read it.
        depth = max(connection.count(queue)[0], depth)
        depth = depth_when_unread(connection, queue)
        readable = min(depth, most or depth) if is_harmless_to_read(live, queue) else 0
        for batch in connection.batches(queue, readable):
            counts.update(map(key, batch))
    return counts + Counter({None: depth - counts.total()})
