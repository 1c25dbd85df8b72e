"""How long each org's rejected messages wait, and the policies that say so."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from orgpipes.settings.stack import RetryPolicy, Tier
from orgpipes.topology import names
from orgpipes.topology.values import Policy, pairs


def delay_for(base: int, tiers: Iterable[Tier], depth: int | None, current: int) -> int:
    """An org enters a tier at its depth and leaves below half of it, so a wavering queue does not flap.

    `depth` is None while the broker has no statistics for the queue; the org then stays where it is.
    """
    delay = base
    for tier in tiers:
        inside = current >= tier.delay_seconds
        if inside if depth is None else depth >= tier.depth or (inside and 2 * depth >= tier.depth):
            delay = max(delay, tier.delay_seconds)
    return delay


def policies_for(
    default: int, delays: Mapping[int, int], settings: RetryPolicy, spared: Collection[int] = ()
) -> tuple[Policy, ...]:
    """One policy for all fail queues but the spared, and a stronger one for each other delay in use."""

    def policy(name: str, orgs: str, priority: int, seconds: int) -> Policy:
        definition = pairs({**settings.carry, "message-ttl": seconds * 1000})
        return Policy(name, rf"^org\.{orgs}\.fail$", priority, definition)

    groups = defaultdict(list)
    for org, seconds in sorted(delays.items()):
        if seconds != default and org not in spared:
            groups[seconds].append(str(org))
    unless = rf"(?!({'|'.join(map(str, sorted(spared)))})\.)" if spared else ""
    return (
        policy(names.DEFAULT_POLICY, f"{unless}[0-9]+", settings.priority, default),
        *(
            policy(names.delay_policy(seconds), f"({'|'.join(orgs)})", settings.priority + 1, seconds)
            for seconds, orgs in sorted(groups.items())
        ),
    )


def current_delays(policies: Iterable[Policy]) -> dict[int, int]:
    """The reverse of `policies_for`, for the orgs with a delay of their own."""
    return {
        int(org): int(dict(policy.definition).get("message-ttl", 0)) // 1000
        for policy in policies
        if names.is_our_policy(policy.name) and policy.name != names.DEFAULT_POLICY
        for org in re.findall("[0-9]+", policy.pattern)
    }
