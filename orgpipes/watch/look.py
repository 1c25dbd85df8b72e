"""One look at the whole broker. It changes nothing, and takes many seconds for a large fleet."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from orgpipes.broker.survey import survey
from orgpipes.checks.finding import Finding
from orgpipes.planning.additions import plan_additions
from orgpipes.planning.planner import plan_for
from orgpipes.planning.snapshot import Snapshot
from orgpipes.settings.config import Config
from orgpipes.topology.live import Live
from orgpipes.topology.orgs import Database
from orgpipes.watch.changes import BrokerChange, change_of


@dataclass(frozen=True)
class Look:
    config: Config  # a new config counts only once a look has checked it against the whole fleet
    live: Live
    database: Database
    findings: tuple[Finding, ...]
    repairs: BrokerChange  # missing objects, and the policies of orgs that change their backoff tier

    @property
    def is_stopped(self) -> bool:
        return any(finding.level == "stop" for finding in self.findings)


def look_at_broker(config: Config, latest_poll: Callable[[], Database], slowed: Collection[int]) -> Look:
    """Read the broker and run the checks.

    The database is taken last, so that it has the flag of any route that Proca has just bound.
    """
    live = survey(config.management)
    database = latest_poll()
    plan = plan_additions(database, live, config, slowed=slowed)
    findings = tuple(plan_for(Snapshot(config, database, live)).verify_findings)
    return Look(config, live, database, findings, change_of(plan))
