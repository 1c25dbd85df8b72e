"""Will our retry policy apply, and at what cost to others? RabbitMQ applies only one policy to a queue."""

import re
import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cache

from orgpipes.broker.snapshot import Live
from orgpipes.checks.finding import Finding
from orgpipes.report.text import some
from orgpipes.settings.stack import DISCARDING_KEYS, Settings
from orgpipes.topology import names
from orgpipes.topology.fleet import Fleet
from orgpipes.topology.values import Policy

_SET = "pulumi config set --path"


def _strongest(policies: Iterable[Policy], queue: str, live: Live) -> list[Policy]:
    """The policy that the queue gets; several where they tie."""
    kind = live.queues[queue].type if queue in live.queues else live.default_queue_type
    kinds = ("all", "queues", f"{kind}_queues")
    matching = [p for p in policies if p.apply_to in kinds and _compiled(p.pattern).search(queue)]
    top = max((policy.priority for policy in matching), default=0)
    return [policy for policy in matching if policy.priority == top]


def effective_keys(queue: str, live: Live) -> dict[str, str]:
    """What its policy and its own arguments set on a queue today, spelled as in a policy."""
    keys = dict(pair for policy in _strongest(live.policies, queue, live) for pair in policy.definition)
    arguments = live.queues[queue].traits if queue in live.queues else ()
    return keys | {key.removeprefix("x-"): value for key, value in arguments}


@cache
def _compiled(pattern: str) -> re.Pattern[str]:
    """PCRE that Python would misread is taken to match: a needless stop is better than a lost retry."""
    try:
        return re.compile("" if "[:" in pattern else pattern)
    except re.error:
        return re.compile("")


def rival_policies(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    ours = settings.retry_policy
    foreign = [policy for policy in live.policies if not names.is_our_policy(policy.name)]
    for policy, orgs in _by_policy(foreign, fleet, live).items():
        subject, queues = f"policy {policy.name}", some(map(names.fail, orgs), 3)
        if policy.priority >= ours.priority:
            yield Finding(
                "policy-outranks",
                subject,
                f"has priority {policy.priority} on {queues}, and the retry policy has {ours.priority}, "
                "so rejected messages may never return.",
                f"Narrow its pattern, or run: {_SET} retryPolicy.priority {policy.priority + 1}",
            )
        lost = {key: text for key, text in policy.definition if key not in (*ours.carry, *ours.shadow)}
        delay = lost.pop("message-ttl", None)
        if lost:
            steps = [
                f"{_SET} 'retryPolicy.shadow[{place}]' {shlex.quote(key)}"
                for place, key in enumerate(sorted(DISCARDING_KEYS & lost.keys()), len(ours.shadow))
            ] + [
                f"{_SET} {shlex.quote(f'retryPolicy.carry.{key}')} {shlex.quote(text)}"
                for key, text in lost.items()
                if key not in DISCARDING_KEYS
            ]
            yield Finding(
                "policy-shadowed",
                subject,
                f"sets {', '.join(lost)} on {queues}, and the retry policy would displace it there.",
                f"Carry its keys along, except any that discard messages: {' && '.join(steps)}",
            )
        if delay and any(str(fleet.delays[org] * 1000) != delay for org in orgs):
            yield Finding(
                "policy-delay-replaced",
                subject,
                f"sets message-ttl={delay} on {queues}, which differs from the retry policy's delay.",
                "Match it with retryDelaySeconds, delete it, or list message-ttl in retryPolicy.shadow.",
            )


def operator_policies(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    """These apply on top of ours, so nothing that we declare can displace them."""
    for policy, orgs in _by_policy(live.operator_policies, fleet, live).items():
        if keys := sorted(DISCARDING_KEYS & dict(policy.definition).keys()):
            yield Finding(
                "operator-policy",
                f"operator policy {policy.name}",
                f"sets {', '.join(keys)} on {some(map(names.fail, orgs), 3)}, which can lose messages.",
                "Ask whoever runs the broker to leave the fail queues out of it.",
            )


def _by_policy(policies: Iterable[Policy], fleet: Fleet, live: Live) -> dict[Policy, list[int]]:
    orgs = defaultdict(list)
    for org in fleet.orgs:
        for policy in _strongest(policies, names.fail(org), live):
            orgs[policy].append(org)
    return orgs
