"""The pipeline's rules over generated inputs, with a source and a Pub/Sub that answer at random moments."""

import json
import random
import threading
import time
from collections import Counter

import pytest
from google.pubsub_v1 import types

from republisher_job.contract.decision import decide, ledger_keys
from republisher_job.contract.message import PubSubMessage
from republisher_job.errors import RunFailedError
from republisher_job.run.inputs import JobInput, TakenInputs
from republisher_job.run.ledger import FolderStore, Ledger, Share
from republisher_job.run.pipeline import Pipeline, Stop, Window
from republisher_job.run.report import RunReport
from republisher_job.run.triage import Triage
from republisher_job.settings import JobSettings
from tests.republisher.world import PATIENT, results, set_timers


class FakePubSub:
    """The source and the connection at once. It notes each rule that the pipeline breaks."""

    def __init__(self, chance, settings, fails):
        self._chance, self._fails, self._lock = chance, fails, threading.Lock()
        self.waiting, self.eligible, self.keys = [], {}, {}
        self.confirmed, self.acked, self.acked_too_soon = Counter(), [], []
        self.in_flight = self.most_in_flight = 0
        while len(self.waiting) < 60:
            campaign, key = chance.randrange(25), chance.choice(["", "", "a", "b"])
            contacts = range(150 if campaign % 5 == 0 else 3)
            failed = chance.sample(contacts, chance.randrange(4))
            campaign = f"{campaign}{key}"  # another ordering key makes another input
            body = results(contacts, failed, campaign=campaign)
            message = PubSubMessage(body, {}, key, id=str(len(self.waiting)))
            decision = decide(message, settings)
            keys = ledger_keys(decision, settings, message.id)
            for _ in range(chance.choice([1, 1, 1, 12])):
                name = str(len(self.waiting))
                self.waiting.append(JobInput(name, message, decision, keys))
                self.eligible[name] = {(campaign, contact) for contact in contacts if contact not in failed}
                self.keys[name] = key

    def take(self, count, idle_seconds):
        taken, self.waiting = self.waiting[:count], self.waiting[count:]
        return TakenInputs(taken, None if taken else "idle")

    def ack(self, inputs):
        with self._lock:
            self.acked_too_soon += [each for each in inputs if self.eligible[each.id] - self.confirmed.keys()]
            self.acked += [each.id for each in inputs]
        time.sleep(self._chance.choice([0, 0, 0.01]))
        return ()

    def publish(self, request):
        with self._lock:
            self.in_flight += 1
            self.most_in_flight = max(self.most_in_flight, self.in_flight)
        time.sleep(self._chance.random() / 500)
        with self._lock:
            self.in_flight -= 1
            if self._fails and self._chance.random() < 0.1:
                raise RunFailedError("injected")
            messages = types.PublishRequest.deserialize(request.body).messages
            self.confirmed.update(tuple(json.loads(each.data).values()) for each in messages)


@pytest.mark.parametrize("seed", range(24))
def test_nothing_is_acked_early_sent_twice_or_left_waiting(seed, tmp_path, monkeypatch):
    set_timers(PATIENT, monkeypatch)
    outstanding, fails = [1, 2, 10][seed % 3], seed % 4 == 0
    settings = JobSettings(project="p", max_outstanding_messages=outstanding, repeats="send-new")
    pubsub, stop, report = FakePubSub(random.Random(seed), settings, fails), Stop(), RunReport()
    ledger = Ledger(FolderStore(str(tmp_path)) if seed % 5 else None)
    ledger.open(Share())
    triage = Triage(settings, ledger, from_files=False)

    ending = Pipeline(settings, Window.of(settings), pubsub, triage, pubsub, ledger, report, stop).run()
    ledger.close(5)

    assert pubsub.acked_too_soon == []
    assert set(pubsub.confirmed.values()) <= {1}
    assert pubsub.most_in_flight <= outstanding
    for key in "ab":
        acked = [name for name in pubsub.acked if pubsub.keys[name] == key]
        assert acked == [name for name in pubsub.keys if pubsub.keys[name] == key][: len(acked)]
    counts = report.counts()
    assert counts["taken"] == len(pubsub.acked) + counts["released"]
    if not fails:
        assert (ending, stop.error, len(pubsub.acked)) == ("idle", None, len(pubsub.keys))
        assert pubsub.confirmed.keys() == set().union(*pubsub.eligible.values())
