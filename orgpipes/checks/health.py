"""Whether messages are moving: a sick broker, a failing or absent consumer, a blocked fail queue.

No message is read. A remedy selects with --in, so that it takes just the queue that its finding counted.
"""

import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterator

from orgpipes.checks.finding import Finding
from orgpipes.config.stack import Settings
from orgpipes.text import count, some
from orgpipes.topology import names, records
from orgpipes.topology.fleet import Fleet
from orgpipes.topology.live import LAG_SECONDS, MANY, MINUTE, STEP_SECONDS, History, Live, LiveQueue
from orgpipes.topology.ownership import dead_letter_exchange, queues_by_org
from orgpipes.topology.policies import imposed_keys

REJECTIONS_PER_ACK = 9  # so "nearly all" means nine in ten
HUNG_MINUTES = 5
COUNTER_LAG_SECONDS = 20  # at most, by how much the count of rejections trails a queue's depth
SYSTEM_BACKLOG = 1_000  # Proca never reads system.deliver, so a few messages there are normal


def sick_broker(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    """No finding names an org, as none should keep a deploy from adding the routes that it can."""
    yield from _alarms(live)
    yield from _nodes(live, settings.vhost)
    yield from _queues(live)
    if live.statistics_off:
        fact = "does not show how its queues are doing, so failing consumers and backlogs can go unseen."
        yield Finding("statistics-off", "the broker", fact, live.statistics_off)
    if live.unreadable:
        fact = f"did not show {' or '.join(live.unreadable)}, so that is not checked."
        remedy = "Give the user the monitoring tag. If it has that, look at the broker's log and any proxy."
        yield Finding("health-hidden", "the broker", fact, remedy)


def _alarms(live: Live) -> Iterator[Finding]:
    for alarm in live.alarms:
        fact = "blocks every publisher in the cluster, Proca included."
        remedy = (
            "Free that resource on the node, or raise its limit. Do not purge queues: they hold signatures."
        )
        yield Finding("broker-alarm", alarm, fact, remedy)


def _nodes(live: Live, vhost: str) -> Iterator[Finding]:
    for node in live.nodes:
        name = f"node {node.name}"
        if not node.is_running:
            fact = "is down, or cut off from the node that answered."
            yield Finding("node-down", name, fact, "Start it, or repair the network between the nodes.")
        elif not node.serves_vhost:
            fact = f"runs, but the vhost {vhost!r} has stopped on it."
            remedy = "Find the cause in its log. Then run `rabbitmqctl restart_vhost` there, for this vhost."
            yield Finding("node-down", name, fact, remedy)
        if node.cut_off_from:
            fact = f"is partitioned from {some(node.cut_off_from)}, so they may hold different messages."
            remedy = "Repair the network, then restart the side that you trust less. It loses its changes."
            yield Finding("partition", name, fact, remedy)


def _queues(live: Live) -> Iterator[Finding]:
    """Report one finding for each state, as a lost node takes thousands of queues with it."""
    by_state = defaultdict(list)
    for name, queue in live.queues.items():
        is_ours = names.org_of(name) is not None or name in (names.SYSTEM_QUEUE, names.UNROUTED)
        if queue.down_state and is_ours:
            by_state[queue.down_state].append(name)
    for state, queues in sorted(by_state.items()):
        fact = f"cannot take or deliver messages: the broker reports the state {state!r}."
        remedy = (
            "Start the nodes that are down, or else read the broker's log. Do not delete the queue. "
            "What Proca sends to it meanwhile may be lost: resend that with requeueActions."
        )
        yield Finding("queue-down", some(sorted(queues)), fact, remedy)


def is_outage(messages: float, rejections: int, acks: int) -> bool:
    """Tell a consumer that fails on everything from a few bad messages, however often those are retried."""
    return messages >= MANY and rejections > 0 and rejections >= REJECTIONS_PER_ACK * acks


def backlogs(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    """Report what waits in each org's queues, whoever declared them."""
    wanted = fleet.queue_names()
    for org, queues in queues_by_org(live).items():
        for name in queues.work:
            yield from _failing_consumer(org, name, live)
            if org in fleet.orgs and _is_unread(live.queues[name]):  # a deleted org's is noted as retired
                yield _unread(org, name, live, _how_to_read(org, name, wanted))
        for name in queues.retrying:
            yield from _retrying(org, name, live)
        yield from _parked(org, live)
    system = live.queues.get(names.SYSTEM_QUEUE, LiveQueue())
    if _is_unread(system) and live.depth(names.SYSTEM_QUEUE) >= SYSTEM_BACKLOG:
        remedy = f"Proca never reads it. Give it a consumer, or {_how_to_save(names.SYSTEM_QUEUE)}"
        yield _unread(None, names.SYSTEM_QUEUE, live, remedy)


def _failing_consumer(org: int, name: str, live: Live) -> Iterator[Finding]:
    """Report a consumer that rejects nearly everything, or holds messages and never answers."""
    history = live.queues[name].history
    if history is None:
        return
    messages = _held_up(name, history, live)
    rejections, acks = _rejections_and_acks(name, history, live)
    if is_outage(messages, rejections, acks):
        failure = f"it rejected {rejections:,} and acked {acks:,} in a minute"
    elif messages >= MANY and _is_hung(history):
        failure = f"it has acked nothing in {HUNG_MINUTES} minutes"
    else:
        return
    fact = f"has a failing consumer: {failure}, and about {count(messages, 'message')} wait for it."
    remedy = (
        "Fix the consumer, and they are delivered by themselves. To set them aside meanwhile: "
        f"orgpipes retries park --org {org} --everything --queue {shlex.quote(name)} --apply"
    )
    yield Finding("endpoint-down", name, fact, remedy, org, size=messages)


def _rejections_and_acks(name: str, history: History, live: Live) -> tuple[int, int]:
    """Count those of the last active minute, without what a search or a restart has put back.

    To the counters that looks like a burst of rejections. But it does not go on, or reach the fail queue.
    """
    steps, acks = history.last_active_minute
    most_in_a_step = _what_goes_on(steps)
    if not _is_unread(live.queues[name]):
        fail = live.queues.get(dead_letter_exchange(name, live), LiveQueue())
        deepest = fail.history.messages.highest(MINUTE) if fail.history else 0
        most_in_a_step = max(most_in_a_step, deepest, 1)
    return sum(min(step, most_in_a_step) for step in steps), acks


def _what_goes_on(steps: list[int]) -> int:
    """Give the third largest of a minute's steps. A command may be run twice: to look, and then to act."""
    return steps[2]


def _held_up(name: str, history: History, live: Live) -> int:
    """Estimate how many messages wait for this queue's consumer, here and in the fail queue."""
    fail = dead_letter_exchange(name, live)  # its exchange and its queue have one name
    if fail not in live.queues:
        return history.messages.ago(0)
    # The fail queue is shared, so it holds no more of this queue's messages than were sent there.
    delay = delay_seconds(fail, live) or MINUTE
    retrying = min(live.depth(fail), history.dead_lettered.rise(delay + MINUTE))
    # Both depths may be sampled while the messages are in the other queue. But each stays for one delay.
    going_round = history.dead_lettered.rise(MINUTE) * min(delay / MINUTE, 1)
    return max(history.messages.ago(0) + retrying, round(going_round))


def _is_hung(history: History) -> bool:
    seconds = HUNG_MINUTES * MINUTE
    return history.unacked.lowest(seconds) > 0 and history.acked.rise(seconds) == 0


def delay_seconds(name: str, live: Live) -> float | None:
    """Give how long a message that enters this queue now will wait."""
    milliseconds = imposed_keys(name, live).get("message-ttl")
    return None if milliseconds is None else float(milliseconds) / 1000


def is_blocked(name: str, live: Live) -> bool:
    """Tell whether this fail queue's first message does not expire, and so holds up the rest.

    A message keeps the delay that applied when it arrived, or none, and only the first in line can expire.
    """
    queue = live.queues.get(name, LiveQueue())
    if not queue.messages:
        return False
    delay = delay_seconds(name, live)
    if delay is None or queue.idle_seconds > delay + LAG_SECONDS:
        return True
    # Any rejection or read ends its idle time, and a quorum queue reports none.
    return queue.history is not None and _has_let_nothing_out(name, queue.history, delay, live)


def _may_pass_dead_letters(name: str, depth: float, seconds: float, live: Live) -> bool:
    """Each dead letter that passes a fail queue leaves a copy in org.N.dead, which then grows."""
    org = names.org_of(name)
    if org is None or depth > live.depth(names.dead(org)):
        return False
    history = live.queues.get(names.dead(org), LiveQueue()).history
    if history is None or not history.messages.reaches_back(seconds):
        return True
    return history.messages.lowest(seconds) < live.depth(names.dead(org))


def _has_let_nothing_out(name: str, history: History, delay: float, live: Live) -> bool:
    """Compare the queue's growth over two delays with what was rejected into it. The difference has left."""
    seconds, depth = max(2 * (delay + LAG_SECONDS), COUNTER_LAG_SECONDS + STEP_SECONDS), history.messages
    if not depth.reaches_back(seconds) or depth.lowest(seconds) == 0 or depth.has_fallen(seconds):
        return False
    if _may_pass_dead_letters(name, depth.ago(0), seconds, live):
        return False  # no counter shows those
    # The counters lag. So that this never makes a queue look blocked, they are read over a longer time.
    came_in = history.taken_in.rise(seconds + 2 * STEP_SECONDS)
    growth = depth.ago(COUNTER_LAG_SECONDS) - depth.ago(seconds)
    return came_in - growth < depth.ago(seconds) / 2


def blocked_fail_queues(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    noted = records.blocked_fail_queues(live.records)  # by a run that gave them their delay
    for org in fleet.orgs:
        name = names.fail(org)
        messages = live.depth(name)
        if messages and org not in fleet.spared and (org in noted or is_blocked(name, live)):
            fact = (
                f"holds {count(messages, 'message')}. The first is older than the retry delay and does not "
                "expire, so the org has no retries."
            )
            remedy = "Park those that failed over 7 days ago, and retry the rest: orgpipes deploy"
            yield Finding("fail-queue-blocked", name, fact, remedy, org, size=messages)


def _is_unread(queue: LiveQueue) -> bool:
    return bool(queue.messages) and queue.consumers == 0


def _unread(org: int | None, name: str, live: Live, remedy: str) -> Finding:
    messages = live.depth(name)
    fact = f"holds {count(messages, 'message')} and has no consumer."
    return Finding("backlog-unread", name, fact, remedy, org, size=messages)


def _how_to_read(org: int, name: str, wanted: Collection[str]) -> str:
    if name not in wanted and name != f"wrk.{org}.mtt":  # Proca declares that one by itself
        return f"No flag or setting asks for it. Start its consumer, or {_how_to_save(name)}"
    return "Start Proca's worker." if name.startswith("wrk.") else "Ask the org to start its client."


def _how_to_save(name: str) -> str:
    file = re.sub(r"[^\w.]", "_", name)
    return f"move its messages to a file: orgpipes retries save {file}.jsonl --in {shlex.quote(name)} --apply"


def _retrying(org: int, name: str, live: Live) -> Iterator[Finding]:
    messages, history = live.depth(name), live.queues[name].history
    is_fed = history is not None and _what_goes_on(history.taken_in.steps(MINUTE)) > 0
    if messages or is_fed:  # a short delay can keep step with the samples, which then show none
        fact = f"holds {count(messages, 'rejected message')}{', and more keep coming' if is_fed else ''}."
        remedy = f"Look: orgpipes retries show --in {shlex.quote(name)}"
        yield Finding("messages-waiting", name, fact, remedy, org, size=messages)


def _parked(org: int, live: Live) -> Iterator[Finding]:
    """Dead letters are parked too, but have a finding of their own."""
    name = names.parked(org)
    if messages := live.depth(name):
        fact = f"holds {count(messages, 'message')} that nothing retries."
        yield Finding("messages-parked", name, fact, how_to_release(name), org, size=messages)


def how_to_release(name: str, old_ones: str = "") -> str:
    """Give the commands for a queue that nothing retries. `old_ones` says where the older messages can go."""
    release = f"Send back what failed in the last 7 days: orgpipes retries release --in {name} --apply."
    set_aside = f" Set the rest aside: orgpipes retries {old_ones} --in {name} --older-than 7d --apply."
    return f"{release}{set_aside if old_ones else ''} To look first: orgpipes retries show --in {name}"


def unrouted_messages(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    if messages := live.depth(names.UNROUTED):
        fact = f"holds {count(messages, 'message')} that found no route."
        remedy = f"Turn their flag on, and deploy. {how_to_release(names.UNROUTED, 'save unrouted.jsonl')}"
        yield Finding("unrouted-messages", names.UNROUTED, fact, remedy)


def unapplied_retry_limits(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    """Find the retry limits that cannot be applied, and those that no watcher is there to apply."""
    limits = {org: limit for org in fleet.orgs if (limit := settings.retry_limit_of(org))}
    refusals = {org: quorum_refusal(org, limit, live) for org, limit in limits.items()}
    yield from filter(None, refusals.values())
    limited = [org for org, refusal in refusals.items() if refusal is None]
    if limited and not any(name.startswith(names.LIMIT_MARKER) for name in live.queues):
        fact = f"is set for {count(len(limited), 'org')}, but no watcher applies it, so nothing is parked."
        remedy = "Keep this running, with AMQP_URL set: orgpipes watch --apply"
        yield Finding("retry-limit-unapplied", "retryLimit", fact, remedy)


def quorum_refusal(org: int, limit: int, live: Live) -> Finding | None:
    """Refuse a retry limit where reading the fail queue would change the messages that stay in it."""
    name = names.fail(org)
    kind = live.type_of(name)
    if kind == "classic":
        return None
    return Finding(
        "retry-limit-refused",
        name,
        f"is a {kind} queue, so retryLimit is not applied: each read would count as a delivery of every "
        "retrying message, which its consumer sees and a delivery limit acts on.",
        f"Set orgs.{org}.retryLimit to 0, and park by hand: "
        f"orgpipes retries park --org {org} --retried-more-than {limit - 1} --apply",
        org,
    )
