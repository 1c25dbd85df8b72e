import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orgpipes.topology.policies import (
    current_delays,
    delay_for,
    delayed_orgs,
    growing_first,
    policies_for,
    without_orgs,
)
from orgpipes.topology.values import Policy
from tests.topology.support import config

SETTINGS = config(
    retryBackoff=[{"depth": 100, "delaySeconds": 120}, {"depth": 1000, "delaySeconds": 600}]
).settings


def test_the_delay_rises_at_a_tiers_depth_and_falls_below_half_of_it():
    delay, seen = 30, []
    for depth in (99, 100, 99, 50, 49, 99, 1000, None, 500, 499, 0, None):
        delay = delay_for(30, SETTINGS.retry_backoff, depth, delay)
        seen.append(delay)
    assert seen == [30, 120, 120, 120, 30, 30, 600, 600, 600, 120, 30, 30]


def test_a_tier_never_shortens_an_orgs_own_delay():
    assert delay_for(300, SETTINGS.retry_backoff, 100, 300) == 300


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.dictionaries(st.integers(1, 120), st.sampled_from([5, 30, 60, 600])))
def test_each_fail_queue_gets_its_own_delay_and_no_other_queue_gets_any(delays):
    *policies, no_delay = policies_for(30, delays, SETTINGS.retry_policy)
    assert (no_delay.priority, no_delay.definition) == (9, (("overflow", "drop-head"),))

    assert len(policies) == len({30, *delays.values()})
    assert current_delays(policies) == {org: delay for org, delay in delays.items() if delay != 30}
    for org in range(1, 121):
        matching = [policy for policy in policies if re.search(policy.pattern, f"org.{org}.fail")]
        if org not in delays:
            assert matching == []
            continue
        winner = max(matching, key=lambda policy: policy.priority)
        assert len({policy.priority for policy in matching}) == len(matching)
        assert winner.definition == (("message-ttl", f"{delays[org]}000"),)
        for other in (f"org.{org}.mtt.fail", f"org.{org}.failed", f"my.org.{org}.fail", f"org.{org}.parked"):
            assert not any(re.search(policy.pattern, other) for policy in policies)


def delay_of(org, policies):
    matching = [policy for policy in policies if re.search(policy.pattern, f"org.{org}.fail")]
    keys = dict(max(matching, key=lambda policy: policy.priority).definition) if matching else {}
    return keys.get("message-ttl")


@pytest.mark.parametrize("seed", range(3))
def test_patterns_stay_short_and_no_org_loses_its_delay_while_they_change(seed):
    chance, never = random.Random(seed), (None,)
    ids = [*range(1, 500), *range(2**40, 2**40 + 100)]
    # As 8e30fc9 left it on a broker with no limit.
    before, spared_before = dict.fromkeys(ids[:400], 60), set()
    pattern = rf"^org\.({'|'.join(map(str, before))})\.fail$"
    live = {"orgpipes-retry-60s": Policy("orgpipes-retry-60s", pattern, 11, (("message-ttl", "60000"),))}
    for _ in range(3):
        after, spared = dict.fromkeys(chance.sample(ids, 450), 60), set(chance.sample(ids, 300))
        wanted = policies_for(30, after, SETTINGS.retry_policy, spared, live.values())
        assert max(len(policy.pattern) for policy in wanted) <= 1000
        for policy in growing_first(wanted, live.values()):
            live[policy.name] = policy
            assert {
                delay_of(org, live.values()) for org in before.keys() & after.keys() - spared - spared_before
            } == {"60000"}
            assert all(delay_of(org, live.values()) in never for org in spared & spared_before)
        live, before, spared_before = {policy.name: policy for policy in wanted}, after, spared
        for org in ids:
            expected = ("60000",) if org in after.keys() - spared else never
            assert delay_of(org, wanted) in expected
        assert policies_for(30, after, SETTINGS.retry_policy, spared, wanted) == wanted


def test_no_org_is_without_its_delay_while_an_earlier_releases_catch_all_becomes_lists():
    old = Policy("orgpipes-retry", r"^org\.(?!(5)\.)[0-9]+\.fail$", 10, (("message-ttl", "30000"),))
    orgs, live = range(6, 1006), {old.name: old}
    wanted = policies_for(30, dict.fromkeys(orgs, 30), SETTINGS.retry_policy, current=[old])

    for policy in growing_first(wanted, [old]):
        live[policy.name] = policy
        assert {delay_of(org, live.values()) for org in orgs} == {"30000"}

    assert sorted(live) == ["orgpipes-retry", *(f"orgpipes-retry-{part}" for part in (2, 3, 4, 5, "none"))]
    assert (delayed_orgs(wanted), delay_of(1006, wanted)) == (set(orgs), None)
    grown = policies_for(30, dict.fromkeys([*orgs, 1006], 30), SETTINGS.retry_policy, current=wanted)
    assert len(set(grown) - set(wanted)) == 1


def test_a_pruned_org_leaves_the_policy_as_the_next_run_wants_it():
    before, after = (policies_for(30, dict.fromkeys(ids, 30), SETTINGS.retry_policy) for ids in ([1, 2], [1]))
    assert (without_orgs(before, [2]), without_orgs(after, [2])) == ([after[0]], [])
