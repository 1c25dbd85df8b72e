"""Reads Proca's database, in one read-only snapshot, from the fewest columns."""

import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import psycopg
from psycopg import sql
from psycopg.conninfo import conninfo_to_dict
from psycopg.rows import DictRow, dict_row, tuple_row
from pydantic import ValidationError

from orgpipes.config.stack import DatabaseSettings
from orgpipes.errors import Refusal
from orgpipes.routes import Database, Org

CONNECT_SECONDS = 10
READ_SECONDS = 20
CATCH_UP_SECONDS = 1  # for a standby to replay what it has received

_WORKED_OUT = ("campaign_supporter_confirm", "has_email_backend")
_FLAGS = [
    name for name, field in Org.model_fields.items() if field.annotation is bool and name not in _WORKED_OUT
]

GRANTS = f"""\
GRANT SELECT (id, name, inserted_at, action_schema_version,
  {", ".join(_FLAGS)},
  email_backend_id, push_backend_id, event_backend_id) ON orgs TO orgpipes;
GRANT SELECT (id, name) ON services TO orgpipes;
GRANT SELECT (id, name, org_id, supporter_confirm, action_confirm) ON campaigns TO orgpipes;
GRANT SELECT (org_id, campaign_id) ON action_pages TO orgpipes;"""

_CAMPAIGN_FLAGS = ("supporter_confirm", "action_confirm")  # older databases lack them
# information_schema hides a column that lacks a grant, which would then pass for an older schema.
# Only inserted_at may lack its grant: without it, an org is recognised by its name.
_SCHEMA = """
WITH present AS (SELECT attrelid, attname, attnum FROM pg_attribute WHERE NOT attisdropped)
SELECT EXISTS (SELECT FROM present WHERE attrelid = 'campaigns'::regclass AND attname = 'supporter_confirm')
           AS supporter_confirm,
       EXISTS (SELECT FROM present WHERE attrelid = 'campaigns'::regclass AND attname = 'action_confirm')
           AS action_confirm,
       EXISTS (SELECT FROM present WHERE attrelid = 'orgs'::regclass AND attname = 'inserted_at'
               AND has_column_privilege(attrelid, attnum, 'SELECT')) AS inserted_at,
       ARRAY(SELECT name FROM unnest(ARRAY['orgs', 'services', 'campaigns', 'action_pages']) name
             WHERE row_security_active(name)) AS with_row_security,
       quote_ident(current_user) AS role"""
# The text is compared between runs. JSON spells a time in ISO 8601, whatever the session's DateStyle.
_INSERTED_AT = sql.SQL("to_json(o.inserted_at::timestamp) #>> ARRAY[]::text[]")
_ORGS = """
SELECT o.id, coalesce(o.name::text, '') AS name, o.action_schema_version, {own_flags},
       o.email_backend_id IS NOT NULL AS has_email_backend,
       push.name::text AS push_backend, event.name::text AS event_backend,
       confirming.org_id IS NOT NULL AS campaign_supporter_confirm, {inserted_at} AS inserted_at,
       (o.push_backend_id, o.event_backend_id) IS DISTINCT FROM (push.id, event.id) AS lacks_a_service
FROM orgs o
LEFT JOIN services push ON push.id = o.push_backend_id
LEFT JOIN services event ON event.id = o.event_backend_id
LEFT JOIN (SELECT DISTINCT c.org_id FROM campaigns c WHERE {supporter_confirm}) confirming
       ON confirming.org_id = o.id
ORDER BY o.id"""
_PLACEMENTS = """
SELECT DISTINCT c.id AS campaign_id, coalesce(c.name::text, '') AS campaign_name, c.org_id AS owner,
       p.org_id AS org, {supporter_confirm} AS supporter_confirm, {action_confirm} AS action_confirm
FROM campaigns c JOIN action_pages p ON p.campaign_id = c.id
WHERE p.org_id IS NOT NULL AND ({supporter_confirm} OR {action_confirm})
ORDER BY org, campaign_id"""
_CAMPAIGN_NAMES = """
SELECT org, array_agg(name ORDER BY name) AS names
FROM (SELECT org_id AS org, name::text FROM campaigns
      UNION SELECT p.org_id, c.name::text FROM campaigns c JOIN action_pages p ON p.campaign_id = c.id) named
WHERE org = ANY(%s) AND name IS NOT NULL
GROUP BY org"""
# Any role sees whether there is a receiver. Postgres ends one after a minute of the primary's silence.
_STANDBY = """
SELECT pg_is_wal_replay_paused() AS is_paused, EXISTS (SELECT FROM pg_stat_wal_receiver) AS is_streaming,
       pg_last_wal_receive_lsn()::text AS received"""
