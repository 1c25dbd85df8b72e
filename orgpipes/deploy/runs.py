"""Which Pulumi runs bring the state in line with a plan. Pure; usually none, or one for a few orgs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from orgpipes.deploy import outputs as out
from orgpipes.deploy.handover import Declaration
from orgpipes.deploy.plan import Plan
from orgpipes.deploy.state import State
from orgpipes.deploy.urns import REPUBLISHER, SHARED, component_name, urns
from orgpipes.settings.config import Config
from orgpipes.topology.values import Topology

BATCH = 250  # orgs a run: bounds memory, the command line, and the work that a kill loses


@dataclass(frozen=True)
class Run:
    declaration: Declaration
    targets: list[str]
    orgs: list[int]  # declared or deleted


def runs_for(plan: Plan, state: State, config: Config, prefix: str) -> list[Run]:
    """The RabbitMQ half first, in batches; then the republisher, which needs checkpoints."""
    outputs = {key: value for key, value in state.outputs.items() if key != out.PASSWORDS}
    runs = list(_topology_runs(plan, state, config, prefix, outputs))
    if runs:
        outputs = runs[-1].declaration.outputs
    stamp = (
        out.republisher_stamp(config, state.republisher_resources) if config.settings.republisher else None
    )
    if stamp != outputs.get(out.REPUBLISHER_STAMP) or (stamp is None and state.republisher_resources):
        rest = {
            key: value
            for key, value in outputs.items()
            if key not in (out.REPUBLISHER, out.REPUBLISHER_STAMP)
        }
        runs.append(Run(Declaration(None, {}, True, rest), [f"{prefix}{REPUBLISHER}**"], []))
    return runs


def _topology_runs(
    plan: Plan, state: State, config: Config, prefix: str, outputs: dict[str, Any]
) -> Iterator[Run]:
    shared, wanted = plan.declared.get(None), out.named(out.org_outputs(plan, config))
    stamp = out.topology_stamp(config) if shared else None
    everyone = stamp != outputs.get(out.TOPOLOGY_STAMP)

    def targets(org: int | None) -> list[str]:
        return list(urns(prefix, org, plan.declared[org])) if org in plan.declared else []

    def differs(org: int | None) -> bool:
        name = component_name(org)
        if (
            everyone
            or wanted.get(name) != outputs.get(name)
            or set(targets(org)) != set(state.urns.get(org, ()))
        ):
            return True
        return set(plan.declared.get(org, Topology())) != set(state.of(org))

    with_output = {int(key.removeprefix("org.")) for key in outputs if key.startswith("org.")}
    known = {org for org in (*plan.declared, *state.urns, *with_output) if org is not None}
    orgs = sorted(filter(differs, known))
    if not orgs and not differs(None):
        return
    for start in range(0, len(orgs) or 1, BATCH):
        batch, last = orgs[start : start + BATCH], start + BATCH >= len(orgs)
        names = set(map(component_name, batch))
        outputs = {key: value for key, value in outputs.items() if key not in names}
        outputs |= {name: wanted[name] for name in names & wanted.keys()}
        aimed = [urn for org in batch for urn in (*targets(org), *state.urns.get(org, ()))] + targets(None)
        if last or everyone:
            outputs.pop(out.TOPOLOGY_STAMP, None)
        if last:
            # A pattern takes in shared objects that are going, and keeps the list from being empty.
            aimed.append(f"{prefix}{SHARED}**")
            outputs |= {out.TOPOLOGY_STAMP: stamp} if stamp else {}
        declared = {org: plan.declared[org] for org in batch if org in plan.declared}
        yield Run(Declaration(shared, declared, False, outputs), list(dict.fromkeys(aimed)), batch)
