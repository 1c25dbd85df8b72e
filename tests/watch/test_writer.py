import json

import pytest

from orgpipes.broker import writer
from orgpipes.errors import Refusal
from orgpipes.topology.values import Binding, Exchange, Login, Policy, Queue

DELAY = Policy("orgpipes-retry", r"^org\.[0-9]+\.fail$", 10, (("message-ttl", "30000"),))


def org(id):
    """An org with one work queue, with its route first, so that the writer has to find the order."""
    fail, retry, deliver, work = f"org.{id}.fail", f"org.{id}.retry", f"org.{id}.deliver", f"cus.{id}.deliver"
    return [
        Binding(deliver, work, "#"),
        Binding(retry, work, work),
        Binding(fail, fail, ""),
        Queue(fail, (("x-dead-letter-exchange", retry),)),
        Queue(work, (("x-dead-letter-exchange", fail), ("x-dead-letter-routing-key", work))),
        Exchange(deliver, "topic"),
        Exchange(fail, "fanout"),
        Exchange(retry, "direct"),
    ]


def fleet(orgs):
    return [DELAY, *(value for id in range(1, orgs + 1) for value in org(id))]


def spy(api, stop_after=None):
    """Note each request that changes something, and fail all requests once there are `stop_after`."""
    sent, call = [], api.call

    def noting(method, *path, **options):
        if stop_after is not None and len(sent) >= stop_after:
            raise Refusal("Cannot reach the broker.")
        reply = call(method, *path, **options)
        if method != "GET":
            sent.append(path[0])
        return reply

    api.call = noting
    return sent


@pytest.fixture(params=["calls", "import"])
def either_way(request, monkeypatch):
    if request.param == "import":
        monkeypatch.setattr(writer, "IMPORT_FROM", 1)


def test_the_delay_comes_before_any_binding_and_the_route_last():
    steps = writer.in_safe_order([*org(1), Login("proca-org-1", "^cus"), DELAY])
    assert [[value.name for value in step] for step in steps] == [
        ["org.1.deliver", "org.1.fail", "org.1.retry"],
        ["org.1.fail", "cus.1.deliver"],
        ["orgpipes-retry"],
        ["org.1.fail -> org.1.fail"],
        ["org.1.retry -> cus.1.deliver"],
        ["org.1.deliver -> cus.1.deliver"],
    ]


@pytest.mark.parametrize(
    ("tags", "requests"),
    [
        ("administrator", {"policies", "definitions"}),
        ("policymaker", {"policies", "exchanges", "queues", "bindings"}),
    ],
)
def test_a_large_build_is_imported_where_the_user_may(vhost, monkeypatch, tags, requests):
    monkeypatch.setattr(writer, "IMPORT_FROM", 2)
    monkeypatch.setattr(writer, "IMPORT_SIZE", 4)
    api = vhost.management(tags)
    sent = spy(api)

    assert writer.add(api, fleet(2)) == []
    assert set(sent) == requests
    assert vhost.bindings() == {
        ("org.1.fail", "org.1.fail", ""),
        ("org.1.retry", "cus.1.deliver", "cus.1.deliver"),
        ("org.1.deliver", "cus.1.deliver", "#"),
        ("org.2.fail", "org.2.fail", ""),
        ("org.2.retry", "cus.2.deliver", "cus.2.deliver"),
        ("org.2.deliver", "cus.2.deliver", "#"),
    }
    assert writer.add(vhost.management(), fleet(1)) == []


def test_an_import_that_is_cut_short_leaves_no_route_and_the_next_one_finishes(vhost, monkeypatch):
    monkeypatch.setattr(writer, "IMPORT_FROM", 1)
    api = vhost.management()
    spy(api, stop_after=4)
    with pytest.raises(Refusal, match="Cannot reach"):
        writer.add(api, fleet(2))
    assert vhost.bindings() == {("org.1.fail", "org.1.fail", ""), ("org.2.fail", "org.2.fail", "")}

    assert writer.add(vhost.management(), fleet(2)) == []
    assert vhost.routed_queues() == {"cus.1.deliver", "cus.2.deliver"}


