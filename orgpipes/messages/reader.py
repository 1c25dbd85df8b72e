"""Reads queues. A read shows every message once, or raises QueueBusyError to say what it missed.

RabbitMQ cannot show a message without delivering it. So a read holds the messages unacked on a connection
of its own, and closing that puts them back in order.

A dead letter that nobody rejected is in two queues. The *copy* stays in org.N.dead. The *twin* waits in
org.N.fail, and RabbitMQ drops it when the delay ends. A read shows only the copy.
"""

import signal
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from math import inf
from typing import Any, Self, TypeVar

from orgpipes.audit import log_change
from orgpipes.broker import amqp
from orgpipes.broker.amqp import AmqpConnection, AmqpError, ChannelClosedError, QueueBusyError
from orgpipes.broker.management import Management
from orgpipes.broker.message import QueuedMessage, is_work_queue
from orgpipes.broker.survey import DOWN_STATES, survey
from orgpipes.checks.health import delay_seconds, is_blocked
from orgpipes.config.stack import AmqpSettings, Config
from orgpipes.errors import Refusal
from orgpipes.messages import rules
from orgpipes.terminal import say
from orgpipes.text import count, some
from orgpipes.topology import names
from orgpipes.topology.live import LAG_SECONDS, Live, LiveQueue
from orgpipes.topology.ownership import queues_by_org
from orgpipes.topology.values import pairs

BUSY_SECONDS = 3  # how long to wait for another reader, such as `orgpipes watch`, to finish
CONSUMER_SECONDS = 10  # how long to wait for a work queue's consumer to let go of one more message
PROGRESS_SECONDS = 5
REPLICA_LAG_SECONDS = 10
TWIN_SECONDS = 0.3  # RabbitMQ fills org.N.fail and org.N.dead one after the other
MOVING_PREFETCH = 2 * amqp.BATCH  # CloudAMQP's shared plans allow 1,000 unacked messages
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

Key = TypeVar("Key")


