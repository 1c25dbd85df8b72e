"""A program written against a release still imports and calls what it did."""

import ast
import inspect
import re
from collections import Counter, defaultdict
from functools import reduce
from importlib import import_module
from pathlib import Path

from republisher_job.released.names import OLD_NAMES

ROOT = Path(__file__).parents[2]
SOURCES = ("stacks", "components", "orgpipes", "republisher_job")
LINES = [line for path in Path(__file__).parent.glob("*/*.txt") for line in path.read_text().splitlines()[1:]]


def look_up(owner, name):
    fields = getattr(owner, "model_fields", {}) if isinstance(owner, type) else {}
    return fields[name] if name in fields else getattr(owner, name)


def renamed_arguments(function):
    """Today's name for each old keyword that the table lists for this function or class."""
    place = f"{function.__module__}:{function.__qualname__}("
    rows = {old: new for old, new in OLD_NAMES.items() if old.startswith(place)}
    return {old.removeprefix(place)[:-1]: new.partition("=")[0] for old, new in rows.items()}


def check_call(function, arguments):
    """By position and by keyword, with and without the optional arguments."""
    signature, renamed = inspect.signature(function), renamed_arguments(function)
    parameters = [p for p in signature.parameters.values() if p.name != "self"]
    signature = signature.replace(parameters=parameters)
    named = [argument for argument in arguments if not argument.startswith("*")]
    for given in (named, [argument for argument in named if "?" not in argument]):
        names = {argument: renamed.get(argument.rstrip("=?"), argument.rstrip("=?")) for argument in given}
        keywords = {name: name for argument, name in names.items() if "=" in argument}
        by_position = signature.bind(*(n for a, n in names.items() if "=" not in a), **keywords)
        by_keyword = signature.bind(**{name: name for name in names.values()})
        assert by_position.arguments == by_keyword.arguments, "the arguments have changed places"


def test_every_released_name_imports_and_takes_its_arguments():
    broken = []
    for line in LINES:
        module, path, arguments = re.fullmatch(r"(.+):([\w.]+)(?:\((.*)\))?", line).groups()
        try:
            found = reduce(look_up, path.split("."), import_module(module))
            assert not inspect.ismodule(found)
            if arguments is not None:
                check_call(found, arguments.split(", ") if arguments else [])
        except (ImportError, AttributeError, TypeError, AssertionError) as error:
            broken.append(f"{line}: {error}")
    assert not broken, "\n".join(broken)


def test_a_star_import_gives_every_released_name_of_its_module():
    names = defaultdict(set)
    for line in LINES:
        module, name = re.match(r"(.+):(\w+)", line).groups()
        names[module].add(name)
    for module, released in names.items():
        imported = {}
        exec(f"from {module} import *", imported)
        assert released - imported.keys() == set(), module


def test_old_arguments_reach_todays_functions():
    values = import_module("orgpipes.topology.values")
    loop = (values.Binding("org.1.fail", "org.1.fail", ""),)
    topology = values.Topology(circuit=loop)
    assert topology.retry_bindings == topology.circuit == loop

    variables = {
        "RABBITMQ_ENDPOINT": "http://127.0.0.1:1",
        "RABBITMQ_USERNAME": "u",
        "RABBITMQ_PASSWORD": "p",
    }
    config = import_module("orgpipes.settings.config").parse("p", {"p:vhost": "old"}, variables)
    management = import_module("orgpipes.broker.management").Management
    assert management(config).vhost == management(config=config).vhost == "old"


def trees(*folders):
    paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
    return {path: ast.parse(path.read_text()) for path in paths}


def test_nothing_in_the_project_imports_an_old_name():
    used = [
        (path.name, node.module, alias.name)
        for path, tree in trees(*SOURCES, "tests", "benchmarks").items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom)
        for alias in node.names
        if {node.module, f"{node.module}.{alias.name}", f"{node.module}:{alias.name}"} & OLD_NAMES.keys()
    ]
    assert used == []


def test_no_class_name_exists_twice():
    working = (tree for path, tree in trees(*SOURCES).items() if path.parent.name != "released")
    classes = (node for tree in working for node in tree.body)
    names = Counter(node.name for node in classes if isinstance(node, ast.ClassDef))
    assert [name for name, times in names.items() if times > 1] == []
