"""What `retries list`, `show`, `release`, `park` and `save` do: which queues they read, and what is left."""

import os
import shlex
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count as numbers
from typing import Literal, NamedTuple

from orgpipes.broker.amqp import ChannelClosedError, QueueBusyError
from orgpipes.broker.message import UNKNOWN, QueuedMessage, is_work_queue
from orgpipes.checks.health import delay_seconds
from orgpipes.errors import Refusal
from orgpipes.messages.archive import Archive
from orgpipes.messages.mover import OLD, Mover
from orgpipes.messages.reader import QueueReader
from orgpipes.messages.selection import Selection, UnmatchedSelectors, references_of, summarise
from orgpipes.text import count
from orgpipes.topology import names
from orgpipes.topology.policies import WITHHELD_SECONDS

MOST_CAUSES_READ = 5_000  # of one queue, by a plain `list`
ORGS_AT_ONCE = 20  # few enough that all their queues are read within a retry delay
MOST_ROUNDS = 4

Action = Literal["list", "show", "release", "park", "save"]


@dataclass(frozen=True)
class Request:
    selection: Selection
    place: str = "retrying"  # or parked, unrouted, failed (all three), everything, or "in" the `queues`
    queues: tuple[str, ...] = ()

    @property
    def options(self) -> str:
        place = "".join(f" --in {shlex.quote(queue)}" for queue in self.queues) or f" --{self.place}"
        return self.selection.options + ("" if self.place == "retrying" else place)


class Group(NamedTuple):
    """What some messages have in common."""

    org: int | None
    queue: str
    origin: str
    stays: str  # why they cannot be moved, or ""
    cause: str  # why they left their origin
    retries: int
    campaign: str | None


@dataclass
class Outcome:
    messages: Counter[Group] = field(default_factory=Counter)
    oldest_seconds: dict[Group, int] = field(default_factory=dict)
    examples: list[QueuedMessage] = field(default_factory=list)
    unread: dict[str, str] = field(default_factory=dict)  # by queue, why it was not read whole
    left: list[str] = field(default_factory=list)  # whatever else was asked for and is not done
    notes: list[str] = field(default_factory=list)
    is_applied: bool = False

    @property
    def stayed(self) -> int:
        return sum(number for group, number in self.messages.items() if group.stays)

    @property
    def exit_code(self) -> int:
        """0 only if all that was asked is done."""
        return 1 if self.unread or self.left or (self.is_applied and self.stayed) else 0


@dataclass(frozen=True)
class Depth:
    org: int
    retrying: int
    parked: int  # the dead letters too
    unrouted: int
    dead_letters: dict[str, int]  # by cause


def depths(reader: QueueReader, only: Sequence[int]) -> tuple[list[Depth], int]:
    """Count each org's failed messages, and the unrouted ones of no known org. It reads no fail queue."""
    unrouted, _ = reader.count_by(lambda message: message.org, names.UNROUTED)
    by_org = Counter({org: number for org, number in unrouted.items() if org is not None})
    found = []
    for org in _orgs(reader, only, also=by_org):
        parked = {queue: reader.depth(queue) for queue in reader.parking_queues(org)}
        causes: Counter[str] = Counter()
        if dead := parked.get(names.dead(org)):
            causes, _ = reader.count_by(lambda m: m.dead_letter_cause, names.dead(org), MOST_CAUSES_READ)
            causes += Counter({UNKNOWN: dead - causes.total()})
        retrying = sum(map(reader.depth, reader.queues[org].retrying))
        found.append(Depth(org, retrying, sum(parked.values()), by_org[org], dict(causes)))
    return found, max(reader.depth(names.UNROUTED) - by_org.total(), 0)


def _orgs(reader: QueueReader, only: Sequence[int], also: Iterable[int] = ()) -> list[int]:
    """List the orgs that have a fail or parking queue or are in `also`; of those, `only` if given."""
    found = {*(org for org, queues in reader.queues.items() if queues.retrying or queues.parked), *also}
    if unknown := set(only) - found:
        raise Refusal(
            f"The vhost {reader.settings.vhost!r} has no queue {names.fail(min(unknown))}. "
            "Check the org's id and the stack."
        )
    return sorted(set(only) or found)


