"""Numbers and names as text. A name from the database or the broker must not act as anything else."""

import re
import shlex
from collections.abc import Iterable

_COMMAND = re.compile(
    r"\borgpipes (deploy|doctor|leftovers|prune|show|status|verify|retries (list|show|release|park|save))\b"
    r"(?! --stack)"
)
_given_stack: str | None = None


def remember_stack(stack: str | None) -> str | None:
    """Note the value of --stack, for `with_stack`."""
    global _given_stack
    _given_stack = stack
    return stack


def with_stack(advice: str) -> str:
    """Repeat the user's --stack in each command that we advise, or it would act on the selected stack."""
    if not _given_stack:
        return advice
    option = f" --stack {shlex.quote(_given_stack)}"
    return _COMMAND.sub(lambda command: command[0] + option, advice)


def count(number: int | None, noun: str) -> str:
    if number is None:
        return f"an unknown number of {noun}s"
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(names: Iterable[object], most: int = 5) -> str:
    listed = [str(name) for name in names]
    more = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + more


def printable(text: str) -> str:
    """For a terminal or a log: control characters, line breaks included, are spelled out."""
    if not text.isprintable():
        text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    return without_colour_markup(text)


def without_colour_markup(text: str) -> str:
    """Pulumi reads `<{%` as the start of a colour, and crashes on a colour that it does not know."""
    return text.replace("<{%", r"<{\x25")


def markdown(text: str) -> str:
    """For a paragraph or a table cell. The joiners stop GitHub from making mentions and links."""
    escaped = re.sub(r"[\\`*_\[\]<>|&~$#!]", r"\\\g<0>", printable(text))
    return re.sub(r"@|:(?=//)|(?<=www)(?=\.)", r"\g<0>&#8288;", escaped)


def mermaid(text: str) -> str:
    """For a quoted label."""
    return re.sub(r"[^\w .,-]", lambda match: f"#{ord(match[0])};", printable(text))
