"""Dead letters that nobody rejected: a copy in org.N.dead, and until the delay ends a twin in org.N.fail."""

import json
from dataclasses import replace
from itertools import permutations

import pytest

from orgpipes.messages.mover import Mover
from orgpipes.messages.retry_limit import RetryLimiter
from orgpipes.topology.safeguards import has_dead_letter_objects
from orgpipes.watch import metrics
from orgpipes.watch.metrics import Kind, ParkedCounter
from tests.support.site import eventually


@pytest.fixture(autouse=True)
def no_pause(monkeypatch):
    for module in ("reader", "mover"):
        monkeypatch.setattr(f"orgpipes.messages.{module}.TWIN_SECONDS", 0.02)


def depths(broker, *queues):
    return [broker.site.depth(queue) for queue in queues]


def test_they_are_listed_shown_and_counted_by_cause(site, quorum, monkeypatch):
    quorum.policy(r"^cus\.1\.deliver$", {"delivery-limit": 1})
    quorum.policy(r"^wrk\.1\.sqs$", {"max-length": 1}, name="length")
    quorum.org(1, "cus.N.deliver", "wrk.N.sqs")
    quorum.org(2)
    quorum.keep_dead_letters(1, 2)
    quorum.put("cus.1.deliver", "requeued")
    for _ in range(2):
        quorum.channel.basic_reject(quorum.get("cus.1.deliver")[0].delivery_tag, requeue=True)
    quorum.expect("org.1.dead", 1)
    quorum.put("wrk.1.sqs", "pushed out", "pushed out too", "stays")
    quorum.expect("org.1.dead", 3)
    quorum.expect("org.1.fail", 3)
    quorum.expire("cus.2.deliver", "expired")
    quorum.expect("org.2.dead", 1)

    assert quorum.orgpipes("retries", "list").stdout.splitlines()[:3] == [
        "org  retrying  parked  parked by RabbitMQ",
        "1           3       3  2 max-length, 1 delivery limit",
        "2           1       1  1 expired",
    ]
    listed = quorum.retries("list", "--detail")
    assert listed["orgs"][0]["dead_letters"] == {"delivery_limit": 1, "maxlen": 2}
    assert [(group["queue"], group["cause"], group["messages"]) for group in listed["groups"]] == [
        ("org.1.dead", "delivery_limit", 1),
        ("org.1.dead", "maxlen", 2),
        ("org.2.dead", "expired", 1),
    ]
    shown = quorum.orgpipes("retries", "show", "--parked", "--limit", 1).stdout
    assert "in org.1.dead, from cus.1.deliver (delivery limit), retries 0" in shown
    assert quorum.retries("show", "--parked", "--org", 2)["messages"][0]["cause"] == "expired"

    eventually(lambda: [quorum.live().queues[f"org.{org}.dead"].messages for org in (1, 2)] == [3, 1])
    monkeypatch.setattr(metrics, "MOST_QUEUES_READ", 1)
    counter, amqp, live = ParkedCounter(), quorum.config().amqp, quorum.live()
    first = {Kind("dead", 1, "delivery_limit"): 1, Kind("dead", 1, "maxlen"): 2}
    assert counter.count(amqp, live) == first | {Kind("dead", 2, "unknown"): 1}
    assert counter.count(amqp, live) == first | {Kind("dead", 2, "expired"): 1}

    quorum.drain("wrk.1.sqs", 1)
    quorum.retries("release", "--parked", "--queue", "cus.1.deliver", "--apply")
    assert quorum.drain("cus.1.deliver", 1) == ["requeued"]
    eventually(lambda: depths(quorum, "org.1.fail", "org.1.dead") == [0, 2])


COMMANDS = (("release",), ("release", "--parked"), ("park",), ("save", "FILE", "--parked"), ("save", "FILE"))


def test_no_order_of_commands_during_the_delay_doubles_or_loses_one(site, broker):
    """Five have equal bodies, and two of those were dead-lettered before there was an org.N.dead."""
    orders = [order for order in permutations(COMMANDS, 2) if "--parked" in order[0] + order[1]]
    for org, order in enumerate(orders[::2], start=1):
        queue = f"cus.{org}.deliver"
        broker.org(org)
        broker.expire(queue, "same", "same")
        broker.keep_dead_letters(org)
        broker.expire(queue, "same", "other", "same", "same")
        broker.fail(queue, "rejected")

        for step, command in enumerate([*order, ("release",), ("release", "--parked")]):
            command = [f"{org}-{step}.saved" if word == "FILE" else word for word in command]
            broker.retries(*command, "--org", org, "--apply")

        lines = [line for file in site.dir.glob(f"{org}-*.saved") for line in file.read_text().splitlines()]
        bodies = [json.loads(line)["body"] for line in lines] + broker.drain(queue, 7 - len(lines))
        assert sorted(bodies) == ["other", "rejected", *["same"] * 5], order
        assert depths(broker, f"org.{org}.fail", f"org.{org}.dead") == [0, 0]


def test_a_plain_release_leaves_them_and_gives_the_command(broker):
    broker.org(1)
    broker.keep_dead_letters(1)
    broker.expire("cus.1.deliver", "a", "b")

    broker.retries("release", "--org", 1)
    assert depths(broker, "org.1.fail", "org.1.dead") == [2, 2]
    done = broker.orgpipes("retries", "release", "--org", 1, "--apply")

    assert done.stdout.splitlines() == [
        "org.1.dead holds 2 messages that RabbitMQ parked. "
        "For those, run: orgpipes retries release --in org.1.dead --apply",
        "Released 0 messages.",
    ]
    assert broker.audit(done.stderr) == [("drop-twin", 1, "org.1.fail", 2)]
    assert depths(broker, "cus.1.deliver", "org.1.fail", "org.1.dead") == [0, 0, 2]


