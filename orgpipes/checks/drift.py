"""Where the broker differs from what is wanted."""

from collections.abc import Collection, Iterator

from orgpipes.checks.finding import Finding, contents
from orgpipes.settings.stack import Settings
from orgpipes.topology import names
from orgpipes.topology.fleet import Fleet, password_of
from orgpipes.topology.live import Live
from orgpipes.topology.routes import is_table_queue, is_table_route, system_route
from orgpipes.topology.values import Binding, Login, Policy, Removable, Topology, Value, describe

_DEPLOY = "Run: orgpipes deploy"


def missing(topology: Topology, org: int | None, live: Live, settings: Settings) -> list[Value]:
    """What is absent, or for a policy or a login, not as wanted."""

    def present(value: Value) -> bool:
        if not isinstance(value, Login):
            return live.has(value)
        password = password_of(value, settings)
        return live.users_hidden or (live.has(value) and live.users[value.name].has_password(password))

    return [value for value in topology if not present(value)]


def unwanted(fleet: Fleet, live: Live, settings: Settings) -> dict[Removable, int | None]:
    """What is live, of our own naming, holds no messages and is not wanted; each with its org."""
    found: dict[Removable, int | None] = {}
    extra = [binding for binding in live.bindings - fleet.routes() if binding.is_route]
    for binding in sorted(extra, key=lambda binding: binding.name):
        org = names.org_of(binding.source)
        is_system_route = org is not None and binding == system_route(org)
        if is_table_route(binding) or (is_system_route and settings.system_deliver):
            found[binding] = org
    found |= dict.fromkeys(unwanted_policies(fleet, live))
    logins = {login.name for topology in fleet.orgs.values() for login in topology.logins}
    for name, user in live.users.items():
        org = names.org_of_login(settings.vhost, name)
        if org is not None and names.LOGIN_TAG in user.tags and name not in logins:
            found[Login(name, "")] = org
    return found


def unwanted_policies(fleet: Fleet, live: Live) -> list[Policy]:
    wanted = {policy.name for policy in fleet.shared.policies}
    ours = (p for p in live.policies if names.is_our_policy(p.name) or p.name == names.UNROUTED_POLICY)
    return [policy for policy in ours if policy.name not in wanted]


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


def differences(
    fleet: Fleet,
    live: Live,
    settings: Settings,
    blocked: Collection[int] = (),
    leaving: Collection[Binding] = (),
) -> Iterator[Finding]:
    """Report what is missing and what is extra. `leaving` has routes that the state shows to be ours."""

    def remedy(org: int | None) -> str:
        return "A deploy leaves this org as it is: first resolve its error." if org in blocked else _DEPLOY

    for org, topology in ((None, fleet.shared), *fleet.orgs.items()):
        for value in missing(topology, org, live, settings):
            if isinstance(value, Binding) and value.is_route:
                yield Finding(
                    "missing-route",
                    value.name,
                    f"is wanted ({value.reason}) and not bound.",
                    remedy(org),
                    org,
                )
            else:
                fact = "is not as wanted." if _altered(value, live) else "is missing."
                yield Finding("missing-object", describe(value), fact, remedy(org), org)
    extra = unwanted(fleet, live, settings)
    extra |= {route: names.org_of(route.source) for route in leaving if live.has(route)}
    for value, org in extra.items():
        if isinstance(value, Binding):
            yield Finding("extra-route", value.name, "is bound, and no flag asks for it.", remedy(org), org)
        else:
            yield Finding("extra-object", describe(value), "is no longer wanted.", _DEPLOY, org)


def _altered(value: Value, live: Live) -> bool:
    if isinstance(value, Policy):
        return any(policy.name == value.name for policy in live.policies)
    return isinstance(value, Login) and value.name in live.users


def retired_queues(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    wanted = fleet.queue_names()
    for name, queue in live.queues.items():
        if name in wanted or (org := names.org_of(name)) is None:
            continue
        if is_table_queue(name) or (
            org not in fleet.orgs and name in (*names.failed_queues(org), names.dead(org))
        ):
            fact = f"is retired, with {contents(queue)}."
            yield Finding(
                "retired-queue",
                name,
                fact,
                "Once it is idle, run: orgpipes prune",
                org,
                size=queue.messages or 0,
            )
