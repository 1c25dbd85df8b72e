"""What the Pulumi program and the command line share. Nothing here declares a resource."""
