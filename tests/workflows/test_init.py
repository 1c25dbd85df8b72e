"""`orgpipes init`, and the workflows that it writes."""

import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import yaml

from orgpipes.errors import Refusal
from orgpipes.sandbox.programs import install
from orgpipes.templates import scaffold
from orgpipes.templates.scaffold import requirement_for
from tests.support.site import ROOT
from tests.workflows.runner import expand

ORGPIPES = Path(sys.executable).with_name("orgpipes")
WORKFLOWS = ("deploy", "image", "preview", "verify")


def init(folder, *options):
    return subprocess.run([ORGPIPES, "init", folder, *options], capture_output=True, text=True)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("init") / "new" / "project"
    assert init(folder, "--extra-stack", "staging").returncode == 0
    return folder


def workflow(folder, name):
    return yaml.safe_load((folder / f".github/workflows/{name}.yml").read_text())


def test_a_new_project_runs_the_same_program_as_the_checkout(written):
    assert {str(path.relative_to(written)) for path in written.rglob("*") if path.is_file()} == {
        *("Pulumi.yaml", "__main__.py", ".gitignore", ".github/actions/setup/action.yml"),
        *("requirements.txt", "constraints.txt", ".pulumi.version", "alerts.yml", "dashboard.json"),
        *("Dockerfile", ".dockerignore", "compose.yaml"),
        *(f".github/workflows/{name}{stack}.yml" for name in WORKFLOWS for stack in ("", "-staging")),
    }
    for name in ("Pulumi.yaml", "__main__.py"):
        assert (written / name).read_text() == (ROOT / name).read_text()


def test_existing_files_are_kept_and_missing_ones_written(tmp_path):
    (tmp_path / "Pulumi.yaml").write_text("name: mine")
    (tmp_path / "requirements.txt").symlink_to(tmp_path / "elsewhere")
    report = [line.split() for line in init(tmp_path).stdout.splitlines()]
    assert [name for outcome, name in report if outcome == "kept"] == ["Pulumi.yaml", "requirements.txt"]
    assert (tmp_path / "Pulumi.yaml").read_text() == "name: mine"
    assert (tmp_path / "__main__.py").exists() and not (tmp_path / "elsewhere").exists()
    assert sorted(path.stem for path in tmp_path.glob(".github/workflows/*")) == list(WORKFLOWS)


@pytest.mark.parametrize("name", ["", "../prod", "acme/orgpipes/staging", "${{ secrets.X }}", "staging\n"])
def test_an_extra_stack_with_a_bad_name_writes_nothing(tmp_path, name):
    with pytest.raises(Refusal, match="is not a stack's name"):
        scaffold.write(tmp_path, None, [name])
    assert list(tmp_path.iterdir()) == []


def test_a_file_in_place_of_the_folder_is_refused(tmp_path):
    (tmp_path / "file").touch()
    done = init(tmp_path / "file")
    assert (done.returncode, done.stderr) == (
        2,
        f"error: Cannot write {tmp_path}/file: File exists. Name another folder.\n",
    )


@pytest.mark.parametrize(
    ("origin", "expected"),
    [
        ({"url": "file:///o.whl", "archive_info": {}}, "file:///o.whl"),
        ({"url": "file:///src", "dir_info": {"editable": True}}, "file:///src"),
        (
            {
                "url": "ssh://git@example.org/o.git",
                "vcs_info": {"vcs": "git", "requested_revision": "main", "commit_id": "abc123"},
                "subdirectory": "tool",
            },
            "git+ssh://git@example.org/o.git@abc123#subdirectory=tool",
        ),
    ],
)
def test_the_requirement_names_the_installed_source(origin, expected):
    assert requirement_for(origin) == f"orgpipes @ {expected}"


def test_the_engine_and_every_dependency_are_pinned_to_the_installed_versions(written):
    assert (written / "requirements.txt").read_text().splitlines()[1:] == ["--constraint constraints.txt"]
    pins = dict(re.findall(r"^(.+)==(.+)$", (written / "constraints.txt").read_text(), re.MULTILINE))
    assert pins == {name: version(name) for name in pins}
    # Direct, indirect, and through an extra.
    assert {"pulumi-gcp", "pulumi-rabbitmq", "semver", "psycopg-binary"} <= pins.keys()
    assert not {"orgpipes", "pytest", "ruff"} & pins.keys()
    assert (written / ".pulumi.version").read_text() == f"{pins['pulumi']}\n"


