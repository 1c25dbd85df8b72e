"""Messages that are not moving: blocked, unread, retrying, parked or unrouted."""

from collections.abc import Iterator

from orgpipes.checks.finding import Finding
from orgpipes.settings.stack import Settings
from orgpipes.text import count
from orgpipes.topology import names
from orgpipes.topology.fleet import Fleet
from orgpipes.topology.live import LAG_SECONDS, Live, LiveQueue
from orgpipes.topology.matching import effective_keys
from orgpipes.topology.routes import is_table_queue


def stuck_fail_queues(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    """Find the fail queues that do not get shorter, and tell a blocked one from a failing consumer.

    A message keeps the delay that applied when it arrived, or none, and only the first in line can expire.
    """
    for org in fleet.orgs:
        name = names.fail(org)
        queue = live.queues.get(name)
        if not queue or not queue.messages or org in fleet.spared:
            continue
        keys = effective_keys(name, live)
        round_seconds = float(keys["message-ttl"]) / 1000 + LAG_SECONDS if "message-ttl" in keys else None
        has_stalled = round_seconds is not None and queue.unshrunk_seconds > 2 * round_seconds
        is_idle = round_seconds is None or queue.idle_seconds > round_seconds
        dead_letters = live.queues.get(names.dead(org), LiveQueue()).messages or 0
        if not (is_idle or queue.is_circulating) and queue.messages <= dead_letters:
            continue  # a steady flow of dead letters passes through it, and has its own finding
        holds = f"holds {count(queue.messages, 'message')}"
        stalled = f"{holds} and has not got shorter in {queue.unshrunk_seconds:.0f} s."
        if is_idle or (has_stalled and queue.is_circulating is False):
            fact = f"{holds} behind one that is older than the retry policy, so the org has no retries."
            yield Finding("fail-queue-blocked", name, fact, how_to_unblock(org), org, size=queue.messages)
        elif has_stalled and queue.is_circulating:
            fact = f"{stalled} They are being retried, and the consumer rejects them again."
            remedy = f"{how_to_end_rejections(org)} Look: orgpipes retries show --org {org}"
            yield Finding("fail-queue-stalled", name, fact, remedy, org, size=queue.messages)
        elif has_stalled:
            fact = f"{stalled} An old message may block it. The statistics show no retries failing."
            yield Finding("fail-queue-stalled", name, fact, how_to_unblock(org), org, size=queue.messages)


def how_to_unblock(org: int) -> str:
    return (
        f"Look: orgpipes retries list --org {org} --detail --send-overdue. "
        f"Set old ones aside: orgpipes retries park --org {org} --older-than 7d --apply. "
        f"Send the rest back: orgpipes retries release --org {org} --apply"
    )


def how_to_end_rejections(org: int) -> str:
    return (
        "Fix the consumer, and they are delivered by themselves. If a few messages are at fault, "
        f"park those: orgpipes retries park --org {org} --id ID --apply."
    )


def unread_queues(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    """Find the work queues that fill with no consumer. Not system.deliver, which Proca never reads."""
    wanted = {name for name in fleet.queue_names() if not name.startswith("org.")}
    for name, queue in live.queues.items():
        if queue.messages and queue.consumers == 0 and (name in wanted or is_table_queue(name)):
            remedy = (
                "Start Proca's worker." if name.startswith("wrk.") else "Ask the org to start its client."
            )
            if name not in wanted:
                remedy = "It is retired: have it read to the end, or see `orgpipes prune --save`."
            fact = f"holds {count(queue.messages, 'message')} and has no consumer."
            yield Finding("backlog-unread", name, fact, remedy, names.org_of(name), size=queue.messages)


def failed_messages(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    """Note how many messages each org has retrying, and parked."""
    for name, queue in live.queues.items():
        org = names.org_of(name)
        if org is None or not queue.messages:
            continue
        holds, show = f"holds {count(queue.messages, 'message')}", f"orgpipes retries show --org {org}"
        if name == names.fail(org):
            yield Finding(
                "messages-waiting", name, f"{holds} to be retried.", f"Look: {show}", org, size=queue.messages
            )
        elif name == names.parked(org):
            release = f"orgpipes retries release --org {org} --parked --apply"
            remedy = f"Look: {show} --parked. Send them back: {release}"
            yield Finding(
                "messages-parked", name, f"{holds} that nothing retries.", remedy, org, size=queue.messages
            )


def unrouted_messages(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    queue = live.queues.get(names.UNROUTED)
    if queue and queue.messages:
        yield Finding(
            "unrouted-messages",
            names.UNROUTED,
            f"holds {count(queue.messages, 'message')} that found no route.",
            "See whose: orgpipes retries list --detail. Turn their flag on and deploy, "
            "then run: orgpipes retries release --unrouted --apply",
        )


def refused_retry_limits(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    for org in fleet.orgs:
        if settings.retry_limit_of(org) and (finding := quorum_refusal(org, live)):
            yield finding


def quorum_refusal(org: int, live: Live) -> Finding | None:
    """Refuse a retry limit where reading the fail queue would change the messages that stay in it."""
    name = names.fail(org)
    kind = live.queues[name].type if name in live.queues else live.default_queue_type
    if kind == "classic":
        return None
    return Finding(
        "retry-limit-refused",
        name,
        f"is a {kind} queue, so retryLimit is not applied: each read would count as a delivery of every "
        "retrying message, which its consumer sees and a delivery limit acts on.",
        f"Set orgs.{org}.retryLimit to 0, and park by hand: "
        f"orgpipes retries park --org {org} --retried-more-than N --apply",
        org,
    )
