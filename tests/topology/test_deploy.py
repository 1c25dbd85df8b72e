import os
import random
import re
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support import proca
from tests.support.site import eventually
from tests.topology.support import drain, findings, monitor, publish, text, wrap_pulumi

ORGPIPES = Path(sys.executable).with_name("orgpipes")
FLAGS = ("supporter_confirm", "custom_action_confirm", "custom_action_deliver", "custom_event_deliver")


def stored(site):
    """The state, without its times and its order."""
    keys = ("id", "inputs", "outputs", "parent", "provider", "protect", "retainOnDelete", "ignoreChanges")
    return {
        resource["urn"]: ([resource.get(key) for key in keys], sorted(resource.get("dependencies", [])))
        for resource in site.state()
    }


def sql_command(query):
    code = "import sys, psycopg; psycopg.connect(sys.argv[1], autocommit=True).execute(sys.argv[2])"
    return f'python -c "{code}" "$DATABASE_URL" "{query}"'


@pytest.mark.parametrize("seed", [1, 2])
def test_random_changes_leave_what_a_full_up_leaves(site, seed):
    if seed == 2:  # a state that only `stack export` can read, as on a bucket or Pulumi Cloud
        site.env["PULUMI_DIY_BACKEND_GZIP"] = "true"
    chance, orgs = random.Random(seed), [1, 11, 12]
    for org in orgs:
        site.add_org(org, custom_action_deliver=True)
    site.orgpipes("deploy")
    for step in range(3 - seed):
        one, other, third = chance.sample(orgs, 3)
        site.set_org(
            one, email=chance.choice([None, "ses"]), **{flag: chance.random() < 0.5 for flag in FLAGS}
        )
        site.set_org(other, **chance.choice([{"name": f"new-{step}"}, {"push": "sqs"}, {"event": "webhook"}]))
        site.configure(orgs={str(other): {"retryDelaySeconds": chance.choice([30, 60, 90])}})
        if chance.random() < 0.7:
            site.sql("DELETE FROM orgs WHERE id = %s", [third])
            orgs[orgs.index(third)] = 20 + step
            site.add_org(20 + step, push="webhook")
        site.orgpipes("deploy")
        state, bindings = stored(site), site.bindings()
        site.up("--expect-no-changes")
        assert (stored(site), site.bindings()) == (state, bindings)
        assert {code for code, _ in findings(site)} <= {"retired-queue", "unrouted-confirm"}


def test_a_preview_changes_nothing_and_ties_the_deploy_to_what_was_reviewed(site):
    site.add_org(1, "a|b", custom_action_deliver=True)
    site.add_org(2)
    site.orgpipes("deploy")
    site.set_org(1, custom_action_deliver=False, push="sqs")

    summary = site.orgpipes("deploy", "--preview", "--format", "markdown", env=monitor(site)).stdout

    assert r"| org 1 (a\|b) | org.1.deliver -\> wrk.1.sqs | org.1.deliver -\> cus.1.deliver | " in summary
    assert "Pulumi will run for the shared objects and 1 org." in summary
    (digest,) = re.findall(r"Plan digest: (\w+)", summary)
    assert "Copy all of it" in site.orgpipes("deploy", "--expect", digest[:8], check=False).stderr
    site.set_org(2, push="sqs")
    moved_on = site.orgpipes("deploy", "--expect", digest, check=False)
    assert (moved_on.returncode, "has moved on" in moved_on.stderr) == (1, True)
    assert "has moved on" in text(site.up(check=False, env={"ORGPIPES_EXPECT": digest}))
    assert site.routes() == {("org.1.deliver", "cus.1.deliver")}

    site.set_org(2, push=None)
    site.configure(retryDelaySeconds=5)
    unreviewed = site.orgpipes("deploy", "--unreviewed", check=False)
    assert (unreviewed.returncode, "the topology's config has changed" in unreviewed.stderr) == (1, True)
    assert site.routes() == {("org.1.deliver", "cus.1.deliver")}

    site.configure(retryDelaySeconds=None)
    site.orgpipes("deploy", "--expect", digest)
    assert site.routes() == {("org.1.deliver", "wrk.1.sqs")}
    assert "Pulumi run" not in site.orgpipes("deploy", "--unreviewed", env=wrap_pulumi(site, "false")).stderr


