"""A broker that Proca, and people, have been using for years."""

import json
from concurrent.futures import ThreadPoolExecutor, wait

from orgpipes.broker.survey import survey
from orgpipes.config.stack import parse
from orgpipes.topology.policies import strongest
from tests.support import proca
from tests.support.site import eventually
from tests.topology.support import (
    build,
    counted,
    drain,
    findings,
    policies,
    publish,
    put_policy,
    reject,
    take,
    text,
)


def test_adoption_keeps_every_message_and_binding_and_clears_the_blocked_fail_queue(site):
    site.add_org(1, custom_action_deliver=True)
    site.configure(retryDelaySeconds=1)
    channel = site.channel()
    proca.declare(channel, 1, proca.DELIVER)
    for queue in ("cus.1.confirmed", "org.1.mtt.fail"):
        channel.queue_declare(queue, durable=True)
        channel.queue_bind(queue, "org.1.deliver", "#")
    publish(channel, "org.1.deliver", "old", "new")
    reject(channel, "cus.1.deliver")
    counted(site, "org.1.fail", 1)
    counted(site, "cus.1.deliver", 1, consumers=0)
    bindings = site.bindings()

    preview = text(site.pulumi("up", "--yes")).partition("Updating")[0]

    assert "[fail-queue-blocked] org.1.fail holds 1 message" in preview
    assert "[backlog-unread] cus.1.deliver holds 1 message and has no consumer" in preview
    assert "Nothing to change." in site.orgpipes("deploy").stdout
    assert site.bindings() == bindings
    queues = ("cus.1.deliver", "org.1.fail", "cus.1.confirmed", "org.1.mtt.fail")
    assert [site.depth(queue) for queue in queues] == [2, 0, 2, 2]

    assert reject(channel, "cus.1.deliver") == b"new"
    assert {take(channel, "cus.1.deliver")[1] for _ in range(2)} == {b"old", b"new"}


def test_the_printed_remedy_gets_past_another_policy(site):
    site.add_org(1)
    put_policy(site, "hosted", ".*", 50, {"consumer-timeout": 1_800_000, "max-length": 5})
    put_policy(site, "host-limit", ".*", 0, {"expires": 999_000}, "operator-policies")

    stopped = site.up(check=False)
    assert stopped.returncode
    assert "[policy-outranks] policy hosted has priority 50 on org.1.fail" in text(stopped)
    assert site.bindings() == set()

    for finding in json.loads(site.orgpipes("verify", "--format", "json", check=False).stdout)["findings"]:
        if finding["level"] == "stop":
            site.run("sh", "-c", finding["remedy"][finding["remedy"].index("pulumi config") :])
    build(site)
    assert ("operator-policy", "operator policy host-limit") in findings(site)
    assert policies(site)["orgpipes-retry"][1] == {"message-ttl": 30_000, "consumer-timeout": 1_800_000}
    eventually(
        lambda: site.api.get(f"queues/{site.vhost}/org.1.fail").json().get("policy") == "orgpipes-retry"
    )


def test_the_checks_know_which_keys_make_the_broker_pass_over_a_policy(site):
    keys = {"max-age": "1D", "stream-max-segment-size-bytes": 1000, "initial-cluster-size": 1}
    keys |= {"delivery-limit": 5, "dead-letter-strategy": "at-most-once", "target-group-size": 1}
    keys |= {"max-in-memory-length": 5, "max-in-memory-bytes": 5, "queue-mode": "lazy"}
    keys |= {"queue-master-locator": "random", "queue-leader-locator": "balanced", "consumer-timeout": 60_000}
    keys |= {"expires": 999_000, "message-ttl": 5, "max-length": 5, "overflow": "drop-head"}
    keys |= {"dead-letter-exchange": "x", "dead-letter-routing-key": "x", "max-length-bytes": 10**9}
    channel = site.channel()
    for key, value in keys.items():
        put_policy(site, key, f"^{key}/", 0, {key: value})
        for kind in ("classic", "quorum", "stream"):
            channel.queue_declare(f"{key}/{kind}", durable=True, arguments={"x-queue-type": kind})

    live = survey(parse("orgpipes", {"orgpipes:vhost": site.vhost}, site.env).management)
    predicted = {name for name in live.queues if strongest(live.policies, name, live)}

    assert "consumer-timeout/quorum" in predicted and "delivery-limit/classic" not in predicted
    queues = f"queues/{site.vhost}"
    eventually(lambda: {q["name"] for q in site.api.get(queues).json() if q.get("policy")} == predicted)


