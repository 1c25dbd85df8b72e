"""Runs a workflow's steps in order, as GitHub's runner does.

The `run` steps are real. Each third-party action is replaced by its effect, with the cache always hit.
"""

import os
import re
import subprocess
import sys
import tempfile
import uuid
from dataclasses import dataclass, field
from pathlib import Path

import yaml

_TOKEN = re.compile(r"'[^']*'|&&|\|\||!=|!|[a-z][\w.-]*(?:\(\))?")
_OPERATORS = {"&&": " and ", "||": " or ", "!": " not "}


def evaluate(expression, context):
    """Evaluate the part of GitHub's expression language that the workflows use. An unset name is empty."""

    def to_python(token):
        word = token[0]
        return repr(context.get(word, "")) if word[0].isalpha() else _OPERATORS.get(word, word)

    return eval(_TOKEN.sub(to_python, expression.removeprefix("${{").removesuffix("}}")).strip(), {})


def expand(text, context):
    def value(match):
        result = evaluate(match[0], context)
        return str(result).lower() if isinstance(result, bool) else str(result)

    return re.sub(r"\$\{\{.*?\}\}", value, text)


@dataclass
class Job:
    origin: Path  # the repository
    branch: str
    context: dict
    env: dict  # what the runner has before the first step
    login: dict  # the variables that the Google login stands for
    engine_folder: Path
    skipped: tuple = ()  # names of steps
    failed: bool = False
    log: str = ""
    outcomes: dict = field(default_factory=dict)  # each named step's exit code
    process: subprocess.Popen | None = None

    @property
    def summary(self):
        return (self.home / "summary").read_text()

    def run(self, workflow):
        self.home = Path(tempfile.mkdtemp(dir=self.origin.parent))
        self.workspace = self.home / "workspace"
        for name in ("summary", "path"):
            (self.home / name).touch()
        self.env |= {
            "HOME": str(self.home),
            "PULUMI_HOME": str(self.home / ".pulumi"),  # Pulumi does not go by HOME
            "RUNNER_TEMP": str(self.home),
            "GITHUB_STEP_SUMMARY": str(self.home / "summary"),
            "GITHUB_PATH": str(self.home / "path"),
        }
        (job,) = workflow["jobs"].values()
        shared = {name: expand(value, self.context) for name, value in job["env"].items()}
        self.env |= shared
        self.context |= {f"env.{name}": value for name, value in shared.items()}
        if evaluate(job.get("if", "'always'"), self.context):
            self._steps(job["steps"])
        return self

    def _steps(self, steps):
        for step in steps:
            condition = step.get("if", "'always'")
            if self.failed and "cancelled()" not in condition:
                continue
            if step.get("name") in self.skipped or not evaluate(condition, self.context):
                continue
            if "uses" in step:
                self._action(step)
                continue
            self.outcomes[step.get("name")] = code = self.shell(step)
            tolerated = expand(str(step.get("continue-on-error")), self.context).lower() == "true"
            self.failed |= code != 0 and not tolerated

    def shell(self, step):
        env = self.env | {name: expand(value, self.context) for name, value in step.get("env", {}).items()}
        added = (self.home / "path").read_text().splitlines()
        env["PATH"] = os.pathsep.join([*reversed(added), env["PATH"]])
        self.process = subprocess.Popen(
            ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]],
            cwd=self.workspace,
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.log += self.process.communicate(timeout=600)[0]
        return self.process.returncode

    def _action(self, step):
        match step["uses"].partition("@")[0]:
            case "actions/checkout":
                subprocess.run(["git", "clone", "-qb", self.branch, self.origin, self.workspace], check=True)
            case "./.github/actions/setup":
                action = yaml.safe_load((self.workspace / step["uses"] / "action.yml").read_text())
                self._steps(action["runs"]["steps"])
            case "actions/setup-python":
                pass
            case "actions/cache/restore":
                (self.workspace / ".venv").symlink_to(sys.prefix)
                (self.home / ".pulumi").mkdir()
                (self.home / ".pulumi/bin").symlink_to(self.engine_folder / "bin")
                (self.home / ".pulumi/plugins").symlink_to(self.engine_folder / "plugins")
                self.context[f"steps.{step['id']}.outputs.cache-hit"] = "true"
            case "pulumi/actions":
                assert (self.workspace / step["with"]["pulumi-version-file"]).is_file()
            case "google-github-actions/auth":
                (self.workspace / f"gha-creds-{uuid.uuid4().hex}.json").write_text("{}")
                self.env |= self.login
            case other:
                raise AssertionError(f"nothing stands in for {other}")
