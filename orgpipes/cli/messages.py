"""The commands that read and move messages: `retries`, `prune` and `leftovers`."""

import inspect
import json
import shlex
from collections.abc import Callable
from dataclasses import asdict, dataclass, fields, replace
from functools import partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from orgpipes.cli.options import OnlyOrgs, Stack, org_ids, topology_config
from orgpipes.errors import Refusal
from orgpipes.terminal import say
from orgpipes.text import count, printable, with_stack

if TYPE_CHECKING:
    from orgpipes.config.stack import Config
    from orgpipes.messages.commands import Action, Request
    from orgpipes.messages.prune import Facts
    from orgpipes.routes import Database

app = typer.Typer(help="Failed and unrouted messages: see, release, park or save them.", no_args_is_help=True)

Apply = Annotated[bool, typer.Option("--apply", help="Do it, rather than only report.")]
Overdue = Annotated[
    bool,
    typer.Option("--send-overdue", help="Read a blocked fail queue, which retries its overdue messages."),
]
Format = Annotated[
    Literal["text", "json"], typer.Option(metavar="text|json", help="How to print the result.")
]


def _only(what: str, metavar: str, *name: str) -> Any:
    return typer.Option(*name, metavar=metavar, help=f"Only {what}. May be repeated.")


_age = partial(typer.Option, metavar="AGE")


@dataclass(frozen=True)
class Choice:
    """The options by which show, release, park and save choose their messages."""

    org: OnlyOrgs = None
    id: Annotated[list[str] | None, _only("this one from `show`", "ID", "--id")] = None
    action: Annotated[list[int] | None, _only("those of this Proca action", "N")] = None
    campaign: Annotated[list[str] | None, _only("those of this campaign", "NAME")] = None
    contact: Annotated[list[str] | None, _only("those of this person", "EMAIL|REF")] = None
    queue: Annotated[list[str] | None, _only("those that failed in this queue", "NAME")] = None
    older_than: Annotated[str | None, _age(help="Only older ones, such as 7d.")] = None
    newer_than: Annotated[str | None, _age(help="Only newer ones, such as 90m.")] = None
    retried_more_than: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Only those with more than N retries.")
    ] = None
    parked: Annotated[bool, typer.Option("--parked", help="The parked ones, not the retrying.")] = False
    unrouted: Annotated[bool, typer.Option("--unrouted", help="The unrouted ones, not the retrying.")] = False
    in_: Annotated[list[str] | None, _only("those that are in this queue now", "QUEUE", "--in")] = None
    everything: Annotated[bool, typer.Option("--everything", help="Those in work queues too.")] = False
    send_overdue: Overdue = False
    format: Format = "text"
    stack: Stack = None

    def request(self, action: "Action") -> tuple["Config", "Request"]:
        from orgpipes.messages.commands import Request
        from orgpipes.messages.selection import Selection, parse_age, parse_contact, parse_message_id

        older, newer = parse_age(self.older_than), parse_age(self.newer_than)
        if older is not None and newer is not None and older >= newer:
            ages = f"older than {self.older_than} and newer than {self.newer_than}"
            raise Refusal(f"No message is both {ages}. Swap the two.")
        selection = Selection(
            origins=tuple(self.queue or ()),
            older_than=older,
            newer_than=newer,
            retried_more_than=self.retried_more_than,
            ids=tuple(map(parse_message_id, self.id or ())),
            action_ids=tuple(self.action or ()),
            campaigns=tuple(name.strip() for name in self.campaign or ()),
            contacts=frozenset(map(parse_contact, self.contact or ())),
        )
        places = {
            "parked": self.parked,
            "unrouted": self.unrouted,
            "everything": self.everything,
            "in": self.in_,
        }
        place, *others = [name for name, is_given in places.items() if is_given] or ["retrying"]
        if others:
            raise Refusal(f"Give --{place} or --{others[0]}, not both.")
        if self.everything and action == "release":
            raise Refusal("A release takes nothing from work queues. Leave out --everything.")
        if self.everything and not self.org and not self.contact:
            raise Refusal(
                "--everything reads an org's work queues. Say whose, with --org, or give a --contact."
            )
        if action in ("park", "save") and selection.takes_all and not self.org and not self.in_:
            raise Refusal(
                f"Say what to {action}: --org, --in, --id, --action, --campaign, --contact, --queue, "
                "--older-than, --newer-than or --retried-more-than."
            )
        config = topology_config(self.stack)
        selection = replace(selection, orgs=tuple(org_ids(config, self.org)))
        return config, Request(selection, place, tuple(self.in_ or ()))


def _with_choice(command: Callable[..., None]) -> Callable[..., None]:
    """Register a command, with the fields of Choice as options in place of its first parameter."""

    @wraps(command)
    def call(**options: Any) -> None:
        command(Choice(**{field.name: options.pop(field.name) for field in fields(Choice)}), **options)

    _, *own = inspect.signature(command).parameters.values()
    parameters = [*own, *inspect.signature(Choice).parameters.values()]
    call.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return app.command()(call)