_HAS_REPLAYED = "SELECT pg_last_wal_replay_lsn() >= %s::pg_lsn AS has_replayed"
_ECTO_ONLY = ("pool_size=", "timeout=", "idle_interval=", "queue_target=", "queue_interval=", "ssl=false")
_CERTIFICATE_REMEDY = (
    "In databaseUrl or DATABASE_URL, use a host name that the server's certificate holds, "
    "and name its authority's PEM file with sslrootcert=FILE."
)


def read(settings: DatabaseSettings) -> Database:
    parameters = _parameters(settings.url)
    try:
        with psycopg.connect(row_factory=dict_row, **parameters) as connection, _deadline(connection):
            database = _snapshot(connection, settings.campaigns_of)
    except (psycopg.errors.UndefinedTable, psycopg.errors.UndefinedColumn) as error:
        raise Refusal(
            f"Postgres says: {_first_line(error)}. "
            "Point databaseUrl or DATABASE_URL at Proca's database, migrated to July 2023 or later."
        ) from None
    except (psycopg.Error, UnicodeError) as error:
        reason = _first_line(error)
        remedy = (
            _CERTIFICATE_REMEDY
            if "certificate" in reason
            else "Check the server, and databaseUrl or DATABASE_URL."
        )
        raise Refusal(f"Cannot read Postgres: {reason}. {remedy}") from None
    if not database.orgs:
        raise Refusal(
            "The database has no orgs, which would unbind every route. "
            "Check that databaseUrl or DATABASE_URL names Proca's live database."
        )
    return database


def _snapshot(connection: psycopg.Connection[DictRow], campaigns_of: frozenset[int]) -> Database:
    connection.read_only = True
    stale_reason = _why_stale(connection)
    connection.rollback()  # the snapshot must be taken after that
    connection.isolation_level = psycopg.IsolationLevel.REPEATABLE_READ
    # With row security off, a role that may see only some rows gets an error instead of a part of them.
    connection.execute("SET LOCAL row_security = off; SET LOCAL TimeZone = 'UTC'")
    (schema,) = connection.execute(_SCHEMA)
    if tables := schema["with_row_security"]:
        raise Refusal(
            f"The role is under row-level security on {', '.join(tables)}, and a hidden row would pass for a "
            f"deleted one. As a superuser, run: ALTER ROLE {schema['role']} BYPASSRLS;"
        )
    try:
        return _read_tables(connection, schema, campaigns_of, stale_reason)
    except psycopg.errors.InsufficientPrivilege as error:
        raise Refusal(f"Postgres says: {_first_line(error)}. The role needs:\n{_grants(schema)}") from None


def _grants(schema: DictRow) -> str:
    """Write the grants for this role, and only of the columns that this database has."""
    flags = "".join(f", {flag}" for flag in _CAMPAIGN_FLAGS if schema[flag])
    grants = GRANTS.replace("org_id, supporter_confirm, action_confirm", f"org_id{flags}")
    return grants.replace("TO orgpipes", f"TO {schema['role']}")


def _read_tables(
    connection: psycopg.Connection[DictRow], schema: DictRow, campaigns_of: frozenset[int], stale_reason: str
) -> Database:
    flags = {
        flag: sql.SQL("({} IS TRUE)").format(sql.Identifier("c", flag) if schema[flag] else False)
        for flag in _CAMPAIGN_FLAGS
    }
    inserted_at = _INSERTED_AT if schema["inserted_at"] else sql.NULL
    cursor = connection.cursor(row_factory=tuple_row)
    own_flags = sql.SQL(", ").join(sql.Identifier("o", flag) for flag in _FLAGS)
    cursor.execute(sql.SQL(_ORGS).format(own_flags=own_flags, inserted_at=inserted_at, **flags))
    orgs = _orgs(tuple(column.name for column in cursor.description or ()), tuple(cursor.fetchall()))
    placements = connection.execute(sql.SQL(_PLACEMENTS).format(**flags)).fetchall()
    campaigns = connection.execute(_CAMPAIGN_NAMES, [sorted(campaigns_of)]) if campaigns_of else ()
    names = {row["org"]: row["names"] for row in campaigns}
    return Database.model_validate(
        {"orgs": orgs, "placements": placements, "campaign_names": names, "stale_reason": stale_reason}
    )


