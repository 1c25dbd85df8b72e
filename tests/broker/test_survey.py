import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pika
import psutil
import pytest

from orgpipes.broker.history import with_history
from orgpipes.broker.management import Management
from orgpipes.broker.survey import survey
from orgpipes.config.stack import ManagementSettings
from orgpipes.errors import Refusal
from orgpipes.topology.values import Binding
from tests.broker.proxy import answering, decoding, editing, merging_slashes, omitting, todays_limits
from tests.broker.support import add_user, proxy_for, read, refusal, settings_of
from tests.support import proca
from tests.support.site import eventually

# The real statistics would take seconds to say so.
every_queue_holds_a_message = editing("/api/queues", lambda row: row.update(messages=1))


def declare_fail_queues(site, ids):
    channel = site.channel()
    for id in ids:
        channel.queue_declare(f"org.{id}.fail", durable=True, arguments={"x-queue-type": "classic"})


def test_verify_only_reads_and_its_calls_do_not_grow_with_the_orgs(site):
    channel, calls = site.channel(), []
    for orgs in (range(1, 2), range(2, 21)):
        for org in orgs:
            site.add_org(org, custom_action_deliver=True)
            proca.declare(channel, org, proca.DELIVER)
        with proxy_for(site, every_queue_holds_a_message) as proxy:
            done = site.orgpipes("verify", env={"RABBITMQ_ENDPOINT": proxy.endpoint}, check=False)
        assert done.returncode == 1
        calls.append([request.method for request in proxy.requests])
    assert calls == [["GET"] * 11] * 2


def test_many_full_fail_queues_fit_todays_filter_and_all_get_their_history(site):
    declare_fail_queues(site, range(10**11, 10**11 + 110))

    with proxy_for(site, todays_limits, every_queue_holds_a_message) as proxy:
        eventually(lambda: all(q.history for q in read(site, endpoint=proxy.endpoint).queues.values()))


def test_the_history_of_a_hundred_orgs_and_of_odd_names_takes_one_request(site):
    declare_fail_queues(site, range(1, 101))
    odd = ["no digit (+)", "a|b.7.*", "7", "zoë 2"]
    channel = site.channel()
    for name in odd:
        channel.queue_declare(name, durable=True)
    eventually(lambda: all(queue.messages == 0 for queue in read(site).queues.values()))
    live = read(site)
    chosen = {*odd, *(f"org.{id}.fail" for id in range(2, 101))}

    with (
        proxy_for(site) as proxy,
        Management(settings_of(site.env, site.vhost, endpoint=proxy.endpoint)) as api,
    ):
        live = with_history(api, live, chosen)

    assert {name for name, queue in live.queues.items() if queue.history} == chosen
    assert len(proxy.requests) == 1


def test_a_failure_to_read_history_stops_nothing_and_is_told(site):
    declare_fail_queues(site, [1])
    for status, body in ((400, {"reason": "no"}), (403, {}), (500, {}), (200, {}), (200, []), (200, None)):
        live = read(site, answering("lengths_age", status, json=body), every_queue_holds_a_message)
        assert live.queues["org.1.fail"].messages == 1
        assert live.statistics_off.startswith("Its samples could not be read. ")


def test_a_field_that_the_broker_omits_is_done_without_or_named(site):
    proca.declare(site.channel(), 1, proca.DELIVER)
    add_user(site, "client", "orgpipes")
    site.api.put(f"policies/{site.vhost}/p", json={"pattern": "x", "definition": {"max-length": 1}})
    site.api.put(f"vhost-limits/{site.vhost}/max-queues", json={"value": 10})
    replies, fields, needed = {}, set(), set()

    def remembering(request, forward):  # saves the broker some 600 requests
        if request.path not in replies:
            replies[request.path] = forward(request)
        return replies[request.path]

    with proxy_for(site, editing("/api/", fields.update), remembering) as proxy:
        read(site, endpoint=proxy.endpoint, has_logins=True)
        for field in sorted(fields - {"rabbitmq_version"}):
            proxy.rules = (omitting(field), remembering)
            try:
                live = read(site, endpoint=proxy.endpoint, has_logins=True)
                assert Binding("org.1.deliver", "cus.1.deliver", "#") in live.bindings
            except Refusal as error:
                assert f"lacks the field '{field}'" in str(error)
                needed.add(field)

    assert {"password_hash", "arguments", "priority", "status"} <= fields
    assert sorted(needed) == [
        *("configure", "definition", "destination", "destination_type", "name", "pattern", "read"),
        *("routing_key", "source", "tags", "type", "user", "write"),
    ]


def test_a_password_hash_that_cannot_be_checked_is_not_a_wrong_password(site):
    name = add_user(site, "client", "orgpipes")["username"]
    user = read(site, has_logins=True).users[name]
    assert (user.has_password("p"), user.has_password("other")) == (True, False)

    for rule in (
        omitting("password_hash"),
        omitting("hashing_algorithm"),
        editing("/api/users", lambda row: row.update(password_hash="***")),
        editing("/api/users", lambda row: row.update(hashing_algorithm="bcrypt")),
    ):
        live = read(site, rule, has_logins=True)
        assert live.users[name].has_password("p")
        assert live.unreadable == ("the password hashes of the client logins",)

    site.api.put(f"users/{name}", json={"password_hash": "", "tags": "orgpipes"}).raise_for_status()
    assert not read(site, has_logins=True).users[name].has_password("p")


