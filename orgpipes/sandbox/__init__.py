"""Local servers and offline Pulumi plugins, for the demo, the tests and trying things out."""
