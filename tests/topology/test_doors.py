"""Every command gives the same findings and steps for one snapshot, and differs only in what it does."""

import contextlib
import io
import json
from dataclasses import replace
from types import SimpleNamespace

import pulumi
import pytest
import typer
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from orgpipes import proca
from orgpipes.checks.finding import PHASES
from orgpipes.cli.reports import verify
from orgpipes.deploy import run as deploying
from orgpipes.errors import Refusal
from orgpipes.plan import executor, gather
from orgpipes.plan.planner import plan_for
from orgpipes.plan.steps import Add, Remove, RunPulumi, Snapshot
from orgpipes.report.doctor import check_plan
from orgpipes.report.findings import as_dict, lines
from orgpipes.routes import Database, Org
from orgpipes.stack.command import Declaration, Engine, EngineProcess, Handover
from orgpipes.stack.state import State
from orgpipes.topology import names
from orgpipes.topology.records import StackRecord
from orgpipes.topology.values import Binding, Policy, org_of_value
from stacks import program
from tests.topology.support import config, fleet, live_of, state_of

IDS = range(1, 8)
SEEDED = settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
POLICIES = [
    Policy("outranks", "fail$", 99, (("message-ttl", "5"),)),
    Policy("short", "^cus", 0, (("max-length", "2"),)),
    Policy("full", r"^cus\.2\.", 1, (("max-length", "2"), ("overflow", "reject-publish"))),
]


def rarely(strategy, usual):
    return st.integers(0, 4).flatmap(lambda number: strategy if number == 4 else st.just(usual))


def an_org(id):
    return st.builds(
        Org,
        id=st.just(id),
        inserted_at=rarely(st.just("later"), "first"),
        custom_action_deliver=st.booleans(),
        push_backend=st.sampled_from([None, "sqs"]),
    )


FLEETS = st.sets(st.sampled_from(IDS), min_size=1).flatmap(lambda ids: st.tuples(*map(an_org, sorted(ids))))


@st.composite
def snapshots(draw):
    """A database, a broker and a state, each from a fleet of its own, with something awry now and then."""
    configured = config(stack="dev", vhost=draw(rarely(st.just("other"), "proca")))
    in_database, on_broker = draw(FLEETS), draw(FLEETS)
    live = live_of(fleet(on_broker), draw(rarely(st.just("3.12.13"), "4.2.5")))
    lost = draw(st.sets(st.sampled_from(sorted(live.bindings, key=repr)), max_size=3))
    manager = draw(rarely(st.just("orgpipes/prod"), "orgpipes/dev"))
    live = replace(
        live,
        bindings=live.bindings - lost,
        policies=(*live.policies, *draw(rarely(st.sets(st.sampled_from(POLICIES), max_size=1), ()))),
        records=draw(rarely(st.just(frozenset()), live.records | {StackRecord(1, manager, manager).line})),
        max_queues=draw(rarely(st.integers(5, 30), None)),
    )
    state = draw(st.one_of(st.just(on_broker), FLEETS).map(fleet).map(state_of) | st.just(State()))
    database = Database(orgs=in_database, stale_reason=draw(rarely(st.just("paused"), "")))
    return Snapshot(configured, database, live, state)


@contextlib.contextmanager
def world(snapshot):
    """Have every source answer from the snapshot, and note what would be carried out."""
    seen = SimpleNamespace(added=[], given_to_pulumi=[], warnings=[], out=io.StringIO())
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(seen.out):
        patch.setattr(gather, "survey", lambda _: snapshot.live)
        patch.setattr(proca, "read", lambda _: snapshot.database)
        patch.setattr(gather, "state_if_readable", lambda _: snapshot.state)
        patch.setattr(Engine, "config", lambda _: snapshot.config)
        patch.setattr("orgpipes.process.never_collect_garbage", lambda: None)
        patch.setattr(executor, "add", lambda plan: seen.added.append(plan) or executor.AddOutcome(plan))
        patch.setattr(executor, "before_pulumi", lambda plan: seen.given_to_pulumi.append(plan) or [])
        patch.setattr(executor, "unblock", lambda *_: "")
        patch.setattr(executor, "announce_unbinds", lambda plan: [])
        patch.setattr(
            deploying, "pulumi_and_remove", lambda plan, *_: seen.given_to_pulumi.append(plan) or True
        )
        patch.setattr(program, "_read_state", lambda _: snapshot.state)
        patch.setattr(program, "find_engine", lambda: EngineProcess("pulumi", ("up",)))
        patch.setattr(program, "declare", lambda *_: SimpleNamespace(apply=lambda _: None))
        patch.setattr(pulumi.runtime, "is_dry_run", lambda: False)
        patch.setattr(pulumi.log, "warn", seen.warnings.append)
        yield seen


def worded(findings):
    return [line for _, line in lines(findings)]


