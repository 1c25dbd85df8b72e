"""Postgres and RabbitMQ together, as the tests and the benchmarks use them."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from orgpipes.errors import Refusal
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
    if not re.fullmatch(r"\d+(\.\d+){0,2}", version):
        raise Refusal(f"{version!r} is not a RabbitMQ version. Give one such as 3.13 or 4.2.")
    if queue_type not in (None, "", "classic", "quorum"):
        raise Refusal(f"{queue_type!r} is not a queue type that Proca can use. Give classic or quorum.")
    return Servers(postgres.start(processes), rabbitmq.start(processes, version, queue_type))


@contextmanager
def running() -> Iterator[Servers]:
    with Processes.create() as processes:
        yield start(processes)
