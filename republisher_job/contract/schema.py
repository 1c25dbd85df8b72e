"""Reads a message's request, contacts and failures by the names in the settings, and says what is in doubt.

What is said here reaches logs, so it names keys and never values.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from difflib import get_close_matches
from operator import itemgetter
from typing import NamedTuple

import msgspec
from msgspec import Raw

from republisher_job.contract.rawjson import (
    Fields,
    Malformed,
    encode_lines,
    fields,
    fields_of_lines,
    find,
    fold,
    has_members,
    is_null,
    items,
    spelling,
    starts_with,
)
from republisher_job.settings import JobSettings

DEFAULT_FAILURES_FIELD = "failures"
CONTACTS_IN_A_CHUNK = 1000  # an object for each contact at once would take many times the input's size
MAX_KEYS_SHOWN = 20
NO_VALUE = {b"", b"0", b"[]", b"{}", b"null", b"nil", b"None", b"false"}
_PLAIN_KEY = re.compile(r"/?[A-Za-z_][A-Za-z_.-]{0,60}\d{0,2}")  # any other may be someone's address or id

NamedValues = Sequence[tuple[str, Raw]]


class Results(NamedTuple):
    """The parts of one input."""

    request: Raw
    shared: Fields  # the request without its contacts
    contacts: list[Raw]
    chunks: list[bytes]  # the contacts again, one a line
    ids: list[bytes]
    overrides_shared: bool  # some contact has a key that the request has too
    failures: Raw | None  # None if the key is missing
    failed: set[bytes]
    outside: Fields  # all that is outside the request, each under the failures field that would name it


def read_results(data: bytes, settings: JobSettings) -> Results:
    message = fields(data, "the message")
    request = _pop_request(message, settings)
    shared = fields(request, settings.request_field)
    contacts = _pop_contacts(shared, settings)
    name = failures_field(settings)
    outside = _outside_the_request(message, name)
    failures = find(outside, name)
    chunks = in_chunks(contacts)
    ids, overrides_shared = _read_contacts(chunks, shared, settings.contact_id_field)
    failed = _failed_ids(items(failures, _shown(name)), settings.contact_id_field)
    return Results(request, shared, contacts, chunks, ids, overrides_shared, failures, failed, outside)


def failures_field(settings: JobSettings) -> str:
    return settings.failures_field or DEFAULT_FAILURES_FIELD


def in_chunks(contacts: list[Raw]) -> list[bytes]:
    starts = range(0, len(contacts), CONTACTS_IN_A_CHUNK)
    return [encode_lines(contacts[start : start + CONTACTS_IN_A_CHUNK]) for start in starts]


def _pop_request(message: Fields, settings: JobSettings) -> Raw:
    key = spelling(message, settings.request_field)
    if key is None or is_null(message[key]):
        hint = _hint(message, "--request-field", likeliest_request(message))
        raise Malformed(f"no {settings.request_field}{hint}")
    return message.pop(key)


def _pop_contacts(request: Fields, settings: JobSettings) -> list[Raw]:
    name = settings.contacts_field
    key = spelling(request, name)
    if key is not None and (starts_with(request[key], b"[") or is_null(request[key])):
        return items(request.pop(key), name)
    problem = f" has no contact list named {name}" if key is None else f".{name} is not a list"
    hint = _hint(request, "--contacts-field", _likeliest_contacts(request))
    raise Malformed(f"{settings.request_field}{problem}{hint}")


def _outside_the_request(message: Fields, failures_name: str) -> Fields:
    """Name each member of `data` by its key, and each other member of the message by /KEY."""
    outside: Fields = {}
    if not failures_name.startswith("/") and (key := spelling(message, "data")) is not None:
        data = message.pop(key)
        outside = {} if is_null(data) else fields(data, "data")
    for key, raw in message.items():
        outside[f"/{key}"] = raw
    return outside


def _read_contacts(chunks: list[bytes], shared: Fields, id_field: str) -> tuple[list[bytes], bool]:
    """Return each contact's id, and whether any contact overrides a shared field."""
    ids: list[bytes] = []
    overrides_shared = False
    for chunk in chunks:
        contacts = fields_of_lines(chunk, "a contact")
        keys = set().union(*contacts)
        overrides_shared = overrides_shared or not keys.isdisjoint(shared)
        found = _ids(contacts, keys, id_field)
        if not all(found):
            position = found.index(b"")
            hint = _hint(contacts[position], "--contact-id-field", _likeliest_id(contacts[position]))
            number = len(ids) + position + 1
            raise Malformed(f"contact {number} has no {id_field} that is a whole number or a string{hint}")
        ids += found
    return ids, overrides_shared


def _ids(contacts: list[Fields], keys: set[str], id_field: str) -> list[bytes]:
    try:  # usually all have the id under one spelling, which is several times quicker to read
        texts = encode_lines(map(itemgetter(spelling(keys, id_field) or id_field), contacts)).splitlines()
    except (KeyError, Malformed):
        texts = [bytes(find(contact, id_field) or b"") for contact in contacts]
    return texts if b"".join(texts).isdigit() else list(map(_as_id, texts))


def _as_id(text: bytes) -> bytes:
    """Read JSON as an id, so that 2 equals "2". It is empty unless it is a whole number or a string."""
    if text.startswith(b'"'):
        return msgspec.json.decode(text, type=str).encode() if b"\\" in text else text[1:-1]
    return text if text.removeprefix(b"-").isdigit() else b""


