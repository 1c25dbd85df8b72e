"""Whose is it? The org that each id stands for, the stack that manages the vhost, and each login."""

from collections.abc import Collection, Iterable, Iterator, Mapping

from orgpipes.checks.finding import Finding
from orgpipes.config.stack import Config, Settings
from orgpipes.routes import Database
from orgpipes.text import count, some
from orgpipes.topology import names, safeguards
from orgpipes.topology.fleet import Fleet
from orgpipes.topology.live import Live, LiveExchange
from orgpipes.topology.ownership import queues_by_org
from orgpipes.topology.records import OrgRecord, StackRecord, recorded_name
from orgpipes.topology.values import Login


def new_owners(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    changed = {org.id: org for org in fleet.database.orgs if fleet.records[org.id].is_of_another(org)}
    for id, obstacles in left_of_old_orgs(changed, live, settings).items():
        org, record = changed[id], fleet.records[id]
        fact = (
            f"stood for {record.name} (created {record.inserted_at}) and now stands for {org.name} "
            f"(created {org.inserted_at}). {'; '.join(obstacles) or 'Nothing is queued'}."
        )
        remedy = "Check that this is the right database. If it is, "
        if obstacles:
            remedy += (
                "close the old org's connections, save its messages "
                f"(orgpipes retries save FILE --org {org.id} --everything --apply), and "
            )
        remedy += f"run: ORGPIPES_ALLOW_NEW_OWNER={org.id} orgpipes deploy"
        yield Finding("new-owner", f"org id {org.id}", fact, remedy, org.id)
    yield from wrong_database(fleet.database, fleet.records)


def wrong_database(database: Database, records: Mapping[int, OrgRecord]) -> Iterator[Finding]:
    """Report a database in which most of the recorded ids stand for other orgs."""
    recorded = [org for org in database.orgs if org.id in records and records[org.id].inserted_at]
    changed = [org.id for org in recorded if records[org.id].is_of_another(org)]
    if len(changed) > 1 and 2 * len(changed) > len(recorded):
        yield Finding(
            "wrong-database",
            "the database",
            f"gives {len(changed):,} of {len(recorded):,} known ids to other orgs ({some(changed)}), "
            "so it is probably the wrong database.",
            "Check databaseUrl or DATABASE_URL. If it is right, run: "
            f"ORGPIPES_ALLOW_NEW_OWNER={','.join(map(str, changed))} orgpipes deploy",
        )


def renamed_owners(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    """Without both times of creation, a new name may be a rename or another org."""
    for org in fleet.database.orgs:
        record = live.org_records.get(org.id)
        if record and not (record.inserted_at and org.inserted_at) and record.name != recorded_name(org):
            yield Finding(
                "owner-renamed",
                f"org id {org.id}",
                f"stood for {record.name} and now stands for {org.name}, which may be another org.",
                "If it is, stop and check the database. To let orgpipes tell, grant it orgs.inserted_at.",
                org.id,
            )


def unrecorded_owners(fleet: Fleet, live: Live, deployed: Collection[int | None]) -> Iterator[Finding]:
    """Report the ids that have been deployed before, of which the broker has no record."""
    for org in sorted(without_record(fleet.orgs, live, deployed)):
        yield Finding(
            "owner-unrecorded",
            f"org id {org}",
            "has been deployed, and the broker has no record of whom it stood for.",
            "If it may have passed to another org, check its queues. The next deploy records today's org.",
            org,
        )


def without_record(orgs: Iterable[int], live: Live, deployed: Collection[int | None]) -> set[int]:
    """Only orgpipes binds a queue for dead letters, so that shows an earlier run even without the state."""
    unknown = (org for org in orgs if org not in live.org_records)
    return {org for org in unknown if org in deployed or safeguards.has_dead_letter_objects(org, live)}


def accepted(changed: set[int], deployed: Collection[int | None], live: Live, config: Config) -> set[int]:
    """Choose, of the ids that now stand for another org, those that may pass to it in this run.

    An id of which nothing is left needs no leave. One that has leave must hold no message and no connection.
    """
    if not changed:
        return set()
    queues, settings = queues_by_org(live), config.settings
    unused = {org for org in changed if not (queues[org].own or org in deployed or settings.of(org).client)}
    with_leave = changed & config.allow_new_owner
    return unused | {org for org in with_leave if not _left_of(org, queues[org].own, live, settings)}


def left_of_old_orgs(orgs: Collection[int], live: Live, settings: Settings) -> dict[int, list[str]]:
    """List, for each id, what another org would take over."""
    queues = queues_by_org(live) if orgs else {}
    return {org: _left_of(org, queues[org].own, live, settings) for org in orgs}


def _left_of(org: int, own_queues: list[str], live: Live, settings: Settings) -> list[str]:
    """A connected client counts too, since it would go on to read the other org's messages."""
    queues = {name: live.queues[name] for name in sorted(own_queues)}
    found = [
        f"{name} holds {count(queue.messages, 'message')}"
        for name, queue in queues.items()
        if queue.messages != 0
    ]
    found += [
        f"{name} has {count(queue.consumers, 'consumer')}"
        for name, queue in queues.items()
        if queue.consumers and not name.startswith(("wrk.", "org."))  # Proca and we read those
    ]
    if unrouted := live.depth(names.UNROUTED):
        found.append(f"{names.UNROUTED} must be empty, and holds {count(unrouted, 'message')} of any org")
    for login, peers in (live.connections or {}).items():
        if names.org_of_login(settings.vhost, login) == org:
            found.append(f"{login} is connected from {some(peers)}")
    return found


def is_managing(record: StackRecord, config: Config, claimed_as: str) -> bool:
    """A stack that lost its state still has its name. A renamed one has `claimed_as` in its state."""
    return config.stack == record.name or claimed_as == record.claim


def wrong_stack(record: StackRecord | None, config: Config, claimed_as: str) -> Iterator[Finding]:
    name = config.stack.rpartition("/")[2]
    may_take_over = config.allow_new_stack.rpartition("/")[2] == name
    if record is None or not config.stack or may_take_over or is_managing(record, config, claimed_as):
        return
    yield Finding(
        "wrong-stack",
        f"the vhost {config.settings.vhost!r} at {config.management.endpoint}",
        f"is managed by the stack {record.name}, and this is {config.stack}.",
        "The RABBITMQ_* variables, AMQP_URL and DATABASE_URL do not follow --stack, so check them. If this "
        f"stack is to take the vhost over, run: "
        f"ORGPIPES_ALLOW_NEW_STACK={name} orgpipes deploy --stack {name}",
    )


def unbinding_everything(settings: Settings, vhost: str | None, is_protected: bool) -> Iterator[Finding]:
    """Check a stack that has routes in `vhost`. With --skip-preview the engine would refuse too late."""
    if not settings.topology and (settings.protect or is_protected):
        yield Finding(
            "topology-protected",
            "topology",
            "is false, which unbinds every route, and protect is on.",
            "Run `pulumi config set protect false` and `pulumi up` first, with topology true.",
        )
    if settings.topology and vhost not in (None, settings.vhost):
        yield Finding(
            "vhost-changed",
            "This stack's routes",
            f"are in the vhost {vhost!r}, and moving it to {settings.vhost!r} would unbind them all.",
            "Set vhost back, and use a new stack for the new vhost.",
        )


def broken_backup(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    if needs_migration(live):
        fact = "is internal, or is being made anew. Until that is done, a backup may fail to import."
        yield Finding(
            "backup-broken", names.RECORDS, fact, "Run orgpipes deploy, and then take a new backup."
        )


def needs_migration(live: Live) -> bool:
    traits = live.exchanges.get(names.RECORDS, LiveExchange("")).traits
    return ("internal", "true") in traits or names.RECORDS_COPY in live.exchanges


def rotations(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    for org, topology in fleet.orgs.items():
        for old in topology.logins[:-1]:
            newest = topology.logins[-1].name
            yield Finding(
                "rotation",
                f"login {old.name}",
                f"is being replaced by {newest}, and {who_uses(old, live)}.",
                f"Once nobody uses it, set orgs.{org}.clientLogins to [{names.login_number(newest)}].",
                org,
            )


def retired_passwords(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    for org, own in settings.orgs.items():
        record = fleet.records.get(org)
        if not (record and own.client):
            continue
        if own.client_password_version < record.password_version:
            yield Finding(
                "password-retired",
                f"orgs.{org}.clientPasswordVersion",
                f"is {own.client_password_version}, which was replaced and stays dead. "
                f"Version {record.password_version} is in use.",
                f"Set it to {record.password_version}, or to {record.password_version + 1} to rotate again.",
                org,
            )
        if min(own.client_logins) < record.first_login:
            yield Finding(
                "password-retired",
                f"orgs.{org}.clientLogins",
                f"lists login {min(own.client_logins)}, which was retired and stays dead. "
                f"Login {record.first_login} takes its place.",
                f"List only logins from {record.first_login} up.",
                org,
            )


def who_uses(login: Login, live: Live) -> str:
    if live.connections is None:
        return "its connections are hidden from this broker user"
    peers = live.connections.get(login.name, ())
    return f"has {count(len(peers), 'connection')}" + (f", from {some(peers)}" if peers else "")
