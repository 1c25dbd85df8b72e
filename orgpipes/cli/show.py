from typing import Annotated, Literal

import typer

from orgpipes.cli.options import OnlyOrgs, Stack, org_ids
from orgpipes.errors import Refusal


def show(
    org: OnlyOrgs = None,
    format: Annotated[Literal["text", "json", "mermaid", "definitions"], typer.Option()] = "text",
    stack: Stack = None,
) -> None:
    """Print the wanted topology, and the flag behind each route. Needs no broker."""
    from orgpipes import proca
    from orgpipes.engine.command import Engine
    from orgpipes.report import topology
    from orgpipes.topology.fleet import fleet_for

    config = Engine(stack).config()
    settings = config.settings
    fleet = fleet_for(proca.read(settings.database), settings)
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
