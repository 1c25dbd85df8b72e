"""Pure rules for the ways in which the broker would drop a message that we read, put back or send."""

import re
from collections import defaultdict
from dataclasses import replace

from orgpipes.broker.message import QueuedMessage
from orgpipes.checks.backlogs import is_blocked
from orgpipes.topology import names
from orgpipes.topology.live import Live, LiveQueue
from orgpipes.topology.policies import effective_keys
from orgpipes.topology.routes import ROUTES
from orgpipes.topology.values import Binding

DEFAULT_DELIVERY_LIMIT = 20  # since RabbitMQ 4
HARMLESS_DELIVERY_LIMIT = 100_000_000  # one read a second would take years to reach it
SPARE_READS = 3  # for runs that are killed before they can park a message that is near the limit


def delivery_limit(live: Live, name: str) -> int | None:
    """Find how often a quorum queue lets a message be put back, even by a mere read, before it gives up."""
    if live.queues[name].type != "quorum":
        return None
    limits = [int(value) for _, key, value in _settings(live, name) if key == "delivery-limit"]
    if not limits and not live.version.startswith("3."):
        return DEFAULT_DELIVERY_LIMIT
    return min((limit for limit in limits if limit >= 0), default=None)


def is_harmless_to_read(live: Live, name: str) -> bool:
    """Say whether any number of reads leaves every message in the queue."""
    limit = delivery_limit(live, name)
    return live.queues[name].type != "stream" and (limit is None or limit >= HARMLESS_DELIVERY_LIMIT)


def times_put_back(message: QueuedMessage, limit: int) -> int:
    """Estimate how often this quorum queue has taken the message back.

    At the first read, RabbitMQ 4 reports the count that the message brought from its work queue instead.
    A true count that happens to look like that is one higher at the next read, and SPARE_READS allows for it.
    """
    is_from_work_queue = message.deliveries > limit or message.deliveries == message.retries
    return 0 if is_from_work_queue and limit > SPARE_READS else message.deliveries


def is_near_delivery_limit(message: QueuedMessage, limit: int) -> bool:
    return times_put_back(message, limit) >= max(limit - SPARE_READS, limit // 2)


def delay_seconds(live: Live, name: str) -> float | None:
    """Find how long a message that enters this queue now will wait."""
    delays = (float(value) / 1000 for _, key, value in _settings(live, name) if key == "message-ttl")
    return min(delays, default=None)


def looks_blocked(live: Live, name: str) -> bool:
    """Say whether, by the statistics, its first message outstays the delay."""
    return delay_seconds(live, name) is not None and is_blocked(name, live)


def can_return(live: Live, org: int, origin: str) -> bool:
    return Binding(names.retry(org), origin, origin) in live.bindings


def has_no_retry_loop(live: Live, org: int, name: str) -> bool:
    """Say whether this queue takes the org's messages and dead-letters nowhere, as with `retry: false`."""
    if name not in live.queues or "dead-letter-exchange" in effective_keys(name, live):
        return False
    stages = {names.exchange(org, stage) for stage in names.STAGES}
    return name.startswith((f"cus.{org}.", f"wrk.{org}.")) or any(
        binding.destination == name and binding.source in stages for binding in live.bindings
    )


def has_route(live: Live, topic_exchange: str, routing_key: str) -> bool:
    keys = (binding.key for binding in live.bindings if binding.source == topic_exchange)
    return any(_topic_pattern(key).fullmatch(f".{routing_key}") for key in keys)


def unbound(live: Live) -> dict[int, set[str]]:
    """List, by org, the keys that a waiting message may bear and that its retry exchange cannot route."""
    keys: dict[int, set[str]] = defaultdict(set)
    for name in live.queues:
        if (org := names.org_of(name)) is not None and name == names.fail(org):
            keys[org] |= {route.binding(org).destination for route in ROUTES}
        settings = effective_keys(name, live)
        exchange, key = settings.get("dead-letter-exchange", ""), settings.get("dead-letter-routing-key")
        if key and (org := names.org_of(exchange)) is not None and exchange == names.fail(org):
            keys[org].add(key)
    for binding in live.bindings:
        if (org := names.org_of(binding.source)) is not None and binding.source == names.retry(org):
            keys[org].discard(binding.key)
    return keys


def discards(live: Live, name: str) -> str | None:
    """Name the setting, if any, by which this queue would drop messages that sit in it."""
    settings = _settings(live, name)
    harmful = ["expires", "message-ttl"]
    if not any(key == "overflow" and value == "reject-publish" for _, key, value in settings):
        harmful += ["max-length", "max-length-bytes"]
    return next((f"{key} from {source}" for source, key, _ in settings if key in harmful), None)


def _topic_pattern(binding_key: str) -> re.Pattern[str]:
    """Translate a binding key into a pattern for routing keys in which every word follows a dot."""
    wildcards = {"#": r"(\.[^.]*)*", "*": r"\.[^.]*"}
    return re.compile("".join(wildcards.get(word, re.escape(f".{word}")) for word in binding_key.split(".")))


def _settings(live: Live, name: str) -> list[tuple[str, str, str]]:
    """List the source, key and value of all that the queue's arguments and both kinds of policy set."""
    queue = live.queues.get(name, LiveQueue(type=live.default_queue_type))
    settings = [("its arguments", key.removeprefix("x-"), value) for key, value in queue.traits]
    without_arguments = {name: LiveQueue(type=queue.type)}
    for source, policies in (("its policy", live.policies), ("its operator policy", live.operator_policies)):
        keys = effective_keys(name, replace(live, queues=without_arguments, policies=policies))
        settings += [(source, key, value) for key, value in keys.items()]
    return settings
