"""The republisher's Google Cloud resources, as one component that a run can target by URN.

Its topics, subscriptions, ledger bucket and image repository outlive the stack: `retain_on_delete` holds
through a destroy, a removal and a replacement, with or without a preview. Each topic and subscription is
named after its Pub/Sub name, so a rename adds a new one and leaves the old one.

Its grants are all `*IAMMember` resources, which leave other people's grants alone.
"""

import pulumi
import pulumi_gcp as gcp
from pulumi import Input, Resource, ResourceOptions

from orgpipes.config.republisher import (
    ACK_DEADLINE_SECONDS,
    LEDGER_PREFIX,
    MAX_BACKOFF_SECONDS,
    MIN_BACKOFF_SECONDS,
    RepublisherSettings,
)
from orgpipes.stack import state
from republisher_job.settings import MEMORY_LIMIT_MIB

JOB = "job"  # the job's service account
JOB_AS_VIEWER = "job as viewer"  # the same account, in the names of its second grant on a resource
AGENT = "pubsub-agent"  # Google's own account, which forwards dead letters
RETENTION_SECONDS = 31 * 24 * 3600  # the most that Pub/Sub allows
# An adopted topic keeps these: clearing them would drop its stored messages, its key or its schema.
IGNORED_TOPIC_SETTINGS = ["messageRetentionDuration", "kmsKeyName", "schemaSettings"]
IGNORED_BUCKET_SETTINGS = [
    # A bucket cannot move, and no second one can take its name, so it stays where it was created.
    "location",
    "project",
    # An adopted bucket keeps its key and its access log.
    "encryption",
    "logging",
]
# An adopted repository keeps these. Pulumi would otherwise clear them, as the stack does not set them.
IGNORED_REPOSITORY_SETTINGS = [
    "description",
    "dockerConfig",
    "cleanupPolicies",
    "cleanupPolicyDryRun",
    "kmsKeyName",
]


class Republisher(pulumi.ComponentResource):
    """The republisher's topics, subscriptions, ledger, job, grants and alerts.

    A URN does not hold its parent's name, so two republishers need different names for their children.
    Give the second one a `prefix`, such as "us/", which starts each of those names.
    """

    def __init__(
        self,
        name: str,
        args: RepublisherSettings,
        opts: ResourceOptions | None = None,
        *,
        prefix: str = "",
    ) -> None:
        super().__init__(state.REPUBLISHER, name, None, opts)

        # Disabling the Pub/Sub API would take every backlog in the project with it.
        apis = [
            gcp.projects.Service(
                prefix + api,
                project=args.project,
                service=f"{api}.googleapis.com",
                disable_on_destroy=False,
                opts=ResourceOptions(parent=self, retain_on_delete=True),
            )
            for api in args.apis
        ]

        def after(*resources: Resource) -> ResourceOptions:
            return ResourceOptions(parent=self, depends_on=[*apis, *resources])

        subscriptions = declare_pubsub(args, after(), prefix)
        buckets = declare_ledger(args, after(), prefix)
        repository = declare_repository(args, after(), prefix)
        account = declare_account(args, after(), prefix)
        # Nobody may publish to a topic before it has a subscription to keep the messages.
        grants = declare_pubsub_grants(args, account, after(*subscriptions), prefix)
        grants += declare_bucket_grants(args, account, after(*buckets), prefix)
        if args.image:
            job = declare_job(args, args.image, account, after(repository, *grants), prefix)
            declare_job_grants(args, job, after(), prefix)
        if args.notification_channels:
            declare_alerts(args, after(), prefix)

        self.outputs = outputs_for(args)
        if "note" in self.outputs:
            pulumi.log.info(self.outputs["note"], resource=self)
        self.register_outputs(self.outputs)


def declare_account(
    args: RepublisherSettings, opts: ResourceOptions, prefix: str
) -> gcp.serviceaccount.Account:
    return gcp.serviceaccount.Account(
        f"{prefix}job", project=args.project, account_id=args.name, display_name="Republisher job", opts=opts
    )


