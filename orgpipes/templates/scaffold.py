"""Writes a new project's files."""

import json
import re
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, distribution, requires, version
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from orgpipes.errors import Refusal

TEMPLATES = Path(__file__).parent
COPIES = {
    "Pulumi.yaml": "Pulumi.yaml",
    "alerts.yml": "alerts.yml",
    "dashboard.json": "dashboard.json",
    "Dockerfile": "service/Dockerfile",
    ".dockerignore": "service/dockerignore",
    "compose.yaml": "service/compose.yaml",
    # These are stored under other names, so that Python and git do not act on them here.
    "__main__.py": "main.py.txt",
    ".gitignore": "gitignore",
}
CONSTRAINTS_FILE = "constraints.txt"
ENGINE_FILE = ".pulumi.version"
_CONSTRAINTS_HEADER = (
    "# Pinned by `orgpipes init`. A provider's version decides what a deploy does, so review each change.\n"
)
UNKNOWN_SOURCE = "# Say where orgpipes comes from, as: orgpipes @ git+URL@COMMIT"
# In the workflows: the environments, the event that starts a deploy, and the branch for the image's digest.
_NAMES_OF_ONE_STACK = re.compile(r"environment: orgpipes-\w+|orgs-changed|republisher-image")


def requirement_for(origin: dict[str, Any]) -> str:
    """Turn pip's `direct_url.json` into a requirement.

    It is never the bare name, since on a package index that could be anyone's package.
    """
    url = origin["url"]
    if vcs := origin.get("vcs_info"):
        url = f"{vcs['vcs']}+{url}@{vcs['commit_id']}"
    if subdirectory := origin.get("subdirectory"):
        url += f"#subdirectory={subdirectory}"
    return f"orgpipes @ {url}"


def installed_requirement() -> str | None:
    origin = distribution("orgpipes").read_text("direct_url.json")
    return requirement_for(json.loads(origin)) if origin else None


def workflow_for(stack: str, workflow: str) -> str:
    """Rewrite a workflow for a further stack.

    It gets environments of its own, since they hold the addresses and logins of the database and the broker.
    Its title names its concurrency groups, so no stack waits for another.
    """
    workflow = re.sub(r"^name: .*", rf"\g<0> ({stack})", workflow, flags=re.MULTILINE)
    workflow = workflow.replace("STACK: ${{ vars.ORGPIPES_STACK }}", f'STACK: "{stack}"')
    return _NAMES_OF_ONE_STACK.sub(rf"\g<0>-{stack}", workflow)


def _extra_workflows(stack: str) -> dict[str, bytes]:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}", stack):
        raise Refusal(f"{stack!r} is not a stack's name. Use letters, digits or -_., as in staging.")
    return {
        f".github/workflows/{path.stem}-{stack}.yml": workflow_for(stack, path.read_text("utf-8")).encode()
        for path in sorted(TEMPLATES.glob("github/workflows/*.yml"))
    }


def write(folder: Path, requirement: str | None, extra_stacks: Sequence[str] = ()) -> dict[str, str]:
    """Write the files that are missing. Return each file's name with `wrote`, `unchanged` or `kept`."""
    github = sorted(path.relative_to(TEMPLATES) for path in TEMPLATES.glob("github/**/*.yml"))
    copies = COPIES | {f".{path}": str(path) for path in github}
    contents = {name: (TEMPLATES / source).read_bytes() for name, source in copies.items()}
    for stack in extra_stacks:
        contents |= _extra_workflows(stack)
    requirements = f"{requirement or UNKNOWN_SOURCE}\n--constraint {CONSTRAINTS_FILE}\n"
    contents["requirements.txt"] = requirements.encode()
    contents[CONSTRAINTS_FILE] = constraints().encode()
    contents[ENGINE_FILE] = f"{version('pulumi')}\n".encode()  # the engine and the SDK share one version
    try:
        return {name: _create(folder / name, content) for name, content in contents.items()}
    except OSError as error:
        raise Refusal(f"Cannot write {error.filename}: {error.strerror}. Name another folder.") from None


def _create(path: Path, content: bytes) -> str:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with path.open("xb") as file:
            file.write(content)
    except FileExistsError:
        return "unchanged" if path.is_file() and path.read_bytes() == content else "kept"
    return "wrote"


def constraints() -> str:
    """Pin everything that orgpipes needs, directly or not, to the versions installed beside it."""
    versions: dict[str, str] = {}
    seen: set[tuple[str, frozenset[str]]] = set()
    waiting = _dependencies(Requirement("orgpipes"))
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        if (name, frozenset(requirement.extras)) in seen:
            continue
        seen.add((name, frozenset(requirement.extras)))
        try:
            versions[name] = version(name)
        except PackageNotFoundError:  # it was left out of the installation
            continue
        waiting += _dependencies(requirement)
    return _CONSTRAINTS_HEADER + "".join(f"{name}=={versions[name]}\n" for name in sorted(versions))


def _dependencies(package: Requirement) -> list[Requirement]:
    """List what a package needs on this Python, with the extras that were asked of it."""
    extras = ("", *package.extras)
    return [
        dependency
        for dependency in map(Requirement, requires(package.name) or ())
        if not dependency.marker or any(dependency.marker.evaluate({"extra": extra}) for extra in extras)
    ]
