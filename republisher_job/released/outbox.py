"""Packs outputs into publish requests, and says whose outputs each request holds."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from republisher_job.contract.message import MAX_REQUEST_BYTES, MAX_REQUEST_MESSAGES, Output
from republisher_job.released.frames import frames, request_head
from republisher_job.run.rate import KEYED_REQUEST_BYTES, OrderingKeyLimiter
from republisher_job.run.stop import Stop

MAX_OPEN_REQUESTS = 4  # many ordering keys must not pile up in memory
Input = TypeVar("Input")


@dataclass
class PackedRequest(Generic[Input]):
    topic: str
    ordering_key: str
    size: int = 0
    frames: list[bytes] = field(default_factory=list)
    counts: list[tuple[Input, int]] = field(default_factory=list)  # how many outputs of each input
    completes: list[Input] = field(default_factory=list)  # the inputs whose last output is in it


class RequestPacker(Generic[Input]):
    """Yields each request as it fills. Send them in that order, so that an input's last output goes last."""

    def __init__(self, most: int = MAX_REQUEST_MESSAGES) -> None:
        self._most = most
        self._open: dict[tuple[str, str], PackedRequest[Input]] = {}  # by topic and ordering key

    def add(
        self, source: Input, topic: str, ordering_key: str, outputs: Iterable[Output]
    ) -> Iterator[PackedRequest[Input]]:
        room = KEYED_REQUEST_BYTES if ordering_key else MAX_REQUEST_BYTES - len(request_head(topic))
        request = self._open.setdefault((topic, ordering_key), PackedRequest(topic, ordering_key))
        others = len(request.frames)
        for frame in frames(outputs, ordering_key):
            if request.frames and (request.size + len(frame) > room or len(request.frames) == self._most):
                if len(request.frames) > others:
                    request.counts.append((source, len(request.frames) - others))
                yield request
                request = self._open[topic, ordering_key] = PackedRequest(topic, ordering_key)
                others = 0
            request.frames.append(frame)
            request.size += len(frame)
        request.counts.append((source, len(request.frames) - others))
        request.completes.append(source)
        if len(self._open) > MAX_OPEN_REQUESTS:
            yield self._open.pop(next(iter(self._open)))

    def flush(self) -> Iterator[PackedRequest[Input]]:
        for key in list(self._open):
            yield self._open.pop(key)


class Outbox(Generic[Input]):
    """Packs messages and publishes them one request at a time."""

    def __init__(
        self,
        publish: Callable[[str, Sequence[bytes]], None],
        confirmed: Callable[[list[Input]], None],
        most: int = MAX_REQUEST_MESSAGES,
    ) -> None:
        self._publish, self._confirmed = publish, confirmed
        self._packer: RequestPacker[Input] = RequestPacker(most)
        self._key_limiter = OrderingKeyLimiter(Stop())

    def add(self, source: Input, topic: str, ordering_key: str, outputs: Iterable[Output]) -> None:
        self._send(self._packer.add(source, topic, ordering_key, outputs))

    def flush(self) -> None:
        self._send(self._packer.flush())

    def _send(self, requests: Iterator[PackedRequest[Input]]) -> None:
        for request in requests:
            self._key_limiter.wait(request.ordering_key, request.size)
            self._publish(request.topic, request.frames)
            if request.completes:
                self._confirmed(request.completes)
