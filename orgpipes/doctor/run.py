"""Runs the checks in order. A fault skips only the checks that cannot run because of it."""

import os
from collections.abc import Iterator

from orgpipes.doctor import servers, stack
from orgpipes.doctor.diagnosis import Diagnosis
from orgpipes.engine.command import Engine
from orgpipes.errors import Refusal
from orgpipes.planning.gather import state_if_readable
from orgpipes.settings.config import Config, parse


def diagnose(engine: Engine, *, read_only: bool = False) -> Iterator[Diagnosis]:
    """With `read_only`, ask only for the rights that a preview or `verify` needs."""
    yield stack.check_pins()
    for check in (stack.check_engine, stack.check_state, stack.check_secrets):
        diagnosis = check(engine)
        yield diagnosis
        if diagnosis.status == "FAIL":
            yield from _without_config(read_only)
            return
    try:
        config = engine.config()
    except Refusal as refusal:
        yield Diagnosis("FAIL", "config", str(refusal))
        yield from _without_config(read_only)
        return
    yield Diagnosis("ok", "config", "Every key is known and valid.")
    yield stack.check_plugins(engine, config.settings)
    yield from _with_config(config, engine, read_only)


def _with_config(config: Config, engine: Engine, read_only: bool) -> Iterator[Diagnosis]:
    yield from servers.check_servers(config, state_if_readable(engine), read_only=read_only)
    if config.settings.republisher and not read_only:
        from orgpipes.doctor.google_cloud import check_google_cloud  # slow to import

        yield from check_google_cloud(config.settings.republisher, config.foreign)


def _without_config(read_only: bool) -> Iterator[Diagnosis]:
    """Try the logins that the variables hold, so that their faults show in the same run."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("ORGPIPES_")}
    config = parse("", {}, variables)
    if config.database.url:
        yield servers.check_database(config.database)[0]
    if config.management.endpoint:
        yield servers.check_broker_user(config.management, read_only=read_only)[0]
    yield Diagnosis("skip", "the rest", "It needs the stack's config.")
