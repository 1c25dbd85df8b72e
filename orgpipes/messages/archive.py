"""The file of saved messages: one JSON object a line. It holds supporters' personal data."""

import json
import os
import time
from base64 import b64decode, b64encode
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby, islice
from pathlib import Path
from struct import error as StructError
from typing import NamedTuple

from pika.exceptions import AMQPError

from orgpipes.audit import log_change
from orgpipes.broker.amqp import BATCH
from orgpipes.broker.message import QueuedMessage, ReceivedProperties
from orgpipes.errors import Refusal
from orgpipes.messages.mover import Mover
from orgpipes.messages.reader import QueueReader
from orgpipes.routes import Database
from orgpipes.text import count
from orgpipes.topology import names
from orgpipes.topology.live import Live
from orgpipes.topology.records import latest_records

VERSION = 3  # 2 had no org and no owner. A line with no version is of 1, which had no unrouted messages.
_WRITERS = "`orgpipes prune --save` or `orgpipes retries save`"


class Owner(NamedTuple):
    """The org that an id stands for."""

    name: str
    inserted_at: str  # empty where the database's role may not read it
    number: int  # how many orgs have had the id, by the broker's records

    def is_same_as(self, other: "Owner") -> bool:
        if self.inserted_at and other.inserted_at:
            return self.inserted_at == other.inserted_at
        return self.number == other.number


class SavedLine(NamedTuple):
    number: int
    message: QueuedMessage
    owner: Owner


def owners_of_messages(live: Live, database: Database) -> dict[int, Owner]:
    """Say whose the queued messages are. The recorded owner counts until a new one is accepted."""
    owners = {org.id: Owner(org.name, org.inserted_at or "", 1) for org in database.orgs}
    return owners | {
        org: Owner(r.name, r.inserted_at, r.owner) for org, r in latest_records(live.records).items()
    }


def owners_of_ids(live: Live, database: Database) -> dict[int, Owner]:
    """Say who would get a message now. That is the database's org, even if no deploy has accepted it."""
    owners, records = owners_of_messages(live, database), latest_records(live.records)
    for org in database.orgs:
        if org.id in records and records[org.id].is_of_another(org):
            owners[org.id] = Owner(org.name, org.inserted_at or "", records[org.id].owner + 1)
    return owners


class Archive:
    """A file that is made with its first message, readable by its owner alone, and never over another."""

    def __init__(self, path: Path, vhost: str, owners: Mapping[int, Owner]) -> None:
        if os.path.lexists(path):
            raise Refusal(f"{path} exists, and may be the only copy of some messages. Name a new file.")
        self.path, self.count = path, 0
        self._vhost, self._owners = vhost, owners

    def save(self, messages: Sequence[QueuedMessage]) -> list[str]:
        """Write the messages, and answer "" for each once they are on the disk."""
        if not messages:
            return []
        try:
            self._append(messages, is_new=self.count == 0)
        except OSError as error:
            raise Refusal(
                f"Cannot write {self.path}: {error.strerror}. It holds {self.count:,} whole messages, so "
                "keep it if it has any; the rest are still queued. Run again with another file."
            ) from None
        self.count += len(messages)
        return [""] * len(messages)

    def _append(self, messages: Sequence[QueuedMessage], is_new: bool) -> None:
        flags = os.O_WRONLY | os.O_APPEND | (os.O_CREAT | os.O_EXCL if is_new else 0)
        with os.fdopen(os.open(self.path, flags, 0o600), "w") as file:
            file.writelines(map(self._line, messages))
            file.flush()
            os.fsync(file)
        if is_new:
            folder = os.open(self.path.parent, os.O_RDONLY)
            os.fsync(folder)  # or the file's name may not survive a power cut
            os.close(folder)

    def _line(self, message: QueuedMessage) -> str:
        readable = {key: value for key, value in vars(message.properties).items() if value is not None}
        readable.pop("raw", None)
        owner = None if message.org is None else self._owners.get(message.org)
        fields = {
            "version": VERSION,
            "id": message.id,
            "vhost": self._vhost,
            "org": message.org,
            "owner": owner and owner._asdict(),
            "queue": message.queue,
            "origin": message.origin,
            "exchange": message.exchange,
            "routing_key": message.routing_key,
            "properties": readable,
            "properties_base64": b64encode(message.properties.raw).decode(),
        }
        return json.dumps(fields | body_as_json(message.body), default=str, skipkeys=True) + "\n"


def body_as_json(body: bytes) -> dict[str, str]:
    try:
        return {"body": body.decode()}
    except UnicodeDecodeError:
        return {"body_base64": b64encode(body).decode()}


@dataclass
class Restored:
    parked: Counter[int] = field(default_factory=Counter)  # by org; without `apply`, those that would be
    skipped: Counter[int] = field(default_factory=Counter)  # by org, those that were parked already
    left: list[str] = field(default_factory=list)
    has_old: bool = False


