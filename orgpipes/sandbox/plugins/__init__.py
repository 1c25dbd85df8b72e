"""Stand-ins for the official Pulumi plugins, which need a download. They act on local servers only."""
