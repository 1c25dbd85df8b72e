"""How long each org's rejected messages wait, and the policies that say so."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from itertools import count

from orgpipes.settings.stack import DISCARDING_KEYS, RetryPolicy, Tier
from orgpipes.topology import names
from orgpipes.topology.matching import covers
from orgpipes.topology.values import Policy, pairs

# RabbitMQ refuses a pattern over 1,024 bytes. This leaves room for the text around the list of ids.
IDS_BYTES = 960
# Ten years. It stands for "no delay applies" for orgs that cannot be left out of the default policy.
WITHHELD_SECONDS = 315_360_000


def delay_for(base: int, tiers: Iterable[Tier], depth: int | None, current: int) -> int:
    """Choose an org's delay from the depth of its fail queue and the delay that it has now."""
    reached = (tier for tier in tiers if is_in_tier(tier, depth, current >= tier.delay_seconds))
    return max([base, *(tier.delay_seconds for tier in reached)])


def is_in_tier(tier: Tier, depth: int | None, was_in_tier: bool) -> bool:
    """An org enters a tier at its depth and leaves below half of it, so a wavering queue does not flap."""
    if depth is None:  # the broker has no statistics yet
        return was_in_tier
    return depth >= (tier.depth / 2 if was_in_tier else tier.depth)


def next_delay(delay: int, tiers: Iterable[Tier]) -> int:
    """Give the delay of the next tier up, or the same one where there is none."""
    return next((tier.delay_seconds for tier in tiers if tier.delay_seconds > delay), delay)


def policies_for(
    default: int,
    delays: Mapping[int, int],
    settings: RetryPolicy,
    spared: Collection[int] = (),
    current: Iterable[Policy] = (),
) -> tuple[Policy, ...]:
    """Build the policies that set each fail queue's retry delay, except for the `spared` orgs.

    RabbitMQ applies one policy to a queue, so an org with its own delay needs a higher priority. An org stays
    in the `current` policy that lists it: moving it between two would leave it a moment in neither.
    """

    def policy(name: str, orgs: str, priority: int, seconds: int) -> Policy:
        definition = pairs({**settings.carry, "message-ttl": seconds * 1000})
        return Policy(name, rf"^org\.{orgs}\.fail$", priority, definition)

    current = list(current)
    listed = {policy.name: _listed_orgs(policy) for policy in current if names.is_our_policy(policy.name)}
    by_delay: dict[int, set[int]] = defaultdict(set)
    for org, seconds in delays.items():
        if seconds != default and org not in spared:
            by_delay[seconds].add(org)
    # An org that is left out of ours gets the next policy in line, which must not be one that drops messages.
    limits = [policy for policy in current if _is_foreign_limit(policy)]
    exposed = {org for org in spared if any(covers(policy, names.fail(org)) for policy in limits)}
    left_out, rest = _split_spared(set(spared) - exposed, listed)
    by_delay[WITHHELD_SECONDS] = rest | exposed

    unless = rf"(?!({_ids(left_out)})\.)" if left_out else ""
    policies = [policy(names.DEFAULT_POLICY, f"{unless}[0-9]+", settings.priority, default)]
    for seconds, orgs in sorted(by_delay.items()):
        for name, part in _split(seconds, orgs, listed).items():
            policies.append(policy(name, f"({_ids(part)})", settings.priority + 1, seconds))
    return tuple(policies)


def current_delays(policies: Iterable[Policy]) -> dict[int, int]:
    """Read back from the policies the delays of the orgs that have one of their own."""
    delays: dict[int, int] = {}
    for policy in policies:
        if names.is_our_policy(policy.name) and policy.name != names.DEFAULT_POLICY:
            seconds = int(dict(policy.definition).get("message-ttl", 0)) // 1000
            if seconds != WITHHELD_SECONDS:
                delays |= dict.fromkeys(_listed_orgs(policy), seconds)
    return delays


def growing_first(policies: Iterable[Policy], current: Iterable[Policy]) -> list[Policy]:
    """Order changed policies so that an org is in its new policy before it leaves its old one."""
    listed = {policy.name: _listed_orgs(policy) for policy in current}
    return sorted(policies, key=lambda policy: not listed.get(policy.name, set()) <= _listed_orgs(policy))


def _is_foreign_limit(policy: Policy) -> bool:
    """One with a dead-letter exchange is somebody's own retry loop, and is left to work."""
    keys = dict(policy.definition).keys()
    has_limit = bool(keys & {"message-ttl", *DISCARDING_KEYS})
    return has_limit and "dead-letter-exchange" not in keys and not names.is_our_policy(policy.name)


def _split_spared(spared: set[int], listed: Mapping[str, set[int]]) -> tuple[set[int], set[int]]:
    """Return the orgs that the default policy leaves out, and the rest."""
    withheld_name = names.delay_policy(WITHHELD_SECONDS)
    withheld = {org for name, orgs in listed.items() if name.startswith(withheld_name) for org in orgs}
    staying = spared & listed.get(names.DEFAULT_POLICY, set())
    left_out = _as_many_as_fit([*sorted(staying), *sorted(spared - staying - withheld)])
    return left_out, spared - left_out


def _split(seconds: int, orgs: set[int], listed: Mapping[str, set[int]]) -> dict[str, set[int]]:
    """Share one delay's orgs among as many policies as their ids need."""
    first = names.delay_policy(seconds)
    staying = {
        name: _as_many_as_fit(sorted(orgs & part))
        for name, part in listed.items()
        if name == first or name.startswith(f"{first}-")
    }
    unplaced = orgs.difference(*staying.values())
    for part in count(1):
        if not unplaced:
            break
        name = names.delay_policy(seconds, part)
        staying[name] = _as_many_as_fit([*sorted(staying.get(name, ())), *sorted(unplaced)])
        unplaced -= staying[name]
    return {name: part for name, part in sorted(staying.items()) if part}


def _as_many_as_fit(orgs: Iterable[int]) -> set[int]:
    fitting, size = set(), 0
    for org in orgs:
        size += len(str(org)) + 1
        if size > IDS_BYTES:
            break
        fitting.add(org)
    return fitting


def _ids(orgs: Iterable[int]) -> str:
    return "|".join(map(str, sorted(orgs)))


def _listed_orgs(policy: Policy) -> set[int]:
    return {int(org) for org in re.findall("[0-9]+", policy.pattern.replace("[0-9]", ""))}
