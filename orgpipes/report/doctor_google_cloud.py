"""What the republisher needs of Google Cloud: a login, APIs, roles, topics and the image."""

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import quote

import google.auth
import httpx
from google.auth.exceptions import GoogleAuthError
from google.auth.transport.requests import Request

from orgpipes.config.republisher import RepublisherSettings
from orgpipes.errors import Refusal
from orgpipes.report.doctor import Diagnosis

API_URL = "https://{service}.googleapis.com/v1/{path}"
# The provider needs these in order to enable the others.
FIRST_APIS = ("serviceusage.googleapis.com", "cloudresourcemanager.googleapis.com")
# With any of these, the provider does not use the application default credentials as they are.
_PROVIDER_LOGINS = (
    *("gcp:credentials", "gcp:accessToken", "gcp:impersonateServiceAccount"),
    *("GOOGLE_CREDENTIALS", "GOOGLE_OAUTH_ACCESS_TOKEN", "GOOGLE_IMPERSONATE_SERVICE_ACCOUNT"),
)
_REGISTRY_IMAGE = re.compile(
    r"(?P<location>[a-z0-9-]+)-docker\.pkg\.dev/"
    r"(?P<project>([^/]+\.[^/]+/)?[^/.]+)/"  # the project example.org:app is written example.org/app
    r"(?P<repository>[^/]+)/(?P<name>[^:@]+)"
    r"(:(?P<tag>[^@]+))?(@(?P<digest>.+))?"
)


class GoogleApis:
    """Calls Google's REST APIs with the application default credentials."""

    def __init__(self) -> None:
        self._headers: dict[str, str] = {}
        try:
            credentials: Any = google.auth.default(["https://www.googleapis.com/auth/cloud-platform"])[0]
            credentials.refresh(Request())
        except (GoogleAuthError, OSError) as error:
            raise Refusal(
                f"{error.args[0] if isinstance(error, GoogleAuthError) else error}\n"
                "Run: gcloud auth application-default login\n"
                "In a workflow, enable sts.googleapis.com and iamcredentials.googleapis.com, and grant "
                "roles/iam.workloadIdentityUser on the service account."
            ) from None
        credentials.apply(self._headers)

    def call(self, service: str, path: str, body: object = None) -> dict[str, Any] | None:
        """Return the reply, or None if there is no such object."""
        url = API_URL.format(service=service, path=path)
        try:
            reply = httpx.request(
                "POST" if body else "GET", url, json=body, headers=self._headers, timeout=20
            )
            if reply.status_code == 404:
                return None
            content: dict[str, Any] = reply.json()
        except (httpx.HTTPError, ValueError) as error:
            raise Refusal(
                f"No usable answer from {service}.googleapis.com: {error}. Check the network."
            ) from None
        if not reply.is_success:
            raise Refusal(f"Google says: {content.get('error', {}).get('message', reply.status_code)}")
        return content


def check_google_cloud(settings: RepublisherSettings, config_keys: Mapping[str, str]) -> Iterator[Diagnosis]:
    if "PUBSUB_EMULATOR_HOST" in os.environ:
        yield Diagnosis("skip", "Google Cloud", "PUBSUB_EMULATOR_HOST is set, so Google is not asked.")
        return
    if own_logins := [name for name in _PROVIDER_LOGINS if config_keys.get(name) or os.environ.get(name)]:
        yield Diagnosis("skip", "Google Cloud", f"The provider's own login, {own_logins[0]}, is not tried.")
        return
    try:
        apis = GoogleApis()
    except Refusal as refusal:
        yield Diagnosis("FAIL", "Google login", str(refusal))
        return
    yield Diagnosis("ok", "Google login", "The application default credentials give a token.")

    checks = {"Google APIs": _apis, "Google roles": _roles, "topics": _topics}
    if _REGISTRY_IMAGE.fullmatch(settings.image or ""):
        checks["image"] = _image
    for subject, check in checks.items():
        try:
            yield Diagnosis("ok", subject, check(apis, settings))
        except Refusal as refusal:
            yield Diagnosis("FAIL", subject, str(refusal))
    if not settings.image:
        yield Diagnosis(
            "note", "image", "None is named, so there is no job. Deploy, then run the Image workflow."
        )
    elif "image" not in checks:
        yield Diagnosis("skip", "image", f"{settings.image} is outside Artifact Registry.")


