"""A stack that 8e30fc9 deployed. The files beside this one are what that commit wrote."""

import json
import shutil
from pathlib import Path

import pytest
import yaml

from orgpipes.topology.orgs import Org
from tests.topology.mocked import register
from tests.topology.support import SECRET, changes, drain, publish

HERE = Path(__file__).with_name("8e30fc9")
OUTPUTS = json.loads((HERE / "outputs.json").read_text())
RESOURCES = json.loads((HERE / "state.json").read_text())["deployment"]["resources"]


def test_the_program_still_declares_every_stored_resource():
    stack = yaml.safe_load((HERE / "Pulumi.dev.yaml").read_text())["config"]
    keys = {key.removeprefix("orgpipes:"): value for key, value in stack.items()} | {"clientSecret": SECRET}
    orgs = [
        Org(id=1, has_email_backend=True, event_backend="webhook"),
        Org(id=2, custom_action_deliver=True, custom_action_confirm=True),
    ]

    requests = register(orgs, state=(HERE / "state.json").read_text(), **keys)

    declared = {(request.type, request.name) for request in requests}
    stored = {(each["type"], each["urn"].split("::", 3)[3]) for each in RESOURCES}
    assert {pair for pair in stored - declared if not pair[0].startswith("pulumi:")} == set()


@pytest.fixture
def released(site, emulator):
    site.api.delete(f"vhosts/{site.vhost}").raise_for_status()
    site.vhost = "released"
    site.api.put("vhosts/released").raise_for_status()
    site.env |= site.servers.env(site.database, site.vhost) | {"PUBSUB_EMULATOR_HOST": emulator}
    site.add_org(1, "instance", email="ses", event="webhook")
    site.add_org(2, "clean-rivers", custom_action_deliver=True, custom_action_confirm=True)
    for name in ("Pulumi.yaml", "Pulumi.dev.yaml"):
        shutil.copy(HERE / name, site.dir)
    (site.dir / "__main__.py").write_text("from stacks.program import run\n\nrun()\n")
    site.pulumi("stack", "import", "--file", HERE / "state.json")

    site.api.post("definitions", json=json.loads((HERE / "definitions.json").read_text())).raise_for_status()
    user = {"password": OUTPUTS["clientPasswords"]["released-org-2"], "tags": "orgpipes"}
    site.api.put("users/released-org-2", json=user).raise_for_status()
    rights = {"configure": "^$", "write": "^$", "read": r"^cus\.2\."}
    site.api.put("permissions/released/released-org-2", json=rights).raise_for_status()
    yield site
    site.api.delete("users/released-org-2")


def test_it_is_taken_over_with_nothing_replaced_and_the_same_passwords_and_outputs(released):
    channel, bindings = released.channel(), released.bindings()
    publish(channel, "org.2.deliver", "signature")
    user = released.api.get("users/released-org-2").json()

    steps = changes(released)
    assert {step for step in steps if step[0] != "update"} == {
        ("create", "Exchange", "orgpipes.unrouted"),
        ("create", "Queue", "orgpipes.unrouted"),
        ("create", "Binding", "orgpipes.unrouted -> orgpipes.unrouted"),
        ("create", "Policy", "orgpipes-unrouted"),
    }
    assert "drift" not in released.orgpipes("deploy").stdout

    outputs = released.outputs()
    kept = [key for key in OUTPUTS if not key.endswith("Stamp")]
    assert {key: outputs[key] for key in kept} == {key: OUTPUTS[key] for key in kept}
    assert released.api.get("users/released-org-2").json() == user
    assert released.bindings() == bindings
    assert drain(channel, "cus.2.deliver") == drain(channel, "cus.2.confirmed") == [b"signature"]
    records = released.api.get("bindings/released/e/orgpipes.records/e/orgpipes.records").json()
    assert sorted(row["routing_key"].partition(" inserted=20")[0] for row in records) == [
        "v1 org=1 owner=1 serial=1 password=1 login=1",
        "v1 org=2 owner=1 serial=1 password=2 login=1",
    ]
    assert "Nothing to change." in released.orgpipes("deploy").stdout
