"""Keeps the broker in step with the database: the Looker reads, the Adder adds, and the Unblocker clears.

A full look reads everything and plans. Between two of those, quick looks only ask whether a binding has gone.
All go by the settings of the last deploy, so a watcher with old config files never undoes a later one.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

from orgpipes.audit import log_change
from orgpipes.broker import writer
from orgpipes.broker.management import Management
from orgpipes.broker.survey import survey, survey_wiring, wiring_checksum
from orgpipes.checks.finding import Finding
from orgpipes.config.stack import Config, DatabaseSettings
from orgpipes.errors import Refusal
from orgpipes.plan import executor
from orgpipes.plan.gather import state_if_readable
from orgpipes.plan.planner import plan_for
from orgpipes.plan.steps import Add, DropOldExchange, DropPolicy, Plan, Snapshot, Step, StoreLine, Unblock
from orgpipes.routes import Database
from orgpipes.topology import names
from orgpipes.topology.fleet import routes_wanted
from orgpipes.topology.live import Live, LiveExchange, LiveQueue
from orgpipes.topology.policies import current_delays, delayed_orgs
from orgpipes.topology.records import as_deployed, blocked_line, managing_stack, settings_lines
from orgpipes.topology.values import Binding, Exchange, Policy, Queue, Value, Vhost, describe, org_of_value
from orgpipes.watch.stack_config import UNKNOWN_CLIENT_SECRET, StackConfig
from orgpipes.watch.task import FindingLog, log

# The shortest pause, the longest, and the pause for each second of our own CPU time that a look takes.
# The broker works several times as hard as we do, and these keep its share to a few percent of a core.
FULL_PACE = (30, 120, 200)
LISTING_PACE = (2, 30, 80)  # after a quick look that had to list the bindings
CHECKSUM_PAUSE_SECONDS = 1
STOPPED_PAUSE_SECONDS = 5  # before the next full look, after one that found a stop
ANSWER_SECONDS = 15  # for a quick look, unless those of this fleet take longer


@dataclass(frozen=True)
class BrokerLook:
    files: Config  # the config as the stack's files gave it
    config: Config  # the same, with the settings of the last deploy
    live: Live
    database: Database  # the latest poll, which may be older than `live`
    plan: Plan
    started_at: float  # on the monotonic clock

    @property
    def is_stopped(self) -> bool:
        return bool(self.plan.stops(["add"]))

    @property
    def wrong_stack(self) -> Finding | None:
        return next((finding for finding in self.plan.findings if finding.code == "wrong-stack"), None)


class Pace:
    """Gives a pause in proportion to the CPU time that a look takes.

    That grows with the fleet, as the broker's own work does. The time on the clock would also grow with the
    distance to the broker and with the machine's load, which make no look dearer.
    """

    def __init__(
        self, shortest: float, longest: float, factor: float, clock: Callable[[], float] = time.thread_time
    ) -> None:
        self._shortest, self._longest, self._factor, self._clock = shortest, longest, factor, clock
        self._recent_seconds: deque[float] = deque(maxlen=5)

    @contextmanager
    def timing(self) -> Iterator[None]:
        start = self._clock()
        yield
        self._recent_seconds.append(self._clock() - start)

    @property
    def pause(self) -> float:
        """Go by the cheapest recent look, since one now and then pays for a garbage collection."""
        wanted = self._factor * min(self._recent_seconds, default=0)
        return min(max(wanted, self._shortest), self._longest)


class QuickLooks:
    """Tells cheaply whether the broker still holds what is expected."""

    def __init__(self) -> None:
        self.pause: float = CHECKSUM_PAUSE_SECONDS
        self._listing = Pace(*LISTING_PACE)
        self._last_whole: object = None  # a checksum, and the bindings that were all there at that time
        self._node = ""  # the one to ask for the checksum
        self._open = ExitStack()

    def follow(self, look: BrokerLook) -> None:
        """Keep one client until the next full look: its certificates can cost more than a quick one."""
        self._open.close()
        self._api = self._open.enter_context(Management(look.config.management))
        self._node = next((node.name for node in look.live.nodes if node.is_running), "")

    def finds_a_change(self, expected: Live | None) -> bool:
        """`expected` is None during a write, when the look only shows that the broker answers."""
        timeout = max(ANSWER_SECONDS, self._listing.pause)
        checksum = wiring_checksum(self._api, self._node, timeout) if self._node else None
        if checksum is None:
            self._node = ""  # the broker logs each refusal, so do not ask again before the next full look
        elif expected is None or (checksum, expected.bindings) == self._last_whole:
            self.pause = CHECKSUM_PAUSE_SECONDS
            return False
        with self._listing.timing():
            wiring = survey_wiring(self._api, timeout)
        self.pause = self._listing.pause
        if wiring is None or (expected and has_changed(expected, wiring)):
            return True
        if expected:
            self._last_whole = checksum, expected.bindings
        return False


class Looker:
    """Other threads may read `latest`, set `database` and `slowed`, and call `ask_for_a_full_look`."""

    def __init__(self, stack: StackConfig, database: Database, pause: float | None) -> None:
        """Take the first look. Raises Refusal if it fails, or if the vhost is another stack's.

        A `pause` is the time between two full looks, in place of one that follows their cost.
        """
        self.database, self.slowed = database, frozenset[int]()
        self._stack = stack
        self._full = Pace(*FULL_PACE) if pause is None else Pace(pause, pause, 0)
        self._quick = QuickLooks()
        self._claim, self._was_wrong_stack, self._follows_files = "", False, True
        self._is_asked_for, self._full_look_at = False, 0.0
        self.latest: BrokerLook = self._take_full_look(stack.allow_new_stack)
        if finding := self.latest.wrong_stack:
            raise Refusal(finding.sentence)

    def ask_for_a_full_look(self) -> None:
        self._is_asked_for = True

    def look(self, expected: Callable[[], Live | None] | None) -> float:
        """Take the look that is due, and give the seconds until the next.

        Quick looks need `expected`, which says what the broker should hold, if it knows.
        """
        is_due = self._is_asked_for or time.monotonic() >= self._full_look_at
        try:
            if is_due or (expected and self._quick.finds_a_change(expected())):
                self.latest = self._take_full_look()
        except Refusal:
            self._is_asked_for = True
            raise
        until_full_look = self._full_look_at - time.monotonic()
        return min(until_full_look, self._quick.pause) if expected else until_full_look

    def _take_full_look(self, allow_new_stack: str = "") -> BrokerLook:
        self._is_asked_for = False
        files, started_at = self._stack.config, time.monotonic()
        with self._full.timing():
            live = _without_unknown_passwords(survey(files.management), files)
            config, database = as_deployed(files, live.records), self.database
            snapshot = Snapshot(
                replace(config, allow_new_stack=allow_new_stack),
                database,
                live,
                slowed=self.slowed,
                remembered_claim=self._claim,
            )
            look = BrokerLook(files, config, live, database, plan_for(snapshot), started_at)
        if look.wrong_stack and not self._was_wrong_stack:
            # The stack may only have been renamed, which its state can tell.
            claim = Snapshot(config, state=state_if_readable(self._stack.engine)).claimed_as
            look = replace(look, plan=plan_for(replace(snapshot, remembered_claim=claim)))
        self._was_wrong_stack = look.wrong_stack is not None
        if not self._was_wrong_stack:
            self._claim = look.plan.claim
            self._log_whose_settings(config == files)
        pause = min(self._full.pause, STOPPED_PAUSE_SECONDS) if look.is_stopped else self._full.pause
        self._full_look_at = time.monotonic() + pause
        self._quick.follow(look)
        return look

    def _log_whose_settings(self, follows_files: bool) -> None:
        if self._follows_files and not follows_files:
            log("The config files differ from the last deploy. The watcher follows that deploy's settings.")
        self._follows_files = follows_files


class Adder:
    """Works from the last look and from what it has added since, so that no change waits for the next look.

    It reads the database anew for each plan, so always after the broker. A route that a deploy has unbound
    on purpose then has its flag off, and is not bound again. Other threads may use `live` and `expected`.
    """

    def __init__(
        self,
        look: BrokerLook,
        read_database: Callable[[DatabaseSettings], Database],
        ask_for_a_look: Callable[[], None],
    ) -> None:
        self._read_database, self._ask_for_a_look = read_database, ask_for_a_look
        self._is_writing = False
        self._dealt_with = look.database
        self._done: list[tuple[float, Sequence[Step]]] = []  # with the time at which each write ended
        self._findings = FindingLog()
        self._blocked_orgs: set[int] = set()
        self._work_from(look)

    def expected(self) -> Live | None:
        """Give what the broker should hold, or None while that is changing."""
        return None if self._is_writing else self.live

    def take_blocked_orgs(self) -> set[int]:
        """Give, once, the orgs whose fail queue may be blocked. Only one with a delay can be cleared."""
        orgs = self._blocked_orgs & delayed_orgs(self.live.policies)
        self._blocked_orgs -= orgs
        return orgs

    def catch_up(self, look: BrokerLook, poll: Database) -> None:
        """Add what changed orgs ask for, and then what the look found missing.

        Raises Refusal while the broker refuses a write, or a finding stops them all.
        """
        if look is not self._look:
            self._work_from(look)
        has_changed_orgs = not look.is_stopped and bool(changed_orgs(self._dealt_with, poll))
        if (has_changed_orgs or self._needs_repair) and self._was_deployed_since():
            self._ask_for_a_look()
            return
        if has_changed_orgs:
            self._add_for_changed_orgs()
        if self._needs_repair:
            self._repair()
        if look.is_stopped:
            raise Refusal(f"No route is added while {look.plan.stops(['add'])[0].code} stops deploys.")

    def _work_from(self, look: BrokerLook) -> None:
        self._done = [(ended_at, steps) for ended_at, steps in self._done if ended_at >= look.started_at]
        self._look = look
        self.live = live_after(look.live, [step for _, steps in self._done for step in steps])
        if look.is_stopped:
            self._needs_repair = bool(look.plan.urgent_additions)
        else:
            has_steps = any(step.phase == "add" for step in look.plan.steps)
            self._needs_repair = has_steps or look.database.orgs != self._dealt_with.orgs
        if not self._done:  # or the look may have seen a new fail queue just before we gave it its delay
            self._blocked_orgs |= {step.org for step in look.plan.each(Unblock)}
        self._findings.forget_those_gone()
        self._log_grave_findings(look.plan)

    def _was_deployed_since(self) -> bool:
        """A deploy records its settings before its first change, so read them just before a write."""
        if not self.live.vhost_exists:
            return False
        with Management(self._look.config.management) as api:
            return not settings_lines(writer.read_records(api)) <= self._look.live.records

    def _add_for_changed_orgs(self) -> None:
        database = self._read_database(self._look.config.database)
        if orgs := changed_orgs(self._dealt_with, database):
            # The look may list a route that has been unbound since, so a newly wanted one counts as missing.
            new_routes = self._routes_of(orgs, database) - self._routes_of(orgs, self._dealt_with)
            self.live = replace(self.live, bindings=self.live.bindings - new_routes)
            plan = plan_for(replace(self._look.plan.snapshot, database=database, live=self.live), only=orgs)
            self._log_grave_findings(plan)
            # Proca may have declared a new org since the look, and its consumer may have rejected messages.
            # The line on the broker keeps that task for another run, should this watcher die.
            new_orgs = {org.id for org in database.orgs if org.id in orgs} - delayed_orgs(self.live.policies)
            self._blocked_orgs |= new_orgs
            lines = (StoreLine(blocked_line(org), "add") for org in new_orgs)
            if self._carry_out(replace(plan, steps=(*plan.steps, *lines))):
                self._needs_repair = True
                self._ask_for_a_look()  # the broker may have changed in more than that
        self._dealt_with = database

    def _routes_of(self, orgs: set[int], database: Database) -> set[Binding]:
        rows = Database(orgs=tuple(org for org in database.orgs if org.id in orgs))
        return routes_wanted(rows, self._look.config.settings, None)

    def _repair(self) -> None:
        plan = self._look.plan
        database = self._read_database(self._look.config.database)
        snapshot = replace(plan.snapshot, database=database, live=self.live)
        if self._carry_out(plan if snapshot == plan.snapshot else plan_for(snapshot)):
            raise Refusal("The broker refuses some of the watcher's writes, as logged above.")
        self._needs_repair = False

    def _carry_out(self, plan: Plan) -> list[Finding]:
        """Return the findings about what the broker refused."""
        self._blocked_orgs |= {step.org for step in plan.each(Unblock)} - delayed_orgs(self.live.policies)
        self._is_writing = True
        try:
            outcome = executor.add(plan)
            before, self.live = self.live, live_after(self.live, outcome.done)
        finally:
            self._is_writing = False
        if outcome.done:
            self._done.append((time.monotonic(), outcome.done))
            _audit(outcome.done, before, self.live, self._look.config.settings.retry_delay_seconds)
        self._findings.add(outcome.findings)
        return outcome.findings

    def _log_grave_findings(self, plan: Plan) -> None:
        self._findings.add(f for f in plan.findings_for(["add"]) if f.level in ("stop", "error"))


class Unblocker:
    """Clears fail queues apart from the Adder, since that can take minutes and no route may wait for it."""

    def __init__(self) -> None:
        self._orgs: set[int] = set()
        self._lock = threading.Lock()

    def note(self, orgs: Iterable[int]) -> None:
        with self._lock:
            self._orgs.update(orgs)

    def clear(self, look: BrokerLook) -> None:
        """Raises Refusal while a fail queue stays blocked."""
        if look.is_stopped:
            return
        with self._lock:
            orgs, self._orgs = self._orgs, set()
        steps = tuple(Unblock(org, messages=0) for org in sorted(orgs))
        if left := executor.unblock(replace(look.plan, steps=steps), log):
            self.note(orgs)
            raise Refusal(left)


def has_changed(expected: Live, wiring: Live) -> bool:
    """Tell whether a binding of ours has gone, or the policies, the stack or its settings are others.

    A queue or an exchange that is deleted takes its bindings with it, so this notices those too.
    """
    gone = expected.bindings - wiring.bindings
    return (
        any(_is_ours(binding.destination) for binding in gone)
        or set(expected.policies) != set(wiring.policies)
        or managing_stack(expected.records) != managing_stack(wiring.records)
        or settings_lines(expected.records) != settings_lines(wiring.records)
    )


def _is_ours(name: str) -> bool:
    return names.org_of(name) is not None or name.startswith((names.SYSTEM_QUEUE, "orgpipes."))


def _without_unknown_passwords(live: Live, config: Config) -> Live:
    if config.settings.client_secret.get_secret_value() != UNKNOWN_CLIENT_SECRET:
        return live
    return replace(live, users={name: replace(user, password_hash=None) for name, user in live.users.items()})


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
            case DropOldExchange(name):
                log_change("remove", None, None, 1, object=f"exchange {name}")
    old_delays, delays = current_delays(before.policies), current_delays(after.policies)
    for org in sorted(old_delays | delays):
        if old_delays.get(org) != delays.get(org):  # it enters or leaves a policy of its own
            log_change("set-delay", org, names.fail(org), 1, seconds=str(delays.get(org, default_delay)))


def _values_of(policy: Policy) -> dict[str, object]:
    return {"pattern": policy.pattern, "priority": policy.priority, "definition": dict(policy.definition)}


def _queue_of(value: Value) -> str | None:
    match value:
        case Queue():
            return value.name
        case Binding(to_exchange=False):
            return value.destination
    return None
