"""Ending an incident: a command exits 0 only when it has done all that was asked."""

import json
import re
import shlex
import time

from orgpipes.watch.metrics import Kind, ParkedCounter
from tests.support.site import ROOT, eventually


def actions(campaign, number):
    return [json.dumps({"actionId": n, "campaign": {"name": campaign}}) for n in range(number)]


def slowly_reject(_):
    time.sleep(0.03)


def test_the_runbook_sets_an_incident_aside_and_releases_one_campaign(site, classic):
    classic.org(7, "cus.N.deliver", "wrk.N.sqs")
    classic.delay(7, 3000)
    classic.flood("cus.7.deliver", actions("no_to_gmo", 100) + actions("lunch", 2900))
    classic.put("wrk.7.sqs", "of a consumer that works")
    section = (ROOT / "docs/runbook.md").read_text().partition("## Set an incident aside")[2]
    park, look, release = (shlex.split(line)[1:] for line in re.findall("(?m)^orgpipes .*", section)[:3])
    is_fixed, acked = [], []

    def handle(body):
        return (acked.append(body.decode()) or True) if is_fixed else slowly_reject(body)

    with classic.consumer("cus.7.deliver", handle, prefetch=50):
        eventually(lambda: site.depth("org.7.fail") > 10)
        assert classic.orgpipes(*park).stdout.endswith("Parked 3,000 messages.\n")
        assert [site.depth(queue) for queue in ("org.7.parked", "org.7.fail", "wrk.7.sqs")] == [3000, 0, 1]
        assert re.search("org.7.parked +no_to_gmo +100\n", classic.orgpipes(*look).stdout)
        is_fixed.append(True)
        classic.orgpipes(*release)
        eventually(lambda: len(acked) == 100)

    assert sorted(acked) == sorted(actions("no_to_gmo", 100))
    assert [site.depth(queue) for queue in ("org.7.parked", "org.7.fail", "cus.7.deliver")] == [2900, 0, 0]


def test_a_park_that_leaves_the_consumer_failing_says_so_and_its_remedy_ends_it(site, classic):
    classic.org(1)
    classic.flood("cus.1.deliver", actions("a b", 1000) + actions("other", 5))

    with classic.consumer("cus.1.deliver", slowly_reject):
        eventually(lambda: site.depth("org.1.fail"))
        done = classic.orgpipes("retries", "park", "--org", 1, "--campaign", "a b", "--apply", code=1)
        assert re.search(
            r"cus.1.deliver has [\d,]+ more messages, which its consumer may reject", done.stdout
        )
        classic.follow(done.stdout)

    assert sorted(classic.drain("org.1.parked", 1000)) == sorted(actions("a b", 1000))


def test_a_release_takes_one_queue_and_sends_nothing_old_unless_asked(site, broker):
    broker.org(1)
    broker.keep_dead_letters(1)
    broker.plant("cus.1.deliver", "old", "old too", days=400)
    broker.plant("cus.1.deliver", "recent", days=6)
    broker.retries("park", "--org", 1, "--apply")
    broker.expire("cus.1.deliver", "dead letter")

    broker.follow(broker.retries("release", "--org", 1, "--apply")["notes"][0])
    assert broker.drain("cus.1.deliver", 1) == ["dead letter"]

    done = broker.orgpipes("retries", "release", "--org", 1, "--parked", "--apply", code=1)
    assert "Left 2 messages that failed over 7 days ago." in done.stdout
    assert broker.drain("cus.1.deliver", 1) == ["recent"]
    old = {Kind("parked", 1, is_old=True): 2}
    eventually(lambda: ParkedCounter().count(broker.config().amqp, broker.live()) == old)

    first, _ = broker.retries("show", "--parked")["messages"]
    broker.retries("release", "--parked", "--id", first["id"], "--apply")
    broker.follow(done.stdout)
    assert broker.drain("cus.1.deliver", 2) == ["old", "old too"]


def test_the_remedy_for_old_messages_leaves_out_a_campaign_that_has_none(broker):
    broker.org(1)
    broker.plant("cus.1.deliver", *actions("lunch", 1), days=400)
    broker.plant("cus.1.deliver", *actions("tea", 1))

    result = broker.retries("release", "--campaign", "lunch", "--campaign", "tea", "--apply", code=1)

    assert broker.follow(result["notes"][0]).stdout.endswith("Released 1 message.\n")


def test_a_mistyped_campaign_exits_2_only_if_nothing_was_moved(broker):
    broker.org(1)
    broker.plant("cus.1.deliver", *actions("lunch", 2))
    command = ("release", "--campaign", "lunch", "--campaign", "typo")

    assert "--campaign 'typo' matches no message" in broker.refusal("retries", *command)
    result = broker.retries(*command, "--apply", code=1)

    assert result["moved"] == 2 and result["left"][0].startswith("--campaign 'typo' matches no message")


def test_a_queue_that_nobody_reads_is_saved_by_its_name(site, broker):
    broker.org(1)
    broker.publish("org.1.event", "system.new_user", "of org 1")
    broker.put("system.deliver", "of no org")

    assert "is a work queue" in broker.refusal("retries", "release", "--in", "system.deliver")
    assert "has no queue system.delivr" in broker.refusal("retries", "show", "--in", "system.delivr")
    assert broker.retries("save", "file", "--in", "system.deliver", "--apply")["moved"] == 2
    assert site.depth("system.deliver") == 0


def test_a_park_that_finds_the_fail_queue_empty_names_the_backlog_and_all_can_come_back(site, classic):
    classic.org(1)
    classic.channel.queue_declare("crm", durable=True, arguments={"x-dead-letter-exchange": "amq.fanout"})
    classic.channel.queue_bind("crm", "org.1.deliver", "#")
    classic.channel.queue_unbind("cus.1.deliver", "org.1.deliver", "#")
    classic.publish("org.1.deliver", "petition.delta", "a", "b")

    with site.channel() as slow:
        slow.basic_qos(prefetch_count=1)
        slow.basic_consume("crm", lambda *_: None)
        done = classic.orgpipes("retries", "park", "--org", 1, "--apply", code=1)
    classic.follow(done.stdout)

    assert classic.retries("release", "--parked", "--newer-than", "1h", "--apply")["moved"] == 2
    assert classic.drain("crm", 2) == ["a", "b"]
