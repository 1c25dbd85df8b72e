import socket
from importlib.resources import files
from urllib.parse import urlsplit

import pytest

from orgpipes import proca
from orgpipes.config.stack import DatabaseSettings
from orgpipes.errors import Refusal
from orgpipes.plan.gather import routes_to_keep_now
from orgpipes.routes import Org
from orgpipes.sandbox.postgres import SINCE_2023
from orgpipes.topology.values import Binding
from tests.topology.support import config

CREATED = "2021-02-03T04:05:06"


def read(url, **settings):
    return proca.read(DatabaseSettings(url, **settings))


def refusal(url):
    with pytest.raises(Refusal) as caught:
        read(url)
    return str(caught.value)


def reader(site, grants):
    """The URL of a role with only these grants."""
    role = f"reader_{site.database}"
    site.sql(f"CREATE ROLE {role} LOGIN PASSWORD 'hunter2'")
    site.sql(grants.replace("TO orgpipes", f"TO {role}"))
    return f"postgres://{role}:hunter2@127.0.0.1:{urlsplit(site.env['DATABASE_URL']).port}/{site.database}"


@pytest.mark.parametrize("schema", ["current", "2023"])
def test_a_role_with_only_the_documented_columns_reads_both_schemas(make_site, schema):
    site = make_site(schema)
    site.add_org(1, "Acme", email="ses", push="sqs", action_schema_version=1, inserted_at=CREATED)
    site.add_org(2**40, "b", custom_event_deliver=True, inserted_at=CREATED)
    site.sql("UPDATE orgs SET event_backend_id = (SELECT id FROM services WHERE name = 'sqs') WHERE id > 1")
    grants = (
        proca.GRANTS.replace(", supporter_confirm, action_confirm", "") if schema == "2023" else proca.GRANTS
    )

    assert read(reader(site, grants)).orgs == (
        Org(
            id=1,
            name="Acme",
            action_schema_version=1,
            has_email_backend=True,
            push_backend="sqs",
            inserted_at=CREATED,
        ),
        Org(id=2**40, name="b", custom_event_deliver=True, event_backend="sqs", inserted_at=CREATED),
    )


def test_every_field_of_an_org_is_read(site):
    site.add_org(1)
    assert read(site.env["DATABASE_URL"]).orgs[0].model_fields_set == Org.model_fields.keys()


def test_only_a_campaign_that_the_org_owns_turns_its_confirmation_on(site):
    for id in (1, 2, 3):
        site.add_org(id)
    site.sql("INSERT INTO campaigns (id, org_id, supporter_confirm) VALUES (1, 1, true), (2, 1, true)")
    site.sql("INSERT INTO campaigns (id, org_id, supporter_confirm) VALUES (3, 2, NULL), (4, NULL, true)")
    site.sql("INSERT INTO action_pages (org_id, campaign_id) VALUES (3, 1), (3, 1), (3, 3), (NULL, 1)")

    database = read(site.env["DATABASE_URL"])

    assert [org.campaign_supporter_confirm for org in database.orgs] == [True, False, False]
    assert [(page.campaign_id, page.owner, page.org) for page in database.placements] == [(1, 1, 3)]


def test_the_creation_time_reads_the_same_in_any_date_style_zone_or_column_type(site):
    site.add_org(1, inserted_at=CREATED)
    site.sql(f"ALTER DATABASE {site.database} SET DateStyle = 'SQL, DMY'")
    site.sql(f"ALTER DATABASE {site.database} SET TimeZone = 'Asia/Tokyo'")
    assert read(site.env["DATABASE_URL"]).orgs[0].inserted_at == CREATED
    site.sql("ALTER TABLE orgs ALTER inserted_at TYPE timestamptz USING inserted_at AT TIME ZONE 'UTC'")
    assert read(site.env["DATABASE_URL"]).orgs[0].inserted_at == CREATED


