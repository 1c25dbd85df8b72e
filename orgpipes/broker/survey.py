"""Reads a whole vhost, its users and the cluster's health. At rest that takes a fixed number of requests."""

import base64
import binascii
import time
from collections import defaultdict
from collections.abc import Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any
from urllib.parse import quote

from orgpipes.broker import history, management
from orgpipes.broker.history import Row
from orgpipes.broker.management import DENIED, MANGLED_BY_PROXY, Management
from orgpipes.config.stack import ManagementSettings
from orgpipes.errors import Refusal
from orgpipes.topology.live import Live, LiveExchange, LiveNode, LiveQueue, LiveUser
from orgpipes.topology.names import LOGIN_TAG, RECORDS, RECORDS_COPY
from orgpipes.topology.records import with_copies
from orgpipes.topology.values import Binding, Pairs, Policy, is_safeguard, pairs

_USUAL_FLAGS = {"durable": True, "auto_delete": False, "internal": False, "exclusive": False}
_QUEUE_COLUMNS = (
    "name,vhost,type,state,durable,auto_delete,exclusive,arguments,messages,consumers,idle_since,"
    "messages_unacknowledged,message_stats.deliver,message_stats.get,message_stats.ack,"
    "message_stats.deliver_get_details.rate,message_stats.ack_details.rate"
)
_EXCHANGE_COLUMNS = "name,vhost,type,durable,auto_delete,internal,arguments,message_stats.publish_in"
_BINDING_COLUMNS = "source,destination,destination_type,routing_key,arguments"
_BINDING_TABLES = ("rabbit_khepri_binding", "rabbit_route")  # with Khepri, and with Mnesia
_ALARM_FIELDS = {"disk_free_alarm": "disk space", "mem_alarm": "memory"}
_ALGORITHMS = {f"rabbit_password_hashing_{name}": name for name in ("sha256", "sha512", "md5")}
DOWN_STATES = ("down", "crashed", "stopped", "minority")


def survey(settings: ManagementSettings) -> Live:
    """Read the vhost and the broker's health. No connection or thread outlasts the call."""
    with Management(settings) as api:
        try:
            return _survey(api, settings)
        except KeyError as error:
            problem = f"lacks the field {error}"
        except (TypeError, AttributeError, ValueError) as error:
            problem = f"has an unknown shape ({type(error).__name__})"
    raise Refusal(
        f"A reply from {api.endpoint} {problem}, so the broker cannot be checked. "
        "Look for a proxy that changes replies, and for a release of orgpipes that knows this broker."
    )


def survey_wiring(api: Management, timeout: float) -> Live | None:
    """Read only the policies, the bindings and the records, at a fraction of a whole survey's cost.

    Gives None for a missing vhost or an odd reply, which `survey` can explain.
    """
    with suppress(KeyError, TypeError, AttributeError, ValueError):
        listing = partial(api.call, "GET", allow=(404,), timeout=timeout)
        live = Live("", policies=tuple(map(_policy, listing("policies", api.vhost))))
        return _with_bindings(live, listing("bindings", api.vhost, params={"columns": _BINDING_COLUMNS}))
    return None


def wiring_checksum(api: Management, node: str, timeout: float) -> object:
    """Give a value that changes when a policy does, or when any vhost gains or loses a binding.

    It costs the broker milliseconds, however many bindings there are: RabbitMQ has no count of those, but
    every node tells how many bytes its table of them takes. Gives None without the monitoring tag.
    """
    policies = api.call("GET", "policies", api.vhost, allow=(404,), timeout=timeout)
    with suppress(Refusal, KeyError, TypeError):
        tables = api.call("GET", "nodes", node, "memory", "ets", timeout=timeout)["ets_tables_memory"]
        if sizes := {name: tables[name] for name in tables if name.startswith(_BINDING_TABLES)}:
            return policies, sizes
    return None


