"""Turns the AMQP URL and the broker's certificate files into pika's connection parameters."""

import re
import ssl
from typing import Any
from urllib.parse import parse_qs, urlsplit

import pika

from orgpipes.config.stack import AmqpSettings
from orgpipes.errors import Refusal

# Options of Proca's and its clients' libraries that only tune a connection, or ask for what we do anyway.
_OTHER_CLIENTS = re.compile(
    r"(frameMax|channelMax|connection_timeout)=\w*|auth_mechanism=(?i:(amq)?plain)|verify=verify_peer"
)


def parameters_for(settings: AmqpSettings) -> Any:
    if not settings.url:
        raise Refusal("No AMQP address is set. Set AMQP_URL, or run: pulumi config set --secret amqpUrl")
    parameters = _parse(settings.url)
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


def _parse(url: str) -> Any:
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
