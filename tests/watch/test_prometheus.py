"""The alert rules and the dashboard's queries, on a real Prometheus that scrapes a real watcher."""

import re
from importlib.resources import files

import httpx
import pytest
import yaml

from dashboard.build import build
from orgpipes.sandbox.processes import Processes, free_port
from orgpipes.sandbox.programs import install
from tests.support.site import eventually
from tests.topology.support import publish, reject

RULES = files("orgpipes.templates").joinpath("alerts.yml").read_text()
DASHBOARD = files("orgpipes.templates").joinpath("dashboard.json").read_text()


class Prometheus:
    """It has the rules, with their time spans shortened."""

    def __init__(self, processes, client, port, target_port):
        hurried = re.sub(r"\[\d+m]", "[2s]", re.sub(r"for: \d+m", "for: 0s", RULES))
        settings = {
            "global": {"scrape_interval": "500ms", "evaluation_interval": "200ms"},
            "rule_files": ["alerts.yml"],
            "scrape_configs": [
                {"job_name": "orgpipes", "static_configs": [{"targets": [f"127.0.0.1:{target_port}"]}]}
            ],
        }
        (processes.folder / "alerts.yml").write_text(hurried)
        (processes.folder / "prometheus.yml").write_text(yaml.safe_dump(settings))
        self._client, self._address = client, f"127.0.0.1:{port}"
        program = install("prometheus=2.34") / "bin/prometheus"
        processes.spawn("prometheus", [program, f"--web.listen-address={self._address}"], env={})
        processes.wait_for("prometheus", self.firing, httpx.HTTPError)

    def get(self, path, **params):
        reply = self._client.get(f"http://{self._address}/api/v1/{path}", params=params)
        return reply.raise_for_status().json()["data"]

    def firing(self):
        """The name, the org's name and the summary of each alert."""
        alerts = ((alert["labels"], alert["annotations"]) for alert in self.get("alerts")["alerts"])
        return {(labels["alertname"], notes.get("org_name"), notes["summary"]) for labels, notes in alerts}

    def firing_names(self):
        return {name for name, _, _ in self.firing()}


@pytest.fixture
def start_prometheus():
    with Processes.create() as processes, httpx.Client(trust_env=False, verify=False) as client:
        yield lambda target_port: Prometheus(processes, client, free_port(), target_port)


def test_the_dashboard_is_what_its_builder_gives():
    assert build() == DASHBOARD, "run: python dashboard/build.py"


def test_a_real_prometheus_fires_each_alert(site, start_watch, start_prometheus):
    site.add_org(1, "one", custom_action_deliver=True)
    site.configure(retryDelaySeconds=600)
    start_watch(site, "--apply", "--broker-interval", "3600").says("org.1.deliver -> cus.1.deliver")
    site.channel().queue_unbind("system.deliver", "org.1.event", "system.*")
    watch = start_watch(site, "--metrics", "127.0.0.1:PORT")
    prometheus = start_prometheus(watch.port)

    channel = site.channel()
    publish(channel, "org.1.deliver", *["signature"] * 11)
    for _ in range(10):
        reject(channel, "cus.1.deliver")
    publish(channel, "org.1.confirm.action", "unrouted", "unrouted")
    channel.queue_declare("org.1.parked", durable=True)
    publish(channel, "", "parked", key="org.1.parked")

    expected = {
        ("OrgpipesQueueUnread", "one", "Nobody reads org 1's queue cus.1.deliver, which holds 1 messages."),
        ("OrgpipesRetriesGrowing", "one", "Org 1 has 10 messages retrying, and they keep failing."),
        ("OrgpipesMessagesParked", "one", "Org 1 has 1 parked messages, which nothing retries."),
        (
            "OrgpipesErrorFound",
            "one",
            "The finding missing-route of org 1 has lasted. Routes may be missing.",
        ),
    }
    eventually(lambda: expected <= prometheus.firing(), timeout=90)
    assert not {"OrgpipesWatcherBlind", "OrgpipesWatcherDown"} & prometheus.firing_names()
    assert watch.audit() == []  # without --apply it restores nothing

    site.api.delete(f"vhosts/{site.vhost}")
    eventually(lambda: prometheus.firing_names() == {"OrgpipesWatcherBlind"})
    watch.process.kill()
    eventually(lambda: prometheus.firing_names() == {"OrgpipesWatcherDown"})
