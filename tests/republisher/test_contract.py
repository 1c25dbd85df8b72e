import json
import tracemalloc
from hashlib import sha256
from pathlib import Path

import pytest
from google.pubsub_v1 import types
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from republisher_job.contract.decision import Hold, Reject, Republish, Skip, decide, ledger_keys
from republisher_job.contract.message import PubSubMessage, refusal, with_reason
from republisher_job.run.pubsub import publish_requests
from republisher_job.settings import JobSettings
from tests.republisher.strict import broken_limit
from tests.republisher.world import results

CASES = json.loads(Path(__file__).with_name("cases.json").read_text())
seeded = settings(
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.too_slow],
)


def judge(data, attributes=None, **options):
    data = data.encode() if isinstance(data, str) else data
    return decide(PubSubMessage(data, attributes or {}), JobSettings(project="p", **options))


def bodies(decision):
    return [data.decode() for data, _ in decision.outputs()]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_case(case):
    decision = judge(case["data"], case["attributes"])
    assert type(decision) is {"republish": Republish, "skip": Skip, "reject": Reject}[case["outcome"]]
    if case["outcome"] == "republish":
        assert list(decision.outputs()) == [(o.encode(), case["output_attributes"]) for o in case["outputs"]]


NO_ID = "contact 1 has no contactId that is a whole number or a string; keys found: contactId"
BAD_FAILURE = "failure 1 is neither an id nor an object with contactId"


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"", "not JSON: input data was truncated"),
        (b"[]", "the message is not an object"),
        (b'{"a":"\xff"}', "not UTF-8 text (byte 6); save it as UTF-8"),
        (b'{"a":NaN}', "not JSON: invalid character (byte 5)"),
        (b"[" * 1_000_000, "nested deeper than 100 levels"),
        (b'{"originalRequest":null}', "no originalRequest; keys found: originalRequest"),
        (b'{"originalRequest":{"data":{}}}', "originalRequest.data is not a list; keys found: data"),
        (b'{"originalRequest":{"data":[null]}}', "a contact is not an object"),
        (b'{"originalRequest":{"data":[]},"data":[1]}', "data is not an object"),
        (b'{"originalRequest":{"data":[]},"data":{"failures":[1],"failures":[]}}', "data repeats a key"),
        (b'{"originalRequest":{"data":[{"contactId":1,"contactId":2}]}}', "a contact repeats a key"),
        (
            b'{"originalRequest":{"data":[{"contactId":1,"contact_id":2}]}}',
            "one object spells contactId in two ways",
        ),
        *[(results([bad]), NO_ID) for bad in (True, 1.5, 1.0, None, "", [1])],
        *[(results([1], [bad]), BAD_FAILURE) for bad in (True, 1.0, None)],
        (results([1], [{"id": 1}]), f"{BAD_FAILURE}; keys found: id"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_malformed_input_is_rejected_with_its_reason(data, reason):
    assert judge(data).reason == reason


def test_nesting_is_allowed_up_to_the_limit_and_brackets_in_strings_do_not_count():
    def nested(levels):
        return '{"originalRequest":{"s":"\\\\","t":"\\"%s","data":[{"contactId":1}],"x":%s}}' % (  # noqa: UP031
            "[" * 200,
            "[" * levels + "]" * levels,
        )

    assert isinstance(judge(nested(98)), Republish)
    assert judge(nested(99)).reason == "nested deeper than 100 levels"


def test_a_contact_overrides_a_shared_field_and_only_for_itself():
    data = '{"originalRequest":{"lang":"en","data":[{"contactId":1},{"contactId":2,"lang":"fr"}],"n":1e3}}'
    assert bodies(judge(data)) == [
        '{"lang":"en","n":1e3,"contactId":1}',
        '{"lang":"fr","n":1e3,"contactId":2}',
    ]


def test_an_escaped_id_is_the_same_contact_and_a_padded_one_is_not():
    data = (
        '{"originalRequest":{"data":[{"contactId":"\\u0037"},{"contactId":"007"}]},"data":{"failures":[7]}}'
    )
    assert bodies(judge(data)) == ['{"contactId":"007"}']


def with_two_contacts(**rest):
    return json.dumps({"originalRequest": {"data": [{"contactId": 11}, {"contactId": 12}]}, **rest})


FIRST, BOTH = ['{"contactId":11}'], ['{"contactId":11}', '{"contactId":12}']


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ({"data": {"failures": ["012"]}}, "1 of 1 failures match no contact"),
        ({"data": {"failures": [11, 99]}}, "1 of 2 failures match no contact"),
        ({"data": {"skipped": [12]}}, "(skipped)"),
        ({"data": {"outcomes": {"11": "ok", "12": "no"}}}, "(outcomes)"),
        ({"data": {"11": "ok", "12": "no"}}, "(2 not shown)"),
        ({"data": {"contactId": 12, "error": "full"}}, "(contactId)"),
        ({"data": {"failures": [], "errors": [{"contactId": 12}]}}, "(errors)"),
        ({"data": {"failures": None, "x": [12], "y": [11]}}, "(x, y)"),
        ({"data": None, "failures": [12]}, "(/failures)"),
        ({"data": {"failures": [11]}, "result": {"failures": [12]}}, "(/result.failures)"),
    ],
)
def test_an_input_that_might_let_a_failed_contact_through_is_held(rest, cause):
    message = with_two_contacts(**rest)
    decision = judge(message)
    assert (type(decision), cause in decision.reason) == (Hold, True)
    assert decision.reason.endswith("pass --send-anyway")
    assert bodies(judge(message, send_anyway=True))[-1] == '{"contactId":12}'
    assert type(judge(message, strict=True)) is Reject


