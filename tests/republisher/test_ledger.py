"""With a ledger, a replay is safe to repeat. Most tests run on a folder and on a bucket."""

import json
import os
import random
import subprocess
import sys
import threading
import time
from collections import Counter
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from republisher_job.run.ledger_bucket import BucketLock
from tests.republisher.strict import Fault
from tests.republisher.world import INPUT, OUTPUT, Finished, eventually, results

LOCK = "republisher_job.run.ledger_bucket"


class Folder:
    def __init__(self, path):
        self.place = str(path)

    def files(self):
        return {str(path): path.read_bytes() for path in Path(self.place).glob("sent/*")}

    def write(self, name, content):
        Path(self.place, "sent", name).write_bytes(content)

    def delete(self, name):
        Path(name).unlink()


class Bucket:
    def __init__(self, bucket):
        self.place, self._bucket = f"gs://{bucket.name}/ledger", bucket

    def files(self):
        return {
            blob.name: blob.download_as_bytes() for blob in self._bucket.list_blobs(prefix="ledger/sent/")
        }

    def write(self, name, content):
        self._bucket.blob(f"ledger/sent/{name}").upload_from_string(content)

    def delete(self, name):
        self._bucket.blob(name).delete()


@pytest.fixture(params=["folder", "bucket"])
def ledger(request, tmp_path):
    return (
        Bucket(request.getfixturevalue("bucket"))
        if request.param == "bucket"
        else Folder(tmp_path / "ledger")
    )


def hold_publishes(world):
    """Make publishes wait for the event that is returned. The list gets each waiting request."""
    go, waiting = threading.Event(), []

    def hook(request, forward):
        waiting.append(request)
        world.layer.hang(until=go.is_set)
        return forward()

    world.layer.hooks["Publish"] = hook
    return go, waiting


def test_another_message_with_a_request_that_was_sent_is_kept_until_a_person_decides(world, ledger):
    people = ["ada@example.org", "bob@example.org", "eve@example.org"]
    world.put(results(people, people[1:], text="Hello"))
    assert world.run(ledger=ledger.place).summary["published"] == 1

    world.put(results(people, people[2:], text="Hello"))
    kept = world.run(ledger=ledger.place)
    assert (kept.code, kept.counts, kept.summary["ended_by"]) == (1, {"repeat": 1}, "inputs_left")
    assert "the two disagree about contact 2 of the list (not sent then)" in kept.events("input")[0]["reason"]
    assert (world.contacts(), world.acked()) == (people[:1], 1)

    world.put(results([9]))  # the commands leave it alone
    job = world.run(*kept.remedy("send-new"))
    assert (job.code, job.counts, job.summary["already_sent"]) == (0, {"republished": 1, "filtered": 1}, 1)
    assert (world.contacts(), [message.data for message in world.take(INPUT)]) == (
        people[1:2],
        [results([9])],
    )

    for choice, outcome, sent in ("send", "republished", people[:2]), ("discard", "discarded", []):
        world.put(results(people, people[2:], text="Hello"))
        job = world.run(*world.run(ledger=ledger.place).remedy(choice))
        assert (job.code, job.counts, world.contacts(), world.take(INPUT)) == (0, {outcome: 1}, sent, [])
    stored = b"".join(ledger.files().values())
    assert stored.startswith(b"republisher-ledger 2\n")
    assert b"example" not in stored
    assert b"Hello" not in stored


@pytest.mark.parametrize(("choice", "copies"), [("send", 2), ("discard", 1)])
@pytest.mark.parametrize("place", ["ledger", "off"])
def test_the_printed_commands_settle_many_repeats_with_or_without_a_ledger(world, place, choice, copies):
    world.put(*[results([number]) for number in range(25)] * 2)
    world.hide_leases_for(1)
    kept = world.run(f"--ledger={place}")
    assert (kept.code, kept.counts) == (1, {"republished": 25, "repeat": 25})
    assert ("--only=repeats" in kept.remedy(choice)) == (place == "ledger")
    assert world.run(*kept.remedy(choice)).code == 0
    assert (world.contacts(), world.take(INPUT)) == (sorted([*range(25)] * copies), [])


def test_the_discard_command_sends_nothing_and_works_in_a_shell_with_no_setting(world):
    world.create("out.tx")
    for failures in [2], []:
        world.put(results([1, 2], failures), attributes={"mode": "tx"})
    kept = world.run(topic_name="out.{mode}", allowed_topics="out.tx", ledger="my ledger")
    (line,) = [line for line in kept.events("repeats") if line["command"].endswith("=discard")]
    bare = {"PATH": f"{Path(sys.executable).parent}:{os.defpath}", "PUBSUB_EMULATOR_HOST": world.layer.host}
    assert subprocess.run(line["command"], shell=True, env=bare, capture_output=True).returncode == 0
    assert (world.contacts("out.tx"), world.take(INPUT)) == ([1], [])


