"""The ways to lose a message that orgpipes could cause or catch, on a real broker with no watcher.

Each case is one org, and all are built together. An org's work queue holds three messages that nobody has
rejected, and three more are rejected once, just after the case's mistake is made.
"""

import json
import logging
import re
import socket
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import pika
import pytest

from tests.support.proca import DELIVER, declare
from tests.support.site import eventually
from tests.topology.support import build, put_policy

DELAY_SECONDS = 2
REJECTED, FRESH = ("old1", "old2", "old3"), ("new1", "new2", "new3")
UNROUTED = "orgpipes.unrouted"


@dataclass(frozen=True)
class Case:
    name: str
    mistake: Callable = lambda org: None  # made after the deploy
    ends: dict | None = None  # how many of the six are in each place; what is not listed is lost
    finding: str | None = None
    cause: str | None = None  # of those in org.N.dead
    before_deploy: Callable = lambda org: None
    consumer: Callable = lambda org: None  # runs once the rejected ones are back
    expiration: str | None = None  # of the three that nobody rejects
    breaks_the_loop: bool = False  # which the next deploy must repair


class Org:
    def __init__(self, site, channel, id):
        self.site, self.channel, self.id = site, channel, id
        self.work, self.fail, self.retry = f"cus.{id}.deliver", f"org.{id}.fail", f"org.{id}.retry"
        self.places = {"work": self.work, "fail": self.fail, "dead": f"org.{id}.dead"}

    def policy(self, definition, queue=None, kind="policies"):
        queue = queue or self.work
        put_policy(self.site, f"theirs-{queue}", f"^{re.escape(queue)}$", 0, definition, kind=kind)

    def publish(self, bodies, expiration=None, stage="deliver"):
        properties = pika.BasicProperties(delivery_mode=2, expiration=expiration)
        for body in bodies:
            self.channel.basic_publish(f"org.{self.id}.{stage}", "petition.delta", body, properties)

    def take(self, number):
        """Return the tags of that many messages, left unacked."""
        return [eventually(lambda: self.channel.basic_get(self.work)[0]).delivery_tag for _ in range(number)]

    def reject(self, tags):
        for tag in tags:
            self.channel.basic_reject(tag, requeue=False)

    def requeue_until_empty(self):
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            if method := self.channel.basic_get(self.work)[0]:
                self.channel.basic_nack(method.delivery_tag, requeue=True)
            elif self.site.depth(self.places["dead"]) == 6:  # or one is still on its way back
                return

    def crash_until_empty(self):
        url = self.site.env["AMQP_URL"] + "?heartbeat=0&stack_timeout=60"
        for _ in range(21):
            eventually(lambda: self.site.depth(self.work) == 6)
            connection = pika.BlockingConnection(pika.URLParameters(url))
            channel = connection.channel()
            assert all(channel.basic_get(self.work)[0] for _ in range(6))
            connection._impl._transport._sock.shutdown(socket.SHUT_RDWR)  # with no goodbye


def policy(**definition):
    return lambda org: org.policy({key.replace("_", "-"): value for key, value in definition.items()})


def unbind_dead_queue_under_a_ttl(org):
    org.channel.exchange_unbind(org.places["dead"], org.fail)
    org.policy({"message-ttl": 100})


def refuse_when_full_in_both_queues(org):
    """As a catch-all policy does. With no delay, the fail queue must not be left to it."""
    REFUSES_WHEN_FULL(org)
    org.policy({"max-length": 1, "overflow": "reject-publish"}, org.fail)


