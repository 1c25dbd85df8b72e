"""Seeing one message among many, and acting on that one."""

import json
import re


def action(id, **more):
    fields = {"actionId": id, "campaign": {"name": "no_to_gmo"}, "contact": {"email": "ada@example.org"}}
    return json.dumps(fields | more)


def test_one_message_among_200_is_found_parked_released_and_saved_under_one_id(site, broker):
    bodies = [action(n) for n in range(1, 201)]
    broker.org(5)
    broker.plant("cus.5.deliver", *bodies)

    shown = broker.retries("show")["messages"]
    assert [(m["action_id"], m["campaign"]) for m in shown] == [(n, "no_to_gmo") for n in range(1, 11)]
    (id,) = (message["id"] for message in broker.retries("show", "--action", 137)["messages"])

    assert broker.retries("park", "--id", id, "--apply")["moved"] == 1
    assert broker.retries("show", "--parked", "--body")["messages"][0]["body"] == action(137)
    broker.retries("release", "--parked", "--id", id.upper(), "--apply")
    broker.reject("cus.5.deliver")
    assert broker.retries("save", "one", "--id", id)["moved"] == 1
    assert not (site.dir / "one").exists()
    done = broker.orgpipes("retries", "save", "one", "--id", id, "--apply")

    saved = json.loads((site.dir / "one").read_text())
    assert (saved["id"], saved["body"]) == (id, action(137))
    assert broker.audit(done.stderr) == [("save", 5, "org.5.fail", 1)]
    assert "ada@" not in done.stdout + done.stderr
    assert broker.drain("org.5.fail", 199) == bodies[:136] + bodies[137:]


def test_a_body_is_shown_only_when_asked_for_and_nothing_acts_on_the_terminal(broker):
    broker.org(1)
    broker.publish("org.1.fail", "cus.1.deliver", action(7, campaign={"name": "a\x1b[2J\nb"}))
    broker.publish("org.1.fail", "cus.1.deliver", b"\x1b]0;ada\x07\xff", headers={"\x1b[1m": "\u202e"})

    plain = broker.orgpipes("retries", "show").stdout
    with_bodies = broker.orgpipes("retries", "show", "--body").stdout

    assert re.sub(r"(?m)^[0-9a-f]{12}", "ID", plain).splitlines() == [
        r"ID  action 7, campaign a\x1b[2J\nb, 95 bytes",
        "  in org.1.fail, from cus.1.deliver, retries 0, age unknown",
        "",
        "ID  no action id, no campaign, 9 bytes",
        "  in org.1.fail, from cus.1.deliver, retries 0, age unknown",
        r'  \x1b[1m: "\u202e"',
        "",
        "2 messages.",
    ]
    assert "ada" not in json.dumps([m | {"id": ""} for m in broker.retries("show")["messages"]])
    assert "ada@example.org" in with_bodies
    assert r"  body: \x1b]0;ada\x07\xff" in with_bodies.splitlines()


def test_a_campaign_is_selected_by_its_whole_name_and_the_deepest_queue_is_shown_first(broker):
    broker.org(1)
    broker.org(2)
    broker.plant("cus.1.deliver", action(1))
    broker.plant("cus.2.deliver", action(2, campaign={"name": "no_to_gmo_2"}), action(3), "not JSON")

    assert [m["action_id"] for m in broker.retries("show", "--campaign", "no_to_gmo")["messages"]] == [3, 1]
    assert broker.retries("park", "--campaign", "no_to_gmo", "--apply")["moved"] == 2
    broker.retries("release", "--parked", "--org", 2, "--campaign", "no_to_gmo", "--apply")
    assert broker.drain("cus.2.deliver", 1) == [action(3)]


def test_showing_a_few_keeps_a_quorum_queues_order(quorum):
    quorum.org(1)
    quorum.plant("cus.1.deliver", *"abcdef")

    assert len(quorum.retries("show", "--limit", 2)["messages"]) == 2
    assert quorum.drain("org.1.fail", 6) == list("abcdef")


def test_a_selector_that_can_match_nothing_is_an_error(site, broker):
    site.add_org(5, "Delta-Watch")
    broker.org(5, "cus.N.deliver", "wrk.N.sqs")
    broker.org(6)
    broker.plant("cus.5.deliver", "a")
    broker.plant("cus.5.deleted", "b")
    mistakes = {
        "release --queue cus.5.delivr": "no message. The nearest is cus.5.deliver.",
        "release --org 5 --queue cus.6.deliver": "--queue cus.6.deliver matches no work queue",
        "show --queue org.5.fail": "--queue org.5.fail matches no work queue",
        "release --org 9": "has no queue org.9.fail",
        "release --org 9 --unrouted": "no queue and no such message of org 9",
        "list --org delta-wach": "named 'delta-wach'. The nearest is 'delta-watch'.",
        "park --id 0123456789ab --apply": "--id 0123456789ab matches no message",
        "park --id 137": "'137' is not a message's id",
        "show --action 137": "--action 137 matches no message",
        "park --campaign no_to --apply": "--campaign 'no_to' matches no message",
        "show --contact <ada@example.org>": "A --contact is neither an email address nor",
        "show --contact ada@example.org,bo@example.org": "Give one for each --contact",
        "park --older-than 7": "'7' is not an age",
        "park --older-than 7d --newer-than 1d": "No message is both older than 7d and newer than 1d",
        "park --apply": "Say what to park",
        "save file --apply": "Say what to save",
        "save file --everything --older-than 1d": "Say whose, with --org",
        "release --parked --unrouted": "Give --parked or --unrouted, not both",
    }

    for command, words in mistakes.items():
        assert words in broker.refusal("retries", *command.split())
    assert broker.retries("release", "--queue", "wrk.5.sqs")["moved"] == 0
    assert broker.retries("park", "--org", "delta-WATCH", "--queue", "cus.5.deleted")["moved"] == 1
    assert broker.drain("org.5.fail", 2) == ["a", "b"]
