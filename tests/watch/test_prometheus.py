"""The alert rules and the dashboard's queries, on a real Prometheus that scrapes a real watcher."""

import json
import re
import time
from collections import defaultdict
from importlib.resources import files

import httpx
import pika
import pytest
import yaml

from dashboard.build import build as build_dashboard
from orgpipes.sandbox.processes import Processes, free_port
from orgpipes.sandbox.programs import install
from tests.support.site import eventually
from tests.topology.support import build, publish, reject, take

RULES = files("orgpipes.templates").joinpath("alerts.yml").read_text()
DASHBOARD = files("orgpipes.templates").joinpath("dashboard.json").read_text()
ALERTS = {
    ("OrgpipesQueueUnread", "one", "Nobody reads org 1's queue cus.1.deliver, which holds 1 messages."),
    # Ten were rejected, once, long before the last of the other alerts fires. The eleventh is a dead letter.
    ("OrgpipesRetriesGrowing", "one", "Org 1 has 11 messages retrying, and they keep failing."),
    ("OrgpipesMessagesParked", "one", "Org 1 has 1 parked messages, which nothing retries."),
    (
        "OrgpipesMessagesUnrouted",
        "one",
        "2 messages of org 1 had no route, and are kept in orgpipes.unrouted.",
    ),
    ("OrgpipesDeadLetters", "one", "RabbitMQ has parked messages of org 1 that nobody rejected. expired: 1."),
    ("OrgpipesFailQueueBlocked", "two", "Org 2 has no retries: nothing can leave its fail queue."),
    ("OrgpipesEndpointDown", "three", "A consumer of org 3 rejects nearly every message, or hangs."),
    ("OrgpipesErrorFound", "four", "The finding conflict of org 4 has lasted. Routes may be missing."),
}


class Prometheus:
    """It has the rules, with their time spans shortened."""

    def __init__(self, processes, client, port, target_port):
        hurried = re.sub(r"\[\d+m]", "[3s]", re.sub(r"for: \d+m", "for: 0s", RULES))
        settings = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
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

    def query(self, expression, **params):
        return self.get("query", query=expression, **params)["result"]

    def firing(self):
        """The name, the org's name and the summary of each alert."""
        alerts = ((alert["labels"], alert["annotations"]) for alert in self.get("alerts")["alerts"])
        return {(labels["alertname"], notes.get("org_name"), notes["summary"]) for labels, notes in alerts}

    def firing_names(self):
        return {name for name, _, _ in self.firing()}


@pytest.fixture
def start_prometheus():
    with Processes.create() as processes, httpx.Client(timeout=60, trust_env=False, verify=False) as client:
        yield lambda target_port: Prometheus(processes, client, free_port(), target_port)


def test_the_dashboard_is_what_its_builder_gives():
    assert build_dashboard() == DASHBOARD, "run: python dashboard/build.py"


def make_trouble(site, channel):
    """Build four orgs. Give org 2 a blocked fail queue, which `--apply` would clear, and org 4 a conflict."""
    for org, name in enumerate(("one", "two", "three", "four"), 1):
        site.add_org(org, name, custom_action_deliver=True)
    site.configure(retryDelaySeconds=1, orgs={org: {"retryDelaySeconds": 600} for org in "13"})
    channel.queue_declare("cus.4.deliver", durable=True)
    build(site)

    path = f"policies/{site.vhost}/an-hour"
    an_hour = {"pattern": r"^org\.2\.fail$", "priority": 99, "definition": {"message-ttl": 3_600_000}}
    site.api.put(path, json=an_hour).raise_for_status()
    publish(channel, "org.2.deliver", "from before today's delay")
    reject(channel, "cus.2.deliver")
    eventually(lambda: site.depth("org.2.fail") == 1)
    site.api.delete(path).raise_for_status()


