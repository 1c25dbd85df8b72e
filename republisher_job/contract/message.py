"""A Pub/Sub message, and the service's limits on it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime

MAX_REQUEST_BYTES = 10_000_000
MAX_REQUEST_MESSAGES = 1000
MAX_ATTRIBUTES = 100
MAX_KEY_BYTES = 256
MAX_VALUE_BYTES = 1024
ERROR_ATTRIBUTE = "republisher_error"
MESSAGE_ID_ATTRIBUTE = "republisher_message_id"
FIRST_PUBLISHED_ATTRIBUTE = "CloudPubSubDeadLetterSourceTopicPublishTime"
_ALWAYS_FITS_BYTES = MAX_REQUEST_BYTES - 200_000  # this much data leaves room for the most attributes

Attributes = Mapping[str, str]
Output = tuple[bytes, Attributes]


@dataclass(frozen=True, slots=True)
class PubSubMessage:
    data: bytes
    attributes: Attributes = field(default_factory=dict)
    ordering_key: str = ""
    publish_time: datetime | None = field(default=None, compare=False)  # from a file that records it
    id: str = field(default="", compare=False)  # from a file: the same each time that its record is read


def first_published(attributes: Attributes, publish_time: datetime | None) -> datetime | None:
    """Say when a message was first published. A dead letter's own time is when it was dead-lettered."""
    if FIRST_PUBLISHED_ATTRIBUTE not in attributes:
        return publish_time
    try:
        time = datetime.fromisoformat(attributes[FIRST_PUBLISHED_ATTRIBUTE])
    except ValueError:
        return None
    return time if time.tzinfo else None


def original(attributes: Attributes) -> dict[str, str]:
    """Return the attributes without those that Google, or an earlier run's error path, added."""
    return {
        key: value
        for key, value in sorted(attributes.items())
        if key[:4].lower() != "goog"
        and not key.startswith("CloudPubSubDeadLetterSource")
        and key not in (ERROR_ATTRIBUTE, MESSAGE_ID_ATTRIBUTE)
    }


def refusal(message: PubSubMessage, topic_path: str) -> str | None:
    """Say why Pub/Sub would refuse this message, if it would."""
    if len(message.attributes) > MAX_ATTRIBUTES:
        return f"more than {MAX_ATTRIBUTES} attributes"
    for key, value in message.attributes.items():
        if not 0 < len(key.encode()) <= MAX_KEY_BYTES:
            return f"an attribute name that is empty or over {MAX_KEY_BYTES} bytes"
        if len(value.encode()) > MAX_VALUE_BYTES:
            return f"an attribute value over {MAX_VALUE_BYTES:,} bytes"
    if len(message.ordering_key.encode()) > MAX_VALUE_BYTES:
        return f"an ordering key over {MAX_VALUE_BYTES:,} bytes"
    if len(message.data) > _ALWAYS_FITS_BYTES and _spare_bytes(message, topic_path) < 0:
        return f"more than {MAX_REQUEST_BYTES:,} bytes"
    return None


def with_reason(message: PubSubMessage, reason: str, topic_path: str, message_id: str = "") -> PubSubMessage:
    """Copy a message for the errors topic. At Pub/Sub's limits the longest attributes make room."""
    kept = original(message.attributes)
    dropped: list[str] = []

    def noted(length: int) -> PubSubMessage:
        note = f"{reason}; attributes dropped to fit: {', '.join(dropped)}" if dropped else reason
        note = note.encode()[: min(length, MAX_VALUE_BYTES)].decode(errors="ignore")
        return PubSubMessage(message.data, kept | {ERROR_ATTRIBUTE: note}, message.ordering_key)

    while kept and refusal(noted(40), topic_path):  # a shorter reason is a smaller loss than an attribute
        dropped.append(max(kept, key=lambda key: (len(key) + len(kept[key]), key)))
        del kept[dropped[-1]]
    copy = noted(max(0, _spare_bytes(noted(0), topic_path) - 4))  # two length prefixes may grow
    named = replace(copy, attributes={**copy.attributes, MESSAGE_ID_ATTRIBUTE: message_id})
    return named if message_id and not refusal(named, topic_path) else copy  # the log has the id too


def _spare_bytes(message: PubSubMessage, topic_path: str) -> int:
    """Count the bytes that a publish request has left when it holds only this message."""
    size = _field_size(len(message.data))
    for key, value in message.attributes.items():
        size += _field_size(_field_size(len(key.encode())) + _field_size(len(value.encode())))
    if message.ordering_key:
        size += _field_size(len(message.ordering_key.encode()))
    return MAX_REQUEST_BYTES - _field_size(len(topic_path.encode())) - _field_size(size)


def _field_size(size: int) -> int:
    """Add what protobuf puts before a field of this size: a tag, and the size at seven bits a byte."""
    return 1 + ((size.bit_length() + 6) // 7 or 1) + size
