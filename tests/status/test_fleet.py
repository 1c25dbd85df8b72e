"""What `status` makes of a plan, with no server."""

import json
from dataclasses import replace
from types import SimpleNamespace

from orgpipes.broker.history import with_history
from orgpipes.errors import Refusal
from orgpipes.report import findings, status
from orgpipes.routes import Org
from orgpipes.topology.live import History, LiveQueue, Series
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
    queues = plan.snapshot.live.queues
    for name, growth in trends.items():
        queues[name] = replace(queues[name], history=History(messages=Series((growth, 0))))

    lines = status.fleet_as_text(listed(plan), plan.verify_findings).splitlines()

    assert lines[:11] == [
        "Id  Name       Queued  Consumers  Retrying  Parked  Rejected/min   5 min  Findings",
        "6   org-6           0          0         0       0             0       ?  missing-route",
        "2   org-2       1,900          0         0       0             0  +1,200  backlog-unread",
        "4   org-4           0          0         0       5             0       ?  dead-letters",
        "1   org-1           4          0         0       0             0       ?  backlog-unread",
        "3   org-3       5,000          2         7       0             0     -43",
        "99  (deleted)       0          0         0       1             0       0  retired-queue",
        "5   org-5           ?          ?         0       0             0       ?",
        "",
        "Healthy, with nothing queued, retrying or parked: 2 orgs.",
        "error: [broker-alarm] memory alarm on a blocks every publisher in the cluster, Proca included. "
        "Free that resource on the node, or raise its limit. Do not purge queues: they hold signatures.",
    ]
    worst = status.worth_a_trend(listed(plan))
    assert worst[:4] == ["cus.6.deliver", "org.6.fail", "cus.2.deliver", "org.2.fail"]


def test_an_orgs_counts_take_in_procas_loop_for_mail_whose_bindings_are_not_called_hand_made():
    plan = plan_with({"org.1.fail": (2, 0), "org.1.parked": (1, 0)}, [1])
    live = plan.snapshot.live
    live.queues["wrk.1.mtt"] = LiveQueue((("x-dead-letter-exchange", "org.1.mtt.fail"),), messages=3)
    live.queues["org.1.mtt.fail"] = LiveQueue((("x-dead-letter-exchange", "org.1.mtt.retry"),), messages=40)
    bindings = [
        *plan.fleet.orgs[1].routes,
        *plan.fleet.orgs[1].retry_bindings,
        Binding("org.1.mtt.fail", "org.1.mtt.fail", ""),
        Binding("org.1.mtt.retry", "wrk.1.mtt", "wrk.1.mtt"),
        Binding("org.1.parked", "org.1.parked", ""),
        Binding("org.1.fail", "their-copy", ""),
    ]

    (org,) = listed(plan)
    detail = status.detail_of(1, plan.fleet, live, [], bindings)

    assert (org.queued, org.retrying, org.parked) == (3, 42, 1)
    assert [route.binding.destination for route in detail.routes if not route.is_wanted] == ["their-copy"]


def test_json_has_every_org_and_each_finding_of_verify_once():
    counts = {"cus.2.deliver": (None, None), "org.2.dead": (None, None), "cus.9.deliver": (3, 0)}
    plan = plan_with(counts, [1, 2], alarms=("memory alarm on a",))

    report = json.loads(status.fleet_as_json(listed(plan), plan.verify_findings))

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


def test_the_counts_are_shown_when_the_broker_refuses_its_samples():
    def refuse(*_, **__):
        raise Refusal("The broker answered 500.")

    plan = plan_with({"cus.1.deliver": (3, 1)}, [1])
    live = with_history(SimpleNamespace(vhost="proca", call=refuse), plan.snapshot.live, ["cus.1.deliver"])

    (org,) = status.worst_first(plan.fleet, live, [])
    assert (org.queued, org.trend, org.rejected) == (3, None, None)
    (blind,) = planned(plan.fleet.database, live, plan.snapshot.state).verify_findings
    assert (blind.level, blind.code) == ("warning", "statistics-off")
    assert blind.remedy.endswith("The broker answered 500.")
