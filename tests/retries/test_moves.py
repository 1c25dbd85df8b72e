import struct
import time

import pika
import pytest

from orgpipes.broker.amqp import AmqpConnection
from orgpipes.broker.survey import survey


def test_release_reports_first_and_then_returns_each_to_its_own_queue(site, broker):
    broker.org(1, "cus.N.deliver", "wrk.N.sqs")
    broker.org(2)
    broker.fail("cus.1.deliver", "a", "b")
    broker.fail("wrk.1.sqs", "c")
    broker.fail("cus.2.deliver", "d")

    report = broker.orgpipes("retries", "release", "--org", 1)
    assert report.stdout.endswith("Would release 3 messages. Add --apply to do it.\n")
    assert broker.audit(report.stderr) == []
    broker.expect("org.1.fail", 3)

    done = broker.orgpipes("retries", "release", "--org", 1, "--apply")
    assert done.stdout.endswith("Released 3 messages.\n")
    assert broker.audit(done.stderr) == [("release", 1, "org.1.fail", 3)]
    assert broker.drain("cus.1.deliver", 2) == ["a", "b"]
    assert broker.drain("wrk.1.sqs", 1) == ["c"]
    assert broker.drain("org.1.fail", 0) == []
    assert broker.drain("org.2.fail", 1) == ["d"]


def test_release_unblocks_a_fail_queue_and_the_retry_loop_then_runs(site, broker):
    broker.catch_unrouted()  # or the release refuses once the statistics show the block
    broker.org(1)
    broker.fail("cus.1.deliver", "before the policy")
    broker.delay(1, 100)
    broker.fail("cus.1.deliver", "behind it")
    time.sleep(0.3)
    assert site.depth("org.1.fail") == 2

    broker.orgpipes("retries", "release", "--org", 1, "--apply")

    # Three more laps: the broker must not take a republished message for a dead-letter cycle.
    for _ in range(6):
        broker.channel.basic_reject(broker.get("cus.1.deliver")[0].delivery_tag, requeue=False)
    assert sorted(broker.drain("cus.1.deliver", 2)) == ["before the policy", "behind it"]


def test_an_alternate_exchange_does_not_pass_for_a_messages_own_queue(site, broker):
    broker.org(1)
    broker.plant("cus.1.gone", "a")
    broker.channel.queue_declare("unrouted", durable=True)
    broker.channel.queue_bind("unrouted", "amq.fanout", "")
    policy = {"pattern": "retry", "definition": {"alternate-exchange": "amq.fanout"}, "apply-to": "exchanges"}
    site.api.put(f"policies/{site.vhost}/unrouted", json=policy).raise_for_status()

    assert broker.retries("release", "--apply", code=1)["stayed"] == 1
    assert broker.drain("org.1.fail", 1) == ["a"]


def test_a_queue_that_goes_during_a_release_costs_no_message(site, broker, monkeypatch):
    broker.org(1)
    broker.fail("cus.1.deliver", "a")
    monkeypatch.setattr(
        "orgpipes.messages.reader.survey",
        lambda config: (survey(config), broker.channel.queue_delete("cus.1.deliver"))[0],
    )

    assert broker.retries("release", "--apply", code=1)["groups"][0]["stays"] == "no queue to return to"
    assert broker.drain("org.1.fail", 1) == ["a"]


def test_old_emails_are_parked_and_keep_their_age_and_retries_until_released(site, broker):
    broker.org(1, "wrk.N.email.supporter", "cus.N.deliver")
    broker.plant("wrk.1.email.supporter", "2023", retries=3, days=1000)
    broker.plant("wrk.1.email.supporter", "yesterday", days=1)
    broker.plant("cus.1.deliver", "action", days=1000)
    broker.fail("wrk.1.email.supporter", "stamped 2021", timestamp=1_609_459_200)
    old_emails = ("--org", 1, "--queue", "wrk.1.email.supporter", "--older-than", "7d")

    assert broker.retries("park", *old_emails)["moved"] == 2
    assert "org.1.parked" not in broker.names("queues")
    assert broker.retries("park", *old_emails, "--apply")["moved"] == 2
    assert broker.drain("org.1.fail", 2) == ["yesterday", "action"]

    chosen = ("--older-than", "999d", "--newer-than", "1001d", "--retried-more-than", 2)
    assert broker.retries("release", "--parked", *chosen, "--apply")["moved"] == 1
    assert broker.drain("wrk.1.email.supporter", 1) == ["2023"]
    assert broker.drain("org.1.parked", 1) == ["stamped 2021"]


