"""The checks that need only what is wanted and what is live. The planner adds the others."""

from orgpipes.checks import health, mistakes, obstacles, owners, retry_loop
from orgpipes.checks.finding import Finding
from orgpipes.config.stack import Config
from orgpipes.topology.fleet import Fleet
from orgpipes.topology.live import Live

_DROPS_RETRIES = ("3.13.0", "3.13.1", "3.13.2")

CHECKS = (
    health.sick_broker,
    owners.new_owners,
    owners.renamed_owners,
    obstacles.queue_limit,
    obstacles.rival_policies,
    obstacles.carried_keys,
    obstacles.operator_policies,
    obstacles.conflicts,
    retry_loop.dead_ends,
    retry_loop.broken_loops,
    retry_loop.kept_dead_letters,
    retry_loop.unkept_dead_letters,
    retry_loop.expiring_queues,
    mistakes.unrouted,
    mistakes.uncaught,
    health.backlogs,
    health.blocked_fail_queues,
    health.unrouted_messages,
    health.unapplied_retry_limits,
    mistakes.unmatched_keys,
    owners.rotations,
    owners.retired_passwords,
    owners.broken_backup,
    mistakes.doubtful_config,
    mistakes.old_action_schemas,
    mistakes.stale_standby,
)


def check(fleet: Fleet, live: Live, config: Config) -> list[Finding]:
    findings = [finding for rule in CHECKS for finding in rule(fleet, live, config.settings)]
    version = live.version.partition("+")[0].partition("-")[0]
    if version in _DROPS_RETRIES and version != config.allow_broker_version:
        fact = "drops messages that go round a retry loop."
        remedy = f"Upgrade to 3.13.3 or later, or accept that with ORGPIPES_ALLOW_BROKER_VERSION={version}"
        findings.append(Finding("broker-version", f"RabbitMQ {version}", fact, remedy))
    return findings
