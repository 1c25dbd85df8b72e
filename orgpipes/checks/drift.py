"""What the broker lacks, and what it has that no run removes. `removal.py` has what a run does remove."""

from collections.abc import Collection, Iterator

from orgpipes.checks.finding import Finding, contents
from orgpipes.config.stack import Settings
from orgpipes.topology import names
from orgpipes.topology.fleet import Fleet, password_of
from orgpipes.topology.live import Live
from orgpipes.topology.records import org_titles
from orgpipes.topology.values import Binding, Login, Policy, Value, describe

FIRST_RESOLVE = "A deploy leaves this org as it is: first resolve its error."


def is_missing(value: Value, live: Live, settings: Settings) -> bool:
    """Tell whether it is absent, or for a policy or a login, not as wanted."""
    if not isinstance(value, Login):
        return not live.has(value)
    if live.users_hidden:
        return False
    return not (live.has(value) and live.users[value.name].has_password(password_of(value, settings)))


def unlisted_routes(
    fleet: Fleet, live: Live, settings: Settings, leaving: Collection[Binding] = ()
) -> Iterator[Finding]:
    """Report other routes into an extra queue. They may be hand-made, so no run unbinds them."""
    fed = {
        queue.name: org for org, own in settings.orgs.items() for queue in own.extra_queues if queue.exchanges
    }
    if not fed:
        return
    bound = {route for route in live.bindings if route.destination in fed and route.is_route}
    for route in sorted(bound.difference(fleet.routes(), leaving), key=lambda route: route.name):
        fact = f"is bound with the key {route.key}, which extraQueues does not list."
        remedy = "List that exchange and key, or unbind it in the management page."
        yield Finding("unlisted-route", route.name, fact, remedy, fed[route.destination])


def missing_objects(
    fleet: Fleet, live: Live, settings: Settings, blocked: Collection[int]
) -> Iterator[Finding]:
    for org, topology in ((None, fleet.shared), *fleet.orgs.items()):
        remedy = FIRST_RESOLVE if org in blocked else "Run: orgpipes deploy"
        for value in (value for value in topology if is_missing(value, live, settings)):
            if isinstance(value, Binding) and value.is_route:
                fact = f"is wanted ({value.reason}) and not bound."
                yield Finding("missing-route", value.name, fact, remedy, org)
            else:
                fact = "is not as wanted." if _altered(value, live) else "is missing."
                yield Finding("missing-object", describe(value), fact, remedy, org)


def _altered(value: Value, live: Live) -> bool:
    if isinstance(value, Policy):
        return any(policy.name == value.name for policy in live.policies)
    return isinstance(value, Login) and value.name in live.users


def retired_queues(fleet: Fleet, live: Live) -> Iterator[Finding]:
    wanted, retired = fleet.queue_names(), {}
    for name in live.queues:
        if name in wanted or (org := names.org_of(name)) is None:
            continue
        holds_failures = name in (names.fail(org), names.parked(org), names.dead(org))
        if names.is_table_queue(name) or (holds_failures and org not in fleet.orgs):
            retired[name] = org
    if not retired:
        return
    titles = org_titles(retired.values(), fleet.database, live.records)
    for name, org in retired.items():
        queue = live.queues[name]
        whose = "" if org in fleet.orgs else f" It belongs to {titles[org]}."
        fact = f"is retired, with {contents(queue)}.{whose}"
        remedy = f"To see whether it can go, run: orgpipes prune --org {org}"
        yield Finding("retired-queue", name, fact, remedy, org, size=queue.messages or 0)
