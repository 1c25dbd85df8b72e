import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from orgpipes.cli.options import Stack, org_ids, topology_config
from orgpipes.errors import Refusal
from orgpipes.progress import say
from orgpipes.text import count, printable

if TYPE_CHECKING:
    from orgpipes.retries.archive import Archive
    from orgpipes.retries.scanner import QueueScanner
    from orgpipes.retries.selection import Selection
    from orgpipes.retries.tally import Action, Queues, ScanResult
    from orgpipes.settings.config import Config

app = typer.Typer(help="Failed and unrouted messages: see, release, park or save them.", no_args_is_help=True)

Orgs = Annotated[list[str] | None, typer.Option(metavar="ID|NAME", help="Only this org. May be repeated.")]
Origins = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="Only those that failed in this queue. May be repeated."),
]
Older = Annotated[str | None, typer.Option(metavar="AGE", help="Only those older than this, such as 7d.")]
Newer = Annotated[str | None, typer.Option(metavar="AGE", help="Only those no older than this, such as 90m.")]
Retried = Annotated[int | None, typer.Option(metavar="N", min=0, help="Only those with more than N retries.")]
Ids = Annotated[
    list[str] | None, typer.Option("--id", metavar="ID", help="Only this one from `show`. May be repeated.")
]
ActionIds = Annotated[
    list[int] | None, typer.Option(metavar="N", help="Only those of this Proca action. May be repeated.")
]
Campaigns = Annotated[
    list[str] | None, typer.Option(metavar="NAME", help="Only those of this campaign. May be repeated.")
]
Contacts = Annotated[
    list[str] | None, typer.Option(metavar="EMAIL|REF", help="Only those of this person. May be repeated.")
]
Parked = Annotated[bool, typer.Option("--parked", help="The parked messages, not the retrying ones.")]
Unrouted = Annotated[bool, typer.Option("--unrouted", help="The unrouted messages, not the retrying ones.")]
Apply = Annotated[bool, typer.Option("--apply", help="Do it, rather than only report.")]
Overdue = Annotated[
    bool,
    typer.Option(
        "--send-overdue",
        help="Read a blocked fail queue, which retries its overdue messages. --apply implies it.",
    ),
]
Format = Annotated[
    Literal["text", "json"], typer.Option(metavar="text|json", help="How to print the result.")
]

_SELECTORS = (
    "--org, --id, --action, --campaign, --contact, --queue, --older-than, --newer-than or --retried-more-than"
)


@app.command("list")
def list_(
    org: Orgs = None,
    detail: Annotated[
        bool, typer.Option("--detail", help="Read them, to count by queue and retries.")
    ] = False,
    send_overdue: Overdue = False,
    format: Format = "text",
    stack: Stack = None,
) -> None:
    """Count each org's retrying, parked and unrouted messages."""
    from orgpipes.retries import places, report
    from orgpipes.retries.dead_letters import MOST_MESSAGES_READ, count_causes_of
    from orgpipes.retries.scanner import open_scanner
    from orgpipes.retries.selection import Selection
    from orgpipes.retries.tally import tally
    from orgpipes.retries.unrouted import count_unrouted_now
    from orgpipes.topology import names

    config = topology_config(stack)
    only, org_names = org_ids(config, org), _org_names(config)
    with open_scanner(config, send_overdue) as scanner:
        unrouted = count_unrouted_now(config.amqp, scanner.live)

        def depth_of(id: int) -> report.Depth:
            retrying, parked = map(scanner.depth, names.failed_queues(id))
            dead = scanner.settled_depth(names.dead(id))
            causes = count_causes_of(config.amqp, scanner.live, id, MOST_MESSAGES_READ) if dead else {}
            return report.Depth(id, retrying, parked + dead, unrouted[id], org_names.get(id), dict(causes))

        orgs = scanner.orgs(only, also=[id for id in unrouted if id is not None])
        depths = [depth_of(id) for id in orgs]
        queues: list[tuple[int | None, str]] = []
        if detail:
            queues += [(id, queue) for id in orgs for queue in places.holding_queues(id)]
            queues.append((None, names.UNROUTED))
        result = tally(scanner, queues, Selection(time.time(), orgs=tuple(only)), "list", apply=False)
    print(report.listing(depths, result, format, unrouted[None]))
    raise typer.Exit(1 if result.unread else 0)


