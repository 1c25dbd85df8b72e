"""An id that comes to stand for another org, and passwords that must stay dead."""

from dataclasses import replace

import pytest

from orgpipes.errors import Refusal
from orgpipes.plan import executor
from orgpipes.plan.steps import Add, DropPolicy, Remove
from orgpipes.routes import Database, Org
from orgpipes.stack.state import State
from orgpipes.topology.fleet import password_of
from orgpipes.topology.live import Live, LiveQueue, LiveUser
from orgpipes.topology.records import latest_records
from orgpipes.topology.values import Login
from tests.topology.support import SECRET, added, config, fleet, live_of, planned, state_of, stored_lines

THEN, NOW = "2020-01-01T00:00:00", "2026-01-01T00:00:00"
CLIENT = {"clientSecret": SECRET, "orgs": {"7": {"client": True}}}
ALLOW = {"ORGPIPES_ALLOW_NEW_OWNER": "7, 9"}


def org(id, name="first", inserted_at=THEN, **flags):
    return Org(id=id, name=name, inserted_at=inserted_at, custom_action_deliver=True, **flags)


BEFORE = fleet([org(1), org(2), org(7)], config(**CLIENT))
AFTER = [org(1, push_backend="sqs"), org(2), org(7, "second", NOW, push_backend="sqs")]


def holding(messages, consumers=0, name="cus.7.deliver"):
    live = live_of(BEFORE)
    queue = replace(live.queues[name], messages=messages, consumers=consumers)
    return replace(live, queues=live.queues | {name: queue})


def codes(plan):
    return [finding.code for finding in plan.findings_for() if finding.level in ("stop", "error")]


def subjects(plan):
    return [login.password_subject for login in plan.pulumi.declared[7].logins]


@pytest.mark.parametrize("state", [state_of(BEFORE), State()], ids=["deployed", "deleted some deploys ago"])
def test_a_new_owner_stops_its_org_and_no_other(state):
    plan = planned(AFTER, holding(3), state, config(**CLIENT))

    (finding,) = (finding for finding in plan.findings if finding.code == "new-owner")
    assert finding.fact == (
        f"stood for first (created {THEN}) and now stands for second (created {NOW}). "
        "cus.7.deliver holds 3 messages."
    )
    assert (plan.blocked_orgs, stored_lines(plan)) == ({7}, {})
    assert [value.name for value in added(plan, "add", "pulumi")][-1:] == ["org.1.deliver -> wrk.1.sqs"]
    assert not any(".7." in value.name for value in added(plan, "add", "pulumi"))


@pytest.mark.parametrize("only", [None, [1, 7]])
def test_a_plan_without_the_state_stops_for_a_new_owner(only):
    plan = planned(AFTER, holding(0), None, config(**CLIENT), only)
    assert (plan.blocked_orgs, stored_lines(plan)) == ({7}, {})
    assert [value.name for value in added(plan)] == [
        "wrk.1.sqs",
        "org.1.retry -> wrk.1.sqs",
        "org.1.deliver -> wrk.1.sqs",
    ]


def with_hand_made_queue(**counts):
    queue = LiveQueue((("x-dead-letter-exchange", "org.7.fail"),), **counts)
    return live_of(BEFORE, queues={"crm-sync": queue})


@pytest.mark.parametrize(
    "live",
    [
        holding(1),
        holding(None),
        holding(0, 1),
        holding(1, name="orgpipes.unrouted"),
        replace(holding(0), connections={"proca-org-7": ("127.0.0.1:5",)}),
        with_hand_made_queue(messages=1),
        with_hand_made_queue(consumers=1),
    ],
    ids=["message", "no statistics", "consumer", "unrouted", "connection", "hand-made", "hand-made is read"],
)
def test_a_new_owner_is_not_accepted_while_the_old_one_has_anything(live):
    assert codes(planned(AFTER, live, state_of(BEFORE), config(ALLOW, **CLIENT))) == ["new-owner"]


