"""The queues that hold an org's failed messages."""

from collections.abc import Iterable

from orgpipes.topology import names


def dead(org: int) -> str:
    return f"org.{org}.dead"


def parking_queues(org: int) -> tuple[str, str]:
    """Name the queues that nothing retries from: one for what a person parked, one for what RabbitMQ did."""
    return names.parked(org), dead(org)


def holding_queues(org: int) -> tuple[str, ...]:
    """Name them all. The fail queue comes first, as reading it can send messages on."""
    return names.fail(org), *parking_queues(org)


def orgs_in(queues: Iterable[str]) -> list[int]:
    """List the orgs that have any of their holding queues among these."""
    owners = ((names.org_of(name), name) for name in queues)
    return sorted({org for org, name in owners if org is not None and name in holding_queues(org)})
