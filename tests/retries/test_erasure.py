"""Finding one person's messages in every queue, and naming each queue that was not searched."""

import json
import re
import shlex
import time
from contextlib import ExitStack

import pytest

from orgpipes.messages.commands import Command
from tests.support.site import ROOT, eventually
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
    broker.fail("cus.1.deliver", signature("ADA@Example.org", None))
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
        *("org.1.fail", "wrk.2.sqs", "org.1.parked", "org.2.dead"),
        *("system.deliver", "system.deliver", "orgpipes.unrouted"),
    ]
    assert "Would save 0 messages." in check.stdout
    assert not re.search("(?i)ada|ref-1", "".join(run.stdout + run.stderr for run in (report, erase, check)))
    for queue in ("org.1.fail", "wrk.2.sqs", "system.deliver"):
        assert broker.drain(queue, 2) == OTHERS
    assert site.depth("org.2.fail") == 0

    restored = broker.orgpipes("retries", "restore", "erased.jsonl", "--apply", code=1)  # as after a mistake
    assert "Cannot park 1 message (not from an org's exchange): line 6." in restored.stdout
    broker.retries("release", "--parked", "--queue", "system.deliver", "--apply")
    assert broker.drain("system.deliver", 1) == [signature()]


def erase(broker, *options, file="file", code=0):
    return broker.retries("save", file, "--everything", "--contact", "ada@example.org", *options, code=code)


def test_each_queue_that_was_not_searched_is_named_and_the_others_are_searched(site, broker):
    broker.org(1, "cus.N.deliver", "wrk.N.sqs")
    broker.mail_to_targets(1)
    broker.channel.queue_declare("crm", durable=True)
    broker.channel.queue_bind("crm", "org.1.deliver", "*.delta")
    broker.channel.queue_declare("unbound since", durable=True)
    broker.channel.queue_bind("unbound since", "org.1.deliver", "#")
    broker.publish("org.1.deliver", "petition.delta", signature())
    broker.channel.queue_unbind("unbound since", "org.1.deliver", "#")
    broker.channel.queue_declare("", exclusive=True, arguments={"x-queue-type": "classic"})
    assert "messages unbound since: 1 of this org" in broker.orgpipes("leftovers", "--org", 1, code=1).stdout
    broker.publish("org.1.mtt.fail", "wrk.1.mtt", b'{"contact": {"email": "ada@example.org", "cut sh')
    broker.log_in_as("management", may_read=r"^(?!wrk\.1\.sqs)")

    result = erase(broker, "--queue", "crm", "--apply", code=1)

    assert saved_from(site.dir / "file") == ["org.1.mtt.fail", "crm", "cus.1.deliver", "unbound since"]
    assert {reason.split()[0] for reason in result["unread"]} == {"wrk.1.sqs:"}
    assert "queue crm: 0 messages" in broker.orgpipes("leftovers", "--org", 1, code=1).stdout


@pytest.mark.parametrize("body", [signature(), signature()[:-2]], ids=["whole", "cut short"])
def test_the_references_beside_the_address_are_followed_and_printed(site, broker, body):
    broker.org(1)
    broker.org(2)
    broker.fail("cus.1.deliver", signature(None), *OTHERS)
    broker.put("cus.2.deliver", body)

    assert "add --everything" in broker.retries("save", "file", "--contact", "Ref-1")["notes"][0]
    assert erase(broker)["moved"] == 2
    result = erase(broker, "--apply")

    assert result["notes"] == ["Followed this person's reference. Add it to later runs: --contact=Ref-1"]
    assert saved_from(site.dir / "file") == ["cus.2.deliver", "org.1.fail"]
    assert broker.drain("org.1.fail", 2) == OTHERS


@pytest.mark.parametrize("kind", ["classic", "quorum"])
def test_a_queue_from_which_a_client_holds_messages_is_named(site, kind, request):
    broker, holder, received = request.getfixturevalue(kind), site.channel(), []
    broker.lift_delivery_limit(".*")
    broker.org(1, "cus.N.deliver", "wrk.N.sqs")
    broker.fail("cus.1.deliver", signature())
    broker.publish("org.1.deliver", "petition.delta", *[signature()] * 5)
    for queue in ("org.1.fail", *["cus.1.deliver"] * 5):
        assert holder.basic_get(queue)[0]
    tag = holder.basic_consume("wrk.1.sqs", lambda *_: received.append(None))
    eventually(lambda: holder.connection.process_data_events() or len(received) == 5)
    holder.basic_cancel(tag)
    if kind == "quorum":  # only its statistics tell what a client holds
        counted(site, "cus.1.deliver", 5)
        counted(site, "wrk.1.sqs", 5)

    with broker.impatient():
        unread = erase(broker, "--apply", code=1)["unread"]

    assert sorted(reason.split()[0] for reason in unread) == ["cus.1.deliver", "org.1.fail", "wrk.1.sqs"]
    assert any(reason.startswith("wrk.1.sqs has 5 messages that a client holds unacked") for reason in unread)
    holder.close()
    for queue in ("cus.1.deliver", "wrk.1.sqs"):
        broker.expect(queue, 5)
    assert erase(broker, "--apply", file="again")["moved"] == 11


