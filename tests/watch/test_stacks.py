"""Two stacks or two versions of one stack's config, and one vhost."""

import shutil
import signal

from tests.support.site import eventually
from tests.topology.support import publish, reject

APPLY = ("--apply", "--metrics", "127.0.0.1:PORT")


def delay(site):
    return site.api.get(f"policies/{site.vhost}/orgpipes-retry").json()["definition"]["message-ttl"]


def test_a_watcher_on_the_wrong_stack_changes_nothing_and_parks_nothing(site, start_watch):
    site.add_org(1, custom_action_deliver=True)
    site.configure(retryDelaySeconds=3)
    shutil.copy(site.dir / "Pulumi.dev.yaml", site.dir / "Pulumi.staging.yaml")
    site.configure(retryDelaySeconds=2, retryLimit=1)
    dev = start_watch(site, *APPLY, env={"ORGPIPES_ALLOW_NEW_STACK": "dev"})
    dev.says("org.1.deliver -> cus.1.deliver")

    refused = start_watch(site, *APPLY, "--stack", "staging", wait=False)
    assert refused.exit_code() == 2
    assert "is managed by the stack orgpipes/dev, and this is orgpipes/staging" in refused.log()
    assert delay(site) == 2000

    dev.send_signal(signal.SIGSTOP)  # so that it cannot put its own delay back before it has noticed
    staging = start_watch(site, *APPLY, "--stack", "staging", env={"ORGPIPES_ALLOW_NEW_STACK": "staging"})
    staging.says("policy orgpipes-retry")
    (change,) = staging.audit()
    assert [change[side]["definition"] for side in ("old", "new")] == [
        {"message-ttl": "2000"},
        {"message-ttl": "3000"},
    ]
    dev.send_signal(signal.SIGCONT)
    dev.says("[wrong-stack]")  # its own variable counted for its first look only
    eventually(lambda: delay(site) == 3000)  # it may have been stopped in the middle of a look

    logged, channel = len(dev.audit()), site.channel()
    site.set_org(1, push="sqs")
    publish(channel, "org.1.deliver", "poison")
    reject(channel, "cus.1.deliver")
    eventually(lambda: site.depth("cus.1.deliver") == 1)
    assert (len(dev.audit()), delay(site)) == (logged, 3000)
    assert dev.metrics()['findings{code="wrong-stack",level="stop"}'] == 1


def test_a_watcher_with_old_files_keeps_to_a_later_deploy_and_still_follows_flags(
    site, start_watch, tmp_path_factory
):
    site.add_org(1, custom_action_deliver=True)
    site.configure(
        retryLimit=1, orgs={"1": {"extraQueues": [{"name": "cus.1.copy", "exchanges": ["deliver"]}]}}
    )
    site.orgpipes("deploy")
    last_week = tmp_path_factory.mktemp("last_week")
    for name in ("Pulumi.yaml", "Pulumi.dev.yaml"):
        shutil.copy(site.dir / name, last_week)
    watch = start_watch(site, *APPLY, "--stack", "dev", folder=last_week)

    site.configure(retryLimit=None, orgs=None, retryDelaySeconds=300)
    site.up()
    watch.says("The config files differ from the last deploy")
    site.set_org(1, push="sqs")
    site.add_org(2, custom_action_deliver=True)
    watch.says("org.2.deliver -> cus.2.deliver")
    channel = site.channel()
    publish(channel, "org.1.deliver", "rejected once")
    reject(channel, "cus.1.deliver")
    eventually(lambda: site.depth("org.1.fail"))
    watch.wait_for_a_whole_look()

    assert site.routes() == {
        ("org.1.deliver", "cus.1.deliver"),
        ("org.1.deliver", "wrk.1.sqs"),
        ("org.2.deliver", "cus.2.deliver"),
    }
    assert (delay(site), site.depth("org.1.fail")) == (300_000, 1)
    queues = [row["name"] for row in site.api.get(f"queues/{site.vhost}").json()]
    assert not any(name.startswith("orgpipes.retry-limit.") for name in queues)
    records = site.api.get(f"bindings/{site.vhost}/e/orgpipes.records/e/orgpipes.records").json()
    assert not any("cus.1.copy" in row["routing_key"] for row in records)


def test_a_renamed_stack_is_recognised_by_its_state(site, start_watch):
    site.add_org(1)
    site.orgpipes("deploy")
    site.pulumi("stack", "rename", "prod")
    watch = start_watch(site, *APPLY, "--stack", "prod")
    watch.wait_for_a_whole_look()
    site.set_org(1, push="sqs")
    watch.says("org.1.deliver -> wrk.1.sqs")
    assert "wrong-stack" not in watch.log()
