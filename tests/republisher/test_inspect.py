"""Every shape that an operator may have in hand gives the same outputs."""

# ruff: noqa: E501  (a sample record reads best on one line)

import base64
import codecs
import csv
import gzip
import io
import json
import subprocess
import sys
import tracemalloc
from pathlib import Path

import fastavro
import pytest

from republisher_job.sources.formats import split_json
from tests.republisher.world import results

# Its base64 needs both of the letters that differ between the two alphabets.
PAYLOAD = (
    '{"originalRequest":{"t":"é???>>>\u2028","data":[{"contactId":1,"p":19.90},{"contactId":2}]},'
    '"data":{"failures":[2]}}'
)
DATA = '{"t":"é???>>>\\u2028","contactId":1,"p":19.90}'
ATTRIBUTES = {"group": "007", "mode": "no"}
STANDARD = base64.b64encode(PAYLOAD.encode()).decode()
URL_SAFE = base64.urlsafe_b64encode(PAYLOAD.encode()).decode()
PRETTY = PAYLOAD.replace('{"', '{\n  "').replace(',"', ',\n  "').replace("]}", "]\n  }") + "\n"
PULLED = {"data": URL_SAFE, "attributes": ATTRIBUTES | {"googclient_deliveryattempt": "2"}, "messageId": "9"}
TIME = "2026-03-01T09:30:00.298Z"
PUSHED = {
    "message": PULLED | {"message_id": "9", "publishTime": TIME, "publish_time": TIME},
    "subscription": "s",
}
ROW = {"subscription_name": "s", "message_id": "9", "attributes": json.dumps(ATTRIBUTES)}


