"""`status` and `verify --org` on a real broker, as a user who has only the monitoring tag."""

import json
import time

from tests.support.site import eventually
from tests.topology.support import build, counted, monitor, publish, take


def test_the_fleet_and_one_org_on_a_broker_with_hand_made_queues(site):
    site.add_org(1, "calm", custom_action_deliver=True)
    site.add_org(2, "Clean-Rivers", custom_action_deliver=True, custom_event_deliver=True)
    site.add_org(3, "leaving", custom_action_deliver=True)
    build(site)
    site.sql("DELETE FROM orgs WHERE id = 3")
    channel = site.channel()
    channel.queue_unbind("cus.2.deliver", "org.2.event", "#")
    channel.exchange_declare("crm", "fanout", durable=True)
    channel.exchange_bind("crm", "org.2.deliver", "petition.*")
    channel.exchange_bind("org.2.deliver", "crm", "round")
    for queue, exchange, arguments in (
        ("crm (copy)", "crm", None),
        ("audit", "org.2.deliver", {"team": "data"}),
        ("not theirs", "org.1.event", None),
    ):
        channel.queue_declare(queue, durable=True)
        channel.queue_bind(queue, exchange, "#", arguments)
    publish(channel, "org.2.deliver", *["signature"] * 11)
    publish(channel, "org.3.deliver", "signature")
    publish(channel, "", "parked", key="org.2.dead")
    channel.basic_ack(take(channel, "cus.2.deliver")[0])
    for queue, messages in (("cus.2.deliver", 10), ("org.2.dead", 1), ("cus.3.deliver", 1)):
        counted(site, queue, messages)
    login = monitor(site) | {"AMQP_URL": None}

    def run(*args):
        return site.orgpipes(*args, env=login, check=False)

    def in_full():
        time.sleep(1)  # the broker takes a sample only every five seconds
        (org,) = json.loads(run("status", "--org", "clean-rivers", "--format", "json").stdout)["orgs"]
        queues = {queue.pop("name"): queue for queue in org["queues"]}
        assert queues["cus.2.deliver"] == {
            "messages": 10,
            "consumers": 0,
            "trend": 10,
            "perMinute": {"published": 2.2, "delivered": 0.2, "acked": 0.2, "rejected": 0},
        }
        assert [(name, queues[name]["trend"]) for name in list(queues)[:2]] == [
            ("audit", 11),
            ("crm (copy)", 11),
        ]
        assert org["publishedPerMinute"] == {
            "confirm.supporter": 0,
            "confirm.action": 0,
            "deliver": 2.2,
            "event": 0,
        }
        assert "not theirs" not in queues
        return org

    assert eventually(in_full)["flags"]["custom_event_deliver"] is True
    assert run("status", "--org", "2").stdout.splitlines()[:12] == [
        "org 2 (Clean-Rivers): 10 queued, 0 retrying, 1 parked",
        "Flags: action_schema_version=2, custom_action_deliver, custom_event_deliver",
        "Published/min: confirm.supporter 0.0, confirm.action 0.0, deliver 2.2, event 0.0",
        "",
        "From           To                      Key          Why",
        "org.2.deliver  cus.2.deliver           #            custom_action_deliver",
        "org.2.event    cus.2.deliver           #            NOT BOUND: custom_event_deliver",
        "org.2.event    system.deliver          system.*     systemDeliver",
        "org.2.deliver  audit                   # team=data  hand-made",
        "org.2.deliver  exchange crm            petition.*   hand-made",
        "crm            crm (copy)              #            hand-made",
        "crm            exchange org.2.deliver  round        hand-made",
    ]

    fleet = run("status", "--format", "json")
    keys = "id", "name", "queued", "consumers", "retrying", "parked", "trend"
    assert fleet.returncode == 1
    assert [[org[key] for key in keys] for org in json.loads(fleet.stdout)["orgs"]] == [
        [2, "Clean-Rivers", 10, 0, 0, 1, 10],
        [3, None, 1, 0, 0, 0, 1],
        [1, "calm", 0, 0, 0, 0, None],
    ]
    assert run("status", "--org", "calm").returncode == 0
    assert run("status", "--org", "3").stdout.startswith("org 3 (not in the database): 1 queued")
    assert channel.basic_get("cus.3.deliver")[0].redelivered is False

    site.api.delete(f"policies/{site.vhost}/orgpipes-unrouted").raise_for_status()
    verified = json.loads(run("verify", "--org", "calm", "--org", "3", "--format", "json").stdout)
    assert (verified["orgs"], {finding["org"] for finding in verified["findings"]}) == (2, {None, 3})
    for args, message in (
        (("verify", "--org", "4"), "Neither the database nor the broker has an org 4."),
        (("status", "--org", "clean-river"), "The nearest is 'clean-rivers'."),
    ):
        refused = run(*args)
        assert (refused.returncode, refused.stdout, message in refused.stderr) == (2, "", True)
