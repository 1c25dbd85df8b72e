"""Three nodes with quorum queues. One is killed in the middle of a command, and the messages are counted."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pika
import pytest

from orgpipes.sandbox import postgres, rabbitmq
from orgpipes.sandbox.processes import Processes, end
from orgpipes.sandbox.servers import Servers
from tests.broker.support import proxy_for
from tests.support.site import Site, eventually

pytestmark = pytest.mark.cluster
PERSISTENT = pika.BasicProperties(delivery_mode=2)
# orgpipes.unrouted is a classic queue, which lives on the node that created it.
NODE_3_IS_DOWN = {("node-down", "node sandbox3@localhost"), ("queue-down", "orgpipes.unrouted")}
RELEASE = ("retries", "release", "--org", "1", "--apply")


@dataclass(frozen=True)
class Cluster(Servers):
    """`rabbitmq` is the first node, which the tests read from and never kill."""

    processes: Processes
    nodes: list

    def kill(self, number):
        end(self.processes.running(f"rabbitmq{number}"))

    def restart(self, number):
        node = self.nodes[number - 1]
        self.processes.spawn(f"rabbitmq{number}", ["rabbitmq-server"], env=node.node_env)
        rabbitmq.wait_until_ready(self.processes, f"rabbitmq{number}", node)

    def kill_at(self, number, method, text, occurrence=1):
        """Make a proxy rule that kills a node just before a request goes on."""
        seen = iter(range(1, 10**6))

        def rule(request, forward):
            if request.method == method and text in request.path and next(seen) == occurrence:
                self.kill(number)
            return forward(request)

        return rule


@pytest.fixture
def servers():
    with Processes.create() as processes:
        nodes = rabbitmq.start_cluster(processes, 3, queue_type="quorum")
        for node in nodes:
            with node.api() as api:
                eventually(lambda: [row["running"] for row in api.get("nodes").json()] == [True] * 3)
        yield Cluster(postgres.start(processes), nodes[0], processes, nodes)


@pytest.fixture
def site(tmp_path, tools, prepared_stack, servers):
    """It is not cleared away, as deleting a vhost waits for the dead node. It goes with the cluster."""
    return Site(tmp_path, tools, prepared_stack, servers)


def errors(site, **env):
    done = site.orgpipes("verify", "--format", "json", check=False, env=env)
    assert done.returncode in (0, 1), done.stderr
    findings = json.loads(done.stdout)["findings"]
    return {(finding["code"], finding["object"]) for finding in findings if finding["level"] == "error"}


def publish(channel, exchange, count):
    for number in range(count):
        channel.basic_publish(exchange, "petition.delta", str(number), PERSISTENT, mandatory=True)


def take_all(site, queue, settle):
    """Consume a queue to its end, and return how often each body came."""
    bodies, channel = Counter(), site.channel()
    waiting = site.depth(queue)
    if waiting:
        for method, _, body in channel.consume(queue):
            bodies[int(body)] += 1
            settle(channel, method.delivery_tag)
            if bodies.total() == waiting:
                break
    channel.close()
    return bodies


def ack(channel, tag):
    channel.basic_ack(tag)


def reject(channel, tag):
    channel.basic_reject(tag, requeue=False)


def test_a_deploy_that_loses_a_node_keeps_the_messages_and_is_completed_by_the_next(site, servers):
    site.add_org(1, custom_action_deliver=True)
    site.orgpipes("deploy", env=servers.nodes[2].env(site.vhost))  # so that node 3 leads org 1's queues
    publish(site.channel(), "org.1.deliver", 200)
    for org in range(2, 8):
        site.add_org(org, custom_action_deliver=True)

    with proxy_for(site, servers.kill_at(3, "PUT", "/api/queues/", occurrence=4)) as proxy:
        first = site.orgpipes("deploy", env={"RABBITMQ_ENDPOINT": proxy.endpoint}, check=False)
    second = site.orgpipes("deploy", check=False)

    assert not servers.processes.running("rabbitmq3")
    assert "Traceback" not in first.stderr + second.stderr
    assert site.routes() == {(f"org.{org}.deliver", f"cus.{org}.deliver") for org in range(1, 8)}
    assert errors(site) == NODE_3_IS_DOWN
    assert take_all(site, "cus.1.deliver", ack) == Counter(range(200))
    for org in range(2, 8):
        publish(site.channel(), f"org.{org}.deliver", 1)
        assert site.depth(f"cus.{org}.deliver") == 1


def test_verify_sees_another_nodes_alarm_a_lost_node_and_a_lost_majority(site, servers):
    site.add_org(1, custom_action_deliver=True)
    site.orgpipes("deploy", env=servers.nodes[2].env(site.vhost))
    publish(site.channel(), "org.1.deliver", 200)
    assert errors(site) == set()

    servers.nodes[2].rabbitmqctl("set_disk_free_limit", str(2**60))
    assert errors(site) == {("broker-alarm", "disk space alarm on sandbox3@localhost")}

    with proxy_for(site, servers.kill_at(3, "GET", "/api/queues/")) as proxy:
        assert ("node-down", "node sandbox3@localhost") in errors(site, RABBITMQ_ENDPOINT=proxy.endpoint)
    eventually(lambda: errors(site) == NODE_3_IS_DOWN)
    assert site.depth("cus.1.deliver") == 200

    servers.nodes[1].rabbitmqctl("stop_app")
    found = errors(site)
    servers.nodes[1].rabbitmqctl("start_app")
    assert ("node-down", "node sandbox2@localhost") in found
    assert any(code == "queue-down" and "cus.1.deliver" in queues for code, queues in found)
    assert take_all(site, "cus.1.deliver", ack) == Counter(range(200))


def fill_fail_queue(site, servers, count):
    """Leave rejected messages in org.1.fail, which node 3 leads."""
    site.add_org(1, custom_action_deliver=True)
    site.configure(retryDelaySeconds=3600)
    site.orgpipes("deploy", env=servers.nodes[2].env(site.vhost))
    assert site.api.get(f"queues/{site.vhost}/org.1.fail").json()["leader"] == "sandbox3@localhost"
    with pika.BlockingConnection(pika.URLParameters(site.env["AMQP_URL"])) as unconfirmed:
        publish(unconfirmed.channel(), "org.1.deliver", count)
    eventually(lambda: site.depth("cus.1.deliver") == count)
    take_all(site, "cus.1.deliver", reject)
    eventually(lambda: site.depth("org.1.fail") == count)


def release_while_node_3_is_killed(site, servers, through):
    with ThreadPoolExecutor() as pool:
        release = pool.submit(site.orgpipes, *RELEASE, env=through.env(site.vhost), check=False)
        eventually(lambda: release.done() or site.depth("cus.1.deliver"), 120)
        assert not release.done(), release.result()
        servers.kill(3)
    assert "Traceback" not in release.result().stderr
    return release.result()


def doubles_after_all_arrived(site, count):
    bodies = take_all(site, "cus.1.deliver", ack)
    assert bodies.keys() == set(range(count))
    assert site.depth("org.1.fail") == 0
    return bodies.total() - count


def test_a_release_that_loses_the_queues_leader_loses_no_message(site, servers):
    fill_fail_queue(site, servers, 5000)

    release_while_node_3_is_killed(site, servers, through=servers.nodes[0])
    # Until it has a new leader the queue is down, and a run says to run again.
    eventually(lambda: site.orgpipes(*RELEASE), timeout=60)

    assert doubles_after_all_arrived(site, 5000) <= 1000


def test_a_release_that_loses_its_own_node_loses_no_message(site, servers):
    fill_fail_queue(site, servers, 5000)

    first = release_while_node_3_is_killed(site, servers, through=servers.nodes[2])
    assert first.returncode == 1 and "No message was lost" in first.stdout
    # The queue counts the dead reader as a consumer until its node is back.
    blocked = site.orgpipes(*RELEASE, check=False)
    servers.restart(3)
    site.orgpipes(*RELEASE)

    assert doubles_after_all_arrived(site, 5000) <= 1000
    assert blocked.returncode and "start sandbox3@localhost" in (blocked.stdout + blocked.stderr).lower()


def test_a_release_waits_for_a_replica_that_lags(site, servers):
    fill_fail_queue(site, servers, 100)
    replica = f"'{site.vhost}_org.1.fail'"  # its Erlang process, which delivers to this node's consumers

    servers.rabbitmq.rabbitmqctl("eval", f"sys:suspend({replica}).")
    with ThreadPoolExecutor() as pool:
        release = pool.submit(
            site.orgpipes, *RELEASE, env={"RABBITMQ_ENDPOINT": servers.nodes[2].env("")["RABBITMQ_ENDPOINT"]}
        )
        leader = pika.BlockingConnection(pika.URLParameters(servers.nodes[2].env(site.vhost)["AMQP_URL"]))
        with leader, leader.channel() as channel:
            eventually(
                lambda: (
                    release.done() or channel.queue_declare("org.1.fail", passive=True).method.consumer_count
                )
            )
        servers.rabbitmq.rabbitmqctl("eval", f"timer:sleep(1000), sys:resume({replica}).")

    assert "Released 100 messages" in release.result().stdout
    assert doubles_after_all_arrived(site, 100) == 0
