"""Moves messages. One is acked only once its copy is safe, so a run that is killed loses nothing."""

import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, partial

from orgpipes.audit import log_change
from orgpipes.broker import amqp
from orgpipes.broker.amqp import AlarmError, AmqpConnection, AmqpError, ChannelClosedError, QueueBusyError
from orgpipes.broker.message import QueuedMessage
from orgpipes.config.stack import AmqpSettings
from orgpipes.errors import Refusal
from orgpipes.messages import rules
from orgpipes.messages.reader import TWIN_SECONDS, QueueReader, Reading
from orgpipes.terminal import say
from orgpipes.text import count
from orgpipes.topology import names
from orgpipes.topology.live import Live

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
        self.moved: Counter[str] = Counter()  # in this run, by action
        self._published = 0  # and not refused
        self._declare_parking_once = cache(self._declare_parking)
        self._discards = cache(partial(rules.discards, reader.live))
        self._has_route = cache(partial(rules.has_route, reader.live))
        self._retry_exchange = cache(partial(rules.retry_exchange, reader.live))
        self._has_asked_for_alarms = False

    @property
    def sent(self) -> int:
        """How many messages this run has moved, or may have copied before it failed."""
        return max(self.moved.total(), self._published)

    def move(
        self, queue: str, action: str, choose: Choose, send: Send, first: int | None = None
    ) -> Counter[str]:
        """Move the chosen messages, and leave the rest in their places. Count what `send` answered.

        `action` names the change in the audit log. With `first`, only that many are read, as one batch.
        """
        self.refuse_under_alarm()
        if first is None and self.reader.looks_blocked(queue):
            self.take_overdue(queue, action, choose, send)
        answered: Counter[str] = Counter()
        with self._read(queue, first) as reading, self._audit(queue, action) as moved:
            for batch in reading if first is None else _joined(reading):
                chosen = choose(batch)
                answers = send(chosen)  # publish, and wait for the confirms
                safe = [message for message, stays in zip(chosen, answers, strict=True) if not stays]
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
        answers = iter(self._publish(fresh, self._way_back, amqp.NO_QUEUE, reset_retries=True))
        return [OLD if unless(message) else next(answers) for message in messages]

    def park(self, messages: Sequence[QueuedMessage]) -> list[str]:
        """Send each to its org's parking queue."""
        for org in {message.org for message in messages if message.org is not None}:
            self._declare_parking_once(org)
        return self._publish(messages, lambda m: None if m.org is None else names.parked(m.org), NO_ORG)

    def take_overdue(self, queue: str, action: str, choose: Choose, send: Send) -> None:
        """Move the chosen of a blocked fail queue's overdue messages, park the old and retry the rest.

        Taking the queue's first message makes RabbitMQ send on all that are overdue, however old. So the
        retry exchange is unbound for one read, and they land in orgpipes.unrouted, where we can choose.
        A run that is killed leaves them safe there, and the next deploy binds the exchange again.
        """
        reader, now, retry = self.reader, time.time(), names.retry(self.reader.owners[queue])
        if not rules.keeps_unrouted(reader.live, retry):
            return  # the read refuses, unless it was told to send them on
        earlier = reader.read(names.UNROUTED).depth
        bindings = [(b.destination, retry, b.key) for b in reader.live.bindings if b.source == retry]
        reader.without_overdue.add(queue)
        try:
            for binding in bindings:
                reader.connection.ask("queue_unbind", *binding)
            self._read_through(queue)
        except Refusal:
            reader.without_overdue.remove(queue)
            raise
        finally:
            for binding in bindings:
                reader.connection.ask("queue_bind", *binding)

        def overdue(batch: list[QueuedMessage]) -> list[QueuedMessage]:
            return [message for message in batch if message.tag > earlier and message.exchange == retry]

        def stale(batch: list[QueuedMessage]) -> list[QueuedMessage]:
            return [m for m in overdue(batch) if m.is_old(now) or m.cause != "rejected"]

        def chosen(batch: list[QueuedMessage]) -> Sequence[QueuedMessage]:
            # One that nobody rejected may be a twin, or of any age.
            return choose([m for m in overdue(batch) if action != "release" or m.cause == "rejected"])

        if reader.read(names.UNROUTED).depth > earlier:
            self.move(names.UNROUTED, action, chosen, send)
            if parked := self.move(names.UNROUTED, "park", stale, self.park)[""]:
                say(f"{queue} was blocked. {parked:,} of its overdue messages were old, and are now parked.")
            release = partial(self.release, unless=lambda message: message.is_old(now))
            self.move(names.UNROUTED, "release", overdue, release)

    def why_it_would_stay(self, message: QueuedMessage, action: str) -> str:
        """Foresee what `park` or `release` would answer."""
        if message.org is None:
            return NO_ORG
        if action == "park":
            self.check_parking(message.org)
        elif self._way_back(message) is None:
            return amqp.NO_QUEUE
        return "" if self.reader.connection.has_room_for(message.properties.raw) else amqp.LARGE_HEADERS

    def refuse_under_alarm(self) -> None:
        """Stop before anything is taken: a blocked publish may still arrive later, and double a message."""
        if self.reader.live.alarms:
            raise AlarmError(", ".join(self.reader.live.alarms))
        if not self._has_asked_for_alarms:
            self.reader.connection.refuse_if_blocked()  # not every user may see alarms in the management API
            self._has_asked_for_alarms = True

    def check_parking(self, org: int) -> None:
        name = names.parked(org)
        if setting := self._discards(name):
            lift = r"Lift that, for instance with a stronger policy on ^org\.[0-9]+\.parked$,"
            if "operator" in setting:
                lift = "No other policy can lift that. Have the broker's operator leave the queue out of it,"
            raise Refusal(f"{name} would discard parked messages: it gets {setting}. {lift} and run again.")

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
                self._published += len(own)
                try:
                    sent = self.reader.connection.publish(exchange, [messages[i] for i in own], reset_retries)
                except ChannelClosedError as error:
                    if error.code == amqp.ACCESS_REFUSED:  # at the first message, so none was taken
                        self._published -= len(own)
                    raise
                self._published -= sum(map(bool, sent))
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
        queues = self.reader.queues[org]
        is_parked = message.queue in (names.parked(org), names.dead(org))
        if is_parked and origin in (*queues.work, *queues.shared) and origin != names.UNROUTED:
            return ""  # the default exchange, which routes by the queue's name
        return None

    def _declare_parking(self, org: int) -> None:
        self.check_parking(org)
        reader, name = self.reader, names.parked(org)
        if name not in reader.live.queues:
            arguments = rules.parking_arguments(reader.live)
            reader.connection.ask("queue_declare", name, durable=True, arguments=arguments)
            reader.look_for_parking_queue(org)
        # Being auto-delete, the exchange goes when the queue does.
        reader.connection.ask("exchange_declare", name, "fanout", durable=True, auto_delete=True)
        reader.connection.ask("queue_bind", name, name, "")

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
                    self._read_through(names.fail(org))
                except QueueBusyError as error:
                    doubt = f"{queue} has dead letters that may also be retrying"
                    raise QueueBusyError(f"{doubt}, and {error}") from None
        return reading

    def _read_through(self, queue: str) -> None:
        """Choose nothing. The read alone drops a fail queue's twins, and sends on its overdue messages."""
        self.move(queue, "park", lambda _: [], self.park)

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
        published_before = self._published
        try:
            yield moved
        except AmqpError as error:
            if moved or self._published > published_before:
                # A broker that crashes can forget acks that it had taken, so no smaller bound holds.
                bound = max(self._published, self.moved.total() + moved.total())
                error.args = (
                    f"{error} {count(moved.total(), 'message')} had been moved from {queue}. "
                    f"Up to {bound:,} may now exist twice.",
                )
            raise
        finally:
            self.moved[action] += moved.total()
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
        self.moved["park"] += len(parked)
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


