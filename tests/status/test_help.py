import os
import re
import subprocess
import sys
from pathlib import Path

import typer.main
from typer.testing import CliRunner

from orgpipes.cli.app import app


def every_command(command, words=()):
    yield words
    for name, below in getattr(command, "commands", {}).items():
        yield from every_command(below, (*words, name))


def test_every_command_answers_h_with_no_python_type_and_no_cut_summary():
    commands = list(every_command(typer.main.get_command(app)))
    assert {(), ("status",), ("retries", "save"), ("sandbox", "up")} <= set(commands)

    for words in commands:
        result = CliRunner().invoke(app, [*words, "-h"])
        assert (result.exit_code, result.stdout[:6]) == (0, "Usage:"), words
        choices_aside = re.sub(r"<\w+(\|\w+)+>", "", result.stdout)
        assert re.findall(r"<[^<>=\n]+>|\w\.\.\.$", choices_aside, re.MULTILINE) == [], words


def test_bash_completes_commands_options_and_choices():
    script = """
        eval "$(orgpipes --show-completion)"
        function=$(complete -p orgpipes | grep -o '_orgpipes[a-z_]*')
        tab() { COMP_WORDS=(orgpipes "$@"); COMP_CWORD=$#; $function orgpipes; echo "${COMPREPLY[*]}"; }
        tab sta; tab retries release --ap; tab status --format j
    """
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    done = subprocess.run(["bash", "-c", script], env={"PATH": path}, capture_output=True, text=True)

    assert done.stdout.splitlines() == ["status", "--apply", "json"], done.stderr