class QueueReader:
    """Counts and reads the queues of one vhost.

    Only the management API tells what other clients hold unacked. Without `api`, that is not looked for.
    """

    def __init__(
        self,
        settings: AmqpSettings,
        live: Live,
        connection: AmqpConnection,
        send_overdue: bool = False,
        api: Management | None = None,
    ) -> None:
        self.settings, self.live, self.connection = settings, live, connection
        self._send_overdue, self.api = send_overdue, api
        self.queues = queues_by_org(live)
        self.owners = {queue: org for org, queues in self.queues.items() for queue in queues.own}
        self.without_overdue: set[str] = set()  # fail queues that may be read however blocked they look
        self.began = time.monotonic()  # a sample counts only if it was taken after this
        self._signal: int | None = None

    def parking_queues(self, org: int) -> list[str]:
        return rules.parking_queues(self.live, org, self.queues[org])

    def queues_of_no_org(self) -> list[str]:
        """List the rest of the vhost. Any of it may hold an org's messages, however it is wired today."""
        found = [
            name
            for name, queue in self.live.queues.items()
            if queue.messages or ("exclusive", "true") not in queue.traits  # nobody else can look into those
            if name not in self.owners
        ]
        return sorted(found, key=lambda name: (name == names.UNROUTED, name))  # the others can add to that

    def look_for_parking_queue(self, org: int) -> None:
        """Take note of org.N.parked if it was made since the survey, by us or by the watcher."""
        if (name := names.parked(org)) not in self.live.queues:
            with suppress(ChannelClosedError):
                self.connection.count(name)
                arguments = rules.parking_arguments(self.live)
                made = LiveQueue(pairs(arguments), type=str(arguments["x-queue-type"]))
                self.live = replace(self.live, queues=self.live.queues | {name: made})
                self.queues[org].parked.append(name)
                self.owners[name] = org

    def depth(self, queue: str) -> int:
        """Count a queue's messages, with those that its consumers hold."""
        if queue not in self.live.queues:
            return 0
        ready, consumers = self.connection.count(queue)
        return max(ready, self.total(queue)) if consumers else ready

    def total(self, queue: str, column: str = "messages") -> int:
        """Ask the queue itself, not the statistics. A classic one answers exactly; a quorum one lags."""
        if self.api is None:
            return 0
        if not isinstance(number := self._ask_unless_down(queue).get(column), int):
            raise QueueBusyError(f"{queue} may hide unacked messages: the broker gave no count for it.")
        return number

    def unacked(self, queue: str) -> int:
        """Count what clients hold without being consumers, as after basic.get or basic.cancel.

        Call this before counting the ready messages: it refuses a queue that is down, which counts as empty.
        """
        if self.live.queues[queue].type == "classic":
            return self.total(queue, "messages_unacknowledged")
        self._ask_unless_down(queue)
        return 0  # a quorum queue counts every such client as a consumer

    def read(self, queue: str, moving: bool = False, most: int | None = None) -> "Reading":
        """Prepare to read a queue, or its first `most` messages. Only a `moving` read may ack."""
        self.raise_if_stopped()
        if self.live.queues[queue].type == "stream" and self.connection.count(queue).ready:
            raise QueueBusyError(f"{queue} is a stream, from which no message can be taken.")
        if is_work_queue(queue):
            depth, held = self.connection.count(queue).ready, 0
        else:
            depth, held = self._wait_for_other_readers(queue)
        if self.looks_blocked(queue):
            self._refuse_to_send_overdue(queue)
        return Reading(self, queue, depth, held, moving, most)

    def looks_blocked(self, queue: str) -> bool:
        """Say whether taking a fail queue's first message would make RabbitMQ send on overdue ones."""
        if not names.is_fail_queue(queue) or queue in self.without_overdue:
            return False
        has_delay = delay_seconds(queue, self.live) is not None
        return has_delay and is_blocked(queue, self.live) and self.depth(queue) > 1

    def count_by(
        self, key: Callable[[QueuedMessage], Key], queue: str, most: int | None = None
    ) -> tuple[Counter[Key], str]:
        """Count messages by what only a read can tell. Give the reason too, if the read missed any."""
        counts: Counter[Key] = Counter()
        try:
            if queue in self.live.queues:
                with self.read(queue, most=most) as reading:
                    counts.update(key(message) for batch in reading for message in batch)
        except (QueueBusyError, ChannelClosedError) as error:
            return counts, str(error)
        return counts, ""

    def refuse_delivery_limit(self, queue: str, moving: bool = False) -> None:
        """Only a move can save a message from its limit, by parking it, and only one of an org's queue."""
        can_park = moving and (queue in self.owners or queue == names.UNROUTED)
        if not can_park and rules.delivery_limit(self.live, queue) is not None:
            lift = rules.how_to_lift_limit(self.live, self.settings.vhost, queue)
            raise QueueBusyError(f"{queue} has a delivery limit, against which each read counts. {lift}")

    @contextmanager
    def stopped_by_signals(self, pass_on: bool = False) -> Iterator[None]:
        """Have a first signal end the reads after the batch in hand. With `pass_on`, it then takes effect."""
        handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
        handlers = {number: handler for number, handler in handlers.items() if handler != signal.SIG_IGN}

        def restore_handlers() -> None:
            for number, handler in handlers.items():
                signal.signal(number, handler)

        def stop(number: int, _: object) -> None:
            self._signal = number
            restore_handlers()

        for number in handlers:
            signal.signal(number, stop)
        try:
            yield
        finally:
            restore_handlers()
            if pass_on and self._signal:
                signal.raise_signal(self._signal)

    def raise_if_stopped(self) -> None:
        if self._signal:
            raise Refusal("Stopped by a signal. No message was lost or doubled. Run again for the rest.")

    def busy(self, fact: str) -> QueueBusyError:
        if self._down_nodes:
            fact += f" It may be a client of a node that is down: start {self._down_nodes}, and run again."
        return QueueBusyError(fact)

    @property
    def _down_nodes(self) -> str:
        return some(node.name for node in self.live.nodes if not node.is_running)

    def _ask_unless_down(self, queue: str) -> dict[str, Any]:
        """A quorum queue that is down counts as empty over AMQP, and as running in the statistics."""
        if self.api is None:
            return {}
        exact = {"disable_stats": "true", "enable_queue_totals": "true"}
        row = self.api.call("GET", "queues", self.api.vhost, queue, allow=(404,), params=exact) or {}
        if row.get("state") in DOWN_STATES:
            way_out = (
                f"Start {self._down_nodes}" if self._down_nodes else "Find the cause in the broker's log"
            )
            raise QueueBusyError(f"{queue} is down, and may hold messages. {way_out}, and run again.")
        return row

    def _wait_for_other_readers(self, queue: str) -> tuple[int, int]:
        """Count the ready messages and those that others hold, once the queue has no consumer."""
        deadline = time.monotonic() + BUSY_SECONDS
        while True:
            held = self.unacked(queue)
            ready, consumers = self.connection.count(queue)
            is_late = time.monotonic() >= deadline
            if consumers and is_late:
                raise self.busy(
                    f"{queue} has a consumer, perhaps another run. Wait for it to end, or close it."
                )
            if is_late or not (consumers or held):
                return ready, held
            time.sleep(0.1)

    def _refuse_to_send_overdue(self, queue: str) -> None:
        blocked = f"{queue} looks blocked, and reading it would send on its overdue messages, however old."
        if not self._send_overdue:
            raise QueueBusyError(
                f"{blocked} To allow that, add --send-overdue. "
                "To clear it and send none that is old, with catchUnrouted on: orgpipes deploy"
            )
        if risk := rules.risk_to_overdue(self.live, self.owners[queue]):
            raise QueueBusyError(f"{blocked} {risk}")


