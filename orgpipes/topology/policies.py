"""Which policy RabbitMQ gives a queue or an exchange, and the policies that set each org's retry delay.

RabbitMQ applies the one of the highest priority that matches the name and has only keys that suit the type.

Ours list their orgs by id. A delay can drop a dead letter, so an org that only Proca has declared must not
get one before a run has added what keeps those.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cache
from itertools import count

from orgpipes.config.stack import RetryPolicy, Tier
from orgpipes.topology import names
from orgpipes.topology.live import Live
from orgpipes.topology.values import Policy, pairs

# The policy keys that only some types of queue support.
_STREAM = {"max-age", "stream-max-segment-size-bytes", "initial-cluster-size"}
_JMS = {"selector-fields", "selector-field-max-bytes"}
_QUORUM = {"delivery-limit", "dead-letter-strategy", "target-group-size"}
_QUORUM |= {"max-in-memory-length", "max-in-memory-bytes"}
_CLASSIC = {"max-priority", "queue-mode", "queue-master-locator", "ha-mode", "ha-params", "ha-sync-mode"}
_CLASSIC |= {"ha-promote-on-shutdown", "ha-promote-on-failure"}
_CLASSIC_AND_QUORUM = {"expires", "message-ttl", "max-length", "overflow"}
_CLASSIC_AND_QUORUM |= {"dead-letter-exchange", "dead-letter-routing-key"}
_QUEUE_KEYS = _STREAM | _JMS | _QUORUM | _CLASSIC | _CLASSIC_AND_QUORUM
_QUEUE_KEYS |= {
    "max-length-bytes",
    "consumer-timeout",
    "queue-leader-locator",
    "queue-version",
    "ha-sync-batch-size",
}
_UNSUPPORTED = {
    "classic": _STREAM | _JMS | _QUORUM,
    "quorum": _STREAM | _JMS | _CLASSIC,
    "stream": _CLASSIC | _QUORUM | _CLASSIC_AND_QUORUM,
}

# Where an argument, a policy and an operator policy set one of these, the lowest value applies.
_LIMITS = {"message-ttl", "expires", "max-length", "max-length-bytes", "delivery-limit"}
NO_DELIVERY_LIMIT = 1_000_000_000  # RabbitMQ 3.13 has no "unlimited"
# A length limit is out of reach if it leaves room for twice what the org holds, and this many messages more.
HEADROOM = 100_000
MESSAGE_BYTES = 10_000  # a generous guess, as the survey has no sizes


@cache
def unsupported_keys(kind: str, version: str) -> frozenset[str]:
    """Return the policy keys that a type of queue lacks. The broker ignores a whole policy that has one."""
    keys = frozenset(_UNSUPPORTED.get(kind, ()))
    if kind == "classic" and version.startswith("3."):
        return keys | {"queue-leader-locator"}
    return keys


def strongest(policies: Iterable[Policy], queue: str, live: Live) -> list[Policy]:
    """Return the policy that the queue gets; several where they tie."""
    kind = live.type_of(queue)
    kinds = ("all", "queues", "streams" if kind == "stream" else f"{kind}_queues")
    unsupported = unsupported_keys(kind, live.version)
    matching = [
        policy
        for policy in policies
        if policy.apply_to in kinds
        and _compiled(policy.pattern).search(queue)
        and unsupported.isdisjoint(dict(policy.definition))
    ]
    return _of_highest_priority(matching)


def covers(policy: Policy, queue: str) -> bool:
    """Tell whether the policy is for queues of this name, whichever policy they get in the end."""
    return policy.apply_to != "exchanges" and _compiled(policy.pattern).search(queue) is not None


def strongest_for_exchange(policies: Iterable[Policy], exchange: str) -> list[Policy]:
    """Return the policy that the exchange gets; several where they tie."""
    return _of_highest_priority([policy for policy in policies if covers_any_exchange(policy, [exchange])])


def covers_any_exchange(policy: Policy, exchanges: Iterable[str]) -> bool:
    return policy.apply_to in ("all", "exchanges") and any(map(_compiled(policy.pattern).search, exchanges))


def is_only_for_queues(policy: Policy) -> bool:
    return all(key in _QUEUE_KEYS for key, _ in policy.definition)


def catches_unrouted(exchange: str, live: Live) -> bool:
    """Say whether a message that the exchange cannot route is sure to reach the queue orgpipes.unrouted."""
    if exchange not in live.exchanges or not live.has_unrouted_queue:
        return False
    arguments = dict(live.exchanges[exchange].traits)
    if "alternate-exchange" in arguments:  # an argument beats a policy
        return arguments["alternate-exchange"] == names.UNROUTED
    policies = strongest_for_exchange(live.policies, exchange)
    return {dict(policy.definition).get("alternate-exchange") for policy in policies} == {names.UNROUTED}


def effective_keys(queue: str, live: Live) -> dict[str, str]:
    """Return what its policy and its own arguments set on a queue today, spelled as in a policy."""
    keys = dict(pair for policy in strongest(live.policies, queue, live) for pair in policy.definition)
    arguments = live.queues[queue].traits if queue in live.queues else ()
    return _merged(keys, ((key.removeprefix("x-"), value) for key, value in arguments))


def imposed_keys(queue: str, live: Live) -> dict[str, str]:
    """Return all that is set on a queue, an operator policy's keys included."""
    operators = strongest(live.operator_policies, queue, live)
    return _merged(effective_keys(queue, live), (pair for policy in operators for pair in policy.definition))


def is_within_reach(keys: Mapping[str, str], messages: int | None) -> bool:
    """Tell whether a queue with these keys, which holds or awaits so many messages, may soon be full.

    With no count, any limit is within reach.
    """
    sizes = {"max-length": 1, "max-length-bytes": MESSAGE_BYTES}
    limits = (int(keys[key]) // size for key, size in sizes.items() if keys.get(key, "").isdecimal())
    return any(messages is None or limit < 2 * messages + HEADROOM for limit in limits)


def _merged(keys: dict[str, str], stronger: Iterable[tuple[str, str]]) -> dict[str, str]:
    for key, text in stronger:
        if key in _LIMITS and keys.get(key, "").isdecimal():  # a negative limit is none
            keys[key] = min(keys[key], text, key=int) if text.isdecimal() else keys[key]
        else:
            keys[key] = text
    return keys


def _of_highest_priority(policies: list[Policy]) -> list[Policy]:
    highest = max((policy.priority for policy in policies), default=0)
    return [policy for policy in policies if policy.priority == highest]


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    """Compile a policy's pattern. One that Python would misread matches every name.

    The broker's patterns are PCRE, and a needless stop is better than a lost retry.
    """
    try:
        return re.compile("" if "[:" in pattern else pattern)
    except re.error:
        return re.compile("")


# The retry delay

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
