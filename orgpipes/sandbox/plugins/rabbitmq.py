"""An offline pulumi-rabbitmq 3.5. It keeps the official plugin's hazards, so tests fail for real reasons."""

import json
import os
import re
import secrets
import ssl
import threading
from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass, field
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import quote, unquote, urlsplit

from orgpipes.errors import Refusal
from orgpipes.sandbox.plugins.server import Props, require_loopback, serve


class LoopbackApi(threading.local):
    """Calls a management API on this machine, with `http.client`, which starts sooner than httpx.

    Each thread keeps its own connection open.
    """

    def __init__(self, endpoint: str, username: str, password: str, cacert_file: str = "") -> None:
        url = urlsplit(endpoint)
        require_loopback(url.hostname, "RabbitMQ's management API")
        self.connection = HTTPConnection(url.hostname or "", url.port)
        if url.scheme == "https":
            context = ssl.create_default_context(cafile=cacert_file or None)
            context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # the official plugin is no stricter
            self.connection = HTTPSConnection(url.hostname or "", url.port, context=context)
        self.root = f"{url.path.rstrip('/')}/api/"
        credentials = b64encode(f"{username}:{password}".encode()).decode()
        self.headers = {"Authorization": f"Basic {credentials}", "Content-Type": "application/json"}

    def call(self, method: str, *path: str, body: object = None) -> Any:
        """Return the reply's JSON, its Location if it has no body, or None if the object is missing."""
        url = self.root + "/".join(quote(part, safe="") for part in path)
        content = None if body is None else json.dumps(body).encode()
        response, reply = self._send(method, url, content)
        if response.status == 404 and method in ("GET", "DELETE"):
            return None
        if response.status >= 400:
            raise Refusal(f"Error {response.status} from RabbitMQ: {reply.decode(errors='replace')}")
        return json.loads(reply) if reply else response.getheader("Location")

    def _send(self, method: str, url: str, content: bytes | None) -> tuple[HTTPResponse, bytes]:
        was_open = self.connection.sock is not None
        try:
            self.connection.request(method, url, content, self.headers)
            response = self.connection.getresponse()
            return response, response.read()
        except (OSError, HTTPException) as error:
            self.connection.close()
            if was_open:  # the broker closes idle connections, so a new one may work
                return self._send(method, url, content)
            raise Refusal(f"{method} {url}: {error}") from None


@dataclass(frozen=True)
class ResourceType:
    """How one kind of resource is written to the broker, addressed and read back."""

    put: Callable[[LoopbackApi, Props], str]  # writes the object, and returns its id
    path: Callable[[str], list[str]]  # turns an id into the object's path in the API
    outputs: Callable[[Props, Props], Props]  # turns the broker's reply and the last outputs into new ones
    defaults: Props = field(default_factory=dict)
    updatable: tuple[str, ...] = ()  # a change to any other input replaces the object
    named: bool = True  # whether it has the input `name`


def _in_vhost(collection: str) -> Callable[[str], list[str]]:
    def path(id: str) -> list[str]:
        if id.count("@") != 1:
            raise Refusal(f"unable to parse resource id: {id}")
        return [collection, *reversed(id.split("@"))]

    return path


def _put_in_vhost(api: LoopbackApi, collection: str, name: str, vhost: str, body: Props) -> str:
    api.call("PUT", collection, vhost, name, body=body)
    return f"{name}@{vhost}"


def _arguments(values: Props) -> Props:
    return dict(json.loads(values.get("argumentsJson") or "null") or values.get("arguments") or {})


def _read_arguments(live: Props, known: Props) -> Props:
    arguments = live["arguments"]
    if known.get("argumentsJson") or not all(isinstance(value, str) for value in arguments.values()):
        return {"argumentsJson": json.dumps(arguments, sort_keys=True, separators=(",", ":"))}
    return {"arguments": arguments}


def _declare(collection: str) -> Callable[[LoopbackApi, Props], str]:
    def put(api: LoopbackApi, inputs: Props) -> str:
        settings = inputs["settings"]
        body = {"durable": settings.get("durable", False), "auto_delete": settings.get("autoDelete", False)}
        body["arguments"] = _arguments(settings)
        if "type" in settings:
            body["type"] = settings["type"]
        return _put_in_vhost(api, collection, inputs["name"], inputs["vhost"], body)

    return put


