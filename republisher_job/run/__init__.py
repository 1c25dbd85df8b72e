"""A run: takes inputs from a subscription or from files, publishes their outputs, and reports.

`task` checks and connects, `inputs` takes, `triage` decides, and `pipeline` publishes, records and acks.
"""
