"""`orgpipes doctor`, against the real engine, Postgres and RabbitMQ."""

import os
import re
import shlex
from unittest import mock

import pytest
import typer
from typer.testing import CliRunner

from orgpipes.cli.reports import doctor as command
from orgpipes.errors import Refusal
from orgpipes.report.doctor import Diagnosis, check_engine, check_pins, check_servers
from orgpipes.stack.command import Engine
from tests.support.proca import declare
from tests.topology.support import counted, publish

app = typer.Typer()
app.command()(command)


@pytest.fixture
def doctor(monkeypatch):
    """Run the command in this process. Return its exit code and each subject's status and text."""

    def run(project, *arguments, **variables):
        monkeypatch.chdir(project.dir)
        with mock.patch.dict(os.environ, project.env | variables, clear=True):
            done = CliRunner().invoke(app, ["--stack", "dev", *arguments], catch_exceptions=False)
        lines = re.sub(r"\n +", " ", done.stdout).splitlines()
        return done.exit_code, {line[6:21].strip(): (line[:5].strip(), line[21:]) for line in lines}

    return run


def failures(report):
    return {subject: text for subject, (status, text) in report.items() if status == "FAIL"}


def broker_user(site, tags, may=None):
    name = f"{site.vhost}-user"
    site.api.put(f"users/{name}", json={"password": "s3cret", "tags": tags}).raise_for_status()
    if may is not None:
        permissions = dict.fromkeys(("configure", "write", "read"), may)
        site.api.put(f"permissions/{site.vhost}/{name}", json=permissions).raise_for_status()
    return {"RABBITMQ_USERNAME": name, "RABBITMQ_PASSWORD": "s3cret"}


def files(folder):
    kept = [*folder.glob("Pulumi.*"), *folder.glob(".sandbox/stacks/**/*")]
    return {path: path.read_bytes() for path in kept if path.is_file()}


def test_a_sound_site_passes_and_is_left_as_it_was(site, doctor):
    site.add_org(1)
    site.configure(republisher={"project": "my-project", "region": "europe-west1"})
    (site.dir / "constraints.txt").write_text("httpx==0.1\n")
    before = files(site.dir)

    code, report = doctor(site)

    passed = ("pins", "engine", "state", "secrets", "config", "plugins", "database", "broker user", "vhost")
    assert {subject: status for subject, (status, _) in report.items()} == {
        **dict.fromkeys((*passed, "broker", "AMQP"), "ok"),
        "Google Cloud": "skip",  # in the sandbox, Google is never asked
    }
    assert (code, files(site.dir)) == (0, before)
    assert site.api.get(f"queues/{site.vhost}").json() == []


def test_faults_show_in_one_run_and_their_fixes_work(site, doctor):
    site.add_org(1)
    role = f"{site.database}_role"
    site.sql(f"CREATE ROLE {role} LOGIN PASSWORD 's3cret'")
    logins = broker_user(site, "management", may="")
    logins["DATABASE_URL"] = re.sub("//[^@]*", f"//{role}:s3cret", site.env["DATABASE_URL"])
    user = logins["RABBITMQ_USERNAME"]
    rival = {"pattern": ".*", "priority": 99, "apply-to": "queues", "definition": {"max-length": 5}}
    site.api.put(f"policies/{site.vhost}/rival", json=rival).raise_for_status()

    code, report = doctor(site, **logins)
    assert code == 1 and "s3cret" not in str(report)
    assert failures(report).keys() >= {"database", "broker user"}
    assert report["broker user"][1].endswith(f"rabbitmqctl set_user_tags {user} management policymaker")

    grants = report["database"][1].partition("The role needs: ")[2]
    site.sql(grants.replace("inserted_at, ", ""))
    broker_user(site, "management,policymaker", may=".*")
    code, report = doctor(site, **logins)
    assert (code, list(failures(report))) == (1, ["broker"])
    assert "policy rival" in report["broker"][1]
    assert report["database"][0] == "note"
    assert report["database"][1].endswith("GRANT SELECT (inserted_at) ON orgs TO orgpipes;")


