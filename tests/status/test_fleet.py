"""What `status` makes of a plan, with no server."""

import json
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

from typer.testing import CliRunner

from orgpipes.broker.activity import Activity, of_orgs
from orgpipes.cli.app import app
from orgpipes.errors import Refusal
from orgpipes.report import findings, status
from orgpipes.topology.live import LiveQueue
from orgpipes.topology.orgs import Org
from orgpipes.topology.values import Binding
from tests.topology.support import fleet, live_of, planned, state_of


def plan_with(counts, orgs, unbound=(), alarms=()):
    """`counts` gives messages and consumers by queue."""
    named = [Org(id=org, name=f"org-{org}", custom_action_deliver=True) for org in orgs]
    wanted = fleet(named)
    live = live_of(wanted)
    queues = {
        name: replace(live.queues.get(name, LiveQueue()), messages=messages, consumers=consumers)
        for name, (messages, consumers) in counts.items()
    }
    live = replace(live, queues=live.queues | queues, bindings=live.bindings - set(unbound), alarms=alarms)
    return planned(named, live, state_of(wanted))


def listed(plan):
    return status.worst_first(plan.fleet, plan.snapshot.live, plan.verify_findings)


def test_the_gravest_come_first_then_the_fullest_and_the_healthy_are_one_line():
    counts = {
        "cus.1.deliver": (4, 0),
        "cus.2.deliver": (1900, 0),
        "cus.3.deliver": (5000, 2),
        "org.3.fail": (7, 0),
        "org.4.parked": (2, 0),
        "org.4.dead": (3, 0),
        "cus.5.deliver": (None, None),
        "org.99.parked": (1, 0),
        "cus.98.deliver": (0, 0),
    }
    unbound = [Binding("org.6.deliver", "cus.6.deliver", "#")]
    plan = plan_with(counts, range(1, 9), unbound, alarms=("memory alarm on a",))
    trends = {"cus.2.deliver": 1200, "org.2.fail": 0, "cus.3.deliver": -50, "org.3.fail": 7, "org.1.fail": 0}

    lines = status.as_text(listed(plan), Activity(trends), plan.verify_findings).splitlines()

    assert lines[:11] == [
        "Id  Name       Queued  Consumers  Retrying  Parked   5 min  Findings",
        "6   org-6           0          0         0       0       ?  missing-route",
        "2   org-2       1,900          0         0       0  +1,200  backlog-unread",
        "4   org-4           0          0         0       5       ?  dead-letters",
        "1   org-1           4          0         0       0       ?  backlog-unread",
        "3   org-3       5,000          2         7       0     -43",
        "99  (deleted)       0          0         0       1       0  retired-queue",
        "5   org-5           ?          ?         0       0       ?",
        "",
        "Healthy, with nothing queued, retrying or parked: 2 orgs.",
        "error: [broker-alarm] memory alarm on a blocks every publisher in the cluster, Proca included. "
        "Free that resource on the node, or raise its limit. Do not purge queues: they hold signatures.",
    ]
    assert status.worth_a_trend(listed(plan))[:3] == [3, 2, 1]


def test_json_has_every_org_and_each_finding_of_verify_once():
    counts = {"cus.2.deliver": (None, None), "org.2.dead": (None, None), "cus.9.deliver": (3, 0)}
    plan = plan_with(counts, [1, 2], alarms=("memory alarm on a",))

    orgs = [status.as_dict(org, Activity()) for org in listed(plan)]
    report = json.loads(status.as_json(orgs, plan.verify_findings))

    keys = "id", "name", "queued", "consumers", "retrying", "parked", "healthy"
    assert [[org[key] for key in keys] for org in report["orgs"]] == [
        [9, None, 3, 0, 0, 0, False],
        [2, "org-2", None, None, 0, None, False],
        [1, "org-1", 0, 0, 0, 0, True],
    ]
    assert [finding["code"] for finding in report["findings"]] == ["broker-alarm"]
    everything = report["findings"] + [finding for org in report["orgs"] for finding in org["findings"]]
    assert everything == list(map(findings.as_dict, plan.verify_findings))
    assert report["ok"] is False


def test_verify_shows_the_largest_backlog_before_it_cuts_the_list():
    counts = {f"cus.{org}.deliver": (org, 0) for org in range(1, 7)} | {"cus.7.deliver": (900, 0)}

    lines = findings.as_text(plan_with(counts, range(1, 8)).verify_findings).splitlines()

    assert lines[0].startswith("warning: [backlog-unread] cus.7.deliver holds 900 messages")
    assert lines[5] == "warning: [backlog-unread] and 2 more like it: cus.2.deliver, cus.1.deliver."


def test_the_counts_are_shown_when_the_broker_refuses_its_samples(monkeypatch):
    def refuse(*_, **__):
        raise Refusal("The broker answered 500.")

    plan = plan_with({"cus.1.deliver": (3, 1)}, [1])
    monkeypatch.setattr("orgpipes.cli.status.read_plan", lambda stack: plan)
    monkeypatch.setattr(
        "orgpipes.broker.management.Management",
        lambda _: nullcontext(SimpleNamespace(vhost="proca", call=refuse)),
    )

    result = CliRunner().invoke(app, ["status", "--format", "json"])

    (org,) = json.loads(result.stdout)["orgs"]
    assert (result.exit_code, org["queued"], org["trend"]) == (0, 3, None)
    assert result.stderr == "Trends and rates are left out. The broker answered 500.\n"


def test_the_trends_take_one_request_whose_filter_the_broker_accepts():
    filters = []
    api = SimpleNamespace(
        vhost="proca", call=lambda *_, params, timeout: filters.append(params["name"]) or {"items": []}
    )

    of_orgs(api, range(10**18, 10**18 + 1000))

    (pattern,) = filters
    assert len(pattern) <= 1024
    assert f"({10**18}|" in pattern
