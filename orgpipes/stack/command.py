"""The `pulumi` command: how we start it, what we hand to the program, and how the program finds it."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any
from urllib.parse import unquote, urlsplit

import psutil
import yaml
from pydantic import TypeAdapter

from orgpipes.config.stack import Config, parse
from orgpipes.errors import Refusal
from orgpipes.topology.values import Binding, Login, Topology


class StackLockedError(Refusal):
    """Another run holds the stack's lock, or held it when it was killed. The message names that run."""


@dataclass(frozen=True)
class Engine:
    stack: str | None = None  # None for the selected one
    program: str = "pulumi"
    project_name: str | None = None  # None for the one in Pulumi.yaml

    def config(self) -> Config:
        with ThreadPoolExecutor() as pool:
            name = pool.submit(self.name)
            entries = json.loads(self.ask("config", "--json", "--show-secrets"))
        keys = {key: entry.get("value", "") for key, entry in entries.items()}
        encrypted = [key for key, entry in entries.items() if entry.get("secret")]
        return parse(self.project(), keys, os.environ, name.result(), encrypted)

    def export(self) -> str | bytes:
        """The stack's state, with its secrets still encrypted.

        `stack export` takes seconds at a thousand orgs, so a file backend's own plain file is read instead.
        """
        if backend := _file_backend():
            plain = backend / "stacks" / self.project() / f"{self.name()}.json"
            is_compressed = any(Path(f"{plain}.{ending}").exists() for ending in ("gz", "zst"))
            if plain.exists() and not is_compressed:
                return plain.read_bytes()
        return self.ask("stack", "export")

    def refuse_if_locked(self) -> None:
        """Look for a lock where that needs no Pulumi run, which is on a file backend."""
        if backend := _file_backend():
            for lock in backend.glob(f"locks/*/{self.project()}/{self.name()}/*.json"):
                with suppress(FileNotFoundError):
                    raise StackLockedError(f"The lock {lock} says: {lock.read_text()}")

    def name(self) -> str:
        return (self.stack or self._selected_stack).rpartition("/")[2]

    @cached_property
    def _selected_stack(self) -> str:
        return self.ask("stack", "--show-name").strip()

    def urn_prefix(self) -> str:
        return f"urn:pulumi:{self.name()}::{self.project()}::"

    def project(self) -> str:
        return self.project_name or str(yaml.safe_load(Path("Pulumi.yaml").read_bytes())["name"])

    def ask(self, *arguments: str) -> str:
        with self.start(*arguments, stderr=subprocess.PIPE) as process:
            output, errors = process.communicate()
        if process.returncode:
            raise Refusal(f"`pulumi {arguments[0]}` failed: {errors.strip().removeprefix('error: ')}")
        return output

    def start(
        self, *arguments: str, stderr: int = subprocess.STDOUT, env: Mapping[str, str] | None = None
    ) -> subprocess.Popen[str]:
        if not self.project_name and not Path("Pulumi.yaml").exists():
            raise Refusal(
                "There is no Pulumi.yaml here. Go to the project's folder, or run: orgpipes init DIR"
            )
        stack = ("--stack", self.stack) if self.stack else ()
        try:
            return subprocess.Popen(
                [self.program, *arguments, "--non-interactive", *stack],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=stderr,
                env={**os.environ, "PULUMI_PYTHON_CMD": sys.executable, **(env or {})},
                encoding="utf-8",
            )
        except FileNotFoundError:
            raise Refusal(
                'pulumi is not on PATH. Install it, or for the sandbox run: eval "$(orgpipes sandbox env)"'
            ) from None


def _file_backend() -> Path | None:
    backend = urlsplit(os.environ.get("PULUMI_BACKEND_URL", ""))
    return Path(unquote(backend.path), ".pulumi") if backend.scheme == "file" and not backend.netloc else None


# How `orgpipes deploy` tells the program what to declare.
#
# A partial declaration without matching targets would delete the other orgs. So it travels in a file that
# lives for one run, and counts only in a process that the writer itself started, with those targets.


VARIABLE = "ORGPIPES_HANDOVER"


@dataclass(frozen=True)
class Declaration:
    shared: Topology | None
    orgs: dict[int, Topology]
    republisher: bool  # whether to declare it, where it is configured
    outputs: dict[str, Any]  # for the whole fleet: every run overwrites them all
    logins: list[Login] = field(default_factory=list)  # of the whole fleet, for the output with the passwords
    leaving: list[Binding] = field(default_factory=list)  # the routes that this run unbinds


