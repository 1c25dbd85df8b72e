"""A Pulumi project with its own stack, and a site: a project with its own database and vhost."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
import uuid
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

import pika
import typer.main
import yaml

from orgpipes.config.stack import parse
from orgpipes.sandbox import engine, postgres
from tests.support.forked import run_orgpipes

ROOT = Path(__file__).parents[2]
build_parser_once = cache(typer.main.get_command)  # building it takes longer than most commands


def eventually(fn, timeout=30):
    """Call `fn` until it returns something true and fails no assertion; return that."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        with suppress(AssertionError):
            if result := fn():
                return result
        time.sleep(0.1)
    result = fn()
    assert result, f"still {result!r} after {timeout} s"
    return result


def prepare_stack(folder, tools):
    """Make the empty project that every other one copies, which saves each a run of Pulumi."""
    for name in ("Pulumi.yaml", "__main__.py"):
        shutil.copy(ROOT / name, folder)
    # Every Pulumi run calls `python -m pip list`, which takes half a second. This answers with what pip said.
    packages = subprocess.check_output(
        [sys.executable, "-m", "pip", "list", "-v", "--format", "json"], text=True
    )
    (folder / "pip.py").write_text(f"import sys\nassert sys.argv[1] == 'list'\nprint({packages!r})\n")
    engine.select_dev_stack(folder, os.environ | tools.env(folder / ".sandbox"))
    return folder


def _checked(done):
    assert done.returncode == 0, f"{done.args} gave {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


class Project:
    def __init__(self, folder, tools, prepared):
        self.dir = shutil.copytree(prepared, folder, symlinks=True, dirs_exist_ok=True).resolve()
        self.env = os.environ | tools.env(self.dir / ".sandbox")
        # Pulumi remembers the selected stack in a file named after the project's path.
        (selection,) = (self.dir / ".sandbox/pulumi/workspaces").iterdir()
        old, new = (hashlib.sha1(bytes(d / "Pulumi.yaml")).hexdigest() for d in (prepared, self.dir))
        moved = selection.read_text().replace(str(prepared), str(self.dir))
        selection.with_name(selection.name.replace(old, new)).write_text(moved)

    def configure(self, values=(), **keys):
        path = self.dir / "Pulumi.dev.yaml"
        project = yaml.load((self.dir / "Pulumi.yaml").read_text(), yaml.CSafeLoader)["name"]
        stack = yaml.safe_load(path.read_text())
        given = {key if ":" in key else f"{project}:{key}": v for key, v in dict(values, **keys).items()}
        config = (stack.get("config") or {}) | given
        stack["config"] = {key: value for key, value in config.items() if value is not None}
        path.write_text(yaml.safe_dump(stack))

    def run(self, *command, check=True, env=None):
        """`env` adds to the project's variables; None removes one."""
        command = [str(part) for part in command]
        done = subprocess.run(
            command,
            cwd=self.dir,
            env=self._variables(env),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=600,
        )
        return _checked(done) if check else done

    def _variables(self, env):
        return {name: value for name, value in (self.env | (env or {})).items() if value is not None}

    def config(self, env=None):
        """The stack's config as the commands read it, for a stack with no encrypted keys."""
        return parse("orgpipes", self._keys(), self._variables(env), "dev")

    def _keys(self):
        keys = yaml.safe_load((self.dir / "Pulumi.dev.yaml").read_text()).get("config") or {}
        return {key: value if isinstance(value, str) else json.dumps(value) for key, value in keys.items()}

    def pulumi(self, *args, **options):
        return self.run("pulumi", "--non-interactive", *args, **options)

    def orgpipes(self, *args, check=True, env=None):
        """Pulumi reads the config where the test may be about that; elsewhere it is read from its file."""
        args = [str(arg) for arg in args]
        keys = {} if "--stack" in args else self._keys()
        needs_pulumi = (
            args[0] == "doctor"
            or "--stack" in args
            or any(name.startswith("PULUMI_") for name in env or ())
            or any('"secure"' in value for value in keys.values())
        )
        done = run_orgpipes(args, self.dir, self._variables(env), None if needs_pulumi else keys)
        return _checked(done) if check else done

    def up(self, *args, **options):
        return self.pulumi("up", "--yes", "--skip-preview", *args, **options)

    def state(self):
        return (json.loads(self.pulumi("stack", "export").stdout)["deployment"] or {}).get("resources", [])

    def outputs(self):
        return json.loads(self.pulumi("stack", "output", "--json", "--show-secrets").stdout)


class Site(Project):
    def __init__(self, folder, tools, prepared, servers, schema="current"):
        super().__init__(folder, tools, prepared)
        self.vhost = self.database = f"site_{uuid.uuid4().hex[:12]}"
        self.servers = servers
        postgres.create_database(servers.postgres, self.database, schema)
        servers.rabbitmq.create_vhost(self.vhost)
        self.env |= servers.env(self.database, self.vhost)
        self.configure(vhost=self.vhost)
        self._open = ExitStack()
        self.api = self._open.enter_context(servers.rabbitmq.api())

    def close(self):
        self._open.close()
        with self.servers.rabbitmq.api() as api:
            api.delete(f"vhosts/{self.vhost}")
        with self.servers.postgres.connect() as admin:
            admin.execute(f"DROP DATABASE IF EXISTS {self.database} WITH (FORCE)")

    def sql(self, query, params=()):
        with self.servers.postgres.connect(self.database) as database:
            cursor = database.execute(query, params or None)
            return cursor.fetchall() if cursor.description else []

    def add_org(self, id, name=None, **values):
        with self.servers.postgres.connect(self.database) as database:
            postgres.add_org(database, id, name, **values)

    def set_org(self, id, **values):
        with self.servers.postgres.connect(self.database) as database:
            postgres.set_org(database, id, **values)

    def _connect(self):
        # No heartbeats: nothing answers them while a test waits for Pulumi.
        url = self.servers.rabbitmq.env(self.vhost)["AMQP_URL"] + "?heartbeat=0&stack_timeout=60"
        return pika.BlockingConnection(pika.URLParameters(url))

    def channel(self):
        connection = self._connect()
        self._open.enter_context(suppress(pika.exceptions.AMQPError))  # the test may have closed it
        self._open.callback(connection.close)
        channel = connection.channel()
        channel.confirm_delivery()
        return channel

    def depth(self, queue):
        """Ready messages only. The broker answers 0 for a quorum queue that takes over 0.25 s."""
        with self._connect() as connection:
            channel = connection.channel()
            while True:
                asked_at = time.monotonic()
                messages = channel.queue_declare(queue, passive=True).method.message_count
                if messages or time.monotonic() < asked_at + 0.25:
                    return messages

    def bindings(self):
        """Without those of the default exchange and of orgpipes's own exchanges."""

        def theirs(source, destination):
            is_for_dead_letters = destination.endswith((".dead", ".dead.filter"))
            return source and not source.startswith("orgpipes.") and not is_for_dead_letters

        live = self.api.get(f"bindings/{self.vhost}").raise_for_status().json()
        return {
            (b["source"], b["destination"], b["routing_key"])
            for b in live
            if theirs(b["source"], b["destination"])
        }

    def routes(self):
        return {(source, destination) for source, destination, key in self.bindings() if key == "#"}
