"""The workflows' own steps, against the sandbox. The runs of a test share a stack, as each takes seconds."""

import os
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest
import yaml

from orgpipes.sandbox.processes import end
from orgpipes.templates.scaffold import TEMPLATES
from tests.support.site import eventually
from tests.workflows.runner import Job

FAILING_DOCTOR = '[ "$1" != doctor ] && echo "$*"'


def routed(site):
    return {int(queue.split(".")[1]) for _, queue in site.routes() if queue.startswith("cus.")}


def delay(site):
    return site.api.get(f"policies/{site.vhost}/orgpipes-retry").json()["definition"]["message-ttl"]


def digest(job):
    return re.search(r"Plan digest: \W*([0-9a-f]+)", job.summary)[1]


def commit(folder, days_ago=0):
    """Make a repository with one empty commit."""
    env = os.environ | {"GIT_COMMITTER_DATE": f"{int(time.time()) - days_ago * 86400} +0000"}
    git = ["git", "-c", "user.name=u", "-c", "user.email=u@example.org"]
    subprocess.run([*git, "init", "-qb", "main", folder], check=True)
    subprocess.run([*git, "commit", "-q", "--allow-empty", "-m", "Start"], cwd=folder, env=env, check=True)


def test_only_what_was_reviewed_or_what_the_database_asks_for_is_deployed(repository, site):
    repository.connect(site)
    site.add_org(1, custom_action_deliver=True)
    repository.commit({"vhost": site.vhost, "massRemoval": {"maxOrgs": 0}})
    merge = repository.run("deploy", "push")
    assert (merge.outcomes["Doctor"], routed(site)) == (0, {1})

    quiet = repository.run("deploy", "schedule", doctor=False)
    assert "Nothing to change" in quiet.summary and "Pulumi run" not in quiet.log

    # A pull request is previewed with logins that cannot write to the bucket or the broker.
    repository.commit({"retryDelaySeconds": 45}, branch="slower")
    preview = repository.run("preview", "pull_request", branch="slower")
    assert r"retryDelaySeconds: 30 -\> 45" in preview.summary and delay(site) == 30_000

    # It is merged, but its own run never happens. A flag is turned off meanwhile.
    repository.git("branch", "-f", "main", "slower")
    site.set_org(1, custom_action_deliver=False)
    refused = repository.run("deploy", "repository_dispatch", fails=True)
    assert "mass-removal" in refused.summary

    by_hand = partial(repository.run, "deploy", "workflow_dispatch", doctor=False)
    assert "unreviewed" in by_hand({"allow-removal": "1"}, fails=True).log
    assert "moved on" in by_hand({"allow-removal": "1", "expect": digest(preview)}, fails=True).log
    assert (routed(site), delay(site)) == ({1}, 30_000)

    by_hand({"allow-removal": "1", "expect": digest(refused)})
    assert (routed(site), delay(site)) == (set(), 45_000)
    assert repository.run("verify", "schedule").outcomes["Doctor"] == 0


def test_a_killed_runs_lock_gets_its_way_out_and_two_runs_take_turns(repository, site):
    repository.connect(site)
    site.add_org(1, custom_action_deliver=True)
    repository.commit({"vhost": site.vhost})

    def locks():
        return list(repository.bucket.glob(".pulumi/locks/**/*.json"))

    with ThreadPoolExecutor() as pool:
        killed = repository.job("deploy", "push", doctor=False)
        running = pool.submit(killed.run, repository.workflow("deploy"))
        eventually(lambda: running.done() or any(lock.stat().st_size for lock in locks()), timeout=300)
        assert not running.done(), killed.log
        end(psutil.Process(killed.process.pid))
    assert locks() and "Recorded" not in running.result().log

    (step,) = [
        s for s in repository.workflow("deploy")["jobs"]["deploy"]["steps"] if s.get("name") == "Deploy"
    ]
    killed.log = ""
    assert killed.shell(step | {"run": 'orgpipes deploy --wait 0 --stack "$STACK"'}) == 2
    assert "pulumi cancel" in killed.log

    repository.run("deploy", "workflow_dispatch", {"unlock": True, "expect": digest(killed)}, doctor=False)
    assert (locks(), routed(site)) == ([], {1})

    # GitHub queues its own runs, but not one from an operator's machine.
    site.add_org(2, custom_action_deliver=True)
    with ThreadPoolExecutor() as pool:
        list(pool.map(partial(repository.run, "deploy", doctor=False), ["schedule", "repository_dispatch"]))
    assert (locks(), routed(site)) == ([], {1, 2})
    assert repository.pulumi("stack", "output", "org.2", "--stack", "prod")


