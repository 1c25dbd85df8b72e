import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from orgpipes.broker.management import Management
from orgpipes.cli.messages import read_facts
from orgpipes.messages.prune import Prune
from orgpipes.messages.reader import open_reader

STAGES = ("confirm.supporter", "confirm.action", "deliver", "event", "fail", "retry")


def retire(broker, org, *queues, in_database=True):
    broker.org(org, *queues)
    broker.unroute(org)
    if in_database:
        broker.site.add_org(org)


def reasons(done):
    return dict(
        line.split(" ", 2)[2].split(": ", 1) for line in done.stdout.splitlines() if line[:5] == "keep "
    )


def test_prune_reports_first_and_then_deletes_only_what_is_retired(site, broker):
    site.add_org(1, custom_action_deliver=True)
    broker.org(1, "cus.N.deliver", "wrk.N.sqs")
    broker.channel.queue_unbind("wrk.1.sqs", "org.1.deliver", "#")
    broker.fail("cus.1.deliver", "a", "b")
    retire(broker, 11, in_database=False)
    broker.catch_unrouted()  # its policy covers org 11's exchanges, which is no reason to keep them
    others = {"wrk.1.mtt", "org.11.mtt.fail", "cus.11.confirmed", "cus.011.deliver"}
    for name in others:
        broker.channel.queue_declare(name, durable=True)
    before = broker.names("queues"), broker.names("exchanges")

    report = broker.orgpipes("prune").stdout.splitlines()
    assert report[:2] == ["would delete queue wrk.1.sqs", "org 11 (deleted):"]
    assert report[-1] == "Would delete 9 and keep 0. Add --apply to do it."
    assert (broker.names("queues"), broker.names("exchanges")) == before

    done = broker.orgpipes("prune", "--apply")
    assert done.stdout.endswith("Deleted 9, kept 0.\n")
    assert broker.audit(done.stderr) == [
        ("delete-queue", 1, "wrk.1.sqs", 1),
        ("delete-queue", 11, "cus.11.deliver", 1),
        ("delete-queue", 11, "org.11.fail", 1),
        *[("delete-exchange", 11, None, 1)] * 6,
    ]
    assert broker.names("queues") == {"cus.1.deliver", "org.1.fail"} | others
    assert broker.names("exchanges") == {f"org.1.{stage}" for stage in STAGES}
    assert broker.drain("org.1.fail", 2) == ["a", "b"]
    assert site.depth("orgpipes.unrouted") == 0


@pytest.mark.parametrize("kind", ["broker", "quorum"])
def test_a_queue_that_is_not_idle_is_kept(site, kind, request):
    broker = request.getfixturevalue(kind)
    for org in range(1, 9):
        retire(broker, org, in_database=org != 7)
    broker.put("cus.1.deliver", "ready")
    site.channel().basic_consume("cus.2.deliver", lambda *_: None)
    broker.fail("cus.3.deliver", "waiting")
    broker.fail("cus.4.deliver", "parked")
    broker.retries("park", "--org", 4, "--apply")
    holder = site.channel()
    broker.fail("cus.6.deliver", "held from the fail queue")
    assert holder.basic_get("org.6.fail")[0]
    broker.fail("cus.7.deliver", "waiting, org gone")
    broker.put("cus.5.deliver", "unacked")
    assert holder.basic_get("cus.5.deliver")[0]  # no consumer, and too recent for the statistics

    with broker.impatient():
        done = broker.orgpipes("prune", "--apply", code=1)

    kept = {name: why.partition(". To save")[0] for name, why in reasons(done).items() if name[:4] == "cus."}
    # Whoever holds a quorum queue's message counts as a consumer.
    assert kept.pop("cus.5.deliver") in ("a client holds unacked messages from it", "it has 1 consumer")
    assert kept.pop("cus.6.deliver").startswith("messages may be held for it, and org.6.fail has")
    assert kept == {
        "cus.1.deliver": "it holds 1 message",
        "cus.2.deliver": "it has 1 consumer",
        "cus.3.deliver": "org.3.fail holds 1 message for it",
        "cus.4.deliver": "org.4.parked holds 1 message for it",
        "cus.7.deliver": "org.7.fail holds 1 message for it",
    }
    assert (done.returncode, done.stdout.splitlines()[-1]) == (1, "Deleted 1, kept 14.")
    assert "cus.8.deliver" not in broker.names("queues")
    holder.close()
    assert broker.drain("cus.5.deliver", 1) == ["unacked"]
    assert broker.drain("org.7.fail", 1) == ["waiting, org gone"]
    assert "deleted queue cus.3.deliver" in broker.follow(reasons(done)["cus.3.deliver"]).stdout


def test_a_quorum_queue_that_is_slow_to_answer_is_not_taken_for_empty(quorum):
    retire(quorum, 1)
    quorum.put("cus.1.deliver", "a", "b")
    quorum.stall("cus.1.deliver", 5)

    quorum.orgpipes("prune", "--apply", code=1)

    assert quorum.drain("cus.1.deliver", 2) == ["a", "b"]


