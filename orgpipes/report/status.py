"""What `status` prints: the fleet with a row for each org, the worst first, or one org in full."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from orgpipes import terminal
from orgpipes.checks.finding import Finding, Level
from orgpipes.report import findings as report
from orgpipes.terminal import Cell
from orgpipes.text import count, printable, with_stack
from orgpipes.topology import names
from orgpipes.topology.fleet import Fleet, system_route
from orgpipes.topology.live import MINUTE, History, Live, LiveQueue, Series
from orgpipes.topology.ownership import OrgQueues, queues_by_org
from orgpipes.topology.values import Binding, is_table_route

TREND_MINUTES = 5
MOST_TRENDS = 50  # orgs, as the broker takes milliseconds over each queue's samples

_TREND_HEADING = f"{TREND_MINUTES} min"
_GRAVITY: dict[Level, int] = {"stop": 3, "error": 2, "warning": 1, "note": 0}
_SAID_BY_A_COLUMN = ("messages-waiting", "messages-parked")


@dataclass(frozen=True)
class OrgStatus:
    """A figure that the broker did not give is None."""

    id: int
    name: str | None  # None for an org that has left the database
    queued: int | None
    consumers: int | None
    retrying: int | None
    parked: int | None
    rejected: int | None  # in the last minute
    trend: int | None  # of queued and retrying messages together, as retries move between the two
    findings: Sequence[Finding]
    queues: OrgQueues

    @property
    def gravity(self) -> int:
        return max((_GRAVITY[finding.level] for finding in self.findings), default=0)

    @property
    def is_healthy(self) -> bool:
        return self.gravity == 0 and self.queued == self.retrying == self.parked == self.rejected == 0

    @property
    def rank(self) -> tuple[int, ...]:
        """Among orgs of one gravity, a failing consumer comes first, and then the most messages."""
        is_failing = any(finding.code == "endpoint-down" for finding in self.findings)
        messages = sum(number or 0 for number in (self.queued, self.retrying, self.parked))
        return -self.gravity, not is_failing, -messages, self.is_healthy, self.id


def worst_first(fleet: Fleet, live: Live, findings: Iterable[Finding]) -> list[OrgStatus]:
    """List the database's orgs, and any other that has messages or a finding."""
    org_names = {org.id: org.name for org in fleet.database.orgs}
    queues, found = queues_by_org(live), defaultdict(list)
    for finding in findings:
        if finding.org is not None:
            found[finding.org].append(finding)
    ids = {*org_names, *queues, *found}
    orgs = (_status_of(org, org_names.get(org), queues[org], live, found[org]) for org in ids)
    listed = (org for org in orgs if org.name is not None or org.findings or not org.is_healthy)
    return sorted(listed, key=lambda org: org.rank)


def worth_a_trend(orgs: Iterable[OrgStatus]) -> list[str]:
    """List the work queues and fail queues of the worst orgs."""
    worst = [org.queues for org in orgs if not org.is_healthy][:MOST_TRENDS]
    return [name for queues in worst for name in (*queues.work, *queues.retrying)]


def _status_of(
    org: int, name: str | None, queues: OrgQueues, live: Live, findings: Sequence[Finding]
) -> OrgStatus:
    work, retrying, parked = (
        [live.queues[queue] for queue in kind] for kind in (queues.work, queues.retrying, queues.parked)
    )
    rejected = sum(queue.history.rejected_per_minute for queue in work if queue.history)
    return OrgStatus(
        org,
        name,
        queued=_total(queue.messages for queue in work),
        consumers=_total(queue.consumers for queue in work),
        retrying=_total(queue.messages for queue in retrying),
        parked=_total(queue.messages for queue in parked),
        rejected=None if live.statistics_off else rejected,
        trend=_total(map(_trend, work + retrying)),
        findings=findings,
        queues=queues,
    )


def _total(numbers: Iterable[int | None]) -> int | None:
    """Add numbers up. If one of them is unknown, so is the total."""
    listed = list(numbers)
    return None if None in listed else sum(filter(None, listed))


def _trend(queue: LiveQueue) -> int | None:
    return queue.history.messages.rise(TREND_MINUTES * MINUTE) if queue.history else None


