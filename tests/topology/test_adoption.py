"""A broker that Proca has used for years, with old rejections and deleted orgs, meets its first deploy."""

import json
import time
from dataclasses import replace

import pika
import pytest

from orgpipes.deploy.review import plan_as_text
from orgpipes.plan import executor
from orgpipes.plan.gather import read
from orgpipes.plan.planner import plan_for
from orgpipes.plan.steps import Unblock, digest_of
from orgpipes.stack.state import State
from orgpipes.topology.records import blocked_fail_queues
from orgpipes.topology.values import Policy
from tests.broker.proxy import editing
from tests.broker.support import proxy_for
from tests.support import proca
from tests.topology.support import (
    config,
    counted,
    delivering,
    drain,
    fleet,
    live_of,
    planned,
    put_policy,
    reject,
    stored_lines,
    text,
)

DAY = 86_400
DELETED = range(11, 16)


ORGS = delivering([1])
NOTED = "v1 blocked org=1 until=cleared"
TEN_YEARS = Policy("orgpipes-retry-315360000s", r"^org\.(1)\.fail$", 11, (("message-ttl", "315360000000"),))
AN_HOUR = Policy("orgpipes-retry", r"^org\.(1)\.fail$", 10, (("message-ttl", "3600000"),))
HOSTS = Policy("host", ".*", 0, (("message-ttl", "2419200000"),))


def with_rejections(policies, lines=(), **queue):
    """A broker on which org.1.fail holds 4 messages. With `policies` None, it has the delay."""
    live = live_of(fleet(ORGS))
    queues = live.queues | {"org.1.fail": replace(live.queues["org.1.fail"], messages=4, **queue)}
    policies = live.policies if policies is None else policies
    return replace(live, queues=queues, policies=policies, records=live.records.union(lines))


@pytest.mark.parametrize(
    ("live", "is_cleared", "is_noted"),
    [
        pytest.param(with_rejections(None), False, False, id="messages that wait for their retry"),
        pytest.param(with_rejections(()), True, True, id="no delay yet"),
        pytest.param(with_rejections((TEN_YEARS,)), True, True, id="a delay that was withheld"),
        pytest.param(
            replace(with_rejections(()), operator_policies=(HOSTS,)), True, True, id="the host's 28 days"
        ),
        pytest.param(with_rejections((AN_HOUR,)), False, False, id="our own longer delay"),
        pytest.param(with_rejections(None, [NOTED]), True, False, id="left by a run that could not"),
        pytest.param(with_rejections(None, idle_seconds=600), True, False, id="left by an earlier release"),
    ],
)
def test_which_fail_queues_a_run_clears(live, is_cleared, is_noted):
    plan = planned(ORGS, live, State())
    assert plan.each(Unblock) == [Unblock(1, 4)] * is_cleared
    assert (NOTED in stored_lines(plan).get("add", ())) == is_noted


def test_a_fail_queue_with_no_count_is_announced_and_never_taken_for_empty(monkeypatch):
    live = with_rejections(())
    live.queues["org.1.fail"] = replace(live.queues["org.1.fail"], messages=None)
    monkeypatch.setattr(executor, "survey", lambda _: live)
    monkeypatch.setattr(executor, "LAG_SECONDS", 0)
    plan = planned(ORGS, live, State())

    assert "to clear: org.1.fail (an unknown number of messages)." in plan.notices[0]
    left = executor.unblock(plan)
    assert left.startswith("org.1.fail could not be cleared") and "AMQP_URL" in left


def test_a_digest_covers_which_fail_queues_are_cleared():
    assert (
        len({digest_of(planned(ORGS, with_rejections(None, lines), State())) for lines in ((), [NOTED])}) == 2
    )


def test_one_fail_queue_that_cannot_be_cleared_holds_up_no_other(site):
    channel = site.channel()
    for org in (1, 2):
        site.add_org(org, custom_action_deliver=True)
        proca.declare(channel, org, proca.DELIVER)
    rejected_days_ago(channel, 1, 400, "last year's")
    rejected_days_ago(channel, 2, 1, "yesterday's")
    plan = plan_for(read(site.config()))
    executor.add(plan)
    put_policy(site, "discards", r"^org\.1\.parked$", 0, {"expires": 600_000}, "operator-policies")

    assert executor.unblock(plan).startswith("org.1.fail could not be cleared")
    assert (site.depth("org.1.fail"), drain(channel, "cus.2.deliver")) == (1, [b"yesterday's"])
    assert blocked_fail_queues(read(site.config()).live.records) == {1}