def table(*rows, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def alert(**incident):
    """A Monitoring notification of schema 1.2."""
    return json.dumps({"version": "1.2", "incident": {"incident_id": "0.a", "state": "open", **incident}})


def pulled(text):
    return json.dumps(
        {"message": {"data": base64.b64encode(text.encode()).decode(), "attributes": {"a": "b"}}}
    )


def avro(*rows, **options):
    kinds = {
        "data": "bytes",
        "subscription_name": "string",
        "attributes": {"type": "map", "values": "string"},
    }
    kinds["publish_time"] = {"type": "long", "logicalType": "timestamp-micros"}
    schema = {
        "type": "record",
        "name": "M",
        "fields": [{"name": name, "type": kinds[name]} for name in rows[0]],
    }
    fastavro.writer(written := io.BytesIO(), schema, rows, **options)
    return written.getvalue()


WITH_ATTRIBUTES = {
    "gcloud json": json.dumps([{"ackId": "a", "message": PULLED}], indent=2),
    "gcloud yaml": f"---\nackId: a\nmessage:\n  attributes:\n    group: 007\n    mode: no\n  data: {URL_SAFE}\n",
    "rest pull": json.dumps({"receivedMessages": [{"ackId": "a", "message": PULLED | {"data": STANDARD}}]})
    + "\n{}",
    "push body": json.dumps(PUSHED),
    "cloud event": json.dumps({"specversion": "1.0", "id": "9", "data": PUSHED}),
    "bigquery text": json.dumps(ROW | {"data": PAYLOAD}) + "\n",
    "bigquery base64": json.dumps([ROW | {"data": STANDARD, "trace": {"spans": [{"id": 1}]}}]),
    "bigquery json": f'{{"data":{PAYLOAD},"attributes":{json.dumps(ATTRIBUTES)}}}',
    "bigquery csv": table([*ROW, "data"], [*ROW.values(), PAYLOAD]),
    "re-saved csv": "sep=;\n"
    + table(["Data", "Attributes", ""], [PRETTY, ROW["attributes"], ""], [""] * 3, delimiter=";"),
    "go message": json.dumps({"ID": "9", "Data": STANDARD, "Attributes": ATTRIBUTES, "OrderingKey": ""}),
    "log object": f'[{{"jsonPayload":{{"message":"failed","attributes":{json.dumps(ATTRIBUTES)},"results":{PAYLOAD}}}}}]',
    "logs explorer csv": table(
        [
            "insertId",
            "jsonPayload.attributes.group",
            "jsonPayload.attributes.mode",
            "jsonPayload.body",
            "labels.data",
            "textPayload",
        ],
        ["i", "007", "no", PAYLOAD, "x", ""],
    ),
    "json log line": json.dumps(
        {"level": "error", "entries": 2, "attributes": ATTRIBUTES, "payload": PAYLOAD}
    ),
    "pasted go message": f"ERROR: gave up on {json.dumps({'Data': STANDARD, 'Attributes': ATTRIBUTES})}",
    "log of a go message": json.dumps({"jsonPayload": {"msg": {"Data": STANDARD, "Attributes": ATTRIBUTES}}}),
}
WITHOUT = {
    "compact": PAYLOAD,
    "pretty": PRETTY,
    "array": f"[\n{PRETTY}]",
    "one a line": f"{PAYLOAD}\n{results([]).decode()}\n",
    "csv of one column": table(["data"], [STANDARD]),
    "log text": json.dumps({"textPayload": f'gave up {{id 4}} {{"try":3}} payload="{PAYLOAD}" err=timeout'}),
    "log text quoted by go": json.dumps(
        {"textPayload": f"level=ERROR payload={json.dumps(PAYLOAD, ensure_ascii=False)}"}
    ),
    "page of log entries": json.dumps({"entries": [{"textPayload": PAYLOAD}], "nextPageToken": "a"})
    + '{"nextPageToken": "b"}',
    "log analytics row": json.dumps({"text_payload": None, "json_payload": json.dumps({"body": PAYLOAD})}),
    "log string field": json.dumps({"jsonPayload": {"context": [{"body": PRETTY}]}}),
    "log csv of text": table(
        ["severity", "textPayload"], ["ERROR", f"failed, for good: {PRETTY}"], delimiter=";"
    ),
    "log csv of whole entries": table(["json_payload"], [f'{{"results":{PAYLOAD}}}']),
    "log from a sink's topic": pulled(json.dumps({"textPayload": PAYLOAD})),
    "alert": alert(
        documentation={"content": f"Failed:\n```\n{PAYLOAD}\n```"}, metric={"labels": {"payload": PAYLOAD}}
    ),
    "alert with shortened copies": alert(
        summary=f"Log match condition with labels {{payload={PAYLOAD[:50]}}} fired for Cloud Run Revision with {{}}.",
        metric={"labels": {"payload": f"{PAYLOAD[:70]}..."}},
        documentation={"content": PAYLOAD},
    ),
    "alert from its channel's topic": pulled(
        alert(summary=f"with labels {{a=b,payload={PAYLOAD}}} fired for")
    ),
    "pasted line": f'2026-03-01T09:30:00Z ERROR kinds=["a","data","b"] payload={PAYLOAD} attempt=3',
    "pasted line in brackets": f"[2026-03-01 09:30:00,120] [ERROR] {PAYLOAD}",
    "pasted line with a colon": f"message: {json.dumps(PAYLOAD)}",
    "pasted lines": f"ERROR failed: {PRETTY}",
}
SAVED = {
    "clean": str.encode,
    "windows": lambda text: codecs.BOM_UTF8 + f"\n{text}\n\n".replace("\n", "\r\n").encode(),
    "from a chat": lambda text: f"```text\n{text}\n```\n".encode(),
    "gzip": lambda text: gzip.compress(text.encode()[:40]) + gzip.compress(text.encode()[40:]),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
}


def line(attributes="{}"):
    return f'{{"data":{DATA},"attributes":{attributes}}}\n'


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("shape", WITH_ATTRIBUTES | WITHOUT)
def test_every_shape_however_saved_gives_the_same_output(command, shape, saved):
    assert {"-", "_"} <= set(URL_SAFE)
    Path("in").write_bytes(SAVED[saved]((WITH_ATTRIBUTES | WITHOUT)[shape]))
    done = command("inspect", "in")
    assert (done.code, done.out) == (0, line("{}" if shape in WITHOUT else '{"group":"007","mode":"no"}'))
    assert ("Supply them with --attribute NAME=VALUE." in done.err) == (shape in WITHOUT)


def test_avro_is_read_with_or_without_metadata(command):
    assert command("inspect", "-", stdin=avro({"data": PAYLOAD.encode()})).out == line()
    metadata = {"subscription_name": "s", "publish_time": 1, "attributes": {"a": "b", "ordering_key": "k"}}
    assert command("inspect", "-", stdin=avro({"data": PAYLOAD.encode(), **metadata})).out == line(
        '{"a":"b"},"orderingKey":"k"'
    )


@pytest.mark.parametrize("codec", ["null", "deflate", "bzip2", "xz"])
def test_every_block_of_a_compressed_avro_file_is_read(command, codec):
    packed = avro(*({"data": results([contact])} for contact in range(9)), codec=codec, sync_interval=200)
    for content in packed, gzip.compress(packed):
        lines = command("inspect", "-", stdin=content).out.splitlines()
        assert [json.loads(text)["data"]["contactId"] for text in lines] == list(range(9))


def test_supplied_attributes_fill_gaps_and_choose_the_topic(command):
    done = command(
        *("inspect", "-", "--attribute", "mode=tx", "--attribute=lang=en", "--topic-name=out.{mode}.{lang}"),
        stdin=WITH_ATTRIBUTES["push body"].encode(),
        environ={"REPUBLISHER_ALLOWED_TOPICS": "out.no.en"},
    )
    assert done.out == line('{"group":"007","lang":"en","mode":"no"},"topic":"out.no.en"')


def test_folders_are_read_in_order_and_the_summary_adds_up(command):
    Path("in/deeper").mkdir(parents=True)
    Path("in/.DS_Store").write_bytes(b"\0")
    Path("in/a").write_bytes(b"\n".join([results([1, 2], [2]), results([3], [3]), b'{"errors":[]}']))
    Path("in/deeper/b").write_bytes(results([1, 2], [2]) + results([4]))
    done = command("inspect", "in", "--attribute=a=b")
    assert done.code == 1
    assert [json.loads(text)["data"] for text in done.out.splitlines()] == [
        {"contactId": 1},
        {"contactId": 4},
    ]
    assert done.err.splitlines() == [
        "in/a:3: no originalRequest; keys found: errors",
        "in/deeper/b:1: its request was sent before, so this is either a copy or a second failure",
        "If the repeats are copies, add --repeats=discard. If they failed again, add --repeats=send.",
        "Inputs: 5 read (2 to republish, 1 no work, 0 duplicate, 1 malformed, 1 repeat)."
        " Contacts: 2 kept, 2 dropped as failed.",
    ]


def test_whole_numbers_that_a_log_stored_as_doubles_are_ids_again(command):
    entry = b'{"jsonPayload":{"originalRequest":{"data":[{"contactId":1.0},{"contactId":1.2e+07}]},"data":{"failures":[1.0]}}}'
    assert command("inspect", "-", stdin=entry).out == '{"data":{"contactId":12000000},"attributes":{}}\n'


def test_a_log_entry_with_rounded_ids_is_refused_but_the_same_ids_in_text_are_exact(command):
    payload = results([9007199254740993])
    done = command("inspect", "-", stdin=b'{"jsonPayload":%s}' % payload)
    assert (done.code, done.out) == (1, "")
    assert "Cloud Logging has already rounded" in done.err
    as_text = json.dumps({"jsonPayload": {"body": payload.decode()}}).encode()
    assert "9007199254740993" in command("inspect", "-", stdin=as_text).out


GOOD = results([1]).decode()
NO_BREAK = GOOD.replace(":", ":\xa0")
NO_BREAK_SPACES = "the JSON has no-break spaces (U+00A0), as text copied from a web page or a chat may; replace them with plain spaces, or copy it again from its source"
PRINTED_TABLE = "this is a table printed for reading, from which the attributes would be lost; export the messages again with --format=json"
OTHER_KEY = "if the request has another key, give it as --request-field"
CUT_ALERT = (
    "the record holds an originalRequest that is cut short; take it from the log entry that raised the alert"
)
ROUNDED = "jsonPayload holds a number of 2^53 or more, which Cloud Logging has already rounded, so ids may be wrong; take this message from another source"


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (f'\n{{"originalRequest":{{"data":[\n{GOOD}\n', "2: not JSON: it is cut short on line 3"),
        (f'[\n  {{\n    "a": oops,\n    "b": {{\n    }}\n  }},\n  {GOOD}\n]', "2: not JSON: invalid character on line 3"),
        (f"{GOOD}\nexport ends", "2: not a JSON object, nor CSV under a header with a data column, nor a log line with a payload"),
        (f"{GOOD[20:]}\n{GOOD}", "1: this is the end of some JSON whose start is missing"),
        (f"[\n{GOOD},", "1: the array that opens here never closes, so the file may be cut short"),
        (f"[7,{GOOD}]", "1: the record is not an object"),
        (f"[{GOOD},7]", "1#2: the record is not an object"),
        (f'{GOOD}\n{{"a":"\udce9"}}', "2: not UTF-8 text (byte 6); save it as UTF-8"),
        (f'{GOOD}\n{{"a":{"[" * 100_000}', "2: nested deeper than 100 levels"),
        (f'{GOOD}\n{{"data":"not base64!"}}', "2: data is neither a JSON object nor base64"),
        (f'{GOOD}\n{{"message":{{"attributes":{{}}}}}}', "2: the message has no data"),
        (f'{GOOD}\n{{"data":{GOOD},"attributes":{{"a":1}}}}', "2: attributes is not a JSON object of strings"),
        (f'{GOOD}\n{{"data":{GOOD},"attributes":{{"a":"{"v" * 1025}"}}}}', "2: Pub/Sub would refuse an attribute value over 1,024 bytes"),
        (f"{GOOD}\n{json.dumps({'textPayload': GOOD[:-9]})}", "2: the record holds an originalRequest that is cut short"),
        (f"ERROR {GOOD}\nERROR {GOOD[:-9]}", "2: the record holds an originalRequest that is cut short"),
        (f'{GOOD}\n{{"result":{GOOD},"failures":[1]}}', "2: no originalRequest; keys found: result, failures"),
        (f"{GOOD}\n{alert(summary='CPU is high')}", f"2: the alert holds no payload; take it from the log entry that raised the alert; {OTHER_KEY}"),
        (f"{GOOD}\n{alert(summary=GOOD[:-9] + '...')}", f"2: {CUT_ALERT}"),
        (table(["jsonPayload.originalRequest.data", "textPayload"], ["", GOOD], ['[{"contactId":2}]', ""]), "3: the CSV spreads the payload over columns, which loses its types; download these logs as JSON"),
        (table(["jsonPayload.all", "textPayload"], ["", GOOD], [f"[{results([2**53]).decode()}]", ""]), f"3: {ROUNDED}"),
        (f"{GOOD}\n{json.dumps({'json_payload': results([2**53]).decode()})}", f"2: {ROUNDED}"),
        (f'{GOOD}\n{{"data":{GOOD},"orderingKey":"a","ordering_key":"b"}}', "2: the record holds two ordering keys"),
        (f"{GOOD}\n{NO_BREAK}", f"2: {NO_BREAK_SPACES}"),
        (f"{GOOD}\nERROR payload={NO_BREAK} try=3", f"2: {NO_BREAK_SPACES}"),
        (table(["data"], [GOOD], [NO_BREAK]), f"3: {NO_BREAK_SPACES}"),
        (f"{GOOD}\n│ {GOOD} │ 1001 │ │ mode=bulk │", f"2: {PRINTED_TABLE}"),
        (table(["id", "data"], [1, GOOD], [2]), "3: the row has 1 cells and the header has 2"),
        (f"message:\n  data: '{GOOD}'\n---\nmessage: [", "4: not valid YAML in UTF-8"),
        (f"message:\n  data: '{GOOD}'\n---\nmessage:\n\tdata: a", "4: not valid YAML in UTF-8; replace its tabs or no-break spaces with plain spaces"),
        (f"message:\n  data: '{GOOD}'\n---\na: {'[' * 200}", "4: nested deeper than 100 levels, or uses YAML aliases"),
        (f"message:\n  data: '{GOOD}'\n---\njsonPayload: {{}}", "4: only `gcloud pubsub subscriptions pull` is read as YAML; export this with --format=json"),
    ],
    ids=lambda value: value[3:40] if value[1] == ":" else "",
)  # fmt: skip
def test_a_bad_record_is_named_by_its_line_and_hides_no_good_one(command, content, fault):
    done = command("inspect", "-", "--attribute=a=b", stdin=content.encode(errors="surrogateescape"))
    assert (done.code, done.out) == (1, '{"data":{"contactId":1},"attributes":{"a":"b"}}\n')
    assert done.err.splitlines()[:-1] == [f"stdin:{fault}"]


