"""The HTTP server behind `--metrics`: /metrics for Prometheus, and /healthz for a supervisor."""

import socket
import sys
import threading
from collections.abc import Callable, Sequence
from http import HTTPStatus
from socketserver import ThreadingTCPServer
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler

from orgpipes.errors import Refusal
from orgpipes.text import printable
from orgpipes.watch.sources import Source

SILENCE_SECONDS = 10  # after which a client is dropped


def start(host: str, port: int, metrics: CollectorRegistry, sources: Callable[[], Sequence[Source]]) -> None:
    """Answer requests in background threads."""

    class Handler(MetricsHandler):
        registry = metrics
        timeout = SILENCE_SECONDS

        def do_GET(self) -> None:
            path = self.path.partition("?")[0].rstrip("/")
            if path.endswith("/healthz"):
                self._reply(*health(sources()))
            elif path.endswith("/metrics") or not path:
                super().do_GET()
            else:
                self._reply(HTTPStatus.NOT_FOUND, "Ask for /metrics or /healthz.")

        def _reply(self, status: HTTPStatus, text: str) -> None:
            self.send_response(status)
            self.send_header("Content-Type", "text/plain")
            self.end_headers()
            self.wfile.write(f"{text}\n".encode())

    try:
        server = _Server(host, port, Handler)
    except (OSError, UnicodeError) as error:
        raise Refusal(
            f"Cannot serve metrics on {printable(host)}:{port}: {error}. Give --metrics another HOST:PORT."
        ) from None
    threading.Thread(target=server.serve_forever, daemon=True).start()


def health(sources: Sequence[Source]) -> tuple[HTTPStatus, str]:
    """Name the sources that are down, but not why: anyone may ask, and the reasons name hosts."""
    down = [source.name for source in sources if not source.is_healthy]
    return (HTTPStatus.SERVICE_UNAVAILABLE, f"down: {', '.join(down)}") if down else (HTTPStatus.OK, "ok")


class _Server(ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, host: str, port: int, handler: type[MetricsHandler]) -> None:
        self.address_family = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][0]
        super().__init__((host, port), handler)

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), OSError):  # a client that hangs up is no news
            super().handle_error(request, client_address)
