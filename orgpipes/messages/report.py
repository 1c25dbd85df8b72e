"""What the retries commands print. A message's body appears only where `show` is asked for it."""

import json
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from itertools import groupby
from typing import Any

from orgpipes.broker import amqp
from orgpipes.broker.message import QueuedMessage
from orgpipes.messages.archive import Restored, body_as_json
from orgpipes.messages.commands import Depth, Group, Outcome
from orgpipes.messages.mover import NO_ORG, OLD
from orgpipes.messages.selection import UNITS, summarise
from orgpipes.terminal import table
from orgpipes.text import count, printable, with_stack
from orgpipes.topology import names
from orgpipes.topology.safeguards import UNREJECTED_CAUSES

LONGEST_BODY = 10_000  # characters, on a terminal

_DONE = {"release": "Released", "park": "Parked", "save": "Saved"}
_REMEDIES = {
    amqp.NO_QUEUE: "Run orgpipes deploy, or park them: they cannot go back when their delay ends.",
    amqp.REFUSED: "It is full or has no leader. Run again later.",
    amqp.OTHER_USER: "Run as that user, or give the AMQP user the impersonator tag.",
    amqp.LARGE_HEADERS: "With RabbitMQ's x-death they exceed a frame. Take them out with retries save.",
    amqp.LARGE_BODY: "Raise the broker's max_message_size, or take them out with retries save.",
    amqp.NO_TOPIC_PERMISSION: "Give the AMQP user a topic permission for it.",
    amqp.INVALID: "The broker's log says which. Take them out with retries save.",
    NO_ORG: "Something else sends to this queue. Take them out with retries save.",
}
_CAUSES = {"delivery_limit": "delivery limit", "maxlen": "max-length"}


def listing(
    depths: Sequence[Depth],
    unrouted_unknown: int,
    org_names: Mapping[int, str],
    outcome: Outcome,
    format: str,
) -> str:
    if format == "json":
        orgs = [
            asdict(depth) | {"name": org_names.get(depth.org), "waiting": depth.retrying} for depth in depths
        ]
        return json.dumps({"orgs": orgs, "unrouted_unknown": unrouted_unknown} | _as_json(outcome), indent=2)
    listed = [depth for depth in depths if depth.retrying or depth.parked or depth.unrouted]
    listed.sort(key=lambda depth: -(depth.retrying + depth.parked + depth.unrouted))
    counts = {"retrying": [depth.retrying for depth in listed], "parked": [depth.parked for depth in listed]}
    if any(depth.unrouted for depth in listed):
        counts["unrouted"] = [depth.unrouted for depth in listed]
    columns: dict[str, Sequence[str | int]] = {
        "org": [str(depth.org) for depth in listed],
        "name": [org_names.get(depth.org, "") for depth in listed],
        **counts,
        "parked by RabbitMQ": [_causes(depth.dead_letters) for depth in listed],
    }
    shown = {head: cells for head, cells in columns.items() if head in counts or any(cells)}
    lines = _table(list(shown), list(zip(*shown.values(), strict=True)))
    lines += [*_campaigns(outcome), *_detail(outcome)]
    *totals, last = (f"{sum(cells):,} {kind}" for kind, cells in counts.items())
    lines.append(f"{', '.join(totals)} and {last}, in {len(listed):,} of {count(len(depths), 'org')}.")
    if unrouted_unknown:
        lines.append(f"{names.UNROUTED} holds {unrouted_unknown:,} more, whose org could not be read.")
    return "\n".join(lines)


def _campaigns(outcome: Outcome) -> list[str]:
    if all(group.campaign is None for group in outcome.messages):
        return []
    counts: Counter[tuple[str, str]] = Counter()
    for group, number in outcome.messages.items():
        counts[group.queue, "(none)" if group.campaign is None else group.campaign[:100]] += number
    return _table(("in", "campaign", "messages"), [(*key, number) for key, number in counts.most_common()])


