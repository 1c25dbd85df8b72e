"""A fleet on throwaway servers, and the ways to time what is done to it."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from orgpipes.sandbox import engine, postgres
from orgpipes.sandbox.processes import end
from orgpipes.sandbox.servers import Servers

ORGPIPES = str(Path(sys.executable).with_name("orgpipes"))
KINDS = list(postgres.SAMPLE_ORGS.values())  # four kinds of org in turn, with 15 objects each on average
KEEP_EVERY_WRITE = {"PULUMI_DIY_BACKEND_RETAIN_CHECKPOINTS": "true"}
IMPORT_SIZE = 5000  # the API limits a request's size


@dataclass(frozen=True, order=True)
class Cost:
    seconds: float
    megabytes: float = 0

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s" + (f", {self.megabytes:,.0f} MB" if self.megabytes else "")


def timed(action: Callable[[], object]) -> Cost:
    start = time.perf_counter()
    action()
    return Cost(time.perf_counter() - start)


def older_provider(folder: Path, tools: engine.SandboxEngine) -> dict[str, str]:
    """Give the variables under which the installed pulumi-rabbitmq and its plugin pass for 3.0.0."""
    package = folder / "pulumi_rabbitmq-3.0.0.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: pulumi_rabbitmq\nVersion: 3.0.0\n")
    older, installed = (
        tools.folder / f"plugins/resource-rabbitmq-v{number}/pulumi-resource-rabbitmq"
        for number in ("3.0.0", version("pulumi-rabbitmq"))
    )
    if not older.exists():
        older.parent.mkdir()
        older.symlink_to(installed)
    return {"PYTHONPATH": str(folder)}


def state_writes(project: Path) -> int:
    """Count the copies of its state that a file backend has kept under KEEP_EVERY_WRITE."""
    copies = project.glob(".sandbox/stacks/.pulumi/stacks/*/dev.json.*")
    return sum(copy.suffix[1:].isdecimal() for copy in copies)


class Command:
    """A running command, timed from its start."""

    def __init__(self, site: "Site", *words: str) -> None:
        self.log = site.folder / "last.log"
        self._started, self._peak_bytes = time.perf_counter(), 0
        with self.log.open("w") as output:
            self.process = psutil.Popen(words, cwd=site.folder, env=site.env, stdout=output, stderr=output)

    def seconds(self) -> float:
        return time.perf_counter() - self._started

    def wait_until(self, is_done: Callable[[], object]) -> Cost:
        while not is_done():
            if self.process.poll() is not None and not is_done():
                sys.exit(f"The command ended too early:\n{self.log.read_text()[-3000:]}")
            time.sleep(0.02)
        return Cost(self.seconds())

    def finish(self) -> Cost:
        """Wait for the end. The memory is the peak of all its processes added up."""
        while self.process.poll() is None:
            with suppress(psutil.Error):
                family = (self.process, *self.process.children(recursive=True))
                self._peak_bytes = max(self._peak_bytes, sum(each.memory_info().rss for each in family))
                self.process.wait(0.25)
        if self.process.returncode:
            sys.exit(f"The command failed:\n{self.log.read_text()[-3000:]}")
        return Cost(self.seconds(), self._peak_bytes / 1e6)


class Site:
    def __init__(self, folder: Path, servers: Servers, tools: engine.SandboxEngine, orgs: int) -> None:
        self.folder, self.servers, self.orgs, self.name = folder, servers, orgs, f"fleet{orgs}"
        self.tools = tools
        self._api = servers.rabbitmq.api()
        self._orgs_to_flag = (org for org in range(orgs, 0, -1) if "custom_action_confirm" not in _kind(org))
        postgres.create_database(servers.postgres, self.name)
        with servers.postgres.connect(self.name) as database:
            for org in range(1, orgs + 1):
                postgres.add_org(database, org, **_kind(org))
        servers.rabbitmq.create_vhost(self.name)
        self.env = os.environ | tools.env(folder / ".sandbox") | servers.env(self.name, self.name)
        self.run(ORGPIPES, "init", ".")
        engine.select_dev_stack(folder, self.env)
        self.run("pulumi", "config", "set", "vhost", self.name)
        show = [ORGPIPES, "show", "--format", "definitions"]
        self.definitions: dict[str, list[dict[str, Any]]] = json.loads(
            subprocess.check_output(show, cwd=folder, env=self.env)
        )

    @contextmanager
    def running(self, *words: str) -> Iterator[Command]:
        command = Command(self, *words)
        try:
            yield command
        finally:
            end(command.process)

    def run(self, *words: str) -> Cost:
        with self.running(*words) as command:
            return command.finish()

    def turn_a_flag_on(self) -> Callable[[], bool]:
        """Ask for a new queue for one more org. Returns a function that tells whether its route is live."""
        org = next(self._orgs_to_flag)
        with self.servers.postgres.connect(self.name) as database:
            postgres.set_org(database, org, custom_action_confirm=True)
        return lambda: self._is_bound(f"org.{org}.confirm.action", f"cus.{org}.confirm.action")

    def has_every_binding(self) -> bool:
        wanted = self.definitions["bindings"]
        # Listing them all would slow the broker, so that waits until the last one is there.
        last = next(row for row in reversed(wanted) if row["routing_key"] in ("#", "system.*"))
        if not self._is_bound(last["source"], last["destination"]):
            return False
        live = self._api.get(f"bindings/{self.name}").raise_for_status().json()
        return set(map(_ends_and_key, wanted)) <= set(map(_ends_and_key, live))

    def empty_vhost(self) -> None:
        self._api.delete(f"vhosts/{self.name}", timeout=None)
        self.servers.rabbitmq.create_vhost(self.name)

    def import_definitions(self) -> None:
        for kind, entries in self.definitions.items():
            for start in range(0, len(entries), IMPORT_SIZE):
                part = {kind: entries[start : start + IMPORT_SIZE]}
                self._api.post("definitions", json=part, timeout=None).raise_for_status()

    def _is_bound(self, exchange: str, queue: str) -> bool:
        reply = self._api.get(f"bindings/{self.name}/e/{exchange}/q/{queue}")
        return reply.is_success and bool(reply.json())


def _kind(org: int) -> dict[str, Any]:
    return KINDS[org % len(KINDS)]


def _ends_and_key(binding: dict[str, Any]) -> tuple[str, str, str]:
    return binding["source"], binding["destination"], binding["routing_key"]
