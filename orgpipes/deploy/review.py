"""A plan as a reviewer reads it."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from orgpipes.checks.finding import contents
from orgpipes.planning.digest import digest_of
from orgpipes.planning.runs import FullRun, OrgsRun, RepublisherRun, Run, TopologyRun
from orgpipes.planning.steps import Add, DropPolicy, MigrateRecords, Plan
from orgpipes.report import findings
from orgpipes.text import count, markdown, printable, some
from orgpipes.topology import names
from orgpipes.topology.live import LiveQueue
from orgpipes.topology.values import Binding, Exchange, Login, Policy, Queue, describe

# A pull request comment has a size limit.
SHOWN_ORGS = 50
SHOWN_STEPS = 100


@dataclass
class _OrgRow:
    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    queue_contents: list[str] = field(default_factory=list)  # one for each removed route


def plan_as_text(plan: Plan, runs: list[Run], causes: Sequence[str] = (), steps: Sequence[str] = ()) -> str:
    """`causes` says what has changed beyond the database, and `steps` what Pulumi will do about it."""
    rows, more = _rows(plan)
    lines = []
    for title, row in rows.items():
        lines += [title, *(f"  + {route}" for route in row.added)]
        lines += [
            f"  - {route} ({queue})" for route, queue in zip(row.removed, row.queue_contents, strict=True)
        ]
    lines += [*more, *_summary(plan, runs, causes, steps)]
    ending = [findings.as_text(plan.findings_for()), f"Plan digest: {digest_of(plan)}"]
    return "\n".join([*map(printable, lines), *ending])


def plan_as_markdown(
    plan: Plan, runs: list[Run], causes: Sequence[str] = (), steps: Sequence[str] = ()
) -> str:
    rows, more = _rows(plan)
    table = ["| Org | Routes added | Routes removed | Their queues, which stay |", "|---|---|---|---|"]
    for title, row in rows.items():
        cells = ("<br>".join(map(markdown, cell)) for cell in (row.added, row.removed, row.queue_contents))
        table.append(f"| {markdown(title)} | {' | '.join(cells)} |")
    parts = [
        "### orgpipes plan",
        "\n".join(f"- {markdown(line)}" for line in _summary(plan, runs, causes, steps)),
        *(["\n".join(table)] if rows else []),
        *more,
        findings.as_markdown(plan.findings_for()),
        f"Plan digest: {digest_of(plan)}",
    ]
    return "\n\n".join(parts)


def _rows(plan: Plan) -> tuple[dict[str, _OrgRow], list[str]]:
    """Return the rows by their titles, and a line about the orgs that are left out."""
    live = plan.snapshot.live
    if plan.fleet is None or live is None:
        return {}, []
    rows: dict[int, _OrgRow] = defaultdict(_OrgRow)
    for route in _routes_added(plan):
        rows[names.org_of(route.source) or 0].added.append(route.name)
    for route in _routes_removed(plan):
        row = rows[names.org_of(route.source) or 0]
        row.removed.append(route.name)
        row.queue_contents.append(contents(live.queues.get(route.destination, LiveQueue())))
    org_names = {org.id: org.name for org in plan.fleet.database.orgs}
    # Removals first: they are what a reviewer must not miss.
    shown = sorted(rows, key=lambda org: (not rows[org].removed, org))[:SHOWN_ORGS]
    more = [f"And {count(len(rows) - SHOWN_ORGS, 'more org')}."] if len(rows) > SHOWN_ORGS else []
    return {f"org {org} ({org_names.get(org, 'deleted')})": rows[org] for org in shown}, more


def _summary(plan: Plan, runs: list[Run], causes: Sequence[str], steps: Sequence[str]) -> Iterator[str]:
    config = plan.snapshot.config
    changes = [*plan.each(Add), *plan.each(DropPolicy), *plan.each(MigrateRecords), *plan.removals()]
    if not (runs or changes):
        yield "Nothing to change."
        return
    if plan.fleet:
        yield f"On the vhost {config.settings.vhost} at {config.management.endpoint}:"
        yield from _broker_changes(plan)
    if causes:
        yield f"Beyond the database: {'; '.join(causes)}."
    if batches := [len(run.orgs) for run in runs if isinstance(run, OrgsRun)]:
        yield f"Pulumi will run for the shared objects and {count(sum(batches), 'org')}."
    if any(isinstance(run, RepublisherRun) for run in runs):
        yield "Pulumi will run for the republisher."
    if any(isinstance(run, TopologyRun | FullRun) for run in runs):
        yield "Pulumi will run for everything, as the program or its config has changed."
    yield from (f"Pulumi will {step}" for step in steps[:SHOWN_STEPS])
    if len(steps) > SHOWN_STEPS:
        yield f"And {count(len(steps) - SHOWN_STEPS, 'more step')}, which `pulumi preview` lists."


def _broker_changes(plan: Plan) -> Iterator[str]:
    yield f"{count(len(_routes_added(plan)), 'route')} to add, {len(_routes_removed(plan)):,} to remove."
    added, record = [step.value for step in plan.each(Add)], plan.record
    lists = {
        "Exchanges to create": [value.name for value in added if isinstance(value, Exchange)],
        "Queues to create": [value.name for value in added if isinstance(value, Queue)],
        "Logins to create": [login.name for login in record.new_logins],
        "Logins to delete": [value.name for value in plan.removals() if isinstance(value, Login)],
        "Passwords to rotate, which locks out the old ones": [login.name for login in record.new_passwords],
        "Objects to repair": [describe(step.value) for step in plan.each(Add) if step.is_repair],
    }
    for title, listed in lists.items():
        if listed:
            yield f"{title}: {some(listed, 10)}."
    for value in added:
        if isinstance(value, Policy):
            keys = ", ".join(f"{key}={text}" for key, text in value.definition)
            yield f"Policy {value.name} will set {keys} on {value.pattern[:80]}"
    yield from (f"Policy {step.policy.name} will go." for step in plan.each(DropPolicy))
    if plan.each(MigrateRecords):
        yield f"The exchange {names.RECORDS} will be made anew, with all its records."


def _routes_added(plan: Plan) -> list[Binding]:
    return [step.value for step in plan.each(Add) if isinstance(step.value, Binding) and step.value.is_route]


def _routes_removed(plan: Plan) -> list[Binding]:
    return [value for value in plan.removals() if isinstance(value, Binding)]
