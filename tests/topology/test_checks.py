from dataclasses import replace

import pytest

from orgpipes.report import findings as report
from orgpipes.routes import Database, Org, Placement
from orgpipes.topology.fleet import fleet_for
from orgpipes.topology.live import LiveQueue
from orgpipes.topology.values import Binding, Policy
from tests.topology.support import config, delivering, fleet, live_of, verified

FAIL = (("x-dead-letter-exchange", "org.1.retry"),)
ONE = fleet(delivering([1]))


def codes(live, wanted=ONE, configured=None):
    found = verified(wanted, live, configured or config())
    return [finding.code for finding in found if not finding.code.startswith("messages-")]


def rival(priority, pattern=".*", apply_to="queues", **keys):
    definition = tuple((key.replace("_", "-"), text) for key, text in keys.items())
    return Policy("theirs", pattern, priority, definition, apply_to)


def test_a_broker_that_has_the_fleet_has_no_findings():
    assert codes(live_of(ONE)) == []


@pytest.mark.parametrize(
    ("policy", "expected"),
    [
        (rival(10, message_ttl="30000"), ["policy-outranks"]),
        (rival(11, ha_mode="all"), ["policy-outranks", "policy-shadowed"]),
        (rival(0, ha_mode="all"), ["policy-shadowed"]),
        (rival(0, message_ttl="30000"), []),
        (rival(0, message_ttl="1800000"), ["policy-delay-replaced"]),
        (rival(99, delivery_limit="5"), []),
        (rival(99, "^cus", ha_mode="all"), []),
        (rival(99, apply_to="exchanges", ha_mode="all"), ["safeguard-missing"]),
        (rival(0, apply_to="all", ha_mode="all"), ["policy-shadowed", "safeguard-missing"]),
        (rival(99, apply_to="quorum_queues", ha_mode="all"), []),
        (rival(0, apply_to="classic_queues", ha_mode="all"), ["policy-shadowed"]),
        (rival(0, r"^org\.[[:digit:]]+", ha_mode="all"), ["policy-shadowed"]),
        (rival(0, r"^(?<id>org)", ha_mode="all"), ["policy-shadowed"]),
    ],
)
def test_other_policies_on_a_fail_queue(policy, expected):
    assert codes(live_of(ONE, policies=[policy])) == expected


def test_the_remedy_for_a_shadowed_policy_carries_no_key_that_discards():
    finding, other = verified(
        ONE, live_of(ONE, policies=[rival(0, expires="60000", ha_mode="a b")]), config()
    )
    assert (other.code, other.object) == ("queue-expires", "cus.1.deliver")
    assert finding.remedy.endswith(
        "pulumi config set --path 'retryPolicy.shadow[0]' expires && "
        "pulumi config set --path retryPolicy.carry.ha-mode 'a b'"
    )


@pytest.mark.parametrize(
    ("version", "kind", "key", "expected"),
    [
        ("3.13.7", "classic", "queue-leader-locator", ["carry-unsupported"]),
        ("4.2.5", "classic", "queue-leader-locator", []),
        ("4.2.5", "classic", "dead-letter-strategy", ["carry-unsupported"]),
        ("3.13.7", "classic", "ha-mode", []),
        ("3.13.7", "quorum", "ha-mode", ["carry-unsupported"]),
    ],
)
def test_a_carried_key_that_would_switch_the_retry_policy_off_stops_the_run(version, kind, key, expected):
    live = live_of(ONE, version, {"org.1.fail": LiveQueue(FAIL, kind)})
    assert codes(live, configured=config(retryPolicy={"carry": {key: "x"}})) == expected


def test_a_deleted_orgs_fail_queue_must_support_the_carried_keys_too():
    live = live_of(ONE, queues={"org.2.fail": LiveQueue(type="quorum")})
    assert "carry-unsupported" in codes(live, configured=config(retryPolicy={"carry": {"queue-mode": "x"}}))


def test_the_remedy_carries_no_key_that_the_next_orgs_fail_queue_would_not_support():
    live = replace(live_of(ONE, policies=[rival(0, ha_mode="all")]), default_queue_type="quorum")
    (finding,) = verified(ONE, live, config())
    assert finding.remedy.endswith(": pulumi config set --path 'retryPolicy.shadow[0]' ha-mode")


@pytest.mark.parametrize(
    ("version", "allowed", "expected"),
    [
        ("3.13.0", "", ["broker-version"]),
        ("3.13.2+1.gabc", "3.13.1", ["broker-version"]),
        ("3.13.2", "3.13.2", []),
        ("3.13.3", "", []),
        ("3.13.10", "", []),
    ],
)
def test_versions_that_drop_retries(version, allowed, expected):
    configured = config({"ORGPIPES_ALLOW_BROKER_VERSION": allowed})
    assert codes(live_of(ONE, version), configured=configured) == expected


