"""One line of the doctor's report."""

from dataclasses import dataclass
from typing import Literal

from orgpipes.terminal import coloured
from orgpipes.text import printable


@dataclass(frozen=True)
class Diagnosis:
    status: Literal["ok", "note", "skip", "FAIL"]
    subject: str
    text: str  # what was found and, for a note or a failure, the fix

    def __str__(self) -> str:
        heading = f"{self.status:<5} {self.subject:<14} "
        lines = map(printable, self.text.split("\n"))
        return heading + f"\n{' ' * len(heading)}".join(lines)

    def in_colour(self) -> str:
        """Give the same text for stdout: on a terminal, the status has its colour."""
        return coloured(self.status, self.status) + str(self).removeprefix(self.status)