def bindings_from(api: Management, exchanges: Collection[str]) -> Iterator[Binding]:
    """List every binding of any kind that a message can follow from these exchanges, but for our own."""
    unread, seen = list(exchanges), {*exchanges}
    while unread:
        path = "exchanges", api.vhost, unread.pop(0), "bindings", "source"
        for binding in map(management.any_binding, api.call("GET", *path, allow=(404,)) or ()):
            if is_safeguard(binding):
                continue
            yield binding
            if binding.to_exchange and binding.destination not in seen:
                seen.add(binding.destination)
                unread.append(binding.destination)


def _survey(api: Management, settings: ManagementSettings) -> Live:
    columns = "rabbitmq_version,disable_stats,rates_mode"
    overview = api.first_call("overview", "rabbitmq_version", params={"columns": columns})
    version = str(overview["rabbitmq_version"])
    vhosts = {row["name"]: row for row in api.call("GET", "vhosts", params={"disable_stats": "true"})}
    vhost = vhosts.get(api.vhost)
    if vhost is not None:
        _refuse_mangled_paths(api)
        live = _read_vhost(api, vhost, version)
    elif settings.creates_vhost:
        live = Live(version, vhost_exists=False)
    else:
        raise Refusal(
            f"The broker has no vhost {api.vhost!r} that the user {api.username!r} can see. "
            "Correct `vhost`, or have it created: pulumi config set manageVhost true"
        )
    live = replace(live, statistics_off=_statistics_off(overview))
    live = _with_health(api, live, (vhost or {}).get("cluster_state") or {})
    live = history.with_history(api, live, history.queues_in_trouble(live))
    return _with_users(api, live) if settings.has_logins else live


def _statistics_off(overview: Row) -> str:
    if overview.get("disable_stats"):  # either setting gives this
        setting = "management_agent.disable_metrics_collector or management.disable_stats"
    elif overview.get("rates_mode") == "none":
        setting = "management.rates_mode"
    else:
        return ""
    return (
        f"Its setting {setting} turns its statistics off. "
        "Take that out of rabbitmq.conf and conf.d on every node, and restart each in turn."
    )


def _refuse_mangled_paths(api: Management) -> None:
    """Ask for an exchange that every vhost has, to see whether the vhost's name reaches the broker whole.

    Lists alone would not show it: on a broker with one vhost they look right, and deletes silently miss.
    """
    if quote(api.vhost, safe="") == api.vhost:
        return
    params = {"disable_stats": "true"}
    exchange = api.call("GET", "exchanges", api.vhost, "amq.direct", params=params, allow=(400, 404, 405))
    if not isinstance(exchange, dict):
        raise Refusal(
            f"{api.endpoint} lists the vhost {api.vhost!r}, but a request that names it "
            f"is answered for another vhost or for none. {MANGLED_BY_PROXY}"
        )


def _read_vhost(api: Management, vhost: Row, version: str) -> Live:
    def listing(kind: str, **params: object) -> Any:
        return api.call("GET", kind, api.vhost, params=params)

    def optional_listing(kind: str) -> Any:
        return api.call("GET", kind, api.vhost, allow=(*DENIED, 404))

    with ThreadPoolExecutor() as pool:
        queues = pool.submit(listing, "queues", columns=_QUEUE_COLUMNS)
        exchanges = pool.submit(listing, "exchanges", columns=_EXCHANGE_COLUMNS)
        bindings = pool.submit(listing, "bindings")
        policies = pool.submit(listing, "policies")
        operator_policies = pool.submit(optional_listing, "operator-policies")
        limits = pool.submit(optional_listing, "vhost-limits")

    optional = {"operator policies": operator_policies, "the vhost's limits": limits}
    default_type = vhost.get("default_queue_type")
    if default_type not in ("quorum", "stream"):
        default_type = "classic"
    live = Live(
        version,
        default_queue_type=default_type,
        exchanges={row["name"]: _exchange(row) for row in exchanges.result()},
        queues={row["name"]: _queue(row, default_type) for row in queues.result()},
        policies=tuple(map(_policy, policies.result())),
        operator_policies=tuple(map(_policy, operator_policies.result() or ())),
        max_queues=_max_queues(limits.result()),
        unreadable=tuple(what for what, reply in optional.items() if reply.result() is None),
    )
    return _with_bindings(live, bindings.result())