def test_a_clearing_ends_only_when_the_statistics_show_it(site):
    site.add_org(1, custom_action_deliver=True)
    channel = site.channel()
    proca.declare(channel, 1, proca.DELIVER)
    rejected_days_ago(channel, 1, 1, "yesterday's")
    old_counts = []

    def lag(row):
        if row.get("name") == "org.1.fail" and "messages" in row and old_counts:
            row["messages"] = old_counts.pop()

    counted(site, "org.1.fail", 1)
    with proxy_for(site, editing("/api/queues", lag)) as proxy:
        plan = plan_for(read(site.config({"RABBITMQ_ENDPOINT": proxy.endpoint})))
        executor.add(plan)
        old_counts += [1, 1, 1]
        assert executor.unblock(plan) == ""

    assert old_counts == []


def test_a_preview_hides_no_delay():
    shown = plan_as_text(planned(ORGS, with_rejections((TEN_YEARS,)), State(), config()), []).splitlines()
    assert "Retry delay 315360000 s -> 30 s for org 1 ()." in shown
    assert "Policy orgpipes-retry-315360000s will go." in shown


def rejected_days_ago(channel, org, days, body):
    properties = pika.BasicProperties(delivery_mode=2, timestamp=int(time.time()) - days * DAY)
    channel.basic_publish(f"org.{org}.deliver", "petition.old", body, properties)
    reject(channel, f"cus.{org}.deliver")


def old_broker(site):
    """Org 1 has two rejections, and org 2 has a route whose flag is off."""
    channel = site.channel()
    site.add_org(1, "one", custom_action_deliver=True)
    site.add_org(2, "two")
    for org in (1, 2, *DELETED):
        proca.declare(channel, org, proca.DELIVER)
    rejected_days_ago(channel, 1, 400, "last year's")
    rejected_days_ago(channel, 1, 1, "yesterday's")
    rejected_days_ago(channel, 11, 400, "of a deleted org")
    counted(site, "org.1.fail", 2)
    counted(site, "org.2.fail", 0)
    return channel


def verified(site):
    return json.loads(site.orgpipes("verify", "--format", "json").stdout)["findings"]


def test_three_commands_lead_to_a_clean_verify_and_the_remedies_work_as_printed(site):
    channel = old_broker(site)

    client = site.channel().consume("cus.1.deliver", auto_ack=True, inactivity_timeout=30)
    channel.basic_publish("org.1.deliver", "petition.new", "today's")
    assert next(client)[2] == b"today's"

    site.orgpipes("doctor")
    preview = site.orgpipes("deploy", "--preview").stdout
    assert "Blocked fail queues to clear: org.1.fail (2 messages)." in preview
    assert site.depth("org.1.fail") == 2
    site.orgpipes("deploy", "--expect", preview.split()[-1])

    assert drain(channel, "org.1.parked") == [b"last year's"]
    assert next(client)[2] == b"yesterday's"
    assert site.depth("org.11.fail") == 1
    (remedy,) = {found["remedy"] for found in verified(site) if found["code"] == "leftover-routes"}
    assert {source for source, _ in site.routes()} == {f"org.{org}.deliver" for org in (1, *DELETED)}

    nothing = site.orgpipes("deploy", "--preview").stdout
    assert nothing.startswith("Nothing to change.")
    allow, *command = remedy.rpartition("run: ")[2].split()
    assert (allow, command) == ("ORGPIPES_ALLOW_REMOVAL=5", ["orgpipes", "deploy"])
    assert f"{allow} orgpipes deploy" in site.orgpipes("prune", "--org", 12, check=False).stdout
    env = dict([allow.split("=")])
    assert site.orgpipes("deploy", "--expect", nothing.split()[-1], env=env, check=False).returncode == 1
    assert len(site.routes()) == 6, "the reviewed plan removed nothing"
    site.orgpipes(*command[1:], env=env)
    assert site.routes() == {("org.1.deliver", "cus.1.deliver")}
    assert "leftover-routes" not in {found["code"] for found in verified(site)}


def test_a_plain_up_does_the_same_and_fails_until_it_can(site):
    channel = old_broker(site)

    failed = site.pulumi("up", "--yes", check=False, env={"AMQP_URL": None})

    preview, _, update = failed.stdout.partition("Updating")
    assert "Blocked fail queues to clear: org.1.fail (2 messages)." in preview
    assert "also removes what Pulumi's state does not list: binding org.2.deliver -> cus.2.deliver" in preview
    assert failed.returncode and "org.1.fail could not be cleared" in update and "AMQP_URL" in update
    assert ("org.2.deliver", "cus.2.deliver") not in site.routes()

    channel.queue_bind("cus.2.deliver", "org.2.deliver", "#")
    assert "org.1.fail: 1 parked, 1 retried." in text(site.up())
    assert {source for source, _ in site.routes()} == {f"org.{org}.deliver" for org in (1, *DELETED)}
    assert drain(channel, "org.1.parked") == [b"last year's"]
    assert drain(channel, "cus.1.deliver") == [b"yesterday's"]
    assert "v1 blocked" not in site.api.get(f"bindings/{site.vhost}").text
