"""The released Plan, which has a list for each kind of step, and the functions that make one."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace

from orgpipes import proca
from orgpipes.checks.finding import PHASES, Finding
from orgpipes.checks.stack import unbinding_everything
from orgpipes.engine.state import State
from orgpipes.errors import Refusal
from orgpipes.planning import planner, steps
from orgpipes.planning.gather import read
from orgpipes.planning.snapshot import Snapshot
from orgpipes.planning.steps import Add, DropLine, DropPolicy, Record, Remove, Step, StoreLine
from orgpipes.planning.wanted import fleet_on
from orgpipes.settings.config import Config
from orgpipes.settings.stack import Settings
from orgpipes.text import some
from orgpipes.topology.fleet import Fleet, routes_wanted
from orgpipes.topology.live import Live
from orgpipes.topology.values import Binding, Login, Policy, Removable, Topology, Value, is_safeguard


@dataclass(frozen=True)
class Plan:
    fleet: Fleet | None = None
    live: Live | None = None
    declared: dict[int | None, Topology] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)
    blocked_orgs: frozenset[int] = frozenset()
    adding: list[Binding] = field(default_factory=list)
    restoring: list[Value] = field(default_factory=list)
    dropping: list[Removable] = field(default_factory=list)
    unrecorded: list[Removable] = field(default_factory=list)
    additions: list[Value] = field(default_factory=list)
    leaving: list[Binding] = field(default_factory=list)
    new_logins: list[Login] = field(default_factory=list)
    new_passwords: list[Login] = field(default_factory=list)
    records: list[str] = field(default_factory=list)
    handover_records: list[str] = field(default_factory=list)
    spent_announcements: list[str] = field(default_factory=list)
    contested: list[str] = field(default_factory=list)
    program_stamp: str | None = None

    @property
    def unbinding(self) -> list[Binding]:
        return [value for value in self.dropping + self.unrecorded if isinstance(value, Binding)]

    @property
    def logins(self) -> list[Login]:
        return Record(self.declared).logins

    @property
    def stops(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == "stop"]

    @property
    def blocked_message(self) -> str:
        blocked = some(sorted(self.blocked_orgs))
        return f"An error keeps these orgs as they are, while the others deploy: {blocked}."


def as_lists(plan: steps.Plan, *, sweep: bool) -> Plan:
    record = plan.record
    place = plan.steps.index(record) if record in plan.steps else len(plan.steps)
    before, after = plan.steps[:place], plan.steps[place:]
    stored = [step.line for step in before if isinstance(step, StoreLine)]
    dropped = [step.line for step in before if isinstance(step, DropLine)]
    policies = [step.policy for step in plan.each(DropPolicy)]
    in_state = {policy.name for policy in plan.state.of(None).policies if not is_safeguard(policy)}
    unlisted = [*plan.removals(["remove"]), *(policy for policy in policies if policy.name not in in_state)]
    return Plan(
        plan.fleet,
        plan.snapshot.live,
        record.declared,
        plan.findings_for(PHASES if sweep else ("add", "record")),
        plan.blocked_orgs,
        adding=[
            step.value for step in plan.each(Add) if isinstance(step.value, Binding) and step.value.is_route
        ],
        restoring=[step.value for step in plan.each(Add) if step.is_repair],
        dropping=[*plan.removals(["record"]), *(policy for policy in policies if policy.name in in_state)],
        unrecorded=unlisted if sweep else [],
        additions=[step.value for step in plan.each(Add, ["add"])],
        leaving=plan.leaving,
        new_logins=list(record.new_logins),
        new_passwords=list(record.new_passwords),
        records=[line for line in stored if line not in dropped],
        handover_records=[step.line for step in after if isinstance(step, StoreLine)],
        spent_announcements=[line for line in dropped if line not in stored],
        contested=list(record.contested),
        program_stamp=plan.snapshot.program_stamp,
    )


def as_steps(plan: Plan, config: Config, state: State) -> steps.Plan:
    going = [*plan.dropping, *plan.unrecorded]
    in_order: list[Step] = [
        *(Add(value, "add", value in plan.restoring) for value in plan.additions),
        *(StoreLine(line, "add") for line in plan.records),
        *map(DropLine, plan.spent_announcements),
        *(
            Add(value, "record", value in plan.restoring)
            for value in {*plan.adding, *plan.restoring} - {*plan.additions}
        ),
        Record(plan.declared, tuple(plan.new_logins), tuple(plan.new_passwords), tuple(plan.contested)),
        *(StoreLine(line, "record") for line in plan.handover_records),
        *(DropPolicy(value, "record") for value in going if isinstance(value, Policy)),
        *(Remove(value, "record") for value in plan.dropping if not isinstance(value, Policy)),
        *(Remove(route, "record", is_live=False) for route in plan.leaving if route not in plan.dropping),
        *(Remove(value, "remove") for value in plan.unrecorded if not isinstance(value, Policy)),
    ]
    snapshot = Snapshot(
        config, plan.fleet.database if plan.fleet else None, plan.live, state, plan.program_stamp
    )
    return steps.Plan(snapshot, plan.findings, tuple(in_order), plan.fleet, snapshot.claimed_as)


def refuse_unbinding_everything(settings: Settings, state: State) -> None:
    for finding in unbinding_everything(settings, state.vhost, state.protected) if state.urns else ():
        raise Refusal(f"{finding.object} {finding.fact} {finding.remedy}")


def plan_without_topology(state: State) -> Plan:
    plan = planner.plan_for(Snapshot(Config(Settings(topology=False), {}, {}), state=state))
    return Plan(findings=[finding for finding in plan.findings if not finding.is_stop])


def plan_for(
    fleet: Fleet, live: Live, state: State, config: Config, *, sweep: bool, refused: Iterable[Finding] = ()
) -> Plan:
    snapshot = Snapshot(config, fleet.database, live, state)
    return as_lists(planner.plan_fleet(snapshot, fleet, live, list(refused)), sweep=sweep)


def gather(config: Config, read_state: Callable[[], State], *, sweep: bool) -> tuple[Plan, State]:
    plan = planner.plan_for(read(config, read_state))
    refuse_unbinding_everything(config.settings, plan.state)
    return as_lists(plan, sweep=sweep), plan.state


def observe(config: Config, *, backoff: bool = True) -> tuple[Fleet, Live]:
    snapshot = read(replace(config, settings=config.settings.model_copy(update={"topology": True})))
    assert snapshot.database is not None and snapshot.live is not None
    return fleet_on(snapshot.database, snapshot.live, None, config, backoff=backoff), snapshot.live


def wanted_now(config: Config, among: Collection[Binding] | None = None) -> set[Binding]:
    if among is not None and not among:
        return set()
    return routes_wanted(proca.read(config.database), config.settings, among)


def audit(fleet: Fleet, live: Live, config: Config) -> list[Finding]:
    return planner.plan_fleet(Snapshot(config, fleet.database, live), fleet, live).verify_findings


def sparing(self: Fleet, orgs: Collection[int], settings: Settings) -> Fleet:
    return self.with_policies(orgs, settings, self.shared.policies)