def test_the_queue_limit_and_the_connections_of_client_logins_are_read(site):
    assert read(site).max_queues is None
    for value, limit in ((10, 10), (0, 0), (-1, None)):
        site.api.put(f"vhost-limits/{site.vhost}/max-queues", json={"value": value}).raise_for_status()
        assert read(site).max_queues == limit

    name = add_user(site, "client", "orgpipes")["username"]
    site.channel()  # not a client login's
    with pika.BlockingConnection(
        pika.URLParameters(f"amqp://{name}:p@127.0.0.1:{site.servers.rabbitmq.amqp_port}/{site.vhost}")
    ):
        eventually(lambda: read(site, has_logins=True).connections == {name: ("127.0.0.1",)})
    assert read(site, has_logins=True, **add_user(site, "deployer", "policymaker")).connections is None
    assert read(site, answering("/connections", 500), has_logins=True).connections is None


def test_a_survey_leaves_no_connection_or_thread_behind_even_when_it_fails(site):
    def in_use():
        """Each by itself, since what an earlier test left may end meanwhile."""
        connected = (each for each in psutil.Process().net_connections() if each.raddr)
        ports = {each.laddr.port for each in connected if each.raddr.port == site.servers.rabbitmq.api_port}
        return ports | set(threading.enumerate())

    gc.collect()
    gc.disable()  # as in the commands
    try:
        before = in_use()
        for _ in range(3):
            read(site, has_logins=True)
            refusal(read, site, password="wrong")
        assert in_use() - before == set()
    finally:
        gc.enable()


@pytest.mark.parametrize("name", ["/", "/SITE", "SITE/x"])
def test_a_proxy_that_mangles_the_vhost_stops_the_run_and_is_named(site, name):
    vhost = name.replace("SITE", site.vhost)
    if vhost != "/":
        site.servers.rabbitmq.create_vhost(vhost)
    try:
        assert read(site, todays_limits, vhost=vhost).queues == {}
        for rules in ((decoding,), (decoding, merging_slashes)):
            assert "The likely cause is a proxy that decodes %2F" in refusal(read, site, *rules, vhost=vhost)
    finally:
        if vhost != "/":
            site.api.delete(f"vhosts/{vhost.replace('/', '%2F')}")


def test_any_reply_about_another_vhost_stops_the_run(site):
    with (
        proxy_for(site, decoding, merging_slashes) as proxy,
        Management(settings_of(site.env, "/", endpoint=proxy.endpoint)) as api,
    ):
        assert "with objects of the vhost 'site_" in refusal(api.call, "GET", "exchanges", "/")


def test_an_endpoint_with_too_long_an_end_gets_the_right_form(site):
    endpoint = site.env["RABBITMQ_ENDPOINT"]
    for end in ("/api", "/api/", "/api/overview", "/#/queues", "#/queues/%2F/api", "/", "/?a=b", "\n"):
        assert refusal(read, site, endpoint=endpoint + end).endswith(f"rabbitmq:endpoint to {endpoint}")
    assert "like https://HOST:15671" in refusal(read, site, endpoint=f"{endpoint}/rabbit")


def test_what_answers_in_the_place_of_the_management_api_is_named(site):
    amqp_port = f"http://127.0.0.1:{site.servers.rabbitmq.amqp_port}"
    assert "The usual ports are 15672" in refusal(read, site, endpoint=amqp_port)
    assert "like https://HOST:15671" in refusal(read, site, answering("", 200, html="<p>Log in</p>"))
    assert "or a proxy before it, has failed" in refusal(read, site, answering("", 502, html="<p>Oh</p>"))
    moved = answering("", 301, headers={"Location": "https://127.0.0.1:1/api/overview?token=hunter2"})
    assert "it redirects to https://127.0.0.1:1. Check" in refusal(read, site, moved)
    assert "has an unknown shape" in refusal(read, site, answering("/api/bindings", 200, json=[1]))


@pytest.mark.parametrize(
    "endpoint",
    ["http://u:hunter2@127.0.0.1:1/api", "http://u:hunter2#x@127.0.0.1:1", "amqp://u:hunter2@127.0.0.1:1"],
)
def test_the_form_of_an_endpoint_is_given_without_its_password(endpoint):
    message = refusal(survey, ManagementSettings("proca", endpoint, "u", "p"))
    assert "like https://HOST:15671" in message and "hunter2" not in message


class ClientPort(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Length", "5")
        self.end_headers()
        self.wfile.write(b"%5d" % self.client_address[1])


@pytest.fixture
def port_teller():
    """A client of a server that answers every request with the port that it came from."""
    with ThreadingHTTPServer(("127.0.0.1", 0), ClientPort) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        settings = ManagementSettings("proca", f"http://127.0.0.1:{server.server_port}", "user", "password")
        with Management(settings) as api:
            yield api
        server.shutdown()


def test_no_two_threads_share_a_connection(port_teller):
    ask = partial(port_teller.call, "GET", "a")
    with ThreadPoolExecutor(1) as pool:
        ports = ask(), pool.submit(ask).result(), ask()

    assert ports[0] == ports[2] != ports[1]


@pytest.mark.slow
def test_a_connection_is_given_up_well_before_the_broker_closes_it_at_five_seconds(port_teller):
    first = port_teller.call("GET", "a")
    time.sleep(2.5)

    assert port_teller.call("GET", "a") != first
