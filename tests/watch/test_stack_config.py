"""The config that the watcher reads from a stack's files, held to Pulumi's own reading."""

import os
from pathlib import Path

import pytest

from orgpipes.errors import Refusal
from orgpipes.stack.command import Engine
from orgpipes.watch.stack_config import UNKNOWN_CLIENT_SECRET, StackConfig
from tests.support.site import ROOT
from tests.topology.support import SECRET

TYPED_BY_HAND = """\ufeff# With a BOM, CRLF, short keys, quotes, anchors and both kinds of map.
config:
  vhost: "no"
  orgpipes:catchUnrouted: false
  orgpipes:retryLimit: '7'
  rabbitmq:endpoint: https://broker.invalid:15671
  rabbitmq:insecure: true
  rabbitmq:password: 12345
  orgpipes:massRemoval: {maxShare: 0.25}
  orgpipes:retryBackoff:
    - depth: 100
      delaySeconds: 600
  orgpipes:retryPolicy:
    carry: {queue-version: 2, ha-mode: all}
  orgpipes:orgs:
    "7": &slow
      retryDelaySeconds: 90
    8: *slow
    9:
      extraQueues:
        - {name: cus.9.copy, exchanges: [deliver], keys: ["*.petition"], retry: False}
""".replace("\n", "\r\n")
ENCRYPTED = "{secure: 'v1:abc'}"


def watchers(stack="prod"):
    return StackConfig(stack, lambda config: None)


@pytest.fixture
def stack_file(tmp_path, monkeypatch):
    """A project on a machine that has no Pulumi."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path))
    Path("Pulumi.yaml").write_bytes((ROOT / "Pulumi.yaml").read_bytes())
    return Path("Pulumi.prod.yaml")


def test_the_files_give_what_pulumi_gives(project, monkeypatch):
    monkeypatch.chdir(project.dir)
    monkeypatch.setattr(os, "environ", project.env | {"PULUMI_STACK": "dev"})
    declared = Path("Pulumi.yaml").read_text().replace("default: 30", "default: 45")
    Path("Pulumi.yaml").write_text(
        f"stackConfigDir: stacks\n{declared}  rabbitmq:username: {{value: proca}}\n"
    )
    Path("stacks").mkdir()
    salt = next(line for line in Path("Pulumi.dev.yaml").read_text().splitlines() if "salt" in line)
    Path("stacks/Pulumi.dev.yaml").write_text(f"{TYPED_BY_HAND}{salt}\n")
    pulumis = Engine("dev").config()
    assert (pulumis.settings.retry_delay_seconds, pulumis.management.username) == (45, "proca")
    assert (pulumis.settings.vhost, pulumis.settings.orgs[8].retry_delay_seconds) == ("no", 90)

    with monkeypatch.context() as without_pulumi:
        without_pulumi.setitem(os.environ, "PATH", "")
        for name in ("dev", "organization/orgpipes/dev", None):
            assert watchers(name).config == pulumis

    for key, value in {"clientSecret": SECRET, "databaseUrl": "postgres://secret.invalid/proca"}.items():
        project.pulumi("config", "set", "--secret", key, value)
        assert watchers("dev").config.settings.model_dump(by_alias=True)[key].get_secret_value() == value


def test_secrets_that_the_watcher_can_do_without_need_no_pulumi(stack_file, capsys):
    stack_file.write_text(f"""config:
      gcp:credentials: {ENCRYPTED}
      orgpipes:republisher: {{env: {{TOKEN: {ENCRYPTED}}}}}
      orgpipes:clientSecret: {ENCRYPTED}
      orgpipes:orgs: {{7: {{client: true}}}}""")
    settings = watchers().config.settings
    assert settings.orgs[7].client
    assert settings.client_secret.get_secret_value() == UNKNOWN_CLIENT_SECRET
    assert "passwords are not checked" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (f"config: {{amqpUrl: {ENCRYPTED}}}", "orgpipes:amqpUrl is encrypted"),
        (f"config: {{'rabbitmq:password': {ENCRYPTED}}}", "rabbitmq:password is encrypted"),
        (f"config: {{orgs: {{7: {{retryLimit: {ENCRYPTED}}}}}}}", "orgpipes:orgs is encrypted"),
        ("environment: [shared]", "imports an environment"),
        ("config:\n  vhost: no", "line 2 of Pulumi.prod.yaml"),
        ("config:\n  orgs:\n    010: {}", "line 3 of Pulumi.prod.yaml"),
        ("config:\n  vhost: a\n  vhost: b", "line 3 of Pulumi.prod.yaml"),
        ("config:\n  vhost:", "orgpipes:vhost has no value"),
        ("config:\n  rabbitmq:password: 'hunter2", "is not a YAML map"),
        ("", "is not a YAML map"),
        (None, "no readable Pulumi.prod.yaml"),
    ],
)
def test_what_only_pulumi_can_read_is_never_guessed(stack_file, text, reason):
    if text is not None:
        stack_file.write_text(text)
    with pytest.raises(Refusal, match=f"pulumi is not on PATH.*{reason}") as refusal:
        watchers()
    assert "hunter2" not in str(refusal.value)


def test_with_no_pulumi_the_stack_must_be_named(stack_file):
    with pytest.raises(Refusal, match="--stack or PULUMI_STACK"):
        watchers(None)


def test_a_file_that_is_half_written_is_not_read(stack_file, monkeypatch):
    stack_file.write_text("config:\n  vhost: live\n  retryDelaySeconds: 5\n")
    stack = watchers()
    stack_file.write_text("config:\n  vhost: live\n")
    monkeypatch.setattr("time.sleep", lambda _: stack_file.write_text("config:\n  retryDelaySeconds: 7\n"))
    stack.refresh()
    assert stack.config.settings.retry_delay_seconds == 7
