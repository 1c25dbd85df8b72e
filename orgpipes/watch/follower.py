"""What `--apply` and `--metrics` add to each poll of the database."""

import gc
import sys
from functools import partial

from orgpipes.topology.orgs import Database
from orgpipes.watch.apply import Applier
from orgpipes.watch.background import Repeated
from orgpipes.watch.look import Look, look_at_broker
from orgpipes.watch.messages import LimitEnforcer, UnroutedCounter
from orgpipes.watch.metrics import Status
from orgpipes.watch.sources import Source
from orgpipes.watch.stack_config import StackConfig

TROUBLE_PAUSE_SECONDS = 5  # before the next look, after one that failed or found a stop


class BrokerFollower:
    """Only the polling thread changes this or writes topology. Other threads hand it their results."""

    def __init__(
        self, stack: StackConfig, database: Database, pause: float, apply: bool, count: bool
    ) -> None:
        """Take the first look, and raise Refusal if it fails. `pause` is the time between two looks."""
        _keep_looks_from_holding_up_polls()
        self._stack, self._database, self._pause = stack, database, pause
        self._source = Source("broker", "The broker")
        self._look = look_at_broker(stack.config, lambda: database, ())
        self._source.succeeded()
        self._looks: Repeated[Look] = Repeated()
        self._looks.pause(self._pause_after(self._look))
        self._config = stack.config  # of the latest look that was started
        self._applier = Applier(self._look) if apply else None
        self._limit = LimitEnforcer(pause) if apply else None
        self._unrouted = UnroutedCounter(pause) if count else None

    def step(self, database: Database | None) -> None:
        """Do what is due after one poll. `database` is None if the poll failed."""
        if self._config is not self._stack.config:
            self._looks.start_over()
        has_new_look = self._looks.has_ended()
        if has_new_look:
            self._take_look()
        slowed = self._limit.slowed_orgs if self._limit else frozenset()
        if database:
            self._database = database
            if self._applier:
                # A config that is newer than the look, or unreadable, may have dropped a missing route.
                is_config_current = self._look.config is self._stack.config and self._stack.source.is_up
                self._applier.apply(database, slowed, repair=is_config_current)
        if has_new_look:
            gc.collect()
        if self._looks.is_due():
            self._start_look(slowed)
        for task in (self._limit, self._unrouted):
            if task:
                task.step(self._look)

    def finish(self) -> None:
        if self._limit:
            self._limit.finish()

    def status(self, database_source: Source) -> Status:
        """Give the metrics their facts. What cannot be read now is None, not its last value."""
        tasks = [task.source for task in (self._limit, self._unrouted) if task]
        findings = (*self._look.findings, *(self._limit.findings if self._limit else ()))
        return Status(
            sources=(database_source, self._source, self._stack.source, *tasks),
            orgs=self._database.orgs,
            live=self._look.live if self._source.is_up else None,
            findings=findings if self._source.is_up and database_source.is_up else None,
            unrouted=self._unrouted.by_org if self._unrouted else None,
        )

    def _start_look(self, slowed: frozenset[int]) -> None:
        self._config = self._stack.config
        if self._applier:
            self._applier.look_started()
        self._looks.start(partial(look_at_broker, self._config, lambda: self._database, slowed))

    def _take_look(self) -> None:
        self._looks.pause(self._pause_after(None))
        with self._source.outage_logged():
            self._look = self._looks.take_result()
            self._source.succeeded()
            self._looks.pause(self._pause_after(self._look))
            if self._applier:
                self._applier.look_ended(self._look)

    def _pause_after(self, look: Look | None) -> float:
        is_fine = look is not None and not look.is_stopped
        return self._pause if is_fine else min(self._pause, TROUBLE_PAUSE_SECONDS)


def _keep_looks_from_holding_up_polls() -> None:
    # A full garbage collection stops every thread, for half a second at 10,000 orgs, and a look would set
    # off several. So there is only the one after each look, in the pause between two polls.
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, 1_000_000_000)
    # After each read or write, the polling thread waits this long for a busy look to let it run.
    sys.setswitchinterval(0.001)
