"""Notices changes by polling the database, which needs no trigger, no slot and no write access."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from orgpipes import proca
from orgpipes.errors import Refusal
from orgpipes.settings.config import Config
from orgpipes.settings.stack import Settings
from orgpipes.topology.orgs import Database
from orgpipes.watch import metrics
from orgpipes.watch.command import CommandRunner, TopologyHasher
from orgpipes.watch.follower import BrokerFollower
from orgpipes.watch.log import log
from orgpipes.watch.sources import Source
from orgpipes.watch.stack_config import StackConfig


@dataclass(frozen=True)
class WatchOptions:
    command: Sequence[str] = ()
    interval: float = 1
    at_start: bool = False
    apply: bool = False
    broker_interval: float = 30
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
        count_unrouted = options.metrics is not None
        follower = BrokerFollower(stack, first, options.broker_interval, options.apply, count_unrouted)
        if options.metrics:
            metrics.serve(*options.metrics, partial(follower.status, source))
    if options.command:
        runner = CommandRunner(options.command, options.at_start, first, stack.config.settings)
    log("Watching the database and the broker." if follower else "Watching the database.")

    def current_settings() -> Settings:
        stack.refresh()
        return stack.config.settings

    try:
        _poll_for_ever(current_settings, source, options.interval, follower, runner)
    finally:
        if follower:
            follower.finish()
        if runner:
            runner.finish()


def watch(settings: Settings, command: Sequence[str], interval: float, at_start: bool) -> None:
    """Run a command after each change, for a caller that has settings and no stack."""
    runner = CommandRunner(command, at_start, proca.read(settings.database), settings)
    log("Watching the database.")
    _poll_for_ever(lambda: settings, Source("database", "The database"), interval, None, runner)


def poller(settings: Settings) -> Callable[[], int]:
    """Make a function that reads the database, and gives a hash of the wanted objects."""
    hasher = TopologyHasher()
    return lambda: hasher.hash(proca.read(settings.database), settings)


def _poll_for_ever(
    current_settings: Callable[[], Settings],
    source: Source,
    interval: float,
    follower: BrokerFollower | None,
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
