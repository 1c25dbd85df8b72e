"""What outlives the stack: topics, subscriptions, the ledger's bucket and the image repository.

`retain_on_delete` holds through a destroy, a removal and a replacement, with or without a preview. Each
topic and subscription is named after its Pub/Sub name, so a rename adds a new one and leaves the old one.
"""

import pulumi_gcp as gcp
from pulumi import Resource, ResourceOptions

from orgpipes.config.republisher import (
    ACK_DEADLINE_SECONDS,
    LEDGER_PREFIX,
    MAX_BACKOFF_SECONDS,
    MIN_BACKOFF_SECONDS,
    RepublisherSettings,
)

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
