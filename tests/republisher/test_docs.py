"""The pages' examples run, and their tables match the code."""

import json
import re
import shlex
from pathlib import Path

import typer.main

from republisher_job.cli import app
from republisher_job.settings import JobSettings, variable
from tests.republisher.world import OUTCOMES, results

DOCS = Path(__file__).parents[2] / "docs"
REFERENCE = (DOCS / "republisher.md").read_text()


def follow(page, command, environ):
    """Runs each `$` line of the console blocks, and returns how many were `republisher` commands."""
    blocks = "".join(re.findall(r"```console\n(.*?)```", page, re.DOTALL))
    ran = 0
    for line, shown in re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", blocks, re.MULTILINE):
        match shlex.split(line):
            case ["cat", name]:
                Path(name).write_text(shown)
            case ["export", pair]:
                environ.update([pair.split("=")])
            case [_, *arguments]:
                done = command(*arguments, environ=environ)
                if arguments[0] == "run":
                    lines = [json.loads(line) for line in done.out.splitlines()]
                    assert [
                        line["message"] for line in lines if line["event"] != "input"
                    ] == shown.splitlines()
                else:
                    assert done.out + done.err == shown
                ran += 1
    return ran


def rows(header):
    table = REFERENCE[REFERENCE.index(header) :].split("\n\n")[0].splitlines()[2:]
    return [[cell.strip(" `") for cell in row.split("|")[1:-1]] for row in table]


def test_the_examples_of_the_reference_give_what_they_show(command):
    assert follow(REFERENCE, command, {}) == 5


def test_the_operators_page_replays_its_message(world, command):
    world.put(results([1, 2], [2], campaignId=7), attributes={"mode": "tx"})
    assert follow((DOCS / "replay.md").read_text(), command, world.environ(ledger="ledger")) == 2
    assert world.contacts() == [1]


def test_the_table_has_every_variable_and_flag_with_its_default():
    commands = typer.main.get_command(app).commands.values()
    flags = {param.name: param.opts[0] for each in commands for param in each.params if param.name != "files"}
    defaults = JobSettings().to_env()
    expected = [
        [variable(f), flags.pop(f, ""), defaults.get(variable(f), "")] for f in JobSettings.model_fields
    ]
    assert [row[:3] for row in rows("| Variable |")] == expected + [["", flag, ""] for flag in flags.values()]


def test_the_table_has_every_outcome():
    assert [row[0] for row in rows("| Outcome |")] == OUTCOMES