def _read_queue(live: Props, known: Props) -> Props:
    settings = {"durable": live["durable"], "autoDelete": live["auto_delete"]}
    settings |= _read_arguments(live, known.get("settings", {}))
    return {"name": live["name"], "vhost": live["vhost"], "settings": settings}


def _read_exchange(live: Props, known: Props) -> Props:
    outputs = _read_queue(live, known)
    return outputs | {"settings": outputs["settings"] | {"type": live["type"]}}


def _put_binding(api: LoopbackApi, inputs: Props) -> str:
    vhost, source, destination, kind = (
        inputs[k] for k in ("vhost", "source", "destination", "destinationType")
    )
    body = {"routing_key": inputs.get("routingKey", ""), "arguments": _arguments(inputs)}
    location = api.call("POST", "bindings", vhost, "e", source, kind[0], destination, body=body)
    key = unquote(location.rpartition("/")[2])
    return "/".join((vhost.replace("%", "%25").replace("/", "%2F"), source, destination, kind, key))


def _binding_path(id: str) -> list[str]:
    vhost, source, destination, kind, key = id.split("/")[:5]
    return ["bindings", unquote(vhost), "e", source, kind[0], destination, key]


def _read_binding(live: Props, known: Props) -> Props:
    return {key: live[key] for key in ("vhost", "source", "destination")} | {
        "destinationType": live["destination_type"],
        "routingKey": live["routing_key"],
        "propertiesKey": live["properties_key"],
        **_read_arguments(live, known),
    }


def _put_policy(api: LoopbackApi, inputs: Props) -> str:
    policy = inputs["policy"]
    body = {"pattern": policy["pattern"], "priority": int(policy["priority"]), "apply-to": policy["applyTo"]}
    body["definition"] = {
        key: int(value) if re.fullmatch(r"[+-]?\d+", str(value)) else value
        for key, value in policy["definition"].items()
    }
    return _put_in_vhost(api, "policies", inputs["name"], inputs["vhost"], body)


def _read_policy(live: Props, known: Props) -> Props:
    policy = {"pattern": live["pattern"], "priority": live["priority"], "applyTo": live["apply-to"]}
    policy["definition"] = {key: str(value) for key, value in live["definition"].items()}
    return {"name": live["name"], "vhost": live["vhost"], "policy": policy}


def _put_vhost(api: LoopbackApi, inputs: Props) -> str:
    body = {"description": inputs.get("description", ""), "tracing": inputs.get("tracing", False)}
    if queue_type := inputs.get("defaultQueueType"):
        body["default_queue_type"] = queue_type
    api.call("PUT", "vhosts", inputs["name"], body=body)
    return str(inputs["name"])


def _put_user(api: LoopbackApi, inputs: Props) -> str:
    body = {"password": inputs["password"], "tags": ",".join(inputs.get("tags") or [])}
    api.call("PUT", "users", inputs["name"], body=body)
    return str(inputs["name"])


def _put_permissions(api: LoopbackApi, inputs: Props) -> str:
    return _put_in_vhost(api, "permissions", inputs["user"], inputs["vhost"], inputs["permissions"])


def _read_permissions(live: Props, known: Props) -> Props:
    permissions = {key: live[key] for key in ("configure", "write", "read")}
    return {"user": live["user"], "vhost": live["vhost"], "permissions": permissions}


