import re

from hypothesis import given, settings
from hypothesis import strategies as st

from orgpipes.topology.delays import current_delays, delay_for, policies_for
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
    policies = policies_for(30, delays, SETTINGS.retry_policy)

    assert len(policies) == len({30, *delays.values()})
    assert current_delays(policies) == {org: delay for org, delay in delays.items() if delay != 30}
    for org in range(1, 121):
        matching = [policy for policy in policies if re.search(policy.pattern, f"org.{org}.fail")]
        winner = max(matching, key=lambda policy: policy.priority)
        assert len({policy.priority for policy in matching}) == len(matching)
        assert winner.definition == (("message-ttl", f"{delays.get(org, 30)}000"),)
        for other in (f"org.{org}.mtt.fail", f"org.{org}.failed", f"my.org.{org}.fail", f"org.{org}.parked"):
            assert not any(re.search(policy.pattern, other) for policy in policies)