def test_whatever_a_hand_made_object_leans_on_is_kept(site, broker):
    site.add_org(9)
    for org in (1, 2, 3):
        retire(broker, org, in_database=False)
    channel = broker.channel
    channel.queue_declare("cus.1.confirmed", durable=True, arguments={"x-dead-letter-exchange": "org.1.fail"})
    channel.queue_bind("cus.1.confirmed", "org.1.deliver", "#")
    channel.exchange_bind("org.2.event", "amq.topic", "#")
    channel.exchange_declare("audit", "fanout", arguments={"alternate-exchange": "org.2.deliver"})
    broker.policy("^elsewhere$", {"dead-letter-exchange": "org.2.retry"})
    channel.queue_bind("cus.3.deliver", "amq.headers", "", arguments={"org": 3})

    done = broker.orgpipes("prune", "--apply", code=1)

    assert reasons(done)["cus.3.deliver"] == "it has a hand-made binding from amq.headers"
    assert broker.names("queues") == {"cus.1.confirmed", "cus.3.deliver"} | {
        f"org.{n}.fail" for n in (1, 2, 3)
    }
    assert broker.names("exchanges") == {
        *("org.1.deliver", "org.1.fail", "org.1.retry"),
        *("org.2.deliver", "org.2.event", "org.2.fail", "org.2.retry"),
        *(f"org.3.{stage}" for stage in STAGES),
    }


def test_a_stale_database_deletes_nothing(site, broker):
    site.add_org(1)
    for org in (2, 3, 4, 5):
        broker.org(org)
    before = broker.names("queues"), broker.names("exchanges")

    routed = broker.orgpipes("prune", "--apply", code=1)
    for org in (2, 3, 4, 5):
        broker.unroute(org)
    unrouted = broker.refusal("prune", "--apply")

    assert reasons(routed)["org.2.confirm.action"].endswith(
        "is still bound. If the database is right, first run: ORGPIPES_ALLOW_REMOVAL=4 orgpipes deploy"
    )
    assert "ORGPIPES_ALLOW_REMOVAL=4" in unrouted
    assert (broker.names("queues"), broker.names("exchanges")) == before
    broker.follow(broker.orgpipes("prune").stdout)
    assert broker.names("queues") | broker.names("exchanges") == set()


def test_nothing_is_saved_or_deleted_on_the_word_of_a_stale_standby(site, broker, monkeypatch):
    retire(broker, 1)
    retire(broker, 2, in_database=False)
    broker.catch_unrouted()
    broker.publish("org.2.confirm.action", "petition.delta", "unrouted")
    before = broker.names("queues"), broker.names("exchanges")
    monkeypatch.setattr("orgpipes.proca._why_stale", lambda _: "its replay is paused")

    done = broker.orgpipes("prune", "--org", 1, "--org", 2, "--save", "file", "--apply", code=1)

    assert set(reasons(done).values()) == {
        "the database is a standby that may be behind (its replay is paused). Use the primary"
    }
    assert (broker.names("queues"), broker.names("exchanges")) == before
    assert site.depth("orgpipes.unrouted") == 1


def test_what_comes_back_to_life_during_a_run_is_kept(site, broker):
    for org in range(1, 8):
        retire(broker, org)
    config = broker.config()

    def turn_a_flag_on_and_read():
        site.set_org(2, custom_action_deliver=True)
        return read_facts(config)

    with open_reader(config) as reader:
        verdicts = Prune(config, reader, read_facts(config), ()).apply(None, turn_a_flag_on_and_read)
        assert next(verdicts).name == "cus.1.deliver"  # the plan is now final
        broker.channel.queue_bind("cus.3.deliver", "org.3.deliver", "#")
        broker.put("cus.4.deliver", "late")
        broker.channel.basic_consume("cus.5.deliver", lambda *_: None)
        broker.put("cus.6.deliver", "late, and unacked")
        broker.get("cus.6.deliver")
        kept = {verdict.name: verdict.kept for verdict in verdicts}

    assert kept.pop("cus.6.deliver") in ("a client holds unacked messages from it", "it has 1 consumer")
    assert kept == {
        "cus.3.deliver": "it was just bound to org.3.deliver",
        "cus.4.deliver": "it came into use just now",
        "cus.5.deliver": "it has 1 consumer",
        "cus.7.deliver": "",
    }
    assert "cus.2.deliver" in broker.names("queues")
    assert broker.drain("cus.4.deliver", 1) == ["late"]


def test_without_a_count_of_unacked_messages_nothing_is_deleted(classic, monkeypatch):
    retire(classic, 1)
    call = Management.call

    def without_totals(api, *arguments, **options):
        return {} if "enable_queue_totals" in options.get("params", ()) else call(api, *arguments, **options)

    monkeypatch.setattr(Management, "call", without_totals)

    assert "cus.1.deliver may hide unacked messages" in classic.refusal("prune", "--apply")
    assert "cus.1.deliver" in classic.names("queues")


