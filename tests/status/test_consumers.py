"""A failing consumer, a bad message and a blocked fail queue, told apart by the broker's samples."""

import heapq
import json
import time
from collections import Counter, deque
from dataclasses import replace
from itertools import accumulate
from types import SimpleNamespace

import pytest

from orgpipes.broker.history import queues_in_trouble, with_history
from orgpipes.report import status
from orgpipes.topology.live import History, Series
from tests.broker.support import consuming
from tests.support.site import eventually
from tests.topology.support import build, config, delivering, fleet, live_of, publish, verified

WORK, FAIL = "cus.1.deliver", "org.1.fail"
BAD, GOOD = "bad", "good"


def play(arrivals, seconds_each, until, delay=30, prefetch=10, old=0, down_from=None):
    """Play one consumer and its retry loop. Gives the figures of each second.

    `arrivals` are (time, message). `old` messages at the head of the fail queue never expire.
    """
    waiting, queue, figures = sorted((at, message, False) for at, message in arrivals), deque(), []
    totals, retrying, done_at = Counter(), old, 0
    for second in range(until + 1):
        while True:
            if queue and done_at <= min(second, waiting[0][0] if waiting else second):
                message = queue.popleft()
                if message == BAD or (down_from is not None and done_at > down_from):
                    totals["rejected"] += 1
                    retrying += 1
                    if not old:
                        heapq.heappush(waiting, (done_at + delay, message, True))
                else:
                    totals["ack"] += 1
                done_at += seconds_each
            elif waiting and waiting[0][0] <= second:
                at, message, is_retry = heapq.heappop(waiting)
                done_at = done_at if queue else at + seconds_each
                retrying -= is_retry
                queue.append(message)
            else:
                break
        unacked = min(len(queue), prefetch)
        counters = {"deliver_get": totals.total() + unacked, "ack": totals["ack"]}
        figures.append({"work": len(queue), "unacked": unacked, "fail": retrying, **counters})
    return figures


def look(figures, now, delay=30, depth_lag=5, counter_lag=5, **changes):
    """Give what a survey would read at that time, from a broker whose samples lag."""

    def series(name, lag):
        values = [figures[at][name] if at >= 0 else 0 for at in range(now - lag, now - lag - 601, -5)]
        return {"samples": [{"sample": changes.get(name, value)} for value in values]}

    def latest(name, lag):
        return series(name, lag)["samples"][0]["sample"]

    counters = {f"{name}_details": series(name, counter_lag) for name in ("deliver_get", "ack")}
    depths = {"messages_details": series("work", depth_lag)}
    depths["messages_unacknowledged_details"] = series("unacked", depth_lag)
    rows = [
        {"name": WORK, "message_stats": counters, **depths},
        {"name": FAIL, "messages_details": series("fail", depth_lag)},
    ]
    wanted = fleet(delivering([1]), config(retryDelaySeconds=delay))
    live = live_of(wanted)
    delivered, acked = latest("deliver_get", counter_lag), latest("ack", counter_lag)
    live.queues[FAIL] = replace(live.queues[FAIL], messages=latest("fail", depth_lag))
    live.queues[WORK] = replace(
        live.queues[WORK],
        messages=latest("work", depth_lag),
        consumers=1,
        delivered=delivered,
        acked=acked,
        is_short_of_acks=delivered - latest("deliver_get", counter_lag + 5)
        > 2 * (acked - latest("ack", counter_lag + 5)),
    )
    api = SimpleNamespace(vhost="proca", call=lambda *_, **__: {"items": rows})
    live = with_history(api, live, queues_in_trouble(live))
    return wanted, live, verified(wanted, live, config(retryDelaySeconds=delay))


def codes_between(figures, start, **options):
    """Give each set of codes that some look finds, whether the depths or the counters lag more."""
    return {
        tuple(finding.code for finding in look(figures, now, **lags, **options)[2])
        for now in range(start, len(figures), 37)
        for lags in ({"depth_lag": 10}, {"counter_lag": 10})
    }


def every(seconds, message, until):
    return [(number * seconds, message) for number in range(int(until / seconds))]


@pytest.mark.parametrize("seconds_each", [0.003, 0.03, 1, 20, 60])
def test_a_failing_consumer_is_a_warning_within_90_s_and_stays_one_at_any_speed(seconds_each):
    figures = play([(0, BAD)] * 3000, seconds_each, until=700)

    assert codes_between(figures, 90) <= {("endpoint-down",), ("endpoint-down", "messages-waiting")}


