"""A throwaway RabbitMQ on loopback, with its management API."""

import os
import resource
import secrets
import socket
import subprocess
from dataclasses import dataclass, field
from pathlib import Path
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
    node_env: dict[str, str] = field(default_factory=dict, compare=False, repr=False)

    def env(self, vhost: str) -> dict[str, str]:
        return {
            "RABBITMQ_ENDPOINT": f"http://127.0.0.1:{self.api_port}",
            "RABBITMQ_USERNAME": "sandbox",
            "RABBITMQ_PASSWORD": self.password,
            "AMQP_URL": f"amqp://sandbox:{self.password}@127.0.0.1:{self.amqp_port}/{quote(vhost, safe='')}",
        }

    def api(self) -> httpx.Client:
        url, auth = f"http://127.0.0.1:{self.api_port}/api/", ("sandbox", self.password)
        limits = httpx.Limits(keepalive_expiry=2)  # the broker closes a connection after 5 idle seconds
        # Plain HTTP: `verify=False` only saves loading the certificates.
        return httpx.Client(
            base_url=url, auth=auth, timeout=120, limits=limits, trust_env=False, verify=False
        )

    def version(self) -> str:
        with self.api() as api:
            return str(api.get("overview").raise_for_status().json()["rabbitmq_version"])

    def rabbitmqctl(self, *args: str) -> None:
        """Run `rabbitmqctl` on this node, for what the management API cannot do."""
        subprocess.run(
            ["rabbitmqctl", "--quiet", *args], env=self.node_env, stdin=subprocess.DEVNULL, check=True
        )

    def create_vhost(self, name: str) -> None:
        """Create a vhost. The broker gives its creator every permission on it."""
        settings = {"default_queue_type": self.queue_type} if self.queue_type else {}
        with self.api() as api:
            api.put(f"vhosts/{quote(name, safe='')}", json=settings).raise_for_status()


def start(
    processes: Processes, version: str = "4.2", queue_type: str | None = None, more_config: str = ""
) -> RabbitMQ:
    return start_cluster(processes, 1, version, queue_type, more_config)[0]


def start_cluster(
    processes: Processes,
    size: int,
    version: str = "4.2",
    queue_type: str | None = None,
    more_config: str = "",
) -> list[RabbitMQ]:
    """Start nodes that form one cluster. Their processes are named rabbitmq, rabbitmq2 and so on."""
    prefix = install(f"rabbitmq-server={version}")
    # The letter keeps the config parser from reading the password as a number.
    password = f"p{secrets.token_hex(12)}"
    suffixes = ["", *map(str, range(2, size + 1))]
    node_names = {f"rabbitmq{suffix}": f"sandbox{suffix}@localhost" for suffix in suffixes}
    if size > 1:
        for number, node_name in enumerate(node_names.values()):
            more_config += f"\ncluster_formation.classic_config.nodes.{number} = {node_name}"
    shared_env = _erlang_env(processes.folder / "erlang", prefix)
    # Thousands of queues need more open files than the usual soft limit.
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))
    # Left to Erlang, epmd would detach itself and outlive the broker.
    processes.spawn("epmd", [prefix / "bin/epmd"], env=shared_env)

    nodes = {}
    for name, node_name in node_names.items():
        home = processes.folder / name
        env = shared_env | _node_env(home, node_name)
        nodes[name] = node = RabbitMQ(free_port(), free_port(), password, queue_type, env)
        home.mkdir(0o700)
        (home / "rabbitmq.conf").write_text(f"{CONFIG.format(broker=node)}{more_config}\n")
        (home / "plugins").write_text("[rabbitmq_management].\n")
        processes.spawn(name, [prefix / "lib/rabbitmq/sbin/rabbitmq-server"], env=env)
    for name, node in nodes.items():
        wait_until_ready(processes, name, node)
    return list(nodes.values())


def _erlang_env(home: Path, prefix: Path) -> dict[str, str]:
    """Return the variables that keep Erlang on loopback, and write the cookie that its nodes share."""
    home.mkdir(0o700)
    (home / ".erlang.cookie").write_text(secrets.token_hex(16))
    (home / ".erlang.cookie").chmod(0o400)
    return {
        "PATH": f"{prefix}/lib/rabbitmq/sbin:{prefix}/bin:{os.defpath}",
        "HOME": str(home),
        "LANG": "C.UTF-8",
        "ERL_EPMD_ADDRESS": "127.0.0.1",
        "ERL_EPMD_PORT": str(free_port()),
        "ERL_AFLAGS": "-start_epmd false -kernel inet_dist_use_interface {127,0,0,1}",
    }


def _node_env(home: Path, node_name: str) -> dict[str, str]:
    return {
        "RABBITMQ_NODENAME": node_name,
        "RABBITMQ_DIST_PORT": str(free_port()),
        "RABBITMQ_CONFIG_FILE": str(home / "rabbitmq.conf"),
        "RABBITMQ_ENABLED_PLUGINS_FILE": str(home / "plugins"),
        "RABBITMQ_MNESIA_BASE": str(home / "data"),
        "RABBITMQ_LOG_BASE": str(home),
        "RABBITMQ_SCHEDULER_BIND_TYPE": "u",  # unbound: the cores are shared with Pulumi
        "RABBITMQ_ALLOW_INPUT": "1",  # the script then execs Erlang, and leaves no shell between
        "RABBITMQ_SERVER_START_ARGS": "-noinput",
    }


def wait_until_ready(processes: Processes, name: str, node: RabbitMQ) -> None:
    def try_both_ports() -> None:
        socket.create_connection(("127.0.0.1", node.amqp_port)).close()  # the last listener to open
        with node.api() as api:
            api.get("vhosts").raise_for_status()

    processes.wait_for(name, try_both_ports, OSError, httpx.HTTPError)
