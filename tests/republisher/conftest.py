import io
import sys
from dataclasses import dataclass

import pytest

from republisher_job.cli import main
from tests.republisher.world import World


@pytest.fixture
def world(emulator, tmp_path):
    world = World(emulator, tmp_path)
    yield world
    world.close()
    assert world.layer.violations == []


@dataclass
class Done:
    code: int
    out: str
    err: str


@pytest.fixture
def command(capfd, monkeypatch, tmp_path):
    """Runs `republisher ...` in this process, from an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, stdin=b"", environ=None):
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as ended:
            patch.setattr(sys, "argv", ["republisher", *arguments])
            patch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin))))
            patch.setattr("signal.signal", lambda *_: None)  # pytest keeps its Ctrl-C
            for name, value in (environ or {}).items():
                patch.setenv(name, value)
            main()
        return Done(ended.value.code, *capfd.readouterr())

    return run
