"""Options that several commands share."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from difflib import get_close_matches
from typing import TYPE_CHECKING, Annotated

import typer

from orgpipes import process
from orgpipes.errors import Refusal
from orgpipes.terminal import say
from orgpipes.text import remember_stack

if TYPE_CHECKING:
    from orgpipes.config.stack import Config
    from orgpipes.plan.steps import Plan
    from orgpipes.routes import Database

Stack = Annotated[
    str | None,
    typer.Option(
        "--stack", "-s", metavar="NAME", help="The stack. Default: the selected one.", callback=remember_stack
    ),
]
OnlyOrgs = Annotated[
    list[str] | None, typer.Option(metavar="ID|NAME", help="Only this org. May be repeated.")
]


def topology_config(stack: str | None) -> "Config":
    """Read the config for a command that works on the vhost, and refuse another stack's vhost."""
    from orgpipes.plan.gather import refuse_wrong_stack
    from orgpipes.stack.command import Engine

    engine = Engine(stack)
    config = _with_topology(engine.config())
    refuse_wrong_stack(config, engine)
    return config


def read_plan(stack: str | None) -> "Plan":
    """Read everything and plan, for a command that only reports. It can do without the state."""
    from orgpipes.stack.command import Engine

    process.never_collect_garbage()
    engine = Engine(stack)
    with ThreadPoolExecutor() as pool:
        config = pool.submit(engine.config)  # it waits for Pulumi, so it starts before the heavy imports
        from orgpipes.plan.gather import read, state_if_readable
        from orgpipes.plan.planner import plan_for

        state = pool.submit(state_if_readable, engine)
        snapshot = read(_with_topology(config.result()), state.result)
    if snapshot.state is None:
        say("The stack's state cannot be read, so what depends on it is not checked. See: orgpipes doctor")
    return plan_for(snapshot)


def _with_topology(config: "Config") -> "Config":
    if not config.settings.topology:
        raise Refusal("This stack has topology false, so it has no queues. Choose another with --stack.")
    return config


def reported_orgs(plan: "Plan", given: Sequence[str]) -> list[int]:
    """Turn the values of --org into ids for a report. A mistyped id must not pass as an org with no fault."""
    from orgpipes.topology.names import org_of

    database, live = plan.snapshot.database, plan.snapshot.live
    known = {finding.org for finding in plan.findings}
    known.update(org.id for org in (database.orgs if database else ()))
    known.update(map(org_of, (*live.queues, *live.exchanges) if live else ()))
    ids = org_ids(plan.snapshot.config, given, database)
    if unknown := [id for id in ids if id not in known]:
        raise Refusal(f"Neither the database nor the broker has an org {unknown[0]}. See: orgpipes show")
    return ids


def org_ids(config: "Config", given: Sequence[str] | None, database: "Database | None" = None) -> list[int]:
    """Turn the values of --org into ids. Only a name needs the database, which is read if it is not given."""
    texts = [value.strip() for value in given or ()]
    known: dict[str, int] = {}
    if not all(map(_is_id, texts)):
        from orgpipes import proca

        known = {org.name.casefold(): org.id for org in (database or proca.read(config.database)).orgs}
    for text in texts:
        if not _is_id(text) and text.casefold() not in known:
            nearest = get_close_matches(text.casefold(), known, n=1)
            hint = f"The nearest is {nearest[0]!r}. " if nearest else ""
            raise Refusal(f"No org in the database is named {text!r}. {hint}For a deleted org, give its id.")
    return [int(text) if _is_id(text) else known[text.casefold()] for text in texts]


def _is_id(text: str) -> bool:
    return re.fullmatch("[0-9]{1,19}", text) is not None
