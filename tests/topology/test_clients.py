import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event
from urllib.parse import urlsplit

import pika
import pytest
from pika.exceptions import AMQPConnectionError, ChannelClosedByBroker, ProbableAuthenticationError

from tests.support.site import eventually
from tests.topology.support import SECRET, counted, drain, monitor, publish, reject, text


@contextmanager
def login(site, name, password):
    port = urlsplit(site.env["AMQP_URL"]).port
    parameters = pika.ConnectionParameters(
        "127.0.0.1", port, site.vhost, pika.PlainCredentials(name, password), heartbeat=0
    )
    with pika.BlockingConnection(parameters) as connection:
        yield connection


@contextmanager
def revoked_while_connected(site, name, password):
    with pytest.raises(AMQPConnectionError), login(site, name, password) as connection:
        channel = connection.channel()
        yield
        publish(site.channel(), "org.1.deliver", "a later signature")
        pytest.fail(f"The old password still reads: {channel.basic_get('cus.1.deliver')}")


def test_a_client_reads_only_its_orgs_custom_queues_and_goes_with_its_org(site):
    site.add_org(1, custom_action_deliver=True, push="sqs")
    site.add_org(11, custom_action_deliver=True)
    site.pulumi("config", "set", "--secret", "clientSecret", SECRET)
    site.configure(orgs={"1": {"client": True, "extraQueues": [{"name": "cus.1.confirmed"}]}})
    printed = text(site.up())
    name = f"{site.vhost}-org-1"
    password = site.outputs()["clientPasswords"][name]
    assert password not in printed + json.dumps(site.state())
    publish(site.channel(), "org.1.deliver", "first", "second")

    with login(site, name, password) as connection:
        assert reject(connection.channel(), "cus.1.deliver") == b"first"
        assert drain(connection.channel(), "cus.1.deliver") == [b"second"]
        assert drain(connection.channel(), "cus.1.confirmed") == []
        for forbidden in (
            lambda channel: channel.basic_get("cus.11.deliver"),
            lambda channel: channel.basic_get("wrk.1.sqs"),
            lambda channel: channel.basic_get("org.1.fail"),
            lambda channel: publish(channel, "org.1.deliver", "forged"),
            lambda channel: publish(channel, "", "forged", key="cus.1.deliver"),
            lambda channel: channel.queue_delete("cus.1.deliver"),
        ):
            channel = connection.channel()
            channel.confirm_delivery()
            with pytest.raises(ChannelClosedByBroker, match="ACCESS_REFUSED"):
                forbidden(channel)
    assert site.depth("org.1.fail") == 1
    preview = site.orgpipes("deploy", "--preview", env=monitor(site)).stdout
    assert "Nothing to change." in preview and "note: [logins-hidden]" in preview

    site.pulumi("config", "set", "--path", "orgs.1.clientPasswordVersion", "2")
    with revoked_while_connected(site, name, password):
        site.orgpipes("deploy")
    site.up("--expect-no-changes")
    with login(site, name, site.outputs()["clientPasswords"][name]) as connection:
        assert connection.is_open
    with pytest.raises(ProbableAuthenticationError), login(site, name, password):
        pass

    site.pulumi("config", "set", "--secret", "clientSecret", SECRET[::-1])
    with revoked_while_connected(site, name, site.outputs()["clientPasswords"][name]):
        site.up()

    ((created,),) = site.sql("DELETE FROM orgs WHERE id = 1 RETURNING inserted_at")
    with revoked_while_connected(site, name, site.outputs()["clientPasswords"][name]):
        site.orgpipes("deploy")
    site.pulumi("config", "set", "--secret", "clientSecret", SECRET)
    assert site.api.get(f"users/{name}").status_code == 404
    assert "clientPasswords" not in site.outputs()

    site.add_org(1, inserted_at=created)
    site.configure(orgs={"1": {"client": True}})
    assert "[password-retired] orgs.1.clientPasswordVersion is 1" in site.orgpipes("deploy").stdout
    with login(site, name, site.outputs()["clientPasswords"][name]) as connection:
        assert connection.is_open
    with pytest.raises(ProbableAuthenticationError), login(site, name, password):
        pass


