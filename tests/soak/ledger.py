"""The oracle: what was published, where each copy ended up, and what is therefore lost or doubled.

A message that is routed to two work queues is two copies, and each is followed on its own.
"""

from collections import Counter, defaultdict
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Published:
    org: int
    exchange: str
    queues: frozenset[str]  # bound both before and after it was published
    step: int


@dataclass(frozen=True)
class Copy:
    number: int
    queue: str | None  # the work queue that it was routed to; None for a confirmation with no route
    place: str  # where it ended up
    keeper: int | None  # the org that this place belongs to


@dataclass
class Verdict:
    lost: list[str] = field(default_factory=list)
    misplaced: list[str] = field(default_factory=list)
    unexplained_doubles: list[str] = field(default_factory=list)
    doubles: int = 0


class Ledger:
    def __init__(self):
        self.last_number = 0
        self.published = {}  # by number: those that the broker confirmed and did not return
        self.copies = []
        self._interruptions = []
        self._doubtful_acks = Counter()

    def next_number(self):
        self.last_number += 1
        return self.last_number

    def allow_a_double(self, org=None):
        """Note a move that was cut short: each message so far, of this org or of all, may exist once more."""
        self._interruptions.append((org, self.last_number))

    def doubt_acks(self, copies):
        """Note acks that a cut connection may have swallowed, so that the broker delivers them again."""
        self._doubtful_acks.update((copy.number, copy.queue) for copy in copies)

    def verdict(self):
        verdict, found = Verdict(), defaultdict(lambda: defaultdict(list))
        for copy in self.copies:
            found[copy.number][copy.queue].append(copy)
        for number, message in self.published.items():
            self._judge(number, message, found[number], verdict)
        return verdict

    def _judge(self, number, message, found, verdict):
        name = f"message {number} (step {message.step}, {message.exchange})"
        missing = sorted(message.queues - found.keys())
        if not found and not missing:
            missing = ["any queue"]
        verdict.lost += [f"{name} for {queue}" for queue in missing]

        for queue, copies in found.items():
            strays = [copy for copy in copies if copy.keeper != message.org]
            verdict.misplaced += [f"{name} is in {copy.place}" for copy in strays]
            verdict.doubles += len(copies) - 1
            if len(copies) - 1 > self._doubles_allowed(number, message.org, queue):
                places = ", ".join(copy.place for copy in copies)
                verdict.unexplained_doubles.append(f"{name} for {queue}: {places}")

    def _doubles_allowed(self, number, org, queue):
        moves = sum(whose in (None, org) and number <= last for whose, last in self._interruptions)
        return moves + self._doubtful_acks[number, queue]
