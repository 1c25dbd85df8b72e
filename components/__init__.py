"""Component resources. They map values to resources and decide nothing."""