@app.command("list")
def list_(
    org: OnlyOrgs = None,
    detail: Annotated[
        bool, typer.Option("--detail", help="Read them, to count by campaign, queue and retries.")
    ] = False,
    send_overdue: Overdue = False,
    format: Format = "text",
    stack: Stack = None,
) -> None:
    """Count each org's retrying, parked and unrouted messages."""
    from orgpipes.messages import report
    from orgpipes.messages.commands import Command, Outcome, Request, depths
    from orgpipes.messages.reader import open_reader
    from orgpipes.messages.selection import Selection
    from orgpipes.topology.records import latest_records

    config = topology_config(stack)
    only = org_ids(config, org)
    database = database_if_readable(config, "Only the broker's records name the orgs.")
    with open_reader(config, send_overdue) as reader:
        counts, unrouted_unknown = depths(reader, only)
        request = Request(Selection(orgs=tuple(only)), "failed")
        outcome = Command(reader, request, "list").run() if detail else Outcome()
    names = {id: record.name for id, record in latest_records(reader.live.records).items()}
    names |= {known.id: known.name for known in database.orgs}
    print(report.listing(counts, unrouted_unknown, names, outcome, format))
    raise typer.Exit(outcome.exit_code)


@_with_choice
def show(
    choice: Choice,
    limit: Annotated[int, typer.Option(metavar="N", min=1, max=10_000, help="Show this many.")] = 10,
    body: Annotated[bool, typer.Option("--body", help="With their bodies, which are personal data.")] = False,
) -> None:
    """Print a few retrying messages: each one's id, action, campaign and headers."""
    from orgpipes.messages import report
    from orgpipes.messages.commands import Command
    from orgpipes.messages.reader import open_reader

    config, request = choice.request("show")
    with open_reader(config, choice.send_overdue) as reader:
        outcome = Command(reader, request, "show", most_examples=limit).run()
    print(report.examples(outcome, limit, body, choice.format))
    raise typer.Exit(outcome.exit_code)


@_with_choice
def release(choice: Choice, apply: Apply = False) -> None:
    """Send messages on to their own queues now. Only reports unless given --apply."""
    _move(choice, "release", apply)


@_with_choice
def park(choice: Choice, apply: Apply = False) -> None:
    """Set retrying messages aside in org.N.parked. Only reports unless given --apply."""
    _move(choice, "park", apply)


@_with_choice
def save(
    choice: Choice,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A new file. It will hold personal data.")],
    apply: Apply = False,
) -> None:
    """Move retrying messages off the broker, into a file. Only reports unless given --apply."""
    _move(choice, "save", apply, file)


@app.command()
def restore(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="Written by `retries save` or `prune --save`.")
    ],
    apply: Apply = False,
    stack: Stack = None,
) -> None:
    """Put saved messages in their orgs' parking queues. Only reports unless given --apply."""
    from orgpipes.messages import archive, report
    from orgpipes.messages.reader import open_reader

    config = topology_config(stack)
    database = database_if_readable(config, "Only the broker's records say whom each id stands for.")
    with open_reader(config) as reader:
        owners = archive.owners_of_ids(reader.live, database)
        checked = {org: owner for org, owner in owners.items() if org not in config.allow_new_owner}
        restored = archive.restore(file, reader, checked, apply)
    print(report.restored(restored, apply))
    raise typer.Exit(1 if apply and restored.left else 0)


def database_if_readable(config: "Config", otherwise: str) -> "Database":
    from orgpipes import proca
    from orgpipes.routes import Database

    try:
        return proca.read(config.database)
    except Refusal as refusal:
        say(f"{otherwise} {refusal}")
        return Database(orgs=())


def _move(choice: Choice, action: "Action", apply: bool, file: Path | None = None) -> None:
    from orgpipes.messages import report
    from orgpipes.messages.archive import Archive, owners_of_messages
    from orgpipes.messages.commands import Command
    from orgpipes.messages.reader import open_reader

    config, request = choice.request(action)
    with open_reader(config, choice.send_overdue) as reader:
        archive = None
        if file:
            database = database_if_readable(config, "Only the broker's records say whose the messages are.")
            archive = Archive(file, config.settings.vhost, owners_of_messages(reader.live, database))
        outcome = Command(reader, request, action, apply, archive).run()
    print(report.moves(outcome, action, choice.format))
    if archive and archive.count:
        say(printable(f"{file} holds {count(archive.count, 'message')}, which is personal data."))
    raise typer.Exit(outcome.exit_code)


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
    from orgpipes.messages.prune import find_leftovers, save_command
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
        remedy = f"If the org is deleted, run orgpipes deploy, and then: {save_command(id)}"
        print(with_stack(f"{len(found):,} left. {remedy}"))
    raise typer.Exit(1 if found else 0)
