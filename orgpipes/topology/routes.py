"""The route table, and the objects that follow from it for one org.

Proca declares the same objects at every start and fails on any difference, so add no argument here.
"""

from collections.abc import Collection, Iterable, Mapping

from orgpipes.routes import ROUTES, Org
from orgpipes.topology import names
from orgpipes.topology.values import EVERYTHING, SYSTEM_EVENTS, Binding, Exchange, Queue, Topology


def topology_for(
    org: Org,
    extra_queues: Iterable[tuple[str, Iterable[str]]] = (),
    system_deliver: bool = True,
    *,
    keys: Mapping[str, Iterable[str]] | None = None,
    without_retry: Collection[str] = (),
) -> Topology:
    """Build one org's objects.

    `extra_queues` pairs each name with the stages that feed it. `keys` and `without_retry` go by those names.
    """
    routes = [
        Binding(names.exchange(org.id, route.stage), route.queue_of(org.id), EVERYTHING, route.reason)
        for route in ROUTES
        if route.when(org)
    ]
    work = dict.fromkeys(route.destination for route in routes)
    for name, stages in extra_queues:
        work[name] = None
        for stage in stages:
            for key in (keys or {}).get(name, [EVERYTHING]):
                routes.append(Binding(names.exchange(org.id, stage), name, key, "extraQueues"))
    if system_deliver:
        routes.append(system_route(org.id))
    fail, retry = names.fail(org.id), names.retry(org.id)
    retrying = [name for name in work if name not in without_retry]
    return Topology(
        exchanges=exchanges(org.id),
        queues=(
            Queue(fail, (("x-dead-letter-exchange", retry),)),
            *(work_queue(org.id, name) for name in retrying),
            *map(Queue, without_retry),
        ),
        retry_bindings=(Binding(fail, fail, ""), *(Binding(retry, name, name) for name in retrying)),
        routes=tuple(routes),
    )


def exchanges(org: int) -> tuple[Exchange, ...]:
    stages = (Exchange(names.exchange(org, stage), "topic") for stage in names.STAGES)
    return (*stages, Exchange(names.fail(org), "fanout"), Exchange(names.retry(org), "direct"))


def work_queue(org: int, name: str) -> Queue:
    return Queue(name, (("x-dead-letter-exchange", names.fail(org)), ("x-dead-letter-routing-key", name)))


def system_route(org: int) -> Binding:
    return Binding(names.exchange(org, "event"), names.SYSTEM_QUEUE, SYSTEM_EVENTS, "systemDeliver")
