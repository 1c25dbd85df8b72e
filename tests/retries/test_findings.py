from dataclasses import replace
from types import SimpleNamespace

import pytest

from orgpipes.broker.history import is_circulating
from orgpipes.checks import backlogs
from orgpipes.retries import places
from orgpipes.retries.limits import looks_blocked
from orgpipes.retries.tally import without_a_delay
from orgpipes.settings.stack import Settings
from orgpipes.topology.fleet import fleet_for
from orgpipes.topology.live import Live, LiveQueue
from orgpipes.topology.orgs import Database, Org
from tests.topology.support import config, delivering, fleet, live_of, verified


def findings(check, live, **keys):
    settings = Settings.model_validate(keys)
    fleet = fleet_for(Database(orgs=(Org(id=1), Org(id=2), Org(id=3))), settings)
    return [(f.level, f.code, f.object, f.fact) for f in check(fleet, live, settings)]


def test_waiting_parked_and_unrouted_messages_are_counted():
    depths = {"org.1.fail": 200, "org.2.fail": 0, "org.3.fail": None, "org.1.mtt.fail": 4, "org.9.parked": 1}
    depths["orgpipes.unrouted"] = 3
    live = Live("4.2.5", queues={name: LiveQueue(messages=depth) for name, depth in depths.items()})

    assert findings(backlogs.failed_messages, live) == [
        ("note", "messages-waiting", "org.1.fail", "holds 200 messages to be retried."),
        ("note", "messages-parked", "org.9.parked", "holds 1 message that nothing retries."),
    ]
    assert findings(backlogs.unrouted_messages, live) == [
        ("warning", "unrouted-messages", "orgpipes.unrouted", "holds 3 messages that found no route.")
    ]
    assert (
        findings(backlogs.unrouted_messages, Live("4.2.5", queues={"orgpipes.unrouted": LiveQueue()})) == []
    )


def test_a_retry_limit_is_refused_for_a_fail_queue_that_is_or_will_be_a_quorum_queue():
    queues = {"org.1.fail": LiveQueue(type="classic"), "org.2.fail": LiveQueue(type="quorum")}
    live = Live("4.2.5", default_queue_type="quorum", queues=queues)

    def refused(**keys):
        return [name for _, _, name, _ in findings(backlogs.refused_retry_limits, live, **keys)]

    assert refused() == []
    assert refused(retryLimit=5) == ["org.2.fail", "org.3.fail"]
    assert refused(retryLimit=5, orgs={2: {"retryLimit": 0}}) == ["org.3.fail"]


def samples(values):
    """From the oldest on, five seconds apart. The first value holds for all the time before."""
    return [{"sample": n, "timestamp": 10**6 - 5000 * age} for age, n in enumerate(reversed(values))]


@pytest.mark.parametrize(
    ("lengths", "counters", "expected"),
    [
        ([0, *[77] * 9], {"deliver": [0, *[77] * 6, *[154] * 3]}, True),  # the first retry has failed
        ([9, 10, 20, 30, 40, 50, 60, 70, 80], {"get": [0, 10, 30, 60, 100, 150, 210, 280, 360]}, True),
        ([5, 5, 15, 25, 35, 45, 55, 65, 75], {"deliver": [0, 10, 20, 30, 40, 50, 60, 70, 80]}, False),
        ([5] * 9, {"deliver": [*[0] * 8, 900]}, None),  # the length does not show this burst yet
        ([5] * 9, {"deliver": [0, 900, 900], "ack": [0, 890, 890], "unacked": [10]}, None),
        ([5] * 9, {"deliver": [0, 900, 900], "redeliver": [0, 899, 899], "unacked": [1]}, None),
        ([5] * 9, {}, None),
    ],
)
def test_messages_circulate_when_there_are_more_rejections_than_growth(lengths, counters, expected):
    stats = {f"{name}_details": {"samples": samples(values)} for name, values in counters.items()}
    row = {
        "consumers": 1,
        "message_stats": stats,
        "messages_unacknowledged_details": stats.get("unacked_details"),
    }

    assert is_circulating(samples(lengths), [row], round_seconds=35) is expected


@pytest.mark.parametrize(
    ("deliver", "redeliver", "ack", "expected"),
    [
        (154, 154, 0, True),  # RabbitMQ marks each retry as redelivered
        (1154, 154, 998, None),  # among healthy traffic, these may be requeues
        (20, 10, 0, False),  # ten new ones, each requeued once and then rejected
    ],
)
def test_a_quorum_queue_counts_retries_and_requeues_alike(deliver, redeliver, ack, expected):
    totals = {"deliver": deliver, "redeliver": redeliver, "ack": ack}
    stats = {f"{name}_details": {"samples": samples([0, n, n])} for name, n in totals.items()}
    row = {"type": "quorum", "consumers": 1, "message_stats": stats}

    assert is_circulating(samples([*[77] * 8, 87]), [row], round_seconds=35) is expected


@pytest.mark.parametrize(
    ("is_circulating", "code", "remedy"),
    [
        (True, "fail-queue-stalled", "Fix the consumer"),
        (False, "fail-queue-blocked", "Send the rest back"),
        (None, "fail-queue-stalled", "Send the rest back"),
    ],
)
def test_the_findings_agree_with_what_the_commands_will_read(is_circulating, code, remedy):
    delay = (("x-message-ttl", "30000"),)
    queue = LiveQueue(delay, messages=77, unshrunk_seconds=75, is_circulating=is_circulating)
    live, settings = Live("4.2.5", queues={"org.1.fail": queue}), Settings()

    (finding,) = backlogs.stuck_fail_queues(fleet_for(Database(orgs=(Org(id=1),)), settings), live, settings)

    assert (finding.code, remedy in finding.remedy) == (code, True)
    assert looks_blocked(live, "org.1.fail") is not bool(is_circulating)


def test_a_steady_flow_of_dead_letters_is_no_stalled_fail_queue():
    wanted = fleet(delivering([1]))
    live = live_of(wanted, queues={"org.1.dead": LiveQueue(messages=140)})
    live.queues["org.1.fail"] = replace(live.queues["org.1.fail"], messages=9, unshrunk_seconds=500)
    assert [found.code for found in verified(wanted, live, config())] == ["dead-letters", "messages-waiting"]


def test_a_withheld_delay_is_named_beside_the_orgs_messages():
    wanted = fleet(delivering([1, 2])).with_policies([1], config().settings, ())
    live = live_of(wanted, queues={f"org.{org}.fail": LiveQueue(messages=3) for org in (1, 2)})
    (note,) = without_a_delay(SimpleNamespace(live=live), [1, 2])
    assert note.startswith("org.1.fail has no retry delay")


def test_a_hand_made_queue_with_the_name_of_ours_is_not_taken_for_parked_messages():
    live = Live(
        "4.2.5", queues={"org.7.dead": LiveQueue((("x-max-length", "9"),)), "org.8.dead": LiveQueue()}
    )
    assert [places.ours(live, org, places.parking_queues(org)) for org in (7, 8)] == [
        ["org.7.parked"],
        ["org.8.parked", "org.8.dead"],
    ]
