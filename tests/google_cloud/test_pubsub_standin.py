"""The same tests run on the stand-in and, where it is installed, on Google's emulator."""

import uuid

import grpc
import httpx
import pytest
from google.api_core import exceptions
from google.pubsub_v1 import PublisherClient, SubscriberClient
from google.pubsub_v1.services.publisher.transports import PublisherGrpcTransport
from google.pubsub_v1.services.subscriber.transports import SubscriberGrpcTransport

from orgpipes.errors import Refusal
from orgpipes.sandbox import pubsub
from orgpipes.sandbox.processes import Processes

pytestmark = pytest.mark.filterwarnings("ignore:The return_immediately flag")


@pytest.fixture(scope="module", params=["stand-in", "emulator"] if pubsub.find() else ["stand-in"])
def host(request, emulator):
    if request.param == "stand-in" and pubsub.find():
        with Processes.create() as processes:
            yield pubsub.start(processes, None)
    else:
        yield emulator


class Client:
    """Google's own client, in a project of its own."""

    def __init__(self, channel):
        self.project = f"projects/p{uuid.uuid4().hex}"
        self.publisher = PublisherClient(transport=PublisherGrpcTransport(channel=channel))
        self.subscriber = SubscriberClient(transport=SubscriberGrpcTransport(channel=channel))

    def topic(self, name):
        return self.publisher.create_topic(name=f"{self.project}/topics/{name}").name

    def subscribe(self, name, topic, **options):
        request = {"name": f"{self.project}/subscriptions/{name}", "topic": topic, **options}
        return self.subscriber.create_subscription(request | {"ack_deadline_seconds": 600}).name

    def publish(self, topic, *bodies, **message):
        messages = [{"data": body, **message} for body in bodies]
        return list(self.publisher.publish(topic=topic, messages=messages).message_ids)

    def pull(self, subscription, count=10):
        request = {"subscription": subscription, "max_messages": count, "return_immediately": True}
        return list(self.subscriber.pull(request).received_messages)

    def ack(self, subscription, received):
        self.subscriber.acknowledge(subscription=subscription, ack_ids=[each.ack_id for each in received])

    def lease(self, subscription, received, seconds):
        ids = [each.ack_id for each in received]
        self.subscriber.modify_ack_deadline(
            subscription=subscription, ack_ids=ids, ack_deadline_seconds=seconds
        )


@pytest.fixture
def client(host):
    with grpc.insecure_channel(host) as channel:
        yield Client(channel)


def bodies(received):
    return [each.message.data for each in received]


def test_each_subscription_gets_what_was_published_after_it_was_made(client):
    topic = client.topic("topic")
    first = client.subscribe("first", topic)
    client.publish(topic, b"early")
    second = client.subscribe("second", topic)
    ids = client.publish(topic, b"\xff late", attributes={"mode": "tx"})
    assert sorted(bodies(client.pull(first))) == [b"early", b"\xff late"]
    (received,) = client.pull(second)
    assert ([received.message.message_id], received.message.attributes) == (ids, {"mode": "tx"})
    assert received.message.publish_time.year >= 2026
    assert received.delivery_attempt == 0


def test_a_message_comes_back_when_released_or_lapsed_and_not_when_leased_or_acked(client):
    topic = client.topic("topic")
    subscription = client.subscribe("subscription", topic)
    client.publish(topic, b"1", b"2", b"3", b"4")
    acked, released, lapsing = client.pull(subscription, 3)
    assert len(client.pull(subscription)) == 1
    client.ack(subscription, [acked])
    client.lease(subscription, [acked, released], 0)
    assert bodies(client.pull(subscription)) == bodies([released])
    client.lease(subscription, [lapsing], 1)
    waits = (client.subscriber.pull(subscription=subscription, max_messages=9) for _ in range(30))
    assert next(filter(None, (bodies(reply.received_messages) for reply in waits))) == bodies([lapsing])


