"""A plain `pulumi up` or `pulumi preview`."""

from pathlib import Path

import psutil
import pulumi

from orgpipes.broker import repair
from orgpipes.deploy import outputs as out
from orgpipes.deploy import state
from orgpipes.deploy.gather import gather
from orgpipes.deploy.handover import Declaration
from orgpipes.deploy.plan import Plan
from orgpipes.engine import Engine
from orgpipes.errors import Refusal
from orgpipes.report.findings import lines
from orgpipes.settings.config import Config
from stacks.declare import declare


def run_whole_fleet(config: Config) -> None:
    engine = _engine()
    # Without the state, any unwanted route might be one that this run deletes, so the guard counts them all.
    plan, _ = gather(config, lambda: state.parse(engine.export() if engine else {}), sweep=engine is None)
    if plan.stops:
        raise Refusal("\n".join(line for _, line in lines(plan.stops)))
    for _, line in lines(plan.findings):
        pulumi.log.warn(line)
    updating = not pulumi.runtime.is_dry_run()
    if plan.restoring and updating:
        repair.restore(config, plan.restoring)

    shared, outputs = plan.declared.get(None), out.named(out.org_outputs(plan, config))
    if shared:
        outputs[out.TOPOLOGY_STAMP] = out.topology_stamp(config)
    orgs = {org: topology for org, topology in plan.declared.items() if org is not None}
    done = declare(Declaration(shared, orgs, True, outputs), config)

    # A failed preview would keep `pulumi up` from deploying the other orgs, so only the update fails.
    if plan.held and updating:
        done.apply(lambda _: _fail_last(plan, config))
    elif plan.held:
        pulumi.log.warn(f"The update will fail. {plan.held_message}")


def _fail_last(plan: Plan, config: Config) -> None:
    """Pulumi deletes nothing in a run that fails, so the other orgs' removals are done here."""
    try:
        repair.remove(config, plan.dropping)
        repair.rebind_if_wanted(config, plan.unbinding)
    except Refusal as refusal:
        pulumi.log.warn(str(refusal))
    raise pulumi.RunError(plan.held_message)


def _engine() -> Engine | None:
    """The engine that started this program, to ask for the state: only that says what the run will delete."""
    organization, stack = pulumi.get_organization(), pulumi.get_stack()
    if organization != "organization":  # which is what self-managed backends report
        stack = f"{organization}/{pulumi.get_project()}/{stack}"
    engines = (parent for parent in psutil.Process().parents() if Path(parent.name()).stem == "pulumi")
    return next((Engine(stack, engine.exe()) for engine in engines), None)
