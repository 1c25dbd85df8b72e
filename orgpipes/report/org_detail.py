"""One org in full: its flags, where its messages go, what is in each queue, and how fast that moves."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass

from orgpipes import terminal
from orgpipes.broker.activity import Activity, Rates
from orgpipes.checks.finding import Finding
from orgpipes.report import findings as report
from orgpipes.report import status
from orgpipes.report.status import OrgStatus
from orgpipes.terminal import Cell
from orgpipes.text import printable
from orgpipes.topology import names
from orgpipes.topology.fleet import Fleet
from orgpipes.topology.live import Live, LiveQueue
from orgpipes.topology.orgs import Org
from orgpipes.topology.routes import is_table_route, system_route
from orgpipes.topology.values import Binding, keeps_dead_letters


@dataclass(frozen=True)
class RouteStatus:
    binding: Binding
    reason: str
    is_wanted: bool
    is_bound: bool


@dataclass(frozen=True)
class OrgDetail:
    status: OrgStatus
    flags: Mapping[str, object]  # empty for an org that has left the database
    routes: Sequence[RouteStatus]
    queues: Mapping[str, LiveQueue]  # its own, and any other that its exchanges feed

    @property
    def other_queues(self) -> list[str]:
        return [queue for queue in self.queues if names.org_of(queue) != self.status.id]


def detail_of(
    org: int, fleet: Fleet, live: Live, findings: Sequence[Finding], bindings: Collection[Binding]
) -> OrgDetail:
    """Put an org's picture together. `bindings` are all that a message can follow from its exchanges."""
    row = next((row for row in fleet.database.orgs if row.id == org), None)
    own = {name: queue for name, queue in live.queues.items() if names.org_of(name) == org}
    fed = {binding.destination for binding in bindings if not binding.to_exchange}
    queues = own | {name: live.queues[name] for name in fed if name in live.queues}
    its_findings = [finding for finding in findings if finding.org == org]
    return OrgDetail(
        status.status_of(org, row.name if row else None, own, its_findings),
        _flags(row) if row else {},
        list(_routes(org, fleet.orgs[org].routes if row else (), bindings)),
        dict(sorted(queues.items(), key=lambda item: (-(item[1].messages or 0), item[0]))),
    )


def _flags(org: Org) -> dict[str, object]:
    return org.model_dump(exclude={"id", "name", "inserted_at"})


def _routes(org: int, wanted: Sequence[Binding], bindings: Collection[Binding]) -> Iterator[RouteStatus]:
    for route in wanted:
        yield RouteStatus(route, route.reason, is_wanted=True, is_bound=route in bindings)
    in_order = sorted(bindings, key=lambda binding: (names.org_of(binding.source) != org, binding.name))
    for binding in in_order:
        if binding not in wanted and not _is_in_retry_loop(org, binding):
            is_procas = is_table_route(binding) or binding == system_route(org)
            is_plain = not (binding.to_exchange or binding.arguments)
            reason = "no flag asks for it" if is_procas and is_plain else "hand-made"
            yield RouteStatus(binding, reason, is_wanted=False, is_bound=True)


def _is_in_retry_loop(org: int, binding: Binding) -> bool:
    fail, queue = names.fail(org), binding.destination
    loop = Binding(fail, fail, ""), Binding(names.retry(org), queue, queue)
    return binding in loop or keeps_dead_letters(binding)


def as_text(detail: OrgDetail, activity: Activity, findings: Sequence[Finding]) -> str:
    parts = ["\n".join(map(printable, _summary(detail, activity)))]
    if detail.routes:
        parts.append(terminal.table(("From", "To", "Key", "Why"), list(map(_route_row, detail.routes))))
    if detail.queues:
        headings = "Queue", "Messages", status.TREND_HEADING, "Consumers", "In/min", "Out/min", "Acked/min"
        rows = [_queue_row(name, queue, activity) for name, queue in detail.queues.items()]
        parts.append(terminal.table(headings, rows))
    return "\n\n".join([*parts, report.as_coloured_text(findings)])


def _summary(detail: OrgDetail, activity: Activity) -> Iterator[str]:
    org = detail.status
    counts = {"queued": org.queued, "retrying": org.retrying, "parked": org.parked}
    held = ", ".join(
        f"{'?' if number is None else format(number, ',')} {word}" for word, number in counts.items()
    )
    yield f"org {org.id} ({'not in the database' if org.name is None else org.name}): {held}"
    if detail.flags:
        flags = (
            flag if value is True else f"{flag}={value}" for flag, value in detail.flags.items() if value
        )
        yield f"Flags: {', '.join(flags) or 'none'}"
    rates = (
        f"{stage} {'?' if rate is None else format(rate, ',.1f')}"
        for stage, rate in _stage_rates(org.id, activity).items()
    )
    yield f"Published/min: {', '.join(rates)}"


def _stage_rates(org: int, activity: Activity) -> dict[str, float | None]:
    return {stage: activity.exchange_rates.get(names.exchange(org, stage)) for stage in names.STAGES}


def _route_row(route: RouteStatus) -> list[Cell | str]:
    binding = route.binding
    destination = f"exchange {binding.destination}" if binding.to_exchange else binding.destination
    key = " ".join([binding.key, *(f"{name}={value}" for name, value in binding.arguments)]).strip()
    why = Cell(route.reason) if route.is_bound else Cell(f"NOT BOUND: {route.reason}", "error")
    return [binding.source, destination, key, why]


def _queue_row(name: str, queue: LiveQueue, activity: Activity) -> list[Cell | str | float | None]:
    rates = activity.queue_rates.get(name, Rates())
    label = Cell(f"{name} ({queue.down_state})", "error") if queue.down_state else name
    trend = status.trend_cell(activity.trends.get(name))
    return [label, queue.messages, trend, queue.consumers, rates.published, rates.delivered, rates.acked]


def as_dict(detail: OrgDetail, activity: Activity) -> dict[str, object]:
    routes = [
        {
            "source": route.binding.source,
            "destination": route.binding.destination,
            "destinationType": "exchange" if route.binding.to_exchange else "queue",
            "key": route.binding.key,
            "arguments": dict(route.binding.arguments),
            "reason": route.reason,
            "wanted": route.is_wanted,
            "bound": route.is_bound,
        }
        for route in detail.routes
    ]
    queues = [
        {
            "name": name,
            "messages": queue.messages,
            "consumers": queue.consumers,
            "trend": activity.trends.get(name),
            "perMinute": asdict(activity.queue_rates.get(name, Rates())),
        }
        for name, queue in detail.queues.items()
    ]
    return status.as_dict(detail.status, activity) | {
        "flags": detail.flags,
        "publishedPerMinute": _stage_rates(detail.status.id, activity),
        "routes": routes,
        "queues": queues,
    }
