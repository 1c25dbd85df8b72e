"""The offline Google Cloud plugin: topics and subscriptions go to the emulator; the rest is only recorded.

Like the official plugin, it will not create what exists, deletes a subscription whatever it holds, and
replaces a named resource by deleting it first. And what it imports lacks the provider's own label.
"""

import os
import sys
from importlib.metadata import version
from urllib.parse import quote

import httpx

from orgpipes.errors import Refusal
from orgpipes.sandbox.plugins.server import Props, require_loopback, serve

TOPIC, SUBSCRIPTION = "gcp:pubsub/topic:Topic", "gcp:pubsub/subscription:Subscription"
JOB, ACCOUNT = "gcp:cloudrunv2/job:Job", "gcp:serviceaccount/account:Account"
REPOSITORY = "gcp:artifactregistry/repository:Repository"
IDENTITY = "gcp:projects/serviceIdentity:ServiceIdentity"
TOPIC_GRANT = "gcp:pubsub/topicIAMMember:TopicIAMMember"
SUBSCRIPTION_GRANT = "gcp:pubsub/subscriptionIAMMember:SubscriptionIAMMember"
JOB_GRANT = "gcp:cloudrunv2/jobIamMember:JobIamMember"
BUCKET, BUCKET_GRANT = "gcp:storage/bucket:Bucket", "gcp:storage/bucketIAMMember:BucketIAMMember"

# How each type's id is built. A change to any part of it replaces the resource.
IDS = {
    TOPIC: "projects/{project}/topics/{name}",
    SUBSCRIPTION: "projects/{project}/subscriptions/{name}",
    TOPIC_GRANT: "projects/{project}/topics/{topic}/{role}/{member}",
    SUBSCRIPTION_GRANT: "projects/{project}/subscriptions/{subscription}/{role}/{member}",
    JOB: "projects/{project}/locations/{location}/jobs/{name}",
    REPOSITORY: "projects/{project}/locations/{location}/repositories/{repositoryId}",
    ACCOUNT: "projects/{project}/serviceAccounts/{accountId}",
    IDENTITY: "projects/{project}/services/{service}",
    "gcp:projects/service:Service": "{project}/{service}",
    "gcp:projects/iAMMember:IAMMember": "{project}/{role}/{member}",
    JOB_GRANT: "projects/{project}/locations/{location}/jobs/{name}/{role}/{member}",
    "gcp:monitoring/alertPolicy:AlertPolicy": "projects/{project}/alertPolicies/offline",
    BUCKET: "{name}",
    BUCKET_GRANT: "b/{bucket}/{role}/{member}",
}
# The other inputs that force a replacement: those marked ForceNew in terraform-provider-google-beta.
IMMUTABLE = {
    SUBSCRIPTION: ("topic", "filter", "enableMessageOrdering"),
    REPOSITORY: ("format",),
    BUCKET: ("location", "project"),
}
# The inputs that are sent to the emulator.
EMULATED = {
    TOPIC: ("messageRetentionDuration",),
    SUBSCRIPTION: (*IMMUTABLE[SUBSCRIPTION], "ackDeadlineSeconds", "retryPolicy", "deadLetterPolicy"),
}
# The emulator refuses a subscription's retention over 7 days, and any change to its expiry.
RECORDED = ("messageRetentionDuration", "expirationPolicy")
BUCKET_SETTINGS = ("location", "lifecycleRules", "publicAccessPrevention", "uniformBucketLevelAccess")
PROVIDER_LABEL = {"pulumiLabels": {"goog-pulumi-provisioned": "true"}}


class Emulator:
    def __init__(self) -> None:
        host = os.environ.get("PUBSUB_EMULATOR_HOST")
        if not host:
            raise Refusal(
                "PUBSUB_EMULATOR_HOST is not set, and the sandbox's offline plugin needs a local Pub/Sub. "
                "`orgpipes sandbox up` starts one."
            )
        self.client = httpx.Client(base_url=f"http://{host}/v1/", timeout=60, trust_env=False)
        require_loopback(self.client.base_url.host, "The Pub/Sub emulator")

    def call(
        self, method: str, path: str, body: Props | None = None, missing_ok: bool = False
    ) -> Props | None:
        try:
            response = self.client.request(method, quote(path), json=body)
        except httpx.TransportError as error:
            raise Refusal(
                f"The Pub/Sub emulator does not answer ({error}). Start it with `orgpipes sandbox up`."
            ) from None
        if missing_ok and response.status_code == 404:
            return None
        if response.is_error:
            raise Refusal(f"Error {response.status_code} for {path}: {' '.join(response.text.split())}")
        return dict(response.json())