@pytest.mark.parametrize(
    ("rest", "setting"),
    [
        ({"data": {"failed_contacts": [12]}}, "failed_contacts"),
        ({"data": {"sent": [], "errors": [{"contactId": "12", "why": "full"}]}}, "errors"),
        ({"data": {"result": {"bounced": [12]}}}, "result.bounced"),
        ({"data": {"failures": [], "skipped": [12]}}, "skipped"),
        ({"Failures": [12]}, "/Failures"),
        ({"result": {"failures": [12]}, "data": None}, "/result.failures"),
    ],
)
def test_the_flag_that_a_held_input_names_reads_its_failures(rest, setting):
    message = with_two_contacts(**rest)
    assert f"pass --failures-field={setting};" in judge(message).reason
    assert bodies(judge(message, failures_field=setting)) == FIRST


@pytest.mark.parametrize(
    "data", [None, {}, {"failed_contacts": []}, {"error": "timeout [2]", "tookMs": 12, "stats": {}}]
)
def test_an_input_with_only_plain_or_empty_values_is_sent(data):
    assert bodies(judge(with_two_contacts(data=data, success=False))) == BOTH


def test_naming_the_failures_or_a_failure_that_matches_confirms_the_other_lists():
    others = {"successes": [11], "stats": {"ms": 3}}
    assert bodies(judge(with_two_contacts(data=others), failures_field="failures")) == BOTH
    assert bodies(judge(with_two_contacts(data=others | {"failures": [12]}))) == FIRST


@pytest.mark.parametrize(
    ("data", "name"),
    [
        ({"failures": [12]}, "failed"),
        ({"failed_contacts": [12]}, "failed_contact"),
        ({"result": {"bounced": [12]}}, "bounced"),
        ({"failures": [99]}, "failures"),
    ],
)
def test_a_mistyped_failures_field_confirms_nothing(data, name):
    assert type(judge(with_two_contacts(data=data), failures_field=name)) is Hold


def test_a_reason_names_no_key_that_is_a_contacts_id():
    for data in {"ada": 1}, {"ada": [1]}, {"by": {"ada": [1]}}:
        message = json.dumps({"originalRequest": {"data": [{"contactId": "ada"}]}, "data": data})
        assert "ada" not in judge(message).reason


def keys_of(data, attributes=None, ordering_key=""):
    job = JobSettings(project="p", topic_name="out")
    return ledger_keys(decide(PubSubMessage(data, attributes or {}, ordering_key), job), job)


def test_only_what_is_passed_on_makes_one_request_another_input():
    first = keys_of(results([1]), {"customerId": "100", "mode": "tx"})
    assert first == keys_of(results([1]), {"mode": "tx", "customerId": "100", "googclient_x": "1"})
    others = [
        keys_of(results([1]), {"customerId": "200", "mode": "tx"}),
        keys_of(results([1]), {"customerId": "100", "mode": "tx"}, "k"),
    ]
    assert {keys.request for keys in others} == {first.request}
    assert len({keys.with_attributes for keys in [first, *others]}) == 3
    # (printf 'projects/p/topics/out\n{"data":[{"contactId":1}]}' | sha256sum | xxd -r -p;
    #  printf '[{"customerId":"100","mode":"tx"},""]') | sha256sum
    assert first.with_attributes == b"cf4cedacb407073eafc7f5bd9fe942dd"


@pytest.mark.parametrize(
    "value",
    [
        {f"k{number:06}": number for number in (*range(1, 90_000), 0)},
        [{"é": 1.5, "z": [], "a": "x" * (20_000 if number == 700 else 9)} for number in range(3000)],
        {"b": "x" * 20_000, "😀": {"y": 1, "x": None}, "\uffff": [[], "x" * 20_000], "a\n": 1},
    ],
    ids=["90,000 nearly sorted keys", "a long list", "long strings"],
)
def test_a_large_request_has_the_key_of_its_sorted_text(value):
    request = {"value": value, "data": [{"contactId": 1}]}
    text = json.dumps(request, sort_keys=True, ensure_ascii=False, separators=(",", ":"))
    expected = sha256(f"projects/p/topics/out\n{text}".encode()).hexdigest()[:32]
    assert keys_of(json.dumps({"originalRequest": request}).encode()).request == expected.encode()