def _org_names(config: "Config") -> dict[int, str]:
    from orgpipes import proca

    try:
        return {org.id: org.name for org in proca.read(config.database).orgs}
    except Refusal as refusal:
        say(f"The orgs' names are left out. {refusal}")
        return {}


@app.command()
def show(
    org: Orgs = None,
    id: Ids = None,
    action: ActionIds = None,
    queue: Origins = None,
    older_than: Older = None,
    newer_than: Newer = None,
    retried_more_than: Retried = None,
    parked: Parked = False,
    unrouted: Unrouted = False,
    limit: Annotated[int, typer.Option(metavar="N", min=1, max=10_000, help="Show this many.")] = 10,
    body: Annotated[bool, typer.Option("--body", help="With their bodies, which are personal data.")] = False,
    send_overdue: Overdue = False,
    format: Format = "text",
    stack: Stack = None,
    campaign: Campaigns = None,
    contact: Contacts = None,
) -> None:
    """Print a few retrying messages: each one's id, action, campaign and headers."""
    from orgpipes.retries import report
    from orgpipes.retries.scanner import open_scanner
    from orgpipes.retries.selection import Selection
    from orgpipes.retries.tally import pick

    selection = Selection.typed(
        queue, older_than, newer_than, retried_more_than, id, action, campaign, contact
    )
    job = _Job.of(stack, org, selection, _place(parked=parked, unrouted=unrouted))
    with open_scanner(job.config, send_overdue) as scanner:
        result = pick(scanner, job.queues(scanner), job.selection, limit)
        result = replace(result, notes=job.notes(scanner, "show"))
    _finish(report.examples(result, limit, body, format), result, apply=False)


@app.command()
def release(
    org: Orgs = None,
    queue: Origins = None,
    older_than: Older = None,
    newer_than: Newer = None,
    retried_more_than: Retried = None,
    parked: Parked = False,
    apply: Apply = False,
    send_overdue: Overdue = False,
    format: Format = "text",
    stack: Stack = None,
    id: Ids = None,
    action: ActionIds = None,
    unrouted: Unrouted = False,
    campaign: Campaigns = None,
    contact: Contacts = None,
) -> None:
    """Send messages on to their own queues now. Only reports unless given --apply."""
    from orgpipes.retries.selection import Selection

    selection = Selection.typed(
        queue, older_than, newer_than, retried_more_than, id, action, campaign, contact
    )
    job = _Job.of(stack, org, selection, _place(parked=parked, unrouted=unrouted))
    _move(job, "release", apply, send_overdue, format)


@app.command()
def park(
    org: Orgs = None,
    queue: Origins = None,
    older_than: Older = None,
    newer_than: Newer = None,
    retried_more_than: Retried = None,
    apply: Apply = False,
    send_overdue: Overdue = False,
    format: Format = "text",
    stack: Stack = None,
    id: Ids = None,
    action: ActionIds = None,
    unrouted: Unrouted = False,
    campaign: Campaigns = None,
    contact: Contacts = None,
) -> None:
    """Set retrying messages aside in org.N.parked. Only reports unless given --apply."""
    from orgpipes.retries.selection import Selection

    selection = Selection.typed(
        queue, older_than, newer_than, retried_more_than, id, action, campaign, contact
    )
    if not org and selection.takes_all:
        raise Refusal(f"Say what to park: {_SELECTORS}.")
    _move(_Job.of(stack, org, selection, _place(unrouted=unrouted)), "park", apply, send_overdue, format)


@app.command()
def save(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A new file. It will hold personal data.")],
    org: Orgs = None,
    id: Ids = None,
    action: ActionIds = None,
    queue: Origins = None,
    older_than: Older = None,
    newer_than: Newer = None,
    retried_more_than: Retried = None,
    parked: Parked = False,
    unrouted: Unrouted = False,
    everything: Annotated[
        bool,
        typer.Option("--everything", help="From work queues too. With --contact, of every org."),
    ] = False,
    apply: Apply = False,
    send_overdue: Overdue = False,
    format: Format = "text",
    stack: Stack = None,
    campaign: Campaigns = None,
    contact: Contacts = None,
) -> None:
    """Move retrying messages off the broker, into a file. Only reports unless given --apply."""
    from orgpipes.retries.archive import Archive
    from orgpipes.retries.selection import Selection

    selection = Selection.typed(
        queue, older_than, newer_than, retried_more_than, id, action, campaign, contact
    )
    if everything and not org and not contact:
        raise Refusal("--everything empties an org's queues. Say whose, with --org, or give a --contact.")
    if not org and selection.takes_all:
        raise Refusal(f"Say what to save: {_SELECTORS}.")
    job = _Job.of(stack, org, selection, _place(parked=parked, unrouted=unrouted, everything=everything))
    archive = Archive(file, job.config.settings.vhost)
    try:
        _move(job, "save", apply, send_overdue, format, archive)
    finally:
        if archive.count:
            say(printable(f"{file} holds {count(archive.count, 'message')}, which is personal data."))


