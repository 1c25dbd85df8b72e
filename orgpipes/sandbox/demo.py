"""A tour of the product on throwaway servers."""

import json
import os
import shlex
import subprocess
import tempfile
import time
from base64 import b64decode, b64encode
from dataclasses import dataclass
from pathlib import Path

import httpx
import pika
import psycopg
from pika.adapters.blocking_connection import BlockingChannel

from orgpipes.errors import Refusal
from orgpipes.sandbox import engine, postgres, pubsub
from orgpipes.sandbox.pubsub import PROJECT
from orgpipes.sandbox.workspace import Sandbox
from orgpipes.templates import scaffold

DELAY_SECONDS = 2
PATIENCE_SECONDS = 120

INPUTS, ERRORS = "event-pers.republisher", "event-pers.errors"
REQUESTS = "event-pers.push.request-publisher.tx.default"
_REPUBLISHER = {
    "project": PROJECT,
    "region": "europe-west1",
    "image": f"europe-west1-docker.pkg.dev/{PROJECT}/republisher/job:demo",
    "requestTopics[0].name": REQUESTS,
    "requestTopics[0].create": "true",
    "errorsTopic.create": "true",
    "job.idleSeconds": "1",
}
REPUBLISHER_CONFIG = [f"--plaintext=republisher.{key}={value}" for key, value in _REPUBLISHER.items()]
_REQUEST = {"campaignId": 7, "data": [{"contactId": 1}, {"contactId": 2}, {"contactId": 3}]}
RESULTS = json.dumps({"originalRequest": _REQUEST, "data": {"failures": [2]}})


@dataclass(frozen=True)
class Tour:
    project: Path
    env: dict[str, str]

    def pulumi(self, *args: str) -> str:
        return engine.run(list(args), self.project, self.env)

    def up(self) -> None:
        """Run `pulumi up`, and print its summary. In a pipe, it lists every resource before that."""
        print("$ pulumi up --yes --skip-preview", flush=True)
        output = self.pulumi("up", "--yes", "--skip-preview")
        print(output[output.rindex("Resources:") :].strip(), flush=True)

    def preview(self) -> None:
        print("$ orgpipes deploy --preview", flush=True)
        if subprocess.run(["orgpipes", "deploy", "--preview"], cwd=self.project, env=self.env).returncode:
            raise Refusal("The preview failed. Please report this.")


def run() -> None:
    started = time.monotonic()

    def step(title: str) -> None:
        print(f"\n== [{time.monotonic() - started:3.0f} s] {title}", flush=True)

    with tempfile.TemporaryDirectory(prefix="orgpipes-demo-") as folder:
        sandbox = Sandbox(Path(folder))
        scaffold.write(sandbox.project, None)
        try:
            step("Start local servers, with a few orgs in Postgres")
            sandbox.up()
            tour = Tour(sandbox.project, os.environ | sandbox.env())
            for id, (name, flags) in enumerate(postgres.SAMPLE_ORGS.items(), start=1):
                print(f"org {id} {name}:", ", ".join(f"{flag}={value}" for flag, value in flags.items()))

            step("Preview the topology, then create it")
            print(f"$ pulumi config set retryDelaySeconds {DELAY_SECONDS}")
            tour.pulumi("config", "set", "retryDelaySeconds", str(DELAY_SECONDS))
            tour.preview()
            tour.up()

            with pika.BlockingConnection(pika.URLParameters(f"{tour.env['AMQP_URL']}?heartbeat=0")) as broker:
                step("Reject a message, and see it come back")
                _reject_and_wait(broker.channel())
                step("Turn a flag off while that message is still queued")
                _flip_flag(tour, broker.channel())

            step("Replay failed requests with the republisher")
            print(f"This runs on {pubsub.describe(pubsub.find())}.")
            tour.pulumi("config", "set-all", "--path", *REPUBLISHER_CONFIG)
            tour.up()
            replay(tour.pulumi("stack", "export"), tour.env)
        finally:
            sandbox.down()
    step("Done; the servers are stopped and their data is deleted")
    print("To try it yourself: orgpipes init DIR, then orgpipes sandbox up in DIR.")


def _receive(channel: BlockingChannel) -> tuple[int, str]:
    method, _, body = next(channel.consume("cus.2.deliver", inactivity_timeout=PATIENCE_SECONDS))
    if not (method and method.delivery_tag and body):
        raise Refusal(f"No message reached cus.2.deliver within {PATIENCE_SECONDS} s. Please report this.")
    return method.delivery_tag, body.decode()


