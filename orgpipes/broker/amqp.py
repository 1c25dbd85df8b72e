"""Counts, reads and publishes over AMQP. Unlike the management API's, these counts are exact.

This module drives pika's event loop itself. pika's blocking adapter confirms one message at a time, reads
ahead without bound, and requeues on close in an order of its own.
"""

import re
import ssl
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from typing import Any, NamedTuple, Self
from urllib.parse import parse_qs, urlsplit

import pika

from orgpipes.broker.message import ForwardedProperties, QueuedMessage, ReceivedProperties
from orgpipes.config.stack import AmqpSettings
from orgpipes.errors import Refusal

ANSWER_SECONDS = 60
BATCH = 500
LATE_SECONDS = 0.15  # RabbitMQ gives a quorum queue 0.25 s to count itself
LARGEST_PREFETCH = 65_535  # 0 would mean "unlimited", which a quorum queue takes for 2,000
SILENT_SECONDS = 15  # after which a queue that has messages and delivers none is given up

HEADER_FRAME_BYTES = 20  # what a frame holds besides a message's properties

ACCESS_REFUSED = 403
NOT_FOUND = 404
PRECONDITION_FAILED = 406

# Why a message was not published.
NO_QUEUE = "no queue to return to"
REFUSED = "the queue refused it"
OTHER_USER = "another user's user_id"
LARGE_HEADERS = "headers too large"
LARGE_BODY = "body too large"
NO_TOPIC_PERMISSION = "no permission for its routing key"
INVALID = "invalid properties"

# By the words with which the broker closes the channel.
_REFUSALS = {"user_id": OTHER_USER, "message size": LARGE_BODY, "access to topic": NO_TOPIC_PERMISSION}

# URL options of Proca's and its clients' libraries that only tune a connection, or ask for what we do anyway.
_OTHER_CLIENTS = re.compile(
    r"(frameMax|channelMax|connection_timeout)=\w*|auth_mechanism=(?i:(amq)?plain)|verify=verify_peer"
)


class QueueBusyError(Refusal):
    """This queue cannot be read now; others may."""


class AmqpError(Refusal):
    """The broker or the network stopped what we were doing."""


class ChannelClosedError(AmqpError):
    """The broker closed the channel, which puts back whatever was not acked."""

    def __init__(self, code: int, text: str) -> None:
        super().__init__(f"RabbitMQ says: {text}. No message was lost; put that right and run again.")
        self.code = code


class AlarmError(AmqpError):
    def __init__(self, alarm: str) -> None:
        super().__init__(
            f"RabbitMQ blocks every publisher: {alarm}. No message was lost. Clear the alarm, and run again."
        )


class Counts(NamedTuple):
    """AMQP does not tell how many messages are unacked."""

    ready: int
    consumers: int


