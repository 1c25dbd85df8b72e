"""Proca and the orgs' consumers: a thread that sends and takes numbered messages, and watches the routes."""

import json
import random
import threading
from collections import Counter, deque
from contextlib import suppress

import pika
from pika.exceptions import (
    AMQPConnectionError,
    AMQPError,
    ChannelClosedByBroker,
    NackError,
    UnroutableError,
)

from tests.soak.flags import STAGES, org_of, routes_for
from tests.soak.ledger import Copy, Published

PAUSE_SECONDS = 0.4
QUICK_ROUNDS = 15  # in each step
BATCH = 6
SHARE_REJECTED = {"ack": 0, "reject half": 0.5, "reject all": 1}
PERSISTENT = pika.BasicProperties(delivery_mode=2)


def number_of(body):
    return json.loads(body)["actionId"]


def connect(site):
    url = site.servers.rabbitmq.env(site.vhost)["AMQP_URL"] + "?heartbeat=0&stack_timeout=60"
    return pika.BlockingConnection(pika.URLParameters(url))


class Traffic(threading.Thread):
    """Hold `lock` to change anything that it reads, or to keep it still."""

    def __init__(self, site, ledger, seed, fault):
        super().__init__(daemon=True)
        self.site, self.ledger, self.fault = site, ledger, fault
        self.lock = threading.RLock()
        self.step = 0
        self.orgs = {}  # the flags of each org in the database
        self.consumers = {}  # how each org's consumers behave
        self.guarded = set()  # routes that were seen bound, and have been wanted ever since
        self._chance = random.Random(seed)
        self._rounds = Counter()  # by step
        self._stopping = threading.Event()
        self._connection = self._open_channel = None
        self._recent_acks = deque(maxlen=2)  # of this round and the last

    def run(self):
        try:
            while not self._stopping.wait(self._pause()):
                with self.lock:
                    self._rounds[self.step] += 1
                    self.publish([self._some_exchange() for _ in range(BATCH) if self.orgs])
                    self._consume()
        except Exception as error:
            self.fault(f"The traffic stopped: {error!r}")

    def _pause(self):
        """A step drags on when the machine is busy, and the traffic must not make that worse."""
        return PAUSE_SECONDS if self._rounds[self.step] < QUICK_ROUNDS else 5 * PAUSE_SECONDS

    def stop(self):
        self._stopping.set()
        self.join()
        self.disconnect()

    def disconnect(self):
        if self._connection:
            try:
                self._connection.close()
            except AMQPError:
                self._connection_was_cut()
        self._connection = self._open_channel = None
        self._recent_acks.clear()

    def look(self):
        """Return the routes that are bound, and report each guarded one that is not."""
        bound = self.site.routes()
        for source, queue in sorted(self.guarded - bound):
            self.fault(f"{source} -> {queue} was missing, though wanted throughout.")
        self.guarded &= bound
        return bound

    def publish(self, exchanges):
        """Publish one message to each, and enter those that the broker confirms and routes."""
        before = self.look()
        numbers = {self.ledger.next_number(): exchange for exchange in exchanges}
        routed = {number: exchange for number, exchange in numbers.items() if self._send(number, exchange)}
        bound = before & self.look()
        for number, exchange in routed.items():
            queues = frozenset(queue for source, queue in bound if source == exchange)
            self.ledger.published[number] = Published(org_of(exchange), exchange, queues, self.step)

    def fail_some(self, source, queue):
        """Have a dozen messages rejected, so that a move which follows has work to do."""
        self.publish([source] * 12)
        try:
            with suppress(ChannelClosedByBroker):
                self._work_on(queue, SHARE_REJECTED["reject all"], most=12)
        except AMQPConnectionError:
            self._connection_was_cut()

    def _some_exchange(self):
        stage = self._chance.choice((*STAGES, "deliver", "deliver"))
        return f"org.{self._chance.choice(list(self.orgs))}.{stage}"

    def _send(self, number, exchange):
        body = json.dumps({"actionId": number})
        try:
            self._channel().basic_publish(exchange, "petition.delta", body, PERSISTENT, mandatory=True)
        except UnroutableError:
            if any(source == exchange for source, _ in self.guarded):
                self.fault(
                    f"{exchange} routed message {number} nowhere, though a route was wanted throughout."
                )
        except (NackError, ChannelClosedByBroker):
            pass  # a queue was just deleted, or the org has no exchange yet
        except AMQPConnectionError:
            self._connection_was_cut()
        else:
            return True
        return False

    def _consume(self):
        self._recent_acks.append([])
        for queue in sorted({queue for _, queue in routes_for(self.orgs)}):
            behaviour = self.consumers[org_of(queue)]
            try:
                with suppress(ChannelClosedByBroker):  # the queue is not there yet
                    if behaviour != "down":
                        self._work_on(queue, SHARE_REJECTED[behaviour])
            except AMQPConnectionError:
                return self._connection_was_cut()
        return None

    def _work_on(self, queue, share_rejected, most=4):
        channel = self._channel()
        for _ in range(most):
            method, _, body = channel.basic_get(queue)
            if not method:
                return
            if self._chance.random() < share_rejected:
                channel.basic_reject(method.delivery_tag, requeue=False)
            else:
                copy = Copy(number_of(body), queue, f"acked in step {self.step}", org_of(queue))
                self.ledger.copies.append(copy)
                self._recent_acks[-1].append(copy)
                channel.basic_ack(method.delivery_tag)
            if not method.message_count:
                return

    def _channel(self):
        if not self._connection:
            self._connection = connect(self.site)
        if not (self._open_channel and self._open_channel.is_open):
            self._open_channel = self._connection.channel()
            self._open_channel.confirm_delivery()
        return self._open_channel

    def _connection_was_cut(self):
        for acks in self._recent_acks:
            self.ledger.doubt_acks(acks)
            acks.clear()
        self._connection = self._open_channel = None
