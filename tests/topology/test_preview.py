"""What a reviewer reads in `orgpipes deploy --preview`."""

import json
from dataclasses import replace

import pytest

from orgpipes.deploy.review import describe_steps, plan_as_markdown, plan_as_text
from orgpipes.plan.runs import pulumi_runs
from orgpipes.plan.steps import StoreLine
from orgpipes.routes import Org
from orgpipes.stack.last_deploy import DeployInputs
from orgpipes.stack.state import State
from orgpipes.topology.live import Live, LiveExchange, LiveQueue
from orgpipes.topology.values import Binding
from tests.topology.support import PREFIX, SECRET, config, fleet, live_of, planned, state_of, text

ORGS = [Org(id=id, name=f"o{id}", custom_action_deliver=True) for id in range(1, 9)]
GOOGLE = {"project": "my-project", "region": "europe-west1"}


def secretly(*names, **keys):
    configured = config(**keys)
    return replace(configured, secret_keys=configured.secret_keys | set(names))


def deployed(configured):
    """The broker and the state after a deploy."""
    wanted = fleet(ORGS, configured)
    last_run = pulumi_runs(planned(ORGS, live_of(wanted), State(), configured), PREFIX)[-1]
    return live_of(wanted), state_of(wanted, last_run.handover.outputs)


def shown(plan, show=plan_as_text, **options):
    return show(plan, pulumi_runs(plan, PREFIX), **options)


def preview(old, new):
    return shown(planned(ORGS, *deployed(old), new), is_preview=True)


@pytest.mark.parametrize(
    ("old", "new", "first_line"),
    [
        ({}, {"retryLimit": 1}, "retryLimit: 0 -> 1, for all 8 orgs"),
        ({"retryLimit": 1}, {}, "retryLimit: 1 -> 0, for all 8 orgs"),
        ({}, {"retryLimit": 0}, "Nothing to change."),
        ({}, {"massRemoval": {"maxShare": 0.5}}, "massRemoval.maxShare: 0.1 -> 0.5"),
        ({}, {"orgs": {"2": {"retryLimit": 0}}}, "orgs.2.retryLimit: (not set) -> 0, for org 2 (o2)"),
        (
            {"orgs": {"2": {"retryLimit": 0}}},
            {"orgs": {"2": {"retryLimit": 0}}, "retryLimit": 3},
            "retryLimit: 0 -> 3, for 7 orgs: all but org 2 (o2)",
        ),
        (
            {},
            {"orgs": {"2": {"extraQueues": [{"name": "cus.2.x"}]}}},
            'orgs.2.extraQueues: [] -> [{"name": "cus.2.x"}], for org 2 (o2)',
        ),
        ({"republisher": GOOGLE}, {"republisher": GOOGLE | {"tasks": 4}}, "republisher.tasks: 1 -> 4"),
        (
            {"republisher": GOOGLE},
            {"republisher": GOOGLE | {"ledger": False}},
            "republisher.ledger: true -> false",
        ),
        (
            {"republisher": GOOGLE},
            {"republisher": GOOGLE | {"job": {"contactIdField": "id"}}},
            "republisher.job.contactIdField: contactId -> id",
        ),
        ({"gcp:region": "a"}, {"gcp:region": "b"}, "gcp:region: a -> b"),
    ],
)
def test_a_changed_key_comes_first_with_its_old_value_and_its_orgs(old, new, first_line):
    assert preview(config(**old), config(**new)).splitlines()[0] == first_line


def test_a_policy_changes_in_words():
    own = {"3": {"retryDelaySeconds": 45}}
    new = config(retryDelaySeconds=60, orgs=own, retryPolicy={"priority": 20, "carry": {"queue-version": 2}})
    lines = preview(config(orgs={"4": {"retryDelaySeconds": 90}}), new).splitlines()

    assert [line for line in lines if line.startswith(("Retry", "Polic"))] == [
        "Retry delay 30 s -> 60 s for 6 orgs: all but org 3 (o3), org 4 (o4).",
        "Retry delay 30 s -> 45 s for org 3 (o3).",
        "Retry delay 90 s -> 60 s for org 4 (o4).",
        "Policies to create: orgpipes-retry-45s.",
        "Policy orgpipes-retry: priority 10 -> 20; queue-version (not set) -> 2.",
        "Policy orgpipes-retry-none: priority 9 -> 19; queue-version (not set) -> 2.",
        "Policy orgpipes-dead: queue-version (not set) -> 2.",
        "Policy orgpipes-dead-quorum: queue-version (not set) -> 2.",
        "Policy orgpipes-retry-90s will go.",
    ]
    assert not any("^" in line for line in lines)


