import json
import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from orgpipes.cli.options import OnlyOrgs, Stack, org_ids, topology_config
from orgpipes.cli.retries import Apply, Format, Overdue
from orgpipes.errors import Refusal
from orgpipes.terminal import say
from orgpipes.text import count, printable, with_stack

if TYPE_CHECKING:
    from orgpipes.config.stack import Config
    from orgpipes.messages.prune import Facts


def prune(
    org: OnlyOrgs = None,
    save: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="First move the retired queues' messages to this new file."),
    ] = None,
    apply: Apply = False,
    send_overdue: Overdue = False,
    stack: Stack = None,
) -> None:
    """Delete idle retired queues and deleted orgs' exchanges. Only reports unless given --apply."""
    from orgpipes.messages.archive import Archive, owners_of_messages
    from orgpipes.messages.prune import Prune
    from orgpipes.messages.reader import open_reader
    from orgpipes.topology.records import org_titles

    if save and not org:
        raise Refusal("--save takes messages off the broker. Say whose, with --org.")
    config = topology_config(stack)
    facts = read_facts(config)
    orgs = org_ids(config, org, facts.database)
    owners = owners_of_messages(facts.live, facts.database)
    archive = Archive(save, config.settings.vhost, owners) if save else None
    gone = kept = 0
    titled = set(facts.fleet.orgs)
    with open_reader(config, send_overdue, facts.live) as reader:
        run = Prune(config, reader, facts, orgs)
        verdicts = run.apply(archive, lambda: read_facts(config)) if apply else run.report(bool(save))
        try:
            for verdict in verdicts:
                if verdict.org not in titled:
                    titled.add(verdict.org)
                    title = org_titles([verdict.org], facts.database, facts.live.records)[verdict.org]
                    print(printable(f"{title}:"))
                print(printable(with_stack(verdict.line(apply, bool(save)))), flush=True)
                kept += bool(verdict.kept)
                gone += not verdict.kept
        except Refusal as refusal:
            if not run.has_changed_anything:
                raise
            say(f"error: {refusal}")
            raise typer.Exit(1) from None
        finally:
            if archive and archive.count:
                saved = count(archive.count, "message")
                print(printable(f"Saved {saved} to {save}. It holds personal data."))
    if not gone + kept:
        print("Nothing is retired.")
    elif apply:
        print(f"Deleted {gone:,}, kept {kept:,}.")
    elif leaving := run.leaving_orgs_over_limit():
        options = "".join(f" --org {id}" for id in orgs)
        options += f" --save {shlex.quote(str(save))}" if save else ""
        command = with_stack(f"ORGPIPES_ALLOW_REMOVAL={len(leaving)} orgpipes prune{options} --apply")
        print(
            f"Would delete {gone:,} and keep {kept:,}. {len(leaving):,} orgs are not in the database. "
            f"If that is right, run: {command}"
        )
    else:
        print(f"Would delete {gone:,} and keep {kept:,}.{' Add --apply to do it.' if gone else ''}")
    raise typer.Exit(1 if apply and kept else 0)


def read_facts(config: "Config") -> "Facts":
    from orgpipes.messages.prune import Facts
    from orgpipes.plan.gather import read
    from orgpipes.plan.planner import plan_for

    plan = plan_for(read(config))
    assert plan.snapshot.live and plan.snapshot.database and plan.fleet  # `read` raises rather than omit one
    return Facts(plan.snapshot.live, plan.snapshot.database, plan.fleet, plan.findings)


def leftovers(
    org: Annotated[str, typer.Option(metavar="ID|NAME", help="A deleted org has only its id.")],
    format: Format = "text",
    stack: Stack = None,
) -> None:
    """Show all that the broker holds for an org. Exits with 0 only when nothing is left."""
    from orgpipes.broker.survey import survey
    from orgpipes.messages.commands import new_file_name
    from orgpipes.messages.prune import find_leftovers
    from orgpipes.messages.reader import open_reader

    config = topology_config(stack)
    (id,) = org_ids(config, [org])
    live = survey(replace(config.management, has_logins=True))  # a login outlasts the stack's clientSecret
    with open_reader(config, live=live) as reader:
        found = list(find_leftovers(reader, id))
    if format == "json":
        print(json.dumps({"org": id, "leftovers": [asdict(leftover) for leftover in found]}, indent=2))
    elif not found:
        print(f"The vhost {config.settings.vhost!r} holds nothing of org {id}.")
    else:
        for leftover in found:
            print(printable(f"{leftover.kind} {leftover.name}: {leftover.detail}".removesuffix(": ")))
        prune = f"orgpipes prune --org {id} --save {new_file_name(f'org-{id}')} --apply"
        print(
            with_stack(f"{len(found):,} left. If the org is deleted, run orgpipes deploy, and then: {prune}")
        )
    raise typer.Exit(1 if found else 0)
