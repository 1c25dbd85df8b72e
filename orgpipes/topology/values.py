"""RabbitMQ's nouns. Everything is durable, nothing is auto-delete, and all of it lives in one vhost."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Self

from orgpipes.routes import ROUTES
from orgpipes.topology.names import (
    STAGES,
    SYSTEM_QUEUE,
    UNROUTED,
    UNROUTED_POLICY,
    exchange,
    is_for_dead_letters,
    org_of,
)

Pairs = tuple[tuple[str, str], ...]  # sorted by key, so that equal tables compare equal

EVERYTHING = "#"
SYSTEM_EVENTS = "system.*"

_STAGE_ENDINGS = tuple(f".{stage}" for stage in STAGES)


@dataclass(frozen=True, slots=True)
class Vhost:
    name: str


@dataclass(frozen=True, slots=True)
class Exchange:
    name: str
    type: str
    arguments: Pairs = ()


@dataclass(frozen=True, slots=True)
class Queue:
    name: str
    arguments: Pairs = ()


@dataclass(frozen=True, slots=True)
class Binding:
    source: str
    destination: str
    key: str
    reason: str = field(default="", compare=False)
    to_exchange: bool = False  # the destination is an exchange, not a queue
    arguments: Pairs = ()

    @property
    def name(self) -> str:
        """Name it by its ends. Where one pair of ends can have several, add what tells them apart."""
        ends = f"{self.source} -> {self.destination}"
        if self.arguments:
            return f"{ends} ({self.arguments[0][1]})"
        has_own_key = self.is_route and self.key != EVERYTHING and self.destination != SYSTEM_QUEUE
        return f"{ends} ({self.key})" if has_own_key else ends

    @property
    def is_route(self) -> bool:
        """A route brings new messages in. The other bindings carry rejected ones round the retry loop."""
        return self.source.endswith(_STAGE_ENDINGS)


@dataclass(frozen=True, slots=True)
class Policy:
    name: str
    pattern: str
    priority: int
    definition: Pairs
    apply_to: str = "queues"


@dataclass(frozen=True, slots=True)
class Login:
    """A user who may read the queues that match `read`, and do nothing else."""

    name: str
    read: str
    password_subject: str = field(default="", compare=False)  # the text that its password is derived from


Value = Vhost | Policy | Exchange | Queue | Binding | Login
Removable = Binding | Policy | Login  # what holds no messages


@dataclass(frozen=True, slots=True)
class Topology:
    """One org's objects, or the shared ones."""

    vhosts: tuple[Vhost, ...] = ()
    policies: tuple[Policy, ...] = ()
    exchanges: tuple[Exchange, ...] = ()
    queues: tuple[Queue, ...] = ()
    retry_bindings: tuple[Binding, ...] = ()
    routes: tuple[Binding, ...] = ()
    logins: tuple[Login, ...] = ()
    dead_letters: tuple[Value, ...] = ()  # what keeps dead letters, which is in no other field

    def __iter__(self) -> Iterator[Value]:
        yield from self.vhosts + self.policies + self.exchanges + self.queues
        yield from self.retry_bindings + self.routes + self.logins
        yield from self.dead_letters

    @classmethod
    def of(cls, values: Iterable[Value]) -> Self:
        found: list[Value] = []
        dead_letters: list[Value] = []
        for value in values:
            (dead_letters if keeps_dead_letters(value) else found).append(value)
        bindings = [value for value in found if isinstance(value, Binding)]
        return cls(
            tuple(value for value in found if isinstance(value, Vhost)),
            tuple(value for value in found if isinstance(value, Policy)),
            tuple(value for value in found if isinstance(value, Exchange)),
            tuple(value for value in found if isinstance(value, Queue)),
            tuple(binding for binding in bindings if not binding.is_route),
            tuple(binding for binding in bindings if binding.is_route),
            tuple(value for value in found if isinstance(value, Login)),
            tuple(dead_letters),
        )


Parts = Mapping[int | None, Topology]  # by org id, with None for the shared objects


def is_table_route(binding: Binding) -> bool:
    """Whether some setting of the org's flags gives exactly this `#` binding."""
    org = org_of(binding.source)
    if binding.key != EVERYTHING or org is None:
        return False
    return any(
        binding.destination == route.queue_of(org) and binding.source == exchange(org, route.stage)
        for route in ROUTES
    )


def keeps_dead_letters(value: Value) -> bool:
    if isinstance(value, Binding):
        return is_for_dead_letters(value.destination if value.to_exchange else value.source)
    return isinstance(value, Exchange | Queue | Policy) and is_for_dead_letters(value.name)


def is_safeguard(value: Value) -> bool:
    """Tell whether it keeps unrouted messages or dead letters. Every route works without these."""
    name = value.source if isinstance(value, Binding) else value.name
    return name in (UNROUTED, UNROUTED_POLICY) or keeps_dead_letters(value)


def org_of_value(value: Value) -> int | None:
    """Give the org that an exchange, queue or binding belongs to, or None for a shared one."""
    return org_of(value.source if isinstance(value, Binding) else value.name)


def describe(value: Value) -> str:
    return f"{type(value).__name__.lower()} {value.name}"


def pairs(table: dict[str, object]) -> Pairs:
    """A table of arguments as the provider holds it: with every value a string."""
    return tuple(sorted((key, _text(value)) for key, value in table.items()))


def _text(value: object) -> str:
    return ",".join(map(str, value)) if isinstance(value, list) else str(value)
