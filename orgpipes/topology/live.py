"""What the management API reported about one vhost. Counts lag the broker by a few seconds."""

import base64
import hashlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, pairwise

from orgpipes.topology.names import SYSTEM_QUEUE, UNROUTED, is_fail_queue
from orgpipes.topology.records import OrgRecord, latest_records, lines_about
from orgpipes.topology.values import Binding, Exchange, Login, Pairs, Policy, Queue, Value, Vhost

NOTHING = "^$"  # the permission that matches no name
LAG_SECONDS = 5  # how far the statistics may lag, or the clocks differ
MANY = 10  # so many failing messages are no longer a few bad ones

STEP_SECONDS = 5  # between two of the broker's samples
HISTORY_SECONDS = 600  # what RabbitMQ keeps in such steps
MINUTE = 60

_AGES = range(0, HISTORY_SECONDS + 1, STEP_SECONDS)
_SAMPLES_TO_AGREE = 3


@dataclass(frozen=True)
class Series:
    """One figure's samples, the newest first. The last one stands for all earlier times."""

    samples: tuple[int, ...] = (0,)

    def ago(self, seconds: float) -> int:
        return self.samples[min(round(seconds / STEP_SECONDS), len(self.samples) - 1)]

    def rise(self, seconds: float, ending_ago: float = 0) -> int:
        """Give by how much it grew in a period of this length."""
        return self.ago(ending_ago) - self.ago(ending_ago + seconds)

    def steps(self, seconds: int, ending_ago: int = 0) -> list[int]:
        """Give by how much it grew in each step of such a period, largest first."""
        ages = range(ending_ago, ending_ago + seconds, STEP_SECONDS)
        return sorted((self.rise(STEP_SECONDS, age) for age in ages), reverse=True)

    def reaches_back(self, seconds: float) -> bool:
        return seconds <= (len(self.samples) - 1) * STEP_SECONDS

    def lowest(self, seconds: float) -> int:
        return min(self._recent(seconds))

    def highest(self, seconds: float) -> int:
        return max(self._recent(seconds))

    def has_fallen(self, seconds: float) -> bool:
        return any(newer < older for newer, older in pairwise(self._recent(seconds)))

    def __add__(self, other: "Series") -> "Series":
        return Series(tuple(self.ago(age) + other.ago(age) for age in _AGES))

    def __sub__(self, other: "Series") -> "Series":
        return Series(tuple(self.ago(age) - other.ago(age) for age in _AGES))

    def _recent(self, seconds: float) -> Iterable[int]:
        return self.samples[: round(seconds / STEP_SECONDS) + 1]


@dataclass(frozen=True)
class History:
    """A queue's last ten minutes. The first two are depths; the others are totals since the broker started.

    A depth is true of one moment, and a retry loop can keep step with those moments so that its queue always
    looks empty. The counters miss nothing, so whatever can be is worked out from them.
    """

    messages: Series = Series()  # ready and unacked
    unacked: Series = Series()
    published: Series = Series()
    delivered: Series = Series()  # a redelivery counts again
    auto_acked: Series = Series()  # the deliveries that need no ack
    requeued: Series = Series()  # 0 for a quorum queue, which cannot tell these from retries
    acked: Series = Series()
    taken_in: Series = Series()  # for a fail queue, the rejections that its work queues have sent it

    @cached_property
    def rejected(self) -> Series:
        """Count the deliveries that ended without an ack, for which RabbitMQ has no counter."""
        return _agreed(self.delivered - self.auto_acked - self.acked - self.unacked)

    @cached_property
    def dead_lettered(self) -> Series:
        """Count the rejections that sent the message on to the fail queue.

        A requeue shows only when the message is delivered again. A late one must not cancel later rejections.
        """
        net = self.rejected - _agreed(self.requeued)
        rises = (max(net.rise(STEP_SECONDS, age), 0) for age in reversed(_AGES))
        return Series(tuple(accumulate(rises))[::-1])

    @property
    def rejected_per_minute(self) -> int:
        return self.rejected.rise(MINUTE)

    @property
    def last_active_minute(self) -> tuple[list[int], int]:
        """Give the failures in each step of the last minute, largest first, and that minute's acks.

        A slow consumer, or a long retry delay, leaves whole minutes with neither, so those are passed over.
        Beside acks, a requeue is no failure: one bad message can cause any number of them.
        """
        ages = (age for age in _AGES if self._has_settled_any(STEP_SECONDS, age))
        age = 0 if self._has_settled_any(MINUTE, 0) else next(ages, 0)
        acks = self.acked.rise(MINUTE, age)
        return (self.dead_lettered if acks else self.rejected).steps(MINUTE, age), acks

    def _has_settled_any(self, seconds: int, ending_ago: int) -> bool:
        return bool(self.rejected.rise(seconds, ending_ago) or self.acked.rise(seconds, ending_ago))


def _agreed(total: Series) -> Series:
    """Let a total rise only once three samples in a row show that, and never let it fall.

    Its parts are sampled at different moments, so a consumer that has just taken many messages would
    otherwise seem to have rejected them.
    """
    samples = total.samples
    lows = [min(samples[place : place + _SAMPLES_TO_AGREE]) for place in range(len(samples))]
    return Series(tuple(accumulate(reversed(lows), max))[::-1])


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
    def org_records(self) -> Mapping[int, OrgRecord]:
        return latest_records(self.records)

    @cached_property
    def fail_queue_types(self) -> frozenset[str]:
        """Give the types that the fail queues have, and the one that a new one would have."""
        types = (queue.type for name, queue in self.queues.items() if is_fail_queue(name))
        return frozenset({self.default_queue_type, *types})

    def type_of(self, queue: str) -> str:
        """Give the type that a queue has, or will have once it is declared."""
        return self.queues[queue].type if queue in self.queues else self.default_queue_type

    def depth(self, queue: str) -> int:
        """Count a queue's messages. One that is missing, or has no statistics yet, has none."""
        return (self.queues[queue].messages or 0) if queue in self.queues else 0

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
