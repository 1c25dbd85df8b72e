"""Exactly what the component declares. Names and type tokens are stored state: changing one replaces."""

import pytest

from components.republisher import outputs_for
from orgpipes.config.republisher import RepublisherSettings
from tests.google_cloud.declared import BASE, FULL, IMAGE, declare

KEPT = {"retainOnDelete": True}
KEPT_TOPIC = KEPT | {"ignoreChanges": ["messageRetentionDuration", "kmsKeyName", "schemaSettings"]}
KEPT_REPOSITORY = KEPT | {
    "ignoreChanges": ["description", "dockerConfig", "cleanupPolicies", "cleanupPolicyDryRun", "kmsKeyName"]
}
LEDGER = "my-project-republisher-ledger"
SMALLEST = {
    "Service storage": KEPT,
    f"Bucket {LEDGER}": KEPT | {"ignoreChanges": ["location", "project", "encryption", "logging"]},
    f"BucketIAMMember job on {LEDGER}": {},
    "Service artifactregistry": KEPT,
    "Service iam": KEPT,
    "Service pubsub": KEPT,
    "Service run": KEPT,
    "Topic event-pers.republisher": KEPT_TOPIC,
    "Topic event-pers.republisher.dead-letter": KEPT_TOPIC,
    "Subscription event-pers.republisher": KEPT,
    "Subscription event-pers.republisher.dead-letter.retained": KEPT,
    "Subscription event-pers.errors.retained": KEPT,
    "Repository images": KEPT_REPOSITORY,
    "Account job": {},
    "ServiceIdentity pubsub-agent": {},
    "TopicIAMMember pubsub-agent on event-pers.republisher.dead-letter": KEPT,
    "SubscriptionIAMMember pubsub-agent on event-pers.republisher": KEPT,
    "TopicIAMMember job on event-pers.errors": {},
    "TopicIAMMember job as viewer on event-pers.errors": {},
    "SubscriptionIAMMember job on event-pers.republisher": {},
    "SubscriptionIAMMember job on event-pers.republisher.dead-letter.retained": {},
    "SubscriptionIAMMember job on event-pers.errors.retained": {},
    "SubscriptionIAMMember job as viewer on event-pers.republisher": {},
    "SubscriptionIAMMember job as viewer on event-pers.republisher.dead-letter.retained": {},
    "SubscriptionIAMMember job as viewer on event-pers.errors.retained": {},
}
ONCALL = "group:oncall@example.org"


@pytest.fixture(scope="module")
def full():
    return declare(FULL)


def options(declared):
    return {key: resource.options for key, resource in declared.items()}


def test_a_first_deploy_needs_no_image_and_only_references_the_pipelines_topics():
    assert options(declare(BASE)) == SMALLEST | {
        "TopicIAMMember job on event-pers.push.request-publisher.tx.default": {},
        "TopicIAMMember job as viewer on event-pers.push.request-publisher.tx.default": {},
    }


def test_everything_switched_on(full):
    assert options(full) == SMALLEST | {
        "Service monitoring": KEPT,
        "BucketIAMMember job on exports": {},
        "Topic event-pers.errors": KEPT_TOPIC,
        "Topic push.bulk.eu": KEPT_TOPIC,
        "Subscription push.bulk.eu.retained": KEPT,
        "TopicIAMMember job on push.tx.default": {},
        "TopicIAMMember job on push.bulk.eu": {},
        "TopicIAMMember job as viewer on push.tx.default": {},
        "TopicIAMMember job as viewer on push.bulk.eu": {},
        "SubscriptionIAMMember job on results.dlq": {},
        "SubscriptionIAMMember job as viewer on results.dlq": {},
        f"TopicIAMMember {ONCALL} on event-pers.republisher": {},
        f"SubscriptionIAMMember {ONCALL} on event-pers.republisher.dead-letter.retained": {},
        f"SubscriptionIAMMember {ONCALL} on event-pers.errors.retained": {},
        f"SubscriptionIAMMember {ONCALL} on results.dlq": {},
        f"IAMMember {ONCALL} on roles/pubsub.viewer": {},
        f"IAMMember {ONCALL} on roles/logging.viewer": {},
        f"JobIamMember {ONCALL} on job": {},
        "Job job": {},
        "AlertPolicy ageing-backlog": {},
        "AlertPolicy failed-run": {},
    }


