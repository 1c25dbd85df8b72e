"""A small Pub/Sub server in memory, for machines that do not have Google's emulator.

It serves 127.0.0.1:PORT over both gRPC and REST, as the emulator does. It has no streaming pull, filter,
push, seek, schema, retry backoff or exactly-once delivery.
"""

import json
import re
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from typing import Any
from urllib.parse import unquote, urlsplit

import grpc  # type: ignore[import-untyped]
from google.protobuf import json_format  # type: ignore[import-untyped]
from google.protobuf.empty_pb2 import Empty  # type: ignore[import-untyped]
from google.pubsub_v1 import types


@dataclass
class Entry:
    message: Any  # a PubsubMessage
    attempts: int = 0
    leased_until: float = 0

    @property
    def ack_id(self) -> str:
        return f"{self.message.message_id}:{self.attempts}"


class Backlog:
    """One subscription's unacknowledged messages: leases, ordering keys and delivery attempts."""

    def __init__(self) -> None:
        self._entries: dict[str, Entry] = {}  # by message id, oldest first

    def add(self, message: Any) -> None:
        self._entries[message.message_id] = Entry(message)

    def lease(self, count: int, seconds: int, ordered: bool) -> list[Entry]:
        """Lease up to `count` messages. In order, a leased message holds back the later ones of its key."""
        now = time.monotonic()
        leased: list[Entry] = []
        busy_keys = set()
        for entry in self._entries.values():
            key = entry.message.ordering_key
            if entry.leased_until > now:
                if ordered and key:
                    busy_keys.add(key)
            elif key not in busy_keys:
                entry.attempts += 1
                entry.leased_until = now + seconds
                leased.append(entry)
                if len(leased) == count:
                    break
        return leased

    def take_exhausted(self, max_attempts: int) -> list[Entry]:
        """Remove and return the messages whose last delivery attempt has ended."""
        now = time.monotonic()
        exhausted = [
            entry
            for entry in self._entries.values()
            if entry.attempts >= max_attempts and entry.leased_until <= now
        ]
        for entry in exhausted:
            self.ack(entry.ack_id)
        return exhausted

    def ack(self, ack_id: str) -> None:
        self._entries.pop(ack_id.partition(":")[0], None)

    def set_deadline(self, ack_id: str, seconds: int) -> None:
        """Change a lease, unless the message has been delivered again since."""
        entry = self._entries.get(ack_id.partition(":")[0])
        if entry and entry.ack_id == ack_id:
            entry.leased_until = time.monotonic() + seconds


PULL_WAIT_SECONDS = 1


class StatusError(Exception):
    """A call failed. `code` is the name of a gRPC status."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def new(kind: str, **fields: Any) -> Any:
    """Make a plain protobuf of one of Pub/Sub's types."""
    return getattr(types, kind).pb()(**fields)


