"""A broker that is sick: alarms, nodes and queues that are down, partitions, and no statistics.

No finding names an org, as none should keep a deploy from adding the routes that it can.
"""

from collections import defaultdict
from collections.abc import Iterator

from orgpipes.checks.finding import Finding
from orgpipes.settings.stack import Settings
from orgpipes.text import some
from orgpipes.topology import names
from orgpipes.topology.fleet import Fleet
from orgpipes.topology.live import Live


def health(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    yield from _alarms(live)
    yield from _nodes(live, settings.vhost)
    yield from _queues(live)
    if live.statistics_off:
        fact = (
            f"counts no deliveries, because of its setting {live.statistics_off}. "
            "So failing consumers and backlogs can go unseen."
        )
        remedy = (
            "Take that setting out of rabbitmq.conf and conf.d on every node, and restart each in turn. "
            "RabbitMQ's Docker images turn the metrics collector off, but for those tagged -management."
        )
        yield Finding("statistics-off", "the broker", fact, remedy)
    if live.unreadable:
        fact = f"did not show {' or '.join(live.unreadable)}, so that is not checked."
        remedy = "Give the user the monitoring tag. If it has that, look at the broker's log and any proxy."
        yield Finding("health-hidden", "the broker", fact, remedy)


def _alarms(live: Live) -> Iterator[Finding]:
    for alarm in live.alarms:
        fact = "blocks every publisher in the cluster, Proca included."
        remedy = (
            "Free that resource on the node, or raise its limit. Do not purge queues: they hold signatures."
        )
        yield Finding("broker-alarm", alarm, fact, remedy)


def _nodes(live: Live, vhost: str) -> Iterator[Finding]:
    for node in live.nodes:
        name = f"node {node.name}"
        if not node.is_running:
            fact = "is down, or cut off from the node that answered."
            yield Finding("node-down", name, fact, "Start it, or repair the network between the nodes.")
        elif not node.serves_vhost:
            fact = f"runs, but the vhost {vhost!r} has stopped on it."
            remedy = "Find the cause in its log. Then run `rabbitmqctl restart_vhost` there, for this vhost."
            yield Finding("node-down", name, fact, remedy)
        if node.cut_off_from:
            fact = f"is partitioned from {some(node.cut_off_from)}, so they may hold different messages."
            remedy = "Repair the network, then restart the side that you trust less. It loses its changes."
            yield Finding("partition", name, fact, remedy)


def _queues(live: Live) -> Iterator[Finding]:
    """Report one finding for each state, as a lost node takes thousands of queues with it."""
    by_state = defaultdict(list)
    for name, queue in live.queues.items():
        is_ours = names.org_of(name) is not None or name in (names.SYSTEM_QUEUE, names.UNROUTED)
        if queue.down_state and is_ours:
            by_state[queue.down_state].append(name)
    for state, queues in sorted(by_state.items()):
        fact = f"cannot take or deliver messages: the broker reports the state {state!r}."
        remedy = (
            "Start the nodes that are down, or else read the broker's log. Do not delete the queue. "
            "What Proca sends to it meanwhile may be lost: resend that with requeueActions."
        )
        yield Finding("queue-down", some(sorted(queues)), fact, remedy)
