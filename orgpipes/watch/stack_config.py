"""Keeps the stack config up to date.

It reads the stack's files as `pulumi config` would, with no Pulumi and no credentials, and asks Pulumi only
where it must.
"""

import json
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import yaml

from orgpipes.config.stack import Config, parse
from orgpipes.errors import Refusal
from orgpipes.stack.command import Engine
from orgpipes.watch.task import log

PROJECT_FILE = Path("Pulumi.yaml")
SETTLE_SECONDS = 0.2  # a file that is being written looks like one with fewer keys

# Stands in for a clientSecret that cannot be decrypted. The watcher never sets a password.
UNKNOWN_CLIENT_SECRET = "the watcher does not know this stack's client secret"

_YAML_TAG = "tag:yaml.org,2002:"


class NeedsPulumiError(Exception):
    """Only Pulumi can read this config. The message says why."""


@dataclass(frozen=True)
class StackKeys:
    project: str
    plain: dict[str, str]  # by full name, with each block as JSON
    encrypted: frozenset[str]  # the keys whose value is a secret, or has one inside


class StackConfig:
    def __init__(self, stack: str | None, check: Callable[[Config], None]) -> None:
        """`check` raises Refusal for a config that this run cannot use."""
        self._check = check
        # The name is fixed now, so that a later `pulumi stack select` in this folder changes nothing.
        self.engine = Engine(stack or os.environ.get("PULUMI_STACK") or _selected_stack())
        self._files = read_files(self.engine.name())
        self.allow_new_stack = ""  # kept out of `config`, since it counts for the first look only
        self.config = self._load()
        self._is_current = True  # whether `config` is what the files say

    def refresh(self) -> None:
        """Bring `config` up to date. While that raises Refusal, the last good one stays."""
        files = read_files(self.engine.name())
        if files == self._files and self._is_current:
            return
        while files != self._files:
            self._files, self._is_current = files, False
            time.sleep(SETTLE_SECONDS)
            files = read_files(self.engine.name())
        if (config := self._load()) != self.config:
            self.config = config
            log("The stack config has changed.")
        self._is_current = True

    def _load(self) -> Config:
        try:
            config = self._config_of(keys_in(self._files, self.engine.name()))
        except NeedsPulumiError as reason:
            try:
                config = self.engine.config()
            except Refusal as refusal:
                raise Refusal(f"{refusal} (Pulumi was asked for the config because {reason}.)") from None
        self._check(config)
        self.allow_new_stack = config.allow_new_stack
        # That override is for one run, and only a deploy gives the new owner a new password.
        return replace(config, allow_new_owner=frozenset(), allow_new_stack="")

    def _config_of(self, keys: StackKeys) -> Config:
        client_secret, republisher = f"{keys.project}:clientSecret", f"{keys.project}:republisher"
        for key in sorted(keys.encrypted - {client_secret, republisher}):
            if key.startswith((f"{keys.project}:", "rabbitmq:")):
                raise NeedsPulumiError(f"{key} is encrypted; a variable in its place needs no Pulumi")
        plain = keys.plain
        if client_secret in keys.encrypted:
            with suppress(Refusal):  # the secret only serves to check the clients' passwords
                return self.engine.config()
            log("Pulumi cannot decrypt clientSecret here, so the clients' passwords are not checked.")
            plain = plain | {client_secret: UNKNOWN_CLIENT_SECRET}
        return parse(keys.project, plain, os.environ, self.engine.name())


def _selected_stack() -> str:
    try:
        return Engine().ask("stack", "--show-name").strip()
    except Refusal as refusal:
        raise Refusal(
            f"{refusal} (Pulumi was asked for the stack. --stack or PULUMI_STACK names one.)"
        ) from None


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
