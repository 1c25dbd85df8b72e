"""Reads a site's broker in process, directly or through a proxy, and gives it users and consumers."""

import threading
from contextlib import contextmanager
from dataclasses import replace

import pytest

from orgpipes.broker.survey import survey
from orgpipes.config.stack import parse
from orgpipes.errors import Refusal
from tests.broker.proxy import Proxy


def settings_of(env, vhost, **changes):
    return replace(parse("orgpipes", {"orgpipes:vhost": vhost}, env).management, **changes)


def proxy_for(site, *rules):
    return Proxy(site.env["RABBITMQ_ENDPOINT"], *rules)


def read(site, *rules, **changes):
    settings = replace(settings_of(site.env, site.vhost), **changes)
    if not rules:
        return survey(settings)
    with proxy_for(site, *rules) as proxy:
        return survey(replace(settings, endpoint=proxy.endpoint))


def refusal(function, *args, **options):
    with pytest.raises(Refusal) as caught:
        function(*args, **options)
    return str(caught.value)


def add_user(site, name, tags, **rights):
    """Add a user who may do anything in the site's vhost but for these `rights`. Return its settings."""
    username = f"{site.vhost}-{name}"
    rights = {"configure": ".*", "write": ".*", "read": ".*"} | rights
    site.api.put(f"users/{username}", json={"password": "p", "tags": tags}).raise_for_status()
    site.api.put(f"permissions/{site.vhost}/{username}", json=rights).raise_for_status()
    return {"username": username, "password": "p"}


@contextmanager
def consuming(site, queues, handle, prefetch=0):
    """Run live consumers. They ack a message if `handle(body)` is true, and reject it if not."""
    channel, done = site.channel(), threading.Event()

    def receive(_, method, __, body):
        if handle(body):
            channel.basic_ack(method.delivery_tag)
        else:
            channel.basic_reject(method.delivery_tag, requeue=False)

    def consume():
        while not done.is_set():
            channel.connection.process_data_events(0.05)
        channel.close()

    channel.basic_qos(prefetch_count=prefetch)
    for queue in queues:
        channel.basic_consume(queue, receive)
    thread = threading.Thread(target=consume)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
