"""A loopback proxy before a sandbox's management API, which can act as a newer broker or a bad gateway.

    with Proxy(site.env["RABBITMQ_ENDPOINT"], todays_limits) as proxy:
        site.orgpipes("deploy", env={"RABBITMQ_ENDPOINT": proxy.endpoint})

A rule takes a `Request` and `forward`, which sends a request on and returns the `httpx.Response`.
"""

import json
import re
import threading
from dataclasses import dataclass, replace
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

import httpx


@dataclass(frozen=True)
class Request:
    method: str
    path: str  # as it was sent, percent-encoded
    query: str
    body: bytes
    headers: dict

    @property
    def params(self):
        return dict(parse_qsl(self.query))


class Proxy(ThreadingHTTPServer):
    """`requests` lists all that came in. `rules` may be changed while it runs."""

    request_queue_size = 128

    def __init__(self, upstream, *rules):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream, self.rules, self.requests = upstream, rules, []
        self.endpoint = f"http://127.0.0.1:{self.server_port}"
        # No connection is used twice: the broker, or another thread, could close it meanwhile.
        self.client = httpx.Client(
            timeout=120, headers={"Connection": "close"}, trust_env=False, verify=False
        )
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        self.client.close()

    def answer(self, request):
        self.requests.append(request)
        forward = self._send
        for rule in reversed(self.rules):
            forward = partial(rule, forward=forward)
        return forward(request)

    def _send(self, request):
        url = f"{self.upstream}{request.path}?{request.query}".removesuffix("?")
        return self.client.request(request.method, url, content=request.body, headers=request.headers)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        path, _, query = self.path.partition("?")
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        headers = {
            name: self.headers[name] for name in ("Authorization", "Content-Type") if name in self.headers
        }
        reply = self.server.answer(Request(self.command, path, query, body, headers))
        self.send_response(reply.status_code)
        for name in ("Content-Type", "Location"):
            if name in reply.headers:
                self.send_header(name, reply.headers[name])
        self.send_header("Content-Length", str(len(reply.content)))
        self.end_headers()
        self.wfile.write(reply.content)

    do_GET = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *_):
        pass


def todays_limits(request, forward):
    """Refuse what RabbitMQ 4.3.5 refuses and the sandbox's 4.2.5 takes."""
    body = json.loads(request.body or "{}")
    objects = [body, *body.get("policies", ()), *body.get("permissions", ())]  # the last two in an import
    patterns = [each.get(key, "") for each in objects for key in ("pattern", "configure", "write", "read")]
    if request.params.get("use_regex") == "true" and len(request.params.get("name", "")) > 1024:
        reason = "the name filter is longer than 1024 characters"
    elif any(len(pattern.encode()) > 1024 for pattern in patterns):
        reason = "pattern must not exceed 1024 bytes"
    elif request.path.startswith("/api/queues/") and body.get("durable") is False:
        reason = "transient queues are not permitted"
    else:
        return forward(request)
    return httpx.Response(400, json={"error": "bad_request", "reason": reason})


def decoding(request, forward):
    """Decode %2F, as Apache can."""
    return forward(replace(request, path=request.path.replace("%2F", "/")))


def merging_slashes(request, forward):
    """After `decoding`, this is what nginx does when its proxy_pass has a path."""
    return forward(replace(request, path=re.sub("/+", "/", request.path)))


def answering(text, status, **reply):
    """Give this answer to every request whose path or query holds `text`."""

    def rule(request, forward):
        return httpx.Response(status, **reply) if text in request.path + request.query else forward(request)

    return rule


def editing(path, edit):
    """Have `edit` change, in place, each row of the replies from below `path`."""

    def rule(request, forward):
        reply = forward(request)
        if request.method != "GET" or not request.path.startswith(path) or not reply.content:
            return reply
        body = reply.json()
        for row in body if isinstance(body, list) else [body]:
            edit(row)
        return httpx.Response(reply.status_code, json=body)

    return rule


def omitting(field, path="/api/"):
    return editing(path, lambda row: row.pop(field, None))
