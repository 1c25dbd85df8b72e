from dataclasses import replace

from orgpipes.checks import health
from orgpipes.config.stack import Settings
from orgpipes.routes import Database, Org
from orgpipes.topology.fleet import fleet_for
from orgpipes.topology.live import Live, LiveQueue
from tests.topology.support import config, delivering, fleet, live_of, verified


def findings(check, live, **keys):
    settings = Settings.model_validate(keys)
    fleet = fleet_for(Database(orgs=(Org(id=1), Org(id=2), Org(id=3))), settings)
    return [(f.level, f.code, f.object, f.fact) for f in check(fleet, live, settings)]


def test_waiting_parked_and_unrouted_messages_are_counted():
    depths = {"org.1.fail": 200, "org.2.fail": 0, "org.3.fail": None, "org.9.parked": 1}
    depths["orgpipes.unrouted"] = 3
    live = Live("4.2.5", queues={name: LiveQueue(messages=depth) for name, depth in depths.items()})
    live.queues["org.1.mtt.fail"] = LiveQueue((("x-dead-letter-exchange", "org.1.mtt.retry"),), messages=4)

    assert findings(health.backlogs, live) == [
        ("note", "messages-waiting", "org.1.fail", "holds 200 rejected messages."),
        ("note", "messages-waiting", "org.1.mtt.fail", "holds 4 rejected messages."),
        ("note", "messages-parked", "org.9.parked", "holds 1 message that nothing retries."),
    ]
    assert findings(health.unrouted_messages, live) == [
        ("warning", "unrouted-messages", "orgpipes.unrouted", "holds 3 messages that found no route.")
    ]
    assert findings(health.unrouted_messages, Live("4.2.5", queues={"orgpipes.unrouted": LiveQueue()})) == []


def test_a_retry_limit_is_refused_for_a_fail_queue_that_is_or_will_be_a_quorum_queue():
    queues = {"org.1.fail": LiveQueue(type="classic"), "org.2.fail": LiveQueue(type="quorum")}
    queues["orgpipes.retry-limit.4f1c"] = LiveQueue()
    live = Live("4.2.5", default_queue_type="quorum", queues=queues)

    def refused(**keys):
        return [name for _, _, name, _ in findings(health.unapplied_retry_limits, live, **keys)]

    assert refused() == []
    assert refused(retryLimit=5) == ["org.2.fail", "org.3.fail"]
    assert refused(retryLimit=5, orgs={2: {"retryLimit": 0}}) == ["org.3.fail"]


def test_a_retry_limit_that_no_watcher_applies_is_a_warning():
    def found(*queues, **keys):
        live = Live("4.2.5", queues=dict.fromkeys(queues, LiveQueue()))
        return findings(health.unapplied_retry_limits, live, **keys)

    fact = "is set for 1 org, but no watcher applies it, so nothing is parked."
    assert found(orgs={2: {"retryLimit": 3}}) == [("warning", "retry-limit-unapplied", "retryLimit", fact)]
    assert found() == found("orgpipes.retry-limit.4f1c", retryLimit=3) == []


def test_any_queue_of_an_org_that_nobody_reads_is_a_warning_and_so_is_a_full_system_queue():
    depths = {"cus.1.dropped": 50, "wrk.2.mtt": 1, "cus.3.empty": 0, "cus.9.deliver": 5, "theirs": 5}

    def unread(**more):
        queues = {name: LiveQueue(messages=depth) for name, depth in (depths | more).items()}
        queues["cus.3.read"] = LiveQueue(messages=5, consumers=1)
        return [name for _, _, name, _ in findings(health.backlogs, Live("4.2.5", queues=queues))]

    assert unread(**{"system.deliver": 12}) == ["cus.1.dropped", "wrk.2.mtt"]
    assert unread(**{"system.deliver": 20_000}) == ["cus.1.dropped", "wrk.2.mtt", "system.deliver"]


def test_a_queue_that_held_messages_when_it_got_its_delay_is_blocked_at_once():
    wanted = fleet(delivering([1]))
    live = live_of(wanted)
    live.queues["org.1.fail"] = replace(live.queues["org.1.fail"], messages=3)
    live = replace(live, records=live.records | {"v1 blocked org=1 until=cleared"})

    blocked, note = verified(wanted, live, config())

    assert (blocked.code, note.fact) == ("fail-queue-blocked", "holds 3 rejected messages.")
    assert blocked.remedy.endswith(": orgpipes deploy")
