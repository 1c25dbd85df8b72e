"""The offline plugin keeps the official one's hazards; without them the other tests would prove nothing."""

import pytest

from orgpipes.errors import Refusal
from orgpipes.sandbox.plugins.gcp import JOB, SUBSCRIPTION, TOPIC, TOPIC_GRANT, Gcp


@pytest.fixture
def plugin(emulator, monkeypatch):
    monkeypatch.setenv("PUBSUB_EMULATOR_HOST", emulator)
    plugin = Gcp()
    plugin.configure({})
    return plugin


def test_it_says_what_it_only_records(plugin, capsys):
    plugin.configure({})
    assert "The job, the grants and the rest are only recorded" in capsys.readouterr().err


def test_deleting_a_subscription_drops_its_backlog(plugin, cloud):
    plugin.create(TOPIC, {"project": cloud.project, "name": "a%41+b"})
    inputs = {"project": cloud.project, "name": "kept", "topic": f"projects/{cloud.project}/topics/a%41+b"}
    id, outputs = plugin.create(SUBSCRIPTION, inputs)
    cloud.publish("a%2541+b", "waiting")
    plugin.delete(SUBSCRIPTION, id, outputs)
    assert plugin.read(SUBSCRIPTION, id, inputs, outputs) is None
    plugin.create(SUBSCRIPTION, inputs)
    assert cloud.take("kept") == []


def test_an_update_reaches_the_emulator_and_keeps_the_backlog(plugin, cloud):
    cloud.create("topic", "kept")
    cloud.publish("topic", "waiting")
    id = f"projects/{cloud.project}/subscriptions/kept"
    inputs, outputs = plugin.read(SUBSCRIPTION, id, {}, {})
    plugin.update(SUBSCRIPTION, id, outputs, inputs | {"ackDeadlineSeconds": 45})
    assert cloud.call("GET", "subscriptions/kept")["ackDeadlineSeconds"] == 45
    assert cloud.take("kept") == [("waiting", {})]


def test_what_cannot_change_in_place_is_replaced_by_deleting_first(plugin):
    paths = ["project", "name", "topic", "filter", "enableMessageOrdering", "retryPolicy.minimumBackoff"]
    assert [plugin.replaces(SUBSCRIPTION, path) for path in paths] == [True] * 5 + [False]
    assert plugin.deletes_first(SUBSCRIPTION, {})


def test_it_neither_creates_what_exists_nor_grants_on_what_does_not(plugin, cloud):
    cloud.create("theirs", "theirs")
    with pytest.raises(Refusal, match=r"409.*already exists"):
        plugin.create(TOPIC, {"project": cloud.project, "name": "theirs"})
    grant = {
        "project": cloud.project,
        "topic": "absent",
        "role": "roles/pubsub.publisher",
        "member": "user:a",
    }
    with pytest.raises(Refusal, match=r"404.*topics/absent"):
        plugin.create(TOPIC_GRANT, grant)


def test_a_job_is_protected_from_deletion_unless_it_says_otherwise(plugin):
    with pytest.raises(Refusal, match="deletionProtection"):
        plugin.delete(JOB, "job", plugin.check(JOB, "job", {}, {"name": "job"}))


@pytest.mark.parametrize(
    ("host", "message"),
    [
        ("", "PUBSUB_EMULATOR_HOST is not set"),
        ("pubsub.invalid:443", "talks only to this machine"),
        ("127.0.0.1:80@pubsub.invalid", "talks only to this machine"),
    ],
)
def test_it_talks_only_to_a_local_emulator(monkeypatch, host, message):
    monkeypatch.setenv("PUBSUB_EMULATOR_HOST", host)
    with pytest.raises(Refusal, match=message):
        Gcp().configure({})  # connects to nothing
