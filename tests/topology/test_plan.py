import re
from dataclasses import replace

import pytest

from orgpipes.deploy.review import plan_as_text
from orgpipes.errors import Refusal
from orgpipes.plan.runs import pulumi_runs
from orgpipes.plan.steps import DropLine, digest_of
from orgpipes.routes import Org
from orgpipes.stack.state import State, parse
from orgpipes.topology.live import Live, LiveUser
from tests.topology.support import (
    PREFIX,
    SECRET,
    added,
    config,
    delivering,
    fleet,
    live_of,
    planned,
    state_of,
)


def plan_for(wanted, live, state, configured, **more):
    return planned(wanted.database, live, state, configured, **more)


def runs_for(plan):
    return pulumi_runs(plan, PREFIX)


def scopes(plan):
    return [(run.scope, run.targets) for run in runs_for(plan)]


def stops(plan, *phases):
    return [finding.code for finding in plan.stops(*phases)]


@pytest.mark.parametrize(
    ("size", "gone", "allowed", "expected"),
    [
        (4, 3, "", []),
        (39, 4, "", ["mass-removal"]),
        (40, 4, "", []),
        (1000, 25, "", []),
        (1000, 26, "", ["mass-removal"]),
        (1000, 26, "25", ["mass-removal"]),
        (1000, 26, "26", []),
    ],
)
def test_the_mass_removal_guard(size, gone, allowed, expected):
    before, configured = fleet(delivering(range(size))), config({"ORGPIPES_ALLOW_REMOVAL": allowed})
    deleted = fleet(delivering(range(gone, size)))
    switched_off = fleet([*(Org(id=id) for id in range(gone)), *delivering(range(gone, size))])
    for after in (deleted, switched_off):
        assert stops(plan_for(after, live_of(before), state_of(before), configured)) == expected


def test_turning_system_deliver_off_warns_once_and_is_no_mass_removal():
    before, off = fleet(delivering(range(30))), config(systemDeliver=False)
    plan = plan_for(fleet(delivering(range(30)), off), live_of(before), state_of(before), off)
    assert [(finding.code, finding.object) for finding in plan.findings_for()] == [
        ("route-going", "system.deliver")
    ]


def test_routes_that_are_already_unbound_do_not_count():
    before, after = fleet(delivering(range(10))), fleet(delivering([0]))
    assert plan_for(after, live_of(after), state_of(before), config()).findings_for() == []


def test_leftovers_of_long_deleted_orgs_are_left_alone_until_allowed():
    wanted, live = fleet(delivering([0])), live_of(fleet(delivering(range(31))))

    for state, broker in ((state_of(wanted), live), (None, replace(live, records=live_of(wanted).records))):
        plan = plan_for(wanted, broker, state, config())
        assert {(finding.code, finding.level) for finding in plan.verify_findings} == {
            ("leftover-routes", "note"),
            ("retired-queue", "note"),
        }
        assert plan.verify_findings[0].remedy.endswith("run: ORGPIPES_ALLOW_REMOVAL=30 orgpipes deploy")
        assert plan.removals() == []
    allowed = config({"ORGPIPES_ALLOW_REMOVAL": "30"})
    assert len(plan_for(wanted, live, state_of(wanted), allowed).removals(["remove"])) == 60


def test_stray_routes_of_living_orgs_are_under_the_guard():
    wanted, live = fleet([Org(id=id) for id in range(10)]), live_of(fleet(delivering(range(10))))
    assert stops(plan_for(wanted, live, State(), config())) == ["mass-removal"]
    for state in (State(), None):
        found = plan_for(wanted, live, state, config()).verify_findings
        remedies = {finding.remedy for finding in found if finding.code == "extra-route"}
        assert remedies == {"Run: ORGPIPES_ALLOW_REMOVAL=10 orgpipes deploy"}


def test_a_deleted_org_is_shown_with_its_recorded_name():
    before = fleet([Org(id=1), Org(id=2, name="clean-rivers", custom_action_deliver=True)])
    plan = planned([Org(id=1)], live_of(before), settled(before), config())

    assert "org 2 (clean-rivers, deleted)" in plan_as_text(plan, runs_for(plan)).splitlines()
    assert all("org 2 (clean-rivers, deleted)" in finding.fact for finding in plan.verify_findings)


