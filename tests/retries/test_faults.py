"""Alarms, broken connections and kills. Set ORGPIPES_TEST_BACKLOG for a deeper queue."""

import os
import re
import signal
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest

from orgpipes.messages.mover import Mover, clear_fail_queue
from tests.support.site import eventually

BACKLOG = int(os.environ.get("ORGPIPES_TEST_BACKLOG", 8000))


@pytest.fixture
def relay(site):
    """A relay to the broker. It can cut a connection, and swallows what one sends past `relay.limit`."""

    class Relay:
        limit, swallowing, sockets = sys.maxsize, threading.Event(), []

    def pump(source, target, limit):
        with suppress(OSError):
            while data := source.recv(65_536):
                limit -= len(data)
                if limit < 0:
                    Relay.swallowing.set()
                else:
                    target.sendall(data)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
        source.close()

    def serve(listener, port):
        with suppress(OSError):
            while True:
                client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", port))
                Relay.sockets.append(server)
                for ends in ((client, server, Relay.limit), (server, client, sys.maxsize)):
                    threading.Thread(target=pump, args=ends, daemon=True).start()

    port = site.servers.rabbitmq.amqp_port
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, args=(listener, port), daemon=True).start()
        Relay.env = {"AMQP_URL": site.env["AMQP_URL"].replace(f":{port}/", f":{listener.getsockname()[1]}/")}
        yield Relay


def wait_until_unread(broker):
    eventually(lambda: not broker.channel.queue_declare("org.1.fail", passive=True).method.consumer_count)


def test_a_kill_midway_loses_nothing(site, broker, relay):
    relay.limit = 1_000_000
    bodies = [f"{n:1000}" for n in range(2000)]
    broker.org(1)
    broker.plant("cus.1.deliver", *bodies)
    command = [Path(sys.executable).with_name("orgpipes"), "retries", "release", "--apply"]

    with subprocess.Popen(command, cwd=site.dir, env=site.env | relay.env) as run:
        try:
            assert relay.swallowing.wait(120)
        finally:
            run.kill()
    eventually(lambda: site.depth("org.1.fail") + site.depth("cus.1.deliver") >= 2000)
    assert 0 < site.depth("cus.1.deliver") < 2000
    wait_until_unread(broker)
    broker.retries("release", "--apply")

    assert set(broker.drain("cus.1.deliver", site.depth("cus.1.deliver"))) == set(bodies)
    assert site.depth("org.1.fail") == 0


def before_third_batch(monkeypatch, action, fault):
    move, batches = getattr(Mover, action), []

    def move_with_fault(*arguments, **options):
        batches.append(None)
        if len(batches) == 3:
            fault()
        return move(*arguments, **options)

    monkeypatch.setattr(Mover, action, move_with_fault)


def close_connection(site, reading):
    """As the management page's "Force close" does."""

    def find():
        ours = site.api.get(f"vhosts/{site.vhost}/connections").json()
        ours = [c for c in ours if c.get("client_properties", {}).get("connection_name") == "orgpipes"]
        return [c["name"] for c in ours if bool(c["timeout"]) == reading]  # only the reader has heartbeats

    site.api.delete(f"connections/{eventually(find)[0]}").raise_for_status()


@pytest.mark.parametrize(
    ("action", "target", "end", "how"),
    [
        ("park", "org.1.parked", "reader", "closed"),
        ("release", "cus.1.deliver", "writer", "closed"),
        ("release", "cus.1.deliver", "writer", "cut"),
    ],
)
def test_a_broken_connection_stops_the_run_and_says_how_many_may_be_doubled(
    site, broker, relay, monkeypatch, action, target, end, how
):
    bodies = [str(n) for n in range(BACKLOG if end == "reader" else 2000)]
    broker.org(1)
    broker.plant("cus.1.deliver", *bodies)

    def fault():
        if how == "cut":
            relay.sockets[0].shutdown(socket.SHUT_RDWR)
        else:
            close_connection(site, reading=end == "reader")
        if end == "reader":
            wait_until_unread(broker)

    before_third_batch(monkeypatch, action, fault)
    env = relay.env if how == "cut" else None
    done = broker.orgpipes("retries", action, "--org", 1, "--apply", env=env, code=1)

    wait_until_unread(broker)
    stated = int(re.search(r"Up to ([\d,]+) may now exist twice", done.stdout)[1].replace(",", ""))
    moved, left = site.depth(target), site.depth("org.1.fail")
    assert 0 <= moved + left - len(bodies) <= moved <= stated <= 1500, "even if the broker forgets every ack"
    assert [line[:3] for line in broker.audit(done.stderr)] == [(action, 1, "org.1.fail")]
    assert {*broker.drain(target, moved), *broker.drain("org.1.fail", left)} == set(bodies)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_finishes_the_batch_in_hand_and_the_true_count_is_logged(site, broker, monkeypatch, number):
    bodies = [str(n) for n in range(2500)]
    broker.org(1)
    broker.plant("cus.1.deliver", *bodies)
    before_third_batch(monkeypatch, "release", lambda: os.kill(os.getpid(), number))

    done = broker.orgpipes("retries", "release", "--apply", code=1)

    ((*_, logged),) = broker.audit(done.stderr)
    assert "Stopped by a signal" in done.stdout and f"Released {logged:,} messages" in done.stdout
    assert 0 < logged <= 1500
    assert broker.drain("cus.1.deliver", logged) + broker.drain("org.1.fail", 2500 - logged) == bodies


