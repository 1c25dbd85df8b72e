"""The broker's variables do not follow --stack, so the vhost remembers which stack manages it."""

import re
from dataclasses import replace

import pytest

from orgpipes.stack.state import State
from orgpipes.topology.live import Live
from tests.topology.support import config, delivering, fleet, live_of, planned, policies, stored_lines, text

PROD = "v1 stack serial=4 claim=first name=orgpipes/prod"


def claimed(name):
    return State(outputs={"vhostClaimedAs": name})


@pytest.mark.parametrize(
    ("record", "stack", "state", "allowed", "expected"),
    [
        (None, "prod", State(), "", {"add": ["v1 stack serial=1 claim=NEW name=orgpipes/prod"]}),
        (PROD, "prod", claimed("first"), "", {}),
        (PROD, "prod", State(), "", {}),
        (PROD, "acme/orgpipes/prod", None, "", {}),
        (
            PROD,
            "live",
            claimed("first"),
            "",
            {"pulumi": ["v1 stack serial=5 claim=first name=orgpipes/live"]},
        ),
        (PROD, "new", State(), "new", {"add": ["v1 stack serial=5 claim=NEW name=orgpipes/new"]}),
        (PROD, "new", State(), "prod", "stop"),
        (PROD, "new", State(), "1", "stop"),
        (PROD, "staging", claimed("staging"), "", "stop"),
        (PROD, "staging", None, "", "stop"),
        (PROD, "first", State(), "", "stop"),
    ],
)
def test_which_stack_may_go_on(record, stack, state, allowed, expected):
    live = live_of(fleet(delivering([1])))
    live = replace(live, records=live.records | {record} - {None})

    plan = planned(delivering([1]), live, state, config({"ORGPIPES_ALLOW_NEW_STACK": allowed}, stack))

    lines = {
        when: [re.sub("claim=[0-9a-f]{12}", "claim=NEW", line) for line in found]
        for when, found in stored_lines(plan).items()
    }
    assert ("stop" if plan.stops(["add"]) else lines) == expected


def test_a_new_stack_that_takes_a_renamed_ones_old_name_has_a_claim_of_its_own():
    def first_plan(endpoint):
        return planned(
            delivering([1]), Live("4.2.5"), State(), config({"RABBITMQ_ENDPOINT": endpoint}, "dev")
        )

    production, other = first_plan("https://production"), first_plan("https://other")
    renamed = frozenset([f"v1 stack serial=2 claim={production.claim} name=orgpipes/prod"])
    plan = planned(delivering([1]), Live("4.2.5", records=renamed), claimed(other.claim), config(stack="dev"))
    assert [finding.code for finding in plan.stops()] == ["wrong-stack"]


def test_a_running_watcher_goes_on_after_its_stack_is_renamed():
    live = replace(live_of(fleet(delivering([1]))), records=frozenset([PROD]))
    plan = planned(delivering([1]), live, None, config(stack="first"), remembered_claim="first")
    assert plan.stops() == []


def test_another_stack_is_stopped_at_every_door_and_a_renamed_one_is_not(site):
    site.add_org(1, custom_action_deliver=True)
    site.orgpipes("deploy")
    before = policies(site)
    site.pulumi("stack", "init", "staging", "--no-select")
    with (site.dir / "Pulumi.staging.yaml").open("a") as file:
        file.write(f"config: {{orgpipes:vhost: {site.vhost}, orgpipes:retryDelaySeconds: 5}}\n")

    doors = ("deploy", "verify", "doctor", "watch --apply", "prune --apply", "retries park --org 1 --apply")
    runs = [site.orgpipes(*door.split(), "--stack", "staging", check=False) for door in doors]
    for done in (*runs, site.up("--stack", "staging", check=False)):
        assert done.returncode, done.args
        assert "is managed by the stack orgpipes/dev, and this is orgpipes/staging" in text(done), done.args
    assert policies(site) == before

    site.pulumi("stack", "rename", "prod", "--stack", "dev")
    assert site.orgpipes("verify", "--stack", "prod").stdout == "Findings: none.\n"
    site.orgpipes("retries", "list", "--stack", "prod")

    site.orgpipes("deploy", "--stack", "staging", env={"ORGPIPES_ALLOW_NEW_STACK": "staging"})
    assert policies(site)["orgpipes-retry"][1] == {"message-ttl": 5000}
    assert "[wrong-stack]" in site.orgpipes("deploy", "--stack", "prod", check=False).stdout