def settled(wanted, configured=None):
    configured = configured or config()
    plan = plan_for(wanted, live_of(wanted), State(), configured)
    return state_of(wanted, runs_for(plan)[-1].handover.outputs)


def test_a_new_fleet_is_built_in_batches_and_finished_only_by_the_last():
    wanted = fleet(delivering(range(600)))
    runs = runs_for(plan_for(wanted, live_of(wanted), State(), config()))

    assert [len(run.handover.orgs) for run in runs] == [250, 250, 100]
    assert [len(run.handover.outputs) for run in runs] == [250, 500, 601]
    assert "lastDeploy" in runs[-1].handover.outputs


def test_a_run_targets_no_org_but_those_that_differ():
    before, after = fleet(delivering([1, 11, 12])), fleet([Org(id=1), *delivering([11])])
    state = settled(before)

    (run,) = runs_for(plan_for(after, live_of(before), state, config()))

    assert (run.orgs, list(run.handover.orgs)) == ([1, 12], [1])
    assert [urn.rpartition("::")[2] for urn in run.targets if ".12" not in urn] == [
        "org.1.deliver -> cus.1.deliver",
        "org.1.retry -> cus.1.deliver",
        "cus.1.deliver",
    ]
    assert len(run.targets) == 3 + 19
    assert sorted(run.handover.outputs) == ["lastDeploy", "org.1", "org.11"]


def test_a_run_for_outputs_alone_still_has_a_target():
    state, renamed = settled(fleet([Org(id=1), Org(id=2)])), fleet([Org(id=1, name="new"), Org(id=2)])
    (run,) = runs_for(plan_for(renamed, live_of(renamed), state, config()))
    assert (run.orgs, run.targets) == ([1], [f"{PREFIX}orgpipes:index:Nothing::*"])


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, []),
        ({"massRemoval": {"maxOrgs": 5}}, [[]]),
        ({"retryDelaySeconds": 5}, [[]]),
        ({"orgs": {"2": {"extraQueues": [{"name": "cus.2.confirmed"}]}}}, [[2]]),
        ({"protect": False}, ["everything"]),
        ({"rabbitmq:password": "rotated"}, ["everything"]),
    ],
)
def test_a_change_of_config_runs_for_the_orgs_that_it_affects(keys, expected):
    before, changed = fleet(delivering([1, 2])), config(**keys)
    state = settled(before)
    plan = plan_for(fleet(delivering([1, 2]), changed), live_of(before), state, changed)
    assert [run.orgs if run.scope == "orgs" else "everything" for run in runs_for(plan)] == expected


def test_a_new_revision_of_the_program_runs_everything():
    wanted = fleet(delivering([1, 2]))
    state = settled(wanted)
    state.outputs["lastDeploy"]["program"]["topologyRevision"] = "1"
    plan = plan_for(wanted, live_of(wanted), state, config())
    assert scopes(plan) == [("topology", [])]


@pytest.mark.parametrize("text", ["", '{"deployment": {"resources": [{"ur', '{"deployment": 7}'])
def test_a_damaged_state_is_refused(text):
    with pytest.raises(Refusal, match="The stack's state cannot be read"):
        parse(text)


CLIENT = {"clientSecret": SECRET, "orgs": {"1": {"client": True}}}
BROKER = {"RABBITMQ_ENDPOINT": "https://one"}
ORGS = delivering([1, 2])
DEPLOYED = fleet(ORGS, config(**CLIENT))
LOGIN = LiveUser(("orgpipes",), ("^$", "^$", r"^cus\.1\."), None)
LIVE = replace(live_of(DEPLOYED), users={"proca-org-1": LOGIN})


def review(database=ORGS, live=LIVE, environ=BROKER, **keys):
    configured, state = config(environ, **CLIENT | keys), settled(DEPLOYED, config(**CLIENT))
    plan = planned(database, live, state, configured)
    return plan_as_text(plan, runs_for(plan))


