"""Pub/Sub's calls, with bounded retries and errors that name the fix.

They use Google's generated messages and, except for the two most frequent, its generated clients. The
high-level client cannot publish an attribute named `topic` or `data`, and retries for ten minutes.
"""

import os
import re
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from operator import attrgetter
from typing import Any, NamedTuple
from urllib.parse import quote

import grpc  # type: ignore[import-untyped]
from google.api_core.exceptions import GoogleAPICallError
from google.api_core.grpc_helpers import wrap_errors
from google.auth.exceptions import DefaultCredentialsError
from google.pubsub_v1 import PublisherClient, SubscriberClient, types
from google.pubsub_v1.services.publisher.transports import PublisherGrpcTransport
from google.pubsub_v1.services.subscriber.transports import SubscriberGrpcTransport

from republisher_job.contract.message import MAX_REQUEST_MESSAGES, Output
from republisher_job.errors import AbandonedError, CannotRunError, RunFailedError

RETRY_PAUSES = (0.1, 0.3, 1.0, 3.0, 8.0, 15.0)
POLL_TIMEOUT_SECONDS = 30  # generous, since a pull that is cut off may leave its messages hidden
LEASE_TIMEOUT_SECONDS = 3  # short, so that a retry comes before the lease ends
MAX_IDS_BYTES = 500_000  # of the 512 KB that an ack or deadline request may have
REQUEST_BYTES = 2_000_000  # unless one output is larger; each request in flight is in memory several times
# An ordering key takes 1 MB a second. Any second holds at most this rate and one request more.
KEYED_BYTES_PER_SECOND = 900_000
KEYED_REQUEST_BYTES = 100_000
TRANSIENT = {
    "ABORTED", "CANCELLED", "DEADLINE_EXCEEDED", "INTERNAL", "RESOURCE_EXHAUSTED", "UNAVAILABLE", "UNKNOWN"
}  # fmt: skip
_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.max_metadata_size", 4 * 1024 * 1024),
    ("grpc.keepalive_time_ms", 30_000),
]
_PERMISSIONS = {"topic": "pubsub.topics.publish", "subscription": "pubsub.subscriptions.consume"}
_ROLES = {"topic": "roles/pubsub.publisher", "subscription": "roles/pubsub.subscriber"}
_CANNOT_ASK = ("UNIMPLEMENTED", "PERMISSION_DENIED")
_LOG_IN = "Run: gcloud auth application-default login"
# gRPC reports any failure to get a token as UNAVAILABLE. These are the failures that waiting cannot cure.
_EXPIRED_LOGIN = re.compile(
    r"metadata from plugin failed.*(invalid_grant|invalid_client|unauthorized_client|reauth)", re.I | re.S
)
# The plain protobuf classes. Their Python wrappers take twenty times as long to build.
_PublishRequest, _AcknowledgeRequest = types.PublishRequest.pb(), types.AcknowledgeRequest.pb()


class OutputRefusedError(RunFailedError):
    """Pub/Sub found a message of a publish request invalid, and took none of the request."""


class PublishRequest(NamedTuple):
    topic: str
    ordering_key: str
    outputs: int
    body: bytes  # the encoded protobuf


def publish_requests(
    topic: str, ordering_key: str, outputs: Iterable[Output], most: int = MAX_REQUEST_MESSAGES
) -> Iterator[PublishRequest]:
    """Pack outputs into requests within Pub/Sub's limits.

    Protobufs that are joined end to end read as one, with their lists joined. So each output is encoded as a
    request with one message, which takes a third of the time of adding it to a list.
    """
    room = KEYED_REQUEST_BYTES if ordering_key else REQUEST_BYTES
    head = _PublishRequest(topic=topic).SerializeToString()
    parts: list[bytes] = []
    shared, size = None, 0
    for data, attributes in outputs:
        if attributes is not shared:  # an input's outputs share them
            shared, single = attributes, _PublishRequest()
            message = single.messages.add(attributes=attributes, ordering_key=ordering_key)
        message.data = data
        part = single.SerializeToString()
        if parts and (len(parts) == most or size + len(part) > room):
            yield PublishRequest(topic, ordering_key, len(parts), b"".join([head, *parts]))
            parts, shared, size = [], None, 0  # `single` keeps every body that it was given, so renew it
        parts.append(part)
        size += len(part)
    if parts:
        yield PublishRequest(topic, ordering_key, len(parts), b"".join([head, *parts]))


