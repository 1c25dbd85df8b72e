"""A republisher-only stack with its own project on the emulator."""

import base64
import shutil
import uuid
from pathlib import Path

import httpx
import pytest


class Cloud:
    """Reads and writes the emulator directly."""

    def __init__(self, host):
        self.project = f"test-{uuid.uuid4().hex[:12]}"
        self.block = {"project": self.project, "region": "europe-west1"}
        self.http = httpx.Client(
            base_url=f"http://{host}/v1/projects/{self.project}/",
            timeout=60,
            trust_env=False,
            limits=httpx.Limits(max_keepalive_connections=0),  # the server may close one during a deploy
        )

    def call(self, method, path, **body):
        return (
            self.http.request(method, self.http.base_url.join(path), json=body or None)
            .raise_for_status()
            .json()
        )

    def create(self, topic, subscription, **settings):
        self.call("PUT", f"topics/{topic}")
        self.call(
            "PUT",
            f"subscriptions/{subscription}",
            topic=f"projects/{self.project}/topics/{topic}",
            **settings,
        )

    def subscriptions(self):
        """Each one's topic."""
        found = self.call("GET", "subscriptions").get("subscriptions", [])
        return {one["name"].rpartition("/")[2]: one["topic"].rpartition("/")[2] for one in found}

    def publish(self, topic, text, **attributes):
        message = {"data": base64.b64encode(text.encode()).decode(), "attributes": attributes}
        self.call("POST", f"topics/{topic}:publish", messages=[message])

    def take(self, subscription):
        """The whole backlog, as (text, attributes)."""
        path = f"subscriptions/{subscription}"
        received = self.call("POST", f"{path}:pull", maxMessages=1000, returnImmediately=True).get(
            "receivedMessages", []
        )
        if received:
            self.call("POST", f"{path}:acknowledge", ackIds=[one["ackId"] for one in received])
        messages = [one["message"] for one in received]
        return [(base64.b64decode(one["data"]).decode(), one.get("attributes", {})) for one in messages]


@pytest.fixture
def cloud(emulator):
    cloud = Cloud(emulator)
    with cloud.http:
        yield cloud


@pytest.fixture
def stack(project, emulator):
    """It has no database, no broker and no RabbitMQ plugin."""
    plugins = Path(project.env["PULUMI_HOME"], "plugins")
    (gcp,) = plugins.resolve().glob("resource-gcp-*/")  # current engines put a file beside the folder
    plugins.unlink() if plugins.is_symlink() else shutil.rmtree(plugins)
    shutil.copytree(gcp, plugins / gcp.name)
    project.env |= {"PULUMI_IGNORE_AMBIENT_PLUGINS": "true", "PUBSUB_EMULATOR_HOST": emulator}
    assert not [name for name in project.env if name.startswith(("DATABASE_URL", "AMQP_URL", "RABBITMQ_"))]
    project.configure(topology=False)
    return project
