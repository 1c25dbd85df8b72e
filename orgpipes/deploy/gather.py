"""Reads the state, the broker and the database, and plans."""

from collections.abc import Callable

from orgpipes import proca
from orgpipes.broker.snapshot import Live
from orgpipes.broker.survey import survey
from orgpipes.checks.dead_ends import broken_loops
from orgpipes.deploy.plan import Plan, plan_for, plan_without_topology, refuse_unbinding_everything
from orgpipes.deploy.state import State
from orgpipes.settings.config import Config
from orgpipes.topology.fleet import Fleet, fleet_for


def observe(config: Config, *, backoff: bool = True) -> tuple[Fleet, Live]:
    """The broker is read first: any route that Proca has bound by then has its flag in the later snapshot."""
    live = survey(config)
    fleet = fleet_for(proca.read(config.settings), config.settings, live, backoff=backoff)
    broken = [f.org for f in broken_loops(fleet, live, config.settings) if f.org is not None]
    return fleet.sparing(broken, config.settings), live


def gather(config: Config, read_state: Callable[[], State], *, sweep: bool) -> tuple[Plan, State]:
    observed = observe(config) if config.settings.topology else None
    state = read_state()
    refuse_unbinding_everything(config.settings, state)
    return (
        plan_for(*observed, state, config, sweep=sweep) if observed else plan_without_topology(state)
    ), state