class Throttle:
    """Spaces the requests of all threads, for each of several limits. Idle time earns no burst."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._free_at: dict[str, float] = {}

    def wait(self, limit: str, seconds: float) -> None:
        """Wait for this limit to be free, and use it for the next `seconds`."""
        with self._lock:
            now = time.monotonic()
            self._free_at = {name: free_at for name, free_at in self._free_at.items() if free_at > now}
            turn = self._free_at.get(limit, now)
            self._free_at[limit] = turn + seconds
        time.sleep(turn - now)

    def wait_for_ordering_key(self, request: PublishRequest) -> None:
        if request.ordering_key:
            self.wait(request.ordering_key, len(request.body) / KEYED_BYTES_PER_SECOND)


class PubSubConnection:
    def __init__(self) -> None:
        self._closed = threading.Event()
        try:
            host = os.environ.get("PUBSUB_EMULATOR_HOST")
            self._channel = (
                grpc.insecure_channel(host, _OPTIONS)
                if host
                else PublisherGrpcTransport.create_channel(options=_OPTIONS)
            )
        except DefaultCredentialsError:
            raise CannotRunError(f"No Google credentials. {_LOG_IN}") from None
        self._topics = PublisherClient(transport=PublisherGrpcTransport(channel=self._channel))
        self._subscriptions = SubscriberClient(transport=SubscriberGrpcTransport(channel=self._channel))
        self._publish = self._direct_call("Publisher", "Publish", "topic", attrgetter("body"))
        self._acknowledge = self._direct_call(
            "Subscriber", "Acknowledge", "subscription", _AcknowledgeRequest.SerializeToString
        )

    def close(self) -> None:
        """Make the calls in flight, and any later ones, raise AbandonedError."""
        self._closed.set()
        self._channel.close()

    def check_access(self, path: str) -> None:
        """Raise if this topic or subscription is missing, or this account may not use it."""
        kind = _kind(path)
        request = {"resource": path, "permissions": [_PERMISSIONS[kind]]}
        if (held := self._call(self._topics.test_iam_permissions, path, request, 10, _CANNOT_ASK)) is None:
            # An emulator has no roles, so ask only whether the resource exists.
            get = self._topics.get_topic if kind == "topic" else self._subscriptions.get_subscription
            self._call(get, path, {kind: path}, 10, _CANNOT_ASK)
        elif not held.permissions:  # Google documents the same answer for both causes
            raise CannotRunError(
                f"{path} does not exist, or this account may not use it."
                f" Check the project and the {kind}'s name. Grant this account {_ROLES[kind]} on it."
            )

    def check_keeps_messages(self, topic: str, must_know: bool = True) -> None:
        """Raise if what is published to this topic would reach nobody, or if we may not ask."""
        request = {"topic": topic, "page_size": 1}
        listing = self._call(self._topics.list_topic_subscriptions, topic, request, 10, _CANNOT_ASK)
        if listing is None and must_know:
            raise CannotRunError(
                f"This account may not ask whether {topic} has a subscription, so nothing is sent."
                " Grant it roles/pubsub.viewer on the topic. A deploy does that for the stack's job."
            )
        if listing is None or listing.subscriptions:
            return
        found = self._call(self._topics.get_topic, topic, {"topic": topic}, 10)
        if not found.message_retention_duration:
            _, project, _, name = topic.split("/")
            raise CannotRunError(
                f"{topic} has no subscription and retains no messages, so Pub/Sub would drop what is sent."
                " Check the topic's name, or run: gcloud pubsub subscriptions create"
                f" {name}.retained --topic={name} --project={project}"
            )

    def describe(self, subscription: str) -> Any | None:
        """Read a subscription's settings. None if this account may not, as with the subscriber role alone."""
        get, request = self._subscriptions.get_subscription, {"subscription": subscription}
        found = self._call(get, subscription, request, 10, _CANNOT_ASK)
        return None if found is None else types.Subscription.pb(found)

    def publish(self, request: PublishRequest) -> None:
        """Return once all the request's messages are confirmed."""
        topic = request.topic
        reply = self._call(self._publish, topic, request, 60)
        confirmed = len(types.PublishResponse.pb().FromString(reply).message_ids)
        if confirmed != request.outputs:
            raise RunFailedError(f"{topic} confirmed {confirmed} of {request.outputs} messages. Run again.")

    def pull(self, subscription: str, count: int, seconds: float | None) -> Sequence[Any] | None:
        """Wait up to `seconds` for messages, or ask for those that are ready now. None if it times out."""
        request = {"subscription": subscription, "max_messages": count, "return_immediately": not seconds}
        timeout = seconds or POLL_TIMEOUT_SECONDS
        reply = self._call(self._subscriptions.pull, subscription, request, timeout, ("DEADLINE_EXCEEDED",))
        return None if reply is None else list(types.PullResponse.pb(reply).received_messages)

    def ack(self, subscription: str, ack_ids: Sequence[str]) -> list[str]:
        """Ack these messages, and return the ids that exactly-once delivery refused as expired."""
        refused = []
        for ids in _split(ack_ids):
            request = _AcknowledgeRequest(subscription=subscription, ack_ids=ids)
            refused += self._call_with_ack_ids(self._acknowledge, request, 10)
        return refused

    def lease(self, subscription: str, ack_ids: Sequence[str], seconds: int) -> None:
        """Set the messages' ack deadline; zero releases them. One that has expired is passed over."""
        for ids in _split(ack_ids):
            request = types.ModifyAckDeadlineRequest(
                subscription=subscription, ack_ids=ids, ack_deadline_seconds=seconds
            )
            self._call_with_ack_ids(self._subscriptions.modify_ack_deadline, request, LEASE_TIMEOUT_SECONDS)

    def _direct_call(
        self, service: str, name: str, routing_field: str, encode: Callable[[Any], bytes]
    ) -> Callable[..., bytes]:
        """Make a call that acts like a generated client's, which would nearly double each call's CPU time."""
        stub = wrap_errors(self._channel.unary_unary(f"/google.pubsub.v1.{service}/{name}", encode))  # type: ignore[no-untyped-call]

        def call(request: Any, retry: None, timeout: float) -> bytes:
            routing = "x-goog-request-params", f"{routing_field}={quote(getattr(request, routing_field))}"
            return bytes(stub(request, timeout=timeout, metadata=[routing]))

        call.__name__ = name
        return call

    def _call(
        self, method: Callable[..., Any], path: str, request: Any, seconds: float, fine: Collection[str] = ()
    ) -> Any:
        """Make a call, with retries. None if it ends with a status in `fine`."""
        pauses = iter(RETRY_PAUSES)
        while True:
            try:
                return self._call_once(method, request, seconds)
            except GoogleAPICallError as error:
                if _status(error) in fine:
                    return None
                self._pause_or_raise(_status(error) in TRANSIENT, pauses, _explain(error, method, path))

    def _call_with_ack_ids(self, method: Callable[..., Any], request: Any, seconds: float) -> list[str]:
        """Make a call, retrying only the ack ids that need it, and return those that have expired."""
        pauses = iter(RETRY_PAUSES)
        expired: list[str] = []
        while True:
            try:
                self._call_once(method, request, seconds)
                return expired
            except GoogleAPICallError as error:
                status, explained = _status(error), _explain(error, method, request.subscription)
                if status != "INVALID_ARGUMENT" and status not in TRANSIENT:
                    raise explained from None
                # With exactly-once delivery, the error says why each ack id failed.
                refused, to_retry = _sort_ack_ids(list(request.ack_ids), status, dict(error.metadata or {}))
                expired += refused
                if not to_retry:
                    return expired
                request.ack_ids[:] = to_retry
                self._pause_or_raise(True, pauses, explained)

    def _call_once(self, method: Callable[..., Any], request: Any, seconds: float) -> Any:
        try:
            return method(request=request, retry=None, timeout=seconds)
        except (GoogleAPICallError, ValueError):  # gRPC raises the second on a closed channel
            if self._closed.is_set():
                raise AbandonedError from None
            raise

    def _pause_or_raise(self, may_pass: bool, pauses: Iterator[float], error: Exception) -> None:
        if not may_pass or (pause := next(pauses, None)) is None:
            raise error from None
        if self._closed.wait(pause):
            raise AbandonedError