def _failed_ids(failures: list[Raw], id_field: str) -> set[bytes]:
    failed = set()
    for number, failure in enumerate(failures, 1):
        entry = fields(failure, f"failure {number}") if starts_with(failure, b"{") else None
        found = failure if entry is None else find(entry, id_field)
        if not (contact_id := _as_id(bytes(found or b""))):
            hint = "" if entry is None else _hint(entry)
            raise Malformed(f"failure {number} is neither an id nor an object with {id_field}{hint}")
        failed.add(contact_id)
    return failed


def doubt_about_failures(results: Results, beside: NamedValues, settings: JobSettings) -> str | None:
    """Say why a failed contact might be sent, if one might. `beside` is what a file holds next to the input.

    The rule looks at structure, since no list of words covers every schema.
    """
    if results.failed and (unmatched := results.failed.difference(results.ids)):
        return f"{len(unmatched)} of {len(results.failed)} failures match no contact"
    others = [(key, raw) for key, raw in results.outside.items() if raw is not results.failures]
    unread, beside = _about_contacts(others, results, settings), _about_contacts(beside, results, settings)
    if not (unread or beside):
        return None
    name = failures_field(settings)
    if settings.failures_field or results.failed:  # either shows where the failures are
        unread, beside = _named_like(name, unread, results), _named_like(name, beside, results)
    if beside:
        keys = list_keys([key for key, _ in beside], results.ids)
        way_out = f"if it does, put them in the payload's {_shown(name)}"
        return f"what the record holds beside its payload ({keys}) may name failed contacts; {way_out}"
    if unread:
        keys = list_keys([key for key, _ in unread], results.ids)
        lists = [path for path, raw in leaves(unread) if has_members(raw) and starts_with(raw, b"[")]
        way_out = "say where the failures are with --failures-field"
        if lists == [list_keys(lists, results.ids)]:  # there is one, and its name is safe to log
            way_out = f"if {lists[0]} lists them, pass --failures-field={lists[0]}"
        return f"what is not read ({keys}) may name failed contacts; {way_out}"
    return None


def _about_contacts(values: NamedValues, results: Results, settings: JobSettings) -> NamedValues:
    """Choose the lists and maps, and the plain values that are named for a contact or for the failures."""
    if not values:
        return ()
    ids_as_keys = {key.removeprefix("/").encode() for key, _ in values}.intersection(results.ids)
    names = fold(settings.contact_id_field), _last_name(failures_field(settings))
    return [
        (key, raw)
        for key, raw in values
        if has_members(raw)
        or key.removeprefix("/").encode() in ids_as_keys
        or ((fold(key) in names or _last_name(key) in names) and bytes(raw).strip(b'"') not in NO_VALUE)
    ]


def _named_like(name: str, values: NamedValues, results: Results) -> NamedValues:
    """Find the lists that naming the failures does not explain, since they are named like them."""
    wanted = _last_name(name)

    def is_alike(found: str, raw: Raw) -> bool:
        if found == wanted:
            return raw != results.failures
        if found == DEFAULT_FAILURES_FIELD:
            return not set(re.findall(rb'[^][{}",:]+', raw)).isdisjoint(results.ids)
        return results.failures is None and bool(get_close_matches(found, [wanted], cutoff=0.85))  # a typo

    return [
        (path, raw) for path, raw in leaves(values) if has_members(raw) and is_alike(_last_name(path), raw)
    ]


def _last_name(path: str) -> str:
    return fold(path.removeprefix("/").rpartition(".")[2])


def _shown(failures_name: str) -> str:
    return failures_name[1:] if failures_name.startswith("/") else f"data.{failures_name}"


def leaves(values: Iterable[tuple[str, Raw]], depth: int = 3) -> Iterator[tuple[str, Raw]]:
    """Yield each value with its dotted path, and after an object its members."""
    for key, raw in values:
        yield key, raw
        if depth > 1 and starts_with(raw, b"{"):
            for path, leaf in leaves(fields(raw, "a part of the message").items(), depth - 1):
                yield f"{key}.{path}", leaf


def list_keys(keys: Collection[str], ids: Iterable[bytes] = ()) -> str:
    """List the keys that are safe to log."""
    private = set(ids)
    plain = (key for key in keys if _PLAIN_KEY.fullmatch(key))
    shown = [key for key in plain if private.isdisjoint([key.encode(), *re.split(rb"[/.]", key.encode())])]
    shown = shown[:MAX_KEYS_SHOWN]
    if hidden := len(keys) - len(shown):
        shown.append(f"{hidden} not shown")
    return ", ".join(shown) or "none"


def _hint(found: Fields, flag: str = "", guess: str | None = None) -> str:
    """List an object's keys, and the setting that would fit it, as the end of an error."""
    return f"; keys found: {list_keys(found)}" + (f"; try {flag}={guess}" if guess else "")


def likeliest_request(message: Fields) -> str | None:
    """Choose an object that holds a list of objects."""
    objects = ((key, raw) for key, raw in message.items() if starts_with(raw, b"{") and fold(key) != "data")
    holders = [key for key, raw in objects if _likeliest_contacts(fields(raw, "a part of the message"))]
    return _prefer(holders, "request")


def _likeliest_contacts(request: Fields) -> str | None:
    lists = [key for key, raw in request.items() if starts_with(raw, b"[{") and "fail" not in fold(key)]
    return _prefer(lists, "contact|recipient")


def _likeliest_id(contact: Fields) -> str | None:
    paths = (
        path for path, raw in leaves(contact.items()) if fold(path).endswith("id") and _as_id(bytes(raw))
    )
    return _prefer(paths, "contact")


def _prefer(keys: Iterable[str], words: str) -> str | None:
    plain = filter(_PLAIN_KEY.fullmatch, keys)
    return max(plain, key=lambda key: bool(re.search(words, fold(key))), default=None)