def test_park_takes_only_those_retried_more_than_n_times(broker):
    broker.org(1)
    broker.delay(1, 50)
    broker.put("cus.1.deliver", "three times")
    for _ in range(2):
        broker.channel.basic_reject(broker.get("cus.1.deliver")[0].delivery_tag, requeue=False)
    broker.expect("cus.1.deliver", 1)
    broker.delay(1, 600_000)
    broker.reject("cus.1.deliver")
    broker.plant("cus.1.deliver", "twice", retries=2)

    broker.retries("park", "--retried-more-than", 2, "--apply")

    assert broker.drain("org.1.parked", 1) == ["three times"]
    assert broker.drain("org.1.fail", 1) == ["twice"]


class Typed(pika.BasicProperties):
    """With header types that pika would not write."""

    FIELDS = (b"\1bb\x07", b"\1ss\0\x07", b"\1ff" + struct.pack(">f", 1.5), b"\1SS\0\0\0\1\xff")

    def encode(self):
        table = b"".join(self.FIELDS)
        return [b"\xa0\0\x0atext/plain", struct.pack(">I", len(table)), table]


def test_body_and_properties_survive_parking_and_release(broker, monkeypatch):
    class Kept(pika.BasicProperties):
        def decode(self, encoded, offset=0):
            self.wire = encoded
            return super().decode(encoded, offset)

    given = {"content_type": "application/json", "content_encoding": "gzip", "priority": 3, "type": "t"}
    given |= {"correlation_id": "c", "reply_to": "r", "message_id": "m", "timestamp": 1_700_000_000}
    given |= {"user_id": "sandbox", "app_id": "proca"}
    broker.org(1)
    broker.fail("cus.1.deliver", b"\xff\0" * 200_000, headers={"é": {"list": [1, None, True]}}, **given)
    broker.channel.basic_publish("org.1.fail", "cus.1.deliver", b"", Typed())

    broker.retries("park", "--org", 1, "--apply")
    for age in (("--older-than", "7d"), ()):
        broker.retries("release", "--parked", *age, "--apply")

    monkeypatch.setitem(pika.spec.props, 60, Kept)
    method, properties, body = broker.get("cus.1.deliver")
    assert (method.exchange, method.routing_key, body) == (
        "org.1.retry",
        "cus.1.deliver",
        b"\xff\0" * 200_000,
    )
    assert {key: getattr(properties, key) for key in given} == given
    assert (properties.delivery_mode, properties.headers["é"]) == (2, {"list": [1, None, True]})
    assert properties.headers.keys() - {"x-delivery-count"} == {"é", "x-orgpipes-first-failure"}
    wire = broker.get("cus.1.deliver")[1].wire
    assert [field in wire for field in Typed.FIELDS] == [True] * 4


class Nested(pika.BasicProperties):
    def encode(self):
        table = struct.pack(">I", 0)
        for _ in range(40):
            table = struct.pack(">I", len(table) + 3) + b"\1nF" + table
        return [b"\x21\0", table, b"\x010"]  # and an expiration of 0


def test_a_message_with_headers_too_deep_for_pika_is_moved_all_the_same(broker):
    broker.org(1)
    broker.channel.basic_publish("", "cus.1.deliver", "a", Nested())
    broker.expect("org.1.fail", 1)

    assert broker.retries("release", "--apply")["groups"][0]["cause"] == "expired"

    with AmqpConnection(broker.config().amqp) as connection:  # pika alone would discard it
        ((message,),) = connection.batches("cus.1.deliver", 1)
    assert message.properties.raw.count(b"\1nF") == 40
    assert b"death" not in message.properties.raw


