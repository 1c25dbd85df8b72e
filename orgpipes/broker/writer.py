"""The one module that changes the broker's topology directly. It never deletes a queue or a retry binding.

A rejected message is dropped unless its whole retry loop exists. So a route comes last, after its queue's
way back from the retry exchange, which comes after the way into the fail queue.

A delay can drop dead letters, so what keeps those comes before the policies. Our own exchanges and queues
come after Proca's, so that under a limit on their number they cost no org a route.
"""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from orgpipes.broker import management
from orgpipes.broker.management import Management, body
from orgpipes.errors import Refusal
from orgpipes.topology import names
from orgpipes.topology.names import RECORDS, RECORDS_COPY
from orgpipes.topology.records import with_copies
from orgpipes.topology.values import (
    Binding,
    Exchange,
    Login,
    Policy,
    Queue,
    Removable,
    Topology,
    Value,
    Vhost,
    describe,
    is_safeguard,
)

IMPORT_FROM = 200  # objects in a step; for fewer, reading the import back costs more than it saves
IMPORT_SIZE = 2000  # objects in a request, which keeps it far below the API's size limit
IMPORT_SECONDS = 300
PARALLEL_CALLS = 8
MIGRATION_TRIES = 3

_COLLECTIONS = {Exchange: "exchanges", Queue: "queues", Policy: "policies", Binding: "bindings"}
Identity = tuple[type, str]
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class NotCreated:
    value: Value
    reason: str


def add(api: Management, values: Iterable[Value], absent: Iterable[Value] = ()) -> list[NotCreated]:
    """Create these objects in a safe order, and return those that are not on the broker as asked.

    That is each one that the broker refused, and each binding that needs one of those or of the `absent`.
    The rest are created all the same. It is safe to repeat, and to cut short. Logins are ignored.
    Raises Refusal when the broker stops answering.
    """
    refused: list[NotCreated] = []
    missing = {_identity(value): value for value in absent}
    for step in in_safe_order(values):
        ready, failed = [], []
        for value in step:
            if lacking := [missing[need] for need in _needs(value) if need in missing]:
                reason = f"It needs the {describe(lacking[0])}, which was not created."
                failed.append(NotCreated(value, reason))
            else:
                ready.append(value)
        failed += _create_all(api, ready)
        refused += failed
        for value in (failure.value for failure in failed):
            if not _has_older_version(api, value):
                missing[_identity(value)] = value
    return refused


def restore(api: Management, values: Sequence[Value], password_of: Callable[[Login], str]) -> None:
    """Put these objects back. Raises Refusal if the broker refuses one.

    Logins come first, so that no old password can read what a new route brings.
    """
    for login in (value for value in values if isinstance(value, Login)):
        api.call("PUT", "users", login.name, json={"password": password_of(login), "tags": names.LOGIN_TAG})
        api.call("PUT", "permissions", api.vhost, login.name, json=body(login))
        close_connections(api, login)
    if refused := add(api, values):
        raise Refusal(refused[0].reason)


def close_connections(api: Management, login: Login) -> None:
    """The broker checks a password only when a client connects. Unacked messages return to their queue."""
    api.call(
        "DELETE", "connections", "username", login.name, headers={"X-Reason": "The password has changed"}
    )


def remove(api: Management, values: Iterable[Removable]) -> None:
    for value in values:
        match value:
            case Binding() if value.is_route:
                key = management.properties_key(value.key)
                api.call("DELETE", *_binding_path(api, value), key, allow=(404,))
            case Policy():
                api.call("DELETE", "policies", api.vhost, value.name, allow=(404,))
            case Login():
                api.call("DELETE", "users", value.name, allow=(404,))


def add_records(api: Management, records: Iterable[str], exchange: str = names.RECORDS) -> None:
    """Store each as the key of a binding from the records exchange to itself, where no message ever goes."""
    left = list(records)
    if not left:
        return
    if not _find_exchange(api, exchange):
        api.call("PUT", "exchanges", api.vhost, exchange, json=body(Exchange(exchange, "direct")))
    if len(left) >= IMPORT_FROM:
        _import(api, "bindings", [Binding(exchange, exchange, record, to_exchange=True) for record in left])
        stored = read_records(api, exchange)
        left = [record for record in left if record not in stored]
    path = _records_path(api, exchange)
    _in_parallel(lambda record: api.call("POST", *path, json={"routing_key": record}), left)


def read_records(api: Management, exchange: str = names.RECORDS) -> set[str]:
    return {row["routing_key"] for row in api.call("GET", *_records_path(api, exchange), allow=(404,)) or ()}


def remove_records(api: Management, records: Iterable[str]) -> None:
    for record in records:
        api.call("DELETE", *_records_path(api), management.properties_key(record), allow=(404,))


def refuse_if_gone(api: Management) -> None:
    """After a refusal, raise Refusal if the fault is not the object's: the broker, login or vhost is gone."""
    api.call("GET", "exchanges", api.vhost, "amq.direct", params={"disable_stats": "true"})


def _create_all(api: Management, values: list[Value]) -> list[NotCreated]:
    """Create the objects of one step, which are all of one kind."""
    if not values:
        return []
    kind = type(values[0])
    if len(values) >= IMPORT_FROM and kind is not Policy:
        _import(api, _COLLECTIONS[kind], values)
        # An import reports success for an object that it skipped, or that exists with other settings.
        listing = api.call("GET", _COLLECTIONS[kind], api.vhost, params={"disable_stats": "true"})
        present = {management.value_of(kind, row) for row in listing}
        values = [value for value in values if value not in present]
    if kind in (Policy, Queue):
        # Policies come in an order that leaves no org without its delay. Queues come org by org, so
        # under the vhost's queue limit the first orgs are whole.
        results = [_create(api, value) for value in values]
    else:
        results = _in_parallel(lambda value: _create(api, value), values)
    return [result for result in results if result]