def test_type_tokens_parent_and_project(full):
    assert {resource.type for resource in full.values()} == {
        "gcp:artifactregistry/repository:Repository",
        "gcp:cloudrunv2/job:Job",
        "gcp:cloudrunv2/jobIamMember:JobIamMember",
        "gcp:monitoring/alertPolicy:AlertPolicy",
        "gcp:projects/iAMMember:IAMMember",
        "gcp:projects/service:Service",
        "gcp:projects/serviceIdentity:ServiceIdentity",
        "gcp:pubsub/subscription:Subscription",
        "gcp:pubsub/subscriptionIAMMember:SubscriptionIAMMember",
        "gcp:pubsub/topic:Topic",
        "gcp:pubsub/topicIAMMember:TopicIAMMember",
        "gcp:serviceaccount/account:Account",
        "gcp:storage/bucket:Bucket",
        "gcp:storage/bucketIAMMember:BucketIAMMember",
    }
    assert {resource.parent for resource in full.values()} == {"orgpipes:index:Republisher::republisher"}
    in_a_project = [resource for key, resource in full.items() if not key.startswith("BucketIAMMember")]
    assert {resource.inputs["project"] for resource in in_a_project} == {"my-project"}


@pytest.mark.parametrize(
    ("name", "topic"),
    [
        ("event-pers.republisher", "event-pers.republisher"),
        ("event-pers.republisher.dead-letter.retained", "event-pers.republisher.dead-letter"),
        ("event-pers.errors.retained", "event-pers.errors"),
        ("push.bulk.eu.retained", "push.bulk.eu"),
    ],
)
def test_subscriptions_keep_31_days_and_never_expire(full, name, topic):
    dead_letters = {
        "deadLetterTopic": "projects/my-project/topics/event-pers.republisher.dead-letter",
        "maxDeliveryAttempts": 100,
    }
    assert full[f"Subscription {name}"].inputs == {
        "project": "my-project",
        "name": name,
        "topic": f"projects/my-project/topics/{topic}",
        "ackDeadlineSeconds": 20,
        "messageRetentionDuration": "2678400s",
        "expirationPolicy": {"ttl": ""},
        "retryPolicy": {"minimumBackoff": "5s", "maximumBackoff": "20s"},
        **({"deadLetterPolicy": dead_letters} if name == "event-pers.republisher" else {}),
    }
    assert f"Topic {topic}" in full[f"Subscription {name}"].after


def test_no_api_is_ever_disabled(full):
    apis = [resource.inputs for key, resource in full.items() if key.startswith("Service ")]
    assert {api["service"]: api["disableOnDestroy"] for api in apis} == {
        "artifactregistry.googleapis.com": False,
        "iam.googleapis.com": False,
        "monitoring.googleapis.com": False,
        "pubsub.googleapis.com": False,
        "run.googleapis.com": False,
        "storage.googleapis.com": False,
    }


def test_nothing_can_publish_to_a_topic_before_its_subscription_exists(full):
    dead_letters = "Subscription event-pers.republisher.dead-letter.retained"
    assert dead_letters in full["Subscription event-pers.republisher"].after
    assert "Subscription push.bulk.eu.retained" in full["TopicIAMMember job on push.bulk.eu"].after
    assert "Subscription event-pers.errors.retained" in full["TopicIAMMember job on event-pers.errors"].after
    assert (
        "Subscription event-pers.republisher"
        in full[f"TopicIAMMember {ONCALL} on event-pers.republisher"].after
    )
    assert {"TopicIAMMember job on push.bulk.eu", "Repository images", "Service run"} <= full["Job job"].after


