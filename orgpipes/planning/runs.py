"""Which Pulumi runs bring the state in line with a plan. Usually none, or one for a few orgs."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from orgpipes.engine.handover import Declaration
from orgpipes.engine.state import State
from orgpipes.engine.urns import CLAIMED_AS, ORG, REPUBLISHER, SHARED, component_name, urns, value_urns
from orgpipes.planning import outputs as out
from orgpipes.planning.config_copy import DEPLOYED_CONFIG, config_output
from orgpipes.planning.stamps import (
    PROGRAM_STAMP,
    REPUBLISHER_STAMP,
    TOPOLOGY_STAMP,
    TopologyStamp,
    republisher_stamp,
    topology_stamp,
)
from orgpipes.planning.steps import Plan, Record
from orgpipes.settings.config import Config
from orgpipes.topology import names
from orgpipes.topology.values import Topology

BATCH = 250  # orgs a run: bounds memory, the command line, and the work that a kill loses
MOST_BATCHES = 6  # each run writes the whole state, so beyond these there is one run for all orgs
NOTHING = "orgpipes:index:Nothing::*"  # a pattern, unlike a URN, need not match


@dataclass(frozen=True)
class OrgsRun:
    declaration: Declaration
    targets: list[str]
    orgs: list[int]  # declared or deleted


@dataclass(frozen=True)
class RepublisherRun:
    """A run with checkpoints for the republisher, and for the user's resources that get a new provider."""

    declaration: Declaration
    targets: list[str]


@dataclass(frozen=True)
class TopologyRun:
    """A run that may change any RabbitMQ resource, and no other. The program plans it again for itself."""

    targets: list[str]  # empty where nothing else can differ: the engine is much quicker without


@dataclass(frozen=True)
class FullRun:
    """A plain `pulumi up`, for when the user's own resources may differ."""


Run = OrgsRun | RepublisherRun | TopologyRun | FullRun


def pulumi_runs(plan: Plan, prefix: str, *, is_reviewed: bool = True) -> list[Run]:
    """Choose the runs. The last one stores the copy of the config, so that a failed deploy keeps the old one.

    An unreviewed deploy keeps it too: a later preview must still show a change that nobody has seen.
    """
    runs, copy = _runs_for_resources(plan, prefix), config_output(plan.snapshot.config)
    if not is_reviewed or copy == plan.state.outputs.get(DEPLOYED_CONFIG):
        return runs
    if not runs:
        nothing = Declaration(None, {}, False, out.ours(plan.state.outputs), plan.record.logins)
        runs = [OrgsRun(nothing, [prefix + NOTHING], [])]
    if isinstance(last := runs[-1], OrgsRun | RepublisherRun):  # in the others, the program stores it itself
        outputs = _updated(last.declaration.outputs, {DEPLOYED_CONFIG: copy})
        runs[-1] = replace(last, declaration=replace(last.declaration, outputs=outputs))
    return runs


def _runs_for_resources(plan: Plan, prefix: str) -> list[Run]:
    """Choose runs that each change either RabbitMQ's resources, which need no checkpoints, or others."""
    config, program, state = plan.snapshot.config, plan.snapshot.program_stamp, plan.state
    batches = list(_batches(plan, state, config, prefix))
    outputs = batches[-1].declaration.outputs if batches else out.ours(state.outputs)
    is_all_topology = _wanted_stamp(config) != outputs.get(TOPOLOGY_STAMP) or len(batches) > MOST_BATCHES
    if is_all_topology:
        batches, outputs = [], out.ours(state.outputs)
    has_own_resources = program is not None or state.own_resources > 0
    is_untargeted = is_all_topology and not has_own_resources

    runs: list[Run] = [*batches]
    # An untargeted run must find nothing left to do on Google Cloud.
    is_republisher_due = _republisher_differs(state, config) or (
        is_untargeted and config.settings.republisher
    )
    outdated = _own_with_an_old_provider(state) if is_republisher_due or is_all_topology else []
    if is_republisher_due or outdated:
        rest = {
            key: value for key, value in outputs.items() if key not in (out.REPUBLISHER, REPUBLISHER_STAMP)
        }
        declaration = Declaration(None, {}, True, rest, plan.record.logins)
        runs.append(RepublisherRun(declaration, [f"{prefix}{REPUBLISHER}**", *outdated]))
    if is_all_topology:
        runs.append(TopologyRun([] if is_untargeted else [f"{prefix}{SHARED}**", f"{prefix}{ORG}**"]))
    if program != outputs.get(PROGRAM_STAMP) or (is_all_topology and has_own_resources):
        runs.append(FullRun())
    return runs


