"""Saves and deletes what is retired, once it is shown to be idle, and finds what is left of an org."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from orgpipes.audit import log_change
from orgpipes.broker import writer
from orgpipes.broker.amqp import PRECONDITION_FAILED, AmqpConnection, ChannelClosedError, QueueBusyError
from orgpipes.broker.management import Management
from orgpipes.broker.message import QueuedMessage
from orgpipes.checks.finding import Finding
from orgpipes.checks.removal import too_many
from orgpipes.errors import Refusal
from orgpipes.prune.plan import AnyBinding, BrokerObject, PrunePlan, Verdict
from orgpipes.retries.archive import Archive
from orgpipes.retries.commands import new_file_name
from orgpipes.retries.mover import Mover
from orgpipes.retries.reader import QueueReader
from orgpipes.routes import Database
from orgpipes.settings.stack import Config
from orgpipes.text import count, some
from orgpipes.topology import names, policies
from orgpipes.topology.fleet import Fleet
from orgpipes.topology.live import Live

_IN_USE = "it came into use just now"


@dataclass(frozen=True)
class Facts:
    """The broker and the database at one moment. The broker is read first, so a new org is never missed."""

    live: Live
    database: Database
    fleet: Fleet
    findings: Collection[Finding]

    @property
    def doubt(self) -> str:
        """Why nothing may be deleted on this database's word, or ""."""
        if reason := self.database.stale_reason:
            return f"the database is a standby that may be behind ({reason}). Use the primary"
        return next((finding.sentence for finding in self.findings if finding.code == "wrong-database"), "")