def _with_bindings(live: Live, rows: list[Row]) -> Live:
    bindings, other_sources = set(), set()
    lines: dict[str, set[str]] = {RECORDS: set(), RECORDS_COPY: set()}
    for row in rows:
        source = row["source"]
        if not source:  # every queue is bound to the default exchange, whose name is empty
            continue
        if source in lines:
            lines[source].add(row["routing_key"])
        elif binding := management.binding_of(row):
            bindings.add(binding)
        else:
            other_sources.add(source)
    records = with_copies(lines[RECORDS], lines[RECORDS_COPY])
    return replace(
        live, bindings=frozenset(bindings), other_sources=frozenset(other_sources), records=records
    )


def _traits(row: Row) -> Pairs:
    """Return a queue's or an exchange's arguments, and each flag that has not its usual value."""
    traits = dict(row.get("arguments") or {})
    for flag, usual in _USUAL_FLAGS.items():
        if row.get(flag, usual) != usual:
            traits[flag] = str(not usual).lower()
    return pairs(traits) if traits else ()


def _exchange(row: Row) -> LiveExchange:
    return LiveExchange(row["type"], _traits(row), published=_total(row, "publish_in"))


def _total(row: Row, counter: str) -> int:
    """The broker lists a counter only once it has counted something."""
    return int((row.get("message_stats") or {}).get(counter, 0))


def _rate(row: Row, counter: str) -> float:
    return float((row.get("message_stats") or {}).get(f"{counter}_details", {}).get("rate", 0))


def _queue(row: Row, default_type: str) -> LiveQueue:
    # The broker adds the vhost's default type to the arguments by itself.
    implied = ("x-queue-type", default_type)
    return LiveQueue(
        traits=tuple(trait for trait in _traits(row) if trait != implied),
        type=row.get("type") or default_type,
        messages=row.get("messages"),
        consumers=row.get("consumers"),
        idle_seconds=_seconds_since(row["idle_since"]) if row.get("idle_since") else 0,
        down_state=row["state"] if row.get("state") in DOWN_STATES else "",
        unacked=row.get("messages_unacknowledged") or 0,
        delivered=_total(row, "deliver") + _total(row, "get"),
        acked=_total(row, "ack"),
        is_short_of_acks=_rate(row, "deliver_get") > 2 * _rate(row, "ack"),
    )


def _seconds_since(text: str) -> float:
    since = datetime.fromisoformat(text)
    return time.time() - since.replace(tzinfo=since.tzinfo or UTC).timestamp()


def _policy(row: Row) -> Policy:
    definition = pairs(row["definition"])
    return Policy(row["name"], row["pattern"], row.get("priority", 0), definition, row.get("apply-to", "all"))


def _max_queues(limits: list[Row] | None) -> int | None:
    limit = limits[0].get("value", {}).get("max-queues", -1) if limits else -1
    return limit if limit >= 0 else None  # to the broker, a negative limit is none


def _with_health(api: Management, live: Live, vhost_states: dict[str, str]) -> Live:
    """Fill in `alarms` and `nodes`. What cannot be read is listed in `unreadable`, and stops nothing.

    `vhost_states` gives the vhost's state on each running node. Any user may see that, and no more.
    """
    alarms, rows = _alarms(api), _node_rows(api)
    unreadable = list(live.unreadable)
    if alarms is None:  # a gateway may put its own page in the place of the health check's 503
        alarms = _alarms_in_statistics(rows)
    if alarms is None:
        unreadable.append("alarms")
    if not rows:
        unreadable.append("stopped nodes")
    if not any("partitions" in row for row in rows.values()) and not live.statistics_off:  # one of them
        unreadable.append("network partitions")
    nodes = tuple(
        LiveNode(
            name,
            is_running=rows.get(name, {}).get("running", vhost_states.get(name) != "nodedown"),
            serves_vhost=vhost_states.get(name, "running") == "running",
            cut_off_from=tuple(rows.get(name, {}).get("partitions") or ()),
        )
        for name in sorted(rows.keys() | vhost_states.keys())
    )
    return replace(live, alarms=alarms or (), nodes=nodes, unreadable=tuple(unreadable))


