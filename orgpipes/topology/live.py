"""What the management API reported about one vhost. Counts lag the broker by a few seconds."""

import base64
import hashlib
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from functools import cached_property

from orgpipes.topology.history import History
from orgpipes.topology.names import SYSTEM_QUEUE, UNROUTED
from orgpipes.topology.records import lines_about
from orgpipes.topology.values import Binding, Exchange, Login, Pairs, Policy, Queue, Value, Vhost

NOTHING = "^$"  # the permission that matches no name
LAG_SECONDS = 5  # how far the statistics may lag, or the clocks differ
MANY = 10  # so many failing messages are no longer a few bad ones


@dataclass(frozen=True, slots=True)
class LiveExchange:
    type: str
    traits: Pairs = ()  # whatever sets it apart from a plain durable exchange
    published: int = field(default=0, compare=False)  # routed or not, since the broker started
    history: History | None = field(default=None, compare=False)  # read only for `status --org`


@dataclass(frozen=True, slots=True)
class LiveQueue:
    traits: Pairs = ()  # its arguments, and whatever sets it apart from a durable queue of the vhost's type
    type: str = "classic"
    messages: int | None = 0  # ready and unacked; None until the broker has statistics
    consumers: int | None = 0
    idle_seconds: float = 0  # 0 when busy or unknown; quorum queues never report it
    down_state: str = ""  # down, crashed, stopped or minority; empty for a queue that works
    unacked: int = 0
    delivered: int = 0  # to clients that must ack, since the broker started; a redelivery counts again
    acked: int = 0  # since the broker started
    is_short_of_acks: bool = False  # in the last seconds, under half of its deliveries were acked
    history: History | None = None  # not read for a queue that shows no sign of trouble


@dataclass(frozen=True, slots=True)
class LiveUser:
    tags: tuple[str, ...]
    permissions: tuple[str, str, str] | None  # configure, write and read in this vhost
    password_hash: str | None = field(default="", repr=False)  # None where it cannot be checked
    algorithm: str = "sha256"

    def has_password(self, password: str) -> bool:
        """Say whether this may be the user's password. Without a hash to check, any password may be."""
        if self.password_hash is None:
            return True
        stored = base64.b64decode(self.password_hash)
        salt, digest = stored[:4], stored[4:]
        return hashlib.new(self.algorithm, salt + password.encode()).digest() == digest


@dataclass(frozen=True, slots=True)
class LiveNode:
    name: str
    is_running: bool = True
    serves_vhost: bool = True  # a vhost can crash on a node that keeps running
    cut_off_from: tuple[str, ...] = ()  # the nodes across a network partition


@dataclass(frozen=True)
class Live:
    version: str
    vhost_exists: bool = True
    default_queue_type: str = "classic"
    exchanges: dict[str, LiveExchange] = field(default_factory=dict)
    queues: dict[str, LiveQueue] = field(default_factory=dict)
    bindings: frozenset[Binding] = frozenset()  # plain ones to queues, and those that keep dead letters
    other_sources: frozenset[str] = frozenset()  # exchanges with a binding of any other kind
    policies: tuple[Policy, ...] = ()
    operator_policies: tuple[Policy, ...] = ()
    users: dict[str, LiveUser] = field(default_factory=dict)  # read only where the stack has a clientSecret
    users_hidden: bool = False  # only an administrator may list them
    records: frozenset[str] = frozenset()  # the binding keys of the exchange orgpipes.records
    max_queues: int | None = None  # the vhost's limit
    connections: dict[str, tuple[str, ...]] | None = None  # by client login, its peers; None where hidden
    alarms: tuple[str, ...] = ()  # such as "memory alarm on rabbit@a". Each blocks every publisher.
    nodes: tuple[LiveNode, ...] = ()
    unreadable: tuple[str, ...] = ()  # what the broker would not show, such as "network partitions"
    statistics_off: str = ""  # why the counts or their history are missing, and the way out

    @cached_property
    def has_unrouted_queue(self) -> bool:
        """Say whether the exchange orgpipes.unrouted hands every message to the queue of that name."""
        exchange = self.exchanges.get(UNROUTED)
        is_bound = any(binding.source == binding.destination == UNROUTED for binding in self.bindings)
        return exchange is not None and exchange.type == "fanout" and is_bound

    def part_for(self, orgs: Collection[int]) -> "Live":
        """Keep the shared objects and those of these orgs."""
        own = tuple(f"{kind}.{org}." for org in orgs for kind in ("org", "wrk", "cus"))
        kept = (*own, SYSTEM_QUEUE, "orgpipes.")
        queues = {name: queue for name, queue in self.queues.items() if name.startswith(kept)}
        others = len(self.queues) - len(queues)
        bindings = (binding for binding in self.bindings if binding.source.startswith(kept))
        return replace(
            self,
            exchanges={name: exchange for name, exchange in self.exchanges.items() if name.startswith(kept)},
            queues=queues,
            bindings=frozenset(bindings),
            records=lines_about(orgs, self.records),
            max_queues=None if self.max_queues is None else self.max_queues - others,
        )

    def has(self, value: Value) -> bool:
        """Say whether the broker has this object.

        Exchanges and queues count by name alone: one that differs is a conflict, and is not missing.
        """
        match value:
            case Binding():
                return value in self.bindings
            case Exchange():
                return value.name in self.exchanges
            case Queue():
                return value.name in self.queues
            case Policy():
                return any(_without_added_keys(policy, value) == value for policy in self.policies)
            case Vhost():
                return self.vhost_exists
            case Login():
                user = self.users.get(value.name)
                return user is not None and user.permissions == (NOTHING, NOTHING, value.read)


def _without_added_keys(found: Policy, wanted: Policy) -> Policy:
    """Leave out the mirroring keys that some hosts append to every policy."""
    asked = dict(wanted.definition)
    own = tuple(pair for pair in found.definition if pair[0] in asked or not pair[0].startswith("ha-"))
    return replace(found, definition=own)
