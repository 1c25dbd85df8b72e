"""Carries out the add phase when a flag changes or a look finds something missing, and logs each change."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from orgpipes import executor
from orgpipes.audit import log_change
from orgpipes.checks.finding import Finding, gravest_first
from orgpipes.errors import Refusal
from orgpipes.planning.planner import plan_for
from orgpipes.planning.steps import Add, DropPolicy, Plan, Step, StoreLine
from orgpipes.report import findings as report
from orgpipes.settings.stack import Config
from orgpipes.topology import names
from orgpipes.topology.fleet import routes_wanted
from orgpipes.topology.live import Live, LiveExchange, LiveQueue
from orgpipes.topology.orgs import Database
from orgpipes.topology.policies import current_delays
from orgpipes.topology.values import Binding, Exchange, Policy, Queue, Value, Vhost, describe, org_of_value
from orgpipes.watch.log import ProblemLog, still_trying
from orgpipes.watch.look import BrokerLook


class Adder:
    """Works from the last look and from what it has added since, so that no change waits for the next look.

    `run` belongs in a thread of its own. Other threads call `looked`, `polled`, `expected` and `finish`.

    It reads the database anew for each plan, so always after the broker. A route that a deploy has unbound
    on purpose then has its flag off, and is not bound again.
    """

    def __init__(
        self,
        look: BrokerLook,
        read_database: Callable[[Config], Database],
        is_current: Callable[[Config], bool],
        ask_for_a_look: Callable[[], None],
    ) -> None:
        self._read_database, self._is_current, self._ask_for_a_look = (
            read_database,
            is_current,
            ask_for_a_look,
        )
        self._newest_look = look
        self._newest_poll: Database | None = None  # None while the database cannot be read
        self._has_news, self._working = threading.Event(), threading.Lock()
        self._dealt_with = look.database
        self._done: list[tuple[float, Sequence[Step]]] = []  # with the time at which each write ended
        self._problems = ProblemLog()
        self._work_from(look)

    def looked(self, look: BrokerLook) -> None:
        self._newest_look = look
        self._has_news.set()

    def polled(self, database: Database | None) -> None:
        self._newest_poll = database
        self._has_news.set()

    def expected(self) -> Live | None:
        """Give what the broker should hold, or None while that is changing."""
        return None if self._working.locked() else self._live

    def run(self) -> None:
        while self._has_news.wait():
            self._has_news.clear()
            self.catch_up()

    def finish(self) -> None:
        """Wait for the write in hand, and let no other start."""
        self._working.acquire()

    def catch_up(self) -> None:
        """Add what changed orgs ask for, and then what the last look found missing."""
        if self._newest_look is not self._look:
            self._work_from(self._newest_look)
        poll = self._newest_poll
        if poll is None or (self._look.is_stopped and not self._look.plan.urgent_additions):
            return
        try:
            if not self._look.is_stopped and changed_orgs(self._dealt_with, poll):
                with self._working:
                    self._add_for_changed_orgs()
            # A config that is newer than the look, or unreadable, may have dropped a missing route.
            if self._needs_repair and self._is_current(self._look.config):
                with self._working:
                    self._repair()
        except Refusal as refusal:
            self._problems.add([still_trying(refusal)])

    def _work_from(self, look: BrokerLook) -> None:
        self._done = [(ended_at, steps) for ended_at, steps in self._done if ended_at >= look.started_at]
        self._look = look
        self._live = live_after(look.live, [step for _, steps in self._done for step in steps])
        has_steps = any(step.phase == "add" for step in look.plan.steps)
        self._needs_repair = has_steps or look.database.orgs != self._dealt_with.orgs
        self._problems.forget_those_gone()
        self._problems.add(_grave_lines(look.plan.findings_for(["add"])))

    def _add_for_changed_orgs(self) -> None:
        database = self._read_database(self._look.config)
        if orgs := changed_orgs(self._dealt_with, database):
            # The look may list a route that has been unbound since, so a newly wanted one counts as missing.
            new_routes = self._routes_of(orgs, database) - self._routes_of(orgs, self._dealt_with)
            live = replace(self._live, bindings=self._live.bindings - new_routes)
            plan = plan_for(replace(self._look.plan.snapshot, database=database, live=live), only=orgs)
            self._problems.add(_grave_lines(plan.findings_for(["add"])))
            if self._carry_out(plan):
                self._ask_for_a_look()  # the broker may have changed in more than that
        self._dealt_with = database

    def _routes_of(self, orgs: set[int], database: Database) -> set[Binding]:
        rows = Database(orgs=tuple(org for org in database.orgs if org.id in orgs))
        return routes_wanted(rows, self._look.config.settings, None)

    def _repair(self) -> None:
        plan = self._look.plan
        snapshot = replace(plan.snapshot, database=self._read_database(self._look.config), live=self._live)
        self._carry_out(plan if snapshot == plan.snapshot else plan_for(snapshot))
        self._needs_repair = False  # what was refused is tried again after the next look

    def _carry_out(self, plan: Plan) -> list[Finding]:
        """Return the findings about what the broker refused."""
        outcome = executor.add(plan)
        if outcome.done:
            before, self._live = self._live, live_after(self._live, outcome.done)
            self._done.append((time.monotonic(), outcome.done))
            _audit(outcome.done, before, self._live, self._look.config.settings.retry_delay_seconds)
        self._problems.add(_lines(outcome.findings))
        return outcome.findings


def changed_orgs(before: Database, now: Database) -> set[int]:
    """Find the orgs that are new, are gone, or whose row differs."""
    if before.orgs == now.orgs:  # the usual case, and much quicker to tell
        return set()
    old, new = ({org.id: org for org in database.orgs} for database in (before, now))
    return {id for id in old.keys() | new.keys() if old.get(id) != new.get(id)}


def live_after(live: Live, done: Sequence[Step]) -> Live:
    """Bring a look at the broker up to date with the steps that were done since."""
    if not done:
        return live
    added = [step.value for step in done if isinstance(step, Add)]
    exchanges = {v.name: LiveExchange(v.type, v.arguments) for v in added if isinstance(v, Exchange)}
    queues = {v.name: LiveQueue(v.arguments, live.default_queue_type) for v in added if isinstance(v, Queue)}
    policies = {policy.name: policy for policy in live.policies}
    for step in done:
        match step:
            case Add(Policy() as policy):
                policies[policy.name] = policy
            case DropPolicy(policy):
                policies.pop(policy.name, None)
    return replace(
        live,
        vhost_exists=live.vhost_exists or any(isinstance(value, Vhost) for value in added),
        exchanges=exchanges | live.exchanges,
        queues=queues | live.queues,
        bindings=live.bindings.union(value for value in added if isinstance(value, Binding)),
        policies=tuple(policies.values()),
        records=live.records.union(step.line for step in done if isinstance(step, StoreLine)),
    )


def delay_changes(before: Iterable[Policy], now: Iterable[Policy], default: int) -> dict[int, int]:
    """Give the new retry delay, in seconds, of each org that enters or leaves a policy of its own."""
    old, new = current_delays(before), current_delays(now)
    return {org: new.get(org, default) for org in sorted(old | new) if old.get(org) != new.get(org)}


def _audit(done: Sequence[Step], before: Live, after: Live, default_delay: int) -> None:
    old_policies = {policy.name: _values_of(policy) for policy in before.policies}
    for step in done:
        match step:
            case Add(Policy() as policy):
                old = old_policies.get(policy.name)
                log_change("add", None, None, 1, object=describe(policy), old=old, new=_values_of(policy))
            case Add(value):
                log_change("add", org_of_value(value), _queue_of(value), 1, object=describe(value))
            case DropPolicy(policy):
                log_change("remove", None, None, 1, object=describe(policy), old=_values_of(policy), new=None)
    for org, seconds in delay_changes(before.policies, after.policies, default_delay).items():
        log_change("set-delay", org, names.fail(org), 1, seconds=str(seconds))


def _values_of(policy: Policy) -> dict[str, object]:
    return {"pattern": policy.pattern, "priority": policy.priority, "definition": dict(policy.definition)}


def _queue_of(value: Value) -> str | None:
    match value:
        case Queue():
            return value.name
        case Binding(to_exchange=False):
            return value.destination
    return None


def _grave_lines(findings: Iterable[Finding]) -> list[str]:
    return _lines(finding for finding in findings if finding.level in ("stop", "error"))


def _lines(findings: Iterable[Finding]) -> list[str]:
    return [f"{level}: {line}" for level, line in report.lines(gravest_first(findings))]
