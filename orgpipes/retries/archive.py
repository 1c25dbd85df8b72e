"""The file of saved messages: one JSON object a line. It holds supporters' personal data."""

import json
import os
from base64 import b64decode, b64encode
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, islice
from pathlib import Path
from struct import error as StructError
from typing import NamedTuple

from pika.exceptions import AMQPError

from orgpipes.audit import log_change
from orgpipes.broker.amqp import BATCH, AmqpError
from orgpipes.broker.message import QueuedMessage, ReceivedProperties
from orgpipes.errors import Refusal
from orgpipes.progress import say
from orgpipes.retries.scanner import QueueScanner
from orgpipes.text import count
from orgpipes.topology import names

VERSION = 2  # a line with no version is of version 1, which had no unrouted messages
_WRITERS = "`orgpipes prune --save` or `orgpipes retries save`"


class SavedLine(NamedTuple):
    number: int
    message: QueuedMessage


class Archive:
    """A file that is made with its first message, readable by its owner alone, and never over another."""

    def __init__(self, path: Path, vhost: str) -> None:
        if os.path.lexists(path):
            raise Refusal(f"{path} exists, and may be the only copy of some messages. Name a new file.")
        self.path, self.count = path, 0
        self._vhost = vhost

    def save(self, messages: Sequence[QueuedMessage]) -> Sequence[QueuedMessage]:
        """Write the messages, and return them once they are on the disk."""
        if not messages:
            return messages
        try:
            self._append(messages, is_new=self.count == 0)
        except OSError as error:
            raise Refusal(
                f"Cannot write {self.path}: {error.strerror}. It holds {self.count:,} whole messages, so "
                "keep it if it has any; the rest are still queued. Run again with another file."
            ) from None
        self.count += len(messages)
        return messages

    def _append(self, messages: Sequence[QueuedMessage], is_new: bool) -> None:
        flags = os.O_WRONLY | os.O_APPEND | (os.O_CREAT | os.O_EXCL if is_new else 0)
        with os.fdopen(os.open(self.path, flags, 0o600), "w") as file:
            file.writelines(_line(message, self._vhost) for message in messages)
            file.flush()
            os.fsync(file)
        if is_new:
            folder = os.open(self.path.parent, os.O_RDONLY)
            os.fsync(folder)  # or the file's name may not survive a power cut
            os.close(folder)


def body_as_json(body: bytes) -> dict[str, str]:
    try:
        return {"body": body.decode()}
    except UnicodeDecodeError:
        return {"body_base64": b64encode(body).decode()}


def _line(message: QueuedMessage, vhost: str) -> str:
    readable = {key: value for key, value in vars(message.properties).items() if value is not None}
    readable.pop("raw", None)
    record = {
        "version": VERSION,
        "id": message.id,
        "vhost": vhost,
        "queue": message.queue,
        "origin": message.origin,
        "exchange": message.exchange,
        "routing_key": message.routing_key,
        "properties": readable,
        "properties_base64": b64encode(message.properties.raw).decode(),
    }
    return json.dumps(record | body_as_json(message.body), default=str, skipkeys=True) + "\n"


def restore(path: Path, scanner: QueueScanner, apply: bool) -> Counter[int]:
    """Check the whole file and then, with `apply`, park its messages. Return how many each org has."""
    vhost = scanner.settings.vhost
    owners = Counter(line.message.org for line in _load(path, vhost))
    if not owners:
        raise Refusal(f"{path} holds no messages. Name a file that {_WRITERS} wrote.")
    if owners[None] and not apply:
        say(f"{count(owners[None], 'message')} did not come from an org's exchange, and cannot be parked.")
    orgs = Counter({org: number for org, number in owners.items() if org is not None})
    for org in orgs:
        scanner.check_parking(org)
    if apply:
        scanner.refuse_under_alarm()
        _park_all(path, _load(path, vhost), scanner)
    return orgs


def _park_all(path: Path, lines: Iterator[SavedLine], scanner: QueueScanner) -> None:
    parked: Counter[int | None] = Counter()
    refused: dict[str, list[int]] = defaultdict(list)  # by reason, the numbers of the lines
    try:
        while batch := list(islice(lines, BATCH)):
            try:
                answers = scanner.try_to_park([line.message for line in batch])
            except AmqpError as error:
                raise AmqpError(
                    f"{error} {parked.total():,} from the start of the file were parked, and perhaps some of "
                    f"the next {len(batch):,}. The file is unchanged; running again parks those twice."
                ) from None
            for line, stays in zip(batch, answers, strict=True):
                if stays:
                    refused[stays].append(line.number)
                else:
                    parked[line.message.org] += 1
    finally:
        for org, number in parked.items():
            log_change("restore", org, f"org.{org}.parked", number, file=str(path))
    if refused:
        reasons = "; ".join(f"line {_ranges(numbers)} ({stays})" for stays, numbers in refused.items())
        raise Refusal(
            f"Parked {count(parked.total(), 'message')}, but not these of {path}: {reasons}. "
            "Put that right, copy only those lines to a new file, and restore it."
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
                    yield SavedLine(number, _parse(line, vhost, f"{path}, line {number},"))
    except OSError as error:
        raise Refusal(f"Cannot read {path}: {error.strerror}.") from None


def _parse(line: bytes, vhost: str, place: str) -> QueuedMessage:
    try:
        record = json.loads(line)
        if record.get("version", 1) > VERSION:
            raise Refusal(f"{place} was saved by a newer orgpipes. Upgrade, and run again.")
        properties = ReceivedProperties().decode(b64decode(record["properties_base64"], validate=True))
        if "body" in record:
            body = record["body"].encode()
        else:
            body = b64decode(record["body_base64"], validate=True)
        saved_in, queue, origin = record["vhost"], record["queue"], record["origin"]
        exchange = record["exchange"] if names.org_of(queue) is None else ""
        key = str(record.get("routing_key", origin)) if queue == origin else origin
        message = QueuedMessage(queue, exchange, key, properties, body)
        if len(origin.encode()) > 255 or not isinstance(exchange, str):
            raise ValueError
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError, StructError, AMQPError):
        raise Refusal(
            f"{place} is not a message saved by {_WRITERS}. Keep one a line. If it is the "
            "last line and that run was cut short, remove it: its message was left in the queue."
        ) from None
    if saved_in != vhost:
        raise Refusal(f"{place} was saved from the vhost {saved_in!r}, not {vhost!r}. Choose that stack.")
    return message