@pytest.mark.parametrize("first", [(), ("--parked",)])
def test_one_that_arrives_during_a_release_is_not_doubled(broker, monkeypatch, first):
    broker.org(1)
    broker.keep_dead_letters(1)
    broker.expire("cus.1.deliver", "early")
    move, late = Mover.move, ["late"]

    def move_then_add(mover, queue, *arguments):
        """With --parked, that is between the pass that drops the twins and the read of the copies."""
        answers = move(mover, queue, *arguments)
        if late and queue == "org.1.fail":
            broker.expire("cus.1.deliver", late.pop())
        return answers

    monkeypatch.setattr(Mover, "move", move_then_add)
    for options in (first, (), ("--parked",)):
        broker.retries("release", *options, "--apply")

    assert broker.drain("cus.1.deliver", 2) == ["early", "late"]
    assert depths(broker, "org.1.fail", "org.1.dead") == [0, 0]


@pytest.mark.parametrize(("busy", "options"), [("org.1.dead", ()), ("org.1.fail", ("--parked",))])
def test_while_the_other_half_cannot_be_read_neither_is_moved(site, broker, busy, options):
    broker.org(1)
    broker.keep_dead_letters(1)
    broker.expire("cus.1.deliver", "a")
    if not options:
        broker.fail("cus.1.deliver", "rejected")

    with broker.channel.connection.channel() as other, broker.impatient():
        other.basic_consume(busy, lambda *_: None)
        (unread,) = broker.retries("release", *options, "--apply", code=1)["unread"]

    assert "has dead letters that may also be" in unread and f"and {busy} has a consumer" in unread
    assert broker.drain("cus.1.deliver", 0 if options else 1) == ([] if options else ["rejected"])
    eventually(lambda: depths(broker, "org.1.fail", "org.1.dead") == [1, 1])


@pytest.mark.parametrize("order", [((), ("--parked",)), (("--parked",), ())])
def test_one_from_a_queue_whose_name_tells_no_org_is_not_doubled(broker, order):
    broker.catch_unrouted()
    broker.org(1)
    broker.keep_dead_letters(1)
    arguments = {"x-dead-letter-exchange": "org.1.fail", "x-dead-letter-routing-key": "crm"}
    broker.channel.queue_declare("crm", durable=True, arguments=arguments)
    broker.channel.queue_bind("crm", "org.1.retry", "crm")
    broker.expire("crm", "a", org=1)

    for options in order:
        broker.retries("release", *options, "--apply")

    assert broker.drain("crm", 1) == ["a"]
    assert depths(broker, "org.1.fail", "org.1.dead", "orgpipes.unrouted") == [0, 0, 0]


def test_the_retry_limit_neither_parks_nor_counts_a_twin(classic):
    classic.org(1)
    classic.keep_dead_letters(1)
    classic.delay(1, 600_000)
    death = {"queue": "cus.1.deliver", "reason": "rejected", "count": 5}
    headers = {"x-death": [death], "x-last-death-reason": "maxlen"}
    classic.publish("org.1.fail", "cus.1.deliver", *["twin"] * 12, headers=headers)
    classic.fail("cus.1.deliver", "poison")
    live = classic.live()
    without_statistics = {name: replace(queue, messages=None) for name, queue in live.queues.items()}

    RetryLimiter().enforce(classic.config(retryLimit=1), replace(live, queues=without_statistics))

    assert classic.drain("org.1.parked", 1) == ["poison"]  # thirteen failures would have paused the parking
    assert depths(classic, "org.1.fail", "org.1.dead") == [12, 12]


def test_prune_keeps_what_they_need_and_then_saves_each_once_and_leaves_nothing(site, broker):
    site.add_org(1)
    for org in (1, 7):
        broker.org(org)
        broker.keep_dead_letters(org)
        broker.unroute(org)
        broker.expire(f"cus.{org}.deliver", f"of {org}")
    broker.channel.queue_purge("org.1.fail")  # as the end of the delay does
    broker.channel.queue_unbind("system.deliver", "org.7.event", "system.*")

    kept = broker.orgpipes("prune", "--apply", code=1).stdout
    assert "keep queue cus.1.deliver: org.1.dead holds 1 message for it" in kept
    assert "Deleted 0," in kept
    assert "queue org.7.dead: 1 message" in broker.orgpipes("leftovers", "--org", 7, code=1).stdout

    broker.orgpipes("prune", "--org", 7, "--save", "file", "--apply")

    saved = [json.loads(line) for line in (site.dir / "file").read_text().splitlines()]
    assert [(line["queue"], line["body"]) for line in saved] == [("org.7.dead", "of 7")]
    broker.orgpipes("leftovers", "--org", 7)
    assert has_dead_letter_objects(1, broker.live())

    broker.org(7)
    broker.orgpipes("retries", "restore", "file", "--apply")
    assert broker.retries("release", "--org", 7, "--parked", "--apply")["groups"][0]["cause"] == "expired"
    assert broker.drain("cus.7.deliver", 1) == ["of 7"]


def test_a_hand_made_queue_that_dead_letters_to_a_deleted_org_keeps_the_way_to_its_dead_queue(site, broker):
    site.add_org(1)
    broker.org(7)
    broker.keep_dead_letters(7)
    broker.unroute(7)
    broker.channel.queue_delete("cus.7.deliver")
    broker.channel.queue_declare(
        "cus.7.crm", durable=True, arguments={"x-dead-letter-exchange": "org.7.fail"}
    )

    broker.orgpipes("prune", "--apply", code=1)

    assert broker.names("queues") == {"cus.7.crm", "org.7.fail", "org.7.dead"}
    assert has_dead_letter_objects(7, broker.live())
