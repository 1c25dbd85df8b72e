"""The digest that ties a deploy to the preview that was reviewed.

Its first half covers what is asked for, and where. Its second covers what the run removes and repairs, which
follows from the broker. Message counts, backoff, and how far the additions have got are in neither.
"""

import hashlib
import json
from dataclasses import asdict, replace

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
            "The broker has moved on since that preview, its user could not see the logins, or an "
            "ORGPIPES_ALLOW_* variable differs: this run would remove or repair something else. "
            "Review it again."
        )
    return (
        "The database, the config or the program has moved on since that preview, "
        "or this is another broker. Review it again."
    )


def _asked_for(plan: Plan) -> object:
    inputs = json.dumps(asdict(plan.changes.now), sort_keys=True)
    if plan.fleet is None:
        return inputs
    orgs = [(org.name, org.inserted_at, org.action_schema_version) for org in plan.fleet.database.orgs]
    # Whether an org's dead letters are kept follows from the broker, and can change during a run.
    topologies = [replace(topology, dead_letters=()) for topology in plan.fleet.orgs.values()]
    return inputs, plan.snapshot.config.management.endpoint, orgs, topologies


def _removed_and_repaired(plan: Plan) -> object:
    """Cover what this very run would do, so that no override makes it do more than was reviewed."""
    repaired = (step.value for step in plan.each(Add) if step.is_repair and not _follows_backoff(step.value))
    return sorted(map(describe, plan.removals())), sorted(map(describe, repaired)), sorted(plan.blocked_orgs)


def _follows_backoff(value: Value) -> bool:
    return isinstance(value, Policy) and value.name.startswith(f"{names.DEFAULT_POLICY}-")


def _hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:HALF]
