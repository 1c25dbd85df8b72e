"""Reads what moved in the last minutes, from the samples that the broker keeps. It fetches no message."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from orgpipes.broker.history import MAX_FILTER_LENGTH
from orgpipes.broker.management import Management
from orgpipes.topology import names
from orgpipes.topology.values import Binding, keeps_dead_letters, pairs

Row = dict[str, Any]

MINUTES = 5  # RabbitMQ keeps ten, at five-second steps
MOST_ORGS = 50  # as the broker takes milliseconds over each queue's samples

_PAGE_SIZE = 500  # the broker's limit
_LENGTHS = {"lengths_age": MINUTES * 60, "lengths_incr": 5}
_RATES = {"msg_rates_age": MINUTES * 60, "msg_rates_incr": 5}


@dataclass(frozen=True)
class Rates:
    """Messages a minute. None is unknown."""

    published: float | None = None
    delivered: float | None = None
    acked: float | None = None


@dataclass(frozen=True)
class Activity:
    """All go by name. A queue or an exchange that is left out is unknown."""

    trends: Mapping[str, int] = field(default_factory=dict)  # by how many messages each queue has grown
    queue_rates: Mapping[str, Rates] = field(default_factory=dict)
    exchange_rates: Mapping[str, float] = field(default_factory=dict)  # messages published a minute


def of_orgs(api: Management, orgs: Sequence[int]) -> Activity:
    """Read the trends of the work queues and fail queues of the first orgs, in one request."""
    if not orgs:
        return Activity()
    ids = list(map(str, orgs))[:MOST_ORGS]
    pattern = _name_filter(r"^(wrk|cus|org(?=\.[0-9]+\.fail$))\.({})\.", ids)
    return Activity(_trends(_page(api, "queues", pattern, "messages_details.samples", _LENGTHS)))


def of_one_org(api: Management, org: int, other_queues: Collection[str]) -> Activity:
    """Read the trends and rates of an org's queues and of these others, and the rates of its exchanges."""
    own = rf"(org|wrk|cus)\.{org}\..*"
    pattern = _name_filter("^({})$", [own, *map(re.escape, other_queues)])
    columns = "messages_details.samples,message_stats"
    queues = _page(api, "queues", pattern, columns, _LENGTHS | _RATES)
    trends = _trends(queues)
    if not trends or not _keeps_rates(api):
        return Activity(trends)
    exchanges = _page(api, "exchanges", rf"^org\.{org}\.", "message_stats", _RATES)
    return Activity(
        trends,
        {
            row["name"]: Rates(_rate(row, "publish"), _rate(row, "deliver_get"), _rate(row, "ack"))
            for row in queues
            if row["name"] in trends
        },
        {row["name"]: _rate(row, "publish_in") for row in exchanges},
    )


def bindings_from(api: Management, exchanges: Collection[str]) -> Iterator[Binding]:
    """List every binding that a message can follow from these exchanges, of any kind.

    An exchange that one leads to is followed in turn, unless it is orgpipes's own.
    """
    unread = list(exchanges)
    seen = {*exchanges, names.UNROUTED}
    while unread:
        path = "exchanges", api.vhost, unread.pop(0), "bindings", "source"
        for row in api.call("GET", *path, allow=(404,)) or ():
            binding = Binding(
                row["source"],
                row["destination"],
                row["routing_key"],
                to_exchange=row["destination_type"] == "exchange",
                arguments=pairs(row.get("arguments") or {}),
            )
            yield binding
            if binding.to_exchange and binding.destination not in seen and not keeps_dead_letters(binding):
                seen.add(binding.destination)
                unread.append(binding.destination)


def _name_filter(template: str, choices: list[str]) -> str:
    """Put as many of the choices in the pattern as the broker accepts, from the first on."""
    while len((pattern := template.format("|".join(choices))).encode()) > MAX_FILTER_LENGTH:
        choices = choices[:-1]
    return pattern


def _page(api: Management, kind: str, pattern: str, columns: str, ages: dict[str, int]) -> list[Row]:
    params = {"name": pattern, "use_regex": "true", "page": 1, "page_size": _PAGE_SIZE}
    params |= {"columns": f"name,{columns}", **ages}
    return list(api.call("GET", kind, api.vhost, params=params, timeout=20)["items"])


def _keeps_rates(api: Management) -> bool:
    overview = api.call("GET", "overview", params={"columns": "rates_mode"}, timeout=20)
    return overview.get("rates_mode") in ("basic", "detailed")


def _trends(queues: list[Row]) -> dict[str, int]:
    samples = {row["name"]: (row.get("messages_details") or {}).get("samples") for row in queues}
    return {name: _growth(found) for name, found in samples.items() if found}


def _rate(row: Row, counter: str) -> float:
    """The broker leaves a counter out until it has counted something."""
    details = (row.get("message_stats") or {}).get(f"{counter}_details") or {}
    return _growth(details["samples"]) / MINUTES if details.get("samples") else 0.0


def _growth(samples: list[dict[str, int]]) -> int:
    """The newest sample is the first."""
    return samples[0]["sample"] - samples[-1]["sample"]