@app.command()
def restore(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="Written by `retries save` or `prune --save`.")
    ],
    apply: Apply = False,
    stack: Stack = None,
) -> None:
    """Put saved messages in their orgs' parking queues. Only reports unless given --apply."""
    from orgpipes.retries import archive
    from orgpipes.retries.scanner import open_scanner

    with open_scanner(topology_config(stack)) as scanner:
        orgs = archive.restore(file, scanner, apply)
    for org, number in sorted(orgs.items()):
        print(f"Org {org}: {'parked' if apply else 'would park'} {count(number, 'message')}.")
    if apply:
        chosen = " ".join(f"--org {org}" for org in sorted(orgs))
        print(f"Once their queues are deployed, run: orgpipes retries release {chosen} --parked")
    else:
        print("Nothing was changed; add --apply to do it.")


@dataclass(frozen=True)
class _Job:
    """Which messages a command was asked about, and where to look for them."""

    config: "Config"
    selection: "Selection"
    place: str  # retrying, parked, unrouted or everything

    @classmethod
    def of(cls, stack: str | None, orgs: list[str] | None, selection: "Selection", place: str) -> "_Job":
        config = topology_config(stack)
        return cls(config, replace(selection, orgs=tuple(org_ids(config, orgs))), place)

    def queues(self, scanner: "QueueScanner") -> "Queues":
        from orgpipes.retries.places import ours, parking_queues
        from orgpipes.topology import names

        if self.place == "unrouted":
            return [(None, names.UNROUTED)]
        orgs = scanner.orgs(self.selection.orgs)
        if self.place == "parked":
            return [(org, name) for org in orgs for name in ours(scanner.live, org, parking_queues(org))]
        return [(org, names.fail(org)) for org in orgs]

    def notes(self, scanner: "QueueScanner", command: str, more_options: str = "") -> list[str]:
        from orgpipes.retries.tally import dead_letters_left, without_a_delay

        if self.place != "retrying":
            return []
        if not self.selection.takes_all:
            more_options = ""  # the command lacks the other options, so it must only report
        left = [note + more_options for note in dead_letters_left(scanner, self.selection.orgs, command)]
        orgs = self.selection.orgs
        return without_a_delay(scanner, orgs) + left


def _place(**flags: bool) -> str:
    given = [name for name, is_given in flags.items() if is_given]
    if len(given) > 1:
        raise Refusal(f"Give --{given[0]} or --{given[1]}, not both.")
    return given[0] if given else "retrying"


def _move(
    job: _Job,
    action: "Action",
    apply: bool,
    send_overdue: bool,
    format: str,
    archive: "Archive | None" = None,
) -> None:
    from orgpipes.broker.survey import survey
    from orgpipes.retries import report
    from orgpipes.retries.everything import SearchPlan, plan_search
    from orgpipes.retries.scanner import open_scanner
    from orgpipes.retries.tally import tally

    # A search for one person must not set every org's overdue messages moving unasked.
    is_fleet_search = job.place == "everything" and not job.selection.orgs
    with open_scanner(job.config, send_overdue or (apply and not is_fleet_search)) as scanner:
        if job.place == "everything":
            plan = plan_search(scanner, job.selection, lambda: survey(job.config.management))
        else:
            plan = SearchPlan(job.selection, list(job.queues(scanner)))
        result = tally(scanner, plan.queues, plan.selection, action, apply, archive)
        if action != "park":
            command = "save NEW_FILE" if action == "save" else action
            plan.notes += job.notes(scanner, command, " --apply" if apply else "")
    result = replace(result, unread=result.unread + plan.unread, notes=plan.notes)
    _finish(report.moves(result, action, apply, format), result, apply)


def _finish(text: str, result: "ScanResult", apply: bool) -> None:
    if result.groups or result.examples or not result.unmatched:
        print(text)
    if result.unmatched:
        raise Refusal(printable(result.unmatched))
    some_stayed = apply and any(group.stays for group in result.groups)
    raise typer.Exit(1 if result.unread or some_stayed else 0)
