"""Whatever fails, after a rerun every eligible contact has arrived and no failed contact has."""

import itertools
import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
from google.auth.exceptions import TransportError
from google.auth.transport.grpc import AuthMetadataPlugin
from google.oauth2.credentials import Credentials
from google.pubsub_v1 import types

from tests.republisher.strict import Fault
from tests.republisher.world import ERRORS, INPUT, OUTPUT, eventually, results

ELIGIBLE = [number for number in range(90) if number % 3]


@pytest.fixture
def backlog(world):
    """Thirty inputs of three contacts, of whom the first failed."""
    world.put(*(results([n, n + 1, n + 2], [n]) for n in range(0, 90, 3)))
    return world


def after(good, then):
    """Lets `good` calls through, and hands the rest to `then`."""
    calls = itertools.count()

    def hook(_, forward):
        return forward() if next(calls) < good else then(forward)

    return hook


def fail(status):
    def raising(*_):
        raise Fault(status)

    return raising


def lapse_after_a_second(layer):
    """A pull that finds the leases of a killed job ended, but only once a second has passed."""
    due = [time.monotonic() + 1]

    def hook(_, forward):
        if due and time.monotonic() > due[0]:
            due.clear()
            layer.lapse_leases()
        return forward()

    return hook


def rerun(world, **variables):
    world.layer.hooks.clear()
    assert world.run(**variables).code == 0
    return world.contacts()


def test_passing_failures_of_every_call_are_retried(backlog):
    def flaky(*statuses):
        remaining = list(statuses)
        return lambda _, forward: fail(remaining.pop())() if remaining else forward()

    publish = flaky("UNAVAILABLE", "RESOURCE_EXHAUSTED", "DEADLINE_EXCEEDED")
    ack = flaky("UNAVAILABLE", "INTERNAL")
    backlog.layer.hooks = {
        "Publish": after(1, lambda forward: publish(None, forward)),
        "Acknowledge": after(1, lambda forward: ack(None, forward)),
        "Pull": flaky("UNAVAILABLE", "ABORTED"),
    }
    job = backlog.run()
    assert (job.code, job.counts) == (0, {"republished": 30})
    assert backlog.contacts() == ELIGIBLE


@pytest.mark.parametrize(
    "outcome",
    [fail("FAILED_PRECONDITION"), lambda _: types.PublishResponse.serialize({"message_ids": ["1"]})],
    ids=["refused", "confirmed in part"],
)
def test_an_input_whose_publish_fails_is_not_acked(backlog, outcome):
    backlog.layer.hooks["Publish"] = after(1, outcome)
    job = backlog.run()
    assert (job.code, job.summary["republished"], backlog.acked()) == (1, 10, 10)
    assert job.summary["released"] > 0
    assert rerun(backlog) == ELIGIBLE


def test_an_input_is_not_acked_when_only_its_first_request_went_through(world):
    world.put(results(range(1500)))
    world.layer.hooks["Publish"] = after(1, fail("FAILED_PRECONDITION"))
    job = world.run()
    assert (job.code, job.counts, job.summary["published"]) == (1, {"released": 1}, 1000)
    assert rerun(world, idle_seconds=30, max_inputs=1) == list(range(1500))


def test_a_discarded_or_a_malformed_input_is_not_acked_until_it_is_safe_elsewhere(world):
    world.put(*[results([1])] * 9, b"junk")
    world.layer.hooks["Publish"] = after(0, lambda _: time.sleep(0.5) or fail("FAILED_PRECONDITION")())
    job = world.run("--repeats=discard")
    assert (job.code, list(job.counts), world.acked()) == (1, ["released"], 0)
    world.layer.hooks.clear()
    world.run("--repeats=discard", idle_seconds=30, max_inputs=10)
    assert world.contacts() == [1]
    assert [message.data for message in world.take(ERRORS)] == [b"junk"]


def test_a_failed_ack_fails_the_run_and_the_rerun_sends_nothing_twice(backlog):
    backlog.layer.hooks["Acknowledge"] = after(1, fail("FAILED_PRECONDITION"))
    job = backlog.run()
    assert (job.code, job.summary["republished"]) == (1, 10)
    assert rerun(backlog) == ELIGIBLE


