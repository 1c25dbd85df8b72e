"""Finds the JSON inside a log's text: plain, quoted or in base64."""

import base64
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from republisher_job.contract.rawjson import Malformed, compact, fold

MAX_BROKEN = 500  # each may be scanned to the end of its log entry
_JSON_START = re.compile(r'"?\{\s*(\\n\s*)?\\?"|eyJ[\w+/-]+=*', re.A)  # eyJ is {" in base64
# Where a shortened value ends: at an ellipsis, a line's end, or the next label in an alert's summary.
_CUT = re.compile(r"\.\.\.|…|\n|\} fired for |, ?\w+=")
_scan = json.JSONDecoder(object_pairs_hook=len, parse_int=len).raw_decode


@dataclass(frozen=True)
class CutShort:
    """A payload that is not whole. `text` runs from its request's key to the end of the field."""

    text: str

    def is_start_of(self, payload: bytes) -> bool:
        start = _CUT.split(self.text, maxsplit=1)[0]
        return _without_layout(start) in _without_layout(payload.decode(errors="replace"))


def key_pattern(name: str) -> str:
    """Make a regular expression for a key in any letter case, with or without underscores."""
    return f"(?i:{'_*'.join(map(re.escape, fold(name)))})"


def embedded_json(text: str, request_field: str = "originalRequest") -> Iterator[bytes | CutShort]:
    """Yield each whole JSON value in the text, and each payload that starts but does not end."""
    request_key = re.compile(key_pattern(request_field) + r'\\*"\s*:')
    at = broken = 0
    passed = 0  # the end of the last whole value
    while match := _JSON_START.search(text, at):
        at = match.start() + 1
        try:
            if match[0].startswith("eyJ"):
                at = match.end()
                yield from _in_base64(match[0], request_key)
                continue
            end = _scan(text, match.start())[1]
            if end > match.end():  # otherwise the quote was only prose around the JSON
                at = end
                value = compact(text[match.start() : end].encode())
                yield from _cut_short(request_key, text, passed, match.start())
                yield value
                passed = end
        except (Malformed, ValueError, RecursionError):  # most braces in a log line are not ours
            broken += 1
            if broken > MAX_BROKEN:
                raise Malformed(
                    f"the log entry has over {MAX_BROKEN} pieces of broken JSON, so it may be cut short"
                ) from None
    yield from _cut_short(request_key, text, passed, len(text))


def decode_base64(text: str) -> bytes:
    """Decode either alphabet, and nothing else: gcloud writes the URL-safe one, and REST the standard one."""
    try:
        letters = "".join(text.split()).rstrip("=")
        return base64.b64decode(letters + "=" * (-len(letters) % 4), altchars=b"-_", validate=True)
    except ValueError:
        raise Malformed("data is neither a JSON object nor base64") from None


def _in_base64(letters: str, request_key: re.Pattern[str]) -> Iterator[bytes | CutShort]:
    try:
        yield compact(decode_base64(letters))
    except Malformed:
        start = decode_base64(letters[: len(letters) // 4 * 4]).decode(errors="ignore")
        yield from _cut_short(request_key, start, 0, len(start))
        raise


def _cut_short(request_key: re.Pattern[str], text: str, start: int, end: int) -> Iterator[CutShort]:
    """Yield a payload whose key lies in this stretch of text, which holds no whole JSON."""
    if key := request_key.search(text, start, end):
        yield CutShort(text[key.start() : key.start() + 10_000])  # enough to tell one payload from another


def _without_layout(text: str) -> str:
    return re.sub(r"[\s\\]", "", text)
