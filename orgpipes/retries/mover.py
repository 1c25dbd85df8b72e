"""Moves messages. One is acked only once its copy is safe, so a run that is killed loses nothing."""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial

from orgpipes.audit import log_change
from orgpipes.broker.amqp import (
    LARGE_HEADERS,
    NO_QUEUE,
    AlarmError,
    AmqpConnection,
    AmqpError,
    QueueBusyError,
)
from orgpipes.broker.message import QueuedMessage
from orgpipes.errors import Refusal
from orgpipes.progress import say
from orgpipes.retries import rules
from orgpipes.retries.reader import TWIN_SECONDS, QueueReader, Reading
from orgpipes.retries.selection import is_old
from orgpipes.settings.stack import AmqpSettings
from orgpipes.text import count
from orgpipes.topology import names
from orgpipes.topology.live import Live, LiveQueue
from orgpipes.topology.policies import NO_DELIVERY_LIMIT
from orgpipes.topology.values import pairs

# Why a message was not moved, beside the broker's own reasons.
NO_ORG = "not from an org's exchange"
OLD = "failed over 7 days ago"

Choose = Callable[[list[QueuedMessage]], Sequence[QueuedMessage]]
# Returns, for each message, "" once its copy is safe, or why there is none.
Send = Callable[[Sequence[QueuedMessage]], list[str]]


class Mover:
    """`release` and `park` publish and wait for the broker's confirms. Give either to `move` as `send`."""

    def __init__(self, reader: QueueReader) -> None:
        self.reader = reader
        self.sent = 0  # in this run: the messages that were moved, and any that a failure left in doubt
        self._in_doubt = 0
        self._checked_orgs: set[int] = set()
        self._orgs_with_parking: set[int] = set()
        self._has_route = cache(partial(rules.has_route, reader.live))
        self._retry_exchange = cache(partial(rules.retry_exchange, reader.live))
        self._knows_of_no_alarm = False

    def move(
        self, queue: str, action: str, choose: Choose, send: Send, first: int | None = None
    ) -> Counter[str]:
        """Move the chosen messages, and leave the rest in their places. Count what `send` answered.

        `action` names the change in the audit log. With `first`, only that many are read, as one batch.
        """
        self.refuse_under_alarm()
        answered: Counter[str] = Counter()
        with self._read(queue, first) as reading, self._audit(queue, action) as moved:
            for batch in reading if first is None else _joined(reading):
                chosen = choose(batch)
                self._in_doubt = len(chosen)
                answers = send(chosen)  # publish, and wait for the confirms
                safe = [message for message, stays in zip(chosen, answers, strict=True) if not stays]
                self.sent, self._in_doubt = self.sent + len(safe), 0
                moved.update(message.org for message in safe)
                reading.ack(safe)  # last, so that a failure may double a message and cannot lose one
                answered.update(answers)
                self._park_near_limit(reading, batch, safe)
        return answered

    def release(
        self, messages: Sequence[QueuedMessage], unless: Callable[[QueuedMessage], bool] = lambda _: False
    ) -> list[str]:
        """Send each on to its own queue, `unless` it is too old for that."""
        fresh = [message for message in messages if not unless(message)]
        answers = iter(self._publish(fresh, self._way_back, NO_QUEUE, reset_retries=True))
        return [OLD if unless(message) else next(answers) for message in messages]

    def park(self, messages: Sequence[QueuedMessage]) -> list[str]:
        """Send each to its org's parking queue."""
        for org in {message.org for message in messages} - self._orgs_with_parking:
            if org is not None:
                self._declare_parking(org)
        return self._publish(messages, lambda m: None if m.org is None else names.parked(m.org), NO_ORG)

    def why_it_would_stay(self, message: QueuedMessage, action: str) -> str:
        """Foresee what `park` or `release` would answer."""
        if message.org is None:
            return NO_ORG
        if action == "park":
            self.check_parking(message.org)
        elif self._way_back(message) is None:
            return NO_QUEUE
        return "" if self.reader.connection.has_room_for(message.properties.raw) else LARGE_HEADERS

    def refuse_under_alarm(self) -> None:
        """Stop before anything is taken: a blocked publish may still arrive later, and double a message."""
        if self.reader.live.alarms:
            raise AlarmError(", ".join(self.reader.live.alarms))
        if not self._knows_of_no_alarm:
            self.reader.connection.refuse_if_blocked()  # not every user may see alarms in the management API
            self._knows_of_no_alarm = True

    def check_parking(self, org: int) -> None:
        name = names.parked(org)
        if org not in self._checked_orgs and (setting := rules.discards(self.reader.live, name)):
            raise Refusal(
                f"{name} would discard parked messages: it gets {setting}. "
                r"Lift that, for instance with a stronger policy on ^org\.[0-9]+\.parked$, and run again."
            )
        self._checked_orgs.add(org)

    def _publish(
        self,
        messages: Sequence[QueuedMessage],
        exchange_for: Callable[[QueuedMessage], str | None],
        without_exchange: str,
        reset_retries: bool = False,
    ) -> list[str]:
        indexes = defaultdict(list)
        for index, message in enumerate(messages):
            indexes[exchange_for(message)].append(index)
        answers: dict[int, str] = {}
        for exchange, own in indexes.items():
            if exchange is not None:
                sent = self.reader.connection.publish(exchange, [messages[i] for i in own], reset_retries)
                answers.update(zip(own, sent, strict=True))
        return [answers.get(index, without_exchange) for index in range(len(messages))]

    def _way_back(self, message: QueuedMessage) -> str | None:
        """Find the exchange that has its route. An alternate exchange would satisfy `mandatory` too."""
        org, origin = message.org, message.origin
        if org is None:
            return None
        if exchange := message.confirm_exchange:
            return exchange if self._has_route(exchange, origin) else None
        if exchange := self._retry_exchange(org, origin):
            return exchange
        is_parked = message.queue in (names.parked(org), names.dead(org))
        if is_parked and rules.has_no_retry_loop(self.reader.live, self.reader.queues[org], origin):
            return ""  # the default exchange, which routes by the queue's name
        return None

    def _declare_parking(self, org: int) -> None:
        self.check_parking(org)
        reader, name = self.reader, names.parked(org)
        if name not in reader.live.queues:
            arguments: dict[str, object] = {"x-queue-type": "classic"}
            if reader.live.default_queue_type == "quorum":
                arguments = {"x-queue-type": "quorum", "x-delivery-limit": NO_DELIVERY_LIMIT}
            reader.connection.ask("queue_declare", name, durable=True, arguments=arguments)
            made = LiveQueue(pairs(arguments), type=str(arguments["x-queue-type"]))
            reader.live = replace(reader.live, queues=reader.live.queues | {name: made})
        # Being auto-delete, the exchange goes when the queue does.
        reader.connection.ask("exchange_declare", name, "fanout", durable=True, auto_delete=True)
        reader.connection.ask("queue_bind", name, name, "")
        self._orgs_with_parking.add(org)

    def _read(self, queue: str, first: int | None) -> Reading:
        """Begin a read, after the steps that keep it from doubling a message."""
        reader, org = self.reader, names.org_of(queue)
        if org is not None and names.overdue(org) in reader.live.queues:
            self._unbind_overdue_queue(org)
        reading = reader.read(queue, moving=True, most=first)
        if org is not None and queue == names.dead(org) and reading.depth:
            # A twin that outlasted its copy would pass for a message of its own. Later copies are not read.
            time.sleep(TWIN_SECONDS)
            if reader.depth(names.fail(org)):
                try:
                    self.move(names.fail(org), "park", lambda _: [], self.park)
                except QueueBusyError as error:
                    raise QueueBusyError(
                        f"{queue} has dead letters that may also be retrying, and {error}"
                    ) from None
        return reading

    def _unbind_overdue_queue(self, org: int) -> None:
        """Make org.N.overdue a plain parking queue. A killed run of the first release left it bound."""
        name = names.overdue(org)
        if f"{name}.lock" in self.reader.live.queues:
            raise QueueBusyError(f"another run is reading {names.fail(org)}. Wait for it to end.")
        for binding in self.reader.live.bindings:
            if binding.destination == name:
                self.reader.connection.ask("queue_unbind", name, binding.source, binding.key)

    @contextmanager
    def _audit(self, queue: str, action: str) -> Iterator[Counter[int | None]]:
        """Log how many of each org were moved, however the read ends."""
        moved: Counter[int | None] = Counter()
        try:
            yield moved
        except AmqpError as error:
            if not moved and not self._in_doubt:
                raise
            self.sent += self._in_doubt
            # A broker that crashes can forget acks that it had taken, so no smaller bound holds.
            raise AmqpError(
                f"{error} {count(moved.total(), 'message')} had been moved from {queue}. "
                f"Up to {self.sent:,} may now exist twice."
            ) from None
        finally:
            for org, number in moved.items():
                log_change(action, org, queue, number)

    def _park_near_limit(
        self, reading: Reading, batch: list[QueuedMessage], moved: list[QueuedMessage]
    ) -> None:
        """Park those of the other messages that a quorum queue would give up on if we put them back."""
        live, queue = self.reader.live, reading.queue
        if (limit := rules.delivery_limit(live, queue)) is None:
            return
        gone = {message.tag for message in moved}
        near = [m for m in batch if m.tag not in gone and rules.is_near_delivery_limit(live, m, limit)]
        parked = [message for message, stays in zip(near, self.park(near), strict=True) if not stays]
        self.sent += len(parked)
        reading.ack(parked)
        for org, number in Counter(message.org for message in parked).items():
            log_change("park", org, queue, number, reason="delivery limit")
            say(f"{queue}: moved {number:,} to org.{org}.parked, as its delivery limit was near.")


