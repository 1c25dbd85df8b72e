"""From the wanted fleet, the broker and the stack's state to a plan, and from a plan to Pulumi runs."""
