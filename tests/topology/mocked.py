"""Runs the real `__main__.py` under Pulumi's mocks, with the database, the broker and the state given."""

import asyncio
import contextvars
import json
import runpy

import pulumi
import pytest
from pulumi.runtime import mocks, settings
from pulumi.runtime.stack import run_pulumi_func

from orgpipes import proca
from orgpipes.plan import gather
from orgpipes.routes import Database
from orgpipes.stack.command import Engine
from orgpipes.topology.live import Live
from tests.support.site import ROOT

EMPTY_STATE = '{"version": 3, "deployment": {}}'
EMPTY_BROKER = Live("4.2.5")


class Echo(pulumi.runtime.Mocks):
    def new_resource(self, args):
        return args.name, args.inputs | {
            "email": "job@example.org",
            "member": "serviceAccount:job@example.org",
        }

    def call(self, args):
        return {}


class Recorder(mocks.MockMonitor):
    def __init__(self):
        super().__init__(Echo())
        self.requests = []

    def RegisterResource(self, request):
        self.requests.append(request)
        return super().RegisterResource(request)


def register(orgs, /, live=EMPTY_BROKER, state=EMPTY_STATE, **keys):
    """The resources that a preview asks for. A `state` of None is left to the program to read."""
    monitor = Recorder()

    async def main():
        settings.reset_options()
        pulumi.runtime.set_mocks(monitor.mocks, "orgpipes", "dev", preview=True, monitor=monitor)
        text = {f"orgpipes:{key}": v if isinstance(v, str) else json.dumps(v) for key, v in keys.items()}
        pulumi.runtime.set_all_config(text)
        await run_pulumi_func(lambda: runpy.run_path(str(ROOT / "__main__.py")) and None)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gather, "survey", lambda _: live)
        patch.setattr(proca, "read", lambda _: Database(orgs=orgs))
        patch.setattr("stacks.program.engine_has_hooks", lambda: False)
        if state is not None:
            patch.setattr(Engine, "export", lambda _: state)
        contextvars.Context().run(asyncio.run, main())  # Pulumi keeps its settings in context variables
    return [request for request in monitor.requests if request.type != "pulumi:pulumi:Stack"]
