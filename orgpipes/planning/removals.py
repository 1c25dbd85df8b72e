"""What a run takes off the broker: only routes and logins, and never on the word of a stale database."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from orgpipes.checks import drift, removal
from orgpipes.checks.finding import Finding, Phase
from orgpipes.checks.logins import logins_going
from orgpipes.engine.state import State
from orgpipes.planning.steps import Remove
from orgpipes.settings.config import Config
from orgpipes.text import some
from orgpipes.topology.fleet import Fleet
from orgpipes.topology.live import Live
from orgpipes.topology.values import Binding, Login, Policy, Topology, describe


def plan_removals(
    declared: Mapping[int | None, Topology],
    blocked: Collection[int],
    fleet: Fleet,
    live: Live,
    state: State,
    config: Config,
) -> tuple[list[Remove], list[Finding]]:
    """Give the steps, first Pulumi's and then those for what its state does not list, and their findings."""
    by_pulumi = list(_leaving_the_state(declared, live, state))
    listed = {describe(step.value) for step in by_pulumi}
    unlisted = {
        Remove(value, "remove"): org
        for value, org in drift.unwanted(fleet, live, config.settings).items()
        if not (isinstance(value, Policy) or org in blocked or describe(value) in listed)
    }
    if fleet.database.stale_reason:
        unlisted = {}

    findings = []
    losing = removal.orgs_losing_routes(_routes([*by_pulumi, *unlisted]), config.settings)
    long_gone = losing - fleet.orgs.keys() - state.urns.keys()
    if long_gone and removal.too_many(losing, fleet, config):
        # An old broker has the routes of many orgs deleted long ago. They must not block every deploy.
        unlisted = {step: org for step, org in unlisted.items() if org not in long_gone}
        fact = "are in neither the database nor the state, and still have routes. They are left alone."
        remedy = f"To unbind them, deploy once with ORGPIPES_ALLOW_REMOVAL={len(losing)}"
        findings.append(
            Finding("leftover-routes", f"orgs {some(sorted(long_gone))}", fact, remedy, phase="remove")
        )

    steps = [*by_pulumi, *unlisted]
    # A run that leaves out the last phase is warned of, and stopped by, only what Pulumi removes.
    pulumis = {(finding.code, finding.object) for finding in _warnings(by_pulumi, fleet, live, config)}
    for finding in _warnings(steps, fleet, live, config):
        phase: Phase = "record" if (finding.code, finding.object) in pulumis else "remove"
        findings.append(replace(finding, phase=phase))
    return steps, findings


def _leaving_the_state(declared: Mapping[int | None, Topology], live: Live, state: State) -> Iterator[Remove]:
    for org, deployed in state.topologies.items():
        staying = declared.get(org, Topology())
        for route in deployed.routes:
            if route not in staying.routes:
                yield Remove(route, "record", is_live=live.has(route))
        logins = {login.name for login in staying.logins}
        yield from (Remove(login, "record") for login in deployed.logins if login.name not in logins)


def _warnings(steps: list[Remove], fleet: Fleet, live: Live, config: Config) -> Iterator[Finding]:
    yield from removal.removals(_routes(steps), fleet, live, config)
    yield from logins_going(
        (step.value for step in steps if isinstance(step.value, Login)), live, config.settings
    )


def _routes(steps: list[Remove]) -> list[Binding]:
    return [step.value for step in steps if step.is_live and isinstance(step.value, Binding)]
