"""`orgpipes watch`: which tasks run, and what each hands to the others.

It polls the database, which needs no trigger, no slot and no write access. Each task has its own thread, so
neither a slow broker nor a long command holds up a poll.
"""

import subprocess
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import dataclass, replace

from orgpipes import proca, process
from orgpipes.config.stack import Config, Settings
from orgpipes.errors import Refusal
from orgpipes.messages.retry_limit import LimitResult, RetryLimiter
from orgpipes.routes import Database, Org
from orgpipes.topology.fleet import wanted_for
from orgpipes.watch import metrics
from orgpipes.watch.broker import Adder, Looker, Unblocker
from orgpipes.watch.stack_config import StackConfig
from orgpipes.watch.task import RETRY_SECONDS, FindingLog, Source, Task, log

REST_SECONDS = 30  # for a task that another one wakes when there is work
LONGEST_BURST_POLLS = 5  # so that a database that never goes quiet is still acted on
LONGEST_COMMAND_RETRY_SECONDS = 60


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


class Service:
    """A source that cannot be read is an error at the start, and is waited for later."""

    def __init__(self, stack: str | None, options: WatchOptions) -> None:
        self._options = options
        self._stack = StackConfig(stack, options.check)
        database = proca.read(self._stack.config.database)
        self._polls = Task(Source("database", "The database"), self._poll, options.interval)
        self._refreshes = Task(Source("config", "The stack config"), self._refresh_config)
        self._tasks = [self._polls, self._refreshes]
        self._follower = self._runner = None
        if options.follows_broker:
            self._follower = BrokerFollower(self._stack, database, options)
            self._tasks += self._follower.tasks
        if options.command:
            self._runner = CommandRunner(options, database, self._stack.config.settings)
            self._tasks.append(self._runner.task)

    def run(self) -> None:
        """Run until stopped. A task that crashes ends the watcher, so that it is restarted."""
        if (follower := self._follower) and (address := self._options.metrics):
            metrics.serve(*address, lambda: follower.status(self._polls.source, self._refreshes.source))
        log("Watching the database and the broker." if self._follower else "Watching the database.")
        try:
            crashed, _ = wait([task.start() for task in self._tasks], return_when=FIRST_COMPLETED)
            crashed.pop().result()
        finally:
            for task in self._tasks:
                task.stop()
            for task in self._tasks:
                task.finish()

    def _poll(self) -> float:
        next_poll = time.monotonic() + self._options.interval
        config = self._follower.config if self._follower else self._stack.config
        database = proca.read(config.database)
        if self._follower:
            self._follower.polled(database)
        if self._runner:
            self._runner.polled(database, self._stack.config.settings)
        return next_poll - time.monotonic()

    def _refresh_config(self) -> float:
        before = self._stack.config
        self._stack.refresh()
        if self._follower and self._stack.config is not before:
            self._follower.look_now()
        return self._options.interval


class BrokerFollower:
    """The tasks of `--apply` and `--metrics`. Each works from the latest look at the broker."""

    def __init__(self, stack: StackConfig, database: Database, options: WatchOptions) -> None:
        """Take the first look, and raise Refusal if it fails."""
        process.collect_old_garbage_only_when_asked()
        process.switch_threads_quickly()
        self._stack = stack
        self._looker = Looker(stack, database, options.broker_interval)
        self._adder = Adder(self._looker.latest, proca.read, self.look_now)
        self._has_quick_looks = options.apply and options.broker_interval is None
        self._unblocker = Unblocker()
        self._limiter, self._limit, self._limit_log = RetryLimiter(), LimitResult(), FindingLog()
        self._rejected = metrics.RejectedTotals(self._looker.latest.live)
        self._counter = metrics.ParkedCounter()
        self._parked: Counter[metrics.Kind] | None = None
        self._statistics = Source("statistics", "The broker's counting", failures_allowed=0)
        self._check_statistics()

        retry = min(options.broker_interval or RETRY_SECONDS, RETRY_SECONDS)
        self._looks = Task(Source("broker", "The broker"), self._look, retry)
        self._writes = Task(Source("writes", "Writing to the broker"), self._add, retry, must_finish=True)
        clearing = Source("fail_queues", "The clearing of fail queues")
        self._clearing = Task(clearing, self._unblock, REST_SECONDS, must_finish=True)
        self._parking = Task(Source("retry_limit", "The retry limit"), self._park, retry, must_finish=True)
        self._parking_writes = Source("parking", "Parking")
        self._counting = Task(Source("parked", "The count of parked messages"), self._count, retry)
        self.tasks = [self._looks]
        if options.apply:
            self.tasks += [self._writes, self._clearing, self._parking]
        if options.metrics:
            self.tasks.append(self._counting)
        self._sources = [self._statistics, *(task.source for task in self.tasks)]
        if options.apply:
            self._sources.append(self._parking_writes)

    @property
    def config(self) -> Config:
        """Give the config with the last deploy's settings, unless the files have changed since the look."""
        look = self._looker.latest
        return look.config if look.files is self._stack.config else self._stack.config

    def polled(self, database: Database) -> None:
        before, self._looker.database = self._looker.database, database
        if database.orgs != before.orgs:
            self._writes.wake()

    def look_now(self) -> None:
        self._looker.ask_for_a_full_look()
        self._looks.wake()

    def status(self, database: Source, config: Source) -> metrics.Status:
        """Give the metrics their facts. What cannot be read now is None, not its last value."""
        look, broker = self._looker.latest, self._looks.source
        findings = [*look.plan.verify_findings, *self._limit.findings]
        if self._parking.source.last_success and self._parking.source.is_up:
            # The look may be from before this watcher began to apply the limit.
            findings = [finding for finding in findings if finding.code != "retry-limit-unapplied"]
        return metrics.Status(
            sources=(database, config, *self._sources),
            orgs=self._looker.database.orgs,
            live=look.live if broker.is_up else None,
            findings=findings if broker.is_up and database.is_up else None,
            parked=self._parked if self._counting.source.is_up else None,
            rejected=self._rejected.by_queue,
        )

    def _look(self) -> float:
        before = self._looker.latest
        pause = self._looker.look(self._adder.expected if self._has_quick_looks else None)
        if (look := self._looker.latest) is not before:
            self._writes.wake()
            self._counting.wake()
            self._rejected.update(look.live)
            self._check_statistics()
            process.collect_garbage_now()
        return pause

    def _check_statistics(self) -> None:
        cause = self._looker.latest.live.statistics_off
        self._statistics.report(cause and f"The broker does not show how its queues are doing. {cause}")

    def _add(self) -> float:
        try:
            self._adder.catch_up(self._looker.latest, self._looker.database)
        finally:
            self._unblocker.note(self._adder.take_blocked_orgs())
            self._clearing.wake()
            self._parking.wake()
        return REST_SECONDS

    def _unblock(self) -> float:
        self._unblocker.clear(self._looker.latest)
        return REST_SECONDS

    def _park(self) -> float:
        look = self._looker.latest
        if look.wrong_stack:
            self._limiter.close()
            return REST_SECONDS
        self._limit = self._limiter.enforce(look.config, self._adder.live)
        self._looker.slowed = self._limit.down_orgs
        self._limit_log.forget_those_gone()
        self._limit_log.add(self._limit.findings)
        # Not raised: the task would then pause, and so would the limit of every other org.
        self._parking_writes.report(
            "The broker refuses to park some messages." if self._limit.is_refused else ""
        )
        if self._limit.blocked_orgs:
            self._unblocker.note(self._limit.blocked_orgs)
            self._clearing.wake()
        return self._limiter.pause

    def _count(self) -> float:
        look = self._looker.latest
        if look.config.amqp.url and not look.wrong_stack:  # no URL is a choice, not an outage
            self._parked = self._counter.count(look.config.amqp, look.live)
        return REST_SECONDS


