"""Everything that is wanted on the broker, from the database and the settings.

Proca declares each org's exchanges and queues at every start and fails on any difference, so give them no
further argument.
"""

import hmac
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from itertools import product

from orgpipes.config.stack import OrgSettings, Settings
from orgpipes.routes import ROUTES, Database, Org
from orgpipes.topology import names, safeguards
from orgpipes.topology.live import MINUTE, Live
from orgpipes.topology.policies import current_delays, delay_for, next_delay, policies_for
from orgpipes.topology.records import OrgRecord, record_for
from orgpipes.topology.values import (
    EVERYTHING,
    SYSTEM_EVENTS,
    Binding,
    Exchange,
    Login,
    Policy,
    Queue,
    Topology,
    Value,
    Vhost,
    is_safeguard,
    keeps_dead_letters,
)


@dataclass(frozen=True)
class Fleet:
    database: Database
    shared: Topology
    orgs: dict[int, Topology]
    delays: dict[int, int]  # in seconds; also of deleted orgs, until they are pruned
    spared: frozenset[int] = frozenset()  # orgs whose rejected messages get no delay, and so stay put
    records: dict[int, OrgRecord] = field(default_factory=dict)
    is_quorum: bool = False  # every fail queue is a quorum queue, or will be

    def with_policies(self, spared: Collection[int], settings: Settings, live: Collection[Policy]) -> "Fleet":
        default = settings.retry_delay_seconds
        policies = policies_for(default, self.delays, settings.retry_policy, spared, live, self.is_quorum)
        if self.catches_unrouted:
            policies += (safeguards.unrouted_policy(self.orgs, live),)
        return replace(self, shared=replace(self.shared, policies=policies), spared=frozenset(spared))

    @property
    def catches_unrouted(self) -> bool:
        return safeguards.UNROUTED_QUEUE in self.shared.queues

    def without_unrouted_queue(self) -> "Fleet":
        kept = (value for value in self.shared if keeps_dead_letters(value) or not is_safeguard(value))
        return replace(self, shared=Topology.of(kept))

    def without_dead_letters(self, orgs: Collection[int]) -> "Fleet":
        bare = {org: replace(self.orgs[org], dead_letters=()) for org in orgs if org in self.orgs}
        return replace(self, orgs=self.orgs | bare)

    def only(self, ids: Collection[int]) -> "Fleet":
        database = Database(orgs=tuple(org for org in self.database.orgs if org.id in ids))
        return replace(self, database=database, orgs={org.id: self.orgs[org.id] for org in database.orgs})

    def queue_names(self) -> set[str]:
        return {queue.name for topology in self.orgs.values() for queue in topology.queues}

    def routes(self) -> set[Binding]:
        return {route for topology in self.orgs.values() for route in topology.routes}

    def values(self) -> list[Value]:
        return [*self.shared, *(value for topology in self.orgs.values() for value in topology)]


def fleet_for(
    database: Database,
    settings: Settings,
    live: Live | None = None,
    *,
    slowed: Collection[int] = (),
    new_owners: Collection[int] = (),
) -> Fleet:
    """Work out the wanted objects.

    Without `live` no org is in a backoff tier. The `slowed` orgs go one tier further up.
    The ids in `new_owners` may pass to another org.
    """
    live = live or Live("")
    is_supported = safeguards.can_keep_dead_letters(live.version)
    orgs, records = {}, {}
    for org in database.orgs:
        records[org.id] = record_for(org, settings, live.org_records.get(org.id), org.id in new_owners)
        orgs[org.id] = wanted_for(org, settings, records[org.id])
        if is_supported:
            orgs[org.id] = replace(orgs[org.id], dead_letters=safeguards.dead_letter_objects(org.id))
    shared = _shared(settings)
    if is_supported:
        shared = replace(shared, dead_letters=safeguards.shield_policies(settings.retry_policy, live))
    delays = _delays_of_deleted_orgs(database, settings, live)
    delays |= delays_for(orgs, settings, live, backoff=True, slowed=slowed)
    is_quorum = live.fail_queue_types == {"quorum"}
    fleet = Fleet(database, shared, orgs, delays, records=records, is_quorum=is_quorum)
    return fleet.with_policies((), settings, live.policies)


def _delays_of_deleted_orgs(database: Database, settings: Settings, live: Live) -> dict[int, int]:
    """A deleted org's retry loop goes on. One that only a stale database lacks keeps its own delay, too."""
    on_broker = {names.org_of(name) for name in live.queues if names.is_fail_queue(name)}
    own_delays = current_delays(live.policies) if database.stale_reason else {}
    return {
        org: own_delays.get(org, settings.retry_delay_seconds)
        for org in on_broker - {org.id for org in database.orgs}
        if org is not None and safeguards.has_dead_letter_objects(org, live)
    }


