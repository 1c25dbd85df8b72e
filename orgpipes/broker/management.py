"""Talks to the management API, with the same settings as the Pulumi provider, and spells values for it."""

import re
import ssl
import threading
from collections import defaultdict
from functools import partial
from typing import Any, Self
from urllib.parse import quote

import httpx

from orgpipes.config.stack import ManagementSettings
from orgpipes.errors import Refusal
from orgpipes.text import printable
from orgpipes.topology.live import NOTHING
from orgpipes.topology.values import (
    Binding,
    Exchange,
    Login,
    Policy,
    Queue,
    Value,
    Vhost,
    keeps_dead_letters,
    pairs,
)

DENIED = (401, 403)
MANGLED_BY_PROXY = (
    "The likely cause is a proxy that decodes %2F or merges slashes. Have it pass paths on unchanged "
    "(in nginx, a proxy_pass with no path), or point RABBITMQ_ENDPOINT at the broker itself."
)

_CHECK_ENDPOINT = "Check the broker, and RABBITMQ_ENDPOINT or rabbitmq:endpoint."
_WRONG_HOST_CODES = (62, 64)  # OpenSSL's, for a name and for an address


class Management:
    """A client for one vhost. Threads may share it. Leaving a `with` block closes its connections."""

    def __init__(self, settings: ManagementSettings) -> None:
        for key in ("endpoint", "username", "password"):
            if not getattr(settings, key):
                raise Refusal(
                    f"The broker's {key} is not set. Set RABBITMQ_{key.upper()}, or rabbitmq:{key}."
                )
        self.endpoint = settings.endpoint
        if not re.fullmatch(r"https?://[^@\s#?]*[^@\s#?/]", self.endpoint):
            raise Refusal(endpoint_form(self.endpoint))
        self.username = settings.username
        self.vhost = settings.vhost
        try:
            new_client = partial(
                httpx.Client,
                base_url=f"{self.endpoint}/api/",
                auth=(self.username, settings.password),
                timeout=httpx.Timeout(60, connect=10),
                # RabbitMQ closes a connection after 5 idle seconds, and drops a request sent just then.
                limits=httpx.Limits(keepalive_expiry=2),
                verify=_tls_context(settings),
                proxy=settings.proxy or None,
            )
            # By thread: a shared pool can take a connection for idle and close it under another thread.
            self._clients = defaultdict(new_client, {threading.get_ident(): new_client()})
        except (OSError, ValueError, ImportError, httpx.InvalidURL) as error:
            raise Refusal(
                f"Cannot use the broker's endpoint, proxy or certificate files ({type(error).__name__}). "
                "Check the RABBITMQ_* variables and rabbitmq:* keys."
            ) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for client in list(self._clients.values()):
            client.close()

    def call(
        self,
        method: str,
        *path: str,
        allow: tuple[int, ...] = (),
        accept: tuple[int, ...] = (),
        **options: Any,
    ) -> Any:
        """Send one request and return the reply's JSON.

        None where it has no body, or its status is in `allow`. A status in `accept` counts as a success.
        """
        url = "/".join(quote(part, safe="") for part in path)
        request = f"{method} /api/{url}"
        try:
            reply = self._clients[threading.get_ident()].request(method, url, **options)
        except (httpx.HTTPError, UnicodeError) as error:
            raise Refusal(f"Cannot reach the broker at {self.endpoint}: {_explain(error)}") from None
        if reply.status_code in allow or (reply.is_success and not reply.content):
            return None
        if reply.status_code in DENIED:
            raise Refusal(
                f"The broker refused {request} for the user {self.username!r}. Check its password, "
                f"its tags and its permissions in the vhost {self.vhost!r}."
            )
        try:
            body = reply.json()
        except ValueError:
            body = None
        if body is not None and (reply.is_success or reply.status_code in accept):
            if path[1:2] == (self.vhost,):
                self._refuse_other_vhosts(request, body)
            return body
        raise Refusal(
            f"{self.endpoint} answered {reply.status_code} to {request}: {self._reason(reply, body)}"
        )

    def first_call(self, path: str, key: str, **options: Any) -> dict[str, Any]:
        """Ask for an object that must have this key, and so learn whether the endpoint is a broker at all."""
        reply = self.call("GET", path, allow=(404, 405), timeout=15, **options)
        if not isinstance(reply, dict) or key not in reply:
            raise Refusal(f"{self.endpoint} is not RabbitMQ's management API. {endpoint_form(self.endpoint)}")
        return reply

    def _refuse_other_vhosts(self, request: str, body: object) -> None:
        for row in body if isinstance(body, list) else [body]:
            if isinstance(row, dict) and row.get("vhost", self.vhost) != self.vhost:
                raise Refusal(
                    f"{self.endpoint} answered {request} with objects of the vhost {row['vhost']!r}, "
                    f"not {self.vhost!r}. {MANGLED_BY_PROXY}"
                )

    def _reason(self, reply: httpx.Response, body: object) -> str:
        if isinstance(body, dict) and "reason" in body:
            return printable(str(body["reason"]))
        if reply.is_server_error:
            return f"the broker, or a proxy before it, has failed. {_CHECK_ENDPOINT}"
        if reply.next_request:
            target = reply.next_request.url
            return f"it redirects to {target.scheme}://{target.netloc.decode()}. {_CHECK_ENDPOINT}"
        return f"is this RabbitMQ's management API? {endpoint_form(self.endpoint)}"


