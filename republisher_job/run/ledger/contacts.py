"""What the ledger knows in memory: the contacts that were sent, and those that a thread is sending."""

import threading
from collections.abc import Sequence

from republisher_job.errors import CannotRunError, RunFailedError
from republisher_job.log import log
from republisher_job.run.ledger import records
from republisher_job.run.ledger.folder import FolderStore
from republisher_job.run.ledger.store import LedgerStore
from republisher_job.run.plan import Share
from republisher_job.run.stop import Stop
from republisher_job.settings import JobSettings


class ContactLedger:
    def __init__(self, place: str) -> None:
        self._place = place
        self._store = _store_at(place)
        self._lock = threading.Lock()
        self._sent: dict[bytes, int] = {}
        self._sending: dict[bytes, int] = {}
        self._failure: RunFailedError | None = None

    def open(self, settings: JobSettings, share: Share, stop: Stop) -> None:
        """Lock the ledger, then load it. A dry run writes nothing, so it needs no lock."""
        if not settings.dry_run:
            self._store.lock(share, stop)
        if settings.resend:
            log("WARNING", "ledger", f"--resend: contacts are sent even if {self._place} has them.")
            return
        for name, lines in self._store.read():
            for key, bits in records.parse(name, lines):
                self._sent[key] = self._sent.get(key, 0) | bits
        contacts = sum(bits.bit_count() for bits in self._sent.values())
        log("INFO", "ledger", f"Contacts in the ledger {self._place}: {contacts:,}.", contacts=contacts)

    def claim(self, key: bytes, wanted: int) -> int:
        """Return those of the `wanted` contacts that nobody has sent or is sending. The caller sends them."""
        with self._lock:
            sending = self._sending.get(key, 0)
            if claimed := wanted & ~sending & ~self._sent.get(key, 0):
                self._sending[key] = sending | claimed
        return claimed

    def check(self) -> None:
        """Raise unless a contact that is sent now can be recorded."""
        if self._failure:
            raise self._failure
        self._store.check_lock()

    def record(self, sent: Sequence[records.Sent]) -> None:
        try:
            self._store.write(records.to_line(sent))
        except CannotRunError as error:
            contacts = sum(bits.bit_count() for _, bits in sent)
            text = (
                f"Contacts that were sent but not recorded, which a later run may send again: {contacts:,}."
            )
            log("WARNING", "ledger", text, unrecorded=contacts)
            self._failure = RunFailedError(f"The ledger cannot be written, so nothing more is sent. {error}")
            raise self._failure from None
        with self._lock:
            for key, bits in sent:
                self._sent[key] = self._sent.get(key, 0) | bits
                if still_sending := self._sending.pop(key, 0) & ~bits:
                    self._sending[key] = still_sending

    def close(self, patience: float) -> None:
        """Unlock the ledger, waiting at most `patience` seconds. A lock that is left behind expires."""
        closing = threading.Thread(target=self._store.close, daemon=True)
        closing.start()
        closing.join(patience)


def _store_at(place: str) -> LedgerStore:
    if not place.startswith("gs://"):
        return FolderStore(place)
    from republisher_job.run.ledger.bucket import BucketStore  # Google's client is slow to import

    return BucketStore(place)