RESOURCE_TYPES = {
    "Exchange": ResourceType(_declare("exchanges"), _in_vhost("exchanges"), _read_exchange, {"vhost": "/"}),
    "Queue": ResourceType(_declare("queues"), _in_vhost("queues"), _read_queue, {"vhost": "/"}),
    "Binding": ResourceType(_put_binding, _binding_path, _read_binding, named=False),
    "Policy": ResourceType(_put_policy, _in_vhost("policies"), _read_policy, updatable=("policy",)),
    "VHost": ResourceType(
        _put_vhost,
        lambda id: ["vhosts", id],
        lambda live, known: {key: live[key] for key in ("name", "description", "tracing")},
        updatable=("description", "defaultQueueType", "tracing"),
    ),
    "User": ResourceType(
        _put_user,
        lambda id: ["users", id],
        lambda live, known: {"name": live["name"]} | ({"tags": live["tags"]} if live["tags"] else {}),
        updatable=("password", "tags"),
    ),
    "Permissions": ResourceType(
        _put_permissions,
        _in_vhost("permissions"),
        _read_permissions,
        {"vhost": "/"},
        updatable=("permissions",),
        named=False,
    ),
}


def _resource_type(token: str) -> ResourceType:
    name = token.rpartition(":")[2]
    if name not in RESOURCE_TYPES:
        known = ", ".join(RESOURCE_TYPES)
        raise Refusal(f"The offline plugin has no {token}; it has {known}. Install the official one.")
    return RESOURCE_TYPES[name]


def _comparable(value: Any, key: str = "") -> Any:
    """Drop empty values and normalise JSON text, since Terraform sees no difference in either."""
    if key == "argumentsJson" and value.startswith("{"):
        return json.dumps(json.loads(value), sort_keys=True)
    if isinstance(value, dict):
        return {key: _comparable(item, key) for key, item in value.items() if item and key != "__defaults"}
    return value


class RabbitMQProvider:
    api: LoopbackApi

    def configure(self, config: Props) -> None:
        values = []
        for key in ("endpoint", "username", "password"):
            values.append(config.get(key) or os.environ.get(f"RABBITMQ_{key.upper()}", ""))
            if not values[-1]:
                raise Refusal(f"Provider is missing a required configuration key: rabbitmq:{key}")
        values.append(config.get("cacertFile") or os.environ.get("RABBITMQ_CACERT", ""))
        self.api = LoopbackApi(*values)

    def check(self, kind: str, name: str, old_inputs: Props, inputs: Props) -> Props:
        checked: Props = _resource_type(kind).defaults | inputs | {"__defaults": []}
        if _resource_type(kind).named and "name" not in inputs:
            # Pulumi makes up a name once, and keeps it in later runs.
            checked["__defaults"] = ["name"]
            if "name" in old_inputs.get("__defaults", []):
                checked["name"] = old_inputs["name"]
            else:
                checked["name"] = f"{name}-{secrets.token_hex(4)[:7]}"
        return checked

    def compared(self, kind: str, old_inputs: Props, outputs: Props, inputs: Props) -> tuple[Props, Props]:
        return _comparable(outputs | {"propertiesKey": None}), _comparable(inputs)

    def replaces(self, kind: str, path: str) -> bool:
        return not path.startswith(_resource_type(kind).updatable)

    def deletes_first(self, kind: str, inputs: Props) -> bool:
        return _resource_type(kind).named and "name" not in inputs.get("__defaults", [])

    def create(self, kind: str, inputs: Props) -> tuple[str, Props]:
        id = _resource_type(kind).put(self.api, inputs)
        return id, self._outputs(kind, id, inputs) or {}

    def read(self, kind: str, id: str, inputs: Props, outputs: Props) -> tuple[Props, Props] | None:
        live = self._outputs(kind, id, outputs)
        if live is None:
            return None
        if not inputs:  # an import
            return live, live
        return {key: value for key, value in live.items() if key in inputs}, live

    def update(self, kind: str, id: str, outputs: Props, inputs: Props) -> Props:
        return self.create(kind, inputs)[1]

    def delete(self, kind: str, id: str, outputs: Props) -> None:
        self.api.call("DELETE", *_resource_type(kind).path(id))  # even a queue that holds messages

    def _outputs(self, kind: str, id: str, known: Props) -> Props | None:
        live = self.api.call("GET", *_resource_type(kind).path(id))
        if not live:
            return None
        known = {key: value for key, value in known.items() if key != "__defaults"}
        return known | _resource_type(kind).outputs(live, known)


if __name__ == "__main__":
    serve(RabbitMQProvider(), "3.5.3")
