"""Asks Pulumi what the runs would do that the plan cannot tell: Google Cloud's steps, and a full run's."""

import json
from typing import Any

from orgpipes.deploy.apply import start_pulumi
from orgpipes.engine.command import Engine
from orgpipes.errors import Refusal
from orgpipes.planning.runs import OrgsRun, Run

# The plan has these already, and a large fleet has thousands.
_PLANNED = ("orgpipes:index:Org", "orgpipes:index:Shared")
_NO_CHANGE = ("same", "read", "refresh", "create-replacement", "delete-replaced")


def further_steps(runs: list[Run], engine: Engine) -> list[str]:
    """The last run covers all that the earlier ones do beyond the plan, so one preview is enough."""
    if not runs or isinstance(runs[-1], OrgsRun):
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
    return [_describe(step) for step in report.get("steps", []) if _is_news(step)]


def _is_news(step: dict[str, Any]) -> bool:
    types = step["urn"].split("::")[2]
    is_planned = types.startswith(_PLANNED) and step["op"] in ("create", "delete")
    return step["op"] not in _NO_CHANGE and not is_planned and types != "pulumi:pulumi:Stack"


def _describe(step: dict[str, Any]) -> str:
    """Name the properties that change, never their values, which may be secret."""
    _, _, types, name = step["urn"].split("::", 3)
    is_retained = step["op"] == "delete" and step.get("oldState", {}).get("retainOnDelete")
    action = "forget, and keep," if is_retained else step["op"]
    properties = ", ".join(sorted(step.get("diffReasons") or ()))
    return f"{action} {types.rpartition('$')[2]} {name}" + (f" ({properties})" if properties else "")
