"""Subscriptions with message ordering or exactly-once delivery."""

import json

import pytest

from tests.republisher.ordered import OrderedSubscription
from tests.republisher.strict import PADDING, Fault
from tests.republisher.world import INPUT, OUTPUT, results


def in_order(world):
    """The contacts as they were published."""
    published = world.layer.calls["Publish"]
    return [
        json.loads(m.data)["contactId"] for call in published if OUTPUT in call.topic for m in call.messages
    ]


def test_a_filtered_input_holds_back_later_ones_of_its_key_so_nothing_is_sent_twice(world):
    subscription = OrderedSubscription(world.layer)
    for number, key, mode in (0, "a", "tx"), (1, "a", "bulk"), (2, "a", "tx"), (3, "b", "tx"):
        subscription.put(results([number]), key, mode=mode)
    job = world.run("--where=mode=tx")
    assert (job.code, job.counts) == (1, {"republished": 2, "filtered": 1, "held_back": 1})
    assert (job.summary["ended_by"], job.summary["work_may_remain"]) == ("held_back", True)
    assert subscription.unacked() == [1, 2]

    assert world.run("--ignore-mode").summary["ended_by"] == "idle"
    assert (in_order(world), subscription.unacked()) in [([0, 3, 1, 2], []), ([3, 0, 1, 2], [])]


def test_a_dry_run_that_cannot_see_past_a_keys_first_batch_says_so(world):
    subscription = OrderedSubscription(world.layer)
    for number in range(25):
        subscription.put(results([number]), "a")
    job = world.run("--dry-run")
    assert (job.counts, job.summary["ended_by"]) == ({"previewed": 10}, "held_back")


@pytest.mark.parametrize(
    ("may_read", "flags", "counts", "ending"),
    [
        (True, [], {"republished": 1, "filtered": 1}, "idle"),
        (False, [], {"filtered": 1, "held_back": 1}, "held_back"),
        (False, ["--ignore-ordering"], {"republished": 1, "filtered": 1}, "idle"),
    ],
)
def test_keys_hold_nothing_back_on_a_subscription_that_is_known_to_have_no_ordering(
    world, may_read, flags, counts, ending
):
    def denied(*_):
        raise Fault("PERMISSION_DENIED")

    if not may_read:
        world.layer.hooks["GetSubscription"] = denied
    messages = [
        {"data": results([number]), "attributes": {"mode": mode}, "ordering_key": "a"}
        for number, mode in [(1, "bulk"), (2, "tx")]
    ]
    world.publisher.publish(topic=world.topic(INPUT), messages=messages)
    job = world.run("--where=mode=tx", *flags)
    assert (job.code, job.counts, job.summary["ended_by"]) == (int(ending != "idle"), counts, ending)
    assert world.contacts() == [2] * counts.get("republished", 0)


def test_acks_keep_the_order_of_their_key_whatever_each_input_needs(world):
    subscription = OrderedSubscription(world.layer, exactly_once=True)
    for start in 0, 10, 20:
        for body in results([]), results([start]), b"junk%d" % start, results([start]), results([start + 1]):
            subscription.put(body, "a")
    job = world.run("--repeats=discard")
    assert (job.code, job.counts) == (1, {"republished": 6, "no_work": 3, "discarded": 3, "malformed": 3})
    assert (subscription.out_of_order, subscription.unacked()) == ([], [])
    assert in_order(world) == [0, 1, 10, 11, 20, 21]


def test_one_expired_ack_releases_only_its_own_input(world):
    subscription = OrderedSubscription(world.layer, exactly_once=True)
    for number in range(5):
        subscription.put(results([number]))

    ack = world.layer.hooks["Acknowledge"]

    def expire_one_first(request, forward):
        world.layer.hooks["Acknowledge"] = ack
        subscription.expire(subscription.stored[2])
        return ack(request, forward)

    world.layer.hooks["Acknowledge"] = expire_one_first
    job = world.run(max_outstanding_messages=5)
    assert job.counts == {"republished": 4, "released": 1, "duplicate": 1}
    assert [line["message_id"] for line in job.events("input") if line["outcome"] == "released"] == ["2"]
    assert (in_order(world), subscription.unacked()) == ([0, 1, 2, 3, 4], [])


def test_only_the_acks_that_failed_for_a_passing_reason_are_tried_again(world):
    def fail_the_last(request, forward):
        if len(request.ack_ids) < 3:
            return forward()
        last = request.ack_ids.pop()
        forward()
        assert last.endswith(PADDING)
        raise Fault("INVALID_ARGUMENT", {last: "TRANSIENT_FAILURE_INVALID_ACK_ID"})

    world.put(*(results([number]) for number in range(3)))
    world.layer.hooks["Acknowledge"] = fail_the_last
    job = world.run("--max-inputs=3")
    assert (job.code, job.counts) == (0, {"republished": 3})
    assert [len(call.ack_ids) for call in world.layer.calls["Acknowledge"]] == [2, 1]


def test_an_ordering_key_gets_at_most_1_mb_a_second(world):
    """The layer counts a faster key as a violation, which fails the test."""
    world.put(results(range(160), text="x" * 10_000), ordering_key="a")
    assert world.run().code == 0
    assert in_order(world) == list(range(160))
