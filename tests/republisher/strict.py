"""A gRPC layer in front of the emulator that enforces Pub/Sub's real limits and injects faults.

It shares no code or constant with the job.
"""

import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import grpc
from google.iam.v1.iam_policy_pb2 import TestIamPermissionsRequest, TestIamPermissionsResponse
from google.pubsub_v1 import types
from google.rpc.error_details_pb2 import ErrorInfo
from google.rpc.status_pb2 import Status

UNLIMITED = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]
PADDING = "~" * 200  # real ack ids are this long, and the emulator's are short
REQUESTS = {
    "Publish": types.PublishRequest.pb(),
    "Pull": types.PullRequest.pb(),
    "Acknowledge": types.AcknowledgeRequest.pb(),
    "ModifyAckDeadline": types.ModifyAckDeadlineRequest.pb(),
    "GetSubscription": types.GetSubscriptionRequest.pb(),
    "GetTopic": types.GetTopicRequest.pb(),
    "ListTopicSubscriptions": types.ListTopicSubscriptionsRequest.pb(),
    "TestIamPermissions": TestIamPermissionsRequest,
}
PERMISSIONS = {"topics": "pubsub.topics.publish", "subscriptions": "pubsub.subscriptions.consume"}


class Fault(Exception):
    """Raised by a hook, with the name of the status to answer and why each of some ack ids failed."""

    def __init__(self, status, ack_ids=None, text="injected"):
        super().__init__(status)
        self.ack_ids, self.text = ack_ids, text


def broken_limit(method, request, size):
    if method in ("Acknowledge", "ModifyAckDeadline") and not request.ack_ids:
        return "no ack ids"
    if method == "Publish":
        if not request.messages:
            return "no messages"
        if size > 10_000_000 or len(request.messages) > 1000:
            return "request too large"
        if len({message.ordering_key for message in request.messages}) > 1:
            return "several ordering keys"
        for message in request.messages:
            if len(message.attributes) > 100 or not (message.data or message.attributes):
                return "too many attributes, or an empty message"
            for key, value in message.attributes.items():
                if key.lower().startswith("goog") or not 0 < len(key.encode()) <= 256:
                    return "bad attribute key"
                if len(value.encode()) > 1024:
                    return "attribute value too long"
    elif size > 512_000:
        return "request too large"
    if method == "ModifyAckDeadline" and not 0 <= request.ack_deadline_seconds <= 600:
        return "bad deadline"
    return None


class Strict(grpc.GenericRpcHandler):
    """`hooks[method](request, forward)` stands in for a call. It returns the reply or raises Fault."""

    def __init__(self, emulator):
        self.hooks = {}
        self.calls = defaultdict(list)  # the requests that reached the emulator
        self.violations = []
        self.outstanding = {}  # ack id to subscription, for what was delivered and not acked
        self._key_debt = {}  # ordering key to the time at which its bytes so far are within 1 MB a second
        self._upstream = grpc.insecure_channel(emulator, UNLIMITED)
        self._start()

    def close(self):
        self._stop()
        self._upstream.close()

    def restart(self):
        """Return once no call of a job that has ended can still reach the emulator."""
        self._stop()
        self._threads.shutdown()
        self._start()

    def _start(self):
        self.closing, self._threads = False, ThreadPoolExecutor(32)
        self._server = grpc.server(self._threads, [self], options=UNLIMITED)
        self.host = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self._server.start()

    def _stop(self):
        self.closing = True
        self._server.stop(None).wait()

    def hang(self, until=lambda: False):
        while not (self.closing or until()):
            time.sleep(0.02)

    def lapse_leases(self):
        """Do at once what the ack deadline would do after a job has died."""
        for ack_id, subscription in list(self.outstanding.items()):
            request = types.ModifyAckDeadlineRequest(subscription=subscription, ack_ids=[ack_id])
            lapse = self._upstream.unary_unary("/google.pubsub.v1.Subscriber/ModifyAckDeadline")
            lapse(types.ModifyAckDeadlineRequest.serialize(request))
        self.outstanding.clear()

    def _overloads_its_key(self, method, request, size):
        if method != "Publish" or not (key := request.messages[0].ordering_key):
            return None
        now = time.monotonic()
        self._key_debt[key] = max(now, self._key_debt.get(key, 0)) + size / 1_000_000
        return "over 1 MB a second on one ordering key" if self._key_debt[key] > now + 1 else None

    def service(self, details):
        return grpc.unary_unary_rpc_method_handler(lambda raw, call: self._serve(details.method, raw, call))

    def _serve(self, path, raw, call):
        method = path.rsplit("/", 1)[1]
        if method not in REQUESTS:  # the job's roles allow nothing else
            self.violations.append(method)
            call.abort(grpc.StatusCode.PERMISSION_DENIED, method)
        request = REQUESTS[method].FromString(raw)
        if limit := broken_limit(method, request, len(raw)) or self._overloads_its_key(
            method, request, len(raw)
        ):
            self.violations.append(limit)
            call.abort(grpc.StatusCode.INVALID_ARGUMENT, limit)
        hook = self.hooks.get(method, lambda _, forward: forward())
        try:
            return hook(request, lambda: self._forward(path, method, request, call))
        except Fault as fault:
            if fault.ack_ids:
                status = Status(code=grpc.StatusCode[str(fault)].value[0], message="injected")
                status.details.add().Pack(
                    ErrorInfo(reason="EXACTLY_ONCE_ACKID_FAILURE", metadata=fault.ack_ids)
                )
                call.set_trailing_metadata([("grpc-status-details-bin", status.SerializeToString())])
            call.abort(grpc.StatusCode[str(fault)], fault.text)
        except grpc.RpcError as error:
            call.abort(error.code(), error.details())

    def _test_permissions(self, request):
        """Answer as Google documents, since the emulator cannot: a missing resource gives no permissions."""
        kind = request.resource.split("/")[2]
        method = "Publisher/GetTopic" if kind == "topics" else "Subscriber/GetSubscription"
        get = types.GetTopicRequest.serialize({"topic": request.resource})  # both have the name as field 1
        try:
            self._upstream.unary_unary(f"/google.pubsub.v1.{method}")(get)
        except grpc.RpcError:
            return b""
        held = {PERMISSIONS[kind]} & set(request.permissions)
        return TestIamPermissionsResponse(permissions=held).SerializeToString()

    def _forward(self, path, method, request, call):
        send = self._upstream.unary_unary(path)
        if method == "TestIamPermissions":
            return self._test_permissions(request)
        if method in ("GetSubscription", "GetTopic", "ListTopicSubscriptions"):
            return send(request.SerializeToString())
        if method != "Pull":
            if method != "Publish":
                request.ack_ids[:] = [ack_id.removesuffix(PADDING) for ack_id in request.ack_ids]
            reply = send(request.SerializeToString())
            self.calls[method].append(request)
            for ack_id in request.ack_ids if method == "Acknowledge" else ():
                self.outstanding.pop(ack_id, None)
            return reply
        # An idle pull waits out its deadline, as the real service's may.
        at_once, request.return_immediately = request.return_immediately, True
        while call.is_active():
            reply = types.PullResponse.pb().FromString(send(request.SerializeToString()))
            if reply.received_messages:
                self.calls["delivered"] += [each.message.message_id for each in reply.received_messages]
                for each in reply.received_messages:
                    self.outstanding[each.ack_id] = request.subscription
                    each.ack_id += PADDING
            if reply.received_messages or at_once:
                return reply.SerializeToString()
            time.sleep(0.05)
        return b""
