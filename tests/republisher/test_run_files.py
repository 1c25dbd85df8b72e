"""`republisher run FILE...`."""

import base64
import json
import os
import subprocess
import threading
import time
from pathlib import Path

import pytest

from tests.republisher.world import ERRORS, OUTPUT, Finished, results


def pulled(body, **more):
    return json.dumps({"message": {"data": base64.b64encode(body).decode(), **more}})


def test_files_folders_and_buckets_are_replayed_with_a_log_line_each(world, bucket, command):
    Path("one.json").write_bytes(results([1, 2], [2]))
    Path("more").mkdir()
    Path("more/a.json").write_bytes(results([3]) + b"\n" + results([]))
    bucket.blob("outage/a.json").upload_from_string(results([4]))
    bucket.blob("outage/b.json").upload_from_string(b'{"originalRequest":{"data":[{"contactId":5}]}}')
    prefix = f"gs://{bucket.name}/outage/"
    job = world.run("run", "one.json", "more", prefix, "--attribute=mode=tx", subscription="not-needed")

    assert (job.code, job.summary["ended_by"], job.summary["work_may_remain"]) == (0, "end_of_files", False)
    assert {line["message_id"]: line["outcome"] for line in job.events("input")} == {
        "one.json:1": "republished",
        "more/a.json:1": "republished",
        "more/a.json:2": "no_work",
        f"{prefix}a.json:1": "republished",
        f"{prefix}b.json:1": "republished",
    }
    assert sorted((m.data, m.attributes["mode"]) for m in world.take(OUTPUT)) == [
        (b'{"contactId":%d}' % number, "tx") for number in (1, 3, 4, 5)
    ]
    assert command("inspect", f"{prefix}a.json").out == '{"data":{"contactId":4},"attributes":{}}\n'


def test_the_filters_and_the_count_apply_to_files(world):
    lines = [
        pulled(results([number]), attributes={"mode": mode}, publishTime=f"2026-03-01T{hour}:00:00Z")
        for number, mode, hour in [(1, "tx", "08"), (2, "bulk", "10"), (3, "tx", "10"), (4, "tx", "11")]
    ]
    Path("in.json").write_text("\n".join([pulled(results([0]), attributes={"mode": "tx"}), *lines]))
    job = world.run(
        "run", "in.json", "--where=mode=tx", "--published-after=2026-03-01T09:00:00Z", "--max-inputs=1"
    )
    assert (job.counts, job.summary["ended_by"]) == (
        {"republished": 1, "filtered": 2, "held": 1},
        "max_inputs",
    )
    assert (job.code, "no publish time to filter by" in job.events("input")[0]["reason"]) == (1, True)
    assert world.contacts() == [3]
    rest = world.run("run", "in.json", "--published-after=2026-03-01T09:00:00Z", "--dry-run")
    assert rest.summary["ended_by"] == "inputs_left", "the record with no time was not replayed"


def test_with_a_ledger_each_counted_run_goes_on_through_the_file(world):
    Path("in.json").write_bytes(b"\n".join(results([number]) for number in range(5)))
    for _ in range(2):
        assert world.run("run", "in.json", "--max-inputs=2", ledger="ledger").summary["published"] == 2
    assert world.contacts() == [0, 1, 2, 3]


def test_the_rate_limit_applies_to_files(world):
    Path("in.json").write_bytes(b"\n".join(results([number]) for number in range(60)))
    started = time.monotonic()
    assert world.run("run", "in.json", "--contacts-per-second=100").summary["published"] == 60
    assert time.monotonic() - started > 0.5


def test_a_bad_record_is_named_and_once_mended_only_it_is_sent(world):
    Path("in.json").write_bytes(b"\n".join([results([1]), b'{"cut', results([None]), results([4])]))
    job = world.run("run", "in.json", ledger="ledger")
    assert (job.code, job.counts, job.summary["ended_by"]) == (
        1,
        {"republished": 2, "malformed": 2},
        "inputs_left",
    )
    assert [line["message_id"] for line in job.events("input") if "reason" in line] == [
        "in.json:2",
        "in.json:3",
    ]

    Path("in.json").write_bytes(b"\n".join(results([number]) for number in (1, 2, 3, 4)))
    assert world.run("run", "in.json", ledger="ledger").code == 0
    assert (world.contacts(), world.take(ERRORS)) == ([1, 2, 3, 4], [])


