"""A real standby of the sandbox's Postgres, read by a role with no monitoring rights."""

import os
import pwd
import signal
import subprocess
from dataclasses import replace

import psycopg
import pytest

from orgpipes import proca
from orgpipes.config.stack import DatabaseSettings
from orgpipes.sandbox.postgres import SETTINGS
from orgpipes.sandbox.processes import Processes, free_port
from orgpipes.sandbox.programs import install
from tests.support.site import eventually
from tests.topology.support import text


@pytest.fixture
def standby(site):
    primary, programs = site.servers.postgres, install("postgresql=17") / "bin"
    server = replace(primary, port=free_port())
    options = {"env": {"PATH": os.defpath, "LC_ALL": "C"}}
    with Processes.create() as processes:
        data = processes.folder / "standby"
        data.mkdir(0o700)
        if os.geteuid() == 0:
            nobody = pwd.getpwnam("nobody")
            options |= {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(data, nobody.pw_uid, nobody.pw_gid)
        copy = [programs / "pg_basebackup", "-d", primary.url(), "-D", data, "-RN", "--checkpoint=fast"]
        subprocess.run(copy, cwd=data, check=True, **options)
        settings = [f"--{key}={value}" for key, value in (SETTINGS | {"port": server.port}).items()]
        processes.spawn("standby", [programs / "postgres", "-D", data, *settings], signal.SIGQUIT, **options)
        processes.wait_for("standby", lambda: server.connect().close(), psycopg.OperationalError)
        yield server


def test_a_standby_removes_only_while_it_is_known_to_be_current(site, standby):
    role = f"reader_{site.database}"
    site.sql(f"CREATE ROLE {role} LOGIN PASSWORD 'p'")
    site.sql(proca.GRANTS.replace("TO orgpipes", f"TO {role}"))
    url = f"postgresql://{role}:p@127.0.0.1:{standby.port}/{site.database}"
    env = {"DATABASE_URL": url}

    def on_standby(statement):
        with standby.connect(site.database) as connection:
            return connection.execute(statement).statusmessage

    def stale_reason():
        return proca.read(DatabaseSettings(url)).stale_reason

    site.add_org(1)
    site.add_org(2, push="sqs")
    eventually(lambda: on_standby("SELECT FROM orgs WHERE push_backend_id IS NOT NULL") == "SELECT 1")
    assert stale_reason() == ""
    on_standby("SELECT pg_wal_replay_pause()")
    site.set_org(1, custom_action_deliver=True)
    site.set_org(2, push=None)
    site.add_org(3, custom_action_deliver=True)
    site.orgpipes("deploy")

    stale = site.orgpipes("deploy", env=env)
    assert "[stale-standby] the database is a standby that may be behind: its replay is paused" in text(stale)
    primarys = {("org.1.deliver", "cus.1.deliver"), ("org.3.deliver", "cus.3.deliver")}
    assert site.routes() == {*primarys, ("org.2.deliver", "wrk.2.sqs")}

    on_standby("SELECT pg_wal_replay_resume()")
    eventually(lambda: on_standby("SELECT FROM orgs WHERE custom_action_deliver") == "SELECT 2")
    assert "stale-standby" not in text(site.orgpipes("deploy", env=env))
    assert site.routes() == primarys

    on_standby("ALTER SYSTEM SET primary_conninfo = ''")
    on_standby("SELECT pg_reload_conf()")
    eventually(lambda: stale_reason() == "it is not streaming from a primary")