def without(live, name):
    return replace(live, bindings=frozenset(binding for binding in live.bindings if binding.name != name))


@pytest.mark.parametrize(
    ("change", "line"),
    [
        ({"clientSecret": SECRET[::-1]}, "Passwords to rotate, which locks out the old ones: proca-org-1."),
        ({"orgs": {"1": {"client": True, "clientPasswordVersion": 2}}}, "Passwords to rotate"),
        ({"orgs": {}}, "Logins to delete: proca-org-1."),
        ({"orgs": {"1": {"client": True, "clientLogins": [1, 2]}}}, "Logins to create: proca-org-1-login-2."),
        (
            {"orgs": {"1": {"client": True, "extraQueues": [{"name": "cus.1.x"}]}}},
            "Queues to create: cus.1.x.",
        ),
        ({"live": without(LIVE, "org.2.retry -> cus.2.deliver")}, "Objects to repair: binding org.2.retry"),
        ({"live": replace(LIVE, bindings=live_of(fleet(delivering([1, 2, 3]))).bindings)}, "2 to remove"),
        ({"environ": {"RABBITMQ_ENDPOINT": "https://two"}, "live": Live("4.2.5")}, "at https://two:"),
        ({"environ": {"RABBITMQ_ENDPOINT": "https://two"}}, "Nothing to change."),
        ({"amqpUrl": "amqp://u:p@other/proca"}, "amqpUrl: changed"),
        ({"databaseUrl": "postgres://u:p@other/proca"}, "databaseUrl: changed"),
        ({"protect": False}, "Pulumi will run for everything"),
    ],
)
def test_the_plan_shows_each_change_and_its_digest_covers_it(change, line):
    changed = review(**change)
    assert line in changed
    assert changed.splitlines()[-1] != review().splitlines()[-1]
    assert SECRET not in changed


def test_a_planned_rotation_is_no_drift():
    wrong = replace(LIVE, users={"proca-org-1": replace(LOGIN, password_hash="AAAAAAAA")})
    assert "[drift] login proca-org-1" in review(live=wrong)
    for change in (
        {"clientSecret": SECRET[::-1]},
        {"orgs": {"1": {"client": True, "clientPasswordVersion": 2}}},
    ):
        assert "drift" not in review(live=wrong, **change)


def test_the_digest_stays_when_watch_has_made_the_additions():
    before, orgs = fleet([Org(id=1)]), delivering([1])
    lives = (live_of(before), live_of(fleet(orgs)))
    assert len({digest_of(planned(orgs, live, settled(before), config())) for live in lives}) == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"database": delivering([1, 2, 3])}, None),
        ({"massRemoval": {"maxOrgs": 1}}, None),
        ({"orgs": {"1": {"client": True, "retryLimit": 3}}}, None),
        ({"retryDelaySeconds": 5}, "the topology's config has changed"),
        ({"clientSecret": SECRET[::-1]}, "clientSecret has changed"),
        ({"republisher": {"project": "my-project", "region": "europe-west1"}}, "the republisher's config"),
    ],
)
def test_what_goes_beyond_the_database_is_named(change, cause):
    found = re.search("Beyond the database: (.*)", review(**change))
    assert found[1].startswith(cause) if cause else found is None


def test_a_new_provider_release_goes_beyond_the_database():
    state = settled(fleet(ORGS))
    state.outputs["lastDeploy"]["program"]["pulumi-rabbitmq"] = "3.0.0"
    plan = planned(ORGS, live_of(fleet(ORGS)), state, config())
    assert scopes(plan) == [("topology", [])]
    assert "its RabbitMQ provider" in plan.changes.beyond_the_database[0]


def test_another_runs_announced_unbind_of_a_wanted_route_needs_the_lock():
    wanted = fleet(ORGS)
    lines = {f"v1 unbinding run=ab org.{org}.deliver -> cus.{org}.deliver" for org in (1, 9)}
    live = replace(live_of(wanted), records=live_of(wanted).records | lines)

    plan = planned(ORGS, live, settled(wanted), config())

    assert (plan.pulumi.contested, plan.each(DropLine)) == ((min(lines),), [DropLine(max(lines))])
    assert [run.orgs for run in runs_for(plan)] == [[]]


