"""Reads the cluster's alarms and nodes, as far as the user may see them."""

from dataclasses import replace
from typing import Any

from orgpipes.broker.management import Management
from orgpipes.errors import Refusal
from orgpipes.topology.live import Live, LiveNode

_ALARM_FIELDS = {"disk_free_alarm": "disk space", "mem_alarm": "memory"}


def with_health(api: Management, live: Live, vhost_states: dict[str, str]) -> Live:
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


def _alarms_in_statistics(rows: dict[str, dict[str, Any]]) -> tuple[str, ...] | None:
    if not any(_ALARM_FIELDS.keys() <= row.keys() for row in rows.values()):
        return None
    return tuple(
        f"{resource} alarm on {name}"
        for field, resource in _ALARM_FIELDS.items()
        for name, row in rows.items()
        if row.get(field)
    )


def _node_rows(api: Management) -> dict[str, dict[str, Any]]:
    columns = ",".join(["name", "running", "partitions", *_ALARM_FIELDS])
    try:
        rows = api.call("GET", "nodes", params={"columns": columns}, timeout=20)
        return {row["name"]: row for row in rows}
    except (Refusal, KeyError, TypeError):
        return {}