def test_a_decision_keeps_no_object_for_each_contact():
    data = results(range(50_000), [7], campaign=1)
    tracemalloc.start()
    decision = judge(data)
    kept_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept_bytes < 3 * len(data)
    assert [json.loads(body)["contactId"] for body in bodies(decision)] == [*range(7), *range(8, 50_000)]
    assert list(decision.positions) == [*range(7), *range(8, 50_000)]


def test_the_ledger_keeps_two_contact_lists_of_one_request_apart():
    message = json.dumps({"originalRequest": {"cc": [{"contactId": 1}], "to": [{"contactId": 2}]}})
    keys = {
        ledger_keys(judge(message, contacts_field=name), JobSettings(project="p", contacts_field=name))
        for name in ("cc", "to")
    }
    assert len(keys) == 2


def test_each_schema_error_lists_the_keys_and_leads_to_the_next_setting():
    contacts = [{"contact": {"id": n, "mail": "ada@example.org"}, "templateId": 9} for n in (1, 2, 3)]
    failures = [{"contact": {"id": 2}}, {"contactId": 3}]
    request = {"tags": ["secret"], "recipients": contacts, "ada@example.org": 1}
    message = json.dumps({"data": {"failures": failures}, "request": request})
    options = {}
    assert (
        judge(message).reason == "no originalRequest; keys found: data, request; try --request-field=request"
    )
    options["request_field"] = "request"
    assert judge(message, **options).reason == (
        "request has no contact list named data; keys found: tags, recipients, 1 not shown;"
        " try --contacts-field=recipients"
    )
    options["contacts_field"] = "recipients"
    assert judge(message, **options).reason == (
        "contact 1 has no contactId that is a whole number or a string; keys found: contact, templateId;"
        " try --contact-id-field=contact.id"
    )
    (body,) = bodies(judge(message, contact_id_field="contact.id", **options))
    assert json.loads(body) == {"tags": ["secret"], "ada@example.org": 1} | contacts[0]


def test_an_id_key_that_has_a_dot_in_it_wins_over_the_path():
    contacts = [{"contact.id": 1, "contact": {"id": 2}}, {"contact.id": 2}]
    message = json.dumps({"originalRequest": {"data": contacts}, "data": {"failures": [2]}})
    assert bodies(judge(message, contact_id_field="contact.id")) == ['{"contact.id":1,"contact":{"id":2}}']


def test_the_id_and_failures_fields_can_be_renamed():
    data = '{"originalRequest":{"data":[{"UID":1},{"UID":2}]},"data":{"failed_ids":[{"uid":1}]}}'
    assert bodies(judge(data, contact_id_field="uid", failures_field="failedIds")) == ['{"UID":2}']


@pytest.mark.parametrize(
    ("template", "output"),
    [
        ('{"...": "$request", "data": ["$contact"]}', '{"c":1.50,"data":[{"contactId":1,"f":{"a":2}}]}'),
        ('{"id": "$contact.contact_id", "a": "$contact.f.a", "v": 2.0}', '{"id":1,"a":2,"v":2.0}'),
        ('{"...1": "$contact.f", "...2": "$request", "price": "$$5"}', '{"a":2,"c":1.50,"price":"$5"}'),
    ],
)
def test_a_template_reshapes_the_output(template, output):
    data = '{"originalRequest":{"c":1.50,"data":[{"contactId":1,"f":{"a":2}}]}}'
    assert bodies(judge(data, output_template=template)) == [output]


def test_a_field_that_only_the_last_contact_lacks_rejects_the_whole_input():
    data = '{"originalRequest":{"data":[{"contactId":1,"to":"a"},{"contactId":2}]}}'
    assert (
        judge(data, output_template='{"to":"$contact.to"}').reason == "the template's $contact.to is missing"
    )


def test_an_output_that_pub_sub_would_refuse_rejects_the_whole_input():
    data = json.dumps(
        {"originalRequest": {"data": [{"contactId": 1}, {"contactId": 2, "x": "x" * 5_000_000}]}}
    )
    assert judge(data, output_template='{"a":"$contact","b":"$contact"}').reason == (
        "Pub/Sub would refuse an output with more than 10,000,000 bytes"
    )
    full = {f"k{n}": "v" for n in range(100)}
    assert isinstance(judge(results([1]), full), Republish)
    assert judge(results([1]), full, dedup_attribute="key").reason == (
        "Pub/Sub would refuse an output with more than 100 attributes"
    )


