"""`orgpipes watch --apply` as a process, beside publishers, deploys and servers that restart."""

import signal
import threading
import time
from contextlib import suppress

import httpx
import pika
import psycopg
import pytest

from orgpipes.sandbox import servers as sandbox_servers
from orgpipes.sandbox.processes import Processes, end
from tests.broker.proxy import Proxy
from tests.support import proca
from tests.support.site import Site, eventually
from tests.topology.support import drain, publish, reject

APPLY = ("--apply", "--metrics", "127.0.0.1:PORT")
DELIVER = ("org.1.deliver", "cus.1.deliver")


class Publisher:
    """Sends numbered messages to one exchange, and carries on when it is missing, as Proca does."""

    def __init__(self, site, exchange):
        self.connection, self.exchange, self.sent = site.channel().connection, exchange, 0
        self.channel = None

    def send(self, number):
        for _ in range(number):
            if self.channel is None or self.channel.is_closed:
                self.channel = self.connection.channel()
                self.channel.confirm_delivery()
            with suppress(pika.exceptions.ChannelClosedByBroker):
                publish(self.channel, self.exchange, str(self.sent))
            self.sent += 1
            time.sleep(0.005)

    def send_until(self, done):
        eventually(lambda: self.send(20) or done())
        self.send(20)


def numbers(channel, queue):
    return [int(body) for body in drain(channel, queue)]


def test_a_publisher_runs_through_an_onboarding_and_a_campaigns_flag_change(site, start_watch):
    site.add_org(1, email="ses")
    watch = start_watch(site, "--apply", "--broker-interval", "3600", "--at-start", "--", "true")
    watch.says("It succeeded")
    watch.says("org.1.event -> system.deliver")
    channel = site.channel()

    signatures = Publisher(site, "org.2.deliver")
    signatures.send(5)
    site.add_org(2, custom_action_deliver=True)
    signatures.send_until(lambda: ("org.2.deliver", "cus.2.deliver") in site.routes())
    arrived = numbers(channel, "cus.2.deliver")
    assert 5 <= arrived[0] <= signatures.sent - 20
    assert arrived == list(range(arrived[0], signatures.sent))

    confirmations = Publisher(site, "org.1.confirm.supporter")
    confirmations.send(5)
    site.sql("INSERT INTO campaigns (org_id, supporter_confirm) VALUES (1, true)")
    confirmations.send_until(lambda: ("org.1.confirm.supporter", "wrk.1.email.supporter") in site.routes())
    kept, routed = numbers(channel, "orgpipes.unrouted"), numbers(channel, "wrk.1.email.supporter")
    assert len(kept) >= 5
    assert len(routed) >= 20
    assert kept + routed == list(range(confirmations.sent))

    watch.says("org.1.confirm.supporter -> wrk.1.email.supporter")
    last = watch.audit()[-1]
    assert (last["org"], last["queue"], last["count"]) == (1, "wrk.1.email.supporter", 1)
    watch.send_signal(signal.SIGINT)
    assert watch.exit_code() == 130


def test_two_copies_and_a_deploy_that_unbinds_end_in_the_right_topology(site, start_watch):
    site.add_org(1, custom_action_deliver=True)
    recording = start_watch(site, *APPLY, "--", "orgpipes", "deploy", wait=False)
    second = start_watch(site, *APPLY)
    recording.says("Watching")
    eventually(lambda: site.routes() == {DELIVER})
    publish(site.channel(), "org.1.deliver", "signature")

    site.set_org(1, custom_action_deliver=False, push="sqs")
    recording.says("It succeeded")
    recording.wait_for_a_whole_look()
    second.wait_for_a_whole_look()
    assert site.routes() == {("org.1.deliver", "wrk.1.sqs")}
    assert site.depth("cus.1.deliver") == 1
    assert "refused]" not in recording.log() + second.log()


def test_a_deleted_route_is_restored_unless_the_config_has_dropped_it(site, start_watch):
    def unbind(queue):
        site.channel().queue_unbind(queue, "org.1.deliver", "#")

    site.add_org(1, custom_action_deliver=True)
    site.configure(orgs={"1": {"extraQueues": [{"name": "cus.1.copy", "exchanges": ["deliver"]}]}})
    watch = start_watch(site, *APPLY)
    eventually(lambda: site.routes() == {DELIVER, ("org.1.deliver", "cus.1.copy")})
    unbind("cus.1.copy")
    eventually(lambda: ("org.1.deliver", "cus.1.copy") in site.routes())

    site.configure(orgs=None, retryDelaySecs=5)
    watch.says("Unknown key 'retryDelaySecs'")
    assert watch.metrics()['source_up{source="config"}'] == 0
    site.configure(retryDelaySecs=None)
    watch.says("The stack config has changed.")
    watch.wait_for_a_whole_look()
    unbind("cus.1.copy")
    unbind("cus.1.deliver")
    eventually(lambda: DELIVER in site.routes())
    watch.wait_for_a_whole_look()
    assert site.routes() == {DELIVER}


