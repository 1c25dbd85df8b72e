"""The route table, and the objects that follow from it for one org.

Proca declares the same objects at every start and fails on any difference, so add no argument here.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass

from orgpipes.topology import names
from orgpipes.topology.orgs import Org
from orgpipes.topology.values import EVERYTHING, SYSTEM_EVENTS, Binding, Exchange, Queue, Topology


@dataclass(frozen=True)
class Route:
    stage: str
    queue: str  # with N for the org id
    reason: str
    when: Callable[[Org], bool]

    def binding(self, org: int) -> Binding:
        queue = self.queue.replace("N", str(org))
        return Binding(names.exchange(org, self.stage), queue, EVERYTHING, self.reason)


# fmt: off
ROUTES = (
    Route("confirm.supporter", "wrk.N.email.supporter", "email backend and supporter_confirm",
          lambda org: org.has_email_backend and org.confirms_supporters),
    Route("confirm.supporter", "cus.N.confirm.supporter", "custom_supporter_confirm",
          lambda org: org.custom_supporter_confirm),
    Route("confirm.action", "cus.N.confirm.action", "custom_action_confirm",
          lambda org: org.custom_action_confirm),
    Route("deliver", "wrk.N.email.supporter", "email backend", lambda org: org.has_email_backend),
    Route("deliver", "wrk.N.sqs", "push backend is sqs", lambda org: org.push_backend == "sqs"),
    Route("deliver", "wrk.N.webhook", "push backend is webhook", lambda org: org.push_backend == "webhook"),
    Route("deliver", "cus.N.deliver", "custom_action_deliver", lambda org: org.custom_action_deliver),
    Route("event", "wrk.N.sqs", "event backend is sqs", lambda org: org.event_backend == "sqs"),
    Route("event", "wrk.N.webhook", "event backend is webhook", lambda org: org.event_backend == "webhook"),
    Route("event", "cus.N.deliver", "custom_event_deliver", lambda org: org.custom_event_deliver),
)
# fmt: on

_PAIRS = {(f"org.N.{route.stage}", route.queue) for route in ROUTES}
_QUEUES = {route.queue for route in ROUTES}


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
    routes = [route.binding(org.id) for route in ROUTES if route.when(org)]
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


def is_table_route(binding: Binding) -> bool:
    """Whether some setting of the org's flags gives exactly this `#` binding."""
    org = names.org_of(binding.source)
    if binding.key != EVERYTHING or org is None or org != names.org_of(binding.destination):
        return False
    return (_generic(binding.source, org), _generic(binding.destination, org)) in _PAIRS


def is_table_queue(name: str) -> bool:
    """Whether this is one of the five worker and custom queues of some org."""
    org = names.org_of(name)
    return org is not None and _generic(name, org) in _QUEUES


def is_extra_queue(name: str) -> bool:
    """Whether a wanted queue comes from the config, so that Proca's own routes can do without it."""
    return name.startswith(("cus.", "wrk.")) and not is_table_queue(name)


def _generic(name: str, org: int) -> str:
    return name.replace(str(org), "N", 1)