def test_a_released_message_has_no_count_and_keeps_its_first_key_and_age(broker):
    broker.org(1)
    broker.plant("cus.1.deliver", "a", retries=7, days=30)

    for _ in range(2):
        broker.retries("release", "--older-than", "7d", "--apply")
        method, properties, _ = broker.get("cus.1.deliver")
        assert [key for key in properties.headers if "death" in key] == []
        assert properties.headers["x-orgpipes-routing-key"] == "petition.delta"
        broker.channel.basic_reject(method.delivery_tag, requeue=False)
        broker.expect("org.1.fail", 1)

        (shown,) = broker.retries("show", "--older-than", "29d")["messages"]
        assert (shown["retries"], shown["published_key"]) == (1, "petition.delta")


def test_a_message_whose_headers_outgrew_the_frame_stays_and_the_rest_move_once(site, broker):
    broker.org(1)
    broker.fail("cus.1.deliver", "before")
    broker.fail("cus.1.deliver", "large", headers={"h": "x" * 130_900})
    broker.fail("cus.1.deliver", "behind")

    assert broker.retries("park", "--org", 1)["stayed"] == 1
    moved = [broker.retries("park", "--org", 1, "--apply", code=1)["moved"] for _ in range(2)]
    said = broker.orgpipes("retries", "release", "--apply", code=1).stdout

    assert moved == [2, 0]
    assert "Headers too large: they stay put. With RabbitMQ's x-death" in said
    assert [site.depth(queue) for queue in ("cus.1.deliver", "org.1.fail", "org.1.parked")] == [0, 1, 2]
    assert broker.retries("save", "file", "--org", 1, "--everything", "--apply")["moved"] == 3
    assert broker.orgpipes("retries", "restore", "file", "--apply", code=1).stdout.splitlines()[:2] == [
        "Org 1: parked 2 messages.",
        "Cannot park 1 message (headers too large): line 1.",
    ]
    assert broker.drain("org.1.parked", 2) == ["before", "behind"]


def test_no_message_over_which_the_broker_closes_the_channel_costs_or_doubles_another(site, broker):
    broker.catch_unrouted()
    broker.org(1)
    for key, body in (("a.ok", "1"), ("a.denied", "2"), ("a.ok", "x" * 5000), ("a.ok", "4")):
        broker.publish("org.1.confirm.action", key, body)
    broker.org(1, "cus.N.deliver")
    broker.channel.queue_bind("cus.1.deliver", "org.1.confirm.action", "#")
    broker.log_in_as("management")
    rights = {"exchange": "org.1.confirm.action", "write": "ok$", "read": ".*"}
    site.api.put(f"topic-permissions/{site.vhost}/{site.vhost}-on-call", json=rights).raise_for_status()

    def limit_size(size):
        setting = f"max_message_size, {size}"
        site.servers.rabbitmq.rabbitmqctl(
            "eval", f"application:set_env(rabbit, {setting}), persistent_term:put({setting})."
        )

    limit_size(4096)
    try:
        groups = broker.retries("release", "--unrouted", "--apply", code=1)["groups"]
    finally:
        limit_size(2**24)

    stayed = {group["stays"]: group["messages"] for group in groups}
    assert stayed == {"": 2, "body too large": 1, "no permission for its routing key": 1}
    assert broker.drain("cus.1.deliver", 2) == ["1", "4"]
    assert broker.drain("orgpipes.unrouted", 2) == ["2", "x" * 5000]