class PubSubService:
    """Each public method is named after its call, and takes and gives protobufs. Hold `lock` during it."""

    def __init__(self) -> None:
        self.lock = threading.Condition()
        self._topics: dict[str, Any] = {}
        self._subscriptions: dict[str, Any] = {}
        self._backlogs: dict[str, Backlog] = {}
        self._message_ids = count(1)

    def CreateTopic(self, topic: Any) -> Any:
        if topic.name in self._topics:
            raise StatusError("ALREADY_EXISTS", "Topic already exists")
        self._topics[topic.name] = topic
        return topic

    def GetTopic(self, request: Any) -> Any:
        return self._topic(request.topic)

    def ListTopics(self, request: Any) -> Any:
        return new("ListTopicsResponse", topics=_in_project(self._topics, request.project))

    def ListTopicSubscriptions(self, request: Any) -> Any:
        topic = self._topic(request.topic).name
        names = [name for name, each in self._subscriptions.items() if each.topic == topic]
        return new("ListTopicSubscriptionsResponse", subscriptions=names)

    def UpdateTopic(self, request: Any) -> Any:
        return _update(self._topic(request.topic.name), request.topic, request.update_mask)

    def DeleteTopic(self, request: Any) -> None:
        del self._topics[self._topic(request.topic).name]
        for subscription in self._subscriptions.values():
            if subscription.topic == request.topic:
                subscription.topic = "_deleted-topic_"

    def CreateSubscription(self, subscription: Any) -> Any:
        if subscription.name in self._subscriptions:
            raise StatusError("ALREADY_EXISTS", "Subscription already exists")
        if subscription.filter or subscription.push_config.push_endpoint:
            raise StatusError("UNIMPLEMENTED", "Filters and push need Google's emulator")
        self._topic(subscription.topic)
        subscription.ack_deadline_seconds = subscription.ack_deadline_seconds or 10
        self._subscriptions[subscription.name] = subscription
        self._backlogs[subscription.name] = Backlog()
        return subscription

    def GetSubscription(self, request: Any) -> Any:
        return self._subscription(request.subscription)

    def ListSubscriptions(self, request: Any) -> Any:
        found = _in_project(self._subscriptions, request.project)
        return new("ListSubscriptionsResponse", subscriptions=found)

    def UpdateSubscription(self, request: Any) -> Any:
        stored = self._subscription(request.subscription.name)
        return _update(stored, request.subscription, request.update_mask)

    def DeleteSubscription(self, request: Any) -> None:
        name = self._subscription(request.subscription).name
        del self._subscriptions[name], self._backlogs[name]

    def Publish(self, request: Any) -> Any:
        self._topic(request.topic)
        if not request.messages or not all(each.data or each.attributes for each in request.messages):
            raise StatusError("INVALID_ARGUMENT", "Give at least one message, with data or attributes")
        self._deliver(request.topic, request.messages)
        return new("PublishResponse", message_ids=[message.message_id for message in request.messages])

    def Pull(self, request: Any) -> Any:
        give_up = time.monotonic() + (0 if request.return_immediately else PULL_WAIT_SECONDS)
        while not (received := self._lease(request)) and time.monotonic() < give_up:
            self.lock.wait(0.05)
        return new("PullResponse", received_messages=received)

    def Acknowledge(self, request: Any) -> None:
        backlog = self._backlog_of(request)
        for ack_id in request.ack_ids:
            backlog.ack(ack_id)

    def ModifyAckDeadline(self, request: Any) -> None:
        backlog = self._backlog_of(request)
        for ack_id in request.ack_ids:
            backlog.set_deadline(ack_id, request.ack_deadline_seconds)
        self._forward_dead_letters(self._subscription(request.subscription))

    def _topic(self, name: str) -> Any:
        if name not in self._topics:
            raise StatusError("NOT_FOUND", "Topic not found")
        return self._topics[name]

    def _subscription(self, name: str) -> Any:
        if name not in self._subscriptions:
            raise StatusError("NOT_FOUND", "Subscription does not exist")
        return self._subscriptions[name]

    def _backlog_of(self, request: Any) -> Backlog:
        backlog = self._backlogs[self._subscription(request.subscription).name]
        if not request.ack_ids:
            raise StatusError("INVALID_ARGUMENT", "No ack ids specified")
        return backlog

    def _deliver(self, topic: str, messages: Any) -> None:
        backlogs = [self._backlogs[name] for name, each in self._subscriptions.items() if each.topic == topic]
        for message in messages:
            message.message_id = str(next(self._message_ids))
            message.publish_time.GetCurrentTime()
            for backlog in backlogs:
                backlog.add(message)
        self.lock.notify_all()

    def _lease(self, request: Any) -> list[Any]:
        subscription = self._subscription(request.subscription)
        self._forward_dead_letters(subscription)
        entries = self._backlogs[subscription.name].lease(
            request.max_messages, subscription.ack_deadline_seconds, subscription.enable_message_ordering
        )
        reports_attempts = subscription.HasField("dead_letter_policy")
        return [
            new(
                "ReceivedMessage",
                ack_id=entry.ack_id,
                message=entry.message,
                delivery_attempt=entry.attempts if reports_attempts else 0,
            )
            for entry in entries
        ]

    def _forward_dead_letters(self, subscription: Any) -> None:
        policy = subscription.dead_letter_policy
        if policy.dead_letter_topic not in self._topics:
            return
        _, project, _, name = subscription.name.split("/")
        for entry in self._backlogs[subscription.name].take_exhausted(policy.max_delivery_attempts or 5):
            message = entry.message
            attributes = dict(message.attributes) | {
                "CloudPubSubDeadLetterSourceDeliveryCount": str(entry.attempts),
                "CloudPubSubDeadLetterSourceSubscription": name,
                "CloudPubSubDeadLetterSourceSubscriptionProject": project,
                "CloudPubSubDeadLetterSourceTopicPublishTime": message.publish_time.ToJsonString(),
            }
            copy = new(
                "PubsubMessage", data=message.data, attributes=attributes, ordering_key=message.ordering_key
            )
            self._deliver(policy.dead_letter_topic, [copy])


