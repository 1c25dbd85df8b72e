"""Reads the broker again and again, and changes nothing.

A full look reads everything and plans. Between two of those, quick looks only ask whether a binding has gone.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from orgpipes import process
from orgpipes.broker.management import Management
from orgpipes.broker.survey import survey, survey_wiring
from orgpipes.checks.finding import Finding
from orgpipes.errors import Refusal
from orgpipes.planning.gather import state_if_readable
from orgpipes.planning.planner import plan_for
from orgpipes.planning.steps import Plan, Snapshot
from orgpipes.settings.stack import Config
from orgpipes.topology import names
from orgpipes.topology.live import Live
from orgpipes.topology.orgs import Database
from orgpipes.topology.records import managing_stack
from orgpipes.watch.sources import Source
from orgpipes.watch.stack_config import UNKNOWN_CLIENT_SECRET, StackConfig

PAUSE_PER_CPU_SECOND = 80  # so each kind of look takes about 1% of a core; the broker works harder
FULL_PAUSE_SECONDS = (30, 120)  # the shortest and the longest
QUICK_PAUSE_SECONDS = (2, 30)
TROUBLE_PAUSE_SECONDS = 5  # before the next look, after one that failed or found a stop
ANSWER_SECONDS = 15  # for a quick look, unless those of this fleet take longer


@dataclass(frozen=True)
class BrokerLook:
    config: Config  # a new config counts only once a look has checked it against the whole fleet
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

    def __init__(self, shortest: float, longest: float) -> None:
        self._shortest, self._longest = shortest, longest
        self._recent_seconds: deque[float] = deque(maxlen=5)

    @contextmanager
    def timing(self) -> Iterator[None]:
        start = time.thread_time()
        yield
        self._recent_seconds.append(time.thread_time() - start)

    @property
    def pause(self) -> float:
        """Go by the cheapest recent look, since one now and then pays for a garbage collection."""
        wanted = PAUSE_PER_CPU_SECOND * min(self._recent_seconds, default=0)
        return min(max(wanted, self._shortest), self._longest)


class Looker:
    """`run` belongs in a thread of its own. Other threads read `latest`, and set `database` and `slowed`."""

    def __init__(self, stack: StackConfig, database: Database, pause: float | None) -> None:
        """Take the first look. Raises Refusal if it fails, or if the vhost is another stack's.

        A `pause` is the time between two full looks, and leaves out the quick ones.
        """
        self.database, self.slowed = database, frozenset[int]()
        self.source = Source("broker", "The broker")
        self._stack, self._has_own_pace = stack, pause is None
        self._full = Pace(*FULL_PAUSE_SECONDS) if pause is None else Pace(pause, pause)
        self._quick = Pace(*QUICK_PAUSE_SECONDS)
        self._is_asked_for = threading.Event()
        self._claim, self._was_wrong_stack = "", False
        self.latest = self._look(stack.allow_new_stack)
        if finding := self.latest.wrong_stack:
            raise Refusal(finding.sentence)
        self.source.succeeded()

    def look_now(self) -> None:
        self._is_asked_for.set()

    def run(
        self, after_each: Callable[[BrokerLook], None], expected: Callable[[], Live | None] | None
    ) -> None:
        """Look for ever. Quick looks need `expected`, which says what the broker should hold, if it knows."""
        while True:
            self._wait_for_a_reason_to_look(expected if self._has_own_pace else None)
            self._is_asked_for.clear()
            with self.source.outage_logged():
                self.latest = self._look()
                self.source.succeeded()
                after_each(self.latest)
            process.collect_garbage_now()

    def _wait_for_a_reason_to_look(self, expected: Callable[[], Live | None] | None) -> None:
        if not self.source.is_up or self.latest.is_stopped:
            self._is_asked_for.wait(min(self._full.pause, TROUBLE_PAUSE_SECONDS))
            return
        if expected:
            with self.source.outage_logged():
                self._take_quick_looks(expected, until=time.monotonic() + self._full.pause)
        else:
            self._is_asked_for.wait(self._full.pause)

    def _take_quick_looks(self, expected: Callable[[], Live | None], until: float) -> None:
        """Return early when there is a reason for a full look."""
        # One client for them all: loading its certificates can cost more than a look.
        with Management(self.latest.config.management) as api:
            while time.monotonic() + self._quick.pause < until:
                if self._is_asked_for.wait(self._quick.pause):
                    return
                known = expected()  # None during a write, when the look only shows that the broker answers
                with self._quick.timing():
                    wiring = survey_wiring(api, timeout=max(ANSWER_SECONDS, self._quick.pause))
                    if wiring is None or (known and has_changed(known, wiring)):
                        return
        self._is_asked_for.wait(until - time.monotonic())

    def _look(self, allow_new_stack: str = "") -> BrokerLook:
        config, started_at = self._stack.config, time.monotonic()
        with self._full.timing():
            live = _without_unknown_passwords(survey(config.management), config)
            database = self.database
            snapshot = Snapshot(
                replace(config, allow_new_stack=allow_new_stack),
                database,
                live,
                slowed=self.slowed,
                remembered_claim=self._claim,
            )
            look = BrokerLook(config, live, database, plan_for(snapshot), started_at)
        if look.wrong_stack and not self._was_wrong_stack:
            # The stack may only have been renamed, which its state can tell.
            claim = Snapshot(config, state=state_if_readable(self._stack.engine)).claimed_as
            look = replace(look, plan=plan_for(replace(snapshot, remembered_claim=claim)))
        self._was_wrong_stack = look.wrong_stack is not None
        if not self._was_wrong_stack:
            self._claim = look.plan.claim
        return look


def has_changed(expected: Live, wiring: Live) -> bool:
    """Tell whether a binding of ours has gone, or the policies or the managing stack are others.

    A queue or an exchange that is deleted takes its bindings with it, so this notices those too.
    """
    gone = expected.bindings - wiring.bindings
    return (
        any(_is_ours(binding.destination) for binding in gone)
        or set(expected.policies) != set(wiring.policies)
        or managing_stack(expected.records) != managing_stack(wiring.records)
    )


def _is_ours(name: str) -> bool:
    return names.org_of(name) is not None or name.startswith((names.SYSTEM_QUEUE, "orgpipes."))


def _without_unknown_passwords(live: Live, config: Config) -> Live:
    if config.settings.client_secret.get_secret_value() != UNKNOWN_CLIENT_SECRET:
        return live
    return replace(live, users={name: replace(user, password_hash=None) for name, user in live.users.items()})