@pytest.mark.parametrize(
    ("make", "fault"),
    [
        (lambda: results([1], text="x" * 10_000_000), "Pub/Sub would refuse more than 10,000,000 bytes"),
        (lambda: b'{"a":"' + b"x" * 33_000_000, "a record is larger than 32,000,000 bytes"),
        (lambda: b"data\n" + b"x" * 33_000_000, "a record is larger than 32,000,000 bytes"),
        (lambda: b"message:\n  data: " + b"x" * 33_000_000, "a record is larger than 32,000,000 bytes"),
        (lambda: b"", "No messages were found."),
        (
            lambda: gzip.compress(b'{"a":"' + b"x" * 33_000_000, 1),
            "a record is larger than 32,000,000 bytes",
        ),
        (lambda: f'{{"a":"{"😀" * 8_000_000}"}}'.encode(), "a record is larger than 32,000,000 bytes"),
        (lambda: b"ERROR " + b"x" * 33_000_000, "a record is larger than 32,000,000 bytes"),
        (lambda: b'data\n"' + (b"x" * 999 + b"\n") * 33_000, "a record is larger than 32,000,000 bytes"),
        (lambda: avro({"data": b"x" * 33_000_000}), "a record is larger than 32,000,000 bytes"),
        (
            lambda: avro({"data": b"x" * 33_000_000}, codec="deflate"),
            "a record is larger than 32,000,000 bytes",
        ),
        (lambda: b'{"a":[' + b"0," * 2_000_000 + b"0]}", "a record holds more than 2,000,000 values"),
        (lambda: b"id;data\n" + b";" * 2_000_001, "a record holds more than 2,000,000 values"),
        (
            lambda: b"message:\n  data: [" + b"0, " * 2000 + b"]",
            "only `gcloud pubsub subscriptions pull` is read as YAML",
        ),
        (lambda: b"PK\3\4\0\0", "not a text, gzip or Avro file; unpack it"),
        (lambda: gzip.compress(results([1]))[:-12], "the gzip file is damaged or cut short"),
        (lambda: gzip.compress(results([1]))[:-8] + b"\0" * 8, "the gzip file is damaged or cut short"),
        (
            lambda: avro({"data": b"{}"}).replace(b"\x08null", b"\x0csnappy"),
            "export it with DEFLATE, or with none",
        ),
        (lambda: avro({"data": results([1])})[:-30], "the Avro file cannot be read from here on"),
    ],
)
def test_empty_oversized_packed_or_damaged_files_are_refused(command, make, fault):
    done = command("inspect", "-", stdin=make())
    assert (done.code, done.out) == (1, "")
    assert fault in done.err


