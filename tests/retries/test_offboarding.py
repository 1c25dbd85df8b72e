"""From "org deleted" to "nothing left", and the files that this writes."""

import json
import re
import shlex
from datetime import UTC, datetime

from tests.support.proca import declare
from tests.support.site import ROOT


def fill(broker, org):
    """A message in each place that can hold one of an org's."""
    broker.org(org, "cus.N.deliver", "cus.N.extra")
    broker.fail(f"cus.{org}.deliver", "parked")
    broker.retries("park", "--org", org, "--apply")
    broker.fail(f"cus.{org}.extra", "waiting")
    broker.put(f"cus.{org}.deliver", "ready")
    broker.put(f"cus.{org}.extra", "extra")
    broker.publish(f"org.{org}.confirm.action", "petition.delta", "unrouted")


def release_whatever_their_age(broker):
    for age in (("--older-than", "7d"), ()):
        broker.retries("release", "--parked", *age, "--apply")


def saved(path):
    return [(line["queue"], line["body"]) for line in map(json.loads, path.read_text().splitlines())]


def leftovers(broker, code):
    return json.loads(broker.orgpipes("leftovers", "--org", 7, "--format", "json", code=code).stdout)[
        "leftovers"
    ]


SEVENS = [
    ("org.7.fail", "waiting"),
    ("org.7.parked", "parked"),
    ("cus.7.deliver", "ready"),
    ("cus.7.extra", "extra"),
    ("orgpipes.unrouted", "unrouted"),
]


def test_prune_saves_all_of_a_deleted_org_and_then_nothing_is_left(site, broker):
    site.add_org(77)
    broker.catch_unrouted()
    for org in (7, 77):
        fill(broker, org)
        site.api.put(f"users/{site.vhost}-org-{org}", json={"password": "p", "tags": "orgpipes"})
    broker.unroute(7)

    assert [
        (x["kind"], x["name"], x["messages"]) for x in leftovers(broker, 1) if x["kind"] != "exchange"
    ] == [
        *(("queue", name, 1) for name in ("cus.7.deliver", "cus.7.extra", "org.7.fail", "org.7.parked")),
        ("messages", "orgpipes.unrouted", 1),
        ("login", f"{site.vhost}-org-7", 0),
    ]
    report = broker.orgpipes("prune", "--org", 7, "--save", "file").stdout
    assert "would save and delete queue cus.7.extra" in report
    assert "would save and delete messages of org 7 in orgpipes.unrouted" in report
    done = broker.orgpipes("prune", "--org", 7, "--save", "file", "--apply")

    assert saved(site.dir / "file") == SEVENS
    assert broker.audit(done.stderr)[:5] == [("save", 7, queue, 1) for queue, _ in SEVENS]
    assert [leftover["kind"] for leftover in leftovers(broker, 1)] == ["login"]
    site.api.delete(f"users/{site.vhost}-org-7").raise_for_status()
    assert leftovers(broker, 0) == []
    assert [site.depth(queue.replace("7", "77")) for queue, _ in SEVENS] == [1] * 5

    broker.log_in_as("management")
    assert "only an administrator may list them" in broker.orgpipes("leftovers", "--org", 7, code=1).stdout


def test_unrouted_messages_keep_a_deleted_orgs_objects_and_a_retired_queue(site, broker):
    site.add_org(1)
    broker.catch_unrouted()
    for org in (1, 2):
        broker.org(org)
        broker.unroute(org)
    broker.org(3)  # it has a route, so the database may be wrong about it
    broker.publish("org.2.confirm.action", "petition.delta", "of a deleted org")
    broker.publish("org.3.confirm.action", "petition.delta", "in doubt")
    broker.publish("org.1.confirm.action", "petition.delta", "of a live org")
    broker.channel.queue_unbind("cus.1.deliver", "org.1.retry", "cus.1.deliver")
    broker.publish("org.1.retry", "cus.1.deliver", "for a retired queue")

    lines = broker.orgpipes("prune", "--apply", code=1).stdout.splitlines()

    how = "To save them first: orgpipes prune --org {0} --save org-{0}.jsonl --apply".format
    assert lines[:4] == [
        "org 2 (deleted):",
        f"keep messages of org 2 in orgpipes.unrouted: there is 1. {how(2)}",
        f"keep queue cus.1.deliver: orgpipes.unrouted holds 1 message for it. {how(1)}",
        "keep queue cus.2.deliver: messages of org 2 in orgpipes.unrouted are kept",
    ]
    assert lines[-1] == "Deleted 0, kept 18."
    broker.orgpipes("prune", "--org", 1, "--org", 2, "--org", 3, "--save", "file", "--apply", code=1)
    assert [body for _, body in saved(site.dir / "file")] == ["of a deleted org", "for a retired queue"]
    assert broker.drain("orgpipes.unrouted", 2) == ["in doubt", "of a live org"]