def test_an_input_that_returns_after_a_lost_ack_is_not_sent_again(world):
    def lose_the_first(request, forward):
        del world.layer.hooks["Acknowledge"]
        ack_ids = [ack_id.rstrip("~") for ack_id in request.ack_ids]
        world.subscriber.modify_ack_deadline(
            subscription=request.subscription, ack_ids=ack_ids, ack_deadline_seconds=0
        )
        return b""

    world.put(results([1, 2]))
    world.layer.hooks["Acknowledge"] = lose_the_first
    assert world.run("--max-inputs=2", idle_seconds=30).counts == {"republished": 1, "duplicate": 1}
    assert world.contacts() == [1, 2]


def test_empty_pulls_before_the_messages_do_not_end_the_run(backlog):
    replies = [lambda: b"", fail("DEADLINE_EXCEEDED")] * 3
    backlog.layer.hooks["Pull"] = lambda _, forward: (replies.pop() if replies else forward)()
    assert backlog.run("--max-inputs=30", idle_seconds=60).counts == {"republished": 30}
    assert backlog.contacts() == ELIGIBLE


def test_a_service_that_stays_down_is_a_failure_and_never_an_empty_subscription(
    backlog, command, monkeypatch
):
    monkeypatch.setattr("republisher_job.run.pubsub.RETRY_PAUSES", (0.1, 0.1))
    backlog.layer.hooks["Pull"] = fail("UNAVAILABLE")
    done = command(environ=backlog.environ(idle_seconds=0.01))
    assert (done.code, json.loads(done.out)["work_may_remain"]) == (1, True)
    assert "failed with UNAVAILABLE" in done.err


def test_leases_outlast_a_slow_publish_and_progress_shows_meanwhile(world):
    world.put(results([1]), attributes={"mode": "tx"})
    world.put(results([2]), attributes={"mode": "bulk"})
    # A lease lasts 10 s, and progress is logged as often.
    world.layer.hooks["Publish"] = after(0, lambda forward: time.sleep(11) or forward())
    job = world.run("--where=mode=tx")
    assert (job.code, job.counts) == (0, {"republished": 1, "filtered": 1})
    assert len(world.layer.calls["delivered"]) == 2
    assert job.events("progress")[0]["taken"] == 2


def test_sigterm_finishes_what_it_can_and_releases_the_rest(world):
    waiting, signalled = [], threading.Event()

    def one_slow_one_stuck(forward):
        waiting.append(forward)
        world.layer.hang(until=lambda: signalled.is_set() and waiting[0] is not forward)
        return forward()

    world.put(results(range(200)), results(range(200, 400)))
    world.layer.hooks["Publish"] = after(0, one_slow_one_stuck)
    world.timers["pipeline.GRACE_SECONDS"] = 12  # which the stuck publish uses up
    job = world.start()
    eventually(lambda: len(waiting) == 2)
    job.process.send_signal(signal.SIGTERM)
    time.sleep(0.3)
    signalled.set()
    job = job.finish()
    assert (job.code, job.counts, job.summary["ended_by"]) == (1, {"republished": 1, "released": 1}, "signal")
    world.layer.hooks.clear()
    assert world.run().counts == {"republished": 1}  # with an idle time too short to outwait a lease
    assert world.contacts() == list(range(400))


def test_a_run_that_is_stuck_ends_within_cloud_runs_ten_seconds_after_sigterm(world):
    is_stuck = threading.Event()
    world.put(results([1]))
    world.layer.hooks["Publish"] = lambda *_: is_stuck.set() or world.layer.hang()
    world.timers.clear()  # the job's own make about 5.5 s
    job = world.start()
    eventually(is_stuck.is_set)
    job.process.terminate()
    sent = time.monotonic()
    job = job.finish()
    assert time.monotonic() - sent < 10
    assert (job.code, job.counts, job.summary["ended_by"]) == (1, {"released": 1}, "signal")