def test_a_leased_message_holds_back_the_later_ones_of_its_ordering_key(client):
    topic = client.topic("topic")
    subscription = client.subscribe("subscription", topic, enable_message_ordering=True)
    client.publish(topic, b"a1", ordering_key="a")
    first = client.pull(subscription)
    client.publish(topic, b"a2", ordering_key="a")
    client.publish(topic, b"b1", ordering_key="b")
    assert bodies(client.pull(subscription)) == [b"b1"]
    client.ack(subscription, first)
    assert bodies(client.pull(subscription)) == [b"a2"]


def test_a_message_is_dead_lettered_after_its_last_attempt(client):
    topic, dead = client.topic("topic"), client.topic("dead")
    dead_letters = client.subscribe("dead", dead)
    policy = {"dead_letter_topic": dead, "max_delivery_attempts": 5}
    subscription = client.subscribe("subscription", topic, dead_letter_policy=policy)
    client.publish(topic, b"poison", attributes={"mode": "tx"})
    attempts = []
    while received := client.pull(subscription):
        attempts.append(received[0].delivery_attempt)
        client.lease(subscription, received, 0)
    assert attempts == [1, 2, 3, 4, 5]
    (letter,) = client.pull(dead_letters)
    assert (letter.message.data, letter.message.attributes["mode"]) == (b"poison", "tx")
    assert letter.message.attributes["CloudPubSubDeadLetterSourceDeliveryCount"] == "5"


def test_errors_have_the_same_status(client):
    topic = client.topic("topic")
    subscription = client.subscribe("subscription", topic)
    for error, attempt in [
        (exceptions.AlreadyExists, lambda: client.topic("topic")),
        (exceptions.AlreadyExists, lambda: client.subscribe("subscription", topic)),
        (exceptions.NotFound, lambda: client.subscribe("other", f"{topic}-absent")),
        (exceptions.NotFound, lambda: client.publish(f"{topic}-absent")),
        (exceptions.NotFound, lambda: client.pull(f"{subscription}-absent")),
        (exceptions.NotFound, lambda: client.ack(f"{subscription}-absent", [])),
        (exceptions.InvalidArgument, lambda: client.publish(topic)),
        (exceptions.InvalidArgument, lambda: client.ack(subscription, [])),
    ]:
        with pytest.raises(error):
            attempt()


def test_rest_and_grpc_share_one_port_and_a_deleted_topic_leaves_its_backlog(client, host):
    with httpx.Client(base_url=f"http://{host}/v1/{client.project}/", timeout=60, trust_env=False) as rest:
        topic = rest.put("topics/topic").json()["name"]
        subscription = client.subscribe("kept", topic)
        rest.post("topics/topic:publish", json={"messages": [{"data": "aGk="}]}).raise_for_status()
        change = {"subscription": {"ackDeadlineSeconds": 45}, "updateMask": "ackDeadlineSeconds"}
        rest.patch("subscriptions/kept", json=change).raise_for_status()
        rest.delete("topics/topic").raise_for_status()
        assert rest.get("topics/topic").json()["error"]["status"] == "NOT_FOUND"
        (listed,) = rest.get("subscriptions").json()["subscriptions"]
    assert (listed["topic"], listed["ackDeadlineSeconds"]) == ("_deleted-topic_", 45)
    assert bodies(client.pull(subscription)) == [b"hi"]


def test_without_java_the_stand_in_is_chosen_unless_the_emulator_was_asked_for(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("ORGPIPES_SANDBOX_PUBSUB", raising=False)
    assert "stand-in" in pubsub.describe(pubsub.find())
    for choice, message in ("emulator", "gcloud components install"), ("real", "Give emulator or stand-in"):
        monkeypatch.setenv("ORGPIPES_SANDBOX_PUBSUB", choice)
        with pytest.raises(Refusal, match=message):
            pubsub.find()