@pytest.mark.parametrize("choice", ["keep", "discard"])
@pytest.mark.parametrize(
    ("failures", "sent"),
    [(([], [2]), [1, 3]), (([2], []), [1, 3]), (([], [1, 2]), [3]), (([1], [2]), [3])],
    ids=str,
)
def test_of_records_that_disagree_only_the_contacts_that_failed_in_none_are_sent(
    world, failures, sent, choice
):
    Path("a").write_bytes(results([1, 2], failures[0]))
    Path("b").write_bytes(results([3]) + b"\n" + results([1, 2], failures[1]))
    job = world.run("run", "a", "b", repeats=choice)
    assert (job.code, world.contacts()) == (1, sent)
    assert job.counts == {"republished": len(sent), "held": 3 - len(sent)}
    assert "a:1 and b:2 have one request, and disagree about contact" in str(job.events("input"))


def test_a_third_record_can_dispute_what_the_first_two_agree_on(world):
    Path("in.json").write_bytes(b"\n".join(results([1, 2, 3], failed) for failed in ([], [2], [3])))
    assert (world.run("in.json").code, world.contacts()) == (1, [1])


def test_a_withheld_contact_is_sent_once_the_record_that_disputed_it_is_removed(world):
    Path("in.json").write_bytes(results([1, 2]) + b"\n" + results([1, 2], [2]))
    assert (world.run("in.json").code, world.contacts()) == (1, [1])
    Path("in.json").write_bytes(results([1, 2]))
    assert (world.run("in.json").code, world.contacts()) == (0, [2])


def test_a_record_that_is_held_for_its_failures_holds_the_others_of_its_request(world):
    Path("app.log").write_bytes(b"INFO got %s\nERROR %s failures=[2]\n" % (results([1, 2]), results([1, 2])))
    job = world.run("app.log")
    assert (job.code, job.counts, world.contacts()) == (1, {"held": 2}, [])


@pytest.mark.parametrize("flag", ["--max-inputs=1", "--only=in.json:1"])
def test_a_record_that_the_run_would_not_reach_can_disagree_too(world, flag):
    Path("in.json").write_bytes(b"\n".join([results([1, 2]), results([3]), results([1, 2], [2])]))
    job = world.run("in.json", flag)
    assert (job.code, job.summary["withheld"], world.contacts()) == (1, 1, [1])


@pytest.mark.parametrize("way_out", ["remove the wrong one", "name the right one"])
def test_either_way_out_of_a_disagreement_sends_the_right_record(world, way_out):
    Path("in.json").write_bytes(results([1, 2], [1, 2]) + b"\n" + results([1, 2], [2]))
    assert world.run("in.json").counts == {"held": 2}
    if way_out == "remove the wrong one":
        Path("in.json").write_bytes(results([1, 2], [2]))
        job = world.run("in.json")
    else:
        job = world.run("in.json", "--only=in.json:2", "--repeats=send-new")
    assert (job.code, world.contacts()) == (0, [1])


@pytest.mark.parametrize("name", ["-", "pipe"])
def test_what_cannot_be_read_twice_is_checked_for_disagreement_too(world, command, name):
    lines = b"\n".join([results([1, 2]), results([3]), results([1, 2], [2])])
    if name == "pipe":
        os.mkfifo(name)
        threading.Thread(target=Path(name).write_bytes, args=[lines], daemon=True).start()
    done = command("run", name, stdin=lines, environ=world.environ())
    job = Finished(done.code, done.out + done.err)
    assert (job.code, job.counts, world.contacts()) == (1, {"republished": 2, "held": 1}, [1, 3])


@pytest.mark.parametrize("name", ["in.json", "-"])
def test_too_many_bad_records_end_the_first_reading_and_nothing_is_sent(world, command, monkeypatch, name):
    monkeypatch.setattr("republisher_job.sources.files.MAX_BAD_RECORDS", 50)
    lines = results([1]) + b'\n{"a":1}' * 60
    Path("in.json").write_bytes(lines)
    Path("later").symlink_to("nowhere")
    done = command("run", name, ".", stdin=lines, environ=world.environ())
    job = Finished(done.code, done.out + done.err)
    assert (job.code, list(job.counts), world.contacts()) == (1, ["malformed"], [])
    assert ":52, after 50 bad records." in job.events("error")[0]["message"]


