"""The component in someone else's program."""

import json
from pathlib import Path

from components.republisher import Republisher
from orgpipes.config.republisher import RepublisherSettings
from tests.google_cloud.declared import FULL, declare, key, record

EUROPE = RepublisherSettings(**FULL)
AMERICA = RepublisherSettings(**FULL | {"project": "us-project", "region": "us-east1"})
RELEASED_BLOCK = {
    "project": "released-project",
    "region": "europe-west1",
    "image": "europe-west1-docker.pkg.dev/released-project/republisher/job:1",
    "requestTopics": [{"name": "event-pers.push.request-publisher.tx.default", "create": True}],
    "errorsTopic": {"create": True},
    "operators": ["group:oncall@example.org"],
    "notificationChannels": ["projects/released-project/notificationChannels/42"],
}


def test_two_republishers_share_no_urn_and_register_their_outputs():
    def program():
        Republisher("republisher", EUROPE)
        return Republisher("us", AMERICA, prefix="us/")

    recorded = record(program)  # which fails on a URN that it has seen before
    children = [name for name, child in recorded.declared.items() if child.parent.endswith("::us")]
    assert len(children) == len(recorded.declared) / 2 == 46
    assert all(name.split(" ", 1)[1].startswith("us/") for name in children)
    assert recorded.declared["Topic us/push.bulk.eu"].inputs == {
        "project": "us-project",
        "name": "push.bulk.eu",
    }
    assert recorded.outputs["Republisher us"]["ledger"] == "gs://us-project-republisher-ledger/ledger"
    assert recorded.outputs["Republisher republisher"]["inputTopic"] == "event-pers.republisher"


def test_without_a_prefix_the_components_name_does_not_change_its_childrens():
    assert record(lambda: Republisher("eu", EUROPE)).declared.keys() == declare(FULL).keys()


def test_the_released_config_declares_the_released_urns_and_inputs():
    state = json.loads((Path(__file__).parents[1] / "released/8e30fc9/state.json").read_text())
    released = {key(each["urn"]): each for each in state["deployment"]["resources"] if "$gcp:" in each["urn"]}
    declared = declare(RELEASED_BLOCK)
    assert declared.keys() - released.keys() == {
        f"SubscriptionIAMMember job as viewer on event-pers.{name}"
        for name in ("republisher", "republisher.dead-letter.retained", "errors.retained")
    } | {
        "TopicIAMMember job as viewer on event-pers.errors",
        "TopicIAMMember job as viewer on event-pers.push.request-publisher.tx.default",
        "Service storage",
        "Bucket released-project-republisher-ledger",
        "BucketIAMMember job on released-project-republisher-ledger",
    }
    (container,) = declared["Job job"].inputs["template"]["template"]["containers"]
    container["envs"].remove(
        {"name": "REPUBLISHER_LEDGER", "value": "gs://released-project-republisher-ledger/ledger"}
    )
    # Naming the field now confirms it, so it is no longer given by default.
    (container,) = released["Job job"]["inputs"]["template"]["template"]["containers"]
    container["envs"].remove({"name": "REPUBLISHER_FAILURES_FIELD", "value": "failures"})
    for name in released:
        # The mocks make up the accounts' addresses.
        text = json.dumps(declared[name].inputs).replace(
            "job@example.org", released["Account job"]["outputs"]["email"]
        )
        text = text.replace("agent@example.org", released["ServiceIdentity pubsub-agent"]["outputs"]["email"])
        assert json.loads(text) == released[name]["inputs"]
