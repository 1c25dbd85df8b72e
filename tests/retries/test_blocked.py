"""Reading a blocked fail queue makes the broker send on the overdue messages behind its first."""

import time
from dataclasses import replace

import pytest

from orgpipes.broker.survey import survey
from orgpipes.checks.health import is_blocked
from orgpipes.messages.mover import Cleared, clear_fail_queue
from tests.support.site import eventually


def block(broker):
    """A blocked fail queue, with an overdue message whose queue is gone."""
    broker.org(1, "cus.N.deliver", "wrk.N.sqs")
    broker.fail("cus.1.deliver", "before the policy")
    broker.delay(1, 1)
    broker.fail("wrk.1.sqs", "overdue")
    broker.channel.queue_delete("wrk.1.sqs")


@pytest.fixture
def blocked_for_long(monkeypatch):
    """Saves waiting for the broker's statistics to show it."""

    def aged(settings):
        live = survey(settings)
        queue = replace(live.queues["org.1.fail"], messages=2, idle_seconds=600)
        return replace(live, queues=live.queues | {"org.1.fail": queue})

    monkeypatch.setattr("orgpipes.messages.reader.survey", aged)


def test_a_report_leaves_a_blocked_queue_unread_unless_allowed(site, broker):
    site.add_org(1)
    broker.catch_unrouted()
    block(broker)
    broker.fail("cus.1.deliver", "overdue too")
    broker.unroute(1)

    def is_blocked_by_its_history():  # which a look does not reset, as it does the idle time
        time.sleep(2)
        live = broker.live()
        queue = live.queues["org.1.fail"] = replace(live.queues["org.1.fail"], idle_seconds=0)
        # While the samples that it compares still show the rejections, the verdict can change back.
        return queue.history and not queue.history.taken_in.rise(35) and is_blocked("org.1.fail", live)

    eventually(is_blocked_by_its_history, 120)

    for report in (("list", "--detail"), ("show",), ("release",), ("park", "--org", 1)):
        assert "add --send-overdue" in broker.retries(*report, code=1)["unread"][0]
    assert broker.orgpipes("retries", "park", "--org", 1, code=1).stdout.endswith(
        "Nothing to report: 1 queue was not read.\n"
    )
    assert broker.orgpipes("retries", "show", code=1).stdout.endswith(
        "Nothing to show: 1 queue was not read.\n"
    )
    erasure = broker.retries("save", "file", "--everything", "--contact", "a@b.example", code=1)
    assert "add --send-overdue" in erasure["unread"][0]
    assert "org.1.fail looks blocked" in broker.orgpipes("prune").stdout
    assert (site.depth("org.1.fail"), site.depth("cus.1.deliver")) == (3, 0)

    broker.retries("list", "--detail", "--send-overdue")
    assert broker.drain("cus.1.deliver", 1) == ["overdue too"]
    assert broker.drain("orgpipes.unrouted", 1) == ["overdue"]
    assert broker.drain("org.1.fail", 1) == ["before the policy"]


def test_an_overdue_message_whose_queue_is_gone_is_caught_and_can_go_back(broker, blocked_for_long):
    broker.catch_unrouted()
    block(broker)

    assert broker.retries("release", "--apply", code=1)["stayed"] == 1

    broker.expect("orgpipes.unrouted", 1)
    assert broker.names("queues") == {"cus.1.deliver", "org.1.fail"}
    broker.org(1, "wrk.N.sqs")
    broker.retries("release", "--unrouted", "--apply")
    assert broker.drain("wrk.1.sqs", 1) == ["overdue"]


def test_where_nothing_would_catch_it_the_queue_is_not_read(site, broker, blocked_for_long):
    block(broker)

    assert "add --send-overdue" in broker.retries("release", "--apply", code=1)["unread"][0]
    (unread,) = broker.retries("release", "--send-overdue", "--apply", code=1)["unread"]

    keys = "cus.1.confirm.action, cus.1.confirm.supporter, wrk.1.email.supporter, wrk.1.sqs, wrk.1.webhook"
    assert unread.endswith(
        f"catchUnrouted on, or bind a queue of your own to org.1.retry with the keys {keys}."
    )
    assert site.depth("org.1.fail") == 2

    broker.channel.queue_declare("mine", durable=True)
    for key in keys.split(", "):
        broker.channel.queue_bind("mine", "org.1.retry", key)
    broker.retries("release", "--send-overdue", "--apply")
    assert broker.drain("mine", 1) == ["overdue"]