@pytest.mark.parametrize("codec", ["deflate", "bzip2", "xz"])
def test_an_avro_block_is_not_unpacked_past_the_limit(command, monkeypatch, codec):
    monkeypatch.setattr("republisher_job.sources.formats.MAX_RECORD_BYTES", 100_000)
    command("inspect", "-")  # so that its imports are not measured
    Path("in").write_bytes(
        avro({"data": results([1])}, {"data": bytes(20_000_000)}, codec=codec, sync_interval=1)
    )
    tracemalloc.start()
    done = command("inspect", "in")
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (done.code, done.out) == (1, '{"data":{"contactId":1},"attributes":{}}\n')
    assert done.err.startswith("in:2: a record is larger than 100,000 bytes")
    assert peak_bytes < 15_000_000  # xz needs 8 MiB for itself


@pytest.mark.parametrize(
    ("kind", "value", "fault"),
    [("null", None, "a type that is always empty"), ("int", 0, "a record holds more than 1,000 values")],
)
def test_a_small_avro_file_with_a_long_array_is_refused(command, monkeypatch, kind, value, fault):
    monkeypatch.setattr("republisher_job.sources.formats.MAX_RECORD_VALUES", 1000)
    field = {"name": "data", "type": {"type": "array", "items": kind}}
    schema = {"type": "record", "name": "M", "fields": [field]}
    fastavro.writer(written := io.BytesIO(), schema, [{"data": [value] * 2000}], codec="deflate")
    done = command("inspect", "-", stdin=written.getvalue())
    assert (done.code, fault in done.err) == (1, True)