def test_who_may_do_what(full):
    job, agent = "serviceAccount:job@example.org", "serviceAccount:agent@example.org"
    grants = [resource.inputs for resource in full.values() if "role" in resource.inputs]
    assert {
        (g["member"], g["role"], g.get("topic") or g.get("subscription") or g.get("bucket") or g.get("name"))
        for g in grants
    } == {
        (agent, "roles/pubsub.publisher", "event-pers.republisher.dead-letter"),
        (agent, "roles/pubsub.subscriber", "event-pers.republisher"),
        (job, "roles/pubsub.publisher", "push.tx.default"),
        (job, "roles/pubsub.publisher", "push.bulk.eu"),
        (job, "roles/pubsub.publisher", "event-pers.errors"),
        (job, "roles/pubsub.subscriber", "event-pers.republisher"),
        (job, "roles/pubsub.subscriber", "event-pers.republisher.dead-letter.retained"),
        (job, "roles/pubsub.subscriber", "event-pers.errors.retained"),
        (job, "roles/pubsub.subscriber", "results.dlq"),
        (job, "roles/pubsub.viewer", "event-pers.republisher"),
        (job, "roles/pubsub.viewer", "event-pers.republisher.dead-letter.retained"),
        (job, "roles/pubsub.viewer", "event-pers.errors.retained"),
        (job, "roles/pubsub.viewer", "results.dlq"),
        (job, "roles/pubsub.viewer", "push.tx.default"),
        (job, "roles/pubsub.viewer", "push.bulk.eu"),
        (job, "roles/pubsub.viewer", "event-pers.errors"),
        (job, "roles/storage.objectUser", LEDGER),
        (job, "roles/storage.objectViewer", "exports"),
        (ONCALL, "roles/pubsub.publisher", "event-pers.republisher"),
        (ONCALL, "roles/pubsub.subscriber", "event-pers.republisher.dead-letter.retained"),
        (ONCALL, "roles/pubsub.subscriber", "event-pers.errors.retained"),
        (ONCALL, "roles/pubsub.subscriber", "results.dlq"),
        (ONCALL, "roles/run.developer", "republisher"),
        (ONCALL, "roles/pubsub.viewer", None),
        (ONCALL, "roles/logging.viewer", None),
    }


def test_a_name_listed_twice_is_granted_once(full):
    twice = {
        "operators": [ONCALL] * 2,
        "drainSubscriptions": ["results.dlq", "event-pers.errors.retained"] * 2,
        "readBuckets": ["exports", LEDGER] * 2,
    }
    assert declare(FULL | twice).keys() == full.keys()


def test_the_job_never_retries_and_no_deploy_starts_it():
    inputs = declare(FULL | {"tasks": 3, "timeoutSeconds": 900})["Job job"].inputs
    (container,) = inputs["template"]["template"].pop("containers")
    assert inputs == {
        "project": "my-project",
        "location": "europe-west1",
        "name": "republisher",
        "deletionProtection": False,
        "template": {
            "taskCount": 3,
            "template": {"serviceAccount": "job@example.org", "maxRetries": 0, "timeout": "900s"},
        },
    }
    assert {variable["name"]: variable["value"] for variable in container.pop("envs")} == {
        "GOOGLE_CLOUD_PROJECT": "my-project",
        "REPUBLISHER_SUBSCRIPTION": "event-pers.republisher",
        "REPUBLISHER_INPUT_TOPIC": "event-pers.republisher",
        "REPUBLISHER_TOPIC_NAME": "push.{mode}.{group}",
        "REPUBLISHER_ALLOWED_TOPICS": "push.tx.default,push.bulk.eu",
        "REPUBLISHER_ERRORS_TOPIC": "event-pers.errors",
        "REPUBLISHER_CONTACT_ID_FIELD": "contactId",
        "REPUBLISHER_STRICT": "false",
        "REPUBLISHER_MAX_OUTSTANDING_MESSAGES": "10",
        "REPUBLISHER_SUBSCRIPTION_NUM_GOROUTINES": "10",
        "REPUBLISHER_IDLE_SECONDS": "50",  # over the ack deadline and the longest backoff together
        "REPUBLISHER_TIMEOUT_SECONDS": "900",
        "REPUBLISHER_MAX_MALFORMED_IN_A_ROW": "20",
        "REPUBLISHER_DRY_RUN": "false",
        "REPUBLISHER_LEDGER": f"gs://{LEDGER}/ledger",
    }
    assert container == {
        "image": IMAGE,
        "commands": ["python", "-m", "republisher_job"],
        "args": ["run"],
        "resources": {"limits": {"cpu": "1", "memory": "1024Mi"}},
    }