@dataclass(frozen=True)
class WholeFleet:
    """Asks the program to plan for itself, as in a plain `pulumi up`, but for a deploy that has begun."""

    expect: str  # the digest of the reviewed plan, if there is one
    outputs: dict[str, Any] = field(default_factory=dict)  # those about the last deploy


Handover = Declaration | WholeFleet


@contextmanager
def hand_over(declaration: Handover) -> Iterator[dict[str, str]]:
    """Yields the environment for the Pulumi run."""
    with NamedTemporaryFile(prefix="orgpipes-", suffix=".json") as file:
        file.write(TypeAdapter(type(declaration)).dump_json(declaration))
        file.flush()
        yield {VARIABLE: f"{os.getpid()}:{file.name}"}


def read_handover() -> Handover | None:
    """Give None in a run that `orgpipes deploy` did not start."""
    if not os.environ.get(VARIABLE):
        return None
    writer, _, path = os.environ[VARIABLE].partition(":")
    if writer not in (str(parent.pid) for parent in psutil.Process().parents()) or not Path(path).exists():
        raise Refusal(f"{VARIABLE} is set, but `orgpipes deploy` did not start this run. Unset it.")
    adapter: TypeAdapter[Handover] = TypeAdapter(Handover)
    return adapter.validate_json(Path(path).read_bytes())


_UPDATES = ("up", "update", "watch", "preview", "pre")
# The flags of those commands that leave the run whole. Any other, such as --target or --plan, may narrow it.
_WITH_VALUE = """
    -c -C -m -p -s -v --client --color --config --config-file --cwd --event-log --exec-agent --exec-kind
    --import-file --memprofilerate --message --otel-traces --output --parallel --path --policy-pack
    --policy-pack-config --profiling --replace --save-plan --secrets-provider --stack --tracing
    --tracing-header --verbose
""".split()  # noqa: SIM905
_WITHOUT_VALUE = """
    -d -e -f -j -Q -r -y --attach-debugger --config-path --continue-on-error --copilot --debug --diff
    --disable-integrity-checking --emoji --expect-no-changes --fully-qualify-stack-names --ignore-protect
    --json --logflow --logtostderr --neo --neo-task-on-failure --non-interactive --refresh --run-program
    --show-config --show-full-output --show-policy-remediations --show-reads --show-replacement-steps
    --show-sames --show-secrets --skip-config-validation --skip-plugin-pre-install --skip-preview --strict
    --suppress-outputs --suppress-permalink --suppress-progress --urns --yes
""".split()  # noqa: SIM905
_NARROWING_VARIABLES = ("PULUMI_OPTION_TARGET", "PULUMI_OPTION_EXCLUDE", "PULUMI_OPTION_PLAN")


@dataclass(frozen=True)
class EngineProcess:
    """The engine that started this program. Pulumi tells a program neither its state nor its targets."""

    program: str = "pulumi"
    arguments: tuple[str, ...] | None = None  # None where the process was not found

    @property
    def is_partial(self) -> bool:
        """Tell whether the user may have asked for less than an update of the whole stack."""
        if self.arguments is None or any(name.startswith(_NARROWING_VARIABLES) for name in os.environ):
            return True
        return _command_if_whole(self.arguments) not in _UPDATES


def _command_if_whole(arguments: Iterable[str]) -> str | None:
    """Read the arguments as Pulumi does, and give the command. Gives None after a flag that is not listed."""
    words, rest = [], iter(arguments)
    for argument in rest:
        if not argument.startswith("-"):
            words.append(argument)
            continue
        for flag, has_value_attached in _flags(argument):
            if flag not in (*_WITH_VALUE, *_WITHOUT_VALUE):
                return None
            if flag in _WITH_VALUE:
                if not has_value_attached:
                    next(rest, None)
                break
    return words[0] if words else None


def _flags(argument: str) -> list[tuple[str, bool]]:
    """Split one argument into its flags, each with whether anything follows it there. -ys is two flags."""
    name, equals, _ = argument.partition("=")
    if name.startswith("--"):
        return [(name, bool(equals))]
    return [(f"-{letter}", place < len(argument)) for place, letter in enumerate(name[1:], 2)]


def find_engine() -> EngineProcess:
    """Find the parent of the language host, whatever its name. Failing that, name the `pulumi` on PATH."""
    try:
        for ancestor in psutil.Process().parents():
            command = ancestor.cmdline()
            if command and Path(command[0]).name.startswith("pulumi-language-"):
                engine = psutil.Process(ancestor.ppid())
                return EngineProcess(engine.exe(), tuple(engine.cmdline()[1:]))
    except psutil.Error:
        pass
    return EngineProcess()