@SEEDED
@given(snapshots())
def test_every_door_gives_the_same_findings_and_steps(snapshot):
    plan = plan_for(snapshot)

    with world(snapshot) as checked, pytest.raises(typer.Exit):
        verify(format="json", stack="dev")
    assert json.loads(checked.out.getvalue())["findings"] == list(map(as_dict, plan.verify_findings))

    failures = [found.text for found in check_plan(snapshot, read_only=False) if found.status == "FAIL"]
    assert failures == worded(plan.stops())
    assert set(plan.stops()) <= set(plan.verify_findings)

    with world(snapshot) as deployed, contextlib.suppress(deploying.DeployFailedError, Refusal):
        engine = Engine("dev", project_name="orgpipes")
        deploying.deploy(snapshot.config, engine, lambda: snapshot.state, deploying.DeployOptions())
    assert deployed.added == deployed.given_to_pulumi == ([] if plan.stops() else [plan])
    if not plan.stops():
        assert all(line in deployed.out.getvalue() for line in worded(plan.findings_for()))

    with world(snapshot) as updated, contextlib.suppress(Refusal):
        program.run_whole_fleet(snapshot.config)
    assert updated.added == updated.given_to_pulumi == ([] if plan.stops() else [plan])
    if not plan.stops():
        found = worded(plan.findings_for())
        assert updated.warnings[: len(found)] == found
        assert all(value.name in updated.warnings[len(found)] for value in plan.removals(["remove"]))


@SEEDED
@given(snapshots(), st.sets(st.sampled_from(IDS)))
def test_a_watcher_adds_what_a_deploy_would_and_concludes_nothing_from_the_unread_state(snapshot, some):
    plan, stateless = plan_for(snapshot), replace(snapshot, state=None)
    watching = plan_for(stateless)

    def additions(plan, orgs=(None, *IDS)):
        values = (step.value for step in plan.each(Add, ["add"]))
        return [value for value in values if org_of_value(value) in orgs]

    assert watching.each(Remove) == watching.each(RunPulumi) == []
    if watching.blocked_orgs == plan.blocked_orgs:  # the state can show that a reused id is still in use
        assert additions(watching) == additions(plan)
    if snapshot.live.max_queues is None:  # otherwise the orgs that come first get the room
        assert additions(plan_for(stateless, some), some) == additions(watching, some)


@SEEDED
@given(snapshots())
def test_no_plan_removes_what_is_wanted_or_blocked_or_anything_on_a_stale_standby(snapshot):
    plan = plan_for(snapshot)
    going = [step.value for step in plan.each(Remove)]

    assert all(isinstance(route, Binding) and route.is_route for route in going)
    assert plan.fleet.routes().isdisjoint(going)
    assert plan.blocked_orgs.isdisjoint(names.org_of(route.source) for route in going)
    assert not (snapshot.database.stale_reason and going)
    places = [PHASES.index(step.phase) for step in plan.steps]
    assert places == sorted(places)


def test_a_declaration_reaches_the_program_whole():
    wanted = fleet([Org(id=1, push_backend="sqs")], config(manageVhost=True))
    declaration = Declaration(wanted.shared, wanted.orgs, False, {"org.1": {"name": "a"}})
    assert TypeAdapter(Handover).validate_json(TypeAdapter(Declaration).dump_json(declaration)) == declaration


def test_a_deploy_that_stays_contested_gives_that_reason():
    wanted = fleet([Org(id=1, custom_action_deliver=True)])
    announced = live_of(wanted).records | {"v1 unbinding run=ab org.1.deliver -> cus.1.deliver"}
    snapshot = Snapshot(
        config(), wanted.database, replace(live_of(wanted), records=announced), state_of(wanted)
    )

    with world(snapshot) as seen, pytest.MonkeyPatch.context() as patch:
        patch.setattr(deploying, "parse", lambda _: snapshot.state)
        engine = SimpleNamespace(export=str)
        with pytest.raises(
            deploying.DeployFailedError, match="In each of 4 rounds, another run was about to"
        ):
            deploying.deploy(snapshot.config, engine, lambda: snapshot.state, deploying.DeployOptions())
    assert len(seen.given_to_pulumi) == 4


@pytest.mark.parametrize(
    ("environ", "keys", "read_only", "expected"),
    [
        ({}, {}, False, ["mass-removal"]),
        ({}, {}, True, []),
        ({"ORGPIPES_ALLOW_REMOVAL": "7"}, {}, False, []),
        ({"ORGPIPES_ALLOW_REMOVAL": "7"}, {"vhost": "other"}, False, ["vhost-changed"]),
        ({}, {"topology": False}, False, ["topology-protected"]),
    ],
)
def test_the_doctor_foresees_the_stops_that_need_the_state(environ, keys, read_only, expected):
    before = fleet([Org(id=id, custom_action_deliver=True) for id in IDS])
    database = Database(orgs=[Org(id=id) for id in IDS])
    snapshot = Snapshot(config(environ, **keys), database, live_of(before), state_of(before))
    failures = [found.text for found in check_plan(snapshot, read_only=read_only) if found.status == "FAIL"]
    assert [text[1:].partition("]")[0] for text in failures] == expected
