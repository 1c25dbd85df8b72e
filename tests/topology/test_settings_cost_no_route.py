"""A setting or a safeguard that cannot apply is reported, and the org still gets Proca's routes."""

import re
from dataclasses import replace

import pytest

from orgpipes.plan.steps import Remove
from orgpipes.routes import Org
from orgpipes.stack.state import State
from orgpipes.topology.live import Live, LiveQueue, LiveUser
from orgpipes.topology.values import Binding, Exchange, Policy, Queue
from tests.topology.support import SECRET, added, codes, config, delivering, fleet, live_of, planned, state_of

EMPTY = Live("4.2.5")
EXTRA = {"orgs": {"1": {"extraQueues": [{"name": "cus.1.x", "exchanges": ["deliver"]}]}}}
CLIENT = {"clientSecret": SECRET, "orgs": {"1": {"client": True}}}
SHORT = Policy("short", r"^cus\.1\.", 0, (("max-length", "2"),))


@pytest.mark.parametrize(
    ("keys", "live", "refused", "code"),
    [
        ({"retryLimit": 3}, replace(EMPTY, default_queue_type="quorum"), {}, "retry-limit-refused"),
        (CLIENT, replace(EMPTY, users={"proca-org-1": LiveUser((), None)}), {}, "login-taken"),
        (EXTRA, replace(EMPTY, queues={"cus.1.x": LiveQueue()}), {}, "conflict"),
        (EXTRA, replace(EMPTY, max_queues=3), {}, "queue-limit"),
        (EXTRA, EMPTY, {Queue("cus.1.x"): "No."}, "object-refused"),
    ],
)
def test_the_run_fails_and_only_the_setting_is_left_out(keys, live, refused, code):
    plan = planned(delivering([1]), live, State(), config(**keys), refused=refused)

    assert (codes(plan)[0], plan.blocked_orgs, plan.stops()) == (code, set(), [])
    assert plan.failure == "A setting of these orgs cannot be applied, while all else deploys: 1."
    assert "org.1.deliver -> cus.1.deliver" in [value.name for value in added(plan)]
    assert [
        value for value in plan.pulumi.declared[1] if "cus.1.x" in value.name or "-org-" in value.name
    ] == []


def test_an_extra_queue_in_conflict_keeps_the_route_that_it_has():
    deployed = fleet(delivering([1]), config(**EXTRA))
    live = live_of(deployed, queues={"cus.1.x": LiveQueue()})
    assert planned(delivering([1]), live, state_of(deployed), config(**EXTRA)).each(Remove) == []


@pytest.mark.parametrize(
    ("live", "refused", "cause"),
    [
        (Live("3.12.13", policies=(SHORT,)), {}, "RabbitMQ 3.12.13 is too old"),
        (replace(EMPTY, policies=(SHORT,), max_queues=5), {}, "cus.1.deliver has max-length=2"),
        (EMPTY, {Exchange("org.1.dead", "headers"): "No."}, "the way to org.1.dead"),
        (EMPTY, {Queue("org.1.dead"): "No."}, "the way to org.1.dead"),
        (
            replace(EMPTY, default_queue_type="quorum", max_queues=99),
            {Queue("org.1.dead"): "No."},
            "delivery-limit=20",
        ),
        (
            replace(
                EMPTY,
                policies=(replace(SHORT, definition=(*SHORT.definition, ("overflow", "reject-publish"))),),
            ),
            {},
            "would refuse a retry",
        ),
    ],
)
def test_where_a_delay_would_drop_messages_only_that_org_goes_without_it(live, refused, cause):
    plan = planned([*delivering([1]), Org(id=2)], live, State(), refused=refused)

    (withheld,) = (finding for finding in plan.findings if finding.code == "retry-withheld")
    assert (withheld.org, cause in withheld.sentence, plan.failure) == (1, True, "")
    assert plan.fleet.shared.policies[0].pattern == r"^org\.(2)\.fail$"
    assert "org.1.deliver -> cus.1.deliver" in [value.name for value in added(plan)]


@pytest.mark.parametrize("why", ["refused", "new owner"])
def test_an_org_that_an_upgrade_cannot_give_its_own_exchange_loses_its_delay_with_the_old_way(why):
    orgs = [Org(id=id, inserted_at="2020") for id in (1, 2)]
    live = live_of(fleet(orgs).without_dead_letters([1, 2]), queues={"org.2.dead": LiveQueue()})
    refused = {Exchange("org.2.dead", "headers"): "No."} if why == "refused" else {}
    if why == "new owner":
        orgs[1] = Org(id=2, inserted_at="2026")

    plan = planned(orgs, live, None, refused=refused)

    assert (plan.fleet.shared.policies[0].pattern, "retry-withheld" in codes(plan)) == (
        r"^org\.(1)\.fail$",
        True,
    )


def test_an_old_broker_with_no_limit_on_a_work_queue_keeps_its_delay():
    plan = planned(delivering([1]), Live("3.12.13"), State())
    assert (codes(plan), [value.name for value in added(plan) if "dead" in value.name]) == ([], [])


def test_dead_letters_are_reported_by_org_with_their_cause():
    wanted = fleet(delivering([1, 2]))
    live = live_of(
        wanted, queues={"org.2.dead": LiveQueue(messages=3)}, policies=[replace(SHORT, pattern="^cus")]
    )
    (finding,) = planned(delivering([1, 2]), live, state_of(wanted)).verify_findings
    assert (finding.code, finding.org) == ("dead-letters", 2)
    assert finding.fact.endswith("The cause: cus.2.deliver has max-length=2 (maxlen).")


