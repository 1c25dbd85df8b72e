"""What `--metrics` counts and serves: /metrics for Prometheus, and /healthz for a supervisor.

Both are answered from memory, and ask nothing of the broker.
"""

import socket
import sys
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from socketserver import ThreadingTCPServer
from typing import Any, NamedTuple

from prometheus_client import CollectorRegistry, MetricsHandler, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from orgpipes.broker.amqp import AmqpConnection
from orgpipes.broker.message import UNKNOWN, QueuedMessage
from orgpipes.checks.finding import LEVELS, Finding
from orgpipes.config.stack import AmqpSettings
from orgpipes.errors import Refusal
from orgpipes.messages.reader import QueueReader
from orgpipes.routes import Org
from orgpipes.text import printable
from orgpipes.topology import names
from orgpipes.topology.live import Live, LiveQueue
from orgpipes.topology.ownership import OrgQueues, queues_by_org
from orgpipes.watch.task import Source

MOST_QUEUES_READ = 20  # in one call; the others get their turn in the next
MOST_MESSAGES_READ = 50_000  # of one queue
KEPT_SECONDS = 3600  # how long a count stands while its queue's depth does not change
REST_FACTOR = 50  # a queue that only grows is left alone for this many times as long as its read took
OTHER_STAGE = "other"  # of a work queue that is an org's by its wiring alone
SILENCE_SECONDS = 10  # after which a client is dropped


class Kind(NamedTuple):
    place: str  # parked, dead or unrouted
    org: int | None
    cause: str = UNKNOWN  # or why RabbitMQ took it out of its work queue
    is_old: bool = False


class _Count(NamedTuple):
    kinds: Counter[Kind]
    depth: int  # by the statistics
    read_at: float
    read_seconds: float


class ParkedCounter:
    """Counts parked and unrouted messages by org, cause and age, at a bounded cost.

    It remembers each queue's count from one call to the next. Use one thread at a time.
    """

    def __init__(self) -> None:
        self._counts: dict[str, _Count] = {}

    def count(self, settings: AmqpSettings, live: Live) -> Counter[Kind]:
        """Count them all, connecting only if any must be read. Those not read count as recent."""
        depths = {name: queue.messages or 0 for name, queue in live.queues.items() if _place(name)}
        for name in [name for name, known in self._counts.items() if depths.get(name, 0) < known.depth]:
            del self._counts[name]  # some have left, and nothing tells which
        due = [name for name in depths if depths[name] and self._is_due(name, depths[name])]
        due.sort(key=lambda name: self._counts[name].read_at if name in self._counts else -1)
        if due:
            with AmqpConnection(settings) as connection:
                reader = QueueReader(settings, live, connection)
                for name in due[:MOST_QUEUES_READ]:
                    self._read(reader, name, depths[name])
        kinds: Counter[Kind] = Counter()
        for name, depth in depths.items():
            known = self._counts[name].kinds if name in self._counts else Counter()
            kinds += known + Counter({Kind(_place(name), names.org_of(name)): max(depth - known.total(), 0)})
        return kinds

    def _is_due(self, name: str, depth: int) -> bool:
        if (known := self._counts.get(name)) is None:
            return True
        is_whole = known.kinds.total() == min(depth, MOST_MESSAGES_READ) and known.depth == depth
        rest = KEPT_SECONDS if is_whole else REST_FACTOR * known.read_seconds
        return time.monotonic() > known.read_at + rest

    def _read(self, reader: QueueReader, name: str, depth: int) -> None:
        began, now = time.monotonic(), time.time()

        def kind_of(message: QueuedMessage) -> Kind:
            return Kind(_place(name), message.org, message.dead_letter_cause, message.is_old(now))

        kinds, _ = reader.count_by(kind_of, name, MOST_MESSAGES_READ)
        self._counts[name] = _Count(kinds, depth, time.monotonic(), time.monotonic() - began)


