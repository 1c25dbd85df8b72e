"""Reads the broker, the database and the state. It changes none of them."""

from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from orgpipes import proca
from orgpipes.broker import writer
from orgpipes.broker.management import Management
from orgpipes.broker.survey import survey
from orgpipes.checks.owners import wrong_stack
from orgpipes.checks.removal import routes_to_keep
from orgpipes.config.stack import Config, ManagementSettings
from orgpipes.errors import Refusal
from orgpipes.plan.steps import Snapshot
from orgpipes.stack.command import Engine
from orgpipes.stack.state import State, parse
from orgpipes.stack.user_program import code_digest
from orgpipes.topology.live import Live
from orgpipes.topology.names import RECORDS_COPY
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
    live = live or records_before_unbinding_all(config, state)
    return Snapshot(config, database, live, state, code_digest(Path.cwd()))


def records_before_unbinding_all(config: Config, state: State) -> Live | None:
    """A run with `topology: false` is about to unbind every route, so the broker must say whose they are."""
    if config.settings.topology or config.settings.protect or state.vhost is None:
        return None
    return Live("", records=_read_records(replace(config.management, vhost=state.vhost)))


def state_if_readable(engine: Engine) -> State | None:
    """Read the state for a command that can do without it."""
    with suppress(Refusal):
        return parse(engine.export())
    return None


def refuse_wrong_stack(config: Config, engine: Engine) -> None:
    """Make the one check that a command with no plan needs. The state is read only if the name differs."""
    record = managing_stack(_read_records(config.management))
    if any(wrong_stack(record, config, "")):
        claimed_as = Snapshot(config, state=state_if_readable(engine)).claimed_as
        for finding in wrong_stack(record, config, claimed_as):
            raise Refusal(finding.sentence)


def routes_to_keep_now(config: Config, going: Collection[Binding]) -> set[Binding]:
    """Ask `routes_to_keep` with a fresh read of the database."""
    return routes_to_keep(proca.read(config.database), config.settings, going) if going else set()


def _read_records(settings: ManagementSettings) -> frozenset[str]:
    with Management(settings) as api:
        return frozenset(writer.read_records(api) | writer.read_records(api, RECORDS_COPY))
