import io
import sys
import warnings
from dataclasses import dataclass
from uuid import uuid4

import pytest

from republisher_job.cli import main
from tests.republisher.world import World


@pytest.fixture
def world(emulator, tmp_path, command):
    world = World(emulator, tmp_path, command)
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
def command(capfd, monkeypatch, tmp_path):
    """Runs `republisher ...` in this process, from an empty folder."""
    monkeypatch.chdir(tmp_path)
    warnings.filterwarnings("ignore", "The return_immediately flag")  # as Python does outside pytest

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
