"""Values as the management API and definitions files spell them."""

import re
from typing import Any

from orgpipes.topology import names
from orgpipes.topology.live import NOTHING
from orgpipes.topology.values import (
    Binding,
    Exchange,
    Login,
    Policy,
    Queue,
    Value,
    Vhost,
    keeps_dead_letters,
    pairs,
)

_DURABLE = {"durable": True, "auto_delete": False}


def body(value: Value) -> dict[str, object]:
    """Build the body of the request that creates an object."""
    match value:
        case Vhost():
            return {}
        case Exchange():
            return {"type": value.type, **_DURABLE, "internal": False, "arguments": dict(value.arguments)}
        case Queue():
            return {**_DURABLE, "arguments": dict(value.arguments)}
        case Binding():
            return {"routing_key": value.key, "arguments": dict(value.arguments)}
        case Login():
            return {"configure": NOTHING, "write": NOTHING, "read": value.read}
        case Policy():
            # Convert as the Pulumi provider does, so that both write the same policy.
            keys: dict[str, object] = {
                key: int(text) if re.fullmatch("-?[0-9]+", text) else text for key, text in value.definition
            }
            if keys.get("ha-mode") == "nodes":
                keys["ha-params"] = str(keys.get("ha-params", "")).split(",")
            return {
                "pattern": value.pattern,
                "priority": value.priority,
                "apply-to": value.apply_to,
                "definition": keys,
            }


def definition(value: Value) -> dict[str, object]:
    """Build an object's entry in the definitions of one vhost."""
    if isinstance(value, Binding):
        kind = "exchange" if value.to_exchange else "queue"
        ends = {"source": value.source, "destination": value.destination, "destination_type": kind}
        return {**ends, **body(value)}
    return {"name": value.name, **body(value)}


def record_definition(record: str, exchange: str = names.RECORDS) -> dict[str, object]:
    return definition(Binding(exchange, exchange, record, to_exchange=True))


def binding_of(row: dict[str, Any]) -> Binding | None:
    """Read a row of a list of bindings. Gives None for a kind that we never create."""
    ends = row["source"], row["destination"], row["routing_key"]
    to_exchange, arguments = row["destination_type"] != "queue", row.get("arguments")
    if not (to_exchange or arguments):
        return Binding(*ends)
    binding = Binding(*ends, to_exchange=to_exchange, arguments=pairs(arguments or {}))
    return binding if keeps_dead_letters(binding) else None


def value_of(kind: type, row: dict[str, Any]) -> Value | None:
    """Read a row of a list of exchanges, queues or bindings. Gives None for one that we never create."""
    if kind is Binding:
        return binding_of(row)
    arguments = dict(row.get("arguments") or {})
    if not row.get("durable") or row.get("auto_delete"):
        return None
    if kind is Exchange:
        return Exchange(row["name"], row["type"])
    arguments.pop("x-queue-type", None)  # the broker adds the vhost's default by itself
    return Queue(row["name"], pairs(arguments))


def properties_key(key: str) -> str:
    """Spell a binding key as the last part of the binding's URL.

    The broker gives `~`, `+`, `null` and `undefined` meanings of their own there, so every byte is escaped.
    """
    return "".join(f"%{byte:02X}" for byte in key.encode()) or "~"