def restore(path: Path, reader: QueueReader, owners: Mapping[int, Owner], apply: bool) -> Restored:
    """Check the whole file, and then park those of its messages that are not parked already.

    `owners` says whom each id stands for now. An id that is not among them takes anybody's messages.
    """
    mover, vhost, restored = Mover(reader), reader.settings.vhost, Restored()
    orgs, now = set(), time.time()
    for line in _load(path, vhost):
        orgs.add(org := line.message.org)
        restored.has_old |= line.message.is_old(now)
        if org is not None and org in owners:
            _refuse_another_owner(path, line, org, owners[org])
    if not orgs:
        raise Refusal(f"{path} holds no messages. Name a file that {_WRITERS} wrote.")
    if apply:
        mover.refuse_under_alarm()
    parked_before: Counter[tuple[int, str]] = Counter()
    for org in (org for org in orgs if org is not None):
        mover.check_parking(org)
        if names.parked(org) in reader.live.queues:
            with reader.read(names.parked(org)) as reading:
                parked_before.update((org, message.id) for batch in reading for message in batch)

    def is_new(line: SavedLine) -> bool:
        org = line.message.org
        if org is None or not parked_before[org, line.message.id]:
            return True
        parked_before[org, line.message.id] -= 1  # a file may hold two equal messages
        restored.skipped[org] += 1
        return False

    _park(path, filter(is_new, _load(path, vhost)), mover, restored, apply)
    return restored


def _refuse_another_owner(path: Path, line: SavedLine, org: int, now: Owner) -> None:
    if not line.owner.is_same_as(now):
        whose = f"belongs to {line.owner.name!r}" if line.owner.name else "does not say whose it is"
        raise Refusal(
            f"{path}, line {line.number}, {whose}, and the id {org} has passed to {now.name!r}. "
            f"Only if that org may have these messages, run once with ORGPIPES_ALLOW_NEW_OWNER={org}"
        )


def _park(path: Path, lines: Iterator[SavedLine], mover: Mover, restored: Restored, apply: bool) -> None:
    refused: dict[str, list[int]] = defaultdict(list)  # by reason, the numbers of the lines
    try:
        while batch := list(islice(lines, BATCH)):
            mover.reader.raise_if_stopped()
            messages = [line.message for line in batch]
            answers = (
                mover.park(messages) if apply else [mover.why_it_would_stay(m, "park") for m in messages]
            )
            for line, stays in zip(batch, answers, strict=True):
                if stays or line.message.org is None:
                    refused[stays].append(line.number)
                else:
                    restored.parked[line.message.org] += 1
    except Refusal as refusal:
        restored.left.append(f"{refusal} The file is unchanged, and the next run skips what is parked.")
    if apply:
        for org, number in restored.parked.items():
            log_change("restore", org, names.parked(org), number, file=str(path))
    for stays, numbers in refused.items():
        restored.left.append(
            f"Cannot park {count(len(numbers), 'message')} ({stays}): line {_ranges(numbers)}."
        )


def _ranges(numbers: list[int]) -> str:
    """Write 1, 2, 3 and 7 as "1-3, 7"."""
    runs = ([n for _, n in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]))
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def _load(path: Path, vhost: str) -> Iterator[SavedLine]:
    try:
        with path.open("rb") as file:
            for number, line in enumerate(file, start=1):
                if line.strip():
                    yield SavedLine(number, *_parse(line, vhost, f"{path}, line {number},"))
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror}.") from None


def _parse(line: bytes, vhost: str, place: str) -> tuple[QueuedMessage, Owner]:
    try:
        fields = json.loads(line)
        if fields.get("version", 1) > VERSION:
            raise Refusal(f"{place} was saved by a newer orgpipes. Upgrade, and run again.")
        properties = ReceivedProperties().decode(b64decode(fields["properties_base64"], validate=True))
        if "body" in fields:
            body = fields["body"].encode()
        else:
            body = b64decode(fields["body_base64"], validate=True)
        saved_in, queue, origin = fields["vhost"], fields["queue"], fields["origin"]
        exchange, org = fields.get("exchange", ""), fields.get("org", names.org_of(queue))
        key = str(fields.get("routing_key", origin)) if queue == origin else origin
        message = QueuedMessage(queue, exchange, key, properties, body, queue_org=org)
        # An older file is taken to be the first owner's. One that says that it had no owner is nobody's.
        owner = Owner(**fields["owner"]) if fields.get("owner") else Owner("", "", int("owner" not in fields))
        if len(origin.encode()) > 255 or not isinstance(exchange, str) or not isinstance(org, int | None):
            raise ValueError
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, StructError, AMQPError):
        raise Refusal(
            f"{place} is not a message saved by {_WRITERS}. Keep one a line. If it is the "
            "last line and that run was cut short, remove it: its message was left in the queue."
        ) from None
    if saved_in != vhost:
        raise Refusal(f"{place} was saved from the vhost {saved_in!r}, not {vhost!r}. Choose that stack.")
    return message, owner
