"""Reads a stack's config from its files, as `pulumi config` would, with no Pulumi and no credentials."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

PROJECT_FILE = Path("Pulumi.yaml")

_YAML_TAG = "tag:yaml.org,2002:"


class NeedsPulumiError(Exception):
    """Only Pulumi can read this config. The message says why."""


@dataclass(frozen=True)
class StackKeys:
    project: str
    plain: dict[str, str]  # by full name, with each block as JSON
    encrypted: frozenset[str]  # the keys whose value is a secret, or has one inside


def read_files(stack: str) -> dict[Path, bytes]:
    """Read the project's file and then the stack's, as far as they can be read."""
    files: dict[Path, bytes] = {}
    try:
        files[PROJECT_FILE] = PROJECT_FILE.read_bytes()
        folder = _stack_config_folder(files[PROJECT_FILE])
        files |= {path: path.read_bytes() for path in folder.glob(f"Pulumi.{stack}.y*ml")}
    except (OSError, yaml.YAMLError, AttributeError):
        pass  # `pulumi config` then says what is wrong
    return files


@lru_cache(maxsize=1)  # parsing it at every poll would cost as much as the poll
def _stack_config_folder(project: bytes) -> Path:
    return Path(str(yaml.safe_load(project).get("stackConfigDir", ".")))


def keys_in(files: dict[Path, bytes], stack: str) -> StackKeys:
    """Lay the stack's keys over the project's defaults. Raises NeedsPulumiError."""
    stack_files = [path for path in files if path != PROJECT_FILE]
    if [path.name for path in stack_files] != [f"Pulumi.{stack}.yaml"]:
        raise NeedsPulumiError(f"there is no readable Pulumi.{stack}.yaml")
    project, own = (_load(path, files[path]) for path in (PROJECT_FILE, *stack_files))
    if own.get("environment"):
        raise NeedsPulumiError("the stack imports an environment")
    name = str(project.get("name"))
    defaults = {key: _default(entry) for key, entry in _config_of(project, name).items()}
    values = defaults | _config_of(own, name)
    for key, value in values.items():
        if value is None and key.startswith(f"{name}:"):
            raise NeedsPulumiError(f"{key} has no value")
    encrypted = frozenset(key for key, value in values.items() if _has_secret(value))
    plain = {
        key: value if isinstance(value, str) else json.dumps(value)
        for key, value in values.items()
        if key not in encrypted and value is not None
    }
    return StackKeys(name, plain, encrypted)


def _config_of(document: dict[str, Any], project: str) -> dict[str, Any]:
    config = document.get("config") or {}
    if not isinstance(config, dict) or any(str(key).count(":") > 1 for key in config):
        raise NeedsPulumiError("its `config` has an old form")
    return {key if ":" in str(key) else f"{project}:{key}": value for key, value in config.items()}


def _default(entry: Any) -> Any:
    """Give the value of a key in Pulumi.yaml, which may stand alone or inside a declaration."""
    return entry.get("default", entry.get("value")) if isinstance(entry, dict) else entry


def _has_secret(value: Any) -> bool:
    if isinstance(value, dict):
        return value.keys() == {"secure"} or any(map(_has_secret, value.values()))
    return isinstance(value, list) and any(map(_has_secret, value))


def _load(path: Path, content: bytes) -> dict[str, Any]:
    try:
        document, root = yaml.safe_load(content), yaml.compose(content)
    except (yaml.YAMLError, ValueError):  # its text would quote the file, which may hold a password
        document = root = None
    if not isinstance(document, dict) or root is None:
        raise NeedsPulumiError(f"{path} is not a YAML map")
    for name, section in root.value:
        if name.value == "config" and (doubtful := next(_read_otherwise_by_pulumi(section), None)):
            line = doubtful.start_mark.line + 1
            raise NeedsPulumiError(f"line {line} of {path} repeats a key, or has a value that needs quotes")
    return document


def _read_otherwise_by_pulumi(node: yaml.Node) -> Iterator[yaml.Node]:
    """Find what YAML parsers disagree on, such as `no`, `010`, a date or a repeated key."""
    if isinstance(node, yaml.MappingNode):
        seen = set()
        for key, value in node.value:
            if key.value in seen:
                yield key
            seen.add(key.value)
            yield from _read_otherwise_by_pulumi(key)
            yield from _read_otherwise_by_pulumi(value)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            yield from _read_otherwise_by_pulumi(item)
    elif not _is_unambiguous(node.tag.removeprefix(_YAML_TAG), node.value):
        yield node


def _is_unambiguous(kind: str, text: str) -> bool:
    if kind in ("bool", "int", "float"):
        return json.dumps(yaml.safe_load(text)) == text.lower()
    return kind in ("str", "null")
