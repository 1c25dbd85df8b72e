"""The one answer to "which queues are this org's?", whoever declared them.

The wiring decides: the exchange that a queue dead-letters to, and those that are bound to it. A name counts
only where the wiring agrees with it, or says nothing.
"""

from collections import defaultdict
from dataclasses import dataclass, field

from orgpipes.topology import names
from orgpipes.topology.live import Live
from orgpipes.topology.policies import effective_keys

_OF_ALL_ORGS = (names.SYSTEM_QUEUE, names.UNROUTED)


@dataclass
class OrgQueues:
    """The names of the queues on the broker that can hold one org's messages. Each list is sorted."""

    work: list[str] = field(default_factory=list)  # for consumers: cus.7.deliver, wrk.7.mtt, hand-made ones
    retrying: list[str] = field(default_factory=list)  # where rejections wait: org.7.fail, org.7.mtt.fail
    parked: list[str] = field(default_factory=list)  # nothing leaves these unless it is released
    shared: list[str] = field(default_factory=list)  # not the org's own: they hold others' messages too

    @property
    def own(self) -> list[str]:
        return [*self.work, *self.retrying, *self.parked]


def queues_by_org(live: Live) -> defaultdict[int, OrgQueues]:
    """Sort the vhost's queues by org, deleted orgs included. Any other id gives empty lists."""
    wired_to: defaultdict[str, set[int]] = defaultdict(set)
    for binding in live.bindings:
        if (source := names.org_of(binding.source)) is not None and not binding.to_exchange:
            wired_to[binding.destination].add(source)

    found: defaultdict[int, OrgQueues] = defaultdict(OrgQueues)
    for queue in sorted(live.queues):
        exchange, orgs = dead_letter_exchange(queue, live), wired_to[queue]
        if (loop := names.org_of(exchange)) is not None:
            orgs.add(loop)
        owner = _owner(queue, orgs)
        for org in orgs - {owner}:
            found[org].shared.append(queue)
        if owner is None:
            continue
        if queue in (names.parked(owner), names.dead(owner), names.overdue(owner)):
            found[owner].parked.append(queue)
        elif queue == names.fail(owner) or (loop == owner and exchange.endswith(".retry")):
            found[owner].retrying.append(queue)
        else:
            found[owner].work.append(queue)

    if names.UNROUTED in live.queues:  # an alternate exchange feeds it, so no binding shows whose it holds
        for queues in found.values():
            queues.shared = sorted({*queues.shared, names.UNROUTED})
    return found


def dead_letter_exchange(queue: str, live: Live) -> str:
    """Name the exchange to which a queue dead-letters, by its arguments or else its policy. Empty if none."""
    own = dict(live.queues[queue].traits).get("x-dead-letter-exchange")
    return own or effective_keys(queue, live).get("dead-letter-exchange", "")


def _owner(queue: str, wired_to: set[int]) -> int | None:
    if queue in _OF_ALL_ORGS:
        return None
    named = names.org_of(queue)
    if not wired_to or named in wired_to or queue.startswith(f"org.{named}."):
        return named
    return min(wired_to) if len(wired_to) == 1 else None
