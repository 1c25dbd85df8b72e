"""Queues that we do not declare, whose rejected messages enter an org's retry loop and cannot leave it."""

from collections.abc import Iterator

from orgpipes.broker.snapshot import Live
from orgpipes.checks.finding import Finding
from orgpipes.checks.policies import effective_keys
from orgpipes.settings.stack import Settings
from orgpipes.topology import names
from orgpipes.topology.fleet import Fleet
from orgpipes.topology.values import Binding


def dead_ends(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    """Without a delay such messages stay in the fail queue. With one, the broker drops them."""
    wanted = fleet.queue_names()
    for name in sorted(live.queues.keys() - wanted):
        keys = effective_keys(name, live)
        fail, key = keys.get("dead-letter-exchange", ""), keys.get("dead-letter-routing-key")
        org = names.org_of(fail)
        if org is None or fail != names.fail(org) or not (fail in wanted or fail in live.queues):
            continue
        retry = names.retry(org)
        if key and any(Binding(retry, queue, key) in live.bindings for queue in (name, key)):
            continue
        remedy = f"Bind it to {retry} with the key {key or name}"
        if not key:
            remedy += f", and give it a policy with dead-letter-routing-key={name}"
        fact = f"dead-letters to {fail}, and nothing leads back from {retry}"
        if "message-ttl" in effective_keys(fail, live):
            yield Finding(
                "retry-dropped", name, f"{fact}: its rejected messages are dropped.", f"{remedy}.", org
            )
        else:
            fact += ": with a retry policy, its rejected messages would be dropped."
            yield Finding("retry-dead-end", name, fact, f"{remedy}.", org)