def test_everything_of_an_org_that_is_still_routed_is_saved_and_its_queues_stay(site, broker):
    broker.catch_unrouted()
    fill(broker, 7)
    fill(broker, 77)
    before = site.bindings()

    assert broker.retries("save", "file", "--org", 7, "--everything", "--apply")["moved"] == 5

    assert sorted(saved(site.dir / "file")) == sorted(SEVENS)
    assert [site.depth(queue) for queue, _ in SEVENS] == [0, 0, 0, 0, 1]
    assert site.bindings() == before


def test_an_extra_queue_without_a_retry_loop_is_saved_and_its_messages_can_come_back(site, broker):
    site.add_org(1)
    for name in ("cus.7.plain", "cus.7.bound"):
        broker.channel.queue_declare(name, durable=True)
        broker.put(name, "a")
    broker.channel.queue_bind("cus.7.bound", "amq.topic", "#")

    broker.orgpipes("prune", "--org", 7, "--save", "file", "--apply", code=1)

    assert saved(site.dir / "file") == [("cus.7.plain", "a")]
    assert broker.names("queues") == {"cus.7.bound"}
    broker.orgpipes("retries", "restore", "file", "--apply")
    assert broker.retries("release", "--parked", "--apply", code=1)["stayed"] == 1
    broker.channel.queue_declare("cus.7.plain", durable=True)
    broker.retries("release", "--parked", "--apply")
    assert broker.drain("cus.7.plain", 1) == ["a"]


def test_a_file_from_the_first_release_restores_whole(site, broker):
    released = (ROOT / "tests/released/8e30fc9/org-7.jsonl").read_text()
    (site.dir / "as-saved").write_text(released)
    (site.dir / "ours").write_text(released.replace('"vhost": "released"', f'"vhost": "{site.vhost}"'))
    (site.dir / "newer").write_text(released.replace('{"vhost"', '{"version": 4, "vhost"'))
    broker.org(7)

    assert "was saved from the vhost 'released'" in broker.refusal("retries", "restore", "as-saved")
    assert "was saved by a newer orgpipes" in broker.refusal("retries", "restore", "newer")
    done = broker.orgpipes("retries", "restore", "ours", "--apply")
    release_whatever_their_age(broker)

    assert broker.audit(done.stderr) == [("restore", 7, "org.7.parked", 2)]
    (_, first, first_body), (_, second, second_body) = (broker.get("cus.7.deliver") for _ in range(2))
    assert (first_body, first.content_type, first.headers["trace"]) == (
        b'{"actionId": 1}',
        "application/json",
        "a",
    )
    assert first.headers["x-orgpipes-routing-key"] == "petition.delta"
    assert (second_body, second.delivery_mode) == (b"\xff\0binary", 2)


def test_a_file_from_the_second_release_restores_whole(site, broker):
    released = (ROOT / "tests/released/8a2b731/org-7.jsonl").read_text()
    (site.dir / "ours").write_text(released.replace('"vhost": "released"', f'"vhost": "{site.vhost}"'))
    stages = ("confirm.action", "confirm.supporter", "deliver")
    declare(broker.channel, 7, *((stage, f"cus.N.{stage}") for stage in stages))

    broker.orgpipes("retries", "restore", "ours", "--apply")

    assert [(m["id"], m["origin"], m["retries"]) for m in broker.retries("show", "--parked")["messages"]] == [
        ("d237afbd6679", "cus.7.deliver", 3),
        ("1b9a5cb443b3", "org.7.confirm.action", 0),
        ("0180ac179da6", "cus.7.deliver", 0),
        ("4a8d89323a35", "org.7.confirm.supporter", 0),
    ]
    release_whatever_their_age(broker)
    (_, retried, retried_body), (_, queued, queued_body) = (broker.get("cus.7.deliver") for _ in range(2))
    assert (retried_body, retried.content_type) == (b'{"actionId": 1}', "application/json")
    assert retried.headers == {
        "trace": "a",
        "x-orgpipes-routing-key": "petition.delta",
        "x-orgpipes-first-failure": datetime(2026, 12, 29, 6, 12, 30, tzinfo=UTC),
    }
    assert (queued_body, queued.headers["x-orgpipes-routing-key"]) == (b"\xff\0binary", "petition.delta")
    for stage, body in (("confirm.action", b'{"actionId": 3}'), ("confirm.supporter", b'{"actionId": 2}')):
        method, _, arrived = broker.get(f"cus.7.{stage}")
        assert (method.exchange, method.routing_key, arrived) == (f"org.7.{stage}", "petition.delta", body)


def test_a_file_from_the_third_release_restores_whole_and_only_once(site, broker):
    released = (ROOT / "tests/released/e394b63/org-7.jsonl").read_text()
    lines = released.replace('"vhost": "released"', f'"vhost": "{site.vhost}"').splitlines(keepends=True)
    (site.dir / "part").write_text(lines[2])
    (site.dir / "ours").write_text("".join([*lines, lines[2]]))  # two messages may be equal
    broker.org(7)

    runs = [broker.orgpipes("retries", "restore", file, "--apply") for file in ("part", "ours", "ours")]

    assert [run.stdout.splitlines()[0] for run in runs] == [
        "Org 7: parked 1 message.",
        "Org 7: parked 3 messages, and skipped 1 parked already.",
        "Org 7: parked 0 messages, and skipped 4 parked already.",
    ]
    assert [(m["id"], m["cause"]) for m in broker.retries("show", "--parked")["messages"]] == [
        *(
            ("0180ac179da6", ""),
            ("d237afbd6679", "rejected"),
            ("833b596e67af", "expired"),
            ("0180ac179da6", ""),
        )
    ]
    release_whatever_their_age(broker)
    assert site.depth("cus.7.deliver") == 4


