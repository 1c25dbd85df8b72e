"""What the official plugin does, and so what the offline one must. These run on whichever is in use."""

import json

import httpx
import pytest

from orgpipes.errors import Refusal
from orgpipes.sandbox.plugins.rabbitmq import LoopbackApi

PROGRAM = """
import json, pathlib, pulumi, pulumi_rabbitmq
for name, (kind, inputs, options) in json.loads(pathlib.Path("resources.json").read_text()).items():
    getattr(pulumi_rabbitmq, kind)(name, **inputs, opts=pulumi.ResourceOptions(**options))
"""


def apply(site, resources, *flags, **options):
    """Run `up`, and return the steps taken for each resource that had any."""
    (site.dir / "__main__.py").write_text(PROGRAM)
    (site.dir / "resources.json").write_text(json.dumps(resources))
    steps = {}
    for line in site.up("--json", *flags, **options).stdout.splitlines():
        step = json.loads(line).get("resOutputsEvent", {}).get("metadata", {})
        if step.get("type", "").startswith("rabbitmq:") and step["op"] not in ("same", "replace"):
            steps.setdefault(step["urn"].rpartition("::")[2], []).append(step["op"])
    return steps


def queue(site, name, options=None, **arguments):
    inputs = {"name": name, "vhost": site.vhost, "settings": {"durable": True, "arguments": arguments}}
    return "Queue", inputs, options or {}


def binding(site, destination, key, **more):
    inputs = {"source": "amq.topic", "destination": destination, "destination_type": "queue"}
    return "Binding", inputs | {"vhost": site.vhost, "routing_key": key} | more, {}


def policy(site, ttl):
    block = {"pattern": "^q$", "priority": 1, "apply_to": "queues", "definition": {"message-ttl": ttl}}
    return "Policy", {"name": "p", "vhost": site.vhost, "policy": block}, {}


def fill(site, *queues):
    channel = site.channel()
    for name in queues:
        channel.queue_declare(name, durable=True)
        channel.basic_publish("", name, b"waiting")


IGNORE = {"ignore_changes": ["settings"]}


def test_ids_replacements_and_deletes_take_messages_with_them(site):
    fill(site, "changed", "ignored", "removed")
    exchange = {"name": "e", "vhost": site.vhost, "settings": {"type": "topic", "durable": True}}
    resources = {
        "e": ("Exchange", exchange, {}),
        "changed": queue(site, "changed"),
        "ignored": queue(site, "ignored", IGNORE),
        "removed": queue(site, "removed"),
        "all": binding(site, "ignored", "#"),
        "none": binding(site, "ignored", ""),
        "p": policy(site, "1000"),
    }
    apply(site, resources)
    assert {r["id"] for r in site.state() if r["type"].startswith("rabbitmq:")} == {
        *(f"{name}@{site.vhost}" for name in ("e", "changed", "ignored", "removed", "p")),
        f"{site.vhost}/amq.topic/ignored/queue/%23",
        f"{site.vhost}/amq.topic/ignored/queue/~",
    }
    assert [site.depth(name) for name in ("changed", "ignored", "removed")] == [1, 1, 1]

    del resources["removed"]
    resources |= {
        "changed": queue(site, "changed", note="new"),
        "ignored": queue(site, "ignored", IGNORE, note="new"),
        "all": binding(site, "ignored", "#", arguments_json="{}"),  # a new resource, the same binding
        "p": policy(site, "2000"),
    }
    assert apply(site, resources) == {
        "changed": ["delete-replaced", "create-replacement"],
        "removed": ["delete"],
        "all": ["create-replacement", "delete-replaced"],
        "p": ["update"],
    }
    assert [site.depth("changed"), site.depth("ignored")] == [0, 1]
    assert site.api.get(f"queues/{site.vhost}/removed").status_code == 404
    assert site.bindings() == {("amq.topic", "ignored", "")}
    assert site.api.get(f"policies/{site.vhost}/p").json()["definition"] == {"message-ttl": 2000}


def test_a_queue_type_added_by_the_broker_replaces_the_queue_and_a_refresh_sees_drift(site):
    fill(site, "plain", "ignored")
    resources = {
        "plain": queue(site, "plain"),
        "ignored": queue(site, "ignored", IGNORE),
        "lost": binding(site, "ignored", "#"),
        "p": policy(site, "1000"),
    }
    apply(site, resources)
    typed = "x-queue-type" in site.api.get(f"queues/{site.vhost}/plain").json()["arguments"]
    assert apply(site, resources) == ({"plain": ["delete-replaced", "create-replacement"]} if typed else {})

    del resources["plain"]
    site.channel().queue_unbind("ignored", "amq.topic", "#")
    drifted = {"pattern": "^q$", "priority": 1, "apply-to": "queues", "definition": {"message-ttl": 5}}
    site.api.put(f"policies/{site.vhost}/p", json=drifted).raise_for_status()
    apply(site, resources, "--refresh")
    assert site.depth("ignored") == 1
    assert site.routes() == {("amq.topic", "ignored")}
    assert site.api.get(f"policies/{site.vhost}/p").json()["definition"] == {"message-ttl": 1000}


def test_users_and_vhosts_update_in_place_and_a_new_login_replaces_nothing(site):
    name = f"{site.vhost}-other"

    def resources(password, read):
        permissions = {"configure": "", "write": "", "read": read}
        return {
            "vhost": ("VHost", {"name": name}, {}),
            "user": ("User", {"name": name, "password": password, "tags": ["administrator"]}, {}),
            "q": queue(site, "q", IGNORE),
            "may": ("Permissions", {"user": name, "vhost": site.vhost, "permissions": permissions}, {}),
        }

    site.api.put(f"users/{name}", json={"password": "overwritten", "tags": ""}).raise_for_status()
    apply(site, resources("first-secret", "a"))
    login = {"username": site.env["RABBITMQ_USERNAME"], "password": site.env["RABBITMQ_PASSWORD"]}
    login["endpoint"] = site.env["RABBITMQ_ENDPOINT"].replace("127.0.0.1", "localhost")
    site.configure({f"rabbitmq:{key}": value for key, value in login.items()})
    steps = apply(site, resources("second-secret", "b"), env={"RABBITMQ_PASSWORD": "outranked"})

    assert steps == {"user": ["update"], "may": ["update"]}
    assert httpx.get(
        site.api.base_url.join("whoami"), auth=(name, "second-secret"), trust_env=False
    ).is_success
    assert site.api.get(f"permissions/{site.vhost}/{name}").json()["read"] == "b"
    assert site.api.get(f"vhosts/{name}").is_success
    site.pulumi("refresh", "--yes", "--skip-preview")
    assert "second-secret" not in json.dumps(site.state())


@pytest.mark.parametrize("host", ["broker.invalid", "192.0.2.1", "127.0.0.1.invalid", "localhost@x.invalid"])
def test_the_offline_plugin_refuses_a_broker_on_another_machine(host):
    with pytest.raises(Refusal, match="talks only to this machine"):
        LoopbackApi(f"http://{host}:15672", "user", "password")  # connects only on its first call
