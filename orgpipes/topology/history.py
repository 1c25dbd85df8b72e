"""A queue's last ten minutes, from the samples that the broker keeps, and what can be told from them.

A depth is true of one moment, and a retry loop can keep step with those moments so that its queue always
looks empty. The counters miss nothing, so whatever can be is worked out from them.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

STEP_SECONDS = 5
HISTORY_SECONDS = 600  # what RabbitMQ keeps in such steps
MINUTE = 60

_AGES = range(0, HISTORY_SECONDS + 1, STEP_SECONDS)
_SAMPLES_TO_AGREE = 3


@dataclass(frozen=True)
class Series:
    """One figure's samples, the newest first. The last one stands for all earlier times."""

    samples: tuple[int, ...] = (0,)

    def ago(self, seconds: float) -> int:
        return self.samples[min(round(seconds / STEP_SECONDS), len(self.samples) - 1)]

    def rise(self, seconds: float, ending_ago: float = 0) -> int:
        """Give by how much it grew in a period of this length."""
        return self.ago(ending_ago) - self.ago(ending_ago + seconds)

    def steps(self, seconds: int, ending_ago: int = 0) -> list[int]:
        """Give by how much it grew in each step of such a period, largest first."""
        ages = range(ending_ago, ending_ago + seconds, STEP_SECONDS)
        return sorted((self.rise(STEP_SECONDS, age) for age in ages), reverse=True)

    def reaches_back(self, seconds: float) -> bool:
        return seconds <= (len(self.samples) - 1) * STEP_SECONDS

    def lowest(self, seconds: float) -> int:
        return min(self._recent(seconds))

    def highest(self, seconds: float) -> int:
        return max(self._recent(seconds))

    def has_fallen(self, seconds: float) -> bool:
        return any(newer < older for newer, older in pairwise(self._recent(seconds)))

    def __add__(self, other: "Series") -> "Series":
        return Series(tuple(self.ago(age) + other.ago(age) for age in _AGES))

    def __sub__(self, other: "Series") -> "Series":
        return Series(tuple(self.ago(age) - other.ago(age) for age in _AGES))

    def _recent(self, seconds: float) -> Iterable[int]:
        return self.samples[: round(seconds / STEP_SECONDS) + 1]


@dataclass(frozen=True)
class History:
    """The first two are depths. The others are totals since the broker started."""

    messages: Series = Series()  # ready and unacked
    unacked: Series = Series()
    published: Series = Series()
    delivered: Series = Series()  # a redelivery counts again
    auto_acked: Series = Series()  # the deliveries that need no ack
    requeued: Series = Series()  # 0 for a quorum queue, which cannot tell these from retries
    acked: Series = Series()
    taken_in: Series = Series()  # for a fail queue, the rejections that its work queues have sent it

    @cached_property
    def rejected(self) -> Series:
        """Count the deliveries that ended without an ack, for which RabbitMQ has no counter."""
        return _agreed(self.delivered - self.auto_acked - self.acked - self.unacked)

    @cached_property
    def dead_lettered(self) -> Series:
        """Count the rejections that sent the message on to the fail queue.

        A requeue shows only when the message is delivered again. A late one must not cancel later rejections.
        """
        net = self.rejected - _agreed(self.requeued)
        rises = (max(net.rise(STEP_SECONDS, age), 0) for age in reversed(_AGES))
        return Series(tuple(accumulate(rises))[::-1])

    @property
    def rejected_per_minute(self) -> int:
        return self.rejected.rise(MINUTE)

    @property
    def last_active_minute(self) -> tuple[list[int], int]:
        """Give the failures in each step of the last minute, largest first, and that minute's acks.

        A slow consumer, or a long retry delay, leaves whole minutes with neither, so those are passed over.
        Beside acks, a requeue is no failure: one bad message can cause any number of them.
        """
        ages = (age for age in _AGES if self._has_settled_any(STEP_SECONDS, age))
        age = 0 if self._has_settled_any(MINUTE, 0) else next(ages, 0)
        acks = self.acked.rise(MINUTE, age)
        return (self.dead_lettered if acks else self.rejected).steps(MINUTE, age), acks

    def _has_settled_any(self, seconds: int, ending_ago: int) -> bool:
        return bool(self.rejected.rise(seconds, ending_ago) or self.acked.rise(seconds, ending_ago))


def _agreed(total: Series) -> Series:
    """Let a total rise only once three samples in a row show that, and never let it fall.

    Its parts are sampled at different moments, so a consumer that has just taken many messages would
    otherwise seem to have rejected them.
    """
    samples = total.samples
    lows = [min(samples[place : place + _SAMPLES_TO_AGREE]) for place in range(len(samples))]
    return Series(tuple(accumulate(reversed(lows), max))[::-1])