def test_the_ledger_is_private_forgets_after_70_days_and_is_ready_before_the_job(full):
    assert full[f"Bucket {LEDGER}"].inputs == {
        "project": "my-project",
        "name": LEDGER,
        "location": "EUROPE-WEST1",
        "uniformBucketLevelAccess": True,
        "publicAccessPrevention": "enforced",
        "lifecycleRules": [
            {"action": {"type": "Delete"}, "condition": {"age": 70, "matchesPrefixes": ["ledger/"]}}
        ],
    }
    assert f"Bucket {LEDGER}" in full[f"BucketIAMMember job on {LEDGER}"].after
    assert f"BucketIAMMember job on {LEDGER}" in full["Job job"].after


def test_the_ledger_takes_a_name_and_a_lifetime_and_can_be_adopted():
    given = {"ledger": {"bucket": "sent", "retentionDays": 90}, "adopt": ["buckets/sent"]}
    bucket = declare(BASE | given)["Bucket sent"]
    assert bucket.inputs["lifecycleRules"][0]["condition"]["age"] == 90
    assert bucket.options["importId"] == "my-project/sent"


def threshold(alert):
    assert alert.inputs["notificationChannels"] == ["projects/my-project/notificationChannels/42"]
    (condition,) = alert.inputs["conditions"]
    found = condition["conditionThreshold"]
    assert found["comparison"] == "COMPARISON_GT"
    return found["filter"].split(" AND "), found["thresholdValue"]


def test_alerts_watch_the_backlogs_age_and_failed_runs(full):
    assert threshold(full["AlertPolicy ageing-backlog"]) == (
        [
            'metric.type = "pubsub.googleapis.com/subscription/oldest_unacked_message_age"',
            'resource.type = "pubsub_subscription"',
            'resource.labels.subscription_id = one_of("event-pers.republisher", '
            '"event-pers.republisher.dead-letter.retained", "event-pers.errors.retained")',
            'resource.labels.project_id = "my-project"',
        ],
        86400,
    )
    assert threshold(full["AlertPolicy failed-run"]) == (
        [
            'metric.type = "run.googleapis.com/job/completed_execution_count"',
            'metric.labels.result = "failed"',
            'resource.type = "cloud_run_job"',
            'resource.labels.job_name = "republisher"',
            'resource.labels.location = "europe-west1"',
            'resource.labels.project_id = "my-project"',
        ],
        0,
    )


def test_the_pipelines_own_errors_do_not_raise_the_backlog_alert():
    series, _ = threshold(declare(FULL | {"errorsTopic": "event-pers.errors"})["AlertPolicy ageing-backlog"])
    assert series[2].endswith(
        'one_of("event-pers.republisher", "event-pers.republisher.dead-letter.retained")'
    )


def test_adopt_imports_only_what_it_lists_and_keeps_it():
    declared = declare(BASE | {"adopt": ["topics/event-pers.republisher", "repositories/republisher"]})
    assert {key: chosen for key, chosen in options(declared).items() if "importId" in chosen} == {
        "Topic event-pers.republisher": {
            "retainOnDelete": True,
            "ignoreChanges": [*KEPT_TOPIC["ignoreChanges"], "pulumiLabels"],
            "importId": "projects/my-project/topics/event-pers.republisher",
        },
        "Repository images": {
            "retainOnDelete": True,
            "ignoreChanges": [*KEPT_REPOSITORY["ignoreChanges"], "pulumiLabels"],
            "importId": "projects/my-project/locations/europe-west1/repositories/republisher",
        },
    }


def test_outputs_say_where_to_push_and_how_to_run():
    assert outputs_for(RepublisherSettings(**FULL)) == {
        "imageRepository": "europe-west1-docker.pkg.dev/my-project/republisher",
        "inputTopic": "event-pers.republisher",
        "deadLetterSubscription": "event-pers.republisher.dead-letter.retained",
        "errorsSubscription": "event-pers.errors.retained",
        "ledger": f"gs://{LEDGER}/ledger",
        "consoleUrl": "https://console.cloud.google.com/run/jobs/details/europe-west1/republisher/executions"
        "?project=my-project",
        "runCommand": "gcloud run jobs execute republisher --project my-project --region europe-west1 --wait",
    }


def test_a_project_scoped_to_a_domain_takes_a_slash_in_the_repository():
    outputs = outputs_for(RepublisherSettings(**BASE | {"project": "example.org:my-project"}))
    assert outputs["imageRepository"] == "europe-west1-docker.pkg.dev/example.org/my-project/republisher"
