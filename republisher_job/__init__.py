"""The Cloud Run job that replays personalisation results as one request a contact."""
