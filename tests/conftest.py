"""Real servers, started by the first test that asks. Each xdist worker has its own."""

import os
import signal
from contextlib import ExitStack

import pytest

from orgpipes import process
from orgpipes.sandbox import engine, pubsub
from orgpipes.sandbox import servers as sandbox_servers
from orgpipes.sandbox.processes import Processes
from orgpipes.text import remember_stack
from tests.support.site import Project, Site, eventually, prepare_stack

# No test may reach what the developer's shell points at.
THEIRS = (
    "DATABASE_URL",
    "AMQP_URL",
    "RABBITMQ_",
    "PG",
    "PULUMI_",
    "PUBSUB_",
    "GOOGLE_",
    "REPUBLISHER_",
    "STORAGE_",
)
for name in list(os.environ):
    if name.startswith((*THEIRS, "ORGPIPES_ALLOW_")) and name != "PULUMI_HOME":
        del os.environ[name]
os.environ.update(
    engine.OFFLINE,
    PULUMI_BACKEND_URL="file:///nonexistent",
    PUBSUB_EMULATOR_HOST="127.0.0.1:1",  # a closed port, until a test names the emulator
    STORAGE_EMULATOR_HOST="http://127.0.0.1:1",
)
# The cores bound the suite, so Pulumi, the emulator and pytest itself spend less on memory and on compiling.
os.environ.update(GOGC="400", JAVA_TOOL_OPTIONS="-XX:TieredStopAtLevel=1")
process.collect_garbage_rarely()
signal.signal(signal.SIGTERM, signal.default_int_handler)  # so a cancelled run still stops its servers
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on ignoring it


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`make quick` leaves out the tests marked `servers` or `slow`."""
    for item in items:
        if {"servers", "emulator", "storage", "tools"} & set(item.fixturenames):
            item.add_marker(pytest.mark.servers)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"Pub/Sub tests run on {pubsub.describe(pubsub.find())}.")


@pytest.fixture(scope="session", autouse=True)
def state_folder(tmp_path_factory):
    """The republisher keeps its default ledger there."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture(autouse=True)
def no_stack_named():
    """A command that ran in this process may have left its --stack behind."""
    remember_stack(None)


@pytest.fixture(scope="session")
def servers():
    with sandbox_servers.running() as started:
        with started.rabbitmq.api() as api:  # until its first statistics, every check notes `health-hidden`
            eventually(lambda: '"partitions"' in api.get("nodes").text, timeout=60)
        yield started


@pytest.fixture(scope="session")
def emulator():
    with Processes.create() as processes:
        os.environ["PUBSUB_EMULATOR_HOST"] = host = pubsub.start(processes, pubsub.find())
        yield host


@pytest.fixture(scope="session")
def tools(tmp_path_factory):
    """The Pulumi engine and the plugins."""
    return engine.prepare(tmp_path_factory.mktemp("engine"))


@pytest.fixture(scope="session")
def prepared_stack(tmp_path_factory, tools):
    return prepare_stack(tmp_path_factory.mktemp("prepared"), tools)


@pytest.fixture
def project(tmp_path_factory, tools, prepared_stack):
    return Project(tmp_path_factory.mktemp("project"), tools, prepared_stack)


@pytest.fixture
def make_site(tmp_path_factory, tools, prepared_stack, servers):
    with ExitStack() as sites:

        def make(schema="current"):
            site = Site(tmp_path_factory.mktemp("site"), tools, prepared_stack, servers, schema)
            sites.callback(site.close)
            return site

        yield make


@pytest.fixture
def site(make_site):
    return make_site()
