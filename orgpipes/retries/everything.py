"""Which queues `retries save --everything` searches, and which it must name as not searched."""

from contextlib import suppress
from dataclasses import dataclass, field

from orgpipes.broker.amqp import ChannelClosedError
from orgpipes.retries import places
from orgpipes.retries.scanner import QueueScanner
from orgpipes.retries.selection import Selection
from orgpipes.retries.tally import every_queue_of
from orgpipes.text import some
from orgpipes.topology import names


@dataclass
class SearchPlan:
    queues: list[tuple[int | None, str]] = field(default_factory=list)  # each with its org, if it has one
    unread: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def plan_search(scanner: QueueScanner, selection: Selection) -> SearchPlan:
    """Cover the chosen orgs, or all. A hand-made queue is somebody else's, so it takes --queue to read it."""
    live = scanner.live
    owners = {names.org_of(name) for name in (*live.queues, *live.exchanges)}
    orgs = sorted(set(selection.orgs) or {org for org in owners if org is not None})
    plan = SearchPlan([(org, name) for org in orgs for name in every_queue_of(scanner, org)])
    for name, exchanges in places.hand_made_queues(live, orgs).items():
        what = f"{name} is a hand-made queue, bound to {some(exchanges)}"
        if name in selection.origins:
            plan.queues.append((None, name))
        elif selection.origins:
            continue
        elif _is_empty(scanner, name):
            plan.notes.append(f"{what}. It is empty.")
        else:
            plan.unread.append(f"{what}. To take from it too, run again with --queue {name}")
    plan.unread += (
        f"{exchange} has a hand-made binding to another exchange, or with arguments. See where it leads."
        for exchange in places.with_other_bindings(live, orgs)
    )
    if selection.contacts:
        plan.queues.append((None, names.SYSTEM_QUEUE))
    plan.queues.append((None, names.UNROUTED))
    return plan


def _is_empty(scanner: QueueScanner, queue: str) -> bool:
    with suppress(ChannelClosedError):  # it is exclusive, or we may not look
        return scanner.connection.count(queue) == (0, 0)
    return False
