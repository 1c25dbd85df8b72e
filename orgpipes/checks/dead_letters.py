"""Messages that leave a work queue with neither an ack nor a rejection, and whether they are kept."""

from collections import defaultdict
from collections.abc import Iterator

from orgpipes.checks.backlogs import how_to_release
from orgpipes.checks.finding import Finding
from orgpipes.settings.stack import Settings
from orgpipes.text import count, some
from orgpipes.topology import dead_letters, names
from orgpipes.topology.fleet import Fleet
from orgpipes.topology.live import Live, LiveExchange, LiveQueue
from orgpipes.topology.matching import depth, imposed_keys, is_within_reach
from orgpipes.topology.routes import ROUTES
from orgpipes.topology.values import Binding, is_safeguard

# The keys with which a queue dead-letters a message by itself, each with RabbitMQ's name for the cause.
_CAUSES = {
    "delivery-limit": "delivery_limit",
    "max-length": "maxlen",
    "max-length-bytes": "maxlen",
    "message-ttl": "expired",
}
_DEFAULT_DELIVERY_LIMIT = "20"  # of quorum queues, since RabbitMQ 4
_OUR_EXCHANGE = LiveExchange("headers")


def kept_dead_letters(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    """Report each org's dead letters. No message is read, so the cause is told from its queues' settings."""
    holding = {
        org: queue.messages
        for name, queue in live.queues.items()
        if queue.messages and (org := names.org_of(name)) is not None and name == names.dead(org)
    }
    queues = work_queues(fleet, live) if holding else {}
    for org, messages in holding.items():
        causes = [cause for name in queues.get(org, ()) for cause in _causes_in(name, live)]
        cause = some(causes, 3) or "a message's own expiration, or a policy that has gone since"
        yield Finding(
            "dead-letters",
            names.dead(org),
            f"holds {count(messages, 'message')} that nobody rejected and nothing retries. "
            f"The cause: {cause}.",
            f"Mend the cause. {how_to_release(names.dead(org), 'park')}",
            org,
            size=messages,
        )


def unkept_dead_letters(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    """Report where this broker could keep dead letters, and does not."""
    if not fleet.shared.dead_letters:
        return
    for org, topology in fleet.orgs.items():
        name = names.dead(org)
        if is_somebody_elses(org, live):
            fact, remedy = (
                "is not as we declare it, so it is somebody else's.",
                "Empty it, delete it, and deploy.",
            )
        elif live.max_queues is not None and name not in live.queues and not topology.dead_letters:
            fact = "has no room under max-queues, so a limit set on a work queue would lose messages."
            remedy = "Raise the limit, and deploy again."
        else:
            continue
        yield Finding("dead-letters-not-kept", name, fact, remedy, org)


def expiring_queues(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    for org, name, keys in _queues_with("expires", fleet, live):
        fact = (
            f"has expires={keys['expires']}: once unused for that many ms, it is deleted with its messages."
        )
        yield Finding("queue-expires", name, fact, "Keep that key off Proca's queues.", org)


def dropped_rejections(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    for org in fleet.orgs:
        fail = names.fail(org)
        if fail in live.queues and Binding(fail, fail, "") not in live.bindings:
            fact = "is not bound to its exchange, so every message that the org's consumers reject is lost."
            yield Finding("rejections-dropped", fail, fact, "Run: orgpipes deploy", org)


def is_fail_queue_unbound(org: int, live: Live) -> bool:
    fail = names.fail(org)
    return fail in live.exchanges and fail in live.queues and Binding(fail, fail, "") not in live.bindings


def is_somebody_elses(org: int, live: Live) -> bool:
    traits = live.queues.get(names.dead(org), LiveQueue()).traits
    exchange = live.exchanges.get(names.dead(org), _OUR_EXCHANGE)
    return exchange != _OUR_EXCHANGE or any(key != "x-queue-type" for key, _ in traits)


def delays_that_would_drop(fleet: Fleet, live: Live) -> dict[int, tuple[str, str]]:
    """Find the orgs for which a retry delay would lose messages. Give each one's cause and remedy."""
    found = {}
    for org, name, keys in _queues_with("overflow", fleet, live):
        # A quorum queue takes a dead letter even when it is full.
        refuses = keys["overflow"] == "reject-publish" and _type_of(name, live) == "classic"
        if refuses and is_within_reach(keys, depth(name, live) + depth(names.fail(org), live)):
            cause = f"{name} has overflow=reject-publish, so it would refuse a retry while it is full"
            found[org] = cause, "Remove that key from its policy, or raise the length limit."
    if dead_letters.is_supported(live.version):
        remedy = "Mend what the org's other findings report, and deploy; or remove that limit."
    else:
        remedy = f"RabbitMQ {live.version} is too old to keep them. Upgrade to 3.13.3, or remove that limit."
    unkept = [org for org in fleet.delays if not _will_be_kept(org, fleet, live)]
    queues = work_queues(fleet, live) if unkept else {}
    for org in unkept:
        # Proca declares another of its queues as soon as a flag is turned on.
        possible = (*queues.get(org, ()), *(route.binding(org).destination for route in ROUTES))
        if cause := next((cause for name in possible for cause in _causes_in(name, live)), None):
            found[org] = f"{cause}, and nothing keeps such dead letters", remedy
    return found


def work_queues(fleet: Fleet, live: Live) -> dict[int, list[str]]:
    """List by org the queues, wanted or live, that dead-letter to its fail exchange."""
    arguments = {queue.name: queue.arguments for topology in fleet.orgs.values() for queue in topology.queues}
    arguments |= {name: queue.traits for name, queue in live.queues.items()}
    queues = defaultdict(list)
    for name, pairs in arguments.items():
        exchange = dict(pairs).get("x-dead-letter-exchange", "")
        if (org := names.org_of(exchange)) is not None and exchange == names.fail(org):
            queues[org].append(name)
    return queues


def _will_be_kept(org: int, fleet: Fleet, live: Live) -> bool:
    is_planned = org in fleet.orgs and bool(fleet.orgs[org].dead_letters)
    return is_planned or dead_letters.are_kept(org, live)


def _type_of(queue: str, live: Live) -> str:
    return live.queues[queue].type if queue in live.queues else live.default_queue_type


def _causes_in(queue: str, live: Live) -> list[str]:
    keys = imposed_keys(queue, live)
    if _type_of(queue, live) == "quorum" and not live.version.startswith("3."):
        keys.setdefault("delivery-limit", _DEFAULT_DELIVERY_LIMIT)
    limits = {key: keys[key] for key in _CAUSES if key in keys and not keys[key].startswith("-")}
    if not is_within_reach(keys, depth(queue, live)):
        limits = {key: text for key, text in limits.items() if _CAUSES[key] != "maxlen"}
    return [f"{queue} has {key}={text} ({_CAUSES[key]})" for key, text in limits.items()]


def _queues_with(key: str, fleet: Fleet, live: Live) -> Iterator[tuple[int, str, dict[str, str]]]:
    """Find the work queues that get this key. Usually nothing sets it, which is quick to see."""
    foreign = (policy for policy in (*live.policies, *live.operator_policies) if not is_safeguard(policy))
    in_use = {pair[0] for policy in foreign for pair in policy.definition}
    in_use |= {pair[0].removeprefix("x-") for queue in live.queues.values() for pair in queue.traits}
    if key not in in_use:
        return
    for org, queues in work_queues(fleet, live).items():
        for name in queues:
            if key in (keys := imposed_keys(name, live)):
                yield org, name, keys
