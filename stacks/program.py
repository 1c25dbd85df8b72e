"""The Pulumi program. Every guard finishes before the first resource is registered."""

import os
from dataclasses import replace
from typing import Any

import pulumi

from orgpipes import process
from orgpipes.checks.finding import Finding
from orgpipes.config.stack import Config, parse
from orgpipes.errors import Refusal
from orgpipes.plan.runs import copies_of_records, kept_outputs, org_outputs
from orgpipes.plan.steps import Plan, why_not_the_reviewed_plan
from orgpipes.pulumi_private import all_config, encrypted_keys
from orgpipes.report.findings import lines
from orgpipes.stack.command import Declaration, Engine, EngineProcess, WholeFleet, find_engine, read_handover
from orgpipes.stack.last_deploy import last_deploy_outputs
from orgpipes.stack.state import State
from orgpipes.stack.state import parse as parse_state
from orgpipes.stack.user_program import share_folder_name
from orgpipes.text import printable, some
from orgpipes.topology.values import describe
from stacks.declare import declare, fail_for_routes_to_keep, refusals_fail_the_run

SHOWN_REMOVALS = 100


def run() -> None:
    process.collect_garbage_rarely()
    with refusals_fail_the_run():
        share_folder_name("components")
        config = parse(pulumi.get_project(), all_config(), os.environ, pulumi.get_stack(), encrypted_keys())
        handover = read_handover()
        if isinstance(handover, Declaration):
            done = declare(handover, config)  # `orgpipes deploy` has run the guards, on the whole fleet
            done.apply(lambda _: fail_for_routes_to_keep(config, handover.leaving))
        else:
            run_whole_fleet(config, handover)


def run_whole_fleet(config: Config, handover: WholeFleet | None = None) -> None:
    """Read, plan, and carry the plan out around the declaration."""
    from orgpipes.plan import (
        executor,  # these are slow to import, and most of a deploy's runs need none of them
    )
    from orgpipes.plan.gather import read
    from orgpipes.plan.planner import plan_for

    engine = find_engine()
    is_update, is_whole = not pulumi.runtime.is_dry_run(), handover is not None or not engine.is_partial
    if handover:
        config = replace(config, expect=handover.expect)
    # A deploy has passed its settings on itself, if it was reviewed.
    plan = plan_for(replace(read(config, lambda: _read_state(engine)), is_reviewed=handover is None))
    if reason := why_not_the_reviewed_plan(plan, has_begun=handover is not None):
        raise Refusal(reason)
    _refuse_or_warn(plan.findings_for())
    failure = plan.failure
    if handover is None:
        _announce(plan, is_whole)
    if is_update and is_whole:
        outcome = executor.add(plan)
        plan = outcome.plan
        _refuse_or_warn(outcome.findings)
        still_blocked = "" if handover else executor.unblock(plan, pulumi.log.info)
        failure = " ".join(filter(None, (plan.failure, still_blocked)))
        _refuse_or_warn(executor.before_pulumi(plan))
    if is_update:
        # The next run withdraws this, as the unbinds come after the program has ended.
        _refuse_or_warn(executor.announce_unbinds(plan))

    @refusals_fail_the_run()
    def before_deletes(_: object) -> None:
        if not is_whole:
            executor.close_connections(plan)
        elif handover is None:  # a deploy makes these removals itself, and reports the failure
            # Pulumi deletes nothing in a run that fails, so its own removals are then made here too.
            executor.remove(config, plan.removals() if failure else plan.removals(["remove"]))
        if failure and handover is None:
            raise Refusal(failure)
        fail_for_routes_to_keep(config, plan.leaving)

    declared = plan.pulumi.declared
    orgs = {org: topology for org, topology in declared.items() if org is not None}
    done = declare(Declaration(declared.get(None), orgs, True, _outputs(plan, engine, handover)), config)
    # A failed preview would keep `pulumi up` from deploying the other orgs, so only the update fails.
    if is_update:
        done.apply(before_deletes)
    elif plan.failure:
        pulumi.log.warn(f"The update will fail. {plan.failure}")


def _announce(plan: Plan, is_whole: bool) -> None:
    """Name what the run does on the broker that Pulumi's own list of steps lacks."""
    unlisted = some(map(describe, plan.removals(["remove"])), SHOWN_REMOVALS)
    if not is_whole:
        if unlisted or plan.blocked_fail_queues:
            pulumi.log.warn(
                "This run may cover only a part of the stack, so it clears no fail queue and removes only "
                "what Pulumi's state lists. For the rest, run: orgpipes deploy"
            )
        return
    if unlisted:
        pulumi.log.warn(printable(f"This run also removes what Pulumi's state does not list: {unlisted}."))
    for notice in plan.notices:
        pulumi.log.warn(notice)


def _refuse_or_warn(findings: list[Finding]) -> None:
    if stops := [finding for finding in findings if finding.is_stop]:
        raise Refusal("\n".join(line for _, line in lines(stops)))
    for _, line in lines(findings):
        pulumi.log.warn(line)


def _outputs(plan: Plan, engine: EngineProcess, handover: WholeFleet | None) -> dict[str, Any]:
    """The outputs tell the next deploy what is still to do, so they cover only what this run does."""
    outputs = org_outputs(plan) | copies_of_records(plan)
    if handover:
        return outputs | handover.outputs
    if engine.is_partial:
        # An engine that was not found probably has no targets, and its user needs the orgs' outputs.
        return (kept_outputs(plan.state.outputs) if engine.arguments else outputs) | last_deploy_outputs(
            plan.state
        )
    return outputs | plan.changes.now.as_outputs(republisher_resources=0)  # `declare` counts them


def _read_state(engine: EngineProcess) -> State:
    organization, project, stack = pulumi.get_organization(), pulumi.get_project(), pulumi.get_stack()
    if organization != "organization":  # which is what self-managed backends report
        stack = f"{organization}/{project}/{stack}"
    try:
        return parse_state(Engine(stack, engine.program, project).export())
    except Refusal as refusal:
        raise Refusal(
            f"The guards need the stack's state to know what this run would delete, so it stops. {refusal}"
        ) from None
