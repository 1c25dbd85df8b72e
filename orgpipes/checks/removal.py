"""When is a route unbound, or a login deleted? Beyond our spent policies, a run removes nothing else.

1. `unwanted` finds it: it is of our own naming and no flag asks for it. Or Pulumi's state lists it, and the
   run no longer declares it.
2. `removals_for` leaves out the orgs that have an error, and everything on a stale standby's word.
3. `too_many` stops a run that would take routes from many orgs at once, unless that is allowed.
4. The run announces the unbind on the broker, so that a run which wants the route waits: `announcements`.
5. `routes_to_keep` has the last word, from a fresh read of the database just before the unbind.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

from orgpipes.checks.drift import FIRST_RESOLVE
from orgpipes.checks.finding import Finding, contents
from orgpipes.checks.owners import who_uses
from orgpipes.config.stack import Config, Settings
from orgpipes.routes import Database
from orgpipes.text import count, some
from orgpipes.topology import names
from orgpipes.topology.fleet import Fleet, routes_wanted, system_route
from orgpipes.topology.live import Live
from orgpipes.topology.records import announced_unbinds, org_titles
from orgpipes.topology.values import (
    Binding,
    Login,
    Parts,
    Policy,
    Removable,
    Topology,
    describe,
    is_table_route,
)


@dataclass(frozen=True)
class Removals:
    from_state: list[Binding | Login]  # Pulumi removes these. A route may be unbound already.
    unlisted: list[Binding | Login]  # the state does not list these, because Proca or a watcher made them
    findings: list[Finding]


def unwanted(fleet: Fleet, live: Live, settings: Settings) -> dict[Removable, int | None]:
    """Find what is on the broker, of our own naming, and not wanted; each with its org."""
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


def removals_for(
    fleet: Fleet,
    live: Live,
    config: Config,
    blocked: Collection[int],
    in_state: Parts | None,
    declared: Parts,
) -> Removals:
    """Decide what a run removes. Without the state that is nothing, and the findings say what is unwanted."""
    from_state = list(_no_longer_declared(in_state or {}, declared))
    listed = set(map(describe, from_state))
    extra = unwanted(fleet, live, config.settings)
    extra |= {route: names.org_of(route.source) for route in _bound(from_state, live)}
    unlisted = [
        value
        for value, org in extra.items()
        if not (isinstance(value, Policy) or org in blocked or describe(value) in listed)
    ]
    losing = _orgs_losing(_bound([*from_state, *unlisted], live), config.settings)
    leftovers: set[int] = set()
    if too_many(losing, fleet, config):
        # An old broker has the routes of many orgs deleted long ago. Nothing is published to those, so they
        # must not stop every deploy. Nor may they go unasked: a wrong database looks just the same.
        deployed = live.org_records if in_state is None else in_state
        leftovers = {org for org in losing if org not in fleet.orgs and org not in deployed}

    if in_state is None or fleet.database.stale_reason:
        unlisted = []
    unlisted = [value for value in unlisted if isinstance(value, Login) or extra[value] not in leftovers]
    findings = list(_how_things_stand(extra, blocked, losing, leftovers, fleet, live, config))
    going = _what_will_go([*from_state, *unlisted], fleet, live, config)
    return Removals(from_state, unlisted, findings + [replace(finding, phase="pulumi") for finding in going])


def too_many(orgs: Collection[int], fleet: Fleet, config: Config) -> bool:
    if len(orgs) <= config.allow_removal:
        return False
    limit, fleet_size = config.settings.mass_removal, len(fleet.orgs.keys() | set(orgs))
    is_large_share = len(orgs) > limit.always_allow and len(orgs) > limit.max_share * fleet_size
    return is_large_share or len(orgs) > limit.max_orgs


def announcements(live: Live, in_state: Parts, leaving: Collection[Binding]) -> tuple[list[str], list[str]]:
    """Sort other runs' announcements: those of unbinds that are over, and those of routes that we want."""
    announced = announced_unbinds(live.records)
    if not announced:
        return [], []
    listed = {route for part in in_state.values() for route in part.routes}
    over = [line for line, route in announced.items() if route not in listed]
    return over, [line for line, route in announced.items() if route in listed and route not in leaving]


def routes_to_keep(database: Database, settings: Settings, going: Collection[Binding]) -> set[Binding]:
    """Choose those of these routes that must stay after all: Proca binds one as soon as its flag is on."""
    return set(going) if database.stale_reason else routes_wanted(database, settings, going)


