"""The `republisher` block refuses what Google would refuse halfway through a deploy."""

import pytest
from pydantic import ValidationError

from orgpipes.config.republisher import RepublisherSettings
from tests.google_cloud.declared import BASE


def test_values_mean_the_same_as_strings():
    typed = {"tasks": 2, "errorsTopic": {"create": False}, "job": {"strict": True, "idleSeconds": 7}}
    text = {"tasks": "2", "errorsTopic": {"create": "false"}, "job": {"strict": "true", "idleSeconds": "7"}}
    for given in typed, text:
        settings = RepublisherSettings(**BASE | given)
        assert (settings.tasks, settings.errors_topic.create) == (2, False)
        assert (settings.job_settings.strict, settings.job_settings.idle_seconds) == (True, 7)


@pytest.mark.parametrize(
    ("given", "url"),
    [
        ({}, "gs://my-project-republisher-ledger/ledger"),
        ({"ledger": False}, "off"),
        ({"ledger": "false"}, "off"),
        ({"ledger": "off"}, "off"),
        ({"ledger": True}, "gs://my-project-republisher-ledger/ledger"),
        ({"ledger": "true", "name": "replay"}, "gs://my-project-replay-ledger/ledger"),
        ({"ledger": {}, "project": "example.org:my-app"}, "gs://my-app-republisher-ledger/ledger"),
        ({"ledger": "sent"}, "gs://sent/ledger"),
        ({"ledger": {"bucket": "sent", "retentionDays": "7"}}, "gs://sent/ledger"),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")  # pydantic only warns of a value that it cannot write
def test_the_ledger_is_a_switch_a_name_or_a_block(given, url):
    settings = RepublisherSettings(**BASE | given)
    assert settings.job_variables.get("REPUBLISHER_LEDGER") == url
    assert RepublisherSettings.model_validate_json(settings.model_dump_json(by_alias=True)) == settings


def test_the_job_is_told_how_long_its_bucket_keeps_a_record_unless_that_is_the_default():
    blocks = [RepublisherSettings(**BASE, ledger={"retentionDays": days}) for days in (7, 70)]
    assert [block.job_variables.get("REPUBLISHER_LEDGER_DAYS") for block in blocks] == ["7", None]


def test_the_job_publishes_to_the_first_request_topic_unless_told_otherwise():
    topics = BASE | {"requestTopics": ["first", "second"]}
    assert RepublisherSettings(**topics).job_settings.topic_name == "first"
    assert RepublisherSettings(**topics, job={"topicName": "second"}).job_settings.topic_name == "second"


def test_the_schemas_names_reach_the_job_and_an_older_image_gets_no_variable_that_it_would_refuse():
    def variables(**job):
        declared = RepublisherSettings(**BASE, job=job).job_variables
        return {name: value for name, value in declared.items() if name.endswith("_FIELD")}

    assert variables(requestField="request", contactsField="recipients", contactIdField="contact.id") == {
        "REPUBLISHER_REQUEST_FIELD": "request",
        "REPUBLISHER_CONTACTS_FIELD": "recipients",
        "REPUBLISHER_CONTACT_ID_FIELD": "contact.id",
    }
    released = {"REPUBLISHER_CONTACT_ID_FIELD": "contactId"}
    assert variables() == variables(requestField="originalRequest", contactsField="data") == released
    assert variables(failuresField="failures") == released | {"REPUBLISHER_FAILURES_FIELD": "failures"}


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"project": "My Project"}, "'My Project' is not a project id"),
        ({"project": "123456789012"}, "is not a project id"),
        ({"region": "europe-west1-b"}, "is not a region"),
        ({"image": ""}, "is not an image"),
        ({"image": "https://example.org/job"}, "is not an image"),
        ({"image": "example.org/job@sha256:abc"}, "is not an image"),
        ({"name": "job"}, "6 to 30 lower-case letters"),
        ({"inputTopic": "Google.replay"}, "not with goog"),
        ({"inputTopic": "x" * 231}, "3 to 230 letters"),
        ({"inputTopic": "replay\n"}, "is not a short Pub/Sub name"),
        ({"requestTopics": ["projects/other/topics/push"]}, "is not a short Pub/Sub name"),
        ({"requestTopics": []}, "at least 1 item"),
        ({"requestTopics": [{"name": "push", "crate": True}]}, "the nearest known one is 'create'"),
        ({"requestTopics": ["event-pers.republisher"]}, "topic 'event-pers.republisher' is named twice"),
        ({"errorsTopic": "event-pers.republisher.dead-letter"}, "is named twice"),
        (
            {"inputTopic": "event-pers.errors.retained"},
            "subscription 'event-pers.errors.retained' is named twice",
        ),
        ({"operators": ["oncall@example.org"]}, "such as user:ADDRESS"),
        ({"operators": ["allUsers"]}, "is not a named principal"),
        ({"operatorProjectRoles": ["viewer"]}, "is not a role"),
        ({"notificationChannels": ["oncall@example.org"]}, "projects/PROJECT/notificationChannels/NUMBER"),
        ({"maxDeliveryAttempts": 4}, "greater than or equal to 5"),
        ({"maxDeliveryAttempts": 101}, "less than or equal to 100"),
        ({"ledger": "gs://sent/ledger"}, "without gs:// or a path"),
        ({"ledger": "x" * 64}, "is not a bucket's name"),
        ({"ledger": {"retentionDay": 7}}, "the nearest known one is 'retentionDays'"),
        ({"ledger": {"retentionDays": 0}}, "greater than or equal to 1"),
        ({"ledger": True, "project": "p" * 30, "name": "n" * 30}, "set ledger.bucket"),
        ({"ledger": True, "project": "googly-eyes"}, "set ledger.bucket"),
        ({"readBuckets": ["Exports"]}, "is not a bucket's name"),
        ({"readBuckets": ["my-google-exports"]}, "is not a bucket's name"),
        ({"readBuckets": ["192.168.5.4"]}, "is not a bucket's name"),
        ({"job": {"ledger": "gs://sent"}}, "follows from the keys of republisher itself"),
        ({"job": {"outputTemplate": '{"a":"%s"}' % ("x" * 32_768)}}, "over Cloud Run's 32,768 bytes"),
        ({"tasks": 0}, "greater than or equal to 1"),
        ({"timeoutSeconds": 604801}, "less than or equal to 604800"),
        ({"backlogAlertHours": 744}, "less than or equal to 720"),
        ({"adopt": ["topics/event-pers.errors"]}, "this stack creates only topics/event-pers.republisher, "),
        ({"job": {"contactIDField": "id"}}, "the nearest known one is 'contactIdField'"),
        ({"job": {"dryRun": True}}, "'dryRun' is for one run"),
        ({"job": {"errorsTopic": "other"}}, "follows from the keys of republisher itself"),
        ({"job": {"maxOutstandingMessages": 0}}, "job.maxOutstandingMessages: Input should be greater"),
        ({"job": {"outputTemplate": "{"}}, "job.outputTemplate: "),
        ({"job": {"idleSeconds": 3600}}, "less than timeoutSeconds"),
        ({"job": {"topicName": "elsewhere"}}, "matches none of requestTopics"),
        ({"job": {"topicName": "push.{mode}.{group}"}}, "matches none of requestTopics"),
    ],
)
def test_bad_values_are_refused_with_the_rule(given, message):
    with pytest.raises(ValidationError) as refusal:
        RepublisherSettings(**BASE | given)
    assert message in refusal.value.errors()[0]["msg"]
