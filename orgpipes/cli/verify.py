from typing import Annotated, Literal

import typer

from orgpipes.cli.options import OnlyOrgs, Stack, read_plan, reported_orgs
from orgpipes.errors import Refusal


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
            print(report.as_coloured_text(findings))
        case "markdown":
            print(report.as_markdown(findings))
        case "json":
            print(report.as_json(findings, len(orgs)))
    raise typer.Exit(0 if report.all_clear(findings) else 1)
