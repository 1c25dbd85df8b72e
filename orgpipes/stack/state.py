"""A stack's state: the names that it stores, and its resources read back as values.

Type tokens, resource names and output names never change without an alias.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from orgpipes.errors import Refusal
from orgpipes.topology import names
from orgpipes.topology.values import (
    Binding,
    Exchange,
    Login,
    Pairs,
    Policy,
    Queue,
    Topology,
    Value,
    Vhost,
    pairs,
)

ORG = "orgpipes:index:Org"
SHARED = "orgpipes:index:Shared"
REPUBLISHER = "orgpipes:index:Republisher"
PROTECTION = "orgpipes:index:Protection"

# `destroy` runs no program, and with --skip-preview an engine without hooks deletes until it meets a
# protected resource. It starts with whatever has the longest chain of dependencies. So these components are
# nested, each in the one before, more deeply than any route, and the innermost is protected.
PROTECTION_NAMES = (*(f"protect.{depth}" for depth in range(1, 8)), "protect-is-on")

TOKENS: dict[type[Value], str] = {
    Vhost: "rabbitmq:index/vHost:VHost",
    Policy: "rabbitmq:index/policy:Policy",
    Exchange: "rabbitmq:index/exchange:Exchange",
    Queue: "rabbitmq:index/queue:Queue",
    Binding: "rabbitmq:index/binding:Binding",
    Login: "rabbitmq:index/permissions:Permissions",
}
USER = "rabbitmq:index/user:User"
JOB = "gcp:cloudrunv2/job:Job"

REPUBLISHER_OUTPUT = "republisher"
PASSWORDS = "clientPasswords"
CLIENT_RECORDS = "clientRecords"
CLAIMED_AS = "vhostClaimedAs"  # the claim in the broker's record of the stack


def component_name(org: int | None) -> str:
    return "shared" if org is None else f"org.{org}"


def resource_name(value: Value, org: int | None) -> str:
    match value:
        case Vhost():
            return "vhost"
        case Login():
            number = names.login_number(value.name)
            return f"org.{org}.client" if number == 1 else f"org.{org}.client.{number}"
        case Binding():
            return value.name.replace("*", "%2A")  # in a target, * matches anything
        case _:
            return value.name


def urns(prefix: str, org: int | None, topology: Topology) -> Iterator[str]:
    """Of a component and all its children. `prefix` is `urn:pulumi:STACK::PROJECT::`."""
    yield f"{prefix}{SHARED if org is None else ORG}::{component_name(org)}"
    for depth, name in enumerate(PROTECTION_NAMES if org is None else (), 1):
        yield f"{prefix}{SHARED}{f'${PROTECTION}' * depth}::{name}"
    for value in topology:
        yield from value_urns(prefix, org, value)


def value_urns(prefix: str, org: int | None, value: Value) -> list[str]:
    tokens = [TOKENS[Login], USER] if isinstance(value, Login) else [TOKENS[type(value)]]
    return [
        f"{prefix}{SHARED if org is None else ORG}${token}::{resource_name(value, org)}" for token in tokens
    ]


KNOWN_VERSIONS = (3, 4)

_COMPONENT = re.compile(r"shared|org\.(?P<org>[0-9]+)")
_DEFAULT_PROVIDER = re.compile(r"::pulumi:providers:(?P<package>[\w-]+)::default_(?P<version>\d+_\d+_\d+)")
_KINDS = {token: kind for kind, token in TOKENS.items()}


@dataclass(frozen=True)
class State:
    """Both maps go by org id, with None for the shared component."""

    topologies: dict[int | None, Topology] = field(default_factory=dict)
    urns: dict[int | None, list[str]] = field(default_factory=dict)
    outputs: dict[str, Any] = field(default_factory=dict)
    prefix: str = ""  # of every URN; unknown while the stack is empty
    vhost: str | None = None
    protected: bool = False
    republisher_resources: int = 0
    own_resources: int = 0  # of the user's own program
    image: str | None = None  # of the republisher's job
    # The URNs of the user's own resources, by the package and the version of their default provider.
    own_urns: dict[tuple[str, str], list[str]] = field(default_factory=dict)

    @property
    def is_empty(self) -> bool:
        return not self.outputs and not self.urns

    def of(self, org: int | None) -> Topology:
        return self.topologies.get(org) or Topology()

    def has(self, org: int | None, value: Value) -> bool:
        """Exchanges and queues count by name: a refresh can overwrite settings that Pulumi ignores."""
        listed = self.of(org)
        if isinstance(value, Exchange | Queue):
            return any(type(other) is type(value) and other.name == value.name for other in listed)
        return value in listed

    @property
    def client_records(self) -> frozenset[str]:
        return frozenset(self.outputs.get(CLIENT_RECORDS, ()))


class _Resource(msgspec.Struct):
    """Only what is used is decoded, since a large fleet's state is tens of megabytes."""

    urn: str
    type: str
    parent: str = ""
    provider: str = ""
    protect: bool = False
    inputs: dict[str, Any] = {}
    outputs: msgspec.Raw = msgspec.Raw(b"{}")


