"""The job against the emulator behind the strict layer."""

import json
import os
import pty
import subprocess
import sys
import threading
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest

from tests.republisher.world import ERRORS, INPUT, OUTPUT, eventually, results

CASES = json.loads(Path(__file__).with_name("cases.json").read_text())


def seen(messages):
    return sorted((message.data.decode(), sorted(message.attributes.items())) for message in messages)


def test_every_case_ends_in_its_topic_and_is_acked(world):
    for case in CASES:
        world.put(case["data"].encode(), attributes=case["attributes"])
    job = world.run("run", CLOUD_RUN_EXECUTION="republisher-x7")

    assert (job.code, job.counts) == (1, {"republished": 8, "no_work": 2, "malformed": 6})
    assert seen(world.take(OUTPUT)) == sorted(
        (output, sorted(case["output_attributes"].items()))
        for case in CASES
        for output in case.get("outputs", [])
    )
    errors = world.take(ERRORS)
    assert sorted(m.data.decode() for m in errors) == sorted(
        c["data"] for c in CASES if c["outcome"] == "reject"
    )
    assert all(message.attributes["republisher_error"] for message in errors)
    assert sorted(message.attributes["republisher_message_id"] for message in errors) == sorted(
        line["message_id"] for line in job.events("input") if line["outcome"] == "malformed"
    )
    assert world.acked() == 16
    assert [job.summary[name] for name in ("kept", "dropped", "published", "ended_by")] == [
        9,
        6,
        9,
        "inputs_left",
    ]
    assert job.events("input")[0]["execution"] == "republisher-x7"
    assert sorted(line["message_id"] for line in job.events("input")) == sorted(
        world.layer.calls["delivered"]
    )
    assert "example.org" not in job.text
    assert "9007199254740993" not in job.text


def test_identical_inputs_are_sent_once_and_other_attributes_make_another_input(world):
    world.put(*[results([1])] * 12, json.dumps(json.loads(results([1])), indent=2).encode())
    world.put(results([1]), attributes={"mode": "tx"})
    world.put(results([1]), ordering_key="k")
    job = world.run(dedup_attribute="key")
    assert job.counts == {"republished": 3, "repeat": 12}
    outputs = world.take(OUTPUT)
    assert sorted((m.attributes.get("mode", ""), m.ordering_key) for m in outputs) == [
        ("", ""),
        ("", "k"),
        ("tx", ""),
    ]
    assert len({message.attributes["key"] for message in outputs}) == 1


def test_requests_are_split_by_count_and_by_bytes(world):
    world.put(results(range(2500)), results(range(3000, 3025), text="x" * 1_000_000))
    assert world.run("--max-inputs=2").code == 0
    assert world.contacts() == [*range(2500), *range(3000, 3025)]


def test_the_error_path_carries_a_10_mb_body_with_100_attributes(world):
    attributes = {f"key{n:02}": "v" for n in range(99)} | {"long": "v" * 1024}
    body = b"{" + b"x" * 9_997_400
    world.put(body, attributes=attributes)
    assert world.run("--max-inputs=1").counts == {"malformed": 1}
    (message,) = world.take(ERRORS)
    assert message.data == body
    del attributes["long"]
    reason = "not JSON: expected '\"' (byte 1); attributes dropped to fit: long"
    assert dict(message.attributes) == attributes | {"republisher_error": reason}


def test_outputs_follow_their_attributes_and_never_reach_an_unlisted_topic(world):
    for number, group in enumerate("abc"):
        world.create(f"out.tx.{group}")
        world.put(results([number]), attributes={"mode": "tx", "group": group})
    world.run("--max-inputs=3", topic_name="out.{mode}.{group}", allowed_topics="out.tx.a, out.tx.b")
    assert [world.contacts(f"out.tx.{group}") for group in "abc"] == [[0], [1], []]
    assert [message.data for message in world.take(ERRORS)] == [results([2])]


