"""Tries all that a deploy needs: Pulumi, then the database and the broker, then the plan.

A fault skips only the checks that cannot run because of it.
"""

import json
import os
import re
import shlex
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from typing import Literal

from orgpipes import proca
from orgpipes.broker.amqp import AmqpConnection
from orgpipes.broker.management import Management
from orgpipes.broker.survey import survey
from orgpipes.checks.finding import PHASES
from orgpipes.config.stack import AmqpSettings, Config, DatabaseSettings, ManagementSettings, Settings, parse
from orgpipes.errors import Refusal
from orgpipes.plan.gather import records_before_unbinding_all, state_if_readable
from orgpipes.plan.planner import plan_for
from orgpipes.plan.steps import Snapshot
from orgpipes.report import findings
from orgpipes.routes import Database
from orgpipes.stack.command import Engine
from orgpipes.stack.state import State
from orgpipes.stack.state import parse as parse_state
from orgpipes.templates.scaffold import CONSTRAINTS_FILE, ENGINE_FILE
from orgpipes.terminal import coloured
from orgpipes.text import count, printable, some
from orgpipes.topology import names
from orgpipes.topology.live import Live

OLDEST_ENGINE = (3, 125)
BACKEND_FIX = (
    "Name the backend in PULUMI_BACKEND_URL or with `pulumi login`, and check that your login may read it.\n"
    "Choose the stack with --stack. Create a new one with `pulumi stack init NAME`."
)
SECRETS_FIX = (
    "For a passphrase, set PULUMI_CONFIG_PASSPHRASE. For Cloud KMS, enable cloudkms.googleapis.com "
    "and grant roles/cloudkms.cryptoKeyDecrypter on the key."
)
_ALSO_NOTED = {"stale-standby": "standby", "health-hidden": "broker health", "backup-broken": "backup"}
INSERTED_AT_ADVICE = (
    "The role cannot read orgs.inserted_at, so an id that now stands for another org may go unnoticed.\n"
    "Run: GRANT SELECT (inserted_at) ON orgs TO orgpipes;"
)


@dataclass(frozen=True)
class Diagnosis:
    status: Literal["ok", "note", "skip", "FAIL"]
    subject: str
    text: str  # what was found and, for a note or a failure, the fix

    def as_text(self) -> str:
        """On a terminal, the status has its colour."""
        heading = f"{self.status:<5} {self.subject:<14} "
        text = f"\n{' ' * len(heading)}".join(map(printable, self.text.split("\n")))
        return coloured(self.status, self.status) + heading.removeprefix(self.status) + text


def diagnose(engine: Engine, *, read_only: bool = False) -> Iterator[Diagnosis]:
    """With `read_only`, ask only for the rights that a preview or `verify` needs."""
    yield check_pins()
    for check in (check_engine, check_state, check_secrets):
        diagnosis = check(engine)
        yield diagnosis
        if diagnosis.status == "FAIL":
            yield from _without_config(read_only)
            return
    try:
        config = engine.config()
    except Refusal as refusal:
        yield Diagnosis("FAIL", "config", str(refusal))
        yield from _without_config(read_only)
        return
    yield Diagnosis("ok", "config", "Every key is known and valid.")
    yield check_plugins(engine, config.settings)
    yield from check_servers(config, state_if_readable(engine), read_only=read_only)
    if config.settings.republisher and not read_only:
        from orgpipes.report.doctor_google_cloud import check_google_cloud  # slow to import

        yield from check_google_cloud(config.settings.republisher, config.foreign)


def _without_config(read_only: bool) -> Iterator[Diagnosis]:
    """Try the logins that the variables hold, so that their faults show in the same run."""
    variables = {name: value for name, value in os.environ.items() if not name.startswith("ORGPIPES_")}
    config = parse("", {}, variables)
    if config.database.url:
        yield check_database(config.database)[0]
    if config.management.endpoint:
        yield check_broker_user(config.management, read_only=read_only)[0]
    yield Diagnosis("skip", "the rest", "It needs the stack's config.")


# Pulumi's side: the engine, its plugins, the pinned versions, the state and the stack's secrets.


def check_engine(engine: Engine) -> Diagnosis:
    try:
        found = replace(engine, stack=None).ask("version").strip().removeprefix("v")
    except Refusal as refusal:
        return Diagnosis("FAIL", "engine", str(refusal))
    pin = Path(ENGINE_FILE)
    pinned = pin.read_text("utf-8-sig", "replace").strip().removeprefix("v") if pin.is_file() else found
    if tuple(map(int, re.findall(r"\d+", found)[:2])) < OLDEST_ENGINE:
        oldest = ".".join(map(str, OLDEST_ENGINE))
        return Diagnosis("FAIL", "engine", f"Pulumi {found} is too old. Install {oldest} or later.")
    if found != pinned:
        return Diagnosis(
            "note", "engine", f"Pulumi {found}; the workflows install {pinned}, from {ENGINE_FILE}."
        )
    return Diagnosis("ok", "engine", f"Pulumi {found}")


