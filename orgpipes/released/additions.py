"""The released form of a plan's add phase."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from orgpipes.checks.finding import Finding
from orgpipes.planning.planner import plan_for
from orgpipes.planning.snapshot import Snapshot
from orgpipes.planning.steps import Add, DropPolicy, StoreLine
from orgpipes.settings.config import Config
from orgpipes.topology.fleet import Fleet
from orgpipes.topology.live import Live
from orgpipes.topology.orgs import Database
from orgpipes.topology.values import Policy, Value


@dataclass(frozen=True)
class Additions:
    fleet: Fleet
    findings: list[Finding]
    blocked_orgs: frozenset[int]
    values: list[Value]  # in an order that is safe to create them in
    records: list[str]
    spent_policies: list[Policy]  # delay policies that no org needs any more

    @property
    def stops(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == "stop"]


def plan_additions(
    database: Database,
    live: Live,
    config: Config,
    only: Collection[int] | None = None,
    slowed: Collection[int] = (),
) -> Additions:
    """Plan for the whole fleet, or quickly for `only` some orgs, which leaves the policies as they are."""
    # A new owner needs a new password, which only a deploy can set.
    config = replace(config, allow_new_owner=frozenset())
    plan = plan_for(Snapshot(config, database, live, slowed=frozenset(slowed)), only)
    assert plan.fleet is not None
    findings = plan.findings_for(["add"])
    if plan.stops(["add"]):
        return Additions(plan.fleet, findings, plan.blocked_orgs, [], [], [])
    values = [
        step.value for step in plan.each(Add, ["add"]) if only is None or not isinstance(step.value, Policy)
    ]
    records = [step.line for step in plan.each(StoreLine, ["add"])]
    spent = [step.policy for step in plan.each(DropPolicy, ["add"]) if only is None]
    return Additions(plan.fleet, findings, plan.blocked_orgs, values, records, spent)
