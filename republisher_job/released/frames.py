"""A publish request's bytes, in parts that can be joined."""

from collections.abc import Iterable, Iterator

from google.pubsub_v1 import types

from republisher_job.contract.message import Output


def request_head(topic_path: str) -> bytes:
    return bytes(types.PublishRequest.serialize({"topic": topic_path}))


def frames(outputs: Iterable[Output], ordering_key: str) -> Iterator[bytes]:
    """Encode each output as an entry of PublishRequest.messages."""
    for data, attributes in outputs:
        message = {"data": data, "attributes": dict(attributes), "ordering_key": ordering_key}
        yield types.PublishRequest.pb()(messages=[message]).SerializeToString()
