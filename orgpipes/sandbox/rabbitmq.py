"""A throwaway RabbitMQ on loopback, with its management API."""

import os
import resource
import secrets
import socket
from dataclasses import dataclass
from urllib.parse import quote

import httpx

from orgpipes.sandbox.processes import Processes, free_port
from orgpipes.sandbox.programs import install

CONFIG = """\
listeners.tcp.1 = 127.0.0.1:{broker.amqp_port}
management.tcp.ip = 127.0.0.1
management.tcp.port = {broker.api_port}
default_user = sandbox
default_pass = {broker.password}
collect_statistics_interval = 1000
log.console = true
log.console.level = warning
log.file = false
"""


@dataclass(frozen=True)
class RabbitMQ:
    amqp_port: int
    api_port: int
    password: str
    queue_type: str | None = None

    def env(self, vhost: str) -> dict[str, str]:
        return {
            "RABBITMQ_ENDPOINT": f"http://127.0.0.1:{self.api_port}",
            "RABBITMQ_USERNAME": "sandbox",
            "RABBITMQ_PASSWORD": self.password,
            "AMQP_URL": f"amqp://sandbox:{self.password}@127.0.0.1:{self.amqp_port}/{quote(vhost, safe='')}",
        }

    def api(self) -> httpx.Client:
        url, auth = f"http://127.0.0.1:{self.api_port}/api/", ("sandbox", self.password)
        # Plain HTTP: `verify=False` only saves loading the certificates.
        return httpx.Client(base_url=url, auth=auth, timeout=120, trust_env=False, verify=False)

    def version(self) -> str:
        with self.api() as api:
            return str(api.get("overview").raise_for_status().json()["rabbitmq_version"])

    def create_vhost(self, name: str) -> None:
        """The broker gives its creator every permission on it."""
        settings = {"default_queue_type": self.queue_type} if self.queue_type else {}
        with self.api() as api:
            api.put(f"vhosts/{quote(name, safe='')}", json=settings).raise_for_status()


def start(processes: Processes, version: str = "4.2", queue_type: str | None = None) -> RabbitMQ:
    prefix = install(f"rabbitmq-server={version}")
    # The letter keeps the config parser from reading the password as a number.
    broker = RabbitMQ(free_port(), free_port(), f"p{secrets.token_hex(12)}", queue_type)
    home = processes.folder / "rabbitmq"
    home.mkdir(0o700)
    (home / "rabbitmq.conf").write_text(CONFIG.format(broker=broker))
    (home / "plugins").write_text("[rabbitmq_management].\n")
    env = {
        "PATH": f"{prefix}/bin:{os.defpath}",
        "HOME": str(home),
        "LANG": "C.UTF-8",
        "ERL_EPMD_ADDRESS": "127.0.0.1",
        "ERL_EPMD_PORT": str(free_port()),
        "ERL_AFLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
        "RABBITMQ_NODENAME": "sandbox@localhost",
        "RABBITMQ_DIST_PORT": str(free_port()),
        "RABBITMQ_CONFIG_FILE": str(home / "rabbitmq.conf"),
        "RABBITMQ_ENABLED_PLUGINS_FILE": str(home / "plugins"),
        "RABBITMQ_MNESIA_BASE": str(home / "data"),
        "RABBITMQ_LOG_BASE": str(home),
        "RABBITMQ_SCHEDULER_BIND_TYPE": "u",  # unbound: the cores are shared with Pulumi
        "RABBITMQ_ALLOW_INPUT": "1",  # the script then execs Erlang, and leaves no shell between
        "RABBITMQ_SERVER_START_ARGS": "-noinput",
    }
    # Thousands of queues need more open files than the usual soft limit.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))
    # Left to Erlang, epmd would detach itself and outlive the broker.
    processes.spawn("epmd", [prefix / "bin/epmd"], env=env)
    processes.spawn("rabbitmq", [prefix / "lib/rabbitmq/sbin/rabbitmq-server"], env=env)

    def ready() -> None:
        socket.create_connection(("127.0.0.1", broker.amqp_port)).close()  # the last listener to open
        with broker.api() as api:
            api.get("vhosts").raise_for_status()

    processes.wait_for("rabbitmq", ready, OSError, httpx.HTTPError)
    return broker
