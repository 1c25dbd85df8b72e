"""One run of prune: plan, save, show the queues to be idle, plan again from fresh facts, and delete."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any

from orgpipes.audit import log_change
from orgpipes.broker.amqp import PRECONDITION_FAILED, AmqpConnection, ChannelClosedError, QueueBusyError
from orgpipes.broker.management import Management
from orgpipes.broker.message import QueuedMessage
from orgpipes.checks.removal import too_many
from orgpipes.errors import Refusal
from orgpipes.planning.gather import read
from orgpipes.planning.planner import plan_for
from orgpipes.planning.steps import Plan
from orgpipes.progress import say
from orgpipes.prune import idle
from orgpipes.prune.plan import AnyBinding, BrokerObject, Verdict, plan, still_routed
from orgpipes.retries.archive import Archive
from orgpipes.retries.places import holding_queues, ours
from orgpipes.retries.scanner import QueueScanner
from orgpipes.settings.config import Config
from orgpipes.text import count, some
from orgpipes.topology.names import UNROUTED, org_of

_IN_USE = "it came into use just now"


class Facts:
    """The broker and the database at one moment. The broker is read first, so a new org is never missed."""

    def __init__(
        self, config: Config, api: Management, orgs: Collection[int], extra_queues: bool = False
    ) -> None:
        self._settings, self._orgs, self._extra_queues = config.settings, orgs, extra_queues
        fleet_plan = plan_for(read(config))
        assert fleet_plan.snapshot.live and fleet_plan.fleet  # `read` raises rather than leave either unknown
        self.live, self.fleet = fleet_plan.snapshot.live, fleet_plan.fleet
        # A plan leaves out the hand-made kinds of binding, and any of them is a reason to keep an object.
        self.bindings = _bindings(api.call("GET", "bindings", api.vhost))
        self._doubt = _doubt_about_database(fleet_plan)
        self._still_routed = still_routed(self.live, self.fleet, config.settings)

    def verdicts(self, busy: Mapping[str, str]) -> list[Verdict]:
        verdicts = plan(self.live, self.bindings, self.fleet, self._settings, busy, self._extra_queues)
        chosen = (verdict for verdict in verdicts if not self._orgs or verdict.org in self._orgs)
        return [replace(verdict, kept=self._doubt or verdict.kept) for verdict in chosen]

    def deletable_queues(self, busy: Mapping[str, str]) -> dict[str, int]:
        """Map the queues that can go, as far as is known, to their orgs."""
        return {v.name: v.org for v in self.verdicts(busy) if v.kind == "queue" and not v.kept}

    def has_left(self, org: int | None) -> bool:
        """Say whether this is one of the run's orgs, and both the database and its routes say it is gone."""
        is_chosen = org is not None and (not self._orgs or org in self._orgs)
        return is_chosen and not self._doubt and org not in self.fleet.orgs and org not in self._still_routed


def _doubt_about_database(fleet_plan: Plan) -> str:
    """Say why nothing may be deleted on this database's word, or give ""."""
    database = fleet_plan.snapshot.database
    if database and database.stale_reason:
        return f"the database is a standby that may be behind ({database.stale_reason}). Use the primary"
    return next((finding.sentence for finding in fleet_plan.findings if finding.code == "wrong-database"), "")


def prune(
    config: Config, orgs: Collection[int], archive: Archive | None, apply: bool, send_overdue: bool = False
) -> Iterator[Verdict]:
    """Yield a verdict on each retired object. With `apply`, one that is not kept has been carried out."""
    with (
        AmqpConnection(config.amqp) as connection,
        AmqpConnection(config.amqp) as listener,
        Management(config.management) as api,
    ):
        facts = Facts(config, api, orgs, extra_queues=archive is not None)
        scanner = QueueScanner(config.amqp, facts.live, connection, apply or send_overdue)
        scanner.refuse_under_alarm()
        if apply:
            _refuse_mass_removal(facts, config)
        busy = idle.with_consumers(scanner, facts.deletable_queues({}))
        if archive and not apply:
            unrouted = _UnroutedMessages(scanner, facts)
            yield from (replace(verdict, kept="") for verdict in unrouted.verdicts())
            yield from facts.verdicts(busy)
            return
        if archive:
            _save(scanner, archive, facts, facts.deletable_queues(busy))
        busy |= idle.with_messages(scanner, facts.deletable_queues(busy))
        examined = {(verdict.kind, verdict.name) for verdict in facts.verdicts(busy) if not verdict.kept}
        if candidates := facts.deletable_queues(busy):
            say(f"Watching {count(len(candidates), 'queue')} for signs of life...")
            busy |= idle.listen(scanner, api, listener, candidates)
            facts = Facts(config, api, orgs, extra_queues=archive is not None)
        unrouted = _UnroutedMessages(scanner, facts)  # after the fail queues, whose reading can add to it
        yield from unrouted.verdicts()
        stopped: dict[int, str] = {}  # once an object stays against the plan, so does the rest of its org
        for verdict in facts.verdicts(busy):
            kept = verdict.kept or unrouted.reason_to_keep(verdict) or stopped.get(verdict.org, "")
            if not kept and (verdict.kind, verdict.name) not in examined:
                kept = "it changed during this run; run again"
            if not kept and verdict.kind == "queue":
                kept = _bound_again(api, verdict.name) or idle.stop_listening(listener, verdict.name)
            if not kept and apply:
                kept = _delete(scanner, verdict, facts.bindings)
            if kept and not verdict.kept:
                stopped.setdefault(verdict.org, f"{verdict.name} is kept")
            yield replace(verdict, kept=kept)


