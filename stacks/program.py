"""The Pulumi program. Every guard finishes before the first resource is registered."""

import os
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import pulumi

from orgpipes import process
from orgpipes.checks.finding import Finding
from orgpipes.checks.removal import routes_to_keep
from orgpipes.config.stack import Config, parse
from orgpipes.errors import Refusal
from orgpipes.plan.runs import copies_of_records, kept_outputs, org_outputs
from orgpipes.plan.steps import Plan, why_not_the_reviewed_plan
from orgpipes.pulumi_private import all_config, encrypted_keys, engine_has_hooks, no_stack_traces
from orgpipes.report.findings import lines
from orgpipes.routes import Database
from orgpipes.stack.command import Declaration, Engine, EngineProcess, WholeFleet, find_engine, read_handover
from orgpipes.stack.last_deploy import LAST_DEPLOY, amended, last_deploy_outputs
from orgpipes.stack.state import PASSWORDS, REPUBLISHER_OUTPUT, TOKENS, State, component_name, resource_name
from orgpipes.stack.state import parse as parse_state
from orgpipes.stack.user_program import share_folder_name
from orgpipes.text import printable, some, without_colour_markup
from orgpipes.topology.fleet import password_of
from orgpipes.topology.values import Binding, describe

SHOWN_REMOVALS = 100
ORGS_AT_A_TIME = 25
HOOK = "orgpipes-protect-is-on"  # stacks store this name, and a refused `destroy` prints it
FRESH_SECONDS = 0.25  # deletes that come this close together share one read of the database


def run() -> None:
    process.collect_garbage_rarely()
    process.skip_the_command_line_of_httpx()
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
    # These are slow to import, and most of a deploy's runs need none of them.
    from orgpipes.plan import executor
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
        outputs = kept_outputs(plan.state.outputs) if engine.arguments else outputs
        return outputs | last_deploy_outputs(plan.state)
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


def declare(declaration: Declaration, config: Config) -> pulumi.Output[Any]:
    """Hand a declaration to Pulumi. Returns an output that resolves once every resource is in place."""
    logins = (*declaration.logins, *(login for part in declaration.orgs.values() for login in part.logins))
    passwords = {login.name: password_of(login, config.settings) for login in logins}
    outputs = dict(declaration.outputs)
    topology = _declare_topology(declaration, config, passwords, _hook(declaration, config))
    pending: list[pulumi.Output[None]] = [pulumi.Output.from_input(topology)]
    if passwords:
        outputs[PASSWORDS] = pulumi.Output.secret(passwords)
    if declaration.republisher and config.settings.republisher:
        from components.republisher import Republisher  # imports pulumi-gcp, which is slow

        google: list[pulumi.Resource] = []
        collect = pulumi.ResourceOptions(transformations=[lambda args: google.append(args.resource)])
        outputs[REPUBLISHER_OUTPUT] = Republisher("republisher", config.settings.republisher, collect).outputs
        outputs = amended(outputs, republisherResources=len(google))
        pending += [resource.urn.apply(lambda _: None) for resource in google]

    # Pulumi stores outputs as soon as they resolve. A deploy has not finished before its resources have.
    done = pulumi.Output.all(*pending)
    for key, value in outputs.items():
        pulumi.export(key, done.apply(lambda _: outputs[LAST_DEPLOY]) if key == LAST_DEPLOY else value)
    return done


def _hook(declaration: Declaration, config: Config) -> pulumi.ResourceHook | None:
    """The hook is registered even while `protect` is off, because the state may still name it."""
    if not engine_has_hooks():
        return None
    declared = {resource_name(value, None) for value in declaration.shared or ()}
    declared |= {resource_name(value, org) for org, part in declaration.orgs.items() for value in part}
    hook = before_delete_hook(config, declared)
    return hook if config.settings.protect else None


async def _declare_topology(
    declaration: Declaration, config: Config, passwords: dict[str, str], hook: pulumi.ResourceHook | None
) -> None:
    """Keep only two groups of orgs under way: a resource takes far more memory then than afterwards."""
    if declaration.shared is None:
        return
    from components.topology import OrgArgs, OrgTopology, SharedArgs, SharedTopology

    vhost, orgs = config.settings.vhost, list(declaration.orgs.items())
    with no_stack_traces():
        shared_args = SharedArgs(vhost, declaration.shared, config.settings.protect, before_delete=hook)
        shared = SharedTopology(component_name(None), shared_args)
    previous = shared.resources
    for start in range(0, len(orgs), ORGS_AT_A_TIME):
        group = []
        with no_stack_traces():
            for org, topology in orgs[start : start + ORGS_AT_A_TIME]:
                args = OrgArgs(org, topology, vhost, shared.ready, passwords=passwords, before_delete=hook)
                group += OrgTopology(component_name(org), args).resources
        await _in_place(previous)
        previous = group
    await _in_place(previous)


async def _in_place(resources: list[pulumi.Resource]) -> None:
    for resource in resources:
        await resource.urn.future()


@contextmanager
def refusals_fail_the_run() -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        raise pulumi.RunError(without_colour_markup(str(refusal))) from None


@refusals_fail_the_run()
def fail_for_routes_to_keep(config: Config, routes: Collection[Binding]) -> None:
    """Stop Pulumi's deletes, which come only once the program has ended without failing."""
    if routes:
        _refuse_routes_to_keep(_read_database(config), config, routes, "so nothing was unbound")


def before_delete_hook(config: Config, declared: Collection[str]) -> pulumi.ResourceHook:
    """Make the hook that refuses to delete a resource whose name is `declared`, or a route that is wanted.

    While any resource has it, the engine also refuses a `destroy` that does not run the program.
    """
    database, read_at = Database(orgs=()), float("-inf")

    def before_delete(resource: pulumi.ResourceHookArgs) -> None:
        nonlocal database, read_at
        if resource.name in declared:
            raise Refusal("protect is on. Run `pulumi config set protect false` and `pulumi up` first.")
        if resource.type == TOKENS[Binding] and (inputs := resource.old_inputs):
            if time.monotonic() > read_at + FRESH_SECONDS:
                database, read_at = _read_database(config), time.monotonic()
            route = Binding(inputs["source"], inputs["destination"], inputs["routingKey"])
            _refuse_routes_to_keep(database, config, [route], "so it stays bound")

    return pulumi.ResourceHook(HOOK, before_delete)


def _refuse_routes_to_keep(
    database: Database, config: Config, routes: Collection[Binding], outcome: str
) -> None:
    if kept := routes_to_keep(database, config.settings, routes):
        why = (
            "The standby has fallen behind"
            if database.stale_reason
            else "A flag came back on during this run"
        )
        raise Refusal(f"{why} ({some(sorted(route.name for route in kept))}), {outcome}. Run again.")


def _read_database(config: Config) -> Database:
    from orgpipes import proca  # slow to import, and most runs unbind nothing

    return proca.read(config.database)
