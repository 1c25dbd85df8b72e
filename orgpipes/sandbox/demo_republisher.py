"""The demo's second half: the job, started exactly as it was declared, on the emulator."""

import json
import subprocess
from base64 import b64decode, b64encode

import httpx

from orgpipes.errors import Refusal
from orgpipes.sandbox.pubsub import PROJECT

INPUTS, ERRORS = "event-pers.republisher", "event-pers.errors"
REQUESTS = "event-pers.push.request-publisher.tx.default"
_SETTINGS = {
    "project": PROJECT,
    "region": "europe-west1",
    "image": f"europe-west1-docker.pkg.dev/{PROJECT}/republisher/job:demo",
    "requestTopics[0].name": REQUESTS,
    "requestTopics[0].create": "true",
    "errorsTopic.create": "true",
    "job.idleSeconds": "3",
}
CONFIG = [f"--plaintext=republisher.{key}={value}" for key, value in _SETTINGS.items()]
_REQUEST = {"campaignId": 7, "data": [{"contactId": 1}, {"contactId": 2}, {"contactId": 3}]}
BODIES = (json.dumps({"originalRequest": _REQUEST, "data": {"failures": [2]}}), "not JSON")


def replay(exported_stack: str, env: dict[str, str]) -> None:
    root = f"http://{env['PUBSUB_EMULATOR_HOST']}/v1/projects/{PROJECT}/"
    with httpx.Client(base_url=root, timeout=60, trust_env=False) as emulator:
        for body in BODIES:
            message = {"data": b64encode(body.encode()).decode(), "attributes": {"trace": "demo"}}
            emulator.post(f"topics/{INPUTS}:publish", json={"messages": [message]}).raise_for_status()
            print(f"Published to {INPUTS}: {body}")
        _run_job(exported_stack, env)
        for topic in (REQUESTS, ERRORS):
            print(f"On {topic}:")
            pull = {"maxMessages": 10, "returnImmediately": True}
            reply = emulator.post(f"subscriptions/{topic}.retained:pull", json=pull).raise_for_status().json()
            for message in (received["message"] for received in reply.get("receivedMessages", [])):
                print(f"  {b64decode(message['data']).decode()}  {json.dumps(message['attributes'])}")


def _run_job(exported_stack: str, env: dict[str, str]) -> None:
    resources = json.loads(exported_stack)["deployment"]["resources"]
    (job,) = (resource for resource in resources if resource["type"] == "gcp:cloudrunv2/job:Job")
    (container,) = job["inputs"]["template"]["template"]["containers"]
    command = container["commands"] + container["args"]
    declared = {variable["name"]: variable["value"] for variable in container["envs"]}
    print(f"$ {' '.join(command)}  # with the {len(declared)} variables of the declared job", flush=True)
    # These stand in for the image and for Google Cloud.
    local = {name: env[name] for name in ("PATH", "PUBSUB_EMULATOR_HOST", "NO_GCE_CHECK")}
    done = subprocess.run(command, env=local | declared, capture_output=True, text=True)
    if done.returncode:
        raise Refusal(f"The job failed:\n{done.stderr}{done.stdout}")
    print(json.loads(done.stdout.splitlines()[-1])["message"])