def unreviewed_changes(plan: Plan) -> list[str]:
    """Name what differs from the last complete run, other than the database and the broker."""
    config, program, state = plan.snapshot.config, plan.snapshot.program_stamp, plan.state
    last = TopologyStamp.parse(state.outputs.get(TOPOLOGY_STAMP))
    wanted = TopologyStamp.parse(_wanted_stamp(config))
    if state.is_empty:
        return ["this is the stack's first deploy"]
    causes = {
        "orgpipes, its RabbitMQ provider, or a key for all resources has changed": last.resources
        != wanted.resources,
        "clientSecret has changed": last.secret not in ("", wanted.secret),
        "the topology's config has changed": last.config not in ("", wanted.config),
        "the republisher's config, code or provider has changed": _republisher_differs(state, config),
        "the project's own program has changed": program != state.outputs.get(PROGRAM_STAMP),
    }
    return [cause for cause, applies in causes.items() if applies]


def _own_with_an_old_provider(state: State) -> list[str]:
    """List the user's resources whose provider has a new version. Pulumi fails a run that leaves one out."""
    outdated = []
    for (package, deployed), own_urns in state.own_urns.items():
        with suppress(PackageNotFoundError):
            if version(f"pulumi-{package}") != deployed:
                outdated += own_urns
    return outdated


def _wanted_stamp(config: Config) -> str | None:
    return topology_stamp(config) if config.settings.topology else None


def _republisher_differs(state: State, config: Config) -> bool:
    last = state.outputs.get(REPUBLISHER_STAMP)
    if config.settings.republisher is None:
        return last is not None or state.republisher_resources > 0
    return last != republisher_stamp(config, state.republisher_resources)


def _batches(plan: Plan, state: State, config: Config, prefix: str) -> Iterator[OrgsRun]:
    record, leaving = plan.record, plan.leaving
    outputs, wanted = out.ours(state.outputs), out.named(out.outputs_by_org(plan))
    with_output = map(out.org_of_output, outputs)
    known = {org for org in (*record.declared, *state.urns, *with_output) if org is not None}
    targets = {org: _targets(org, record, state, prefix) for org in (None, *known)}
    orgs = sorted(
        org
        for org in known
        if targets[org] or wanted.get(component_name(org)) != outputs.get(component_name(org))
    )
    final = _final_outputs(plan, state, config)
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
        yield OrgsRun(declaration, sorted(aimed) or [prefix + NOTHING], batch)


def _final_outputs(plan: Plan, state: State, config: Config) -> dict[str, Any]:
    """Give the outputs that may change only once every batch has run. None removes one."""
    stamp = _wanted_stamp(config)
    if stamp and state.urns:
        # Batches apply the config. The other parts of the stamp wait for a full run, if they differ.
        last = TopologyStamp.parse(state.outputs.get(TOPOLOGY_STAMP))
        if last.config:
            stamp = last._replace(config=TopologyStamp.parse(stamp).config).text
        else:
            stamp = state.outputs.get(TOPOLOGY_STAMP)
    return {TOPOLOGY_STAMP: stamp, CLAIMED_AS: None, **out.copies_of_records(plan)}


def _updated(outputs: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in (outputs | changes).items() if value is not None}


def _targets(org: int | None, record: Record, state: State, prefix: str) -> set[str]:
    """As few as will do: the engine scans the whole state for each target that it already holds."""
    declared = record.declared.get(org, Topology())
    listed = set(urns(prefix, org, declared)) if org in record.declared else set()
    changed = {value for value in set(declared) - set(state.of(org)) if not state.has(org, value)}
    changed |= {login for login in declared.logins if login in record.new_passwords}
    added_or_gone = listed.symmetric_difference(state.urns.get(org, ()))
    return added_or_gone | {urn for value in changed for urn in value_urns(prefix, org, value)}
