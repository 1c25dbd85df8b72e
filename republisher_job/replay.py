"""`inspect` and `submit`: judge files by the job's contract, then print the outputs or send the inputs."""

import marshal
import re
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import IO

from msgspec import Raw

from republisher_job.contract.message import Attributes, Output
from republisher_job.contract.rawjson import encode
from republisher_job.errors import RunFailedError
from republisher_job.log import printable
from republisher_job.run.from_files import read_inputs
from republisher_job.run.rate import OrderingKeyLimiter
from republisher_job.run.report import RunReport
from republisher_job.run.stop import Stop
from republisher_job.run.triage import InputPlan, Triage
from republisher_job.settings import JobSettings
from republisher_job.sources import files

PROGRESS_SECONDS = 5
_CONTROLS = re.compile(rb"\x7f|\xc2[\x80-\x9f]|\xe2\x80[\xa8-\xae]")  # JSON allows them; terminals obey them
_NO_SELECTION = {"where": (), "published_after": None, "published_before": None, "dry_run": False}


def inspect(names: list[str], supplied: Attributes, settings: JobSettings) -> int:
    report = RunReport()
    for plan in _good_inputs(names, supplied, settings, report, files.MAX_BAD_RECORDS):
        ordering_key, topic = plan.input.message.ordering_key, plan.result.topic
        extras = {"orderingKey": ordering_key} if ordering_key else {}
        extras |= {"topic": topic} if topic != settings.topic_name else {}
        for data, attributes in plan.outputs() if plan.outputs else ():
            line = encode({"data": Raw(data), "attributes": attributes, **extras})
            line = _CONTROLS.sub(lambda char: b"\\u%04x" % ord(char[0].decode()), line)
            sys.stdout.buffer.write(line + b"\n")
        sys.stdout.buffer.flush()
    counts = report.counts()
    return 1 if counts["malformed"] or not counts["taken"] else 0


def submit(names: list[str], supplied: Attributes, settings: JobSettings, skip_bad: bool) -> int:
    report = RunReport()
    topic = settings.path("topics", settings.input_topic)
    # What was judged is what is sent, even from a pipe or a file that is still changing.
    with tempfile.TemporaryFile() as spool:
        offsets: dict[str, list[int]] = defaultdict(list)  # by ordering key, since a request has only one
        for plan in _good_inputs(
            names, supplied, settings, report, None if skip_bad else files.MAX_BAD_RECORDS
        ):
            message = plan.input.message
            offsets[message.ordering_key].append(spool.tell())
            marshal.dump((message.data, dict(message.attributes)), spool)
        counts, total = report.counts(), sum(map(len, offsets.values()))
        if not counts["taken"]:
            return 1
        if counts["malformed"] and not skip_bad:
            _say("Nothing was sent. Fix the records above, or pass --skip-bad to send the others.")
            return 1
        if settings.dry_run:
            print(f"Dry run: {total:,} would be submitted to {topic}.")
            return 0
        return _send({key: _read_back(spool, each) for key, each in offsets.items()}, total, topic)


def _read_back(spool: IO[bytes], offsets: list[int]) -> Iterator[Output]:
    for offset in offsets:
        spool.seek(offset)
        yield marshal.load(spool)


def _send(by_ordering_key: dict[str, Iterable[Output]], total: int, topic: str) -> int:
    # This is slow to import, and `inspect` connects to nothing.
    from republisher_job.run.pubsub import PubSubConnection, publish_requests

    connection, key_limiter, progress = PubSubConnection(Stop()), OrderingKeyLimiter(Stop()), _Progress()
    sent = 0
    try:
        for ordering_key, messages in by_ordering_key.items():
            for request, size in publish_requests(topic, ordering_key, messages):
                key_limiter.wait(ordering_key, size)
                connection.send(request)
                sent += len(request.messages)
                if progress.due():
                    _say(f"Sent {sent:,} of {total:,}.")
    except RunFailedError as error:
        _say(f"{error} Submit everything again before the job runs: a task sends identical inputs once.")
        return 1
    finally:
        connection.close()
        print(f"Submitted {sent:,} of {total:,} to {topic}.")
    return 0


def _good_inputs(
    names: list[str], supplied: Attributes, settings: JobSettings, report: RunReport, max_bad: int | None
) -> Iterator[InputPlan]:
    """Yield the good inputs, once each. Faults, warnings, progress and the summary go to stderr."""
    triage = Triage(settings.model_copy(update=_NO_SELECTION), None, from_files=True)
    progress, without_attributes = _Progress(), 0
    for number, taken in enumerate(read_inputs(names, supplied, settings, max_bad), 1):
        plan = triage.plan(taken)
        # Where a run would stop, these commands go on, so that every fault is listed.
        result = replace(plan.result, outcome="malformed") if plan.stop else plan.result
        report.took(1)
        report.count(taken, result)
        if progress.due():
            _say(f"Read {number:,}, now at {taken.id}.")
        if result.reason:
            _say(f"{taken.id}: {result.reason}")
        for warning in result.warnings:
            _say(f"{taken.id}: warning: {warning}")
        if result.outcome in ("republished", "no_work"):
            without_attributes += bool(result.kept and not taken.message.attributes)
            yield plan
    counts = report.counts()
    if not counts["taken"]:
        _say("No messages were found. Check that the export finished.")
    if without_attributes:
        _say(f"Inputs with no attributes: {without_attributes:,}. Supply them with --attribute NAME=VALUE.")
    summary = (
        "Inputs: {taken:,} read ({republished:,} to republish, {no_work:,} no work, {duplicate:,} duplicate,"
        " {malformed:,} malformed). Contacts: {kept:,} kept, {dropped:,} dropped as failed."
    )
    _say(summary.format_map(counts))


class _Progress:
    def __init__(self) -> None:
        self._at = time.monotonic()

    def due(self) -> bool:
        if due := time.monotonic() - self._at > PROGRESS_SECONDS:
            self._at = time.monotonic()
        return due


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr)