@dataclass(frozen=True)
class CommandSchedule:
    """Decides when the command runs."""

    seen: int  # the hash of the topology at the last poll
    pending: bool = False  # it has changed since the command last started, or that run failed
    unsettled: int = 0  # polls in a row that saw a change
    failures: int = 0
    not_before: float = 0

    def polled(self, topology: int) -> "CommandSchedule":
        if topology == self.seen:
            return replace(self, unsettled=0)
        return replace(self, seen=topology, pending=True, unsettled=self.unsettled + 1, not_before=0)

    def due(self, now: float) -> bool:
        is_in_a_burst = 0 < self.unsettled < LONGEST_BURST_POLLS
        return self.pending and not is_in_a_burst and now >= self.not_before

    def started(self) -> "CommandSchedule":
        return replace(self, pending=False, unsettled=0)

    def ended(self, succeeded: bool, now: float) -> "CommandSchedule":
        if succeeded:
            return replace(self, failures=0)
        pause = 0 if self.pending else min(2**self.failures, LONGEST_COMMAND_RETRY_SECONDS)
        return replace(self, pending=True, failures=self.failures + 1, not_before=now + pause)


class TopologyHasher:
    """Hashes the wanted objects, which a change such as an org's new name leaves alone."""

    def __init__(self) -> None:
        # Working out an org's objects takes longer than reading its row, and few rows change.
        self._hashes: dict[Org, int] = {}
        self._settings: Settings | None = None

    def hash(self, database: Database, settings: Settings) -> int:
        known = self._hashes if settings is self._settings else {}
        self._hashes = {org: known.get(org) or hash(wanted_for(org, settings)) for org in database.orgs}
        self._settings = settings
        return hash(tuple(self._hashes.values()))


class CommandRunner:
    """Polls go on while the command runs. Otherwise a flag that it read, and that went back, is missed."""

    def __init__(self, options: WatchOptions, database: Database, settings: Settings) -> None:
        self._command, self._hasher = options.command, TopologyHasher()
        self._schedule = CommandSchedule(self._hasher.hash(database, settings), pending=options.at_start)
        self._scheduling = threading.Lock()
        # It must finish even after Ctrl-C: a deploy needs time to release its lock.
        self.task = Task(Source("command", "The command"), self._run_if_due, must_finish=True)

    def polled(self, database: Database, settings: Settings) -> None:
        topology = self._hasher.hash(database, settings)
        with self._scheduling:
            self._schedule = self._schedule.polled(topology)
        self.task.wake()

    def _run_if_due(self) -> float:
        with self._scheduling:
            if not self._schedule.due(time.monotonic()):
                return 1
            self._schedule = self._schedule.started()
        succeeded = self._run()
        with self._scheduling:
            self._schedule = self._schedule.ended(succeeded, time.monotonic())
        return 0

    def _run(self) -> bool:
        log(f"Running {self._command[0]}.")  # not its arguments, which may hold a token
        try:
            code = subprocess.run(self._command, stdin=subprocess.DEVNULL).returncode
        except OSError as error:
            log(f"It could not start: {error.strerror}. It will be run again.", "error")
            return False
        if code:
            log(f"It failed with exit code {code}, and will be run again.", "error")
        else:
            log("It succeeded.")
        return code == 0