def _status(error: GoogleAPICallError) -> str:
    if _EXPIRED_LOGIN.search(error.message or ""):
        return "UNAUTHENTICATED"
    code: Any = error.grpc_status_code
    return str(code.name) if code else "UNKNOWN"


def _sort_ack_ids(ack_ids: list[str], code: str, failures: dict[str, str]) -> tuple[list[str], list[str]]:
    """Split the ack ids of a failed call into the expired and those to retry. The others succeeded."""
    if code == "INVALID_ARGUMENT" and failures.keys().isdisjoint(ack_ids):
        return ack_ids, []
    expired, to_retry = [], []
    for ack_id in ack_ids:
        failure = failures.get(ack_id, "TRANSIENT" if code in TRANSIENT else "")
        # Acks go in order, so "unordered" means that an earlier one expired and all will come again.
        if failure.startswith("TRANSIENT") and "UNORDERED" not in failure:
            to_retry.append(ack_id)
        elif failure:
            expired.append(ack_id)
    return expired, to_retry


def _kind(path: str) -> str:
    return "topic" if "/topics/" in path else "subscription"


def _explain(error: GoogleAPICallError, method: Callable[..., Any], path: str) -> Exception:
    status, kind = _status(error), _kind(path)
    if status == "NOT_FOUND":
        return CannotRunError(
            f"{path} does not exist. Create it, or correct the project or the {kind}'s name."
        )
    if status == "PERMISSION_DENIED":
        return CannotRunError(
            f"No permission on {path}. Grant this account {_ROLES[kind]} on it. Pub/Sub said: {error.message}"
        )
    if status == "UNAUTHENTICATED":
        return CannotRunError(f"Google refused the credentials, which may have expired. {_LOG_IN}")
    call = method.__name__.title().replace("_", "")
    if call == "Publish" and status == "INVALID_ARGUMENT":
        # Pub/Sub's own words can quote the body, which must reach no log.
        cause = "does not fit the topic's schema" if "schema" in error.message.lower() else "is invalid"
        return OutputRefusedError(f"{path} refused an output that {cause}")
    return RunFailedError(
        f"{call} on {path} failed with {status}: {error.message}. Run again once that is resolved."
    )


def _split(ack_ids: Sequence[str]) -> list[Sequence[str]]:
    step = MAX_IDS_BYTES // (max(map(len, ack_ids), default=0) + 3)
    return [ack_ids[start : start + step] for start in range(0, len(ack_ids), step)]
