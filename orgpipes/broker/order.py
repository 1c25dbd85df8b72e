"""The order in which objects are safe to create, and what must wait when one is refused.

A rejected message is dropped unless its whole retry loop exists. So a route comes last, after its queue's
way back from the retry exchange, which comes after the way into the fail queue.

A delay can drop dead letters, so what keeps those comes before the policies. Our own exchanges and queues
come after Proca's, so that under a limit on their number they cost no org a route.
"""

from collections.abc import Iterable

from orgpipes.topology import names
from orgpipes.topology.values import Binding, Exchange, Policy, Queue, Topology, Value, is_safeguard

Identity = tuple[type, str]


def steps(values: Iterable[Value]) -> list[list[Value]]:
    """Group the objects into steps, each of which must end before the next starts. Logins are left out."""
    grouped = Topology.of(dict.fromkeys(values))
    loops = [binding for binding in grouped.retry_bindings if not is_safeguard(binding)]
    into_fail_queues = [binding for binding in loops if names.is_fail_queue(binding.destination)]
    ways_back = [binding for binding in loops if not names.is_fail_queue(binding.destination)]
    procas = [value for value in grouped.exchanges + grouped.queues if not is_safeguard(value)]
    ours = [value for value in grouped if is_safeguard(value)]
    in_order = (
        grouped.vhosts,
        *([value for value in procas if isinstance(value, kind)] for kind in (Exchange, Queue)),
        *(
            [value for value in ours if isinstance(value, kind)]
            for kind in (Exchange, Policy, Queue, Binding)
        ),
        [policy for policy in grouped.policies if not is_safeguard(policy)],
        into_fail_queues,
        ways_back,
        grouped.routes,
    )
    return [list(step) for step in in_order if step]


def identity(value: Value) -> Identity:
    """Name an object without its settings. An exchange and a queue may share a name."""
    return type(value), value.name


def needs(value: Value) -> list[Identity]:
    """List the objects without which this one must not be created."""
    if not isinstance(value, Binding):
        return []
    needed: list[Identity] = [
        (Exchange, value.source),
        (Exchange if value.to_exchange else Queue, value.destination),
    ]
    org = names.org_of(value.source)
    if org is None or value.to_exchange:
        return needed
    fail, retry = names.fail(org), names.retry(org)
    needed += [(Exchange, fail), (Queue, fail), (Exchange, retry)]
    if value.source != fail:
        needed.append(identity(Binding(fail, fail, "")))
    if value.is_route:
        needed.append(identity(Binding(retry, value.destination, value.destination)))
        # A message that enters a fail queue with no delay never leaves it, and blocks all those behind it.
        needed.append((Policy, names.DEFAULT_POLICY))
    return needed