class Prune:
    """One run, for the `orgs` or for all."""

    def __init__(self, config: Config, reader: QueueReader, facts: Facts, orgs: Collection[int]) -> None:
        assert reader.api
        self._config, self._reader, self._api, self._orgs = config, reader, reader.api, orgs
        self._mover = Mover(reader)
        self._deleted = 0
        # Only for an org that was named does a run look into other people's queues.
        self._shared = [
            queue
            for queue in reader.queues_of_no_org()
            if orgs or queue in (names.SYSTEM_QUEUE, names.UNROUTED)
        ]
        self._without_delay: set[int] = set()
        self._plan_from(facts)

    @property
    def has_changed_anything(self) -> bool:
        return bool(self._mover.sent or self._deleted)

    def leaving_orgs_over_limit(self) -> list[int]:
        """List the deleted orgs that would lose objects, if they are more than `massRemoval` allows."""
        leaving = {
            verdict.org for verdict in self._verdicts({}) if not verdict.kept
        } - self._facts.fleet.orgs.keys()
        return sorted(leaving) if too_many(leaving, self._facts.fleet, self._config) else []

    def report(self, would_save: bool) -> Iterator[Verdict]:
        """Yield the verdict that each retired object would get."""
        busy = self._in_use()
        shared = self._in_shared_queues()
        if would_save:
            yield from (
                verdict if verdict.kind == "unknown" else replace(verdict, kept="") for verdict in shared
            )
            yield from self._verdicts(busy)
        else:
            yield from shared
            yield from self._verdicts(busy | self._with_messages(busy), shared)

    def apply(self, archive: Archive | None, read_facts: Callable[[], Facts]) -> Iterator[Verdict]:
        """Yield a verdict on each retired object. One that is not kept has been carried out."""
        self._mover.refuse_under_alarm()
        if leaving := self.leaving_orgs_over_limit():
            raise Refusal(
                f"This would delete the objects of {len(leaving):,} orgs that are not in the database "
                f"({some(leaving)}). A stale restore or the wrong database looks like this. "
                f"If it is meant, run once with ORGPIPES_ALLOW_REMOVAL={len(leaving)}"
            )
        busy = self._in_use()
        if archive:
            busy |= self._save(archive, self._deletable_queues(busy))
        busy |= self._with_messages(busy)
        examined = {(verdict.kind, verdict.name) for verdict in self._verdicts(busy) if not verdict.kept}
        if examined:
            self._plan_from(read_facts())
        shared = self._in_shared_queues()  # after the fail queues, whose reading can add to them
        yield from shared
        stopped: dict[int, str] = {}  # once an object stays against the plan, so does the rest of its org
        for verdict in self._verdicts(busy, shared):
            self._reader.raise_if_stopped()
            kept = verdict.kept or stopped.get(verdict.org, "")
            if not kept and (verdict.kind, verdict.name) not in examined:
                kept = "it changed during this run; run again"
            kept = kept or self._delete(verdict)
            if kept and not verdict.kept:
                stopped.setdefault(verdict.org, f"{verdict.name} is kept")
            yield replace(verdict, kept=kept)

    def _plan_from(self, facts: Facts) -> None:
        # A survey leaves out the hand-made kinds of binding, and any of them is a reason to keep an object.
        self._facts, self._bindings = facts, _bindings(self._api.call("GET", "bindings", self._api.vhost))
        self._plan = PrunePlan(facts.live, self._bindings, facts.fleet, self._config, self._orgs)

    def _verdicts(self, busy: Mapping[str, str], shared: Collection[Verdict] = ()) -> list[Verdict]:
        """A deleted org's objects stay while a shared queue holds its messages, which may need them."""
        held = {
            verdict.org: f"messages {verdict.name} are kept"
            for verdict in shared
            if verdict.kind == "messages"
        }
        return [
            replace(verdict, kept=self._facts.doubt or verdict.kept or held.get(verdict.org, ""))
            for verdict in self._plan.verdicts(busy)
        ]

    def _deletable_queues(self, busy: Mapping[str, str]) -> dict[str, int]:
        """Map the queues that can go, as far as is known, to their orgs."""
        return {v.name: v.org for v in self._verdicts(busy) if v.kind == "queue" and not v.kept}

    def _has_left(self, org: int | None) -> bool:
        """Say whether this is one of the run's orgs, and both the database and its routes say it is gone."""
        is_chosen = org is not None and (not self._orgs or org in self._orgs)
        is_gone = org not in self._facts.fleet.orgs and org not in self._plan.still_routed
        return is_chosen and is_gone and not self._facts.doubt

    def _failed_queues(self, org: int) -> list[str]:
        """The fail queues come first, as reading one can send overdue messages on to the others."""
        return [*self._reader.queues[org].retrying, *self._reader.parking_queues(org)]

    def _in_use(self) -> dict[str, str]:
        return {
            queue: why for queue in self._deletable_queues({}) if (why := _why_in_use(self._reader, queue))
        }

    def _with_messages(self, busy: Mapping[str, str]) -> dict[str, str]:
        """Find the queues that hold messages, or that a failed or unrouted message would return to."""
        queues, found = self._deletable_queues(busy), dict[str, str]()
        sources = {place: org for org in sorted(set(queues.values())) for place in self._failed_queues(org)}
        for place in [*sources, names.UNROUTED] if queues else ():
            origins, unread = self._reader.count_by(lambda message: message.origin, place)
            for queue, org in queues.items():
                if origins[queue]:
                    found[queue] = (
                        f"{place} holds {count(origins[queue], 'message')} for it. {_how_to_save(org)}"
                    )
                elif unread and sources.get(place, org) == org:
                    found[queue] = f"messages may be held for it, and {unread}"
        for queue, org in queues.items():
            if ready := self._reader.depth(queue):
                found[queue] = f"it holds {count(ready, 'message')}. {_how_to_save(org)}"
        return found

    def _in_shared_queues(self) -> list[Verdict]:
        """Give a verdict on the messages of deleted orgs in the queues that are no org's own."""
        verdicts = []
        for queue in self._shared:
            counts, unread = self._reader.count_by(lambda message: message.org, queue)
            for org in sorted(org for org in counts if org is not None and self._has_left(org)):
                kept = f"there {'is' if counts[org] == 1 else 'are'} {counts[org]:,}. {_how_to_save(org)}"
                verdicts.append(Verdict(org, "messages", f"of org {org} in {queue}", kept))
            if unread:
                leaving = filter(self._has_left, self._orgs)
                verdicts += (Verdict(org, "unknown", f"of org {org} in {queue}", unread) for org in leaving)
        return verdicts

    def _save(self, archive: Archive, queues: Mapping[str, int]) -> dict[str, str]:
        """Save the retired queues' messages and the deleted orgs'. Give a reason for each queue not read."""

        def is_retired(message: QueuedMessage) -> bool:
            if message.queue in self._shared and self._has_left(message.org):
                return True
            org = queues.get(message.queue, queues.get(message.origin))
            return org is not None and message.org in (org, None)

        sources = [place for org in sorted(set(queues.values())) for place in self._failed_queues(org)]
        unread = {}
        for queue in dict.fromkeys([*sources, *queues, *self._shared]):
            try:
                self._mover.move(queue, "save", lambda batch: list(filter(is_retired, batch)), archive.save)
            except QueueBusyError as error:
                unread[queue] = str(error)
        return unread

    def _delete(self, verdict: Verdict) -> str:
        """Delete the object unless it is in use. Return why it was not deleted, or ""."""
        name, reader = verdict.name, self._reader
        if verdict.kind == "queue" and (why := _bound_again(self._api, name) or _why_in_use(reader, name)):
            return why
        if (verdict.kind, name) == ("queue", names.dead(verdict.org)):  # no delay may apply without it
            changed = policies.without_orgs(self._facts.live.policies, {*self._without_delay, verdict.org})
            for refused in writer.add(self._api, changed):
                return f"the org could not be taken out of the policy {refused.value.name}. {refused.reason}"
            self._without_delay.add(verdict.org)
        try:
            if verdict.kind == "exchange":
                _delete_exchange(reader.connection, name, self._bindings)
            elif reader.live.queues[name].type == "classic":
                reader.connection.ask("queue_delete", name, if_unused=True, if_empty=True)
            elif any(reader.connection.count(name)):  # a quorum queue refuses both conditions
                return _IN_USE
            else:
                reader.connection.ask("queue_delete", name)
        except ChannelClosedError as error:
            if error.code != PRECONDITION_FAILED:
                raise
            return _IN_USE
        self._deleted += 1
        if verdict.kind == "queue":
            log_change("delete-queue", verdict.org, name, 1)
        else:
            log_change("delete-exchange", verdict.org, None, 1, exchange=name)
        return ""


