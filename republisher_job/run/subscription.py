"""A subscription as a source of inputs: a pull takes them, and an ack finishes them."""

import math
from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from typing import Any

from republisher_job.contract.decision import decide
from republisher_job.contract.message import PubSubMessage
from republisher_job.log import log
from republisher_job.run.leases import Leases
from republisher_job.run.pubsub import PubSubConnection
from republisher_job.run.stop import GRACE_SECONDS, AckExpiredError, Stop
from republisher_job.run.triage import JobInput, TakenInputs
from republisher_job.settings import JobSettings

POLL_SECONDS = 2  # the end of the idle time, in which pulls ask for an answer at once


class SubscriptionSource:
    """Every input is leased until its ack. At the end of the run, the task releases those that remain."""

    def __init__(self, settings: JobSettings, pulls: PubSubConnection, leases: Leases, stop: Stop) -> None:
        self._settings, self._pulls, self._leases, self._stop = settings, pulls, leases, stop
        self._path = settings.path("subscriptions", settings.subscription)
        self._started = datetime.now(UTC)
        self._description = pulls.describe(self._path)  # None if this account may not read it

    @property
    def may_be_ordered(self) -> bool:
        if self._settings.ignore_ordering:
            return False
        return self._description is None or bool(self._description.enable_message_ordering)

    def warn_of_a_short_idle_time(self) -> None:
        """Warn if the run could end while Pub/Sub still hides what an earlier run took."""
        if self._description is None:
            return
        backoff = self._description.retry_policy.maximum_backoff.ToTimedelta().total_seconds()
        hidden_seconds = math.ceil(self._description.ack_deadline_seconds + backoff)
        if self._settings.idle_seconds <= hidden_seconds:
            text = (
                f"Pub/Sub can hide the inputs that an earlier run left for {hidden_seconds} s, and this run"
                f" may end sooner. To find them all, pass --idle-seconds={hidden_seconds + 30}."
            )
            log("WARNING", "idle", text)

    def take(self, count: int, idle_seconds: float) -> TakenInputs:
        seconds_left = self._settings.idle_seconds - idle_seconds
        pulled: Sequence[Any] | None
        if seconds_left > POLL_SECONDS:
            pulled = self._pulls.pull(self._path, count, min(60, seconds_left - POLL_SECONDS / 2))
        else:  # a pull that waits times out both when nothing is there and when Pub/Sub is not answering
            pulled = self._pulls.poll(self._path, count)
        leased = [each for each in pulled or () if self._leases.take(each.message.message_id, each.ack_id)]
        inputs = list(map(self._input, leased))
        if seconds_left <= 0:
            return TakenInputs(inputs, "no_answer" if pulled is None else "idle")
        if not inputs:  # one empty pull does not mean an empty subscription
            self._stop.sleep(0.1)
        return TakenInputs(inputs)

    def finish(self, inputs: Sequence[JobInput]) -> Collection[str]:
        refusals = self._leases.try_ack([each.id for each in inputs])
        if any(times > 1 for times in refusals.values()):
            error = AckExpiredError("Pub/Sub twice refused an input's ack as expired. Run again.")
            self._stop.request("error", GRACE_SECONDS, error)
        return refusals.keys()

    def _input(self, received: Any) -> JobInput:
        pulled = received.message
        published = pulled.publish_time.ToDatetime(UTC)
        message = PubSubMessage(pulled.data, dict(pulled.attributes), pulled.ordering_key, published)
        decision = decide(message, self._settings)
        is_backlog = published < self._started
        return JobInput(pulled.message_id, message, decision, received.delivery_attempt, is_backlog)