def clear_fail_queue(settings: AmqpSettings, live: Live, org: int, had_delay: bool = True) -> Cleared:
    """Park what failed over 7 days ago or has no queue to return to, and retry the rest now.

    A message keeps the delay that applied when it arrived, or none, and only the first in a queue can expire.
    So one rejection from before the retry policy holds up every later one. Unless the queue `had_delay`
    before this run, none of those can be overdue for long.
    """
    queue, now = names.fail(org), time.time()
    with AmqpConnection(settings) as connection, ExitStack() as signals:
        if queue not in live.queues or connection.count(queue) == (0, 0):
            return Cleared(0, 0, "")
        mover = Mover(QueueReader(settings, live, connection))
        if threading.current_thread() is threading.main_thread():  # no other gets signals
            signals.enter_context(mover.reader.stopped_by_signals(pass_on=True))

        def is_stale(message: QueuedMessage) -> bool:
            return message.is_old(now) or mover.why_it_would_stay(message, "release") == amqp.NO_QUEUE

        def stale(batch: list[QueuedMessage]) -> list[QueuedMessage]:
            return list(filter(is_stale, batch))

        problem = ""
        try:
            mover.refuse_under_alarm()
            if had_delay:  # whatever the statistics say
                mover.take_overdue(queue, "park", stale, mover.park)
            else:
                mover.reader.without_overdue.add(queue)
            mover.move(queue, "park", stale, mover.park)
            answers = mover.move(queue, "release", list, partial(mover.release, unless=is_stale))
            if stayed := answers.total() - answers[""]:
                problem = (
                    f"{count(stayed, 'message')} cannot be moved. See: orgpipes retries release --in {queue}"
                )
        except Refusal as refusal:
            problem = str(refusal)
    return Cleared(mover.moved["park"], mover.moved["release"], problem)