def _apis(apis: GoogleApis, settings: RepublisherSettings) -> str:
    fix = f"Run: gcloud services enable {' '.join(FIRST_APIS)} --project {settings.project}"
    for name in FIRST_APIS:
        try:
            service = apis.call("serviceusage", f"projects/{settings.project}/services/{name}")
        except Refusal as refusal:
            raise Refusal(f"{refusal}\nCheck republisher.project. {fix}") from None
        if not service or service.get("state") != "ENABLED":
            raise Refusal(f"{name} is not enabled. {fix}")
    return f"The provider can enable {', '.join(settings.apis)}."


def needed_roles(settings: RepublisherSettings) -> dict[str, str]:
    """Map each of the deployer's roles to a permission that stands for it, as only those can be tested."""
    roles = {
        "roles/serviceusage.serviceUsageAdmin": "serviceusage.services.enable",
        "roles/pubsub.admin": "pubsub.topics.setIamPolicy",
        "roles/artifactregistry.admin": "artifactregistry.repositories.create",
        "roles/iam.serviceAccountAdmin": "iam.serviceAccounts.create",
        "roles/iam.serviceAccountUser": "iam.serviceAccounts.actAs",
        "roles/run.admin": "run.jobs.setIamPolicy",
    }
    if settings.ledger:
        roles["roles/storage.admin"] = "storage.buckets.create"
    if settings.notification_channels:
        roles["roles/monitoring.alertPolicyEditor"] = "monitoring.alertPolicies.create"
    if settings.operators and settings.operator_project_roles:
        roles["roles/resourcemanager.projectIamAdmin"] = "resourcemanager.projects.setIamPolicy"
    return roles


def _roles(apis: GoogleApis, settings: RepublisherSettings) -> str:
    roles = needed_roles(settings)
    question = {"permissions": list(roles.values())}
    reply = apis.call("cloudresourcemanager", f"projects/{settings.project}:testIamPermissions", question)
    granted = (reply or {}).get("permissions", [])
    grant = f"gcloud projects add-iam-policy-binding {settings.project} --member DEPLOYER --role"
    if commands := [f"{grant} {role}" for role, permission in roles.items() if permission not in granted]:
        raise Refusal(
            "\n".join(["With user:ADDRESS or serviceAccount:ADDRESS for DEPLOYER, run:", *commands])
        )
    return f"The login has the deployer's roles on {settings.project}."


def _topics(apis: GoogleApis, settings: RepublisherSettings) -> str:
    names = [topic.name for topic in (*settings.request_topics, settings.errors_topic) if not topic.create]
    topics = f"projects/{settings.project}/topics"
    if missing := [name for name in names if apis.call("pubsub", f"{topics}/{quote(name)}") is None]:
        raise Refusal(
            f"{settings.project} has no topic {', '.join(missing)}. "
            "In requestTopics or errorsTopic, correct the name, or write {name: NAME, create: true}."
        )
    return "Every topic that the stack does not create exists."


def _image(apis: GoogleApis, settings: RepublisherSettings) -> str:
    image = _REGISTRY_IMAGE.fullmatch(settings.image or "")
    assert image
    project = image["project"].replace("/", ":")
    repository = f"projects/{project}/locations/{image['location']}/repositories/{image['repository']}"
    version = f"versions/{image['digest']}" if image["digest"] else f"tags/{image['tag'] or 'latest'}"
    package = f"{repository}/packages/{quote(image['name'], safe='')}"
    if apis.call("artifactregistry", f"{package}/{version}") is None:
        raise Refusal(
            f"{settings.image} does not exist. Run the Image workflow. "
            "Before the first deploy, leave republisher.image out."
        )
    return f"{settings.image} exists."