def test_a_pull_that_is_answered_just_after_sigterm_leaves_nothing_leased(backlog):
    def signal_before_answering(_, forward):
        reply = forward()
        eventually(lambda: backlog.jobs)
        backlog.jobs[0].process.terminate()
        time.sleep(0.5)
        return reply

    backlog.layer.hooks["Pull"] = signal_before_answering
    done = backlog.start().finish()
    assert (done.code, done.summary["ended_by"]) == (1, "signal")
    backlog.layer.hooks.clear()
    backlog.run()  # with an idle time too short to outwait a lease
    assert backlog.contacts() == ELIGIBLE


def test_a_default_run_outwaits_hidden_inputs_and_a_shorter_idle_time_is_warned_of(world):
    policy = {"minimum_backoff": {"seconds": 10}, "maximum_backoff": {"seconds": 60}}
    described = types.Subscription.serialize({"ack_deadline_seconds": 20, "retry_policy": policy})
    world.layer.hooks["GetSubscription"] = lambda *_: described
    world.put(results([1]), results([2]), results([3]))
    (line,) = world.run("--max-inputs=1", idle_seconds=30).events("idle")
    assert line["message"].endswith("for 80 s, so this run waits for them.")
    (warning,) = world.run("--max-inputs=1", idle_seconds=29).events("idle")
    assert "for 80 s, and this run may end sooner" in warning["message"]
    assert warning["message"].endswith("pass --idle-seconds=85.")
    assert world.run("--max-inputs=1", idle_seconds=85).events("idle") == []


def test_a_run_after_sigkill_waits_for_the_leased_inputs_whatever_its_idle_time(backlog):
    backlog.layer.hooks["Publish"] = after(0, lambda _: backlog.layer.hang())
    job = backlog.start()
    leases = backlog.layer.calls["ModifyAckDeadline"]
    eventually(lambda: len({ack_id for call in leases for ack_id in call.ack_ids}) >= 30)
    job.kill()
    backlog.layer.restart()
    backlog.layer.hooks.clear()
    backlog.hide_leases_for(3)
    backlog.put(results([1000]))
    assert backlog.run("--max-inputs=1").code == 0  # which leaves the waiting to the next run
    backlog.layer.hooks["Pull"] = lapse_after_a_second(backlog.layer)
    job = backlog.run()
    assert (job.code, backlog.contacts()) == (0, [*ELIGIBLE, 1000])
    assert job.events("idle")[0]["message"].startswith("The last run did not release its inputs.")
    assert "did not release" not in backlog.run().text


def test_with_the_ledger_off_every_run_waits_for_what_a_killed_one_may_have_leased(backlog):
    request = {"subscription": backlog.subscription(INPUT), "max_messages": 30}
    with grpc.insecure_channel(backlog.layer.host) as killed_run:
        killed_run.unary_unary("/google.pubsub.v1.Subscriber/Pull")(types.PullRequest.serialize(request))
    backlog.hide_leases_for(2)
    backlog.layer.hooks["Pull"] = lapse_after_a_second(backlog.layer)
    job = backlog.run(ledger="off")
    assert (job.code, backlog.contacts()) == (0, ELIGIBLE)
    assert job.events("idle")[0]["message"].startswith("With no ledger, nothing shows whether")


@pytest.mark.parametrize("topic", [OUTPUT, ERRORS])
def test_a_topic_that_would_drop_what_is_sent_stops_the_run_before_its_first_pull(backlog, topic):
    backlog.subscriber.delete_subscription(subscription=backlog.subscription(topic))
    job = backlog.run()
    assert (job.code, backlog.layer.calls["delivered"]) == (2, [])
    assert f"topics/{topic} has no subscription and retains no messages" in job.text

    backlog.layer.hooks["ListTopicSubscriptions"] = fail("PERMISSION_DENIED")
    job = backlog.run()
    assert (job.code, backlog.layer.calls["delivered"], "roles/pubsub.viewer" in job.text) == (2, [], True)

    backlog.layer.hooks.clear()
    backlog.publisher.delete_topic(topic=backlog.topic(topic))
    backlog.publisher.create_topic(
        {"name": backlog.topic(topic), "message_retention_duration": {"seconds": 600}}
    )
    assert backlog.run().counts == {"republished": 30}


