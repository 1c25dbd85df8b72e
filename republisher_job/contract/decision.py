"""The message contract: what becomes of one input. Pure, and shared by `run`, `inspect` and `submit`."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import lru_cache
from hashlib import sha256
from itertools import groupby, repeat
from operator import itemgetter

import msgspec
from msgspec import Raw

from republisher_job.contract import schema
from republisher_job.contract.message import Attributes, Output, PubSubMessage, original, refusal
from republisher_job.contract.rawjson import (
    Fields,
    Malformed,
    compact,
    each_fields,
    encode,
    fields,
    fold,
    is_null,
    items,
    pick,
    spelling,
    starts_with,
)
from republisher_job.contract.template import compile_template
from republisher_job.settings import PLACEHOLDER, JobSettings

_template = lru_cache(compile_template)
_values = msgspec.json.Decoder(float_hook=Raw).decode


def _plain_number(number: str) -> Raw:
    """Write 19.90 as 19.9 and 1e3 as 1000, since Go, Cloud Logging and BigQuery spell them differently."""
    exponent = number.lower().partition("e")[2]
    if len(exponent.lstrip("+-0")) > 3:  # beyond any double, and too long to write out
        return Raw(number)
    digits = format(Decimal(number), "f")
    return Raw(digits.rstrip("0").removesuffix(".") if "." in digits else digits)


_plain_values = msgspec.json.Decoder(float_hook=_plain_number).decode


@dataclass(frozen=True, slots=True)
class Republish:
    identity: bytes  # equal for inputs that differ only in whitespace or in what Google added
    topic: str
    outputs: Callable[[], Iterator[Output]]  # lazy, since together they can be a thousand times the input
    kept: int
    dropped: int
    warnings: tuple[str, ...]
    request: Raw | bytes = b""
    positions: Sequence[int] = ()  # of each output's contact in the request's list


@dataclass(frozen=True, slots=True)
class Skip:
    dropped: int
    warnings: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Reject:
    identity: bytes
    reason: str


class WrongSchema(Reject):
    """Failed contacts are listed where the settings do not look, so the input must stay where it is."""


class BadRecord(Reject):
    """A record in a file holds no message."""


def decide(message: PubSubMessage, settings: JobSettings) -> Republish | Skip | Reject:
    attributes = original(message.attributes)
    try:
        return _decide(PubSubMessage(compact(message.data), attributes, message.ordering_key), settings)
    except Malformed as error:
        return Reject(_identity(PubSubMessage(message.data, attributes, message.ordering_key)), str(error))


def decide_record(
    found: PubSubMessage, supplied: Attributes, settings: JobSettings
) -> tuple[PubSubMessage, Republish | Skip | Reject]:
    """Decide on a message from a file, which may lack attributes or break Pub/Sub's limits."""
    message = replace(found, attributes={**supplied, **original(found.attributes)})
    if problem := refusal(message, settings.path("topics", settings.input_topic)):
        return message, Reject(b"", f"Pub/Sub would refuse {problem}")
    return message, decide(message, settings)


def ledger_key(decision: Republish, settings: JobSettings) -> bytes:
    """Hash the request and the output topic. Ledgers store this, so it must never change."""
    try:
        request = msgspec.json.encode(_plain_values(decision.request), order="sorted")
    except msgspec.DecodeError:  # an integer with thousands of digits
        request = bytes(decision.request)
    topic = settings.path("topics", decision.topic)
    if (contacts := fold(settings.contacts_field)) != "data":  # a position means nothing in another list
        topic += f" {contacts}"
    return sha256(topic.encode() + b"\n" + request).hexdigest()[:32].encode()


def unordered_identity(message: PubSubMessage) -> bytes:
    """Hash an input whatever the order of its keys. This is slower than a decision's identity."""
    return _identity(PubSubMessage(_sorted(Raw(message.data)), message.attributes, message.ordering_key))


