"""The real __main__.py under mocks. Stacks store these names and tokens: changing one needs an alias."""

import asyncio
import contextvars
import gc
import json
import runpy

import pulumi
from pulumi.runtime import mocks, settings
from pulumi.runtime.stack import run_pulumi_func

from tests.support.site import ROOT
from tests.topology.support import SECRET


class Echo(pulumi.runtime.Mocks):
    def new_resource(self, args):
        return args.name, args.inputs

    def call(self, args):
        return {}


class Recorder(mocks.MockMonitor):
    def __init__(self):
        super().__init__(Echo())
        self.requests = []

    def RegisterResource(self, request):
        self.requests.append(request)
        return super().RegisterResource(request)


def register(site, monkeypatch, **keys):
    for name in ("DATABASE_URL", "RABBITMQ_ENDPOINT", "RABBITMQ_USERNAME", "RABBITMQ_PASSWORD"):
        monkeypatch.setenv(name, site.env[name])
    monitor = Recorder()

    async def main():
        settings.reset_options()
        pulumi.runtime.set_mocks(monitor.mocks, "orgpipes", "dev", preview=False, monitor=monitor)
        text = {f"orgpipes:{key}": v if isinstance(v, str) else json.dumps(v) for key, v in keys.items()}
        pulumi.runtime.set_all_config(text)
        await run_pulumi_func(lambda: runpy.run_path(str(ROOT / "__main__.py")) and None)

    monkeypatch.setattr(gc, "disable", lambda: None)
    contextvars.Context().run(asyncio.run, main())
    return [request for request in monitor.requests if request.type != "pulumi:pulumi:Stack"]


def row(request):
    options = [
        *(["retain"] if request.retainOnDelete else []),
        *(["protect"] if request.protect else []),
        *(f"ignore {key}" for key in request.ignoreChanges),
    ]
    needs = sorted(urn.rpartition(":" + "index/")[2].partition(":")[2] for urn in request.dependencies)
    return request.parent.rpartition("::")[2], request.type, request.name, options, needs


def test_the_program_registers_exactly_this(site, monkeypatch):
    site.add_org(7, custom_action_deliver=True)
    site.api.delete(f"vhosts/{site.vhost}").raise_for_status()
    orgs = {"7": {"retryDelaySeconds": 60, "client": True}}
    requests = register(site, monkeypatch, vhost=site.vhost, manageVhost=True, orgs=orgs, clientSecret=SECRET)

    exchange, queue = "rabbitmq:index/exchange:Exchange", "rabbitmq:index/queue:Queue"
    binding, policy = "rabbitmq:index/binding:Binding", "rabbitmq:index/policy:Policy"
    kept, vhost, fail = ["retain", "ignore settings"], ["VHost::vhost"], "Binding::org.7.fail -> org.7.fail"
    ignored = ("description", "defaultQueueType", "tracing", "maxConnections", "maxQueues")
    # fmt: off
    assert sorted(map(row, requests)) == sorted([
        ("orgpipes-dev", "orgpipes:index:Shared", "shared", [], []),
        ("shared", "rabbitmq:index/vHost:VHost", "vhost", ["retain", *(f"ignore {k}" for k in ignored)], []),
        ("shared", queue, "system.deliver", kept, vhost),
        ("shared", policy, "orgpipes-retry", ["retain", "protect"], vhost),
        ("shared", policy, "orgpipes-retry-60s", [], vhost),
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
    assert set(order[:4]) == {"vhost", "system.deliver", "orgpipes-retry", "orgpipes-retry-60s"}
    for request in requests:
        assert not request.stackTrace.frames
        assert not any(needs.urns for needs in request.propertyDependencies.values()), "names must be literal"


def test_the_program_does_not_end_before_its_last_wave(site, monkeypatch):
    for org in range(1, 102):
        site.add_org(org)
    names = [request.name for request in register(site, monkeypatch, vhost=site.vhost)]
    assert len(names) == 3 + 101 * 10  # a component, six exchanges, the fail queue and two bindings
    assert "org.101.event -> system.deliver" in names