def test_each_alert_fires_while_its_cause_lasts_and_each_panel_shows_it(site, start_watch, start_prometheus):
    channel = site.channel()
    make_trouble(site, channel)
    watch = start_watch(site, "--metrics", "127.0.0.1:PORT")
    prometheus = start_prometheus(watch.port)
    eventually(lambda: prometheus.query('orgpipes_acked_messages_total{org="1"}'))

    channel.basic_publish("org.1.deliver", "", "expires at once", pika.BasicProperties(expiration="0"))
    publish(channel, "org.1.deliver", *["signature"] * 14)
    for _ in range(10):
        reject(channel, "cus.1.deliver")
    for _ in range(3):
        channel.basic_ack(take(channel, "cus.1.deliver")[0])
    publish(channel, "org.1.confirm.action", "unrouted", "unrouted")

    def keep_failing():
        for _ in range(2):
            publish(channel, "org.3.deliver", "failing")
            reject(channel, "cus.3.deliver")
        firing = prometheus.firing()
        assert ALERTS - firing == set()
        assert not {"OrgpipesWatcherBlind", "OrgpipesWatcherDown"} & {name for name, _, _ in firing}
        check_totals(watch)
        check_panels(prometheus)
        return True

    eventually(keep_failing, timeout=120)  # a scrape that takes over a second leaves every series out

    channel.queue_purge("org.1.fail")
    eventually(lambda: ("OrgpipesRetriesGrowing", "one") not in {alert[:2] for alert in prometheus.firing()})
    site.api.delete(f"vhosts/{site.vhost}")
    eventually(lambda: prometheus.firing_names() == {"OrgpipesWatcherBlind"})
    watch.process.kill()
    eventually(lambda: prometheus.firing_names() == {"OrgpipesWatcherDown"})


def check_totals(watch):
    assert {name: value for name, value in watch.metrics().items() if '_total{org="1"' in name} == {
        'published_messages_total{org="1",stage="deliver"}': 15,
        'published_messages_total{org="1",stage="confirm.action"}': 2,
        'acked_messages_total{org="1",queue="cus.1.deliver",stage="deliver"}': 3,
        'rejected_messages_total{org="1",queue="cus.1.deliver",stage="deliver"}': 10,
    }


def check_panels(prometheus):
    """Run each query as Grafana would for org 1, and name each series by its panel's legend."""
    board, shown = json.loads(DASHBOARD), defaultdict(dict)
    moment = time.time() - 2  # one for all the queries, whose scrape has ended
    for panel in board["panels"]:
        for target in panel.get("targets", ()):
            expression = target["expr"].replace("$org", "1").replace("$__rate_interval", "5m")
            for row in prometheus.query(expression, time=moment):
                legend = target["legendFormat"].replace("{{", "{").replace("}}", "}").format(**row["metric"])
                shown[panel["title"]][legend] = float(row["value"][1])
    assert shown.keys() == {panel["title"] for panel in board["panels"] if panel["type"] != "row"}

    assert shown["Most queued"].get("1 one") == 1
    assert shown["Most retrying"].items() >= {("1 one", 11), ("2 two", 1)}
    assert shown["Most parked"] == {"1 one": 1}
    assert shown["Most rejected in the last hour"].get("1 one", 0) >= 10  # Prometheus extrapolates
    assert shown["Most findings"].keys() == {"1 one", "2 two", "3 three", "4 four"}
    assert shown["What the watcher can read"]["broker"] == 1
    assert shown["Published a minute"]["deliver"] > 0
    assert 0 < shown["Acked a minute"]["cus.1.deliver"] < shown["Rejected a minute"]["cus.1.deliver"]
    assert (shown["Queued"], shown["Consumers"]) == ({"cus.1.deliver": 1}, {"cus.1.deliver": 0})
    assert shown["Retrying, parked and unrouted"] == {"retrying": 11, "parked": 1, "unrouted": 2}
    assert shown["Dead letters"] == {"expired": 1}
    assert shown["Findings"] == {"dead-letters": 1, "backlog-unread": 1}

    picker = board["templating"]["list"][1]
    rows = prometheus.query(re.fullmatch(r"query_result\((.*)\)", picker["query"])[1], time=moment)
    lines = (", ".join(f'{label}="{text}"' for label, text in row["metric"].items()) for row in rows)
    pattern = picker["regex"].strip("/").replace("?<", "?P<")
    assert {"text": "one", "value": "1"} in [re.search(pattern, line).groupdict() for line in lines]
