"""The real __main__.py under mocks. Stacks store these names and tokens: changing one needs an alias."""

import hashlib
import json
from dataclasses import replace
from types import SimpleNamespace

import pulumi
import pytest
from google.protobuf.json_format import MessageToDict

from orgpipes import proca
from orgpipes.errors import Refusal
from orgpipes.routes import Database, Org
from orgpipes.stack import last_deploy
from orgpipes.topology.live import Live
from stacks.program import before_delete_hook
from tests.google_cloud.declared import FULL
from tests.topology.mocked import register
from tests.topology.support import SECRET, config, delivering, fleet, live_of

NO_VHOST = Live("4.2.5", vhost_exists=False)


def row(request):
    options = [
        *(["retain"] if request.retainOnDelete else []),
        *(["protect"] if request.protect else []),
        *(f"ignore {key}" for key in request.ignoreChanges),
    ]
    needs = sorted(urn.rpartition(":" + "index/")[2].partition(":")[2] for urn in request.dependencies)
    return request.parent.rpartition("::")[2], request.type, request.name, options, needs


def test_the_program_registers_exactly_this():
    orgs = {"7": {"retryDelaySeconds": 60, "client": True}}
    requests = register(delivering([7]), NO_VHOST, manageVhost=True, orgs=orgs, clientSecret=SECRET)

    exchange, queue = "rabbitmq:index/exchange:Exchange", "rabbitmq:index/queue:Queue"
    binding, policy = "rabbitmq:index/binding:Binding", "rabbitmq:index/policy:Policy"
    kept, vhost, fail = ["retain", "ignore settings"], ["VHost::vhost"], "Binding::org.7.fail -> org.7.fail"
    ignored = ("description", "defaultQueueType", "tracing", "maxConnections", "maxQueues")
    # fmt: off
    assert sorted(map(row, requests)) == sorted([
        ("orgpipes-dev", "orgpipes:index:Shared", "shared", [], []),
        ("shared", "orgpipes:index:Protection", "protect.1", [], []),
        *((f"protect.{n}", "orgpipes:index:Protection", f"protect.{n + 1}", [], []) for n in range(1, 7)),
        ("protect.7", "orgpipes:index:Protection", "protect-is-on", ["protect"], []),
        ("shared", "rabbitmq:index/vHost:VHost", "vhost", ["retain", *(f"ignore {k}" for k in ignored)], []),
        ("shared", queue, "system.deliver", kept, vhost),
        ("shared", policy, "orgpipes-retry", ["retain", "protect"], vhost),
        ("shared", policy, "orgpipes-retry-60s", [], vhost),
        ("shared", policy, "orgpipes-retry-none", ["retain"], vhost),
        ("shared", exchange, "orgpipes.unrouted", kept, vhost),
        ("shared", queue, "orgpipes.unrouted", kept, vhost),
        ("shared", binding, "orgpipes.unrouted -> orgpipes.unrouted", ["retain"],
         ["Exchange::orgpipes.unrouted", "Queue::orgpipes.unrouted"]),
        ("shared", policy, "orgpipes-unrouted", ["retain"], vhost),
        ("shared", policy, "orgpipes-dead", ["retain"], vhost),
        ("shared", policy, "orgpipes-dead-quorum", ["retain"], vhost),
        ("org.7", queue, "org.7.dead", kept, ["Exchange::org.7.fail"]),
        ("org.7", exchange, "org.7.dead", kept, ["Exchange::org.7.fail"]),
        *(("org.7", binding, name, ["retain"],
           ["Exchange::org.7.dead", "Exchange::org.7.fail", "Queue::org.7.dead"])
          for name in ("org.7.fail -> org.7.dead", "org.7.dead -> org.7.dead (delivery_limit)",
                       "org.7.dead -> org.7.dead (expired)", "org.7.dead -> org.7.dead (maxlen)")),
        ("orgpipes-dev", "orgpipes:index:Org", "org.7", [], []),
        ("org.7", exchange, "org.7.confirm.supporter", kept, []),
        ("org.7", exchange, "org.7.confirm.action", kept, []),
        ("org.7", exchange, "org.7.deliver", kept, []),
        ("org.7", exchange, "org.7.event", kept, []),
        ("org.7", exchange, "org.7.fail", kept, []),
        ("org.7", exchange, "org.7.retry", kept, []),
        ("org.7", queue, "org.7.fail", kept, []),
        ("org.7", queue, "cus.7.deliver", kept, []),
        ("org.7", binding, "org.7.fail -> org.7.fail", ["retain"],
         ["Exchange::org.7.fail", "Exchange::org.7.retry", "Queue::org.7.fail"]),
        ("org.7", binding, "org.7.retry -> cus.7.deliver", ["retain"],
         [fail, "Exchange::org.7.retry", "Queue::cus.7.deliver"]),
        ("org.7", binding, "org.7.deliver -> cus.7.deliver", [],
         ["Binding::org.7.retry -> cus.7.deliver", "Exchange::org.7.deliver"]),
        ("org.7", binding, "org.7.event -> system.deliver", [], [fail, "Exchange::org.7.event"]),
        ("org.7", "rabbitmq:index/user:User", "org.7.client", [], []),
        ("org.7", "rabbitmq:index/permissions:Permissions", "org.7.client", [], ["User::org.7.client"]),
    ])
    # fmt: on
    order = [request.name for request in requests if request.custom and request.type[-4:] != "User"]
    assert [name for name in order[:10] if name.startswith("org.")] == [], "the shared objects come first"
    for request in requests:
        assert not request.stackTrace.frames
        assert not any(needs.urns for needs in request.propertyDependencies.values()), "names must be literal"


