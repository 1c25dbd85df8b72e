"""Polls the database, which needs no trigger, no slot and no write access, and hands each poll on.

The polls have the main thread to themselves. Whatever waits for the broker or for a command has its own.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from orgpipes import proca, process
from orgpipes.errors import Refusal
from orgpipes.settings.stack import Config, Settings
from orgpipes.topology.orgs import Database
from orgpipes.watch import metrics
from orgpipes.watch.apply import Adder
from orgpipes.watch.background import in_background
from orgpipes.watch.command import CommandRunner
from orgpipes.watch.log import log
from orgpipes.watch.look import FULL_PAUSE_SECONDS, BrokerLook, Looker
from orgpipes.watch.messages import DeadLetterCounter, LimitEnforcer, UnroutedCounter
from orgpipes.watch.sources import Source
from orgpipes.watch.stack_config import StackConfig


@dataclass(frozen=True)
class WatchOptions:
    command: Sequence[str] = ()
    interval: float = 1
    at_start: bool = False
    apply: bool = False
    broker_interval: float | None = None  # None for a pace that follows what a look costs
    metrics: tuple[str, int] | None = None  # host and port

    @property
    def follows_broker(self) -> bool:
        return self.apply or self.metrics is not None

    def check(self, config: Config) -> None:
        """Refuse a stack config with which these options cannot work."""
        settings = config.settings
        if self.follows_broker and not settings.topology:
            raise Refusal("This stack has topology false, so it has no queues. Choose another with --stack.")
        has_limit = settings.retry_limit or any(own.retry_limit for own in settings.orgs.values())
        if self.apply and has_limit and not config.amqp.url:
            raise Refusal("retryLimit moves messages, which needs AMQP. Set AMQP_URL, or amqpUrl.")


def watch_stack(name: str | None, options: WatchOptions) -> None:
    """Run until stopped. A source that cannot be read is an error at the start, and is waited for later."""
    stack = StackConfig(name, options.check)
    first = proca.read(stack.config.database)
    source = Source("database", "The database", last_success=time.time())
    follower = runner = None
    if options.follows_broker:
        count = options.metrics is not None
        follower = BrokerFollower(stack, first, options.broker_interval, options.apply, count)
        if options.metrics:
            metrics.serve(*options.metrics, partial(follower.status, source))
    if options.command:
        runner = CommandRunner(options.command, options.at_start, first, stack.config.settings)
    log("Watching the database and the broker." if follower else "Watching the database.")

    def current_settings() -> Settings:
        stack.refresh()
        return stack.config.settings

    try:
        poll_for_ever(current_settings, source, options.interval, follower, runner)
    finally:
        if follower:
            follower.finish()
        if runner:
            runner.finish()


def poll_for_ever(
    current_settings: Callable[[], Settings],
    source: Source,
    interval: float,
    follower: "BrokerFollower | None",
    runner: CommandRunner | None,
) -> None:
    while True:
        next_poll = time.monotonic() + interval
        settings = current_settings()
        database: Database | None = None
        with source.outage_logged():
            database = proca.read(settings.database)
            source.succeeded()
        if follower:
            follower.step(database)
        if runner:
            if database:
                runner.polled(database, settings)
            runner.run_if_due()
        time.sleep(max(next_poll - time.monotonic(), 0))


class BrokerFollower:
    """Connects the parts that `--apply` and `--metrics` need. None of its methods waits for the broker."""

    def __init__(
        self, stack: StackConfig, database: Database, pause: float | None, apply: bool, count: bool
    ) -> None:
        """Take the first look, and raise Refusal if it fails. `pause` is the time between two looks."""
        process.collect_old_garbage_only_when_asked()
        process.switch_threads_quickly()
        self._stack, self._config = stack, stack.config
        self._looker = Looker(stack, database, pause)
        self._threads: list[Future[None]] = []
        self._rejected = metrics.RejectedTotals(self._looker.latest.live)
        self._adder = self._limit = self._unrouted = self._dead_letters = None
        pause = pause or FULL_PAUSE_SECONDS[0]
        if apply:
            self._adder = Adder(self._looker.latest, _read_database, self._is_current, self._looker.look_now)
            self._limit = LimitEnforcer(pause)
        if count:
            self._unrouted, self._dead_letters = UnroutedCounter(pause), DeadLetterCounter(pause)
        self._readers = [reader for reader in (self._limit, self._unrouted, self._dead_letters) if reader]

    def step(self, database: Database | None) -> None:
        """Hand on one poll. `database` is None if the poll failed."""
        self._keep_threads_running()
        if database:
            self._looker.database = database
        if self._config is not self._stack.config:
            self._config = self._stack.config
            self._looker.look_now()
        if self._adder:
            self._adder.polled(database)
        if not self._looker.latest.wrong_stack:
            for reader in self._readers:
                reader.step(self._looker.latest)
        if self._limit:
            self._looker.slowed = self._limit.slowed_orgs

    def finish(self) -> None:
        """Wait for the write and the move in hand."""
        if self._adder:
            self._adder.finish()
        if self._limit:
            self._limit.finish()

    def status(self, database_source: Source) -> metrics.Status:
        """Give the metrics their facts. What cannot be read now is None, not its last value."""
        look, broker = self._looker.latest, self._looker.source
        findings = (*look.plan.verify_findings, *(self._limit.findings if self._limit else ()))
        return metrics.Status(
            sources=(database_source, broker, self._stack.source, *(each.source for each in self._readers)),
            orgs=self._looker.database.orgs,
            live=look.live if broker.is_up else None,
            findings=findings if broker.is_up and database_source.is_up else None,
            unrouted=self._unrouted.by_org if self._unrouted else None,
            dead_letters=self._dead_letters.by_org if self._dead_letters else None,
            rejected=self._rejected.by_queue,
        )

    def _keep_threads_running(self) -> None:
        """Start them at the first poll. One that has crashed ends the watcher, so that it is restarted."""
        if not self._threads:
            expected = self._adder.expected if self._adder else None
            self._threads.append(in_background(partial(self._looker.run, self._after_look, expected)))
            if self._adder:
                self._threads.append(in_background(self._adder.run))
        for thread in self._threads:
            if thread.done():
                thread.result()

    def _after_look(self, look: BrokerLook) -> None:
        if self._adder:
            self._adder.looked(look)
        self._rejected.update(look.live)

    def _is_current(self, config: Config) -> bool:
        return config is self._stack.config and self._stack.source.is_up


def _read_database(config: Config) -> Database:
    return proca.read(config.database)