def check_pins() -> Diagnosis:
    """Compare the providers with their pins. After a deploy with other ones, scheduled runs refuse."""
    constraints = Path(CONSTRAINTS_FILE)
    if not constraints.is_file():
        return Diagnosis(
            "note", "pins", f"There is no {CONSTRAINTS_FILE}. To pin versions, run: orgpipes init ."
        )
    lines = constraints.read_text("utf-8-sig", "replace")
    for provider, pinned in re.findall(r"^pulumi[-_](rabbitmq|gcp)==([\w.]+)", lines, re.MULTILINE):
        installed = version(f"pulumi-{provider}")
        if installed != pinned:
            fact = f"pulumi-{provider} is {installed}, and {CONSTRAINTS_FILE} pins {pinned}."
            fix = f"Run: pip install -r requirements.txt -c {CONSTRAINTS_FILE}"
            return Diagnosis("FAIL", "pins", f"{fact} {fix}")
    return Diagnosis("ok", "pins", f"No provider differs from {CONSTRAINTS_FILE}.")


def check_plugins(engine: Engine, settings: Settings) -> Diagnosis:
    providers = {"rabbitmq": settings.topology, "gcp": settings.republisher is not None}
    needed = {name: version(f"pulumi-{name}") for name, is_used in providers.items() if is_used}
    try:
        listed = json.loads(replace(engine, stack=None).ask("plugin", "ls", "--json"))
    except Refusal as refusal:
        return Diagnosis("FAIL", "plugins", str(refusal))
    installed = {(plugin["name"], plugin["version"]) for plugin in listed}
    commands = [
        f"pulumi plugin install resource {name} {wanted}"
        for name, wanted in needed.items()
        if (name, wanted) not in installed and not shutil.which(f"pulumi-resource-{name}")
    ]
    if not commands:
        return Diagnosis("ok", "plugins", ", ".join(f"{name} {wanted}" for name, wanted in needed.items()))
    if os.environ.get("PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION", "").lower() in ("true", "1"):
        return Diagnosis("FAIL", "plugins", "\n".join(["Missing, and downloads are off. Run:", *commands]))
    return Diagnosis(
        "note", "plugins", "\n".join(["The first deploy downloads them. To try now:", *commands])
    )


def check_state(engine: Engine) -> Diagnosis:
    try:
        export = engine.export()
    except Refusal as refusal:
        return Diagnosis("FAIL", "state", f"{refusal}\n{BACKEND_FIX}")
    try:
        parse_state(export)
    except Refusal as refusal:
        return Diagnosis("FAIL", "state", str(refusal))
    return Diagnosis("ok", "state", f"The stack {engine.name()} can be read.")


