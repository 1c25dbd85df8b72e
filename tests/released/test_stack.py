"""Stacks that the releases deployed. Each folder beside this file has what that commit wrote."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml

from orgpipes.routes import Org
from orgpipes.stack.last_deploy import changes_since_last_deploy
from orgpipes.stack.state import parse
from tests.google_cloud.stored import create_stored_pubsub
from tests.topology.mocked import register
from tests.topology.support import SECRET, changes, config, drain, publish


@pytest.fixture(params=["8e30fc9", "8a2b731", "e394b63"])
def release(request):
    return Path(__file__).with_name(request.param)


def load(release, name):
    return json.loads((release / name).read_text())


def test_the_program_still_declares_every_stored_resource(release):
    stack = yaml.safe_load((release / "Pulumi.dev.yaml").read_text())["config"]
    keys = {key.removeprefix("orgpipes:"): value for key, value in stack.items()} | {"clientSecret": SECRET}
    orgs = [
        Org(id=1, has_email_backend=True, event_backend="webhook"),
        Org(id=2, custom_action_deliver=True, custom_action_confirm=True),
    ]

    requests = register(orgs, state=(release / "state.json").read_text(), **keys)

    declared = {(request.type, request.name) for request in requests}
    stored = {
        (each["type"], each["urn"].split("::", 3)[3])
        for each in load(release, "state.json")["deployment"]["resources"]
    }
    dropped = {name for kind, name in stored - declared if not kind.startswith("pulumi:")}
    assert {name for name in dropped if not is_old_dead_letter_wiring(name)} == set()


def is_old_dead_letter_wiring(name):
    """The exchanges that all orgs' dead letters passed, and their bindings. They hold no message."""
    return "orgpipes.dead" in name


@pytest.mark.parametrize("secret", [SECRET, SECRET[::-1]], ids=["the same secret", "another"])
def test_what_it_kept_about_its_last_deploy_is_read(release, secret):
    stack = yaml.safe_load((release / "Pulumi.dev.yaml").read_text())["config"]
    keys = {key.removeprefix("orgpipes:"): value for key, value in stack.items()}
    state = parse((release / "state.json").read_text())

    changes = changes_since_last_deploy(
        state, config(**keys | {"clientSecret": secret, "protect": False}), None
    )

    knows_secret = release.name != "8e30fc9"
    assert changes.keys == {"protect": ("true", "false")} | (
        {"clientSecret": None} if knows_secret and secret != SECRET else {}
    )
    assert (changes.unknown is None) == (release.name == "e394b63")
    assert changes.reach_all_topology and changes.reach_republisher and not changes.reach_own_code


@pytest.fixture
def released(site, emulator, release):
    site.api.delete(f"vhosts/{site.vhost}").raise_for_status()
    site.vhost = "released"
    site.api.put("vhosts/released").raise_for_status()
    site.env |= site.servers.env(site.database, site.vhost) | {"PUBSUB_EMULATOR_HOST": emulator}
    site.add_org(1, "instance", email="ses", event="webhook")
    site.add_org(2, "clean-rivers", custom_action_deliver=True, custom_action_confirm=True)
    site.sql("UPDATE orgs SET inserted_at = '2020-01-01'")
    for name in ("Pulumi.yaml", "Pulumi.dev.yaml"):
        shutil.copy(release / name, site.dir)
    (site.dir / "__main__.py").write_text("from stacks.program import run\n\nrun()\n")
    site.pulumi("stack", "import", "--file", release / "state.json")

    create_stored_pubsub(load(release, "state.json")["deployment"]["resources"], emulator)
    site.api.post("definitions", json=load(release, "definitions.json")).raise_for_status()
    user = {
        "password": load(release, "outputs.json")["clientPasswords"]["released-org-2"],
        "tags": "orgpipes",
    }
    site.api.put("users/released-org-2", json=user).raise_for_status()
    rights = {"configure": "^$", "write": "^$", "read": r"^cus\.2\."}
    site.api.put("permissions/released/released-org-2", json=rights).raise_for_status()
    yield site
    site.api.delete("users/released-org-2")


def test_it_is_taken_over_with_nothing_replaced_and_the_same_passwords_and_outputs(released, release):
    channel, bindings = released.channel(), released.bindings()
    publish(channel, "org.2.deliver", "signature")
    user = released.api.get("users/released-org-2").json()

    imported = parse((released.dir / ".sandbox/stacks/.pulumi/stacks/orgpipes/dev.json").read_bytes())
    assert imported.urns.keys() == {None, 1, 2}, "the guards must see a state that was just imported"
    steps = changes(released)
    assert {operation for operation, _, name in steps if not is_old_dead_letter_wiring(name)} <= {
        "create",
        "update",
    }
    created = {name for operation, kind, name in steps if operation == "create" and "IAM" not in kind}
    assert [
        name for name in created if not re.search("dead|unrouted|protect|retry-none|ledger|storage", name)
    ] == []
    assert "drift" not in released.orgpipes("deploy").stdout

    outputs, before = released.outputs(), load(release, "outputs.json")
    kept = [key for key in before if not key.endswith(("Stamp", "deployedConfig"))]
    assert outputs.keys() - kept <= {"lastDeploy", "clientRecords", "vhostClaimedAs"}
    if "ledger" not in before["republisher"]:  # it is now on by default
        del outputs["republisher"]["ledger"]
    assert {key: outputs[key] for key in kept} == {key: before[key] for key in kept}
    assert released.api.get("users/released-org-2").json() == user
    assert released.bindings() == bindings
    assert drain(channel, "cus.2.deliver") == drain(channel, "cus.2.confirmed") == [b"signature"]
    records = released.api.get("bindings/released/e/orgpipes.records/e/orgpipes.records").json()
    assert sorted(
        row["routing_key"] for row in records if not row["routing_key"].startswith("v2 settings ")
    ) == [
        "v1 org=1 owner=1 serial=1 password=1 login=1 inserted=2020-01-01T00:00:00 name=instance",
        "v1 org=2 owner=1 serial=1 password=2 login=1 inserted=2020-01-01T00:00:00 name=clean-rivers",
        f"v1 stack serial=1 claim={outputs['vhostClaimedAs']} name=orgpipes/dev",
    ]
    assert released.api.get("exchanges/released/orgpipes.records").json()["internal"] is False
    assert "Nothing to change." in released.orgpipes("deploy").stdout
