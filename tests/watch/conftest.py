import json
import os
import time
import uuid

import httpx
import pytest

from orgpipes.broker.management import Management
from orgpipes.config.stack import ManagementSettings
from orgpipes.sandbox.processes import free_port
from tests.support.forked import CONTEXT, become_orgpipes
from tests.support.site import eventually


class Vhost:
    """An empty vhost, read back with a client that is not the product's."""

    def __init__(self, rabbitmq, api):
        self.name, self.rabbitmq, self.api = f"vhost_{uuid.uuid4().hex[:12]}", rabbitmq, api
        rabbitmq.create_vhost(self.name)

    def management(self, tags=None, configure=".*"):
        """The product's client, as the administrator or as a new user with these tags."""
        user, password = "sandbox", self.rabbitmq.password
        if tags:
            user, rights = f"{tags}-{self.name}", {"configure": configure, "write": ".*", "read": ".*"}
            self.api.put(f"users/{user}", json={"password": password, "tags": tags}).raise_for_status()
            self.api.put(f"permissions/{self.name}/{user}", json=rights).raise_for_status()
        endpoint = self.rabbitmq.env(self.name)["RABBITMQ_ENDPOINT"]
        return Management(ManagementSettings(self.name, endpoint, user, password))

    def put(self, kind, name, **body):
        self.api.put(f"{kind}/{self.name}/{name}", json=body).raise_for_status()

    def bindings(self):
        rows = self.api.get(f"bindings/{self.name}").raise_for_status().json()
        return {(row["source"], row["destination"], row["routing_key"]) for row in rows if row["source"]}

    def routed_queues(self):
        return {destination for _, destination, key in self.bindings() if key == "#"}


@pytest.fixture
def vhost(servers):
    with servers.rabbitmq.api() as api:
        made = Vhost(servers.rabbitmq, api)
        yield made
        api.delete(f"vhosts/{made.name}")


class Watch:
    """A running `orgpipes watch`."""

    def __init__(self, site, arguments, env, own_pace, folder):
        self._log = site.dir / f"watch-{uuid.uuid4().hex}.log"
        self.port = free_port()
        quick = ["--interval", "0.3", *(() if own_pace else ("--broker-interval", "0.7"))]
        words = ["watch", *quick, *(word.replace("PORT", str(self.port)) for word in arguments)]
        variables = site.env | {"PULUMI_STACK": "dev"} | env  # which saves asking Pulumi for the name
        self._log.touch()
        self.process = CONTEXT.Process(
            target=become_orgpipes, args=(words, folder or site.dir, variables, None, self._log, self._log)
        )
        self.process.start()

    def send_signal(self, number):
        os.kill(self.process.pid, number)

    def exit_code(self, timeout=60):
        """None if it still runs after that long."""
        self.process.join(timeout)
        return self.process.exitcode

    def log(self):
        """Without a line that is still being written."""
        return "".join(self._log.read_text().rpartition("\n")[:2])

    def says(self, text, times=1):
        eventually(lambda: self.log().count(text) >= times or not self.process.is_alive(), timeout=120)
        assert self.log().count(text) >= times, self.log()

    def audit(self):
        lines = (json.loads(line) for line in self.log().splitlines() if line.startswith("{"))
        return [line for line in lines if "audit" in line]

    def get(self, path):
        return httpx.get(f"http://127.0.0.1:{self.port}{path}", timeout=60, trust_env=False, verify=False)

    def metrics(self):
        """The value of each series, by its name and labels as the scrape spells them."""
        text = self.get("/metrics").text
        rows = (line.rpartition(" ") for line in text.splitlines() if line.startswith("orgpipes_"))
        return {series.removeprefix("orgpipes_"): float(value) for series, _, value in rows}

    def wait_for_a_whole_look(self):
        """The first look to end may have started earlier, and the second's repairs begin at its end."""
        series = 'source_last_success_timestamp_seconds{source="broker"}'
        for _ in range(3):
            now = time.time()
            eventually(lambda since=now: self.metrics().get(series, 0) > since)


@pytest.fixture
def start_watch():
    started = []

    def start(site, *arguments, env=None, wait=True, own_pace=False, folder=None):
        started.append(Watch(site, arguments, env or {}, own_pace, folder))
        if wait:
            started[-1].says("Watching")
        return started[-1]

    yield start
    for watch in started:
        watch.process.kill()
        watch.process.join()
        print(watch.log())  # shown when the test fails
    assert not any("Traceback" in watch.log() for watch in started)
