"""Plays a script against real servers. Each kind of step is a method."""

import shutil
import time
from collections import Counter
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from urllib.parse import quote

from pika.exceptions import ChannelClosedByBroker

from tests.soak import keeping
from tests.soak.commands import Command, Tripwire
from tests.soak.flags import ALL_OFF, TABLE, org_of, route, routes_for, rows_for
from tests.soak.ledger import Ledger
from tests.soak.steps import Script
from tests.soak.traffic import Traffic, connect
from tests.support import proca
from tests.support.site import eventually

DELAY_SECONDS = 2
PAUSE_SECONDS = 0.3  # after each step
COMMAND_SECONDS = 400
WATCHER_SECONDS = 90
OLD_DELAY_SECONDS, OLD_QUEUE = 7, "cus.1.dropped"  # in the config files of an old watcher
OUR_PRIORITY = 10
BLOCK_SHOWS_SECONDS = 110  # under steady rejections it takes 85 s of samples, and the counters lag
DELIVERIES = 22  # RabbitMQ 4 dead-letters from a quorum queue after 20 returns


@dataclass(frozen=True)
class Result:
    script: Script
    faults: list[str]
    totals: Counter
    notes: dict[int, list[str]]  # what happened, by step

    def report(self):
        script = self.script
        lines = [f"Seed {script.seed}: {script.queue_type} queues, retryLimit {script.retry_limit}."]
        for number, step in enumerate(
            [*script.steps, f"{script.last_deploy}, and a prune of each deleted org"], start=1
        ):
            lines += [f"{number:4} {step}", *(f"       {note}" for note in self.notes.get(number, ()))]
        again = f"Run it again with: make soak SEEDS={script.seed} STEPS={len(script.steps)}"
        return "\n".join([*lines, *self.faults, again])


def play(script, site):
    history = History(script, site)
    try:
        history.play()
    except Exception as error:
        history.fault(f"The history broke off: {error!r}")
    finally:
        history.stop_everything()
    return Result(script, history.faults, history.totals, history.notes)


