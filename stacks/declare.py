"""Hands a declaration to Pulumi: its components, its outputs, and the routes to keep after all."""

import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import pulumi

from orgpipes.checks.removal import routes_to_keep
from orgpipes.config.stack import Config
from orgpipes.errors import Refusal
from orgpipes.pulumi_private import engine_has_hooks, no_stack_traces
from orgpipes.routes import Database
from orgpipes.stack.command import Declaration
from orgpipes.stack.last_deploy import LAST_DEPLOY, amended
from orgpipes.stack.state import PASSWORDS, REPUBLISHER_OUTPUT, TOKENS, component_name, resource_name
from orgpipes.text import some, without_colour_markup
from orgpipes.topology.fleet import password_of
from orgpipes.topology.values import Binding

ORGS_AT_A_TIME = 25
HOOK = "orgpipes-protect-is-on"  # stacks store this name, and a refused `destroy` prints it
FRESH_SECONDS = 0.25  # deletes that come this close together share one read of the database


def declare(declaration: Declaration, config: Config) -> pulumi.Output[Any]:
    """Returns an output that resolves once every resource is in place."""
    outputs, passwords = dict(declaration.outputs), _passwords(declaration, config)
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
        pulumi.export(key, _once(done, value) if key == LAST_DEPLOY else value)
    return done


def _once(done: pulumi.Output[Any], value: object) -> pulumi.Output[object]:
    return done.apply(lambda _: value)


def _passwords(declaration: Declaration, config: Config) -> dict[str, str]:
    declared = (login for topology in declaration.orgs.values() for login in topology.logins)
    return {login.name: password_of(login, config.settings) for login in (*declaration.logins, *declared)}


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
