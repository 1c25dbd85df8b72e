"""Whether a message that leaves a work queue without an ack is kept, and which orgs therefore get no delay.

A delay can lose two kinds. A dead letter that nobody rejected is dropped unless org.N.dead has a copy.
A rejected message with no way back to its queue is dropped unless the queue for unrouted messages takes it.
Without a delay, both stay in the fail queue.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from orgpipes.checks.finding import Finding
from orgpipes.checks.health import how_to_release
from orgpipes.checks.obstacles import conflicts, queue_limit
from orgpipes.config.stack import Settings
from orgpipes.routes import table_queues
from orgpipes.text import count, some
from orgpipes.topology import names, safeguards
from orgpipes.topology.fleet import Fleet, fail_binding
from orgpipes.topology.live import Live, LiveExchange, LiveQueue
from orgpipes.topology.policies import (
    catches_unrouted,
    delayed_orgs,
    effective_keys,
    imposed_keys,
    is_within_reach,
)
from orgpipes.topology.values import Binding, is_safeguard

# The keys with which a queue dead-letters a message by itself, each with RabbitMQ's name for the cause.
_CAUSES = {
    "delivery-limit": "delivery_limit",
    "max-length": "maxlen",
    "max-length-bytes": "maxlen",
    "message-ttl": "expired",
}
_DEFAULT_DELIVERY_LIMIT = "20"  # of quorum queues, since RabbitMQ 4
_NO_FAIL_QUEUE = "it does not exist"  # the org's own error tells of that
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
        causes = [cause for name in queues.get(org, ()) for cause in _causes_in(name, org, live)]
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
            fact = "is not as we declare it, so it is somebody else's."
            yield Finding("safeguard-missing", name, fact, "Empty it, delete it, and deploy.", org)
        elif _lacks_room(org, live) and not topology.dead_letters:
            fact = (
                "has no room under max-queues beside Proca's, so a limit on a work queue can lose messages."
            )
            yield Finding("safeguard-missing", name, fact, "Raise the limit, and deploy again.", org)


def expiring_queues(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    for org, name, keys in _queues_with("expires", fleet, live):
        fact = (
            f"has expires={keys['expires']}: once unused for that many ms, it is deleted with its messages."
        )
        yield Finding("queue-expires", name, fact, "Keep that key off Proca's queues.", org)


def dropped_rejections(fleet: Fleet, live: Live) -> Iterator[Finding]:
    for org in fleet.orgs:
        fail = names.fail(org)
        if fail in live.queues and fail_binding(org) not in live.bindings:
            fact = "is not bound to its exchange, so every message that the org's consumers reject is lost."
            yield Finding("rejections-dropped", fail, fact, "Run: orgpipes deploy", org)


def is_fail_queue_unbound(org: int, live: Live) -> bool:
    fail = names.fail(org)
    return fail in live.exchanges and fail in live.queues and fail_binding(org) not in live.bindings


def is_somebody_elses(org: int, live: Live) -> bool:
    traits = live.queues.get(names.dead(org), LiveQueue()).traits
    exchange = live.exchanges.get(names.dead(org), _OUR_EXCHANGE)
    return exchange != _OUR_EXCHANGE or any(key != "x-queue-type" for key, _ in traits)


def _delays_that_would_drop(fleet: Fleet, live: Live) -> dict[int, tuple[str, str]]:
    """Find the orgs for which a retry delay would lose messages. Give each one's cause and remedy."""
    found = {}
    for org, name, keys in _queues_with("overflow", fleet, live):
        # A quorum queue takes a dead letter even when it is full.
        refuses = keys["overflow"] == "reject-publish" and live.type_of(name) == "classic"
        if refuses and is_within_reach(keys, held := _held(org, [name, names.fail(org)], live)):
            cause = f"{name} has overflow=reject-publish, so it would refuse a retry while it is full"
            other_way = (
                "deploy once the broker counts its messages" if held is None else "raise the length limit"
            )
            found[org] = cause, f"Remove that key from its policy, or {other_way}."
    unkept = [org for org in fleet.delays if not _will_be_kept(org, fleet, live)]
    queues = work_queues(fleet, live) if unkept else {}
    for org in unkept:
        if not safeguards.can_keep_dead_letters(live.version):
            remedy = (
                f"RabbitMQ {live.version} is too old to keep them. Upgrade to 3.13.3, or remove that limit."
            )
        elif _lacks_room(org, live):
            remedy = "Raise max-queues, and deploy; or remove that limit."
        else:
            cause = f"the way to {names.dead(org)}, which keeps its dead letters, is missing"
            found[org] = cause, "Mend what the org's other findings report, and deploy."
            continue
        # This broker cannot keep them at all. The org has retries while none of its queues can make any,
        # which includes those that Proca declares as soon as a flag is turned on.
        possible = (*queues.get(org, ()), *table_queues(org))
        if limit := next((cause for name in possible for cause in _causes_in(name, org, live)), None):
            found[org] = f"{limit}, and nothing keeps such dead letters", remedy
    return found


def _held(org: int, queues: list[str], live: Live) -> int | None:
    """Count what these queues hold. None means that they may be full, for all that is known.

    A new queue has no count for some seconds, which must not cost its org the delay. But a count that is
    missing never gives back a delay that was withheld.
    """
    if any(live.queues.get(name, LiveQueue()).messages is None for name in queues):
        was_withheld = org in live.org_records and org not in delayed_orgs(live.policies)
        if live.statistics_off or was_withheld:
            return None
    return sum(map(live.depth, queues))


