"""Routes that a run is about to take away."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

from orgpipes.checks.drift import unwanted
from orgpipes.checks.finding import Finding, contents
from orgpipes.settings.config import Config
from orgpipes.settings.stack import Settings
from orgpipes.text import count, some
from orgpipes.topology import names
from orgpipes.topology.fleet import Fleet
from orgpipes.topology.live import Live
from orgpipes.topology.values import Binding


def orgs_losing_routes(routes: Iterable[Binding], settings: Settings) -> set[int]:
    """Turning systemDeliver off is a decision about every org, so those routes are then not counted."""
    counted = (route for route in routes if settings.system_deliver or not _is_system(route))
    return {org for route in counted if (org := names.org_of(route.source)) is not None}


def too_many(orgs: Collection[int], fleet: Fleet, config: Config) -> bool:
    if len(orgs) <= config.allow_removal:
        return False
    limit, fleet_size = config.settings.mass_removal, len(fleet.orgs.keys() | set(orgs))
    is_large_share = len(orgs) > limit.always_allow and len(orgs) > limit.max_share * fleet_size
    return is_large_share or len(orgs) > limit.max_orgs


def deploy_command(orgs: Collection[int], fleet: Fleet, config: Config) -> str:
    """Give the command that takes routes from these orgs, with the override if the guard would ask for it."""
    needs_override = too_many(orgs, fleet, replace(config, allow_removal=0))
    return f"ORGPIPES_ALLOW_REMOVAL={len(orgs)} orgpipes deploy" if needs_override else "orgpipes deploy"


def unbind_command(fleet: Fleet, live: Live, config: Config) -> str:
    """Give the command that unbinds every route that no flag asks for."""
    routes = (value for value in unwanted(fleet, live, config.settings) if isinstance(value, Binding))
    return deploy_command(orgs_losing_routes(routes, config.settings), fleet, config)


def removals(routes: Collection[Binding], fleet: Fleet, live: Live, config: Config) -> Iterator[Finding]:
    orgs = orgs_losing_routes(routes, config.settings)
    if too_many(orgs, fleet, config):
        yield Finding(
            "mass-removal",
            "this run",
            f"would take live routes from {len(orgs):,} of {len(fleet.orgs.keys() | orgs):,} orgs "
            f"({some(sorted(orgs))}). A stale restore or the wrong database looks like this.",
            f"If it is meant, run: {deploy_command(orgs, fleet, config)}",
        )
    if not config.settings.system_deliver and (system := [r for r in routes if _is_system(r)]):
        fact = f"will lose its routes from {count(len(system), 'org')}, until Proca binds them again."
        yield Finding(
            "route-going", names.SYSTEM_QUEUE, fact, "If that is not meant, set systemDeliver to true."
        )
    for route in routes:
        if (queue := live.queues.get(route.destination)) and not _is_system(route):
            yield Finding(
                "route-going",
                route.name,
                f"will be unbound. The queue stays, with {contents(queue)}.",
                "If that is not meant, turn the flag back on first.",
                names.org_of(route.source),
                size=queue.messages or 0,
            )


def _is_system(route: Binding) -> bool:
    return route.destination == names.SYSTEM_QUEUE