def test_a_signal_to_a_deploy_takes_effect_after_the_batch_in_hand(site, broker, monkeypatch, capsys):
    broker.org(1)
    broker.plant("cus.1.deliver", *map(str, range(2500)))
    before_third_batch(monkeypatch, "release", lambda: os.kill(os.getpid(), signal.SIGINT))

    with pytest.raises(KeyboardInterrupt):
        clear_fail_queue(broker.config().amqp, broker.live(), 1)

    ((*_, logged),) = broker.audit(capsys.readouterr().err)
    broker.expect("org.1.fail", 2500 - logged)
    assert site.depth("cus.1.deliver") == logged < 2500


def test_a_queue_that_the_user_may_not_park_in_costs_the_other_orgs_nothing(site, broker):
    for org in (1, 2):
        broker.org(org)
        broker.plant(f"cus.{org}.deliver", "a")
    broker.log_in_as("management", may_read=r"^(?!org\.1\.parked)")

    result = broker.retries("park", "--org", 1, "--org", 2, "--apply", code=1)

    assert result["moved"] == 1 and "twice" not in result["unread"][0]


def test_a_move_of_everything_holds_at_most_a_thousand_unacked(site, classic, monkeypatch):
    classic.org(1)
    classic.plant("cus.1.deliver", *map(str, range(3000)))
    ready = []
    before_third_batch(monkeypatch, "park", lambda: ready.append(sum(map(site.depth, queues))))
    queues = ("org.1.fail", "org.1.parked")

    classic.retries("park", "--org", 1, "--apply")

    assert ready[0] >= 2000


def test_under_an_alarm_nothing_is_taken_or_sent(site, broker, monkeypatch):
    site.add_org(1)
    broker.org(1)
    broker.org(2)
    broker.fail("cus.1.deliver", *"abcde")
    broker.plant("cus.2.deliver", *map(str, range(2000)))
    broker.fail("cus.1.deliver", "saved")
    last = broker.retries("show", "--org", 1)["messages"][5]["id"]
    broker.retries("save", "file", "--org", 1, "--id", last, "--apply")
    commands = [("retries", "release"), ("retries", "park", "--org", 1), ("retries", "restore", "file")]
    commands += [("retries", "save", "other", "--org", 1), ("prune",)]

    def raise_alarm():
        site.servers.rabbitmq.rabbitmqctl("set_disk_free_limit", str(2**60))
        eventually(lambda: site.api.get("health/checks/alarms").status_code == 503)

    try:
        before_third_batch(monkeypatch, "release", raise_alarm)
        midway = broker.orgpipes("retries", "release", "--org", 2, "--apply", code=1).stdout
        seen = [broker.refusal(*command, "--apply") for command in commands]
        hidden = replace(broker.live(), alarms=())  # as for a user who may not see them
        for module in ("orgpipes.messages.reader", "orgpipes.plan.gather"):
            monkeypatch.setattr(f"{module}.survey", lambda _: hidden)
        unseen = [broker.refusal(*command, "--apply") for command in commands]
        assert broker.retries("list")["orgs"][0]["waiting"] == 5
    finally:
        site.servers.rabbitmq.rabbitmqctl("set_disk_free_limit", "50000000")
        eventually(lambda: site.api.get("health/checks/alarms").is_success)

    assert re.search("blocks every publisher: low on disk.* may now exist twice", midway)
    assert site.depth("org.2.fail") + site.depth("cus.2.deliver") in range(2000, 2501)
    advice = "No message was lost. Clear the alarm, and run again.\n"
    assert set(seen) == {
        f"error: RabbitMQ blocks every publisher: disk space alarm on sandbox@localhost. {advice}"
    }
    assert set(unseen) == {f"error: RabbitMQ blocks every publisher: low on disk. {advice}"}
    assert broker.names("queues") == {"cus.1.deliver", "org.1.fail", "cus.2.deliver", "org.2.fail"}
    assert broker.drain("cus.1.deliver", 0) == []
    assert broker.drain("org.1.fail", 5) == list("abcde")