def test_routes_that_only_proca_knew_are_unbound_unless_wanted_by_then(site):
    for org in (1, 2, 3):
        site.add_org(org, custom_action_deliver=org == 3)
    site.orgpipes("deploy")
    channel = site.channel()
    for org in (1, 2, 9):
        proca.declare(channel, org, proca.DELIVER)
    channel.queue_bind("cus.1.deliver", "org.1.confirm.action", "#")
    publish(channel, "org.1.deliver", "kept")
    site.set_org(3, custom_action_deliver=False)
    flags_on = sql_command("UPDATE orgs SET custom_action_deliver = true WHERE id > 1")

    site.orgpipes("deploy", env=wrap_pulumi(site, flags_on) | {"ORGPIPES_ALLOW_REMOVAL": "4"})

    assert site.routes() == {
        ("org.1.confirm.action", "cus.1.deliver"),
        ("org.2.deliver", "cus.2.deliver"),
        ("org.3.deliver", "cus.3.deliver"),
    }
    assert ("org.9.event", "system.deliver", "system.*") not in site.bindings()
    assert drain(channel, "cus.1.deliver") == [b"kept"]


def test_a_flag_that_comes_back_before_the_unbind_loses_nothing_and_both_deploys_know(site):
    site.add_org(1, custom_action_deliver=True)
    first = site.orgpipes("deploy").stderr
    assert re.search(r"(?s)Routes are live after [\d.]+ s\..*Recorded after [\d.]+ s\.", first)
    site.set_org(1, custom_action_deliver=False)
    flag_on = sql_command("UPDATE orgs SET custom_action_deliver = true")
    env = wrap_pulumi(site, f"{flag_on} && orgpipes deploy --preview > second.txt")
    channel, sent = site.channel(), 0

    with ThreadPoolExecutor() as pool:
        deploy = pool.submit(site.orgpipes, "deploy", env=env)
        while not wait([deploy], 0.02).done:
            publish(channel, "org.1.deliver", "signature")
            sent += 1

    assert "A flag came back on during this run" in deploy.result().stderr
    assert "Pulumi will run" in (site.dir / "second.txt").read_text(), "it must meet the first one's lock"
    assert site.depth("cus.1.deliver") == sent
    assert "Nothing to change." in site.orgpipes("deploy").stdout


def test_a_full_vhost_and_a_refused_queue_cost_no_other_org_its_routes(site):
    for org in range(1, 9):
        site.add_org(org, custom_action_deliver=True)
    site.api.put(f"vhost-limits/{site.vhost}/max-queues", json={"value": 10}).raise_for_status()
    user, rights = f"most-{site.vhost}", {"configure": r"^(?!cus\.2\.)", "write": ".*", "read": ".*"}
    site.api.put(f"users/{user}", json={"password": "p", "tags": "policymaker"}).raise_for_status()
    site.api.put(f"permissions/{site.vhost}/{user}", json=rights).raise_for_status()
    env = {"RABBITMQ_USERNAME": user, "RABBITMQ_PASSWORD": "p"}

    preview = site.orgpipes("deploy", "--preview", check=False, env=env)
    assert "[queue-limit] org 5 needs 2 new queues, and the vhost's max-queues of 10" in preview.stdout
    done = site.orgpipes("deploy", check=False, env=env)

    assert (done.returncode, "[object-refused] queue cus.2.deliver" in done.stderr) == (1, True)
    assert site.routes() == {(f"org.{org}.deliver", f"cus.{org}.deliver") for org in (1, 3, 4)}
    assert [key for key in sorted(site.outputs()) if key.startswith("org.")] == ["org.1", "org.3", "org.4"]


def test_plain_up_unbinds_nothing_if_the_flag_comes_back_on_during_the_run(site):
    site.add_org(1, custom_action_deliver=True)
    site.up()
    site.set_org(1, custom_action_deliver=False)
    flag_on = sql_command("UPDATE orgs SET custom_action_deliver = true")
    with (site.dir / "__main__.py").open("a") as program:  # after the snapshot, before any registration ends
        program.write(f"import os\nos.system({flag_on!r})\n")

    assert "A flag came back on during this run" in text(site.up(check=False))
    assert site.routes() == {("org.1.deliver", "cus.1.deliver")}


