"""A ready, an unacked and a waiting message in each of two orgs, through everything that an operator does."""

import shutil

import pytest

from tests.support.site import eventually
from tests.topology.support import changes, counted, drain, policies, publish, reject, take, text

BOTH = {("org.1.deliver", "cus.1.deliver"), ("org.2.deliver", "cus.2.deliver")}
SECOND = {("org.2.deliver", "cus.2.deliver")}


@pytest.fixture
def busy(site):
    """Its `survived()` proves, last of all, that every message is there and still finds its queue."""
    site.add_org(1, custom_action_deliver=True)
    site.add_org(2, custom_action_deliver=True)
    site.configure(retryDelaySeconds=3600)
    site.up()
    holder = site.channel()
    for org in (1, 2):
        publish(holder, f"org.{org}.deliver", "waiting", "unacked", "ready")
        reject(holder, f"cus.{org}.deliver")
        take(holder, f"cus.{org}.deliver")
        counted(site, f"org.{org}.fail", 1)

    def survived():
        holder.close()
        channel = site.channel()
        for org in (1, 2):
            reject(channel, f"org.{org}.fail")  # takes the same way back as an expiry
            eventually(lambda org=org: site.depth(f"cus.{org}.deliver") == 3)
            assert sorted(drain(channel, f"cus.{org}.deliver")) == [b"ready", b"unacked", b"waiting"]

    site.survived = survived
    return site


def test_a_flag_off_and_on_and_an_org_deleted(busy):
    busy.set_org(1, custom_action_deliver=False)
    counted(busy, "cus.1.deliver", 2)
    # A quorum queue counts whoever holds an unacked message as a consumer.
    consumers = busy.api.get(f"queues/{busy.vhost}/cus.1.deliver").json()["consumers"]
    warning = f"cus.1.deliver will be unbound. The queue stays, with 2 messages and {consumers} consumer"
    assert warning in text(busy.pulumi("up", "--yes")).partition("Updating")[0]
    assert busy.routes() == SECOND

    busy.set_org(1, custom_action_deliver=True)
    busy.up()
    assert busy.routes() == BOTH

    busy.sql("DELETE FROM orgs WHERE id = 1")
    busy.configure(orgs={"1": {"retryDelaySeconds": 5}})
    assert "[override-unused] orgs.1" in text(busy.up())
    assert busy.routes() == SECOND
    busy.survived()


def test_a_new_delay_a_new_password_a_new_hostname_and_a_refresh(busy):
    busy.configure(retryDelaySeconds=7200, orgs={"2": {"retryDelaySeconds": 5400}})
    busy.up()
    assert policies(busy) == {
        "orgpipes-retry": (r"^org\.(1|2)\.fail$", {"message-ttl": 7_200_000}),
        "orgpipes-retry-5400s": (r"^org\.(2)\.fail$", {"message-ttl": 5_400_000}),
    }

    user, endpoint = f"deployer-{busy.vhost}", busy.env["RABBITMQ_ENDPOINT"]
    for password, host in (("first", "127.0.0.1"), ("second", "localhost")):
        busy.api.put(f"users/{user}", json={"password": password, "tags": "policymaker"}).raise_for_status()
        everything = {"configure": ".*", "write": ".*", "read": ".*"}
        busy.api.put(f"permissions/{busy.vhost}/{user}", json=everything).raise_for_status()
        keys = {"username": user, "password": password, "endpoint": endpoint.replace("127.0.0.1", host)}
        busy.configure({f"rabbitmq:{key}": value for key, value in keys.items()})
        assert "replace" not in busy.up().stdout
        assert busy.routes() == BOTH

    assert "replace" not in busy.up("--refresh").stdout
    assert busy.routes() == BOTH
    assert changes(busy, "--refresh") == set()
    assert "Nothing to change." in busy.orgpipes("deploy").stdout
    busy.survived()


def test_destroy_is_refused_while_protected_and_then_only_unbinds(busy):
    assert "protect" in text(refused := busy.pulumi("destroy", "--yes", check=False))
    assert refused.returncode
    assert "protect-is-on" in text(busy.pulumi("destroy", "--yes", "--skip-preview", check=False))
    assert busy.routes() == BOTH
    if any(resource.get("resourceHooks") for resource in busy.state()):  # on an engine that has hooks
        for flags in (("--run-program",), ("--run-program", "--continue-on-error")):
            assert busy.pulumi("destroy", "--yes", "--skip-preview", *flags, check=False).returncode
            assert busy.routes() == BOTH
        busy.up()
    for keys, message in (
        ({"topology": False}, "protect is on"),
        ({"protect": False}, "protect is on"),
    ):
        busy.configure(**keys)
        assert message in text(busy.up(check=False))
    busy.configure(topology=True, vhost="elsewhere", manageVhost=True)
    # An engine under another name, with none on PATH, and a state that only the engine can read.
    (busy.dir / "engine").symlink_to(shutil.which("pulumi", path=busy.env["PATH"]))
    env = {"PATH": busy.env["PATH"].partition(":")[2], "PULUMI_BACKEND_URL": "file://./.sandbox/stacks"}
    moved = busy.run("./engine", "up", "--yes", "--skip-preview", "--stack", "dev", check=False, env=env)
    assert "use a new stack" in text(moved)
    assert busy.routes() == BOTH

    busy.configure(vhost=busy.vhost)
    busy.up()
    busy.pulumi("destroy", "--yes")

    assert busy.routes() == set()
    assert list(policies(busy)) == ["orgpipes-retry"]
    assert busy.api.get(f"policies/{busy.vhost}/orgpipes-unrouted").is_success
    busy.survived()
