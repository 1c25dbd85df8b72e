"""The default policies and limits of hosted brokers, and the releases with a fault."""

from dataclasses import replace

import pytest

from orgpipes.deploy.review import plan_as_text
from orgpipes.stack.state import State
from orgpipes.topology.live import Live, LiveQueue
from orgpipes.topology.policies import imposed_keys
from orgpipes.topology.values import Policy, pairs
from tests.topology.support import SECRET, added, codes, config, delivering, fleet, live_of, planned


def catch_all(**keys):
    return Policy("host", ".*", 0, pairs({key.replace("_", "-"): value for key, value in keys.items()}))


@pytest.mark.parametrize("kind", ["policies", "operator_policies"])
@pytest.mark.parametrize("limit", [{"max_length": 8_000_000}, {"max_length_bytes": 10**10}])
def test_a_length_limit_that_is_out_of_reach_needs_no_setting_and_costs_no_delay(kind, limit):
    live = replace(Live("4.2.5"), **{kind: (catch_all(overflow="reject-publish", **limit),)})
    plan = planned(delivering([1]), live, None)
    assert (codes(plan), plan.fleet.shared.policies[0].pattern) == ([], r"^org\.(1)\.fail$")


def test_the_delay_is_withheld_from_the_org_that_nears_the_limit():
    live = live_of(
        fleet(delivering([1, 2])), policies=[catch_all(max_length=500_000, overflow="reject-publish")]
    )
    for name in ("cus.2.deliver", "org.2.fail"):
        live.queues[name] = replace(live.queues[name], messages=110_000)
    plan = planned(delivering([1, 2]), live, None)
    assert (plan.fleet.spared, plan.stops()) == ({2}, [])


@pytest.mark.parametrize(
    ("withheld", "statistics_off", "expected"), [((), "", set()), ({2}, "", {2}), ((), "They are off.", {2})]
)
def test_a_queue_with_no_count_may_be_full_unless_it_may_just_be_new(withheld, statistics_off, expected):
    before = fleet(delivering([1, 2])).with_policies(withheld, config().settings, ())
    live = live_of(before, policies=[catch_all(max_length=500_000, overflow="reject-publish")])
    live.queues["cus.2.deliver"] = replace(live.queues["cus.2.deliver"], messages=None)
    plan = planned(delivering([1, 2]), replace(live, statistics_off=statistics_off), None)
    assert plan.fleet.spared == expected


@pytest.mark.parametrize(
    ("key", "policy", "operator", "argument", "expected"),
    [
        ("message-ttl", 30_000, 86_400_000, None, "30000"),
        ("message-ttl", 30_000, 5000, None, "5000"),
        ("message-ttl", 30_000, 86_400_000, 60_000, "30000"),
        ("delivery-limit", -1, 20, None, "20"),
        ("delivery-limit", 20, -1, None, "20"),
    ],
)
def test_of_several_limits_the_lowest_applies(key, policy, operator, argument, expected):
    queue = LiveQueue(pairs({f"x-{key}": argument} if argument else {}), "quorum")
    theirs = {"policies": (catch_all(**{key: policy}),), "operator_policies": (catch_all(**{key: operator}),)}
    assert imposed_keys("org.1.fail", Live("4.2.5", queues={"org.1.fail": queue}, **theirs))[key] == expected


def test_a_first_preview_shows_what_an_operator_policy_makes_of_the_run():
    live = Live("4.2.5", operator_policies=(catch_all(message_ttl=86_400_000),))
    plan = planned(delivering([1]), live, State(), config(retryDelaySeconds=604_800))
    shown = plan_as_text(plan, [], is_preview=True)
    assert "sets message-ttl on org.1.dead, orgpipes.unrouted, which can lose messages" in shown
    assert "Retry delay" not in shown, "the lower one applies, as before"


@pytest.mark.parametrize(("limit", "dead_queues"), [(8, 0), (16, 0), (17, 1), (19, 3)])
def test_the_queues_for_dead_letters_leave_proca_room_for_a_whole_org(limit, dead_queues):
    plan = planned(delivering([1, 2, 3]), Live("4.2.5", max_queues=limit), None)
    names = {value.name for value in added(plan)}
    assert len(names & {"org.1.dead", "org.2.dead", "org.3.dead"}) == dead_queues
    assert names >= {"cus.1.deliver", "cus.2.deliver", "cus.3.deliver"}


@pytest.mark.parametrize(
    ("version", "client", "expected"),
    [("4.2.6", True, 1), ("4.3.0", True, 1), ("4.2.7", True, 0), ("4.3.0", False, 0)],
)
def test_a_release_on_which_a_login_cannot_check_its_queue_is_reported(version, client, expected):
    plan = planned(
        delivering([1]), Live(version), None, config(clientSecret=SECRET, orgs={"1": {"client": client}})
    )
    assert codes(plan).count("logins-cannot-declare") == expected
