"""The wanted topology, in the four formats of `orgpipes show`."""

import json

from orgpipes.broker.management import body, definition
from orgpipes.text import mermaid, printable
from orgpipes.topology import names
from orgpipes.topology.fleet import Fleet
from orgpipes.topology.values import Binding, Exchange, Policy, Queue, Topology, Value


def as_text(fleet: Fleet, vhost: str) -> str:
    rows = []
    for org in fleet.database.orgs:
        topology = fleet.orgs[org.id]
        schema, delay = org.action_schema_version, fleet.delays[org.id]
        rows.append(f"org {org.id} ({printable(org.name)}): action schema v{schema}, retry after {delay} s")
        width = max((len(route.name) for route in topology.routes), default=0)
        rows += (f"  {route.name:{width}}  {route.key:8}  {route.reason}" for route in topology.routes)
        fed = {names.fail(org.id), *(route.destination for route in topology.routes)}
        rows += (f"  {queue.name} (no route)" for queue in topology.queues if queue.name not in fed)
    return "\n".join(rows)


def as_json(fleet: Fleet, vhost: str) -> str:
    def binding(value: Binding) -> dict[str, str]:
        return {"source": value.source, "destination": value.destination, "key": value.key}

    def objects(topology: Topology) -> dict[str, object]:
        return {
            "exchanges": [{"name": exchange.name, "type": exchange.type} for exchange in topology.exchanges],
            "queues": [{"name": queue.name, "arguments": dict(queue.arguments)} for queue in topology.queues],
            "routes": [{**binding(route), "reason": route.reason} for route in topology.routes],
            "retryBindings": [binding(value) for value in topology.retry_bindings],
            "logins": [{"name": login.name, "read": login.read} for login in topology.logins],
        }

    orgs = [
        {
            "id": org.id,
            "name": org.name,
            "actionSchemaVersion": org.action_schema_version,
            "retryDelaySeconds": fleet.delays[org.id],
            **objects(fleet.orgs[org.id]),
        }
        for org in fleet.database.orgs
    ]
    policies = [{"name": policy.name, **body(policy)} for policy in fleet.shared.policies]
    shared = [queue.name for queue in fleet.shared.queues]
    return json.dumps({"vhost": vhost, "policies": policies, "sharedQueues": shared, "orgs": orgs}, indent=2)


def as_mermaid(fleet: Fleet, vhost: str) -> str:
    ids: dict[str, str] = {}

    def node(shape: str, name: str) -> str:
        """Drawn where it is first named, and referred to after that."""
        drawn = shape.format(f'"{name}"')
        if drawn in ids:
            return ids[drawn]
        return ids.setdefault(drawn, f"n{len(ids)}") + drawn

    exchange, queue = "([{}])", "[{}]"
    shared = (each.name for each in fleet.shared.queues if each.name != names.UNROUTED)
    rows = ["flowchart LR", *(f"  {node(queue, name)}" for name in shared)]
    for org in fleet.database.orgs:
        topology, fail, retry = fleet.orgs[org.id], names.fail(org.id), names.retry(org.id)
        edges = [
            f'{node(exchange, route.source)} -->|"{route.reason}"| {node(queue, route.destination)}'
            for route in topology.routes
        ]
        for work in (way.destination for way in topology.retry_bindings if way.source == retry):
            edges.append(f"{node(queue, work)} -.->|rejected| {node(exchange, fail)}")
            edges.append(f"{node(exchange, retry)} -.-> {node(queue, work)}")
        edges.append(f"{node(exchange, fail)} -.-> {node(queue, fail)}")
        edges.append(f'{node(queue, fail)} -.->|"{fleet.delays[org.id]} s"| {node(exchange, retry)}')
        title = mermaid(f"org {org.id}, {org.name}")
        rows += [f'  subgraph org{org.id}["{title}"]', *(f"    {edge}" for edge in edges), "  end"]
    return "\n".join(rows)


def as_definitions(fleet: Fleet, vhost: str) -> str:
    """What RabbitMQ imports. Logins are left out, since they would need their passwords."""
    everything = Topology.of(fleet.values())

    def entries(kind: type[Value]) -> list[dict[str, object]]:
        return [{"vhost": vhost, **definition(value)} for value in everything if isinstance(value, kind)]

    definitions = {
        "vhosts": [{"name": value.name} for value in everything.vhosts],
        "policies": entries(Policy),
        "exchanges": entries(Exchange),
        "queues": entries(Queue),
        "bindings": entries(Binding),
    }
    return json.dumps(definitions, indent=2)
