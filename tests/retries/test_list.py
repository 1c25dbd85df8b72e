import re

import pytest


def test_list_counts_each_org_at_once_and_needs_no_database(site, broker):
    for org in (1, 2, 11):
        broker.org(org)
    broker.channel.queue_declare("org.1.mtt.fail", durable=True)
    broker.put("org.1.mtt.fail", "not ours")
    broker.fail("cus.1.deliver", "a", "b")
    broker.fail("cus.11.deliver", "c")

    done = site.orgpipes("retries", "list", env={"DATABASE_URL": None})

    assert done.stdout.splitlines() == [
        "org  waiting  parked",
        "1    2        0",
        "11   1        0",
        "",
        "3 waiting and 0 parked, in 2 of 3 orgs.",
    ]


def test_detail_counts_by_origin_and_retries_and_keeps_the_order(site, broker):
    broker.org(1, "cus.N.deliver", "wrk.N.sqs")
    broker.plant("wrk.1.sqs", "secret-1", retries=55_613, days=900)
    broker.fail("cus.1.deliver", "secret-2", "secret-3")
    broker.plant("wrk.1.sqs", "secret-4", retries=12_000, days=2)
    broker.channel.basic_publish("org.1.fail", "\x1b[2Jgone", "secret-5")

    done = site.orgpipes("retries", "list", "--org", 1, "--detail")

    rows = [re.split(" {2,}", line) for line in done.stdout.splitlines() if line.startswith("org.1.fail")]
    assert rows[0] == ["org.1.fail", r"\x1b[2Jgone", "0", "1", "unknown", "no queue to return to"]
    assert rows[1][:4] == ["org.1.fail", "cus.1.deliver", "1", "2"]
    assert rows[2:] == [["org.1.fail", "wrk.1.sqs", "12,000-55,613", "2", "900d"]]
    assert "secret" not in done.stdout + done.stderr
    assert broker.drain("org.1.fail", 5) == [f"secret-{n}" for n in range(1, 6)]


def test_a_deep_quorum_queue_keeps_its_order(quorum):
    """Deeper than the 2,000 at which it caps an unlimited prefetch."""
    bodies = [str(n) for n in range(2500)]
    quorum.org(1)
    quorum.plant("cus.1.deliver", *bodies)

    (group,) = quorum.retries("list", "--detail")["groups"]

    assert group["messages"] == 2500
    assert quorum.drain("org.1.fail", 2500) == bodies


def test_looking_parks_messages_rather_than_wear_them_out_of_a_quorum_queue(site, quorum):
    quorum.policy(r"^org\.1\.fail$", {"delivery-limit": 2})
    quorum.org(1)
    quorum.plant("cus.1.nowhere", "a", "b", "c")

    first, second = (site.orgpipes("retries", "list", "--detail").stderr for _ in range(2))

    assert (first, second) == ("", "org.1.fail: moved 3 to org.1.parked, as its delivery limit was near.\n")
    assert quorum.drain("org.1.parked", 3) == ["a", "b", "c"]


def test_the_default_delivery_limit_of_rabbitmq_4_is_respected(site, quorum):
    quorum.org(1)
    quorum.plant("cus.1.nowhere", "a")
    for _ in range(20):
        with quorum.channel.connection.channel() as channel:
            quorum.expect("org.1.fail", 1)
            channel.basic_get("org.1.fail")
    quorum.expect("org.1.fail", 1)

    site.orgpipes("retries", "list", "--detail", check=False)

    unlimited = site.api.get("overview").json()["rabbitmq_version"].startswith("3.")
    assert quorum.drain("org.1.fail" if unlimited else "org.1.parked", 1) == ["a"]


def test_failures_in_the_work_queue_are_not_taken_for_looks(site, quorum):
    quorum.org(1)
    quorum.put("cus.1.deliver", "a")
    quorum.policy(r"^org\.1\.fail$", {"message-ttl": 1})
    for _ in range(17):
        quorum.channel.basic_reject(quorum.get("cus.1.deliver")[0].delivery_tag, requeue=False)
    quorum.expect("cus.1.deliver", 1)
    quorum.delay(1, 600_000)
    quorum.reject("cus.1.deliver")

    assert quorum.retries("list", "--detail")["groups"][0]["retries"] == 18
    assert quorum.drain("org.1.fail", 1) == ["a"]


def test_a_queue_that_another_client_reads_is_passed_over(broker):
    broker.org(1)
    broker.plant("cus.1.deliver", "a", "b")
    broker.channel.basic_qos(prefetch_count=1)
    broker.channel.basic_consume("org.1.fail", lambda *_: None)

    assert "org.1.fail has a consumer" in broker.retries("list", "--detail", code=1)["unread"][0]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda url: None, "Set AMQP_URL"),
        (lambda url: url.rpartition("/")[0] + "/elsewhere", "names the vhost 'elsewhere'"),
        (lambda url: re.sub(r":\w+@", ":hunter2@", url), ": Login was refused"),
    ],
)
def test_a_wrong_amqp_url_is_refused_without_its_password(site, change, words):
    done = site.orgpipes("retries", "list", check=False, env={"AMQP_URL": change(site.env["AMQP_URL"])})

    assert (done.returncode, done.stdout) == (2, "")
    assert words in done.stderr
    assert not re.search(f"hunter2|Traceback|{site.env['RABBITMQ_PASSWORD']}", done.stderr)


def test_an_amqp_user_without_the_vhost_is_told_so(site):
    user = f"outsider-{site.vhost}"
    site.api.put(f"users/{user}", json={"password": "p", "tags": ""}).raise_for_status()
    url = re.sub(r"//.*@", f"//{user}:p@", site.env["AMQP_URL"])

    done = site.orgpipes("retries", "list", check=False, env={"AMQP_URL": url})

    assert f": access to vhost '{site.vhost}' refused for user '{user}'. Check" in done.stderr


def test_a_connection_limit_is_not_taken_for_a_bad_login(site):
    site.api.put(f"vhost-limits/{site.vhost}/max-connections", json={"value": 0}).raise_for_status()

    assert "connection limit" in site.orgpipes("retries", "list", check=False).stderr
