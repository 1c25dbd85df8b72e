import io
import subprocess
import sys
from contextlib import redirect_stdout

import pytest

from orgpipes import terminal
from orgpipes.checks.finding import Finding
from orgpipes.report.doctor import Diagnosis
from orgpipes.report.findings import as_text
from orgpipes.terminal import Cell

HEADINGS = "Name", "Queued"
ROWS = [["[red]a:smile:\x1b[2J", 1200], [Cell("b", "error"), None]]
FINDINGS = [Finding("backlog-unread", "cus.1.[bold]\n", "holds 2.", "Read it.", 1)]


class Screen(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def usual_terminal(monkeypatch):
    for name in ("NO_COLOR", "FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "40")


def shown_on(stdout):
    with redirect_stdout(stdout):
        doctor = Diagnosis("FAIL", "state", "Gone.").as_text()
        return terminal.table(HEADINGS, ROWS).splitlines(), as_text(FINDINGS), doctor


@pytest.mark.parametrize(
    ("stdout", "variables"), [(io.StringIO, {}), (Screen, {"NO_COLOR": "1"}), (Screen, {"TERM": "dumb"})]
)
def test_a_pipe_and_no_color_get_plain_text(monkeypatch, stdout, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    assert shown_on(stdout()) == (
        ["Name                  Queued", r"[red]a:smile:\x1b[2J   1,200", "b                          ?"],
        "warning: [backlog-unread] cus.1.[bold]\\n holds 2. Read it.\nFindings: warning 1.",
        "FAIL  state          Gone.",
    )


def test_a_terminal_gets_colour_for_severity_and_names_stay_text():
    table, findings, doctor = shown_on(Screen())

    assert table[2] == r"[red]a:smile:\x1b[2J  1,200"
    assert table[3].startswith("\x1b[31mb ")
    assert findings.startswith("\x1b[33mwarning\x1b[0m: [backlog-unread] cus.1.[bold]\\n holds")
    assert doctor == "\x1b[1;31mFAIL\x1b[0m  state          Gone."


def test_a_narrow_terminal_wraps_names_and_cuts_nothing():
    with redirect_stdout(Screen()):
        rows = terminal.table(HEADINGS, [["x" * 100, 1_234_567]]).splitlines()[2:]

    assert max(map(len, rows)) == 40
    assert "".join(rows).count("x") == 100
    assert rows[0].endswith(" 1,234,567")


def test_a_terminal_wraps_between_words_where_that_keeps_every_name_whole():
    with redirect_stdout(Screen()):
        rows = terminal.table(["To", "Why"], [["org.2.confirm.supporter", "email backend and a flag"]])

    assert rows.splitlines()[2:] == ["org.2.confirm.supporter email backend", f"{'':24}and a flag"]


def test_help_and_a_piped_table_import_nothing_heavy():
    program = """
import sys
from orgpipes import terminal
from orgpipes.cli.app import app
terminal.table(["a"], [[terminal.coloured("b", "error")]])
app(["status", "-h"], standalone_mode=False)
print("imported:", *sorted({"rich", "httpx", "psycopg", "pulumi"} & sys.modules.keys()))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).endswith("imported:\n")
