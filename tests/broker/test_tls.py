"""The broker and Postgres behind a private authority. The certificate holds localhost, and not 127.0.0.1."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from orgpipes import proca
from orgpipes.broker.amqp import AmqpConnection
from orgpipes.broker.survey import survey
from orgpipes.config.stack import parse
from orgpipes.sandbox import postgres, rabbitmq
from orgpipes.sandbox.processes import Processes, free_port
from orgpipes.sandbox.programs import install
from orgpipes.sandbox.servers import Servers
from tests.broker.support import refusal
from tests.support.site import eventually

BROKER_CONFIG = """\
listeners.ssl.1 = 127.0.0.1:{amqps_port}
ssl_options.certfile = {folder}/server.pem
ssl_options.keyfile = {folder}/server.key
management.ssl.ip = 127.0.0.1
management.ssl.port = {https_port}
management.ssl.certfile = {folder}/server.pem
management.ssl.keyfile = {folder}/server.key
"""


@dataclass(frozen=True)
class TlsServers(Servers):
    folder: Path
    amqps_port: int
    https_port: int

    def env(self, database, vhost, host="localhost", authority="ours.pem"):
        authority = self.folder / authority
        database_url = self.postgres.url(database).replace("127.0.0.1", host)
        return super().env(database, vhost) | {
            "DATABASE_URL": f"{database_url}?sslmode=verify-full&sslrootcert={authority}",
            "RABBITMQ_ENDPOINT": f"https://{host}:{self.https_port}",
            "AMQP_URL": f"amqps://sandbox:{self.rabbitmq.password}@{host}:{self.amqps_port}/{vhost}",
            "RABBITMQ_CACERT": str(authority),
        }


def make_certificates(folder):
    """Make two authorities as `openssl req` makes them unless told more, and a server's certificate."""
    openssl = install("postgresql=17") / "bin/openssl"
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-noenc"]
    signed = ["-CA", "ours.pem", "-CAkey", "ours.key", "-addext", "subjectAltName=DNS:localhost"]
    signed += ["-addext", "basicConstraints=CA:FALSE"]
    for name, more in (("ours", []), ("theirs", []), ("server", signed)):
        files = ["-subj", f"/CN={name}", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run([openssl, "req", "-x509", *key, *files, *more], cwd=folder, check=True)
    if os.geteuid() == 0:  # Postgres then runs as nobody, and must own its key
        shutil.chown(folder / "server.key", "nobody")
        (folder / "server.pem").chmod(0o644)


@pytest.fixture(scope="module")
def servers():
    with Processes.create() as processes:
        folder = processes.folder
        make_certificates(folder)
        ssl = {"ssl": "on", "ssl_cert_file": f"{folder}/server.pem", "ssl_key_file": f"{folder}/server.key"}
        ports = {"amqps_port": free_port(), "https_port": free_port()}
        broker = rabbitmq.start(processes, more_config=BROKER_CONFIG.format(folder=folder, **ports))
        yield TlsServers(postgres.start(processes, ssl), broker, folder, **ports)


def config_for(site, env=(), **changes):
    variables = site.servers.env(site.database, site.vhost, **changes) | dict(env)
    return parse("orgpipes", {"orgpipes:vhost": site.vhost}, variables)


def test_one_authority_serves_a_deploy_and_a_release(site):
    site.add_org(1, custom_action_deliver=True)
    site.configure(retryDelaySeconds=3600)
    site.up()
    assert site.routes() == {("org.1.deliver", "cus.1.deliver")}

    channel = site.channel()
    channel.basic_publish("org.1.deliver", "petition.delta", b"signature")
    channel.basic_reject(channel.basic_get("cus.1.deliver")[0].delivery_tag, requeue=False)
    eventually(lambda: site.depth("org.1.fail") == 1)
    site.orgpipes("retries", "release", "--org", "1", "--apply")
    assert (site.depth("org.1.fail"), site.depth("cus.1.deliver")) == (0, 1)


def test_a_wrong_authority_is_named_on_each_way(site):
    config = config_for(site, authority="theirs.pem")
    api = refusal(survey, config.management)
    assert "not trusted (unable to get local issuer certificate)" in api and "RABBITMQ_CACERT" in api
    amqp = refusal(AmqpConnection, config.amqp)
    assert "certificate verify failed" in amqp and "RABBITMQ_CACERT" in amqp
    database = refusal(proca.read, config.database)
    assert "certificate verify failed" in database and "sslrootcert=FILE" in database

    assert "is not trusted" in refusal(survey, config_for(site, {"RABBITMQ_CACERT": ""}).management)
    assert survey(config_for(site, {"RABBITMQ_INSECURE": "true"}, authority="theirs.pem").management).version


def test_a_wrong_host_name_is_named_on_each_way(site):
    config = config_for(site, host="127.0.0.1")
    assert "its certificate is for another host name" in refusal(survey, config.management)
    assert "certificate is not valid for '127.0.0.1'" in refusal(AmqpConnection, config.amqp)
    assert 'does not match host name "127.0.0.1"' in refusal(proca.read, config.database)


@pytest.mark.parametrize("file", ["missing.pem", "ours.key"])
def test_an_authority_file_that_is_missing_or_no_certificate_is_named(site, file):
    config = config_for(site, authority=file)
    assert "RABBITMQ_CACERT or rabbitmq:cacertFile must be the path" in refusal(survey, config.management)
    assert "Check RABBITMQ_CACERT" in refusal(AmqpConnection, config.amqp)
    assert "sslrootcert=FILE" in refusal(proca.read, config.database)


def test_the_wrong_scheme_for_a_port_gets_the_usual_ports(site, servers):
    for endpoint in (
        f"http://localhost:{servers.https_port}",
        f"https://localhost:{servers.rabbitmq.api_port}",
    ):
        message = refusal(survey, config_for(site, {"RABBITMQ_ENDPOINT": endpoint}).management)
        assert "15672 for http and 15671 for https" in message
