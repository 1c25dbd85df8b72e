"""Rejected messages that enter an org's retry loop and cannot leave it.

Without a delay they stay in the fail queue. With one, they go to the queue for unrouted messages. Where that
does not catch them, the broker drops them, so the run stops or the org gets no delay.
"""

from collections.abc import Iterable, Iterator

from orgpipes.checks.capacity import queue_limit
from orgpipes.checks.conflicts import conflicts
from orgpipes.checks.dead_letters import delays_that_would_drop
from orgpipes.checks.finding import Finding
from orgpipes.settings.stack import Settings
from orgpipes.topology import names
from orgpipes.topology.dead_letters import are_kept, is_supported
from orgpipes.topology.fleet import Fleet
from orgpipes.topology.live import Live
from orgpipes.topology.matching import catches_unrouted, effective_keys
from orgpipes.topology.unrouted import rival_policy
from orgpipes.topology.values import Binding

_NO_FAIL_QUEUE = "it does not exist"  # the org's own error tells of that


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
        fact = f"dead-letters to {fail}, and nothing leads back from {retry}"
        has_delay = fail in live.queues and "message-ttl" in effective_keys(fail, live)
        is_dropping = has_delay and not catches_unrouted(retry, live)
        if _will_be_caught(org, fleet, live) and not is_dropping:
            fact += f": its rejected messages go to {names.UNROUTED}."
            yield Finding("retry-unrouted", name, fact, f"{remedy}.", org)
        elif is_dropping:
            yield Finding(
                "retry-dropped", name, f"{fact}: its rejected messages are dropped.", f"{remedy}.", org
            )
        elif (fail in wanted or fail in live.queues) and org not in fleet.spared:
            fact += ": with a delay and nothing to catch them, its rejected messages would be dropped."
            yield Finding("retry-dead-end", name, fact, f"{remedy}.", org)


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
    withheld = delays_that_would_drop(fleet.without_dead_letters(fleet.orgs.keys() & blocked), live)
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
    if is_supported(live.version) and not are_kept(org, live):
        return f"the way to {names.dead(org)}, which keeps its dead letters, is missing"
    if _will_be_caught(org, fleet, live):
        return None
    queues = (queue.name for queue in fleet.orgs[org].queues) if org in fleet.orgs else ()
    return next((f"nothing leads back to {name}" for name, _, _ in stranded(queues, live)), None)


def _will_be_caught(org: int, fleet: Fleet, live: Live) -> bool:
    """Tell whether, after this run, what the org's retry exchange cannot route is kept."""
    retry = names.retry(org)
    has_own_arguments = retry in live.exchanges and live.exchanges[retry].traits
    return fleet.catches_unrouted and not has_own_arguments and rival_policy(retry, live) is None