@pytest.mark.parametrize("seconds_each", [0.03, 20])
def test_so_is_one_that_worked_until_then(seconds_each):
    figures = play(every(0.1, GOOD, 600), seconds_each, until=600, down_from=300)

    assert codes_between(figures[:300], 0) == {()}
    assert codes_between(figures, 390) == {("endpoint-down", "messages-waiting")}


def test_so_is_one_whose_retries_come_minutes_apart():
    figures = play([(0, BAD)] * 50, 0.01, until=700, delay=300)

    assert all("endpoint-down" in codes for codes in codes_between(figures, 30, delay=300))


def test_so_is_one_whose_loop_keeps_step_with_the_samples_so_that_both_queues_look_empty():
    figures = play([(0, BAD)] * 77, 0.001, until=150, delay=1)

    assert codes_between(figures, 45, delay=1, work=0, fail=0) == {("endpoint-down", "messages-waiting")}


def test_so_is_one_that_holds_its_messages_and_never_answers():
    figures = play([(0, GOOD)] * 50, 10_000, until=400)

    assert codes_between(figures[:300], 0) == {()}
    assert codes_between(figures, 320) == {("endpoint-down",)}


@pytest.mark.parametrize(
    ("others", "seconds_each", "delay"),
    [
        ([], 0.03, 30),
        ([], 0.03, 1),
        (every(0.2, GOOD, 300), 0.03, 30),
        (every(100, GOOD, 300), 0.03, 1),
        ([(1, GOOD)] * 3000, 20, 30),
        (every(5, GOOD, 300), 4, 30),
    ],
)
def test_one_bad_message_stays_a_note(others, seconds_each, delay):
    figures = play([(10, BAD), *others], seconds_each, until=300, delay=delay)

    assert codes_between(figures, 0, delay=delay) <= {(), ("messages-waiting",)}


def test_a_consumer_that_has_just_taken_many_messages_has_not_rejected_them():
    figures = play([(100, GOOD)] * 3000, 50, until=140, prefetch=3000)

    for now in range(100, 140, 5):
        wanted, live, found = look(figures, now, depth_lag=10)
        assert (found, status.worst_first(wanted, live, found)[0].rejected) == ([], 0)


def codes_with(backlog, retrying=0, consumers=1, **per_step):
    """Give the codes for a classic queue whose counters rose by these amounts in each step, oldest first."""
    totals = {name: Series(tuple(accumulate([0, *rises]))[::-1]) for name, rises in per_step.items()}
    wanted = fleet(delivering([1]))
    live = live_of(wanted)
    history = History(messages=Series((backlog,)), **totals)
    live.queues[WORK] = replace(live.queues[WORK], messages=backlog, consumers=consumers, history=history)
    live.queues[FAIL] = replace(live.queues[FAIL], messages=retrying)
    return [finding.code for finding in verified(wanted, live, config()) if finding.level != "note"]


def test_requeues_are_failures_only_while_nothing_is_acked():
    assert codes_with(500, delivered=[900] * 20, requeued=[900] * 20) == ["endpoint-down"]
    assert codes_with(500, delivered=[905] * 20, requeued=[900] * 20, acked=[5] * 20) == []


def test_a_search_that_puts_every_message_back_is_no_failure_even_when_run_twice():
    searches = [0, 0, 3000, 0, 0, 3000, 0, 0, 0]

    assert codes_with(3000, delivered=[n + 10 for n in searches], acked=[10] * 9) == []
    assert codes_with(3000, consumers=0, delivered=searches) == ["backlog-unread"]


def test_a_client_that_polls_and_rejects_is_failing_too():
    assert codes_with(3000, consumers=0, delivered=[10] * 9) == ["endpoint-down", "backlog-unread"]


def test_the_first_rejections_under_a_short_delay_are_no_block():
    figures = play([(at + 100, BAD) for at, _ in every(0.1, BAD, 50)], 0.001, until=150, delay=1)

    for now in range(100, 150):
        found = look(figures, now, delay=1, counter_lag=10)[2]
        assert "fail-queue-blocked" not in [finding.code for finding in found]


