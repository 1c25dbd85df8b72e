"""The user's own Python code in the project's folder."""

import ast
import codecs
import hashlib
import os
from importlib import import_module
from pathlib import Path

from orgpipes.errors import Refusal

_INSTALLED = Path(__file__).parents[2]
# What `init` writes, and what it wrote in the first release, as `ast.unparse` spells them.
_STOCK = (
    "from orgpipes.api import run\nrun()",
    "from orgpipes.program import run\nrun()",
    "from stacks.program import run\nrun()",
)


def code_digest(project: Path) -> str | None:
    """Hash the project's Python files, whatever their line endings. None if it only runs orgpipes."""
    main = project / "__main__.py"
    if not main.is_file() or _is_stock(main):
        return None
    digest = hashlib.sha256()
    for path in sorted(_python_files(project)):
        lines = path.read_bytes().removeprefix(codecs.BOM_UTF8).splitlines()
        digest.update(ascii((path.relative_to(project).as_posix(), lines)).encode())
    return digest.hexdigest()


def share_folder_name(name: str) -> None:
    """Keep our top-level package `name` importable in a project that has a folder of the same name.

    Pulumi puts the project's folder first on the path, so theirs hides ours. Ours joins it, as a second place
    in which that package's modules are looked for.
    """
    ours, package = _INSTALLED / name, import_module(name)
    places = getattr(package, "__path__", [])
    if any(ours.samefile(place) for place in places):
        return
    needed = {path.stem for path in ours.iterdir()} - {"__init__", "__pycache__"}
    hiding = [path for place in places for path in Path(place).iterdir() if path.stem in needed]
    if hiding or not places:
        theirs = hiding[0] if hiding else package.__file__
        raise Refusal(f"{theirs} hides a part of orgpipes's own package `{name}`. Give yours another name.")
    package.__path__.append(str(ours))


def _python_files(project: Path) -> list[Path]:
    files = []
    for folder, below, names in os.walk(project):
        below[:] = [
            name for name in below if name[0] != "." and not Path(folder, name, "pyvenv.cfg").exists()
        ]
        files += [Path(folder, name) for name in names if name.endswith(".py")]
    return files


def _is_stock(main: Path) -> bool:
    try:
        return ast.unparse(ast.parse(main.read_bytes())) in _STOCK
    except (SyntaxError, ValueError):  # Pulumi reports it
        return False