class _UnroutedMessages:
    """What orgpipes.unrouted holds for deleted orgs and for retired queues."""

    def __init__(self, scanner: QueueScanner, facts: Facts) -> None:
        self._by_deleted_org: Counter[int] = Counter()
        self._by_origin: Counter[str] = Counter()
        self._unread = ""

        def note(batch: list[QueuedMessage]) -> list[QueuedMessage]:
            self._by_deleted_org.update(m.org for m in batch if m.org is not None and facts.has_left(m.org))
            self._by_origin.update(message.origin for message in batch)
            return []

        try:
            scanner.scan(None, UNROUTED, note)
        except QueueBusyError as error:
            self._unread = f"unrouted messages may be held for it, and {error}"

    def verdicts(self) -> Iterator[Verdict]:
        for org, number in sorted(self._by_deleted_org.items()):
            reason = f"there {'is' if number == 1 else 'are'} {number:,}; {idle.see_save(org)}"
            yield Verdict(org, "messages", f"of org {org} in {UNROUTED}", reason)

    def reason_to_keep(self, verdict: Verdict) -> str:
        if number := self._by_deleted_org[verdict.org]:
            return f"{UNROUTED} holds {count(number, 'message')} of its org; {idle.see_save(verdict.org)}"
        if number := self._by_origin[verdict.name]:
            return f"{UNROUTED} holds {count(number, 'message')} for it; {idle.see_save(verdict.org)}"
        return self._unread


def _refuse_mass_removal(facts: Facts, config: Config) -> None:
    leaving = {verdict.org for verdict in facts.verdicts({}) if not verdict.kept} - facts.fleet.orgs.keys()
    if too_many(leaving, facts.fleet, config):
        messages: Counter[int | None] = Counter()
        for name, queue in facts.live.queues.items():
            messages[org_of(name)] += queue.messages or 0
        fullest_first = sorted(leaving, key=lambda org: (-messages[org], org))
        raise Refusal(
            f"This would delete the objects of {len(leaving):,} orgs that are not in the database "
            f"({some(fullest_first)}). A stale restore or the wrong database looks like this. "
            f"If it is meant, run once with ORGPIPES_ALLOW_REMOVAL={len(leaving)}"
        )


def _save(scanner: QueueScanner, archive: Archive, facts: Facts, queues: Mapping[str, int]) -> None:
    """Save the fail queue first, as reading it can send overdue messages on to the others."""

    def is_retired(message: QueuedMessage) -> bool:
        if message.queue == UNROUTED and facts.has_left(message.org):
            return True
        return message.queue in queues or message.origin in queues

    for org in sorted(set(queues.values())):
        own = (name for name in queues if queues[name] == org)
        for name in dict.fromkeys([*ours(scanner.live, org, holding_queues(org)), *own]):
            scanner.scan(org, name, archive.save, "save", selected=is_retired)
    scanner.scan(None, UNROUTED, archive.save, "save", selected=is_retired)


def _bound_again(api: Management, queue: str) -> str:
    for binding in _bindings(api.call("GET", "queues", api.vhost, queue, "bindings")):
        if not binding.is_retry_binding:
            return f"it was just bound to {binding.source}"
    return ""


def _delete(scanner: QueueScanner, verdict: Verdict, bindings: list[AnyBinding]) -> str:
    """Delete the object unless it is in use. Return why it was not deleted, or ""."""
    name, connection = verdict.name, scanner.connection
    try:
        if verdict.kind == "exchange":
            _delete_exchange(connection, name, bindings)
        elif scanner.live.queues[name].type == "classic":
            connection.ask("queue_delete", name, if_unused=True, if_empty=True)
        elif any(connection.count(name)):  # a quorum queue refuses both conditions
            return _IN_USE
        else:
            connection.ask("queue_delete", name)
    except ChannelClosedError as error:
        if error.code != PRECONDITION_FAILED:
            raise
        return _IN_USE
    if verdict.kind == "queue":
        log_change("delete-queue", verdict.org, name, 1)
    else:
        log_change("delete-exchange", verdict.org, None, 1, exchange=name)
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