def test_a_conflict_holds_its_org_lets_the_others_deploy_and_fails_the_run(site):
    site.add_org(1, custom_action_deliver=True)
    site.add_org(2, custom_action_deliver=True)
    site.up()
    channel = site.channel()
    channel.exchange_delete("org.1.event")
    channel.exchange_declare("org.1.event", "fanout", durable=True)
    arguments = {"x-dead-letter-exchange": "org.3.retry", "x-message-ttl": 30000}
    channel.queue_declare("org.3.fail", durable=True, arguments=arguments)
    site.add_org(3, custom_action_deliver=True)
    for org in (1, 2):
        site.set_org(org, custom_action_deliver=False, push="sqs")

    (stack,) = (resource["urn"] for resource in site.state() if resource["type"] == "pulumi:pulumi:Stack")
    routes = site.routes()
    site.up("--target", stack, check=False)
    site.pulumi(
        "refresh", "--run-program", "--yes", "--skip-preview", check=False
    )  # old engines lack the flag
    assert site.routes() == routes, "such runs remove only what they were asked to"

    failed = site.pulumi("up", "--yes", check=False)

    assert failed.returncode
    assert "[conflict] org.1.event is a fanout exchange" in text(failed)
    assert "org.3.fail has x-dead-letter-exchange=org.3.retry, x-message-ttl=30000" in text(failed)
    assert "Traceback" not in text(failed)
    held = ("org.1.deliver", "cus.1.deliver")
    assert site.routes() == {held, ("org.2.deliver", "wrk.2.sqs")}

    site.set_org(2, custom_action_deliver=True, push=None)
    site.configure(protect=False)  # which needs a full run
    blocked = site.orgpipes("deploy", check=False)
    assert (blocked.returncode, "keeps these orgs as they are" in blocked.stderr) == (1, True)
    assert "Recorded after" in blocked.stderr
    assert "Nothing to change." in site.orgpipes("deploy", "--preview", check=False).stdout
    assert site.routes() == {held, ("org.2.deliver", "cus.2.deliver")}

    channel.exchange_delete("org.1.event")
    channel.queue_delete("org.3.fail")
    site.up()
    assert findings(site) == {("retired-queue", "cus.1.deliver"), ("retired-queue", "wrk.2.sqs")}


def test_an_org_whose_loop_is_broken_gets_no_delay_and_keeps_its_rejected_messages(site):
    channel = site.channel()
    for org in (1, 2, 3, 9, 11):
        proca.declare(channel, org, proca.DELIVER)
        if org != 9:
            site.add_org(org, custom_action_deliver=True)
    for org in (1, 9):
        channel.queue_delete(f"org.{org}.fail")
        channel.queue_declare(f"org.{org}.fail", durable=True)
        channel.queue_bind(f"org.{org}.fail", f"org.{org}.fail", "")
    for exchange in ("org.2.event", "org.3.retry"):
        channel.exchange_delete(exchange)
        channel.exchange_declare(exchange, "fanout", durable=True)
    channel.queue_unbind("cus.2.deliver", "org.2.retry", "cus.2.deliver")
    site.configure(retryDelaySeconds=1, orgs={"2": {"retryDelaySeconds": 2}}, catchUnrouted=False)
    broken = (1, 2, 3, 9)

    assert "[retry-withheld] org.2.fail is left out" in text(site.up(check=False))
    for org in (*broken, 11, 11, 11, 11):  # org 11's four rounds outlast any delay of the others
        publish(channel, "", "signature", key=f"cus.{org}.deliver")  # org 9 has lost its route
        reject(channel, f"cus.{org}.deliver")
        if org == 11:
            channel.basic_ack(take(channel, "cus.11.deliver")[0])

    assert [site.depth(f"org.{org}.fail") for org in broken] == [1, 1, 1, 1]
    assert {name for code, name in findings(site) if code == "retry-withheld"} == {
        f"org.{org}.fail"
        for org in (1, 2, 3)  # org 9 is gone, and never had a delay
    }
    channel.exchange_delete("org.2.event")
    build(site)
    assert policies(site) == {
        "orgpipes-retry": (r"^org\.(2|11)\.fail$", {"message-ttl": 1000}),
        "orgpipes-retry-2s": (r"^org\.(2)\.fail$", {"message-ttl": 2000}),
    }


