from dataclasses import astuple

import pytest

from orgpipes.broker.amqp import parameters_for
from orgpipes.broker.message import QueuedMessage, ReceivedProperties
from orgpipes.config.stack import Settings
from orgpipes.errors import Refusal
from orgpipes.messages.rules import has_route, is_near_delivery_limit, parking_queues
from orgpipes.messages.selection import is_about, parse_age, people_in, references_of, summarise
from orgpipes.topology.live import Live, LiveQueue
from orgpipes.topology.ownership import queues_by_org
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
    assert [parse_age(text) for text in ("45s", "90m", "2h", "7d", " 7 d", "2w", "1y")] == [
        *(45, 5400, 7200, 604_800, 604_800, 1_209_600, 31_536_000)
    ]


@pytest.mark.parametrize("text", ["", "7", "-1d", "1.5h", "6M", "1d2h"])
def test_an_ambiguous_age_is_refused(text):
    with pytest.raises(Refusal, match="is not an age"):
        parse_age(text)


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
    assert set().union(*people_in(body.encode())) == contacts


@pytest.mark.parametrize(
    ("body", "is_hers"),
    [
        (b'{"contact": {"email": "ADA@example.org", "firstNa', True),
        (b"to=ada%40example.org&from=x", True),
        (rb'{"text": "Write to\nada\u0040example.org."}', True),
        ("ada@example.org".encode("utf-16"), True),
        (b"\xff Ref-1 \xff", True),
        (b"not-ada@example.org x.ada@example.org ada@example.org.uk ref-1 Ref-12", False),
        (b'{"contact": {"email": "bo@example.org"}, "comment": "ada@example.org"}', False),
    ],
)
def test_a_body_that_names_nobody_where_proca_does_is_searched_as_text(body, is_hers):
    assert is_about(body, frozenset({"ada@example.org", "Ref-1"})) is is_hers


def test_only_the_persons_own_reference_is_followed():
    body = b'{"confirm": {"email": "a@b", "ref": "hers", "creator": {"email": "c@d", "ref": "his"}}}'
    assert references_of(body, frozenset({"a@b"})) == {"hers"}


@pytest.mark.parametrize(("version", "is_near"), [("4.2.5", False), ("4.3.0", True)])
def test_from_4_3_the_count_from_the_work_queue_is_held_against_a_message(version, is_near):
    properties = ReceivedProperties(headers={"x-delivery-count": 21})
    message = QueuedMessage("org.1.fail", "org.1.fail", "cus.1.deliver", properties, b"")
    assert is_near_delivery_limit(Live(version), message, 20) is is_near


def test_a_hand_made_queue_with_the_name_of_ours_is_not_taken_for_parked_messages():
    queues = {"org.7.dead": LiveQueue((("x-max-length", "9"),)), "org.8.dead": LiveQueue()}
    live = Live("4.2.5", queues=queues | {"org.7.parked": LiveQueue(), "org.8.parked": LiveQueue()})
    assert [parking_queues(live, org, queues_by_org(live)[org]) for org in (7, 8)] == [
        ["org.7.parked"],
        ["org.8.parked", "org.8.dead"],
    ]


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
