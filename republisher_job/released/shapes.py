"""The readers' released functions, which know only the default schema."""

from republisher_job.settings import JobSettings
from republisher_job.sources.shapes import MessageFinder, Messages

NO_PAYLOAD_IN_ENTRY = "the log entry holds no complete JSON with an originalRequest"
_FINDER = MessageFinder(JobSettings())


def messages_in(record: bytes) -> Messages:
    return _FINDER.in_record(record)


def messages_in_line(line: str) -> Messages:
    return _FINDER.in_line(line)