def test_a_missing_file_is_named_without_its_control_characters(command):
    done = command("inspect", "\x1b[2Jgone")
    assert (done.code, done.err) == (2, "Cannot read \\x1b[2Jgone: No such file or directory.\n")


@pytest.mark.parametrize("chunk", [1, 2, 7, 64])
def test_records_and_lines_do_not_depend_on_where_reads_end(chunk):
    first, last = '{"a": [true, -1.5e3, "\\ud83d\\ude00 ]}"],\n "b": null}', '{"c": false}'
    text = io.StringIO(f'[\n  {first},\n  {{\n    "bad": ?\n  }},\n\n  {last}\n]\n')
    records = split_json(iter(lambda: text.read(chunk).encode(), b""), is_whole=bool)
    found = [
        (line, record.decode() if isinstance(record, bytes) else str(record)) for line, record in records
    ]
    assert found == [(2, first), (4, "not JSON: invalid character on line 5"), (8, last)]


def test_inspect_reads_a_pipe_and_loads_no_client():
    script = "import sys; sys.modules['grpc'] = None; from republisher_job.cli import main; main()"
    records = b"[" + results([1]) + b" " * 70_000 + b"]"
    done = subprocess.run([sys.executable, "-c", script, "inspect", "-"], input=records, capture_output=True)
    assert (done.returncode, done.stdout) == (0, b'{"data":{"contactId":1},"attributes":{}}\n')


