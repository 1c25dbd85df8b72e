"""The broker's own backup, the migration of its records, and a broker that will not take them."""

import json
from dataclasses import replace
from itertools import count

import httpx
import pytest

from orgpipes.broker.management import Management
from orgpipes.broker.survey import survey
from orgpipes.broker.writer import migrate_records
from orgpipes.errors import Refusal
from orgpipes.plan import executor
from orgpipes.topology.values import Binding
from tests.broker.support import proxy_for
from tests.topology.support import build, findings, text

RECORDS = {
    "v1 org=1 owner=2 serial=1 password=3 login=1 inserted=2020 name=a b",
    "v1 org=7 owner=1 serial=1 password=1 login=1 inserted=2020 name=gone",
}
WRONG_OWNER = "v1 org=7 owner=1 serial=1 password=1 login=1 inserted=2026 name=newcomer"


def write_as_the_second_release(site, *lines):
    """It stops, as that release does, if the exchange is there and is not internal."""
    exchange = {"type": "direct", "durable": True, "internal": True}
    if site.api.put(f"exchanges/{site.vhost}/orgpipes.records", json=exchange).is_success:
        for line in lines:
            path = f"bindings/{site.vhost}/e/orgpipes.records/e/orgpipes.records"
            site.api.post(path, json={"routing_key": line}).raise_for_status()


def own_bindings(site):
    rows = site.api.get(f"bindings/{site.vhost}").json()
    return {(row["source"], row["destination"], row["routing_key"], str(row["arguments"])) for row in rows}


@pytest.mark.parametrize("older_watcher", [False, True])
def test_a_migration_cut_short_at_any_request_loses_no_record(site, older_watcher):
    settings = site.config().management
    for allowed in count():
        site.api.delete(f"exchanges/{site.vhost}/orgpipes.records")
        write_as_the_second_release(site, *RECORDS)
        writes = count()

        def cut(request, forward, writes=writes, allowed=allowed):
            is_cut = request.method != "GET" and next(writes) >= allowed
            return httpx.Response(503) if is_cut else forward(request)

        with proxy_for(site, cut) as proxy, Management(replace(settings, endpoint=proxy.endpoint)) as api:
            try:
                migrate_records(api)
                break
            except Refusal:
                pass
        if older_watcher and not any(
            row[0] == "orgpipes.records" and "org=7" in row[2] for row in own_bindings(site)
        ):
            write_as_the_second_release(site, WRONG_OWNER)
        assert survey(settings).records == RECORDS

        with Management(settings) as api:
            migrate_records(api)
        assert {(source, key) for source, _, key, _ in own_bindings(site)} == {
            ("orgpipes.records", line) for line in RECORDS
        }
        assert site.api.get(f"exchanges/{site.vhost}/orgpipes.records").json()["internal"] is False
    assert allowed == 8


def test_what_rabbitmqctl_exports_imports_whole(site, tmp_path):
    site.add_org(1, custom_action_deliver=True)
    write_as_the_second_release(site, "v1 org=7 owner=1 serial=1 password=1 login=1 inserted=2020 name=gone")
    build(site)
    assert findings(site) == {("backup-broken", "orgpipes.records")}
    with Management(site.config().management) as api:
        migrate_records(api)
    before = own_bindings(site)

    site.servers.rabbitmq.rabbitmqctl("export_definitions", str(tmp_path / "backup.json"))
    backup = json.loads((tmp_path / "backup.json").read_text())
    site.api.delete(f"vhosts/{site.vhost}").raise_for_status()
    site.servers.rabbitmq.create_vhost(site.vhost)
    kinds = ("policies", "exchanges", "queues", "bindings")
    ours = {kind: [row for row in backup[kind] if row["vhost"] == site.vhost] for kind in kinds}
    site.api.post("definitions", json=ours).raise_for_status()

    assert own_bindings(site) == before
    assert sum(key.startswith(("v1 org=", "v1 stack ")) for _, _, key, _ in before) == 3
    assert findings(site) == set()


def test_at_a_limit_on_exchanges_the_routes_are_deployed_and_removed_without_ours(site):
    def limit(request, forward):
        is_ours = "/orgpipes." in request.path or request.path.endswith(".dead")
        if request.method == "PUT" and request.path.startswith("/api/exchanges/") and is_ours:
            return httpx.Response(400, json={"reason": "exchange limit of 6 is reached"})
        return forward(request)

    site.add_org(1, custom_action_deliver=True)
    with proxy_for(site, limit) as proxy:
        env = {"RABBITMQ_ENDPOINT": proxy.endpoint}
        first = text(site.orgpipes("deploy", env=env))
        site.set_org(1, custom_action_deliver=False, push="sqs")
        site.up(env=env)

    assert "[records-refused] orgpipes.records could not be written" in first
    assert "[safeguard-missing] exchange org.1.dead was not created" in first
    assert site.routes() == {("org.1.deliver", "wrk.1.sqs")}


def test_a_route_that_cannot_be_put_back_fails_the_run_with_the_brokers_reason(site):
    site.add_org(1)
    build(site)

    def flag_on_and_no_binding(request, forward):
        if request.method == "DELETE":
            site.set_org(1, custom_action_deliver=True)
        return (
            httpx.Response(400, json={"reason": "not today"})
            if request.method == "POST"
            else forward(request)
        )

    with (
        proxy_for(site, flag_on_and_no_binding) as proxy,
        pytest.raises(Refusal, match=r"is wanted again.*not today"),
    ):
        executor.remove(
            site.config({"RABBITMQ_ENDPOINT": proxy.endpoint}),
            [Binding("org.1.deliver", "cus.1.deliver", "#")],
        )
