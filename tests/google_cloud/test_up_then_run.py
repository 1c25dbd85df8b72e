"""`pulumi up`, then the job exactly as it was declared."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from google.cloud.storage import Client

from tests.google_cloud.declared import FULL
from tests.republisher.strict_storage import StrictStorage

RESULTS = {
    "success": True,
    "originalRequest": {
        "campaignId": 7,
        "data": [{"personId": 1, "x": "a"}, {"personId": 2}, {"personId": 3}],
    },
    "data": {"failures": [2]},
}


@pytest.fixture
def storage(monkeypatch):
    server = StrictStorage()
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.host)
    yield Client(project="test")
    server.close()


def run_as_declared(state, emulator, *files):
    (job,) = [resource for resource in state if resource["type"] == "gcp:cloudrunv2/job:Job"]
    (container,) = job["inputs"]["template"]["template"]["containers"]
    # What stands in for the image and for Google Cloud; every other variable is the Job's.
    env = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.defpath}", "PUBSUB_EMULATOR_HOST": emulator}
    env |= {"NO_GCE_CHECK": "true"} | {variable["name"]: variable["value"] for variable in container["envs"]}
    env["STORAGE_EMULATOR_HOST"] = os.environ["STORAGE_EMULATOR_HOST"]
    command = [*container["commands"], *container["args"], *files]
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=600)


def test_the_declared_job_replays_through_the_declared_topics(stack, cloud, emulator, storage):
    cloud.create("push.tx.default", "pipeline")
    cloud.create("results", "results.dlq")
    block = FULL | cloud.block | {"job": FULL["job"] | {"contactIdField": "personId", "idleSeconds": 1}}
    repository = f"europe-west1-docker.pkg.dev/{cloud.project}/republisher"

    stack.configure(republisher={key: value for key, value in block.items() if key != "image"})
    first = stack.up().stdout
    assert f"There is no job yet. Push its image to {repository}, set republisher.image" in first
    assert "gcp:cloudrunv2" not in first

    cloud.publish("event-pers.republisher", json.dumps(RESULTS), mode="tx", group="default", trace="t1")
    cloud.publish("event-pers.republisher", json.dumps(RESULTS), mode="bulk", group="eu")
    cloud.publish("event-pers.republisher", "not JSON", mode="tx", group="default")

    stack.configure(republisher=block)
    stack.up()
    state = stack.state()
    assert not [resource for resource in state if "rabbitmq" in resource["type"]]
    assert all("orgpipes:index:Republisher$gcp:" in r["urn"] for r in state if r["type"].startswith("gcp:"))
    outputs = state[0]["outputs"]["republisher"]
    assert outputs["imageRepository"] == repository
    assert outputs["runCommand"].startswith(f"gcloud run jobs execute republisher --project {cloud.project} ")

    (ledger,) = [each["inputs"]["name"] for each in state if each["type"] == "gcp:storage/bucket:Bucket"]
    storage.create_bucket(ledger)  # the offline plugin only records it
    run = run_as_declared(state, emulator)
    assert run.returncode == 1, run.stdout + run.stderr  # for the malformed input
    contacts = [{"campaignId": 7, "personId": 1, "x": "a"}, {"campaignId": 7, "personId": 3}]
    for subscription, attributes in [
        ("pipeline", {"mode": "tx", "group": "default", "trace": "t1"}),
        ("push.bulk.eu.retained", {"mode": "bulk", "group": "eu"}),
    ]:
        arrived = [(json.loads(text), given) for text, given in cloud.take(subscription)]
        assert sorted(arrived, key=lambda one: one[0]["personId"]) == [(one, attributes) for one in contacts]
    ((text, attributes),) = cloud.take("event-pers.errors.retained")
    assert text == "not JSON"
    assert {"group", "mode", "republisher_error"} <= attributes.keys()
    assert cloud.take("event-pers.republisher") == []

    # The same request from a bucket, with its failed contact now a success: only that one is sent.
    row = {"data": RESULTS | {"data": None}, "attributes": {"mode": "tx", "group": "default", "trace": "t1"}}
    storage.create_bucket("exports").blob("day1/rows.json").upload_from_string(json.dumps(row))
    run = run_as_declared(state, emulator, "gs://exports/day1", "--repeats=send-new")
    assert run.returncode == 0, run.stdout + run.stderr
    assert [json.loads(text) for text, _ in cloud.take("pipeline")] == [{"campaignId": 7, "personId": 2}]

    stack.up("--refresh", "--expect-no-changes")
