import json
import re
import sys

from orgpipes.audit import log_change
from orgpipes.terminal import say
from orgpipes.watch.task import in_one_format, log


def write_one_of_each():
    with in_one_format():
        log("Two\nlines \x1b[31m", "error")
        say("org.7.fail: read 5 of 9")
        log_change("park", 7, "org.7.fail", 2, reason="delivery limit")


def test_in_a_pipe_every_line_is_json_and_an_audit_line_keeps_its_keys(capsys):
    write_one_of_each()
    lines = [json.loads(line) for line in capsys.readouterr().err.splitlines()]
    assert all(re.fullmatch(r"[\d-]{10}T[\d:]{8}\+00:00", line.pop("time")) for line in lines)
    assert "@" in lines[2].pop("who")
    assert lines == [
        {"level": "error", "message": "Two\nlines \x1b[31m"},
        {"level": "info", "message": "org.7.fail: read 5 of 9"},
        {
            "level": "info",
            "message": "park: org 7, queue org.7.fail, count 2, reason delivery limit",
            "audit": 1,
            "action": "park",
            "org": 7,
            "queue": "org.7.fail",
            "count": 2,
            "reason": "delivery limit",
        },
    ]


def test_on_a_terminal_every_line_is_text(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    write_one_of_each()
    assert re.findall(r"(?m)^[\d-]{10} [\d:]{8} [+-]\d{4} (.*)", capsys.readouterr().err) == [
        r"error   Two\nlines \x1b[31m",
        "info    org.7.fail: read 5 of 9",
        "info    park: org 7, queue org.7.fail, count 2, reason delivery limit",
    ]