def test_an_accepted_owner_gets_a_new_password_before_any_new_route():
    plan = planned(AFTER, holding(0), state_of(BEFORE), config(ALLOW, **CLIENT))

    assert (codes(plan), subjects(plan)) == ([], ["proca/7/1/owner-2"])
    assert stored_lines(plan) == {
        "pulumi": [f"v1 org=7 owner=2 serial=1 password=1 login=1 inserted={NOW} name=second"]
    }
    assert [value.name for value in added(plan) if ".7." in value.name] == [
        "wrk.7.sqs",
        "org.7.retry -> wrk.7.sqs",
    ]
    assert [value.name for value in added(plan, "pulumi")] == ["proca-org-7", "org.7.deliver -> wrk.7.sqs"]


def test_an_id_of_which_nothing_is_left_passes_on_unasked():
    pruned = replace(live_of(fleet([org(1), org(2)])), records=live_of(BEFORE).records)
    assert codes(planned(AFTER, pruned, State(), config())) == []


@pytest.mark.parametrize("only", [None, [1]])
def test_a_database_with_mostly_other_orgs_changes_nothing(only):
    others = [org(1, push_backend="sqs"), org(2, "b", NOW), org(7, "c", NOW)]
    plan = planned(others, live_of(BEFORE), None, config(**CLIENT), only)

    (stop,) = plan.stops(["add"])
    assert stop.fact.startswith("gives 2 of 3 known ids to other orgs (2, 7), so it is probably the wrong")
    assert executor.add(plan).done == []


@pytest.mark.parametrize(
    ("before", "after", "expected", "inserted"),
    [
        (THEN, THEN, [], THEN),
        (None, None, ["owner-renamed"], ""),
        (THEN, None, ["owner-renamed"], THEN),
        (None, NOW, ["owner-renamed"], NOW),
    ],
)
def test_a_new_name_is_a_warning_only_without_both_times_of_creation(before, after, expected, inserted):
    known = fleet([org(7, inserted_at=before)])
    plan = planned([org(7, "new", after)], live_of(known), state_of(known), config())
    assert [finding.code for finding in plan.findings] == expected
    assert stored_lines(plan) == {
        "pulumi": [f"v1 org=7 owner=1 serial=2 password=1 login=1 inserted={inserted} name=new"]
    }


@pytest.mark.parametrize("where", ["broker", "state"])
def test_a_replaced_password_and_a_retired_login_stay_dead(where):
    line = f"v1 org=7 owner=1 serial=3 password=2 login=3 inserted={THEN} name=first"
    live = replace(live_of(fleet([org(1)])), records=frozenset([line] if where == "broker" else []))
    state = State(outputs={"clientRecords": [line]} if where == "state" else {})

    plan = planned([org(7)], live, state, config(**CLIENT))

    assert [login.name for login in plan.pulumi.declared[7].logins] == ["proca-org-7-login-3"]
    assert subjects(plan) == ["proca/7/2/login-3"]
    assert [finding.remedy for finding in plan.findings if finding.code == "password-retired"] == [
        "Set it to 2, or to 3 to rotate again.",
        "List only logins from 3 up.",
    ]


def test_any_name_fits_a_binding_key_and_is_read_back():
    (record,) = fleet([org(2**62, "é\n=x " * 200)]).records.values()
    assert len(record.line.encode()) <= 255
    assert latest_records([record.line]) == {2**62: record}


def test_records_of_a_later_format_are_refused():
    with pytest.raises(Refusal, match="A later version of orgpipes"):
        latest_records(["v3 anything"])


def test_an_unknown_depth_is_no_empty_queue():
    live = replace(holding(0), queues=holding(0).queues | {"cus.7.by.hand": LiveQueue(messages=None)})
    (finding,) = (f for f in planned(AFTER, live, State(), config(ALLOW)).findings if f.code == "new-owner")
    assert "cus.7.by.hand holds an unknown number of messages" in finding.fact


def test_a_watcher_on_a_rebuilt_broker_cannot_hand_a_login_to_another_org():
    state = state_of(BEFORE, {"clientRecords": [BEFORE.records[7].line]})
    rebuilt = live_of(fleet(AFTER, config(**CLIENT)))
    assert codes(planned(AFTER, rebuilt, state, config(**CLIENT))) == ["new-owner"]