def test_a_signal_while_waiting_for_standard_input_ends_the_run_without_a_crash(world):
    world.timers["pipeline.GRACE_SECONDS"] = 0.1
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*world.program(), "-"], env=world.environ(), **pipes) as process:
        process.stdin.write(b" " * 200_000)  # more than a pipe holds, so the job has begun to read
        process.stdin.flush()
        process.terminate()
        assert (process.wait(120), json.load(process.stdout)["ended_by"]) == (1, "signal")


def test_the_command_for_a_files_repeats_works_although_a_variable_names_a_subscription(world):
    Path("in.json").write_bytes(results([1]) + b"\n" + results([1]))
    kept = world.run("in.json", subscription="dead")
    assert world.run(*kept.remedy("discard")).summary["discarded"] == 1


def test_a_run_is_not_done_until_it_has_found_every_input_that_it_was_given(world):
    Path("in.json").write_bytes(results([1]))
    job = world.run("in.json", "--only=in.json:1", "--only=in.json:9")
    assert (job.code, job.summary["ended_by"], world.contacts()) == (1, "not_found", [1])


def test_nothing_is_sent_if_a_later_file_is_missing(world):
    Path("in.json").write_bytes(b"\n".join(results([number]) for number in range(50)))
    assert (world.run("in.json", "gone.json").code, world.contacts()) == (2, [])


def test_tasks_share_the_files_and_no_two_send_the_same_contact(world, bucket, request):
    world.project = "shares"  # the topic's full path is part of the hash that shares the requests out
    world.create(OUTPUT)
    request.addfinalizer(lambda: world.delete(OUTPUT))
    for name, failures in ("a.json", [-1]), ("b.json", []):
        Path(name).write_bytes(b"\n".join(results([number, -1], failures) for number in range(40)))
    both = {"ledger": f"gs://{bucket.name}", "CLOUD_RUN_TASK_COUNT": 2, "repeats": "send-new"}
    tasks = [world.start("run", "a.json", "b.json", CLOUD_RUN_TASK_INDEX=n, **both) for n in (0, 1)]
    taken = [task.finish().summary["republished"] for task in tasks]
    assert (sum(taken), min(taken) > 20) == (80, True)
    assert world.contacts() == [-1] * 40 + list(range(40))


def test_inputs_with_an_ordering_key_go_in_the_order_of_the_file(world):
    def first_is_slow(request, forward):
        time.sleep(0.2 if request.messages[0].data == b'{"contactId":0}' else 0)
        return forward()

    world.layer.hooks["Publish"] = first_is_slow
    Path("in.json").write_text("\n".join(pulled(results([n]), orderingKey="k") for n in range(20)))
    world.run("run", "in.json")
    sent = [json.loads(m.data)["contactId"] for call in world.layer.calls["Publish"] for m in call.messages]
    assert sent == list(range(20))


@pytest.mark.parametrize("name", ["in.json", "exports"])
def test_a_file_needs_no_command(world, name):
    Path(name).write_bytes(results([1]))
    assert (world.run(name).code, world.contacts()) == (0, [1])


def test_a_file_that_lists_its_failures_under_another_key_sends_nothing(world, command):
    Path("in.json").write_bytes(results([1, 2], [2]).replace(b"failures", b"failed_contacts"))
    job = world.run("in.json")
    assert (job.code, job.counts, job.summary["ended_by"]) == (1, {"held": 1}, "inputs_left")
    for name in "inspect", "submit":
        done = command(name, "in.json", environ=world.environ())
        assert (done.code, done.out, "--failures-field=failed_contacts" in done.err) == (1, "", True)
    assert world.layer.calls["Publish"] == []


def test_a_missing_or_empty_file_is_not_a_finished_replay(world):
    job = world.run("run", "gone.json")
    assert (job.code, job.summary["work_may_remain"]) == (2, True)
    Path("empty.json").write_text("[]")
    job = world.run("run", "empty.json")
    assert (job.code, job.summary["ended_by"]) == (1, "no_records")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["in.json", "--subscription=dead"], "Give files or --subscription, not both."),
        (["--attribute=mode=tx"], "--attribute is for files. To choose among inputs, use --where."),
    ],
)
def test_flags_that_would_do_nothing_are_refused(command, arguments, message):
    done = command("run", "--project=p", *arguments)
    assert (done.code, json.loads(done.err)["message"]) == (2, message)