def _place(queue: str) -> str:
    org = names.org_of(queue)
    if queue == names.UNROUTED or (org is not None and queue in (names.parked(org), names.dead(org))):
        return queue.rpartition(".")[2]
    return ""


@dataclass(frozen=True)
class Status:
    """None stands for what cannot be read. Its series are then left out, since zero would be a lie."""

    sources: Sequence[Source]
    orgs: Sequence[Org]
    live: Live | None
    findings: Sequence[Finding] | None
    parked: Counter[Kind] | None  # what only a read of the parked and unrouted messages can tell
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
            by_org = queues_by_org(status.live)
            yield from _work_queues(status.live, by_org, status.rejected)
            yield _published(status.live)
            yield from _failed_messages(status.live, by_org, status.orgs)
            yield _dead_letters(status.live, status.parked or Counter())
            yield _unrouted(status.live, status.orgs, status.parked)
            yield _old_messages(status.parked or Counter())
        if status.findings is not None:
            yield from _findings(status.findings)


def serve(host: str, port: int, status: Callable[[], Status]) -> None:
    """Answer scrapes and health checks in background threads."""

    class Handler(MetricsHandler):
        registry = CollectorRegistry()
        timeout = SILENCE_SECONDS

        def do_GET(self) -> None:
            path = self.path.partition("?")[0].rstrip("/")
            if path.endswith("/healthz"):
                self._reply(*_health(status().sources))
            elif path and not path.endswith("/metrics"):
                self._reply(HTTPStatus.NOT_FOUND, "Ask for /metrics or /healthz.")
            elif self.command == "HEAD":
                self._reply(HTTPStatus.OK, "")
            else:
                super().do_GET()

        def do_HEAD(self) -> None:
            self.do_GET()

        def _reply(self, code: HTTPStatus, text: str) -> None:
            self.send_response(code)
            self.send_header("Content-Type", "text/plain")
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(f"{text}\n".encode())

    Handler.registry.register(StatusCollector(status))
    ProcessCollector(registry=Handler.registry)
    try:
        server = _Server(host, port, Handler)
    except (OSError, UnicodeError) as error:
        raise Refusal(
            f"Cannot serve metrics on {printable(host)}:{port}: {error}. Give --metrics another HOST:PORT."
        ) from None
    threading.Thread(target=server.serve_forever, daemon=True).start()


def _health(sources: Sequence[Source]) -> tuple[HTTPStatus, str]:
    """Name the sources that are down, but not why: anyone may ask, and the reasons name hosts."""
    down = [source.name for source in sources if not source.is_healthy]
    return (HTTPStatus.SERVICE_UNAVAILABLE, f"down: {', '.join(down)}") if down else (HTTPStatus.OK, "ok")


class _Server(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, host: str, port: int, handler: type[MetricsHandler]) -> None:
        self.address_family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        super().__init__((host, port), handler)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # a client that hangs up is no news
            super().handle_error(request, client_address)


def _gauge(name: str, text: str, *labels: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"orgpipes_{name}", text, labels=labels)


def _counter(name: str, text: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"orgpipes_{name}", text, labels=labels)


def _sources(sources: Sequence[Source]) -> tuple[GaugeMetricFamily, ...]:
    up = _gauge("source_up", "1 unless the last use of this source failed.", "source")
    last = _gauge("source_last_success_timestamp_seconds", "When this source last worked.", "source")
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


def _work_queues(
    live: Live, by_org: Mapping[int, OrgQueues], rejected_by_queue: Mapping[str, int]
) -> tuple[Metric, ...]:
    labels = ("org", "stage", "queue")
    queued = _gauge("waiting_messages", "Messages queued in a work queue, ready or unacked.", *labels)
    consumers = _gauge("consumers", "Consumers of a work queue.", *labels)
    acked = _counter("acked_messages", "Messages that a work queue's consumers have acked.", *labels)
    rejected = _counter("rejected_messages", "A work queue's deliveries that ended without an ack.", *labels)
    for org, name in ((org, name) for org, queues in by_org.items() for name in queues.work):
        queue = live.queues[name]
        stage = name.split(".", 2)[2] if names.org_of(name) == org else OTHER_STAGE
        values = [str(org), printable(stage), printable(name)]
        if queue.messages is not None:
            queued.add_metric(values, queue.messages)
        if queue.messages is not None and not live.statistics_off:
            acked.add_metric(values, queue.acked)
        if name in rejected_by_queue and not live.statistics_off:
            rejected.add_metric(values, rejected_by_queue[name])
        if queue.consumers is not None:
            consumers.add_metric(values, queue.consumers)
    return queued, consumers, acked, rejected