def fleet_as_text(orgs: Sequence[OrgStatus], findings: Sequence[Finding]) -> str:
    unhealthy = [org for org in orgs if not org.is_healthy]
    parts = []
    if unhealthy:
        counts = "Queued", "Consumers", "Retrying", "Parked", "Rejected/min", _TREND_HEADING
        parts += [terminal.table(("Id", "Name", *counts, "Findings"), list(map(_org_row, unhealthy))), ""]
    healthy = sum(org.is_healthy and org.name is not None for org in orgs)
    if healthy:
        parts.append(f"Healthy, with nothing queued, retrying or parked: {count(healthy, 'org')}.")
    if not orgs:
        parts.append("The database has no orgs.")
    parts += report.coloured_lines([finding for finding in findings if finding.org is None])
    parts.append(report.tally(findings))
    if unhealthy:
        parts.append(with_stack(f"For an org's queues and remedies: orgpipes status --org {unhealthy[0].id}"))
    return "\n".join(parts)


def _org_row(org: OrgStatus) -> list[Cell | str | int | None]:
    name = "(deleted)" if org.name is None else org.name
    counts = org.queued, org.consumers, org.retrying, org.parked, org.rejected
    return [str(org.id), name, *counts, _trend_cell(org.trend), _codes_cell(org.findings)]


def _trend_cell(growth: int | None) -> Cell | int | None:
    return Cell(f"{growth:+,}", is_number=True) if growth else growth


def _codes_cell(findings: Sequence[Finding]) -> Cell:
    """Name each code once, in the colour of the gravest."""
    shown = [finding for finding in findings if finding.code not in _SAID_BY_A_COLUMN]
    codes = Counter(finding.code for finding in shown)
    text = ", ".join(code if times == 1 else f"{code} ({times})" for code, times in codes.items())
    return Cell(text, shown[0].level if shown else "")


def fleet_as_json(orgs: Sequence[OrgStatus], findings: Sequence[Finding]) -> str:
    return _json(list(map(_as_dict, orgs)), findings)


def _as_dict(org: OrgStatus) -> dict[str, object]:
    return {
        "id": org.id,
        "name": org.name,
        "queued": org.queued,
        "consumers": org.consumers,
        "retrying": org.retrying,
        "parked": org.parked,
        "rejectedPerMinute": org.rejected,
        "trend": org.trend,
        "healthy": org.is_healthy,
        "findings": list(map(report.as_dict, org.findings)),
    }


def _json(orgs: Sequence[dict[str, object]], findings: Sequence[Finding]) -> str:
    status = {
        "ok": report.all_clear(findings),
        "trendMinutes": TREND_MINUTES,
        "findings": [report.as_dict(finding) for finding in findings if finding.org is None],
        "orgs": orgs,
    }
    return json.dumps(status, indent=2)


# One org in full: its flags, where its messages go, what is in each queue, and how fast that moves.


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
    published: Mapping[str, float | None]  # a minute, by stage
    routes: Sequence[RouteStatus]
    queues: Mapping[str, LiveQueue]  # the fullest first


def queues_reached(org: int, live: Live, bindings: Collection[Binding]) -> set[str]:
    """Name the org's own queues, and any other that these bindings feed."""
    fed = {binding.destination for binding in bindings if not binding.to_exchange}
    return {*queues_by_org(live)[org].own, *(fed & live.queues.keys())}


def detail_of(
    org: int, fleet: Fleet, live: Live, findings: Sequence[Finding], bindings: Collection[Binding]
) -> OrgDetail:
    """Put an org's picture together. `bindings` are all that a message can follow from its exchanges."""
    row = next((row for row in fleet.database.orgs if row.id == org), None)
    own = queues_by_org(live)[org]
    its_findings = [finding for finding in findings if finding.org == org]
    queues = {name: live.queues[name] for name in sorted(queues_reached(org, live, bindings))}
    return OrgDetail(
        _status_of(org, row.name if row else None, own, live, its_findings),
        row.model_dump(exclude={"id", "name", "inserted_at"}) if row else {},
        {stage: _published(names.exchange(org, stage), live) for stage in names.STAGES},
        list(_routes(org, own, fleet.orgs[org].routes if row else (), bindings)),
        dict(sorted(queues.items(), key=lambda item: -(item[1].messages or 0))),
    )


