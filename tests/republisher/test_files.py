"""Where inputs are found, what time they carry, and when reading gives up."""

import gzip
import json
from datetime import UTC, datetime

import pytest

from republisher_job.errors import CannotRunError
from republisher_job.sources import files
from tests.republisher.test_inspect import alert, avro, table
from tests.republisher.world import results

GOOD = results([1]).decode()
TIME = datetime(2026, 3, 1, 9, 30, tzinfo=UTC)


@pytest.mark.parametrize(
    ("content", "time"),
    [
        (json.dumps({"message": {"data": GOOD, "publishTime": "2026-03-01T09:30:00.000000001Z"}}), TIME),
        (table(["publish_time", "data"], ["2026-03-01 09:30:00 UTC", GOOD]), TIME),
        (avro({"publish_time": TIME, "data": GOOD.encode()}), TIME),
        (json.dumps({"timestamp": "2026-03-01T10:30:00+01:00", "textPayload": GOOD}), TIME),
        (table(["textPayload", "timestamp"], [GOOD, "2026-03-01T09:30:00Z"]), TIME),
        (alert(started_at=1772357400, summary=GOOD), TIME),
        (table(["publish_time", "data"], ["01/03/2026 09:30", GOOD]), None),
        (table(["publish_time", "data"], ["2026-03-01 09:30:00", GOOD]), TIME),
        (json.dumps({"publish_time": "2026-03-01T09:30:00", "data": GOOD}), None),
        (GOOD, None),
    ],
    ids=[
        "pull",
        "bigquery",
        "avro",
        "log",
        "log csv",
        "alert",
        "re-saved",
        "bq prints no zone",
        "no zone",
        "payload",
    ],
)
def test_a_message_carries_its_sources_time_where_that_is_certain(tmp_path, content, time):
    (tmp_path / "in").write_bytes(content.encode() if isinstance(content, str) else content)
    ((_, message),) = files.read([str(tmp_path)])
    assert message.publish_time == time


@pytest.mark.parametrize("bad", ["ERROR originalRequest={", '{"a":1}'])
def test_reading_stops_after_1000_bad_records_in_all_the_files(command, tmp_path, bad):
    (tmp_path / "a").write_text(f"{bad}\n" * 600 + GOOD)
    (tmp_path / "b").write_text(f"{bad}\n" * 600 + GOOD)
    done = command("inspect", "a", "b")
    assert done.code == 2
    assert done.err.splitlines()[-1].startswith("Stopped at b:401, after 1,000 bad records.")
    assert len(list(files.read(["a", "b"], max_bad=None))) == 1202


@pytest.fixture
def exports(bucket):
    names = ["day1/part-0.json", "day1/part-1.json.gz", "day1/late/[a].json", "day10/part-0.json"]
    for contact, name in enumerate(names):
        content = results([contact])
        bucket.blob(name).upload_from_string(gzip.compress(content) if name.endswith(".gz") else content)
    bucket.blob("day1/").upload_from_string(b"")
    bucket.blob("day1/.DS_Store").upload_from_string(b"\0")
    return f"gs://{bucket.name}"


def test_a_gs_name_is_an_object_a_folder_or_a_pattern(exports):
    day1 = ["day1/late/[a].json", "day1/part-0.json", "day1/part-1.json.gz"]
    for path, expected in {
        "/day1/part-1.json.gz": ["day1/part-1.json.gz"],
        "/day1": day1,
        "/day1/": day1,
        "": [*day1, "day10/part-0.json"],
        "/day1*/part-*.json": ["day1/part-0.json", "day10/part-0.json"],
        "/day1/late/[a]*": ["day1/late/[a].json"],
    }.items():
        assert [place for place, _ in files.read([exports + path])] == [f"{exports}/{n}:1" for n in expected]


def test_inspect_reads_objects_in_chunks_and_unpacks_them(command, exports, monkeypatch):
    monkeypatch.setattr("republisher_job.storage.CHUNK_BYTES", 32)
    done = command("inspect", f"{exports}/day1")
    assert [json.loads(line)["data"]["contactId"] for line in done.out.splitlines()] == [2, 0, 1]
    assert done.code == 0


def test_a_gs_name_that_finds_nothing_is_refused(exports):
    for url, message in {
        f"{exports}/day": "For all names that start like this, end it with",
        f"{exports}/week*": "No object matches",
        f"{exports}-absent/day1": "does not exist",
        "gs://": "does not name a bucket",
    }.items():
        with pytest.raises(CannotRunError, match=message):
            list(files.read([url]))


def test_an_empty_file_name_is_not_the_current_folder():
    with pytest.raises(CannotRunError, match="A file name is empty"):
        next(files._open_all(""))