def test_messages_that_a_crash_put_back_hide_no_later_failure():
    delivered, requeued = [3000, *[0] * 9, 3000, *[50] * 20], [*[0] * 10, 3000, *[0] * 20]
    acked = [*[0] * 10, 3000, *[0] * 20]

    assert codes_with(0, 300, delivered=delivered, requeued=requeued, acked=acked) == ["endpoint-down"]


def test_the_failing_org_comes_first_with_its_rejections_a_minute():
    _, live, _ = look(play([(0, BAD)] * 3000, 0.03, until=200), 200)
    both = fleet(delivering([1, 2]))
    live = live_of(both, queues=live.queues)
    live.queues["cus.2.deliver"] = replace(live.queues["cus.2.deliver"], messages=90_000)
    found = verified(both, live, config())

    orgs = status.worst_first(both, live, found)

    assert [(org.id, org.findings[0].code, org.rejected) for org in orgs] == [
        (1, "endpoint-down", 2000),
        (2, "backlog-unread", 0),
    ]


@pytest.mark.parametrize("others", [[], every(2, BAD, 300), every(40, BAD, 300) + every(1, GOOD, 300)])
def test_a_fail_queue_that_lets_nothing_out_is_blocked_though_it_is_never_idle(others):
    figures = play(others, 0.03, until=300, old=5)

    assert all("fail-queue-blocked" in codes for codes in codes_between(figures, 160))


def test_a_burst_of_rejections_behind_a_bad_message_is_no_block():
    figures = play([(0, BAD)] + [(200, BAD)] * 900, 0.001, until=300)

    for now in range(200, 300, 5):
        for lags in ({"depth_lag": 10}, {"counter_lag": 10}):
            assert "fail-queue-blocked" not in [finding.code for finding in look(figures, now, **lags)[2]]


def test_a_steady_flow_of_dead_letters_is_no_block():
    wanted, live, _ = look(play([], 1, until=300, old=9), 300)
    live.queues["org.1.dead"] = replace(live.queues["org.1.dead"], messages=140)

    assert [found.code for found in verified(wanted, live, config())] == ["dead-letters", "messages-waiting"]


def test_on_a_broker_a_failing_consumer_is_told_from_a_bad_message_and_from_a_block(site):
    for org in (1, 2, 3):
        site.add_org(org, custom_action_deliver=True)
    site.configure(retryDelaySeconds=1, orgs={3: {"retryDelaySeconds": 600}})
    build(site)
    channel = site.channel()
    publish(channel, "org.3.fail", *["keeps its long delay"] * 200, key="cus.3.deliver")
    site.configure(orgs=None)
    build(site)
    publish(channel, "org.1.deliver", BAD, GOOD, GOOD)
    publish(channel, "org.2.deliver", *[BAD] * 77)

    def seen():
        time.sleep(2)  # the broker takes a sample only every five seconds
        publish(channel, "org.3.deliver", GOOD, GOOD, BAD)
        orgs = json.loads(site.orgpipes("status", "--format", "json", check=False).stdout)["orgs"]
        assert [(org["id"], org["findings"][0]["code"]) for org in orgs if org["findings"]] == [
            (2, "endpoint-down"),
            (3, "fail-queue-blocked"),
            (1, "messages-waiting"),
        ]
        return orgs

    with consuming(site, [f"cus.{org}.deliver" for org in (1, 2, 3)], lambda body: body == b"good"):
        failing, _, one_bad = eventually(seen, timeout=180)
        site.configure(retryDelaySeconds=60)  # a park must read an org's queues within one delay
        build(site)
        site.orgpipes(*failing["findings"][0]["remedy"].rpartition(": orgpipes ")[2].split())

    assert [site.depth(queue) for queue in ("org.2.parked", "org.2.fail", "cus.2.deliver")] == [77, 0, 0]
    assert failing["rejectedPerMinute"] > 77 > one_bad["rejectedPerMinute"] > 0


def test_dead_letters_that_arrived_long_ago_hide_no_block():
    wanted, live, _ = look(play([], 1, until=300, old=9), 300)
    unchanged = History(messages=Series((140,) * 61))
    live.queues["org.1.dead"] = replace(live.queues["org.1.dead"], messages=140, history=unchanged)

    assert "fail-queue-blocked" in [found.code for found in verified(wanted, live, config())]
