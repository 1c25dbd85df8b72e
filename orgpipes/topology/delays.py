"""How long each org's rejected messages wait, and the policies that say so.

The policies list their orgs by id. A delay can drop a dead letter, so an org that only Proca has declared
must not get one before a run has added what keeps those.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from itertools import count

from orgpipes.settings.stack import RetryPolicy, Tier
from orgpipes.topology import names
from orgpipes.topology.dead_letters import NO_DELIVERY_LIMIT
from orgpipes.topology.matching import covers
from orgpipes.topology.values import Policy, pairs

# RabbitMQ refuses a pattern over 1,024 bytes. This leaves room for the text around the list of ids.
IDS_BYTES = 960
# Ten years, which is how an earlier release wrote "no delay".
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
    is_quorum: bool = False,
) -> tuple[Policy, ...]:
    """Build the policies that give each org in `delays` its retry delay, except for the `spared` ones.

    The default delay's policy lists them all. RabbitMQ applies one policy to a queue, so an org with its own
    delay is also in one of higher priority. `is_quorum` says that every fail queue is a quorum queue.
    """
    # Reading a queue counts as a delivery, and RabbitMQ 4.3 adds the count that the work queue reached.
    keys = {**settings.carry, "delivery-limit": NO_DELIVERY_LIMIT} if is_quorum else settings.carry

    def parts(name: str, orgs: set[int], priority: int, seconds: int) -> list[Policy]:
        definition = pairs({**keys, "message-ttl": seconds * 1000})
        return [
            Policy(part, _pattern(ids), priority, definition)
            for part, ids in _split(name, orgs, current).items()
            if ids or names.is_default_policy(part)  # Pulumi retains those, so they are never dropped
        ]

    current = list(current)
    delayed = delays.keys() - set(spared)
    by_delay: dict[int, set[int]] = defaultdict(set)
    for org in delayed:
        by_delay[delays[org]].add(org)
    policies = parts(names.DEFAULT_POLICY, delayed, settings.priority, default)
    for seconds in sorted(by_delay.keys() - {default}):
        name = f"{names.DEFAULT_POLICY}-{seconds}s"
        policies += parts(name, by_delay[seconds], settings.priority + 1, seconds)

    # Any other fail queue would get the next policy in line, which may be one that drops messages.
    own_loops = _as_many_as_fit(org for org in sorted(spared) if _has_own_loop(org, current))
    unless = rf"(?!({_ids(own_loops)})\.)" if own_loops else ""
    inert = pairs({**keys, "overflow": "drop-head"})  # a policy needs a key, and this is the default
    no_delay = Policy(names.NO_DELAY_POLICY, rf"^org\.{unless}[0-9]+\.fail$", settings.priority - 1, inert)
    return (*policies, no_delay)


def delayed_orgs(policies: Iterable[Policy]) -> set[int]:
    """Read back from the policies which orgs they give a delay."""
    return {
        org for policy in policies if names.is_default_policy(policy.name) for org in _listed_orgs(policy)
    }


def current_delays(policies: Iterable[Policy]) -> dict[int, int]:
    """Read back from the policies the delays of the orgs that have one of their own."""
    delays: dict[int, int] = {}
    for policy in policies:
        if names.is_our_policy(policy.name) and not names.is_default_policy(policy.name):
            seconds = int(dict(policy.definition).get("message-ttl", 0)) // 1000
            if seconds != WITHHELD_SECONDS:
                delays |= dict.fromkeys(_listed_orgs(policy), seconds)
    return delays


def without_orgs(policies: Iterable[Policy], orgs: Collection[int]) -> list[Policy]:
    """Give the parts of the default policy that list any of these orgs, as they must be without them."""
    return [
        replace(policy, pattern=_pattern(_listed_orgs(policy).difference(orgs)))
        for policy in policies
        if names.is_default_policy(policy.name) and not _listed_orgs(policy).isdisjoint(orgs)
    ]


def growing_first(policies: Iterable[Policy], current: Iterable[Policy]) -> list[Policy]:
    """Order changed policies so that an org is in its new policy before it leaves its old one."""
    before = {policy.name: policy for policy in current}

    def shrinks(policy: Policy) -> bool:
        old = before.get(policy.name, policy)
        if _is_catch_all(old):
            return not _is_catch_all(policy)
        return not _listed_orgs(old) <= _listed_orgs(policy)

    return sorted(policies, key=shrinks)


def _has_own_loop(org: int, policies: Iterable[Policy]) -> bool:
    """A policy with a dead-letter exchange is somebody's own retry loop, and is left to work."""
    loops = (policy for policy in policies if "dead-letter-exchange" in dict(policy.definition))
    return any(covers(policy, names.fail(org)) for policy in loops)


def _split(first: str, orgs: set[int], current: Iterable[Policy]) -> dict[str, set[int]]:
    """Share one delay's orgs among as many policies as their ids need: NAME, NAME-2, and so on.

    An org stays in the `current` part that lists it. Moving it would leave it a moment in neither.
    """
    parts: dict[str, set[int]] = {first: set()}
    for policy in current:
        if re.fullmatch(rf"{first}(-[0-9]+)?", policy.name):
            parts[policy.name] = _as_many_as_fit(sorted(orgs & _listed_orgs(policy)))
    unplaced = orgs.difference(*parts.values())
    for number in count(1):
        if not unplaced:
            break
        name = first if number == 1 else f"{first}-{number}"
        parts[name] = _as_many_as_fit([*sorted(parts.get(name, ())), *sorted(unplaced)])
        unplaced -= parts[name]
    return dict(sorted(parts.items()))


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


def _pattern(orgs: Iterable[int]) -> str:
    return rf"^org\.({_ids(orgs)})\.fail$"


def _is_catch_all(policy: Policy) -> bool:
    """Earlier releases wrote the default delay's policy so."""
    return "[0-9]" in policy.pattern


def _listed_orgs(policy: Policy) -> set[int]:
    return set() if _is_catch_all(policy) else set(map(int, re.findall("[0-9]+", policy.pattern)))
