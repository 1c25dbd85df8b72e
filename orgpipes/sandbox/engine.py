"""The Pulumi engine, its plugins and the variables that keep it on this machine."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from urllib.parse import quote

import psutil

from orgpipes.errors import Refusal
from orgpipes.sandbox.processes import end
from orgpipes.sandbox.programs import install
from orgpipes.sandbox.pubsub import PROJECT

OFFLINE = {
    "PULUMI_SKIP_UPDATE_CHECK": "true",
    "PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION": "true",
    "NO_GCE_CHECK": "true",
}
# Variables that would lead a client away from the sandbox, and what to put in them if they are set.
DIVERSIONS = {
    "PULUMI_STACK": "dev",
    "PULUMI_PYTHON_CMD": sys.executable,
    "PGHOSTADDR": "127.0.0.1",
    "PGSSLMODE": "disable",
    "RABBITMQ_PROXY": "",
    "GOOGLE_PROJECT": PROJECT,
}
PLUGINS = ("rabbitmq", "gcp")


@dataclass(frozen=True)
class Engine:
    """`folder` holds `bin/pulumi` and `plugins/`."""

    folder: Path
    official_rabbitmq: Path | None = None

    @property
    def plugin(self) -> str:
        return f"official ({self.official_rabbitmq})" if self.official_rabbitmq else "offline"

    def version(self) -> str:
        return run(["version"], self.folder, os.environ | self.env(self.folder / "scratch")).strip()

    def env(self, state: Path) -> dict[str, str]:
        """What to add to the environment, for stacks kept under the folder `state`."""
        for folder in ("stacks", "pulumi"):
            (state / folder).mkdir(parents=True, exist_ok=True)
        if not (state / "pulumi/plugins").exists():
            (state / "pulumi/plugins").symlink_to(self.folder / "plugins")
        # A plugin on PATH would win over the engine's own and those chosen here.
        rivals = any(
            map(shutil.which, ["pulumi-language-python", *(f"pulumi-resource-{p}" for p in PLUGINS)])
        )
        path = [str(self.folder / "bin"), str(Path(sys.executable).parent), *os.get_exec_path()]
        no_proxy = ["127.0.0.1", "localhost", *os.environ.get("no_proxy", "").split(",")]
        no_proxy += os.environ.get("NO_PROXY", "").split(",")
        return {
            **{name: value for name, value in DIVERSIONS.items() if name in os.environ},
            **OFFLINE,
            **dict.fromkeys(("NO_PROXY", "no_proxy"), ",".join(dict.fromkeys(filter(None, no_proxy)))),
            "PATH": os.pathsep.join(dict.fromkeys(path)),
            "PULUMI_BACKEND_URL": f"file://{quote(str(state / 'stacks'))}",
            "PULUMI_HOME": str(state / "pulumi"),  # so the user's login and selected stacks stay as they are
            "PULUMI_IGNORE_AMBIENT_PLUGINS": str(rivals).lower(),
            "PULUMI_CONFIG_PASSPHRASE": "sandbox",
            "GOOGLE_CLOUD_PROJECT": PROJECT,
        }


def prepare(folder: Path, programs: Path | None = None, *, offline: bool = False) -> Engine:
    """Fill `folder`. `programs` holds an engine to use instead of conda-forge's."""
    chosen = programs or os.environ.get("ORGPIPES_SANDBOX_PULUMI")
    programs = (
        Path(chosen).resolve() if chosen else install("pulumi-core>=3.125", "pulumi-sdk-python") / "bin"
    )
    if not (programs / "pulumi").is_file():
        raise Refusal(f"{programs} holds no program named pulumi. Name the folder of a Pulumi installation.")
    engine = Engine(folder, None if offline else find_official_rabbitmq())
    (folder / "bin").mkdir(parents=True)
    (folder / "bin/pulumi").symlink_to(programs / "pulumi")  # alone: its folder also holds a Python
    for name in PLUGINS:
        launcher = folder / f"plugins/resource-{name}-v{version(f'pulumi-{name}')}/pulumi-resource-{name}"
        launcher.parent.mkdir(parents=True)
        if name == "rabbitmq" and engine.official_rabbitmq:
            launcher.symlink_to(engine.official_rabbitmq)
        else:
            launcher.write_text(
                f"#!/bin/sh\nexec {shlex.quote(sys.executable)} -P -m {__package__}.plugins.{name}\n"
            )
            launcher.chmod(0o755)
    return engine


def find_official_rabbitmq() -> Path | None:
    """The one on PATH, or else the newest in the user's plugin folder."""
    name = "pulumi-resource-rabbitmq"
    if on_path := shutil.which(name):
        return Path(on_path).resolve()
    homes = [Path(home) for home in (os.environ.get("PULUMI_HOME"), Path.home() / ".pulumi") if home]
    installed = [
        path.resolve()
        for home in homes
        for path in home.glob(f"plugins/resource-rabbitmq-v3.*/{name}")
        if path.stat().st_size > 100_000  # or it is a sandbox's launcher script
    ]
    return max(installed, key=lambda path: [*map(int, re.findall(r"\d+", path.parent.name))], default=None)


def run(args: list[str], project: Path, env: Mapping[str, str]) -> str:
    """Run `pulumi` and return what it printed."""
    process = psutil.Popen(
        ["pulumi", "--non-interactive", *args],
        cwd=project,
        env=env,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    try:
        output, errors = process.communicate()
    finally:
        end(process)  # when interrupted: its plugins would outlive it
    if process.returncode:
        raise Refusal(f"`pulumi {shlex.join(args)}` failed:\n{(output + errors).strip()}")
    return str(output)


def select_dev_stack(project: Path, env: Mapping[str, str]) -> None:
    run(["stack", "select", "--create", "dev"], project, env)
