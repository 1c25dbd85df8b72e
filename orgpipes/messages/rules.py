"""Pure rules: where a message can be sent, and when the broker would drop one that we read or send."""

import re
import shlex
from dataclasses import replace

from orgpipes.broker.message import QueuedMessage
from orgpipes.checks.retry_loop import is_somebody_elses
from orgpipes.routes import table_queues
from orgpipes.text import some
from orgpipes.topology import names
from orgpipes.topology.live import Live
from orgpipes.topology.ownership import OrgQueues, dead_letter_exchange
from orgpipes.topology.policies import (
    NO_DELIVERY_LIMIT,
    catches_unrouted,
    effective_keys,
    imposed_keys,
    strongest,
)

DEFAULT_DELIVERY_LIMIT = 20  # since RabbitMQ 4
HARMLESS_DELIVERY_LIMIT = 100_000_000  # one read a second would take years to reach it
SPARE_READS = 3  # for runs that are killed before they can park a message that is near the limit


def parking_queues(live: Live, org: int, queues: OrgQueues) -> list[str]:
    """List where the org's messages are parked, leaving out a hand-made queue that is named org.N.dead."""
    ours = (name for name in queues.parked if name != names.dead(org) or not is_somebody_elses(org, live))
    return sorted(ours, reverse=True)  # org.N.dead comes last, as reading the others can add to it


def parking_arguments(live: Live) -> dict[str, object]:
    if live.default_queue_type == "quorum":
        return {"x-queue-type": "quorum", "x-delivery-limit": NO_DELIVERY_LIMIT}
    return {"x-queue-type": "classic"}


def delivery_limit(live: Live, queue: str) -> int | None:
    """Find how often a quorum queue lets a message be put back, even by a mere read, before it gives up."""
    if live.queues[queue].type != "quorum":
        return None
    default = -1 if live.version.startswith("3.") else DEFAULT_DELIVERY_LIMIT
    limit = int(imposed_keys(queue, live).get("delivery-limit", default))
    return limit if 0 <= limit < HARMLESS_DELIVERY_LIMIT else None


def how_to_lift_limit(live: Live, vhost: str, queue: str) -> str:
    if "delivery-limit" in imposed_keys(queue, live) or strongest(live.operator_policies, queue, live):
        return f"Set delivery-limit to {NO_DELIVERY_LIMIT} in each policy that applies to it."
    if names.is_fail_queue(queue) and live.default_queue_type == "quorum":
        return "To lift it, if all fail queues are quorum queues: orgpipes deploy"
    policy = (f"orgpipes-read-{queue}", f"^{re.escape(queue)}$", f'{{"delivery-limit":{NO_DELIVERY_LIMIT}}}')
    return f"To lift it: rabbitmqctl set_operator_policy --apply-to queues -p {shlex.join((vhost, *policy))}"


def is_near_delivery_limit(live: Live, message: QueuedMessage, limit: int) -> bool:
    """Say whether a few more reads would make the quorum queue give up on the message.

    At the first read, RabbitMQ reports the count that the message brought from its work queue. Before 4.3,
    that count is not held against it. A true count that looks like it is one higher at the next read.
    """
    is_from_work_queue = message.deliveries > limit or message.deliveries == message.retries
    starts_afresh = tuple(map(int, re.findall("[0-9]+", live.version)[:2])) < (4, 3)
    if is_from_work_queue and starts_afresh and limit > SPARE_READS:
        return False
    return message.deliveries >= max(limit - SPARE_READS, limit // 2)


def discards(live: Live, name: str) -> str | None:
    """Name the setting, if any, by which this queue would drop messages that sit in it."""
    keys = imposed_keys(name, live)
    harmful = ["expires", "message-ttl"]
    if keys.get("overflow") != "reject-publish":
        harmful += ["max-length", "max-length-bytes"]
    key = next((key for key in harmful if key in keys), None)
    if key is None:
        return None
    if key in effective_keys(name, replace(live, policies=())):
        return f"{key} from its arguments"
    return f"{key} from its {'policy' if key in effective_keys(name, live) else 'operator policy'}"


def keeps_unrouted(live: Live, exchange: str) -> bool:
    """Say whether what the exchange cannot route stays in orgpipes.unrouted, from where it can be read."""
    return catches_unrouted(exchange, live) and not discards(live, names.UNROUTED)


def risk_to_overdue(live: Live, org: int) -> str:
    """Say how a message whose queue is gone would be lost on leaving the org's fail queue, or give ""."""
    retry = names.retry(org)
    if catches_unrouted(retry, live):
        setting = discards(live, names.UNROUTED)
        return f"Some may go to {names.UNROUTED}, which gets {setting}." if setting else ""
    keys = set(table_queues(org))
    for queue in live.queues:
        if dead_letter_exchange(queue, live) == names.fail(org):
            keys.add(effective_keys(queue, live).get("dead-letter-routing-key", ""))
    keys -= {"", *(binding.key for binding in live.bindings if binding.source == retry)}
    if not keys:
        return ""
    return (
        f"RabbitMQ would drop those whose queue is gone, as {names.UNROUTED} does not catch them. "
        "Run orgpipes deploy with catchUnrouted on, or bind a queue of your own to "
        f"{retry} with the keys {some(sorted(keys), 20)}."
    )


def retry_exchange(live: Live, org: int, origin: str) -> str | None:
    """Find the exchange of the org, such as org.7.retry or org.7.mtt.retry, that leads back to a queue."""
    sources = (b.source for b in live.bindings if b.destination == b.key == origin)
    return min(
        (name for name in sources if names.org_of(name) == org and name.endswith(".retry")), default=None
    )


def has_route(live: Live, topic_exchange: str, routing_key: str) -> bool:
    keys = (binding.key for binding in live.bindings if binding.source == topic_exchange)
    return any(_topic_pattern(key).fullmatch(f".{routing_key}") for key in keys)


def _topic_pattern(binding_key: str) -> re.Pattern[str]:
    """Translate a binding key into a pattern for routing keys in which every word follows a dot."""
    wildcards = {"#": r"(\.[^.]*)*", "*": r"\.[^.]*"}
    return re.compile("".join(wildcards.get(word, re.escape(f".{word}")) for word in binding_key.split(".")))
