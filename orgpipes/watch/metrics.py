"""Prometheus metrics by org. A scrape is answered from memory, and asks nothing of the broker."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from orgpipes.checks.finding import LEVELS, Finding
from orgpipes.retries.dead_letters import UNKNOWN as UNKNOWN_CAUSE
from orgpipes.text import printable
from orgpipes.topology import names
from orgpipes.topology.live import Live, LiveQueue
from orgpipes.topology.orgs import Org
from orgpipes.watch import endpoint
from orgpipes.watch.sources import Source

UNKNOWN_ORG = "unknown"


@dataclass(frozen=True)
class Status:
    """None stands for what cannot be read. Its series are then left out, since zero would be a lie."""

    sources: Sequence[Source]
    orgs: Sequence[Org]
    live: Live | None
    findings: Sequence[Finding] | None
    unrouted: Counter[int | None] | None
    dead_letters: Counter[tuple[int, str]] | None = None  # by org and cause
    rejected: Mapping[str, int] = field(default_factory=dict)  # by queue


class RejectedTotals:
    """Counts each queue's deliveries that ended without an ack, for which RabbitMQ has no counter.

    It is the deliveries, less the acks and the messages that consumers hold. Those counts lag by different
    amounts, so a rise counts only once two looks in a row have seen it, and a total never falls.
    """

    def __init__(self, live: Live) -> None:
        self.by_queue: dict[str, int] = {}
        self._previous = live
        self.update(live)

    def update(self, live: Live) -> None:
        totals = {}
        for name, queue in live.queues.items():
            before, total = self._previous.queues.get(name, queue), self.by_queue.get(name, 0)
            if queue.messages is None:  # the broker has no statistics for it now
                continue
            if queue.delivered < before.delivered:  # the broker's own counts have restarted
                total = 0
            totals[name] = max(total, min(_never_acked(before), _never_acked(queue)))
        self.by_queue, self._previous = totals, live


def _never_acked(queue: LiveQueue) -> int:
    return queue.delivered - queue.acked - queue.unacked


class StatusCollector(Collector):
    def __init__(self, status: Callable[[], Status]) -> None:
        self._status = status

    def collect(self) -> Iterator[Metric]:
        status = self._status()
        yield from _sources(status.sources)
        yield _org_names(status.orgs)
        if status.live:
            yield from _work_queues(status.live, status.rejected)
            yield _published(status.live)
            yield from _failed_messages(status.live, status.orgs)
            yield _dead_letters(status.live, status.dead_letters or Counter())
            yield _unrouted(status.live, status.orgs, status.unrouted)
        if status.findings is not None:
            yield from _findings(status.findings)


def serve(host: str, port: int, status: Callable[[], Status]) -> None:
    """Answer scrapes and health checks in background threads."""
    registry = CollectorRegistry()
    registry.register(StatusCollector(status))
    ProcessCollector(registry=registry)
    endpoint.start(host, port, registry, lambda: status().sources)


def _gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"orgpipes_{name}", text, labels=labels)


def _counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"orgpipes_{name}", text, labels=labels)


def _sources(sources: Sequence[Source]) -> tuple[GaugeMetricFamily, ...]:
    up = _gauge("source_up", "1 unless the last read of this source failed.", "source")
    last = _gauge("source_last_success_timestamp_seconds", "When this source was last read.", "source")
    for source in sources:
        up.add_metric([source.name], int(source.is_up))
        if source.last_success:
            last.add_metric([source.name], source.last_success)
    return up, last


def _org_names(orgs: Sequence[Org]) -> GaugeMetricFamily:
    info = _gauge("org_info", "The name of each org in the database.", "org", "name")
    for org in orgs:
        info.add_metric([str(org.id), printable(org.name)], 1)
    return info


def _work_queues(live: Live, rejected_by_queue: Mapping[str, int]) -> tuple[Metric, ...]:
    labels = ("org", "stage", "queue")
    queued = _gauge("waiting_messages", "Messages queued in a work queue, ready or unacked.", *labels)
    consumers = _gauge("consumers", "Consumers of a work queue.", *labels)
    acked = _counter("acked_messages", "Messages that a work queue's consumers have acked.", *labels)
    rejected = _counter("rejected_messages", "A work queue's deliveries that ended without an ack.", *labels)
    for name, queue in live.queues.items():
        org = names.org_of(name)
        if org is None or name.startswith("org."):
            continue
        values = [str(org), name.split(".", 2)[2], name]
        if queue.messages is not None:
            queued.add_metric(values, queue.messages)
            acked.add_metric(values, queue.acked)
        if name in rejected_by_queue:
            rejected.add_metric(values, rejected_by_queue[name])
        if queue.consumers is not None:
            consumers.add_metric(values, queue.consumers)
    return queued, consumers, acked, rejected


def _published(live: Live) -> CounterMetricFamily:
    """Leave out an exchange that has neither a route nor a message, as most have."""
    published = _counter("published_messages", "Messages sent to an exchange, routed or not.", "org", "stage")
    if all(queue.messages is None for queue in live.queues.values()):  # the broker keeps no statistics
        return published
    bound = {binding.source for binding in live.bindings if binding.destination != names.SYSTEM_QUEUE}
    for name, exchange in live.exchanges.items():
        if (exchange.published or name in bound) and (org := names.org_of(name)) is not None:
            stage = name.removeprefix(f"org.{org}.")
            if stage in names.STAGES:
                published.add_metric([str(org), stage], exchange.published)
    return published


def _failed_messages(live: Live, orgs: Sequence[Org]) -> tuple[GaugeMetricFamily, ...]:
    retrying = _gauge("retrying_messages", "Rejected messages in the fail queue.", "org")
    parked = _gauge("parked_messages", "Messages that nothing retries, dead letters included.", "org")
    # An org that has left the database may still have messages.
    on_broker = {names.org_of(name) for name in live.queues}
    for org in sorted({org.id for org in orgs} | {org for org in on_broker if org is not None}):
        for gauge, queues in ((retrying, [names.fail(org)]), (parked, [names.parked(org), names.dead(org)])):
            depths = [live.queues[name].messages for name in queues if name in live.queues]
            if None not in depths:
                gauge.add_metric([str(org)], sum(filter(None, depths)))
    return retrying, parked


def _dead_letters(live: Live, by_org_and_cause: Counter[tuple[int, str]]) -> GaugeMetricFamily:
    gauge = _gauge(
        "dead_letters", "Messages that RabbitMQ parked because of a queue's limit.", "org", "cause"
    )
    for name, queue in live.queues.items():
        if queue.messages and (org := names.org_of(name)) is not None and name == names.dead(org):
            causes = Counter({cause: n for (whose, cause), n in by_org_and_cause.items() if whose == org})
            for cause, number in (causes or {UNKNOWN_CAUSE: queue.messages}).items():
                gauge.add_metric([str(org), cause], number)
    return gauge


def _unrouted(live: Live, orgs: Sequence[Org], by_org: Counter[int | None] | None) -> GaugeMetricFamily:
    gauge = _gauge("unrouted_messages", "Messages that had no route, kept in orgpipes.unrouted.", "org")
    queue = live.queues.get(names.UNROUTED)
    if queue is None or queue.messages is None:
        return gauge
    counts = {} if by_org is None else dict.fromkeys((org.id for org in orgs), 0) | dict(by_org)
    known = {org: number for org, number in counts.items() if org is not None}
    for org, number in known.items():
        gauge.add_metric([str(org)], number)
    gauge.add_metric([UNKNOWN_ORG], max(queue.messages - sum(known.values()), 0))
    return gauge


def _findings(findings: Sequence[Finding]) -> tuple[GaugeMetricFamily, ...]:
    distinct = {(finding.code, finding.object): finding for finding in findings}.values()
    in_all = _gauge("findings", "What `orgpipes verify` would report.", "code", "level")
    counts = Counter(finding.code for finding in distinct)
    for code, level in LEVELS.items():
        in_all.add_metric([code, level], counts[code])
    by_org = _gauge(
        "org_findings", "The same by org, which is empty for shared ones.", "org", "code", "level"
    )
    for (org, code), number in Counter((finding.org, finding.code) for finding in distinct).items():
        by_org.add_metric(["" if org is None else str(org), code, LEVELS[code]], number)
    return in_all, by_org
