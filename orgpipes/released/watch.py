"""The released parts of `watch` that today's watcher does without."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from orgpipes import proca
from orgpipes.broker.survey import survey
from orgpipes.checks.finding import Finding
from orgpipes.planning.planner import MOST_ORGS_PLANNED_ALONE, plan_for
from orgpipes.planning.snapshot import Snapshot
from orgpipes.planning.steps import Add, DropPolicy, Plan, Step, StoreLine
from orgpipes.released.additions import Additions, plan_additions
from orgpipes.settings.config import Config
from orgpipes.settings.stack import Settings
from orgpipes.topology.fleet import wanted_for
from orgpipes.topology.live import Live
from orgpipes.topology.names import DEFAULT_POLICY
from orgpipes.topology.orgs import Database
from orgpipes.topology.records import latest_records
from orgpipes.topology.values import Login, Policy, Value, org_of_value
from orgpipes.watch.apply import Adder, changed_orgs, live_after
from orgpipes.watch.command import CommandRunner, TopologyHasher
from orgpipes.watch.log import log
from orgpipes.watch.look import BrokerLook
from orgpipes.watch.loop import poll_for_ever
from orgpipes.watch.sources import Source

REFUSALS_LOGGED = 10


def watch(settings: Settings, command: Sequence[str], interval: float, at_start: bool) -> None:
    """Run a command after each change, for a caller that has settings and no stack."""
    runner = CommandRunner(command, at_start, proca.read(settings.database), settings)
    log("Watching the database.")
    poll_for_ever(lambda: settings, Source("database", "The database"), interval, None, runner)


def poller(settings: Settings) -> Callable[[], int]:
    """Make a function that reads the database, and gives a hash of the wanted objects."""
    hasher = TopologyHasher()
    return lambda: hasher.hash(proca.read(settings.database), settings)


@dataclass(frozen=True)
class BrokerChange:
    """What the watcher writes to the broker at one poll."""

    added: tuple[Value, ...] = ()
    records: tuple[str, ...] = ()
    removed: tuple[Policy, ...] = ()


@dataclass(frozen=True)
class Look:
    config: Config
    live: Live
    database: Database
    findings: tuple[Finding, ...]
    repairs: BrokerChange

    @property
    def is_stopped(self) -> bool:
        return any(finding.level == "stop" for finding in self.findings)


def look_at_broker(config: Config, latest_poll: Callable[[], Database], slowed: Collection[int]) -> Look:
    live = survey(config.management)
    database = latest_poll()
    findings = tuple(plan_for(Snapshot(config, database, live)).verify_findings)
    return Look(
        config, live, database, findings, change_of(plan_additions(database, live, config, None, slowed))
    )


class Applier:
    """An Adder that works in its caller's thread, from the polls that it is given."""

    def __init__(self, look: Look) -> None:
        self._database, self._repair = look.database, True
        self._started_at = self._running_since = time.monotonic()
        self._ended: Look | None = None
        self._adder = Adder(
            self._todays(look), lambda _: self._database, lambda _: self._repair, lambda: None
        )

    def look_started(self) -> None:
        self._running_since = time.monotonic()

    def look_ended(self, look: Look) -> None:
        self._ended, self._started_at = look, self._running_since

    def apply(self, database: Database, slowed: Collection[int] = (), repair: bool = True) -> None:
        self._database, self._repair = database, repair
        if self._ended:
            self._adder.looked(self._todays(self._ended, slowed))
            self._ended = None
        self._adder.polled(database)
        self._adder.catch_up()

    def _todays(self, look: Look, slowed: Collection[int] = ()) -> BrokerLook:
        config = replace(look.config, allow_new_owner=frozenset())
        snapshot = Snapshot(config, look.database, look.live, slowed=frozenset(slowed))
        plan = Plan(snapshot, list(look.findings), tuple(_steps_of(look.repairs)))
        return BrokerLook(look.config, look.live, look.database, plan, self._started_at)


def change_of(plan: Additions) -> BrokerChange:
    values = tuple(value for value in plan.values if not isinstance(value, Login))
    return BrokerChange(values, tuple(plan.records), tuple(plan.spent_policies))


def plan_change(
    before: Database, now: Database, live: Live, config: Config, slowed: Collection[int] = ()
) -> tuple[BrokerChange, list[Finding]]:
    """Work out what to write for the orgs that changed between two polls, and what the checks find.

    `live` is as old as the last look at the broker, and may list a route that has been unbound since.
    So whatever an org has started to ask for is added, whether or not `live` lists it.
    """
    orgs = changed_orgs(before, now)
    if not orgs:
        return BrokerChange(), []
    has_delay = any(policy.name == DEFAULT_POLICY for policy in live.policies)
    only = orgs if has_delay and len(orgs) <= MOST_ORGS_PLANNED_ALONE else None
    plan = plan_additions(now, live, config, only, slowed)
    if plan.stops:
        return BrokerChange(), plan.findings
    old_rows = {org.id: org for org in before.orgs if org.id in orgs}
    values = list(plan.values)
    for org in sorted(orgs.intersection(plan.fleet.orgs) - plan.blocked_orgs):
        old = set(wanted_for(old_rows[org], config.settings)) if org in old_rows else set()
        values += (value for value in plan.fleet.orgs[org] if value not in old)
    return change_of(replace(plan, values=list(dict.fromkeys(values)))), plan.findings


def still_due(repairs: BrokerChange, planned_from: Database, now: Database, live: Live) -> BrokerChange:
    """Leave out of a look's repairs those that have been made since, and those of orgs that have changed.

    A changed org may have turned its flag off, and a deploy may have unbound the route on purpose.
    """
    if repairs == BrokerChange():
        return repairs
    changed = changed_orgs(planned_from, now)
    records = (line for line in repairs.records if changed.isdisjoint(latest_records([line])))
    return BrokerChange(
        tuple(value for value in repairs.added if org_of_value(value) not in changed and not live.has(value)),
        tuple(line for line in records if line not in live.records),
        repairs.removed,
    )


def after(live: Live, change: BrokerChange) -> Live:
    return live_after(live, _steps_of(change))


def _steps_of(change: BrokerChange) -> list[Step]:
    lines = (StoreLine(line, "add") for line in change.records)
    return [*map(Add, change.added), *map(DropPolicy, change.removed), *lines]
