"""Objects that exist under a wanted name, and are something else."""

from collections.abc import Iterator

from orgpipes.checks.finding import Finding
from orgpipes.settings.stack import Settings
from orgpipes.text import count
from orgpipes.topology import names
from orgpipes.topology.fleet import Fleet
from orgpipes.topology.live import Live
from orgpipes.topology.routes import is_extra_queue
from orgpipes.topology.values import Pairs, Queue

_REDO = "delete it and run again"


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
                only = queue.name if is_extra_queue(queue.name) else ""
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
