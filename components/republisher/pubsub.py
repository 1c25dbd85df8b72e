"""Topics and subscriptions. Pulumi creates and updates them, and never deletes one.

`retain_on_delete` holds through a destroy, a removal and a replacement, with or without a preview. Each
resource is named after its Pub/Sub name, so a rename adds a new one and leaves the old one standing.
"""

import pulumi_gcp as gcp
from pulumi import Resource, ResourceOptions

from components.republisher.retained import retained
from orgpipes.settings.republisher import (
    ACK_DEADLINE_SECONDS,
    MAX_BACKOFF_SECONDS,
    MIN_BACKOFF_SECONDS,
    RepublisherSettings,
)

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