def _decide(message: PubSubMessage, settings: JobSettings) -> Republish | Skip | WrongSchema:
    results = fields(message.data, "the message")
    request = _pop_request(results, settings)
    shared = fields(request, settings.request_field)
    contacts = _pop_contacts(shared, settings)
    failures = _failures(results, settings)
    ids, overlap = _read_contacts(contacts, shared, settings.contact_id_field)
    failed = _failed_ids(failures, settings)

    warnings: tuple[str, ...] = ()
    if failures is None:
        if contacts and (setting := schema.misplaced_failures(results, ids, settings.contact_id_field)):
            return _wrong_schema(message, setting, settings)
        warnings = _missing_failures_warnings(results, settings.failures_field, ids)
    positions: Sequence[int] = range(len(contacts))
    kept = contacts
    if failed:
        positions = [position for position in positions if ids[position] not in failed]
        kept = [contacts[position] for position in positions]
    if failed and (unmatched := len(failed.difference(ids))):
        warnings += (f"{unmatched} of {len(failed)} failures match no contact",)
    if warnings and settings.strict:
        raise Malformed(warnings[0])
    if not kept:
        return Skip(len(contacts), warnings)

    topic = _topic(message.attributes, settings)
    render = _renderer(shared, overlap, settings.output_template)
    attributes_for = _attribute_maker(request, message.attributes, settings.dedup_attribute)
    # Without a template an output is shorter than its input, so one check usually clears them all.
    path, first_attributes = settings.path("topics", topic), attributes_for(kept[0])
    if settings.output_template or refusal(
        PubSubMessage(message.data, first_attributes, message.ordering_key), path
    ):
        longest = max(render(kept), key=len)
        if problem := refusal(PubSubMessage(longest, first_attributes, message.ordering_key), path):
            raise Malformed(f"Pub/Sub would refuse an output with {problem}")

    def outputs() -> Iterator[Output]:
        each_attributes = (
            map(attributes_for, kept) if settings.dedup_attribute else repeat(first_attributes, len(kept))
        )
        return zip(render(kept), each_attributes, strict=True)

    dropped = len(contacts) - len(kept)
    return Republish(_identity(message), topic, outputs, len(kept), dropped, warnings, request, positions)


def _pop_request(results: Fields, settings: JobSettings) -> Raw:
    key = spelling(results, settings.request_field)
    if key is None or is_null(results[key]):
        hint = schema.hint(results, "--request-field", schema.likeliest_request(results))
        raise Malformed(f"no {settings.request_field}{hint}")
    return results.pop(key)


def _pop_contacts(request: Fields, settings: JobSettings) -> list[Raw]:
    name = settings.contacts_field
    key = spelling(request, name)
    if key is not None and (is_null(request[key]) or starts_with(request[key], b"[")):
        return items(request.pop(key), name)
    problem = f" has no contact list named {name}" if key is None else f".{name} is not a list"
    hint = schema.hint(request, "--contacts-field", schema.likeliest_contacts(request))
    raise Malformed(f"{settings.request_field}{problem}{hint}")


def _data(results: Fields) -> Fields:
    return {} if (raw := pick(results, "data")) is None else fields(raw, "data")


def _failures(results: Fields, settings: JobSettings) -> list[Raw] | None:
    """Return the list of failures, or None if its key is missing. A leading / starts outside `data`."""
    name = settings.failures_field
    parent, path = (results, name[1:]) if name.startswith("/") else (_data(results), name)
    found = schema.find(parent, path)
    return None if found is None else items(found, path if parent is results else f"data.{path}")


def _failed_ids(failures: list[Raw] | None, settings: JobSettings) -> set[bytes]:
    failed, id_field = set(), settings.contact_id_field
    for number, failure in enumerate(failures or (), 1):
        entry = fields(failure, f"failure {number}") if starts_with(failure, b"{") else None
        found = failure if entry is None else schema.find(entry, id_field)
        if not (contact_id := found and schema.contact_id(bytes(found))):
            hint = "" if entry is None else schema.hint(entry)
            raise Malformed(f"failure {number} is neither an id nor an object with {id_field}{hint}")
        failed.add(contact_id)
    return failed


def _wrong_schema(message: PubSubMessage, setting: str, settings: JobSettings) -> WrongSchema:
    place = setting[1:] if setting.startswith("/") else f"data.{setting}"
    reason = (
        f"there is no {settings.failures_field} key, but {place} names failed contacts;"
        f" add --failures-field={setting}"
    )
    if settings.strict:
        raise Malformed(reason)
    return WrongSchema(_identity(message), reason)