def _import(api: Management, collection: str, values: Sequence[Value]) -> None:
    """Import as much as the broker takes. The caller creates the rest singly, and so learns each reason.

    Only an administrator may import, and a request that would pass the queue limit is refused whole.
    """
    with suppress(Refusal):
        for start in range(0, len(values), IMPORT_SIZE):
            part = {collection: [management.definition(each) for each in values[start : start + IMPORT_SIZE]]}
            api.call("POST", "definitions", api.vhost, json=part, timeout=IMPORT_SECONDS)


def _create(api: Management, value: Value) -> NotCreated | None:
    try:
        match value:
            case Vhost():
                api.call("PUT", "vhosts", value.name)
            case Binding():
                api.call("POST", *_binding_path(api, value), json=body(value))
            case _:
                api.call("PUT", _COLLECTIONS[type(value)], api.vhost, value.name, json=body(value))
    except Refusal as refusal:
        refuse_if_gone(api)
        return NotCreated(value, str(refusal))
    return None


def _has_older_version(api: Management, value: Value) -> bool:
    """Tell whether a refused policy was only an update, so that the fail queues still have a delay."""
    if not isinstance(value, Policy):
        return False
    return any(row["name"] == value.name for row in api.call("GET", "policies", api.vhost))


def _in_parallel(call: Callable[[_Item], _Result], items: Sequence[_Item]) -> list[_Result]:
    with ThreadPoolExecutor(PARALLEL_CALLS) as pool:
        return list(pool.map(call, items))


def _binding_path(api: Management, binding: Binding) -> tuple[str, ...]:
    kind = "e" if binding.to_exchange else "q"
    return "bindings", api.vhost, "e", binding.source, kind, binding.destination


def _records_path(api: Management, exchange: str = names.RECORDS) -> tuple[str, ...]:
    return "bindings", api.vhost, "e", exchange, "e", exchange


def in_safe_order(values: Iterable[Value]) -> list[list[Value]]:
    """Group the objects into steps, each of which must end before the next starts. Logins are left out."""
    grouped = Topology.of(dict.fromkeys(values))
    loops = [binding for binding in grouped.retry_bindings if not is_safeguard(binding)]
    into_fail_queues = [binding for binding in loops if names.is_fail_queue(binding.destination)]
    ways_back = [binding for binding in loops if not names.is_fail_queue(binding.destination)]
    procas = [value for value in grouped.exchanges + grouped.queues if not is_safeguard(value)]
    ours = [value for value in grouped if is_safeguard(value)]

    def of_kind(kind: type, among: Iterable[Value]) -> list[Value]:
        return [value for value in among if isinstance(value, kind)]

    in_order = (
        grouped.vhosts,
        *(of_kind(kind, procas) for kind in (Exchange, Queue)),
        *(of_kind(kind, ours) for kind in (Exchange, Policy, Queue, Binding)),
        [policy for policy in grouped.policies if not is_safeguard(policy)],
        into_fail_queues,
        ways_back,
        grouped.routes,
    )
    return [list(step) for step in in_order if step]


def _identity(value: Value) -> Identity:
    """Name an object without its settings. An exchange and a queue may share a name."""
    return type(value), value.name


def _needs(value: Value) -> list[Identity]:
    """List the objects without which this one must not be created."""
    if not isinstance(value, Binding):
        return []
    needed: list[Identity] = [
        (Exchange, value.source),
        (Exchange if value.to_exchange else Queue, value.destination),
    ]
    org = names.org_of(value.source)
    if org is None or value.to_exchange:
        return needed
    fail, retry = names.fail(org), names.retry(org)
    needed += [(Exchange, fail), (Queue, fail), (Exchange, retry)]
    if value.source != fail:
        needed.append(_identity(Binding(fail, fail, "")))
    if value.is_route:
        needed.append(_identity(Binding(retry, value.destination, value.destination)))
        # A message that enters a fail queue with no delay never leaves it, and blocks all those behind it.
        needed.append((Policy, names.DEFAULT_POLICY))
    return needed


def migrate_records(api: Management) -> None:
    """Make an internal `orgpipes.records` anew as an ordinary exchange, with all its records.

    A backup leaves an internal exchange out and keeps its bindings, and then cannot be imported. The name
    stays, so that an older watcher still reads the records. At every moment either this exchange or its
    copy has every record, and all readers read both.
    """
    for _ in range(MIGRATION_TRIES):
        records = with_copies(read_records(api), read_records(api, RECORDS_COPY))
        if _is_internal(api):
            add_records(api, records, RECORDS_COPY)
            if _is_internal(api):  # another run may have finished meanwhile
                api.call("DELETE", "exchanges", api.vhost, RECORDS, allow=(404,))
        add_records(api, records)
        # An older watcher that looked in between has made it internal again, perhaps with a wrong owner.
        stored = read_records(api)
        if not _is_internal(api) and records <= stored:
            remove_records(api, stored - with_copies(stored, records))
            api.call("DELETE", "exchanges", api.vhost, RECORDS_COPY, allow=(404,))
            return
    raise Refusal(f"Something keeps making {RECORDS} internal. Upgrade every running `orgpipes watch`.")


def _is_internal(api: Management) -> bool:
    found = _find_exchange(api, RECORDS)
    return bool(found and found["internal"])


def _find_exchange(api: Management, name: str) -> Any:
    return api.call("GET", "exchanges", api.vhost, name, params={"disable_stats": "true"}, allow=(404,))
