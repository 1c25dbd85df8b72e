"""The broker's variables do not follow --stack, so the vhost remembers which stack manages it."""

from dataclasses import replace

import pytest

from orgpipes.engine.state import State
from tests.topology.support import config, delivering, fleet, live_of, planned, policies, stored_lines, text

PROD = "v1 stack serial=4 first=orgpipes/first name=orgpipes/prod"


def claimed(name):
    return State(outputs={"vhostClaimedAs": f"orgpipes/{name}"})


@pytest.mark.parametrize(
    ("record", "stack", "state", "allowed", "expected"),
    [
        (None, "prod", State(), "", {"add": ["v1 stack serial=1 first=orgpipes/prod name=orgpipes/prod"]}),
        (PROD, "prod", claimed("first"), "", {}),
        (PROD, "prod", State(), "", {}),
        (PROD, "acme/orgpipes/prod", None, "", {}),
        (
            PROD,
            "live",
            claimed("first"),
            "",
            {"before": ["v1 stack serial=5 first=orgpipes/first name=orgpipes/live"]},
        ),
        (PROD, "new", State(), "new", {"add": ["v1 stack serial=5 first=orgpipes/new name=orgpipes/new"]}),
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

    assert ("stop" if plan.stops(["add"]) else stored_lines(plan)) == expected


def test_a_running_watcher_goes_on_after_its_stack_is_renamed():
    live = replace(live_of(fleet(delivering([1]))), records=frozenset([PROD]))
    plan = planned(delivering([1]), live, None, config(stack="first"), remembered_claim="orgpipes/first")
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
