"""The Cloud Run job, its identity and the repository for its image."""

import pulumi_gcp as gcp
from pulumi import ResourceOptions

from components.republisher.retained import retained
from orgpipes.settings.republisher import RepublisherSettings
from republisher_job.settings import MEMORY_LIMIT_MIB

# An adopted repository keeps these. Pulumi would otherwise clear them, as the stack does not set them.
IGNORED_REPOSITORY_SETTINGS = [
    "description",
    "dockerConfig",
    "cleanupPolicies",
    "cleanupPolicyDryRun",
    "kmsKeyName",
]


def declare_repository(
    args: RepublisherSettings, opts: ResourceOptions, prefix: str = ""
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


def declare_account(
    args: RepublisherSettings, opts: ResourceOptions, prefix: str = ""
) -> gcp.serviceaccount.Account:
    return gcp.serviceaccount.Account(
        f"{prefix}job", project=args.project, account_id=args.name, display_name="Republisher job", opts=opts
    )


def declare_job(
    args: RepublisherSettings,
    image: str,
    account: gcp.serviceaccount.Account,
    opts: ResourceOptions,
    prefix: str = "",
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
