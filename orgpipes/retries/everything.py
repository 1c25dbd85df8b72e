"""Which queues `retries save --everything` searches, and which it must name as not searched."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from orgpipes.broker.amqp import ChannelClosedError
from orgpipes.retries import places
from orgpipes.retries.scanner import QueueScanner
from orgpipes.retries.selection import Selection
from orgpipes.retries.tally import every_queue_of
from orgpipes.text import some
from orgpipes.topology import names
from orgpipes.topology.live import LAG_SECONDS, Live, LiveQueue


@dataclass
class SearchPlan:
    selection: Selection
    queues: list[tuple[int | None, str]] = field(default_factory=list)  # each with its org, if it has one
    unread: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def plan_search(scanner: QueueScanner, selection: Selection, look_again: Callable[[], Live]) -> SearchPlan:
    """Cover the chosen orgs, or all. A hand-made queue is somebody else's, so it takes --queue to read it.

    In a search for a person, --queue with such a queue adds it. Elsewhere it narrows the selection.
    """
    live = scanner.live
    owners = {names.org_of(name) for name in (*live.queues, *live.exchanges)}
    orgs = sorted(set(selection.orgs) or {org for org in owners if org is not None})
    plan = SearchPlan(selection, [(org, name) for org in orgs for name in every_queue_of(scanner, org)])
    hand_made = places.hand_made_queues(live, orgs)
    if selection.contacts and hand_made.keys() >= set(selection.origins):
        plan.selection = replace(selection, origins=())
    if selection.contacts and (emptied := _emptied_by_consumers(live, look_again)):
        plan.queues = [(org, name) for org, name in plan.queues if name not in emptied]
        plan.notes.append(f"Read to the end by their consumers, the statistics say: {some(emptied)}.")
    for name, exchanges in hand_made.items():
        what = f"{name} is a hand-made queue, bound to {some(exchanges)}"
        if name in selection.origins:
            plan.queues.append((None, name))
        elif plan.selection.origins:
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


def _emptied_by_consumers(live: Live, look_again: Callable[[], Live]) -> list[str]:
    """Find the work queues that need no search, so that a fleet's consumers need not all stop at once.

    Only the statistics count what a consumer holds, and they lag. So they must show nothing twice, neither
    in the queue nor in the fail queue from which a message could come back to it.
    """

    def emptied(live: Live) -> set[str]:
        return {
            name
            for name, queue in live.queues.items()
            if name.startswith(("cus.", "wrk.")) and queue.consumers and queue.messages == 0
            if (org := names.org_of(name)) is not None
            if live.queues.get(names.fail(org), LiveQueue()).messages == 0
        }

    if not (first := emptied(live)):
        return []
    time.sleep(LAG_SECONDS + 1)
    return sorted(first & emptied(look_again()))


def _is_empty(scanner: QueueScanner, queue: str) -> bool:
    with suppress(ChannelClosedError):  # it is exclusive, or we may not look
        return scanner.connection.count(queue) == (0, 0)
    return False
