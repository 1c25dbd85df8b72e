"""A record is read whole, or nothing of it is sent. The files in samples/ are made up."""

# ruff: noqa: E501  (a sample record reads best on one line)

import base64
import json
import random
from datetime import UTC, datetime
from pathlib import Path

import pytest

from republisher_job.contract.decision import Republish, decide_record
from republisher_job.contract.message import first_published
from republisher_job.settings import JobSettings
from republisher_job.sources import files
from tests.republisher.test_inspect import alert, table
from tests.republisher.world import INPUT, results

SAMPLES = Path(__file__).with_name("samples")
ONE = {"campaignId": 7, "contactId": 1}
ZOE = ONE | {"name": "Zoë Tester", "link": "https://example.org/?a=1&b=2"}
TX, BULK = {"mode": "tx"}, {"mode": "bulk"}


def outputs(done):
    return [(line["data"], line["attributes"]) for line in map(json.loads, done.out.splitlines())]


SENT = {
    "alert.json": [(ONE, {})],
    "bq-raw-micros.avro": [(ONE | {"name": "Zoë Tester"}, TX)],
    "bq-zoneless-time.json": [(ONE, TX)],
    "cloudevent.json": [(ONE, TX)],
    "csv-mode-col.csv": [({"contactId": 1}, BULK)],
    "dlq-window.json": [({"c": 1, "contactId": 1}, TX), ({"c": 2, "contactId": 2}, TX)],
    "flat-log.json": [(ONE, BULK)],
    "log-attrs-text.txt": [(ONE, BULK | {"group": "vip"})],
    "log-rest-entries.json": [(ONE, {}), (ONE | {"campaignId": 8}, {})],
    "log-two-copies.json": [(ONE, TX | {"group": "vip"})],
    "logs-explorer.csv": [(ONE, {})],
    "pasted-line.txt": [(ONE, {})],
    "push-body.json": [(ONE, TX)],
    "python-bytes-ascii.log": [(ZOE, {})],
    "python-bytes-go.log": [(ZOE, {})],
}
NOT_SENT = {
    "bq-tsv-paste.tsv": "may be attributes (mode)",
    "bq-use-table-schema.json": "makes its numbers into strings",
    "csv-json-col.csv": "the payload's column is named data",
    "gcloud-default-table.txt": "--format=json",
    "log-analytics-row-bigid.json": "Cloud Logging has already rounded",
    "log-failures-sibling.json": "beside its payload (failures) may name failed contacts",
    "log-sibling.txt": "beside its payload (failures) may name failed contacts",
    "log-sink-bigquery.json": "pass --accept-lowercase-keys",
    "null-failures-other.json": "pass --failures-field=errors",
    "pasted-nbsp.txt": "no-break spaces",
}


@pytest.mark.parametrize("name", SENT)
def test_a_sample_gives_its_outputs(command, name):
    done = command("inspect", str(SAMPLES / name))
    assert (done.code, outputs(done)) == (0, SENT[name])


@pytest.mark.parametrize("name", NOT_SENT)
def test_a_sample_in_doubt_gives_no_output_and_names_the_cause(command, name):
    done = command("inspect", str(SAMPLES / name))
    assert (done.code, done.out) == (1, "")
    assert NOT_SENT[name] in done.err


def test_a_request_that_was_logged_at_each_attempt_gives_one_output(command):
    assert outputs(command("inspect", str(SAMPLES / "flat-log-retries.jsonl"))) == [(ONE, {})]


def test_two_attempts_that_disagree_send_a_contact_once_and_say_so(command):
    done = command("inspect", str(SAMPLES / "two-attempts.jsonl"))
    assert (done.code, outputs(done)) == (1, [(ONE, {})])
    assert "disagree about contact 2" in done.err


def test_so_does_a_run_however_often_it_is_repeated(world):
    for sent in [1], []:
        job = world.run("run", str(SAMPLES / "two-attempts.jsonl"))
        assert (job.code, world.contacts()) == (1, sent)
        assert "disagree about contact 2" in job.events("input")[0]["reason"]