def test_a_quorum_queue_that_is_down_does_not_pass_for_an_empty_one(site, quorum):
    quorum.org(1)
    quorum.fail("cus.1.deliver", signature())
    quorum.put("cus.1.deliver", signature())
    members = ", ".join(f"{{'{site.vhost}_{queue}', node()}}" for queue in ("org.1.fail", "cus.1.deliver"))
    site.servers.rabbitmq.rabbitmqctl("eval", f"[ra:stop_server(quorum_queues, M) || M <- [{members}]].")
    try:
        unread = erase(quorum, "--apply", code=1)["unread"]
    finally:
        site.servers.rabbitmq.rabbitmqctl(
            "eval", f"[ra:restart_server(quorum_queues, M) || M <- [{members}]]."
        )

    assert [reason.partition(",")[0] for reason in unread] == ["org.1.fail is down", "cus.1.deliver is down"]


def test_a_consumer_that_comes_back_during_the_read_leaves_none_behind(site, classic, monkeypatch):
    classic.org(1)
    classic.flood("cus.1.deliver", [signature()] * 1500)  # more than the read takes at once
    choose, rejected = Command._choose, []

    with ExitStack() as consumer:

        def choose_as_it_comes_back(command, batch):
            if not rejected:
                consumer.enter_context(classic.consumer("cus.1.deliver", rejected.append))
                eventually(lambda: rejected)
            return choose(command, batch)

        monkeypatch.setattr(Command, "_choose", choose_as_it_comes_back)
        assert erase(classic, "--apply")["moved"] == 1500

    assert set(saved_from(site.dir / "file")) == {"cus.1.deliver", "org.1.fail"}
    assert (site.depth("cus.1.deliver"), site.depth("org.1.fail")) == (0, 0)


def test_bad_messages_that_go_round_do_not_stop_an_erasure_or_escape_it(site, classic):
    classic.org(1, "wrk.N.sqs")
    classic.delay(1, 10_000)
    tries = []

    with classic.consumer("wrk.1.sqs", lambda body: time.sleep(0.2) or tries.append(body)):
        classic.put("wrk.1.sqs", *OTHERS, signature())
        eventually(lambda: tries)
        assert erase(classic, "--apply", "--send-overdue")["moved"] == 1

    eventually(lambda: site.depth("wrk.1.sqs") + site.depth("org.1.fail") == 2)


def test_a_queue_that_reads_would_empty_is_named_and_not_read(site, broker):
    broker.org(1, "cus.N.deliver")
    broker.channel.queue_declare(
        "crm", durable=True, arguments={"x-queue-type": "quorum", "x-delivery-limit": 20}
    )
    broker.channel.queue_bind("crm", "org.1.deliver", "#")
    broker.publish("org.1.deliver", "petition.delta", signature())

    result = broker.retries("save", "file", "--everything", "--contact", "Ref-1", "--apply", code=1)

    assert [reason.partition(",")[0] for reason in result["unread"]] == ["crm has a delivery limit"]


def test_the_printed_command_lifts_the_limit_that_keeps_the_system_queue_from_being_searched(site, quorum):
    quorum.lift_delivery_limit("^nothing$")
    quorum.org(1)
    quorum.publish("org.1.event", "system.new_user", signature())
    if site.api.get("overview").json()["rabbitmq_version"].startswith("3."):
        pytest.skip("RabbitMQ 3 sets no limit by itself")

    (unread,) = erase(quorum, "--apply", code=1)["unread"]
    site.servers.rabbitmq.rabbitmqctl(*shlex.split(unread.partition("rabbitmqctl")[2]))

    assert erase(quorum, "--apply")["moved"] == 1


def test_a_message_that_the_watcher_parks_during_the_search_is_found(site, broker, monkeypatch):
    broker.org(1)
    visit = Command._visit_retry_loops

    def visit_and_park(*arguments):
        visit(*arguments)
        broker.channel.queue_declare("org.1.parked", durable=True)
        broker.put("org.1.parked", signature(reference=None))

    monkeypatch.setattr(Command, "_visit_retry_loops", visit_and_park)

    assert erase(broker, "--apply")["moved"] == 1
