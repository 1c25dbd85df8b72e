"""Lists, shows or moves the selected messages, and counts what became of them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from orgpipes.broker.amqp import LARGE_HEADERS, NO_QUEUE, ChannelClosedError, QueueBusyError
from orgpipes.broker.message import QueuedMessage
from orgpipes.retries import limits, places
from orgpipes.retries.archive import Archive
from orgpipes.retries.scanner import NO_ORG, QueueScanner
from orgpipes.retries.selection import Selection, UnmatchedSelectors
from orgpipes.text import count
from orgpipes.topology import names
from orgpipes.topology.delays import WITHHELD_SECONDS
from orgpipes.topology.live import LiveQueue

Action = Literal["list", "release", "park", "save"]
Queues = Iterable[tuple[int | None, str]]  # each with its org; orgpipes.unrouted has none


@dataclass
class Group:
    org: int | None
    queue: str
    origin: str
    stays: str  # why these cannot be moved
    retries: int
    messages: int = 0
    oldest_seconds: int | None = None
    cause: str = ""  # why they left their origin


@dataclass(frozen=True)
class ScanResult:
    groups: list[Group]
    unread: list[str]  # a reason for each queue that was passed over
    unmatched: str = ""  # about a selector that named nothing
    examples: list[QueuedMessage] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # about messages in queues that were not asked for


def tally(
    scanner: QueueScanner,
    queues: Queues,
    selection: Selection,
    action: Action,
    apply: bool,
    archive: Archive | None = None,
) -> ScanResult:
    """Count the selected messages in groups, and with `apply` move them. "save" needs the `archive`."""
    groups: dict[tuple[int | None, str, str, str, str, int], Group] = {}
    unmatched = UnmatchedSelectors(selection, scanner.live.queues)

    def move(org: int | None, messages: list[QueuedMessage]) -> Sequence[str]:
        """Return, for each, "" or why it stays."""
        if action == "save" and (org is not None or selection.contacts):  # an erasure must leave none
            if apply and archive:
                archive.save(messages)
            return [""] * len(messages)
        if org is None:
            return [NO_ORG] * len(messages)
        if action == "park":
            scanner.check_parking(org)
        if apply:
            return scanner.park(org, messages) if action == "park" else scanner.release(org, messages)
        return [foresee(message) for message in messages]

    def foresee(message: QueuedMessage) -> str:
        if action != "park" and not scanner.can_release(message):
            return NO_QUEUE
        return "" if scanner.connection.has_room_for(message.properties.raw) else LARGE_HEADERS

    def add(message: QueuedMessage, stays: str) -> None:
        alike = (message.org, message.queue, source_of(message), stays)
        cause, retries = message.cause, message.retries
        group = groups.setdefault((*alike, cause, retries), Group(*alike, retries, cause=cause))
        group.messages += 1
        if (age := selection.age(message)) is not None:
            group.oldest_seconds = max(group.oldest_seconds or 0, int(age))

    def handle(batch: list[QueuedMessage]) -> list[QueuedMessage]:
        by_org, moved = defaultdict(list), []
        for message in batch:
            by_org[message.org].append(message)
        for org, selected in by_org.items():
            unmatched.note(selected)
            for message, stays in zip(selected, move(org, selected), strict=True):
                add(message, stays)
                if apply and not stays:
                    moved.append(message)
        return moved

    unread = []
    for org, queue in queues:
        try:
            scanner.scan(org, queue, handle, action if apply else "", selected=selection.__contains__)
        except QueueBusyError as error:
            unread.append(str(error))
        except ChannelClosedError as error:
            if not selection.contacts:  # a search for a person goes on, and names all that it missed
                raise
            unread.append(f"{queue}: {error}")
    in_order = sorted(groups, key=lambda key: (key[0] or 0, *key[1:]))
    return ScanResult([groups[key] for key in in_order], unread, "" if unread else unmatched.error())


def pick(scanner: QueueScanner, queues: Queues, selection: Selection, most: int) -> ScanResult:
    """Collect the first selected messages as examples, from the deepest queue on, and move none."""
    examples: list[QueuedMessage] = []
    unmatched = UnmatchedSelectors(selection, scanner.live.queues)

    def handle(batch: list[QueuedMessage]) -> list[QueuedMessage]:
        selected = [message for message in batch if message in selection]
        unmatched.note(selected)
        examples.extend(selected[: most - len(examples)])
        return []

    unread = []
    for org, queue in sorted(queues, key=lambda place: -scanner.depth(place[1])):
        # Where every message will do, read no more than are shown.
        first = most - len(examples) if selection.takes_all and org is not None else None
        if first == 0:
            break
        if org is not None and queue == names.fail(org) and scanner.settled_depth(names.dead(org)):
            first = None  # the first ones may be twins, which are not shown
        try:
            scanner.scan(org, queue, handle, first=first)
        except QueueBusyError as error:
            unread.append(str(error))
    return ScanResult([], unread, "" if unread else unmatched.error(), examples)


def source_of(message: QueuedMessage) -> str:
    """Name the queue that it failed in or, for an unrouted confirmation, its exchange."""
    return message.confirm_exchange or str(message.origin)


def every_queue_of(scanner: QueueScanner, org: int) -> list[str]:
    """List the org's queues. The fail queue comes first, as reading it can send messages on to the others."""
    own = sorted(name for name in scanner.live.queues if names.org_of(name) == org)
    others = (name for name in own if not name.startswith(names.overdue(org)))  # any scan parks its messages
    in_order = dict.fromkeys([*names.failed_queues(org), *others])
    return sorted(in_order, key=lambda name: name == names.dead(org))  # last, as the others can add to it


def without_a_delay(scanner: QueueScanner, orgs: Sequence[int]) -> list[str]:
    """Name the chosen orgs' fail queues from which nothing returns by itself."""
    live = scanner.live
    return [
        f"{names.fail(org)} has no retry delay, so its messages stay until they are released. "
        f"For the reason: orgpipes status --org {org}"
        for org in sorted(orgs)
        if any(policy.name == names.DEFAULT_POLICY for policy in live.policies)
        and live.queues.get(names.fail(org), LiveQueue()).messages
        and limits.delay_seconds(live, names.fail(org)) in (None, WITHHELD_SECONDS)
    ]


def dead_letters_left(scanner: QueueScanner, only: Sequence[int], command: str) -> list[str]:
    """Tell what a command on the retrying messages does not reach, and give the one that does."""
    orgs = only or places.orgs_in(scanner.live.queues)
    depths = {org: depth for org in orgs if (depth := scanner.settled_depth(names.dead(org)))}
    return [
        f"{names.dead(org)} holds {count(depths[org], 'message')} that RabbitMQ parked. "
        f"For those, run: orgpipes retries {command} --org {org} --parked"
        for org in sorted(depths, key=lambda org: -depths[org])
    ]