NONE_FAILED, ALL_FAILED = results([2]), results([2], [2])
IN_BOTH_ORDERS = pytest.mark.parametrize("pair", [(NONE_FAILED, ALL_FAILED), (ALL_FAILED, NONE_FAILED)])
PREVIEWS = pytest.mark.parametrize("verb", [["inspect"], ["submit", "--dry-run", "--project=p"]])


@IN_BOTH_ORDERS
@PREVIEWS
def test_a_record_in_which_every_contact_failed_can_disagree_too(command, verb, pair):
    done = command(*verb, "-", stdin=b"\n".join(pair))
    assert (done.code, "disagree about contact 1 of the list" in done.err) == (1, True)
    assert ("stdin:1 and stdin:2 have one request" in done.err, done.out) == (True, "")
    assert command(*verb, "-", stdin=b"\n".join([ALL_FAILED] * 2)).code == 0


@PREVIEWS
@pytest.mark.parametrize("pair", [(SAMPLES / "two-attempts.jsonl").read_bytes(), NONE_FAILED + ALL_FAILED])
def test_no_flag_is_advised_for_records_that_disagree_and_discarding_one_hides_nothing(command, verb, pair):
    for flags in [], ["--repeats=discard"]:
        done = command(*verb, "-", *flags, stdin=pair)
        assert (done.code, "disagree about contact" in done.err) == (1, True)
        assert "remove the wrong record" in done.err
        assert ("--repeats" in done.err, "--skip-bad" in done.err) == (False, False)


@IN_BOTH_ORDERS
@pytest.mark.parametrize("choice", ["send", "discard"])
def test_a_later_run_still_knows_that_every_contact_failed_and_its_commands_settle_it(world, pair, choice):
    Path("first").write_bytes(pair[0])
    Path("second").write_bytes(pair[1])
    assert (world.run("run", "first").code, world.contacts()) == (0, [2] if pair[0] == NONE_FAILED else [])
    kept = world.run("run", "second")
    assert (kept.code, kept.counts, world.contacts()) == (1, {"repeat": 1}, [])
    assert world.run(*kept.remedy(choice)).code == 0
    assert world.run("run", "first", "second").code == 0
    assert world.contacts() == ([2] if (pair[1], choice) == (NONE_FAILED, "send") else [])


def test_submit_sends_neither_of_two_attempts_that_disagree_even_if_it_skips_bad_records(command, world):
    done = command("submit", str(SAMPLES / "two-attempts.jsonl"), "--skip-bad", environ=world.environ())
    assert (done.code, "disagree about contact 2" in done.err, world.take(INPUT)) == (1, True, [])


def test_nor_does_it_send_a_record_whose_request_another_holds_in_doubt(command, world):
    log = b"INFO got %s\nERROR %s failures=[2]\n" % (results([1, 2]), results([1, 2]))
    done = command("submit", "-", "--skip-bad", stdin=log, environ=world.environ())
    assert (done.code, world.take(INPUT)) == (1, [])


def test_the_command_that_sends_a_repeat_leaves_the_other_records_of_its_line(world):
    Path("in.json").write_bytes(b"[%s]" % b",".join(results([contact]) for contact in (1, 1, 2)))
    job = world.run("run", "in.json", "--ledger=off")
    assert (job.code, world.contacts()) == (1, [1, 2])
    assert (world.run(*job.remedy("send")).code, world.contacts()) == (0, [1])


def test_a_spreadsheets_titles_are_read_and_its_rounded_message_ids_are_not(tmp_path):
    titles = ["Message Id", "Publish Time", "Ordering Key", "Data", "Attributes"]
    rows = [["1.23457E+15", f"2026-03-0{day} 09:30:00", "k", PAYLOAD, json.dumps(TX)] for day in "12"]
    (tmp_path / "in.csv").write_text(table(titles, *rows))
    first, second = (message for _, message in files.read([str(tmp_path)]))
    assert (first.attributes, first.ordering_key, first.publish_time.day) == (TX, "k", 1)
    assert first.id != second.id


