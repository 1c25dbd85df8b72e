"""Starts a deploy's Pulumi runs, and passes on what they say: an update's log, and a preview's steps."""

import json
import re
import subprocess
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from orgpipes.errors import Refusal
from orgpipes.plan.runs import Run
from orgpipes.stack.command import Engine, StackLockedError, hand_over
from orgpipes.stack.last_deploy import NOT_SET, SECRET_NAME, as_text
from orgpipes.stack.state import ORG, REPUBLISHER, SHARED, TOKENS
from orgpipes.terminal import say
from orgpipes.text import count, some
from orgpipes.topology.values import Policy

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


Step = dict[str, Any]

_NO_CHANGE = ("same", "read", "refresh", "create-replacement", "delete-replaced")
_WORST_FIRST = ("delete", "replace", "update")
_SECRET = "[secret]"  # how Pulumi's preview spells any secret
_UNKNOWN = "04da6b54-80e4-46f7-96ec-b56ff0331ba9"  # and any value that it does not know yet


def further_steps(runs: list[Run], engine: Engine, secret_keys: Collection[str]) -> list[str]:
    """Ask Pulumi for the steps that the plan cannot tell: Google Cloud's, and those of the user's own code.

    The last run covers all that the earlier ones do beyond the plan, so one preview is enough.
    """
    if not runs or runs[-1].scope == "orgs":
        return []
    with start_pulumi(runs[-1], engine, "preview", "--json") as process:
        output, _ = process.communicate()
    try:
        report, _ = json.JSONDecoder().raw_decode(output, output.index("{\n"))
    except ValueError:
        raise Refusal(f"`pulumi preview` failed: {output.strip()}") from None
    if process.returncode:
        errors = (entry["message"] for entry in report.get("diagnostics", []) if entry["severity"] == "error")
        raise Refusal(f"`pulumi preview` failed: {''.join(errors).strip()}")
    return describe_steps(report.get("steps", []), secret_keys)


def describe_steps(steps: Sequence[Step], secret_keys: Collection[str]) -> list[str]:
    """Give a line for each step that the plan lacks, the worst first. Creates of one type share a line."""
    lines, created = [], defaultdict(list)
    for step in sorted(filter(_is_news, steps), key=_rank):
        _, _, types, name = step["urn"].split("::", 3)
        kind = types.rpartition("$")[2]
        if step["op"] == "create":
            created[kind].append(name)
            continue
        is_retained = step["op"] == "delete" and step.get("oldState", {}).get("retainOnDelete")
        action = "forget, and keep," if is_retained else step["op"]
        properties = "; ".join(_changed_properties(step, _may_hold_a_secret(types, secret_keys)))
        lines.append(f"{action} {kind} {name}" + (f" ({properties})" if properties else ""))
    return lines + [f"create {kind} {some(names, 20)}" for kind, names in created.items()]


def _is_news(step: Step) -> bool:
    """The plan already has our policies, and our own creates and deletes, of which there can be thousands."""
    types, operation = step["urn"].split("::")[2], step["op"]
    is_ours = types.startswith((ORG, SHARED))
    is_planned = is_ours and (operation in ("create", "delete") or types.endswith(TOKENS[Policy]))
    return operation not in _NO_CHANGE and not is_planned and types != "pulumi:pulumi:Stack"


def _rank(step: Step) -> tuple[int, str]:
    return _WORST_FIRST.index(step["op"]) if step["op"] in _WORST_FIRST else len(_WORST_FIRST), step["urn"]


def _may_hold_a_secret(types: str, secret_keys: Collection[str]) -> bool:
    """Tell whether a resource may be made from a secret key. Pulumi hides only what stayed marked as one."""
    if types.startswith((ORG, SHARED)):  # only a password changes in those
        return True
    if types.startswith(REPUBLISHER):
        return any(key == "republisher" or key.startswith("gcp:") for key in secret_keys)
    # The user's own code can read any key.
    return any(":" in key and not key.startswith("rabbitmq:") for key in secret_keys)


def _changed_properties(step: Step, hides_values: bool) -> Iterator[str]:
    old_inputs, new_inputs = (step.get(side, {}).get("inputs", {}) for side in ("oldState", "newState"))
    for name in sorted(step.get("diffReasons") or ()):
        old, new = dict(_paths(old_inputs.get(name), name)), dict(_paths(new_inputs.get(name), name))
        changed = sorted(path for path in old | new if old.get(path, NOT_SET) != new.get(path, NOT_SET))
        if not changed:  # a secret looks the same on both sides
            yield f"{name}: changed"
        for path in changed:
            before, after = old.get(path, NOT_SET), new.get(path, NOT_SET)
            is_hidden = hides_values or SECRET_NAME.search(path) or _is_secret(before) or _is_secret(after)
            yield f"{path}: changed" if is_hidden else f"{path}: {before} -> {after}"


def _is_secret(text: str) -> bool:
    return text == _SECRET or ("://" in text and "@" in text)  # a URL with a login


def _paths(value: Any, path: str) -> Iterator[tuple[str, str]]:
    """Give each plain value with its path. A list's entries go by their names, if they have any."""
    if isinstance(value, dict):
        for key in value.keys() - {"__defaults"}:
            yield from _paths(value[key], f"{path}.{key}")
    elif isinstance(value, list) and any(isinstance(entry, dict) for entry in value):
        for place, entry in enumerate(value):
            if isinstance(entry, dict) and entry.keys() - {"__defaults"} == {"name", "value"}:
                yield from _paths(entry["value"], f"{path}[{entry['name']}]")
            else:
                yield from _paths(entry, f"{path}[{place}]")
    else:
        yield path, as_text(value).replace(_UNKNOWN, "(known after the run)")
