"""Reads the YAML that `gcloud pubsub subscriptions pull` prints."""

import io
import re
from collections.abc import Iterator
from itertools import chain
from typing import Any

import yaml

from republisher_job.contract.rawjson import MAX_DEPTH, TOO_DEEP, Malformed
from republisher_job.sources.limits import RecordTooLargeError, check_size, size_of

MAX_EVENTS = 1000  # a pulled message, with Pub/Sub's most attributes, has about 220 keys and values
NOT_A_PULL = "only `gcloud pubsub subscriptions pull` is read as YAML; export this with --format=json"
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)  # all strings, so `no` and `007` stay as typed


def is_yaml(head: str) -> bool:
    """Look for a document marker at the start, or for the key under which gcloud prints a message."""
    return bool(re.match(r"\s*---[ \t]*\n", head) or re.search(r"^message:[ \t]*$", head, re.M))


def read_yaml(lines: Iterator[str]) -> Iterator[tuple[int, dict[str, Any] | Malformed]]:
    """Yield each document with its first line. Each is parsed alone, so a bad one does not hide the rest."""
    document, start, size = io.StringIO(), 1, 0
    try:
        for number, line in enumerate(chain(lines, ["---"]), 1):
            if line.rstrip() == "---":
                if record := _parse(document.getvalue()):
                    yield start, record
                document, start, size = io.StringIO(), number + 1, 0
            else:
                size += size_of(line)
                check_size(size, values=number - start)
                document.write(line)
    except RecordTooLargeError as fault:
        yield start, fault


def _parse(text: str) -> dict[str, Any] | Malformed | None:
    try:
        if fault := _unsafe_to_load(text):
            return fault
        document = yaml.load(text, _LOADER)
    except (yaml.YAMLError, UnicodeEncodeError):
        has_odd_spaces = re.search(r"^[ \w]*:?[\t\xa0]", text, re.M)
        cause = "; replace its tabs or no-break spaces with plain spaces" if has_odd_spaces else ""
        return Malformed(f"not valid YAML in UTF-8{cause}")
    if not document:
        return None
    is_pulled_message = isinstance(document, dict) and isinstance(document.get("message"), dict)
    return document if is_pulled_message else Malformed(NOT_A_PULL)


def _unsafe_to_load(text: str) -> Malformed | None:
    """Look for deep nesting, aliases and too many values, against which the loader has no guard."""
    depth = 0
    for number, event in enumerate(yaml.parse(text, _LOADER)):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if depth > MAX_DEPTH or isinstance(event, yaml.AliasEvent):
            return Malformed(f"{TOO_DEEP}, or uses YAML aliases")
        if number > MAX_EVENTS:
            return Malformed(NOT_A_PULL)
    return None
