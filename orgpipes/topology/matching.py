"""Works out which policy RabbitMQ gives a queue or an exchange.

It is the one of the highest priority that matches the name and has only keys that suit the queue's type.
"""

import re
from collections.abc import Iterable, Mapping
from functools import cache

from orgpipes.topology import names
from orgpipes.topology.live import Live, LiveQueue
from orgpipes.topology.values import Policy

# The policy keys that only some types of queue support.
_STREAM = {"max-age", "stream-max-segment-size-bytes", "initial-cluster-size"}
_JMS = {"selector-fields", "selector-field-max-bytes"}
_QUORUM = {"delivery-limit", "dead-letter-strategy", "target-group-size"}
_QUORUM |= {"max-in-memory-length", "max-in-memory-bytes"}
_CLASSIC = {"max-priority", "queue-mode", "queue-master-locator", "ha-mode", "ha-params", "ha-sync-mode"}
_CLASSIC |= {"ha-promote-on-shutdown", "ha-promote-on-failure"}
_CLASSIC_AND_QUORUM = {"expires", "message-ttl", "max-length", "overflow"}
_CLASSIC_AND_QUORUM |= {"dead-letter-exchange", "dead-letter-routing-key"}
_UNSUPPORTED = {
    "classic": _STREAM | _JMS | _QUORUM,
    "quorum": _STREAM | _JMS | _CLASSIC,
    "stream": _CLASSIC | _QUORUM | _CLASSIC_AND_QUORUM,
}

# Where an argument, a policy and an operator policy set one of these, the lowest value applies.
_LIMITS = {"message-ttl", "expires", "max-length", "max-length-bytes", "delivery-limit"}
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
    kind = live.queues[queue].type if queue in live.queues else live.default_queue_type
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
    matching = [
        policy
        for policy in policies
        if policy.apply_to in ("all", "exchanges") and _compiled(policy.pattern).search(exchange)
    ]
    return _of_highest_priority(matching)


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


def is_within_reach(keys: Mapping[str, str], messages: int) -> bool:
    """Tell whether a queue with these keys, which holds or awaits so many messages, may soon be full."""
    sizes = {"max-length": 1, "max-length-bytes": MESSAGE_BYTES}
    limits = (int(keys[key]) // size for key, size in sizes.items() if keys.get(key, "").isdecimal())
    return any(limit < 2 * messages + HEADROOM for limit in limits)


def depth(queue: str, live: Live) -> int:
    return live.queues.get(queue, LiveQueue()).messages or 0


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
