"""The settings that a deploy leaves on the broker, which a watcher follows in place of its files."""

from dataclasses import replace

import pytest

from orgpipes.errors import Refusal
from orgpipes.topology.records import as_deployed, lines_after_deploy
from tests.topology.support import SECRET, config

STACK = "v1 stack serial=1 claim=abc name=orgpipes/prod"
COPY = {"name": "cus.7.copy", "exchanges": ["deliver"], "keys": ["*.pétition"]}
OLD = {"retryLimit": 3, "orgs": {"7": {"extraQueues": [COPY]}, "8": {"retryDelaySeconds": 9}}}
NEW = {
    "retryDelaySeconds": 300,
    "retryBackoff": [{"depth": 5, "delaySeconds": 600}],
    "systemDeliver": "false",
}


def after_deploys(*deploys):
    records = frozenset([STACK])
    for keys in deploys:
        records |= lines_after_deploy(config(**keys), "abc", records)
    return records


@pytest.mark.parametrize(("files", "deployed"), [(OLD, NEW), (NEW, OLD), (NEW, {})])
def test_the_last_deploy_counts_whatever_the_files_say(files, deployed):
    assert as_deployed(config(**files), after_deploys(files, deployed)) == config(**deployed)


def test_the_stored_format():
    text = '{"retryDelaySeconds":300,"orgs":{"7":{"retryLimit":4}}}'
    head = "v2 settings serial=2 claim=abc id=0a1b2c3d parts=2"
    records = frozenset([STACK, f"{head} part=2 {text[9:]}", f"{head} part=1 {text[:9]}"])
    settings = as_deployed(config(), records).settings
    assert (settings.retry_delay_seconds, settings.retry_limit_of(7)) == (300, 4)


def test_the_same_settings_are_not_stored_again_and_each_line_fits_a_binding_key():
    records = after_deploys(OLD)
    assert after_deploys(OLD, OLD) == records
    assert max(len(line.encode()) for line in records) <= 255


def test_a_version_that_was_cut_short_or_is_another_stacks_does_not_count():
    whole = after_deploys(OLD)
    cut = whole | set(sorted(after_deploys(OLD, NEW) - whole)[1:])
    assert as_deployed(config(), cut) == config(**OLD)
    taken_over = whole | {"v1 stack serial=2 claim=def name=orgpipes/other"}
    assert as_deployed(config(**NEW), taken_over) == config(**NEW)


def test_logins_and_their_secret_stay_off_the_broker():
    keys = {"clientSecret": SECRET, "orgs": {"7": {"client": True}}}
    records = after_deploys(keys)
    assert not any(word in line for line in records for word in (SECRET, "client"))
    assert as_deployed(config(**keys), records) == config(**keys)


def test_a_key_that_was_set_as_a_secret_is_not_undone_either():
    deployed = replace(config(**NEW), secret_keys=frozenset({"orgs", "retryDelaySeconds"}))
    records = frozenset([STACK, *lines_after_deploy(deployed, "abc", ())])
    assert as_deployed(config(**OLD), records) == config(**NEW)


def test_a_setting_of_a_later_release_is_refused():
    line = 'v2 settings serial=1 claim=abc id=0a1b2c3d parts=1 part=1 {"retryJitter":1}'
    with pytest.raises(Refusal, match="Upgrade"):
        as_deployed(config(), frozenset([STACK, line]))
