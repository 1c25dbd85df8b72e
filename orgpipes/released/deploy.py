"""The released functions that take the released Plan, and those of the released hand-over."""

import atexit
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

from orgpipes import executor
from orgpipes.deploy import review
from orgpipes.deploy.run import record_and_remove
from orgpipes.doctor.diagnosis import Diagnosis
from orgpipes.doctor.servers import check_plan, check_vhost
from orgpipes.engine.command import Engine
from orgpipes.engine.handover import VARIABLE, Declaration, WholeFleet, hand_over, read_handover
from orgpipes.engine.state import State
from orgpipes.engine.urns import CLIENT_RECORDS
from orgpipes.planning import outputs
from orgpipes.planning.digest import digest_of, why_not_the_reviewed_plan
from orgpipes.planning.runs import FullRun, Run, TopologyRun, pulumi_runs, unreviewed_changes
from orgpipes.planning.snapshot import Snapshot
from orgpipes.released.plan import Plan, as_steps
from orgpipes.settings.config import Config
from orgpipes.settings.stack import Settings
from orgpipes.topology.orgs import Database


def digest(plan: Plan, config: Config) -> str:
    return digest_of(as_steps(plan, config, State()))


def moved_on(plan: Plan, config: Config, *, has_begun: bool = False) -> str:
    return why_not_the_reviewed_plan(as_steps(plan, config, State()), has_begun=has_begun)


def org_outputs(plan: Plan, settings: Settings) -> dict[int, dict[str, Any]]:
    return outputs.outputs_by_org(as_steps(plan, Config(settings, {}, {}), State()))


def client_records(plan: Plan, state: State) -> dict[str, Any]:
    copies = outputs.copies_of_records(as_steps(plan, Config(Settings(), {}, {}), state))
    return {key: value for key, value in copies.items() if key == CLIENT_RECORDS}


def runs_for(plan: Plan, state: State, config: Config, prefix: str) -> list[Run]:
    runs = pulumi_runs(as_steps(plan, config, state), prefix, is_reviewed=False)
    targeted: list[Run] = [run for run in runs if not isinstance(run, TopologyRun | FullRun)]
    return targeted if targeted == runs else [*targeted, FullRun()]


def changes_beyond_the_database(plan: Plan, state: State, config: Config) -> list[str]:
    return unreviewed_changes(as_steps(plan, config, state))


def as_text(
    plan: Plan, runs: list[Run], config: Config, causes: Sequence[str] = (), steps: Sequence[str] = ()
) -> str:
    return review.plan_as_text(as_steps(plan, config, State()), runs, causes, steps)


def as_markdown(
    plan: Plan, runs: list[Run], config: Config, causes: Sequence[str] = (), steps: Sequence[str] = ()
) -> str:
    return review.plan_as_markdown(as_steps(plan, config, State()), runs, causes, steps)


def apply(plan: Plan, runs: list[Run], config: Config, engine: Engine) -> bool:
    if plan.restoring:
        executor.restore(config, plan.restoring)
    return record_and_remove(as_steps(plan, config, State()), runs, engine)


def check_broker(config: Config, database: Database, *, read_only: bool) -> Iterator[Diagnosis]:
    diagnoses, live = check_vhost(config, read_only=read_only)
    yield from diagnoses
    yield from check_plan(Snapshot(config, database, live), read_only=read_only)


def whole_fleet_environment() -> dict[str, str]:
    until_exit = ExitStack()
    atexit.register(until_exit.close)
    return until_exit.enter_context(hand_over(WholeFleet(os.environ.get("ORGPIPES_EXPECT", "").strip())))


def is_started_by_deploy() -> bool:
    return bool(os.environ.get(VARIABLE))


def handed_over() -> Declaration | None:
    handover = read_handover()
    return handover if isinstance(handover, Declaration) else None
