"""The republisher as one component, so that a run can target it by URN."""

import pulumi
import pulumi_gcp as gcp

from components.republisher.alerts import declare_alerts
from components.republisher.grants import declare_bucket_grants, declare_job_grants, declare_pubsub_grants
from components.republisher.job import declare_account, declare_job, declare_repository
from components.republisher.outputs import outputs_for
from components.republisher.retained import declare_ledger, declare_pubsub
from orgpipes.engine import state
from orgpipes.settings.republisher import RepublisherSettings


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