class Reading:
    """One pass through a queue: iterate over it for the batches. What is not acked goes back at the end."""

    def __init__(
        self, reader: QueueReader, queue: str, depth: int, held: int, moving: bool, most: int | None
    ) -> None:
        self.queue, self.depth, self.held = queue, depth, held
        self._reader, self._moving, self._most = reader, moving, most
        self._open = ExitStack()
        self._connection: AmqpConnection | None = None  # opened for the first message
        self._read_at = reader.began
        self._copies: Reading | None = None
        self._unmatched_copies: Counter[bytes] = Counter()
        self._dropped_twins = 0
        self._doubt = ""  # why some messages may be twins

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()
        if self._dropped_twins:
            log_change("drop-twin", names.org_of(self.queue), self.queue, self._dropped_twins)

    def __iter__(self) -> Iterator[list[QueuedMessage]]:
        wanted = self.depth if self._most is None else min(self.depth, self._most)
        read, told_at = 0, time.monotonic()
        for batch in self._batches(wanted):
            read += len(batch)
            yield self._without_twins(batch)
            if time.monotonic() > told_at + PROGRESS_SECONDS:
                told_at = time.monotonic()
                say(f"{self.queue}: read {read:,} of {wanted:,}")
        if self._most is not None:
            return
        if is_work_queue(self.queue):
            yield from self._until_all_are_seen()
        elif read < wanted and not self._has_only_expired():
            raise QueueBusyError(f"{self.queue} lost {wanted - read:,} to another client while it was read.")
        if self.held:
            raise self._held_by_a_client(self.held)
        if self._doubt:
            raise QueueBusyError(f"{self.queue} has dead letters that may also be parked, and {self._doubt}")

    def ack(self, messages: Sequence[QueuedMessage]) -> None:
        assert self._moving and self._connection
        self._connection.ack(messages)

    def _batches(self, number: int) -> Iterator[list[QueuedMessage]]:
        if not number:
            return
        reader, queue = self._reader, self.queue
        if self._connection is None:
            reader.refuse_delivery_limit(queue, self._moving)
            self._connection = self._open.enter_context(AmqpConnection(reader.settings, heartbeat=True))
        is_replicated = len(reader.live.nodes) > 1 and reader.live.queues[queue].type == "quorum"
        lag = REPLICA_LAG_SECONDS if is_replicated and not self._other_consumers() else 0
        owner = reader.owners.get(queue)
        prefetch = MOVING_PREFETCH if self._moving else amqp.LARGEST_PREFETCH
        for batch in self._connection.batches(queue, number, lag, prefetch):
            reader.raise_if_stopped()
            # Ask the broker: our own connection would learn of it only after thousands of buffered messages.
            if not reader.connection.count(queue).consumers:
                raise AmqpError(
                    f"The connection that read {queue} was closed. No message was lost; run again."
                )
            yield [m if m.org is not None else replace(m, queue_org=owner) for m in batch]
            self._read_at = time.monotonic()

    def _new_batches(self) -> Iterator[list[QueuedMessage]]:
        """Yield the messages that have come since the last batch."""
        return self._batches(self._waiting())

    def _waiting(self) -> int:
        """Count the messages that are ready, or that we have received and not yet yielded."""
        if own := self._connection:
            return own.count(self.queue).ready + len(own.inbox)
        return self._reader.connection.count(self.queue).ready

    def _other_consumers(self) -> int:
        own = self._connection.consumers if self._connection else 0
        return self._reader.connection.count(self.queue).consumers - own

    def _has_only_expired(self) -> bool:
        has_delay = delay_seconds(self.queue, self._reader.live) is not None
        return (has_delay or names.is_fail_queue(self.queue)) and not self._other_consumers()

    def _until_all_are_seen(self) -> Iterator[list[QueuedMessage]]:
        """Read on, beside any consumer, until the work queue holds only what we have seen."""
        fewest, deadline = inf, inf
        while unseen := self._unseen():
            self._reader.raise_if_stopped()
            has_consumer = self._other_consumers()
            if unseen < fewest:
                fewest, deadline = unseen, time.monotonic() + (CONSUMER_SECONDS if has_consumer else 1)
            elif time.monotonic() > deadline:
                raise self._held_by_a_client(unseen)
            time.sleep(0.05)
            yield from self._new_batches()

    def _unseen(self) -> int:
        reader, own = self._reader, self._connection
        if reader.live.queues[self.queue].type != "classic":
            if not self._other_consumers():
                return self._waiting() if own else reader.unacked(self.queue) + self._waiting()
            time.sleep(max(self._read_at + LAG_SECONDS + 1 - time.monotonic(), 0))
        return max(reader.total(self.queue) - (own.unacked if own else 0), 0)

    def _held_by_a_client(self, number: int) -> QueueBusyError:
        return self._reader.busy(
            f"{self.queue} has {count(number, 'message')} that a client holds unacked. "
            "Wait until it has finished with them, or close its connection, and run again."
        )

    def _without_twins(self, batch: list[QueuedMessage]) -> list[QueuedMessage]:
        """Leave out the twins. A moving read acks them, which is safe while it holds their copies."""
        org = names.org_of(self.queue)
        if org is None or self.queue != names.fail(org):
            return batch
        dead = names.dead(org)
        suspects = [m for m in batch if m.died_unrejected and m.exchange == self.queue]
        if not suspects or dead not in self._reader.parking_queues(org):
            return batch
        if self._most is None:
            hidden = self._twins_among(suspects, dead)
        else:  # a short read must stay short, so it takes each for a twin unless there is no copy at all
            hidden = suspects if self._reader.depth(dead) else []
        tags = {message.tag for message in hidden}
        return [message for message in batch if message.tag not in tags]

    def _twins_among(self, suspects: list[QueuedMessage], dead: str) -> list[QueuedMessage]:
        """Return the twins or, where the copies cannot be read, all the suspects."""
        copies = self._unmatched_copies
        if not self._doubt and Counter(message.fingerprint for message in suspects) - copies:
            time.sleep(TWIN_SECONDS)
            try:
                self._copies = self._copies or self._open.enter_context(self._reader.read(dead))
                for batch in self._copies._new_batches():
                    copies.update(message.fingerprint for message in batch)
                if self._copies.held or self._copies._other_consumers():
                    raise QueueBusyError(f"another client holds messages of {dead}.")
            except QueueBusyError as error:
                self._doubt = str(error)
        if self._doubt:
            return suspects
        twins = []
        for message in suspects:
            if copies[message.fingerprint]:  # each copy is matched once, since equal messages are distinct
                copies[message.fingerprint] -= 1
                twins.append(message)
        if self._moving:
            self.ack(twins)
            self._dropped_twins += len(twins)
        return twins


@contextmanager
def open_reader(
    config: Config, send_overdue: bool = False, live: Live | None = None
) -> Iterator[QueueReader]:
    """Connect for a command."""
    with AmqpConnection(config.amqp) as connection, Management(config.management) as api:
        reader = QueueReader(config.amqp, live or survey(config.management), connection, send_overdue, api)
        with reader.stopped_by_signals():
            yield reader
