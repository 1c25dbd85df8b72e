"""Pulumi: its command, its state, and what the last deploy left in it."""