@pytest.mark.parametrize(
    ("key", "is_marked", "value_with"),
    [
        ("databaseUrl", False, "postgres://u:{}@db/proca".format),
        ("amqpUrl", False, "amqp://u:{}@mq/proca".format),
        ("clientSecret", False, (SECRET + "{}").format),
        ("rabbitmq:password", False, str),
        ("gcp:accessToken", False, str),
        ("mine:anything", True, str),
        ("my.app:anything", True, str),
        ("vhost", True, "v{}".format),
        ("retryDelaySeconds", True, int),
        ("orgs", True, lambda number: {"2": {"retryDelaySeconds": number}}),
        ("retryPolicy", True, lambda number: {"carry": {"a.b": number}}),
        ("republisher", True, lambda number: GOOGLE | {"image": f"job:{number}"}),
    ],
)
def test_a_secret_shows_only_as_changed_and_is_not_stored(key, is_marked, value_with):
    old, new = (secretly(*[key] * is_marked, **{key: value_with(number)}) for number in (41_117, 52_229))
    live, state = deployed(old)
    state = replace(state, vhost=new.settings.vhost)  # a changed vhost is a stop, which names the old one

    seen = shown(planned(ORGS, live, state, new))

    assert seen.startswith(f"{key}: changed")
    everything = seen + json.dumps([DeployInputs.of(each, None).as_outputs(0) for each in (old, new)])
    assert "41117" not in everything and "52229" not in everything
    assert f"{key}: " not in preview(new, new)


def test_a_value_that_was_or_becomes_secret_is_not_shown():
    plain, secret = config(retryLimit=41_117), secretly("retryLimit", retryLimit=41_117)
    for seen in (preview(plain, secret), preview(secret, plain)):
        assert seen.startswith("retryLimit: changed") and "41117" not in seen


def test_a_url_from_a_variable_is_no_part_of_the_config():
    reader, writer = (
        config({"DATABASE_URL": f"postgres://{user}@db/proca"}) for user in ("reader", "writer")
    )
    assert preview(writer, reader).startswith("Nothing to change.")


@pytest.mark.parametrize("stored", [{}, {"lastDeploy": {"version": 2.0}}])
def test_without_a_copy_the_state_gives_what_it_can(stored):
    live, state = deployed(config(republisher=GOOGLE))
    del state.outputs["lastDeploy"]
    state = replace(state, outputs=state.outputs | stored, republisher_resources=20, image="job:1")
    new = config(retryDelaySeconds=60, retryLimit=2, republisher=GOOGLE | {"image": "job:2"})

    assert shown(planned(ORGS, live, state, new)).splitlines()[:3] == [
        "retryDelaySeconds: 30 -> 60, for all 8 orgs",
        "republisher.image: job:1 -> job:2",
        "The last deploy kept no copy of its config, so other keys' old values are not known. "
        "Set now: retryLimit, republisher.project, republisher.region, republisher.ledger.",
    ]


def test_only_the_last_run_of_a_reviewed_deploy_stores_the_copy():
    live, state = deployed(config())
    changed = config(retryLimit=1, republisher=GOOGLE)

    def limits(**options):
        runs = pulumi_runs(planned([*ORGS, Org(id=9)], live, state, changed, **options), PREFIX)
        return [run.handover.outputs["lastDeploy"]["config"].get("retryLimit") for run in runs]

    assert limits() == [None, "1"]
    assert limits(is_reviewed=False) == [None, None]
    quiet = planned(ORGS, live, state, config(retryLimit=1, massRemoval={"maxOrgs": 1}), is_reviewed=False)
    assert quiet.changes.beyond_the_database == pulumi_runs(quiet, PREFIX) == []


@pytest.mark.parametrize("is_reviewed", [True, False])
def test_only_a_reviewed_deploy_passes_its_settings_on_to_watchers(is_reviewed):
    plan = planned(ORGS, *deployed(config()), config(stack="dev", retryLimit=3), is_reviewed=is_reviewed)
    assert any(" settings " in step.line for step in plan.each(StoreLine)) == is_reviewed


def test_the_old_dead_letter_exchange_is_named_before_it_goes_with_whatever_it_feeds():
    live, state = deployed(config())
    feeds = {Binding("orgpipes.dead", queue, "#") for queue in ("org.1.dead", "audit")}
    live = replace(live, bindings=live.bindings | feeds)
    live.exchanges["orgpipes.dead"] = LiveExchange("topic")

    assert (
        "Exchanges to delete, as each org now has its own: orgpipes.dead. "
        "These then get no dead letters, unless you bind them anew: audit."
    ) in shown(planned(ORGS, live, state, config())).splitlines()


