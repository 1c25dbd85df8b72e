"""One test's own project on the emulator. It is read back with Google's client, not through the layer."""

import json
import os
import shlex
import subprocess
import sys
import time
from uuid import uuid4

import grpc
from google.api_core.exceptions import MethodNotImplemented
from google.pubsub_v1 import PublisherClient, PullRequest, SchemaServiceClient, SubscriberClient, Subscription
from google.pubsub_v1.services.publisher.transports import PublisherGrpcTransport
from google.pubsub_v1.services.schema_service.transports import SchemaServiceGrpcTransport
from google.pubsub_v1.services.subscriber.transports import SubscriberGrpcTransport

from republisher_job.run import pipeline, pubsub, task
from tests.republisher.strict import UNLIMITED, Strict

INPUT = "event-pers.republisher"
OUTPUT = "event-pers.push.request-publisher.tx.default"
ERRORS = "event-pers.errors"
OUTCOMES = ["republished", "no_work", "duplicate", "discarded", "malformed"]
OUTCOMES += ["filtered", "held", "repeat", "held_back", "previewed", "still_malformed", "released"]
# The job's short time limits, lengthened so that a busy machine does not look like a service that is stuck.
PATIENT = {
    "pipeline.GRACE_SECONDS": 10 * pipeline.GRACE_SECONDS,
    "pubsub.LEASE_TIMEOUT_SECONDS": 10 * pubsub.LEASE_TIMEOUT_SECONDS,
    "task.CLOSING_SECONDS": 10 * task.CLOSING_SECONDS,
    "task.LAST_PULL_SECONDS": 10 * task.LAST_PULL_SECONDS,
}


def set_timers(timers, monkeypatch):
    for name, seconds in timers.items():
        monkeypatch.setattr(f"republisher_job.run.{name}", seconds)


def results(contacts, failures=(), **shared):
    request = shared | {"data": [{"contactId": contact} for contact in contacts]}
    message = {"success": True, "originalRequest": request, "data": {"failures": list(failures)}}
    return json.dumps(message, separators=(",", ":")).encode()


def eventually(condition, seconds=90, pause=0.02):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(pause)


class Finished:
    """A run that has ended. Whatever happened, the counts add up and each input has one log line."""

    def __init__(self, code, text):
        self.code, self.text = code, text
        self._entries = [json.loads(line) for line in text.splitlines()]
        (self.summary,) = self.events("summary")
        self.counts = {outcome: self.summary[outcome] for outcome in OUTCOMES if self.summary[outcome]}
        assert self.summary["taken"] == sum(self.counts.values()) == len(self.events("input"))

    def events(self, name):
        return [entry for entry in self._entries if entry["event"] == name]

    def remedy(self, choice):
        """The arguments of the printed command that settles the repeats in this way."""
        (line,) = [line for line in self.events("repeats") if line["command"].endswith(f"--repeats={choice}")]
        assert line["message"].endswith(line["command"])
        words = shlex.split(line["command"])
        return words[words.index("republisher") + 1 :]


class Job:
    """A run in a process of its own."""

    def __init__(self, command, environ, folder):
        self._paths = [folder / f"{uuid4().hex}.{name}" for name in ("out", "err")]
        with self._paths[0].open("w") as out, self._paths[1].open("w") as err:
            self.process = subprocess.Popen(command, env=environ, stdout=out, stderr=err)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def finish(self):
        return Finished(self.process.wait(120), "".join(path.read_text() for path in self._paths))