def _only(keys: tuple[str, ...], props: Props) -> Props:
    return {key: props[key] for key in keys if key in props}


def _outputs(kind: str, inputs: Props) -> Props:
    if kind == ACCOUNT:
        email = f"{inputs['accountId']}@{inputs['project']}.iam.gserviceaccount.com"
    elif kind == IDENTITY:
        email = "service-0@gcp-sa-pubsub.iam.gserviceaccount.com"
    else:
        return inputs
    return inputs | {"email": email, "member": f"serviceAccount:{email}"}


class Gcp:
    emulator: Emulator

    def configure(self, config: Props) -> None:
        self.emulator = Emulator()
        print(  # newer engines show a plugin's stderr only with --debug
            "Offline Google Cloud plugin: topics and subscriptions are on the local emulator. "
            "The job, the grants and the rest are only recorded.",
            file=sys.stderr,
        )

    def check(self, kind: str, name: str, old_inputs: Props, inputs: Props) -> Props:
        if kind not in IDS:
            raise Refusal(f"The offline plugin does not know {kind}. Use the official plugin for it.")
        return {"deletionProtection": True} | inputs if kind == JOB else inputs

    def compared(self, kind: str, old_inputs: Props, outputs: Props, inputs: Props) -> tuple[Props, Props]:
        # An import cannot read what is only recorded, so it takes the program's word.
        recorded = BUCKET_SETTINGS if kind == BUCKET else RECORDED
        lacks_label = outputs.get("pulumiLabels") == {}
        return _only(recorded, inputs) | old_inputs, (inputs | PROVIDER_LABEL if lacks_label else inputs)

    def replaces(self, kind: str, path: str) -> bool:
        return f"{{{path}}}" in IDS[kind] or path in IMMUTABLE.get(kind, ())

    def deletes_first(self, kind: str, inputs: Props) -> bool:
        return kind in (TOPIC, SUBSCRIPTION, JOB, BUCKET)

    def create(self, kind: str, inputs: Props) -> tuple[str, Props]:
        id = IDS[kind].format_map(inputs)
        if kind in EMULATED:
            self.emulator.call("PUT", id, _only(EMULATED[kind], inputs))
        elif kind in (TOPIC_GRANT, SUBSCRIPTION_GRANT):
            self.emulator.call("GET", id.partition("/roles/")[0])  # a grant on nothing fails
        return id, _outputs(kind, inputs)

    def read(self, kind: str, id: str, inputs: Props, outputs: Props) -> tuple[Props, Props] | None:
        if kind in EMULATED:
            live = self.emulator.call("GET", id, missing_ok=True)
            if live is None:
                return None
            _, project, _, name = id.split("/")
            recorded = _only(RECORDED, inputs) if kind == SUBSCRIPTION else {}
            inputs = {"project": project, "name": name} | recorded | _only(EMULATED[kind], live)
        elif kind == REPOSITORY:
            project, location, name = id.split("/")[1::2]
            inputs = {"project": project, "location": location, "repositoryId": name, "format": "DOCKER"}
        elif kind == BUCKET and "/" in id:  # being imported
            project, name = id.split("/")
            inputs = inputs | {"project": project, "name": name}
        is_import = not outputs
        return inputs, _outputs(kind, inputs) | ({"pulumiLabels": {}} if is_import else {})

    def update(self, kind: str, id: str, outputs: Props, inputs: Props) -> Props:
        if changed := [key for key in EMULATED.get(kind, ()) if outputs.get(key) != inputs.get(key)]:
            noun = "topic" if kind == TOPIC else "subscription"
            self.emulator.call(
                "PATCH", id, {noun: _only(EMULATED[kind], inputs), "updateMask": ",".join(changed)}
            )
        return _outputs(kind, inputs)

    def delete(self, kind: str, id: str, outputs: Props) -> None:
        if outputs.get("deletionProtection"):
            raise Refusal(f"Cannot delete {id} until a deploy has set deletionProtection to false.")
        if kind in EMULATED:
            self.emulator.call("DELETE", id, missing_ok=True)


if __name__ == "__main__":
    serve(Gcp(), version("pulumi-gcp"))
