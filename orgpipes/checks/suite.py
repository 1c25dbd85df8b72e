"""The checks that need only what is wanted and what is live. The planner adds the others."""

from orgpipes.checks import (
    backlogs,
    binding_keys,
    capacity,
    conflicts,
    dead_ends,
    dead_letters,
    health,
    owners,
    policies,
    publishing,
)
from orgpipes.checks.config import doubtful_config, old_action_schemas, stale_standby
from orgpipes.checks.finding import Finding
from orgpipes.settings.config import Config
from orgpipes.topology.fleet import Fleet
from orgpipes.topology.live import Live

_DROPS_RETRIES = ("3.13.0", "3.13.1", "3.13.2")

CHECKS = (
    health.health,
    owners.new_owners,
    owners.renamed_owners,
    capacity.queue_limit,
    policies.rival_policies,
    policies.carried_keys,
    policies.operator_policies,
    conflicts.conflicts,
    dead_ends.dead_ends,
    dead_ends.broken_loops,
    dead_letters.kept_dead_letters,
    dead_letters.unkept_dead_letters,
    dead_letters.expiring_queues,
    publishing.unrouted,
    publishing.uncaught,
    backlogs.failing_consumers,
    backlogs.blocked_fail_queues,
    backlogs.unread_queues,
    backlogs.unrouted_messages,
    backlogs.unapplied_retry_limits,
    binding_keys.unmatched_keys,
    owners.rotations,
    owners.retired_passwords,
    owners.broken_backup,
    doubtful_config,
    old_action_schemas,
    stale_standby,
)


def check(fleet: Fleet, live: Live, config: Config) -> list[Finding]:
    findings = [finding for rule in CHECKS for finding in rule(fleet, live, config.settings)]
    version = live.version.partition("+")[0].partition("-")[0]
    if version in _DROPS_RETRIES and version != config.allow_broker_version:
        fact = "drops messages that go round a retry loop."
        remedy = f"Upgrade to 3.13.3 or later, or accept that with ORGPIPES_ALLOW_BROKER_VERSION={version}"
        findings.append(Finding("broker-version", f"RabbitMQ {version}", fact, remedy))
    return findings