def _joined(batches: Iterable[list[QueuedMessage]]) -> list[list[QueuedMessage]]:
    messages = [message for batch in batches for message in batch]
    return [messages] if messages else []


@dataclass(frozen=True)
class Cleared:
    parked: int
    retried: int
    problem: str  # why the queue may still be blocked, or ""


def clear_fail_queue(settings: AmqpSettings, live: Live, org: int) -> Cleared:
    """Park what failed over 7 days ago or has no queue to return to, and retry the rest now.

    A message keeps the delay that applied when it arrived, or none, and only the first in a queue can expire.
    So one rejection from before the retry policy holds up every later one.
    """
    queue, now = names.fail(org), time.time()
    with AmqpConnection(settings) as connection:
        if queue not in live.queues or connection.count(queue) == (0, 0):
            return Cleared(0, 0, "")
        mover = Mover(QueueReader(settings, live, connection, send_overdue=True))

        def is_stale(message: QueuedMessage) -> bool:
            return is_old(message, now) or mover.why_it_would_stay(message, "release") == NO_QUEUE

        parked, problem = 0, ""
        try:
            mover.move(queue, "park", lambda batch: list(filter(is_stale, batch)), mover.park)
            parked = mover.sent
            answers = mover.move(queue, "release", list, partial(mover.release, unless=is_stale))
        except QueueBusyError as error:
            return Cleared(parked, mover.sent - parked, str(error))
    if stayed := answers.total() - answers[""]:
        problem = f"{count(stayed, 'message')} cannot be moved. See: orgpipes retries release --in {queue}"
    return Cleared(parked, answers[""], problem)
