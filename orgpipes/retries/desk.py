"""Goes through queues, and acks a message only once it is safe somewhere else."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress

from orgpipes.broker.amqp import NO_QUEUE, Link
from orgpipes.broker.snapshot import Live
from orgpipes.broker.survey import survey
from orgpipes.engine import Engine
from orgpipes.errors import Refusal
from orgpipes.retries import limits
from orgpipes.retries.message import Message, holders, parked
from orgpipes.settings.config import Config
from orgpipes.settings.stack import Settings
from orgpipes.topology import names

_CLASSIC = {"x-queue-type": "classic"}
# RabbitMQ 3.13 has no "unlimited".
_QUORUM = {"x-queue-type": "quorum", "x-delivery-limit": 1_000_000_000}


class Unreadable(Refusal):
    """This queue cannot be gone through now; others may."""


class Desk:
    def __init__(self, settings: Settings, live: Live, link: Link) -> None:
        self.settings, self.live, self.link = settings, live, link
        self._parking: set[int] = set()
        self._netted: set[str] = set()

    def orgs(self, only: Sequence[int] | None) -> list[int]:
        named = ((names.org_of(name), name) for name in self.live.queues)
        found = {org for org, name in named if org is not None and name in holders(org)}
        if unknown := set(only or ()) - found:
            raise Refusal(
                f"The vhost {self.settings.vhost!r} has no queue {names.fail(min(unknown))}. "
                "Check the org's id and the stack."
            )
        return sorted(set(only or found))

    def depth(self, queue: str) -> int:
        return self.link.count(queue)[0] if queue in self.live.queues else 0

    def sift(self, org: int, queue: str, handle: Callable[[list[Message]], Sequence[Message]]) -> None:
        """Show `handle` each message once, and ack those that it returns. The rest keep their places."""
        depth = self.depth(queue)
        if not depth:
            return
        if self.link.count(queue)[1]:
            raise Unreadable(f"{queue} has a consumer, perhaps another run. Wait for it to end, or close it.")
        limit = limits.delivery_limit(self.live, queue)
        read, looks, told = 0, 0, time.monotonic()
        with self._net(org, queue), Link(self.settings, heartbeat=True) as reader:
            for batch in reader.batches(queue, depth):
                done = handle(batch)
                reader.ack(done)
                if limit is not None:
                    gone = {message.tag for message in done}
                    looks = max(
                        looks, self._rescue(org, reader, [m for m in batch if m.tag not in gone], limit)
                    )
                read += len(batch)
                if time.monotonic() > told + 5:
                    told = time.monotonic()
                    _say(f"{queue}: read {read:,} of {depth:,}")
        if limit and looks >= limit // 2:
            _say(
                f"{queue} is a quorum queue that gives up on a message after {limit} looks, and some have "
                f"had {looks + 1}. Shortly before that, a look parks them. Release or park them first."
            )
        if read < depth:
            _say(f"{queue}: {depth - read:,} were due, and the broker sent them on while the queue was read.")

    def release(self, org: int, messages: Sequence[Message]) -> list[str]:
        """By the way that the broker would send them, so none can reach another org's queue."""
        # A net, ours or another run's, must not pass for a message's own queue.
        sent = iter(
            self.link.publish(names.retry(org), [m for m in messages if m.origin not in self._netted])
        )
        return [NO_QUEUE if message.origin in self._netted else next(sent) for message in messages]

    def park(self, org: int, messages: Sequence[Message]) -> list[str]:
        name = parked(org)
        if org not in self._parking:
            self.check_parking(org)
            if name not in self.live.queues:
                arguments = _QUORUM if self.live.default_queue_type == "quorum" else _CLASSIC
                self.link.ask("queue_declare", name, durable=True, arguments=arguments)
            # Auto-delete: the exchange goes when the queue does.
            self.link.ask("exchange_declare", name, "fanout", durable=True, auto_delete=True)
            self.link.ask("queue_bind", name, name, "")
            self._parking.add(org)
        return self.link.publish(name, messages)

    def check_parking(self, org: int) -> None:
        name = parked(org)
        if setting := limits.discards(self.live, name):
            raise Refusal(
                f"{name} would discard parked messages: it gets {setting}. Lift that, for instance with a "
                r"stronger policy on ^org\.[0-9]+\.parked$, and run again."
            )

    @contextmanager
    def _net(self, org: int, queue: str) -> Iterator[None]:
        """Taking a blocked queue's head sends on the overdue messages behind it, unseen, and the broker drops
        those with no queue to return to. Catch them, and park them."""
        retry, net = names.retry(org), f"org.{org}.overdue"
        self._netted = limits.unbound(self.live, org)
        if queue != names.fail(org) or not self._netted or retry not in self.live.exchanges:
            yield
            return
        with Link(self.settings) as catcher:
            catcher.ask("queue_declare", net, exclusive=True, arguments=_CLASSIC)
            for key in self._netted:
                catcher.ask("queue_bind", net, retry, key)
            try:
                yield
            finally:
                for key in self._netted:
                    catcher.ask("queue_unbind", net, retry, key)
                for batch in catcher.batches(net, catcher.count(net)[0]):
                    safe = self.park(org, batch).count("")
                    _say(f"{queue}: {safe:,} overdue with no queue to return to went to {parked(org)}.")
                catcher.ask("queue_delete", net)

    def _rescue(self, org: int, reader: Link, staying: list[Message], limit: int) -> int:
        """Parks what the broker would soon send on early, or drop. Returns the most looks among the rest."""
        if worn := [message for message in staying if limits.is_worn(message, limit)]:
            safe = list(compress(worn, (not failure for failure in self.park(org, worn))))
            reader.ack(safe)
            _say(f"{worn[0].queue}: moved {len(safe):,} to {parked(org)}, as its delivery limit was near.")
        return max((limits.looks(m, limit) for m in staying if not limits.is_worn(m, limit)), default=0)


def config_for(stack: str | None) -> Config:
    config = Engine(stack).config()
    if not config.settings.topology:
        raise Refusal("This stack has topology false, so it has no queues. Choose another with --stack.")
    return config


@contextmanager
def open_desk(stack: str | None) -> Iterator[Desk]:
    config = config_for(stack)
    with Link(config.settings) as link:
        yield Desk(config.settings, survey(config), link)


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)
