"""Builders for the pure tests, and probes for the live ones."""

import json
import re

import pika

from orgpipes.config.stack import parse
from orgpipes.plan import executor
from orgpipes.plan.gather import read
from orgpipes.plan.planner import plan_fleet, plan_for
from orgpipes.plan.steps import Add, Snapshot, StoreLine
from orgpipes.routes import Database, Org
from orgpipes.stack.state import State, urns
from orgpipes.topology.fleet import fleet_for
from orgpipes.topology.live import Live, LiveExchange, LiveQueue
from orgpipes.topology.values import Binding, Exchange, Policy, Queue
from tests.support.site import eventually

PREFIX = "urn:pulumi:dev::orgpipes::"
SECRET = "0123456789abcdef" * 2


def config(environ=None, stack="", **keys):
    text = {key: value if isinstance(value, str) else json.dumps(value) for key, value in keys.items()}
    return parse(
        "orgpipes", {k if ":" in k else f"orgpipes:{k}": v for k, v in text.items()}, environ or {}, stack
    )


def delivering(ids):
    return [Org(id=id, custom_action_deliver=True) for id in ids]


def fleet(orgs, configured=None, placements=(), live=None):
    return fleet_for(Database(orgs=orgs, placements=placements), (configured or config()).settings, live)


def live_of(wanted, version="4.2.5", queues=None, policies=()):
    """A broker that has all of a fleet."""

    def each(kind):
        return [value for value in wanted.values() if isinstance(value, kind)]

    return Live(
        version,
        exchanges={exchange.name: LiveExchange(exchange.type) for exchange in each(Exchange)},
        queues={queue.name: LiveQueue(queue.arguments) for queue in each(Queue)} | (queues or {}),
        bindings=frozenset(each(Binding)),
        policies=(*each(Policy), *policies),
        records=frozenset(record.line for record in wanted.records.values()),
    )


def state_of(wanted, outputs=None):
    """A stack that has all of a fleet."""
    topologies = {None: wanted.shared, **wanted.orgs}
    listed = {org: list(urns(PREFIX, org, topology)) for org, topology in topologies.items()}
    return State(topologies, listed, outputs or {}, PREFIX, "proca", True)


def planned(orgs, live, state, configured=None, only=None, **more):
    database = orgs if isinstance(orgs, Database) else Database(orgs=orgs)
    return plan_for(Snapshot(configured or config(), database, live, state, **more), only)


def added(plan, *phases):
    return [step.value for step in plan.each(Add, phases or ["add"])]


def codes(plan):
    return [finding.code for finding in plan.findings_for()]


def stored_lines(plan):
    """The lines that each phase stores, but for the settings, which every first deploy stores."""
    steps = [step for step in plan.each(StoreLine) if not step.line.startswith("v2 settings ")]
    lines = {phase: [step.line for step in steps if step.phase == phase] for phase in ("add", "pulumi")}
    return {phase: found for phase, found in lines.items() if found}


def verified(wanted, live, configured):
    """What `verify` finds for exactly this fleet."""
    return plan_fleet(Snapshot(configured, wanted.database, live), wanted, live).verify_findings


def build(site):
    """Put on the broker what a deploy would, for a test that needs no state."""
    plan = plan_for(read(site.config()))
    assert plan.stops() == []
    assert executor.add(plan).findings == []


def publish(channel, exchange, *bodies, key="petition.save-the-delta"):
    for body in bodies:
        channel.basic_publish(exchange, key, body, pika.BasicProperties(delivery_mode=2))


def take(channel, queue):
    """Wait for a message and leave it unacked. Returns its tag and body."""
    method, _, body = eventually(lambda: (got := channel.basic_get(queue))[0] and got)
    return method.delivery_tag, body


def reject(channel, queue):
    tag, body = take(channel, queue)
    channel.basic_reject(tag, requeue=False)
    return body


def drain(channel, queue):
    bodies = []
    while (got := channel.basic_get(queue, auto_ack=True))[0]:
        bodies.append(got[2])
    return bodies


def counted(site, queue, messages, **more):
    """Wait until the list of queues shows that. The broker caches the list, so it trails a single queue."""
    wanted = {"name": queue, "messages": messages, **more}.items()
    eventually(lambda: any(wanted <= row.items() for row in site.api.get(f"queues/{site.vhost}").json()))


def put_policy(site, name, pattern, priority, definition, kind="policies", apply_to="queues"):
    policy = {"pattern": pattern, "priority": priority, "definition": definition, "apply-to": apply_to}
    site.api.put(f"{kind}/{site.vhost}/{name}", json=policy).raise_for_status()


def policies(site):
    """Those on Proca's queues."""
    live = site.api.get(f"policies/{site.vhost}").json()
    return {
        policy["name"]: (policy["pattern"], policy["definition"])
        for policy in live
        if policy["apply-to"] == "queues"
        and not policy["name"].startswith(("orgpipes-dead", "orgpipes-retry-none"))
    }


def monitor(site):
    """The variables of a login that can change nothing."""
    user, nothing = f"monitor-{site.vhost}", {"configure": "^$", "write": "^$", "read": "^$"}
    site.api.put(f"users/{user}", json={"password": "p", "tags": "monitoring"}).raise_for_status()
    site.api.put(f"permissions/{site.vhost}/{user}", json=nothing).raise_for_status()
    return {"RABBITMQ_USERNAME": user, "RABBITMQ_PASSWORD": "p"}


def findings(site, *args):
    """What verify reports, as (code, object), without the notes that only count messages."""
    report = json.loads(site.orgpipes("verify", "--format", "json", *args, check=False).stdout)
    found = {(finding["code"], finding["object"]) for finding in report["findings"]}
    return {(code, name) for code, name in found if not code.startswith("messages-")}


def changes(site, *args):
    """The steps of a preview, as (operation, kind, name)."""
    steps = json.loads(site.pulumi("preview", "--json", *args).stdout)["steps"]
    named = ((step["op"], re.search(r"(\w+)::([^:]+)$", step["urn"])) for step in steps)
    return {(op, *name.groups()) for op, name in named if op not in ("same", "refresh")}


def wrap_pulumi(site, before_up):
    """Make `pulumi up` run a shell command first: what happens between a deploy's snapshot and its run."""
    real = site.run("sh", "-c", "command -v pulumi").stdout.strip()
    script = site.dir / "wrapped/pulumi"
    script.parent.mkdir(exist_ok=True)
    script.write_text(
        f"#!/bin/sh\nif [ $1 = up ]; then (export PATH='{site.env['PATH']}'; {before_up}) || exit; fi\n"
        f"exec '{real}' \"$@\"\n"
    )
    script.chmod(0o755)
    return {"PATH": f"{script.parent}:{site.env['PATH']}"}


def text(done):
    return done.stdout + done.stderr
