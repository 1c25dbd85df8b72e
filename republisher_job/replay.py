"""`inspect` and `submit`: judge files by the job's contract, then print the outputs or send the inputs."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing

from msgspec import Raw

from republisher_job.contract.message import Attributes, Output
from republisher_job.contract.rawjson import encode
from republisher_job.errors import RunFailedError
from republisher_job.log import Interval, printable
from republisher_job.run.inputs import Spool, read_files
from republisher_job.run.ledger import Ledger
from republisher_job.run.report import RunReport
from republisher_job.run.triage import InputPlan, Triage, mode_mismatch
from republisher_job.settings import JobSettings

PROGRESS_SECONDS = 5
_CONTROLS = re.compile(rb"\x7f|\xc2[\x80-\x9f]|\xe2\x80[\xa8-\xae]")  # JSON allows them; terminals obey them
# These commands judge each record by itself. Choosing inputs and their topic is for a run.
_EVERY_RECORD = {
    "where": (), "only": (), "published_after": None, "published_before": None,
    "dry_run": False, "ignore_mode": True,
}  # fmt: skip
_FAULTS = ("malformed", "held", "repeat")


def inspect(names: list[str], supplied: Attributes, settings: JobSettings) -> int:
    report = RunReport()
    for plan in _good_inputs(names, supplied, settings, report):
        ordering_key, topic = plan.input.message.ordering_key, plan.result.topic
        if not settings.ignore_mode and (mismatch := mode_mismatch(plan.input.message.attributes, topic)):
            _say(f"{plan.input.id}: a run would hold this: {mismatch}")
        extras = {"orderingKey": ordering_key} if ordering_key else {}
        extras |= {"topic": topic} if topic != settings.topic_name else {}
        for data, attributes in plan.outputs() if plan.outputs else ():
            line = encode({"data": Raw(data), "attributes": attributes, **extras})
            line = _CONTROLS.sub(lambda char: b"\\u%04x" % ord(char[0].decode()), line)
            sys.stdout.buffer.write(line + b"\n")
        sys.stdout.buffer.flush()
    counts = report.counts()
    return 1 if report.has_dispute or any(counts[name] for name in _FAULTS) or not counts["taken"] else 0


def submit(names: list[str], supplied: Attributes, settings: JobSettings, skip_bad: bool) -> int:
    report = RunReport()
    topic = settings.path("topics", settings.input_topic)
    # What was judged is what is sent, even from a pipe or a file that is still changing.
    with closing(Spool()) as spool:
        numbers: dict[str, list[int]] = defaultdict(list)  # by ordering key, since a request has only one
        for number, plan in enumerate(_good_inputs(names, supplied, settings, report, skip_bad)):
            message = plan.input.message
            numbers[message.ordering_key].append(number)
            spool.add((message.data, message.attributes))
        counts, total = report.counts(), sum(map(len, numbers.values()))
        if not counts["taken"]:
            return 1
        # A record is submitted whole, so --skip-bad would send the contacts that another says have failed.
        if report.has_dispute or (any(counts[name] for name in _FAULTS) and not skip_bad):
            or_skip = "" if report.has_dispute else ", or pass --skip-bad to send the others"
            _say(f"Nothing was sent. Fix the records above{or_skip}.")
            return 1
        if settings.dry_run:
            print(f"Dry run: {total:,} would be submitted to {topic}.")
            return 0
        return _send({key: map(spool.__getitem__, each) for key, each in numbers.items()}, total, topic)


def _send(by_ordering_key: dict[str, Iterable[Output]], total: int, topic: str) -> int:
    # This is slow to import, and `inspect` connects to nothing.
    from republisher_job.run.pubsub import PubSubConnection, Throttle, publish_requests

    connection, throttle, progress = PubSubConnection(), Throttle(), Interval(PROGRESS_SECONDS)
    sent = 0
    try:
        connection.check_keeps_messages(topic, must_know=False)  # nothing is acked, and the files remain
        for ordering_key, messages in by_ordering_key.items():
            for request in publish_requests(topic, ordering_key, messages):
                throttle.wait_for_ordering_key(request)
                connection.publish(request)
                sent += request.outputs
                if progress.is_due():
                    _say(f"Sent {sent:,} of {total:,}.")
    except RunFailedError as error:
        _say(f"{error} Submit everything again: the job will keep the second copies as repeats.")
        return 1
    finally:
        connection.close()
        print(f"Submitted {sent:,} of {total:,} to {topic}.")
    return 0


def _good_inputs(
    names: list[str], supplied: Attributes, settings: JobSettings, report: RunReport, skip_bad: bool = False
) -> Iterator[InputPlan]:
    """Yield the good inputs, once each. Faults, progress and the summary go to stderr."""
    triage = Triage(settings.model_copy(update=_EVERY_RECORD), Ledger(), from_files=True)
    progress, without_attributes = Interval(PROGRESS_SECONDS), 0
    for number, taken in enumerate(read_files(names, supplied, settings, skip_bad), 1):
        plan = triage.plan(taken)
        result = plan.result
        report.took(1)
        report.count(plan)
        if progress.is_due():
            _say(f"Read {number:,}, now at {taken.id}.")
        if result.reason:
            _say(f"{taken.id}: {result.reason}")
        if result.outcome in ("republished", "no_work"):
            without_attributes += bool(result.kept and not taken.message.attributes)
            yield plan
    counts = report.counts()
    if not counts["taken"]:
        _say("No messages were found. Check that the export finished.")
    if without_attributes:
        _say(f"Inputs with no attributes: {without_attributes:,}. Supply them with --attribute NAME=VALUE.")
    if counts["repeat"]:
        _say("If the repeats are copies, add --repeats=discard. If they failed again, add --repeats=send.")
    summary = (
        "Inputs: {taken:,} read ({republished:,} to republish, {no_work:,} no work, {duplicate:,} duplicate,"
        " {malformed:,} malformed{others}). Contacts: {kept:,} kept, {dropped:,} dropped as failed."
    )
    others = "".join(f", {counts[name]:,} {name}" for name in ("held", "repeat", "discarded") if counts[name])
    _say(summary.format(others=others, **counts))


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr)
