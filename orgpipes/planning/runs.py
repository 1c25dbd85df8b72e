"""Which Pulumi runs bring the state in line with a plan. Usually none, or one for a few orgs."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Literal

from orgpipes.engine.handover import Declaration, Handover, WholeFleet
from orgpipes.engine.last_deploy import amended, last_deploy_outputs
from orgpipes.engine.state import State
from orgpipes.engine.urns import (
    CLAIMED_AS,
    ORG,
    REPUBLISHER,
    REPUBLISHER_OUTPUT,
    SHARED,
    component_name,
    urns,
    value_urns,
)
from orgpipes.planning import outputs as out
from orgpipes.planning.steps import Plan, Record
from orgpipes.topology import names
from orgpipes.topology.values import Topology

BATCH = 250  # orgs a run: bounds memory, the command line, and the work that a kill loses
MOST_BATCHES = 6  # each run writes the whole state, so beyond these there is one run for all orgs
NOTHING = "orgpipes:index:Nothing::*"  # a pattern, unlike a URN, need not match


@dataclass(frozen=True)
class Run:
    """One `pulumi up`. It changes either RabbitMQ's resources, which need no checkpoints, or others.

    orgs         the shared objects and some orgs
    republisher  the republisher, and the user's resources that get a new provider
    topology     any RabbitMQ resource; the program plans again for itself
    everything   as a plain `pulumi up`, for when the user's own resources may differ
    """

    scope: Literal["orgs", "republisher", "topology", "everything"]
    handover: Handover
    targets: list[str] = field(default_factory=list)  # none where nothing else can differ, which is quicker
    orgs: list[int] = field(default_factory=list)  # declared or deleted


def pulumi_runs(plan: Plan, prefix: str, *, is_reviewed: bool = True) -> list[Run]:
    """Choose the runs. The last one stores what the deploy was made from.

    An unreviewed deploy leaves that as it is: a later preview must still show a change that nobody has seen.
    """
    runs, before = _runs_for_resources(plan, prefix), last_deploy_outputs(plan.state)
    google = plan.state.republisher_resources if plan.snapshot.config.settings.republisher else 0
    after = plan.changes.now.as_outputs(google) if is_reviewed else before
    if not runs and after != before:
        nothing = Declaration(None, {}, False, out.ours(plan.state.outputs), plan.record.logins)
        runs = [Run("orgs", nothing, [prefix + NOTHING])]
    meanwhile = before
    for place, run in enumerate(runs):
        if run.scope != "orgs" and after != before:  # the state itself shows what a run for some orgs did
            meanwhile = amended(before, finished=False)
        outputs = run.handover.outputs | (after if place == len(runs) - 1 else meanwhile)
        runs[place] = replace(run, handover=replace(run.handover, outputs=outputs))
    return runs


def _runs_for_resources(plan: Plan, prefix: str) -> list[Run]:
    config, state, changes = plan.snapshot.config, plan.state, plan.changes
    runs = list(_batches(plan, prefix))
    is_topology_due = config.settings.topology and bool(state.urns) and changes.reach_all_topology
    if is_topology_due := is_topology_due or len(runs) > MOST_BATCHES:
        runs = []
    has_own_resources = bool(plan.snapshot.own_code or state.own_resources)
    is_untargeted = is_topology_due and not has_own_resources

    # An untargeted run must find nothing left to do on Google Cloud.
    is_republisher_due = changes.reach_republisher or (is_untargeted and config.settings.republisher)
    outdated = _own_with_an_old_provider(state) if is_republisher_due or is_topology_due else []
    if is_republisher_due or outdated:
        outputs = runs[-1].handover.outputs if runs else out.ours(state.outputs)
        declaration = Declaration(
            None, {}, True, _updated(outputs, {REPUBLISHER_OUTPUT: None}), plan.record.logins
        )
        runs.append(Run("republisher", declaration, [f"{prefix}{REPUBLISHER}**", *outdated]))
    if is_topology_due:
        targets = [] if is_untargeted else [f"{prefix}{SHARED}**", f"{prefix}{ORG}**"]
        runs.append(Run("topology", WholeFleet(config.expect), targets))
    if changes.reach_own_code or (is_topology_due and has_own_resources):
        runs.append(Run("everything", WholeFleet(config.expect)))
    return runs


def _own_with_an_old_provider(state: State) -> list[str]:
    """List the user's resources whose provider has a new version. Pulumi fails a run that leaves one out."""
    outdated = []
    for (package, deployed), own_urns in state.own_urns.items():
        with suppress(PackageNotFoundError):
            if version(f"pulumi-{package}") != deployed:
                outdated += own_urns
    return outdated


def _batches(plan: Plan, prefix: str) -> Iterator[Run]:
    record, leaving, state = plan.record, plan.leaving, plan.state
    outputs, wanted = out.ours(state.outputs), out.named(out.outputs_by_org(plan))
    with_output = map(out.org_of_output, outputs)
    known = {org for org in (*record.declared, *state.urns, *with_output) if org is not None}
    targets = {org: _targets(org, record, state, prefix) for org in (None, *known)}
    orgs = sorted(
        org
        for org in known
        if targets[org] or wanted.get(component_name(org)) != outputs.get(component_name(org))
    )
    final = {CLAIMED_AS: None, **out.copies_of_records(plan)}  # these change only once every batch has run
    batches = [orgs[start : start + BATCH] for start in range(0, len(orgs), BATCH)]
    # A contested route needs a run only for its lock: the other run must have ended before this one does.
    if not batches and (targets[None] or record.contested or _updated(outputs, final) != outputs):
        batches = [[]]

    for batch in batches:
        outputs = _updated(outputs, {name: wanted.get(name) for name in map(component_name, batch)})
        if batch is batches[-1]:
            outputs = _updated(outputs, final)
        declaration = Declaration(
            shared=record.declared.get(None),
            orgs={org: record.declared[org] for org in batch if org in record.declared},
            republisher=False,
            outputs=outputs,
            logins=record.logins,
            leaving=[route for route in leaving if names.org_of(route.source) in batch],
        )
        aimed = {urn for org in batch for urn in targets[org]}
        if batch is batches[0]:
            aimed |= targets[None]
        # With no target at all, Pulumi would take every undeclared org for deleted.
        yield Run("orgs", declaration, sorted(aimed) or [prefix + NOTHING], batch)


def _updated(outputs: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """A change to None removes that output."""
    return {key: value for key, value in (outputs | changes).items() if value is not None}


def _targets(org: int | None, record: Record, state: State, prefix: str) -> set[str]:
    """As few as will do: the engine scans the whole state for each target that it already holds."""
    declared = record.declared.get(org, Topology())
    listed = set(urns(prefix, org, declared)) if org in record.declared else set()
    changed = {value for value in set(declared) - set(state.of(org)) if not state.has(org, value)}
    changed |= {login for login in declared.logins if login in record.new_passwords}
    added_or_gone = listed.symmetric_difference(state.urns.get(org, ()))
    return added_or_gone | {urn for value in changed for urn in value_urns(prefix, org, value)}