class _Deployment(msgspec.Struct):
    resources: list[_Resource] = []


class _Checkpoint(msgspec.Struct):
    latest: _Deployment | None = None
    imported: _Deployment | None = msgspec.field(default=None, name="Latest")  # as `stack import` spells it


class _Export(msgspec.Struct):
    version: int | None = None
    deployment: _Deployment | msgspec.UnsetType | None = msgspec.UNSET  # in an export
    checkpoint: _Checkpoint | None = None  # in a file backend's own file


def parse(text: str | bytes) -> State:
    """Read an export, or a file backend's own file. A guard must never take an unknown shape for empty."""
    try:
        export = msgspec.json.decode(text, type=_Export)
    except msgspec.DecodeError as error:
        raise Refusal(
            f"The stack's state cannot be read: {error}. If another run is writing it, try again. "
            "Otherwise put back the .bak file beside it, or a copy from the backend's backups folder."
        ) from None
    try:
        return _state(_resources(export))
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise Refusal(
            f"The stack's state has a shape that this orgpipes does not know ({error!r}). "
            "Upgrade orgpipes, or use the Pulumi version that last deployed this stack."
        ) from None


def _resources(export: _Export) -> list[_Resource]:
    if export.version not in KNOWN_VERSIONS:
        raise ValueError(f"its version is {export.version}")
    if export.checkpoint:
        latest = export.checkpoint.latest or export.checkpoint.imported
        return latest.resources if latest else []
    if export.deployment is msgspec.UNSET:
        raise ValueError("it has no deployment")
    return export.deployment.resources if export.deployment else []


def _state(resources: list[_Resource]) -> State:
    """Our components under other names belong to the user's own program, and are passed over."""
    values: dict[int | None, list[Value]] = defaultdict(list)
    urns = defaultdict(list)
    outputs, prefix, vhost, protected, republisher, own = {}, "", None, False, 0, 0
    image, own_urns = None, defaultdict(list)
    for resource in resources:
        stack, project, types, name = resource.urn.split("::", 3)
        component_type, _, own_type = types.partition("$")
        component = resource.parent.rpartition("::")[2] if own_type else name
        if resource.type == PROTECTION and name in PROTECTION_NAMES:
            component = "shared"
        if component_type == "pulumi:pulumi:Stack":
            outputs, prefix = msgspec.json.decode(resource.outputs), f"{stack}::{project}::"
        elif (component_type, component) == (REPUBLISHER, "republisher"):
            republisher += 1
            if resource.type == JOB:
                with suppress(LookupError):  # the user's own program can make a part of it secret
                    image = resource.inputs["template"]["template"]["containers"][0]["image"]
        elif component_type in (ORG, SHARED) and (match := _COMPONENT.fullmatch(component)):
            org = int(match["org"]) if match["org"] else None
            urns[org].append(resource.urn)
            protected |= resource.protect
            if kind := _KINDS.get(resource.type):
                vhost = resource.inputs.get("vhost", vhost)
                values[org].append(_value(kind, resource.inputs))
        elif not resource.type.startswith("pulumi:providers:"):
            own += 1
            if provider := _DEFAULT_PROVIDER.search(resource.provider):
                own_urns[provider["package"], provider["version"].replace("_", ".")].append(resource.urn)
    outputs.pop(PASSWORDS, None)  # still encrypted; the program derives them afresh
    topologies = {org: Topology.of(values[org]) for org in urns}
    return State(
        topologies, dict(urns), outputs, prefix, vhost, protected, republisher, own, image, dict(own_urns)
    )


def _value(kind: type[Value], inputs: dict[str, Any]) -> Value:
    if kind is Binding:
        ends = inputs["source"], inputs["destination"], inputs.get("routingKey", "")
        to_exchange = inputs.get("destinationType") == "exchange"
        return Binding(*ends, to_exchange=to_exchange, arguments=_table(inputs.get("arguments")))
    if kind is Exchange:
        return Exchange(
            inputs["name"], inputs["settings"]["type"], _table(inputs["settings"].get("arguments"))
        )
    if kind is Queue:
        # A refresh copies in the type that the broker adds by itself. Only one queue is declared with a type.
        added = () if inputs["name"] == names.UNROUTED else ("x-queue-type",)
        return Queue(inputs["name"], _table(inputs["settings"].get("arguments"), *added))
    if kind is Policy:
        policy = inputs["policy"]
        definition = _table(policy["definition"])
        return Policy(inputs["name"], policy["pattern"], policy["priority"], definition, policy["applyTo"])
    if kind is Login:
        return Login(inputs["user"], inputs["permissions"]["read"])
    return Vhost(inputs["name"])


def _table(table: dict[str, object] | None, *without: str) -> Pairs:
    return pairs({key: value for key, value in (table or {}).items() if key not in ("__defaults", *without)})