def check_secrets(engine: Engine) -> Diagnosis:
    """Encrypt a value in a copy of the config, since a deploy needs the key even with no secret set."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            original, copy = Path(f"Pulumi.{engine.name()}.yaml"), Path(folder, "config.yaml")
            copy.write_bytes(original.read_bytes() if original.is_file() else b"{}")
            engine.ask("config", "set", "--secret", "--config-file", str(copy), "doctor:trial", "trial")
    except Refusal as refusal:
        return Diagnosis("FAIL", "secrets", f"{refusal}\n{SECRETS_FIX}")
    return Diagnosis("ok", "secrets", "The stack's key opens.")


# The database and the broker, read as a deploy reads them.


def check_database(settings: DatabaseSettings) -> tuple[Diagnosis, Database]:
    """Return the diagnosis and what was read, which after a failure is a database with no orgs."""
    try:
        database = proca.read(settings)
    except Refusal as refusal:
        return Diagnosis("FAIL", "database", str(refusal)), Database(orgs=())
    if all(org.inserted_at is None for org in database.orgs):
        return Diagnosis("note", "database", INSERTED_AT_ADVICE), database
    return Diagnosis("ok", "database", f"{count(len(database.orgs), 'org')}, with every grant"), database


def check_servers(config: Config, state: State | None, *, read_only: bool) -> Iterator[Diagnosis]:
    """Read each source by itself, so that every fault shows. Then plan, as a deploy would."""
    database = live = None
    if config.settings.topology:
        diagnosis, found = check_database(config.database)
        database = found if found.orgs else None
        yield diagnosis
        diagnoses, live = check_vhost(config, read_only=read_only)
        yield from diagnoses
    elif state is not None:
        try:
            live = records_before_unbinding_all(config, state)
        except Refusal as refusal:
            yield Diagnosis("FAIL", "vhost", str(refusal))
    yield from check_plan(Snapshot(config, database, live, state), read_only=read_only)


def check_vhost(config: Config, *, read_only: bool) -> tuple[list[Diagnosis], Live | None]:
    user, tags = check_broker_user(config.management, read_only=read_only)
    if tags is None:
        return [user, Diagnosis("skip", "vhost", "It needs a login to the broker.")], None
    try:
        live = survey(config.management)
        if live.vhost_exists:
            return [user, _check_permissions(config.management, tags, read_only)], live
    except Refusal as refusal:
        return [user, Diagnosis("FAIL", "vhost", str(refusal))], None
    return [user, Diagnosis("ok", "vhost", f"The first deploy creates {config.settings.vhost}.")], live


def check_plan(snapshot: Snapshot, *, read_only: bool) -> Iterator[Diagnosis]:
    """Fail on whatever would stop a deploy. A preview is there to show removals, so those do not fail it."""
    plan = plan_for(snapshot)
    stops = plan.stops(["add"] if read_only else PHASES)
    stops += (found for found in plan.findings if found.code == "statistics-off")  # blind is never healthy
    errors = [
        found for found in plan.findings_for() if found.level in ("stop", "error") and found not in stops
    ]
    yield from (Diagnosis("FAIL", "broker", line) for _, line in findings.lines(stops))
    # After an error, a deploy still does all that it can.
    yield from (Diagnosis("note", "broker", line) for _, line in findings.lines(errors))
    if snapshot.live and snapshot.live.version and not (stops or errors):
        yield Diagnosis("ok", "broker", f"RabbitMQ {snapshot.live.version}")
    if snapshot.config.settings.topology and not read_only:
        yield check_amqp(snapshot.config.amqp, plan.blocked_fail_queues)
    for found in plan.findings:
        if subject := _ALSO_NOTED.get(found.code):
            yield Diagnosis("note", subject, found.sentence)


def check_amqp(settings: AmqpSettings, blocked_fail_queues: Mapping[int, int]) -> Diagnosis:
    """Connect as the commands do. A deploy needs that only where it has a fail queue to clear."""
    need = "A deploy needs it to clear a fail queue that old rejections block"
    try:
        with AmqpConnection(settings):
            return Diagnosis("ok", "AMQP", "The login works.")
    except Refusal as refusal:
        if blocked_fail_queues:
            return Diagnosis(
                "FAIL", "AMQP", f"{refusal}\n{need}: {some(map(names.fail, blocked_fail_queues))}."
            )
        return Diagnosis("FAIL" if settings.url else "note", "AMQP", f"{refusal}\n{need}.")


def check_broker_user(settings: ManagementSettings, *, read_only: bool) -> tuple[Diagnosis, list[str] | None]:
    """Return the diagnosis and the user's tags, which are None if it cannot log in."""
    try:
        with Management(settings) as api:
            tags = list(api.first_call("whoami", "tags")["tags"])
    except Refusal as refusal:
        return Diagnosis("FAIL", "broker user", str(refusal)), None
    user, accepted = settings.username, _accepted_tags(settings, read_only)
    if any(tag in tags for tag in accepted):
        return Diagnosis("ok", "broker user", f"{user}, tagged {', '.join(tags)}"), tags
    # The command replaces all of a user's tags, so the present ones are repeated.
    command = shlex.join(["rabbitmqctl", "set_user_tags", user, *tags, accepted[0]])
    return Diagnosis("FAIL", "broker user", f"{user} lacks the tag {accepted[0]}. Run: {command}"), tags


def _check_permissions(settings: ManagementSettings, tags: list[str], read_only: bool) -> Diagnosis:
    user, vhost = settings.username, settings.vhost
    if read_only:
        return Diagnosis("ok", "vhost", f"{user} can read {vhost}.")
    command = shlex.join(["rabbitmqctl", "set_permissions", "-p", vhost, user, ".*", ".*", ".*"])
    if "administrator" not in tags:
        fact = f"{user} can read {vhost}, but only an administrator sees whether it may write."
        return Diagnosis("note", "vhost", f"{fact}\nTo be sure, run: {command}")
    with Management(settings) as api:
        granted = api.call("GET", "permissions", vhost, user, allow=(404,)) or {}
    patterns = [granted.get(right, "") for right in ("configure", "write", "read")]
    if any(pattern in ("", "^$") for pattern in patterns):
        return Diagnosis("FAIL", "vhost", f"{user} lacks permissions in {vhost}. Run: {command}")
    if set(patterns) != {".*"}:
        return Diagnosis(
            "note", "vhost", f"{user} may use only some names in {vhost}. To allow all: {command}"
        )
    return Diagnosis("ok", "vhost", f"{user} has all permissions in {vhost}.")


def _accepted_tags(settings: ManagementSettings, read_only: bool) -> tuple[str, ...]:
    """List the tags of which the user needs one, beginning with the one to recommend."""
    if read_only:
        return ("monitoring", "policymaker", "administrator")
    if settings.creates_vhost or settings.has_logins:
        return ("administrator",)
    return ("policymaker", "administrator")