def test_a_file_is_not_restored_to_the_new_owner_of_an_id(site, broker):
    def record(owner, year, name):
        line = (
            f"v1 org=7 owner={owner} serial=1 password=1 login=1 inserted={year}-01-01T00:00:00 name={name}"
        )
        broker.channel.exchange_declare("orgpipes.records", "direct", durable=True)
        broker.channel.exchange_bind("orgpipes.records", "orgpipes.records", line)

    broker.org(7)
    broker.unroute(7)
    record(1, 2020, "first")
    broker.put("cus.7.deliver", "a supporter of first")
    site.add_org(1)
    pruned = broker.orgpipes("prune", "--org", 7, "--save", "file", "--apply")
    assert pruned.stdout.startswith("org 7 (first, deleted):\n")
    line = json.loads((site.dir / "file").read_text())
    older = {key: value for key, value in line.items() if key not in ("org", "owner")} | {"version": 2}
    (site.dir / "older").write_text(json.dumps(older))

    def refusals():
        return [broker.refusal("retries", "restore", file, "--apply") for file in ("file", "older")]

    assert "would park 1" in broker.orgpipes("retries", "restore", "older").stdout
    site.add_org(7, "second")
    before_a_deploy = refusals()
    (site.dir / "nobody's").write_text(json.dumps(line | {"org": 1, "exchange": "", "owner": None}))
    assert "does not say whose it is" in broker.refusal("retries", "restore", "nobody's")
    site.sql("DELETE FROM orgs WHERE id = 7")
    record(2, 2025, "second")

    assert refusals() == before_a_deploy
    assert "file, line 1, belongs to 'first', and the id 7 has passed to 'second'" in before_a_deploy[0]
    assert "older, line 1, does not say whose it is" in before_a_deploy[1]
    assert broker.names("queues") == set()
    broker.orgpipes("retries", "restore", "file", "--apply", env={"ORGPIPES_ALLOW_NEW_OWNER": "7"})
    assert broker.drain("org.7.parked", 1) == ["a supporter of first"]


def test_the_printed_remedy_offboards_mail_to_targets_and_events_in_the_system_queue(site, broker):
    site.add_org(1)
    for org in (1, 7):
        broker.org(org)
        broker.mail_to_targets(org)
        broker.publish(f"org.{org}.mtt.fail", f"wrk.{org}.mtt", f"mail of {org}")
        broker.publish(f"org.{org}.event", "system.new_user", f"event of {org}")
    broker.unroute(7)
    assert {"org.7.mtt.fail", "system.deliver"} <= {x["name"] for x in leftovers(broker, 1) if x["messages"]}

    broker.follow(broker.orgpipes("leftovers", "--org", 7, code=1).stdout.rpartition("and then")[2])

    assert saved(site.dir / "org-7.jsonl") == [
        ("org.7.mtt.fail", "mail of 7"),
        ("system.deliver", "event of 7"),
    ]
    assert leftovers(broker, 0) == []
    assert broker.drain("system.deliver", 1) == ["event of 1"]
    assert broker.drain("org.1.mtt.fail", 1) == ["mail of 1"]


def test_the_manuals_examples_offboard_an_org_and_bring_its_messages_back(site, broker):
    site.add_org(1)
    site.add_org(7, custom_action_deliver=True)
    site.orgpipes("deploy")
    broker.expire("cus.7.deliver", "dead letter")
    broker.publish("org.7.deliver", "petition.delta", "signature")
    broker.publish("org.7.confirm.action", "petition.delta", "confirmation")
    page = (ROOT / "docs/offboarding.md").read_text()
    _, offboard, bring_back = re.findall(r"^```sh\n(.*?)^```", page, re.DOTALL | re.MULTILINE)

    def run(example, **env):
        for line in example.splitlines():
            program, *arguments = shlex.split(line, comments=True)
            assert program == "orgpipes"
            site.orgpipes(*arguments, env=env)

    site.sql("DELETE FROM orgs WHERE id = 7")
    run(offboard)
    assert site.api.get(f"policies/{site.vhost}/orgpipes-retry").json()["pattern"] == r"^org\.(1)\.fail$"
    assert site.api.get(f"queues/{site.vhost}/cus.7.deliver").status_code == 404

    site.add_org(7, custom_action_deliver=True, custom_action_confirm=True)
    run(bring_back, ORGPIPES_ALLOW_NEW_OWNER="7")
    assert broker.drain("cus.7.deliver", 2) == ["dead letter", "signature"]
    assert broker.drain("cus.7.confirm.action", 1) == ["confirmation"]
