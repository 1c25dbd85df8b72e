"""The retry limit, with a clock that the tests move."""

import time
from dataclasses import replace

import pytest

from orgpipes.messages import retry_limit
from orgpipes.messages.retry_limit import ConsumerHealth
from tests.support.site import eventually


@pytest.fixture
def look(broker, request):
    """Lets that many seconds pass, and has the limit enforced as `watch` does after a look at the broker."""
    now = 0
    limiter = retry_limit.RetryLimiter(lambda: now, most_read=getattr(request, "param", 2000))

    def look(seconds=30, **config):
        nonlocal now
        now += seconds
        live = broker.live()
        # As when a retry loop keeps step with the samples of the statistics.
        seemingly_empty = {name: replace(queue, messages=0) for name, queue in live.queues.items()}
        return limiter.enforce(broker.config(**config), replace(live, queues=seemingly_empty))

    yield look
    limiter.close()


def test_a_message_is_parked_at_the_limit_and_gets_a_fresh_count_when_released(site, classic, look, capsys):
    classic.policy(r"^org\.1\.fail$", {"message-ttl": 1})
    classic.org(1)
    classic.put("cus.1.deliver", "poison")
    for _ in range(2):
        classic.channel.basic_reject(classic.get("cus.1.deliver")[0].delivery_tag, requeue=False)
    classic.expect("cus.1.deliver", 1)
    classic.delay(1, 600_000)
    classic.reject("cus.1.deliver")

    look(retryLimit=4)
    assert site.depth("org.1.fail") == 1
    assert look(retryLimit=3).findings == ()
    assert (site.depth("org.1.fail"), site.depth("org.1.parked")) == (0, 1)
    assert classic.audit(capsys.readouterr().err) == [("retry-limit", 1, "org.1.fail", 1)]

    classic.retries("release", "--parked", "--apply")
    classic.reject("cus.1.deliver")
    look(retryLimit=2)
    assert classic.drain("org.1.fail", 1) == ["poison"]


def test_those_under_the_limit_keep_their_delay_order_and_count(site, classic, look):
    classic.org(1)
    classic.delay(1, 5000)
    classic.put("cus.1.deliver", "a", "b", "c")
    tags = [classic.get("cus.1.deliver")[0].delivery_tag for _ in range(3)]
    start = time.monotonic()
    classic.channel.basic_nack(tags[-1], multiple=True, requeue=False)

    while not site.depth("cus.1.deliver"):  # a read that restarted the delay would hold them for ever
        look(retryLimit=3)
        assert time.monotonic() < start + 60
        time.sleep(0.5)

    assert time.monotonic() > start + 5
    arrived = [classic.get("cus.1.deliver") for _ in range(3)]
    assert [(body, method.redelivered) for method, _, body in arrived] == [
        (x, False) for x in (b"a", b"b", b"c")
    ]
    assert {death["count"] for _, properties, _ in arrived for death in properties.headers["x-death"]} == {1}
    assert classic.drain("cus.1.deliver", 0) == []


def test_each_org_has_its_own_limit_and_one_orgs_trouble_spares_the_others(site, classic, look):
    classic.policy(r"\.fail$", {"message-ttl": 600_000})
    classic.policy(r"^org\.1\.parked$", {"expires": 600_000}, name="hosted")
    classic.policy(r"^org\.5\.parked$", {"max-length": 0, "overflow": "reject-publish"}, name="full")
    for org in range(1, 6):
        classic.org(org)
        classic.plant(f"cus.{org}.deliver", "a", retries=5)

    assert look() == retry_limit.LimitResult()  # it is off by default
    result = look(retryLimit=5, orgs={"3": {"retryLimit": 6}, "4": {"retryLimit": 0}})

    assert [site.depth(f"org.{org}.fail") for org in range(1, 6)] == [1, 0, 1, 1, 1]
    assert classic.drain("org.2.parked", 1) == ["a"]
    assert [(finding.code, finding.org, finding.remedy[:28]) for finding in result.findings] == [
        ("retry-limit-refused", 1, "org.1.parked would discard p"),
        ("retry-limit-refused", 5, "Some messages were not parke"),
    ]


def test_a_write_that_the_broker_refuses_is_reported_and_spares_the_other_orgs(site, classic, look):
    classic.policy(r"\.fail$", {"message-ttl": 600_000})
    for org in (1, 2):
        classic.org(org)
        classic.plant(f"cus.{org}.deliver", "a", retries=5)
    rights = {"configure": ".*", "read": ".*", "write": r"^(?!org\.1\.parked$)"}
    site.api.put(f"permissions/{site.vhost}/sandbox", json=rights).raise_for_status()

    for result in (look(retryLimit=3), look(1, retryLimit=3)):
        assert result.is_refused
        assert [(finding.code, finding.org) for finding in result.findings] == [("retry-limit-refused", 1)]
    assert [site.depth(f"org.{org}.fail") for org in (1, 2)] == [1, 0]