@pytest.mark.parametrize(
    ("queue", "expected"),
    [
        (LiveQueue(FAIL, messages=3, idle_seconds=29), []),
        (LiveQueue(FAIL, messages=3, idle_seconds=36), ["fail-queue-blocked"]),
        (LiveQueue(FAIL, messages=0, idle_seconds=999), []),
        (LiveQueue(FAIL, messages=None, consumers=None), []),
    ],
)
def test_a_fail_queue_is_stuck_only_after_its_delay(queue, expected):
    assert codes(live_of(ONE, queues={"org.1.fail": queue})) == expected


def test_a_hand_made_binding_counts_as_a_queue_for_confirmations():
    page = Placement(
        campaign_id=4, campaign_name="c", owner=1, org=1, supporter_confirm=False, action_confirm=True
    )
    wanted = fleet([Org(id=1)], placements=[page])
    live = live_of(wanted)
    assert codes(live, wanted) == ["unrouted-confirm"]
    bound = replace(live, bindings=live.bindings | {Binding("org.1.confirm.action", "moderation", "#")})
    assert codes(bound, wanted) == []


def test_a_large_fleet_gets_a_summary_and_json_gets_everything():
    wanted = fleet([Org(id=id, supporter_confirm=True) for id in range(1, 1001)])
    found = verified(wanted, live_of(wanted), config())

    lines = report.as_text(found).splitlines()
    assert len(lines) == 7
    assert lines[5].startswith("warning: [unrouted-confirm] and 995 more like it: org.6.confirm")
    assert lines[6] == "Findings: warning 1,000."
    assert report.as_json(found, 1000).count('"code"') == 1000


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("amqps://u:p@host:5671/proca_live?heartbeat=5", ["vhost-mismatch"]),
        ("amqp://host/%2F", ["vhost-mismatch"]),
        ("amqp://u:p@host/proca", []),
        ("amqp://u:p@host/", []),
        ("amqp://[::1]:5672/other", ["vhost-mismatch"]),
        ("amqp://u:12/hunter2@host/proca", []),
        ("amqp://u:abc/hunter2", []),
        ("amqp://u:a@b/hunter2?c@host", []),
    ],
)
def test_an_amqp_url_for_another_vhost_warns(url, expected):
    assert codes(live_of(ONE), configured=config({"AMQP_URL": url})) == expected


def test_a_policy_that_was_edited_is_told_from_one_that_is_gone():
    live = live_of(ONE)
    edited = (replace(live.policies[0], priority=99),)
    facts = [verified(ONE, replace(live, policies=policies), config())[0].fact for policies in (edited, ())]
    assert facts == ["is not as wanted.", "is missing."]


@pytest.mark.parametrize(
    ("key", "warns"),
    [
        *(
            (key, False)
            for key in ("*.no_to_gmo", "#.no_to_gmo", "share.no_to_gmo", "share.*", "share.#", "#")
        ),
        *(
            (key, True)
            for key in ("no_to_gmo.*", "no_to_gmo.#", "no_to_gmo.share", "no_to_gmo", "*.no-to-gmo")
        ),
    ],
)
def test_a_key_that_no_campaign_can_match_warns(key, warns):
    configured = config(
        orgs={"1": {"extraQueues": [{"name": "cus.1.x", "exchanges": ["deliver"], "keys": [key]}]}}
    )
    database = Database(orgs=[Org(id=1)], campaign_names={1: ("no_to_gmo", "other")})
    wanted = fleet_for(database, configured.settings)
    assert codes(live_of(wanted), wanted, configured) == ["key-matches-nothing"] * warns


@pytest.mark.parametrize(
    ("catch", "was_caught", "has_delay", "expected"),
    [
        (True, True, True, "retry-unrouted"),
        (True, False, False, "retry-unrouted"),
        (False, False, True, "retry-dropped"),
        (False, True, True, "retry-dead-end"),
        (False, False, False, "retry-dead-end"),
    ],
)
def test_a_dead_end_stops_a_run_only_where_nothing_would_catch_its_messages(
    catch, was_caught, has_delay, expected
):
    configured = config(catchUnrouted=catch)
    wanted = fleet(delivering([1]), configured)
    by_hand = LiveQueue((("x-dead-letter-exchange", "org.1.fail"), ("x-dead-letter-routing-key", "mine")))
    live = live_of(ONE if was_caught else wanted, queues={"mine": by_hand})
    live = live if has_delay else replace(live, policies=())
    assert [code for code in codes(live, wanted, configured) if code.startswith("retry-")] == [expected]


def test_a_route_into_an_extra_queue_that_the_config_does_not_list_warns():
    configured = config(
        orgs={"1": {"extraQueues": [{"name": "cus.1.x", "exchanges": ["event"], "keys": ["a.*"]}]}}
    )
    wanted = fleet([Org(id=1)], configured)
    live = live_of(wanted)
    live = replace(live, bindings=live.bindings | {Binding("org.1.event", "cus.1.x", "#")})
    assert codes(live, wanted, configured) == ["unlisted-route"]
