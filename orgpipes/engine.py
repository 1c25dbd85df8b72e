"""Runs the `pulumi` command for the project in the current folder."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import yaml

from orgpipes.errors import Refusal
from orgpipes.settings.config import Config, parse

# The engine copies the whole state several times a run, and spends a quarter of its time collecting garbage.
_LESS_COLLECTING = {"GOGC": "400", "GOMEMLIMIT": "800MiB"}


@dataclass(frozen=True)
class Engine:
    stack: str | None = None  # None for the selected one
    program: str = "pulumi"

    def config(self) -> Config:
        keys = json.loads(self.ask("config", "--json", "--show-secrets"))
        return parse(self.project(), {key: entry.get("value", "") for key, entry in keys.items()}, os.environ)

    def export(self) -> str:
        """The stack's state, with its secrets still encrypted."""
        return self.ask("stack", "export")

    def urn_prefix(self) -> str:
        stack = self.stack or self.ask("stack", "--show-name").strip()
        return f"urn:pulumi:{stack.rpartition('/')[2]}::{self.project()}::"

    def project(self) -> str:
        return str(yaml.safe_load(Path("Pulumi.yaml").read_bytes())["name"])

    def ask(self, *arguments: str) -> str:
        with self.start(*arguments, stderr=subprocess.PIPE) as process:
            output, errors = process.communicate()
        if process.returncode:
            raise Refusal(f"`pulumi {arguments[0]}` failed: {errors.strip().removeprefix('error: ')}")
        return output

    def start(
        self, *arguments: str, stderr: int = subprocess.STDOUT, env: Mapping[str, str] | None = None
    ) -> subprocess.Popen[str]:
        if self.program == "pulumi" and not Path("Pulumi.yaml").exists():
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
                env={**_LESS_COLLECTING, **os.environ, "PULUMI_PYTHON_CMD": sys.executable, **(env or {})},
                encoding="utf-8",
            )
        except FileNotFoundError:
            raise Refusal(
                'pulumi is not on PATH. Install it, or for the sandbox run: eval "$(orgpipes sandbox env)"'
            ) from None
