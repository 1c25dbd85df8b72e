"""Runs the `pulumi` command for the project in the current folder."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote, urlsplit

import yaml

from orgpipes.errors import Refusal
from orgpipes.settings.config import Config, parse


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
