"""Runs Pulumi for the record phase, and passes its log on without the noise."""

import re
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from orgpipes.engine.command import Engine, StackLockedError
from orgpipes.engine.handover import hand_over
from orgpipes.planning.runs import Run
from orgpipes.progress import say
from orgpipes.text import count

# A file or bucket backend rewrites the whole state at every step. RabbitMQ's creates can be repeated, so a
# killed run needs no checkpoints to recover; Google Cloud's cannot.
_NO_CHECKPOINTS = {"PULUMI_EXPERIMENTAL": "true", "PULUMI_SKIP_CHECKPOINTS": "true"}
_CHECKPOINTS = {"PULUMI_SKIP_CHECKPOINTS": ""}
# Pulumi's log also lists what stays the same, and what is under way.
_UNCHANGED = r"    \w+:\w+:\w+ \S+( -> \S+( \(\S+\))?)?( running)?"
_UNDER_WAY = r" [-+~] .*ing \(0s\)(\[retain\])?"
_NOISE = re.compile(rf"({_UNCHANGED}|{_UNDER_WAY}) *\n")
_UP = ("up", "--yes", "--suppress-outputs", "--suppress-progress")
_LOCKED = ("stack is currently locked", "Another update is currently in progress")


def run_pulumi(runs: list[Run], engine: Engine) -> bool:
    """Stop at the first run that fails. Returns whether all succeeded."""
    return all(_up(run, engine, f"{place}/{len(runs)}") for place, run in enumerate(runs, 1))


@contextmanager
def start_pulumi(run: Run, engine: Engine, *arguments: str, **env: str) -> Iterator[subprocess.Popen[str]]:
    """Start a Pulumi command for just this run's part of the stack."""
    arguments += tuple(f"--target={urn}" for urn in run.targets)
    with hand_over(run.handover) as variables, engine.start(*arguments, env=env | variables) as process:
        yield process


def _up(run: Run, engine: Engine, place: str) -> bool:
    match run.scope:
        case "orgs":
            title, flags, env = count(len(run.orgs), "org"), ["--skip-preview"], _NO_CHECKPOINTS
        case "republisher":
            title = "the republisher" if len(run.targets) == 1 else "the resources with a new provider"
            flags, env = [], _CHECKPOINTS
        case "topology":
            title, flags, env = "all of RabbitMQ's resources", ["--skip-preview"], _NO_CHECKPOINTS
        case "everything":
            title, flags, env = "everything", ["--skip-preview"], _CHECKPOINTS
    say(f"Pulumi run {place}: {title}.")
    with start_pulumi(run, engine, *_UP, *flags, **env) as process:
        lines = iter(process.stdout or ())
        for line in lines:
            if any(sign in line for sign in _LOCKED):
                raise StackLockedError("".join([line, *lines]).strip().removeprefix("error: "))
            if not _NOISE.fullmatch(line):
                sys.stderr.write(line)
    return process.returncode == 0
