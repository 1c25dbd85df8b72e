import re
import socket
from collections import Counter

import httpx
import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.parser import text_string_to_metric_families

from orgpipes.checks.finding import Finding
from orgpipes.errors import Refusal
from orgpipes.routes import Org
from orgpipes.sandbox.processes import free_port
from orgpipes.topology.live import Live, LiveExchange, LiveQueue
from orgpipes.watch.metrics import Kind, RejectedTotals, Status, StatusCollector, serve
from orgpipes.watch.task import Source
from tests.support.site import ROOT

QUEUES = {
    "cus.1.confirm.action": LiveQueue(messages=5, consumers=2, acked=8),
    "wrk.1.sqs": LiveQueue(messages=None, consumers=None),
    "org.1.fail": LiveQueue(messages=3),
    "org.9.fail": LiveQueue(messages=None),
    "org.9.parked": LiveQueue(messages=4),
    "org.9.dead": LiveQueue(messages=6),
    "orgpipes.unrouted": LiveQueue(messages=7),
    "system.deliver": LiveQueue(messages=99),
}


def scrape(orgs=(), live=None, findings=None, parked=None, sources=()):
    registry = CollectorRegistry()
    registry.register(StatusCollector(lambda: Status(sources, orgs, live, findings, parked)))
    families = text_string_to_metric_families(generate_latest(registry).decode())
    return {
        (sample.name.removeprefix("orgpipes_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


def test_queues_are_counted_by_org_and_an_unknown_count_is_left_out():
    orgs = [Org(id=1, name='a"} 1\nb\\')]
    parked = Counter({Kind("unrouted", 1): 6, Kind("unrouted", None): 1, Kind("dead", 9, "maxlen"): 3})
    parked += Counter({Kind("dead", 9, "maxlen", is_old=True): 2, Kind("parked", 9, is_old=True): 4})
    exchanges = {"org.1.deliver": LiveExchange("topic", published=13), "org.1.event": LiveExchange("topic")}
    assert scrape(orgs, Live("4.2.5", exchanges=exchanges, queues=QUEUES), parked=parked) == {
        ("published_messages_total", "1", "deliver"): 13,
        ("acked_messages_total", "1", "cus.1.confirm.action", "confirm.action"): 8,
        ("dead_letters", "maxlen", "9"): 5,
        ("old_messages", "9", "dead"): 2,
        ("old_messages", "9", "parked"): 4,
        ("org_info", 'a"} 1\\nb\\', "1"): 1,
        ("waiting_messages", "1", "cus.1.confirm.action", "confirm.action"): 5,
        ("consumers", "1", "cus.1.confirm.action", "confirm.action"): 2,
        ("retrying_messages", "1"): 3,
        ("parked_messages", "1"): 0,
        ("parked_messages", "9"): 10,
        ("unrouted_messages", "1"): 6,
        ("unrouted_messages", "unknown"): 1,
    }


def test_every_queue_of_an_org_is_counted_whoever_declared_it():
    def dead_lettering_to(exchange, messages):
        return LiveQueue((("x-dead-letter-exchange", exchange),), messages=messages)

    queues = {
        "org.1.fail": dead_lettering_to("org.1.retry", 3),
        "org.1.mtt.fail": dead_lettering_to("org.1.mtt.retry", 40),
        "wrk.1.mtt": dead_lettering_to("org.1.mtt.fail", 5),
        "crm.2.sync": dead_lettering_to("org.1.fail", 8),
    }
    found = scrape(live=Live("4.2.5", queues=queues))
    assert {key: n for key, n in found.items() if key[0] in ("waiting_messages", "retrying_messages")} == {
        ("retrying_messages", "1"): 43,
        ("waiting_messages", "1", "wrk.1.mtt", "mtt"): 5,
        ("waiting_messages", "1", "crm.2.sync", "other"): 8,
    }


def test_unrouted_messages_that_cannot_be_read_belong_to_no_org():
    found = scrape([Org(id=1)], Live("4.2.5", queues=QUEUES), parked=None)
    assert {key: n for key, n in found.items() if "unrouted_messages" in key} == {
        ("unrouted_messages", "unknown"): 7
    }


def test_the_rejected_total_ignores_a_lagging_count_and_falls_only_when_the_broker_restarts():
    def look(delivered, acked, unacked):
        return Live("4.2.5", queues={"q": LiveQueue(delivered=delivered, acked=acked, unacked=unacked)})

    totals, seen = RejectedTotals(look(10, 8, 0)), []
    lagging, caught_up, rejecting, restarted = (110, 8, 0), (110, 8, 100), (110, 103, 0), (1, 1, 0)
    for counts in (lagging, caught_up, rejecting, rejecting, (120, 103, 17), restarted):
        totals.update(look(*counts))
        seen.append(totals.by_queue["q"])
    assert seen == [2, 2, 2, 7, 7, 0]


def test_a_source_that_is_down_gives_no_counts():
    assert scrape(sources=[Source("broker", "The broker", "Cannot reach it.", 1700)]) == {
        ("source_up", "broker"): 0,
        ("source_last_success_timestamp_seconds", "broker"): 1700,
    }


def test_a_finding_that_two_checks_give_counts_once():
    found = scrape(findings=[Finding("conflict", name, "", "") for name in ("a", "a", "b")])
    assert (found["findings", "conflict", "error"], found["findings", "drift", "warning"]) == (2, 0)


def test_findings_are_also_counted_by_org():
    findings = [Finding("conflict", name, "", "", org) for name, org in (("a", 7), ("b", 7), ("c", None))]
    assert {key: n for key, n in scrape(findings=findings).items() if key[0] == "org_findings"} == {
        ("org_findings", "conflict", "error", "7"): 2,
        ("org_findings", "conflict", "error", ""): 1,
    }


def test_health_fails_once_a_source_has_been_down_for_three_reads():
    source, port = Source("database", "The database"), free_port()
    serve("127.0.0.1", port, lambda: Status([source], (), None, None, None))

    def get(path, method="GET"):
        url = f"http://127.0.0.1:{port}{path}"
        reply = httpx.request(method, url, timeout=60, trust_env=False, verify=False)
        return reply.status_code, reply.text

    for _ in range(3):
        assert get("/healthz") == (200, "ok\n")
        source.report("Cannot read Postgres at db.internal.")
    assert get("/healthz") == (503, "down: database\n")
    paths = ("/", "/metrics", "/metrics?x=1", "/health", "/healthz")
    for method in ("GET", "HEAD"):
        assert [get(path, method)[0] for path in paths] == [200, 200, 200, 404, 503]
    source.report("")
    assert get("/healthz") == (200, "ok\n")


def test_a_silent_client_is_dropped(capsys, monkeypatch):
    monkeypatch.setattr("orgpipes.watch.metrics.SILENCE_SECONDS", 0.1)
    port = free_port()
    serve("127.0.0.1", port, lambda: Status((), (), None, None, None))
    for start in (b"", b"GET /metrics HTTP/1.1\r\n"):
        with socket.create_connection(("127.0.0.1", port), timeout=30) as client:
            client.sendall(start)
            assert client.recv(1) == b""
    assert capsys.readouterr().err == ""


def test_a_port_that_is_taken_is_refused():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(Refusal, match="another HOST:PORT"):
        serve("127.0.0.1", taken.getsockname()[1], lambda: Status((), (), None, None, None))


def test_the_manual_lists_every_metric_and_alert():
    page = re.sub(r"(?s)### Sources.*?\n## ", "", (ROOT / "docs/metrics.md").read_text())
    listed = set(re.findall(r"(?m)^\| `(\w+)` \|", page))
    served = StatusCollector(lambda: Status((), (), Live("4.2.5"), (), None)).collect()
    metrics = {
        f"{each.name}{'_total' * (each.type == 'counter')}".removeprefix("orgpipes_") for each in served
    }
    alerts = re.findall(r"- alert: (\w+)", (ROOT / "orgpipes/templates/alerts.yml").read_text())
    assert listed == {*metrics, *alerts}