def test_other_attributes_make_another_input_in_a_later_run_too(world):
    for customer in "100", "200":
        world.put(results([1]), attributes={"customerId": customer})
        assert world.run().code == 0
    assert sorted(message.attributes["customerId"] for message in world.take(OUTPUT)) == ["100", "200"]


def test_a_file_and_a_dead_letter_with_the_same_payload_are_one_request(world):
    attributes = {"CloudPubSubDeadLetterSourceDeliveryCount": "5", "mode": "tx"}
    world.put(results([1, 2], price=7, b=2), attributes=attributes)
    world.run()
    logged = {"originalRequest": {"data": [{"contactId": 1}, {"contactId": 2}], "b": 2, "price": 7.0}}
    Path("my log.json").write_text(json.dumps({"jsonPayload": {"results": logged}}, indent=2))
    arguments = "run", "my log.json", "--attribute=mode=tx"
    kept = world.run(*arguments)
    assert (kept.code, kept.counts) == (1, {"repeat": 1})
    assert world.run(*kept.remedy("discard")).counts == {"discarded": 1}
    job = world.run(*arguments)
    assert (job.code, job.counts, world.contacts()) == (0, {"duplicate": 1}, [1, 2])


def test_the_ledger_is_on_by_default_for_each_project_and_says_when_it_is_new(world, tmp_path):
    Path("in.json").write_bytes(results([1]))
    first, second, mistyped = world.run("in.json"), world.run("in.json"), world.run("in.json", "--ledger=lgr")
    assert [job.counts for job in (first, second)] == [{"republished": 1}, {"duplicate": 1}]
    assert list((tmp_path / "state/republisher" / world.project / "sent").iterdir())
    assert "new" not in second.text
    (line,) = mistyped.events("ledger")
    assert (line["severity"], line["message"].startswith("The ledger lgr is new")) == ("WARNING", True)
    assert "The ledger was new." in mistyped.summary["message"]
    off = world.run("in.json", "--ledger=off")
    assert (off.counts, Path("off").exists()) == ({"republished": 1}, False)
    assert "The ledger is off" in off.events("ledger")[0]["message"]


def test_another_request_or_topic_is_sent_and_resend_sends_regardless(world):
    world.create("elsewhere")
    for campaign, flags in (7, ()), (8, ()), (7, ("--topic-name=elsewhere",)), (7, ("--resend",)):
        world.put(results([1], campaign=campaign))
        job = world.run(*flags, "--ledger=ledger", "--max-inputs=1")
    assert (world.contacts(), world.contacts("elsewhere")) == ([1, 1, 1], [1])
    assert job.events("ledger")[0]["message"] == "--resend: contacts are sent even if ledger has them."


def test_results_for_one_request_that_arrive_together_send_each_contact_once(world, ledger):
    world.put(*(results(range(30), [n, n + 1], campaign=n % 2) for n in range(25)))
    job = world.run("--repeats=send-new", ledger=ledger.place)
    assert (job.code, world.contacts(), world.acked()) == (0, sorted([*range(30)] * 2), 25)


def test_an_input_that_was_cut_off_resumes_after_its_last_confirmed_contact(world, ledger):
    def second_fails(request, forward):
        if world.layer.calls["Publish"]:
            raise Fault("FAILED_PRECONDITION")
        return forward()

    world.put(results(range(1500), [7]))
    world.layer.hooks["Publish"] = second_fails
    assert world.run(ledger=ledger.place).counts == {"released": 1}
    world.layer.hooks.clear()
    assert world.run(ledger=ledger.place).summary["already_sent"] == 1000
    assert world.contacts() == [number for number in range(1500) if number != 7]


def test_a_cancelled_run_starts_no_publish_that_it_cannot_record(world, tmp_path):
    started = threading.Event()

    def answer_slowly(request, forward):
        reply = forward()
        started.set()
        time.sleep(6.5)  # past the first half of the grace, so a second one would end too late
        return reply

    world.timers |= {"pipeline.GRACE_SECONDS": 12, "pipeline.LAST_PUBLISH_SECONDS": 6}
    world.put(results(range(2100)))
    world.layer.hooks["Publish"] = answer_slowly
    job = world.start(ledger=str(tmp_path))
    assert started.wait(60)
    job.process.terminate()
    assert job.finish().counts == {"released": 1}
    world.layer.hooks.clear()
    world.run(ledger=str(tmp_path))
    assert world.contacts() == list(range(2100))


def test_a_dry_run_writes_nothing(world, ledger):
    world.put(results([1]))
    assert world.run("--dry-run", ledger=ledger.place).summary["kept"] == 1
    assert ledger.files() == {}


