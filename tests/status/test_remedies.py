"""The commands that findings print, run as printed. Each takes just what its finding counted."""

import json
import re
import shlex
import time

import pika

from tests.support.site import eventually
from tests.topology.support import build, counted, drain, publish, reject

DAY = 86_400


def run_remedy(site, code, name):
    """Give the finding's fact, and the exit code of each of its commands that moves messages."""
    findings = json.loads(site.orgpipes("verify", "--format", "json", check=False).stdout)["findings"]
    (finding,) = (found for found in findings if (found["code"], found["object"]) == (code, name))
    for look in re.findall(r"orgpipes (retries show .*)", finding["remedy"]):
        assert name in site.orgpipes(*shlex.split(look)).stdout
    commands = re.findall(r"orgpipes (retries .*? --apply)", finding["remedy"])
    return finding["fact"], [site.orgpipes(*shlex.split(line), check=False).returncode for line in commands]


def sent_days_ago(days, **properties):
    return pika.BasicProperties(delivery_mode=2, timestamp=int(time.time()) - days * DAY, **properties)


def test_the_remedies_for_dead_letters_and_parked_messages_take_their_own_queue_and_send_nothing_old(site):
    site.add_org(1, custom_action_deliver=True)
    site.configure(retryDelaySeconds=600)
    build(site)
    channel = site.channel()
    for days, body in ((400, "parked long ago"), (1, "parked")):
        channel.basic_publish("org.1.deliver", "a.b", body, sent_days_ago(days))
        reject(channel, "cus.1.deliver")
    eventually(lambda: site.depth("org.1.fail") == 2)
    site.orgpipes("retries", "park", "--org", 1, "--apply")
    for days, body in ((400, "expired long ago"), (1, "expired"), (0, "expired too")):
        channel.basic_publish("org.1.deliver", "a.b", body, sent_days_ago(days, expiration="0"))
    counted(site, "org.1.dead", 3)

    fact, exit_codes = run_remedy(site, "dead-letters", "org.1.dead")

    assert (fact.startswith("holds 3 messages"), exit_codes) == (True, [1, 0])
    assert drain(channel, "cus.1.deliver") == [b"expired", b"expired too"]
    counted(site, "org.1.parked", 3)
    assert site.depth("org.1.dead") == 0

    assert run_remedy(site, "messages-parked", "org.1.parked") == (
        "holds 3 messages that nothing retries.",
        [1],
    )
    assert drain(channel, "cus.1.deliver") == [b"parked"]
    assert drain(channel, "org.1.parked") == [b"parked long ago", b"expired long ago"]


def test_the_remedies_for_unread_and_unrouted_messages_leave_the_other_queues_alone(site):
    site.add_org(1, custom_action_deliver=True)
    site.configure(orgs={1: {"extraQueues": [{"name": "cus.1.crm", "exchanges": ["deliver"]}]}})
    build(site)
    site.configure(orgs=None)
    channel = site.channel()
    publish(channel, "org.1.deliver", *map(str, range(50)))
    publish(channel.connection.channel(), "org.1.event", *map(str, range(1000)), key="system.campaign")
    for days, body in ((400, "long ago"), (1, "recent")):
        channel.basic_publish("org.1.confirm.action", "a.b", body, sent_days_ago(days))
    site.set_org(1, custom_action_confirm=True)
    build(site)
    for queue, messages in (("cus.1.crm", 50), ("system.deliver", 1000), ("orgpipes.unrouted", 2)):
        counted(site, queue, messages)

    assert run_remedy(site, "backlog-unread", "cus.1.crm") == ("holds 50 messages and has no consumer.", [0])
    assert run_remedy(site, "backlog-unread", "system.deliver")[1] == [0]
    assert run_remedy(site, "unrouted-messages", "orgpipes.unrouted")[1] == [1, 0]

    queues = "cus.1.crm", "system.deliver", "orgpipes.unrouted", "cus.1.deliver"
    assert [site.depth(queue) for queue in queues] == [0, 0, 0, 50]
    assert drain(channel, "cus.1.confirm.action") == [b"recent"]
    saved = {file.name: file.read_text().count('"body') for file in site.dir.glob("*.jsonl")}
    assert saved == {"cus.1.crm.jsonl": 50, "system.deliver.jsonl": 1000, "unrouted.jsonl": 1}


def test_a_remedy_repeats_the_stack_that_was_named(site):
    site.add_org(1, custom_action_deliver=True)
    build(site)
    channel = site.channel()
    publish(channel, "org.1.deliver", "signature")
    reject(channel, "cus.1.deliver")
    eventually(lambda: site.depth("org.1.fail") == 1)
    site.orgpipes("retries", "park", "--org", 1, "--apply")
    counted(site, "org.1.parked", 1)
    site.pulumi("stack", "init", "other")  # which selects it

    report = site.orgpipes("verify", "--stack", "dev", check=False).stdout
    (command,) = re.findall(r"orgpipes (retries release .*? --apply)", report)

    assert command == "retries release --stack dev --in org.1.parked --apply"
    site.orgpipes(*shlex.split(command))
    assert drain(channel, "cus.1.deliver") == [b"signature"]