def delays_for(
    orgs: Iterable[int], settings: Settings, live: Live, *, backoff: bool, slowed: Collection[int] = ()
) -> dict[int, int]:
    """Choose each org's retry delay, in seconds. Without `backoff` each stays in the tier that it is in."""
    current, delays = current_delays(live.policies), {}
    for org in orgs:
        base = settings.of(org).retry_delay_seconds or settings.retry_delay_seconds
        depth = _fail_queue_depth(org, base, live, backoff)
        delay = delay_for(base, settings.retry_backoff, depth, current.get(org, base))
        delays[org] = next_delay(delay, settings.retry_backoff) if org in slowed else delay
    return delays


def wanted_for(org: Org, settings: Settings, record: OrgRecord | None = None) -> Topology:
    """Build one org's exchanges, queues, bindings and logins."""
    own = settings.of(org.id)
    routes = [
        Binding(names.exchange(org.id, route.stage), route.queue_of(org.id), EVERYTHING, route.reason)
        for route in ROUTES
        if route.when(org)
    ]
    in_loop = list(dict.fromkeys(route.destination for route in routes))
    in_loop += (queue.name for queue in own.extra_queues if queue.retry)
    for queue in own.extra_queues:
        for stage, key in dict.fromkeys(product(queue.exchanges, queue.keys)):
            routes.append(Binding(names.exchange(org.id, stage), queue.name, key, "extraQueues"))
    if settings.system_deliver:
        routes.append(system_route(org.id))

    fail, retry = names.fail(org.id), names.retry(org.id)
    return Topology(
        exchanges=exchanges_of(org.id),
        queues=(
            Queue(fail, (("x-dead-letter-exchange", retry),)),
            *(_work_queue(name, fail) for name in in_loop),
            *(Queue(queue.name) for queue in own.extra_queues if not queue.retry),
        ),
        retry_bindings=(fail_binding(org.id), *(Binding(retry, name, name) for name in in_loop)),
        routes=tuple(routes),
        logins=_logins(record or record_for(org, settings), own, settings.vhost) if own.client else (),
    )


def exchanges_of(org: int) -> tuple[Exchange, ...]:
    stages = (Exchange(names.exchange(org, stage), "topic") for stage in names.STAGES)
    return (*stages, Exchange(names.fail(org), "fanout"), Exchange(names.retry(org), "direct"))


def fail_binding(org: int) -> Binding:
    """Give the way into the fail queue. Without it, each rejection is lost."""
    return Binding(names.fail(org), names.fail(org), "")


def system_route(org: int) -> Binding:
    return Binding(names.exchange(org, "event"), names.SYSTEM_QUEUE, SYSTEM_EVENTS, "systemDeliver")


def routes_wanted(database: Database, settings: Settings, among: Collection[Binding] | None) -> set[Binding]:
    """Return the routes that the database asks for. With `among`, only of those."""
    ids = {names.org_of(route.source) for route in among or ()}
    orgs = (org for org in database.orgs if among is None or org.id in ids)
    routes = {route for org in orgs for route in wanted_for(org, settings).routes}
    return routes if among is None else routes.intersection(among)


def password_of(login: Login, settings: Settings) -> str:
    """Derive the password, so that it is stable without being stored anywhere but in encrypted state."""
    if not login.password_subject:
        raise ValueError(f"{login.name} is not one of a fleet's logins")
    secret = settings.client_secret.get_secret_value()
    return hmac.new(secret.encode(), login.password_subject.encode(), "sha256").hexdigest()


def _work_queue(name: str, fail: str) -> Queue:
    return Queue(name, (("x-dead-letter-exchange", fail), ("x-dead-letter-routing-key", name)))


def _logins(record: OrgRecord, own: OrgSettings, vhost: str) -> tuple[Login, ...]:
    """A retired login never comes back, even when the config asks for it."""
    numbers = sorted({max(number, record.first_login) for number in own.client_logins})
    read = rf"^cus\.{record.org}\."
    return tuple(
        Login(names.login(vhost, record.org, number), read, record.password_subject(vhost, number))
        for number in numbers
    )


def _shared(settings: Settings) -> Topology:
    shared = Topology(
        vhosts=(Vhost(settings.vhost),) if settings.manage_vhost else (),
        queues=(Queue(names.SYSTEM_QUEUE),) if settings.system_deliver else (),
    )
    if not settings.catch_unrouted:
        return shared
    return replace(
        shared,
        exchanges=(safeguards.UNROUTED_EXCHANGE,),
        queues=(*shared.queues, safeguards.UNROUTED_QUEUE),
        retry_bindings=(safeguards.UNROUTED_BINDING,),
    )


def _fail_queue_depth(org: int, base_delay: int, live: Live, backoff: bool) -> int | None:
    """None stands for an unknown depth, with which an org stays in its tier.

    The depth is a sample, which a short retry loop can keep step with. But each rejection waits at least
    the base delay, so the last minute's rejections tell how deep the queue was on average.
    """
    queue = live.queues.get(names.fail(org))
    if queue is None:
        return 0
    if queue.messages is None or not backoff:
        return None
    if queue.history is None:
        return queue.messages
    return max(queue.messages, queue.history.taken_in.rise(MINUTE) * min(base_delay, MINUTE) // MINUTE)
