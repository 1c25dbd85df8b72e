"""The republisher as one component, which a run can target by URN: its job, alerts and outputs."""

import pulumi
import pulumi_gcp as gcp
from pulumi import ResourceOptions

from components.republisher.grants import declare_bucket_grants, declare_job_grants, declare_pubsub_grants
from components.republisher.retained import declare_ledger, declare_pubsub, declare_repository
from orgpipes.config.republisher import RepublisherSettings
from orgpipes.stack import state
from republisher_job.settings import MEMORY_LIMIT_MIB


class Republisher(pulumi.ComponentResource):
    """The republisher's topics, subscriptions, ledger, job, grants and alerts.

    A URN does not hold its parent's name, so two republishers need different names for their children.
    Give the second one a `prefix`, such as "us/", which starts each of those names.
    """

    def __init__(
        self,
        name: str,
        args: RepublisherSettings,
        opts: pulumi.ResourceOptions | None = None,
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
                opts=pulumi.ResourceOptions(parent=self, retain_on_delete=True),
            )
            for api in args.apis
        ]

        def after(*resources: pulumi.Resource) -> pulumi.ResourceOptions:
            return pulumi.ResourceOptions(parent=self, depends_on=[*apis, *resources])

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