REFUSES_WHEN_FULL = policy(max_length=3, overflow="reject-publish")
FOR_BOTH_TYPES = (
    Case("nothing wrong", ends={"work": 6}),
    Case("max-length", policy(max_length=2), {"work": 2, "dead": 4}, "dead-letters", "maxlen"),
    Case("message-ttl", policy(message_ttl=100), {"dead": 6}, "dead-letters", "expired"),
    Case(
        "expiration", ends={"work": 3, "dead": 3}, finding="dead-letters", cause="expired", expiration="100"
    ),
)
FOR_CLASSIC = (
    Case("max-length-bytes", policy(max_length_bytes=8), {"work": 2, "dead": 4}, "dead-letters", "maxlen"),
    Case(
        "message-ttl, set before the deploy",
        before_deploy=policy(message_ttl=6000),
        ends={"dead": 6},
        finding="dead-letters",
        cause="expired",
    ),
    Case(
        "an operator policy on the work queue",
        lambda org: org.policy({"max-length": 2}, kind="operator-policies"),
        {"work": 2, "dead": 4},
        "dead-letters",
        "maxlen",
    ),
    Case(
        "an operator policy on the fail queue",
        lambda org: org.policy({"max-length": 1}, org.fail, "operator-policies"),
        {"work": 6},
        "operator-policy",
    ),
    Case(
        "reject-publish-dlx",
        policy(max_length=3, overflow="reject-publish-dlx"),
        {"work": 3, "dead": 3},
        "dead-letters",
        "maxlen",
    ),
    Case(
        "reject-publish, set before the deploy",
        before_deploy=refuse_when_full_in_both_queues,
        ends={"work": 3, "fail": 3},
        finding="retry-withheld",
    ),
    Case("reject-publish, set after it", REFUSES_WHEN_FULL, {"work": 3}, "retry-withheld"),
    Case("expires", policy(expires=3_600_000), {"work": 6}, "queue-expires"),
    Case(
        "the retry binding is gone",
        lambda org: org.channel.queue_unbind(org.work, org.retry, org.work),
        {"work": 3, "unrouted": 3},
        "missing-object",
        breaks_the_loop=True,
    ),
    Case(
        "the fail queue's binding is gone",
        lambda org: org.channel.queue_unbind(org.fail, org.fail, ""),
        {"work": 3},
        "rejections-dropped",
        breaks_the_loop=True,
    ),
    Case(
        "the fail exchange is gone",
        lambda org: org.channel.exchange_delete(org.fail),
        {"work": 3},
        "rejections-dropped",
        breaks_the_loop=True,
    ),
    Case(
        "the retry exchange is gone",
        lambda org: org.channel.exchange_delete(org.retry),
        {"work": 3},
        "missing-object",
        breaks_the_loop=True,
    ),
    Case("the binding of org.N.dead is gone", unbind_dead_queue_under_a_ttl, {}, "missing-object"),
)
OVER_THE_LIMIT = {"ends": {"dead": 6}, "finding": "dead-letters", "cause": "delivery_limit"}
FOR_QUORUM = (
    Case("delivery-limit", policy(delivery_limit=2), consumer=Org.requeue_until_empty, **OVER_THE_LIMIT),
    Case("reject-publish", REFUSES_WHEN_FULL, {"work": 6}),
    Case(
        "at-least-once dead-lettering",
        policy(message_ttl=100, overflow="reject-publish", dead_letter_strategy="at-least-once"),
        {"dead": 6},
        "dead-letters",
        "expired",
    ),
)
FOR_THE_DEFAULT_LIMIT = (  # which came with RabbitMQ 4
    Case("a consumer that requeues", consumer=Org.requeue_until_empty, **OVER_THE_LIMIT),
    Case("a consumer that crashes", consumer=Org.crash_until_empty, **OVER_THE_LIMIT),
)


def cases_for(queue_type, version):
    if queue_type == "classic":
        return FOR_BOTH_TYPES + FOR_CLASSIC
    return FOR_BOTH_TYPES + FOR_QUORUM + (() if version.startswith("3.") else FOR_THE_DEFAULT_LIMIT)


def wait_for_the_delay(site, orgs):
    time.sleep(DELAY_SECONDS + 0.5)
    eventually(lambda: not any(site.depth(org.fail) for org in orgs))


def wait_for_depths(site, depths):
    def have_arrived():
        assert {queue: site.depth(queue) for queue in depths} == depths
        return True

    eventually(have_arrived, timeout=60)


def drain(channel, queue):
    """Return the routing key, the body and the last cause of death of each message."""
    messages = []
    while (got := channel.basic_get(queue, auto_ack=True))[0]:
        method, properties, body = got
        deaths = (properties.headers or {}).get("x-death", [{}])
        messages.append((method.routing_key, body.decode(), deaths[0].get("reason")))
    return messages


def findings(site):
    report = json.loads(site.orgpipes("verify", "--format", "json", check=False).stdout)
    return [(finding["code"], finding["org"], finding["fact"]) for finding in report["findings"]]


