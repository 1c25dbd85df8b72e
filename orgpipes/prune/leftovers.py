"""Finds all that the broker holds for one org. It changes nothing, and needs no database."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from orgpipes.broker.amqp import AmqpConnection
from orgpipes.broker.survey import survey
from orgpipes.retries.places import hand_made_queues
from orgpipes.retries.unrouted import count_unrouted_now
from orgpipes.settings.connections import AmqpSettings, ManagementSettings
from orgpipes.text import count, some
from orgpipes.topology import names
from orgpipes.topology.live import Live, LiveQueue


@dataclass(frozen=True)
class Leftover:
    kind: str  # queue, exchange, messages, login, or unknown for what could not be looked at
    name: str
    detail: str = ""
    messages: int = 0


def find_leftovers(management: ManagementSettings, amqp: AmqpSettings, org: int) -> list[Leftover]:
    live = survey(replace(management, has_logins=True))  # a login outlasts the stack's clientSecret
    exchanges = [Leftover("exchange", name) for name in sorted(live.exchanges) if names.org_of(name) == org]
    return [
        *_queues(amqp, live, org),
        *_hand_made_queues(live, org),
        *_unrouted(amqp, live, org),
        *exchanges,
        *_logins(amqp.vhost, live, org),
    ]


def _queues(amqp: AmqpSettings, live: Live, org: int) -> Iterator[Leftover]:
    with AmqpConnection(amqp) as connection:
        for name in sorted(name for name in live.queues if names.org_of(name) == org):
            ready, consumers = connection.count(name)
            # Only the statistics count what a consumer holds unacked.
            messages = max(ready, live.queues[name].messages or 0) if consumers else ready
            detail = f"{count(messages, 'message')}, {count(consumers, 'consumer')}"
            yield Leftover("queue", name, detail, messages)


def _hand_made_queues(live: Live, org: int) -> Iterator[Leftover]:
    """Count by the statistics: the AMQP user may have no rights to these."""
    for name, exchanges in hand_made_queues(live, [org]).items():
        messages = live.queues.get(name, LiveQueue()).messages
        detail = f"hand-made and bound to {some(exchanges)}, with {count(messages, 'message')}"
        yield Leftover("queue", name, f"{detail}. prune leaves it to you", messages or 0)


def _unrouted(amqp: AmqpSettings, live: Live, org: int) -> Iterator[Leftover]:
    counts = count_unrouted_now(amqp, live)
    if counts[org]:
        yield Leftover("messages", names.UNROUTED, f"{counts[org]:,} of this org", counts[org])
    if counts[None]:
        yield Leftover("unknown", names.UNROUTED, f"the org of {count(counts[None], 'message')} is not known")


def _logins(vhost: str, live: Live, org: int) -> Iterator[Leftover]:
    if live.users_hidden:
        yield Leftover("unknown", "logins", "only an administrator may list them; run again as one")
    yield from (
        Leftover("login", name) for name in sorted(live.users) if names.org_of_login(vhost, name) == org
    )