def test_keys_that_a_host_appends_to_our_policies_are_no_difference():
    wanted = fleet(delivering([1]))
    live, mirrored = live_of(wanted), (("ha-mode", "all"), ("ha-sync-mode", "automatic"))
    hosted = tuple(replace(p, definition=tuple(sorted(p.definition + mirrored))) for p in live.policies)
    plan = planned(delivering([1]), replace(live, version="3.13.7", policies=hosted), state_of(wanted))
    assert (plan.findings, added(plan)) == ([], [])


def test_a_custom_queue_with_the_old_action_schema_is_reported():
    orgs = [
        Org(id=1, action_schema_version=1, custom_action_deliver=True),
        Org(id=2, action_schema_version=1),
    ]
    found = planned(orgs, live_of(fleet(orgs)), None).verify_findings
    assert [(finding.code, finding.object) for finding in found] == [("action-schema", "cus.1.deliver")]


def test_the_largest_backlog_comes_first():
    wanted = fleet(delivering(range(1, 8)))
    live = live_of(wanted)
    for org, messages in zip(range(1, 8), (1, 2, 3, 4, 5, 900, 6), strict=True):
        live.queues[f"cus.{org}.deliver"] = replace(live.queues[f"cus.{org}.deliver"], messages=messages)
    assert [finding.org for finding in planned(wanted.database, live, None).verify_findings][:3] == [6, 7, 5]


def test_an_org_with_no_delay_is_not_left_to_a_catch_all_that_would_give_it_one():
    catch_all = Policy("all", ".*", 0, (("message-ttl", "30000"),))
    plan = planned(delivering([1]), Live("3.12.13", policies=(catch_all,)), State())
    assert [(policy.name, policy.pattern) for policy in plan.fleet.shared.policies[:2]] == [
        ("orgpipes-retry", r"^org\.()\.fail$"),
        ("orgpipes-retry-none", r"^org\.[0-9]+\.fail$"),
    ]


@pytest.mark.parametrize(
    ("theirs", "shielded"),
    [
        (".*", ["org.1.dead", "org.1.parked", "orgpipes.unrouted"]),
        (r"^(?!org\.[0-9]+\.fail)", ["org.1.dead", "org.1.parked", "orgpipes.unrouted"]),
        (r"^org\.[0-9]+\.parked$", ["org.1.dead", "orgpipes.unrouted"]),
        ("unrouted", ["org.1.dead", "org.1.parked"]),
    ],
)
def test_our_queues_are_shielded_from_a_catch_all_and_keep_a_policy_that_was_meant_for_them(theirs, shielded):
    live = replace(EMPTY, policies=(replace(SHORT, pattern=theirs),))
    shield = planned(delivering([1]), live, None).fleet.shared.dead_letters[0]
    queues = ("cus.1.deliver", "org.1.fail", "org.1.dead", "org.1.parked", "orgpipes.unrouted")
    assert [name for name in queues if re.search(shield.pattern, name)] == shielded


def test_one_orgs_parking_policy_leaves_the_others_shielded_also_in_a_quick_plan():
    theirs = replace(SHORT, pattern=r"^org\.2\.parked$")
    start = Live("4.2.5", queues={"org.2.parked": LiveQueue()}, policies=(theirs,))
    wanted = planned(delivering([1, 2]), start, None).fleet
    pattern = wanted.shared.dead_letters[0].pattern
    assert [org for org in (1, 2, 22) if re.search(pattern, f"org.{org}.parked")] == [1, 22]

    live = live_of(wanted, queues=start.queues, policies=[theirs])
    assert added(planned(delivering([1, 2]), live, None, only=[1])) == []


def test_a_hand_made_queue_with_no_org_in_its_name_needs_no_queue_for_unrouted_messages():
    configured = config(catchUnrouted=False)
    loop = (("x-dead-letter-exchange", "org.1.fail"), ("x-dead-letter-routing-key", "crm"))
    live = live_of(fleet(delivering([1]), configured), queues={"crm": LiveQueue(loop, "quorum")})
    live = replace(live, bindings=live.bindings | {Binding("org.1.retry", "crm", "crm")})
    assert planned(delivering([1]), live, None, configured).fleet.spared == set()


@pytest.mark.parametrize(("stack", "expected"), [("dev", 6), ("other", 0)])
def test_during_a_stop_an_org_that_proca_has_declared_still_gets_its_queue_for_dead_letters(stack, expected):
    live = live_of(
        fleet(delivering([1, 2])).without_dead_letters([2]), policies=[replace(SHORT, pattern=".*")]
    )
    live = replace(live, records=live.records | {"v1 stack serial=1 claim=a name=orgpipes/dev"})

    plan = planned(delivering([1, 2, 3]), live, None, config(stack=stack))

    assert "policy-shadowed" in [finding.code for finding in plan.stops()]
    assert [step.value.name for step in plan.urgent_additions] == [
        "org.2.dead",
        "org.2.dead",
        *(f"org.2.dead -> org.2.dead ({cause})" for cause in ("delivery_limit", "expired", "maxlen")),
        "org.2.fail -> org.2.dead",
    ][:expected]