def test_a_system_queue_that_differs_stops_the_run_until_it_is_left_alone(site):
    site.add_org(1)
    site.channel().queue_declare("system.deliver", durable=True, arguments={"x-max-length": 5})

    assert "[shared-conflict] system.deliver has x-max-length=5" in text(site.orgpipes("deploy", check=False))
    assert site.bindings() == set()
    site.configure(systemDeliver=False)
    build(site)
    assert site.bindings() == {("org.1.fail", "org.1.fail", "")}


def test_a_hand_made_queue_with_no_way_back_stops_the_policy_that_would_drop_its_messages(site):
    site.add_org(1)
    site.configure(retryDelaySeconds=1, catchUnrouted=False)
    channel = site.channel()
    proca.declare(channel, 1)
    arguments = {"x-dead-letter-exchange": "org.1.fail", "x-dead-letter-routing-key": "cus.1.confirmed"}
    channel.queue_declare("cus.1.confirmed", durable=True, arguments=arguments)

    stopped = text(site.orgpipes("deploy", check=False))
    assert "[retry-dead-end] cus.1.confirmed dead-letters to org.1.fail" in stopped
    assert "Bind it to org.1.retry with the key cus.1.confirmed." in stopped
    assert policies(site) == {}

    channel.queue_bind("cus.1.confirmed", "org.1.retry", "cus.1.confirmed")
    build(site)
    channel.queue_unbind("cus.1.confirmed", "org.1.retry", "cus.1.confirmed")
    assert findings(site) == {("retry-dropped", "cus.1.confirmed")}


def test_the_three_ways_that_proca_publishes_into_nothing(site):
    site.add_org(1, email="ses", custom_action_confirm=True)
    site.add_org(2, email="ses")
    site.add_org(3, "a\x1b[2J <{%x%}>", supporter_confirm=True)
    site.sql("INSERT INTO campaigns VALUES (9, %s, 1, true, true)", ["a\x1b[2J\n<b>|@all <{%x%}>"])
    site.sql("INSERT INTO action_pages (org_id, campaign_id) VALUES (1, 9), (2, 9)")

    preview = text(site.up("--color", "always"))

    assert "[unrouted-confirm] org.2.confirm.action has no queue" in preview
    assert "[unrouted-confirm] org.2.confirm.supporter has no queue" in preview
    assert "[unrouted-confirm] org.3.confirm.supporter has no queue" in preview
    assert "confirm] org.1" not in preview
    assert r"campaign 9 (a\x1b[2J\n<b>|@all <{\x25x%}>)" in preview
    assert site.outputs()["org.3"]["name"] == r"a\x1b[2J <{\x25x%}>"
    assert r"\<b\>\|@&#8288;all" in site.orgpipes("verify", "--format", "markdown", check=False).stdout


