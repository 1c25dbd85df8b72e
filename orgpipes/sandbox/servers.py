"""Postgres and RabbitMQ together, as the tests and the benchmarks use them."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from orgpipes.sandbox import postgres, rabbitmq
from orgpipes.sandbox.processes import Processes


@dataclass(frozen=True)
class Servers:
    postgres: postgres.Postgres
    rabbitmq: rabbitmq.RabbitMQ

    def env(self, database: str, vhost: str) -> dict[str, str]:
        return {"DATABASE_URL": self.postgres.url(database), **self.rabbitmq.env(vhost)}


def start(processes: Processes, version: str | None = None, queue_type: str | None = None) -> Servers:
    version = version or os.environ.get("ORGPIPES_SANDBOX_RABBITMQ") or "4.2"
    queue_type = queue_type or os.environ.get("ORGPIPES_SANDBOX_QUEUE_TYPE")
    return Servers(postgres.start(processes), rabbitmq.start(processes, version, queue_type))


@contextmanager
def running() -> Iterator[Servers]:
    with Processes.create() as processes:
        yield start(processes)
