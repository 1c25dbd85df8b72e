"""Files as a source of inputs. Nothing is acked, and a malformed input stays in its file."""

from collections.abc import Collection, Iterable, Iterator, Sequence

from republisher_job.contract.decision import (
    BadRecord,
    Republish,
    decide_record,
    ledger_keys,
)
from republisher_job.contract.message import MAX_REQUEST_BYTES, Attributes, PubSubMessage
from republisher_job.contract.rawjson import Malformed
from republisher_job.run.plan import Share
from republisher_job.run.triage import JobInput, TakenInputs
from republisher_job.settings import JobSettings
from republisher_job.sources import files


def read_inputs(
    names: Iterable[str],
    supplied: Attributes,
    settings: JobSettings,
    max_bad: int | None = files.MAX_BAD_RECORDS,
) -> Iterator[JobInput]:
    for place, found in files.read(names, max_bad, settings):
        if isinstance(found, Malformed):
            yield JobInput(place, PubSubMessage(b""), BadRecord(str(found)))
            continue
        message, decision = decide_record(found, supplied, settings)
        yield JobInput(place, message, decision)


class FileSource:
    def __init__(
        self, settings: JobSettings, names: Sequence[str], supplied: Attributes, share: Share
    ) -> None:
        self._settings, self._share = settings, share
        self._inputs = read_inputs(names, supplied, settings)
        self._records_read = 0

    def take(self, count: int, idle_seconds: float) -> TakenInputs:
        inputs, size = [], 0
        for each in self._inputs:
            self._records_read += 1
            if self._is_ours(each):
                inputs.append(each)
                size += len(each.message.data)
            if len(inputs) == count or size > MAX_REQUEST_BYTES:  # as much as one pull can bring
                return TakenInputs(inputs)
        return TakenInputs(inputs, "end_of_files" if self._records_read else "no_records")

    def finish(self, inputs: Sequence[JobInput]) -> Collection[str]:
        return ()

    def _is_ours(self, taken: JobInput) -> bool:
        """Share the inputs out by request, so that no two tasks meet the same contact."""
        if self._share.tasks > 1 and isinstance(taken.decision, Republish):
            number = int(ledger_keys(taken.decision, self._settings).request, 16)
        else:
            number = self._records_read
        return number % self._share.tasks == self._share.index
