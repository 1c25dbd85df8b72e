"""Reads how long each fail queue has gone without getting shorter, and whether messages leave it even so.

A blocked queue grows by every rejection. Behind a failing consumer the same messages go round, so there are
many more rejections than the queue grows by. RabbitMQ counts no rejections for a queue, but they are the
deliveries that were neither acked nor requeued.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise
from typing import Any

from orgpipes.broker.management import Management
from orgpipes.errors import Refusal
from orgpipes.topology import names
from orgpipes.topology.live import LAG_SECONDS, Live
from orgpipes.topology.matching import imposed_keys

Row = dict[str, Any]

HISTORY_SECONDS = 600  # what RabbitMQ keeps of each queue's length at five-second steps
HISTORY_QUEUES = 100  # only the deepest, as the broker takes milliseconds over each queue's samples
MAX_FILTER_LENGTH = 1000  # from 4.2.6, RabbitMQ refuses a name filter of more than 1,024 characters
STEP_SECONDS = 5
LARGEST_PAGE = 500

_COUNTERS = ("deliver", "get", "redeliver", "ack")


def with_history(api: Management, live: Live) -> Live:
    """Fill in `unshrunk_seconds` and `is_circulating`. A failure to read them stops nothing."""
    depths = {name: q.messages for name, q in live.queues.items() if q.messages and names.is_fail_queue(name)}
    if not depths:
        return live
    deepest = sorted(depths, key=lambda name: -depths[name])
    queues = dict(live.queues)
    try:
        rows = _rows(api, deepest, r"^org\.({})\.fail$", HISTORY_SECONDS, ["messages_details.samples"])
        lengths = {row["name"]: _samples(row, "messages") for row in rows if row["name"] in depths}
        rounds = {}  # for each fail queue that has outstayed it, the longest that one retry takes
        for name in filter(lengths.get, deepest):
            queues[name] = replace(queues[name], unshrunk_seconds=_unshrunk_seconds(lengths[name]))
            delay = imposed_keys(name, live).get("message-ttl")
            if delay and queues[name].unshrunk_seconds > (seconds := float(delay) / 1000 + LAG_SECONDS):
                rounds[name] = seconds
        work_queues = _work_queues(api, rounds) if rounds else {}
        for name, seconds in rounds.items():
            answer = is_circulating(lengths[name], work_queues.get(names.org_of(name), []), seconds)
            queues[name] = replace(queues[name], is_circulating=answer)
    except (Refusal, KeyError, TypeError, AttributeError):
        return replace(live, queues=queues, unreadable=(*live.unreadable, "the history of the fail queues"))
    return replace(live, queues=queues)


def is_circulating(lengths: list[Row], work_queues: list[Row], round_seconds: float) -> bool | None:
    """Say whether, in the last two rounds, half as many left the fail queue as it held one round ago.

    Gives None where the counters cannot tell. They and the lengths are sampled at different moments, so the
    rejections are counted over a shorter time than the growth. A lag thus never makes it True.
    """
    now, window = lengths[0]["timestamp"] / 1000, 2 * round_seconds + STEP_SECONDS
    bounds = [_rejections(row, now - window, now - STEP_SECONDS) for row in work_queues]
    fewest, most = sum(low for low, _ in bounds), sum(high for _, high in bounds)
    shortest = min(_at(lengths, now - window - steps * STEP_SECONDS) for steps in range(3))
    growth = max(_at(lengths, now) - shortest, 0)
    needed = growth + max(_at(lengths, now - round_seconds), 1) / 2
    if fewest >= needed:
        return True
    return False if fewest > 0 and most < needed else None


def _rejections(work_queue: Row, start: float, end: float) -> tuple[int, int]:
    """Give the fewest and the most rejections that the queue's counters allow for."""
    samples = {name: _samples(work_queue.get("message_stats") or {}, name) for name in _COUNTERS}
    rise = {name: _at(samples[name], end) - _at(samples[name], start) for name in _COUNTERS}
    deliveries, redeliveries = rise["deliver"] + rise["get"], rise["redeliver"]
    fewest_requeues = most_requeues = redeliveries
    if work_queue.get("type") == "quorum":
        # Here a retry is a redelivery too. Allow one requeue for each new message, as in Proca's client.
        fewest_requeues, most_requeues = 0, min(redeliveries, deliveries - redeliveries)
    # Some are still with a consumer. With no consumer, any in the queue may have been put back.
    lengths = _samples(work_queue, "messages_unacknowledged" if work_queue.get("consumers") else "messages")
    undecided = max((sample["sample"] for sample in lengths[:3]), default=0)
    without_ack = deliveries - rise["ack"]
    return max(without_ack - most_requeues - undecided, 0), max(without_ack - fewest_requeues, 0)


def _work_queues(api: Management, rounds: dict[str, float]) -> dict[int | None, list[Row]]:
    """Read the recent samples of the work queues of these fail queues' orgs."""
    seconds = min(int(2 * max(rounds.values())) + 3 * STEP_SECONDS, HISTORY_SECONDS)
    columns = ["type", "consumers", "messages_details.samples", "messages_unacknowledged_details.samples"]
    columns += (f"message_stats.{name}_details.samples" for name in _COUNTERS)
    by_org = defaultdict(list)
    for row in _rows(api, rounds, r"^(cus|wrk)\.({})\.", seconds, columns):
        by_org[names.org_of(row["name"])].append(row)
    return by_org


def _rows(api: Management, fail_queues: Iterable[str], pattern: str, seconds: int, columns: list[str]) -> Any:
    """Read the queues that match `pattern`, filled in with as many of the orgs' ids as one filter holds."""
    ids = [name.split(".")[1] for name in fail_queues][:HISTORY_QUEUES]
    while len(name_filter := pattern.format("|".join(ids))) > MAX_FILTER_LENGTH:
        ids.pop()
    params = {"name": name_filter, "use_regex": "true", "page": 1, "page_size": LARGEST_PAGE}
    params |= {"columns": ",".join(["name", *columns]), "lengths_age": seconds, "lengths_incr": STEP_SECONDS}
    if any(column.startswith("message_stats") for column in columns):
        params |= {"msg_rates_age": seconds, "msg_rates_incr": STEP_SECONDS}
    return api.call("GET", "queues", api.vhost, params=params, timeout=20)["items"]


def _samples(row: Row, name: str) -> list[Row]:
    return (row.get(f"{name}_details") or {}).get("samples") or []


def _at(samples: list[Row], seconds: float) -> int:
    """Give the value at this time, or the oldest that is known. The newest sample is the first."""
    earlier = (sample for sample in samples if sample["timestamp"] <= seconds * 1000)
    return int(next(earlier, samples[-1])["sample"]) if samples else 0


def _unshrunk_seconds(samples: list[dict[str, int]]) -> float:
    """Go back from the newest sample, which is the first, until the queue was empty or longer."""
    now = since = samples[0]["timestamp"]
    for newer, older in pairwise(samples):
        if older["sample"] == 0 or older["sample"] > newer["sample"]:
            break
        since = older["timestamp"]
    return (now - since) / 1000