class AmqpConnection:
    """One connection with one channel. Closing it puts back, in order, what it took and did not ack."""

    def __init__(self, settings: AmqpSettings, heartbeat: bool = False) -> None:
        """Connect. Ask for heartbeats only if it is in constant use: nothing answers them between calls."""
        pika.spec.props[ReceivedProperties.INDEX] = ReceivedProperties  # pika's one way to choose the decoder
        self._parameters = parameters_for(settings)
        if not heartbeat:
            self._parameters.heartbeat = 0
        self.inbox: list[QueuedMessage] = []
        self.consumers = 0  # how many `batches` has started
        self.unacked = 0  # of the messages that `batches` has yielded
        self._total_prefetch = 0
        self._round_trip: float = ANSWER_SECONDS  # the quickest so far
        self._acked_queue = ""
        self._is_closing = False
        self._failure: AmqpError | None = None  # why the connection is of no more use
        self._channel_error: ChannelClosedError | None = None
        self._open_channel: Any = None
        self._was_open = False
        self._returned_keys: set[str] = set()
        self._largest_accepted: dict[object, int] = {}  # by kind of message, the size of a body
        self._refused_kinds: dict[object, str] = {}
        self._connection = pika.SelectConnection(
            self._parameters, on_open_error_callback=self._on_lost, on_close_callback=self._on_lost
        )
        self._connection.add_on_connection_blocked_callback(self._on_blocked)
        self._connection.ioloop.activate_poller()
        try:
            self._wait(lambda: self._connection.is_open)
        except AmqpError:
            self._connection.ioloop.close()
            raise
        self._was_open = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closing = True
        with suppress(AmqpError):
            if self._acked_queue:
                self.count(self._acked_queue)  # the reply proves that the broker has the acks
        with suppress(AmqpError, pika.exceptions.AMQPError):
            self._connection.close()
            self._poll_until(lambda: False, ANSWER_SECONDS)  # the broker's reply ends this with an error
        if not self._connection.is_closed:
            # A broker under an alarm reads nothing, not even a close. pika has no public call for this.
            self._connection._terminate_stream(pika.exceptions.AMQPConnectionError())
            self._poll(0)
        self._connection.ioloop.close()

    def ask(self, method: str, *arguments: object, **options: object) -> Any:
        """Call a method of pika's channel, and return the broker's reply."""
        replies: list[Any] = []
        channel, asked_at = self._channel(), time.monotonic()
        getattr(channel, method)(*arguments, **options, callback=replies.append)
        self._wait(lambda: replies)
        self._round_trip = min(self._round_trip, time.monotonic() - asked_at)
        return replies[0].method

    def count(self, queue: str) -> Counts:
        """Ask again after a late answer of none: RabbitMQ gives that for a quorum queue that is slow."""
        deadline = time.monotonic() + ANSWER_SECONDS
        while (asked_at := time.monotonic()) < deadline:
            reply = self.ask("queue_declare", queue, passive=True)
            counts = Counts(reply.message_count, reply.consumer_count)
            if any(counts) or time.monotonic() < asked_at + self._round_trip + LATE_SECONDS:
                return counts
        raise QueueBusyError(f"{queue} did not answer in {ANSWER_SECONDS} s. Run again later.")

    def refuse_if_blocked(self) -> None:
        """Raise AlarmError under an alarm. The broker tells only a connection that has published."""
        self._channel().basic_publish("", "", b"")  # no queue receives this
        self._sent += 1
        with suppress(ChannelClosedError):  # the user may not write to the default exchange
            self.ask("basic_qos")

    def _consume(self, queue: str, prefetch: int, tag: str) -> None:
        """Start a consumer, whose messages collect in `inbox`."""

        def receive(_: object, method: Any, properties: ReceivedProperties, body: bytes) -> None:
            address = (queue, method.exchange, method.routing_key)
            if not self._is_closing:  # tens of thousands may still be on their way
                self.inbox.append(QueuedMessage(*address, properties, body, method.delivery_tag))

        self.ask("basic_qos", prefetch_count=prefetch)
        self.ask("basic_consume", queue, receive, consumer_tag=tag)

    def batches(
        self, queue: str, depth: int, lag_seconds: float = 0, first_prefetch: int = LARGEST_PREFETCH
    ) -> Iterator[list[QueuedMessage]]:
        """Yield the first `depth` messages, or all that there are. The unacked ones go back on closing.

        The socket is read only between batches, which bounds memory. A quorum queue takes messages back one
        consumer at a time, so to keep their order a consumer is added only when the last one is full.
        On a cluster, deliveries come from the local replica, which may be `lag_seconds` behind the count.
        Call it again for the messages that came later, but not for another queue.
        """
        unread, empty_looks, is_first_call = depth, 0, not self.consumers
        heard_at = time.monotonic()
        while unread and (empty_looks < 2 or time.monotonic() < heard_at + lag_seconds):
            if self.unacked == self._total_prefetch:
                prefetch = LARGEST_PREFETCH if self.consumers else first_prefetch
                if is_first_call:  # later calls must not add a consumer each: Amazon MQ allows ten
                    prefetch = min(unread, prefetch)
                self._consume(queue, prefetch, f"orgpipes-{self._total_prefetch:012}")
                self._total_prefetch += prefetch
                self.consumers += 1
            batch = self._receive(min(BATCH, unread, self._total_prefetch - self.unacked))
            if batch:
                empty_looks = 0
                unread -= len(batch)
                self.unacked += len(batch)
                yield batch
                heard_at = time.monotonic()
            elif self.count(queue).ready == 0 and not self.inbox:
                empty_looks += 1
            elif time.monotonic() > heard_at + SILENT_SECONDS and not self.inbox:
                raise QueueBusyError(
                    f"{queue} stopped delivering while {self.unacked:,} of its messages were unacked. "
                    "The broker may limit those, or give all to a single active consumer."
                )
        self.count(queue)  # the reply proves that the broker has the acks

    def ack(self, messages: Sequence[QueuedMessage]) -> None:
        self._raise_any_error()
        for message in messages:
            self._open_channel.basic_ack(message.tag)
            self._acked_queue = message.queue
        self.unacked -= len(messages)
        self._poll(0)  # pika sends nothing until it polls

    def has_room_for(self, properties: bytes) -> bool:
        """Say whether these fit in one frame. The broker closes the connection over any that do not."""
        return bool(len(properties) + HEADER_FRAME_BYTES <= self._connection.params.frame_max)

    def publish(
        self, exchange: str, messages: Sequence[QueuedMessage], reset_retries: bool = False
    ) -> list[str]:
        """Send each with its origin as the key. Return, for each, "" once it is confirmed, or why not.

        The broker refuses a message by closing the channel, which leaves all that are unconfirmed in doubt.
        So a message goes alone unless one of its kind, and at least as large, has been accepted.
        """
        answers: list[str] = []
        for is_safe, group in groupby(messages, lambda message: self._is_safe(exchange, message)):
            if is_safe:
                answers += self._publish_together(exchange, list(group), reset_retries)
            else:
                answers += (self._publish_alone(exchange, message, reset_retries) for message in group)
        return answers

    def _is_safe(self, exchange: str, message: QueuedMessage) -> bool:
        return len(message.body) <= self._largest_accepted.get(_kind_of(exchange, message), -1)

    def _publish_alone(self, exchange: str, message: QueuedMessage, reset_retries: bool) -> str:
        kind = _kind_of(exchange, message)
        if kind in self._refused_kinds:
            return self._refused_kinds[kind]
        try:
            (answer,) = self._confirmed(exchange, [message], reset_retries)
        except ChannelClosedError as error:
            answer = _refusal_in(error)
            if answer not in (LARGE_BODY, INVALID):
                self._refused_kinds[kind] = answer
            return answer
        if answer != LARGE_HEADERS:
            self._largest_accepted[kind] = len(message.body)
        return answer

    def _publish_together(self, exchange: str, messages: list[QueuedMessage], reset: bool) -> list[str]:
        try:
            return self._confirmed(exchange, messages, reset)
        except ChannelClosedError as error:
            if error.code != NOT_FOUND:
                raise
            return [NO_QUEUE] * len(messages)  # the exchange has just been deleted

    def _confirmed(self, exchange: str, messages: list[QueuedMessage], reset_retries: bool) -> list[str]:
        channel = self._channel()
        self._returned_keys.clear()
        self._answers: dict[int, str] = {}
        numbers = [self._send(channel, exchange, message, reset_retries) for message in messages]
        self._wait(lambda: not self._unconfirmed)
        return [self._answer(message, number) for message, number in zip(messages, numbers, strict=True)]

    def _send(self, channel: Any, exchange: str, message: QueuedMessage, reset_retries: bool) -> int | None:
        """Publish one message, and return the number by which the broker will confirm it."""
        properties = ForwardedProperties(message, exchange, reset_retries)
        # One that fits only without x-death would outgrow the frame again at its next failure.
        if not self.has_room_for(properties.encoded) or not self.has_room_for(message.properties.raw):
            return None
        channel.basic_publish(exchange, message.origin, message.body, properties, mandatory=True)
        self._sent += 1
        self._unconfirmed.add(self._sent)
        return self._sent

    def _answer(self, message: QueuedMessage, number: int | None) -> str:
        if number is None:
            return LARGE_HEADERS
        # A return bears no number, so it counts against every message with its key.
        if message.origin in self._returned_keys:
            return NO_QUEUE
        return self._answers[number]

    def _receive(self, most: int) -> list[QueuedMessage]:
        self._poll_until(lambda: len(self.inbox) >= most, 0.2)
        batch, self.inbox = self.inbox[:most], self.inbox[most:]
        return batch

    def _channel(self) -> Any:
        self._raise_any_error()
        if self._open_channel is None:
            channel = self._open_channel = self._connection.channel()
            channel.add_on_close_callback(self._on_channel_closed)
            channel.add_on_return_callback(lambda _, method, *__: self._returned_keys.add(method.routing_key))
            self._wait(lambda: channel.is_open)
            self._sent = 0
            self._unconfirmed: set[int] = set()
            self.ask("confirm_delivery", self._on_confirm)
        return self._open_channel

    def _wait(self, done: Callable[[], object]) -> None:
        if not self._poll_until(done, ANSWER_SECONDS):
            self._failure = AmqpError(
                f"RabbitMQ did not answer in {ANSWER_SECONDS} s. No message was lost. "
                "Check the broker and the network, and run again."
            )
            raise self._failure

    def _poll_until(self, done: Callable[[], object], seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while True:
            self._raise_any_error()
            if done() or time.monotonic() > deadline:
                return bool(done())
            self._poll(0.05)

    def _poll(self, longest_seconds: float) -> None:
        """Send what is waiting to be sent, and handle what has arrived."""
        loop = self._connection.ioloop
        timer = loop.call_later(longest_seconds, lambda: None)
        loop.poll()
        loop.process_timeouts()
        loop.remove_timeout(timer)

    def _raise_any_error(self) -> None:
        if self._failure:
            raise self._failure
        if error := self._channel_error:
            self._channel_error = self._open_channel = None  # the next call opens a new channel
            raise error

    def _on_confirm(self, frame: Any) -> None:
        last = frame.method.delivery_tag
        covered = {n for n in self._unconfirmed if n <= last} if frame.method.multiple else {last}
        answer = "" if isinstance(frame.method, pika.spec.Basic.Ack) else REFUSED
        for number in covered & self._unconfirmed:
            self._answers[number] = answer
        self._unconfirmed -= covered

    def _on_channel_closed(self, _: object, reason: BaseException) -> None:
        if isinstance(reason, pika.exceptions.ChannelClosedByBroker):
            self._channel_error = ChannelClosedError(reason.reply_code, reason.reply_text)

    def _on_blocked(self, _: object, frame: Any) -> None:
        self._failure = AlarmError(frame.method.reason)

    def _on_lost(self, _: object, reason: BaseException) -> None:
        place = f"{self._parameters.host}:{self._parameters.port}"
        if self._was_open:
            text = f"The connection to {place} broke: {_cause(reason)}. No message was lost; run again."
        elif "SSL" in repr(reason):
            text = (
                f"Cannot connect to RabbitMQ at {place} over TLS: {_cause(reason)}. Check the host and port "
                "in amqpUrl or AMQP_URL, and the authority in RABBITMQ_CACERT or rabbitmq:cacertFile."
            )
        else:
            text = (
                f"Cannot connect to RabbitMQ at {place}: {_cause(reason)}. Check the broker, "
                "the password in amqpUrl or AMQP_URL, and that user's permissions in the vhost."
            )
        self._failure = AmqpError(text)


def _kind_of(exchange: str, message: QueuedMessage) -> object:
    """Gather all that the broker checks before it accepts a message, apart from the size."""
    wants_direct_reply = message.properties.reply_to == "amq.rabbitmq.reply-to"
    return exchange, message.origin, message.properties.user_id, wants_direct_reply


def _refusal_in(error: ChannelClosedError) -> str:
    """Say why the broker closed the channel over one message. Raise if the message was not the reason."""
    if error.code == NOT_FOUND:
        return NO_QUEUE  # the exchange is gone
    known = next((refusal for words, refusal in _REFUSALS.items() if words in str(error)), None)
    if known is None and error.code != PRECONDITION_FAILED:
        raise error
    return known or INVALID


def _cause(error: BaseException) -> str:
    """Find the broker's or OpenSSL's own words, which pika keeps only inside the text of its error."""
    if isinstance(error, pika.exceptions.ConnectionClosedByBroker):
        return str(error.reply_text)
    if broker := re.search(r"""\(\d+\) (["'])[A-Z_]+ - (.*?)\.?\1""", " ".join(map(str, error.args))):
        return broker[2]
    if openssl := re.search(r"\[SSL\b.*?\] (.*?)\.? \(_ssl", repr(error)):
        return openssl[1]
    if isinstance(error, pika.exceptions.StreamLostError):
        return "the network or the broker cut it"
    return repr(error)


def parameters_for(settings: AmqpSettings) -> Any:
    """Turn the AMQP URL and the broker's certificate files into pika's connection parameters."""
    if not settings.url:
        raise Refusal("No AMQP address is set. Set AMQP_URL, or run: pulumi config set --secret amqpUrl")
    parameters = _parse_url(settings.url)
    if settings.other_vhost:
        raise Refusal(
            f"The AMQP URL names the vhost {settings.other_vhost!r}, but the stack's is {settings.vhost!r}. "
            "Correct amqpUrl or AMQP_URL, or choose another stack."
        )
    parameters.virtual_host = settings.vhost
    parameters.client_properties = {"connection_name": "orgpipes"}
    url = urlsplit(settings.url)
    if url.scheme == "amqps" and "ssl_options" not in parse_qs(url.query):
        parameters.ssl_options = pika.SSLOptions(_tls_context(settings), parameters.host)
    return parameters


def _parse_url(url: str) -> Any:
    try:
        parts = urlsplit(url)
        # With a stray @, a piece of the password would pass for the host or the vhost, and be quoted.
        logins = 0 if parts.password is None else 1
        if parts.scheme not in ("amqp", "amqps") or not parts.hostname or url.count("@") != logins:
            raise ValueError
        address = url.partition("?")[0]
        pika.URLParameters(address)
    except ValueError:
        raise Refusal(
            "The AMQP URL is malformed. Write amqp://USER:PASSWORD@HOST:PORT/VHOST or amqps://..., "
            "and percent-encode any @, /, ?, # or % in the password."
        ) from None
    options = [option for option in parts.query.split("&") if option and not _OTHER_CLIENTS.fullmatch(option)]
    try:
        return pika.URLParameters(f"{address}?{'&'.join(options)}")
    except (ValueError, TypeError, SyntaxError, OSError):
        given = ", ".join(option.partition("=")[0] for option in options)
        raise Refusal(
            f"One of the AMQP URL's options is unknown, repeated or invalid: {given}. Remove it from amqpUrl "
            "or AMQP_URL. Certificates go in RABBITMQ_CACERT, RABBITMQ_CLIENTCERT and RABBITMQ_CLIENTKEY."
        ) from None


def _tls_context(settings: AmqpSettings) -> ssl.SSLContext:
    """Trust the system's authorities too: the AMQP port's certificate need not be the management API's."""
    context = ssl.create_default_context()
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT  # it refuses private authorities that Pulumi accepts
    try:
        if settings.cacert_file:
            context.load_verify_locations(settings.cacert_file)
        if settings.clientcert_file:
            context.load_cert_chain(settings.clientcert_file, settings.clientkey_file or None)
    except OSError as error:
        raise Refusal(
            f"Cannot use the broker's certificate files: {error.strerror}. "
            "Check RABBITMQ_CACERT, RABBITMQ_CLIENTCERT and RABBITMQ_CLIENTKEY, or their rabbitmq:* keys."
        ) from None
    return context
