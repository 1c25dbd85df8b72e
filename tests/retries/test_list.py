import json
import re


def test_list_counts_each_org_at_once_and_needs_no_database(site, broker):
    for org in (1, 2, 11):
        broker.org(org)
    broker.mail_to_targets(1)
    broker.publish("org.1.mtt.fail", "wrk.1.mtt", "mail")
    broker.fail("cus.11.deliver", "b", "c")

    done = site.orgpipes("retries", "list", env={"DATABASE_URL": None})

    assert done.stdout.splitlines() == [
        "org  retrying  parked",
        "11          2       0",
        "1           1       0",
        "",
        "3 retrying and 0 parked, in 2 of 3 orgs.",
    ]
    assert done.stderr.startswith("Only the broker's records name the orgs.")
    site.add_org(1, "delta-watch")
    assert broker.orgpipes("retries", "list").stdout.splitlines()[:3] == [
        "org  name         retrying  parked",
        "11                       2       0",
        "1    delta-watch         1       0",
    ]
    counts = {"waiting": 1, "retrying": 1, "parked": 0, "unrouted": 0, "dead_letters": {}}
    assert broker.retries("list")["orgs"][0] == {"org": 1, "name": "delta-watch", **counts}


def test_detail_counts_by_origin_and_retries_and_keeps_the_order(broker):
    broker.org(1, "cus.N.deliver", "wrk.N.sqs")
    broker.plant("wrk.1.sqs", "secret-1", retries=55_613, days=900)
    broker.fail("cus.1.deliver", "secret-2", "secret-3")
    broker.plant("wrk.1.sqs", "secret-4", retries=12_000, days=2)
    broker.channel.basic_publish("org.1.fail", "\x1b[2Jgone", "secret-5")

    done = broker.orgpipes("retries", "list", "--org", 1, "--detail")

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


def test_a_quorum_queue_that_is_slow_to_answer_is_not_counted_as_empty(quorum):
    quorum.org(1)
    quorum.plant("cus.1.deliver", "a", "b")
    quorum.stall("org.1.fail", 5)

    assert quorum.retries("list")["orgs"][0]["retrying"] == 2


def test_detail_counts_by_campaign(broker):
    broker.org(1)
    lunch, gmo = (json.dumps({"campaign": {"name": name}}) for name in ("lunch", "no_to_gmo"))
    broker.plant("cus.1.deliver", lunch, gmo, "not JSON", gmo)

    assert broker.orgpipes("retries", "list", "--detail").stdout.splitlines()[3:7] == [
        "in          campaign   messages",
        "org.1.fail  no_to_gmo         2",
        "org.1.fail  lunch             1",
        "org.1.fail  (none)            1",
    ]
    groups = broker.retries("list", "--detail")["groups"]
    assert {group["campaign"]: group["messages"] for group in groups} == {None: 1, "lunch": 1, "no_to_gmo": 2}


def test_a_withheld_delay_is_named_beside_the_orgs_messages(broker):
    broker.policy(r"^org\.2\.fail$", {"message-ttl": 600_000}, name="orgpipes-retry")
    for org in (1, 2):
        broker.org(org)
        broker.plant(f"cus.{org}.deliver", "a")

    (note,) = broker.retries("show")["notes"]

    assert note.startswith("org.1.fail has no retry delay")


def test_no_report_reads_a_queue_with_a_delivery_limit_and_a_move_parks_what_is_near_it(site, quorum):
    quorum.policy(r"^org\.1\.fail$", {"delivery-limit": 2})
    quorum.org(1)
    quorum.plant("cus.1.nowhere", "a", "b", "c")
    search = ("save", "file", "--everything", "--contact", "ada@example.org")

    for report in (("list", "--detail"), ("show",), ("release",), ("park", "--org", 1), search):
        (unread,) = quorum.retries(*report, code=1)["unread"]
        assert unread.startswith("org.1.fail has a delivery limit, against which each read counts.")
    first, second = (quorum.orgpipes("retries", *search, "--apply").stderr for _ in range(2))

    assert quorum.audit(first) == []
    assert second.endswith("org.1.fail: moved 3 to org.1.parked, as its delivery limit was near.\n")
    assert quorum.audit(second) == [("park", 1, "org.1.fail", 3)]
    assert quorum.drain("org.1.parked", 3) == ["a", "b", "c"]


def test_the_default_delivery_limit_of_rabbitmq_4_is_respected(site, quorum):
    quorum.lift_delivery_limit("^nothing$")
    quorum.org(1)
    quorum.plant("cus.1.nowhere", "a")
    for _ in range(20):
        with quorum.channel.connection.channel() as channel:
            quorum.expect("org.1.fail", 1)
            channel.basic_get("org.1.fail")
    quorum.expect("org.1.fail", 1)
    unlimited = site.api.get("overview").json()["rabbitmq_version"].startswith("3.")

    quorum.retries("list", "--detail", code=0 if unlimited else 1)
    quorum.expect("org.1.fail", 1)
    quorum.retries("release", "--apply", code=1)

    assert quorum.drain("org.1.fail" if unlimited else "org.1.parked", 1) == ["a"]


def test_failures_in_the_work_queue_are_not_taken_for_reads(quorum):
    quorum.lift_delivery_limit("^nothing$")
    quorum.org(1)
    quorum.put("cus.1.deliver", "a")
    quorum.policy(r"^org\.1\.fail$", {"message-ttl": 1})
    for _ in range(17):
        quorum.channel.basic_reject(quorum.get("cus.1.deliver")[0].delivery_tag, requeue=False)
    quorum.expect("cus.1.deliver", 1)
    quorum.delay(1, 600_000)
    quorum.reject("cus.1.deliver")

    assert quorum.retries("park", "--retried-more-than", 18, "--apply")["moved"] == 0
    assert quorum.drain("org.1.fail", 1) == ["a"]


def test_a_queue_that_another_client_reads_is_passed_over(broker):
    broker.org(1)
    broker.plant("cus.1.deliver", "a", "b")
    broker.channel.basic_qos(prefetch_count=1)
    broker.channel.basic_consume("org.1.fail", lambda *_: None)

    with broker.impatient():
        assert "org.1.fail has a consumer" in broker.retries("list", "--detail", code=1)["unread"][0]


def test_a_connection_that_is_refused_says_why_and_hides_the_password(site, broker):
    def refusal(url):
        text = broker.refusal("retries", "list", env={"AMQP_URL": url})
        assert not re.search(f"hunter2|{site.env['RABBITMQ_PASSWORD']}", text)
        return text

    url, outsider = site.env["AMQP_URL"], f"outsider-{site.vhost}"
    site.api.put(f"users/{outsider}", json={"password": "p", "tags": ""}).raise_for_status()

    assert "Set AMQP_URL" in refusal(None)
    assert "names the vhost 'elsewhere'" in refusal(url.rpartition("/")[0] + "/elsewhere")
    assert ": Login was refused" in refusal(re.sub(r":\w+@", ":hunter2@", url))
    assert f": access to vhost '{site.vhost}' refused for user '{outsider}'. Check" in refusal(
        re.sub(r"//.*@", f"//{outsider}:p@", url)
    )
    site.api.put(f"vhost-limits/{site.vhost}/max-connections", json={"value": 0}).raise_for_status()
    assert "connection limit" in refusal(url)