def run_with_script(folder, name, script, event, inputs=()):
    """Run a workflow's conditions and variables alone, with a script in place of orgpipes."""
    workflow = yaml.safe_load((TEMPLATES / f"github/workflows/{name}.yml").read_text())
    del workflow["jobs"][name]["steps"][1]  # the installation
    (folder / "orgpipes").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "orgpipes").chmod(0o755)
    commit(folder / "origin")
    context = {"vars.ORGPIPES_STACK": "prod", "github.event_name": event}
    context |= {f"inputs.{name}": value for name, value in dict(inputs).items()}
    return Job(folder / "origin", "main", context, {"PATH": f"{folder}:/usr/bin:/bin"}, {}, None).run(
        workflow
    )


@pytest.mark.parametrize(
    ("event", "inputs", "call"),
    [
        ("push", {}, None),
        ("schedule", {}, "deploy --format markdown --stack prod --expect  --unreviewed"),
        ("workflow_dispatch", {"expect": "c0ffee"}, None),
    ],
)
def test_a_doctors_fault_stops_only_a_reviewed_deploy(tmp_path, event, inputs, call):
    job = run_with_script(tmp_path, "deploy", FAILING_DOCTOR, event, inputs)
    assert (job.failed, job.summary.strip() or None) == (call is None, call)


def test_a_doctors_fault_fails_a_preview_but_the_reviewer_still_gets_the_plan(tmp_path):
    job = run_with_script(tmp_path, "preview", FAILING_DOCTOR, "pull_request")
    assert (job.failed, job.summary) == (True, "deploy --preview --format markdown --stack prod\n")


def test_the_doctor_and_the_deploy_get_every_override_as_typed(tmp_path):
    inputs = {"allow-removal": "40", "allow-new-owner": "7,$(9)", "allow-new-stack": "prod"}
    script = 'echo "$1 $ORGPIPES_ALLOW_REMOVAL $ORGPIPES_ALLOW_NEW_OWNER $ORGPIPES_ALLOW_NEW_STACK"'
    job = run_with_script(tmp_path, "deploy", script, "workflow_dispatch", inputs)
    assert job.log.splitlines() == ["doctor 40 7,$(9) prod", "deploy 40 7,$(9) prod"]


def test_the_images_digest_goes_to_a_branch_for_review(repository):
    """Only the workflow's own logic runs: docker, gcloud and gh are scripts here."""
    images = "europe-west1-docker.pkg.dev/my-project/republisher"
    program = f"import pulumi; pulumi.export('republisher', {{'imageRepository': '{images}'}})"
    (repository.dir / "__main__.py").write_text(program)
    repository.commit({})
    repository.pulumi("up", "--yes", "--skip-preview")
    docker = """test -f "$3/Dockerfile" && echo '{"containerimage.digest": "sha256:1"}' > "${@: -1}" """
    for name, script in {"docker": docker, "gcloud": "true", "gh": "true"}.items():
        (repository.dir.parent / "bin" / name).write_text(f"#!/bin/bash\n{script}\n")
        (repository.dir.parent / "bin" / name).chmod(0o755)

    job = repository.run("image", "workflow_dispatch")

    assert "us/pipes/compare/republisher-image" in job.summary
    assert repository.git("diff", "--name-only", "main", "republisher-image") == "Pulumi.prod.yaml\n"
    config = yaml.safe_load(repository.git("show", "republisher-image:Pulumi.prod.yaml"))["config"]
    assert config == {"orgpipes:republisher": {"image": f"{images}/job@sha256:1"}}


@pytest.mark.parametrize(("days", "code"), [(49, 0), (50, 1)])
def test_verify_fails_ten_days_before_github_turns_the_schedules_off(tmp_path, days, code):
    workflow = yaml.safe_load((TEMPLATES / "github/workflows/verify.yml").read_text())
    commit(tmp_path, days_ago=days)
    script = workflow["jobs"]["verify"]["steps"][-1]["run"]
    done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, "::error::No commit for 50 days" in done.stdout) == (code, bool(code))