def unbind_command(fleet: Fleet, live: Live, config: Config) -> str:
    """Give the command that unbinds every route that no flag asks for."""
    routes = _bound(unwanted(fleet, live, config.settings), live)
    return _deploy_command(_orgs_losing(routes, config.settings), fleet, config)


def _deploy_command(losing: Collection[int], fleet: Fleet, config: Config) -> str:
    needs_override = too_many(losing, fleet, replace(config, allow_removal=0))
    return f"ORGPIPES_ALLOW_REMOVAL={len(losing)} orgpipes deploy" if needs_override else "orgpipes deploy"


def _no_longer_declared(in_state: Parts, declared: Parts) -> Iterator[Binding | Login]:
    for org, deployed in in_state.items():
        staying = declared.get(org, Topology())
        yield from (route for route in deployed.routes if route not in staying.routes)
        logins = {login.name for login in staying.logins}
        yield from (login for login in deployed.logins if login.name not in logins)


def _bound(values: Iterable[Removable], live: Live) -> list[Binding]:
    return [value for value in values if isinstance(value, Binding) and live.has(value)]


def _orgs_losing(routes: Iterable[Binding], settings: Settings) -> set[int]:
    """Turning systemDeliver off is a decision about every org, so those routes are then not counted."""
    counted = (route for route in routes if settings.system_deliver or not _is_system(route))
    return {org for route in counted if (org := names.org_of(route.source)) is not None}


def _is_system(route: Binding) -> bool:
    return route.destination == names.SYSTEM_QUEUE


def _how_things_stand(
    extra: Mapping[Removable, int | None],
    blocked: Collection[int],
    losing: set[int],
    leftovers: set[int],
    fleet: Fleet,
    live: Live,
    config: Config,
) -> Iterator[Finding]:
    """Report each unwanted object, with the command that removes it."""
    if not extra:
        return
    run = "Once the standby has caught up, run" if fleet.database.stale_reason else "Run"
    deploy = f"{run}: {_deploy_command(losing - leftovers, fleet, config)}"
    titles = org_titles((org for org in extra.values() if org is not None), fleet.database, live.records)
    left_bound: Counter[int] = Counter()
    for value, org in extra.items():
        remedy = FIRST_RESOLVE if org in blocked else deploy
        if not isinstance(value, Binding) or org is None:
            yield Finding("extra-object", describe(value), "is no longer wanted.", remedy, org)
        elif org in leftovers:
            left_bound[org] += 1
        else:
            why = "no flag asks for it" if org in fleet.orgs else f"{titles[org]} is not in the database"
            yield Finding("extra-route", value.name, f"is bound, and {why}.", remedy, org)
    for org, routes in sorted(left_bound.items()):
        fact = f"still has {count(routes, 'route')}. So many orgs lose theirs only when you ask."
        remedy = f"If this is the right database, run: {_deploy_command(losing, fleet, config)}"
        yield Finding("leftover-routes", titles[org], fact, remedy, org)


def _what_will_go(going: list[Removable], fleet: Fleet, live: Live, config: Config) -> Iterator[Finding]:
    routes = _bound(going, live)
    orgs = _orgs_losing(routes, config.settings)
    if too_many(orgs, fleet, config):
        yield Finding(
            "mass-removal",
            "this run",
            f"would take live routes from {len(orgs):,} of {len(fleet.orgs.keys() | orgs):,} orgs "
            f"({some(sorted(orgs))}). A stale restore or the wrong database looks like this.",
            f"If it is meant, run: {_deploy_command(orgs, fleet, config)}",
        )
    if not config.settings.system_deliver and (system := list(filter(_is_system, routes))):
        fact = f"will lose its routes from {count(len(system), 'org')}, until Proca binds them again."
        remedy = "If that is not meant, set systemDeliver to true."
        yield Finding("route-going", names.SYSTEM_QUEUE, fact, remedy)
    for route in routes:
        if (queue := live.queues.get(route.destination)) and not _is_system(route):
            yield Finding(
                "route-going",
                route.name,
                f"will be unbound. The queue stays, with {contents(queue)}.",
                "If that is not meant, turn the flag back on first.",
                names.org_of(route.source),
                size=queue.messages or 0,
            )
    for login in (value for value in going if isinstance(value, Login)):
        if (live.connections or {}).get(login.name):  # deleting a user closes its connections
            yield Finding(
                "login-going",
                f"login {login.name}",
                f"will be deleted, and {who_uses(login, live)}.",
                "If that is not meant, move the client to its new login first.",
                names.org_of_login(config.settings.vhost, login.name),
            )
