from dataclasses import astuple

import pytest

from orgpipes.broker.amqp_parameters import parameters_for
from orgpipes.errors import Refusal
from orgpipes.retries.limits import has_route
from orgpipes.retries.payload import contacts_in, summarise
from orgpipes.retries.selection import seconds
from orgpipes.settings.stack import Settings
from orgpipes.topology.live import Live
from orgpipes.topology.values import Binding


def parameters(url, vhost="proca"):
    return parameters_for(Settings.model_validate({"amqpUrl": url, "vhost": vhost}).amqp)


@pytest.mark.parametrize(
    ("path", "vhost"),
    [("", "proca"), ("/", "proca"), ("/proca\n", "proca"), ("/%2F", "/"), ("/a%20b", "a b")],
)
def test_the_stacks_vhost_is_used(path, vhost):
    assert parameters(f"amqp://user:pw@127.0.0.1{path}", vhost).virtual_host == vhost


@pytest.mark.parametrize(
    "url",
    [
        *(f"amqp://user:{password}@127.0.0.1/proca" for password in ("12/hunter2", "hunter2#1", "1?hunter2")),
        "amqp://user:a@hunter2/b@127.0.0.1",
        "amqp://user:hunter2",
        "amqp://hunter2@127.0.0.1",
        "http://user:hunter2@127.0.0.1",
    ],
)
def test_a_malformed_url_is_not_quoted(url):
    with pytest.raises(Refusal, match="malformed") as refusal:
        parameters(url)
    assert "hunter2" not in str(refusal.value)


@pytest.mark.parametrize("query", ["frameMax=8192", "auth_mechanism=plain", "channelMax=0x10&heartbeat=5"])
def test_the_options_of_other_clients_are_accepted(query):
    assert parameters(f"amqp://user:pw@127.0.0.1/proca?{query}").credentials.password == "pw"


@pytest.mark.parametrize("option", ["colour=red", "auth_mechanism=external", "heartbeat=hunter2"])
def test_an_option_that_cannot_be_used_is_named_and_the_password_is_not_blamed(option):
    with pytest.raises(Refusal, match=f"invalid: {option.partition('=')[0]}\\. Remove") as refusal:
        parameters(f"amqp://user:hunter2@127.0.0.1/proca?frameMax=8192&{option}")
    assert "hunter2" not in str(refusal.value) and "password" not in str(refusal.value)


def test_ages():
    assert [seconds(text) for text in ("45s", "90m", "2h", "7d", " 7 d", "2w", "1y")] == [
        *(45, 5400, 7200, 604_800, 604_800, 1_209_600, 31_536_000)
    ]


@pytest.mark.parametrize("text", ["", "7", "-1d", "1.5h", "6M", "1d2h"])
def test_an_ambiguous_age_is_refused(text):
    with pytest.raises(Refusal, match="is not an age"):
        seconds(text)


@pytest.mark.parametrize(
    ("body", "summary"),
    [
        (b'{"actionId": 7, "campaign": {"name": "delta"}}', (7, "delta")),
        (b'{"eventType": "email_status", "action": {"id": 7}}', (7, None)),
        (b'{"actionId": true, "campaign": "delta"}', (None, None)),
        *((body, (None, None)) for body in (b"", b"[1]", b"\xff", b"[" * 100_000, b"9" * 100_000)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_the_action_and_campaign_are_found_where_there_are_any(body, summary):
    assert astuple(summarise(body)) == summary


@pytest.mark.parametrize(
    ("body", "contacts"),
    [
        ('{"contact": {"email": " Ada@Example.org", "contactRef": "aB-_"}}', {"ada@example.org", "aB-_"}),
        (r'{"contact": {"ref": "aB", "email": null, "payload": "{\"email\": \"a@b\"}"}}', {"aB", "a@b"}),
        ('{"supporter": {"contact": {"email": "a@b"}}}', {"a@b"}),
        ('{"confirm": {"email": "a@b", "creator": {"email": "c@d"}}}', {"a@b", "c@d"}),
        ('{"action": {"customFields": {"email": "a@b"}}, "contact": {"email": ["a@b"]}}', set()),
        ("a@b", set()),
    ],
)
def test_the_person_is_found_where_proca_names_one(body, contacts):
    assert contacts_in(body.encode()) == contacts


@pytest.mark.parametrize(
    ("binding_key", "routed"),
    [
        ("#", ["", "petition", "petition.gmo", "petition.gmo.eu", "petition.g+o"]),
        ("*.gmo", ["petition.gmo"]),
        ("petition.#", ["petition", "petition.gmo", "petition.gmo.eu", "petition.g+o"]),
        ("#.gmo.#", ["petition.gmo", "petition.gmo.eu"]),
        ("*.g+o", ["petition.g+o"]),
    ],
)
def test_topic_keys_match_as_in_rabbitmq(binding_key, routed):
    live = Live("4.2.5", bindings=frozenset({Binding("org.1.confirm.action", "cus.1.extra", binding_key)}))
    keys = ["", "petition", "petition.gmo", "petition.gmo.eu", "petition.g+o"]

    assert [key for key in keys if has_route(live, "org.1.confirm.action", key)] == routed
    assert not has_route(live, "org.2.confirm.action", "petition.gmo")
