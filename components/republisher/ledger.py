"""The bucket in which the job remembers what it sent."""

import pulumi_gcp as gcp
from pulumi import Resource, ResourceOptions

from components.republisher.retained import retained
from orgpipes.settings.republisher import LEDGER_PREFIX, RepublisherSettings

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