def declare_job(
    args: RepublisherSettings,
    image: str,
    account: gcp.serviceaccount.Account,
    opts: ResourceOptions,
    prefix: str,
) -> gcp.cloudrunv2.Job:
    """Declare the job. It has no execution token, so a deploy never starts it."""
    container = gcp.cloudrunv2.JobTemplateTemplateContainerArgsDict(
        image=image,
        commands=["python", "-m", "republisher_job"],
        args=["run"],
        envs=[{"name": name, "value": value} for name, value in args.job_variables.items()],
        resources={"limits": {"cpu": "1", "memory": f"{MEMORY_LIMIT_MIB}Mi"}},
    )
    return gcp.cloudrunv2.Job(
        f"{prefix}job",
        project=args.project,
        location=args.region,
        name=args.name,
        deletion_protection=False,  # it holds no message, and protection would stop a destroy halfway
        template={
            "task_count": args.tasks,
            "template": {
                "service_account": account.email,
                # A task that leaves work for a person fails. A retry could only hide that, or send more.
                "max_retries": 0,
                "timeout": f"{args.timeout_seconds}s",
                "containers": [container],
            },
        },
        opts=opts,
    )


def declare_alerts(args: RepublisherSettings, opts: ResourceOptions, prefix: str) -> None:
    """Declare the alerts on an ageing backlog and on a failed run."""

    def alert(name: str, title: str, advice: str, series: list[str], aligner: str, above: int) -> None:
        threshold = gcp.monitoring.AlertPolicyConditionConditionThresholdArgsDict(
            filter=" AND ".join([*series, f'resource.labels.project_id = "{args.project}"']),
            aggregations=[{"alignment_period": "300s", "per_series_aligner": aligner}],
            comparison="COMPARISON_GT",
            threshold_value=above,
            duration="0s",
        )
        gcp.monitoring.AlertPolicy(
            prefix + name,
            project=args.project,
            display_name=f"{args.name}: {title}",
            combiner="OR",
            conditions=[{"display_name": title, "condition_threshold": threshold}],
            documentation={"content": advice, "mime_type": "text/markdown"},
            notification_channels=list(args.notification_channels),
            opts=opts,
        )

    watched = ", ".join(f'"{name}"' for name in args.watched_subscriptions)
    alert(
        "ageing-backlog",
        f"a message has waited over {args.backlog_alert_hours} h",
        f"Pub/Sub drops a message after 31 days. Run the Cloud Run job `{args.name}` with "
        "`REPUBLISHER_SUBSCRIPTION` set to `${resource.label.subscription_id}`.",
        [
            'metric.type = "pubsub.googleapis.com/subscription/oldest_unacked_message_age"',
            'resource.type = "pubsub_subscription"',
            f"resource.labels.subscription_id = one_of({watched})",
        ],
        "ALIGN_MAX",
        args.backlog_alert_hours * 3600,
    )
    alert(
        "failed-run",
        "a run failed",
        f"What it did not finish is still in the subscription. Read the last lines of the log of the "
        f"Cloud Run job `{args.name}`, fix the cause, and run it again.",
        [
            'metric.type = "run.googleapis.com/job/completed_execution_count"',
            'metric.labels.result = "failed"',
            'resource.type = "cloud_run_job"',
            f'resource.labels.job_name = "{args.name}"',
            f'resource.labels.location = "{args.region}"',
        ],
        "ALIGN_SUM",
        0,
    )


def outputs_for(args: RepublisherSettings) -> dict[str, str]:
    """Give the names and links that an operator needs. They follow from the config, so a preview has them."""
    # A project that is scoped to a domain, example.org:app, takes a slash in an image's path.
    repository = f"{args.region}-docker.pkg.dev/{args.project.replace(':', '/')}/{args.name}"
    outputs = {
        "imageRepository": repository,
        "inputTopic": args.input_topic,
        "deadLetterSubscription": args.retaining_subscriptions[args.dead_letter_topic],
        "errorsSubscription": args.retaining_subscriptions[args.errors_topic.name],
    }
    if args.ledger_url:
        outputs["ledger"] = args.ledger_url
    if args.image is None:
        note = f"There is no job yet. Push its image to {repository}, set republisher.image and deploy again."
        return outputs | {"note": note}
    return outputs | {
        "consoleUrl": "https://console.cloud.google.com/run/jobs/details/"
        f"{args.region}/{args.name}/executions?project={args.project}",
        "runCommand": f"gcloud run jobs execute {args.name} "
        f"--project {args.project} --region {args.region} --wait",
    }


