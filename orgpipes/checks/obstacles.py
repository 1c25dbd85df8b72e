"""What the broker already has that stands in a deploy's way.

That is its version, a wanted name that something else has, a limit on queues, or somebody else's policy.
"""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from orgpipes.checks.finding import Finding
from orgpipes.config.stack import DISCARDING_KEYS, Settings
from orgpipes.text import count, some
from orgpipes.topology import names
from orgpipes.topology.fleet import Fleet
from orgpipes.topology.live import Live
from orgpipes.topology.policies import is_within_reach, strongest, unsupported_keys
from orgpipes.topology.values import Pairs, Policy, Queue

QUEUES_OF_ONE_ORG = 8  # the most that Proca declares for one
_DROPS_RETRIES = ("3.13.0", "3.13.1", "3.13.2")
_SET = "pulumi config set --path"
_REDO = "delete it and run again"


def broker_version(live: Live, allowed: str) -> Iterator[Finding]:
    version = live.version.partition("+")[0].partition("-")[0]
    if version in _DROPS_RETRIES and version != allowed:
        fact = "drops messages that go round a retry loop."
        remedy = f"Upgrade to 3.13.3 or later, or accept that with ORGPIPES_ALLOW_BROKER_VERSION={version}"
        yield Finding("broker-version", f"RabbitMQ {version}", fact, remedy)


def conflicts(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    for queue in fleet.shared.queues:
        if fact := _queue_conflict(queue, live):
            key = "catchUnrouted" if queue.name == names.UNROUTED else "systemDeliver"
            remedy = f"Empty it, {_REDO}; or leave it alone: pulumi config set {key} false"
            yield Finding("shared-conflict", queue.name, fact, remedy)
    for org, topology in fleet.orgs.items():
        # Deleting any part of the loop unbinds the way back of the messages that are in it.
        park = f"set retrying messages aside (orgpipes retries park --org {org} --apply)"
        for exchange in topology.exchanges:
            found = live.exchanges.get(exchange.name)
            if found and (found.type != exchange.type or found.traits):
                fact = (
                    f"is a {found.type} exchange with {_arguments(found.traits)}; it must be a plain "
                    f"{exchange.type} exchange, and RabbitMQ cannot change it in place."
                )
                remedy = f"Stop Proca, note its bindings, {park}, {_REDO}."
                yield Finding("conflict", exchange.name, fact, remedy, org)
        for queue in topology.queues:
            if fact := _queue_conflict(queue, live):
                empty = "" if queue.name == names.fail(org) else "let its consumers empty it, "
                remedy = f"Stop Proca, {empty}{park}, {_REDO}."
                only = queue.name if names.is_extra_queue(queue.name) else ""
                if only and not live.queues[queue.name].traits:
                    remedy = (
                        "To adopt it as it is, with no retry loop, give it `retry: false` in extraQueues."
                    )
                yield Finding("conflict", queue.name, fact, remedy, org, only=only)
        for login in topology.logins:
            user = live.users.get(login.name)
            if user and names.LOGIN_TAG not in user.tags:
                fact = f"exists without the {names.LOGIN_TAG} tag, so it is somebody else's."
                remedy = f"Delete that user, or turn orgs.{org}.client off."
                yield Finding("login-taken", f"user {login.name}", fact, remedy, org, only=login.name)


def _queue_conflict(queue: Queue, live: Live) -> str | None:
    found = live.queues.get(queue.name)
    if found is None:
        return None
    # The traits leave out the queue's type where it is the vhost's default.
    if queue.arguments in (found.traits, (*found.traits, ("x-queue-type", found.type))):
        return None
    return (
        f"has {_arguments(found.traits)}; it must have {_arguments(queue.arguments)}, and RabbitMQ "
        f"cannot change that in place. It holds {count(found.messages, 'message')}."
    )


def _arguments(arguments: Pairs) -> str:
    return ", ".join(f"{key}={value}" for key, value in arguments) or "no arguments"


@dataclass
class NoRoom:
    orgs: dict[int, int] = field(default_factory=dict)  # with the number of new queues that each needs
    others: list[str] = field(default_factory=list)  # the names of the other queues


def queue_limit(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    if live.max_queues is None:
        return
    wanted = {
        *fleet.queue_names(),
        *(queue.name for queue in fleet.shared.queues),
        *map(names.dead, fleet.orgs),
    }
    limit = f"the vhost's max-queues of {live.max_queues:,} leaves no room for"
    needed = len(live.queues.keys() | wanted) + QUEUES_OF_ONE_ORG
    remedy = f"Raise the limit to {needed:,} or more, or free some queues: orgpipes prune"
    no_room = share_out(fleet, live)
    for org, queues in no_room.orgs.items():
        fact = f"needs {count(queues, 'new queue')}, and {limit} them."
        yield Finding("queue-limit", f"org {org}", fact, remedy, org)
    for name in filter(names.is_extra_queue, no_room.others):
        yield Finding("queue-limit", name, f"is left out: {limit} it.", remedy, names.org_of(name), only=name)


def share_out(fleet: Fleet, live: Live) -> NoRoom:
    """Work out what does not fit under the vhost's limit on queues.

    Proca's own queues come first, and an org gets all of those or none. The extra queues come next, and then
    the ones that keep unrouted messages and dead letters. Those for dead letters leave a reserve, since Proca
    declares a queue whenever a flag is turned on, and fails if the broker refuses it.
    """
    no_room = NoRoom()
    if live.max_queues is None:
        return no_room
    shared = {queue.name for queue in fleet.shared.queues} - {names.UNROUTED}
    room = max(live.max_queues - len(live.queues.keys() | shared), 0)
    extra: list[str] = []
    for org, topology in fleet.orgs.items():
        new = [queue.name for queue in topology.queues if queue.name not in live.queues]
        procas = sum(not names.is_extra_queue(name) for name in new)
        if procas > room:
            no_room.orgs[org] = procas
        else:
            room -= procas
            extra += filter(names.is_extra_queue, new)
    if fleet.catches_unrouted and names.UNROUTED not in live.queues:
        extra.append(names.UNROUTED)
    dead = (names.dead(org) for org in fleet.orgs if org not in no_room.orgs)
    new_dead = [name for name in dead if name not in live.queues]
    no_room.others = extra[room:] + new_dead[max(room - len(extra) - QUEUES_OF_ONE_ORG, 0) :]
    return no_room


def _unsupported(live: Live) -> dict[str, str]:
    """The keys that would take the retry policy off some fail queue, each with that queue's type."""
    kinds = sorted(live.fail_queue_types)
    return {key: kind for kind in kinds for key in unsupported_keys(kind, live.version)}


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
    """Report where another policy competes with the retry policy. RabbitMQ applies only one to a queue."""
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
                f"Raise ours, and then deploy: {_SET} retryPolicy.priority {policy.priority + 2}",
            )
        keys = _keys_that_matter(policy, max(live.depth(names.fail(org)) for org in orgs))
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
    all_queues = sorted({*live.queues, *(value.name for value in fleet.values() if isinstance(value, Queue))})
    own = (name for name in all_queues if name == names.UNROUTED or name.endswith((".dead", ".parked")))
    harmful |= dict.fromkeys(own, DISCARDING_KEYS | {"message-ttl"})
    for policy in live.operator_policies:
        hurting = {
            name: _keys_that_matter(policy, live.depth(name)).keys() & harmful[name]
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
