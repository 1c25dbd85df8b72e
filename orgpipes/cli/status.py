"""`orgpipes status`: how the fleet is, or one org. It reads what `verify` reads, and the broker's samples."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from orgpipes.cli.options import Stack, read_plan, reported_orgs
from orgpipes.errors import Refusal
from orgpipes.progress import say

if TYPE_CHECKING:
    from orgpipes.broker.activity import Activity
    from orgpipes.broker.management import Management
    from orgpipes.checks.finding import Finding
    from orgpipes.topology.fleet import Fleet
    from orgpipes.topology.live import Live


def status(
    org: Annotated[
        str | None, typer.Option(metavar="ID|NAME", help="This org's flags, routes, queues and rates.")
    ] = None,
    format: Annotated[Literal["text", "json"], typer.Option()] = "text",
    stack: Stack = None,
) -> None:
    """List the orgs, worst first, with their messages and findings. Read-only. Exits as verify does."""
    plan = read_plan(stack)
    from orgpipes.broker.management import Management
    from orgpipes.report import findings as report

    fleet, live = plan.fleet, plan.snapshot.live
    assert fleet is not None and live is not None, "read_plan reads the database and the broker, or refuses"
    with Management(plan.snapshot.config.management) as api:
        if org is None:
            findings = plan.verify_findings
            print(_whole_fleet(api, fleet, live, findings, format))
        else:
            (id,) = reported_orgs(plan, [org])
            findings = report.about(plan.verify_findings, [id])
            print(_one_org(api, id, fleet, live, findings, format))
    raise typer.Exit(0 if report.all_clear(findings) else 1)


def _whole_fleet(
    api: "Management", fleet: "Fleet", live: "Live", findings: "list[Finding]", format: str
) -> str:
    from orgpipes.broker.activity import of_orgs
    from orgpipes.report import status as report

    orgs = report.worst_first(fleet, live, findings)
    activity = _if_readable(lambda: of_orgs(api, report.worth_a_trend(orgs)))
    if format == "json":
        return report.as_json([report.as_dict(org, activity) for org in orgs], findings)
    return report.as_text(orgs, activity, findings)


def _one_org(
    api: "Management", org: int, fleet: "Fleet", live: "Live", findings: "list[Finding]", format: str
) -> str:
    from orgpipes.broker.activity import bindings_from, of_one_org
    from orgpipes.report import org_detail
    from orgpipes.report.status import as_json
    from orgpipes.topology.names import org_of

    bindings = list(bindings_from(api, [name for name in live.exchanges if org_of(name) == org]))
    detail = org_detail.detail_of(org, fleet, live, findings, bindings)
    activity = _if_readable(lambda: of_one_org(api, org, detail.other_queues))
    if format == "json":
        return as_json([org_detail.as_dict(detail, activity)], findings)
    return org_detail.as_text(detail, activity, findings)


def _if_readable(read: "Callable[[], Activity]") -> "Activity":
    """The counts and the findings are worth showing without the samples."""
    from orgpipes.broker.activity import Activity

    try:
        return read()
    except Refusal as refusal:
        say(f"Trends and rates are left out. {refusal}")
        return Activity()
