"""The ledger's file format, version 1. Pure.

    republisher-ledger 1
    CRC32 KEY:FIRST:BITS KEY:FIRST:BITS ...

Each line is one write, and its numbers are hexadecimal. KEY is a hash of a request and its output topic. The
request includes its contact list, so a position in that list stands for a contact's entry: bit n of BITS says
that the contact at position FIRST + n was sent.

In a folder, each file sent/NAME has a file counts/NAME that says how many lines of records it holds at least:

    republisher-count 1 LINES
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from zlib import crc32

from republisher_job.errors import CannotRunError

HEADER = b"republisher-ledger 1\n"
_PART_OF_A_LINE = re.compile(rb"[0-9a-f: ]*\0*")  # a power cut can leave zeros where the rest should be
Sent = tuple[bytes, int]  # a key, and a bit for each position that was sent


def bits_of(positions: Sequence[int]) -> int:
    """Set one bit for each of these ascending positions."""
    first, span = positions[0], positions[-1] - positions[0] + 1
    if span == len(positions):
        return ((1 << span) - 1) << first
    digits = bytearray(b"0" * span)  # adding the bits one by one would take quadratic time
    for position in positions:
        digits[first - position - 1] = ord("1")
    return int(digits, 2) << first


def positions_of(bits: int) -> list[int]:
    return [position for position, digit in enumerate(reversed(f"{bits:b}")) if digit == "1"]


def to_line(sent: Iterable[Sent]) -> bytes:
    fields = []
    for key, bits in sent:
        first = (bits & -bits).bit_length() - 1  # the lowest bit that is set
        fields.append(b"%s:%x:%x" % (key, first, bits >> first))
    text = b" ".join(fields)
    return b"%08x %s\n" % (crc32(text), text)


def to_count(lines: int) -> bytes:
    return b"republisher-count 1 %d\n" % lines


def parse_count(content: bytes) -> int:
    """Read a count. One that a power cut has spoilt promises nothing."""
    found = re.fullmatch(rb"republisher-count 1 (\d{1,18})\n", content)
    return int(found[1]) if found else 0


def damaged(name: str, problem: str) -> CannotRunError:
    return CannotRunError(
        f"The ledger's {name} {problem}, so nothing is sent. Restore it from a copy."
        " Or move it out of the ledger, which lets its contacts be sent again."
    )


def parse(name: str, lines: Iterator[bytes]) -> Iterator[Sent]:
    """Read one file. Its last write may be cut short, and is then left out. Any other damage raises."""
    header = next(lines, b"")
    if not HEADER.startswith(header.rstrip(b"\0")):
        raise CannotRunError(
            f"{name} is not a ledger file of version 1. If a newer republisher wrote it, use that one."
            " Otherwise move it out of the ledger."
        )
    if len(header) > len(HEADER):  # the header is a write of its own, so these zeros cover later ones
        raise damaged(name, "has been overwritten with zeros")
    for number, line in enumerate(lines, 2):
        if _PART_OF_A_LINE.fullmatch(line):  # it has no end, so it is the last
            continue
        checksum, _, text = line.removesuffix(b"\n").partition(b" ")
        if checksum != b"%08x" % crc32(text):
            raise damaged(name, f"is damaged at line {number}")
        for field in text.split():
            key, first, bits = field.split(b":")
            yield key, int(bits, 16) << int(first, 16)
