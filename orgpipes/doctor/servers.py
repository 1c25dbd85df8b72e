"""The database and the broker, read as a deploy reads them."""

import shlex
from collections.abc import Iterator, Mapping

from orgpipes import proca
from orgpipes.broker.amqp import AmqpConnection
from orgpipes.broker.management import Management, endpoint_form
from orgpipes.broker.survey import survey
from orgpipes.checks.finding import PHASES
from orgpipes.doctor.diagnosis import Diagnosis
from orgpipes.engine.state import State
from orgpipes.errors import Refusal
from orgpipes.planning.gather import records_before_unbinding_all
from orgpipes.planning.planner import plan_for
from orgpipes.planning.steps import Snapshot
from orgpipes.report import findings
from orgpipes.settings.config import Config
from orgpipes.settings.connections import AmqpSettings, DatabaseSettings, ManagementSettings
from orgpipes.text import count, some
from orgpipes.topology import names
from orgpipes.topology.live import Live
from orgpipes.topology.orgs import Database

_ALSO_NOTED = {"stale-standby": "standby", "health-hidden": "broker health", "backup-broken": "backup"}
INSERTED_AT_ADVICE = (
    "The role cannot read orgs.inserted_at, so an id that now stands for another org may go unnoticed.\n"
    "Run: GRANT SELECT (inserted_at) ON orgs TO orgpipes;"
)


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
        tags = _tags(settings)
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


def _tags(settings: ManagementSettings) -> list[str]:
    with Management(settings) as api:
        reply = api.call("GET", "whoami", allow=(404, 405), timeout=15)
    if not isinstance(reply, dict) or "tags" not in reply:
        raise Refusal(f"{api.endpoint} is not RabbitMQ's management API. {endpoint_form(api.endpoint)}")
    return list(reply["tags"])


def _accepted_tags(settings: ManagementSettings, read_only: bool) -> tuple[str, ...]:
    """List the tags of which the user needs one, beginning with the one to recommend."""
    if read_only:
        return ("monitoring", "policymaker", "administrator")
    if settings.creates_vhost or settings.has_logins:
        return ("administrator",)
    return ("policymaker", "administrator")