def _reject_and_wait(channel: BlockingChannel) -> None:
    channel.basic_publish("org.2.deliver", "petition.save-the-delta", b'{"actionId": 1}')
    print("Published an action to org.2.deliver.")
    tag, body = _receive(channel)
    channel.basic_reject(tag, requeue=False)
    rejected = time.monotonic()
    print(f"cus.2.deliver got {body}, and rejected it into org.2.fail.", flush=True)
    _, body = _receive(channel)
    print(f"cus.2.deliver got {body} again after {time.monotonic() - rejected:.1f} s.")
    channel.close()  # the message was not acked, so it goes back to its queue


def _flip_flag(tour: Tour, channel: BlockingChannel) -> None:
    update = "UPDATE orgs SET custom_action_deliver = false WHERE id = 2"
    print(f"$ psql -c {shlex.quote(update)}")
    with psycopg.connect(tour.env["DATABASE_URL"], hostaddr="127.0.0.1", sslmode="disable") as database:
        database.execute(update)
    _await_statistics(tour.env)
    tour.preview()
    tour.up()
    depth = channel.queue_declare("cus.2.deliver", passive=True).method.message_count
    print(f"Only the route went. Messages still in cus.2.deliver: {depth}.")


def _await_statistics(env: dict[str, str]) -> None:
    """Wait until the broker's statistics count the queued message, because the preview quotes them."""
    url = f"{env['RABBITMQ_ENDPOINT']}/api/queues/proca?columns=name,messages,consumers"
    with httpx.Client(auth=(env["RABBITMQ_USERNAME"], env["RABBITMQ_PASSWORD"]), trust_env=False) as api:
        for _ in range(60):
            if {"name": "cus.2.deliver", "messages": 1, "consumers": 0} in api.get(url).json():
                return
            time.sleep(0.5)


def replay(exported_stack: str, env: dict[str, str]) -> None:
    """Replay one good and one malformed input, then the good one again."""
    root = f"http://{env['PUBSUB_EMULATOR_HOST']}/v1/projects/{PROJECT}/"
    with (
        httpx.Client(base_url=root, timeout=60, trust_env=False) as pubsub,
        tempfile.TemporaryDirectory(prefix="orgpipes-ledger-") as ledger,
    ):
        _publish(pubsub, RESULTS)
        _publish(pubsub, "not JSON")
        _run_job(exported_stack, env, ledger)
        _print_new_messages(pubsub, REQUESTS)
        _print_new_messages(pubsub, ERRORS)

        print("\nA second replay is safe, because the ledger remembers who was sent. The repeat is kept.")
        _publish(pubsub, RESULTS)
        _run_job(exported_stack, env, ledger)
        _print_new_messages(pubsub, REQUESTS)


def _publish(pubsub: httpx.Client, body: str) -> None:
    message = {"data": b64encode(body.encode()).decode(), "attributes": {"mode": "tx"}}
    pubsub.post(f"topics/{INPUTS}:publish", json={"messages": [message]}).raise_for_status()
    print(f"Published to {INPUTS}: {body}")


def _print_new_messages(pubsub: httpx.Client, topic: str) -> None:
    subscription = f"subscriptions/{topic}.retained"
    reply = pubsub.post(f"{subscription}:pull", json={"maxMessages": 10, "returnImmediately": True})
    received = reply.raise_for_status().json().get("receivedMessages", [])
    print(f"On {topic}:" if received else f"Nothing new on {topic}.")
    for each in received:
        message = each["message"]
        print(f"  {b64decode(message['data']).decode()}  {json.dumps(message['attributes'])}")
        pubsub.post(f"{subscription}:acknowledge", json={"ackIds": [each["ackId"]]}).raise_for_status()


def _run_job(exported_stack: str, env: dict[str, str], ledger: str) -> None:
    resources = json.loads(exported_stack)["deployment"]["resources"]
    (job,) = (resource for resource in resources if resource["type"] == "gcp:cloudrunv2/job:Job")
    (container,) = job["inputs"]["template"]["template"]["containers"]
    command = container["commands"] + container["args"]
    declared = {variable["name"]: variable["value"] for variable in container["envs"]}
    print(f"$ {' '.join(command)}  # as declared, with a folder in place of the ledger's bucket", flush=True)
    # These stand in for the image and for Google Cloud.
    local = {name: env[name] for name in ("PATH", "PUBSUB_EMULATOR_HOST", "NO_GCE_CHECK")}
    local["REPUBLISHER_LEDGER"] = ledger
    done = subprocess.run(command, env=declared | local, capture_output=True, text=True)
    if done.returncode not in (0, 1) or not done.stdout:  # 1 is for the malformed input and the repeat
        raise Refusal(f"The job failed:\n{done.stderr}{done.stdout}")
    print(json.loads(done.stdout.splitlines()[-1])["message"])
