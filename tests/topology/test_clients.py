import json
from contextlib import contextmanager
from urllib.parse import urlsplit

import pika
import pytest
from pika.exceptions import ChannelClosedByBroker, ProbableAuthenticationError

from tests.topology.support import SECRET, drain, monitor, publish, reject, text


@contextmanager
def login(site, name, password):
    port = urlsplit(site.env["AMQP_URL"]).port
    parameters = pika.ConnectionParameters(
        "127.0.0.1", port, site.vhost, pika.PlainCredentials(name, password)
    )
    with pika.BlockingConnection(parameters) as connection:
        yield connection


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
    site.orgpipes("deploy")
    site.up("--expect-no-changes")
    with login(site, name, site.outputs()["clientPasswords"][name]) as connection:
        assert connection.is_open
    with pytest.raises(ProbableAuthenticationError), login(site, name, password):
        pass

    site.sql("DELETE FROM orgs WHERE id = 1")
    site.orgpipes("deploy")
    assert site.api.get(f"users/{name}").status_code == 404
    assert "clientPasswords" not in site.outputs()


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
