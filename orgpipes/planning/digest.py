"""The digest that ties a deploy to the preview that was reviewed.

Its first half covers what is asked for, and where. Its second covers what the run removes and repairs, which
follows from the broker. Message counts, backoff, and how far the additions have got are in neither.
"""

import hashlib

from orgpipes.checks import drift
from orgpipes.planning.stamps import republisher_stamp, topology_stamp
from orgpipes.planning.steps import Add, Plan
from orgpipes.topology import names
from orgpipes.topology.values import Policy, Value, describe

HALF = 8  # characters


def digest_of(plan: Plan) -> str:
    return _hash(_asked_for(plan)) + _hash(_removed_and_repaired(plan))


def why_not_the_reviewed_plan(plan: Plan, *, has_begun: bool = False) -> str:
    """Give "" if no digest is expected, or this plan has it.

    Once a deploy has begun, only the first half counts, since its own work changes the second.
    """
    expected = plan.snapshot.config.expect
    if not expected:
        return ""
    actual = digest_of(plan)
    is_same_request = expected[:HALF] == actual[:HALF]
    if expected == actual or (has_begun and is_same_request):
        return ""
    if len(expected) != len(actual):
        return f"A plan's digest has {len(actual)} characters. Copy all of it from the preview."
    if is_same_request:
        return (
            "The broker has moved on since that preview, or its user could not see the logins: "
            "this run would remove or repair something else. Review it again."
        )
    return (
        "The database, the config or the program has moved on since that preview, "
        "or this is another broker. Review it again."
    )


def _asked_for(plan: Plan) -> object:
    config, program = plan.snapshot.config, plan.snapshot.program_stamp
    keys = config.settings.model_dump_json(exclude={"database_url", "amqp_url", "client_secret"})
    google = republisher_stamp(config, 0) if config.settings.republisher else None
    if plan.fleet is None:
        return keys, google, program
    orgs = [(org.name, org.inserted_at, org.action_schema_version) for org in plan.fleet.database.orgs]
    # Whether an org's dead letters are kept follows from the broker, and can change during a run.
    topologies = plan.fleet.without_dead_letters(plan.fleet.orgs).orgs
    return keys, google, program, topology_stamp(config), config.management.endpoint, orgs, topologies


def _removed_and_repaired(plan: Plan) -> object:
    live, settings = plan.snapshot.live, plan.snapshot.config.settings
    if plan.fleet is None or live is None:
        return None
    removed = [*plan.removals(), *drift.unwanted(plan.fleet, live, settings)]
    repaired = [step.value for step in plan.each(Add) if step.is_repair]
    return [
        sorted({describe(value) for value in values if not _follows_backoff(value)})
        for values in (removed, repaired)
    ]


def _follows_backoff(value: Value) -> bool:
    return isinstance(value, Policy) and value.name.startswith(f"{names.DEFAULT_POLICY}-")


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:HALF]