def _lacks_room(org: int, live: Live) -> bool:
    """Tell whether max-queues can be why the org's dead letters are not kept."""
    return live.max_queues is not None and names.dead(org) not in live.queues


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
    return is_planned or safeguards.has_dead_letter_objects(org, live)


def _causes_in(queue: str, org: int, live: Live) -> list[str]:
    keys = imposed_keys(queue, live)
    if live.type_of(queue) == "quorum" and not live.version.startswith("3."):
        keys.setdefault("delivery-limit", _DEFAULT_DELIVERY_LIMIT)
    limits = {key: keys[key] for key in _CAUSES if key in keys and not keys[key].startswith("-")}
    if not is_within_reach(keys, _held(org, [queue], live)):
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


def stranded(queues: Iterable[str], live: Live) -> Iterator[tuple[str, int, str | None]]:
    """Find the queues that dead-letter to an org's fail exchange with no way back; give each org and key."""
    for name in queues:
        keys = effective_keys(name, live)
        fail, key = keys.get("dead-letter-exchange", ""), keys.get("dead-letter-routing-key")
        org = names.org_of(fail)
        if org is None or fail != names.fail(org):
            continue
        ways_back = [Binding(names.retry(org), queue, key) for queue in (name, key)] if key else []
        if live.bindings.isdisjoint(ways_back):
            yield name, org, key


def dead_ends(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    """Report the dead ends among the queues that we do not declare."""
    wanted = fleet.queue_names()
    others = (name for name in live.queues.keys() - wanted if not names.is_for_dead_letters(name))
    for name, org, key in stranded(sorted(others), live):
        fail, retry = names.fail(org), names.retry(org)
        remedy = f"Bind it to {retry} with the key {key or name}"
        if not key:
            remedy += f", and give it a policy with dead-letter-routing-key={name}"
        remedy += "."
        fact = f"dead-letters to {fail}, and nothing leads back from {retry}"
        has_delay = fail in live.queues and "message-ttl" in effective_keys(fail, live)
        if has_delay and not catches_unrouted(retry, live):
            yield Finding("retry-dropped", name, f"{fact}: its rejected messages are dropped.", remedy, org)
        elif _will_be_caught(org, fleet, live):
            fact += f": its rejected messages go to {names.UNROUTED}."
            yield Finding("retry-unrouted", name, fact, remedy, org)
        elif (fail in wanted or fail in live.queues) and org not in fleet.spared:
            fact += ": with a delay and nothing to catch them, its rejected messages would be dropped."
            yield Finding("retry-dead-end", name, fact, remedy, org)


def broken_loops(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    for org, (cause, remedy) in withheld_delays(fleet, live, settings).items():
        if cause != _NO_FAIL_QUEUE:
            fact = f"is left out of the retry policy, which would lose or misroute its messages: {cause}."
            yield Finding("retry-withheld", names.fail(org), fact, remedy, org)


def withheld_delays(fleet: Fleet, live: Live, settings: Settings) -> dict[int, tuple[str, str]]:
    """Find the orgs that get no delay, each with the cause and the remedy.

    Either a delay would drop messages, or the org's loop is broken and this run leaves it so.
    """
    errors = (finding for rule in (conflicts, queue_limit) for finding in rule(fleet, live, settings))
    blocked = {finding.org for finding in errors if finding.blocks_org}
    withheld = _delays_that_would_drop(fleet.without_dead_letters(fleet.orgs.keys() & blocked), live)
    for org in fleet.delays.keys() - (fleet.orgs.keys() - blocked):
        if cause := _why_broken(org, fleet, live):
            remedy = "Resolve the org's error." if org in blocked else "Its org is gone: see orgpipes prune."
            withheld[org] = cause, remedy
    return dict(sorted(withheld.items()))


def _why_broken(org: int, fleet: Fleet, live: Live) -> str | None:
    retry = names.retry(org)
    if names.fail(org) not in live.queues:
        return _NO_FAIL_QUEUE
    arguments = dict(live.queues[names.fail(org)].traits)  # not a policy's keys, which ours would displace
    if arguments.get("x-dead-letter-exchange") != retry or "x-dead-letter-routing-key" in arguments:
        return f"it does not dead-letter to {retry} with each message's own key"
    if retry not in live.exchanges or live.exchanges[retry].type != "direct":
        return f"{retry} is missing, or is not a direct exchange"
    if safeguards.can_keep_dead_letters(live.version) and not safeguards.has_dead_letter_objects(org, live):
        return f"the way to {names.dead(org)}, which keeps its dead letters, is missing"
    if _will_be_caught(org, fleet, live):
        return None
    queues = (queue.name for queue in fleet.orgs[org].queues) if org in fleet.orgs else ()
    return next((f"nothing leads back to {name}" for name, _, _ in stranded(queues, live)), None)


def _will_be_caught(org: int, fleet: Fleet, live: Live) -> bool:
    """Tell whether, after this run, what the org's retry exchange cannot route is kept."""
    retry = names.retry(org)
    has_own_arguments = retry in live.exchanges and live.exchanges[retry].traits
    rival = safeguards.rival_policy(retry, fleet.shared.policies, live)
    return fleet.catches_unrouted and not has_own_arguments and rival is None
