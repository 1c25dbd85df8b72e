"""The commands that only report: `status`, `verify`, `show` and `doctor`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from orgpipes.cli.options import OnlyOrgs, Stack, org_ids, read_plan, reported_orgs
from orgpipes.errors import Refusal
from orgpipes.terminal import say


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
            live = with_history(api, live, report.worth_a_trend(report.worst_first(fleet, live, findings)))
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
    if live.statistics_off and not any(finding.code == "statistics-off" for finding in findings):
        say(f"The broker's trends and rates are left out. {live.statistics_off}")
    raise typer.Exit(0 if all_clear(findings) else 1)


def verify(
    format: Annotated[Literal["text", "json", "markdown"], typer.Option()] = "text",
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="CODE", help="Leave out these findings.")
    ] = None,
    stack: Stack = None,
    org: OnlyOrgs = None,
) -> None:
    """Compare the wanted topology with the broker, read-only. Exits with 1 on any finding above a note."""
    from orgpipes.checks.finding import LEVELS
    from orgpipes.report import findings as report

    if unknown := set(ignore or ()) - LEVELS.keys():
        raise Refusal(f"No finding has the code {min(unknown)!r}. The codes are: {', '.join(LEVELS)}.")
    plan = read_plan(stack)
    findings = [finding for finding in plan.verify_findings if finding.code not in (ignore or ())]
    orgs = set(plan.fleet.orgs if plan.fleet else ())
    if org:
        orgs = set(reported_orgs(plan, org))
        findings = report.about(findings, orgs)
    match format:
        case "text":
            print(report.as_text(findings))
        case "markdown":
            print(report.as_markdown(findings))
        case "json":
            print(report.as_json(findings, len(orgs)))
    raise typer.Exit(0 if report.all_clear(findings) else 1)


def show(
    org: OnlyOrgs = None,
    format: Annotated[Literal["text", "json", "mermaid", "definitions"], typer.Option()] = "text",
    stack: Stack = None,
) -> None:
    """Print the wanted topology, and the flag behind each route. Needs no broker."""
    from orgpipes import proca
    from orgpipes.report import topology
    from orgpipes.stack.command import Engine
    from orgpipes.topology.fleet import fleet_for

    config = Engine(stack).config()
    settings = config.settings
    fleet = fleet_for(proca.read(config.database), settings)
    ids = org_ids(config, org, fleet.database)
    if unknown := set(ids) - fleet.orgs.keys():
        raise Refusal(f"The database has no org {min(unknown)}. `orgpipes show` lists them all.")
    render = {
        "text": topology.as_text,
        "json": topology.as_json,
        "mermaid": topology.as_mermaid,
        "definitions": topology.as_definitions,
    }[format]
    print(render(fleet.only(ids) if ids else fleet, settings.vhost))


def doctor(
    read_only: Annotated[
        bool, typer.Option("--read-only", help="Ask only for the rights that a preview or verify needs.")
    ] = False,
    stack: Stack = None,
) -> None:
    """Try everything that a deploy needs, and give each fix. Changes nothing. Exits with 1 on a fault."""
    from orgpipes.report.doctor import diagnose
    from orgpipes.stack.command import Engine

    if not Path("Pulumi.yaml").exists():
        raise Refusal("There is no Pulumi.yaml here. Go to the project's folder, or run: orgpipes init DIR")
    failed = False
    for diagnosis in diagnose(Engine(stack), read_only=read_only):
        print(diagnosis.as_text(), flush=True)
        failed |= diagnosis.status == "FAIL"
    raise typer.Exit(1 if failed else 0)
