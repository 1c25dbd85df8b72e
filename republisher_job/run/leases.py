"""Every input that the task holds: renewed while it does, and released together at the end."""

import threading
import time
from collections import Counter

from republisher_job.errors import CannotRunError, RunFailedError
from republisher_job.log import log
from republisher_job.run.pubsub import PubSubConnection
from republisher_job.run.stop import AbandonedError, AckExpiredError


class Leases:
    def __init__(self, connection: PubSubConnection, subscription: str, seconds: int) -> None:
        self._connection, self._subscription, self._seconds = connection, subscription, seconds
        self._lock = threading.Lock()
        self._ack_ids: dict[str, str] = {}  # each held input's latest, by message id
        self._being_acked: set[str] = set()  # ack ids
        self._not_renewed: set[str] = set()  # still on the subscription's own deadline, which we cannot read
        self._refusals: Counter[str] = Counter()
        self._ending = threading.Event()
        self._released = False
        self._renewer = threading.Thread(target=self._renew_then_release, daemon=True)
        self._renewer.start()

    def take(self, message_id: str, ack_id: str) -> bool:
        """Hold an input. False if this is a redelivery of one that is held and still has its ack to come."""
        with self._lock:
            earlier = self._ack_ids.get(message_id)
            self._ack_ids[message_id] = ack_id
            self._not_renewed.add(message_id)
            return earlier is None or earlier in self._being_acked

    def try_ack(self, message_ids: list[str]) -> dict[str, int]:
        """Ack these inputs. For each that Pub/Sub refuses as expired, return how often it has done so."""
        with self._lock:
            acking = {self._ack_ids[key]: key for key in message_ids if key in self._ack_ids}
            self._being_acked.update(acking)
        refused = []
        try:
            self._connection.ack(self._subscription, list(acking))
        except AckExpiredError as error:
            refused = [acking[ack_id] for ack_id in error.ack_ids]
        with self._lock:
            self._being_acked.difference_update(acking)
            for ack_id, message_id in acking.items():
                if self._ack_ids.get(message_id) == ack_id:  # if not, it has been delivered again already
                    del self._ack_ids[message_id]
            self._refusals.update(refused)
            return {message_id: self._refusals[message_id] for message_id in refused}

    def release(self, patience: float) -> bool:
        """Hand back what is still held. If that fails, the leases lapse and the inputs return later."""
        self._ending.set()
        self._renewer.join(patience)
        return self._released

    def _renew_then_release(self) -> None:
        # One thread does both, so a late renewal cannot undo the release.
        renewed_at = time.monotonic()
        while not self._ending.wait(0.25):
            if everything := time.monotonic() - renewed_at > self._seconds / 3:
                renewed_at = time.monotonic()
            self._set_deadline(self._seconds, everything)
        self._released = self._set_deadline(0, everything=True)

    def _set_deadline(self, seconds: int, everything: bool) -> bool:
        with self._lock:
            message_ids = self._ack_ids if everything else self._not_renewed & self._ack_ids.keys()
            ack_ids = [self._ack_ids[message_id] for message_id in message_ids]
            self._not_renewed.clear()
        try:
            self._connection.lease(self._subscription, ack_ids, seconds)
        except AbandonedError:
            return False
        except (RunFailedError, CannotRunError) as error:
            log("WARNING", "lease", f"Leases were not changed, so inputs may be delivered again. {error}")
            return False
        return True
