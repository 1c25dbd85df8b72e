"""Messages through what `pulumi up` declared."""

import time

from tests.support import proca
from tests.topology.support import changes, drain, publish, reject, take

EVERYTHING = dict.fromkeys(
    ("supporter_confirm", "custom_supporter_confirm", "custom_action_confirm", "custom_action_deliver"), True
)
FIRST = [
    route
    for route in proca.EVERY_ROUTE
    if route not in (("deliver", "wrk.N.webhook"), ("event", "wrk.N.sqs"))
]
SECOND = [("deliver", "wrk.N.webhook"), ("event", "wrk.N.sqs")]


def test_each_stage_reaches_exactly_its_queues_and_proca_can_declare_before_and_after(site):
    site.add_org(1, "one", email="ses", push="sqs", event="webhook", custom_event_deliver=True, **EVERYTHING)
    site.add_org(11, "eleven", push="webhook", event="sqs", action_schema_version=1)
    channel = site.channel()
    proca.declare(channel, 1, *FIRST)

    site.up()

    bindings = site.bindings()
    proca.declare(channel, 1, *FIRST)
    proca.declare(channel, 11, *SECOND)
    assert site.bindings() == bindings
    for org in (1, 11):
        for stage in ("confirm.supporter", "confirm.action", "deliver", "event"):
            publish(channel, f"org.{org}.{stage}", f"{org} {stage}")
    publish(channel, "org.11.event", "system", key="system.user_join")
    queues = [queue["name"] for queue in site.api.get(f"queues/{site.vhost}").json()]
    assert {queue: drain(channel, queue) for queue in queues} == {
        "org.1.dead": [],
        "org.11.dead": [],
        "wrk.1.email.supporter": [b"1 confirm.supporter", b"1 deliver"],
        "wrk.1.sqs": [b"1 deliver"],
        "wrk.1.webhook": [b"1 event"],
        "cus.1.confirm.supporter": [b"1 confirm.supporter"],
        "cus.1.confirm.action": [b"1 confirm.action"],
        "cus.1.deliver": [b"1 deliver", b"1 event"],
        "org.1.fail": [],
        "wrk.11.webhook": [b"11 deliver"],
        "wrk.11.sqs": [b"11 event", b"system"],
        "org.11.fail": [],
        "system.deliver": [b"system"],
        "orgpipes.unrouted": [b"11 confirm.supporter", b"11 confirm.action"],
    }
    site.up("--expect-no-changes")
    outputs = site.outputs()
    assert all(map(outputs.pop, ("lastDeploy", "vhostClaimedAs")))
    assert outputs == {
        "org.1": {
            "name": "one",
            "actionSchemaVersion": 2,
            "customQueues": ["cus.1.confirm.action", "cus.1.confirm.supporter", "cus.1.deliver"],
        },
        "org.11": {"name": "eleven", "actionSchemaVersion": 1},
    }


def test_a_rejected_message_returns_after_the_delay_only_to_its_queue_25_times(site):
    site.add_org(1, push="sqs", custom_action_deliver=True)
    site.add_org(2, custom_action_deliver=True)
    extra = [{"name": "wrk.1.email.confirm", "exchanges": ["confirm.action"]}]
    site.configure(retryDelaySeconds=600, orgs={"1": {"retryDelaySeconds": 1, "extraQueues": extra}})
    site.up()
    channel = site.channel()
    publish(channel, "org.1.deliver", "signature")
    publish(channel, "org.1.confirm.action", "extra")
    publish(channel, "org.2.deliver", "slow")
    assert drain(channel, "wrk.1.sqs") == [b"signature"]
    reject(channel, "cus.2.deliver")
    reject(channel, "wrk.1.email.confirm")

    tag, _ = take(channel, "cus.1.deliver")
    for _ in range(25):
        rejected = time.monotonic()
        channel.basic_reject(tag, requeue=False)
        tag, body = take(channel, "cus.1.deliver")
        assert body == b"signature"
        assert time.monotonic() - rejected > 0.95

    assert drain(channel, "wrk.1.email.confirm") == [b"extra"]
    queues = ("cus.1.deliver", "wrk.1.sqs", "org.1.fail", "cus.2.deliver", "org.2.fail")
    assert [site.depth(queue) for queue in queues] == [0, 0, 0, 0, 1]


def test_each_change_gives_the_smallest_diff(site):
    site.add_org(1, custom_action_deliver=True)
    site.add_org(2, email="ses")
    site.add_org(3, push="sqs", event="sqs")
    site.add_org(4, custom_action_deliver=True)
    site.add_org(5)
    site.up()

    site.set_org(1, name="renamed", title="Renamed")
    site.sql("INSERT INTO campaigns (org_id, supporter_confirm) VALUES (2, true)")
    site.sql(
        "UPDATE services SET name = 'webhook' WHERE id = (SELECT push_backend_id FROM orgs WHERE id = 3)"
    )
    site.set_org(4, custom_event_deliver=True)
    site.sql("DELETE FROM orgs WHERE id = 5")
    site.add_org(6)

    def whole(op, org):
        stages = ("confirm.supporter", "confirm.action", "deliver", "event", "fail", "retry")
        return {
            (op, "Org", f"org.{org}"),
            *((op, "Exchange", f"org.{org}.{stage}") for stage in stages),
            (op, "Queue", f"org.{org}.fail"),
            (op, "Queue", f"org.{org}.dead"),
            (op, "Exchange", f"org.{org}.dead"),
            (op, "Binding", f"org.{org}.fail -> org.{org}.dead"),
            *(
                (op, "Binding", f"org.{org}.dead -> org.{org}.dead ({cause})")
                for cause in ("delivery_limit", "expired", "maxlen")
            ),
            (op, "Binding", f"org.{org}.fail -> org.{org}.fail"),
            (op, "Binding", f"org.{org}.event -> system.deliver"),
        }

    assert changes(site) == {
        ("update", "Policy", "orgpipes-retry"),
        ("create", "Binding", "org.2.confirm.supporter -> wrk.2.email.supporter"),
        ("delete", "Binding", "org.3.deliver -> wrk.3.sqs"),
        ("create", "Queue", "wrk.3.webhook"),
        ("create", "Binding", "org.3.retry -> wrk.3.webhook"),
        ("create", "Binding", "org.3.deliver -> wrk.3.webhook"),
        ("create", "Binding", "org.4.event -> cus.4.deliver"),
        *whole("delete", 5),
        *whole("create", 6),
    }
    outputs = site.pulumi("preview").stdout.partition("Outputs:")[2]
    assert "org-6" in outputs
    assert "org-4" not in outputs