def _published(exchange: str, live: Live) -> float | None:
    history = live.exchanges[exchange].history if exchange in live.exchanges else None
    return _per_minute(history.published) if history else None


def _per_minute(total: Series) -> float:
    return total.rise(TREND_MINUTES * MINUTE) / TREND_MINUTES


def _rates(history: History | None) -> dict[str, float | None]:
    kinds = "published", "delivered", "acked", "rejected"
    return {kind: _per_minute(getattr(history, kind)) if history else None for kind in kinds}


def _routes(
    org: int, own: OrgQueues, wanted: Sequence[Binding], bindings: Collection[Binding]
) -> Iterator[RouteStatus]:
    for route in wanted:
        yield RouteStatus(route, route.reason, is_wanted=True, is_bound=route in bindings)
    in_order = sorted(bindings, key=lambda binding: (names.org_of(binding.source) != org, binding.name))
    for binding in in_order:
        if binding not in wanted and not _carries_failed_messages(binding, own):
            is_procas = is_table_route(binding) or binding == system_route(org)
            is_plain = not (binding.to_exchange or binding.arguments)
            reason = "no flag asks for it" if is_procas and is_plain else "hand-made"
            yield RouteStatus(binding, reason, is_wanted=False, is_bound=True)


def _carries_failed_messages(binding: Binding, own: OrgQueues) -> bool:
    """Tell whether it is a part of a retry loop, Proca's for mail included, or parks messages."""
    queue = binding.destination
    if binding.source.endswith(".retry"):
        return binding.key == queue
    return not binding.is_route and queue in (*own.retrying, *own.parked)


def org_as_text(detail: OrgDetail, findings: Sequence[Finding]) -> str:
    parts = ["\n".join(map(printable, _summary(detail)))]
    if detail.routes:
        parts.append(terminal.table(("From", "To", "Key", "Why"), list(map(_route_row, detail.routes))))
    if detail.queues:
        rates = "In/min", "Out/min", "Acked/min", "Rejected/min"
        rows = [_queue_row(name, queue) for name, queue in detail.queues.items()]
        parts.append(terminal.table(("Queue", "Messages", _TREND_HEADING, "Consumers", *rates), rows))
    return "\n\n".join([*parts, report.as_text(findings)])


def _summary(detail: OrgDetail) -> Iterator[str]:
    org = detail.status
    counts = {"queued": org.queued, "retrying": org.retrying, "parked": org.parked}
    held = ", ".join(f"{terminal.figure(number)} {word}" for word, number in counts.items())
    yield f"org {org.id} ({'not in the database' if org.name is None else org.name}): {held}"
    if detail.flags:
        flags = (
            flag if value is True else f"{flag}={value}" for flag, value in detail.flags.items() if value
        )
        yield f"Flags: {', '.join(flags) or 'none'}"
    rates = (f"{stage} {terminal.figure(rate)}" for stage, rate in detail.published.items())
    yield f"Published/min: {', '.join(rates)}"


def _route_row(route: RouteStatus) -> list[Cell | str]:
    binding = route.binding
    destination = f"exchange {binding.destination}" if binding.to_exchange else binding.destination
    key = " ".join([binding.key, *(f"{name}={value}" for name, value in binding.arguments)]).strip()
    why = Cell(route.reason) if route.is_bound else Cell(f"NOT BOUND: {route.reason}", "error")
    return [binding.source, destination, key, why]


def _queue_row(name: str, queue: LiveQueue) -> list[Cell | str | float | None]:
    label = Cell(f"{name} ({queue.down_state})", "error") if queue.down_state else name
    rates = _rates(queue.history).values()
    return [label, queue.messages, _trend_cell(_trend(queue)), queue.consumers, *rates]


def org_as_json(detail: OrgDetail, findings: Sequence[Finding]) -> str:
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
            "trend": _trend(queue),
            "perMinute": _rates(queue.history),
        }
        for name, queue in detail.queues.items()
    ]
    more = {"flags": detail.flags, "publishedPerMinute": detail.published, "routes": routes, "queues": queues}
    return _json([_as_dict(detail.status) | more], findings)