def is_reported(case, org, found):
    return any(code == case.finding and (id == org.id or org.fail in fact) for code, id, fact in found)


def make_the_mistakes(site, orgs):
    for org, case in orgs.items():
        org.publish(REJECTED)
        tags = org.take(len(REJECTED))
        case.mistake(org)
        org.publish(FRESH, case.expiration)
        org.reject(tags)
    with_a_delay = [org for org, case in orgs.items() if "fail" not in case.ends]
    wait_for_the_delay(site, with_a_delay)
    for org, case in orgs.items():
        case.consumer(org)
    wait_for_the_delay(site, with_a_delay)
    for org, case in orgs.items():
        wait_for_depths(site, {queue: case.ends.get(place, 0) for place, queue in org.places.items()})


def check_the_findings(site, orgs):
    found = findings(site)
    unreported = [
        case.name for org, case in orgs.items() if case.finding and not is_reported(case, org, found)
    ]
    assert unreported == [], found
    return True


def check_where_they_ended(channel, orgs):
    unrouted, ends, doubles, causes = drain(channel, UNROUTED), {}, {}, {}
    for org, case in orgs.items():
        held = {place: drain(channel, queue) for place, queue in org.places.items()}
        held["unrouted"] = [message for message in unrouted if message[0] == org.work]
        ends[case.name] = {place: len(messages) for place, messages in held.items() if messages}
        bodies = Counter(body for messages in held.values() for _, body, _ in messages)
        doubles |= {(case.name, body): number for body, number in bodies.items() if number > 1}
        causes[case.name] = {(origin == org.work, cause) for origin, _, cause in held["dead"]}

    assert ends == {case.name: case.ends for case in orgs.values()}
    assert doubles == {}
    assert causes == {case.name: {(True, case.cause)} if case.cause else set() for case in orgs.values()}


def check_catch_all_policies(site, org):
    """Such a policy also matches the queues that keep messages, and must take nothing from them."""
    parked = f"org.{org.id}.parked"
    org.channel.queue_declare(parked, durable=True)
    for definition, priority, left in (({"max-length": 2}, 0, 2), ({"message-ttl": 100}, 50, 0)):
        put_policy(site, "catch-all", ".*", priority, definition)
        org.publish(REJECTED + FRESH)
        org.publish(FRESH, stage="confirm.action")
        for body in FRESH:
            org.channel.basic_publish("", parked, body)
        wait_for_the_delay(site, [org])

        depths = {org.work: left, org.places["dead"]: 6 - left, parked: 3, UNROUTED: 3}
        wait_for_depths(site, depths)
        assert {queue: len(drain(org.channel, queue)) for queue in depths} == depths, definition
    site.api.delete(f"policies/{site.vhost}/catch-all").raise_for_status()


def check_the_repairs(site, orgs):
    site.orgpipes("deploy")
    for org in orgs:
        org.publish(REJECTED)
        org.reject(org.take(3))
    wait_for_the_delay(site, orgs)
    eventually(lambda: [site.depth(org.work) for org in orgs] == [3, 3, 3, 3])


@pytest.mark.parametrize("queue_type", ["classic", "quorum"])
def test_each_way_out_of_a_queue_ends_as_the_manual_says(site, queue_type, caplog):
    caplog.set_level(logging.CRITICAL, "pika")
    site.api.put(f"vhosts/{site.vhost}", json={"default_queue_type": queue_type}).raise_for_status()
    site.configure(retryDelaySeconds=DELAY_SECONDS, retryPolicy={"shadow": ["max-length", "overflow"]})
    channel, cases = site.channel(), cases_for(queue_type, site.servers.rabbitmq.version())
    orgs = {Org(site, channel, id): case for id, case in enumerate(cases, start=1)}
    for org, case in orgs.items():
        site.add_org(org.id, custom_action_deliver=True)
        declare(channel, org.id, DELIVER)
        case.before_deploy(org)
    build(site)

    make_the_mistakes(site, orgs)

    eventually(lambda: check_the_findings(site, orgs), timeout=60)  # counts come from statistics, which lag
    check_where_they_ended(channel, orgs)
    check_catch_all_policies(site, next(iter(orgs)))
    if queue_type == "classic":
        check_the_repairs(site, [org for org, case in orgs.items() if case.breaks_the_loop])
