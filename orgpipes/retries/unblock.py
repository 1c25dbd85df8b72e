"""Clears a blocked fail queue.

A message keeps the delay that applied when it arrived, or none, and only the first in a queue can expire.
So one rejection from before the retry policy holds up every later one.
"""

import time
from dataclasses import dataclass

from orgpipes.broker.amqp import AmqpConnection, QueueBusyError
from orgpipes.broker.message import QueuedMessage
from orgpipes.retries import limits
from orgpipes.retries.scanner import QueueScanner
from orgpipes.retries.selection import Selection
from orgpipes.settings.connections import AmqpSettings
from orgpipes.text import count
from orgpipes.topology import names
from orgpipes.topology.delays import WITHHELD_SECONDS
from orgpipes.topology.live import Live

OLD_SECONDS = 7 * 86_400


@dataclass(frozen=True)
class Cleared:
    parked: int
    retried: int
    problem: str  # why the queue may still be blocked, or ""


def is_blocked(live: Live, org: int) -> bool:
    """Say whether the org's fail queue holds a message that no delay will send back. It reads nothing.

    That is so if it has no delay yet, or if its first message has outstayed the delay. Both rest on the
    statistics, so a queue that has none yet counts as blocked while it has no delay.
    """
    name = names.fail(org)
    if name not in live.queues or live.queues[name].messages == 0:
        return False
    return limits.delay_seconds(live, name) in (None, WITHHELD_SECONDS) or limits.looks_blocked(live, name)


def clear_fail_queue(settings: AmqpSettings, live: Live, org: int) -> Cleared:
    """Park what failed over 7 days ago or has no queue to return to, and retry the rest now."""
    old = Selection(time.time(), older_than=OLD_SECONDS)
    parked = retried = stayed = 0
    with AmqpConnection(settings) as connection:
        scanner = QueueScanner(settings, live, connection, send_overdue=True)

        def is_for_parking(message: QueuedMessage) -> bool:
            return message in old or not scanner.can_release(message)

        def park(batch: list[QueuedMessage]) -> list[QueuedMessage]:
            nonlocal parked
            moved = scanner.park_each(batch)
            parked += len(moved)
            return moved

        def retry(batch: list[QueuedMessage]) -> list[QueuedMessage]:
            nonlocal retried, stayed
            fresh = [message for message in batch if not is_for_parking(message)]
            moved = [m for m, stays in zip(fresh, scanner.release(org, fresh), strict=True) if not stays]
            retried += len(moved)
            stayed += len(batch) - len(moved)
            return moved

        try:
            scanner.scan(org, names.fail(org), park, "park", selected=is_for_parking)
            scanner.scan(org, names.fail(org), retry, "release")
        except QueueBusyError as error:
            return Cleared(parked, retried, str(error))
    why = f"{count(stayed, 'message')} cannot be moved. See: orgpipes retries release --org {org}"
    return Cleared(parked, retried, why if stayed else "")
