from itertools import product

from orgpipes.config.stack import Settings
from orgpipes.routes import Org
from orgpipes.topology.fleet import wanted_for
from orgpipes.topology.names import is_table_queue
from orgpipes.topology.values import Binding, is_table_route

FLAGS = (
    "has_email_backend",
    "supporter_confirm",
    "campaign_supporter_confirm",
    "custom_supporter_confirm",
    "custom_action_confirm",
    "custom_action_deliver",
    "custom_event_deliver",
)
BACKENDS = (None, "sqs", "webhook", "mailjet")


def expected_routes(email, confirm, campaign, supporter, action, deliver, event, push, events):
    table = {
        ("org.7.confirm.supporter", "wrk.7.email.supporter"): email and (confirm or campaign),
        ("org.7.deliver", "wrk.7.email.supporter"): email,
        ("org.7.deliver", f"wrk.7.{push}"): push in ("sqs", "webhook"),
        ("org.7.event", f"wrk.7.{events}"): events in ("sqs", "webhook"),
        ("org.7.confirm.supporter", "cus.7.confirm.supporter"): supporter,
        ("org.7.confirm.action", "cus.7.confirm.action"): action,
        ("org.7.deliver", "cus.7.deliver"): deliver,
        ("org.7.event", "cus.7.deliver"): event,
    }
    return [route for route, wanted in table.items() if wanted]


def test_every_flag_of_an_org_is_tried_here():
    assert {name for name, field in Org.model_fields.items() if field.annotation is bool} == set(FLAGS)


def test_every_combination_of_flags_gives_exactly_procas_objects():
    for *flags, push, events in product(*[(False, True)] * len(FLAGS), BACKENDS, BACKENDS):
        org = Org(id=7, push_backend=push, event_backend=events, **dict(zip(FLAGS, flags, strict=True)))
        topology, routes = wanted_for(org, Settings()), expected_routes(*flags, push, events)
        work = {queue for _, queue in routes}

        assert sorted((r.source, r.destination, r.key) for r in topology.routes) == sorted(
            [("org.7.event", "system.deliver", "system.*"), *((*route, "#") for route in routes)]
        )
        assert sorted((b.source, b.destination, b.key) for b in topology.retry_bindings) == sorted(
            [("org.7.fail", "org.7.fail", ""), *(("org.7.retry", queue, queue) for queue in work)]
        )
        assert len(topology.queues) == len(work) + 1
        assert {queue.name: dict(queue.arguments) for queue in topology.queues} == {
            "org.7.fail": {"x-dead-letter-exchange": "org.7.retry"},
            **{q: {"x-dead-letter-exchange": "org.7.fail", "x-dead-letter-routing-key": q} for q in work},
        }
        assert [(exchange.name, exchange.type) for exchange in topology.exchanges] == [
            ("org.7.confirm.supporter", "topic"),
            ("org.7.confirm.action", "topic"),
            ("org.7.deliver", "topic"),
            ("org.7.event", "topic"),
            ("org.7.fail", "fanout"),
            ("org.7.retry", "direct"),
        ]


def test_only_exact_names_from_the_table_are_ours():
    assert is_table_route(Binding("org.11.deliver", "cus.11.deliver", "#"))
    assert is_table_queue("wrk.11.email.supporter")
    for source, destination, key in [
        ("org.1.deliver", "cus.11.deliver", "#"),
        ("org.1.deliver", "cus.1.deliver", "share.*"),
        ("org.1.deliver", "cus.1.confirmed", "#"),
        ("org.1.confirm.action", "cus.1.deliver", "#"),
        ("org.01.deliver", "cus.01.deliver", "#"),
        ("org.N.deliver", "cus.N.deliver", "#"),
    ]:
        assert not is_table_route(Binding(source, destination, key))
    assert not any(map(is_table_queue, ["cus.1.confirmed", "wrk.1.mtt", "org.1.mtt.fail", "cus.1.deliver.2"]))