def _published(live: Live) -> CounterMetricFamily:
    """Leave out an exchange that has neither a route nor a message, as most have."""
    published = _counter("published_messages", "Messages sent to an exchange, routed or not.", "org", "stage")
    if live.statistics_off:
        return published
    bound = {binding.source for binding in live.bindings if binding.destination != names.SYSTEM_QUEUE}
    for name, exchange in live.exchanges.items():
        if (exchange.published or name in bound) and (org := names.org_of(name)) is not None:
            stage = name.removeprefix(f"org.{org}.")
            if stage in names.STAGES:
                published.add_metric([str(org), stage], exchange.published)
    return published


def _failed_messages(
    live: Live, by_org: Mapping[int, OrgQueues], orgs: Sequence[Org]
) -> tuple[GaugeMetricFamily, ...]:
    retrying = _gauge("retrying_messages", "Rejected messages in the org's fail queues.", "org")
    parked = _gauge("parked_messages", "Messages that nothing retries, dead letters included.", "org")
    # An org that has left the database may still have messages.
    for org in sorted({org.id for org in orgs} | by_org.keys()):
        own = by_org.get(org, OrgQueues())
        for gauge, queues in ((retrying, own.retrying), (parked, own.parked)):
            depths = [live.queues[name].messages for name in queues]
            if None not in depths:
                gauge.add_metric([str(org)], sum(filter(None, depths)))
    return retrying, parked


def _dead_letters(live: Live, parked: Counter[Kind]) -> GaugeMetricFamily:
    gauge = _gauge(
        "dead_letters", "Messages that RabbitMQ parked because of a queue's limit.", "org", "cause"
    )
    causes: defaultdict[int | None, Counter[str]] = defaultdict(Counter)
    for kind, number in parked.items():
        if kind.place == "dead":
            causes[kind.org][kind.cause] += number
    for name, queue in live.queues.items():
        if queue.messages and (org := names.org_of(name)) is not None and name == names.dead(org):
            for cause, number in (causes[org] or {UNKNOWN: queue.messages}).items():
                gauge.add_metric([str(org), cause], number)
    return gauge


def _unrouted(live: Live, orgs: Sequence[Org], parked: Counter[Kind] | None) -> GaugeMetricFamily:
    gauge = _gauge("unrouted_messages", "Messages that had no route, kept in orgpipes.unrouted.", "org")
    queue = live.queues.get(names.UNROUTED)
    if queue is None or queue.messages is None:
        return gauge
    by_org: Counter[int] = Counter()
    if parked is not None:
        by_org.update({org.id: 0 for org in orgs})
        for kind, number in parked.items():
            if kind.place == "unrouted" and kind.org is not None:
                by_org[kind.org] += number
    for org, number in by_org.items():
        gauge.add_metric([str(org)], number)
    gauge.add_metric([UNKNOWN], max(queue.messages - by_org.total(), 0))
    return gauge


def _old_messages(parked: Counter[Kind]) -> GaugeMetricFamily:
    gauge = _gauge("old_messages", "Parked or unrouted messages that failed over 7 days ago.", "org", "place")
    old: Counter[tuple[str, str]] = Counter()
    for kind, number in parked.items():
        if kind.is_old:
            old[UNKNOWN if kind.org is None else str(kind.org), kind.place] += number
    for labels, number in old.items():
        gauge.add_metric(labels, number)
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
