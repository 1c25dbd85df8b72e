import json
import re
import shlex
import time
from contextlib import chdir
from datetime import UTC, datetime, timedelta
from subprocess import CompletedProcess
from unittest.mock import patch

import pika
import pytest
from typer.testing import CliRunner

from orgpipes.broker import writer
from orgpipes.broker.management import Management
from orgpipes.broker.survey import survey
from orgpipes.cli.app import app
from orgpipes.config.stack import parse
from orgpipes.errors import Refusal
from orgpipes.messages import reader
from orgpipes.stack.command import Engine
from orgpipes.topology import safeguards
from tests.broker.support import add_user, consuming
from tests.support.proca import declare
from tests.support.site import build_parser_once, eventually


class Broker:
    """A site's vhost, seen through a client of the tests' own."""

    def __init__(self, site):
        self.site, self.channel = site, site.channel()

    def org(self, org, *queues):
        declare(self.channel, org, *(("deliver", queue) for queue in queues or ["cus.N.deliver"]))

    def unroute(self, org):
        """What a deploy does to an org whose flags are off."""
        for source, queue, key in self.site.bindings():
            if source in (f"org.{org}.deliver", f"org.{org}.event"):
                self.channel.queue_unbind(queue, source, key)

    def put(self, queue, *bodies, **properties):
        self.publish("", queue, *bodies, **properties)

    def flood(self, queue, bodies):
        """Fills an empty queue, without waiting for each confirm."""
        with self.channel.connection.channel() as unconfirmed:
            for body in bodies:
                unconfirmed.basic_publish("", queue, body, pika.BasicProperties(delivery_mode=2))
        self.expect(queue, len(bodies))

    def reject(self, queue, number=1):
        """Rejects the first messages, and waits until the fail queue has them."""
        fail = f"org.{queue.split('.')[1]}.fail"
        before = self.site.depth(fail)
        for _ in range(number):
            self.channel.basic_reject(self.get(queue)[0].delivery_tag, requeue=False)
        self.expect(fail, before + number)

    def fail(self, queue, *bodies, **properties):
        self.put(queue, *bodies, **properties)
        self.reject(queue, len(bodies))

    def plant(self, queue, *bodies, retries=1, days=0):
        """Waiting messages with a past that would take too long to live through."""
        then = datetime.now(UTC) - timedelta(days=days)
        death = {"queue": queue, "reason": "rejected", "count": retries, "time": then}
        death |= {"exchange": "", "routing-keys": ["petition.delta"]}
        properties = pika.BasicProperties(delivery_mode=2, headers={"x-death": [death]})
        fail = f"org.{queue.split('.')[1]}.fail"
        before, unconfirmed = self.site.depth(fail), self.channel.connection.channel()
        for body in bodies:
            unconfirmed.basic_publish(fail, queue, body, properties)
        self.expect(fail, before + len(bodies))

    def get(self, queue):
        return eventually(lambda: (got := self.channel.basic_get(queue))[0] and got, timeout=60)

    def expect(self, queue, depth):
        eventually(lambda: self.site.depth(queue) == depth, timeout=60)

    def drain(self, queue, number):
        """The bodies, in order, of a queue that must hold exactly that many."""
        self.expect(queue, number)
        bodies = []
        with self.channel.connection.channel() as channel:
            for _, _, body in channel.consume(queue, auto_ack=True, inactivity_timeout=60) if number else ():
                bodies.append(body.decode())
                if len(bodies) == number:
                    break
        return bodies

    def policy(self, pattern, definition, name="test"):
        body = {"pattern": pattern, "definition": definition, "apply-to": "queues"}
        self.site.api.put(f"policies/{self.site.vhost}/{name}", json=body).raise_for_status()

    def lift_delivery_limit(self, pattern):
        body = {"pattern": pattern, "definition": {"delivery-limit": 10**9}, "apply-to": "quorum_queues"}
        self.site.api.put(f"operator-policies/{self.site.vhost}/lifted", json=body).raise_for_status()

    def consumer(self, queue, handle, prefetch=10):
        return consuming(self.site, [queue], handle, prefetch)

    def mail_to_targets(self, org):
        """The second retry loop that current Proca declares."""
        work, fail, retry = f"wrk.{org}.mtt", f"org.{org}.mtt.fail", f"org.{org}.mtt.retry"
        self.channel.exchange_declare(fail, "fanout", durable=True)
        self.channel.exchange_declare(retry, "direct", durable=True)
        arguments = {"x-dead-letter-exchange": retry, "x-message-ttl": 1_800_000}
        self.channel.queue_declare(fail, durable=True, arguments=arguments)
        self.channel.queue_bind(fail, fail, "")
        arguments = {"x-dead-letter-exchange": fail, "x-dead-letter-routing-key": work}
        self.channel.queue_declare(work, durable=True, arguments=arguments)
        self.channel.queue_bind(work, retry, work)

    def delay(self, org, milliseconds):
        """Waits for the queue to take the policy up, which a quorum queue does in its own time."""
        self.policy(rf"^org\.{org}\.fail$", {"message-ttl": milliseconds})
        url = f"queues/{self.site.vhost}/org.{org}.fail"
        wanted = f"'message-ttl': {milliseconds}"
        eventually(lambda: re.search(rf"{wanted}\b", str(self.site.api.get(url).json())), 60)
        time.sleep(0.2)

    @staticmethod
    def impatient():
        """For a command that is meant to give up on a queue that another client has."""
        return patch.multiple(reader, BUSY_SECONDS=0.3, CONSUMER_SECONDS=0.3)

    def stall(self, queue, seconds):
        """Keeps a quorum queue from answering, as a slow disk does."""
        process = f"'{self.site.vhost}_{queue}'"
        self.site.servers.rabbitmq.rabbitmqctl(
            "eval", f"sys:suspend({process}), timer:apply_after({seconds * 1000}, sys, resume, [{process}])."
        )

    def names(self, kind):
        rows = self.site.api.get(f"{kind}/{self.site.vhost}").raise_for_status().json()
        return {row["name"] for row in rows if row["name"][:4] in ("org.", "cus.", "wrk.")}

    def catch_unrouted(self, **arguments):
        """What a deploy declares for `catchUnrouted`."""
        arguments = arguments or {"x-queue-type": "classic"}
        self.channel.exchange_declare("orgpipes.unrouted", "fanout", durable=True)
        self.channel.queue_declare("orgpipes.unrouted", durable=True, arguments=arguments)
        self.channel.queue_bind("orgpipes.unrouted", "orgpipes.unrouted", "")
        policy = {
            "pattern": r"^org\.[0-9]+\.(confirm\.(supporter|action)|retry)$",
            "definition": {"alternate-exchange": "orgpipes.unrouted"},
            "apply-to": "exchanges",
        }
        self.site.api.put(f"policies/{self.site.vhost}/orgpipes-unrouted", json=policy).raise_for_status()

    def keep_dead_letters(self, *orgs):
        """Has the product declare its objects for dead letters, without a deploy's retry delay."""
        config = self.config()
        shared = safeguards.shield_policies(config.settings.retry_policy, self.live())
        own = [value for org in orgs for value in safeguards.dead_letter_objects(org)]
        with Management(config.management) as api:
            assert writer.add(api, [*shared, *own]) == []

    def expire(self, queue, *bodies, org=None):
        """Has RabbitMQ dead-letter these with no rejection, and waits until the fail queue has them."""
        fail = f"org.{org or queue.split('.')[1]}.fail"
        before = self.site.depth(fail)
        self.put(queue, *bodies, expiration="0")
        self.expect(fail, before + len(bodies))

    def publish(self, exchange, key, *bodies, **properties):
        for body in bodies:
            self.channel.basic_publish(
                exchange, key, body, pika.BasicProperties(delivery_mode=2, **properties)
            )

    def log_in_as(self, tags, may_read=".*"):
        """Has the commands use a new user with these tags, for the management API and for AMQP."""
        user = add_user(self.site, "on-call", tags, read=may_read)["username"]
        url = f"amqp://{user}:p@127.0.0.1:{self.site.servers.rabbitmq.amqp_port}"
        self.site.env |= {"AMQP_URL": url, "RABBITMQ_USERNAME": user, "RABBITMQ_PASSWORD": "p"}

    def config(self, env=None, **keys):
        keys = {f"orgpipes:{key}": json.dumps(value) for key, value in keys.items()}
        return parse("orgpipes", keys | {"orgpipes:vhost": self.site.vhost}, env or self.site.env)

    def live(self):
        return survey(self.config().management)

    def orgpipes(self, *arguments, code=0, env=None):
        """In this process and without Pulumi, which saves a second; `site.orgpipes` runs the real command."""
        env = {name: value for name, value in (self.site.env | (env or {})).items() if value is not None}
        with chdir(self.site.dir), patch.object(Engine, "config", lambda _: self.config(env)):
            done = CliRunner().invoke(app, [str(argument) for argument in arguments])
        if isinstance(done.exception, Refusal):
            result = CompletedProcess(arguments, 2, done.stdout, f"{done.stderr}error: {done.exception}\n")
        elif done.exception is None or isinstance(done.exception, SystemExit):
            result = CompletedProcess(arguments, done.exit_code, done.stdout, done.stderr)
        else:
            raise done.exception
        assert result.returncode == code, result.stdout + result.stderr
        return result

    def follow(self, text, code=0):
        """Runs the last command that this output gives as a remedy, exactly as it is printed."""
        *_, (setting, command) = re.findall(r"(?:(ORGPIPES_\S+) )?orgpipes (.+)", text)
        env = dict([setting.split("=")]) if setting else None
        return self.orgpipes(*shlex.split(command), code=code, env=env)

    def retries(self, *arguments, code=0):
        return json.loads(self.orgpipes("retries", *arguments, "--format", "json", code=code).stdout)

    def refusal(self, *arguments, env=None):
        return self.orgpipes(*arguments, code=2, env=env).stderr

    @staticmethod
    def audit(stderr):
        lines = [json.loads(line) for line in stderr.splitlines() if line.startswith('{"audit"')]
        return [(line["action"], line["org"], line["queue"], line["count"]) for line in lines]


@pytest.fixture
def broker(site, monkeypatch):
    monkeypatch.setattr("typer.testing._get_command", build_parser_once)
    monkeypatch.setattr(reader, "BUSY_SECONDS", 30)  # a quorum queue learns late that a reader has left
    broker = Broker(site)
    if site.api.get(f"vhosts/{site.vhost}").json().get("default_queue_type") == "quorum":
        broker.lift_delivery_limit(".*")
    return broker


@pytest.fixture
def quorum(site, broker):
    """Whatever the other tests run on, here the vhost's queues are quorum queues."""
    site.api.put(f"vhosts/{site.vhost}", json={"default_queue_type": "quorum"}).raise_for_status()
    broker.lift_delivery_limit(r"\.fail$")  # as a deploy does
    return broker


@pytest.fixture
def classic(site, broker):
    site.api.put(f"vhosts/{site.vhost}", json={"default_queue_type": "classic"}).raise_for_status()
    return broker