def test_a_backlog_moves_its_org_to_a_tier_and_a_poison_message_is_parked(site, start_watch):
    site.add_org(1, custom_action_deliver=True)
    site.add_org(2, custom_action_deliver=True)
    site.configure(
        retryDelaySeconds=300,  # so that the backlog lasts
        retryBackoff=[{"depth": 3, "delaySeconds": 600}],
        orgs={"2": {"retryLimit": 2, "retryDelaySeconds": 1}},
    )
    watch = start_watch(site, *APPLY)
    eventually(lambda: len(site.routes()) == 2)
    channel = site.channel()
    publish(channel, "org.1.deliver", "a", "b", "c")
    for _ in range(3):
        reject(channel, "cus.1.deliver")
    publish(channel, "org.2.deliver", "poison")

    def consume():
        publish(channel, "org.2.deliver", "good", "good")
        while (got := channel.basic_get("cus.2.deliver"))[0]:
            tag, body = got[0].delivery_tag, got[2]
            channel.basic_ack(tag) if body == b"good" else channel.basic_reject(tag, requeue=False)
        return watch.metrics().get('parked_messages{org="2"}')

    eventually(consume, timeout=90)
    assert eventually(lambda: drain(channel, "org.2.parked")) == [b"poison"]  # the count holds it briefly
    tier = f"policies/{site.vhost}/orgpipes-retry-600s"  # it waits for the fail queue's statistics
    eventually(lambda: site.api.get(tier).json().get("pattern") == r"^org\.(1)\.fail$")


def test_a_message_that_goes_round_between_two_looks_is_parked(site, start_watch):
    site.add_org(1, custom_action_deliver=True)
    site.configure(retryLimit=3, retryDelaySeconds=1)
    watch = start_watch(site, "--apply", "--broker-interval", "3600")  # so no statistics ever show it
    watch.says("org.1.deliver -> cus.1.deliver")
    channel = site.channel()
    publish(channel, "org.1.deliver", "poison")

    def consume():
        if method := channel.basic_get("cus.1.deliver")[0]:
            channel.basic_reject(method.delivery_tag, requeue=False)
        return any(line["action"] == "retry-limit" for line in watch.audit())

    def markers():
        rows = site.api.get(f"queues/{site.vhost}").json()
        return [row["name"] for row in rows if row["name"].startswith("orgpipes.retry-limit.")]

    eventually(consume, timeout=90)
    assert drain(channel, "org.1.parked") == [b"poison"]
    assert len(markers()) == 1
    watch.process.kill()
    eventually(lambda: not markers())


def test_an_org_that_proca_declared_first_gets_its_early_rejections_retried(site, start_watch):
    site.add_org(1)
    watch = start_watch(site, "--apply", "--broker-interval", "3600")
    watch.says("org.1.event -> system.deliver")
    channel = site.channel()
    proca.declare(channel, 2, ("deliver", "cus.N.deliver"))
    publish(channel, "org.2.deliver", "early")
    reject(channel, "cus.2.deliver")
    eventually(lambda: site.depth("org.2.fail") == 1)

    site.add_org(2, custom_action_deliver=True)
    watch.says("org.2.fail: 0 parked, 1 retried.")
    assert (site.depth("org.2.fail"), drain(channel, "cus.2.deliver")) == (0, [b"early"])


def test_health_fails_while_writes_are_refused(site, start_watch):
    refusing = threading.Event()

    def refuse_writes(request, forward):
        return httpx.Response(403) if refusing.is_set() and request.method != "GET" else forward(request)

    site.add_org(1)
    with Proxy(site.env["RABBITMQ_ENDPOINT"], refuse_writes) as proxy:
        watch = start_watch(site, *APPLY, env={"RABBITMQ_ENDPOINT": proxy.endpoint})
        watch.says("org.1.event -> system.deliver")
        refusing.set()
        site.set_org(1, custom_action_deliver=True)
        eventually(lambda: watch.get("/healthz").text == "down: writes\n")
        assert watch.metrics()['source_up{source="writes"}'] == 0
        refusing.clear()
        eventually(lambda: watch.get("/healthz").status_code == 200)
    assert site.routes() == {DELIVER}


class RestartableProcesses(Processes):
    commands = {}  # noqa: RUF012

    def spawn(self, name, *arguments, **options):
        self.commands[name] = arguments, options
        super().spawn(name, *arguments, **options)

    def start_again(self, name):
        arguments, options = self.commands[name]
        self.spawn(name, *arguments, **options)


@pytest.fixture
def own_servers():
    with RestartableProcesses.create() as processes:
        yield processes, sandbox_servers.start(processes)


def test_it_outlasts_restarts_of_both_servers(own_servers, tmp_path, tools, prepared_stack, start_watch):
    processes, servers = own_servers
    site = Site(tmp_path, tools, prepared_stack, servers)
    site.add_org(1, custom_action_deliver=True)
    watch = start_watch(site, *APPLY)
    retrying = 'retrying_messages{org="1"}'
    eventually(lambda: site.routes() == {DELIVER} and retrying in watch.metrics())

    end(processes.running("postgres"), signal.SIGINT)
    watch.says("Cannot read Postgres")
    eventually(lambda: watch.get("/healthz").status_code == 503)
    down = watch.metrics()
    assert down['source_up{source="database"}'] == 0
    assert not any(series.startswith("findings") for series in down)
    processes.start_again("postgres")
    processes.wait_for("postgres", lambda: servers.postgres.connect().close(), psycopg.OperationalError)
    watch.says("The database is back.")

    end(processes.running("rabbitmq"), signal.SIGTERM)
    eventually(lambda: watch.metrics()['source_up{source="broker"}'] == 0)
    assert not any("_messages" in series for series in watch.metrics())
    site.add_org(2, push="sqs")
    processes.start_again("rabbitmq")
    watch.says("binding org.2.deliver -> wrk.2.sqs")
    assert site.routes() == {DELIVER, ("org.2.deliver", "wrk.2.sqs")}
    eventually(lambda: watch.metrics()['source_up{source="broker"}'] == 1)
    eventually(lambda: watch.get("/healthz").status_code == 200)
    site.close()
