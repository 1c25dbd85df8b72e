"""The message contract: what becomes of one input. Pure, and shared by `run`, `inspect` and `submit`."""

from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from hashlib import sha256
from itertools import chain, compress, count, repeat
from typing import NamedTuple

from msgspec import Raw

from republisher_job.contract import schema
from republisher_job.contract.message import Attributes, Output, PubSubMessage, original, refusal
from republisher_job.contract.rawjson import (
    Malformed,
    compact,
    compile_template,
    encode,
    fields,
    fold,
    sorted_hash,
)
from republisher_job.settings import PLACEHOLDER, JobSettings

_template = lru_cache(compile_template)


@dataclass(frozen=True, slots=True)
class Republish:
    topic: str
    outputs: Callable[[], Iterator[Output]]  # lazy, since together they can be a thousand times the input
    dropped: int
    positions: Sequence[int]  # of each output's contact in the request's list
    request: Raw
    message: PubSubMessage  # compact, with the attributes that are passed on


@dataclass(frozen=True, slots=True)
class Skip:
    """Nothing is to be sent. If that is because every contact failed, another message may disagree."""

    dropped: int
    topic: str = ""  # these three are as in Republish, if it has contacts and its topic is known
    request: Raw | None = None
    message: PubSubMessage | None = None


@dataclass(frozen=True, slots=True)
class Hold:
    """Sending might let a failed contact through, or lose an attribute. The input stays where it is."""

    reason: str


@dataclass(frozen=True, slots=True)
class Reject:
    reason: str


class BadRecord(Reject):
    """A record in a file holds no message that can be read."""


Decision = Republish | Skip | Hold | Reject


@dataclass(frozen=True, slots=True)
class RecordedMessage(PubSubMessage):
    """A message from a file, with what its record holds beside it that was not read."""

    beside: schema.NamedValues = ()
    possible_attributes: Sequence[tuple[str, str]] = ()


class LedgerKeys(NamedTuple):
    """Hashes of what an input asks for. Ledgers store them, so they must never change."""

    request: bytes  # of the request and the output topic
    with_attributes: bytes  # and the attributes and ordering key; its bits are the contacts that were sent
    message: bytes  # and the id of the message or record; its bits are those that need nothing more

    @classmethod
    def of(cls, request: bytes, with_attributes: bytes, message_id: str) -> "LedgerKeys":
        return cls(request, with_attributes, _key(with_attributes + message_id.encode(errors="replace")))

    @property
    def all_failed(self) -> bytes:
        """The key that has a bit once some message has said that every contact of the request failed."""
        return self.with_attributes + b"f"


def decide(message: PubSubMessage, settings: JobSettings, beside: schema.NamedValues = ()) -> Decision:
    try:
        message = PubSubMessage(compact(message.data), original(message.attributes), message.ordering_key)
        results = schema.read_results(message.data, settings)
        if not results.contacts:
            return Skip(dropped=0)
        if not settings.send_anyway and (doubt := schema.doubt_about_failures(results, beside, settings)):
            return _in_doubt(doubt, settings)
        return _without_the_failed(message, results, settings)
    except Malformed as error:
        return Reject(str(error))


def decide_record(
    found: RecordedMessage, supplied: Attributes, settings: JobSettings
) -> tuple[PubSubMessage, Decision]:
    """Decide on a message from a file, which may lack attributes or break Pub/Sub's limits."""
    attributes = {**supplied, **original(found.attributes)}
    message = PubSubMessage(found.data, attributes, found.ordering_key, found.publish_time, found.id)
    if problem := refusal(message, settings.path("topics", settings.input_topic)):
        return message, Reject(f"Pub/Sub would refuse {problem}")
    decision = decide(message, settings, found.beside)
    lost = [name for name, value in found.possible_attributes if attributes.get(name) != value]
    if lost and isinstance(decision, Republish | Hold) and not settings.send_anyway:
        doubt = (
            f"the record holds what may be attributes ({schema.list_keys(sorted(set(lost)))}),"
            " which would not be sent; give each as --attribute NAME=VALUE, with the record's value"
        )
        return message, _in_doubt(doubt, settings)
    return message, decision