@pytest.mark.parametrize(
    ("name", "minutes"),
    [("bq-raw-micros.avro", [30]), ("bq-zoneless-time.json", [30]), ("dlq-window.json", [40, 40])],
)
def test_a_sample_has_the_time_of_its_first_publication(name, minutes):
    times = [message.publish_time for _, message in files.read([str(SAMPLES / name)])]
    assert times == [datetime(2026, 3, 1, 9, minute, tzinfo=UTC) for minute in minutes]


def test_a_run_filters_the_samples_by_that_time_and_sends_none_that_is_held(world):
    timed = [
        str(SAMPLES / name) for name in ("bq-raw-micros.avro", "bq-zoneless-time.json", "dlq-window.json")
    ]
    job = world.run(
        "run", *timed, "--published-after=2026-03-01T00:00:00Z", "--published-before=2026-03-01T10:00:00Z"
    )
    assert (job.code, job.counts) == (0, {"republished": 4})
    Path("good.json").write_bytes(results([9]))
    job = world.run("run", str(SAMPLES / "log-sibling.txt"), "good.json")
    assert (job.code, job.counts) == (1, {"held": 1, "republished": 1})
    assert world.contacts() == [1, 1, 1, 2, 9]


@pytest.mark.parametrize("text", ["yesterday", "2026-03-01T09:40:00"])
def test_a_dead_letter_whose_first_time_cannot_be_read_has_none(text):
    assert first_published({"CloudPubSubDeadLetterSourceTopicPublishTime": text}, datetime.now(UTC)) is None


PAYLOAD = results([1, 2]).decode()  # it names no failure
CONFIRMED = results([1, 2, 3], [3]).decode()
ESCAPED = results([1], name="Zoë").decode()
OTHER = results([8]).decode()
FAILED = "may name failed contacts"


def entry(**fields):
    return json.dumps({"jsonPayload": fields})


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (f"{PAYLOAD} failures=[2]", FAILED),
        (f"{PAYLOAD}{' ' * 50}failures=[2]", FAILED),
        (f'{PAYLOAD} {{"failures":[2]}}', FAILED),
        (f'{CONFIRMED},{{"level":"error","failures":[2]}}', FAILED),
        (f'{{"failures":[2]}} {PAYLOAD}', FAILED),
        (f'{PAYLOAD}\n  {{"failures":[2]}}', FAILED),
        (f"ERROR payload={PAYLOAD} failures=2", FAILED),
        (f"{PAYLOAD}\n  failures=[2]", FAILED),
        (f"ERROR {PAYLOAD}\n  failures:\n  - 2", FAILED),
        (f"ERROR payload={PAYLOAD} failures=0,2", FAILED),
        (f"ERROR payload={PAYLOAD} skipped=(2,)", FAILED),
        (f"ERROR contactId=2 bounced payload={PAYLOAD}", FAILED),
        (entry(body=PAYLOAD, contactId=2, error="bounced"), FAILED),
        (json.dumps({"textPayload": PAYLOAD, "failures": [2]}), FAILED),
        (json.dumps(json.loads(PAYLOAD) | {"failures": 2}), FAILED),
        (f"ERROR attributes.customerId=100 payload={PAYLOAD}", "may be attributes (customerId)"),
        (f"ERROR could not reach [2] in {PAYLOAD}", FAILED),
        (f'ERROR payload={PAYLOAD} skipped=[{{"contactId":2}}]', FAILED),
        (f"ERROR payload={PAYLOAD} outcomes=map[1:true 2:false]", FAILED),
        (f'ERROR payload={PAYLOAD} data={{"failures":[2]}}', FAILED),
        (f"ERROR payload={CONFIRMED} failures=[2]", FAILED),
        (entry(body=PAYLOAD, result={"ids": [2]}), FAILED),
        (entry(body=PAYLOAD, msg="gave up, skipped: [2]"), FAILED),
        (entry(body=CONFIRMED, result={"failures": [2]}), FAILED),
        (json.dumps({"data": PAYLOAD, "failures": [2]}), FAILED),
        (table(["data", "skipped"], [PAYLOAD, "[2]"]), FAILED),
        (alert(summary=PAYLOAD, metric={"labels": {"failures": "2"}}), FAILED),
        (f"ERROR orderingKey=k payload={PAYLOAD}", "may be attributes (orderingKey)"),
    ],
)
def test_a_record_with_more_beside_its_payload_is_held_until_it_is_sent_anyway(command, record, cause):
    done = command("inspect", "-", stdin=f"{record}\n".encode())
    assert (done.code, done.out, cause in done.err) == (1, "", True)
    done = command("inspect", "-", "--send-anyway", stdin=record.encode())
    assert (done.code, [data["contactId"] for data, _ in outputs(done)]) == (0, [1, 2])