def endpoint_form(endpoint: str) -> str:
    """Say what an endpoint must look like, and give this one in that form if it only has too long an end."""
    form = (
        "The broker's endpoint must be its management API, like https://HOST:15671, "
        "with no login, and no /api, /#/ or slash at the end."
    )
    address = re.fullmatch(r"(https?://[^/#?\s]+[^#?\s]*?)(/api(/.*)?)?/*([#?].*)?", endpoint.strip())
    if address and address[1] != endpoint and "@" not in endpoint:  # with an @, it may hold a password
        return f"{form} Set RABBITMQ_ENDPOINT or rabbitmq:endpoint to {printable(address[1])}"
    return f"{form} Correct RABBITMQ_ENDPOINT or rabbitmq:endpoint."


def _explain(error: BaseException) -> str:
    """Say why a request got no reply, and what to do about it."""
    cause: BaseException | None = error
    while cause and not isinstance(cause, ssl.SSLError):
        cause = cause.__cause__ or cause.__context__
    if isinstance(cause, ssl.SSLCertVerificationError):
        if cause.verify_code in _WRONG_HOST_CODES:
            return "its certificate is for another host name. Use a name that it holds in RABBITMQ_ENDPOINT."
        return (
            f"its certificate is not trusted ({cause.verify_message}). "
            "Name its authority's PEM file in RABBITMQ_CACERT or rabbitmq:cacertFile."
        )
    reason = str(error).rstrip(".") or type(error).__name__
    if "CERTIFICATE_REQUIRED" in reason:
        return "it asks for a client certificate. Set RABBITMQ_CLIENTCERT and RABBITMQ_CLIENTKEY."
    if isinstance(error, httpx.RemoteProtocolError | httpx.ReadError) or isinstance(cause, ssl.SSLError):
        return f"{reason}. {_CHECK_ENDPOINT} The usual ports are 15672 for http and 15671 for https."
    return f"{reason}. {_CHECK_ENDPOINT}"


def _tls_context(settings: ManagementSettings) -> ssl.SSLContext:
    if settings.endpoint.startswith("http:") or settings.insecure:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    else:
        try:
            context = ssl.create_default_context(cafile=settings.cacert_file or None)
        except OSError as error:
            raise Refusal(
                f"Cannot read the authority's certificate: {error.strerror}. "
                "RABBITMQ_CACERT or rabbitmq:cacertFile must be the path of a PEM file."
            ) from None
        # From 3.13 Python refuses a private authority without a key usage, which the provider accepts.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    if settings.clientcert_file:
        context.load_cert_chain(settings.clientcert_file, settings.clientkey_file or None)
    return context


_DURABLE = {"durable": True, "auto_delete": False}


def body(value: Value) -> dict[str, object]:
    """Build the body of the request that creates an object."""
    match value:
        case Vhost():
            return {}
        case Exchange():
            return {"type": value.type, **_DURABLE, "internal": False, "arguments": dict(value.arguments)}
        case Queue():
            return {**_DURABLE, "arguments": dict(value.arguments)}
        case Binding():
            return {"routing_key": value.key, "arguments": dict(value.arguments)}
        case Login():
            return {"configure": NOTHING, "write": NOTHING, "read": value.read}
        case Policy():
            # Convert as the Pulumi provider does, so that both write the same policy.
            keys: dict[str, object] = {
                key: int(text) if re.fullmatch("-?[0-9]+", text) else text for key, text in value.definition
            }
            if keys.get("ha-mode") == "nodes":
                keys["ha-params"] = str(keys.get("ha-params", "")).split(",")
            return {
                "pattern": value.pattern,
                "priority": value.priority,
                "apply-to": value.apply_to,
                "definition": keys,
            }


def definition(value: Value) -> dict[str, object]:
    """Build an object's entry in the definitions of one vhost."""
    if isinstance(value, Binding):
        kind = "exchange" if value.to_exchange else "queue"
        ends = {"source": value.source, "destination": value.destination, "destination_type": kind}
        return {**ends, **body(value)}
    return {"name": value.name, **body(value)}


def any_binding(row: dict[str, Any]) -> Binding:
    """Read a row of a list of bindings."""
    ends = row["source"], row["destination"], row["routing_key"]
    arguments = pairs(row.get("arguments") or {})
    return Binding(*ends, to_exchange=row["destination_type"] != "queue", arguments=arguments)


def binding_of(row: dict[str, Any]) -> Binding | None:
    """Do the same, but give None for a kind that we never create."""
    if row["destination_type"] == "queue" and not row.get("arguments"):  # nearly all, so keep it quick
        return Binding(row["source"], row["destination"], row["routing_key"])
    binding = any_binding(row)
    return binding if keeps_dead_letters(binding) else None


def value_of(kind: type, row: dict[str, Any]) -> Value | None:
    """Read a row of a list of exchanges, queues or bindings. Gives None for one that we never create."""
    if kind is Binding:
        return binding_of(row)
    arguments = dict(row.get("arguments") or {})
    if not row.get("durable") or row.get("auto_delete"):
        return None
    if kind is Exchange:
        return Exchange(row["name"], row["type"])
    arguments.pop("x-queue-type", None)  # the broker adds the vhost's default by itself
    return Queue(row["name"], pairs(arguments))


def properties_key(key: str) -> str:
    """Spell a binding key as the last part of the binding's URL.

    The broker gives `~`, `+`, `null` and `undefined` meanings of their own there, so every byte is escaped.
    """
    return "".join(f"%{byte:02X}" for byte in key.encode()) or "~"