def test_a_deploy_overtaken_by_another_is_put_right_by_the_next(site):
    site.add_org(1)
    site.add_org(2, custom_action_deliver=True)
    site.orgpipes("deploy")
    site.set_org(1, push="sqs")
    overtake = sql_command("UPDATE orgs SET custom_event_deliver = true") + " && orgpipes deploy"

    site.orgpipes("deploy", env=wrap_pulumi(site, overtake), check=False)
    wanted = {
        ("org.1.deliver", "wrk.1.sqs"),
        ("org.1.event", "cus.1.deliver"),
        ("org.2.deliver", "cus.2.deliver"),
        ("org.2.event", "cus.2.deliver"),
    }
    assert site.routes() == wanted

    site.orgpipes("deploy")
    site.up("--expect-no-changes")
    assert site.routes() == wanted


def test_a_killed_deploy_leaves_a_lock_that_is_explained_and_the_next_converges(site):
    site.add_org(1, custom_action_deliver=True)
    site.orgpipes("deploy")
    publish(site.channel(), "org.1.deliver", "kept")
    for org in range(2, 7):
        site.add_org(org, push="sqs")

    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([ORGPIPES, "deploy"], cwd=site.dir, env=site.env, **quiet) as deploy:
        eventually(lambda: list(site.dir.glob(".sandbox/stacks/.pulumi/locks/*/*/dev/*.json")), timeout=120)
        for process in [psutil.Process(deploy.pid), *psutil.Process(deploy.pid).children(recursive=True)]:
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal.SIGKILL)
    assert ("org.6.deliver", "wrk.6.sqs") in site.routes(), "the routes come before the record"
    site.sql("DELETE FROM orgs WHERE id > 3")

    site.set_org(3, event="sqs")

    locked = site.orgpipes("deploy", "--wait", "0", check=False)
    assert (locked.returncode, "pulumi cancel --yes" in locked.stderr) == (1, True)
    assert ("org.3.event", "wrk.3.sqs") in site.routes()

    assert site.orgpipes("deploy", "--wait", "0", check=False).returncode == 2, "this one changed nothing"

    log = site.dir / "log"
    with (
        log.open("w") as errors,
        subprocess.Popen([ORGPIPES, "deploy"], cwd=site.dir, env=site.env, stderr=errors) as deploy,
    ):
        eventually(lambda: "Waiting up to 60 s" in log.read_text(), timeout=120)
        site.pulumi("cancel", "--yes")
    assert deploy.returncode == 0

    site.up("--expect-no-changes")
    assert site.routes() == {
        ("org.1.deliver", "cus.1.deliver"),
        ("org.2.deliver", "wrk.2.sqs"),
        ("org.3.deliver", "wrk.3.sqs"),
        ("org.3.event", "wrk.3.sqs"),
    }
    assert site.depth("cus.1.deliver") == 1


def test_a_partial_declaration_is_refused_outside_its_deploy(site):
    site.add_org(1, custom_action_deliver=True)
    partial = site.dir / "partial.json"
    partial.write_text('{"shared": null, "orgs": {}, "republisher": false, "outputs": {}}')
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as bystander:
        done = site.up(check=False, env={"ORGPIPES_HANDOVER": f"{bystander.pid}:{partial}"})
    assert done.returncode
    assert "`orgpipes deploy` did not start this run" in text(done)


def test_the_republisher_is_deployed_apart_and_always_with_checkpoints(site, emulator):
    site.add_org(1)
    site.env["PUBSUB_EMULATOR_HOST"] = emulator
    topics = {"errorsTopic": {"create": True}, "requestTopics": [{"name": "requests", "create": True}]}
    site.configure(republisher={"project": f"p-{site.vhost[5:]}", "region": "europe-west1", **topics})
    log = site.dir / "runs"
    env = wrap_pulumi(site, f"echo skip=$PULUMI_SKIP_CHECKPOINTS >> '{log}'") | {
        "PULUMI_SKIP_CHECKPOINTS": "true"
    }

    preview = site.orgpipes("deploy", "--preview").stdout
    assert re.search("Pulumi will create gcp:pubsub/topic:Topic .*, requests", preview)
    assert len(preview.splitlines()) <= 40
    site.orgpipes("deploy", env=env)
    site.set_org(1, push="sqs")
    site.orgpipes("deploy", env=env)

    assert log.read_text().split() == ["skip=true", "skip=", "skip=true"]
    state = stored(site)
    site.up("--expect-no-changes")
    assert stored(site) == state
    assert "Nothing to change." in site.orgpipes("deploy").stdout