def test_standing_findings_are_folded_and_the_fullest_queue_comes_first():
    live, state = deployed(config())
    for org, messages in ((1, 5), (2, 900), (7, 40), (8, 40)):
        name = f"cus.{org}.deliver"
        live.queues[name] = LiveQueue(live.queues[name].traits, messages=messages, consumers=0)
    plan = planned([Org(id=1, name="o1"), Org(id=2, name="o2"), *ORGS[2:]], live, state)

    lines = shown(plan, is_preview=True).splitlines()
    assert [line for line in lines if line.startswith("org ")] == ["org 2 (o2)", "org 1 (o1)"]
    assert [line.split()[:3] for line in lines[-5:-3]] == [
        ["warning:", "[route-going]", "org.2.deliver"],
        ["warning:", "[route-going]", "org.1.deliver"],
    ]
    assert lines[-3:-1] == [
        "Standing findings: 4 backlog-unread. `orgpipes verify` lists them.",
        "Findings: warning 6.",
    ]
    in_view, _, folded = shown(plan, plan_as_markdown).partition("<details><summary>")
    assert "route-going" in in_view and "backlog-unread" not in in_view
    assert "cus.7.deliver holds 40 messages" in folded.partition("</details>")[0]


def test_a_first_deploy_of_120_orgs_is_short():
    flags = {"custom_action_deliver": True, "custom_event_deliver": True, "push_backend": "sqs"}
    overrides = {str(org): {"retryLimit": 5} for org in range(1, 60)}
    orgs = [Org(id=id, **flags) for id in range(1, 121)]
    lines = shown(planned(orgs, Live("4.2.5"), State(), config(orgs=overrides)), is_preview=True).splitlines()

    assert len(lines) <= 40
    assert {"480 routes to add, 0 to remove.", "Retry delay none -> 30 s for all 120 orgs."} <= set(lines)


def update(types, old, new):
    states = {"oldState": {"inputs": old}, "newState": {"inputs": new}}
    return {"op": "update", "urn": f"{PREFIX}{types}::it", "diffReasons": list(new), **states}


def test_pulumis_steps_give_each_property_but_no_secret_and_no_pattern():
    def job(image, rate):
        return {"template": {"containers": [{"image": image, "envs": [{"name": "RATE", "value": rate}]}]}}

    steps = [
        {"op": "create", "urn": f"{PREFIX}my:index:Thing::b"},
        {"op": "create", "urn": f"{PREFIX}my:index:Thing::a"},
        update("orgpipes:index:Republisher$gcp:Job", job("job:1", "5"), job("job:2", "6")),
        update("orgpipes:index:Shared$rabbitmq:index/policy:Policy", {"pattern": "^a"}, {"pattern": "^b"}),
        update(
            "pulumi:providers:rabbitmq",
            {"password": "a", "x": "[secret]"},
            {"password": "b", "x": "[secret]"},
        ),
        {"op": "delete", "urn": f"{PREFIX}z:index:Thing::c"},
    ]

    assert describe_steps(steps, ()) == [
        "delete z:index:Thing c",
        "update gcp:Job it (template.containers[0].envs[RATE]: 5 -> 6; "
        "template.containers[0].image: job:1 -> job:2)",
        "update pulumi:providers:rabbitmq it (password: changed; x: changed)",
        "create my:index:Thing a, b",
    ]
    assert "job:" not in "".join(describe_steps(steps, ["republisher"]))


def test_a_whole_up_stores_the_copy_that_deploy_would_and_a_failed_one_stores_none(site, emulator):
    site.add_org(1, "one")
    site.env["PUBSUB_EMULATOR_HOST"] = emulator
    topics = {"errorsTopic": {"create": True}, "requestTopics": [{"name": "requests", "create": True}]}
    google = {"project": f"p-{site.vhost[5:]}", "region": "europe-west1", "image": "job:1", **topics}
    site.configure(republisher=google, retryPolicy={"priority": 11})
    site.pulumi("config", "set", "--secret", "--path", "retryPolicy.shadow[0]", "hunter2")
    site.up()
    assert "Nothing to change." in site.orgpipes("deploy", "--preview").stdout

    site.configure(retryLimit=1, republisher=google | {"image": "job:2", "inputTopic": "inputs"})
    assert site.up(check=False, env={"PUBSUB_EMULATOR_HOST": "127.0.0.1:1"}).returncode
    site.configure(republisher=google | {"image": "job:2"})
    site.pulumi("config", "set", "--secret", "--path", "retryPolicy.shadow[0]", "hunter3")
    seen = text(site.orgpipes("deploy", "--preview"))

    assert seen.splitlines()[:3] == [
        "retryLimit: 0 -> 1, for org 1 (one)",
        "retryPolicy: changed, for org 1 (one)",
        "republisher.image: job:1 -> job:2",
    ]
    assert "Job job (template.template.containers[0].image: job:1 -> job:2)" in seen
    assert "hunter" not in seen + json.dumps(site.outputs())
