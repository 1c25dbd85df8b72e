"""Applies the table of old names to each module as it is imported."""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial, wraps
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from operator import attrgetter
from types import ModuleType
from typing import Any

from republisher_job.released.names import OLD_NAMES

_ROWS: dict[str, dict[str, str]] = defaultdict(dict)  # by module; the row of a whole module has the key ""
for _old, _new in OLD_NAMES.items():
    _module, _, _name = _old.partition(":")
    _ROWS[_module][_name] = _new


class OldNameFinder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name not in _ROWS:
            return None
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin:
            spec.loader = _OldNameLoader(name, spec.origin)
            return spec
        return ModuleSpec(name, _OldNameLoader(name, ""))  # the file is gone


class _OldNameLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        rows = _ROWS[module.__name__]
        if self.path:
            super().exec_module(module)
        elif "" in rows:
            moved = vars(import_module(rows[""]))
            vars(module).update({key: moved[key] for key in moved if key[0] != "_" and key not in rows})
        vars(module)["__getattr__"] = partial(_moved, module.__name__)
        for old, new in rows.items():
            if "(" in old:
                function, argument = old.rstrip(")").split("(")
                _rename_argument(module, function, argument, new)
            elif "." in old:
                owner, member = old.split(".")
                setattr(getattr(module, owner), member, _alias(getattr(module, owner), new))


def _moved(module: str, name: str) -> Any:
    if name == "__all__":  # `import *` asks for this, and would otherwise miss the old names
        present = [each for each in vars(sys.modules[module]) if not each.startswith("_")]
        return present + [old for old in _ROWS[module] if old.isidentifier()]
    if name not in _ROWS[module]:
        raise AttributeError(f"module {module!r} has no attribute {name!r}")
    return _find(_ROWS[module][name])


def _find(place: str) -> Any:
    module, _, name = place.partition(":")
    return attrgetter(name)(import_module(module))


class _AttachedMember:
    """A function or property that stands in for an old member. Its module is imported on first use."""

    def __init__(self, place: str) -> None:
        self._place = place

    def __get__(self, instance: object, owner: type) -> Any:
        return _find(self._place).__get__(instance, owner)


def _alias(owner: type, new: str) -> object:
    if ":" in new:
        return _AttachedMember(new)
    method = inspect.getattr_static(owner, new, None)
    if isinstance(method, classmethod | staticmethod) or inspect.isfunction(method):
        return method
    return property(attrgetter(new), lambda self, value: setattr(self, new, value))


def _rename_argument(module: ModuleType, function: str, old: str, new: str) -> None:
    *parents, name = function.split(".")
    owner: Any = attrgetter(*parents)(module) if parents else module
    if isinstance(getattr(owner, name), type):
        owner, name = getattr(owner, name), "__init__"
    setattr(owner, name, _accepting(getattr(owner, name), old, *new.partition("=")[::2]))


def _accepting(function: Callable[..., Any], old: str, new: str, part: str) -> Callable[..., Any]:
    """Take the keyword `old` for `new`. Of a value that has the attribute `part`, pass only that on."""
    place = list(inspect.signature(function).parameters).index(new)

    @wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        positional = list(arguments)
        if old in keywords:
            keywords[new] = keywords.pop(old)
        if part and new in keywords:
            keywords[new] = getattr(keywords[new], part, keywords[new])
        elif part and place < len(positional):
            positional[place] = getattr(positional[place], part, positional[place])
        return function(*positional, **keywords)

    return call


def install() -> None:
    if OldNameFinder not in sys.meta_path:
        sys.meta_path.insert(0, OldNameFinder)
