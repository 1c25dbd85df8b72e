"""A ledger that a release wrote opens whole, and none of its contacts is sent again.

Each release replayed `first.jsonl` and then `second.jsonl`, once with a folder and once with a bucket. In the
bucket, the second run could not write its closing `.all` object.
"""

import shutil
from pathlib import Path

import pytest

from tests.republisher.conftest import bucket, command, storage, world  # noqa: F401 - fixtures
from tests.republisher.world import results


@pytest.mark.parametrize("kind", ["folder", "bucket"])
@pytest.mark.parametrize("release", ["8a2b731", "e394b63"])
def test_a_released_ledger_opens_whole_and_only_new_contacts_are_sent(request, release, kind, tmp_path):
    stored = Path(__file__).parent / release / "ledger"
    if kind == "folder":
        place = shutil.copytree(stored / kind, tmp_path / kind)
    else:
        objects = request.getfixturevalue("bucket")
        place = f"gs://{objects.name}"
        for path in filter(Path.is_file, (stored / kind).rglob("*")):
            objects.blob(str(path.relative_to(stored / kind))).upload_from_filename(path)
    pubsub = request.getfixturevalue("world")
    pubsub.project = "released"  # the topic's full path is part of each entry's key
    pubsub.create("requests")
    request.addfinalizer(lambda: pubsub.delete("requests"))
    Path("new.json").write_bytes(results([8], campaignId=9))

    files = str(stored / "first.jsonl"), str(stored / "second.jsonl"), "new.json"
    job = pubsub.run("run", *files, ledger=place, topic_name="requests")

    assert job.events("ledger")[0]["contacts"] == 35
    # Those releases did not record which message they sent, so a person decides.
    assert (job.code, job.counts) == (1, {"repeat": 7, "republished": 1})
    assert pubsub.run(*job.remedy("discard")).counts == {"discarded": 7, "filtered": 1}
    again = pubsub.run("run", *files, ledger=place, topic_name="requests")
    assert (again.code, again.counts, again.events("ledger")[0]["contacts"]) == (0, {"duplicate": 8}, 36)
    assert pubsub.contacts("requests") == [8]
