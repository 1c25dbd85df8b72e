"""Will our retry policy apply, and at what cost to others? RabbitMQ applies only one policy to a queue."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator

from orgpipes.checks.finding import Finding
from orgpipes.settings.stack import DISCARDING_KEYS, Settings
from orgpipes.text import some
from orgpipes.topology import names
from orgpipes.topology.fleet import Fleet
from orgpipes.topology.live import Live
from orgpipes.topology.matching import depth, is_within_reach, strongest, unsupported_keys
from orgpipes.topology.values import Policy

_SET = "pulumi config set --path"


def _unsupported(live: Live) -> dict[str, str]:
    """The keys that would take the retry policy off some fail queue, each with that queue's type."""
    fail_queues = (queue for name, queue in live.queues.items() if names.is_fail_queue(name))
    kinds = {live.default_queue_type, *(queue.type for queue in fail_queues)}
    return {key: kind for kind in sorted(kinds) for key in unsupported_keys(kind, live.version)}


def carried_keys(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    unsupported = _unsupported(live)
    for key in sorted(settings.retry_policy.carry.keys() & unsupported.keys()):
        yield Finding(
            "carry-unsupported",
            f"retryPolicy.carry.{key}",
            f"is not for {unsupported[key]} queues on RabbitMQ {live.version}, which would then ignore the "
            "whole retry policy, so rejected messages would never return.",
            f"Run: pulumi config rm --path retryPolicy.carry.{key}",
        )


def rival_policies(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    ours, not_to_carry = settings.retry_policy, DISCARDING_KEYS.union(_unsupported(live))
    foreign = [policy for policy in live.policies if not names.is_our_policy(policy.name)]
    for policy, orgs in _by_policy(foreign, fleet, live).items():
        subject, queues = f"policy {policy.name}", some(map(names.fail, orgs), 3)
        if policy.priority >= ours.priority:  # the remedy leaves room for the policy that gives no delay
            yield Finding(
                "policy-outranks",
                subject,
                f"has priority {policy.priority} on {queues}, and the retry policy has {ours.priority}, "
                "so rejected messages may never return.",
                f"Narrow its pattern, or run: {_SET} retryPolicy.priority {policy.priority + 2}",
            )
        keys = _keys_that_matter(policy, max(depth(names.fail(org), live) for org in orgs))
        lost = {key: text for key, text in keys.items() if key not in (*ours.carry, *ours.shadow)}
        delay = lost.pop("message-ttl", None)
        if lost:
            steps = [
                f"{_SET} 'retryPolicy.shadow[{place}]' {shlex.quote(key)}"
                for place, key in enumerate(sorted(not_to_carry & lost.keys()), len(ours.shadow))
            ] + [
                f"{_SET} {shlex.quote(f'retryPolicy.carry.{key}')} {shlex.quote(text)}"
                for key, text in lost.items()
                if key not in not_to_carry
            ]
            yield Finding(
                "policy-shadowed",
                subject,
                f"sets {', '.join(lost)} on {queues}, and the retry policy would displace it there.",
                f"Carry along those of its keys that are safe: {' && '.join(steps)}",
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
    if not live.operator_policies:
        return
    # A shorter time to live on a fail queue is only a shorter delay. On our own queues it drops messages.
    harmful = dict.fromkeys(map(names.fail, fleet.orgs), DISCARDING_KEYS)
    own = (name for name in live.queues if name == names.UNROUTED or name.endswith((".dead", ".parked")))
    harmful |= dict.fromkeys(own, DISCARDING_KEYS | {"message-ttl"})
    for policy in live.operator_policies:
        hurting = {
            name: _keys_that_matter(policy, depth(name, live)).keys() & harmful[name]
            for name in harmful
            if policy in strongest(live.operator_policies, name, live)
        }
        if queues := [name for name in hurting if hurting[name]]:
            keys = sorted({key for name in queues for key in hurting[name]})
            yield Finding(
                "operator-policy",
                f"operator policy {policy.name}",
                f"sets {', '.join(keys)} on {some(queues, 3)}, which can lose messages.",
                "Ask whoever runs the broker to leave those queues out of it.",
            )


def _keys_that_matter(policy: Policy, messages: int) -> dict[str, str]:
    """Leave out a length limit that is out of reach, as hosts set by default."""
    keys = dict(policy.definition)
    if is_within_reach(keys, messages):
        return keys
    return {
        key: text for key, text in keys.items() if key not in ("max-length", "max-length-bytes", "overflow")
    }


def _by_policy(policies: Iterable[Policy], fleet: Fleet, live: Live) -> dict[Policy, list[int]]:
    orgs = defaultdict(list)
    for org in fleet.orgs:
        for policy in strongest(policies, names.fail(org), live):
            orgs[policy].append(org)
    return orgs
