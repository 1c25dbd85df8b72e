"""Counts the messages in each org.N.dead by cause, and moves none.

Only a message's headers tell its cause, so each is read and put back.
"""

from collections import Counter
from collections.abc import Mapping

from orgpipes.broker.message import QueuedMessage
from orgpipes.retries.counting import count_by
from orgpipes.settings.stack import AmqpSettings
from orgpipes.topology import names
from orgpipes.topology.live import Live
from orgpipes.topology.safeguards import UNREJECTED_CAUSES

MOST_MESSAGES_READ = 5_000  # in all
MOST_QUEUES_READ = 20
UNKNOWN = "unknown"


def count_causes(settings: AmqpSettings, live: Live) -> Counter[tuple[int, str]]:
    """Count by org and cause, at a bounded cost, for monitoring. It connects only if there is any to read.

    The cause is "delivery_limit", "maxlen", "expired", or "unknown" for a message that was not read.
    """
    depths = {
        org: queue.messages
        for name, queue in live.queues.items()
        if queue.messages and (org := names.org_of(name)) is not None and name == names.dead(org)
    }
    deepest = sorted(depths, key=lambda org: -depths[org])
    counts = Counter({(org, UNKNOWN): depths[org] for org in deepest[MOST_QUEUES_READ:]})
    chosen = {org: depths[org] for org in deepest[:MOST_QUEUES_READ]}
    for org, most in _shares(chosen, MOST_MESSAGES_READ).items():
        counts.update({(org, cause): n for cause, n in count_causes_of(settings, live, org, most).items()})
    return counts


def count_causes_of(settings: AmqpSettings, live: Live, org: int, most: int) -> Counter[str]:
    """Count one org's without the statistics, which lag."""
    counts = count_by(_cause, settings, live, names.dead(org), most)
    return Counter({cause or UNKNOWN: number for cause, number in counts.items()})


def _cause(message: QueuedMessage) -> str | None:
    return message.cause if message.cause in UNREJECTED_CAUSES else None


def _shares(depths: Mapping[int, int], total: int) -> dict[int, int]:
    """Share out the reads evenly. What a short queue does not need goes to the longer ones."""
    shares: dict[int, int] = {}
    for org in sorted(depths, key=lambda org: depths[org]):
        shares[org] = min(depths[org], total // (len(depths) - len(shares)))
        total -= shares[org]
    return shares
