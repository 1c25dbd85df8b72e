"""Terraform's Google provider validates the declared inputs offline, enums and patterns included.

pulumi-gcp wraps google-beta, which conda-forge does not carry. Both are generated from one source.
"""

import json
import os
import subprocess

import pytest
from pydantic.alias_generators import to_snake

from orgpipes.sandbox.programs import install
from tests.google_cloud.declared import FULL, declare

TYPES = {
    "Account": "google_service_account",
    "AlertPolicy": "google_monitoring_alert_policy",
    "Bucket": "google_storage_bucket",
    "BucketIAMMember": "google_storage_bucket_iam_member",
    "IAMMember": "google_project_iam_member",
    "Job": "google_cloud_run_v2_job",
    "JobIamMember": "google_cloud_run_v2_job_iam_member",
    "Repository": "google_artifact_registry_repository",
    "Service": "google_project_service",
    "ServiceIdentity": None,  # only in google-beta
    "Subscription": "google_pubsub_subscription",
    "SubscriptionIAMMember": "google_pubsub_subscription_iam_member",
    "Topic": "google_pubsub_topic",
    "TopicIAMMember": "google_pubsub_topic_iam_member",
}
PLURALISED = {
    "commands": "command",
    "envs": "env",
    "lifecycleRules": "lifecycle_rule",
    "matchesPrefixes": "matches_prefix",
}


def translate(value):
    match value:
        case dict():
            return {PLURALISED.get(key, to_snake(key)): translate(item) for key, item in value.items()}
        case list():
            return [translate(item) for item in value]
        case str():
            return value.replace("${", "$${")
    return value


def terraform(declared):
    resources = {}
    for number, (key, resource) in enumerate(declared.items()):
        if kind := TYPES[key.split()[0]]:
            ignored = [to_snake(name) for name in resource.options.get("ignoreChanges", [])]
            block = translate(resource.inputs) | {"lifecycle": {"ignore_changes": ignored}}
            resources.setdefault(kind, {})[f"r{number}"] = block
    return resources


@pytest.fixture(scope="module")
def problems(tmp_path_factory):
    prefix = install("terraform-provider-google=7.33.0", "opentofu=1.11")
    folder = tmp_path_factory.mktemp("tofu")
    (folder / "tofurc").touch()
    env = {"PATH": os.defpath, "HOME": str(folder), "TF_CLI_CONFIG_FILE": str(folder / "tofurc")}
    providers = {"required_providers": {"google": {"source": "registry.terraform.io/hashicorp/google"}}}
    (folder / "providers.tf.json").write_text(json.dumps({"terraform": providers}))

    def tofu(*args, check):
        command = [prefix / "bin/tofu", *args]
        return subprocess.run(command, cwd=folder, env=env, stdout=subprocess.PIPE, check=check, timeout=600)

    def validate(resources):
        (folder / "main.tf.json").write_text(json.dumps({"resource": resources}))
        report = json.loads(tofu("validate", "-json", check=False).stdout)
        return [f"{found['summary']}: {found['detail']}" for found in report["diagnostics"]]

    tofu("init", f"-plugin-dir={prefix / 'plugins'}", check=True)
    return validate


def test_the_provider_accepts_every_declared_input_without_a_warning(problems):
    resources = terraform(declare(FULL))
    assert sum(map(len, resources.values())) == 45
    assert problems(resources) == []


def test_the_provider_would_catch_a_wrong_key_and_a_wrong_enum(problems):
    resources = terraform(declare(FULL))
    (job,) = resources["google_cloud_run_v2_job"].values()
    job["template"]["template"]["containers"][0]["commandz"] = ["python"]
    alert = next(iter(resources["google_monitoring_alert_policy"].values()))
    alert["conditions"][0]["condition_threshold"]["comparison"] = "GREATER"
    found = "\n".join(problems(resources))
    assert "commandz" in found
    assert "GREATER" in found
