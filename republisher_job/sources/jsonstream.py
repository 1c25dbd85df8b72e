"""Splits text into records: JSON (compact, indented, one a line or in an array) and the lines of a log."""

import json
import re
from collections.abc import Callable, Iterator

from republisher_job.contract.rawjson import NO_BREAK_SPACES, TOO_DEEP, Malformed
from republisher_job.sources.limits import (
    MAX_RECORD_BYTES,
    MAX_RECORD_VALUES,
    RecordTooLargeError,
    check_size,
    count_values,
    size_of,
)

_CHUNK_CHARS = 65_536
# This only finds where a value ends, so it builds as little as it can.
_scan = json.JSONDecoder(object_pairs_hook=len, parse_int=len, parse_float=len).raw_decode
_RECORD_START = re.compile(r"[^\s,\ufeff]")  # joined files leave byte-order marks between records
_LOG_PREFIX = re.compile(r'\[[^\n\[\]{}"]{1,80}\] *\S')  # such as "[ERROR] failed", which opens no array


class TextLine(str):
    """A line that is not JSON, with the indented lines that continue it."""


def split_json(head: str, read: Callable[[int], str]) -> Iterator[tuple[int, str | Malformed]]:
    """Yield each record's line, with its text or its fault. After a fault it resumes at the next record."""
    text = _Window(head, read)
    array_line = 0  # where the array that we are in opened
    line = 1
    try:
        while first := text.skip_gap():
            line = text.line
            if first == "[" and not array_line and not _LOG_PREFIX.match(text.peek(100)):
                array_line = line
                text.advance(1)
            elif first == "]" and array_line:
                array_line = 0
                text.advance(1)
            elif first == "{" or array_line:
                yield line, text.take_value()
            else:
                yield line, TextLine(text.take_lines())
    except RecordTooLargeError as fault:
        yield line, fault
        return
    if array_line:
        yield array_line, Malformed("the array that opens here never closes, so the file may be cut short")


class _Window:
    """The part of the stream that is in memory, and our place in it."""

    def __init__(self, head: str, read: Callable[[int], str]) -> None:
        self._read, self._text, self._at = read, head, 0
        self.line = 1
        self._indent = 0  # of the current line

    def _read_more(self) -> bool:
        """Drop what has been passed, and double the rest, up to the limit on a record's size."""
        self._text, self._at = self._text[self._at :], 0
        check_size(size_of(self._text))
        wanted = min(len(self._text), MAX_RECORD_BYTES + 1 - len(self._text))
        more = self._read(max(_CHUNK_CHARS, wanted))
        self._text += more
        return bool(more)

    def peek(self, count: int) -> str:
        while len(self._text) - self._at < count and self._read_more():
            pass
        return self._text[self._at : self._at + count]

    def advance(self, count: int) -> str:
        passed = self._text[self._at : self._at + count]
        self._at += count
        self.line += passed.count("\n")
        return passed

    def skip_gap(self) -> str:
        """Move to the first character of the next record and return it, or "" at the end."""
        while not (found := _RECORD_START.search(self._text, self._at)):
            self.advance(max(0, self._text.rfind("\n") - self._at))  # the last line's indent still counts
            if not self._read_more():
                return ""
        if "\n" in (gap := self.advance(found.start() - self._at)):
            self._indent = len(gap) - gap.rindex("\n") - 1
        return found[0]

    def take_value(self) -> str | Malformed:
        """Take one JSON value. If it is broken, pass its lines and return the fault."""
        try:
            value = self.advance(self._value_length())
        except RecordTooLargeError:
            raise
        except Malformed as fault:
            self.take_lines()
            return fault
        if len(value) > MAX_RECORD_VALUES:
            check_size(size_of(value), count_values(value))
        return value

    def _value_length(self) -> int:
        while True:
            try:
                return _scan(self._text, self._at)[1] - self._at
            except RecursionError:
                raise Malformed(TOO_DEEP) from None
            except json.JSONDecodeError as error:
                if self._text.startswith("\xa0", error.pos):
                    raise Malformed(NO_BREAK_SPACES) from None
                line = self.line + self._text.count("\n", self._at, error.pos)
                problem = error.msg.lower().removesuffix(" at").removesuffix(" starting")
                may_continue = problem.startswith("unterminated") or error.pos > len(self._text) - 10
            if may_continue:
                check_size(0, count_values(self._text[self._at :]))
            if not (may_continue and self._read_more()):
                raise Malformed(f"not JSON: {problem} on line {line}")

    def take_lines(self) -> str:
        """Take the rest of this line, the lines indented further than it, and a closing brace after them."""
        next_record = re.compile(rf"\n[ \t]{{0,{self._indent}}}[^\s}}]")
        while not (found := next_record.search(self._text, self._at)) and self._read_more():
            pass
        lines = self.advance((found.start() if found else len(self._text)) - self._at)
        check_size(size_of(lines), count_values(lines))
        return lines
