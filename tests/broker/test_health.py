import json

import pytest

from orgpipes.checks.health import sick_broker
from orgpipes.topology.live import Live, LiveExchange, LiveNode, LiveQueue
from orgpipes.topology.policies import catches_unrouted
from orgpipes.topology.values import Binding, Policy
from tests.broker.proxy import answering, editing, omitting
from tests.broker.support import add_user, proxy_for, read
from tests.support.site import eventually
from tests.topology.support import build, config, delivering, fleet


def found(live):
    findings = list(sick_broker(fleet(delivering([1])), live, config().settings))
    assert all(finding.org is None for finding in findings)
    return [(finding.level, finding.code, finding.object) for finding in findings]


def test_nodes_that_are_down_or_partitioned_are_errors():
    nodes = (
        LiveNode("a", cut_off_from=("b",)),
        LiveNode("b", is_running=False, serves_vhost=False),
        LiveNode("c", serves_vhost=False),
        LiveNode("d"),
    )
    assert found(Live("4.2.5", nodes=nodes)) == [
        ("error", "partition", "node a"),
        ("error", "node-down", "node b"),
        ("error", "node-down", "node c"),
    ]


def test_our_queues_that_are_down_make_one_finding_for_each_state():
    queues = {f"org.{org}.fail": LiveQueue(down_state="down") for org in range(1, 8)}
    queues |= {name: LiveQueue(down_state="minority") for name in ("system.deliver", "someone-elses")}
    assert found(Live("4.2.5", queues=queues | {"cus.1.deliver": LiveQueue()})) == [
        ("error", "queue-down", "org.1.fail, org.2.fail, org.3.fail, org.4.fail, org.5.fail and 2 more"),
        ("error", "queue-down", "system.deliver"),
    ]


@pytest.fixture
def alarms(servers):
    limits = (
        "rabbit_disk_monitor:set_disk_free_limit({}), vm_memory_monitor:set_vm_memory_high_watermark({})."
    )
    try:
        servers.rabbitmq.rabbitmqctl("eval", limits.format(2**60, 0.0001))
        yield
    finally:
        servers.rabbitmq.rabbitmqctl("eval", limits.format(50_000_000, 0.6))
        with servers.rabbitmq.api() as api:
            eventually(lambda: api.get("health/checks/alarms").is_success)


def test_a_disk_and_a_memory_alarm_fail_verify_for_any_user(site, alarms):
    both = [
        ("error", "broker-alarm", f"{kind} alarm on sandbox@localhost") for kind in ("disk space", "memory")
    ]
    eventually(lambda: found(read(site)) == both)

    plain_user = add_user(site, "plain", "management")
    assert found(read(site, **plain_user)) == [*both, ("note", "health-hidden", "the broker")]
    gateway = answering("/api/health", 503, html="<p>Back soon</p>")
    eventually(lambda: found(read(site, gateway)) == both)
    assert read(site, gateway, **plain_user).unreadable == ("alarms", "stopped nodes", "network partitions")

    site.add_org(1)
    done = site.orgpipes(
        "verify", "--format", "json", "--ignore", "missing-object", "--ignore", "missing-route", check=False
    )
    assert done.returncode == 1
    assert [finding["code"] for finding in json.loads(done.stdout)["findings"]] == ["broker-alarm"] * 2


def test_a_healthy_broker_has_no_findings_and_a_partition_is_read_from_its_nodes(site):
    assert found(read(site, **add_user(site, "monitor", "monitoring"))) == []
    partitioned = editing("/api/nodes", lambda row: row.update(partitions=["other@localhost"]))
    assert found(read(site, partitioned)) == [("error", "partition", "node sandbox@localhost")]


def test_a_broker_that_keeps_no_statistics_fails_every_report_with_the_cause(site):
    site.add_org(1, custom_action_deliver=True)
    build(site)
    rules = editing("/api/overview", lambda row: row.update(disable_stats=True)), omitting("partitions")

    with proxy_for(site, *rules) as proxy:
        for command in (["verify"], ["status"], ["doctor", "--read-only"]):
            done = site.orgpipes(*command, env={"RABBITMQ_ENDPOINT": proxy.endpoint}, check=False)
            assert (done.returncode, "disable_metrics_collector" in done.stdout) == (1, True)
            assert "monitoring tag" not in done.stdout
    no_rates = editing("/api/overview", lambda row: row.update(rates_mode="none"))
    assert found(read(site, no_rates)) == [("warning", "statistics-off", "the broker")]


def test_a_vhost_that_has_stopped_is_seen_with_its_queues_by_any_user(site):
    site.api.put(
        f"queues/{site.vhost}/org.1.fail", json={"durable": True, "arguments": {"x-queue-type": "classic"}}
    )
    plain_user = add_user(site, "plain", "management")

    site.servers.rabbitmq.rabbitmqctl(
        "eval", f'rabbit_vhost_sup_sup:stop_and_delete_vhost(<<"{site.vhost}">>).'
    )

    sick = [("error", "node-down", "node sandbox@localhost"), ("error", "queue-down", "org.1.fail")]
    eventually(lambda: found(read(site, **plain_user))[:2] == sick)


def test_an_exchange_catches_unrouted_messages_only_when_they_are_sure_to_reach_the_queue():
    def catches(*policies, arguments=(), bound=True):
        exchanges = {
            "org.1.retry": LiveExchange("direct", arguments),
            "orgpipes.unrouted": LiveExchange("fanout"),
        }
        bindings = frozenset([Binding("orgpipes.unrouted", "orgpipes.unrouted", "")] if bound else [])
        return catches_unrouted(
            "org.1.retry", Live("4.2.5", exchanges=exchanges, bindings=bindings, policies=policies)
        )

    alternate = (("alternate-exchange", "orgpipes.unrouted"),)
    ours = Policy("ours", r"\.retry$", 5, alternate, "exchanges")

    assert catches(ours) and catches(arguments=alternate)
    assert catches(ours, Policy("weaker", "", 4, (), "all"), Policy("for-queues", "", 9, ()))
    assert not catches() and not catches(ours, bound=False)
    assert not catches(ours, Policy("tied", "", 5, (), "all"))
    assert not catches(ours, arguments=(("alternate-exchange", "theirs"),))
