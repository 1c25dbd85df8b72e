"""Shows that queues are idle, or gives a reason for each one that may not be.

Only the management API counts unacked messages, and it lags. So we consume from each queue and wait until its
statistics show our consumers: they are then newer than our arrival, and whatever came in since came to us.
Throughout, `queues` maps each name to its org, and the result maps each busy queue to its reason.
"""

import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping

from orgpipes.broker.amqp import AmqpConnection, QueueBusyError
from orgpipes.broker.management import Management
from orgpipes.broker.message import QueuedMessage
from orgpipes.retries.places import holding_queues, ours
from orgpipes.retries.scanner import QueueScanner
from orgpipes.text import count

STATISTICS_SECONDS = 150  # two rounds on a broker that collects once a minute
OWN_CONSUMERS = 3  # more than a scan starts, so that an earlier scan's statistics cannot pass for ours
_UNACKED = ("messages_unacknowledged", "message_bytes_unacknowledged")

Rows = Mapping[str, Counter[str]]  # by queue, its statistics


def see_save(org: int) -> str:
    return f"see --org {org} --save FILE"


def with_consumers(scanner: QueueScanner, queues: Mapping[str, int]) -> dict[str, str]:
    """Find the queues that have a consumer, or whose org's fail queue or either parking queue has one."""
    busy = {}
    for name, org in queues.items():
        for place in (*ours(scanner.live, org, holding_queues(org)), name):
            if place in scanner.live.queues and (consumers := scanner.connection.count(place)[1]):
                busy[name] = f"{'it' if place == name else place} has {count(consumers, 'consumer')}"
    return busy


def with_messages(scanner: QueueScanner, queues: Mapping[str, int]) -> dict[str, str]:
    return {
        name: f"it holds {count(ready, 'message')}; {see_save(org)}"
        for name, org in queues.items()
        if (ready := scanner.depth(name))
    }


def listen(
    scanner: QueueScanner, api: Management, listener: AmqpConnection, queues: Mapping[str, int]
) -> dict[str, str]:
    """Find the queues with unacked or failed messages. `listener` consumes until `stop_listening`."""
    # Consumers that have just left must not be taken for ours.
    before = _statistics(api, lambda rows: all(rows[name]["consumers"] < OWN_CONSUMERS for name in queues))
    for name in queues:
        for tag in _consumer_tags(name):
            listener.consume(name, 1, tag)
    others = {
        place for org in queues.values() for place in ours(scanner.live, org, holding_queues(org))
    } - queues.keys()

    def is_fresh(rows: Rows, name: str) -> bool:
        if name in queues:
            return before[name]["consumers"] < OWN_CONSUMERS <= rows[name]["consumers"]
        return rows[name]["consumers"] == 0

    rows = _statistics(api, lambda rows: all(is_fresh(rows, name) for name in (*queues, *others)))
    busy = {}
    for name, org in queues.items():
        for place in (*ours(scanner.live, org, holding_queues(org)), name):
            if not is_fresh(rows, place):
                busy[name] = (
                    f"the broker gave no fresh statistics for {place}, which may hide unacked messages"
                )
            elif any(rows[place][column] for column in _UNACKED):
                busy[name] = f"a client holds unacked messages from {'it' if place == name else place}"
    # This comes last, since a message that was rejected meanwhile is in the fail queue or with the listener.
    for org in sorted(set(queues.values())):
        busy = _with_failed_messages(scanner, org, [name for name in queues if queues[name] == org]) | busy
    return busy


def stop_listening(listener: AmqpConnection, name: str) -> str:
    """Cancel our consumers on a queue. Return why it is not idle after all, or ""."""
    for tag in _consumer_tags(name):
        listener.ask("basic_cancel", tag)
    # Some versions of pika put back, unseen, what reaches a consumer that is being cancelled.
    ready, _ = listener.count(name)
    received = any(name in (message.queue, message.origin) for message in listener.inbox)
    return "a message arrived for it just now" if ready or received else ""


def _consumer_tags(queue: str) -> list[str]:
    return [f"orgpipes-{number}-{queue}" for number in range(OWN_CONSUMERS)]


def _with_failed_messages(scanner: QueueScanner, org: int, names: list[str]) -> dict[str, str]:
    found: Counter[tuple[str, str]] = Counter()

    def note(batch: list[QueuedMessage]) -> list[QueuedMessage]:
        found.update((message.origin, message.queue) for message in batch)
        return []

    try:
        for place in ours(scanner.live, org, holding_queues(org)):
            # Where we listen, nothing is ready, and `stop_listening` sees to what arrives.
            if place not in names or scanner.depth(place):
                scanner.scan(org, place, note, with_twins=True)
    except QueueBusyError as error:
        return dict.fromkeys(names, f"messages may be held for it, and {error}")
    return {
        origin: f"{place} holds {count(number, 'message')} for it; {see_save(org)}"
        for (origin, place), number in found.items()
        if origin in names
    }


def _statistics(api: Management, is_enough: Callable[[Rows], bool]) -> Rows:
    """Read every queue's statistics, again and again until they are enough or time is up."""
    deadline = time.monotonic() + STATISTICS_SECONDS
    columns = ",".join(("name", "consumers", *_UNACKED))
    while True:
        listing = api.call("GET", "queues", api.vhost, params={"columns": columns})
        rows: Rows = defaultdict(Counter, {row.pop("name"): Counter(row) for row in listing})
        if is_enough(rows) or time.monotonic() > deadline:
            return rows
        time.sleep(0.25)
