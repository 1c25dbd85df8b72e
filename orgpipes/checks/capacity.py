"""What fits under the vhost's limit on queues.

Proca's own queues come first, and an org gets all of those or none. The extra queues come next, and then the
ones that keep unrouted messages and dead letters. Those for dead letters leave a reserve, since Proca
declares a queue whenever a flag is turned on, and fails if the broker refuses it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from orgpipes.checks.finding import Finding
from orgpipes.settings.stack import Settings
from orgpipes.text import count
from orgpipes.topology import names
from orgpipes.topology.fleet import Fleet
from orgpipes.topology.live import Live
from orgpipes.topology.routes import is_extra_queue

QUEUES_OF_ONE_ORG = 8  # the most that Proca declares for one


@dataclass
class NoRoom:
    orgs: dict[int, int] = field(default_factory=dict)  # with the number of new queues that each needs
    others: list[str] = field(default_factory=list)  # the names of the other queues


def queue_limit(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    if live.max_queues is None:
        return
    wanted = {
        *fleet.queue_names(),
        *(queue.name for queue in fleet.shared.queues),
        *map(names.dead, fleet.orgs),
    }
    limit = f"the vhost's max-queues of {live.max_queues:,} leaves no room for"
    needed = len(live.queues.keys() | wanted) + QUEUES_OF_ONE_ORG
    remedy = f"Raise the limit to {needed:,} or more, or free some queues: orgpipes prune"
    no_room = share_out(fleet, live)
    for org, queues in no_room.orgs.items():
        fact = f"needs {count(queues, 'new queue')}, and {limit} them."
        yield Finding("queue-limit", f"org {org}", fact, remedy, org)
    for name in filter(is_extra_queue, no_room.others):
        yield Finding("queue-limit", name, f"is left out: {limit} it.", remedy, names.org_of(name), only=name)


def share_out(fleet: Fleet, live: Live) -> NoRoom:
    no_room = NoRoom()
    if live.max_queues is None:
        return no_room
    shared = {queue.name for queue in fleet.shared.queues} - {names.UNROUTED}
    room = max(live.max_queues - len(live.queues.keys() | shared), 0)
    extra: list[str] = []
    for org, topology in fleet.orgs.items():
        new = [queue.name for queue in topology.queues if queue.name not in live.queues]
        procas = sum(not is_extra_queue(name) for name in new)
        if procas > room:
            no_room.orgs[org] = procas
        else:
            room -= procas
            extra += filter(is_extra_queue, new)
    if fleet.catches_unrouted and names.UNROUTED not in live.queues:
        extra.append(names.UNROUTED)
    dead = (names.dead(org) for org in fleet.orgs if org not in no_room.orgs)
    new_dead = [name for name in dead if name not in live.queues]
    no_room.others = extra[room:] + new_dead[max(room - len(extra) - QUEUES_OF_ONE_ORG, 0) :]
    return no_room
