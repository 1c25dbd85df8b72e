"""Finds what is retired, deletes it once it is shown to be idle, and lists what is left of an org."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from orgpipes.audit import log_change
from orgpipes.broker import writer
from orgpipes.broker.amqp import PRECONDITION_FAILED, AmqpConnection, ChannelClosedError, QueueBusyError
from orgpipes.broker.management import Management, any_binding
from orgpipes.broker.message import QueuedMessage, is_work_queue
from orgpipes.checks.finding import Finding
from orgpipes.checks.removal import too_many, unbind_command, unwanted
from orgpipes.checks.retry_loop import is_somebody_elses
from orgpipes.config.stack import AmqpSettings, Config
from orgpipes.errors import Refusal
from orgpipes.messages.archive import Archive
from orgpipes.messages.commands import new_file_name
from orgpipes.messages.mover import Mover
from orgpipes.messages.reader import QueueReader
from orgpipes.routes import Database, table_queues
from orgpipes.text import count, some
from orgpipes.topology import names, policies
from orgpipes.topology.fleet import Fleet, exchanges_of
from orgpipes.topology.live import Live, LiveQueue
from orgpipes.topology.ownership import queues_by_org
from orgpipes.topology.values import Binding

_IN_USE = "it came into use just now"


class BrokerObject(NamedTuple):
    kind: str  # queue, exchange or policy
    name: str


def _is_retry_binding(binding: Binding) -> bool:
    """Say whether it carries only the org's own failed messages, and so may go with its queue."""
    source, queue = binding.source, binding.destination
    if binding.to_exchange:
        return False
    if source == queue or source in names.OLD_DEAD_EXCHANGES:
        return not is_work_queue(queue)
    org = names.org_of(source)
    return org is not None and source.endswith(".retry") and queue in (binding.key, names.overdue(org))


def _is_dead_letter_binding(binding: Binding) -> bool:
    """Say whether it is our own, from an org's fail exchange, and so may go with that exchange."""
    is_from_fail_exchange = binding.to_exchange and names.is_fail_queue(binding.source)
    return is_from_fail_exchange and names.is_for_dead_letters(binding.destination)


@dataclass(frozen=True)
class Verdict:
    org: int
    kind: str
    name: str
    kept: str  # the reason; empty where it can go

    def line(self, apply: bool, save: bool) -> str:
        what = f"{'any messages' if self.kind == 'unknown' else self.kind} {self.name}"
        if self.kept:
            return f"keep {what}: {self.kept}"
        if apply:
            return f"deleted {what}"
        return f"would save and delete {what}" if save and self.kind != "exchange" else f"would delete {what}"


# For each object, the others that must be gone before it, each with the reason to show.
Needs = defaultdict[BrokerObject, dict[BrokerObject, str]]


def retired(live: Live, fleet: Fleet, named: Collection[int] = ()) -> dict[int, list[BrokerObject]]:
    """List each org's retired objects, in an order that is safe to delete them in.

    Of a deleted org that is `named`, those are all its own, whoever declared them.
    """
    by_org = queues_by_org(live)
    exchanges_by_org = defaultdict(list)
    for name in sorted(live.exchanges):
        if (org := names.org_of(name)) is not None and name.startswith("org."):
            exchanges_by_org[org].append(name)
    found = {}
    for org in sorted(set(named) or {*by_org, *exchanges_by_org}):
        wanted = {queue.name for queue in fleet.orgs[org].queues} if org in fleet.orgs else set()
        queues = [*sorted(set(table_queues(org)) - wanted), names.overdue(org)]
        exchanges = []
        if org not in fleet.orgs:
            dead = [] if is_somebody_elses(org, live) else [names.dead(org)]
            exchanges = [exchange.name for exchange in exchanges_of(org)] + dead
            if named:
                queues += (name for name in by_org[org].work if _can_be_emptied(live.queues[name]))
                queues += (name for name in by_org[org].retrying if name != names.fail(org))
                exchanges += (name for name in exchanges_by_org[org] if name != names.parked(org))
            queues += [names.parked(org), names.fail(org), *dead]
        found[org] = [BrokerObject("queue", name) for name in dict.fromkeys(queues) if name in live.queues]
        found[org] += [
            BrokerObject("exchange", name) for name in dict.fromkeys(exchanges) if name in live.exchanges
        ]
    return found


def _can_be_emptied(queue: LiveQueue) -> bool:
    return queue.type != "stream" and ("exclusive", "true") not in queue.traits


