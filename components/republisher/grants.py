"""Who may do what. Only `*IAMMember` resources, which leave other people's grants alone."""

from typing import NamedTuple

import pulumi_gcp as gcp
from pulumi import Input, Resource, ResourceOptions

from orgpipes.config.republisher import RepublisherSettings

JOB = "job"  # the job's service account
JOB_AS_VIEWER = "job as viewer"  # the same account, in the names of its second grant on a resource
AGENT = "pubsub-agent"  # Google's own account, which forwards dead letters


class Access(NamedTuple):
    publishes: list[str]
    consumes: list[str]


def access_for(args: RepublisherSettings) -> dict[str, Access]:
    """List the topics that each principal publishes to, and the subscriptions that it reads."""
    outputs = [topic.name for topic in (*args.request_topics, args.errors_topic)]
    return {
        AGENT: Access([args.dead_letter_topic], [args.input_topic]),
        JOB: Access(outputs, [args.input_topic, *args.dead_letter_subscriptions]),
        **dict.fromkeys(args.operators, Access([args.input_topic], args.dead_letter_subscriptions)),
    }


def declare_pubsub_grants(
    args: RepublisherSettings, account: gcp.serviceaccount.Account, opts: ResourceOptions, prefix: str
) -> list[Resource]:
    agent = gcp.projects.ServiceIdentity(
        prefix + AGENT, project=args.project, service="pubsub.googleapis.com", opts=opts
    )
    members: dict[str, Input[str]] = {AGENT: agent.member, JOB: account.member}
    grants: list[Resource] = []
    for who, access in access_for(args).items():
        member = members.get(who, who)
        # The subscription outlives the stack, so its dead-lettering does too.
        lifetime = opts.merge(ResourceOptions(retain_on_delete=who == AGENT))
        grants += [
            gcp.pubsub.TopicIAMMember(
                _grant_name(prefix, who, topic),
                project=args.project,
                topic=topic,
                role="roles/pubsub.publisher",
                member=member,
                opts=lifetime,
            )
            for topic in access.publishes
        ]
        grants += [
            gcp.pubsub.SubscriptionIAMMember(
                _grant_name(prefix, who, subscription),
                project=args.project,
                subscription=subscription,
                role="roles/pubsub.subscriber",
                member=member,
                opts=lifetime,
            )
            for subscription in dict.fromkeys(access.consumes)
        ]
    # The job asks whether a subscription is ordered, which the subscriber role does not allow.
    grants += [
        gcp.pubsub.SubscriptionIAMMember(
            _grant_name(prefix, JOB_AS_VIEWER, subscription),
            project=args.project,
            subscription=subscription,
            role="roles/pubsub.viewer",
            member=account.member,
            opts=opts,
        )
        for subscription in dict.fromkeys(access_for(args)[JOB].consumes)
    ]
    # It also asks whether a topic has a subscription, which the publisher role does not allow.
    grants += [
        gcp.pubsub.TopicIAMMember(
            _grant_name(prefix, JOB_AS_VIEWER, topic),
            project=args.project,
            topic=topic,
            role="roles/pubsub.viewer",
            member=account.member,
            opts=opts,
        )
        for topic in access_for(args)[JOB].publishes
    ]
    for operator in dict.fromkeys(args.operators):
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
