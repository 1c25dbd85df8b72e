"""Goes through queues, and acks a message only once it is safe somewhere else."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import TypeVar

from orgpipes.audit import log_change
from orgpipes.broker.amqp import NO_QUEUE, AlarmError, AmqpConnection, AmqpError, QueueBusyError
from orgpipes.broker.message import QueuedMessage
from orgpipes.broker.survey import survey
from orgpipes.errors import Refusal
from orgpipes.progress import say
from orgpipes.retries import limits, places
from orgpipes.retries.moves import MoveCounter
from orgpipes.retries.twins import TwinMatcher, may_be_twin
from orgpipes.settings.stack import AmqpSettings, Config
from orgpipes.text import count, some
from orgpipes.topology import names
from orgpipes.topology.live import Live, LiveQueue
from orgpipes.topology.policies import catches_unrouted
from orgpipes.topology.values import pairs

BUSY_SECONDS = 3  # how long to wait for another reader, such as `orgpipes watch`, to finish
PROGRESS_SECONDS = 5
REPLICA_LAG_SECONDS = 10
NO_ORG = "not from an org's exchange"  # why a message in orgpipes.unrouted was not moved

_CLASSIC: dict[str, object] = {"x-queue-type": "classic"}
_QUORUM = {"x-queue-type": "quorum", "x-delivery-limit": 1_000_000_000}  # RabbitMQ 3.13 has no "unlimited"

# Takes a batch, and returns the messages of it that are now safe elsewhere.
Handler = Callable[[list[QueuedMessage]], Sequence[QueuedMessage]]
Key = TypeVar("Key")


class QueueScanner:
    """Publishes and counts on `connection`. Each scan reads on a second one, whose closing puts back."""

    def __init__(
        self, settings: AmqpSettings, live: Live, connection: AmqpConnection, send_overdue: bool
    ) -> None:
        self.settings, self.live, self.connection = settings, live, connection
        self._send_overdue = send_overdue
        self._orgs_with_parking: set[int] = set()
        self._has_route = cache(partial(limits.has_route, live))
        self._has_no_retry_loop = cache(partial(limits.has_no_retry_loop, live))
        self._knows_of_no_alarm = False
        owners = {org for org in map(names.org_of, live.queues) if org is not None}
        self._interrupted_orgs = {org for org in owners if names.overdue(org) in live.queues}

    def orgs(self, only: Sequence[int] | None, also: Collection[int] = ()) -> list[int]:
        """List the orgs that have a fail or parking queue or are in `also`; of those, `only` if given."""
        found = {*places.orgs_in(self.live.queues), *also}
        if unknown := set(only or ()) - found:
            raise Refusal(
                f"The vhost {self.settings.vhost!r} has no queue {names.fail(min(unknown))}. "
                "Check the org's id and the stack."
            )
        for org in sorted(self._interrupted_orgs.intersection(only or found)):
            say(f"{names.overdue(org)} is left from a run that did not finish. The next read parks it all.")
        return sorted(set(only or found))

    def depth(self, queue: str) -> int:
        return self.connection.count(queue)[0] if queue in self.live.queues else 0

    def settled_depth(self, queue: str) -> int:
        """Count a queue that a reader may be holding, or still putting back, such as the watcher's."""
        if queue not in self.live.queues:
            return 0
        try:
            return depth_when_unread(self.connection, queue)
        except QueueBusyError:
            return max(self.depth(queue), self.live.queues[queue].messages or 0)

    def refuse_under_alarm(self) -> None:
        """Stop before anything is taken: a blocked publish may still arrive later, and double a message."""
        if self.live.alarms:
            raise AlarmError(", ".join(self.live.alarms))
        if not self._knows_of_no_alarm:
            self.connection.refuse_if_blocked()  # not every user may see alarms in the management API
            self._knows_of_no_alarm = True

    def scan(
        self,
        org: int | None,
        queue: str,
        handle: Handler,
        action: str = "",
        first: int | None = None,
        *,
        selected: Callable[[QueuedMessage], bool] = lambda _: True,
        with_twins: bool = False,
    ) -> None:
        """Show `handle` each message once, and ack those that it returns. The rest keep their places.

        `action` names the change in the audit log. With `first`, only that many are read, as one batch.
        `handle` sees only the `selected` messages. It sees no twin (see twins.py) unless `with_twins`,
        and must then leave each where it is. Otherwise a scan with an `action` drops the selected twins.
        """
        self.refuse_under_alarm()
        if org is not None and org in self._interrupted_orgs:
            self._interrupted_orgs.remove(org)
            self._recover_overdue_queue(org)
        if queue not in self.live.queues:
            return
        if self.live.queues[queue].type == "stream":
            raise QueueBusyError(f"{queue} is a stream, from which no message can be taken.")
        depth = self._depth_when_unread(queue)
        if org is not None and queue == names.fail(org) and depth > 1:
            self._check_blocked(org)
        if not depth:
            return
        # Nothing catches what a queue of no org gives up on, such as system.deliver on a quorum vhost.
        if (
            names.org_of(queue) is None
            and queue != names.UNROUTED
            and not limits.is_harmless_to_read(self.live, queue)
        ):
            raise QueueBusyError(
                f"{queue} has a delivery limit, against which each read counts. "
                "Lift that limit with a policy, and run again."
            )
        with (
            MoveCounter(queue, action) as moves,
            TwinMatcher(self.settings, self.live, self._read_new) as matcher,
            AmqpConnection(self.settings, heartbeat=True) as reader,
        ):
            limit = limits.delivery_limit(self.live, queue)
            most_put_back = 0
            for batch in self._batches(reader, queue, depth, first):
                twins, own = ([], batch) if with_twins else matcher.sort_out_twins(batch)
                chosen = [m for m in own if selected(m) and (not action or matcher.hold_twin_of(m))]
                moves.begin(chosen)
                moved = handle(chosen)
                moves.end(moved)
                matcher.ack(reader, moved, [twin for twin in twins if action and selected(twin)])
                if limit is not None:
                    tags = {message.tag for message in moved}
                    staying = [message for message in own if message.tag not in tags]
                    if with_twins:
                        staying = [message for message in staying if not may_be_twin(message, self.live)]
                    most_put_back = max(most_put_back, self._park_near_limit(reader, matcher, staying, limit))
            reader.count(queue)  # the reply proves that the broker has the acks
        if limit and most_put_back >= limit // 2:
            say(
                f"{queue} is a quorum queue that gives up on a message after {limit} reads, and some have "
                f"had {most_put_back + 1}. Shortly before that, a read parks them. Release or park them."
            )
        for other, reason in matcher.unreadable.items():
            raise QueueBusyError(f"{queue} has dead letters that may also be in {other}, and {reason}")

    def can_release(self, message: QueuedMessage) -> bool:
        """Say whether its own route exists. `mandatory` cannot: an alternate exchange satisfies that too."""
        return self._exchange_for(message) is not None

    def _exchange_for(self, message: QueuedMessage) -> str | None:
        org, origin = message.org, message.origin
        if org is None:
            return None
        if exchange := message.confirm_exchange:
            return exchange if self._has_route(exchange, origin) else None
        if limits.can_return(self.live, org, origin):
            return names.retry(org)
        if message.queue in places.parking_queues(org) and self._has_no_retry_loop(org, origin):
            return ""  # the default exchange, which routes by the queue's name
        return None

    def release(self, org: int, messages: Sequence[QueuedMessage]) -> list[str]:
        """Send each on to its own queue. Return, for each, "" or why it was not sent."""
        answers = [NO_QUEUE] * len(messages)
        for exchange, indexes in _indexes_by(map(self._exchange_for, messages)).items():
            sent = self.connection.publish(exchange, [messages[i] for i in indexes], reset_retries=True)
            for index, answer in zip(indexes, sent, strict=True):
                answers[index] = answer
        return answers

    def park(self, org: int, messages: Sequence[QueuedMessage]) -> list[str]:
        """Send each to the org's parking queue. Return, for each, "" or why it was not sent."""
        self.refuse_under_alarm()
        if org not in self._orgs_with_parking:
            self.check_parking(org)
            self._declare_parking(names.parked(org))
            self._orgs_with_parking.add(org)
        return self.connection.publish(names.parked(org), messages)

    def park_each(self, messages: Sequence[QueuedMessage]) -> list[QueuedMessage]:
        """Park each with its own org, and return those that the broker confirmed."""
        return [m for m, stays in zip(messages, self.try_to_park(messages), strict=True) if not stays]

    def try_to_park(self, messages: Sequence[QueuedMessage]) -> list[str]:
        """Park each with its own org. Return, for each, "" or why it was not parked."""
        answers = [NO_ORG] * len(messages)
        for org, indexes in _indexes_by(message.org for message in messages).items():
            for index, answer in zip(indexes, self.park(org, [messages[i] for i in indexes]), strict=True):
                answers[index] = answer
        return answers

    def check_parking(self, org: int) -> None:
        name = names.parked(org)
        if setting := limits.discards(self.live, name):
            raise Refusal(
                f"{name} would discard parked messages: it gets {setting}. "
                r"Lift that, for instance with a stronger policy on ^org\.[0-9]+\.parked$, and run again."
            )

    def _declare_parking(self, name: str) -> None:
        if name not in self.live.queues:
            arguments = _QUORUM if self.live.default_queue_type == "quorum" else _CLASSIC
            self.connection.ask("queue_declare", name, durable=True, arguments=arguments)
            made = {name: LiveQueue(pairs(arguments), type=str(arguments["x-queue-type"]))}
            self.live = replace(self.live, queues=self.live.queues | made)
        # Being auto-delete, the exchange goes when the queue does.
        self.connection.ask("exchange_declare", name, "fanout", durable=True, auto_delete=True)
        self.connection.ask("queue_bind", name, name, "")

    def _depth_when_unread(self, queue: str) -> int:
        known = self.live.queues[queue]
        is_work_queue = not queue.startswith(("org.", names.UNROUTED))
        if is_work_queue and known.consumers and self.connection.count(queue)[1]:
            # It is there to stay, and a search of every org could not wait for each.
            raise QueueBusyError(
                f"{queue} has a consumer. Stop that, and run again. "
                f"By the statistics, the queue holds {count(known.messages, 'message')}."
            )
        try:
            depth = depth_when_unread(self.connection, queue)
            # What a reader on a dead node holds is not ready, and only the statistics count it.
            if not depth and known.messages and not all(node.is_running for node in self.live.nodes):
                raise QueueBusyError(f"{queue} has messages that a reader took and has not put back.")
            return depth
        except QueueBusyError as error:
            if down := [node.name for node in self.live.nodes if not node.is_running]:
                raise QueueBusyError(
                    f"{error} RabbitMQ still counts a consumer on a node that is down: "
                    f"start {some(down)}, and run again."
                ) from None
            raise

    def _batches(
        self, reader: AmqpConnection, queue: str, depth: int, first: int | None
    ) -> Iterator[list[QueuedMessage]]:
        batches: Iterable[list[QueuedMessage]] = self._read(reader, queue, min(depth, first or depth))
        if first is not None:
            batches = [[message for batch in batches for message in batch]]
        read, told_at = 0, time.monotonic()
        for batch in filter(None, batches):
            self._refuse_if_reader_is_gone(queue)
            yield batch
            read += len(batch)
            if time.monotonic() > told_at + PROGRESS_SECONDS:
                told_at = time.monotonic()
                say(f"{queue}: read {read:,} of {depth:,}")
        if read < depth and first is None:
            say(f"{queue}: while it was read, the broker sent on {depth - read:,} whose delay had ended.")

    def _read(self, reader: AmqpConnection, queue: str, depth: int) -> Iterator[list[QueuedMessage]]:
        is_replicated = len(self.live.nodes) > 1 and self.live.queues[queue].type == "quorum"
        return reader.batches(queue, depth, REPLICA_LAG_SECONDS if is_replicated else 0)

    def _read_new(self, reader: AmqpConnection, queue: str) -> Iterator[QueuedMessage]:
        """Yield all that `reader` does not hold yet. Refuse if another consumer may hold any of it."""
        self._check_may_hold(queue)
        limit = limits.delivery_limit(self.live, queue)
        while True:
            unread = depth_when_unread(reader, queue) + len(reader.inbox)
            for batch in self._read(reader, queue, unread):
                rejected = (message for message in batch if not message.died_unrejected)
                if limit and any(limits.is_near_delivery_limit(message, limit) for message in rejected):
                    raise QueueBusyError(
                        f"{queue} has messages near its delivery limit. "
                        "To park those, first run: orgpipes retries list --detail"
                    )
                yield from batch
            if reader.count(queue)[1] <= reader.consumers:
                return

    def _refuse_if_reader_is_gone(self, queue: str) -> None:
        """Ask the broker, because the reader would learn of it only after thousands of buffered messages."""
        _, consumers = self.connection.count(queue)
        if not consumers:
            raise AmqpError(f"The connection that read {queue} was closed. No message was lost; run again.")

    def _park_near_limit(
        self, reader: AmqpConnection, matcher: TwinMatcher, staying: list[QueuedMessage], limit: int
    ) -> int:
        """Park what a quorum queue would soon give up on. Return the highest count among the rest."""
        near = [message for message in staying if limits.is_near_delivery_limit(message, limit)]
        for message in near:
            matcher.hold_twin_of(message)  # even if that fails, a doubled message is better than a lost one
        parked = self.park_each(near)
        matcher.ack(reader, parked)
        for org, number in Counter(message.org for message in parked).items():
            queue = near[0].queue
            log_change("park", org, queue, number, reason="delivery limit")
            say(f"{queue}: moved {number:,} to org.{org}.parked, as its delivery limit was near.")
        rest = (message for message in staying if not limits.is_near_delivery_limit(message, limit))
        return max((limits.times_put_back(message, limit) for message in rest), default=0)

    def _check_may_hold(self, queue: str) -> None:
        """Refuse to read a queue for the other halves of dead letters, where that could cost a message."""
        org = names.org_of(queue)
        if org is not None and queue == names.fail(org):
            if self.depth(queue) > 1:
                self._check_blocked(org)
        elif self.depth(queue) and not limits.is_harmless_to_read(self.live, queue):
            raise QueueBusyError(
                f"{queue} has a delivery limit, against which each read counts. "
                "Lift that limit, or first release or save what it holds."
            )

    def _check_blocked(self, org: int) -> None:
        """Refuse where it matters that taking a blocked queue's first message sends on the overdue ones."""
        fail, retry = names.fail(org), names.retry(org)
        if not limits.looks_blocked(self.live, fail):
            return
        blocked = f"{fail} looks blocked, and reading it would send on any overdue messages"
        if not self._send_overdue:
            raise QueueBusyError(f"{blocked}. To allow that, add --send-overdue. Or run: orgpipes deploy")
        if catches_unrouted(retry, self.live):
            if setting := limits.discards(self.live, names.UNROUTED):
                raise QueueBusyError(f"{blocked}, some perhaps to {names.UNROUTED}, which gets {setting}.")
        elif keys := self._unbound_keys[org]:
            raise QueueBusyError(
                f"{blocked}. RabbitMQ would drop those whose queue is gone, as {names.UNROUTED} does not "
                "catch them. Run orgpipes deploy with catchUnrouted on, or bind a queue of your own to "
                f"{retry} with the keys {some(sorted(keys), 20)}."
            )

    @cached_property
    def _unbound_keys(self) -> dict[int, set[str]]:
        return limits.unbound(self.live)

    def _recover_overdue_queue(self, org: int) -> None:
        """Park what org.N.overdue holds, and delete it. Runs of the first release could leave it behind."""
        name = names.overdue(org)
        if f"{name}.lock" in self.live.queues:
            raise QueueBusyError(f"another run is reading {names.fail(org)}. Wait for it to end.")
        for binding in self.live.bindings:
            if binding.destination == name:
                self.connection.ask("queue_unbind", name, binding.source, binding.key)
        self.scan(org, name, self.park_each, "park")
        if staying := self.depth(name):
            raise QueueBusyError(
                f"{name} keeps {staying:,} that {names.parked(org)} would not take: "
                "it is full, they are too large, or they bear another user's user_id."
            )
        self.connection.ask("queue_delete", name, if_empty=True, if_unused=True)
        self.live = replace(self.live, queues={n: q for n, q in self.live.queues.items() if n != name})
        say(f"{name} is deleted. What it held is in {names.parked(org)}.")


def depth_when_unread(connection: AmqpConnection, queue: str) -> int:
    """Count a queue's messages once nobody else consumes, as those that a consumer holds would be missed."""
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        depth, consumers = connection.count(queue)
        if consumers <= connection.consumers:
            return depth
        if time.monotonic() >= deadline:
            raise QueueBusyError(
                f"{queue} has a consumer, perhaps another run. Wait for it to end, or close it."
            )
        time.sleep(0.1)


def _indexes_by(keys: Iterable[Key | None]) -> dict[Key, list[int]]:
    """List the indexes at which each key occurs, leaving out None."""
    indexes = defaultdict(list)
    for index, key in enumerate(keys):
        if key is not None:
            indexes[key].append(index)
    return indexes


@contextmanager
def open_scanner(config: Config, send_overdue: bool = False) -> Iterator[QueueScanner]:
    with AmqpConnection(config.amqp) as connection:
        yield QueueScanner(config.amqp, survey(config.management), connection, send_overdue)
