"""Is this the stack that manages the vhost, and does it still mean to?"""

from collections.abc import Iterator

from orgpipes.checks.finding import Finding
from orgpipes.settings.config import Config
from orgpipes.settings.stack import Settings
from orgpipes.topology import names
from orgpipes.topology.fleet import Fleet
from orgpipes.topology.live import Live, LiveExchange
from orgpipes.topology.records import StackRecord


def is_managing(record: StackRecord, config: Config, claimed_as: str) -> bool:
    """A stack that lost its state still has its name. A renamed one has `claimed_as` in its state."""
    return config.stack == record.name or claimed_as == record.claim


def wrong_stack(record: StackRecord | None, config: Config, claimed_as: str) -> Iterator[Finding]:
    name = config.stack.rpartition("/")[2]
    may_take_over = config.allow_new_stack.rpartition("/")[2] == name
    if record is None or not config.stack or may_take_over or is_managing(record, config, claimed_as):
        return
    yield Finding(
        "wrong-stack",
        f"the vhost {config.settings.vhost!r} at {config.management.endpoint}",
        f"is managed by the stack {record.name}, and this is {config.stack}.",
        "The RABBITMQ_* variables, AMQP_URL and DATABASE_URL do not follow --stack, so check them. If this "
        f"stack is to take the vhost over, deploy once with ORGPIPES_ALLOW_NEW_STACK={name}",
    )


def unbinding_everything(settings: Settings, vhost: str | None, is_protected: bool) -> Iterator[Finding]:
    """Check a stack that has routes in `vhost`. With --skip-preview the engine would refuse too late."""
    if not settings.topology and (settings.protect or is_protected):
        yield Finding(
            "topology-protected",
            "topology",
            "is false, which unbinds every route, and protect is on.",
            "Run `pulumi config set protect false` and `pulumi up` first, with topology true.",
        )
    if settings.topology and vhost not in (None, settings.vhost):
        yield Finding(
            "vhost-changed",
            "This stack's routes",
            f"are in the vhost {vhost!r}, and moving it to {settings.vhost!r} would unbind them all.",
            "Set vhost back, and use a new stack for the new vhost.",
        )


def broken_backup(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    if needs_migration(live):
        fact = "is internal, or is being made anew. Until that is done, a backup may fail to import."
        yield Finding(
            "backup-broken", names.RECORDS, fact, "Run orgpipes deploy, and then take a new backup."
        )


def needs_migration(live: Live) -> bool:
    traits = live.exchanges.get(names.RECORDS, LiveExchange("")).traits
    return ("internal", "true") in traits or names.RECORDS_COPY in live.exchanges