def test_a_payload_logged_again_in_another_key_order_is_sent_once(command):
    first = {"originalRequest": {"a": 1, "data": [{"contactId": 1, "b": 2}]}, "success": False}
    again = {"success": False, "originalRequest": {"data": [{"b": 2, "contactId": 1}], "a": 1}}
    entries = [{"message": f"failed: {json.dumps(first)}", "results": again}, {"results": again}]
    done = command("inspect", "-", stdin=json.dumps([{"jsonPayload": each} for each in entries]).encode())
    assert done.out == '{"data":{"a":1,"contactId":1,"b":2},"attributes":{}}\n'
    assert "Inputs: 2 read (1 to republish" in done.err


@pytest.mark.parametrize(
    ("logged", "rest"),
    [
        ({"attributes": {"payload": GOOD, "level": "error"}}, "{}"),
        ({"attributes": {"payload": GOOD, "try": 3}}, "{}"),
        ({"msg": {"Data": GOOD, "Attributes": None, "OrderingKey": "k"}}, '{},"orderingKey":"k"'),
    ],
    ids=["the logger's own attributes", "and with a number", "only an ordering key"],
)  # fmt: skip
def test_only_what_is_logged_beside_a_payload_travels_with_it(command, logged, rest):
    done = command("inspect", "-", stdin=json.dumps({"jsonPayload": logged}).encode())
    assert done.out == f'{{"data":{{"contactId":1}},"attributes":{rest}}}\n'


def test_a_log_entry_full_of_broken_json_is_refused_without_trying_every_brace(command):
    done = command("inspect", "-", stdin=json.dumps({"textPayload": '{"a":' * 2000 + GOOD}).encode())
    assert "stdin:1: the record has over 500 pieces of broken JSON" in done.err


@pytest.mark.parametrize(
    "printed",
    [
        f"┌──┬──┐\n│  DATA  │ MESSAGE_ID │ ATTRIBUTES │\n├──┼──┤\n│ {GOOD} │ 1 │ group=vip │\n│ │ │ mode=bulk │\n└──┴──┘\n",
        f"+--+--+\n|  DATA  | MESSAGE_ID | ATTRIBUTES |\n+--+--+\n| {GOOD} | 1 | |\n+--+--+\n",
        f"$ gcloud pubsub subscriptions pull dead\nDATA: {GOOD}\nMESSAGE_ID: 1\nATTRIBUTES: mode=bulk\n",
    ],
    ids=["box", "ascii", "screen reader"],
)
def test_what_gcloud_prints_by_default_is_refused_since_its_attributes_would_be_lost(command, printed):
    done = command("inspect", "-", stdin=printed.encode())
    assert (done.code, done.out, done.err.splitlines()[:-1]) == (1, "", [f"stdin:1: {PRINTED_TABLE}"])


def test_a_log_sinks_lower_case_keys_are_sent_only_when_accepted(command):
    row = b'{"jsonPayload":{"originalrequest":{"data":[{"contactid":1.0,"firstname":"Ann"}]}}}'
    done = command("inspect", "-", stdin=row)
    assert (done.code, done.out) == (1, "")
    assert "a log sink made this payload's keys lower-case" in done.err
    done = command("inspect", "-", "--accept-lowercase-keys", stdin=row)
    assert (done.code, done.out) == (0, '{"data":{"contactid":1,"firstname":"Ann"},"attributes":{}}\n')


@pytest.mark.parametrize(
    "shape", ["compact", "bigquery text", "log text", "log object", "alert", "pasted line"]
)
def test_a_request_under_another_key_is_found_by_its_setting(command, shape):
    renamed = (WITH_ATTRIBUTES | WITHOUT)[shape].replace("originalRequest", "sourceEvent").encode()
    done = command("inspect", "-", "--request-field=source_event", stdin=renamed)
    assert (done.code, json.loads(done.out)["data"]) == (0, json.loads(DATA))
    done = command("inspect", "-", stdin=renamed)
    assert (done.code, done.out, "--request-field" in done.err) == (1, "", True)


def test_an_attribute_that_is_not_text_is_refused(command):
    done = command("inspect", "-", "--attribute=a=\udcff", stdin=GOOD.encode())
    assert (done.code, done.err) == (2, "For --attribute, write it in UTF-8.\n")