class PrunePlan:
    """Decides on each retired object, from the broker and the database at one moment."""

    def __init__(
        self, live: Live, bindings: Iterable[Binding], fleet: Fleet, config: Config, named: Collection[int]
    ) -> None:
        self._retired = retired(live, fleet, named)
        deploy = unbind_command(fleet, live, config)
        routed = {
            route: f"{route.name} is still bound. If the database is right, first run: {deploy}"
            for route in unwanted(fleet, live, config.settings)
            if isinstance(route, Binding)
        }
        self._needs = _needs(live, bindings, routed)
        # An org that has a route and is not in the database may be missing from an old copy of it.
        by_org = {names.org_of(route.source): reason for route, reason in routed.items()}
        self.still_routed = {org: reason for org, reason in by_org.items() if org not in fleet.orgs}

    def verdicts(self, busy: Mapping[str, str]) -> Iterator[Verdict]:
        """`busy` gives a reason for each queue that is not idle."""
        for org, objects in self._retired.items():
            gone: set[BrokerObject] = set()
            kept_table_queue = ""
            for current in objects:
                kept = self._first_need(current, org, gone)
                if not kept and current.kind == "queue":
                    kept = busy.get(current.name, "")
                if names.is_table_queue(current.name):
                    if kept and not kept_table_queue:
                        kept_table_queue = current.name
                elif kept_table_queue:  # its messages would have no retry loop
                    kept = f"{kept_table_queue} is kept"
                kept = self.still_routed.get(org) or kept
                yield Verdict(org, *current, kept)
                if not kept:
                    gone.add(current)

    def _first_need(self, current: BrokerObject, org: int, gone: set[BrokerObject]) -> str:
        """Give the reason why an object that stays needs this one, or ""."""
        users = self._needs[current]
        # Whoever uses either end of a retry loop needs its middle.
        middle = names.fail(org) if current.name == names.dead(org) else current.name
        if current.kind == "queue" and middle.endswith(".fail"):
            for exchange in (middle, middle.removesuffix(".fail") + ".retry"):
                users = users | self._needs[BrokerObject("exchange", exchange)]
        return next((reason for user, reason in users.items() if user not in gone and user != current), "")


def _needs(live: Live, bindings: Iterable[Binding], routed: Mapping[Binding, str]) -> Needs:
    needs: Needs = defaultdict(dict)
    for binding in bindings:
        if _is_dead_letter_binding(binding):
            continue
        source = BrokerObject("exchange", binding.source)
        destination = BrokerObject("exchange" if binding.to_exchange else "queue", binding.destination)
        needs[source][destination] = f"{binding.destination} is bound to it"
        if not _is_retry_binding(binding):
            ours = routed.get(Binding(binding.source, binding.destination, binding.key))
            needs[destination][source] = ours or f"it has a hand-made binding from {binding.source}"
    # A policy needs the exchange that it sends to, but not those that it applies to.
    settings = [(BrokerObject("queue", name), queue.traits) for name, queue in live.queues.items()]
    settings += [(BrokerObject("exchange", name), found.traits) for name, found in live.exchanges.items()]
    settings += [(BrokerObject("policy", policy.name), policy.definition) for policy in live.policies]
    for user, pairs in settings:
        for key, name in pairs:
            if key.endswith(("dead-letter-exchange", "alternate-exchange")):
                exchange, org = BrokerObject("exchange", name), names.org_of(user.name)
                needs[exchange][user] = f"the {user.kind} {user.name} sends messages through it"
                if org is not None and names.is_table_queue(user.name) and name != names.fail(org):
                    needs[user][exchange] = f"its messages may be waiting behind {name}"
    return needs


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
        of_all_orgs = (names.SYSTEM_QUEUE, names.UNROUTED)
        self._shared = [queue for queue in reader.queues_of_no_org() if orgs or queue in of_all_orgs]
        self._without_delay: set[int] = set()
        self._plan_from(facts)

    @property
    def has_changed_anything(self) -> bool:
        return bool(self._mover.sent or self._deleted)

    def leaving_orgs_over_limit(self) -> list[int]:
        """List the deleted orgs that would lose objects, if they are more than `massRemoval` allows."""
        fleet = self._facts.fleet
        leaving = {verdict.org for verdict in self._verdicts({}) if not verdict.kept} - fleet.orgs.keys()
        return sorted(leaving) if too_many(leaving, fleet, self._config) else []

    def report(self, would_save: bool) -> Iterator[Verdict]:
        """Yield the verdict that each retired object would get."""
        busy = self._in_use()
        shared = self._in_shared_queues()
        if would_save:
            yield from (v if v.kind == "unknown" else replace(v, kept="") for v in shared)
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
        self._facts = facts
        # A survey leaves out the hand-made kinds of binding, and any of them is a reason to keep an object.
        self._bindings = _bindings(self._api, "bindings", self._api.vhost)
        self._plan = PrunePlan(facts.live, self._bindings, facts.fleet, self._config, self._orgs)

    def _verdicts(self, busy: Mapping[str, str], shared: Collection[Verdict] = ()) -> list[Verdict]:
        """A deleted org's objects stay while a shared queue holds its messages, which may need them."""
        held = {v.org: f"messages {v.name} are kept" for v in shared if v.kind == "messages"}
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

    def _failed_queues(self, orgs: Iterable[int]) -> dict[str, int]:
        """Map these orgs' fail and parking queues to their orgs."""
        reader = self._reader
        by_org = {org: (*reader.queues[org].retrying, *reader.parking_queues(org)) for org in sorted(orgs)}
        return {queue: org for org, queues in by_org.items() for queue in queues}

    def _in_use(self) -> dict[str, str]:
        reasons = {queue: _why_in_use(self._reader, queue) for queue in self._deletable_queues({})}
        return {queue: why for queue, why in reasons.items() if why}

    def _with_messages(self, busy: Mapping[str, str]) -> dict[str, str]:
        """Find the queues that hold messages, or that a failed or unrouted message would return to."""
        queues, found = self._deletable_queues(busy), dict[str, str]()
        sources = self._failed_queues(queues.values())
        for place in [*sources, names.UNROUTED] if queues else ():
            origins, unread = self._reader.count_by(lambda message: message.origin, place)
            for queue, org in queues.items():
                if origins[queue]:
                    held = count(origins[queue], "message")
                    found[queue] = f"{place} holds {held} for it. {_how_to_save(org)}"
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

        unread = {}
        for queue in dict.fromkeys([*self._failed_queues(queues.values()), *queues, *self._shared]):
            try:
                self._mover.move(queue, "save", lambda batch: list(filter(is_retired, batch)), archive.save)
            except (QueueBusyError, ChannelClosedError) as error:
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
            elif any(reader.connection.count(name)) or not _delete_if_idle(reader.settings, name):
                return _IN_USE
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


