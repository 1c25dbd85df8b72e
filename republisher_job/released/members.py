"""Released members that today's code has no use for."""

from collections.abc import Sequence

from google.pubsub_v1 import types

from republisher_job.released.frames import request_head
from republisher_job.run.leases import Leases
from republisher_job.run.ledger.contacts import ContactLedger
from republisher_job.run.pubsub import PubSubConnection
from republisher_job.run.stop import AckExpiredError


def ack(self: Leases, message_ids: list[str]) -> None:
    if self.try_ack(message_ids):
        raise AckExpiredError("Pub/Sub refused an ack as expired, and will deliver the input again.")


def forget(self: Leases, message_ids: list[str]) -> None:
    """Stop renewing these inputs, without an ack."""
    with self._lock:
        for message_id in message_ids:
            self._ack_ids.pop(message_id, None)


def has(self: ContactLedger, key: bytes, wanted: int) -> bool:
    return not wanted & ~self._sent.get(key, 0)


def publish(self: PubSubConnection, topic: str, frames: Sequence[bytes]) -> None:
    self.send(types.PublishRequest.pb().FromString(b"".join([request_head(topic), *frames])))
