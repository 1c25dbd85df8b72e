"""Type tokens, resource names and output names. Stacks store them, so they never change without an alias."""

from collections.abc import Iterator

from orgpipes.topology import names
from orgpipes.topology.values import Binding, Exchange, Login, Policy, Queue, Topology, Value, Vhost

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