def _causes(counts: Mapping[str, int]) -> str:
    most_first = sorted(counts, key=lambda cause: (-counts[cause], cause))
    return ", ".join(f"{counts[cause]:,} {_cause(cause)}" for cause in most_first)


def moves(outcome: Outcome, action: str, format: str) -> str:
    apply, stayed = outcome.is_applied, outcome.stayed
    moved = outcome.messages.total() - stayed
    if format == "json":
        return json.dumps({"applied": apply, "moved": moved, "stayed": stayed, **_as_json(outcome)}, indent=2)
    total = f"{_DONE[action] if apply else f'Would {action}'} {count(moved, 'message')}"
    total += f"; {stayed:,} {'stayed' if apply else 'would stay'}." if stayed else "."
    if outcome.unread:
        total = _with_unread(outcome, total, "Nothing was moved" if apply else "Nothing to report")
    if outcome.left:
        total += " The job is not done: see above."
    return "\n".join([*_detail(outcome), total if apply or not moved else f"{total} Add --apply to do it."])


def _with_unread(outcome: Outcome, total: str, if_none: str) -> str:
    found = f"{total} There may be more" if outcome.messages or outcome.examples else if_none
    verb = "was" if len(outcome.unread) == 1 else "were"
    return f"{found}: {count(len(outcome.unread), 'queue')} {verb} not read."


def restored(result: Restored, apply: bool) -> str:
    orgs, lines = sorted({*result.parked, *result.skipped}), []
    for org in orgs:
        skipped = f", and skipped {result.skipped[org]:,} parked already" if result.skipped[org] else ""
        done = f"{'parked' if apply else 'would park'} {count(result.parked[org], 'message')}"
        lines.append(f"Org {org}: {done}{skipped}.")
    lines += map(printable, result.left)
    if not apply:
        lines.append("Nothing was changed; add --apply to do it.")
    elif orgs:
        places = "".join(f" --in {names.parked(org)}" for org in orgs)
        release = with_stack("orgpipes retries release") + places
        if result.has_old:
            lines.append(f"Some {OLD}. Only this sends those: {release} --older-than 7d")
        lines.append(f"Once their queues are deployed, run: {release}")
    return "\n".join(lines)


def examples(outcome: Outcome, most: int, with_bodies: bool, format: str) -> str:
    if format == "json":
        messages = [_describe(m) | (body_as_json(m.body) if with_bodies else {}) for m in outcome.examples]
        return json.dumps({"messages": messages, **_remarks(outcome)}, indent=2, default=str, skipkeys=True)
    lines = [printable(line) for message in outcome.examples for line in _example(message, with_bodies)]
    total = f"{count(len(outcome.examples), 'message')}."
    if outcome.unread:
        total = _with_unread(outcome, total, "Nothing to show")
    elif len(outcome.examples) == most:
        total += " There may be more: raise --limit."
    return "\n".join([*lines, *_detail(outcome), total])


def _describe(message: QueuedMessage) -> dict[str, Any]:
    age = message.age(time.time())
    return {
        "id": message.id,
        "org": message.org,
        "queue": message.queue,
        "origin": message.source,
        "routing_key": message.routing_key,
        "published_key": message.published_key,
        "cause": message.cause,
        "retries": message.retries,
        "age_seconds": None if age is None else int(age),
        **asdict(summarise(message.body)),
        "bytes": len(message.body),
        "headers": message.headers,
    }


