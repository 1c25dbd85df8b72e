"""A run: takes inputs from a subscription or from files, publishes their outputs, and reports.

To follow an input to its ack, read `subscription`, `triage`, `pipeline` and `publisher`, in that order.
"""