@pytest.mark.parametrize(
    "record",
    [
        f"ERROR mode=bulk payload={CONFIRMED}",
        f"ERROR attrs=map[mode:bulk] payload={CONFIRMED}",
        f"ERROR {{'attributes': {{'mode': 'bulk'}}, 'data': b'{CONFIRMED}'}}",
        f'{PAYLOAD}\t{{"mode":"bulk"}}',
        f'{PAYLOAD} {{"mode":"bulk"}}',
        entry(body=PAYLOAD, mode="bulk"),
        entry(body=PAYLOAD, messageAttributes=BULK),
        entry(body=CONFIRMED, headers=BULK),
        entry(mode="bulk", **json.loads(PAYLOAD)),
        json.dumps({"textPayload": PAYLOAD, "labels": BULK}),
        table(["data", "mode"], [PAYLOAD, "bulk"]),
        table(["data", "attributes_mode"], [PAYLOAD, "bulk"]),
        table(["data", "message_attributes"], [PAYLOAD, "mode=bulk"]),
        table(["textPayload", "mode"], [PAYLOAD, "bulk"]),
        f"ERROR mode:  bulk payload={PAYLOAD}",
        table(["Data", "Mode"], [PAYLOAD, "bulk"]),
    ],
)
def test_what_may_be_an_attribute_holds_the_record_until_it_is_given(command, record):
    for flags in [], ["--attribute=mode=tx"]:
        done = command("inspect", "-", *flags, stdin=record.encode())
        assert (done.code, done.out, "may be attributes (mode)" in done.err) == (1, "", True)
    done = command("inspect", "-", "--attribute=mode=bulk", stdin=record.encode())
    assert outputs(done) == [({"contactId": 1}, BULK), ({"contactId": 2}, BULK)]


@pytest.mark.parametrize(
    "record",
    [
        f"Mar  1 09:30:00 host svc[2]: ERROR attempt=2 failures=0 tags=[] payload={PAYLOAD}",
        f"[2026-03-01 09:30:00] [ERROR] [main] payload='{PAYLOAD}' err=\"timeout\"",
        f"09:1:2 ERROR payload={PAYLOAD}",
        json.dumps({"textPayload": PAYLOAD, "resource": {"labels": {"group": "a"}}, "labels": {"pod": "a"}}),
        f"ERROR failures=[3] count=1 tags=[a b] payload={CONFIRMED}",
        entry(msg=f"failed: {PAYLOAD}", attempt=2, **json.loads(PAYLOAD)),
        json.dumps({"level": "error", "message": json.loads(PAYLOAD)}),
        entry(message=f"failed: {PAYLOAD[:60]}...", body=PAYLOAD),
    ],
)
def test_plain_values_and_copies_beside_a_payload_hold_nothing(command, record):
    done = command("inspect", "-", stdin=record.encode())
    assert (done.code, outputs(done)) == (0, [({"contactId": 1}, {}), ({"contactId": 2}, {})])


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (entry(first=PAYLOAD, second=CONFIRMED), "payloads that differ"),
        (entry(a={"data": PAYLOAD, "attributes": TX}, b={"data": PAYLOAD, "attributes": BULK}), "two values of one attribute"),
        (f'{PAYLOAD} {{"failures":[2', "not JSON"),
        (f"ERROR {OTHER} and {PAYLOAD[:-9]}", "cut short"),
        (entry(a=OTHER, b=base64.b64encode(PAYLOAD.encode()).decode()[:85]), "cut short"),
        (alert(summary=PAYLOAD[:-9], documentation={"content": OTHER}), "cut short"),
        (f"ERROR cannot push {ESCAPED!r}", "its backslashes or apostrophes may have been doubled"),
        ("ERROR {Success:true OriginalRequest:{Data:[{ContactID:1}]}}", "holds no JSON object with that key"),
        (f"ERROR {PAYLOAD.replace(chr(34), '&quot;')}", "holds no JSON object with that key"),
    ],
)  # fmt: skip
def test_a_record_that_cannot_be_read_exactly_is_refused_whatever_the_flags(command, record, cause):
    done = command("inspect", "-", "--send-anyway", stdin=f"INFO started\n{record}\n".encode())
    assert (done.code, done.out) == (1, "")
    assert done.err.startswith("stdin:2: ")
    assert cause in done.err.splitlines()[0]


