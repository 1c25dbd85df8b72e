"""Reads back every copy that the broker and the saved files still hold."""

import json
import time
from contextlib import suppress

from pika.exceptions import ChannelClosedByBroker

from tests.soak.flags import is_work_queue, org_of
from tests.soak.ledger import Copy
from tests.soak.traffic import connect, number_of
from tests.support.site import eventually

UNROUTED = "orgpipes.unrouted"


def copies_in_file(path, org):
    """Of a file that was saved for `org`."""
    if not path.exists():
        return []
    # A last line with no end was cut short, and its message was left in the queue.
    lines = [json.loads(line) for line in path.read_text().split("\n")[:-1]]
    return [Copy(number_of(line["body"]), _work_queue(line["origin"]), path.name, org) for line in lines]


def unretried(site, orgs):
    """Of these orgs, those whose fail queue holds anything."""
    found = set()
    with connect(site) as connection:
        for org in orgs:
            with suppress(ChannelClosedByBroker), connection.channel() as channel:  # it may have no queue
                if channel.queue_declare(f"org.{org}.fail", passive=True).method.message_count:
                    found.add(org)
    return found


def drain_broker(site, delay_seconds):
    """Empty every queue, once the fail queues have had the time to send on, or drop, what they hold.

    Returns the copies, and apart from them the twins: dead letters that a fail queue with no delay still has.
    """
    rows = site.api.get(f"queues/{site.vhost}", params={"disable_stats": True}).raise_for_status().json()
    rows = [row for row in rows if not row["exclusive"]]
    orgs = {org_of(row["name"]) for row in rows} - {None}
    with suppress(AssertionError):
        eventually(lambda: not unretried(site, orgs), timeout=delay_seconds + 1)
    copies, twins = [], []
    with connect(site) as connection:
        channel = connection.channel()
        empty_passes = 0
        while empty_passes < 2:  # one pass can miss a message on its way between two queues
            taken = [message for row in rows for message in _take_all(channel, row["name"])]
            for copy, is_twin in taken:
                (twins if is_twin else copies).append(copy)
            empty_passes = 0 if taken else empty_passes + 1
            time.sleep(0.2)
    return copies, twins


def _take_all(channel, queue):
    while True:
        method, properties, body = channel.basic_get(queue, auto_ack=True)
        if not method:
            return
        origin = queue if is_work_queue(queue) else _work_queue(method.routing_key)
        keeper = org_of(method.exchange if queue == UNROUTED else queue)
        reason = (properties.headers or {}).get("x-last-death-reason", "rejected")
        yield Copy(number_of(body), origin, queue, keeper), queue.endswith(".fail") and reason != "rejected"


def _work_queue(routing_key):
    return routing_key if is_work_queue(routing_key) else None