@pytest.mark.parametrize("source", [[], ["in.json"]], ids=["subscription", "file"])
def test_an_output_that_the_topics_schema_refuses_is_its_inputs_fault_alone(world, source):
    if not world.create_with_schema("typed", {"name": "contactId", "type": "long"}):
        pytest.skip("the sandbox's stand-in has no schemas")
    bodies = [results([number]) for number in (1, 2)] + [results([3, "secret"])]
    bodies += [results([number]) for number in (4, 5, 6)]
    Path("in.json").write_bytes(b"\n".join(bodies))
    world.put(*bodies)
    job = world.run("run", *source, topic_name="typed")
    assert (job.code, job.counts) == (1, {"republished": 5, "malformed": 1})
    (line,) = [line for line in job.events("input") if line["outcome"] == "malformed"]
    assert ("topics/typed refused an output" in line["reason"], "secret" in job.text) == (True, False)
    assert world.contacts("typed") == [1, 2, 4, 5, 6]
    assert [message.data for message in world.take(ERRORS)] == ([] if source else [bodies[2]])


def test_a_topic_that_refuses_every_output_stops_the_run_before_it_empties_the_subscription(backlog):
    backlog.layer.hooks["Publish"] = lambda request, forward: (
        forward() if request.topic.endswith(ERRORS) else fail("INVALID_ARGUMENT")()
    )
    job = backlog.run("--max-inputs=30", max_outstanding_messages=2, max_malformed_in_a_row=5)
    assert (job.code, job.summary["ended_by"], len(backlog.take(ERRORS))) == (1, "malformed", 5)


def test_a_copy_that_the_errors_topic_refuses_stays_and_blocks_no_other_input(world):
    world.layer.hooks["Publish"] = lambda request, forward: (
        fail("INVALID_ARGUMENT")() if request.topic.endswith(ERRORS) else forward()
    )
    world.put(b"junk", results([1]))
    job = world.run()
    assert (job.code, job.counts, world.contacts()) == (1, {"still_malformed": 1, "republished": 1}, [1])
    assert [message.data for message in world.take(INPUT)] == [b"junk"]


def test_the_run_stops_before_the_task_timeout_and_says_that_work_may_remain(backlog):
    job = backlog.run(timeout_seconds=2, contacts_per_second=10)
    assert (job.code, job.summary["ended_by"], job.summary["work_may_remain"]) == (1, "timeout", True)
    assert "work may remain" in job.summary["message"]
    backlog.layer.restart()  # so short a timeout can cut a pull off
    backlog.layer.lapse_leases()
    assert sorted(set(rerun(backlog))) == ELIGIBLE


@pytest.mark.parametrize(
    ("variable", "kind"),
    [("subscription", "subscription"), ("topic_name", "topic"), ("errors_topic", "topic")],
)
@pytest.mark.parametrize("answers_about_roles", [True, False], ids=["as Google does", "the bare emulator"])
def test_a_missing_resource_is_named_before_any_input_is_taken(
    backlog, command, emulator, variable, kind, answers_about_roles
):
    host = backlog.layer.host if answers_about_roles else emulator
    done = command(environ=backlog.environ(PUBSUB_EMULATOR_HOST=host, **{variable: "nowhere"}))
    assert (done.code, json.loads(done.out)["taken"]) == (2, 0)
    assert f"{kind}s/nowhere does not exist" in done.err
    assert f"the {kind}'s name." in done.err


@pytest.mark.parametrize(
    ("place", "role"), [(INPUT, "subscriber"), (OUTPUT, "publisher"), (ERRORS, "publisher")]
)
def test_a_missing_role_is_named_before_any_input_is_taken(backlog, command, place, role):
    backlog.layer.hooks["TestIamPermissions"] = lambda request, forward: (
        b"" if request.resource.endswith(place) else forward()
    )
    done = command(environ=backlog.environ())
    assert (done.code, backlog.layer.calls["delivered"]) == (2, [])
    assert f"/{place} does not exist, or this account may not use it." in done.err
    assert f"Grant this account roles/pubsub.{role} on it." in done.err


