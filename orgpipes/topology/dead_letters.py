"""The objects that keep a message which RabbitMQ takes out of a work queue with no rejection.

A delivery limit, a length limit and a time to live all send a message to the org's fail queue. When its
delay ends there, RabbitMQ sees a cycle with no rejection in it, and drops the message. So we copy it first:

    org.N.fail (exchange) -> org.N.dead (exchange, which lets no rejection through) -> org.N.dead (queue)

Each org has its own exchange, since neither a message's key nor its headers tell whose loop it is in.
"""

import re

from orgpipes.settings.stack import RetryPolicy
from orgpipes.topology import names
from orgpipes.topology.live import Live
from orgpipes.topology.matching import covers
from orgpipes.topology.values import Binding, Exchange, Policy, Queue, Value, is_safeguard, pairs

CAUSES = ("delivery_limit", "expired", "maxlen")  # all of RabbitMQ's reasons but "rejected"
OLDEST_BROKER = (3, 13)  # the first to set x-last-death-reason
POLICY_PRIORITY = 2_000_000_000
MOST_ID_CHARACTERS = 900  # RabbitMQ refuses a pattern over 1,024 bytes
NO_DELIVERY_LIMIT = 1_000_000_000  # RabbitMQ 3.13 has no "unlimited"

_FILTERS = [pairs({"x-last-death-reason": cause, "x-match": "all-with-x"}) for cause in CAUSES]


def shared_objects(settings: RetryPolicy, live: Live) -> tuple[Value, ...]:
    """Build what all orgs share.

    The policies keep a catch-all policy off our own queues, where it would drop what they hold. A classic
    queue ignores the whole of the second one, since it has no delivery limit.
    """
    pattern, keys = _shielded_queues(live), {**settings.carry, "overflow": "reject-publish"}
    quorum_keys = keys | {"delivery-limit": NO_DELIVERY_LIMIT}
    return (
        Policy(names.DEAD_POLICY, pattern, POLICY_PRIORITY, pairs(dict(keys))),
        Policy(f"{names.DEAD_POLICY}-quorum", pattern, POLICY_PRIORITY + 1, pairs(dict(quorum_keys))),
    )


def _shielded_queues(live: Live) -> str:
    """Match our own queues, but for those that somebody has given a policy of their own."""
    patterns = [r"org\.[0-9]+\.dead"]
    parked = (name for name in sorted(live.queues) if name.endswith(".parked"))
    theirs = "|".join(str(names.org_of(name)) for name in parked if _has_own_policy(name, live))
    if not _has_own_policy(names.parked(0), live) and len(theirs) <= MOST_ID_CHARACTERS:
        patterns.append(rf"org\.(?!({theirs})\.)[0-9]+\.parked" if theirs else r"org\.[0-9]+\.parked")
    if not _has_own_policy(names.UNROUTED, live):
        patterns.append(re.escape(names.UNROUTED))
    return f"^({'|'.join(patterns)})$"


def _has_own_policy(queue: str, live: Live) -> bool:
    """A policy that covers Proca's queues as well is a catch-all."""
    org = names.org_of(queue) or 0
    procas = (names.fail(org), f"cus.{org}.deliver")
    foreign = (policy for policy in live.policies if not is_safeguard(policy))
    return any(
        covers(policy, queue) and not any(covers(policy, name) for name in procas) for policy in foreign
    )


def objects_of(org: int) -> tuple[Value, ...]:
    dead = names.dead(org)
    return (
        Exchange(dead, "headers"),
        Queue(dead),
        *(Binding(dead, dead, "", arguments=arguments) for arguments in _FILTERS),
        Binding(names.fail(org), dead, "", to_exchange=True),
    )


def are_kept(org: int, live: Live) -> bool:
    """Tell whether the broker has the whole way to the org's queue today."""
    return all(map(live.has, objects_of(org)))


def is_supported(version: str) -> bool:
    """Tell whether this broker can keep them. One whose version is not known is taken to be current."""
    numbers = tuple(map(int, re.findall("[0-9]+", version)[:2]))
    return not numbers or numbers >= OLDEST_BROKER