def test_the_dedup_key_follows_the_request_and_the_contact_but_not_layout_or_failures():
    def keys(data):
        return [attributes["key"] for _, attributes in judge(data, dedup_attribute="key").outputs()]

    one, two = keys(results([1, 2], campaign=7))
    assert one != two
    assert keys('{"originalRequest": {"data": [{"contactId": 1}, {"contactId": 2}], "campaign": 7}}') == [
        one,
        two,
    ]
    assert keys(results([1, 2], [1], campaign=7)) == [two]
    assert not {one, two} & set(keys(results([1, 2], campaign=8)))


def test_the_topic_follows_the_attributes_within_the_allowed_list():
    routed = {"topic_name": "out.{mode}.{group}", "allowed_topics": ("out.tx.a",)}
    assert judge(results([1]), {"mode": "tx", "group": "a"}, **routed).topic == "out.tx.a"
    assert judge(results([1]), {"mode": "tx"}, **routed).reason == "no group attribute to choose the topic by"
    assert judge(results([1]), {"mode": "tx", "group": "b"}, **routed).reason == (
        "its attributes choose out.tx.b, which is not in REPUBLISHER_ALLOWED_TOPICS"
    )


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)
extras = st.dictionaries(st.sampled_from(["a", "b", "é", '"', "\u2028"]), values, max_size=3)


@seeded
@given(extras, st.lists(st.tuples(st.integers(), extras, st.booleans()), max_size=5), st.booleans())
def test_exactly_the_contacts_that_did_not_fail_come_out_whole_and_in_order(shared, people, pretty):
    contacts = [{"contactId": number} | more for number, more, _ in people]
    failed = [number for number, _, fails in people if fails]
    message = {"originalRequest": shared | {"data": contacts}, "data": {"failures": list(map(str, failed))}}
    decision = judge(json.dumps(message, indent=2 if pretty else None, ensure_ascii=pretty))
    outputs = [] if isinstance(decision, Skip) else list(map(json.loads, bodies(decision)))
    assert outputs == [shared | contact for contact in contacts if contact["contactId"] not in failed]
    assert decision.dropped == len(contacts) - len(outputs)


@seeded
@given(st.integers(0, 90), st.integers(0, 4), st.binary(max_size=3))
def test_a_damaged_input_gets_a_decision_whose_outputs_are_json(at, cut, noise):
    data = results([1, 2], [2], a="b")
    decision = judge(data[:at] + noise + data[at + cut :])
    if isinstance(decision, Republish):
        assert all("contactId".lower() in body.lower().replace("_", "") for body in bodies(decision))
        assert len([json.loads(body) for body in bodies(decision)]) == len(decision.positions)
    else:
        assert isinstance(decision, Skip) or decision.reason


@seeded
@given(
    st.lists(st.integers(0, 20_000), max_size=3), st.dictionaries(st.text(), st.text(), max_size=3), st.text()
)
def test_publish_requests_hold_the_outputs_that_they_claim(sizes, attributes, key):
    packed = list(publish_requests("t", key, [(b"x" * size, attributes) for size in sizes], most=2))
    messages = [{"data": b"x" * size, "attributes": attributes, "ordering_key": key} for size in sizes]
    requests = [types.PublishRequest.pb().FromString(request.body) for request in packed]
    sent = [message for request in requests for message in request.messages]
    assert sent == list(types.PublishRequest.pb()(messages=messages).messages)
    assert [(each.topic, len(each.messages)) for each in requests] == [("t", each.outputs) for each in packed]
    assert all(each.outputs <= 2 for each in packed)


def test_the_size_limit_is_exact_to_the_byte():
    def message(size):
        return {"data": b"x" * size, "attributes": {"é": "v" * 200, "empty": ""}, "ordering_key": "k"}

    overhead = types.PublishRequest.pb()(topic="t", messages=[message(9_000_000)]).ByteSize() - 9_000_000
    assert refusal(PubSubMessage(**message(10_000_000 - overhead)), "t") is None
    assert refusal(PubSubMessage(**message(10_000_001 - overhead)), "t") == "more than 10,000,000 bytes"


@pytest.mark.parametrize("size", [0, 9_980_000, 9_989_000, 9_999_900])
def test_an_error_message_always_fits_and_keeps_its_bytes(size):
    attributes = {f"k{n}": "v" * 100 for n in range(99)} | {"mode": "tx"}
    noted = with_reason(PubSubMessage(b"x" * size, attributes), "é" * 900, "projects/p/topics/errors")
    (request,) = publish_requests("projects/p/topics/errors", "", [(noted.data, noted.attributes)])
    assert (
        broken_limit("Publish", types.PublishRequest.pb().FromString(request.body), len(request.body)) is None
    )
    assert len(noted.data) == size
    assert noted.attributes["republisher_error"].startswith("éééé")
    assert size == 9_999_900 or noted.attributes["mode"] == "tx"