def _example(message: QueuedMessage, with_body: bool) -> Iterator[str]:
    facts = _describe(message)
    action = "no action id" if facts["action_id"] is None else f"action {facts['action_id']}"
    campaign = "no campaign" if facts["campaign"] is None else f"campaign {facts['campaign'][:100]}"
    yield f"{message.id}  {action}, {campaign}, {count(len(message.body), 'byte')}"
    age = _age(facts["age_seconds"])
    cause = f" ({_cause(message.cause)})" if message.cause in UNREJECTED_CAUSES else ""
    yield f"  in {message.queue}, from {facts['origin']}{cause}, retries {message.retries:,}, age {age}"
    for key, value in message.headers.items():
        if not str(key).startswith(("x-first-death-", "x-last-death-")):  # x-death says the same
            yield f"  {key}: {json.dumps(value, default=str, skipkeys=True, ensure_ascii=False)}"
    if with_body:
        body = message.body.decode(errors="backslashreplace")
        rest = " ... --format json gives it all." if len(body) > LONGEST_BODY else ""
        yield f"  body: {body[:LONGEST_BODY]}{rest}"
    yield ""


def _as_json(outcome: Outcome) -> dict[str, object]:
    groups = [
        group._asdict()
        | {"messages": outcome.messages[group], "oldest_seconds": outcome.oldest_seconds.get(group)}
        for group in _in_order(outcome)
    ]
    return {"groups": groups, **_remarks(outcome)}


def _remarks(outcome: Outcome) -> dict[str, object]:
    remarks = {"unread": list(outcome.unread.values()), "left": outcome.left, "notes": outcome.notes}
    return {kind: list(map(with_stack, lines)) for kind, lines in remarks.items()}


def _in_order(outcome: Outcome) -> list[Group]:
    return sorted(outcome.messages, key=lambda g: g._replace(org=g.org or 0, campaign=g.campaign or ""))


def _detail(outcome: Outcome) -> Iterator[str]:
    rows = []
    for (queue, origin, stays, cause, _), alike in groupby(_in_order(outcome), _row_key):
        groups = list(alike)
        fewest, most = min(group.retries for group in groups), max(group.retries for group in groups)
        retries = f"{fewest:,}" if fewest == most else f"{fewest:,}-{most:,}"
        ages = [outcome.oldest_seconds[group] for group in groups if group in outcome.oldest_seconds]
        messages = sum(outcome.messages[group] for group in groups)
        if cause in UNREJECTED_CAUSES:
            origin += f" ({_cause(cause)})"
        rows.append((queue, origin, retries, messages, _age(max(ages, default=None)), stays))
    yield from _table(("in", "from", "retries", "messages", "oldest", ""), rows)
    staying = (group for group in outcome.messages if group.stays not in ("", OLD))  # OLD has a note
    for stays, remedy in sorted({(group.stays, _remedy(group)) for group in staying}):
        yield f"{stays[0].upper()}{stays[1:]}: they stay put. {with_stack(remedy)}"
    unread = (f"Not read: {reason}" for reason in outcome.unread.values())
    yield from (printable(with_stack(line)) for line in (*unread, *outcome.notes, *outcome.left))


def _row_key(group: Group) -> tuple[str, str, str, str, int]:
    """Give retries from ten on one row for each power of ten: a backlog can have thousands of counts."""
    band = group.retries if group.retries < 10 else 10 ** (len(str(group.retries)) - 1)
    return group.queue, group.origin, group.stays, group.cause, band


def _remedy(group: Group) -> str:
    if group.stays == amqp.NO_QUEUE and group.queue == names.UNROUTED:
        return "They are safe here. Turn on the flag that gives them a route; run orgpipes deploy."
    if group.stays == amqp.NO_QUEUE and not names.is_fail_queue(group.queue):
        return "Those that are parked are safe. Turn their flag on, and run orgpipes deploy."
    return _REMEDIES[group.stays]


def _cause(cause: str) -> str:
    return _CAUSES.get(cause, cause)


def _age(seconds: int | None) -> str:
    if seconds is None:
        return "unknown"
    unit = next((unit for unit in "dhm" if seconds >= UNITS[unit]), "s")
    return f"{seconds // UNITS[unit]}{unit}"


def _table(head: Sequence[str], rows: Sequence[Sequence[str | int]]) -> list[str]:
    return [table(head, rows), ""] if rows else []