class World:
    def __init__(self, emulator, folder, command, monkeypatch):
        self._command, self._monkeypatch = command, monkeypatch
        self.timers = dict(PATIENT)  # for the runs that follow
        self.project, self.folder, self.jobs = f"p{uuid4().hex}", folder, []
        self.layer = Strict(emulator)
        self._channel = grpc.insecure_channel(emulator, UNLIMITED)
        self.publisher = PublisherClient(transport=PublisherGrpcTransport(channel=self._channel))
        self.subscriber = SubscriberClient(transport=SubscriberGrpcTransport(channel=self._channel))
        for name in INPUT, OUTPUT, ERRORS:
            self.create(name)

    def close(self):
        for job in self.jobs:
            job.kill()
        self.layer.close()
        self._channel.close()

    def topic(self, name):
        return f"projects/{self.project}/topics/{name}"

    def subscription(self, name):
        return f"projects/{self.project}/subscriptions/{name}"

    def create(self, name, **options):
        self.publisher.create_topic(name=self.topic(name))
        self.subscriber.create_subscription(
            {"name": self.subscription(name), "topic": self.topic(name), **options}
        )

    def create_with_schema(self, name, *fields):
        """False where there is only the stand-in."""
        schemas = SchemaServiceClient(transport=SchemaServiceGrpcTransport(channel=self._channel))
        record = json.dumps({"type": "record", "name": "Output", "fields": fields})
        try:
            schema = schemas.create_schema(
                parent=f"projects/{self.project}",
                schema={"type_": "AVRO", "definition": record},
                schema_id=name,
            )
        except MethodNotImplemented:
            return False
        settings = {"schema": schema.name, "encoding": "JSON"}
        self.publisher.create_topic({"name": self.topic(name), "schema_settings": settings})
        self.subscriber.create_subscription(name=self.subscription(name), topic=self.topic(name))
        return True

    def delete(self, name):
        self.subscriber.delete_subscription(subscription=self.subscription(name))
        self.publisher.delete_topic(topic=self.topic(name))

    def put(self, *bodies, topic=INPUT, **message):
        for start in range(0, len(bodies), 1000):
            messages = [{"data": data, **message} for data in bodies[start : start + 1000]]
            self.publisher.publish(topic=self.topic(topic), messages=messages)

    def take(self, name):
        """Everything that the subscription will hand over now."""
        messages, path = [], self.subscription(name)
        request = {"subscription": path, "max_messages": 1000, "return_immediately": True}
        while received := self.subscriber.transport.pull(PullRequest(request)).received_messages:
            self.subscriber.acknowledge(subscription=path, ack_ids=[each.ack_id for each in received])
            messages += [each.message for each in received]
        return messages

    def contacts(self, name=OUTPUT):
        return sorted(json.loads(message.data)["contactId"] for message in self.take(name))

    def acked(self):
        return sum(len(request.ack_ids) for request in self.layer.calls["Acknowledge"])

    def hide_leases_for(self, seconds):
        """Shorten the time for which a run expects a killed one's inputs to stay hidden."""
        described = Subscription.serialize({"ack_deadline_seconds": seconds})
        self.layer.hooks["GetSubscription"] = lambda *_: described
        self.timers |= {"inputs.LONGEST_LEASE_SECONDS": seconds, "inputs.REDELIVERY_SECONDS": 0}

    def environ(self, **variables):
        """A lower-case name stands for its REPUBLISHER_ variable."""
        named = {
            name if name.isupper() else f"REPUBLISHER_{name.upper()}": str(value)
            for name, value in ({"idle_seconds": 0.2} | variables).items()
        }
        places = {"PUBSUB_EMULATOR_HOST": self.layer.host, "GOOGLE_CLOUD_PROJECT": self.project}
        places["XDG_STATE_HOME"] = str(self.folder / "state")
        return os.environ | {"NO_GCE_CHECK": "true"} | places | named

    def program(self, *first):
        """The command that runs these statements, and then the job with this world's timers."""
        timers = [f"{name} = {seconds}" for name, seconds in self.timers.items()]
        modules = "from republisher_job.run import inputs, pipeline, pubsub, task"
        script = "; ".join([modules, *timers, *first, "import republisher_job.__main__"])
        return [sys.executable, "-B", "-c", script]

    def start(self, *arguments, **variables):
        self.jobs.append(Job([*self.program(), *arguments], self.environ(**variables), self.folder))
        return self.jobs[-1]

    def run(self, *arguments, **variables):
        """Run the job in this process, which spares the time of its imports."""
        set_timers(self.timers, self._monkeypatch)
        done = self._command(*arguments, environ=self.environ(**variables))
        return Finished(done.code, done.out + done.err)
