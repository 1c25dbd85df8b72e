import pytest

from orgpipes.errors import Refusal
from orgpipes.routes import ROUTES
from orgpipes.topology.fleet import password_of
from tests.topology.support import SECRET, config, delivering, fleet

EXTRA = lambda *names: {"orgs": {"7": {"extraQueues": [{"name": name} for name in names]}}}  # noqa: E731


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"retryDelay": 5}, "Unknown key 'retryDelay'; the nearest known one is 'retryDelaySeconds'"),
        ({"orgs": {"7": {"clent": True}}}, "orgs.7: unknown key 'clent'; the nearest known one is 'client'"),
        ({"rabbitmq:endpiont": "x"}, "the nearest is 'rabbitmq:endpoint'"),
        ({"retryDelaySeconds": 0}, "retryDelaySeconds: Input should be greater than or equal to 1"),
        ({"retryDelaySeconds": "30s"}, "retryDelaySeconds: Input should be a valid integer"),
        ({"orgs": {"acme": {}}}, "orgs.acme: orgs are listed by their numeric id"),
        ({"orgs": "7"}, "orgs is a block"),
        ({"orgs": {"7": {"clientLogins": 2}}}, "pulumi config set --path 'orgs.7.clientLogins[0]' VALUE"),
        (
            {"orgs": {"7": {"extraQueues": [{"name": "cus.7.a", "exchanges": "deliver"}]}}},
            "--path 'orgs.7.extraQueues[0].exchanges[0]' VALUE",
        ),
        ({"orgs": {"7": "client"}}, "orgs.7: it is a block"),
        ({"vhost": "a@b"}, "has no @"),
        (
            {"retryBackoff": [{"depth": 9, "delaySeconds": 60}, {"depth": 5, "delaySeconds": 90}]},
            "greater depth",
        ),
        ({"retryPolicy": {"carry": {"max-length": 5}}}, "max-length can discard waiting messages"),
        ({"retryPolicy": {"carry": {"message-ttl": 5}}}, "set retryDelaySeconds instead"),
        (EXTRA("cus.8.confirmed"), "must be cus.7.NAME or wrk.7.NAME"),
        (EXTRA("cus.7.deliver"), "cus.7.deliver is declared already"),
        (EXTRA("cus.7.a", "cus.7.a"), "cus.7.a is declared already"),
        *(
            ({"orgs": {"7": {"extraQueues": [{"name": "cus.7.a", "keys": keys}]}}}, message)
            for keys, message in (
                ([], "at least one key"),
                ([""], "not a binding key"),
                (["a*"], "not a binding key"),
                (["#.#.#"], "more than two #"),
            )
        ),
        *((EXTRA(route.queue.replace("N", "7")), "is declared already") for route in ROUTES),
        ({"orgs": {"7": {"client": True}}, "clientSecret": "hunter2"}, "32 characters or more"),
    ],
)
def test_invalid_config_is_refused_with_the_key_and_the_way_out(keys, message):
    with pytest.raises(Refusal) as refusal:
        config(databaseUrl="postgres://u:hunter2@h/d", **keys)
    assert message in str(refusal.value)
    assert "hunter2" not in str(refusal.value)


def test_config_wins_over_variables_and_an_empty_key_does_not():
    environ = {
        "DATABASE_URL": "variable",
        "AMQP_URL": "variable",
        "RABBITMQ_USERNAME": "u",
        "RABBITMQ_PASSWORD": "p",
    }
    parsed = config(environ, databaseUrl="key", amqpUrl="", republisher={}, **{"rabbitmq:password": "q"})
    assert parsed.settings.database_url.get_secret_value() == "key"
    assert parsed.settings.amqp_url.get_secret_value() == "variable"
    assert (parsed.provider["username"], parsed.provider["password"]) == ("u", "q")
    assert parsed.settings.republisher is None


def test_a_list_that_was_set_as_text_is_a_list():
    assert config(orgs={"7": {"clientLogins": "[1, 2]"}}).settings.orgs[7].client_logins == (1, 2)


def test_the_removal_override_must_be_a_number():
    with pytest.raises(Refusal, match="ORGPIPES_ALLOW_REMOVAL is 'yes'"):
        config({"ORGPIPES_ALLOW_REMOVAL": "yes"})


def test_a_client_password_never_changes_between_releases():
    """printf proca/7/1 | openssl dgst -sha256 -hmac SECRET"""
    configured = config(clientSecret=SECRET, orgs={"7": {"client": True}})
    (login,) = fleet(delivering([7]), configured).orgs[7].logins
    password = password_of(login, configured.settings)
    assert password == "1d02061c10763380bbb6bbb2733d2897fb149c15605c9b32168d518bd0cfa2c0"