def retained(args: RepublisherSettings, path: str, opts: ResourceOptions) -> ResourceOptions:
    """Keep the resource when Pulumi would delete it, and import it if `adopt` lists `path`."""
    opts = opts.merge(ResourceOptions(retain_on_delete=True))
    if import_id := args.import_id(path):
        # An import does not read back the label that the provider adds by itself.
        # Pulumi 3.125 refuses an import that differs in anything.
        return opts.merge(ResourceOptions(import_=import_id, ignore_changes=["pulumiLabels"]))
    return opts


def declare_pubsub(args: RepublisherSettings, opts: ResourceOptions, prefix: str) -> list[Resource]:
    """Declare the topics and their subscriptions, and return the subscriptions."""
    topic_opts = opts.merge(ResourceOptions(ignore_changes=IGNORED_TOPIC_SETTINGS))
    topics = {
        name: gcp.pubsub.Topic(
            prefix + name,
            project=args.project,
            name=name,
            opts=retained(args, f"topics/{name}", topic_opts),
        )
        for name in args.created_topics
    }

    def subscription(
        name: str,
        topic: str,
        after: list[Resource],
        dead_letters: gcp.pubsub.SubscriptionDeadLetterPolicyArgs | None = None,
    ) -> Resource:
        created: list[Resource] = [topics[topic]] if topic in topics else []
        return gcp.pubsub.Subscription(
            prefix + name,
            project=args.project,
            name=name,
            topic=f"projects/{args.project}/topics/{topic}",
            ack_deadline_seconds=ACK_DEADLINE_SECONDS,
            message_retention_duration=f"{RETENTION_SECONDS}s",
            expiration_policy={"ttl": ""},  # by default, 31 days without a pull delete the subscription
            retry_policy={
                "minimum_backoff": f"{MIN_BACKOFF_SECONDS}s",
                "maximum_backoff": f"{MAX_BACKOFF_SECONDS}s",
            },
            dead_letter_policy=dead_letters,
            opts=retained(args, f"subscriptions/{name}", opts).merge(
                ResourceOptions(depends_on=created + after)
            ),
        )

    retaining = {topic: subscription(name, topic, []) for topic, name in args.retaining_subscriptions.items()}
    inputs = subscription(
        args.input_topic,
        args.input_topic,
        [retaining[args.dead_letter_topic]],
        gcp.pubsub.SubscriptionDeadLetterPolicyArgs(
            dead_letter_topic=f"projects/{args.project}/topics/{args.dead_letter_topic}",
            max_delivery_attempts=args.max_delivery_attempts,
        ),
    )
    return [inputs, *retaining.values()]


def declare_ledger(args: RepublisherSettings, opts: ResourceOptions, prefix: str) -> list[Resource]:
    """Declare the bucket, unless the config turns it off.

    Pulumi never deletes it, because a replay with an empty ledger sends every contact again.
    """
    if not args.ledger:
        return []
    opts = opts.merge(ResourceOptions(ignore_changes=IGNORED_BUCKET_SETTINGS))
    expiry = gcp.storage.BucketLifecycleRuleArgsDict(
        action={"type": "Delete"},
        condition={"age": args.ledger.retention_days, "matches_prefixes": [f"{LEDGER_PREFIX}/"]},
    )
    bucket = gcp.storage.Bucket(
        f"{prefix}{args.ledger_bucket}",
        project=args.project,
        name=args.ledger_bucket,
        location=args.region.upper(),  # as Google reports it, so that an import matches
        uniform_bucket_level_access=True,
        public_access_prevention="enforced",
        lifecycle_rules=[expiry],
        opts=retained(args, f"buckets/{args.ledger_bucket}", opts),
    )
    return [bucket]


