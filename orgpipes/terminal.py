"""Progress, tables and colour on a terminal, and plain text in a pipe or under NO_COLOR.

rich is imported only for a terminal. It gets each text as a `Text`, in which it reads no markup.
"""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from orgpipes.text import printable, with_stack

_WIDE = 100  # a narrower terminal gets one space between columns, not two

# By a finding's level, or a doctor's verdict.
_STYLES = {
    "stop": "bold red",
    "error": "red",
    "warning": "yellow",
    "note": "cyan",
    "FAIL": "bold red",
    "ok": "green",
    "skip": "dim",
}


@dataclass(frozen=True)
class Cell:
    text: str
    level: str = ""  # gives it its colour
    is_number: bool = False


def is_styled() -> bool:
    """Say whether stdout is a terminal that wants tables and colour."""
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"


def coloured(text: str, level: str) -> str:
    """Give one line of text in its level's colour."""
    if not is_styled():
        return printable(text)
    from rich.style import Style

    return Style.parse(_STYLES[level]).render(printable(text))


def labelled(level: str, line: str) -> str:
    """Give `level: line`, with the level in its colour."""
    return f"{coloured(level, level)}: {printable(line)}"


def table(headings: Sequence[str], rows: Sequence[Sequence[Cell | str | float | None]]) -> str:
    """Lay rows out under their headings. Numbers go to the right, and None is an unknown number."""
    cells = [[_cell(value) for value in row] for row in rows]
    is_number = [any(row[column].is_number for row in cells) for column in range(len(headings))]
    lines = (_rich_table if is_styled() else _plain_table)(headings, cells, is_number)
    return "\n".join(line.rstrip() for line in lines)


def _cell(value: Cell | str | float | None) -> Cell:
    match value:
        case Cell():
            return replace(value, text=printable(value.text))
        case str():
            return Cell(printable(value))
        case _:
            return Cell(figure(value), is_number=True)


def figure(number: float | None) -> str:
    """Give a count or a rate, or a question mark for one that is unknown."""
    return "?" if number is None else format(number, "," if isinstance(number, int) else ",.1f")


def _plain_table(headings: Sequence[str], cells: list[list[Cell]], is_number: list[bool]) -> list[str]:
    rows = [headings, *([cell.text for cell in row] for row in cells)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            text.rjust(width) if to_the_right else text.ljust(width)
            for text, width, to_the_right in zip(row, widths, is_number, strict=True)
        )
        for row in rows
    ]


def _rich_table(headings: Sequence[str], cells: list[list[Cell]], is_number: list[bool]) -> list[str]:
    """Fit the terminal's width by wrapping text. Nothing is cut off."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console = Console()
    gap = 2 if console.width >= _WIDE else 1
    grid = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, gap - 1, 0, 0))
    columns = [[heading, *(row[place].text for row in cells)] for place, heading in enumerate(headings)]
    widths = _widths(columns, console.width - gap * (len(columns) - 1))
    for heading, to_the_right, width in zip(headings, is_number, widths, strict=True):
        if to_the_right:
            grid.add_column(Text(heading), justify="right", no_wrap=True)
        else:
            grid.add_column(Text(heading), overflow="fold", max_width=width)
    for row in cells:
        grid.add_row(*(Text(cell.text, _STYLES.get(cell.level, "")) for cell in row))
    with console.capture() as capture:
        console.print(grid)
    return capture.get().splitlines()


def _widths(columns: list[list[str]], room: int) -> Sequence[int | None]:
    """Share the room out so that no name is split. Where that cannot be, None leaves a width to rich."""
    from rich.cells import cell_len

    widths = [max(map(cell_len, " ".join(texts).split()), default=0) for texts in columns]
    if sum(widths) > room:
        return [None] * len(columns)
    for place, texts in enumerate(columns):
        spare = room - sum(widths)
        widths[place] = min(max(map(cell_len, texts)), widths[place] + spare)
    return widths


def say(text: str) -> None:
    """Tell of progress on stderr, so that stdout holds only a command's result."""
    print(with_stack(text), file=sys.stderr, flush=True)
