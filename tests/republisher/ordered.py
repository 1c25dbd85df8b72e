"""A subscription with message ordering and exactly-once delivery, as Google's pages describe them.

The emulator keeps few of these rules, so this stands in for its Pull, Acknowledge and ModifyAckDeadline:
- A key has one batch outstanding at a time.
- When a message is redelivered, so are the later ones of its key, even those that were acked.
- With exactly-once delivery, an ack fails if its id has expired or an earlier message of its key is unacked.
  The error says which ids failed, and the others succeed.
"""

import threading
from dataclasses import dataclass
from itertools import count

from google.pubsub_v1 import types

from tests.republisher.strict import Fault


@dataclass(eq=False)
class Stored:
    message: types.PubsubMessage
    ack_id: str = ""  # while it is outstanding
    acked: bool = False


class OrderedSubscription:
    def __init__(self, layer, exactly_once=False):
        self.stored, self.out_of_order = [], []
        self._exactly_once, self._ids, self._lock = exactly_once, count(), threading.RLock()
        layer.hooks |= {"Pull": self._pull, "Acknowledge": self._ack, "ModifyAckDeadline": self._modify}
        described = types.Subscription.serialize({"enable_message_ordering": True})
        layer.hooks["GetSubscription"] = lambda *_: described

    def put(self, data, key="", **attributes):
        message_id = str(len(self.stored))
        message = types.PubsubMessage(
            data=data, ordering_key=key, attributes=attributes, message_id=message_id
        )
        self.stored.append(Stored(message))

    def unacked(self):
        return [int(each.message.message_id) for each in self.stored if not each.acked]

    def expire(self, stored):
        with self._lock:
            for each in [stored, *self._same_key(stored, self.stored[self.stored.index(stored) :])]:
                each.ack_id, each.acked = "", False

    def _same_key(self, stored, among):
        key = stored.message.ordering_key
        return [each for each in among if key and each.message.ordering_key == key]

    def _pull(self, request, _):
        with self._lock:
            busy = {each.message.ordering_key for each in self.stored if each.ack_id} - {""}
            ready = [each for each in self.stored if not each.acked and not each.ack_id]
            batch = [each for each in ready if each.message.ordering_key not in busy][: request.max_messages]
            for each in batch:
                each.ack_id = f"ack-{next(self._ids)}"
            received = [{"ack_id": each.ack_id, "message": each.message} for each in batch]
        return types.PullResponse.serialize({"received_messages": received})

    def _ack(self, request, _):
        failed = {}
        with self._lock:
            for ack_id in request.ack_ids:
                if not (stored := self._outstanding(ack_id)):
                    failed[ack_id] = "PERMANENT_FAILURE_INVALID_ACK_ID"
                    continue
                earlier = self._same_key(stored, self.stored[: self.stored.index(stored)])
                if self._exactly_once and not all(each.acked for each in earlier):
                    failed[ack_id] = "TRANSIENT_FAILURE_UNORDERED_ACK_ID"
                    self.out_of_order.append(stored.message.message_id)
                else:
                    stored.ack_id, stored.acked = "", True
        if failed and self._exactly_once:
            raise Fault("INVALID_ARGUMENT", failed)
        return b""

    def _modify(self, request, _):
        with self._lock:
            for ack_id in request.ack_ids:
                if request.ack_deadline_seconds == 0 and (stored := self._outstanding(ack_id)):
                    self.expire(stored)
        return b""

    def _outstanding(self, ack_id):
        return next((each for each in self.stored if each.ack_id == ack_id), None)
