"""The queues that can hold an org's messages."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from orgpipes.checks.retry_loop import is_somebody_elses
from orgpipes.topology import names
from orgpipes.topology.live import Live


def parking_queues(org: int) -> tuple[str, str]:
    """Name the queues that nothing retries from: one for what a person parked, one for what RabbitMQ did."""
    return names.parked(org), names.dead(org)


def holding_queues(org: int) -> tuple[str, ...]:
    """Name them all. The fail queue comes first, as reading it can send messages on."""
    return names.fail(org), *parking_queues(org)


def ours(live: Live, org: int, queues: Iterable[str]) -> list[str]:
    """Leave out a hand-made queue that has the name of ours for dead letters."""
    return [name for name in queues if name != names.dead(org) or not is_somebody_elses(org, live)]


def orgs_in(queues: Iterable[str]) -> list[int]:
    """List the orgs that have any of their holding queues among these."""
    owners = ((names.org_of(name), name) for name in queues)
    return sorted({org for org, name in owners if org is not None and name in holding_queues(org)})


def hand_made_queues(live: Live, orgs: Collection[int]) -> dict[str, list[str]]:
    """Find the queues of other names that these orgs' exchanges feed. List the exchanges of each."""
    chosen, found = set(orgs), defaultdict(set)
    for binding in live.bindings:
        queue = binding.destination
        is_known = names.org_of(queue) in chosen or queue in (names.SYSTEM_QUEUE, names.UNROUTED)
        if names.org_of(binding.source) in chosen and not binding.to_exchange and not is_known:
            found[queue].add(binding.source)
    return {queue: sorted(found[queue]) for queue in sorted(found)}


def with_other_bindings(live: Live, orgs: Collection[int]) -> list[str]:
    """List those of the orgs' exchanges that have a binding whose far end the survey does not tell."""
    chosen = set(orgs)
    return sorted(name for name in live.other_sources if names.org_of(name) in chosen)
