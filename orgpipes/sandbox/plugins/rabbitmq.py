"""An offline pulumi-rabbitmq 3.5. It keeps the official plugin's hazards, so tests fail for real reasons."""

import json
import os
import secrets
from typing import Any

from orgpipes.errors import Refusal
from orgpipes.sandbox.plugins.management import Management
from orgpipes.sandbox.plugins.rabbitmq_objects import KINDS, Kind
from orgpipes.sandbox.plugins.server import Props, serve


def _kind(token: str) -> Kind:
    if kind := KINDS.get(token.rpartition(":")[2]):
        return kind
    raise Refusal(f"The offline plugin has no {token}; it has {', '.join(KINDS)}. Install the official one.")


def _normal(value: Any, key: str = "") -> Any:
    """As Terraform compares: an empty value equals a missing one, and JSON text is compared parsed."""
    if key == "argumentsJson" and value.startswith("{"):
        return json.dumps(json.loads(value), sort_keys=True)
    if isinstance(value, dict):
        return {key: _normal(item, key) for key, item in value.items() if item and key != "__defaults"}
    return value


class RabbitMQ:
    api: Management

    def configure(self, config: Props) -> None:
        values = []
        for key in ("endpoint", "username", "password"):
            values.append(config.get(key) or os.environ.get(f"RABBITMQ_{key.upper()}", ""))
            if not values[-1]:
                raise Refusal(f"Provider is missing a required configuration key: rabbitmq:{key}")
        self.api = Management(*values)

    def check(self, kind: str, name: str, old_inputs: Props, inputs: Props) -> Props:
        checked: Props = _kind(kind).defaults | inputs | {"__defaults": []}
        if _kind(kind).named and "name" not in inputs:
            kept = old_inputs.get("name") if "name" in old_inputs.get("__defaults", []) else None
            checked |= {"name": kept or f"{name}-{secrets.token_hex(4)[:7]}", "__defaults": ["name"]}
        return checked

    def compared(self, kind: str, old_inputs: Props, outputs: Props, inputs: Props) -> tuple[Props, Props]:
        return _normal(outputs | {"propertiesKey": None}), _normal(inputs)

    def replaces(self, kind: str, path: str) -> bool:
        return not path.startswith(_kind(kind).updatable)

    def deletes_first(self, kind: str, inputs: Props) -> bool:
        return _kind(kind).named and "name" not in inputs.get("__defaults", [])

    def create(self, kind: str, inputs: Props) -> tuple[str, Props]:
        id = _kind(kind).put(self.api, inputs)
        return id, self._outputs(kind, id, inputs) or {}

    def read(self, kind: str, id: str, inputs: Props, outputs: Props) -> tuple[Props, Props] | None:
        live = self._outputs(kind, id, outputs)
        if live is None:
            return None
        return {key: value for key, value in live.items() if key in inputs or not inputs}, live

    def update(self, kind: str, id: str, outputs: Props, inputs: Props) -> Props:
        return self.create(kind, inputs)[1]

    def delete(self, kind: str, id: str, outputs: Props) -> None:
        self.api.call("DELETE", *_kind(kind).path(id))  # whatever it holds

    def _outputs(self, kind: str, id: str, known: Props) -> Props | None:
        live = self.api.call("GET", *_kind(kind).path(id))
        known = {key: value for key, value in known.items() if key != "__defaults"}
        return live and known | _kind(kind).outputs(live, known)


if __name__ == "__main__":
    serve(RabbitMQ(), "3.5.3")