def test_the_amqp_url_is_tried_as_the_commands_use_it_and_is_needed_for_old_rejections(site):
    site.add_org(1)

    def amqp(url):
        config = site.config({"AMQP_URL": url})
        (line,) = (line for line in check_servers(config, None, read_only=False) if line.subject == "AMQP")
        return line.status, line.text

    url = site.env["AMQP_URL"]
    assert amqp(f"{url}?frameMax=8192&auth_mechanism=plain") == ("ok", "The login works.")
    assert amqp(f"{url}?colour=red")[0] == "FAIL"
    assert amqp(None)[0] == "note"

    channel = site.channel()
    declare(channel, 1)
    publish(channel, "org.1.fail", "old")
    counted(site, "org.1.fail", 1)
    status, text = amqp(None)
    assert (status, "Set AMQP_URL" in text, text.endswith("block: org.1.fail.")) == ("FAIL", True, True)


def test_the_rights_that_a_deploy_needs_are_not_asked_of_a_reader(site, doctor):
    site.add_org(1)
    reader = broker_user(site, "monitoring", may="")
    assert doctor(site, "--read-only", **reader)[0] == 0

    site.configure(manageVhost=True)
    assert "lacks the tag administrator" in failures(doctor(site, **reader)[1])["broker user"]

    broker_user(site, "administrator")
    fix = failures(doctor(site, **reader)[1])["vhost"].partition("Run: ")[2]
    user = reader["RABBITMQ_USERNAME"]
    assert shlex.split(fix) == ["rabbitmqctl", "set_permissions", "-p", site.vhost, user, ".*", ".*", ".*"]


def test_a_missing_vhost_an_empty_database_and_a_missing_plugin(site, doctor, tmp_path):
    site.configure(vhost="absent", republisher={"project": "my-project", "region": "europe-west1"})
    code, report = doctor(site, PULUMI_HOME=str(tmp_path))
    assert (code, list(failures(report))) == (1, ["plugins", "database", "vhost", "AMQP"])
    assert "pulumi plugin install resource gcp 10." in report["plugins"][1]
    assert "pulumi config set manageVhost true" in report["vhost"][1]


@pytest.mark.parametrize(
    ("variables", "config", "subject", "fix"),
    [
        ({"PATH": "/nonexistent"}, {}, "engine", "Install it"),
        ({"PULUMI_BACKEND_URL": "file:///nonexistent"}, {}, "state", "PULUMI_BACKEND_URL"),
        ({"PULUMI_CONFIG_PASSPHRASE": "wrong"}, {}, "secrets", "incorrect passphrase"),
        ({}, {"vhots": "x"}, "config", "'vhost'"),
    ],
)
def test_without_the_config_the_logins_are_still_tried(
    project, servers, doctor, variables, config, subject, fix
):
    project.configure(config)
    logins = servers.env("absent", "proca") | {"RABBITMQ_PASSWORD": "wrong"}
    code, report = doctor(project, **logins, **variables)
    assert (code, list(failures(report))) == (1, [subject, "database", "broker user"])
    assert fix in report[subject][1]


def test_outside_a_project_it_cannot_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Refusal, match="orgpipes init DIR"):
        command()


@pytest.mark.parametrize(
    ("constraints", "status"),
    [(None, "note"), (b"\xef\xbb\xbfpulumi_gcp==1.0\r\n", "FAIL"), (b"# pulumi-gcp==1.0\n", "ok")],
)
def test_a_provider_must_have_its_pinned_version(tmp_path, monkeypatch, constraints, status):
    monkeypatch.chdir(tmp_path)
    if constraints:
        (tmp_path / "constraints.txt").write_bytes(constraints)
    assert check_pins().status == status


@pytest.mark.parametrize(("found", "status"), [("3.99.0", "FAIL"), ("3.125.0", "note"), ("3.260.0", "ok")])
def test_the_engine_is_compared_with_the_oldest_and_the_pinned_one(tmp_path, monkeypatch, found, status):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "Pulumi.yaml").write_text("name: p")
    (tmp_path / ".pulumi.version").write_text("3.260.0\n")
    (tmp_path / "pulumi").write_text(f"#!/bin/sh\necho v{found}")
    (tmp_path / "pulumi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert check_engine(Engine()).status == status


def test_a_servers_text_cannot_pass_for_a_line_of_the_report():
    text = Diagnosis("FAIL", "vhost", "a\x1b[2J\nok").as_text()
    assert text == f"FAIL  vhost          a\\x1b[2J\n{' ' * 21}ok"
