"""A ledger that a release wrote opens whole, and none of its contacts is sent again.

The release replayed `first.jsonl` and then `second.jsonl`, once with a folder and once with a bucket. In the
bucket, the second run could not write its closing `.all` object.
"""

import shutil
from pathlib import Path

import pytest

from tests.republisher.conftest import bucket, command, storage, world  # noqa: F401 - fixtures
from tests.republisher.world import results

STORED = Path(__file__).parent / "8a2b731/ledger"


@pytest.mark.parametrize("kind", ["folder", "bucket"])
def test_the_ledger_of_8a2b731_opens_whole_and_only_new_contacts_are_sent(request, kind, tmp_path):
    if kind == "folder":
        place = shutil.copytree(STORED / kind, tmp_path / kind)
    else:
        objects = request.getfixturevalue("bucket")
        place = f"gs://{objects.name}"
        for path in filter(Path.is_file, (STORED / kind).rglob("*")):
            objects.blob(str(path.relative_to(STORED / kind))).upload_from_filename(path)
    pubsub = request.getfixturevalue("world")
    pubsub.project = "released"  # the topic's full path is part of each entry's key
    pubsub.create("requests")
    request.addfinalizer(lambda: pubsub.delete("requests"))
    Path("new.json").write_bytes(results([8], campaignId=9))

    files = str(STORED / "first.jsonl"), str(STORED / "second.jsonl"), "new.json"
    job = pubsub.run("run", *files, ledger=place, topic_name="requests")

    assert job.events("ledger")[0]["contacts"] == 35
    assert (job.code, job.counts) == (0, {"duplicate": 7, "republished": 1})
    assert pubsub.contacts("requests") == [8]
