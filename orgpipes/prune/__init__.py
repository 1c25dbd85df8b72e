"""Deletes retired queues and exchanges, once they are shown to be idle."""
