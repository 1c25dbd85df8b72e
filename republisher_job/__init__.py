"""The Cloud Run job that replays personalisation results as one request a contact."""

__version__ = "0.1.0"  # the image holds this folder alone, with no package metadata to ask
