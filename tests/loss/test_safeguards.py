"""A delay never comes before its safeguard, and a dead letter stays with the org whose loop it passed."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.proca import DELIVER, declare
from tests.support.site import eventually
from tests.topology.support import build, drain, publish, put_policy, reject, take


def hand_made_queue(channel, name, org):
    """Each message expires in it at once."""
    loop = {"x-dead-letter-exchange": f"org.{org}.fail", "x-dead-letter-routing-key": name}
    channel.queue_declare(name, durable=True, arguments=loop | {"x-message-ttl": 0})
    channel.queue_bind(name, f"org.{org}.retry", name)


def outlast_the_delay(channel):
    """Send a message twice round org 1's loop."""
    publish(channel, "org.1.deliver", "clock")
    for _ in range(3):
        reject(channel, "cus.1.deliver")


def test_an_org_that_only_proca_has_declared_keeps_its_dead_letters(site):
    site.configure(retryDelaySeconds=1)
    site.add_org(1, custom_action_deliver=True)
    build(site)
    put_policy(site, "short", r"^(cus\.2|org\.2\.fail)", 0, {"max-length": 1})
    channel = site.channel()

    declare(channel, 2, DELIVER)
    publish(channel, "org.2.deliver", "a", "b", "c")
    outlast_the_delay(channel)

    assert (drain(channel, "org.2.fail"), drain(channel, "cus.2.deliver")) == ([b"a", b"b"], [b"c"])


def test_a_dead_letter_goes_by_its_exchange_also_on_a_broker_that_sorted_them_by_name(site):
    site.configure(retryDelaySeconds=1)
    channel = site.channel()
    channel.exchange_declare("orgpipes.dead.filter", "headers", durable=True)
    channel.exchange_declare("orgpipes.dead", "topic", durable=True)
    expired = {"x-last-death-reason": "expired", "x-match": "all-with-x"}
    channel.exchange_bind("orgpipes.dead", "orgpipes.dead.filter", "", expired)
    put_policy(site, "orgpipes-retry", r"^org\.[0-9]+\.fail$", 10, {"message-ttl": 1000})
    for org in (1, 2):
        site.add_org(org, custom_action_deliver=True)
        declare(channel, org, DELIVER)
        channel.queue_declare(f"org.{org}.dead", durable=True)
        channel.queue_bind(f"org.{org}.dead", "orgpipes.dead", f"*.{org}.*.#")
        channel.exchange_bind("orgpipes.dead.filter", f"org.{org}.fail")
    for name in ("crm.2.sync", "crm", "cus.1.copy"):
        hand_made_queue(channel, name, 1)

    sent = []
    with ThreadPoolExecutor() as pool:
        migration = pool.submit(build, site)
        while not migration.done():
            sent.append(b"%d" % len(sent))
            publish(channel, "", sent[-1], key="cus.1.copy")
        migration.result()
    for name in ("crm.2.sync", "crm"):
        publish(channel, "", name, key=name)

    expected = sorted([*sent, b"crm.2.sync", b"crm"])
    eventually(lambda: site.depth("org.1.dead") >= len(expected))
    assert sorted(drain(channel, "org.1.dead")) == expected
    assert (site.depth("org.2.dead"), site.depth("orgpipes.unrouted")) == (0, 0)
    assert site.api.get(f"exchanges/{site.vhost}/orgpipes.dead").status_code == 404


def test_reading_a_quorum_fail_queue_never_uses_up_a_message(site):
    site.api.put(f"vhosts/{site.vhost}", json={"default_queue_type": "quorum"}).raise_for_status()
    site.configure(retryDelaySeconds=600)
    site.add_org(1)
    build(site)
    channel = site.channel()
    declare(channel, 2)

    for fail in ("org.1.fail", "org.2.fail"):  # with a delay, and with none
        publish(channel, fail, "signature")
        for _ in range(25):
            channel.basic_nack(take(channel, fail)[0], requeue=True)
        assert take(channel, fail)[1] == b"signature"
