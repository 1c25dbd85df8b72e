"""A program that plans with the released Plan and its functions still gets the same answers."""

from importlib import import_module

from orgpipes.topology.orgs import Database, Org
from tests.topology.support import PREFIX, config, delivering, fleet, live_of, state_of


def old(place):
    module, _, name = place.rpartition(".")
    return getattr(import_module(f"orgpipes.{module}"), name)


def test_a_flag_change_is_planned_reviewed_and_split_into_runs():
    before, configured = fleet(delivering([1, 2])), config()
    after, live, state = (
        fleet([Org(id=1, push_backend="sqs"), *delivering([2])]),
        live_of(before),
        state_of(before),
    )

    plan = old("planning.plan.plan_for")(after, live, state, configured, sweep=True)

    assert [value.name for value in plan.additions] == [
        "wrk.1.sqs",
        "org.1.retry -> wrk.1.sqs",
        "org.1.deliver -> wrk.1.sqs",
    ]
    assert [route.name for route in plan.adding] == ["org.1.deliver -> wrk.1.sqs"]
    assert [route.name for route in plan.unbinding] == ["org.1.deliver -> cus.1.deliver"]
    assert ([finding.code for finding in plan.findings], plan.stops, plan.held) == (
        ["route-going"],
        [],
        set(),
    )
    runs = old("planning.runs.runs_for")(plan, state, configured, PREFIX)
    assert runs == [old("planning.runs.FullRun")()]
    review = old("deploy.review.as_text")(plan, runs, configured)
    assert "  + org.1.deliver -> wrk.1.sqs\n  - org.1.deliver -> cus.1.deliver" in review
    assert review.endswith(old("planning.digest.digest")(plan, configured))
    assert old("planning.outputs.org_outputs")(plan, config=configured)[2]["customQueues"] == [
        "cus.2.deliver"
    ]
    assert [finding.code for finding in old("checks.suite.audit")(after, live, configured)] == [
        "missing-route",
        "missing-object",
        "missing-object",
        "extra-route",
        "retired-queue",
    ]
    assert (
        old("planning.additions.plan_additions")(Database(orgs=after.database.orgs), live, configured).values
        == plan.additions
    )
    assert after.sparing([1], configured.settings).spared == {1}
