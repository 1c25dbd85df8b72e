"""A project's sandbox: servers that keep running between commands, recorded in its `.sandbox` folder."""

import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from orgpipes.errors import Refusal
from orgpipes.sandbox import engine, postgres, pubsub, servers
from orgpipes.sandbox.processes import FOLDER_PREFIX, Processes
from orgpipes.terminal import say

SERVER_KEYS = ("databaseUrl", "amqpUrl", "rabbitmq:endpoint", "rabbitmq:proxy")


@dataclass(frozen=True)
class Sandbox:
    project: Path

    @property
    def state(self) -> Path:
        return self.project / ".sandbox"

    def up(
        self, rabbitmq: str | None = None, pulumi: Path | None = None, queue_type: str | None = None
    ) -> None:
        refuse_real_stack(self.project)
        if os.pathsep in str(self.project):
            raise Refusal(
                f"PATH cannot hold {self.project}. Use a folder with no {os.pathsep!r} in its path."
            )
        with self._locked():
            if self._is_up():
                if rabbitmq or pulumi or queue_type:
                    raise Refusal("The sandbox is running. To change it, run `orgpipes sandbox down` first.")
                say("The sandbox is already running.")
                return
            if self._clear():
                say("Discarded an earlier sandbox, whose servers had stopped.")
            try:
                self._start(rabbitmq, pulumi, queue_type)
            except BaseException:
                self._clear()
                raise

    def env(self) -> dict[str, str]:
        if not self._is_up():
            raise Refusal(f"No sandbox is running in {self.project}. Start one with `orgpipes sandbox up`.")
        saved = json.loads((self.state / "sandbox.json").read_text())
        return engine.SandboxEngine(self.state / "engine").env(self.state) | dict(saved)

    def down(self) -> bool:
        """Stop and discard the sandbox. Return whether there was one."""
        with self._locked():
            return self._clear()

    def _start(self, rabbitmq: str | None, pulumi: Path | None, queue_type: str | None) -> None:
        self.state.mkdir(mode=0o700, exist_ok=True)
        processes = Processes.create()
        # The link is made first, so that `down` can clean up after an `up` that was killed.
        (self.state / "servers").symlink_to(processes.folder)

        tools = engine.prepare(self.state / "engine", pulumi)
        say(f"Pulumi {tools.version()}. RabbitMQ plugin: {tools.plugin}. Google Cloud plugin: offline.")

        say("Starting Postgres and RabbitMQ")
        started = servers.start(processes, rabbitmq, queue_type)
        postgres.create_database(started.postgres, "proca")
        with started.postgres.connect("proca") as database:
            postgres.seed(database)
        started.rabbitmq.create_vhost("proca")
        env = started.env("proca", "proca")
        say(f"Postgres on 127.0.0.1:{started.postgres.port}, with {len(postgres.SAMPLE_ORGS)} orgs.")
        say(f"RabbitMQ {started.rabbitmq.version()} at {env['RABBITMQ_ENDPOINT']}, with the vhost proca.")

        try:
            engine.select_dev_stack(self.project, os.environ | tools.env(self.state))
        except Refusal as refusal:
            raise Refusal(f"{refusal}\nIf Pulumi.dev.yaml is a real stack's, use another folder.") from None

        jar = pubsub.find()
        env["PUBSUB_EMULATOR_HOST"] = host = pubsub.start(processes, jar)
        say(f"Pub/Sub on {host}, for the project {pubsub.PROJECT}: {pubsub.describe(jar)}.")
        # What was sent on this Pub/Sub is forgotten with it, and stays out of the user's own ledger.
        env["REPUBLISHER_LEDGER"] = str(processes.folder / "ledger")
        # A gs:// name typed in this shell must not reach Google with the user's own login.
        env["GOOGLE_APPLICATION_CREDENTIALS"] = os.devnull
        (self.state / "sandbox.json").write_text(json.dumps(env))

    def _processes(self) -> Processes | None:
        link = self.state / "servers"
        if link.is_symlink() and link.readlink().name.startswith(FOLDER_PREFIX):
            return Processes(link.readlink())
        return None

    def _is_up(self) -> bool:
        """Tell whether all the servers run.

        If only some do, refuse: starting afresh would discard the data of those that still run.
        """
        processes = self._processes()
        if not processes or not (self.state / "sandbox.json").exists():
            return False
        stopped = [name for name in processes.names() if not processes.running(name)]
        if stopped and stopped != processes.names():
            raise Refusal(
                f"Part of the sandbox has stopped: {', '.join(stopped)}. The logs are in .sandbox/servers. "
                "To discard its data and start afresh, run `orgpipes sandbox down`, then `up`."
            )
        return bool(processes.names()) and not stopped

    def _clear(self) -> bool:
        """Stop the servers and delete the stack's state, which would list queues that no longer exist."""
        if not (processes := self._processes()):
            return False
        processes.stop()
        for folder in ("engine", "pulumi", "stacks"):
            shutil.rmtree(self.state / folder, ignore_errors=True)
        for file in ("sandbox.json", "servers"):
            (self.state / file).unlink(missing_ok=True)
        with suppress(OSError):  # the user keeps something else there
            self.state.rmdir()
        return True

    @contextmanager
    def _locked(self) -> Iterator[None]:
        folder = os.open(self.project, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            yield
        except PermissionError as error:
            raise Refusal(
                f"The sandbox may not use {error.filename}. Run it as the folder's owner."
            ) from None
        finally:
            os.close(folder)


def refuse_real_stack(project: Path) -> None:
    """Keep the sandbox out of a project whose `dev` stack is a real one.

    Stack config outranks the sandbox's variables, so a server named there would be the one that gets changed.
    """
    if not (project / "Pulumi.yaml").is_file():
        raise Refusal(f"{project} has no Pulumi.yaml. Go to a project, or make one with `orgpipes init DIR`.")
    for path in (project / "Pulumi.yaml", project / "Pulumi.dev.yaml"):
        try:
            document = dict(yaml.safe_load(path.read_bytes()) or {}) if path.exists() else {}
            config = dict(document.get("config") or {})
        except (yaml.YAMLError, TypeError, ValueError):
            raise Refusal(f"{path} is not valid Pulumi YAML. Correct it, and run again.") from None
        real = [key for key, value in config.items() if str(key).endswith(SERVER_KEYS) and _is_set(value)]
        if document.get("secretsprovider", "passphrase") != "passphrase":
            real.append("secretsprovider")
        if real:
            raise Refusal(
                f"{path} sets {real[0]}, which would lead the stack `dev` out of the sandbox. "
                "Remove that key, or try things in a fresh folder made by `orgpipes init DIR`."
            )


def _is_set(value: object) -> bool:
    if isinstance(value, dict):  # a secret, or a declaration in Pulumi.yaml
        return any(value.get(key) for key in ("secure", "value", "default"))
    return bool(value)