def test_an_existing_user_is_never_taken_over(site):
    site.add_org(1)
    name = f"{site.vhost}-org-1"
    site.api.put(f"users/{name}", json={"password": "theirs", "tags": ""}).raise_for_status()
    before = site.api.get(f"users/{name}").json()
    site.configure(clientSecret=SECRET, orgs={"1": {"client": True}})

    for failed in (site.up(check=False), site.orgpipes("deploy", check=False)):
        assert failed.returncode
        assert f"[login-taken] user {name}" in text(failed)
    assert site.api.get(f"users/{name}").json() == before


def test_a_second_login_rotates_the_password_with_no_refusal(site):
    site.add_org(1, custom_action_deliver=True)
    site.configure(clientSecret=SECRET, orgs={"1": {"client": True}})
    site.orgpipes("deploy")
    old, new = f"{site.vhost}-org-1", f"{site.vhost}-org-1-login-2"
    first = in_use = (old, site.outputs()["clientPasswords"][old])
    stop, used = Event(), []

    def reconnect():
        """A refusal raises."""
        while not stop.wait(0.1):
            with login(site, *(credentials := in_use)) as connection:
                connection.channel().basic_get("cus.1.deliver")
            used.append(credentials[0])

    with ThreadPoolExecutor() as pool:
        consumer = pool.submit(reconnect)
        try:
            site.configure(orgs={"1": {"client": True, "clientLogins": [1, 2]}})
            assert "drift" not in site.orgpipes("deploy").stdout
            outputs = site.outputs()
            assert (outputs["org.1"]["clientUsername"], outputs["org.1"]["oldClientUsernames"]) == (
                new,
                [old],
            )
            in_use = (new, outputs["clientPasswords"][new])
            with login(site, *first):
                note = (
                    f"[rotation] login {old} is being replaced by {new}, and has 1 connection, from 127.0.0.1"
                )
                eventually(lambda: note in site.orgpipes("verify").stdout)
            site.configure(orgs={"1": {"client": True, "clientLogins": [2]}})
            assert f"Logins to delete: {old}." in site.orgpipes("deploy").stdout
        finally:
            stop.set()
    consumer.result()
    assert (used[0], used[-1]) == (old, new)
    with pytest.raises(ProbableAuthenticationError), login(site, *first):
        pass


def test_an_id_that_stands_for_another_org_stops_until_the_old_orgs_messages_are_saved(site):
    site.add_org(1)
    site.add_org(7, "first", custom_action_deliver=True, inserted_at="2020-01-01")
    site.configure(clientSecret=SECRET, orgs={"7": {"client": True}})
    site.orgpipes("deploy")
    name, allow = f"{site.vhost}-org-7", {"ORGPIPES_ALLOW_NEW_OWNER": "7"}
    password = site.outputs()["clientPasswords"][name]
    publish(site.channel(), "org.7.deliver", "the first org's")
    counted(site, "cus.7.deliver", 1)
    site.sql("DELETE FROM orgs WHERE id = 7")
    site.add_org(7, "second", push="sqs", custom_action_deliver=True)
    site.set_org(1, push="sqs")

    for stopped in (site.up(check=False), site.orgpipes("deploy", check=False, env=allow)):
        assert stopped.returncode
        assert "org id 7 stood for first (created 2020-01-01T00:00:00) and now stands for second" in text(
            stopped
        )
        assert "cus.7.deliver holds 1 message" in text(stopped)
    assert site.routes() == {("org.1.deliver", "wrk.1.sqs"), ("org.7.deliver", "cus.7.deliver")}

    site.orgpipes("retries", "save", "first.jsonl", "--org", "7", "--everything", "--apply")
    counted(site, "cus.7.deliver", 0, consumers=0)
    counted(site, "org.7.fail", 0)
    site.orgpipes("deploy", env=allow)

    assert "the first org's" in (site.dir / "first.jsonl").read_text()
    assert ("org.7.deliver", "wrk.7.sqs") in site.routes()
    with pytest.raises(ProbableAuthenticationError), login(site, name, password):
        pass
    with login(site, name, site.outputs()["clientPasswords"][name]) as connection:
        assert connection.is_open
    assert "Nothing to change." in site.orgpipes("deploy").stdout
