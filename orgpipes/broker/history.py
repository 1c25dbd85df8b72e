"""Reads the samples that the broker keeps of its queues and exchanges. It fetches no message.

The broker takes milliseconds over each queue's samples, so only those of queues in trouble are read unasked.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from orgpipes.broker.management import Management
from orgpipes.errors import Refusal
from orgpipes.topology import names
from orgpipes.topology.live import HISTORY_SECONDS, MANY, STEP_SECONDS, History, Live, Series
from orgpipes.topology.ownership import dead_letter_exchange, queues_by_org

Row = dict[str, Any]

MAX_FILTER_LENGTH = 1000  # from 4.2.6, RabbitMQ refuses a name filter of more than 1,024 characters
LARGEST_PAGE = 500  # the broker's limit. One filter cannot hold more names.

_DEPTHS = ("messages", "messages_unacknowledged")
_COUNTERS = ("publish", "deliver_get", "deliver_no_ack", "get_no_ack", "redeliver", "ack")


def queues_in_trouble(live: Live) -> Iterator[str]:
    """Choose the queues whose history could show a failing consumer, or a blocked fail queue."""
    for org, queues in queues_by_org(live).items():
        holding = [name for name in queues.retrying if live.queues[name].messages]
        yield from holding
        if holding and live.depth(names.dead(org)):  # its growth tells a busy fail queue from a blocked one
            yield names.dead(org)
        for name in queues.work:
            queue = live.queues[name]
            if queue.delivered <= queue.acked:  # it has never rejected or held a message
                continue
            fail = dead_letter_exchange(name, live)  # the exchange and its queue have one name
            has_backlog = bool(queue.consumers) and (queue.messages or 0) >= MANY
            if fail in holding or has_backlog or queue.is_short_of_acks:
                yield from (name, fail) if fail in live.queues else (name,)


def with_history(api: Management, live: Live, chosen: Iterable[str]) -> Live:
    """Fill in `history` for these queues. A failure is told in `statistics_off`, and stops nothing."""
    if live.statistics_off:
        return live
    queues = dict(live.queues)
    unread = [name for name in chosen if queues[name].history is None]
    columns = [f"{name}_details.samples" for name in _DEPTHS]
    columns += (f"message_stats.{name}_details.samples" for name in _COUNTERS)
    try:
        for row in _rows(api, "queues", unread, columns):
            if "messages_details" in row:  # a new queue has no statistics yet
                queue = queues[row["name"]]
                queues[row["name"]] = replace(queue, history=_history(row, queue.type))
    except (Refusal, KeyError, TypeError, AttributeError) as error:
        return _without_history(live, error)
    return _with_intake(replace(live, queues=queues))


def _with_intake(live: Live) -> Live:
    """Add up, for each fail queue, the rejections of the queues that dead-letter to it."""
    intake: defaultdict[str, Series] = defaultdict(Series)
    for name, queue in live.queues.items():
        if queue.history:
            intake[dead_letter_exchange(name, live)] += queue.history.dead_lettered
    queues = dict(live.queues)
    for name in intake.keys() & queues.keys():
        if history := queues[name].history:
            queues[name] = replace(queues[name], history=replace(history, taken_in=intake[name]))
    return replace(live, queues=queues)


def with_exchange_history(api: Management, live: Live, chosen: Iterable[str]) -> Live:
    """Do the same for exchanges, whose history has only what was published."""
    if live.statistics_off:
        return live
    exchanges = dict(live.exchanges)
    try:
        for row in _rows(api, "exchanges", chosen, ["message_stats.publish_in_details.samples"]):
            history = History(published=_series(row.get("message_stats"), "publish_in"))
            exchanges[row["name"]] = replace(exchanges[row["name"]], history=history)
    except (Refusal, KeyError, TypeError, AttributeError) as error:
        return _without_history(live, error)
    return replace(live, exchanges=exchanges)


def _without_history(live: Live, error: Exception) -> Live:
    cause = error if isinstance(error, Refusal) else "The reply has an unknown shape: look for a proxy."
    return replace(live, statistics_off=f"Its samples could not be read. {cause}")


def _rows(api: Management, kind: str, chosen: Iterable[str], columns: list[str]) -> Iterator[Row]:
    params = {
        "columns": ",".join(["name", *columns]),
        "use_regex": "true",
        "page": 1,
        "page_size": LARGEST_PAGE,
        "lengths_age": HISTORY_SECONDS,
        "lengths_incr": STEP_SECONDS,
        "msg_rates_age": HISTORY_SECONDS,
        "msg_rates_incr": STEP_SECONDS,
    }
    wanted = set(chosen)
    for name_filter in _filters(sorted(wanted)):
        rows = api.call("GET", kind, api.vhost, params=params | {"name": name_filter}, timeout=20)["items"]
        yield from (row for row in rows if row["name"] in wanted)  # the filter ignores letter case


def _filters(wanted: list[str]) -> list[str]:
    """Match the names with few filters, since the broker lists the whole vhost for each.

    Names that differ only in the org's id share the rest, as in `org[.](7|12)[.]fail`.
    """
    ids = defaultdict(list)
    for name in wanted:
        before, id, after = re.split("([0-9]+|$)", name, maxsplit=1)
        ids[re.escape(before), re.escape(after)].append(id)
    choices = "|".join(f"{before}({'|'.join(own)}){after}" for (before, after), own in ids.items())
    if len(choices.encode()) <= MAX_FILTER_LENGTH:
        return [f"^({choices})$"] if wanted else []
    half = len(wanted) // 2
    return _filters(wanted[:half]) + _filters(wanted[half:])


def _history(row: Row, queue_type: str) -> History:
    counters = row.get("message_stats")
    return History(
        messages=_series(row, "messages"),
        unacked=_series(row, "messages_unacknowledged"),
        published=_series(counters, "publish"),
        delivered=_series(counters, "deliver_get"),
        auto_acked=_series(counters, "deliver_no_ack") + _series(counters, "get_no_ack"),
        requeued=_series(counters, "redeliver") if queue_type == "classic" else Series(),
        acked=_series(counters, "ack"),
    )


def _series(row: Row | None, name: str) -> Series:
    """The broker leaves a counter out until it has counted something."""
    samples = ((row or {}).get(f"{name}_details") or {}).get("samples")
    return Series(tuple(sample["sample"] for sample in samples)) if samples else Series()