def _why_stale(connection: psycopg.Connection[DictRow]) -> str:
    """Say why a standby may lack the primary's latest changes. Gives "" for a current database."""
    if not connection.execute("SELECT pg_is_in_recovery() AS is_standby").fetchall()[0]["is_standby"]:
        return ""
    try:
        (standby,) = connection.execute(_STANDBY)
    except (psycopg.NotSupportedError, psycopg.ProgrammingError):  # some hosts withhold these functions
        return "it does not show how far it has got"
    if standby["is_paused"]:
        return "its replay is paused"
    if not standby["is_streaming"]:
        return "it is not streaming from a primary"
    deadline = time.monotonic() + CATCH_UP_SECONDS
    while not connection.execute(_HAS_REPLAYED, [standby["received"]]).fetchall()[0]["has_replayed"]:
        if time.monotonic() > deadline:
            return "it has not replayed all that it has received"
        time.sleep(0.02)
    return ""


@lru_cache(maxsize=1)
def _orgs(columns: tuple[str, ...], rows: tuple[tuple[Any, ...], ...]) -> tuple[Org, ...]:
    """Build the orgs. The last result is kept, as `watch` reads the same rows every second."""
    return tuple(_org(dict(zip(columns, row, strict=True))) for row in rows)


def _org(row: dict[str, Any]) -> Org:
    """A value that is missing or of another type is refused. Taking it for "off" would unbind a route."""
    remedy = "Check that databaseUrl or DATABASE_URL names Proca's live database, and not a partial copy."
    if row.pop("lacks_a_service"):
        raise Refusal(f"Org {row['id']} has a backend that is not in the table services. {remedy}")
    try:
        return Org.model_validate(row, strict=True)
    except ValidationError as error:
        (column,) = error.errors()[0]["loc"]
        raise Refusal(f"Org {row['id']} has {row[str(column)]!r} in orgs.{column}. {remedy}") from None


def _parameters(url: str) -> dict[str, Any]:
    if not url:
        raise Refusal(
            "No database is named. Set DATABASE_URL, or run: pulumi config set --secret databaseUrl"
        )
    if url.startswith("ecto://"):
        url = url.replace("ecto", "postgresql", 1)
    address, _, query = url.partition("?")
    options = [option for option in query.split("&") if option and not option.startswith(_ECTO_ONLY)]
    if (parameters := _parse(address, options)) is not None:
        defaults = {"connect_timeout": CONNECT_SECONDS, "application_name": "orgpipes"}
        # A SQL_ASCII database would otherwise give bytes in the place of text.
        return defaults | parameters | {"client_encoding": "utf8"}
    if unknown := _unknown_options(address, options):
        raise Refusal(
            f"The database URL has options that Postgres's client does not know: {', '.join(unknown)}. "
            "Remove them from databaseUrl or DATABASE_URL."
        )
    raise Refusal(
        "The database URL is malformed. Write postgres://USER:PASSWORD@HOST:PORT/DATABASE, "
        "with only libpq's options after it, and percent-encode any @, /, ? or % in the password."
    )


def _parse(address: str, options: list[str]) -> dict[str, Any] | None:
    """Parse a URL, or return None. libpq's own errors would quote the password."""
    try:
        parameters = conninfo_to_dict(f"{address}?{'&'.join(options)}" if options else address)
    except (ValueError, psycopg.Error):
        return None
    host, port, database = (str(parameters.get(key, "")) for key in ("host", "port", "dbname"))
    # A password with a bare @ or / ends up in these three, which a connection error would print.
    if "@" in host + database or port.strip("0123456789,"):
        return None
    return parameters


def _unknown_options(address: str, options: list[str]) -> list[str]:
    """Name the options that libpq refuses, leaving out whatever may be a part of a password."""
    if _parse(address, []) is None or any("@" in option for option in options):
        return []  # the ? may stand inside the password
    known = {option.keyword.decode() for option in psycopg.pq.Conninfo.get_defaults()}
    unknown = []
    for option in options:
        name, _, value = option.partition("=")
        if value and re.fullmatch(r"[\w.-]+", name) and name not in known and option != "ssl=true":
            unknown.append(name)
        if "password" in name:
            break  # the next & may stand inside it
    return unknown


@contextmanager
def _deadline(connection: psycopg.Connection[DictRow]) -> Iterator[None]:
    """Shut the socket down when time is up, since a frozen server enforces no statement_timeout."""
    with socket.socket(fileno=os.dup(connection.fileno())) as same_socket:
        timer = threading.Timer(READ_SECONDS, same_socket.shutdown, [socket.SHUT_RDWR])
        timer.daemon = True
        timer.start()
        try:
            yield
        except psycopg.OperationalError:
            if timer.finished.wait(0.1):
                raise Refusal(
                    f"Postgres did not answer in {READ_SECONDS} s. Look for a long lock; run again."
                ) from None
            raise
        finally:
            timer.cancel()


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0].rstrip(".")