@pytest.mark.parametrize(
    "unrelated",
    ['INFO sent contactId=5 to {"a":[1]}', '{"level":"info","data":{"a":1}}', '{"textPayload":"up"}'],
)
def test_a_logs_unrelated_lines_are_no_bad_records_unless_there_is_nothing_else(command, unrelated):
    log = f"{unrelated}\n" * 1001
    done = command("inspect", "-", stdin=f"{log}ERROR payload={OTHER}\n{log}".encode())
    assert (done.code, outputs(done), "Inputs: 1 read" in done.err) == (0, [({"contactId": 8}, {})], True)
    done = command("inspect", "-", stdin=log.encode())
    assert done.code == 1
    assert done.err.startswith("stdin:1: no record holds JSON with an originalRequest;")


def test_a_damaged_sample_gives_faults_or_outputs_that_are_json(tmp_path):
    rng, path, settings = random.Random(1), tmp_path / "in", JobSettings()
    noise = [
        b"",
        b'"',
        b"\\",
        b"{",
        b"}",
        b"[",
        b"]",
        b",",
        b"\n",
        b"\r",
        b"'",
        b"\xff",
        b"\\ud800",
        b"=",
        b"null",
    ]
    sent = 0
    for sample in sorted(SAMPLES.iterdir()) * 40:
        content = sample.read_bytes()
        at = rng.randrange(len(content))
        path.write_bytes(content[:at] + rng.choice(noise) + content[at + rng.choice([0, 1, 5, 999]) :])
        for _, found in files.read([str(path)]):
            decision = found if isinstance(found, Exception) else decide_record(found, {}, settings)[1]
            if isinstance(decision, Republish):
                assert all(isinstance(json.loads(body), dict) for body, _ in decision.outputs())
                sent += 1
    assert sent > 50


def ids(path, *lines):
    path.write_text("\n".join(lines))
    return [found.id for _, found in files.read([str(path)]) if not isinstance(found, Exception)]


def test_a_record_is_known_by_its_message_id_or_its_time_or_its_file(tmp_path):
    here, there = tmp_path / "a", tmp_path / "b"
    assert ids(here, json.dumps({"message": {"data": PAYLOAD, "messageId": "9"}})) == ["9"]
    assert ids(here, f"ERROR {json.dumps({'ID': '9', 'Data': PAYLOAD})}") == ["9"]

    early, late = (
        json.dumps({"textPayload": PAYLOAD, "timestamp": f"2026-03-0{day}T09:30:00Z"}) for day in "12"
    )
    assert ids(here, early, late) == ids(there, late, early)[::-1]
    assert len(set(ids(here, early, late))) == 2

    twice = ids(here, PAYLOAD, PAYLOAD)
    assert ids(here, "{broken", PAYLOAD, PAYLOAD) == twice
    assert len({*twice, *ids(there, PAYLOAD)}) == 3