def test_a_run_of_malformed_inputs_stops_the_job_and_all_can_be_replayed_once_it_is_fixed(world):
    world.put(*(results([number]) for number in range(60)))
    job = world.run(contact_id_field="uid")
    assert (job.code, job.summary["malformed"], job.summary["ended_by"]) == (1, 20, "malformed")
    assert "has no uid" in job.events("error")[0]["message"]

    world.put(b"another service's error", topic=ERRORS)
    ours = f"--subscription={ERRORS}", "--where=republisher_error=*"
    job = world.run(*ours, contact_id_field="uid")
    assert (job.counts, job.summary["ended_by"]) == ({"still_malformed": 20, "filtered": 1}, "inputs_left")
    assert world.run(*ours, "--max-inputs=20").summary["republished"] == 20
    assert world.run("--max-inputs=40", idle_seconds=30).counts == {"republished": 40}
    assert seen(world.take(OUTPUT)) == sorted((f'{{"contactId":{number}}}', []) for number in range(60))


def test_a_dry_run_takes_each_input_once_sends_nothing_and_leaves_them_for_a_real_run(world):
    # More ack ids than one request may hold.
    world.put(*(results([number, -1], [-1]) for number in range(2500)), b"junk")
    dry = world.run("--dry-run", max_outstanding_messages=500)
    assert (dry.code, dry.counts) == (1, {"previewed": 2501})
    assert [dry.summary[name] for name in ("kept", "dropped", "published", "would_reject")] == [
        2500,
        2500,
        0,
        1,
    ]
    assert len(world.layer.calls["delivered"]) == 2501
    assert (world.layer.calls["Publish"], world.acked()) == ([], 0)

    assert world.run(max_outstanding_messages=500).counts == {"republished": 2500, "malformed": 1}
    assert world.contacts() == list(range(2500))


def test_a_dry_run_says_that_it_uses_up_delivery_attempts(world):
    world.create("dead")
    world.create(
        "guarded", dead_letter_policy={"dead_letter_topic": world.topic("dead"), "max_delivery_attempts": 5}
    )
    world.put(results([1]), topic="guarded")
    for attempt in 1, 2:
        (warning,) = world.run("--subscription", "guarded", "--dry-run", "--max-inputs=1").events("attempts")
        assert (warning["severity"], warning["delivery_attempt"]) == ("WARNING", attempt)
        assert "dead-letter topic" in warning["message"]


def test_filters_replay_only_what_matches_and_leave_the_rest(world):
    def instant():
        time.sleep(1.1)  # the emulator may stamp whole seconds
        return datetime.now(UTC).replace(microsecond=0).isoformat()

    world.put(results([1]), attributes={"mode": "tx", "group": "a"})
    after = instant()
    for number, mode, group in (2, "tx", "a"), (3, "tx", "b"), (4, "tx", "c"), (5, "bulk", "a"):
        world.put(results([number]), attributes={"mode": mode, "group": group})
    before = instant()
    world.put(results([6]), attributes={"mode": "tx", "group": "a"})

    job = world.run("--published-after", after, published_before=before, where="mode=tx,group=a,group=b")
    assert (job.code, job.counts) == (0, {"republished": 2, "filtered": 4})
    assert world.contacts() == [2, 3]
    assert sorted(message.data for message in world.take(INPUT)) == [results([n]) for n in (1, 4, 5, 6)]


def test_max_inputs_holds_for_the_whole_execution_and_takes_no_more(world):
    world.put(*(results([number]) for number in range(30)))
    spare, first = (world.run(max_inputs=13, CLOUD_RUN_TASK_COUNT=2, CLOUD_RUN_TASK_INDEX=n) for n in (1, 0))
    assert [first.counts, spare.counts] == [{"republished": 13}, {}]
    assert first.summary["work_may_remain"] is True
    assert (len(world.contacts()), len(world.layer.calls["delivered"]), len(world.take(INPUT))) == (
        13,
        13,
        17,
    )


def test_tasks_share_the_subscription_and_the_rate_limit(world):
    times = []

    def stamp(request, forward):
        times.extend([time.monotonic()] * len(request.messages))
        return forward()

    world.layer.hooks["Publish"] = stamp
    world.hide_leases_for(1)
    world.put(*(results(range(n, n + 10)) for n in range(0, 600, 10)))
    tasks = [
        world.start(contacts_per_second=400, ledger="off", CLOUD_RUN_TASK_COUNT=2, CLOUD_RUN_TASK_INDEX=n)
        for n in (0, 1)
    ]
    assert sum(task.finish().summary["republished"] for task in tasks) == 60
    assert world.contacts() == list(range(600))
    assert times[-1] - times[0] > 1  # 1.5 s at the limit; 0.75 s if each task took all of it


