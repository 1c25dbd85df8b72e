"""The broker: its management API, and what that reports."""