def test_the_workflows_and_the_image_use_one_python(written):
    (image,) = re.findall(r"FROM python:([\d.]+)", (ROOT / "republisher_job/Dockerfile").read_text())
    assert re.findall(r"FROM python:([\d.]+)", (written / "Dockerfile").read_text()) == [image, image]
    setup = yaml.safe_load((written / ".github/actions/setup/action.yml").read_text())
    assert setup["runs"]["steps"][0]["with"] == {"python-version": image}
    assert workflow(ROOT, "test")["jobs"]["quick"]["strategy"]["matrix"] == {"python": ["3.11", image]}


@pytest.mark.slow
def test_zizmor_finds_nothing(written):
    command = [install("zizmor") / "bin/zizmor", "--offline", written / ".github", ROOT / ".github"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_actionlint_and_shellcheck_accept_every_workflow(written):
    programs = install("actionlint", "shellcheck") / "bin"
    (written / ".git").mkdir(exist_ok=True)  # how actionlint finds the project, and so its local action
    for project in (written, ROOT):
        files = sorted(project.glob(".github/workflows/*.yml"))
        command = [programs / "actionlint", "-shellcheck", programs / "shellcheck"]
        # GitHub's own workflow schema has this key; actionlint 1.7.12 does not know it yet.
        command += ["-ignore", 'unexpected key "queue" for "concurrency"', *files]
        done = subprocess.run(command, cwd=project, capture_output=True, text=True)
        assert (done.returncode, done.stdout + done.stderr) == (0, "")


def test_only_the_deploy_gets_write_credentials_and_only_the_image_may_commit(written):
    found = {}
    for name in ("preview", "verify", "deploy", "image"):
        assert workflow(written, name)["permissions"] == {}
        job = workflow(written, name)["jobs"][name]
        found[name] = job["environment"], job["permissions"]
    read = {"contents": "read", "id-token": "write"}
    assert found == {
        "preview": ("orgpipes-read", read),
        "verify": ("orgpipes-read", read),
        "deploy": ("orgpipes-deploy", read),
        "image": ("orgpipes-image", {"contents": "write", "id-token": "write"}),
    }


def test_an_extra_stack_shares_no_environment_queue_event_or_branch(written):
    for name in WORKFLOWS:
        staging = workflow(written, f"{name}-staging")
        job, main_job = staging["jobs"][name], workflow(written, name)["jobs"][name]
        assert staging["name"] == f"{name.title()} (staging)"
        assert (job["env"]["STACK"], job["environment"]) == ("staging", f"{main_job['environment']}-staging")
        for scope in (staging, job):
            assert "concurrency" not in scope or "${{ github.workflow }}" in scope["concurrency"]["group"]
    triggers = workflow(written, "deploy-staging")[True]  # YAML reads the key `on` as true
    assert triggers["repository_dispatch"] == {"types": ["orgs-changed-staging"]}
    script = workflow(written, "image-staging")["jobs"]["image"]["steps"][-1]["run"]
    assert re.findall(r"republisher-[\w-]+", script) == ["republisher-image-staging"] * 2


def test_runs_that_follow_the_database_cannot_fill_the_queue_in_which_a_merge_waits(written):
    """GitHub lets one run of a group start. One more may wait, or 100 with `queue: max`."""
    deploy = workflow(written, "deploy")

    def groups(event, inputs=()):
        """Those of two such runs."""
        context = {"github.workflow": "Deploy", "github.event_name": event}
        context |= {f"inputs.{name}": "1" for name in inputs}
        return {expand(deploy["concurrency"]["group"], context | {"github.run_id": id}) for id in (7, 8)}

    for event in ("schedule", "repository_dispatch", "workflow_dispatch"):
        assert groups(event) == {"Deploy following the database"}
    assert groups("push") == {"Deploy 7", "Deploy 8"}
    for name in deploy[True]["workflow_dispatch"]["inputs"]:
        assert groups("workflow_dispatch", [name]) == {"Deploy 7", "Deploy 8"}
    assert deploy["concurrency"]["cancel-in-progress"] is False and "queue" not in deploy["concurrency"]
    in_turn = {"group": "${{ github.workflow }}", "cancel-in-progress": False, "queue": "max"}
    assert deploy["jobs"]["deploy"]["concurrency"] == in_turn


def test_the_manual_names_every_variable_and_secret_of_the_workflows(written):
    text = "".join(path.read_text() for path in written.glob(".github/workflows/*.yml"))
    manual = (ROOT / "docs/ci.md").read_text()
    assert {
        name for name in re.findall(r"(?:vars|secrets)\.(\w+)", text) if f"`{name}`" not in manual
    } == set()
    inputs = workflow(written, "deploy")[True]["workflow_dispatch"]["inputs"]
    assert re.findall(r"^\| `-f ([\w-]+)=", manual, re.MULTILINE) == list(inputs)