def new_file_name(stem: str) -> str:
    """Name a file that does not exist yet, for a remedy that saves messages."""
    candidates = (f"{stem}.jsonl" if number == 1 else f"{stem}-{number}.jsonl" for number in numbers(1))
    return next(name for name in candidates if not os.path.lexists(name))


def _narrowed(selection: Selection, groups: Iterable[Group]) -> Selection:
    """Keep only the campaigns of these messages, since a --campaign that matches nothing is an error."""
    found = {group.campaign for group in groups}
    return replace(selection, campaigns=tuple(name for name in selection.campaigns if name in found))


class Command:
    """One run over the selected messages. Without `apply` it moves nothing."""

    def __init__(
        self,
        reader: QueueReader,
        request: Request,
        action: Action,
        apply: bool = False,
        archive: Archive | None = None,
        most_examples: int = 0,
    ) -> None:
        self._reader, self._mover, self._archive = reader, Mover(reader), archive
        self._request, self._action, self._most_examples = request, action, most_examples
        self._selection = request.selection
        if self._selection.contacts and request.place == "everything":
            # A hand-made queue is always searched, so naming one must not narrow an erasure to it.
            origins = (name for name in self._selection.origins if names.org_of(name) is not None)
            self._selection = replace(self._selection, origins=tuple(origins))
        self._unmatched = UnmatchedSelectors(self._selection, reader.live.queues)
        self._outcome = Outcome(is_applied=apply)

    def run(self) -> Outcome:
        """Raises Refusal only if nothing was changed. Any later trouble is among what is left."""
        outcome = self._outcome
        try:
            searched = None
            while searched != self._selection:  # it grows by each reference that is found
                searched = self._selection
                if self._request.place == "everything":
                    self._visit_everything()
                else:
                    self._visit_each(self._queues())
            if not outcome.unread and (error := self._unmatched.error()):
                raise Refusal(error)
            self._tell_of_other_queues()
        except Refusal as refusal:
            if not self._mover.sent:
                raise
            outcome.left.append(str(refusal))
        for reference in sorted(self._selection.contacts - self._request.selection.contacts):
            outcome.notes.append(
                f"Followed this person's reference. Add it to later runs: --contact={reference}"
            )
        return outcome

    def _queues(self) -> list[str]:
        reader, place, only = self._reader, self._request.place, self._selection.orgs
        for queue in self._request.queues:
            if queue not in reader.live.queues:
                raise Refusal(
                    f"The vhost {reader.settings.vhost!r} has no queue {queue}. See: orgpipes status"
                )
            if self._action == "release" and is_work_queue(queue):
                raise Refusal(
                    f"{queue} is a work queue, so its messages are where a release would send them."
                )
        queues = list(dict.fromkeys(self._request.queues))
        if place in ("retrying", "parked", "failed"):
            for org in _orgs(reader, only, also=only if place == "failed" else ()):
                queues += reader.queues[org].retrying if place != "parked" else ()
                queues += reader.parking_queues(org) if place != "retrying" else ()
        if place in ("unrouted", "failed") and names.UNROUTED in reader.live.queues:
            queues.append(names.UNROUTED)
        if self._action == "show":
            queues.sort(key=lambda queue: -reader.depth(queue))
        return queues

    def _visit_everything(self) -> None:
        reader = self._reader
        orgs = sorted(set(self._selection.orgs) or reader.queues)
        for start in range(0, len(orgs), ORGS_AT_ONCE):
            self._visit_retry_loops(orgs[start : start + ORGS_AT_ONCE])
        if self._action == "park":
            return
        for org in orgs:  # only now, as RabbitMQ or the watcher may have parked a message meanwhile
            reader.look_for_parking_queue(org)
            self._visit_each(sorted(reader.queues[org].parked, reverse=True))
        shared = {queue for org in orgs for queue in reader.queues[org].shared if queue in reader.owners}
        self._visit_each(sorted(queue for queue in shared if reader.owners[queue] not in orgs))
        self._visit_each(reader.queues_of_no_org())

    def _visit_retry_loops(self, orgs: list[int]) -> None:
        """Read an org's fail queues before its work queues and, if it has a consumer, after them too.

        A message that goes round could escape all three reads only by waiting out a whole delay between
        them. So where they took that long, they are repeated.
        """
        reader = self._reader
        for _ in range(MOST_ROUNDS):
            began = time.monotonic()
            consumed = set(filter(self._has_consumer, orgs))
            self._visit_each(queue for org in orgs for queue in reader.queues[org].retrying)
            reader.began = time.monotonic()
            self._visit_each(queue for org in orgs for queue in reader.queues[org].work)
            consumed.update(filter(self._has_consumer, orgs))
            self._visit_each(queue for org in sorted(consumed) for queue in reader.queues[org].retrying)
            took = time.monotonic() - began
            orgs = [org for org in sorted(consumed) if self._may_have_escaped(org, took)]
            if not orgs:
                return
        self._outcome.left += (
            f"The messages of org {org} go round faster than its queues can be read, so some may be missed. "
            f"Stop its consumers, and run again. For their names: orgpipes status --org {org}"
            for org in orgs
        )

    def _has_consumer(self, org: int) -> bool:
        queues = (queue for queue in self._reader.queues[org].work if queue not in self._outcome.unread)
        try:
            return any(self._reader.connection.count(queue).consumers for queue in queues)
        except ChannelClosedError:  # its own read names the queue
            return True

    def _may_have_escaped(self, org: int, seconds: float) -> bool:
        queues = self._reader.queues[org]
        if not self._outcome.unread.keys().isdisjoint(queues.own):
            return False  # it takes another run in any case
        delays = (delay_seconds(queue, self._reader.live) for queue in queues.retrying)
        return any(delay is not None and delay <= seconds for delay in delays)

    def _visit_each(self, queues: Iterable[str]) -> None:
        for queue in queues:
            self._visit(queue)

    def _visit(self, queue: str) -> None:
        """Read one queue. If that misses any message, the queue is named in the outcome."""
        outcome, origins = self._outcome, self._selection.origins
        if self._action == "park" and queue == names.parked(names.org_of(queue) or 0):
            return
        if origins and is_work_queue(queue) and queue not in origins:
            return
        outcome.unread.pop(queue, None)
        for group in list(outcome.messages):
            if group.queue == queue and (group.stays or not outcome.is_applied):
                del outcome.messages[group]  # an earlier read counted it, and left it there
        try:
            if self._action == "show":
                self._pick_examples(queue)
            elif outcome.is_applied:
                is_selective = not replace(self._selection, origins=()).takes_all
                if is_selective and is_work_queue(queue) and self._reader.connection.count(queue).ready:
                    self._reader.refuse_delivery_limit(queue)  # it would wear out the messages that stay
                self._mover.move(queue, self._action, self._choose, self._handle)
            else:
                with self._reader.read(queue) as reading:
                    for batch in reading:
                        self._handle(self._choose(batch))
        except QueueBusyError as error:
            outcome.unread[queue] = str(error)
        except ChannelClosedError as error:
            outcome.unread[queue] = f"{queue}: {error}"

    def _choose(self, batch: list[QueuedMessage]) -> list[QueuedMessage]:
        chosen = [message for message in batch if message in self._selection]
        self._unmatched.note(chosen)
        if contacts := self._selection.contacts:
            references = (references_of(message.body, contacts) for message in chosen)
            self._selection = replace(self._selection, contacts=contacts.union(*references))
        return chosen

    def _pick_examples(self, queue: str) -> None:
        outcome, org = self._outcome, names.org_of(queue)
        outcome.examples = [message for message in outcome.examples if message.queue != queue]
        room = self._most_examples - len(outcome.examples)
        # Where every message will do, read no more than are shown. In a fail queue, those may be twins.
        will_all_do = self._selection.takes_all and org is not None
        if org is not None and queue == names.fail(org) and self._reader.depth(names.dead(org)):
            will_all_do = False
        if will_all_do and not room:
            return
        with self._reader.read(queue, most=room if will_all_do else None) as reading:
            for batch in reading:
                outcome.examples += self._choose(batch)[: self._most_examples - len(outcome.examples)]

    def _handle(self, messages: Sequence[QueuedMessage]) -> list[str]:
        """Send the messages or, without `apply`, foresee how that would go. Count them in the outcome."""
        outcome, oldest = self._outcome, self._outcome.oldest_seconds
        answers = self._send(messages) if outcome.is_applied else self._foresee(messages)
        for message, stays in zip(messages, answers, strict=True):
            place = (message.org, message.queue, message.source)
            group = Group(*place, stays, message.cause, message.retries, summarise(message.body).campaign)
            outcome.messages[group] += 1
            if (age := message.age(self._selection.now)) is not None:
                oldest[group] = max(oldest.get(group, 0), int(age))
        return answers

    def _send(self, messages: Sequence[QueuedMessage]) -> list[str]:
        if self._archive:
            return self._archive.save(messages)
        if self._action == "park":
            return self._mover.park(messages)
        return self._mover.release(messages, unless=self._is_too_old)

    def _foresee(self, messages: Sequence[QueuedMessage]) -> list[str]:
        if self._action == "save":
            return [""] * len(messages)
        why = self._mover.why_it_would_stay
        return [OLD if self._is_too_old(message) else why(message, self._action) for message in messages]

    def _is_too_old(self, message: QueuedMessage) -> bool:
        selection = self._selection
        return self._action == "release" and not selection.asks_by_age_or_id and message.is_old(selection.now)

    def _tell_of_other_queues(self) -> None:
        """Name the messages that the request did not reach, each with the command that does."""
        outcome, reader, selection = self._outcome, self._reader, self._request.selection
        apply = " --apply" if outcome.is_applied else ""
        if old := Counter(
            {group: number for group, number in outcome.messages.items() if group.stays == OLD}
        ):
            options = replace(self._request, selection=_narrowed(selection, old)).options
            contacts = " --contact CONTACT" if selection.contacts else ""
            outcome.notes.append(
                f"Left {count(old.total(), 'message')} that {OLD}. To send those too, run: "
                f"orgpipes retries release{options}{contacts} --older-than 7d{apply}"
            )
        if self._request.place != "retrying":
            return
        if self._action == "save" and selection.contacts:
            outcome.notes.append("Only the fail queues were searched. For an erasure, add --everything.")
        if self._action in ("park", "save") and not (selection.asks_by_age_or_id or selection.contacts):
            self._tell_of_work_queues()
        if self._action == "park":
            return
        verb = f"save {new_file_name('dead-letters')}" if self._action == "save" else self._action
        manages_delays = any(names.is_our_policy(policy.name) for policy in reader.live.policies)
        for org in _orgs(reader, selection.orgs):
            fail, dead = names.fail(org), names.dead(org)
            has_no_delay = delay_seconds(fail, reader.live) in (None, WITHHELD_SECONDS)
            if manages_delays and has_no_delay and reader.depth(fail):
                outcome.notes.append(
                    f"{fail} has no retry delay, so its messages stay until they are released. "
                    f"For the reason: orgpipes status --org {org}"
                )
            if dead in reader.parking_queues(org) and (depth := reader.depth(dead)):
                outcome.notes.append(
                    f"{dead} holds {count(depth, 'message')} that RabbitMQ parked. For those, run: "
                    f"orgpipes retries {verb} --in {dead}{apply if selection.takes_all else ''}"
                )

    def _tell_of_work_queues(self) -> None:
        """A failing consumer has most of its messages in its own queue, and goes on rejecting them."""
        reader, outcome = self._reader, self._outcome
        rejecting = {(group.org, group.origin) for group in outcome.messages if group.org is not None}
        if not rejecting:  # a slow consumer's fail queue is often empty
            work = ((org, queue) for org in self._selection.orgs for queue in reader.queues[org].work)
            rejecting = {(org, queue) for org, queue in work if queue in (self._selection.origins or [queue])}
        for org, queue in sorted(rejecting):
            is_consumed = queue in reader.queues[org].work and reader.connection.count(queue).consumers
            if is_consumed and (depth := reader.depth(queue)):
                verb = f"save {new_file_name(f'org-{org}')}" if self._action == "save" else "park"
                options = replace(self._request.selection, orgs=(org,), origins=(queue,)).options
                (outcome.left if outcome.is_applied else outcome.notes).append(
                    f"{queue} has {count(depth, 'more message')}, which its consumer may reject too. "
                    f"To take those as well, run: orgpipes retries {verb}{options} --everything --apply"
                )
