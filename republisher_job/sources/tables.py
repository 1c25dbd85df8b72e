"""Reads CSV: a BigQuery subscription's rows, or the log entries that Logs Explorer downloads."""

import csv
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from msgspec import Raw

from republisher_job.contract.rawjson import Malformed, compact, fold
from republisher_job.sources.limits import MAX_RECORD_BYTES, check_size, count_values, size_of

SPLIT_INTO_COLUMNS = (
    "the CSV spreads the payload over columns, which loses its types; download these logs as JSON"
)


class Header(NamedTuple):
    line: int
    separator: str


def find_header(head: str) -> Header | None:
    """Find the line that names a payload's column, and the separator that the spreadsheet chose."""
    for number, line in enumerate(head.split("\n")[:10], 1):
        if "{" in line:  # a payload, which the header would have come before
            return None
        for separator in sorted(",;\t|", key=line.count, reverse=True):
            names = [cell.strip(' "') for cell in line.split(separator)]
            if any(fold(name) == "data" or _is_log_column(name) for name in names):
                return Header(number, separator)
    return None


def read_csv(
    lines: Iterator[str], header: Header, request_field: str = "originalRequest"
) -> Iterator[tuple[int, dict[str, Any] | Malformed]]:
    """Yield each row by its columns' names, with its first line."""
    names: list[str] = []
    for line, cells in _rows(lines, header.separator):
        if isinstance(cells, Malformed):
            yield line, cells
        elif not names:
            names = cells if line >= header.line else []
        elif not any(cells) or cells == names:  # joined files repeat the header
            continue
        elif len(cells) < len(names) or any(cells[len(names) :]):
            yield line, Malformed(f"the row has {len(cells)} cells and the header has {len(names)}")
        elif any(map(_is_log_column, names)):
            yield line, _log_entry(dict(zip(names, cells, strict=False)), request_field)
        else:
            yield line, dict(zip(names, cells, strict=False))


def _rows(lines: Iterator[str], separator: str) -> Iterator[tuple[int, list[str] | Malformed]]:
    size = values = 0  # of the current row, which may span lines

    def measured_lines() -> Iterator[str]:
        nonlocal size, values
        for text in lines:
            size += size_of(text)
            values += count_values(text, separator)
            check_size(size, values)
            yield text

    csv.field_size_limit(MAX_RECORD_BYTES)
    reader = csv.reader(measured_lines(), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            yield line, [cell.strip() for cell in row]
            line, size, values = reader.line_num + 1, 0, 0
    except Malformed as fault:
        yield line, fault


def _is_log_column(name: str) -> bool:
    return fold(name.partition(".")[0]) in ("jsonpayload", "textpayload")


def _log_entry(row: dict[str, str], request_field: str) -> dict[str, Any] | Malformed:
    """Rebuild a log entry from its row, in which each nested field has a column such as jsonPayload.a.b."""
    entry: dict[str, Any] = {"textPayload": ""}
    for name, cell in row.items():
        if fold(name) == "timestamp":
            entry["timestamp"] = cell
        elif cell and _is_log_column(name):
            top, *path = name.split(".")
            if fold(request_field) in map(fold, path):
                return Malformed(SPLIT_INTO_COLUMNS)
            if fold(top) == "textpayload":
                entry["textPayload"] = cell
            else:
                _put(entry, ["jsonPayload", *path], cell)
    return entry


def _put(entry: dict[str, Any], path: list[str], cell: str) -> None:
    parent, depth = entry, 0
    while depth < len(path) - 1 and isinstance(parent.setdefault(path[depth], {}), dict):
        parent = parent[path[depth]]
        depth += 1
        if fold(path[depth - 1]) == "attributes":  # an attribute's own name may hold dots
            parent[".".join(path[depth:])] = cell
            return
    key = ".".join(path[depth:])
    parent[key] = cell
    # A list, or a whole jsonPayload, was not logged as text, so its numbers may have been rounded.
    if cell.startswith("[") or len(path) == 1:
        with suppress(Malformed, UnicodeEncodeError):
            parent[key] = Raw(compact(cell.encode()))
