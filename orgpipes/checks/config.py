"""Config and credentials that are valid, and probably not what was meant."""

from collections.abc import Iterator

from orgpipes.checks.finding import Finding
from orgpipes.settings.stack import Settings
from orgpipes.text import some
from orgpipes.topology.fleet import Fleet
from orgpipes.topology.live import Live

_NO_PASSIVE_DECLARE = ("4.2.6", "4.3.0")  # these ask for the permission to configure


def doubtful_config(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    if other := settings.other_amqp_vhost():
        fact = f"is this stack's, but the AMQP URL names {other!r}."
        remedy = "If Proca uses that one, set `vhost`. If not, correct amqpUrl or AMQP_URL."
        yield Finding("vhost-mismatch", f"vhost {settings.vhost!r}", fact, remedy)
    for org in sorted(settings.orgs.keys() - fleet.orgs.keys()):
        fact = "configures an org that is not in the database."
        yield Finding("override-unused", f"orgs.{org}", fact, f"Run: pulumi config rm --path orgs.{org}", org)
    if live.users_hidden:
        fact = "are hidden from this broker user, so they are not checked, and a run that changes one fails."
        yield Finding("logins-hidden", "client logins", fact, "Deploy as a user with the administrator tag.")
    if live.version.partition("+")[0] in _NO_PASSIVE_DECLARE and any(t.logins for t in fleet.orgs.values()):
        fact = (
            "refuses a passive declare to the client logins, so a client that checks its queue cannot start."
        )
        yield Finding(
            "logins-cannot-declare", f"RabbitMQ {live.version}", fact, "Upgrade to the next release."
        )


def old_action_schemas(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    for org in fleet.database.orgs:
        if org.action_schema_version == 1 and (
            custom := [queue.name for queue in fleet.orgs[org.id].queues if queue.name.startswith("cus.")]
        ):
            yield Finding(
                "action-schema",
                some(custom),
                "gets messages of action schema 1, every one of which @proca/queue 6.3.0 rejects.",
                "Ask the org which client it runs. For that one, set its action_schema_version to 2.",
                org.id,
            )


def stale_standby(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    if reason := fleet.database.stale_reason:
        fact = f"is a standby that may be behind: {reason}. Routes are added, and nothing is removed."
        remedy = "Let it catch up, or point databaseUrl or DATABASE_URL at the primary."
        yield Finding("stale-standby", "the database", fact, remedy)