def test_a_ledger_that_cannot_be_read_stops_the_run_before_it_takes_anything(world, ledger):
    world.run(ledger=ledger.place)
    ledger.write("newer", b"republisher-ledger 3\n")
    world.put(results([1]))
    job = world.run(ledger=ledger.place)
    assert (job.code, job.counts, world.contacts()) == (2, {}, [])
    assert "sent/newer is not a ledger file of version 1 or 2" in job.events("error")[0]["message"]


def test_a_place_that_cannot_hold_a_ledger_is_named(world, bucket, storage):
    world.put(results([1]))
    Path("file").touch()
    assert "Cannot use file/locks for the ledger: Not a directory" in world.run(ledger="file").text
    assert "gs://missing/ledger does not exist" in world.run(ledger="gs://missing/ledger").text
    storage.hook = lambda method, _: 403 if method == "POST" else None
    job = world.run(ledger=f"gs://{bucket.name}")
    assert (job.code, world.layer.calls["delivered"]) == (2, [])
    assert "Grant this account roles/storage.objectUser on the bucket." in job.text


def test_a_ledger_that_cannot_be_written_stops_the_run_before_it_sends_more(world, bucket, storage):
    storage.hook = lambda method, name: 403 if "sent/" in name and not name.endswith("/1") else None
    world.put(*(results([number]) for number in range(60)))
    job = world.run(ledger=f"gs://{bucket.name}", max_outstanding_messages=5)
    unrecorded = job.events("ledger")[-1]["unrecorded"]
    assert (job.code, world.acked(), 5 <= unrecorded <= 20) == (1, 5, True)
    assert job.summary["published"] == len(world.contacts()) == 5 + unrecorded
    assert "The ledger cannot be written" in job.events("error")[0]["message"]


def test_up_to_four_windows_are_published_while_a_record_is_written_and_none_is_acked(world, bucket, storage):
    def published():
        return sum(len(request.messages) for request in world.layer.calls["Publish"])

    def held_up(method, name):
        if "sent/" in name and not seen_while_stuck:
            eventually(lambda: published() >= 20)
            time.sleep(0.3)
            seen_while_stuck.extend([published(), world.acked()])

    seen_while_stuck = []
    storage.hook = held_up
    world.put(*(results([number]) for number in range(60)))
    assert world.run(ledger=f"gs://{bucket.name}", max_outstanding_messages=5).counts == {"republished": 60}
    assert seen_while_stuck == [20, 0]


@pytest.mark.parametrize("room", [5, 500], ids=["at the start", "midway"])
def test_a_full_disk_stops_the_run_and_says_how_many_contacts_the_next_one_doubles(world, room):
    limited = f"import resource; resource.setrlimit(resource.RLIMIT_FSIZE, ({room}, {room}))"
    command = world.program(limited)
    world.put(*(results([number]) for number in range(40)))
    done = subprocess.run(command, env=world.environ(ledger="ledger"), capture_output=True, text=True)
    job = Finished(done.returncode, done.stdout + done.stderr)  # which fails on any line that is not JSON
    assert (job.code, "File too large" in job.events("error")[0]["message"]) == (2 if room == 5 else 1, True)
    unrecorded = sum(line.get("unrecorded", 0) for line in job.events("ledger"))
    assert world.run(ledger="ledger").code == 0
    arrivals = Counter(world.contacts())
    assert (sorted(arrivals), arrivals.total() - 40) == (list(range(40)), unrecorded)
    assert unrecorded <= 40


def test_a_ledger_that_has_lost_records_or_files_stops_the_run(world, ledger):
    Path("in.json").write_bytes(b"\n".join(results([number]) for number in range(3)))
    world.run("in.json", "--max-inputs=3", ledger=ledger.place, max_outstanding_messages=1)
    path, whole = max(ledger.files().items(), key=lambda file: len(file[1]))
    header, first, second, third = whole.splitlines(keepends=True)
    damages = [bytes(len(whole)), header + first + bytes(len(second + third)), whole[:-5], header, b""]
    for content in [*damages, header + first + third, header + first + second, None]:
        ledger.delete(path)
        if content is None:
            for name in ledger.files():
                if Path(path).stem in name:
                    ledger.delete(name)
        else:
            ledger.write(Path(path).name, content)
        job = world.run("in.json", ledger=ledger.place)
        assert (job.code, job.counts) == (2, {})
        assert Path(path).stem in job.events("error")[0]["message"]
    assert world.contacts() == [0, 1, 2]


