"""Publishes a batch of inputs, and records each confirmed request in the ledger."""

from collections.abc import Iterator, Sequence
from itertools import chain

from republisher_job.contract.message import MAX_REQUEST_MESSAGES
from republisher_job.run.ledger.contacts import ContactLedger
from republisher_job.run.ledger.records import Sent, bits_of
from republisher_job.run.pubsub import PubSubConnection, publish_requests
from republisher_job.run.rate import OrderingKeyLimiter, RateLimiter
from republisher_job.run.report import RunReport
from republisher_job.run.stop import Stop
from republisher_job.run.triage import InputPlan
from republisher_job.settings import JobSettings


class BatchPublisher:
    """Several threads may send at once: each thing that it changes has a lock of its own."""

    def __init__(
        self,
        settings: JobSettings,
        connection: PubSubConnection,
        ledger: ContactLedger | None,
        rate_limiter: RateLimiter | None,
        report: RunReport,
        stop: Stop,
    ) -> None:
        self._settings, self._connection, self._ledger = settings, connection, ledger
        self._rate_limiter, self._report, self._stop = rate_limiter, report, stop
        self._key_limiter = OrderingKeyLimiter(stop)
        self.is_rate_limited = rate_limiter is not None

    def send(self, batch: Sequence[InputPlan]) -> None:
        """Return once every output is confirmed and recorded. A batch has one topic and ordering key."""
        topic = self._settings.path("topics", batch[0].result.topic)
        ordering_key = batch[0].input.message.ordering_key
        outputs = chain.from_iterable(plan.outputs() for plan in batch if plan.outputs)
        most = self._rate_limiter.burst if self._rate_limiter else MAX_REQUEST_MESSAGES
        start = 0
        for request, size in publish_requests(topic, ordering_key, outputs, most):
            end = start + len(request.messages)
            sent = list(contacts_between(batch, start, end))
            contacts = sum(bits.bit_count() for _, bits in sent)
            if self._rate_limiter:
                self._rate_limiter.wait(contacts)
            self._key_limiter.wait(ordering_key, size)
            self._stop.check_time_to_publish()
            if self._ledger:
                self._ledger.check()
            self._connection.send(request)
            self._report.published(contacts)
            if self._ledger and sent:
                self._ledger.record(sent)
            start = end


def contacts_between(batch: Sequence[InputPlan], start: int, end: int) -> Iterator[Sent]:
    """Say whose contacts the batch's outputs from `start` up to `end` are, as the ledger records them."""
    first = 0  # the number of this input's first output in the batch
    for plan in batch:
        if positions := plan.positions[max(0, start - first) : max(0, end - first)]:
            yield plan.ledger_key, bits_of(positions)
        first += len(plan.positions) or 1  # a malformed input has one output, which is no contact
