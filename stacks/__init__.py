"""The Pulumi program: config, orgs, checks, components, outputs."""