class History:
    def __init__(self, script, site):
        self.script, self.site = script, site
        self.faults, self.notes, self.totals = [], {}, Counter()
        self.ledger = Ledger()
        self.traffic = Traffic(site, self.ledger, script.seed, self.fault)
        self.orgs = self.traffic.orgs
        self.deleted = []
        self.commands, self.watchers = [], []
        self.files = {}  # each saved file, with its org
        self.declared_by_proca_first = set()
        self.old_files = site.dir / "old"
        self.has_deployed = False
        self.backup, self.had_deployed_at_backup = None, False
        self.leftover_twins = []
        self.interruptions = 0
        self.blocks_show_at = 0  # when what was rejected under a stronger policy has come to look blocked

    def fault(self, text):
        self.faults.append(f"Step {self.traffic.step}: {text}")

    def note(self, text):
        self.notes.setdefault(self.traffic.step, []).append(text)

    def play(self):
        self._create_vhost()
        extra_queues = [{"name": OLD_QUEUE, "exchanges": ["deliver"]}]
        self.site.configure(retryDelaySeconds=OLD_DELAY_SECONDS, orgs={"1": {"extraQueues": extra_queues}})
        self.old_files.mkdir()
        for name in ("Pulumi.yaml", "Pulumi.dev.yaml"):
            shutil.copy(self.site.dir / name, self.old_files)
        self.site.configure(retryDelaySeconds=DELAY_SECONDS, retryLimit=self.script.retry_limit, orgs=None)
        self.site.configure(massRemoval={"alwaysAllow": 100})
        self.traffic.start()
        for step in self.script.steps:
            self._begin_step()
            getattr(self, step.name)(**step.arguments)
            time.sleep(PAUSE_SECONDS)
        self._begin_step()
        self._finish()

    def stop_everything(self):
        if self.traffic.is_alive():
            self.traffic.stop()
        for command in self.commands:
            command.kill()

    def _begin_step(self):
        with self.traffic.lock:
            self.traffic.step += 1
            routes = self.traffic.look()
            self.traffic.guarded = routes_for(self.orgs) & routes
        if self.totals["old_watchers"]:
            self._expect_nothing_of_the_old_files(routes)
        for watcher in [watcher for watcher in self.watchers if watcher.exit_code() is not None]:
            self.fault(f"A watcher ended by itself:\n{watcher.log()}")
            self.watchers.remove(watcher)

    def _finish(self):
        self.clear_policies()
        if self.watchers:
            self._expect_all_from_watchers()
            self._expect_no_blocked_retries("With a watcher running")
        self._kill_watchers()
        time.sleep(max(self.blocks_show_at - time.monotonic(), 0))
        getattr(self, self.script.last_deploy)()
        self._expect_no_blocked_retries("After the last deploy")
        for org in self.deleted:
            self.prune(org)
        self.traffic.stop()
        wanted, bound = routes_for(self.orgs), self.traffic.look()
        if bound != wanted:
            self.fault(f"Routes missing: {sorted(wanted - bound)}. Not wanted: {sorted(bound - wanted)}.")
        self._drain()
        for path, org in self.files.items():
            self.ledger.copies += keeping.copies_in_file(path, org)
        self._judge()

    def _drain(self):
        copies, twins = keeping.drain_broker(self.site, DELAY_SECONDS)
        self.ledger.copies += copies
        self.leftover_twins += twins

    def _judge(self):
        # A twin is no double, but it counts as kept if it is the only copy.
        found = {(copy.number, copy.queue) for copy in self.ledger.copies}
        self.ledger.copies += [twin for twin in self.leftover_twins if (twin.number, twin.queue) not in found]
        verdict = self.ledger.verdict()
        for kind, cases in (
            ("lost", verdict.lost),
            ("in another org's keeping", verdict.misplaced),
            ("doubled with no kill or cut", verdict.unexplained_doubles),
        ):
            if cases:
                self.faults.append("\n  ".join([f"{len(cases)} {kind}, such as:", *cases[:8]]))
        for command in self.commands:
            if "Traceback" in command.log():
                self.faults.append(f"`{' '.join(command.arguments)}` printed:\n{command.log()[-3000:]}")
        self.totals.update(
            steps=len(self.script.steps),
            messages=len(self.ledger.published),
            lost=len(verdict.lost),
            doubled=verdict.doubles,
            interruptions=self.interruptions,
            dead_letters=sum(copy.place.endswith(".dead") for copy in self.ledger.copies),
        )

    # The database

    def add_org(self, org, by_proca, **flags):
        self.site.add_org(org, **flags)
        with self.traffic.lock:
            self.orgs[org] = ALL_OFF | flags
            self.traffic.consumers[org] = "reject half"
            if by_proca:
                self.declared_by_proca_first.add(org)
                self.proca_redeclares(org)

    def set_flag(self, org, **flag):
        with self.traffic.lock:
            self.orgs[org] |= flag
            self.traffic.guarded &= routes_for(self.orgs)
        self.site.set_org(org, **flag)

    def delete_org(self, org):
        with self.traffic.lock:
            del self.orgs[org]
            self.traffic.guarded &= routes_for(self.orgs)
        self.site.sql("DELETE FROM orgs WHERE id = %s", (org,))
        self.deleted.append(org)

    # Proca and the consumers

    def proca_redeclares(self, org):
        wanted = rows_for(self.orgs[org])
        with self.traffic.lock, connect(self.site) as connection:
            channel = connection.channel()
            proca.declare(channel, org, *wanted)
            for stage, queue, _ in TABLE:
                if (stage, queue) not in wanted:
                    source, queue = route(org, stage, queue)
                    channel.queue_unbind(queue, source, "#")

    def proca_unbinds(self, org):
        """As after a crash, when Proca goes by flags that are out of date."""
        with self.traffic.lock, connect(self.site) as connection:
            for source, queue in sorted(routes_for({org: self.orgs[org]}))[:1]:
                self.traffic.guarded.discard((source, queue))
                connection.channel().queue_unbind(queue, source, "#")

    def set_consumers(self, org, behaviour):
        with self.traffic.lock:
            self.traffic.consumers[org] = behaviour

    def consumer_requeues(self, org):
        with self._stuck_consumer(org) as queue, connect(self.site) as connection:
            channel = connection.channel()
            for _ in range(DELIVERIES):
                if tag := _take_some(channel, queue):
                    channel.basic_nack(tag, multiple=True, requeue=True)

    def consumer_crashes(self, org):
        with self._stuck_consumer(org) as queue:
            for _ in range(DELIVERIES):
                with connect(self.site) as connection:
                    _take_some(connection.channel(), queue)

    @contextmanager
    def _stuck_consumer(self, org):
        """Yield a work queue that has messages, and that nobody else reads meanwhile."""
        with self.traffic.lock:
            source, queue = self._some_route(org)
            self.traffic.publish([source] * 3)
            with suppress(ChannelClosedByBroker):  # the org has no queue yet
                yield queue

    def _some_route(self, org):
        own = sorted(pair for pair in self.traffic.look() if org_of(pair[0]) == org)
        return own[-1] if own else (f"org.{org}.deliver", f"cus.{org}.deliver")

    def cut_connections(self):
        """The broker and the database drop every client: Proca, the consumers and the watchers."""
        for row in self.site.api.get(f"vhosts/{self.site.vhost}/connections").raise_for_status().json():
            self.site.api.delete(f"connections/{quote(row['name'], safe='')}")
        others = "datname = current_database() AND pid <> pg_backend_pid()"
        self.site.sql(f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}")
        if self.watchers:
            self._allow_for_a_watchers_move()

    # Somebody else's policies

    def set_policy(self, pattern, definition, priority):
        if pattern == ".*" and priority > OUR_PRIORITY:
            # Nothing can shield the fail queue of an org that no run has seen from a stronger policy.
            seen = "|".join(map(str, self._orgs_with_safeguard()))
            pattern = rf"^(?!org\.(?!({seen})\.)[0-9]+\.fail$)"
        policy = {"pattern": pattern, "definition": definition, "priority": priority, "apply-to": "queues"}
        self.site.api.put(f"policies/{self.site.vhost}/theirs-{priority}", json=policy).raise_for_status()

    def clear_policies(self):
        for name in self._foreign_policies():
            self.site.api.delete(f"policies/{self.site.vhost}/{name}").raise_for_status()
            if int(name.removeprefix("theirs-")) > OUR_PRIORITY:
                self.blocks_show_at = time.monotonic() + BLOCK_SHOWS_SECONDS

    def _foreign_policies(self):
        policies = self.site.api.get(f"policies/{self.site.vhost}").raise_for_status().json()
        return [policy["name"] for policy in policies if policy["name"].startswith("theirs-")]

    def _orgs_with_safeguard(self):
        """The orgs that a run has seen: their fail exchange feeds more than the fail queue."""
        bindings = self.site.api.get(f"bindings/{self.site.vhost}").raise_for_status().json()
        sources = Counter(binding["source"] for binding in bindings)
        return {org for org in (*self.orgs, *self.deleted) if sources[f"org.{org}.fail"] > 1}

    # Deploys and watchers

    def deploy(self):
        self._expect_a_deploy(self._start("deploy"))

    def pulumi_up(self):
        self._expect_a_deploy(self._start("pulumi", "up", "--yes", "--skip-preview", "--non-interactive"))

    def racing_deploys(self, org, **flag):
        first = self._start("deploy")
        time.sleep(1)
        self.set_flag(org, **flag)
        second = self._start("deploy")
        self._wait(first)
        self._expect_a_deploy(second, is_racing=True)

    def interrupted_deploy(self, how, after_bytes):
        with Tripwire(self.site.servers.rabbitmq.api_port, after_bytes) as wire:
            self._interrupt(wire, how, "deploy", RABBITMQ_ENDPOINT=f"http://127.0.0.1:{wire.port}")
        if wire.has_tripped and how == "kill":
            self.site.pulumi("cancel", "--yes")

    def _expect_a_deploy(self, deploy, is_racing=False):
        if self._wait(deploy) == 0:
            self.has_deployed = True
            wanted, bound = routes_for(self.orgs), self.site.routes()
            if missing := wanted - bound:
                self.fault(f"The deploy exited with 0, and left out {sorted(missing)}.")
            if (extra := bound - wanted) and not is_racing:
                self.fault(f"The deploy exited with 0, and left {sorted(extra)} bound.")
        elif not (is_racing or self._foreign_policies()):
            self.fault(f"The deploy failed:\n{deploy.log()}")

    def start_watcher(self, folder=None):
        watcher = self._start("watch", "--apply", "--interval", 0.5, "--broker-interval", 2, folder=folder)
        eventually(lambda: "Watching" in watcher.log() or watcher.exit_code() is not None, COMMAND_SECONDS)
        self.watchers.append(watcher)
        if not self._foreign_policies():  # which may stop all additions
            self._expect_all_from_watchers()

    def start_old_watcher(self):
        """Its files are from before the last deploy. If none has succeeded, there are no such files."""
        self.totals["old_watchers"] += self.has_deployed
        self.start_watcher(self.old_files if self.has_deployed else None)

    def _expect_all_from_watchers(self):
        try:
            eventually(self._has_all_that_is_wanted, timeout=WATCHER_SECONDS)
        except AssertionError:
            self.fault(f"The watcher did not add what is wanted:\n{self.watchers[-1].log()[-3000:]}")

    def _has_all_that_is_wanted(self):
        return routes_for(self.orgs) <= self.site.routes() and self.orgs.keys() <= self._orgs_with_safeguard()

    def _expect_no_blocked_retries(self, when):
        """With the consumers held still, each fail queue must run empty."""
        waiting = set(self.orgs)

        def have_all_been_empty():
            waiting.intersection_update(keeping.unretried(self.site, waiting))
            return not waiting

        with self.traffic.lock, suppress(AssertionError):
            eventually(have_all_been_empty, timeout=WATCHER_SECONDS)
        if waiting:
            self.fault(f"{when}, nothing leaves the fail queues of the orgs {sorted(waiting)}.")

    def _expect_nothing_of_the_old_files(self, routes):
        policies = self.site.api.get(f"policies/{self.site.vhost}").raise_for_status().json()
        delays = {policy["definition"].get("message-ttl") for policy in policies}
        if OLD_DELAY_SECONDS * 1000 in delays or ("org.1.deliver", OLD_QUEUE) in routes:
            self.fault("A watcher with old files has undone a deploy.")

    def kill_watcher(self):
        if self.watchers:
            self.watchers.pop(0).kill()
            self._allow_for_a_watchers_move()

    def _allow_for_a_watchers_move(self):
        """It may have been parking, or clearing the fail queue of an org that Proca declared first."""
        for org in [None] if self.script.retry_limit else self.declared_by_proca_first:
            self.ledger.allow_a_double(org)

    def _kill_watchers(self):
        while self.watchers:
            self.kill_watcher()

    # Moves and prunes

    def move(self, org, command):
        self.fail_some(org)
        self._wait(self._start(*self._move_arguments(org, command)))

    def interrupted_move(self, org, command, how, after_bytes):
        port = self.site.servers.rabbitmq.amqp_port
        self.fail_some(org)
        with Tripwire(port, after_bytes, start_text=b"actionId") as wire:
            url = self.site.env["AMQP_URL"].replace(f":{port}/", f":{wire.port}/")
            self._interrupt(wire, how, *self._move_arguments(org, command), AMQP_URL=url)
        if wire.has_tripped:
            self.ledger.allow_a_double(org)

    def fail_some(self, org):
        with self.traffic.lock:
            if org in self.orgs:
                self.traffic.fail_some(*self._some_route(org))

    def _move_arguments(self, org, command):
        words = command.split()
        file = [self._new_file(org)] if words[0] == "save" else []
        return "retries", *words, *file, "--org", org, "--apply"

    def restore_file(self):
        """Put the oldest saved file back, and then throw it away, as an operator would."""
        for path in [path for path in self.files if path.exists()][:1]:
            if self._wait(self._start("retries", "restore", path, "--apply")) == 0:
                del self.files[path]

    def prune(self, org):
        self._wait(self._start("prune", "--org", org, "--save", self._new_file(org), "--apply"))

    def _new_file(self, org):
        path = self.site.dir / f"org-{org}-step-{self.traffic.step}.jsonl"
        self.files[path] = org
        return path

    # Backups

    def take_backup(self):
        backup = self.site.api.get(f"definitions/{self.site.vhost}").raise_for_status().json()
        # `rabbitmqctl export_definitions` leaves these out, and takes seconds to start.
        backup["exchanges"] = [exchange for exchange in backup["exchanges"] if not exchange.get("internal")]
        self.backup, self.had_deployed_at_backup = backup, self.has_deployed

    def import_backup(self):
        """Over the live vhost, which brings back old routes, queues and policies."""
        reply = self.site.api.post(f"definitions/{self.site.vhost}", json=self.backup)
        if reply.is_error:
            self.fault(f"The backup does not import: {reply.text}")

    def rebuild_from_backup(self):
        """A backup holds no messages, so those that are queued are accounted for first."""
        watchers = len(self.watchers)
        self._kill_watchers()
        with self.traffic.lock:
            self.traffic.disconnect()
            self._drain()
            self.site.api.delete(f"vhosts/{self.site.vhost}").raise_for_status()
            self._create_vhost()
            self.import_backup()
            self.traffic.guarded.clear()
            self.has_deployed = self.had_deployed_at_backup
        for _ in range(watchers):
            self.start_watcher()

    def _create_vhost(self):
        settings = {"default_queue_type": self.script.queue_type}
        self.site.api.put(f"vhosts/{self.site.vhost}", json=settings).raise_for_status()

    # Running commands

    def _start(self, *arguments, folder=None, **env):
        self.commands.append(Command(self.site, *arguments, env=env, folder=folder))
        return self.commands[-1]

    def _wait(self, command):
        eventually(lambda: command.exit_code() is not None, COMMAND_SECONDS)
        last_line = command.log().strip().rpartition("\n")[2]
        self.note(f"exit {command.exit_code()}: {last_line[:200]}")
        return command.exit_code()

    def _interrupt(self, wire, how, *arguments, **env):
        command = self._start(*arguments, **env)
        if how == "kill":
            wire.on_trip = command.kill
        self._wait(command)
        self.interruptions += wire.has_tripped
        if not wire.has_tripped:
            self.note("It ended before that byte.")


def _take_some(channel, queue):
    """Take up to three messages without acking them, and return the last one's tag."""
    methods = [channel.basic_get(queue)[0] for _ in range(3)]
    return max((method.delivery_tag for method in methods if method), default=None)