def test_the_window_slides_past_a_stuck_publish_and_never_holds_more_than_the_outstanding_inputs(world):
    in_flight, most, lock = [], [0], threading.Lock()

    def first_is_stuck(request, forward):
        with lock:
            in_flight.append(request)
            most[0] = max(most[0], len(in_flight))
        is_first = json.loads(request.messages[0].data)["n"] == 0
        world.layer.hang(until=lambda: most[0] >= 3 and (not is_first or world.acked() == 11))
        reply = forward()
        with lock:
            in_flight.remove(request)
        return reply

    world.layer.hooks["Publish"] = first_is_stuck
    world.put(*(results(range(300), n=n) for n in range(12)))  # each is a request of its own
    assert (world.run(max_outstanding_messages=3).counts, most) == ({"republished": 12}, [3])


def test_a_terminal_gets_text_with_no_control_characters(world):
    world.put(results([1]), attributes={"mode": "\x1b[2J"})
    ours, theirs = pty.openpty()
    environ = world.environ(topic_name="out.{mode}", allowed_topics=OUTPUT, max_inputs=1)
    subprocess.run([sys.executable, "-m", "republisher_job"], env=environ, stdout=theirs, timeout=120)
    os.write(theirs, b"end\n")  # a terminal passes lines on in its own time
    with os.fdopen(ours) as terminal:
        line, summary = iter(terminal.readline, "end\n")
    os.close(theirs)
    assert "malformed: 0 kept, 0 dropped; its attributes choose out.\\x1b[2J, which" in line
    assert summary[9:].startswith("ERROR   Inputs: 1 taken (1 malformed). Contacts: 0 kept")


@pytest.mark.parametrize("flag", ["--where=mode=tx,group=a", "--dry-run"])
def test_a_run_ends_although_messages_that_it_only_leaves_keep_arriving(world, flag):
    def another_arrives(_, forward):
        world.put(results([2], at=time.time()))
        time.sleep(0.05)
        return forward()

    world.put(results([1]), attributes={"mode": "tx", "group": "a"})
    world.layer.hooks["Pull"] = another_arrives
    job = world.run(flag, timeout_seconds=120)
    assert (job.code, job.summary["ended_by"]) == (0, "idle")
    assert world.contacts() == ([] if flag == "--dry-run" else [1])


def test_with_no_ledger_it_stops_at_four_windows_of_unacked_inputs_and_soon_stops_pulling(
    world,
):
    def published():
        return sum(len(request.messages) for request in world.layer.calls["Publish"])

    def held_up(_, forward):
        if not seen_while_stuck:
            eventually(lambda: published() >= 20)
            time.sleep(0.3)
            seen_while_stuck.extend([published(), len(world.layer.calls["delivered"])])
        return forward()

    seen_while_stuck = []
    world.layer.hooks["Acknowledge"] = held_up
    world.hide_leases_for(1)
    world.put(*(results([number]) for number in range(90)))
    assert world.run(max_outstanding_messages=5, ledger="off").counts == {"republished": 90}
    published_then, delivered_then = seen_while_stuck
    assert (published_then, delivered_then < 60) == (20, True)


def test_an_input_whose_failures_are_in_doubt_is_held_and_the_run_goes_on(world):
    renamed = results([3, 4], [4]).replace(b"failures", b"failed_contacts")
    world.put(renamed, results([1]), results([12], ["012"]))
    dry = world.run("--dry-run")
    assert (dry.code, dry.counts, dry.summary["kept"]) == (1, {"previewed": 1, "held": 2}, 1)

    job = world.run(max_outstanding_messages=1)
    assert (job.code, job.counts, job.summary["ended_by"]) == (
        1,
        {"republished": 1, "held": 2},
        "inputs_left",
    )
    assert (world.contacts(), world.acked()) == ([1], 1)
    ids = [line["message_id"] for line in job.events("input") if line["outcome"] == "held"]
    assert world.run(f"--only={ids[0]}", "--failures-field=failed_contacts").code == 0
    assert world.contacts() == [3]
    assert world.run("--send-anyway").code == 0
    assert (world.contacts(), world.take(ERRORS), world.take(INPUT)) == ([12], [], [])