def test_a_quorum_fail_queue_is_refused_and_never_read(quorum, look):
    quorum.org(1)
    quorum.policy(r"\.fail$", {"message-ttl": 600_000})
    quorum.plant("cus.1.deliver", "a", retries=5)

    (finding,) = look(retryLimit=3).findings

    assert (finding.code, finding.object) == ("retry-limit-refused", "org.1.fail")
    assert not quorum.get("org.1.fail")[0].redelivered


def test_an_outage_parks_nothing_until_the_consumer_works_again(site, classic, look):
    classic.org(1, "cus.N.deliver", "wrk.N.sqs")
    classic.policy(r"\.fail$", {"message-ttl": 600_000})
    classic.fail("cus.1.deliver", *map(str, range(17)))
    classic.fail("wrk.1.sqs", "poison")

    def succeed_twice(total):
        classic.put("cus.1.deliver", "fine", "fine")
        for _ in range(2):
            classic.channel.basic_ack(classic.get("cus.1.deliver")[0].delivery_tag)
        url = f"queues/{site.vhost}/cus.1.deliver"
        eventually(lambda: site.api.get(url).json().get("message_stats", {}).get("ack") == total)

    assert look(retryLimit=1).down_orgs == set()
    outage = look(retryLimit=1)
    assert outage.down_orgs == look(0, retryLimit=1).down_orgs == {1}
    assert classic.drain("org.1.parked", 1) == ["poison"]

    succeed_twice(2)
    assert look(600, retryLimit=1).down_orgs == set()
    assert site.depth("org.1.fail") == 17
    succeed_twice(4)
    look(600, retryLimit=1)
    assert site.depth("org.1.parked") == 17


def test_a_first_message_that_outstays_the_delay_shows_a_blocked_queue(classic, look):
    classic.org(1)
    classic.fail("cus.1.deliver", "from before the policy")
    classic.policy(r"\.fail$", {"message-ttl": 60_000})
    assert [look(30, retryLimit=3).blocked_orgs for _ in range(4)] == [set(), set(), set(), {1}]


@pytest.mark.parametrize("look", [3], indirect=True, ids=["three at a read"])
def test_a_read_takes_only_the_front_of_a_deep_queue_and_is_not_repeated_at_once(classic, look):
    classic.org(1)
    classic.policy(r"\.fail$", {"message-ttl": 600_000})
    classic.plant("cus.1.deliver", "under the limit", retries=2)
    classic.plant("cus.1.deliver", *"abcde", retries=3)

    look(retryLimit=3)
    look(29, retryLimit=3)
    assert classic.drain("org.1.parked", 2) == ["a", "b"]
    look(1, retryLimit=3)
    assert classic.drain("org.1.parked", 2) == ["c", "d"]
    assert classic.drain("org.1.fail", 2) == ["under the limit", "e"]


def follow(*looks, delay=30):
    """Each look is the time, the waiting messages and the total of acks. Parks all that it may."""
    health, states = ConsumerHealth(), []
    for now, waiting, acks in looks:
        health.observe(now, waiting, acks, delay)
        health.parked_since_last_ack += waiting if health.allows_parking else 0
        states.append("park" if health.allows_parking else "down" if health.is_down else "hold")
    return " ".join(states)


def test_a_few_failing_messages_are_parked_without_proof():
    assert follow((0, 9, 0)) == "park"


def test_a_quiet_orgs_outage_is_not_parked_one_message_at_a_time():
    assert follow(*((60 * n, 1, 500) for n in range(12))) == "park " * 9 + "hold down down"


def test_bad_messages_among_good_ones_are_parked_however_many_come():
    assert follow(*((60 * n, 1, n) for n in range(12))) == " ".join(["park"] * 12)
    assert follow((0, 50, 0), (15, 50, 100), (30, 50, 200), (45, 50, 300)) == "hold hold hold park"


def test_acks_from_just_before_an_outage_prove_nothing():
    assert follow((0, 200, 0), (15, 200, 900), (30, 200, 900), (45, 200, 900)) == "hold hold hold down"


def test_a_look_between_two_rounds_of_failures_does_not_end_an_outage():
    assert (
        follow((0, 200, 0), (10, 200, 0), (25, 0, 0), (40, 3, 0), (55, 200, 0)) == "hold down down down down"
    )


def test_after_an_outage_every_message_gets_a_retry_before_any_is_parked():
    outage = [(0, 200, 0), (10, 200, 0)]
    recovery = [(600, 200, 1000), (610, 200, 1100), (1200, 1, 5000), (1210, 1, 5100)]
    assert follow(*outage, *recovery, delay=600) == "hold down hold hold hold park"


def test_a_broker_restart_is_not_taken_for_acks():
    assert follow((0, 200, 9000), (10, 200, 0)) == "hold down"
