"""The doctor's Google checks, with Google's own login library, against a mock of the APIs on loopback."""

import json
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from orgpipes.config.republisher import RepublisherSettings
from orgpipes.report import doctor_google_cloud as google_cloud
from tests.support.site import ROOT

REPOSITORY = "europe-west1-docker.pkg.dev/my-project/republisher"
PACKAGES = "/artifactregistry/projects/my-project/locations/europe-west1/repositories/republisher/packages"
SERVICES = "/serviceusage/projects/my-project/services"
TOPICS = "/pubsub/projects/my-project/topics"
PERMISSIONS = "/cloudresourcemanager/projects/my-project:testIamPermissions"
DIGEST = "sha256:" + "a" * 64


class MockGoogle(BaseHTTPRequestHandler):
    def answer(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reply = self.server.replies.get(self.path, (404, {"error": {"message": "Not found."}}))
        if self.path != "/token" and self.headers["Authorization"] != "Bearer the-token":
            status, reply = 401, {"error": {"message": "No token."}}
        elif self.path == PERMISSIONS and status == 200:
            reply = {"permissions": [p for p in json.loads(body)["permissions"] if p not in reply["denied"]]}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(reply.encode() if isinstance(reply, str) else json.dumps(reply).encode())

    do_GET = do_POST = answer

    def log_message(self, *_):
        pass


@pytest.fixture
def replies(tmp_path, monkeypatch):
    """A sound project, and a login of the kind that the workflows get. Tests change the replies."""
    server = HTTPServer(("127.0.0.1", 0), MockGoogle)
    server.replies = {
        "/token": (200, {"access_token": "the-token", "expires_in": 3600}),
        f"{SERVICES}/serviceusage.googleapis.com": (200, {"state": "ENABLED"}),
        f"{SERVICES}/cloudresourcemanager.googleapis.com": (200, {"state": "ENABLED"}),
        PERMISSIONS: (200, {"denied": []}),
        f"{TOPICS}/event-pers.errors": (200, {}),
        f"{TOPICS}/event-pers.push.request-publisher.tx.default": (200, {}),
        f"{PACKAGES}/job/versions/{DIGEST}": (200, {}),
        f"{PACKAGES}/team%2Fjob/tags/1": (200, {}),
        f"{PACKAGES.replace('my-project', 'example.org:my-app')}/team%2Fjob.v2/tags/1": (200, {}),
    }
    address = f"http://127.0.0.1:{server.server_port}"
    (tmp_path / "jwt").write_text("from GitHub")
    login = {
        "type": "external_account",
        "audience": "the-pool",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": f"{address}/token",
        "credential_source": {"file": str(tmp_path / "jwt")},
    }
    (tmp_path / "login.json").write_text(json.dumps(login))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.delenv("PUBSUB_EMULATOR_HOST")
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "login.json"))
    monkeypatch.setenv("GOOGLE_CLOUD_PROJECT", "my-project")
    monkeypatch.setattr(google_cloud, "API_URL", address + "/{service}/{path}")

    look_up = socket.getaddrinfo

    def only_loopback(host, *arguments, **options):
        assert host == "127.0.0.1"
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    yield server.replies
    server.shutdown()
    server.server_close()


def settings(**keys):
    return RepublisherSettings.model_validate({"project": "my-project", "region": "europe-west1", **keys})


def report(config=None, **keys):
    return {
        d.subject: (d.status, d.text) for d in google_cloud.check_google_cloud(settings(**keys), config or {})
    }


def test_a_sound_project_passes(replies):
    statuses = {
        subject: status for subject, (status, _) in report(image=f"{REPOSITORY}/job@{DIGEST}").items()
    }
    assert statuses == dict.fromkeys(["Google login", "Google APIs", "Google roles", "topics", "image"], "ok")


@pytest.mark.parametrize(
    ("image", "status"),
    [
        (None, "note"),
        (f"{REPOSITORY}/team/job:1", "ok"),
        (f"{REPOSITORY}/job:old@{DIGEST}", "ok"),
        (f"{REPOSITORY}/job", "FAIL"),
        ("europe-west1-docker.pkg.dev/example.org/my-app/republisher/team/job.v2:1", "ok"),
        ("europe-west1-docker.pkg.dev/example.org/my-app/republisher/team/job.v2:2", "FAIL"),
        ("elsewhere/job:1", "skip"),
    ],
)
def test_the_image_is_looked_up_by_digest_or_tag(replies, image, status):
    assert report(image=image)["image"][0] == status


def test_every_fault_gets_its_fix_in_one_run(replies):
    replies[f"{SERVICES}/cloudresourcemanager.googleapis.com"] = 200, {"state": "DISABLED"}
    replies[PERMISSIONS] = 200, {"denied": ["run.jobs.setIamPolicy", "monitoring.alertPolicies.create"]}
    del replies[f"{TOPICS}/event-pers.errors"]
    found = report(image=f"{REPOSITORY}/job:2", requestTopics=[{"name": "new", "create": True}])

    assert [status for status, _ in found.values()] == ["ok", "FAIL", "FAIL", "FAIL", "FAIL"]
    assert found["Google APIs"][1].endswith(
        "gcloud services enable serviceusage.googleapis.com cloudresourcemanager.googleapis.com"
        " --project my-project"
    )
    assert found["Google roles"][1].splitlines()[1:] == [
        "gcloud projects add-iam-policy-binding my-project --member DEPLOYER --role roles/run.admin"
    ]
    assert found["topics"][1].startswith("my-project has no topic event-pers.errors. ")


def test_googles_refusal_and_a_proxys_page_are_reported(replies):
    replies[PERMISSIONS] = 403, {"error": {"message": "Cloud Resource Manager API is disabled."}}
    replies[f"{TOPICS}/event-pers.errors"] = 502, "<html>"
    found = report()
    assert found["Google roles"] == ("FAIL", "Google says: Cloud Resource Manager API is disabled.")
    assert found["topics"][1].startswith("No usable answer from pubsub.googleapis.com")


@pytest.mark.parametrize("fault", ["refused", "missing", "empty"])
def test_a_login_that_gives_no_token(replies, tmp_path, fault):
    replies["/token"] = 400, {"error": "unauthorized_client", "error_description": "attribute condition"}
    if fault == "missing":
        (tmp_path / "login.json").unlink()
    if fault == "empty":
        (tmp_path / "login.json").write_text("")
    ((status, text),) = report().values()
    assert status == "FAIL" and "gcloud auth application-default login" in text
    assert ("attribute condition" if fault == "refused" else "login.json") in text


def test_a_login_of_the_providers_own_is_not_taken_for_a_missing_one(replies):
    assert report({"gcp:credentials": "s3cret"}) == {
        "Google Cloud": ("skip", "The provider's own login, gcp:credentials, is not tried.")
    }


def test_the_manual_lists_every_role_that_is_asked_for():
    channel = "projects/p/notificationChannels/1"
    everything = settings(operators=["user:a@b"], notificationChannels=[channel], ledger=True)
    roles = google_cloud.needed_roles(everything)
    manual = (ROOT / "docs/google-cloud.md").read_text()
    assert (
        len(roles) == 9 and [role for role in roles if role.removeprefix("roles/") + "`" not in manual] == []
    )