def test_a_time_filter_goes_by_a_dead_letters_first_publication(world):
    for number, time_ in enumerate(["2026-03-01T09:00:00Z", "2026-03-01T11:00:00Z", "soon"]):
        world.put(results([number]), attributes={"CloudPubSubDeadLetterSourceTopicPublishTime": time_})
    job = world.run("--published-before=2026-03-01T10:00:00Z")
    assert (job.code, job.counts, world.contacts()) == (1, {"republished": 1, "filtered": 1, "held": 1}, [0])


def test_a_filter_that_matches_nothing_does_not_say_that_the_replay_is_done(world):
    world.put(results([1]), attributes={"mode": "tx"})
    job = world.run("--where=mod=tx")
    assert (job.code, job.summary["ended_by"], job.summary["work_may_remain"]) == (1, "no_match", True)
    assert job.summary["message"].endswith("No input matched the filters; work may remain, so check them.")


def test_bulk_is_held_off_the_tx_topic_and_the_summary_counts_by_mode_and_topic(world):
    world.put(results([4, 5], [5]), attributes={"mode": "bulk"})
    job = world.run()
    assert (job.code, job.counts, world.contacts()) == (1, {"held": 1}, [])
    assert f"mode=bulk would go to the tx topic {OUTPUT}" in job.events("input")[0]["reason"]

    world.put(results([1, 2]), results([3]), attributes={"mode": "tx"})
    assert world.run("--dry-run", "--ignore-mode").summary["by_mode_and_topic"] == [
        {"mode": "bulk", "topic": OUTPUT, "inputs": 1, "kept": 1},
        {"mode": "tx", "topic": OUTPUT, "inputs": 2, "kept": 3},
    ]
    world.create("out.bulk")
    world.create("out.tx")
    summary = world.run(topic_name="out.{mode}", allowed_topics="out.tx,out.bulk").summary
    assert summary["severity"] == "INFO"
    assert "Mode bulk to out.bulk: 1. Mode tx to out.tx: 3." in summary["message"]


def test_a_dry_run_shows_one_inputs_bodies_only_when_asked(world):
    world.put(
        *(results([1, 9007199254740993, 3], [3], campaign=n) for n in (7, 8)), attributes={"mode": "tx"}
    )
    assert "campaign" not in world.run("--dry-run").text
    shown = world.run("--dry-run", "--show-outputs").events("output")
    campaign = 7 if '"campaign":7' in shown[0]["message"] else 8
    assert [(line["message"], line["attributes"]) for line in shown] == [
        (f'Output 1 of 2: {{"campaign":{campaign},"contactId":1}}', {"mode": "tx"}),
        (f'Output 2 of 2: {{"campaign":{campaign},"contactId":9007199254740993}}', {"mode": "tx"}),
    ]
    assert world.take(OUTPUT) == []


def test_a_malformed_input_is_mended_in_a_file_sent_again_and_discarded(world):
    world.put(results([1, 2]).replace(b"contactId", b"id", 1), attributes={"mode": "tx"})
    (line,) = world.run().events("input")
    errors = world.subscription(ERRORS)
    (pulled,) = world.subscriber.pull(subscription=errors, max_messages=10).received_messages
    assert pulled.message.attributes["republisher_message_id"] == line["message_id"]

    Path("mended.json").write_bytes(pulled.message.data.replace(b'"id"', b'"contactId"'))
    assert world.run("run", "mended.json", "--attribute=mode=tx").code == 0
    world.subscriber.acknowledge(subscription=errors, ack_ids=[pulled.ack_id])
    assert seen(world.take(OUTPUT)) == [(f'{{"contactId":{n}}}', [("mode", "tx")]) for n in (1, 2)]
    assert world.run(f"--subscription={ERRORS}", "--dry-run").counts == {}
