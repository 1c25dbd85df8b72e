import json

import pytest
from google.api_core.exceptions import PreconditionFailed

from republisher_job import storage as cloud_storage
from republisher_job.errors import CannotRunError


def test_the_stand_in_enforces_generation_preconditions(bucket):
    first = bucket.blob("a/b")
    first.upload_from_string(b"one\r\n\xff", if_generation_match=0)
    with pytest.raises(PreconditionFailed):
        bucket.blob("a/b").upload_from_string(b"two", if_generation_match=0)
    with pytest.raises(PreconditionFailed):
        bucket.blob("a/b").delete(if_generation_match=first.generation + 1)
    assert bucket.blob("a/b").download_as_bytes() == b"one\r\n\xff"
    first.delete(if_generation_match=first.generation)
    with pytest.raises(PreconditionFailed):
        bucket.blob("a/b").upload_from_string(b"three", if_generation_match=1)


@pytest.mark.parametrize(
    ("status", "message"),
    [
        (401, "gcloud auth application-default login"),
        (403, "Grant this account roles/storage.objectViewer on the bucket."),
        (404, "does not exist"),
        (400, "Cloud Storage failed on gs://"),
    ],
)
def test_an_error_names_the_way_out(bucket, storage, status, message):
    storage.hook = lambda *_: status
    with pytest.raises(CannotRunError, match=message), cloud_storage.explained(f"gs://{bucket.name}"):
        list(cloud_storage.client().list_blobs(bucket.name))


@pytest.mark.parametrize("call", ["list", "upload", "download"])
@pytest.mark.parametrize(
    ("reason", "said", "is_a_role"),
    [
        ("forbidden", "job@p.iam.gserviceaccount.com does not have storage.objects.list access.", True),
        ("accountDisabled", "The billing account for the owning project is disabled in state closed", False),
        ("retentionPolicyNotMet", "Object is subject to bucket's retention policy", False),
    ],
)
def test_a_403_keeps_googles_reason_and_names_a_role_only_if_that_is_the_cause(
    bucket, storage, call, reason, said, is_a_role
):
    error = json.dumps({"error": {"code": 403, "message": said, "errors": [{"reason": reason}]}})
    storage.hook = lambda *_: (403, said if call == "download" else error)
    calls = {
        "list": lambda: list(bucket.list_blobs()),
        "upload": lambda: bucket.blob("a").upload_from_string(b"a"),
        "download": bucket.blob("a").download_as_bytes,
    }
    with pytest.raises(CannotRunError) as refused, cloud_storage.explained(f"gs://{bucket.name}"):
        calls[call]()
    assert str(refused.value).endswith(f"Google said: {said}")
    assert ("Grant this account" in str(refused.value)) == is_a_role
