"""Races, played step by step against a real broker. Each poll of the database is a value."""

import json
import time

import pytest

from orgpipes.broker.survey import survey
from orgpipes.plan.planner import plan_for
from orgpipes.plan.steps import Snapshot
from orgpipes.routes import Database, Org
from orgpipes.watch.broker import Adder, BrokerLook
from orgpipes.watch.task import Source, Task
from tests.support.site import eventually
from tests.topology.support import config

OFF = Org(id=1, name="one", inserted_at="2020-01-01T00:00:00")
ON = OFF.model_copy(update={"custom_action_deliver": True})
OTHER = Org(id=2, name="two", inserted_at="2020-02-02T00:00:00", custom_action_deliver=True)


def poll(*orgs):
    return Database(orgs=orgs)


def stranger(org):
    return org.model_copy(update={"name": "stranger", "inserted_at": "2026-01-01T00:00:00"})


@pytest.fixture
def look(vhost):
    def take(*orgs, slowed=(), **keys):
        configured = config(vhost.rabbitmq.env(vhost.name), vhost=vhost.name, **keys)
        started_at, live = time.monotonic(), survey(configured.management)
        plan = plan_for(Snapshot(configured, poll(*orgs), live, slowed=frozenset(slowed)))
        return BrokerLook(configured, configured, live, poll(*orgs), plan, started_at)

    return take


class Applier:
    """Drives an Adder from the test's own thread."""

    def __init__(self, look):
        self.look, self.writes = look, Source("writes", "Writing")
        self.adder = Adder(look, lambda _: self.database, lambda: None)

    def apply(self, database):
        self.database = database
        Task(self.writes, lambda: self.adder.catch_up(self.look, database)).run_once()


@pytest.fixture
def started(look):
    def start(*orgs, **keys):
        applier = Applier(look(*orgs, **keys))
        applier.apply(poll(*orgs))
        return applier

    return start


def unbind(vhost):
    vhost.api.delete(f"bindings/{vhost.name}/e/org.1.deliver/q/cus.1.deliver/%2523").raise_for_status()


def look_ends(applier, look, *orgs):
    applier.look = look
    applier.apply(poll(*orgs))


def audit(capsys):
    return [line for line in map(json.loads, capsys.readouterr().err.splitlines()) if "audit" in line]


def test_a_route_that_the_last_look_still_lists_is_bound_again_when_its_flag_returns(vhost, started):
    applier = started(ON)
    applier.apply(poll(OFF))
    assert vhost.routed_queues() == {"cus.1.deliver"}  # it never removes
    unbind(vhost)
    applier.apply(poll(ON))
    assert vhost.routed_queues() == {"cus.1.deliver"}


def test_a_slow_look_does_not_undo_an_unbind(vhost, started, look):
    applier = started(ON)
    unbind(vhost)
    found_missing = look(ON)
    look_ends(applier, found_missing, OFF)
    assert vhost.routed_queues() == set()


def test_a_look_from_before_a_deploy_does_not_undo_it(vhost, started, look):
    applier = started(ON)
    unbind(vhost)
    found_missing = look(ON)
    line = "v2 settings serial=1 claim=abc id=0a1b2c3d parts=1 part=1 {}"
    records = f"bindings/{vhost.name}/e/orgpipes.records/e/orgpipes.records"
    vhost.api.post(records, json={"routing_key": line}).raise_for_status()
    look_ends(applier, found_missing, ON, OTHER)
    assert vhost.routed_queues() == set()


def test_what_is_added_during_a_look_is_logged_once(started, look, capsys):
    applier = started(OFF)
    capsys.readouterr()
    slow = look(ON)
    applier.apply(poll(ON))
    applier.look = slow
    applier.apply(poll(ON))
    assert [(line["action"], line["org"], line["queue"], line["object"]) for line in audit(capsys)] == [
        ("add", 1, "cus.1.deliver", "queue cus.1.deliver"),
        ("add", 1, "cus.1.deliver", "binding org.1.retry -> cus.1.deliver"),
        ("add", 1, "cus.1.deliver", "binding org.1.deliver -> cus.1.deliver"),
    ]


def test_an_id_that_changes_owner_between_two_looks_gets_nothing(vhost, started, capsys):
    applier = started(OFF)
    applier.apply(poll(OFF, OTHER))
    applier.apply(poll(ON, stranger(OTHER).model_copy(update={"push_backend": "sqs"})))
    assert vhost.routed_queues() == {"cus.1.deliver", "cus.2.deliver"}
    assert "[new-owner] org id 2 stood for two" in capsys.readouterr().err


def test_the_wrong_database_changes_nothing(vhost, started, capsys):
    applier = started(OFF, OTHER)
    before = vhost.bindings()
    applier.apply(poll(stranger(ON), stranger(OTHER), Org(id=3, custom_action_deliver=True)))
    assert vhost.bindings() == before
    assert "[wrong-database]" in capsys.readouterr().err


def test_a_stop_holds_everything_until_a_look_finds_it_gone(vhost, started, look, capsys):
    vhost.put("policies", "theirs", pattern=".*", priority=99, definition={"max-length": 5})
    applier = started(OFF)
    look_ends(applier, look(OFF), ON)
    assert vhost.bindings() == set()
    assert capsys.readouterr().err.count("[policy-outranks]") == 1
    assert not applier.writes.is_up

    vhost.api.delete(f"policies/{vhost.name}/theirs")
    look_ends(applier, look(ON), ON)
    assert vhost.routed_queues() == {"cus.1.deliver"}
    assert applier.writes.is_up


def test_a_queue_made_with_other_settings_since_the_look_costs_only_its_own_route(vhost, started, capsys):
    applier = started(OFF)
    vhost.put("queues", "cus.1.deliver", durable=True)
    applier.apply(poll(ON, OTHER))
    assert vhost.routed_queues() == {"cus.2.deliver"}
    assert "[object-refused] queue cus.1.deliver" in capsys.readouterr().err


def test_an_org_whose_endpoint_is_down_goes_up_a_tier_and_comes_back(vhost, started, look, capsys):
    tiers = {"retryBackoff": [{"depth": 100, "delaySeconds": 600}]}
    applier = started(ON, **tiers)
    capsys.readouterr()

    def delays():
        rows = vhost.api.get(f"policies/{vhost.name}").json()
        return {row["name"]: row["definition"]["message-ttl"] for row in rows if "(1)" in row["pattern"]}

    look_ends(applier, look(ON, slowed={1}, **tiers), ON)
    assert delays() == {"orgpipes-retry": 30_000, "orgpipes-retry-600s": 600_000}
    eventually(lambda: look(ON).live.queues["org.1.fail"].messages is not None)
    look_ends(applier, look(ON, **tiers), ON)
    assert delays() == {"orgpipes-retry": 30_000}
    lines = audit(capsys)
    assert (lines[0]["old"], lines[2]["old"], lines[2]["new"]) == (None, lines[0]["new"], None)
    assert [(line["action"], line["org"], line.get("seconds")) for line in lines] == [
        ("add", None, None),
        ("set-delay", 1, "600"),
        ("remove", None, None),
        ("set-delay", 1, "30"),
    ]