def test_verify_reports_what_was_done_by_hand_and_one_run_repairs_it(site):
    site.add_org(1, custom_action_deliver=True, push="sqs")
    site.up()
    assert site.orgpipes("verify").stdout == "Findings: none.\n"
    bindings, channel = site.bindings(), site.channel()

    for repair in (lambda: site.orgpipes("deploy"), site.up, lambda: site.up("--refresh")):
        channel.queue_delete("cus.1.deliver")
        channel.exchange_delete("org.1.fail")
        site.api.delete(f"policies/{site.vhost}/orgpipes-retry").raise_for_status()
        assert findings(site) == {
            ("missing-route", "org.1.deliver -> cus.1.deliver"),
            ("missing-object", "queue cus.1.deliver"),
            ("missing-object", "binding org.1.retry -> cus.1.deliver"),
            ("missing-object", "exchange org.1.fail"),
            ("rejections-dropped", "org.1.fail"),
            ("missing-object", "binding org.1.fail -> org.1.fail"),
            ("missing-object", "binding org.1.fail -> org.1.dead"),
            ("missing-object", "policy orgpipes-retry"),
        }
        assert "[drift] binding org.1.deliver -> cus.1.deliver" in text(repair())
        assert site.bindings() == bindings
        assert policies(site) == {"orgpipes-retry": (r"^org\.(1)\.fail$", {"message-ttl": 30_000})}

    site.set_org(1, push=None)
    report = site.orgpipes("verify", "--format", "json", check=False)
    assert report.returncode == 1
    assert json.loads(report.stdout)["counts"] == {"stop": 0, "error": 0, "warning": 1, "note": 1}
    assert findings(site) == {("extra-route", "org.1.deliver -> wrk.1.sqs"), ("retired-queue", "wrk.1.sqs")}
    site.orgpipes("verify", "--ignore", "extra-route")

    put_policy(site, "orgpipes-retry-60s", r"^org\.(1)\.fail$", 99, {"message-ttl": 60_000})
    assert ("extra-object", "policy orgpipes-retry-60s") in findings(site)
    site.orgpipes("deploy")
    assert list(policies(site)) == ["orgpipes-retry"]


def test_backoff_follows_one_orgs_fail_queue_without_flapping(site):
    site.add_org(1)
    site.add_org(2)
    site.configure(retryDelaySeconds=600, retryBackoff=[{"depth": 10, "delaySeconds": 1800}])
    site.orgpipes("deploy")
    channel, default = site.channel(), policies(site)

    publish(channel, "org.1.fail", *["m"] * 10)
    counted(site, "org.1.fail", 10)
    assert findings(site) == set()
    site.orgpipes("deploy")
    assert policies(site) == default | {
        "orgpipes-retry-1800s": (r"^org\.(1)\.fail$", {"message-ttl": 1_800_000})
    }

    for _ in range(5):
        channel.basic_get("org.1.fail", auto_ack=True)
    counted(site, "org.1.fail", 5)
    assert "Nothing to change." in site.orgpipes("deploy").stdout

    drain(channel, "org.1.fail")
    counted(site, "org.1.fail", 0)
    site.up()
    assert policies(site) == default


def test_a_queue_for_one_campaign_is_adopted_and_changes_its_key_without_a_gap(site):
    site.add_org(1)
    site.sql("INSERT INTO campaigns (name, org_id) VALUES ('no_to_gmo', 1)")
    channel, sent = site.channel(), 0
    proca.declare(channel, 1)
    channel.queue_declare("cus.1.gmo", durable=True)
    channel.queue_bind("cus.1.gmo", "org.1.deliver", "*.no_to_gmo")
    queue = {"name": "cus.1.gmo", "exchanges": ["deliver"], "keys": ["*.no_to_gmo"]}
    site.configure(orgs={"1": {"extraQueues": [queue]}})
    assert "give it `retry: false`" in site.orgpipes("deploy", "--preview", check=False).stdout

    for keys in (["*.no_to_gmo"], ["#.no_to_gmo", "share.*"]):
        site.configure(orgs={"1": {"extraQueues": [queue | {"keys": keys, "retry": False}]}})
        with ThreadPoolExecutor() as pool:
            deploy = pool.submit(site.orgpipes, "deploy")
            while not wait([deploy], 0.05).done:
                publish(channel, "org.1.deliver", str(sent), key="petition.no_to_gmo")
                publish(channel, "org.1.deliver", "another campaign's")
                sent += 1
        assert "key-matches-nothing" not in deploy.result().stdout
        assert {key for _, queue, key in site.bindings() if queue == "cus.1.gmo"} == set(keys)

    assert drain(channel, "cus.1.gmo") == [str(number).encode() for number in range(sent)]