def _missing_failures_warnings(results: Fields, name: str, ids: Sequence[bytes | None]) -> tuple[str, ...]:
    if data := _data(results):
        contact_ids = set(ids)  # one may serve as a key, and must reach no log
        keys = {key: raw for key, raw in data.items() if key.encode() not in contact_ids}
        return (f"data has no {name} key, so failed contacts may be let through{schema.hint(keys)}",)
    if any(_holds_key(key, value, name) for key, value in results.items()):
        return (f"{name} is outside data, so failed contacts may be let through",)
    return ()


def _holds_key(key: str, value: Raw, name: str) -> bool:
    """Say whether this part of the results is, or directly holds, a key spelt like `name`."""
    inside = fields(value, "a part of the message") if starts_with(value, b"{") else ()
    return fold(name) in map(fold, [key, *inside])


def _read_contacts(contacts: list[Raw], shared: Fields, id_field: str) -> tuple[list[bytes | None], bool]:
    """Return each contact's id, and whether any contact overrides a shared field."""
    ids: list[bytes | None] = []
    overlap = False
    # Neighbours mostly have the same keys, so each run of them is searched once.
    for keys, entries in groupby(each_fields(contacts, "a contact"), dict.keys):
        if (id_key := spelling(keys, id_field)) is not None:
            ids += _ids(map(itemgetter(id_key), entries))
        else:
            ids += (schema.contact_id(bytes(schema.find(entry, id_field) or b"")) for entry in entries)
        overlap = overlap or not keys.isdisjoint(shared.keys())
    if None in ids:
        position = ids.index(None)
        contact = fields(contacts[position], "a contact")
        hint = schema.hint(contact, "--contact-id-field", schema.likeliest_id(contact))
        raise Malformed(f"contact {position + 1} has no {id_field} that is a whole number or a string{hint}")
    return ids, overlap


def _ids(raws: Iterable[Raw]) -> Sequence[bytes | None]:
    texts = _texts(raws)
    return texts if b"".join(texts).isdigit() else list(map(schema.contact_id, texts))


def _texts(raws: Iterable[Raw]) -> list[bytes]:
    """Copy compact JSON values, which hold no newline. This is several times quicker than `bytes` on each."""
    return b"\n".join(raws).split(b"\n")


def _topic(attributes: Attributes, settings: JobSettings) -> str:
    names = PLACEHOLDER.findall(settings.topic_name)
    if missing := [name for name in names if name not in attributes]:
        raise Malformed(f"no {missing[0]} attribute to choose the topic by")
    topic = PLACEHOLDER.sub(lambda match: attributes[match[1]], settings.topic_name)
    if names and topic not in settings.allowed_topics:
        raise Malformed(f"its attributes choose {topic[:300]}, which is not in REPUBLISHER_ALLOWED_TOPICS")
    return topic


def _renderer(shared: Fields, overlap: bool, template: str | None) -> Callable[[list[Raw]], Iterator[bytes]]:
    """Make the function that turns contacts into output bodies."""
    request = encode(shared)
    if template:
        render = _template(template)
        return lambda kept: (bytes(render({"request": Raw(request), "contact": contact})) for contact in kept)
    if overlap or not shared:
        return lambda kept: (encode(shared | fields(contact, "a contact")) for contact in kept)
    head = request[:-1] + b","
    return lambda kept: (head + contact[1:] for contact in _texts(kept))


def _attribute_maker(request: Raw, attributes: Attributes, name: str | None) -> Callable[[Raw], Attributes]:
    if name is None:
        return lambda _: attributes
    content = sha256(_sorted(request)).digest()
    return lambda contact: {**attributes, name: sha256(content + _sorted(contact)).hexdigest()[:32]}


def _sorted(raw: Raw) -> bytes:
    """Sort the keys, since logs and BigQuery reorder them."""
    try:
        return msgspec.json.encode(_values(raw), order="sorted")
    except msgspec.ValidationError:  # an integer with thousands of digits
        return bytes(raw)


def _identity(message: PubSubMessage) -> bytes:
    return sha256(encode([message.attributes, message.ordering_key]) + message.data).digest()[:16]
