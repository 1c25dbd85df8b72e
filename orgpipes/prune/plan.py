"""Which objects are retired, and what still needs each of them. Pure."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from orgpipes.checks.dead_letters import is_somebody_elses
from orgpipes.checks.drift import unwanted
from orgpipes.settings.stack import Settings
from orgpipes.topology import names, routes
from orgpipes.topology.fleet import Fleet
from orgpipes.topology.live import Live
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
        org = names.org_of(queue)
        if kind != "queue" or org is None:
            return False
        if queue == names.dead(org):
            return names.is_for_dead_letters(self.source)
        if queue in names.failed_queues(org) and self.source == queue:
            return True
        return self.source == names.retry(org) and self.key == queue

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


# For each object, the others that must be gone before it, each with the reason to show.
Needs = defaultdict[BrokerObject, dict[BrokerObject, str]]


def retired(live: Live, fleet: Fleet, extra_queues: bool = False) -> dict[int, list[BrokerObject]]:
    """List each org's retired objects, in an order that is safe to delete them in.

    With `extra_queues`, a deleted org's extra queues are among them.
    """
    extra = _extra_queues(live) if extra_queues else {}
    owners = {names.org_of(name) for name in (*live.queues, *live.exchanges)}
    found = {}
    for org in sorted(org for org in owners if org is not None):
        wanted = {queue.name for queue in fleet.orgs[org].queues} if org in fleet.orgs else set()
        queues = sorted({route.binding(org).destination for route in routes.ROUTES} - wanted)
        exchanges = []
        if org not in fleet.orgs:
            queues += [*extra.get(org, ()), names.parked(org), names.fail(org)]
            queues += [] if is_somebody_elses(org, live) else [names.dead(org)]
            exchanges = [exchange.name for exchange in routes.exchanges(org)]
            exchanges += [] if is_somebody_elses(org, live) else [names.dead(org)]
        found[org] = [BrokerObject("queue", name) for name in queues if name in live.queues]
        found[org] += [BrokerObject("exchange", name) for name in exchanges if name in live.exchanges]
    return found


def plan(
    live: Live,
    bindings: Iterable[AnyBinding],
    fleet: Fleet,
    settings: Settings,
    busy: Mapping[str, str],
    extra_queues: bool = False,
) -> list[Verdict]:
    """Decide on each retired object. `busy` gives a reason for each queue that is not idle."""
    routed = _unwanted_routes(live, fleet, settings)
    doubted = still_routed(live, fleet, settings)
    needs = _needs(live, bindings, routed)
    verdicts = []
    for org, objects in retired(live, fleet, extra_queues).items():
        gone: set[BrokerObject] = set()
        kept_table_queue = ""
        for current in objects:
            kept = _first_need(current, org, needs, gone)
            if not kept and current.kind == "queue":
                kept = busy.get(current.name, "")
            if routes.is_table_queue(current.name):
                if kept and not kept_table_queue:
                    kept_table_queue = current.name
            elif kept_table_queue:  # its messages would have no retry loop
                kept = f"{kept_table_queue} is kept"
            kept = doubted.get(org) or kept
            verdicts.append(Verdict(org, *current, kept))
            if not kept:
                gone.add(current)
    return verdicts


def still_routed(live: Live, fleet: Fleet, settings: Settings) -> dict[int, str]:
    """Find the orgs that have a route but are not in the database, which may be out of date."""
    routed = _unwanted_routes(live, fleet, settings)
    by_org = {names.org_of(route.source): reason for route, reason in routed.items()}
    return {org: reason for org, reason in by_org.items() if org is not None and org not in fleet.orgs}


def _unwanted_routes(live: Live, fleet: Fleet, settings: Settings) -> dict[Binding, str]:
    return {
        route: f"{route.name} is still bound. If the database is right, first run: orgpipes deploy"
        for route in unwanted(fleet, live, settings)
        if isinstance(route, Binding)
    }


def _extra_queues(live: Live) -> dict[int, list[str]]:
    """Know them by their names, since a deleted org's config may be gone too."""
    found = defaultdict(list)
    for name, queue in sorted(live.queues.items()):
        org = names.org_of(name)
        if org is None or name.startswith("org.") or routes.is_table_queue(name):
            continue
        if queue.type != "stream" and ("exclusive", "true") not in queue.traits:
            found[org].append(name)
    return found


def _first_need(current: BrokerObject, org: int, needs: Needs, gone: set[BrokerObject]) -> str:
    """Give the reason why an object that stays needs this one, or ""."""
    users = needs[current]
    # Whoever uses either end of the retry loop needs its middle.
    if current in (("queue", names.fail(org)), ("queue", names.dead(org))):
        for exchange in (names.fail(org), names.retry(org)):
            users = users | needs[BrokerObject("exchange", exchange)]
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
                if org is not None and routes.is_table_queue(user.name) and name != names.fail(org):
                    needs[user][exchange] = f"its messages may be waiting behind {name}"
    return needs