def save_command(org: int) -> str:
    return f"orgpipes prune --org {org} --save {new_file_name(f'org-{org}')} --apply"


def _how_to_save(org: int) -> str:
    return f"To save them first: {save_command(org)}"


def _why_in_use(reader: QueueReader, queue: str) -> str:
    """An unacked message stops no delete, not even a conditional one."""
    if consumers := reader.connection.count(queue).consumers:
        return f"it has {count(consumers, 'consumer')}"
    return "a client holds unacked messages from it" if reader.unacked(queue) else ""


def _bound_again(api: Management, queue: str) -> str:
    for binding in _bindings(api, "queues", api.vhost, queue, "bindings"):
        if not _is_retry_binding(binding):
            return f"it was just bound to {binding.source}"
    return ""


def _delete_if_idle(settings: AmqpSettings, queue: str) -> bool:
    """Delete a quorum queue, which refuses a conditional delete. Say whether it was deleted.

    RabbitMQ counts no message and no consumer for one that takes over 250 ms to answer. So this consumes
    from it, and believes only a count that includes that consumer.
    """
    with AmqpConnection(settings) as probe:
        if any(probe.batches(queue, 1)) or probe.count(queue) != (0, 1) or probe.inbox:
            return False
        probe.ask("queue_delete", queue)
    return True


def _delete_exchange(connection: AmqpConnection, name: str, bindings: list[Binding]) -> None:
    """Delete it unless something is bound to it. Our own binding goes first, and returns if it stays."""
    ours = [(b.destination, name, b.key) for b in bindings if b.source == name and _is_dead_letter_binding(b)]
    for binding in ours:
        connection.ask("exchange_unbind", *binding)
    try:
        connection.ask("exchange_delete", name, if_unused=True)
    except ChannelClosedError:
        for binding in ours:
            connection.ask("exchange_bind", *binding)
        raise


def _bindings(api: Management, *path: str) -> list[Binding]:
    """Read a list of bindings, leaving out those of the default exchange."""
    return [any_binding(row) for row in api.call("GET", *path) if row["source"]]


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
        detail = f"{count(messages, 'message')}, {count(consumers, 'consumer')}"
        yield Leftover("queue", name, detail, messages)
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
