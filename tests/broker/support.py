"""Reads a site's broker in process, directly or through a proxy."""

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


def add_user(site, name, tags):
    """Add a user who may do anything in the site's vhost, and return its settings."""
    username = f"{site.vhost}-{name}"
    everything = {"configure": ".*", "write": ".*", "read": ".*"}
    site.api.put(f"users/{username}", json={"password": "p", "tags": tags}).raise_for_status()
    site.api.put(f"permissions/{site.vhost}/{username}", json=everything).raise_for_status()
    return {"username": username, "password": "p"}
