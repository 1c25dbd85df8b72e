"""The objects that keep what RabbitMQ would otherwise drop: dead letters, and messages with no route.

A delivery limit, a length limit and a time to live all send a message to the org's fail queue. When its
delay ends there, RabbitMQ sees a cycle with no rejection in it, and drops the message. So we copy it first:

    org.N.fail (exchange) -> org.N.dead (exchange, which lets no rejection through) -> org.N.dead (queue)

Each org has its own exchange, since neither a message's key nor its headers tell whose loop it is in.

An alternate exchange keeps the confirmations and retries that have no route. It never covers `deliver` or
`event`: Proca publishes every signature there whether or not anyone listens, so it would hoard personal data.
"""

import re
from collections.abc import Iterable

from orgpipes.config.stack import RetryPolicy
from orgpipes.topology import names
from orgpipes.topology.live import Live
from orgpipes.topology.policies import (
    NO_DELIVERY_LIMIT,
    covers,
    covers_any_exchange,
    is_only_for_queues,
    strongest_for_exchange,
)
from orgpipes.topology.values import Binding, Exchange, Policy, Queue, Value, is_safeguard, pairs

UNREJECTED_CAUSES = ("delivery_limit", "expired", "maxlen")  # all of RabbitMQ's reasons but "rejected"
OLDEST_BROKER = (3, 13)  # the first to set x-last-death-reason
POLICY_PRIORITY = 2_000_000_000
LOWEST_PRIORITY = -1_000_000_000
MOST_ID_CHARACTERS = 900  # RabbitMQ refuses a pattern over 1,024 bytes

_FILTERS = [pairs({"x-last-death-reason": cause, "x-match": "all-with-x"}) for cause in UNREJECTED_CAUSES]


def shield_policies(settings: RetryPolicy, live: Live) -> tuple[Value, ...]:
    """Build the policies that keep a catch-all policy off our own queues, where it would drop what they hold.

    A classic queue ignores the whole of the second one, since it has no delivery limit.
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


def dead_letter_objects(org: int) -> tuple[Value, ...]:
    dead = names.dead(org)
    return (
        Exchange(dead, "headers"),
        Queue(dead),
        *(Binding(dead, dead, "", arguments=arguments) for arguments in _FILTERS),
        Binding(names.fail(org), dead, "", to_exchange=True),
    )


def has_dead_letter_objects(org: int, live: Live) -> bool:
    """Tell whether the broker has the whole way to the org's queue today."""
    return all(map(live.has, dead_letter_objects(org)))


def can_keep_dead_letters(version: str) -> bool:
    """A broker whose version is not known is taken to be current."""
    numbers = tuple(map(int, re.findall("[0-9]+", version)[:2]))
    return not numbers or numbers >= OLDEST_BROKER


UNROUTED_EXCHANGE = Exchange(names.UNROUTED, "fanout")
# Classic whatever the vhost's default, because a quorum queue drops a message that was read 20 times.
UNROUTED_QUEUE = Queue(names.UNROUTED, (("x-queue-type", "classic"),))
UNROUTED_BINDING = Binding(names.UNROUTED, names.UNROUTED, "")
_ALTERNATE_EXCHANGE = ("alternate-exchange", names.UNROUTED)


def covered_exchanges(org: int) -> tuple[str, ...]:
    return names.exchange(org, "confirm.supporter"), names.exchange(org, "confirm.action"), names.retry(org)


def unrouted_policy(orgs: Iterable[int], current: Iterable[Policy]) -> Policy:
    """Build the policy that names the alternate exchange.

    RabbitMQ applies one policy to an exchange. Ours displaces only those that do nothing there, such as a
    host's length limit for everything.
    """
    exchanges = [name for org in orgs for name in covered_exchanges(org)]
    others = (policy for policy in current if policy.name != names.UNROUTED_POLICY)
    theirs = [policy for policy in others if covers_any_exchange(policy, exchanges)]
    priority = max(
        (policy.priority + 1 for policy in theirs if is_only_for_queues(policy)), default=LOWEST_PRIORITY
    )
    if any(policy.priority <= priority and not is_only_for_queues(policy) for policy in theirs):
        priority = LOWEST_PRIORITY
    pattern = r"^org\.[0-9]+\.(confirm\.supporter|confirm\.action|retry)$"
    return Policy(names.UNROUTED_POLICY, pattern, priority, (_ALTERNATE_EXCHANGE,), "exchanges")


def rival_policy(exchange: str, wanted: Iterable[Policy], live: Live) -> Policy | None:
    """Find the policy that keeps the `wanted` one from an exchange, unless it sends to our queue as well."""
    others = [policy for policy in live.policies if policy.name != names.UNROUTED_POLICY]
    rivals = strongest_for_exchange([*wanted, *others], exchange)
    return next((policy for policy in rivals if _ALTERNATE_EXCHANGE not in policy.definition), None)
