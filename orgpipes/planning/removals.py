"""What a run takes off the broker: only routes and logins, and never on the word of a stale database."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace

from orgpipes.checks import drift, removal
from orgpipes.checks.finding import Finding
from orgpipes.checks.owners import logins_going
from orgpipes.engine.state import State
from orgpipes.planning.steps import Remove
from orgpipes.settings.config import Config
from orgpipes.text import count
from orgpipes.topology import names
from orgpipes.topology.fleet import Fleet
from orgpipes.topology.live import Live
from orgpipes.topology.records import latest_records, org_titles
from orgpipes.topology.values import Binding, Login, Policy, Removable, Topology, describe


def plan_removals(
    declared: Mapping[int | None, Topology],
    blocked: Collection[int],
    fleet: Fleet,
    live: Live,
    state: State | None,
    config: Config,
) -> tuple[list[Remove], list[Finding]]:
    """Give the steps, first Pulumi's and then those for what its state does not list, and their findings.

    Without the state there are no steps, and the findings only say what is unwanted.
    """
    by_pulumi = list(_leaving_the_state(declared, live, state)) if state else []
    listed = {describe(step.value) for step in by_pulumi}
    unwanted = drift.unwanted(fleet, live, config.settings)
    unwanted |= {route: names.org_of(route.source) for route in _live_routes(by_pulumi)}
    unlisted = [
        Remove(value, "remove")
        for value, org in unwanted.items()
        if not (isinstance(value, Policy) or org in blocked or describe(value) in listed)
    ]
    losing = removal.orgs_losing_routes(_live_routes([*by_pulumi, *unlisted]), config.settings)
    leftovers: set[int] = set()
    if removal.too_many(losing, fleet, config):
        # An old broker has the routes of many orgs deleted long ago. Nothing is published to those, so they
        # must not stop every deploy. Nor may they go unasked: a wrong database looks just the same.
        deployed = state.urns if state else latest_records(live.records)
        leftovers = {org for org in losing if org not in fleet.orgs and org not in deployed}

    findings = list(_unwanted_findings(unwanted, blocked, losing, leftovers, fleet, live, config))
    if state is None or fleet.database.stale_reason:
        unlisted = []
    steps = [*by_pulumi, *(step for step in unlisted if not _is_route_of(leftovers, step.value))]
    logins = (step.value for step in steps if isinstance(step.value, Login))
    warnings = (
        *removal.removals(_live_routes(steps), fleet, live, config),
        *logins_going(logins, live, config.settings),
    )
    return steps, [*findings, *(replace(finding, phase="record") for finding in warnings)]


def _leaving_the_state(declared: Mapping[int | None, Topology], live: Live, state: State) -> Iterator[Remove]:
    for org, deployed in state.topologies.items():
        staying = declared.get(org, Topology())
        for route in deployed.routes:
            if route not in staying.routes:
                yield Remove(route, "record", is_live=live.has(route))
        logins = {login.name for login in staying.logins}
        yield from (Remove(login, "record") for login in deployed.logins if login.name not in logins)


def _unwanted_findings(
    unwanted: Mapping[Removable, int | None],
    blocked: Collection[int],
    losing: set[int],
    leftovers: set[int],
    fleet: Fleet,
    live: Live,
    config: Config,
) -> Iterator[Finding]:
    """Report each unwanted object, with the command that removes it."""
    if not unwanted:
        return
    run = "Once the standby has caught up, run" if fleet.database.stale_reason else "Run"
    deploy = f"{run}: {removal.deploy_command(losing - leftovers, fleet, config)}"
    titles = org_titles((org for org in unwanted.values() if org is not None), fleet.database, live.records)
    left_bound: Counter[int] = Counter()
    for value, org in unwanted.items():
        remedy = drift.FIRST_RESOLVE if org in blocked else deploy
        if not isinstance(value, Binding) or org is None:
            yield Finding("extra-object", describe(value), "is no longer wanted.", remedy, org)
        elif org in leftovers:
            left_bound[org] += 1
        else:
            why = "no flag asks for it" if org in fleet.orgs else f"{titles[org]} is not in the database"
            yield Finding("extra-route", value.name, f"is bound, and {why}.", remedy, org)
    for org, routes in sorted(left_bound.items()):
        fact = f"still has {count(routes, 'route')}. So many orgs lose theirs only when you ask."
        remedy = f"If this is the right database, run: {removal.deploy_command(losing, fleet, config)}"
        yield Finding("leftover-routes", titles[org], fact, remedy, org)


def _is_route_of(orgs: Collection[int], value: Removable) -> bool:
    return isinstance(value, Binding) and names.org_of(value.source) in orgs


def _live_routes(steps: Iterable[Remove]) -> list[Binding]:
    return [step.value for step in steps if step.is_live and isinstance(step.value, Binding)]
