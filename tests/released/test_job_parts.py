"""A run that a program put together from the released classes still replays. The names are old on purpose."""

import threading
from contextlib import closing
from importlib import import_module
from pathlib import Path

import pytest

from republisher_job.contract.decision import decide
from republisher_job.contract.message import PubSubMessage
from republisher_job.run.leases import Leases
from republisher_job.run.ledger.contacts import ContactLedger
from republisher_job.run.plan import Share
from republisher_job.run.pubsub import PubSubConnection
from republisher_job.run.stop import Stop
from republisher_job.settings import JobSettings
from tests.republisher.conftest import command, world  # noqa: F401 - fixtures
from tests.republisher.world import INPUT, OUTPUT, results

BODIES = [results([1, 2], [2]), results([1, 2], [2]), results([3]), results([])]


def old(name):
    module, _, member = name.partition(":")
    return getattr(import_module(f"republisher_job.{module}"), member)


class Parts:
    def __init__(self, pubsub):
        self.pubsub, self.stop, self.log = pubsub, Stop(), old("run.audit:AuditLog")()
        self.settings = JobSettings(project=pubsub.project, idle_seconds=0.2, ledger="ledger")
        self.connection = PubSubConnection(self.stop)
        self.leases = Leases(self.connection, pubsub.subscription(INPUT), 10)
        self.ledger = ContactLedger("ledger")
        self.ledger.open(self.settings, Share(), self.stop)

    def close(self):
        self.leases.release(5)
        self.connection.close()
        self.ledger.close(5)

    def check(self):
        counts = {name: count for name, count in self.log.counts().items() if count}
        inputs = {"taken": 4, "republished": 2, "duplicate": 1, "no_work": 1}
        assert (counts, self.stop.error) == (inputs | {"kept": 2, "dropped": 1, "published": 2}, None)
        assert self.pubsub.contacts() == [1, 3]


@pytest.fixture
def parts(request, monkeypatch):
    pubsub = request.getfixturevalue("world")
    monkeypatch.setenv("PUBSUB_EMULATOR_HOST", pubsub.layer.host)
    pubsub.put(*BODIES)
    with closing(Parts(pubsub)) as made:
        yield made


def test_a_drain_works_on_a_thread_for_each_pull_of_its_plan(parts):
    connection, pulls = parts.connection, old("plan:plan_for")(parts.settings, 0, 1).pulls
    drain = old("drain:Drain")(
        parts.settings, connection, connection, parts.leases, ledger=parts.log, pace=None, stop=parts.stop
    )
    threads = [threading.Thread(target=drain.work, args=[size]) for size in pulls]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    parts.check()
    assert (pulls, drain.ending(), parts.pubsub.acked()) == ((5, 5), "idle", 4)


def test_a_file_replay_works(parts):
    Path("in").write_bytes(b"\n".join(BODIES))
    shared = parts.connection, parts.log, None, parts.stop, parts.ledger
    replay = old("run.from_files:FileReplay")(parts.settings, ["in"], {}, Share(), *shared)
    replay.work(5)
    parts.check()
    assert replay.ending() == "end_of_files"


def test_a_router_a_sender_and_an_ack_queue_work(parts):
    settings, log, stop = parts.settings, parts.log, parts.stop
    router = old("run.router:Router")(settings, log, parts.ledger, stop)
    sender = old("run.sender:Sender")(settings, parts.connection, router, log, parts.ledger, None, stop)
    batch = []
    for each in parts.connection.pull(parts.pubsub.subscription(INPUT), 10, 30):
        parts.leases.take(each.message.message_id, each.ack_id)
        message = PubSubMessage(each.message.data)
        batch.append(router.route(log.open(each.message.message_id, 0), message, decide(message, settings)))
    with closing(old("run.acks:AckQueue")(parts.leases, log, old("run.idle:IdleClock")(1), stop)) as acks:
        for finished in sender.send(batch, threading.Lock()):
            acks.add(finished)
    parts.check()
    assert parts.pubsub.acked() == 4


def test_an_outbox_publishes_and_leases_ack_or_forget(parts):
    confirmed = []
    outbox = old("outbox:Outbox")(parts.connection.publish, confirmed.extend)
    outbox.add("input", parts.pubsub.topic(OUTPUT), "", [(b'{"contactId":7}', {"mode": "tx"})])
    outbox.flush()
    assert (confirmed, parts.pubsub.contacts()) == (["input"], [7])

    for number, each in enumerate(parts.connection.pull(parts.pubsub.subscription(INPUT), 2, 30)):
        parts.leases.take(str(number), each.ack_id)
    parts.leases.forget(["0"])
    parts.leases.ack(["0", "1"])
    assert parts.pubsub.acked() == 1