@pytest.mark.parametrize(("limit", "blocked", "is_caught"), [(10, {5, 6, 7, 8}, True), (17, set(), False)])
def test_under_a_queue_limit_orgs_are_whole_and_come_before_the_unrouted_queue(limit, blocked, is_caught):
    plan = planned(delivering(range(1, 9)), Live("4.2.5", max_queues=limit), State(), config())
    assert (plan.blocked_orgs, plan.fleet.catches_unrouted) == (blocked, is_caught)
    missing = [finding.object for finding in plan.findings_for() if finding.code == "safeguard-missing"]
    assert ("orgpipes.unrouted" in missing) != is_caught


def test_an_exchange_whose_type_a_refresh_overwrote_is_repaired_and_needs_no_run():
    wanted, state = fleet(ORGS), settled(fleet(ORGS))
    refreshed = tuple(replace(exchange, type="fanout") for exchange in state.of(1).exchanges)
    state.topologies[1] = replace(state.of(1), exchanges=refreshed)
    live = live_of(wanted)
    del live.exchanges["org.1.event"]

    plan = planned(ORGS, live, state, config())

    assert [value.name for value in added(plan)] == ["org.1.event"]
    assert runs_for(plan) == []


def test_a_very_large_change_is_one_run():
    wanted = fleet([Org(id=id) for id in range(1501)])
    assert scopes(plan_for(wanted, live_of(wanted), State(), config())) == [("topology", [])]


def test_googles_resources_and_the_users_own_change_only_in_runs_with_checkpoints():
    wanted, google = fleet(ORGS), config(republisher={"project": "my-project", "region": "europe-west1"})
    state = settled(wanted)
    state.outputs["lastDeploy"]["program"]["pulumi-rabbitmq"] = "3.0.0"

    republisher = ("republisher", [f"{PREFIX}orgpipes:index:Republisher**"])
    assert scopes(plan_for(wanted, live_of(wanted), state, google)) == [republisher, ("topology", [])]
    assert scopes(plan_for(wanted, live_of(wanted), replace(state, own_resources=1), google)) == [
        republisher,
        ("topology", [f"{PREFIX}orgpipes:index:Shared**", f"{PREFIX}orgpipes:index:Org**"]),
        ("everything", []),
    ]


def test_a_change_that_was_applied_in_part_and_then_taken_back_is_still_due():
    wanted = fleet(ORGS)
    state = settled(wanted)
    first, _ = runs_for(
        plan_for(wanted, live_of(wanted), replace(state, own_resources=1), config(protect=False))
    )

    plan = plan_for(
        wanted, live_of(wanted), state_of(wanted, state.outputs | first.handover.outputs), config()
    )

    assert (scopes(plan), plan.changes.beyond_the_database) == (
        [("topology", [])],
        ["the last deploy did not finish"],
    )


def test_an_override_that_makes_a_run_remove_more_changes_its_digest():
    def digest(broker, allowed):
        return digest_of(
            planned(ORGS, broker, settled(fleet(ORGS)), config({"ORGPIPES_ALLOW_REMOVAL": allowed}))
        )

    with_deleted_orgs = live_of(fleet(delivering(range(1, 7))))
    assert digest(with_deleted_orgs, "") != digest(with_deleted_orgs, "4")
    # A preview that the guard stops shows the removals, so its digest serves for the run that allows them.
    with_flags_off = live_of(fleet([Org(id=id, push_backend="sqs") for id in range(5)]))
    orgs = [Org(id=id) for id in range(5)]
    stopped, allowed = (
        planned(orgs, with_flags_off, State(), config({"ORGPIPES_ALLOW_REMOVAL": n})) for n in "05"
    )
    assert (stops(stopped), stops(allowed), digest_of(stopped)) == (["mass-removal"], [], digest_of(allowed))