@pytest.mark.parametrize(("status", "tries", "code"), [(400, 1, 2), (503, 2, 1)], ids=["expired", "outage"])
def test_an_expired_login_is_named_at_once_and_a_token_outage_is_retried(
    command, monkeypatch, status, tries, code
):
    """Google's own credentials class asks for a token, and gRPC reports its failure as it really does."""
    asked = []

    def token_server(**_):
        asked.append(status)
        if status == 503:
            raise TransportError("Connection reset")
        body = b'{"error": "invalid_grant", "error_description": "Token has been expired or revoked."}'
        return SimpleNamespace(status=status, data=body, headers={})

    login = Credentials(None, "refresh", token_uri="http://127.0.0.1:1", client_id="i", client_secret="s")
    tokens = grpc.metadata_call_credentials(AuthMetadataPlugin(login, token_server))
    local = grpc.local_channel_credentials(grpc.LocalConnectionType.UDS)
    server = grpc.server(ThreadPoolExecutor(1))
    server.add_secure_port("unix:socket", grpc.local_server_credentials(grpc.LocalConnectionType.UDS))
    server.start()
    monkeypatch.setattr("republisher_job.run.pubsub.RETRY_PAUSES", (0.01,))
    monkeypatch.setattr(
        "grpc.insecure_channel",
        lambda *_: grpc.secure_channel("unix:socket", grpc.composite_channel_credentials(local, tokens)),
    )
    done = command("--project=p")
    server.stop(None).wait()
    assert (done.code, len(asked)) == (code, tries)
    assert ("gcloud auth application-default login" in done.err) == (status == 400)


@pytest.mark.parametrize(
    ("method", "place", "role"), [("Publish", OUTPUT, "publisher"), ("Pull", INPUT, "subscriber")]
)
def test_a_missing_permission_names_the_role(backlog, command, method, place, role):
    backlog.layer.hooks[method] = fail("PERMISSION_DENIED")
    done = command(environ=backlog.environ())
    assert done.code == 2
    assert f"/{place}. Grant this account roles/pubsub.{role} on it." in done.err


@pytest.mark.parametrize(
    ("refusals", "counts", "ending"),
    [(1, {"released": 1, "duplicate": 1}, "max_inputs"), (2, {"released": 2}, "error")],
)
def test_an_ack_that_exactly_once_delivery_refuses_sends_nothing_twice(world, refusals, counts, ending):
    calls = itertools.count()

    def expired(request, forward):
        if next(calls) >= refusals:
            return forward()
        ack_ids = [ack_id.rstrip("~") for ack_id in request.ack_ids]
        world.subscriber.modify_ack_deadline(
            subscription=request.subscription, ack_ids=ack_ids, ack_deadline_seconds=0
        )
        raise Fault("INVALID_ARGUMENT")

    world.put(results([1, 2]))
    world.layer.hooks["Acknowledge"] = expired
    job = world.run("--max-inputs=2", idle_seconds=30)
    assert (job.code, job.counts, job.summary["ended_by"]) == (1, counts, ending)
    assert world.contacts() == [1, 2]


def test_a_run_in_which_every_pull_times_out_does_not_say_that_nothing_is_left(backlog):
    backlog.layer.hooks["Pull"] = fail("DEADLINE_EXCEEDED")
    job = backlog.run()
    assert (job.code, job.summary["ended_by"], job.summary["work_may_remain"]) == (1, "no_answer", True)
    assert "Nothing new arrived" not in job.text


def test_pulls_that_start_to_time_out_midway_leave_work_remaining(backlog):
    def until_ten_are_delivered(_, forward):
        return forward() if len(backlog.layer.calls["delivered"]) < 10 else fail("DEADLINE_EXCEEDED")()

    backlog.layer.hooks["Pull"] = until_ten_are_delivered
    job = backlog.run()
    assert (job.code, job.summary["ended_by"], job.summary["work_may_remain"]) == (1, "no_answer", True)


def test_a_pull_that_waits_out_its_deadline_on_an_empty_subscription_is_no_fault(world):
    job = world.run(idle_seconds=2.2)
    assert (job.code, job.summary["ended_by"], job.summary["work_may_remain"]) == (0, "idle", False)