def test_nor_is_it_read_where_the_unrouted_queue_would_discard(site, broker, blocked_for_long):
    broker.catch_unrouted()
    block(broker)
    broker.policy("unrouted", {"message-ttl": 1000}, name="hosted")

    assert "add --send-overdue" in broker.retries("release", "--apply", code=1)["unread"][0]
    (unread,) = broker.retries("release", "--send-overdue", "--apply", code=1)["unread"]

    assert "orgpipes.unrouted, which gets message-ttl from its policy" in unread
    assert site.depth("org.1.fail") == 2


def test_an_overdue_queue_that_the_first_release_left_counts_as_parked_and_is_pruned(site, broker):
    site.add_org(1, custom_action_deliver=True, push="sqs")
    broker.org(1)
    broker.channel.queue_declare("org.1.overdue", durable=True, arguments={"x-queue-type": "classic"})
    broker.channel.queue_bind("org.1.overdue", "org.1.retry", "wrk.1.sqs")
    broker.publish("org.1.retry", "wrk.1.sqs", "overdue")
    assert broker.retries("list")["orgs"][0]["parked"] == 1

    broker.channel.queue_declare("org.1.overdue.lock", exclusive=True, arguments={"x-queue-type": "classic"})
    assert "another run is reading" in broker.retries("release", "--apply", code=1)["unread"][0]
    broker.channel.queue_delete("org.1.overdue.lock")

    broker.org(1, "wrk.N.sqs")
    broker.retries("release", "--parked", "--apply")
    broker.orgpipes("prune", "--apply")
    assert broker.drain("wrk.1.sqs", 1) == ["overdue"]
    assert broker.names("queues") == {"cus.1.deliver", "wrk.1.sqs", "org.1.fail"}


def test_clearing_a_fail_queue_parks_the_old_and_retries_the_rest(site, broker):
    broker.org(1)
    broker.plant("cus.1.deliver", "old", days=8)
    broker.plant("cus.1.deliver", "recent", days=6)
    broker.plant("wrk.1.sqs", "its queue is gone")
    eventually(lambda: is_blocked("org.1.fail", broker.live()))

    assert clear_fail_queue(broker.config().amqp, broker.live(), 1) == Cleared(2, 1, "")

    assert broker.drain("org.1.parked", 2) == ["old", "its queue is gone"]
    assert broker.drain("cus.1.deliver", 1) == ["recent"]
    assert site.depth("org.1.fail") == 0


def block_with_old_overdue_messages(broker):
    broker.catch_unrouted()
    broker.org(1)
    broker.publish("org.1.retry", "wrk.1.sqs", "unrouted before")
    broker.plant("cus.1.deliver", "first", days=90)
    broker.delay(1, 1)
    broker.fail("cus.1.deliver", "old", timestamp=1_609_459_200)
    broker.plant("cus.1.deliver", "old too", days=60)  # RabbitMQ 4 drops this x-death, so its age is in doubt
    broker.fail("cus.1.deliver", "recent")
    return broker.site.bindings()


def test_clearing_a_queue_that_was_blocked_for_long_sends_no_old_overdue_message(site, broker):
    bindings = block_with_old_overdue_messages(broker)

    assert clear_fail_queue(broker.config().amqp, broker.live(), 1) == Cleared(3, 1, "")

    assert broker.drain("cus.1.deliver", 1) == ["recent"]
    assert broker.drain("org.1.parked", 3) == ["old", "old too", "first"]
    assert broker.drain("orgpipes.unrouted", 1) == ["unrouted before"]
    assert site.bindings() >= bindings


@pytest.mark.parametrize(("command", "code", "sent"), [("park", 0, []), ("release", 1, ["recent"])])
def test_a_move_takes_the_overdue_messages_too(site, broker, blocked_for_long, command, code, sent):
    block_with_old_overdue_messages(broker)

    broker.retries(command, "--org", 1, "--apply", code=code)

    assert broker.drain("cus.1.deliver", len(sent)) == sent
    assert site.depth("org.1.parked") + site.depth("org.1.fail") == 4 - len(sent)


def test_a_parking_queue_that_would_discard_is_that_orgs_problem_alone(site, broker):
    broker.org(1)
    broker.plant("cus.1.deliver", "old", days=8)
    policy = {"pattern": "parked", "definition": {"message-ttl": 10**9}, "apply-to": "queues"}
    site.api.put(f"operator-policies/{site.vhost}/host", json=policy).raise_for_status()

    cleared = clear_fail_queue(broker.config().amqp, broker.live(), 1)

    assert "Have the broker's operator leave the queue out of it" in cleared.problem
    broker.expect("org.1.fail", 1)
