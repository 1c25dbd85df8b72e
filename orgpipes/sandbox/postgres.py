"""A throwaway Postgres on loopback, with a database shaped like Proca's and orgs to fill it."""

import os
import pwd
import secrets
import signal
import subprocess
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, Literal

import psycopg
from psycopg import Connection, sql

from orgpipes.errors import Refusal
from orgpipes.sandbox.processes import Processes, free_port
from orgpipes.sandbox.programs import install

SETTINGS = {
    "listen_addresses": "127.0.0.1",
    "unix_socket_directories": "",
    "fsync": "off",
    "synchronous_commit": "off",
    "full_page_writes": "off",
    "shared_buffers": "32MB",
}


@dataclass(frozen=True)
class Postgres:
    port: int
    password: str

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://sandbox:{self.password}@127.0.0.1:{self.port}/{database}"

    def connect(self, database: str = "postgres") -> psycopg.Connection[Any]:
        # Spelled out, or the user's PGHOSTADDR, PGSSLMODE and PGOPTIONS would apply.
        return psycopg.connect(
            self.url(database), autocommit=True, hostaddr="127.0.0.1", sslmode="disable", options=""
        )


def start(processes: Processes, more_settings: dict[str, str] | None = None) -> Postgres:
    programs = install("postgresql=17") / "bin"
    server = Postgres(free_port(), secrets.token_hex(12))
    home = processes.folder / "postgres"
    home.mkdir(0o700)
    (home / "password").write_text(server.password)
    options: dict[str, Any] = {"env": {"PATH": os.defpath, "LC_ALL": "C"}}
    if os.geteuid() == 0:  # Postgres refuses to run as root
        nobody = pwd.getpwnam("nobody")
        options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
        for path in (home, home / "password"):
            os.chown(path, nobody.pw_uid, nobody.pw_gid)
    flags = ["--username=sandbox", "--pwfile=password", "--auth=scram-sha-256", "-EUTF8", "--no-sync", "data"]
    try:
        subprocess.run([programs / "initdb", *flags], cwd=home, capture_output=True, check=True, **options)
    except PermissionError:
        raise Refusal(
            f"Postgres runs as the user nobody, who cannot run {programs}/initdb. "
            "Set ORGPIPES_SANDBOX_CACHE to a folder that everyone can read."
        ) from None
    except subprocess.CalledProcessError as error:
        raise Refusal(f"Postgres's initdb failed: {error.stderr.decode(errors='replace')}") from None
    settings = SETTINGS | {"port": str(server.port)} | (more_settings or {})
    arguments = [f"--{key}={value}" for key, value in settings.items()]
    # SIGQUIT is as quick as SIGKILL, and frees the shared memory.
    processes.spawn(
        "postgres", [programs / "postgres", "-D", home / "data", *arguments], signal.SIGQUIT, **options
    )
    processes.wait_for("postgres", lambda: server.connect().close(), psycopg.OperationalError)
    return server


SINCE_2023 = "ALTER TABLE campaigns ADD supporter_confirm boolean, ADD action_confirm boolean"
SERVICE_PASSWORD = "service-secret"
SAMPLE_ORGS: dict[str, dict[str, Any]] = {
    "instance": {"email": "ses", "event": "webhook"},
    "clean-rivers": {"email": "mailjet", "supporter_confirm": True, "custom_action_deliver": True},
    "fair-wages": {"push": "sqs", "event": "sqs", "action_schema_version": 1},
    "open-libraries": {"custom_supporter_confirm": True, "custom_action_confirm": True},
}


def create_database(server: Postgres, name: str, schema: Literal["current", "2023"] = "current") -> None:
    with server.connect() as admin:
        admin.execute(sql.SQL("CREATE DATABASE {} STRATEGY file_copy").format(sql.Identifier(name)))
    with server.connect(name) as database:
        database.execute(files(__package__).joinpath("schema.sql").read_bytes())
        if schema == "current":
            database.execute(SINCE_2023)


def add_org(database: Connection[Any], id: int, name: str | None = None, **values: Any) -> None:
    name = f"org-{id}" if name is None else name
    with database.transaction():
        database.execute("INSERT INTO orgs (id, name, title) VALUES (%s, %s, %s)", (id, name, name))
        database.execute("SELECT setval('orgs_id_seq', greatest(max(id), 1)) FROM orgs")
        set_org(database, id, **values)


def set_org(database: Connection[Any], id: int, **values: Any) -> None:
    """Set columns in one transaction. `email`, `push` and `event` take a service's name, or None."""
    with database.transaction():
        for column, value in values.items():
            if column in ("email", "push", "event"):
                column = f"{column}_backend_id"
                value = _add_service(database, id, value) if value else None
            update = sql.SQL("UPDATE orgs SET {} = %s WHERE id = %s").format(sql.Identifier(column))
            if not database.execute(update, (value, id)).rowcount:
                raise LookupError(f"no org {id}")


def _add_service(database: Connection[Any], org: int, name: str) -> int:
    insert = "INSERT INTO services (name, org_id, password) VALUES (%s, %s, %s) RETURNING id"
    return int(database.execute(insert, (name, org, SERVICE_PASSWORD)).fetchall()[0][0])


def seed(database: Connection[Any]) -> None:
    for id, (name, values) in enumerate(SAMPLE_ORGS.items(), start=1):
        add_org(database, id, name, **values)
    database.execute("INSERT INTO campaigns (name, org_id) VALUES ('save-the-delta', 2)")
    database.execute("INSERT INTO action_pages (name, org_id, campaign_id) VALUES ('delta/en', 2, 1)")
