"""What is published while there is no route."""

from tests.support import proca
from tests.support.site import eventually
from tests.topology.support import build, drain, findings, publish, put_policy, reject


def test_confirmations_and_retries_are_caught_and_signatures_are_not_hoarded(site):
    site.add_org(1, custom_action_deliver=True)
    site.configure(retryDelaySeconds=1)
    site.orgpipes("deploy")
    channel = site.channel()
    proca.declare(channel, 1, proca.DELIVER)

    for stage in ("confirm.supporter", "confirm.action", "event", "deliver"):
        publish(channel, f"org.1.{stage}", stage)
    channel.queue_unbind("cus.1.deliver", "org.1.retry", "cus.1.deliver")
    channel.queue_unbind("cus.1.deliver", "org.1.deliver", "#")
    publish(channel, "org.1.deliver", "nobody listens")
    reject(channel, "cus.1.deliver")
    eventually(lambda: site.depth("orgpipes.unrouted") == 3)

    site.configure(catchUnrouted=False)
    assert "Policy orgpipes-unrouted will go." in site.orgpipes("deploy").stdout
    publish(channel, "org.1.confirm.action", "no longer caught")
    caught = [channel.basic_get("orgpipes.unrouted", auto_ack=True) for _ in range(3)]
    assert [(method.exchange, method.routing_key, body) for method, _, body in caught] == [
        ("org.1.confirm.supporter", "petition.save-the-delta", b"confirm.supporter"),
        ("org.1.confirm.action", "petition.save-the-delta", b"confirm.action"),
        ("org.1.retry", "cus.1.deliver", b"deliver"),
    ]
    assert site.depth("orgpipes.unrouted") == 0


def test_another_policy_keeps_its_exchanges(site):
    site.add_org(1)
    site.add_org(2)
    channel = site.channel()
    channel.exchange_declare("theirs", "fanout")
    channel.queue_declare("theirs", durable=True)
    channel.queue_bind("theirs", "theirs")
    put_policy(site, "theirs", r"^org\.1\.", 0, {"alternate-exchange": "theirs"}, apply_to="exchanges")

    build(site)

    assert findings(site) == {("safeguard-missing", "policy theirs")}
    for org in (1, 2):
        publish(channel, f"org.{org}.confirm.action", str(org))
    assert (drain(channel, "theirs"), drain(channel, "orgpipes.unrouted")) == ([b"1"], [b"2"])


def test_a_hosts_policy_for_everything_gives_way_while_no_exchange_needs_another(site):
    site.add_org(1)
    limit = {"max-length": 8_000_000, "overflow": "reject-publish"}
    put_policy(site, "host", ".*", 0, limit, apply_to="all")
    channel = site.channel()

    build(site)

    assert findings(site) == set()
    publish(channel, "org.1.confirm.action", "caught")
    assert drain(channel, "orgpipes.unrouted") == [b"caught"]

    put_policy(site, "theirs", r"^org\.1\.retry$", 1, {"alternate-exchange": "theirs"}, apply_to="exchanges")
    build(site)
    eventually(lambda: site.api.get(f"exchanges/{site.vhost}/org.1.retry").json().get("policy") == "theirs")
    assert ("safeguard-missing", "policy theirs") in findings(site)
