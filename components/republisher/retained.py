"""The options of a resource that outlives the stack, and that a later stack can adopt."""

from pulumi import ResourceOptions

from orgpipes.settings.republisher import RepublisherSettings


def retained(args: RepublisherSettings, path: str, opts: ResourceOptions) -> ResourceOptions:
    """Keep the resource when Pulumi would delete it, and import it if `adopt` lists `path`."""
    opts = opts.merge(ResourceOptions(retain_on_delete=True))
    if import_id := args.import_id(path):
        # An import does not read back the label that the provider adds by itself.
        # Pulumi 3.125 refuses an import that differs in anything.
        return opts.merge(ResourceOptions(import_=import_id, ignore_changes=["pulumiLabels"]))
    return opts
