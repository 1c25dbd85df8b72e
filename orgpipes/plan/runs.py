"""What Pulumi is given for a plan: the stack's outputs, and the runs. Usually there is one run, or none."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from importlib.metadata import PackageNotFoundError, version
from typing import Any, Literal

from orgpipes.plan.steps import Plan, RunPulumi
from orgpipes.stack.command import Declaration, Handover, WholeFleet
from orgpipes.stack.last_deploy import amended, last_deploy_outputs
from orgpipes.stack.state import (
    CLAIMED_AS,
    CLIENT_RECORDS,
    ORG,
    REPUBLISHER,
    REPUBLISHER_OUTPUT,
    SHARED,
    State,
    component_name,
    urns,
    value_urns,
)
from orgpipes.text import printable
from orgpipes.topology import names
from orgpipes.topology.records import latest_records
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


def pulumi_runs(plan: Plan, prefix: str) -> list[Run]:
    """Choose the runs. The last one stores what the deploy was made from.

    An unreviewed deploy leaves that as it is: a later preview must still show a change that nobody has seen.
    """
    runs, before = _runs_for_resources(plan, prefix), last_deploy_outputs(plan.state)
    google = plan.state.republisher_resources if plan.snapshot.config.settings.republisher else 0
    after = plan.changes.now.as_outputs(google) if plan.snapshot.is_reviewed else before
    if not runs and after != before:
        nothing = Declaration(None, {}, False, kept_outputs(plan.state.outputs), plan.pulumi.logins)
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
    reaches_every_org = config.settings.topology and bool(state.urns) and changes.reach_all_topology
    is_topology_due = reaches_every_org or len(runs) > MOST_BATCHES
    if is_topology_due:
        runs = []
    has_own_resources = bool(plan.snapshot.own_code or state.own_resources)
    is_untargeted = is_topology_due and not has_own_resources

    # An untargeted run must find nothing left to do on Google Cloud.
    is_republisher_due = changes.reach_republisher or (is_untargeted and config.settings.republisher)
    outdated = _own_with_an_old_provider(state) if is_republisher_due or is_topology_due else []
    if is_republisher_due or outdated:
        outputs = runs[-1].handover.outputs if runs else kept_outputs(state.outputs)
        outputs = _updated(outputs, {REPUBLISHER_OUTPUT: None})
        declaration = Declaration(None, {}, True, outputs, plan.pulumi.logins)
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
    step, leaving, state = plan.pulumi, plan.leaving, plan.state
    outputs, wanted = kept_outputs(state.outputs), org_outputs(plan)
    with_output = map(_org_of_output, outputs)
    known = {org for org in (*step.declared, *state.urns, *with_output) if org is not None}
    targets = {org: _targets(org, step, state, prefix) for org in (None, *known)}
    orgs = sorted(
        org
        for org in known
        if targets[org] or wanted.get(component_name(org)) != outputs.get(component_name(org))
    )
    final = {CLAIMED_AS: None, **copies_of_records(plan)}  # these change only once every batch has run
    batches = [orgs[start : start + BATCH] for start in range(0, len(orgs), BATCH)]
    # A contested route needs a run only for its lock: the other run must have ended before this one does.
    if not batches and (targets[None] or step.contested or _updated(outputs, final) != outputs):
        batches = [[]]

    for batch in batches:
        outputs = _updated(outputs, {name: wanted.get(name) for name in map(component_name, batch)})
        if batch is batches[-1]:
            outputs = _updated(outputs, final)
        declaration = Declaration(
            shared=step.declared.get(None),
            orgs={org: step.declared[org] for org in batch if org in step.declared},
            republisher=False,
            outputs=outputs,
            logins=step.logins,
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


def _targets(org: int | None, step: RunPulumi, state: State, prefix: str) -> set[str]:
    """As few as will do: the engine scans the whole state for each target that it already holds."""
    declared = step.declared.get(org, Topology())
    listed = set(urns(prefix, org, declared)) if org in step.declared else set()
    changed = {value for value in set(declared) - set(state.of(org)) if not state.has(org, value)}
    changed |= {login for login in declared.logins if login in step.new_passwords}
    added_or_gone = listed.symmetric_difference(state.urns.get(org, ()))
    return added_or_gone | {urn for value in changed for urn in value_urns(prefix, org, value)}


def org_outputs(plan: Plan) -> dict[str, Any]:
    """Each org has an output of its own, because a preview prints a changed output whole."""
    if plan.fleet is None:
        return {}
    declared, last = plan.pulumi.declared, plan.state.outputs
    # An org that a stale database lacks keeps its output.
    unread = (org for org in declared.keys() - plan.fleet.orgs.keys() if org is not None)
    outputs = {name: last[name] for name in map(component_name, unread) if name in last}
    for org in plan.fleet.database.orgs:
        if not (topology := declared.get(org.id)):
            continue
        record = plan.fleet.records[org.id]
        name = record.name if record.is_of_another(org) else printable(org.name)
        output = outputs[component_name(org.id)] = {
            "name": name,
            "actionSchemaVersion": org.action_schema_version or 2,
        }
        if custom := sorted(queue.name for queue in topology.queues if queue.name.startswith("cus.")):
            output["customQueues"] = custom
        if topology.logins:
            output["clientUsername"] = topology.logins[-1].name
            output["clientPasswordVersion"] = record.password_version
        if old := [login.name for login in topology.logins[:-1]]:
            output["oldClientUsernames"] = old
    return outputs


def copies_of_records(plan: Plan) -> dict[str, Any]:
    """Give the outputs with the stack's claim, and the record of every org that has ever had a login."""
    declared, records = plan.pulumi.declared, latest_records(plan.state.client_records)
    for org, record in plan.fleet.records.items() if plan.fleet else ():
        if org in records or (org in declared and declared[org].logins):
            records[org] = record
    copies = {CLIENT_RECORDS: [record.line for record in sorted(records.values())], CLAIMED_AS: plan.claim}
    return {key: value for key, value in copies.items() if value}


def kept_outputs(outputs: dict[str, Any]) -> dict[str, Any]:
    """Leave out what is about the last deploy, and what the user's own program exports anew in every run."""
    fixed = (REPUBLISHER_OUTPUT, CLIENT_RECORDS, CLAIMED_AS)
    return {key: value for key, value in outputs.items() if key in fixed or _org_of_output(key) is not None}


def _org_of_output(key: str) -> int | None:
    kind, _, id = key.partition(".")
    return int(id) if kind == "org" and id.isdecimal() else None