def test_the_program_does_not_end_before_its_last_org():
    names = [request.name for request in register([Org(id=id) for id in range(1, 52)])]
    assert len(names) == 18 + 51 * 16  # a component, seven exchanges, two queues and six bindings
    assert "org.51.event -> system.deliver" in names


def digest_of(requests):
    keys = ("type", "name", "parent", "object", "protect", "retainOnDelete", "ignoreChanges", "importId")
    rows = [
        ([MessageToDict(request).get(key) for key in keys], sorted(request.dependencies))
        for request in requests
    ]
    return hashlib.sha256(str(sorted(json.dumps(row, sort_keys=True) for row in rows)).encode()).hexdigest()[
        :12
    ]


def test_the_revisions_rise_with_what_is_declared():
    """When this fails, raise that half's revision in stack/last_deploy.py, and put both new values here."""
    extra = [{"name": "cus.7.one", "exchanges": ["deliver"], "keys": ["*.one"], "retry": False}]
    orgs = {"7": {"retryDelaySeconds": 60, "client": True, "clientLogins": [1, 2], "extraQueues": extra}}
    topology = register(delivering([7]), NO_VHOST, manageVhost=True, orgs=orgs, clientSecret=SECRET)
    google = register([], topology=False, republisher=FULL)

    assert [
        (last_deploy.TOPOLOGY_REVISION, digest_of(topology)),
        (last_deploy.REPUBLISHER_REVISION, digest_of(google)),
    ] == [
        (4, "38e9d58fb5d5"),
        (4, "be7c833239c5"),
    ]


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (None, "pulumi is not on PATH"),
        ("{}", "a shape that this orgpipes does not know"),
        ('{"version": 9, "deployment": {}}', "its version is 9"),
        ('{"version": 3, "resources": []}', "it has no deployment"),
        ('{"version": 3, "deployment": {"resources": [{"urn": "new", "type": "t"}]}}', "does not know"),
    ],
)
def test_a_guard_that_cannot_read_the_state_stops_the_run(state, message, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(pulumi.RunError, match=f"The guards need the stack's state.*{message}"):
        register(delivering([1]), state=state)


def test_a_stop_is_raised_as_text_that_pulumi_cannot_take_for_colours():
    live = live_of(fleet(delivering([1])))
    rival = replace(live.policies[0], name="a <{%x%}> b", priority=99)
    with pytest.raises(pulumi.RunError, match=r"policy a <\{\\x25x%\}> b has priority 99"):
        register(delivering([1]), replace(live, policies=(rival,)))


def test_the_delete_hook_refuses_what_is_declared_or_wanted_by_now(monkeypatch):
    monkeypatch.setattr(pulumi, "ResourceHook", lambda name, function: function)
    monkeypatch.setattr(proca, "read", lambda _: Database(orgs=[*delivering([1]), Org(id=2)]))
    hook = before_delete_hook(config(), {"org.1.client"})

    def route(org):
        inputs = {"source": f"org.{org}.deliver", "destination": f"cus.{org}.deliver", "routingKey": "#"}
        return SimpleNamespace(name="route", type="rabbitmq:index/binding:Binding", old_inputs=inputs)

    assert hook(route(2)) is None
    with pytest.raises(Refusal, match="A flag came back on"):
        hook(route(1))
    with pytest.raises(Refusal, match="protect is on"):
        hook(SimpleNamespace(name="org.1.client"))