def test_the_creation_time_needs_neither_its_grant_nor_its_column(site):
    site.add_org(1, "a")
    assert read(reader(site, proca.GRANTS.replace("inserted_at, ", ""))).orgs == (Org(id=1, name="a"),)
    site.sql("ALTER TABLE orgs DROP inserted_at")
    assert read(site.env["DATABASE_URL"]).orgs == (Org(id=1, name="a"),)


def test_campaign_names_are_read_for_the_orgs_that_are_asked_about(site):
    for id in (1, 2, 3):
        site.add_org(id)
    site.sql("INSERT INTO campaigns (id, org_id, name) VALUES (1, 1, 'own'), (2, 2, 'joined'), (3, 1, NULL)")
    site.sql("INSERT INTO action_pages (org_id, campaign_id) VALUES (1, 1), (1, 2), (1, 2)")
    url = reader(site, proca.GRANTS)

    assert read(url, campaigns_of=frozenset({1, 3})).campaign_names == {1: ("joined", "own")}
    assert read(url).campaign_names == {}


@pytest.mark.parametrize(
    ("query", "named"),
    [
        ("pgbouncer=true", "pgbouncer"),
        ("schema=public&sslmode=require&ssl=true&pool_size=3&connection_limit=1", "schema, connection_limit"),
        ("pgbouncer=true&password=x&hunter2=y", "pgbouncer"),
    ],
)
def test_an_unknown_option_is_named(query, named):
    assert f"does not know: {named}. Remove" in refusal(f"postgres://u:hunter2@127.0.0.1:1/d?{query}")


def test_an_ecto_url_works(site):
    site.add_org(1)
    address = site.env["DATABASE_URL"].partition("://")[2].partition("?")[0]
    configured = config(databaseUrl=f" ecto://{address}?ssl=false&pool_size=10\n")
    assert len(proca.read(configured.database).orgs) == 1


def test_a_missing_grant_on_a_newer_column_is_not_taken_for_the_old_schema(site):
    site.add_org(1)
    message = refusal(reader(site, proca.GRANTS.replace(", supporter_confirm, action_confirm", "")))
    assert "permission denied for table campaigns" in message
    assert "GRANT SELECT (id, name, org_id, supporter_confirm, action_confirm) ON campaigns" in message


def test_orgs_hidden_by_row_security_are_not_taken_for_deleted(site):
    site.add_org(1)
    site.add_org(2)
    site.sql("ALTER TABLE orgs ENABLE ROW LEVEL SECURITY; CREATE POLICY one ON orgs USING (id = 1)")
    url = reader(site, proca.GRANTS)

    message = refusal(url)
    assert "row-level security on orgs," in message
    site.sql(message.partition("run: ")[2])
    assert [org.id for org in read(url).orgs] == [1, 2]


@pytest.mark.parametrize("schema", ["current", "2023"])
def test_the_grants_work_as_printed(make_site, schema):
    site = make_site(schema)
    site.add_org(1)
    url = reader(site, "GRANT SELECT (id) ON orgs TO orgpipes")
    site.sql(refusal(url).partition("The role needs:")[2])
    assert len(read(url).orgs) == 1


@pytest.mark.parametrize("query", ["", "?client_encoding=SQL_ASCII"])
def test_a_sql_ascii_database_reads_like_any_other(site, query):
    with site.servers.postgres.connect() as admin:
        admin.execute(f"DROP DATABASE {site.database} WITH (FORCE)")
        admin.execute(f"CREATE DATABASE {site.database} ENCODING 'SQL_ASCII' LOCALE 'C' TEMPLATE template0")
    site.sql(files("orgpipes.sandbox").joinpath("schema.sql").read_bytes())
    site.sql(SINCE_2023)
    site.add_org(1, "a", push="sqs", inserted_at=CREATED)
    site.sql("INSERT INTO campaigns (org_id, supporter_confirm) VALUES (1, true)")

    assert read(site.env["DATABASE_URL"].partition("?")[0] + query).orgs == (
        Org(id=1, name="a", push_backend="sqs", campaign_supporter_confirm=True, inserted_at=CREATED),
    )