def _in_project(by_name: dict[str, Any], project: str) -> list[Any]:
    return [each for name, each in by_name.items() if name.startswith(f"{project}/")]


def _update(stored: Any, given: Any, mask: Any) -> Any:
    mask.MergeMessage(given, stored, replace_message_field=True, replace_repeated_field=True)
    return stored


HTTP_STATUS = {"INVALID_ARGUMENT": 400, "NOT_FOUND": 404, "ALREADY_EXISTS": 409, "UNIMPLEMENTED": 501}
VERBS = {"PUT": "Create", "GET": "Get", "PATCH": "Update", "DELETE": "Delete"}
REST_PATH = re.compile(r"/v1/(projects/[^/]+)/(topic|subscription)s(?:/([^/:]+))?(?::(\w+))?")

service = PubSubService()


def empty_request(method: str) -> Any:
    if not (method[:1].isupper() and hasattr(service, method)):
        raise StatusError(
            "UNIMPLEMENTED", f"{method} needs Google's emulator; this is the sandbox's stand-in"
        )
    return new(method.removeprefix("Create") if method.startswith("Create") else f"{method}Request")


def call(method: str, request: Any) -> Any:
    with service.lock:
        return getattr(service, method)(request) or Empty()


class GrpcHandler(grpc.GenericRpcHandler):  # type: ignore[misc]
    def service(self, details: Any) -> Any:
        method = details.method.rpartition("/")[2]

        def answer(data: bytes, context: Any) -> Any:
            try:
                return call(method, empty_request(method).FromString(data)).SerializeToString()
            except StatusError as error:
                context.abort(grpc.StatusCode[error.code], str(error))

        return grpc.unary_unary_rpc_method_handler(answer)


def rest_call(verb: str, path: str, body: dict[str, Any]) -> Any:
    """Make the call that a REST request stands for."""
    if not (match := REST_PATH.fullmatch(path)):
        raise StatusError("NOT_FOUND", "There is no such path")
    project, noun, name, action = match.groups()
    resource = unquote(f"{project}/{noun}s/{name}")
    if name is None:
        method, named = f"List{noun.title()}s", {"project": project}
    elif action:
        method, named = action[0].upper() + action[1:], {noun: resource}
    else:
        method = VERBS.get(verb, verb) + noun.title()
        named = {
            "PUT": {"name": resource},
            "PATCH": {noun: body.get(noun, {}) | {"name": resource}},
        }.get(verb, {noun: resource})
    return call(method, json_format.ParseDict(body | named, empty_request(method)))


class PortHandler(BaseHTTPRequestHandler):
    """Answers REST itself, and passes an HTTP/2 connection on to the gRPC server."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    grpc_port: int

    def handle(self) -> None:
        if self.connection.recv(3, socket.MSG_PEEK | socket.MSG_WAITALL) != b"PRI":  # how HTTP/2 opens
            super().handle()
            return
        with socket.create_connection(("127.0.0.1", self.grpc_port)) as upstream:
            upstream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=relay, args=(upstream, self.connection), daemon=True).start()
            relay(self.connection, upstream)

    def answer(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            reply = rest_call(self.command, urlsplit(self.path).path, json.loads(body or "{}"))
            status, text = 200, json_format.MessageToJson(reply)
        except (StatusError, ValueError, json_format.ParseError) as error:
            code = error.code if isinstance(error, StatusError) else "INVALID_ARGUMENT"
            status = HTTP_STATUS[code]
            text = json.dumps({"error": {"code": status, "message": str(error), "status": code}})
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    do_GET = do_PUT = do_POST = do_PATCH = do_DELETE = answer


def relay(source: socket.socket, target: socket.socket) -> None:
    with suppress(OSError):  # either side may hang up first
        while data := source.recv(1 << 20):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


def serve(port: int) -> None:
    options = [("grpc.max_receive_message_length", -1)]
    server = grpc.server(ThreadPoolExecutor(64), [GrpcHandler()], options=options)
    PortHandler.grpc_port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer(("127.0.0.1", port), PortHandler).serve_forever()


if __name__ == "__main__":
    serve(int(sys.argv[1]))