def declare_repository(
    args: RepublisherSettings, opts: ResourceOptions, prefix: str
) -> gcp.artifactregistry.Repository:
    """It is retained, or a new name or region would delete the image that the job still runs."""
    opts = opts.merge(ResourceOptions(ignore_changes=IGNORED_REPOSITORY_SETTINGS))
    return gcp.artifactregistry.Repository(
        f"{prefix}images",
        project=args.project,
        location=args.region,
        repository_id=args.name,
        format="DOCKER",
        opts=retained(args, f"repositories/{args.name}", opts),
    )


def declare_pubsub_grants(
    args: RepublisherSettings, account: gcp.serviceaccount.Account, opts: ResourceOptions, prefix: str
) -> list[Resource]:
    agent = gcp.projects.ServiceIdentity(
        prefix + AGENT, project=args.project, service="pubsub.googleapis.com", opts=opts
    )
    grants: list[Resource] = []

    def grant(
        who: str,
        member: Input[str],
        topics: list[str],
        subscriptions: list[str],
        topic_role: str = "roles/pubsub.publisher",
        subscription_role: str = "roles/pubsub.subscriber",
    ) -> None:
        # The subscription outlives the stack, so its dead-lettering does too.
        lifetime = opts.merge(ResourceOptions(retain_on_delete=who == AGENT))
        grants.extend(
            gcp.pubsub.TopicIAMMember(
                _grant_name(prefix, who, topic),
                project=args.project,
                topic=topic,
                role=topic_role,
                member=member,
                opts=lifetime,
            )
            for topic in topics
        )
        grants.extend(
            gcp.pubsub.SubscriptionIAMMember(
                _grant_name(prefix, who, subscription),
                project=args.project,
                subscription=subscription,
                role=subscription_role,
                member=member,
                opts=lifetime,
            )
            for subscription in dict.fromkeys(subscriptions)
        )

    outputs = [topic.name for topic in (*args.request_topics, args.errors_topic)]
    inputs = [args.input_topic, *args.dead_letter_subscriptions]
    grant(AGENT, agent.member, [args.dead_letter_topic], [args.input_topic])
    grant(JOB, account.member, outputs, inputs)
    # The job asks whether a topic has a subscription, and whether a subscription is ordered.
    # The publisher and subscriber roles allow neither.
    grant(JOB_AS_VIEWER, account.member, outputs, inputs, "roles/pubsub.viewer", "roles/pubsub.viewer")
    for operator in dict.fromkeys(args.operators):
        grant(operator, operator, [args.input_topic], args.dead_letter_subscriptions)
        for role in dict.fromkeys(args.operator_project_roles):
            gcp.projects.IAMMember(
                _grant_name(prefix, operator, role),
                project=args.project,
                role=role,
                member=operator,
                opts=opts,
            )
    return grants


def declare_bucket_grants(
    args: RepublisherSettings, account: gcp.serviceaccount.Account, opts: ResourceOptions, prefix: str
) -> list[Resource]:
    """Let the job read the objects in `readBuckets`, and write those in its ledger."""
    roles = dict.fromkeys(args.read_buckets, "roles/storage.objectViewer")
    if args.ledger_bucket:
        # The job replaces and deletes its lock, which the objectCreator role does not allow.
        roles[args.ledger_bucket] = "roles/storage.objectUser"
    return [
        gcp.storage.BucketIAMMember(
            _grant_name(prefix, JOB, bucket), bucket=bucket, role=role, member=account.member, opts=opts
        )
        for bucket, role in roles.items()
    ]


def declare_job_grants(
    args: RepublisherSettings, job: gcp.cloudrunv2.Job, opts: ResourceOptions, prefix: str
) -> None:
    for operator in dict.fromkeys(args.operators):
        gcp.cloudrunv2.JobIamMember(
            _grant_name(prefix, operator, JOB),
            project=args.project,
            location=args.region,
            name=job.name,
            role="roles/run.developer",  # the invoker role can neither use the console nor give overrides
            member=operator,
            opts=opts,
        )


def _grant_name(prefix: str, who: str, what: str) -> str:
    return f"{prefix}{who} on {what}".replace("::", ":")  # "::" separates the parts of a URN