def test_the_queue_for_dead_letters_stays_while_its_org_cannot_leave_the_retry_policy(site, broker):
    site.add_org(1)
    retire(broker, 2, in_database=False)
    broker.keep_dead_letters(2)
    broker.policy(r"^org\.(1|2)\.fail$", {"message-ttl": 30_000}, name="orgpipes-retry")
    broker.log_in_as("management")

    done = broker.orgpipes("prune", "--apply", code=1)

    assert "orgpipes-retry" in done.stdout + done.stderr
    assert broker.names("queues") == {"org.2.dead"}


def test_an_org_is_offboarded_to_a_file_and_its_messages_can_come_back(site, broker):
    site.add_org(1)
    retire(broker, 2, "cus.N.deliver", "wrk.N.sqs", in_database=False)
    retire(broker, 3, in_database=False)
    broker.fail("cus.2.deliver", "parked")
    broker.retries("park", "--org", 2, "--apply")
    broker.fail("wrk.2.sqs", b"\xff waiting", message_id="m", headers={"n": 7})
    broker.put("cus.2.deliver", "réady")
    file = site.dir / "org-2.jsonl"

    assert (
        "would save and delete queue org.2.fail"
        in broker.orgpipes("prune", "--org", 2, "--save", file).stdout
    )
    assert not file.exists()
    assert "Saved 3 messages" in broker.orgpipes("prune", "--org", 2, "--save", file, "--apply").stdout

    assert broker.names("queues") == {"cus.3.deliver", "org.3.fail"}
    assert broker.names("exchanges") == {f"org.3.{stage}" for stage in STAGES}
    assert file.stat().st_mode & 0o777 == 0o600
    saved = [json.loads(line) for line in file.read_text().splitlines()]
    assert [(m["queue"], m["origin"], m.get("body"), m.get("body_base64")) for m in saved] == [
        ("org.2.fail", "wrk.2.sqs", None, "/yB3YWl0aW5n"),
        ("org.2.parked", "cus.2.deliver", "parked", None),
        ("cus.2.deliver", "cus.2.deliver", "réady", None),
    ]
    assert saved[0]["properties"]["message_id"] == "m"

    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n\r\n"))  # as an editor may
    assert "would park 3 messages" in broker.orgpipes("retries", "restore", file).stdout
    assert broker.orgpipes("retries", "restore", file, "--apply").stdout.endswith(
        "release --in org.2.parked\n"
    )
    too_early = broker.orgpipes("retries", "release", "--org", 2, "--parked").stdout
    assert "Those that are parked are safe" in too_early and "park them" not in too_early

    broker.org(2, "cus.N.deliver", "wrk.N.sqs")
    broker.retries("release", "--org", 2, "--parked", "--apply")
    assert broker.drain("cus.2.deliver", 2) == ["parked", "réady"]
    _, properties, body = broker.get("wrk.2.sqs")
    assert (body, properties.message_id, properties.headers["n"]) == (b"\xff waiting", "m", 7)


def test_saving_takes_only_the_retired_queues_messages_and_syncs_before_it_acks(site, broker, monkeypatch):
    site.add_org(1, custom_action_deliver=True)
    broker.org(1, "cus.N.deliver", "wrk.N.sqs")
    broker.channel.queue_unbind("wrk.1.sqs", "org.1.deliver", "#")
    broker.fail("cus.1.deliver", "wanted")
    broker.fail("wrk.1.sqs", "retired")

    def broken_disk(_):
        raise OSError(5, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", broken_disk)
        assert "Input/output error" in broker.refusal("prune", "--org", 1, "--save", "first", "--apply")
    broker.expect("org.1.fail", 2)

    broker.orgpipes("prune", "--org", 1, "--save", "second", "--apply")
    assert json.loads((site.dir / "second").read_text())["body"] == "retired"
    assert "wrk.1.sqs" not in broker.names("queues")
    assert broker.drain("org.1.fail", 1) == ["wanted"]


def test_a_file_that_exists_or_cannot_grow_costs_no_message(site, broker):
    retire(broker, 1)
    bodies = [f"{n:2000}" for n in range(1200)]
    broker.flood("cus.1.deliver", bodies)
    command = [Path(sys.executable).with_name("orgpipes"), "prune", "--org", "1", "--save", "out", "--apply"]

    full = subprocess.run(
        command,
        cwd=site.dir,
        env=site.env,
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1_600_000, 1_600_000)),
    )
    content = (site.dir / "out").read_text()
    again = broker.refusal(*command[1:])
    torn = broker.refusal("retries", "restore", "out", "--apply")

    assert (full.returncode, "Cannot write out: File too large" in full.stderr) == (1, True)
    assert "out exists" in again
    assert f"line {len(content.splitlines())}, is not a message" in torn
    assert "org.1.parked" not in broker.names("queues")
    assert (site.dir / "out").read_text() == content
    saved = [json.loads(line)["body"] for line in content.splitlines()[:-1]]
    assert {*saved, *broker.drain("cus.1.deliver", site.depth("cus.1.deliver"))} == set(bodies)
