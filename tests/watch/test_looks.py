"""A watcher at its own pace: what it notices, what it leaves alone, and what a frozen broker does to it."""

import json
import signal
import threading
import time
from functools import partial

import httpx
import pytest

from orgpipes.topology.fleet import delays_for
from orgpipes.topology.live import History, Live, LiveQueue, Series
from orgpipes.watch.broker import Pace
from tests.broker.proxy import Proxy
from tests.support import proca
from tests.support.site import eventually
from tests.topology.support import config

APPLY = ("--apply", "--metrics", "127.0.0.1:PORT")
LAST_POLL = 'source_last_success_timestamp_seconds{source="database"}'
SOONER_THAN_A_FULL_LOOK = 20


def test_the_pause_follows_the_cheapest_recent_look_within_its_bounds():
    times, pauses = [], []
    pace = Pace(2, 30, 80, clock=times.pop)
    for seconds in (0.0625, 9, 9, 9, 9, 9, 0.01):
        times += [seconds, 0]
        with pace.timing():
            pass
        pauses.append(pace.pause)
    assert pauses == [5, 5, 5, 5, 5, 30, 2]


def test_whatever_is_unbound_is_soon_back_unless_its_flag_has_gone_off(site, start_watch):
    def everything():
        rows = site.api.get(f"bindings/{site.vhost}").json()
        policies = {row["name"] for row in site.api.get(f"policies/{site.vhost}").json()}
        return {(row["source"], row["destination"], row["properties_key"]) for row in rows} | policies

    site.add_org(1, custom_action_deliver=True, push="sqs")
    # It polls once, so only a read of the database after the broker can show it the flag.
    watch = start_watch(site, "--apply", "--interval", "3600", own_pace=True)
    watch.says("org.1.deliver -> cus.1.deliver")
    eventually(lambda: any(each[0] == "orgpipes.records" for each in everything()))
    whole, channel = everything(), site.channel()
    expired = {"x-last-death-reason": "expired", "x-match": "all-with-x"}

    def is_restored(logged):
        return len(watch.audit()) > logged and everything() >= whole

    for damage in (
        lambda: channel.queue_unbind("org.1.fail", "org.1.fail", ""),
        lambda: channel.queue_unbind("org.1.dead", "org.1.dead", "", expired),
        lambda: site.api.delete(f"policies/{site.vhost}/orgpipes-retry"),
    ):
        logged = len(watch.audit())
        damage()
        eventually(partial(is_restored, logged), SOONER_THAN_A_FULL_LOOK)

    site.set_org(1, custom_action_deliver=False)
    channel.queue_unbind("cus.1.deliver", "org.1.deliver", "#")
    channel.queue_unbind("wrk.1.sqs", "org.1.deliver", "#")
    eventually(lambda: watch.log().count("org.1.deliver -> wrk.1.sqs") == 4, SOONER_THAN_A_FULL_LOOK)
    assert site.routes() == {("org.1.deliver", "wrk.1.sqs")}


@pytest.mark.parametrize("may_monitor", [True, False])
def test_quick_looks_list_the_bindings_only_where_they_may_have_changed(site, start_watch, may_monitor):
    def hide_the_nodes(request, forward):
        return httpx.Response(401) if request.path.startswith("/api/nodes") else forward(request)

    def asked(ending):
        return sum(request.path.endswith(ending) for request in proxy.requests)

    site.add_org(1, custom_action_deliver=True)
    with Proxy(site.env["RABBITMQ_ENDPOINT"], *([] if may_monitor else [hide_the_nodes])) as proxy:
        watch = start_watch(site, "--apply", env={"RABBITMQ_ENDPOINT": proxy.endpoint}, own_pace=True)
        watch.says("org.1.deliver -> cus.1.deliver")
        if may_monitor:  # other tests change bindings on this broker, so wait for a quiet second
            eventually(lambda: asked("/memory/ets") > asked(f"/bindings/{site.vhost}"), timeout=90)
        site.channel().queue_unbind("cus.1.deliver", "org.1.deliver", "#")
        eventually(site.routes, SOONER_THAN_A_FULL_LOOK)


