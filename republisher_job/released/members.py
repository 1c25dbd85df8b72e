"""Released members that today's classes have no use for."""

from republisher_job.run.leases import Leases


def forget(self: Leases, message_ids: list[str]) -> None:
    """Stop renewing these inputs, without an ack."""
    with self._lock:
        for message_id in message_ids:
            self._ack_ids.pop(message_id, None)