def test_a_value_that_a_partial_copy_lacks_is_not_taken_for_off(site):
    site.add_org(1, push="sqs")
    url = site.env["DATABASE_URL"]
    site.sql("ALTER TABLE orgs ALTER custom_action_deliver DROP NOT NULL")
    site.sql("UPDATE orgs SET custom_action_deliver = NULL")
    assert "Org 1 has None in orgs.custom_action_deliver" in refusal(url)
    site.sql("ALTER TABLE orgs DROP CONSTRAINT orgs_push_backend_id_fkey; DELETE FROM services")
    assert "Org 1 has a backend that is not in the table services" in refusal(url)


def test_a_wrong_database_or_schema_is_named(site):
    url = site.env["DATABASE_URL"]
    assert "The database has no orgs" in refusal(url)
    assert 'database "nope" does not exist' in refusal(url.replace(site.database, "nope"))
    assert 'relation "campaigns" does not exist' in refusal(url.replace(site.database, "postgres"))
    site.sql("ALTER TABLE orgs DROP custom_event_deliver")
    assert "column o.custom_event_deliver does not exist" in refusal(url)


def test_a_server_that_never_answers_is_given_up_on(monkeypatch):
    monkeypatch.setattr(proca, "CONNECT_SECONDS", 2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        assert "timeout expired" in refusal(f"postgres://u:p@127.0.0.1:{silent.getsockname()[1]}/d")


def test_a_query_that_hangs_is_given_up_on(site, monkeypatch):
    monkeypatch.setattr(proca, "READ_SECONDS", 1)
    with site.servers.postgres.connect(site.database) as other, other.transaction():
        other.execute("LOCK orgs")
        assert "Postgres did not answer in 1 s" in refusal(site.env["DATABASE_URL"])


@pytest.mark.parametrize(
    "url",
    [
        "postgres://u:hunter2@127.0.0.1:1/d",
        "postgres://u:x@hunter2@127.0.0.1:1/d",
        "postgres://u:hunter2/x@127.0.0.1:1/d",
        "postgres://u:1/hunter2@127.0.0.1:1/d",
        "postgres://u:a?b@hunter2@127.0.0.1:1/d",
        "postgres://127.0.0.1:1/a#hunter2@127.0.0.1:1/d",
        "postgres://u:hunter2%zz@127.0.0.1:1/d",
        "postgres://u:hunter2?x@127.0.0.1:1/d",
        "postgres://u:hunter2@127.0.0..1:1/d",
        "postgres://u:1/x?hunter2=y@127.0.0.1:1/d",
        "postgres://127.0.0.1:1/d?password=x&hunter2=y",
        "postgres://127.0.0.1:1/d?secret=hunter2",
        "postgres://127.0.0.1:1/d?hunter2",
        "mysql://u:hunter2@127.0.0.1:1/d",
        "u:hunter2@127.0.0.1:1/d",
    ],
)
def test_no_error_holds_the_password(url):
    assert "hunter2" not in refusal(url)


def test_the_routes_to_keep_are_those_that_are_wanted_by_now(site):
    site.add_org(1, custom_action_deliver=True)
    site.add_org(2, push="sqs")
    configured = config(databaseUrl=site.env["DATABASE_URL"], systemDeliver=False)
    on, other = Binding("org.1.deliver", "cus.1.deliver", "#"), Binding("org.2.deliver", "wrk.2.sqs", "#")
    off, deleted = Binding("org.2.event", "wrk.2.sqs", "#"), Binding("org.9.deliver", "cus.9.deliver", "#")

    assert routes_to_keep_now(configured, [on, other]) == {on, other}
    assert routes_to_keep_now(configured, [on, off, deleted]) == {on}
    assert routes_to_keep_now(configured, []) == set()