def _alarms(api: Management) -> tuple[str, ...] | None:
    """Ask the health check, which any user may do, and which does not lag as the statistics do."""
    try:
        reply = api.call("GET", "health", "checks", "alarms", accept=(503,), timeout=20)
    except Refusal:
        return None
    if not isinstance(reply, dict) or "status" not in reply:
        return None
    if reply["status"] == "ok":
        return ()
    described = (
        f"{alarm.get('resource', 'resource')} alarm on {alarm.get('node', 'a node')}"
        for alarm in reply.get("alarms") or [{}]
    )
    return tuple(sorted(described))


def _alarms_in_statistics(rows: dict[str, Row]) -> tuple[str, ...] | None:
    if not any(_ALARM_FIELDS.keys() <= row.keys() for row in rows.values()):
        return None
    return tuple(
        f"{resource} alarm on {name}"
        for field, resource in _ALARM_FIELDS.items()
        for name, row in rows.items()
        if row.get(field)
    )


def _node_rows(api: Management) -> dict[str, Row]:
    columns = ",".join(["name", "running", "partitions", *_ALARM_FIELDS])
    try:
        rows = api.call("GET", "nodes", params={"columns": columns}, timeout=20)
        return {row["name"]: row for row in rows}
    except (Refusal, KeyError, TypeError):
        return {}


def _with_users(api: Management, live: Live) -> Live:
    """Fill in `users` and `connections`, or `users_hidden` for any but an administrator."""
    rows = api.call("GET", "users", allow=DENIED)
    if rows is None:
        return replace(live, users_hidden=True)
    granted = api.call("GET", "vhosts", api.vhost, "permissions") if live.vhost_exists else []
    permissions = {row["user"]: (row["configure"], row["write"], row["read"]) for row in granted}
    users = {row["name"]: _user(row, permissions.get(row["name"])) for row in rows}
    logins = {name for name, user in users.items() if LOGIN_TAG in user.tags}
    if any(users[name].password_hash is None for name in logins):
        live = replace(live, unreadable=(*live.unreadable, "the password hashes of the client logins"))
    return replace(live, users=users, connections=_peers(api, logins) if live.vhost_exists else {})


def _user(row: Row, permissions: tuple[str, str, str] | None) -> LiveUser:
    algorithm = _ALGORITHMS.get(row.get("hashing_algorithm", ""))
    if algorithm and _is_base64(row.get("password_hash")):
        return LiveUser(tuple(row["tags"]), permissions, row["password_hash"], algorithm)
    return LiveUser(tuple(row["tags"]), permissions, password_hash=None)


def _is_base64(text: Any) -> bool:
    try:
        base64.b64decode(text, validate=True)
    except (binascii.Error, TypeError):
        return False
    return True


def _peers(api: Management, logins: set[str]) -> dict[str, tuple[str, ...]] | None:
    """Return the host of each open connection, by login. None where the broker does not list them."""
    try:
        rows = api.call("GET", "vhosts", api.vhost, "connections", params={"columns": "user,peer_host"})
    except Refusal:  # before 4.2.7 it could answer 500 while a STOMP client was connected
        return None
    peers = defaultdict(list)
    for row in rows:
        if row.get("user") in logins:
            peers[row["user"]].append(str(row.get("peer_host", "an unknown host")))
    return {login: tuple(sorted(hosts)) for login, hosts in peers.items()}
