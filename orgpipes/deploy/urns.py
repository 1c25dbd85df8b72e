"""Type tokens and resource names. Stacks store them, so they never change without an alias."""

from collections.abc import Iterator

from orgpipes.topology.values import Binding, Exchange, Login, Policy, Queue, Topology, Value, Vhost

ORG = "orgpipes:index:Org"
SHARED = "orgpipes:index:Shared"
REPUBLISHER = "orgpipes:index:Republisher"

TOKENS: dict[type[Value], str] = {
    Vhost: "rabbitmq:index/vHost:VHost",
    Policy: "rabbitmq:index/policy:Policy",
    Exchange: "rabbitmq:index/exchange:Exchange",
    Queue: "rabbitmq:index/queue:Queue",
    Binding: "rabbitmq:index/binding:Binding",
    Login: "rabbitmq:index/permissions:Permissions",
}
USER = "rabbitmq:index/user:User"


def component_name(org: int | None) -> str:
    return "shared" if org is None else f"org.{org}"


def resource_name(value: Value, org: int | None) -> str:
    match value:
        case Vhost():
            return "vhost"
        case Login():
            return f"org.{org}.client"
        case _:
            return value.name


def urns(prefix: str, org: int | None, topology: Topology) -> Iterator[str]:
    """Of a component and all its children. `prefix` is `urn:pulumi:STACK::PROJECT::`."""
    component = prefix + (SHARED if org is None else ORG)
    yield f"{component}::{component_name(org)}"
    for value in topology:
        yield f"{component}${TOKENS[type(value)]}::{resource_name(value, org)}"
        if isinstance(value, Login):
            yield f"{component}${USER}::{resource_name(value, org)}"
