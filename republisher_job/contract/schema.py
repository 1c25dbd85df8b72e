"""Finds a message's parts by the names in the settings, and suggests a setting when one is missing.

What is said here reaches logs, so it names keys and never values.
"""

import re
from collections.abc import Collection, Iterable, Iterator

import msgspec
from msgspec import Raw

from republisher_job.contract.rawjson import Fields, fields, fold, items, spelling, starts_with

MAX_KEYS_SHOWN = 20
_PLAIN_KEY = re.compile(r"[A-Za-z_][A-Za-z_.-]{0,60}\d{0,2}")  # any other may be someone's address or id
_FAILURE = re.compile(r"fail|error|reject|bounce|invalid|unsuccess|unsent|undeliver")
_NOT_CONTACTS = re.compile(r"code|(?<!ac)count|reason|message|status")
_CONTACTS = re.compile(r"contact|recipient|user|(ed|failure|invalid|unsent)ids$")


def find(found: Fields, name: str) -> Raw | None:
    """Find the value of a key, or else of a dotted path such as contact.id. A null is returned as it is."""
    if (key := spelling(found, name)) is not None:
        return found[key]
    first, dot, rest = name.partition(".")
    if not dot:
        return None
    if (key := spelling(found, first)) is not None and starts_with(found[key], b"{"):
        return find(fields(found[key], f"the {first} of {name}"), rest)
    return find(found, name.replace(".", ""))  # a failure may hold contact.id as contactId


def contact_id(text: bytes) -> bytes | None:
    """Read JSON as an id, so that 2 equals "2". None if it is neither a whole number nor a string."""
    if text.isdigit() or text.removeprefix(b"-").isdigit():
        return text
    return (text.startswith(b'"') and msgspec.json.decode(text, type=str).encode()) or None


def hint(found: Fields, flag: str = "", guess: str | None = None) -> str:
    """List an object's keys, and the setting that would fit it, as the end of an error."""
    shown = [key for key in found if _PLAIN_KEY.fullmatch(key)][:MAX_KEYS_SHOWN]
    if hidden := len(found) - len(shown):
        shown.append(f"{hidden} not shown")
    return f"; keys found: {', '.join(shown) or 'none'}" + (f"; try {flag}={guess}" if guess else "")


def likeliest_request(results: Fields) -> str | None:
    """Choose an object that holds a list of objects."""
    objects = {
        key: fields(raw, "a part of the message") for key, raw in results.items() if starts_with(raw, b"{")
    }
    holders = [key for key, found in objects.items() if likeliest_contacts(found)]
    return _prefer(holders, "request")


def likeliest_contacts(request: Fields) -> str | None:
    lists = [key for key, raw in request.items() if starts_with(raw, b"[{")]
    return _prefer([key for key in lists if not _FAILURE.search(fold(key))], "contact|recipient")


def likeliest_id(contact: Fields) -> str | None:
    return _prefer((path for path, _ in _ids_within(contact)), "contact")


def misplaced_failures(results: Fields, ids: Collection[bytes | None], id_field: str) -> str | None:
    """Find a list that plainly names failed contacts, and return the failures setting that would read it.

    Its name must speak of failure. Then it must hold a contact's id, or its name must speak of contacts too.
    Of several, the one that holds the most ids is taken.
    """
    matches: dict[str, int] = {}
    for path, raw in _leaves(results):
        name = fold(path)
        if not starts_with(raw, b"[") or not _FAILURE.search(name):
            continue
        entries, last_name = items(raw, "a list"), name.rpartition(".")[2]
        speaks_of_contacts = _CONTACTS.search(last_name)
        if _NOT_CONTACTS.search(last_name) and not speaks_of_contacts:  # a bare 2 is then a code, not an id
            entries = [entry for entry in entries if starts_with(entry, b"{")]
        named = set(_ids_named(entries, id_field)).intersection(ids)
        if named or (entries and speaks_of_contacts):
            matches[path[5:] if name.startswith("data.") else f"/{path}"] = len(named)
    return max(matches, key=lambda setting: matches[setting], default=None)


def _ids_named(entries: list[Raw], id_field: str) -> Iterator[bytes | None]:
    for entry in entries:
        if starts_with(entry, b"{"):
            found = fields(entry, "a failure")
            yield from (each for _, each in _ids_within(found))
            yield contact_id(bytes(find(found, id_field) or b""))
        else:
            yield contact_id(bytes(entry))


def _ids_within(found: Fields) -> Iterator[tuple[str, bytes]]:
    for path, raw in _leaves(found):
        if fold(path).endswith("id") and (text := contact_id(bytes(raw))):
            yield path, text


def _leaves(found: Fields, depth: int = 3) -> Iterator[tuple[str, Raw]]:
    """Yield each value that is no object, with its dotted path."""
    for key, raw in found.items():
        if not _PLAIN_KEY.fullmatch(key):
            continue
        if not starts_with(raw, b"{"):
            yield key, raw
        elif depth > 1:
            for path, leaf in _leaves(fields(raw, "a part of the message"), depth - 1):
                yield f"{key}.{path}", leaf


def _prefer(keys: Iterable[str], words: str) -> str | None:
    plain = filter(_PLAIN_KEY.fullmatch, keys)
    return max(plain, key=lambda key: bool(re.search(words, fold(key))), default=None)
