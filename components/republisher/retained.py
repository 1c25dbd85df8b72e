"""The options of a resource that outlives the stack, and that a later stack can adopt."""

import pulumi_gcp as gcp
from pulumi import Resource, ResourceOptions

from orgpipes.settings.republisher import (
    ACK_DEADLINE_SECONDS,
    LEDGER_PREFIX,
    MAX_BACKOFF_SECONDS,
    MIN_BACKOFF_SECONDS,
    RepublisherSettings,
)


def retained(args: RepublisherSettings, path: str, opts: ResourceOptions) -> ResourceOptions:
    """Keep the resource when Pulumi would delete it, and import it if `adopt` lists `path`."""
    opts = opts.merge(ResourceOptions(retain_on_delete=True))
    if import_id := args.import_id(path):
        # An import does not read back the label that the provider adds by itself.
        # Pulumi 3.125 refuses an import that differs in anything.
        return opts.merge(ResourceOptions(import_=import_id, ignore_changes=["pulumiLabels"]))
    return opts


# Topics and subscriptions. Pulumi creates and updates them, and never deletes one.
#
# `retain_on_delete` holds through a destroy, a removal and a replacement, with or without a preview. Each
# resource is named after its Pub/Sub name, so a rename adds a new one and leaves the old one standing.


RETENTION_SECONDS = 31 * 24 * 3600  # the most that Pub/Sub allows
# An adopted topic keeps these: clearing them would drop its stored messages, its key or its schema.
IGNORED_TOPIC_SETTINGS = ["messageRetentionDuration", "kmsKeyName", "schemaSettings"]


def declare_pubsub(args: RepublisherSettings, opts: ResourceOptions, prefix: str = "") -> list[Resource]:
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


# The bucket in which the job remembers what it sent.


IGNORED_BUCKET_SETTINGS = [
    # A bucket cannot move, and no second one can take its name, so it stays where it was created.
    "location",
    "project",
    # An adopted bucket keeps its key and its access log.
    "encryption",
    "logging",
]


def declare_ledger(args: RepublisherSettings, opts: ResourceOptions, prefix: str = "") -> list[Resource]:
    """Declare the bucket, if the config asks for one.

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
