"""Which objects are retired, and what still needs each of them. Pure."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from orgpipes.broker.message import is_work_queue
from orgpipes.checks.removal import unbind_command, unwanted
from orgpipes.checks.retry_loop import is_somebody_elses
from orgpipes.routes import table_queues
from orgpipes.settings.stack import Config
from orgpipes.topology import names
from orgpipes.topology.fleet import Fleet, exchanges_of
from orgpipes.topology.live import Live, LiveQueue
from orgpipes.topology.ownership import queues_by_org
from orgpipes.topology.values import Binding


class BrokerObject(NamedTuple):
    kind: str  # queue, exchange or policy
    name: str


class AnyBinding(NamedTuple):
    """A binding to a queue or to an exchange, with or without arguments."""

    source: str
    destination: BrokerObject
    key: str

    @property
    def is_retry_binding(self) -> bool:
        """Whether it carries only the org's own failed messages, and so may go with its queue."""
        kind, queue = self.destination
        if kind != "queue":
            return False
        if self.source == queue or self.source in names.OLD_DEAD_EXCHANGES:
            return not is_work_queue(queue)
        org = names.org_of(self.source)
        return org is not None and self.source.endswith(".retry") and queue in (self.key, names.overdue(org))

    @property
    def is_dead_letter_binding(self) -> bool:
        """Whether it is our own, from an org's fail exchange, and so may go with that exchange."""
        kind, name = self.destination
        return names.is_fail_queue(self.source) and kind == "exchange" and names.is_for_dead_letters(name)


@dataclass(frozen=True)
class Verdict:
    org: int
    kind: str
    name: str
    kept: str  # the reason; empty where it can go

    def line(self, apply: bool, save: bool) -> str:
        what = f"{'any messages' if self.kind == 'unknown' else self.kind} {self.name}"
        if self.kept:
            return f"keep {what}: {self.kept}"
        if apply:
            return f"deleted {what}"
        return f"would save and delete {what}" if save and self.kind != "exchange" else f"would delete {what}"


# For each object, the others that must be gone before it, each with the reason to show.
Needs = defaultdict[BrokerObject, dict[BrokerObject, str]]


def retired(live: Live, fleet: Fleet, named: Collection[int] = ()) -> dict[int, list[BrokerObject]]:
    """List each org's retired objects, in an order that is safe to delete them in.

    Of a deleted org that is `named`, those are all its own, whoever declared them.
    """
    by_org = queues_by_org(live)
    exchanges_by_org = defaultdict(list)
    for name in sorted(live.exchanges):
        if (org := names.org_of(name)) is not None and name.startswith("org."):
            exchanges_by_org[org].append(name)
    found = {}
    for org in sorted(set(named) or {*by_org, *exchanges_by_org}):
        own, wanted = (
            by_org[org],
            {queue.name for queue in fleet.orgs[org].queues} if org in fleet.orgs else set(),
        )
        queues = [
            *sorted(set(table_queues(org)) - wanted),
            names.overdue(org),
        ]
        exchanges = []
        if org not in fleet.orgs:
            dead = [] if is_somebody_elses(org, live) else [names.dead(org)]
            exchanges = [exchange.name for exchange in exchanges_of(org)] + dead
            if named:
                queues += (name for name in own.work if _can_be_emptied(live.queues[name]))
                queues += (name for name in own.retrying if name != names.fail(org))
                exchanges += (name for name in exchanges_by_org[org] if name != names.parked(org))
            queues += [names.parked(org), names.fail(org), *dead]
        found[org] = [BrokerObject("queue", name) for name in dict.fromkeys(queues) if name in live.queues]
        found[org] += [
            BrokerObject("exchange", name) for name in dict.fromkeys(exchanges) if name in live.exchanges
        ]
    return found


def _can_be_emptied(queue: LiveQueue) -> bool:
    return queue.type != "stream" and ("exclusive", "true") not in queue.traits


class PrunePlan:
    """Decides on each retired object, from the broker and the database at one moment."""

    def __init__(
        self, live: Live, bindings: Iterable[AnyBinding], fleet: Fleet, config: Config, named: Collection[int]
    ) -> None:
        self._retired = retired(live, fleet, named)
        deploy = unbind_command(fleet, live, config)
        routed = {
            route: f"{route.name} is still bound. If the database is right, first run: {deploy}"
            for route in unwanted(fleet, live, config.settings)
            if isinstance(route, Binding)
        }
        self._needs = _needs(live, bindings, routed)
        # An org that has a route and is not in the database may be missing from an old copy of it.
        by_org = {names.org_of(route.source): reason for route, reason in routed.items()}
        self.still_routed = {org: reason for org, reason in by_org.items() if org not in fleet.orgs}

    def verdicts(self, busy: Mapping[str, str]) -> Iterator[Verdict]:
        """`busy` gives a reason for each queue that is not idle."""
        for org, objects in self._retired.items():
            gone: set[BrokerObject] = set()
            kept_table_queue = ""
            for current in objects:
                kept = self._first_need(current, org, gone)
                if not kept and current.kind == "queue":
                    kept = busy.get(current.name, "")
                if names.is_table_queue(current.name):
                    if kept and not kept_table_queue:
                        kept_table_queue = current.name
                elif kept_table_queue:  # its messages would have no retry loop
                    kept = f"{kept_table_queue} is kept"
                kept = self.still_routed.get(org) or kept
                yield Verdict(org, *current, kept)
                if not kept:
                    gone.add(current)

    def _first_need(self, current: BrokerObject, org: int, gone: set[BrokerObject]) -> str:
        """Give the reason why an object that stays needs this one, or ""."""
        users = self._needs[current]
        # Whoever uses either end of a retry loop needs its middle.
        middle = names.fail(org) if current.name == names.dead(org) else current.name
        if current.kind == "queue" and middle.endswith(".fail"):
            for exchange in (middle, middle.removesuffix(".fail") + ".retry"):
                users = users | self._needs[BrokerObject("exchange", exchange)]
        return next((reason for user, reason in users.items() if user not in gone and user != current), "")


def _needs(live: Live, bindings: Iterable[AnyBinding], routed: Mapping[Binding, str]) -> Needs:
    needs: Needs = defaultdict(dict)
    for binding in bindings:
        if binding.is_dead_letter_binding:
            continue
        source = BrokerObject("exchange", binding.source)
        needs[source][binding.destination] = f"{binding.destination.name} is bound to it"
        if not binding.is_retry_binding:
            ours = routed.get(Binding(binding.source, binding.destination.name, binding.key))
            needs[binding.destination][source] = ours or f"it has a hand-made binding from {binding.source}"
    # A policy needs the exchange that it sends to, but not those that it applies to.
    settings = [(BrokerObject("queue", name), queue.traits) for name, queue in live.queues.items()]
    settings += [(BrokerObject("exchange", name), found.traits) for name, found in live.exchanges.items()]
    settings += [(BrokerObject("policy", policy.name), policy.definition) for policy in live.policies]
    for user, pairs in settings:
        for key, name in pairs:
            if key.endswith(("dead-letter-exchange", "alternate-exchange")):
                exchange, org = BrokerObject("exchange", name), names.org_of(user.name)
                needs[exchange][user] = f"the {user.kind} {user.name} sends messages through it"
                if org is not None and names.is_table_queue(user.name) and name != names.fail(org):
                    needs[user][exchange] = f"its messages may be waiting behind {name}"
    return needs
