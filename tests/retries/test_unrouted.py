"""The messages in orgpipes.unrouted."""

import json
from datetime import UTC, datetime

from orgpipes.watch import metrics
from orgpipes.watch.metrics import Kind, ParkedCounter
from tests.support.site import eventually


def catch_some(broker):
    broker.catch_unrouted()
    broker.org(1)
    broker.org(2)
    broker.publish("org.1.confirm.supporter", "petition.delta", "confirm 1", headers={"trace": "t"})
    broker.publish("org.2.confirm.action", "petition.no_to_gmo", "gmo 2")
    broker.publish("org.1.retry", "wrk.1.sqs", "retry 1")
    broker.publish("org.2.confirm.action", "petition.other", "other 2")
    broker.expect("orgpipes.unrouted", 4)


def route(broker, exchange, queue, key="#"):
    broker.channel.queue_declare(queue, durable=True)
    broker.channel.queue_bind(queue, exchange, key)


def test_list_counts_them_by_org_and_keeps_their_order(broker):
    catch_some(broker)
    broker.fail("cus.1.deliver", "waiting")
    broker.channel.queue_delete("org.2.fail")
    broker.publish("orgpipes.unrouted", "stray", "nobody's")

    assert broker.orgpipes("retries", "list").stdout.splitlines() == [
        "org  retrying  parked  unrouted",
        "1           1       0         2",
        "2           0       0         2",
        "",
        "1 retrying, 0 parked and 4 unrouted, in 2 of 2 orgs.",
        "orgpipes.unrouted holds 1 more, whose org could not be read.",
    ]
    (group,) = broker.retries("list", "--org", 2, "--detail")["groups"]
    assert (group["queue"], group["origin"], group["messages"]) == (
        "orgpipes.unrouted",
        "org.2.confirm.action",
        2,
    )
    broker.log_in_as("management", may_read=r"^org\.")
    assert broker.retries("list")["unrouted_unknown"] == 5
    assert broker.drain("orgpipes.unrouted", 5) == ["confirm 1", "gmo 2", "retry 1", "other 2", "nobody's"]


def test_release_sends_on_only_what_has_a_route_by_now_with_its_own_exchange_and_key(broker):
    catch_some(broker)
    route(broker, "org.1.confirm.supporter", "cus.1.confirm.supporter")
    route(broker, "org.2.confirm.action", "cus.2.gmo", "*.no_to_gmo")
    broker.org(1, "wrk.N.sqs")

    assert broker.retries("release", "--unrouted", "--org", 2)["moved"] == 1
    done = broker.orgpipes("retries", "release", "--unrouted", "--apply", code=1)

    assert "They are safe here. Turn on the flag" in done.stdout
    assert done.stdout.endswith("Released 3 messages; 1 stayed.\n")
    assert broker.audit(done.stderr) == [
        ("release", 1, "orgpipes.unrouted", 2),
        ("release", 2, "orgpipes.unrouted", 1),
    ]
    arrived = [broker.get(queue) for queue in ("cus.1.confirm.supporter", "cus.2.gmo", "wrk.1.sqs")]
    assert [(method.exchange, method.routing_key, p.headers or {}, body) for method, p, body in arrived] == [
        ("org.1.confirm.supporter", "petition.delta", {"trace": "t"}, b"confirm 1"),
        ("org.2.confirm.action", "petition.no_to_gmo", {}, b"gmo 2"),
        ("org.1.retry", "wrk.1.sqs", {}, b"retry 1"),
    ]
    assert broker.drain("orgpipes.unrouted", 1) == ["other 2"]


def test_a_confirmation_finds_its_exchange_again_after_parking_and_saving(broker):
    catch_some(broker)
    broker.retries("park", "--unrouted", "--org", 1, "--apply")
    broker.retries("save", "file", "--everything", "--org", 1, "--org", 2, "--apply")
    broker.orgpipes("retries", "restore", "file", "--apply")
    route(broker, "org.1.confirm.supporter", "cus.1.confirm.supporter")
    route(broker, "org.2.confirm.action", "cus.2.confirm.action")
    broker.org(1, "wrk.N.sqs")

    broker.retries("release", "--parked", "--apply")

    method, properties, _ = broker.get("cus.1.confirm.supporter")
    assert properties.headers.pop("x-orgpipes-first-failure"), "a parked message always has an age"
    assert (method.routing_key, properties.headers) == ("petition.delta", {"trace": "t"})
    assert broker.drain("cus.2.confirm.action", 2) == ["gmo 2", "other 2"]
    assert broker.drain("wrk.1.sqs", 1) == ["retry 1"]


def test_a_confirmation_is_as_old_as_its_action(broker):
    broker.catch_unrouted()
    broker.org(1)
    times = ("2021-01-01T00:00:00Z", datetime.now(UTC).isoformat(), "not a time", None)
    old, *others = (json.dumps({"action": {"createdAt": time}}) for time in times)
    broker.publish("org.1.confirm.supporter", "petition.delta", old, *others)
    route(broker, "org.1.confirm.supporter", "cus.1.confirm.supporter")

    assert broker.retries("release", "--unrouted", "--apply", code=1)["stayed"] == 1
    assert broker.drain("cus.1.confirm.supporter", 3) == others
    broker.retries("park", "--unrouted", "--org", 1, "--apply")
    broker.follow(broker.retries("release", "--parked", "--apply", code=1)["notes"][0])
    assert broker.drain("cus.1.confirm.supporter", 1) == [old]


def test_a_header_cannot_send_a_message_to_another_org(broker):
    broker.org(1)
    broker.org(2)
    route(broker, "org.2.confirm.action", "cus.2.confirm.action")
    route(broker, "amq.fanout", "org.1.parked")
    broker.publish("amq.fanout", "key", "a", headers={"x-orgpipes-exchange": "org.2.confirm.action"})

    assert broker.retries("release", "--parked", "--apply", code=1)["stayed"] == 1
    assert broker.drain("cus.2.confirm.action", 0) == []


def test_the_count_for_monitoring_is_bounded_and_needs_no_connection_while_there_are_none(
    broker, monkeypatch
):
    no_url = broker.config(broker.site.env | {"AMQP_URL": ""}).amqp
    assert ParkedCounter().count(no_url, broker.live()) == {}
    catch_some(broker)
    live = eventually(lambda: (live := broker.live()).queues["orgpipes.unrouted"].messages == 4 and live)

    counter, one, two = ParkedCounter(), Kind("unrouted", 1), Kind("unrouted", 2)
    assert counter.count(broker.config().amqp, live) == {one: 2, two: 2}
    assert counter.count(no_url, live) == {one: 2, two: 2}, "the same depth is not read again"
    monkeypatch.setattr(metrics, "MOST_MESSAGES_READ", 3)
    assert ParkedCounter().count(broker.config().amqp, live) == {one: 2, two: 1, Kind("unrouted", None): 1}


def test_counting_never_brings_a_quorum_queue_nearer_to_its_delivery_limit(broker):
    broker.catch_unrouted(**{"x-queue-type": "quorum", "x-delivery-limit": 2})
    broker.org(1)
    broker.publish("org.1.confirm.action", "petition.delta", "a")

    assert [broker.retries("list")["unrouted_unknown"] for _ in range(4)] == [1] * 4
    assert broker.drain("orgpipes.unrouted", 1) == ["a"]
