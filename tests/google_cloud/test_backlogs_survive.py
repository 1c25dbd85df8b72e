"""No change of config and no destroy drops a backlog, with no preview and with `protect` off."""

import re

import pytest

CREATED = {
    "requestTopics": [{"name": "push", "create": True}],
    "errorsTopic": {"name": "errors", "create": True},
    "ledger": "sent",
}
SUBSCRIPTIONS = {
    "event-pers.republisher": "event-pers.republisher",
    "event-pers.republisher.dead-letter.retained": "event-pers.republisher.dead-letter",
    "errors.retained": "errors",
    "push.retained": "push",
}
EVERYTHING = [
    *(f"topics/{name}" for name in SUBSCRIPTIONS.values()),
    *(f"subscriptions/{name}" for name in SUBSCRIPTIONS),
    "repositories/republisher",
    "buckets/sent",
]


@pytest.fixture
def deployed(stack, cloud):
    stack.configure(protect=False, republisher=cloud.block | CREATED | {"image": "example.org/job:1"})
    stack.up()
    for topic in SUBSCRIPTIONS.values():
        cloud.publish(topic, f"waiting in {topic}")
    return stack


def assert_nothing_lost(cloud):
    assert SUBSCRIPTIONS.items() <= cloud.subscriptions().items()
    for subscription, topic in SUBSCRIPTIONS.items():
        assert cloud.take(subscription) == [(f"waiting in {topic}", {})]


def test_referencing_a_created_topic_renaming_and_moving_to_another_project(deployed, cloud):
    renamed = {"inputTopic": "replay", "requestTopics": ["push"], "errorsTopic": "errors"}
    deployed.configure(republisher=cloud.block | renamed)
    deployed.up()
    assert cloud.subscriptions()["replay"] == "replay"
    cloud.publish("replay", "after the rename")

    # Another project replaces each resource under the same URN.
    deployed.configure(republisher=cloud.block | renamed | CREATED | {"project": f"{cloud.project}-2"})
    assert "replaced" in deployed.up().stdout

    assert_nothing_lost(cloud)
    assert cloud.take("replay") == [("after the rename", {})]


def test_a_destroy_then_adopting_what_it_left_then_removing_the_block(deployed, cloud):
    deployed.pulumi("destroy", "--yes", "--skip-preview")

    deployed.configure(republisher=cloud.block | CREATED | {"adopt": EVERYTHING})
    assert "10 imported" in deployed.up().stdout
    deployed.configure(republisher=cloud.block | CREATED)
    labelling = deployed.up().stdout  # the official plugin, too, adds its label only now
    assert "~ 10 updated" in labelling and "replace" not in labelling

    deployed.configure(republisher=None)
    deployed.up()
    assert not [resource for resource in deployed.state() if resource["type"].startswith("gcp:")]
    assert_nothing_lost(cloud)


def test_a_subscription_whose_topic_was_deleted_by_hand_is_not_replaced_away(deployed, cloud):
    cloud.call("DELETE", "topics/push")
    refreshed = deployed.up("--refresh", check=False)
    assert "Subscription already exists" in refreshed.stdout
    assert cloud.take("push.retained") == [("waiting in push", {})]


def test_adopting_a_subscription_that_would_need_replacing_fails_and_keeps_it(stack, cloud):
    cloud.create("event-pers.republisher", "event-pers.republisher", enableMessageOrdering=True)
    cloud.publish("event-pers.republisher", "theirs")
    adopt = ["topics/event-pers.republisher", "subscriptions/event-pers.republisher"]
    stack.configure(republisher=cloud.block | CREATED | {"adopt": adopt})
    assert re.search("may not be replaced|inputs to import do not match", stack.up(check=False).stdout)

    # Newer engines advise dropping the import, which lets the replacement go ahead.
    stack.configure(republisher=cloud.block | CREATED)
    assert "Subscription already exists" in stack.up(check=False).stdout
    assert cloud.take("event-pers.republisher") == [("theirs", {})]
