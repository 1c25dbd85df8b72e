"""Reads the broker, the database and the state. The only module here with effects."""

from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from orgpipes import proca
from orgpipes.broker import writer
from orgpipes.broker.management import Management
from orgpipes.broker.survey import survey
from orgpipes.checks.stack import wrong_stack
from orgpipes.engine.command import Engine
from orgpipes.engine.state import State, parse
from orgpipes.engine.user_program import code_digest
from orgpipes.errors import Refusal
from orgpipes.planning.snapshot import Snapshot
from orgpipes.planning.stamps import program_stamp_with_config
from orgpipes.settings.config import Config
from orgpipes.topology.fleet import routes_to_keep
from orgpipes.topology.records import managing_stack
from orgpipes.topology.values import Binding


def read(config: Config, read_state: Callable[[], State | None] | None = None) -> Snapshot:
    """Take a snapshot. Without `read_state`, the state is unknown.

    The broker is read before the database, so any route that Proca has bound by then has its flag.
    """
    live = database = None
    if config.settings.topology:
        live = survey(config.management)
        database = proca.read(config.database)
    state = read_state() if read_state else None
    if state is None:
        return Snapshot(config, database, live)
    if live is None and state.urns and not config.settings.protect:
        # The run would unbind every route, so the broker must say whose they are.
        live = survey(config.management)
    return Snapshot(config, database, live, state, program_stamp_with_config(code_digest(Path.cwd()), config))


def state_if_readable(engine: Engine) -> State | None:
    """Read the state for a command that can do without it."""
    with suppress(Refusal):
        return parse(engine.export())
    return None


def refuse_wrong_stack(config: Config, engine: Engine) -> None:
    """Make the one check that a command with no plan needs. The state is read only if the name differs."""
    with Management(config.management) as api:
        record = managing_stack(writer.read_records(api))
    if any(wrong_stack(record, config, "")):
        claimed_as = Snapshot(config, state=state_if_readable(engine)).claimed_as
        for finding in wrong_stack(record, config, claimed_as):
            raise Refusal(finding.sentence)


def last_look(config: Config, going: Collection[Binding]) -> set[Binding]:
    """Read the database afresh, and return those of these routes that must stay after all."""
    return routes_to_keep(proca.read(config.database), config.settings, going) if going else set()
