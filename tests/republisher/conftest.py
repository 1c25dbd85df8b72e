import sys
import tempfile
import warnings
from dataclasses import dataclass
from uuid import uuid4

import pytest
import typer.main

from republisher_job.cli import main
from tests.republisher.world import PATIENT, World, set_timers
from tests.support.site import build_parser_once


@pytest.fixture
def world(emulator, tmp_path, command, monkeypatch):
    set_timers(PATIENT, monkeypatch)  # also for a command that is not run through the world
    world = World(emulator, tmp_path, command, monkeypatch)
    yield world
    world.close()
    assert world.layer.violations == []


@pytest.fixture(scope="session")
def storage():
    """A local Cloud Storage."""
    from tests.republisher.strict_storage import StrictStorage

    server = StrictStorage()
    yield server
    server.close()


@pytest.fixture
def bucket(storage, monkeypatch):
    """An empty bucket, through Google's client. Commands that the test runs find the same server."""
    from google.cloud.storage import Client

    monkeypatch.setenv("STORAGE_EMULATOR_HOST", storage.host)
    storage.reset()
    yield Client(project="test").create_bucket(f"b{uuid4().hex}")
    assert storage.violations == []


@dataclass
class Done:
    code: int
    out: str
    err: str


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs `republisher ...` in this process, from an empty folder.

    It captures only what Python writes: gRPC logs about other tests' servers at any moment.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(typer.main, "get_command", build_parser_once)
    warnings.filterwarnings("ignore", "The return_immediately flag")  # as Python does outside pytest

    def run(*arguments, stdin=b"", environ=None):
        with (
            monkeypatch.context() as patch,
            tempfile.TemporaryFile() as pasted,
            pytest.raises(SystemExit) as ended,
        ):
            pasted.write(stdin)
            pasted.seek(0)
            patch.setattr(sys, "argv", ["republisher", *arguments])
            patch.setattr(sys, "stdin", pasted)
            patch.setattr("signal.signal", lambda *_: None)  # pytest keeps its Ctrl-C
            patch.setattr(sys, "setswitchinterval", lambda _: None)  # or later tests would inherit it
            for name, value in (environ or {}).items():
                patch.setenv(name, value)
            main()
        return Done(ended.value.code, *capsys.readouterr())

    return run
