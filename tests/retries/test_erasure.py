"""Finding one person's messages in every queue, and naming each queue that was not searched."""

import json
import re
import shlex

from tests.support.site import ROOT
from tests.topology.support import counted


def signature(email="ada@example.org", reference="Ref-1"):
    return json.dumps({"contact": {"email": email, "contactRef": reference}})


OTHERS = [signature("not-ada@example.org", "ref-1"), signature("ada@example.org.uk", "Ref-12")]


def saved_from(path):
    return [json.loads(line)["queue"] for line in path.read_text().splitlines()]


def test_the_manuals_steps_take_one_persons_messages_from_every_queue_and_no_others(site, broker):
    broker.catch_unrouted()
    broker.org(1)
    broker.org(2, "wrk.N.sqs")
    broker.keep_dead_letters(1, 2)
    broker.fail("cus.1.deliver", signature("ADA@Example.org", "other"))
    broker.retries("park", "--org", 1, "--apply")
    broker.fail("cus.1.deliver", signature(None), *OTHERS)
    broker.expire("wrk.2.sqs", signature())
    broker.publish("org.2.deliver", "petition.delta", *OTHERS, signature())
    broker.publish("org.2.confirm.action", "petition.delta", signature())
    broker.publish("org.1.event", "system.new_user", signature(), *OTHERS)
    broker.put("system.deliver", signature())
    page = (ROOT / "docs/offboarding.md").read_text().partition("## When a person asks")[2]
    steps, *_ = re.findall(r"^```sh\n(.*?)^```", page, re.DOTALL | re.MULTILINE)

    lines = steps.replace("REFERENCE", "Ref-1").splitlines()
    report, erase, check = (broker.orgpipes(*shlex.split(line, comments=True)[1:]) for line in lines)

    assert "Would save 7 messages." in report.stdout
    assert saved_from(site.dir / "erased.jsonl") == [
        *("org.1.fail", "org.1.parked", "wrk.2.sqs", "org.2.dead"),
        *("system.deliver", "system.deliver", "orgpipes.unrouted"),
    ]
    assert "Would save 0 messages." in check.stdout
    assert not re.search("(?i)ada|ref-1", "".join(run.stdout + run.stderr for run in (report, erase, check)))
    for queue in ("org.1.fail", "wrk.2.sqs", "system.deliver"):
        assert broker.drain(queue, 2) == OTHERS
    assert site.depth("org.2.fail") == 0

    refusal = broker.refusal("retries", "restore", "erased.jsonl", "--apply")  # as after a mistake
    assert "Parked 6 messages, but not these of erased.jsonl: line 6 (not from an org's exchange)" in refusal
    broker.retries("release", "--parked", "--queue", "system.deliver", "--apply")
    assert broker.drain("system.deliver", 1) == [signature()]


def test_each_queue_that_was_not_searched_is_named_and_the_others_are_searched(site, broker):
    broker.org(1, "cus.N.deliver", "wrk.N.sqs", "wrk.N.webhook")
    for name in ("crm", "empty"):
        broker.channel.queue_declare(name, durable=True)
    broker.channel.queue_bind("crm", "org.1.deliver", "*.delta")
    broker.channel.queue_bind("empty", "org.1.event", "#")
    broker.channel.exchange_bind("amq.topic", "org.1.event", "#")
    broker.publish("org.1.deliver", "petition.delta", signature())
    site.channel().basic_consume("cus.1.deliver", lambda *_: None)
    broker.log_in_as("management", may_read=r"^(?!wrk\.1\.sqs)")
    search = ("--everything", "--contact", "Ref-1", "--apply")

    result = broker.retries("save", "file", *search, code=1)

    assert saved_from(site.dir / "file") == ["wrk.1.webhook"]
    assert [reason.split()[0] for reason in result["unread"]] == [
        *("cus.1.deliver", "wrk.1.sqs:", "crm", "org.1.event")
    ]
    assert result["unread"][2] == (
        "crm is a hand-made queue, bound to org.1.deliver. To take from it too, run again with --queue crm"
    )
    assert result["notes"] == ["empty is a hand-made queue, bound to org.1.event. It is empty."]
    broker.log_in_as("management")
    assert (
        "Not read: crm is"
        in broker.orgpipes("retries", "save", "x", "--org", 1, "--everything", code=1).stdout
    )
    assert (
        "queue crm: hand-made and bound to org.1.deliver"
        in broker.orgpipes("leftovers", "--org", 1, code=1).stdout
    )

    broker.retries("save", "more", *search, "--queue", "crm", code=1)
    assert saved_from(site.dir / "more") == ["wrk.1.sqs", "crm"], "the search still covers the other queues"


def test_a_hand_made_queue_adds_to_the_search_and_an_idle_consumer_need_not_stop(site, broker):
    broker.org(1, "cus.N.deliver", "wrk.N.sqs")
    broker.channel.queue_declare("crm", durable=True)
    broker.channel.queue_bind("crm", "org.1.deliver", "#")
    broker.publish("org.1.deliver", "petition.delta", signature())
    site.channel().basic_consume("cus.1.deliver", lambda *_: None, auto_ack=True)
    counted(site, "cus.1.deliver", 0, consumers=1)
    counted(site, "org.1.fail", 0)

    broker.retries("save", "file", "--everything", "--contact", "Ref-1", "--queue", "crm", "--apply")

    assert sorted(saved_from(site.dir / "file")) == ["crm", "wrk.1.sqs"]


def test_a_shared_queue_that_reads_would_empty_is_named_and_not_read(site, broker):
    broker.org(1, "cus.N.deliver")
    broker.channel.queue_declare(
        "crm", durable=True, arguments={"x-queue-type": "quorum", "x-delivery-limit": 20}
    )
    broker.channel.queue_bind("crm", "org.1.deliver", "#")
    broker.publish("org.1.deliver", "petition.delta", signature())

    result = broker.retries("save", "file", "--everything", "--contact", "Ref-1", "--queue", "crm", code=1)

    assert [reason.partition(",")[0] for reason in result["unread"]] == ["crm has a delivery limit"]
