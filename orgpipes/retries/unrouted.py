"""Counts the messages in orgpipes.unrouted by org, and moves none.

Only a message's exchange tells its org, so each is read and put back.
"""

from collections import Counter

from orgpipes.retries.counting import count_by
from orgpipes.settings.stack import AmqpSettings
from orgpipes.topology.live import Live
from orgpipes.topology.names import UNROUTED

MOST_READ = 5_000


def count_unrouted(settings: AmqpSettings, live: Live) -> Counter[int | None]:
    """Count at a bounded cost, for monitoring. Those that were not read are under None."""
    queue = live.queues.get(UNROUTED)
    if queue is None or queue.messages == 0:
        return Counter()
    return count_unrouted_now(settings, live, MOST_READ)


def count_unrouted_now(settings: AmqpSettings, live: Live, most: int | None = None) -> Counter[int | None]:
    """Count without the statistics, which lag. Those that were not read are under None."""
    if UNROUTED not in live.queues:
        return Counter()
    return count_by(lambda message: message.org, settings, live, UNROUTED, most)