def ledger_keys(decision: Decision, settings: JobSettings, message_id: str = "") -> LedgerKeys | None:
    if not isinstance(decision, Republish | Skip) or not (decision.request and decision.message):
        return None
    topic = settings.path("topics", decision.topic)
    if (contacts := fold(settings.contacts_field)) != "data":  # a position means nothing in another list
        topic += f" {contacts}"
    request = sorted_hash(f"{topic}\n".encode(), decision.request, plain_numbers=True)
    passed_on = encode([decision.message.attributes, decision.message.ordering_key])
    return LedgerKeys.of(request[:16].hex().encode(), _key(request + passed_on), message_id)


def _key(text: bytes) -> bytes:
    return sha256(text).hexdigest()[:32].encode()


def _in_doubt(doubt: str, settings: JobSettings) -> Hold | Reject:
    if settings.strict:
        return Reject(doubt)
    return Hold(f"{doubt}; or, once you have looked, pass --send-anyway")


def _without_the_failed(
    message: PubSubMessage, results: schema.Results, settings: JobSettings
) -> Republish | Skip:
    positions: Sequence[int] = range(len(results.contacts))
    chunks = results.chunks
    if results.failed:
        is_kept = [contact_id not in results.failed for contact_id in results.ids]
        positions = array("I", compress(count(), is_kept))
        chunks = schema.in_chunks(list(compress(results.contacts, is_kept)))
    dropped = len(results.contacts) - len(positions)
    try:
        topic = _topic(message.attributes, settings)
    except Malformed:
        if positions:
            raise
        return Skip(dropped)
    if not positions:
        return Skip(dropped, topic, results.request, message)

    bodies = _renderer(chunks, results, settings.output_template)
    attributes = _attribute_maker(chunks, results.request, message.attributes, settings.dedup_attribute)

    # Without a template an output is shorter than its input, so one check usually clears them all.
    path, first_attributes = settings.path("topics", topic), next(attributes())
    like_an_output = PubSubMessage(message.data, first_attributes, message.ordering_key)
    if settings.output_template or refusal(like_an_output, path):
        longest = PubSubMessage(max(bodies(), key=len), first_attributes, message.ordering_key)
        if problem := refusal(longest, path):
            raise Malformed(f"Pub/Sub would refuse an output with {problem}")

    def outputs() -> Iterator[Output]:
        return zip(bodies(), attributes(), strict=False)

    return Republish(topic, outputs, dropped, positions, results.request, message)


def _topic(attributes: Attributes, settings: JobSettings) -> str:
    if not (names := PLACEHOLDER.findall(settings.topic_name)):
        return settings.topic_name
    if missing := [name for name in names if name not in attributes]:
        raise Malformed(f"no {missing[0]} attribute to choose the topic by")
    topic = PLACEHOLDER.sub(lambda match: attributes[match[1]], settings.topic_name)
    if topic not in settings.allowed_topics:
        raise Malformed(f"its attributes choose {topic[:300]}, which is not in REPUBLISHER_ALLOWED_TOPICS")
    return topic


def _contacts(chunks: list[bytes]) -> Iterator[bytes]:
    return chain.from_iterable(map(bytes.splitlines, chunks))


def _renderer(
    chunks: list[bytes], results: schema.Results, template: str | None
) -> Callable[[], Iterator[bytes]]:
    """Make the function that yields the output bodies. It keeps no object for each contact."""
    request = encode(results.shared)
    if template:
        render, whole = _template(template), Raw(request)
        return lambda: (bytes(render({"request": whole, "contact": Raw(each)})) for each in _contacts(chunks))
    if not results.shared:
        return lambda: _contacts(chunks)
    if results.overrides_shared:
        shared = results.shared
        return lambda: (encode(shared | fields(contact, "a contact")) for contact in _contacts(chunks))
    head = request[:-1] + b","  # it replaces each contact's opening brace
    return lambda: map(head.__add__, chain.from_iterable(chunk[1:-1].split(b"\n{") for chunk in chunks))


def _attribute_maker(
    chunks: list[bytes], request: Raw, attributes: Attributes, dedup_name: str | None
) -> Callable[[], Iterator[Attributes]]:
    """Make the function that yields each output's attributes."""
    if dedup_name is None:
        return lambda: repeat(attributes)
    of_request = sorted_hash(b"", request, plain_numbers=False)
    return lambda: (
        {**attributes, dedup_name: sorted_hash(of_request, contact, plain_numbers=False)[:16].hex()}
        for contact in _contacts(chunks)
    )