@pytest.mark.parametrize(("days_old", "code"), [(69, 2), (71, 0)])
def test_a_killed_runs_lost_object_is_noticed_unless_it_has_aged_out(world, bucket, days_old, code):
    group = f"{datetime.now(UTC) - timedelta(days=days_old):%Y%m%dT%H%M%SZ}-0123456789ab"
    bucket.blob(f"counts/{group}/1").upload_from_string("")
    for number in 1, 3:
        bucket.blob(f"sent/{group}/{number}").upload_from_string("republisher-ledger 2\n18706a80 aa:1:1\n")
    job = world.run(ledger=f"gs://{bucket.name}")
    assert (job.code, "has only 2 of its 3 records" in job.text) == (code, bool(code))


def test_a_second_execution_stops_and_names_the_first(world, ledger):
    go, waiting = hold_publishes(world)
    world.put(results([1]))
    first = world.start(ledger=ledger.place, CLOUD_RUN_EXECUTION="republisher-x7")
    eventually(lambda: waiting)
    Path("same.json").write_bytes(results([1]))
    second = world.run("run", "same.json", ledger=ledger.place, CLOUD_RUN_TASK_COUNT=2)
    assert (second.code, second.counts) == (2, {})
    assert "is in use by execution republisher-x7" in second.events("error")[0]["message"]
    go.set()
    assert first.finish().code == 0
    assert world.run("run", "same.json", ledger=ledger.place).counts == {"repeat": 1}
    assert world.contacts() == [1]


def test_a_run_that_loses_its_lock_sends_nothing_more(world, bucket, monkeypatch):
    keep_renewing, gave_up = BucketLock._keep_renewing, threading.Event()

    def take_the_lock_over(request, forward):
        bucket.blob("locks/0-of-1").delete()
        world.layer.hang(until=gave_up.is_set)
        return forward()

    monkeypatch.setattr(BucketLock, "_keep_renewing", lambda lock: (keep_renewing(lock), gave_up.set()))
    monkeypatch.setattr(f"{LOCK}.RENEW_SECONDS", 1.1)
    world.layer.hooks["Publish"] = take_the_lock_over
    world.put(*(results([number]) for number in range(3)))
    job = world.run(ledger=f"gs://{bucket.name}", max_outstanding_messages=1)
    assert (job.code, job.summary["published"]) == (1, 1)
    assert "was lost or could not be renewed" in job.events("error")[0]["message"]


def test_tasks_of_one_execution_do_not_both_send_a_contact(world):
    world.put(*(results([number]) for number in [*range(10)] * 3))
    tasks = [world.run(ledger="ledger", CLOUD_RUN_TASK_COUNT=2, CLOUD_RUN_TASK_INDEX=n) for n in (1, 0)]
    assert [task.summary["ended_by"] for task in tasks] == ["spare_task", "inputs_left"]
    assert world.contacts() == list(range(10))


def test_a_bucket_is_loaded_from_few_objects(world, bucket, storage, monkeypatch):
    monkeypatch.setattr(f"{LOCK}.WRITES_PER_GROUP", 20)
    Path("in.json").write_bytes(b"\n".join(results([number]) for number in range(50)))
    arguments = "run", "in.json", f"--ledger=gs://{bucket.name}"
    world.run(*arguments, "--max-inputs=50", max_outstanding_messages=1)  # which writes a line for each
    storage.calls.clear()
    assert world.run(*arguments).counts == {"duplicate": 50}
    assert len([name for _, name in storage.calls if name.startswith("sent/")]) == 3


@pytest.mark.parametrize("seed", [1, 2])
def test_sigkill_at_random_moments_loses_nothing_and_doubles_only_what_was_in_flight(
    world, ledger, storage, seed, monkeypatch
):
    chance = random.Random(seed)
    world.put(*(results(range(n, n + 3)) for n in range(0, 900, 3)))
    our_connections = set(storage.connections)
    job = world.start(ledger=ledger.place)
    publishes = chance.randrange(2, 25)
    eventually(lambda: world.layer.calls["Publish"])
    eventually(lambda: len(world.layer.calls["Publish"]) >= publishes, pause=0.001)
    time.sleep(chance.random() / 100)
    job.kill()
    eventually(lambda: storage.connections <= our_connections)
    world.layer.restart()
    world.layer.lapse_leases()

    # The same inputs come again, as if the operator were unsure how far the run had got.
    world.put(*(results(range(n, n + 3)) for n in range(0, 900, 3)))
    monkeypatch.setattr(f"{LOCK}.EXPIRY_SECONDS", 0.5)
    monkeypatch.setattr(f"{LOCK}.TRUSTED_SECONDS", 60)
    world.hide_leases_for(1)
    assert world.run("--repeats=send-new", ledger=ledger.place).code == 0
    arrivals = Counter(world.contacts(OUTPUT))
    assert sorted(arrivals) == list(range(900))
    assert arrivals.total() - 900 <= 4 * 10 * 3  # four times the ten outstanding inputs
