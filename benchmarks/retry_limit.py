"""What one read for the retry limit costs, against reading the whole fail queue."""

import argparse
import os
import statistics
import time
import warnings
from collections.abc import Callable
from contextlib import closing
from datetime import UTC, datetime
from typing import Any, NamedTuple

import pika
import psutil

from orgpipes.broker.survey import survey
from orgpipes.config.stack import parse
from orgpipes.messages.reader import open_reader
from orgpipes.messages.retry_limit import LONGEST_PAUSE_SECONDS, RetryLimiter
from orgpipes.sandbox import rabbitmq
from orgpipes.sandbox.processes import Processes

BODY = b"x" * 2000  # about the size of one of Proca's actions
ROUNDS = 7


class Usage(NamedTuple):
    seconds: float
    broker_cpu_seconds: float
    own_cpu_seconds: float


def measure(action: Callable[[], object], broker: psutil.Process) -> Usage:
    """The broker's share includes one more second, in which it finishes putting the messages back."""

    def broker_cpu() -> float:
        return float(sum(broker.cpu_times()[:2]))

    start, broker_start, own_start = time.perf_counter(), broker_cpu(), time.process_time()
    action()
    seconds, own = time.perf_counter() - start, time.process_time() - own_start
    time.sleep(1)
    return Usage(seconds, broker_cpu() - broker_start, own)


def median(usages: list[Usage]) -> Usage:
    return Usage(*map(statistics.median, zip(*usages, strict=True)))


def fill(channel: Any, waiting: int) -> None:
    """Fill org 1's fail queue with messages that were rejected once."""
    channel.queue_declare("cus.1.deliver", durable=True)
    channel.exchange_declare("org.1.fail", "fanout", durable=True)
    channel.queue_declare("org.1.fail", durable=True, arguments={"x-message-ttl": 3_600_000})
    channel.queue_bind("org.1.fail", "org.1.fail", "")
    death = {"queue": "cus.1.deliver", "reason": "rejected", "count": 1, "time": datetime.now(UTC)}
    death |= {"exchange": "org.1.deliver", "routing-keys": ["petition.delta"]}
    properties = pika.BasicProperties(delivery_mode=2, headers={"x-death": [death]})
    for _ in range(waiting):
        channel.basic_publish("org.1.fail", "cus.1.deliver", BODY, properties)
    while depth(channel) < waiting:
        time.sleep(0.2)


def depth(channel: Any) -> int:
    return int(channel.queue_declare("org.1.fail", passive=True).method.message_count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--waiting", type=int, default=100_000)
    waiting = parser.parse_args().waiting
    warnings.filterwarnings("ignore", "BlockingConnection is deprecated")
    with Processes.create() as processes:
        server = rabbitmq.start(processes)
        server.create_vhost("proca")
        env, broker = server.env("proca"), processes.running("rabbitmq")
        assert broker
        channel = pika.BlockingConnection(pika.URLParameters(env["AMQP_URL"] + "?heartbeat=0")).channel()
        fill(channel, waiting)
        config = parse("orgpipes", {"orgpipes:retryLimit": "5"}, env)
        while (live := survey(config.management)).queues["org.1.fail"].messages != waiting:
            time.sleep(0.5)

        def read_all() -> None:
            with open_reader(config, send_overdue=True) as reader:
                reader.count_by(lambda message: message.origin, "org.1.fail")
            while depth(channel) < waiting:
                time.sleep(0.1)

        def read_for_limit() -> None:
            with closing(RetryLimiter()) as limiter:
                assert not limiter.enforce(config, live).findings

        table = {
            "nothing": median([measure(lambda: None, broker) for _ in range(3)]),
            "one read for the limit": median([measure(read_for_limit, broker) for _ in range(ROUNDS)]),
            "reading the whole queue": measure(read_all, broker),
        }
        assert depth(channel) == waiting
        print(f"{waiting:,} retrying messages of 2 kB, RabbitMQ {server.version()}, {os.cpu_count()} cores.")
    print("| Work | Seconds | Broker CPU seconds | Own CPU seconds |\n|---|---|---|---|")
    for work, usage in table.items():
        print(f"| {work} | {' | '.join(f'{value:.2f}' for value in usage)} |")
    _, limit, whole = (usage.broker_cpu_seconds for usage in table.values())
    print(
        f"For the broker that is {limit / whole:.1%} of a whole read, and "
        f"{limit / LONGEST_PAUSE_SECONDS:.1%} of a core at one read in {LONGEST_PAUSE_SECONDS} s."
    )


if __name__ == "__main__":
    main()
