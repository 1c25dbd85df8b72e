"""A fleet on throwaway servers, and the ways to time what is done to it."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pika
import psutil

from orgpipes.sandbox import engine, proca
from orgpipes.sandbox.servers import Servers

ORGPIPES = str(Path(sys.executable).with_name("orgpipes"))
# Four kinds of org in turn: 16 resources each on average, the component included.
KINDS = list(proca.SAMPLE_ORGS.values())


@dataclass(frozen=True, order=True)
class Cost:
    seconds: float
    megabytes: float = 0


def timed(action: Callable[[], object]) -> Cost:
    start = time.perf_counter()
    action()
    return Cost(time.perf_counter() - start)


class Site:
    def __init__(self, folder: Path, servers: Servers, tools: engine.Engine, orgs: int) -> None:
        self.folder, self.servers, self.name = folder, servers, f"fleet{orgs}"
        proca.create_database(servers.postgres, self.name)
        with servers.postgres.connect(self.name) as database:
            for org in range(1, orgs + 1):
                proca.add_org(database, org, **KINDS[org % len(KINDS)])
        self.env = os.environ | tools.env(folder / ".sandbox") | servers.env(self.name, self.name)
        self.run(ORGPIPES, "init", ".")
        engine.select_dev_stack(folder, self.env)
        self.run("pulumi", "config", "set", "vhost", self.name)
        shown = subprocess.check_output(
            [ORGPIPES, "show", "--format", "definitions"], cwd=folder, env=self.env
        )
        self.definitions: dict[str, list[dict[str, Any]]] = json.loads(shown)

    def run(self, *command: str) -> Cost:
        """The wall time, and the peak of the resident memory of all its processes added up."""
        log, peak, start = self.folder / "last.log", 0, time.perf_counter()
        with log.open("w") as output:
            process = psutil.Popen(command, cwd=self.folder, env=self.env, stdout=output, stderr=output)
            while process.poll() is None:
                with suppress(psutil.Error):
                    peak = max(peak, sum(p.memory_info().rss for p in (process, *process.children(True))))
                    process.wait(0.25)
        if process.returncode:
            sys.exit(f"{' '.join(command)} failed:\n{log.read_text()[-3000:]}")
        return Cost(time.perf_counter() - start, peak / 1e6)

    def flip_a_flag(self) -> None:
        with self.servers.postgres.connect(self.name) as database:
            database.execute("UPDATE orgs SET custom_action_deliver = NOT custom_action_deliver WHERE id = 2")

    def empty_vhost(self) -> None:
        with self.servers.rabbitmq.api() as api:
            api.delete(f"vhosts/{self.name}", timeout=None)
        self.servers.rabbitmq.create_vhost(self.name)

    def import_definitions(self) -> None:
        with self.servers.rabbitmq.api() as api:
            for kind, entries in self.definitions.items():
                for start in range(0, len(entries), 5000):  # the API limits a request's size
                    part = {kind: entries[start : start + 5000]}
                    api.post("definitions", json=part, timeout=None).raise_for_status()

    def redeclare(self) -> None:
        """As Proca does when it starts, less the unbinding that it adds for every flag that is off."""
        with pika.BlockingConnection(pika.URLParameters(self.env["AMQP_URL"])) as connection:
            channel = connection.channel()
            for exchange in self.definitions["exchanges"]:
                channel.exchange_declare(exchange["name"], exchange["type"], durable=True)
            for queue in self.definitions["queues"]:
                channel.queue_declare(queue["name"], durable=True, arguments=queue["arguments"])
            for binding in self.definitions["bindings"]:
                channel.queue_bind(binding["destination"], binding["source"], binding["routing_key"])