def test_under_a_queue_limit_the_orgs_that_fit_are_whole(vhost, either_way):
    vhost.put("vhost-limits", "max-queues", value=5)
    refused = {each.value.name: each.reason for each in writer.add(vhost.management(), fleet(4))}

    assert vhost.routed_queues() == {"cus.1.deliver", "cus.2.deliver"}
    assert "queue limit" in refused["cus.3.deliver"]
    assert "needs the queue cus.3.deliver" in refused["org.3.deliver -> cus.3.deliver"]


def test_an_object_with_other_settings_is_left_alone_and_costs_only_its_own_org(vhost, either_way):
    vhost.put("queues", "org.1.fail", durable=True, arguments={"x-max-length": 1})
    vhost.put("exchanges", "org.2.retry", durable=True, type="fanout")
    refused = {each.value.name: each.reason for each in writer.add(vhost.management(), fleet(3))}

    assert vhost.routed_queues() == {"cus.3.deliver"}
    assert "inequivalent arg" in refused["org.1.fail"]
    assert "inequivalent arg" in refused["org.2.retry"]
    assert vhost.api.get(f"queues/{vhost.name}/org.1.fail").json()["arguments"]["x-max-length"] == 1


def test_a_queue_without_its_way_back_gets_no_route(vhost):
    api = vhost.management("policymaker")
    rights = {"configure": ".*", "write": ".*", "read": r"^(?!org\.1\.retry)"}
    vhost.put("permissions", api.username, **rights)
    refused = [each.value.name for each in writer.add(api, fleet(2))]

    assert refused == ["org.1.retry -> cus.1.deliver", "org.1.deliver -> cus.1.deliver"]
    assert vhost.routed_queues() == {"cus.2.deliver"}


def test_routes_wait_for_a_first_delay_but_not_for_a_changed_one(vhost):
    api = vhost.management("management")  # may not set policies
    assert len(writer.add(api, fleet(1))) == 2
    assert vhost.routed_queues() == set()

    vhost.put("policies", "orgpipes-retry", pattern=DELAY.pattern, definition={"message-ttl": 5000})
    assert [each.value for each in writer.add(api, fleet(1))] == [DELAY]
    assert vhost.routed_queues() == {"cus.1.deliver"}


def test_a_vhost_that_is_gone_stops_the_run_at_once(vhost):
    api = vhost.management()
    vhost.api.delete(f"vhosts/{vhost.name}")
    with pytest.raises(Refusal):
        writer.add(api, fleet(1))


ODD_KEYS = ["#", "*.no_to_gmo", "a~b", "~", "a b+c", "100%", "%23", "a/b?c", "..", "null", "zażółć.😀", ""]


def test_records_of_any_text_are_stored_and_removed_one_by_one(vhost, either_way):
    records = {*ODD_KEYS, json.dumps({"v": 1, "name": 'a "b" \\ ~\n' + "é" * 100}, ensure_ascii=False)}
    api = vhost.management()
    writer.add_records(api, records)
    while records:
        assert {key for _, _, key in vhost.bindings()} == records
        writer.remove_records(api, [records.pop()])
    assert vhost.bindings() == set()


def test_removing_takes_routes_with_any_key_and_never_a_retry_binding(vhost):
    api = vhost.management()
    routes = [Binding("org.1.deliver", "cus.1.deliver", key) for key in ODD_KEYS]
    assert writer.add(api, [*fleet(1), *routes]) == []
    writer.remove(api, [*routes, *org(1)[:3]])
    assert vhost.bindings() == {
        ("org.1.fail", "org.1.fail", ""),
        ("org.1.retry", "cus.1.deliver", "cus.1.deliver"),
    }
