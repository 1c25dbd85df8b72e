"""The fleet at a glance: one row for each org, the worst first."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from orgpipes import terminal
from orgpipes.broker.activity import MINUTES, Activity
from orgpipes.checks.finding import Finding, Level
from orgpipes.report import findings as report
from orgpipes.terminal import Cell
from orgpipes.text import count
from orgpipes.topology import names
from orgpipes.topology.fleet import Fleet
from orgpipes.topology.live import Live, LiveQueue

TREND_HEADING = f"{MINUTES} min"

_GRAVITY: dict[Level, int] = {"stop": 3, "error": 2, "warning": 1, "note": 0}
_SAID_BY_A_COLUMN = ("messages-waiting", "messages-parked")


@dataclass(frozen=True)
class OrgStatus:
    """A count that the broker did not give is None."""

    id: int
    name: str | None  # None for an org that has left the database
    queued: int | None
    consumers: int | None
    retrying: int | None
    parked: int | None
    findings: Sequence[Finding]
    moving_queues: Sequence[str]  # its work queues and its fail queue

    @property
    def gravity(self) -> int:
        return max((_GRAVITY[finding.level] for finding in self.findings), default=0)

    @property
    def messages(self) -> int:
        """Give how many it is known to hold."""
        return sum(number or 0 for number in (self.queued, self.retrying, self.parked))

    @property
    def is_healthy(self) -> bool:
        return self.gravity == 0 and self.queued == self.retrying == self.parked == 0

    def trend(self, activity: Activity) -> int | None:
        """Give the change in its queued and retrying messages together, as retries move between the two."""
        return _total(activity.trends.get(queue) for queue in self.moving_queues)


def worst_first(fleet: Fleet, live: Live, findings: Iterable[Finding]) -> list[OrgStatus]:
    """List the database's orgs, and any other that has messages or a finding."""
    org_names = {org.id: org.name for org in fleet.database.orgs}
    queues: dict[int, dict[str, LiveQueue]] = defaultdict(dict)
    for name, queue in live.queues.items():
        if (org := names.org_of(name)) is not None:
            queues[org][name] = queue
    found = defaultdict(list)
    for finding in findings:
        if finding.org is not None:
            found[finding.org].append(finding)
    orgs = (
        status_of(org, org_names.get(org), queues[org], found[org]) for org in {*org_names, *queues, *found}
    )
    listed = (org for org in orgs if org.name is not None or org.findings or not org.is_healthy)
    return sorted(listed, key=lambda org: (-org.gravity, -org.messages, org.is_healthy, org.id))


def status_of(
    org: int, name: str | None, queues: Mapping[str, LiveQueue], findings: Sequence[Finding]
) -> OrgStatus:
    """Add up the queues that have the org's id in their names."""

    def messages_in(*chosen: str) -> int | None:
        return _total(queues[queue].messages for queue in chosen if queue in queues)

    work = [queue for queue in queues if not queue.startswith("org.")]
    return OrgStatus(
        org,
        name,
        queued=messages_in(*work),
        consumers=_total(queues[queue].consumers for queue in work),
        retrying=messages_in(names.fail(org)),
        parked=messages_in(names.parked(org), names.dead(org)),
        findings=findings,
        moving_queues=[queue for queue in (*work, names.fail(org)) if queue in queues],
    )


def _total(numbers: Iterable[int | None]) -> int | None:
    """Add numbers up. If one of them is unknown, so is the total."""
    total = 0
    for number in numbers:
        if number is None:
            return None
        total += number
    return total


def worth_a_trend(orgs: Iterable[OrgStatus]) -> list[int]:
    """List the orgs that are not healthy, from the one with the most queued and retrying messages down."""
    unhealthy = [org for org in orgs if not org.is_healthy]
    unhealthy.sort(key=lambda org: -((org.queued or 0) + (org.retrying or 0)))
    return [org.id for org in unhealthy]


def as_text(orgs: Sequence[OrgStatus], activity: Activity, findings: Sequence[Finding]) -> str:
    unhealthy = [org for org in orgs if not org.is_healthy]
    parts = []
    if unhealthy:
        headings = "Id", "Name", "Queued", "Consumers", "Retrying", "Parked", TREND_HEADING, "Findings"
        parts += [terminal.table(headings, [_row(org, activity) for org in unhealthy]), ""]
    healthy = sum(org.is_healthy and org.name is not None for org in orgs)
    if healthy:
        parts.append(f"Healthy, with nothing queued, retrying or parked: {count(healthy, 'org')}.")
    if not orgs:
        parts.append("The database has no orgs.")
    parts += report.coloured_lines([finding for finding in findings if finding.org is None])
    parts.append(report.tally(findings))
    if unhealthy:
        parts.append(f"For an org's queues and remedies: orgpipes status --org {unhealthy[0].id}")
    return "\n".join(parts)


def _row(org: OrgStatus, activity: Activity) -> list[Cell | str | int | None]:
    name = "(deleted)" if org.name is None else org.name
    counts = org.queued, org.consumers, org.retrying, org.parked
    return [str(org.id), name, *counts, trend_cell(org.trend(activity)), _codes_cell(org.findings)]


def trend_cell(growth: int | None) -> Cell | int | None:
    return Cell(f"{growth:+,}", is_number=True) if growth else growth


def _codes_cell(findings: Sequence[Finding]) -> Cell:
    """Name each code once, in the colour of the gravest."""
    shown = [finding for finding in findings if finding.code not in _SAID_BY_A_COLUMN]
    codes = Counter(finding.code for finding in shown)
    text = ", ".join(code if times == 1 else f"{code} ({times})" for code, times in codes.items())
    return Cell(text, shown[0].level if shown else "")


def as_dict(org: OrgStatus, activity: Activity) -> dict[str, object]:
    return {
        "id": org.id,
        "name": org.name,
        "queued": org.queued,
        "consumers": org.consumers,
        "retrying": org.retrying,
        "parked": org.parked,
        "trend": org.trend(activity),
        "healthy": org.is_healthy,
        "findings": list(map(report.as_dict, org.findings)),
    }


def as_json(orgs: Sequence[dict[str, object]], findings: Sequence[Finding]) -> str:
    status = {
        "ok": report.all_clear(findings),
        "trendMinutes": MINUTES,
        "findings": [report.as_dict(finding) for finding in findings if finding.org is None],
        "orgs": orgs,
    }
    return json.dumps(status, indent=2)