def test_a_backlog_that_the_samples_miss_still_moves_its_org_to_a_tier():
    settings = config(retryDelaySeconds=2, retryBackoff=[{"depth": 100, "delaySeconds": 600}]).settings

    def delay(rejections_a_minute):
        history = History(taken_in=Series((rejections_a_minute, 0)))
        live = Live("4.2.5", queues={"org.1.fail": LiveQueue(messages=0, history=history)})
        return delays_for([1], settings, live, backoff=True)[1]

    assert (delay(30 * 99), delay(30 * 100)) == (2, 600)


def test_without_apply_it_reports_and_restores_nothing(site, start_watch):
    site.add_org(1, custom_action_deliver=True)
    watch = start_watch(site, "--metrics", "127.0.0.1:PORT", env={"AMQP_URL": ""})
    watch.wait_for_a_whole_look()
    assert watch.metrics()['org_findings{code="missing-route",level="error",org="1"}'] == 2
    assert (site.bindings(), watch.get("/healthz").text) == (set(), "ok\n")


def test_a_broker_that_counts_nothing_is_not_healthy(site, start_watch):
    def without_rates(request, forward):
        reply = forward(request)
        if request.path == "/api/overview":
            return httpx.Response(200, json=reply.json() | {"rates_mode": "none"})
        return reply

    site.add_org(1, custom_action_deliver=True)
    proca.declare(site.channel(), 1, proca.DELIVER)
    with Proxy(site.env["RABBITMQ_ENDPOINT"], without_rates) as proxy:
        watch = start_watch(site, "--metrics", "127.0.0.1:PORT", env={"RABBITMQ_ENDPOINT": proxy.endpoint})
        assert watch.get("/healthz").text == "down: statistics\n"
        metrics = watch.metrics()
    assert (metrics['source_up{source="statistics"}'], metrics['source_up{source="broker"}']) == (0, 1)
    assert not any("_total" in series for series in metrics)
    assert "management.rates_mode" in watch.log()


def test_a_given_interval_leaves_out_the_quick_looks(site, start_watch):
    site.add_org(1, custom_action_deliver=True)
    with Proxy(site.env["RABBITMQ_ENDPOINT"]) as proxy:
        env = {"RABBITMQ_ENDPOINT": proxy.endpoint}
        watch = start_watch(site, "--apply", "--broker-interval", "3600", env=env)
        watch.says("org.1.deliver -> cus.1.deliver")
        proxy.requests.clear()
        time.sleep(2.5)
        assert proxy.requests == []


def test_a_frozen_write_holds_up_no_poll_hides_no_outage_and_outlasts_sigterm(site, start_watch):
    frozen, is_writing, thawed = threading.Event(), threading.Event(), threading.Event()

    def freeze_at_the_next_write(request, forward):
        if frozen.is_set() and request.method != "GET":
            is_writing.set()
        if is_writing.is_set():
            thawed.wait(120)
        return forward(request)

    site.add_org(1)
    with Proxy(site.env["RABBITMQ_ENDPOINT"], freeze_at_the_next_write) as proxy:
        without_pulumi = {"RABBITMQ_ENDPOINT": proxy.endpoint, "PATH": ""}
        watch = start_watch(site, *APPLY, env=without_pulumi, own_pace=True)
        watch.says("org.1.event -> system.deliver")
        watch.wait_for_a_whole_look()  # that write may have set off a full look, which waits far longer
        frozen.set()
        site.set_org(1, custom_action_deliver=True)
        assert is_writing.wait(30)

        since = time.time()
        eventually(lambda: watch.metrics()[LAST_POLL] > since + 0.5)
        eventually(lambda: watch.metrics()['source_up{source="broker"}'] == 0, timeout=45)

        watch.send_signal(signal.SIGTERM)
        assert watch.exit_code(timeout=0.5) is None
        thawed.set()
        assert watch.exit_code() == 0
    assert site.routes() == {("org.1.deliver", "cus.1.deliver")}
    assert all({"time", "level", "message"} <= json.loads(line).keys() for line in watch.log().splitlines())
