"""Runs the component under Pulumi's mocks and keeps what it asked the engine for."""

import asyncio
import contextvars
import copy
import json
from dataclasses import dataclass
from functools import cache

import pulumi
from google.protobuf.json_format import MessageToDict
from pulumi.runtime.mocks import MockMonitor

from components.republisher import Republisher
from orgpipes.config.republisher import RepublisherSettings

BASE = {"project": "my-project", "region": "europe-west1"}
IMAGE = "europe-west1-docker.pkg.dev/my-project/republisher/job:1"
# Uses every kind of resource.
FULL = BASE | {
    "image": IMAGE,
    "requestTopics": ["push.tx.default", {"name": "push.bulk.eu", "create": True}],
    "errorsTopic": {"create": True},
    "drainSubscriptions": ["results.dlq"],
    "ledger": True,
    "readBuckets": ["exports"],
    "operators": ["group:oncall@example.org"],
    "notificationChannels": ["projects/my-project/notificationChannels/42"],
    "job": {"topicName": "push.{mode}.{group}"},
}
COMPUTED = {
    "gcp:serviceaccount/account:Account": {
        "email": "job@example.org",
        "member": "serviceAccount:job@example.org",
    },
    "gcp:projects/serviceIdentity:ServiceIdentity": {"member": "serviceAccount:agent@example.org"},
}


@dataclass
class Declared:
    type: str
    name: str
    inputs: dict
    parent: str
    options: dict
    after: set


def key(urn):
    """Such as `Topic event-pers.republisher`."""
    _, _, types, name = urn.split("::", 3)
    return f"{types.rpartition(':')[2]} {name}"


class Echo(pulumi.runtime.Mocks):
    def new_resource(self, args):
        return args.name, args.inputs | COMPUTED.get(args.typ, {})

    def call(self, args):
        raise AssertionError(f"the component called {args.token}")


class Recorder(MockMonitor):
    """The mocks are not shown resource options; the monitor is."""

    OPTIONS = ("retainOnDelete", "protect", "importId", "ignoreChanges", "deleteBeforeReplace", "provider")

    def __init__(self):
        super().__init__(Echo())
        self.declared = {}
        self.outputs = {}

    def RegisterResourceOutputs(self, request):
        self.outputs[key(request.urn)] = MessageToDict(request.outputs)
        return super().RegisterResourceOutputs(request)

    def RegisterResource(self, request):
        response = super().RegisterResource(request)
        if request.custom:
            fields = MessageToDict(request)
            assert key(response.urn) not in self.declared
            self.declared[key(response.urn)] = Declared(
                request.type,
                request.name,
                fields["object"],
                request.parent.split("::", 2)[2].rpartition("$")[2],
                {option: fields[option] for option in self.OPTIONS if fields.get(option)},
                {key(urn) for urn in request.dependencies},
            )
        return response


def declare(config):
    """The resources, by key."""
    return copy.deepcopy(_declare_once(json.dumps(config)))


@cache
def _declare_once(config):
    return record(lambda: Republisher("republisher", RepublisherSettings(**json.loads(config)))).declared


def record(program, preview=False):
    recorder = Recorder()

    def run():
        with asyncio.Runner() as runner:
            runner.get_loop()
            pulumi.runtime.set_mocks(recorder.mocks, monitor=recorder, preview=preview)
            pulumi.runtime.test(lambda: program().urn)()

    contextvars.Context().run(run)  # Pulumi keeps its settings in context variables
    return recorder
