import base64
import json
from pathlib import Path

from tests.republisher.strict import Fault
from tests.republisher.world import INPUT, OUTPUT, results


def test_what_inspect_shows_is_what_submit_and_the_job_send(world, command):
    def pulled(number, **more):
        data = base64.urlsafe_b64encode(results([number, -1], [-1], price=1.5)).decode()
        return {"message": {"data": data, "attributes": {"topic": "t", "googclient_x": "1"}, **more}}

    Path("in.json").write_text(
        json.dumps([*map(pulled, range(1100)), pulled(1100, orderingKey="k"), pulled(0)])
    )
    environ = world.environ(dedup_attribute="key", max_outstanding_messages=200)
    shown = command("inspect", "in.json", "--attribute=mode=tx", environ=environ).out.splitlines()
    done = command("submit", "in.json", "--attribute=mode=tx", environ=environ)
    assert (done.code, done.out, "--repeats=discard" in done.err) == (1, "", True)
    done = command("submit", "in.json", "--attribute=mode=tx", "--repeats=discard", environ=environ)
    assert (done.code, done.out) == (0, f"Submitted 1,101 of 1,101 to {world.topic(INPUT)}.\n")
    assert command("--max-inputs=1101", environ=environ).code == 0

    sent = [
        {"data": json.loads(m.data), "attributes": dict(m.attributes)}
        | ({"orderingKey": m.ordering_key} if m.ordering_key else {})
        for m in world.take(OUTPUT)
    ]
    assert sorted(sent, key=lambda output: output["data"]["contactId"]) == list(map(json.loads, shown))
    assert len(shown) == 1101
    assert sorted(sent[0]["attributes"]) == ["key", "mode", "topic"]


def test_one_bad_record_stops_everything_unless_it_is_skipped(world, command):
    lines = b"\n".join([results([1]), b'{"cut', results([2])])
    done = command("submit", "-", stdin=lines, environ=world.environ())
    assert (done.code, world.take(INPUT)) == (1, [])
    assert "stdin:2: not JSON" in done.err
    assert "Nothing was sent" in done.err

    assert command("submit", "-", "--skip-bad", stdin=lines, environ=world.environ()).code == 0
    assert sorted(message.data for message in world.take(INPUT)) == [results([1]), results([2])]


def test_a_missing_file_or_a_dry_run_sends_nothing(world, command):
    assert command("submit", "-", "gone", stdin=results([1]), environ=world.environ()).code == 2
    done = command("submit", "-", stdin=results([1]), environ=world.environ(dry_run="true"))
    assert (done.code, done.out) == (0, f"Dry run: 1 would be submitted to {world.topic(INPUT)}.\n")
    assert world.take(INPUT) == []


def test_a_topic_with_no_subscription_gets_nothing(world, command):
    world.subscriber.delete_subscription(subscription=world.subscription(INPUT))
    done = command("submit", "-", stdin=results([1]), environ=world.environ())
    assert (done.code, "has no subscription" in done.err, world.layer.calls["Publish"]) == (2, True, [])


def test_a_failure_midway_says_how_many_went(world, command):
    def second_fails(_, forward):
        if world.layer.calls["Publish"]:
            raise Fault("FAILED_PRECONDITION")
        return forward()

    world.layer.hooks["Publish"] = second_fails
    done = command("submit", "-", stdin=b"".join(results([n]) for n in range(1500)), environ=world.environ())
    assert (done.code, done.out) == (1, f"Submitted 1,000 of 1,500 to {world.topic(INPUT)}.\n")
