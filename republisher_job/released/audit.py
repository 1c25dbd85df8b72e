"""The run's report, kept through entries that the caller opens, changes and closes."""

from collections.abc import Iterable
from dataclasses import dataclass

from republisher_job.contract.decision import Skip
from republisher_job.contract.message import PubSubMessage
from republisher_job.run.report import RunReport
from republisher_job.run.triage import InputOutcome, InputResult, JobInput


@dataclass(slots=True, eq=False)
class AuditEntry:
    message_id: str  # for an input from a file, FILE:LINE
    delivery_attempt: int  # 0 on a subscription with no dead-letter policy
    outcome: InputOutcome = "released"  # what it will be if all goes well
    identity: bytes = b""
    topic: str = ""
    kept: int = 0
    dropped: int = 0
    reason: str = ""
    warnings: tuple[str, ...] = ()
    already_sent: int = 0
    mode: str = ""


class AuditLog(RunReport):
    def __init__(self) -> None:
        super().__init__()
        self._open: set[AuditEntry] = set()

    def open(self, message_id: str, delivery_attempt: int) -> AuditEntry:
        with self._lock:
            self.took(1)
            self._open.add(entry := AuditEntry(message_id, delivery_attempt))
        return entry

    def close(self, entry: AuditEntry, outcome: InputOutcome) -> None:
        message = PubSubMessage(b"", {"mode": entry.mode})
        taken = JobInput(entry.message_id, message, Skip(0, ()), entry.delivery_attempt)
        counts = entry.kept, entry.dropped, entry.already_sent
        would_be = entry.outcome if outcome == "previewed" else None
        result = InputResult(outcome, entry.topic, *counts, entry.reason, entry.warnings, would_be)
        with self._lock:
            if entry in self._open:
                self._open.remove(entry)
                self.finished([(taken, result)])

    def close_all(self, entries: Iterable[AuditEntry]) -> None:
        """Close each entry with the outcome that it was meant to have."""
        for entry in entries:
            self.close(entry, entry.outcome)

    def close_the_rest(self) -> None:
        with self._lock:
            for entry in list(self._open):
                self.close(entry, "released")