def _how_to_save(org: int) -> str:
    return f"To save them first: orgpipes prune --org {org} --save {new_file_name(f'org-{org}')} --apply"


def _why_in_use(reader: QueueReader, queue: str) -> str:
    """An unacked message stops no delete, not even a conditional one."""
    if consumers := reader.connection.count(queue)[1]:
        return f"it has {count(consumers, 'consumer')}"
    return "a client holds unacked messages from it" if reader.unacked(queue) else ""


def _bound_again(api: Management, queue: str) -> str:
    for binding in _bindings(api.call("GET", "queues", api.vhost, queue, "bindings")):
        if not binding.is_retry_binding:
            return f"it was just bound to {binding.source}"
    return ""


def _delete_exchange(connection: AmqpConnection, name: str, bindings: list[AnyBinding]) -> None:
    """Delete it unless something is bound to it. Our own binding goes first, and returns if it stays."""
    ours = [
        (b.destination.name, name, b.key) for b in bindings if b.source == name and b.is_dead_letter_binding
    ]
    for binding in ours:
        connection.ask("exchange_unbind", *binding)
    try:
        connection.ask("exchange_delete", name, if_unused=True)
    except ChannelClosedError:
        for binding in ours:
            connection.ask("exchange_bind", *binding)
        raise


def _bindings(rows: list[dict[str, Any]]) -> list[AnyBinding]:
    """Convert the management API's rows, leaving out those of the default exchange."""
    return [
        AnyBinding(
            row["source"], BrokerObject(row["destination_type"], row["destination"]), row["routing_key"]
        )
        for row in rows
        if row["source"]
    ]


@dataclass(frozen=True)
class Leftover:
    kind: str  # queue, exchange, messages, login, or unknown for what could not be looked at
    name: str
    detail: str = ""
    messages: int = 0


def find_leftovers(reader: QueueReader, org: int) -> Iterator[Leftover]:
    """Find all that the broker holds for one org. It changes nothing, and needs no database."""
    live, queues = reader.live, reader.queues[org]
    for name in sorted(queues.own):
        messages, consumers = reader.total(name), live.queues[name].consumers
        with suppress(ChannelClosedError):  # the AMQP user may have no rights to a hand-made queue
            ready, consumers = reader.connection.count(name)
            messages = max(ready, messages) if consumers or reader.unacked(name) else ready
        yield Leftover(
            "queue", name, f"{count(messages, 'message')}, {count(consumers, 'consumer')}", messages
        )
    for name in sorted({*queues.shared, *reader.queues_of_no_org()}):
        counts, unread = reader.count_by(lambda message: message.org, name)
        if counts[org]:
            yield Leftover("messages", name, f"{counts[org]:,} of this org", counts[org])
        if unread:
            yield Leftover("unknown", name, unread)
    yield from (Leftover("exchange", name) for name in sorted(live.exchanges) if names.org_of(name) == org)
    if live.users_hidden:
        yield Leftover("unknown", "logins", "only an administrator may list them; run again as one")
    for name in sorted(live.users):
        if names.org_of_login(reader.settings.vhost, name) == org:
            yield Leftover("login", name)
