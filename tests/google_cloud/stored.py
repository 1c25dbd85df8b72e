"""Puts on the emulator what a stored state says is there, since a new grant needs its subscription."""

import httpx


def create_stored_pubsub(resources, emulator):
    with httpx.Client(base_url=f"http://{emulator}/v1/", timeout=60, trust_env=False) as client:

        def create(path, **body):
            reply = client.put(path, json=body)
            assert reply.status_code in (200, 409), reply.text  # another test may have made it

        for resource in resources:
            if resource["type"] == "gcp:pubsub/subscription:Subscription":
                create(resource["inputs"]["topic"])
                create(resource["id"], topic=resource["inputs"]["topic"])