def test_messages_that_cannot_return_stay_put_and_are_reported(site, broker):
    broker.policy(r"^wrk\.1\.webhook$", {"max-length": 1, "overflow": "reject-publish"})
    broker.org(1, "cus.N.deliver", "wrk.N.sqs", "wrk.N.webhook")
    broker.org(2)
    broker.fail("wrk.1.sqs", "queue gone")
    broker.channel.queue_delete("wrk.1.sqs")
    # The copy would satisfy `mandatory`.
    copied = pika.BasicProperties(headers={"CC": ["cus.1.deliver"]})
    broker.channel.basic_publish("org.1.fail", "wrk.1.gone", "gone, with CC", copied)
    broker.channel.basic_publish("org.1.fail", "cus.2.deliver", "another org's")
    broker.plant("wrk.1.webhook", "queue full")
    with pytest.raises(pika.exceptions.NackError):
        broker.put("wrk.1.webhook", *["filling"] * 100)
    broker.fail("cus.1.deliver", "fine")
    broker.fail("cus.2.deliver", "exchange gone")
    broker.channel.exchange_delete("org.2.retry")

    result = broker.retries("release", "--apply", code=1)

    assert (result["moved"], result["stayed"]) == (1, 5)
    assert {(group["origin"], group["stays"]) for group in result["groups"]} == {
        ("cus.1.deliver", ""),
        ("cus.2.deliver", "no queue to return to"),
        ("wrk.1.gone", "no queue to return to"),
        ("wrk.1.sqs", "no queue to return to"),
        ("wrk.1.webhook", "the queue refused it"),
    }
    assert broker.drain("org.1.fail", 4) == ["queue gone", "gone, with CC", "another org's", "queue full"]
    assert broker.drain("org.2.fail", 1) == ["exchange gone"]
    assert broker.drain("cus.1.deliver", 1) == ["fine"]


def test_another_users_message_moves_only_for_an_impersonator(broker):
    broker.org(1)
    broker.fail("cus.1.deliver", "signed", user_id="sandbox")
    broker.fail("cus.1.deliver", "plain")

    broker.log_in_as("management")
    assert "impersonator tag" in broker.orgpipes("retries", "release", "--apply", code=1).stdout
    assert broker.drain("cus.1.deliver", 1) == ["plain"]

    broker.log_in_as("management,impersonator")
    broker.retries("release", "--apply")
    assert broker.get("cus.1.deliver")[1].user_id == "sandbox"


def test_nothing_is_parked_where_it_would_expire(site, broker):
    broker.org(1)
    broker.channel.basic_publish(
        "org.1.fail", "cus.1.deliver", "a", pika.BasicProperties(expiration="600000")
    )
    broker.policy("parked", {"expires": 600_000}, name="hosted")

    refusal = broker.refusal("retries", "park", "--org", 1, "--apply")
    assert "org.1.parked would discard parked messages: it gets expires from its policy" in refusal

    site.api.delete(f"policies/{site.vhost}/hosted").raise_for_status()
    broker.retries("park", "--org", 1, "--apply")
    _, properties, body = broker.get("org.1.parked")
    assert (body, properties.expiration) == (b"a", None)


def test_a_message_that_was_parked_in_the_management_page_returns_to_the_queue_it_failed_in(broker):
    """The page's shovel publishes it through the default exchange, with the queue's name as its key."""
    broker.org(1)
    broker.fail("cus.1.deliver", "a")
    broker.channel.queue_declare("org.1.parked", durable=True)
    method, properties, body = broker.get("org.1.fail")
    broker.channel.basic_publish("", "org.1.parked", body, properties)
    broker.channel.basic_ack(method.delivery_tag)

    broker.retries("release", "--parked", "--queue", "cus.1.deliver", "--apply")

    assert broker.drain("cus.1.deliver", 1) == ["a"]


def test_mail_to_targets_is_shown_parked_and_released_through_its_own_loop(broker):
    broker.org(1)
    broker.mail_to_targets(1)
    broker.put("wrk.1.mtt", "mail")
    broker.channel.basic_reject(broker.get("wrk.1.mtt")[0].delivery_tag, requeue=False)
    broker.expect("org.1.mtt.fail", 1)

    assert [(m["queue"], m["retries"]) for m in broker.retries("show")["messages"]] == [("org.1.mtt.fail", 1)]
    broker.retries("park", "--org", 1, "--apply")
    broker.retries("release", "--parked", "--apply")

    method, _, body = broker.get("wrk.1.mtt")
    assert (method.exchange, body) == ("org.1.mtt.retry", b"mail")
