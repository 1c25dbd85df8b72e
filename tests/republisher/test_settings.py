import json
import re
import tomllib
from datetime import UTC, datetime
from pathlib import Path

import pytest

from republisher_job.run.pipeline import Window
from republisher_job.run.task import needs_one_task, timeout_margin
from republisher_job.settings import JobSettings


def test_settings_survive_the_trip_through_variables():
    settings = JobSettings(
        project="p",
        topic_name="out.{mode}",
        allowed_topics=("out.tx", "projects/other/topics/out.bulk"),
        output_template='{"a": "$contact"}',
        where=("mode=tx",),
        published_after=datetime(2026, 3, 1, tzinfo=UTC),
        idle_seconds=0.5,
        strict=True,
    )
    assert settings.to_env()["REPUBLISHER_ALLOWED_TOPICS"] == "out.tx,projects/other/topics/out.bulk"
    assert JobSettings.from_env(settings.to_env()) == settings


def test_a_flag_wins_over_its_variable_and_an_emptied_variable_is_unset():
    environ = {"REPUBLISHER_MAX_INPUTS": "5", "REPUBLISHER_DRY_RUN": " True ", "REPUBLISHER_WHERE": ""}
    settings = JobSettings.from_env(environ, max_inputs=7, dry_run=None)
    assert (settings.max_inputs, settings.dry_run, settings.where) == (7, True, ())


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        (
            "REPUBLISHER_DRYRUN",
            "true",
            "REPUBLISHER_DRYRUN is not a setting. Did you mean REPUBLISHER_DRY_RUN?",
        ),
        ("GOOGLE_CLOUD_PROJECT", "", "No project. Set GOOGLE_CLOUD_PROJECT or pass --project."),
        ("REPUBLISHER_MAX_OUTSTANDING_MESSAGES", "0", "is '0': Input should be greater than or equal to 1."),
        ("REPUBLISHER_CONTACTS_PER_SECOND", "nan", "Input should be a finite number."),
        ("REPUBLISHER_PUBLISHED_AFTER", "20260301", "such as 2026-03-01T09:30:00Z."),
        ("REPUBLISHER_PUBLISHED_AFTER", "2026-03-01 09:30", "such as 2026-03-01T09:30:00Z."),
        ("REPUBLISHER_LEDGER", "gs:/bucket/ledger", "give a folder or gs://BUCKET/PREFIX, without quotes."),
        ("REPUBLISHER_SHOW_OUTPUTS", "true", "--show-outputs needs --dry-run."),
        ("REPUBLISHER_WHERE", "mode", "write NAME=VALUE."),
        ("REPUBLISHER_TOPIC_NAME", "out.{mode}", "list its topics in REPUBLISHER_ALLOWED_TOPICS."),
        ("REPUBLISHER_SUBSCRIPTION", "projects/p/topics/dead", "path of a subscription."),
        ("REPUBLISHER_ERRORS_TOPIC", "two words", "path of a topic."),
        ("REPUBLISHER_OUTPUT_TEMPLATE", '{"a":"$contcat"}', "write $$ for a dollar sign."),
        ("REPUBLISHER_DEDUP_ATTRIBUTE", "Google-key", "that Google does not reserve."),
    ],
)
def test_a_bad_setting_is_refused_with_the_way_out(command, name, value, message):
    done = command(environ={"GOOGLE_CLOUD_PROJECT": "p", name: value})
    assert done.code == 2
    assert json.loads(done.err)["message"].endswith(message)


def test_missing_credentials_are_refused_with_the_way_out(command, monkeypatch):
    monkeypatch.delenv("PUBSUB_EMULATOR_HOST")
    # A named file that is missing ends Google's search before any connection is made.
    done = command(environ={"GOOGLE_CLOUD_PROJECT": "p", "GOOGLE_APPLICATION_CREDENTIALS": "missing.json"})
    assert done.code == 2
    assert "gcloud auth application-default login" in done.err


@pytest.mark.parametrize(
    ("inputs", "goroutines", "requests", "batch_outputs"),
    [(10, 10, 10, 200), (10, 1, 1, 1000), (1, 10, 1, 200), (30, 10, 10, 600), (1000, 10, 10, 1000)],
)
def test_outstanding_inputs_are_shared_among_at_most_that_many_requests(
    inputs, goroutines, requests, batch_outputs
):
    window = Window.of(JobSettings(max_outstanding_messages=inputs, subscription_num_goroutines=goroutines))
    assert (window.inputs, window.requests, window.batch_outputs(0.03)) == (inputs, requests, batch_outputs)


def test_requests_are_larger_when_pub_sub_is_near_but_not_past_a_rate():
    windows = Window.of(JobSettings()), Window.of(JobSettings(contacts_per_second=200))
    sizes = [(window.batch_outputs(0.03), window.batch_outputs(0.005)) for window in windows]
    assert sizes == [(200, 500), (20, 20)]


def test_the_rate_is_divided_among_the_tasks():
    assert Window.of(JobSettings(contacts_per_second=100), tasks=4).contacts_per_second == 25


def test_tasks_share_a_subscription_only_with_no_ledger_and_no_filter():
    cases = JobSettings(), JobSettings(ledger="Off"), JobSettings(ledger="off", where=("mode=tx",))
    assert [needs_one_task(settings, from_files=False) for settings in cases] == [True, False, True]


def test_a_run_stops_a_minute_before_its_timeout_or_halfway_through_a_short_one():
    assert [timeout_margin(3600), timeout_margin(100)] == [60, 50]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"CLOUD_RUN_JOB": "republisher"}, "Set REPUBLISHER_LEDGER to gs://BUCKET/PREFIX, or to off."),
        ({"CLOUD_RUN_TASK_ATTEMPT": "1", "REPUBLISHER_LEDGER": "off"}, "maximum retries to 0."),
        ({"CLOUD_RUN_TASK_ATTEMPT": "1", "REPUBLISHER_MAX_INPUTS": "1"}, "maximum retries to 0."),
        ({"CLOUD_RUN_TASK_ATTEMPT": "2", "REPUBLISHER_RESEND": "true"}, "maximum retries to 0."),
    ],
)
def test_on_cloud_run_a_task_that_could_send_twice_is_refused(command, variables, message):
    done = command(environ={"GOOGLE_CLOUD_PROJECT": "p"} | variables)
    assert (done.code, json.loads(done.err)["message"].endswith(message)) == (2, True)


def test_the_version_is_the_packages(command):
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    done = command("--version")
    assert (done.code, done.out) == (0, f"republisher {project['version']}\n")


@pytest.mark.parametrize("words", [[], ["run"], ["inspect"], ["submit"]])
def test_short_help_works_and_shows_no_python_types(command, words):
    done = command(*words, "-h")
    assert (done.code, done.out.startswith("Usage: republisher")) == (0, True)
    assert not re.findall(r"<(?:bool|list|int|float|str).*?>", done.out)


def test_a_shell_can_complete_commands_and_flags(command):
    assert "--install-completion" in command("-h").out
    typed = {
        "_REPUBLISHER_COMPLETE": "complete_bash",
        "COMP_WORDS": "republisher run --dry",
        "COMP_CWORD": "2",
    }
    assert command(environ=typed).out == "--dry-run\n"


def test_a_mistyped_command_is_not_taken_for_a_file(command):
    done = command("inspct", "a.json")
    assert (done.code, "No such command 'inspct'" in done.err) == (2, True)
