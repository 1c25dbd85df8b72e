"""`orgpipes status`: how the fleet is, or one org. It reads what `verify` reads, and the broker's samples."""

from typing import Annotated, Literal

import typer

from orgpipes.cli.options import Stack, read_plan, reported_orgs


def status(
    org: Annotated[
        str | None, typer.Option(metavar="ID|NAME", help="This org's flags, routes, queues and rates.")
    ] = None,
    format: Annotated[Literal["text", "json"], typer.Option()] = "text",
    stack: Stack = None,
) -> None:
    """List the orgs, worst first, with their messages and findings. Read-only. Exits as verify does."""
    plan = read_plan(stack)
    from orgpipes.broker.history import with_exchange_history, with_history
    from orgpipes.broker.management import Management
    from orgpipes.broker.survey import bindings_from
    from orgpipes.report import status as report
    from orgpipes.report.findings import about, all_clear
    from orgpipes.topology.names import org_of

    fleet, live, findings = plan.fleet, plan.snapshot.live, plan.verify_findings
    assert fleet is not None and live is not None, "read_plan reads the database and the broker, or refuses"
    with Management(plan.snapshot.config.management) as api:
        if org is None:
            live = with_history(api, live, report.worth_a_trend(fleet, live, findings))
            orgs = report.worst_first(fleet, live, findings)
            print((report.fleet_as_json if format == "json" else report.fleet_as_text)(orgs, findings))
        else:
            (id,) = reported_orgs(plan, [org])
            findings = about(findings, [id])
            exchanges = [name for name in live.exchanges if org_of(name) == id]
            bindings = list(bindings_from(api, exchanges))
            live = with_history(api, live, report.queues_reached(id, live, bindings))
            live = with_exchange_history(api, live, exchanges)
            detail = report.detail_of(id, fleet, live, findings, bindings)
            print((report.org_as_json if format == "json" else report.org_as_text)(detail, findings))
    raise typer.Exit(0 if all_clear(findings) else 1)