def test_a_watcher_retires_no_password_and_leaves_a_new_name_to_the_deploy():
    known = fleet([org(1, inserted_at=None)])
    undeployed = config(
        clientSecret=SECRET, orgs={"7": {"client": True, "clientLogins": [2], "clientPasswordVersion": 3}}
    )
    plan = planned([org(1, "new", None), org(7)], live_of(known), None, undeployed)
    assert stored_lines(plan)["add"] == [
        f"v1 org=7 owner=1 serial=1 password=1 login=1 inserted={THEN} name=first"
    ]


def test_a_stale_writer_revives_no_password():
    lines = [
        f"v1 org=7 owner=1 {rest} inserted= name=n"
        for rest in ("serial=3 password=1 login=1", "serial=2 password=2 login=4")
    ]
    assert latest_records(lines)[7].line == "v1 org=7 owner=1 serial=3 password=2 login=4 inserted= name=n"


def test_a_login_made_without_a_record_has_its_orgs_own_password():
    password = password_of(Login("proca-org-7", "", "proca/7/1"), config(**CLIENT).settings)
    assert password == "1d02061c10763380bbb6bbb2733d2897fb149c15605c9b32168d518bd0cfa2c0"


def forgotten(messages):
    return replace(holding(messages), records=frozenset())


NAMES = {"topologyStamp": "a-b-c", **{f"org.{id}": {"name": "first"} for id in (1, 2, 7)}}


@pytest.mark.parametrize("state", [state_of(BEFORE, NAMES), None], ids=["with the state", "without"])
def test_a_lost_record_is_a_finding_and_is_written_only_by_a_run_that_records(state):
    plan = planned([org(1), org(2), org(7)], forgotten(0), state, config())
    assert [(f.code, f.org) for f in plan.findings_for(["add"])] == [
        ("owner-unrecorded", id) for id in (1, 2, 7)
    ]
    assert list(stored_lines(plan)) == (["pulumi"] if state else [])


def test_without_its_record_an_id_with_another_name_does_not_get_the_old_messages():
    plan = planned(AFTER, forgotten(3), state_of(BEFORE, NAMES), config())
    assert (codes(plan), plan.blocked_orgs) == (["new-owner"], {7})
    assert (
        "v1 org=7 owner=1 serial=1 password=1 login=1 inserted=unknown name=first"
        in stored_lines(plan)["pulumi"]
    )

    assert codes(planned(AFTER, forgotten(0), state_of(BEFORE, NAMES), config())) == []


def test_verify_does_not_advise_a_deploy_for_an_org_that_a_deploy_would_block():
    state = state_of(BEFORE, {"clientRecords": [BEFORE.records[7].line]})
    found = planned(AFTER, Live("4.2.5"), state, config(**CLIENT)).verify_findings
    assert ("new-owner", 7) in [(finding.code, finding.org) for finding in found]
    assert {f.remedy for f in found if f.code == "missing-route" and f.org == 7} == {
        "A deploy leaves this org as it is: first resolve its error."
    }


def test_a_stale_standby_that_lacks_an_org_keeps_its_login_its_password_and_its_delay():
    own = {"7": {"client": True, "retryDelaySeconds": 900}}
    before = fleet(
        [org(1), org(7)], config(clientSecret=SECRET, orgs={"7": own["7"] | {"clientPasswordVersion": 2}})
    )
    stale = Database(orgs=[org(1)], stale_reason="paused")

    plan = planned(stale, live_of(before), state_of(before), config(clientSecret=SECRET, orgs=own))

    assert (subjects(plan), plan.each(Remove), plan.each(DropPolicy)) == (["proca/7/2"], [], [])


def test_a_stale_standby_hands_no_id_over():
    pruned = replace(live_of(fleet([org(1), org(2)])), records=live_of(BEFORE).records)
    assert codes(planned(Database(orgs=AFTER, stale_reason="paused"), pruned, State())) == ["new-owner"]


def test_a_deployed_login_that_has_lost_its_tag_is_not_deleted():
    live = replace(holding(0), users={"proca-org-7": LiveUser(("management",), None)})
    plan = planned(BEFORE.database, live, state_of(BEFORE), config(**CLIENT))
    assert (codes(plan), subjects(plan), plan.each(Remove), plan.each(Add)) == (
        ["login-taken"],
        ["proca/7/1"],
        [],
        [],
    )
