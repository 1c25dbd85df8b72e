"""Does each id still stand for the org whose messages and login are on the broker under that id?"""

from collections.abc import Collection, Iterable, Iterator

from orgpipes.checks.finding import Finding
from orgpipes.settings.stack import Settings
from orgpipes.text import count, some
from orgpipes.topology import dead_letters, names
from orgpipes.topology.fleet import Fleet
from orgpipes.topology.live import Live, LiveQueue
from orgpipes.topology.orgs import Database, Org
from orgpipes.topology.records import OrgRecord, latest_records, recorded_name


def new_owners(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    changed = [org for org in fleet.database.orgs if _record(fleet, org).is_of_another(org)]
    queues = _queues_by_org(live) if changed else {}
    for org in changed:
        record, obstacles = _record(fleet, org), _obstacles(org.id, queues.get(org.id, {}), live, settings)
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
        remedy += f"deploy once with ORGPIPES_ALLOW_NEW_OWNER={org.id}"
        yield Finding("new-owner", f"org id {org.id}", fact, remedy, org.id)
    yield from wrong_database(fleet.database, fleet.records)


def wrong_database(database: Database, records: dict[int, OrgRecord]) -> Iterator[Finding]:
    """Report a database in which most of the recorded ids stand for other orgs."""
    recorded = [org for org in database.orgs if org.id in records and records[org.id].inserted_at]
    changed = [org.id for org in recorded if records[org.id].is_of_another(org)]
    if len(changed) > 1 and 2 * len(changed) > len(recorded):
        yield Finding(
            "wrong-database",
            "the database",
            f"gives {len(changed):,} of {len(recorded):,} known ids to other orgs ({some(changed)}), "
            "so it is probably the wrong database.",
            "Check databaseUrl or DATABASE_URL. If it is right, list those ids in ORGPIPES_ALLOW_NEW_OWNER.",
        )


def renamed_owners(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    """Without both times of creation, a new name may be a rename or another org."""
    known = latest_records(live.records)
    for org in fleet.database.orgs:
        record = known.get(org.id)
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
    known = latest_records(live.records)
    unknown = (org for org in orgs if org not in known)
    return {org for org in unknown if org in deployed or dead_letters.are_kept(org, live)}


def holds_anything(org: int, live: Live, settings: Settings) -> bool:
    """Tell whether another org under this id would take over a message or a client."""
    return bool(_obstacles(org, _queues_by_org(live).get(org, {}), live, settings))


def may_change_owner(
    allowed: Collection[int],
    deployed: Collection[int | None],
    changed: Collection[int],
    live: Live,
    settings: Settings,
) -> set[int]:
    """Choose, of the `changed` ids, those that may pass to their new org in this run.

    An id of which nothing is left needs no leave. An `allowed` one must hold no message and no connection.
    """
    queues = _queues_by_org(live) if changed else {}
    accepted = set()
    for org in changed:
        has_client = org in settings.orgs and settings.orgs[org].client
        is_unused = org not in queues and org not in deployed and not has_client
        if is_unused or (org in allowed and not _obstacles(org, queues.get(org, {}), live, settings)):
            accepted.add(org)
    return accepted


def _obstacles(org: int, queues: dict[str, LiveQueue], live: Live, settings: Settings) -> list[str]:
    """List what is left of the old org. A connected client would go on to read the new org's messages."""
    found = [
        f"{name} holds {count(queue.messages, 'message')}"
        for name, queue in sorted(queues.items())
        if queue.messages != 0
    ]
    found += [
        f"{name} has {count(queue.consumers, 'consumer')}"
        for name, queue in sorted(queues.items())
        if name.startswith("cus.") and queue.consumers
    ]
    if unrouted := live.queues.get(names.UNROUTED, LiveQueue()).messages:
        found.append(f"{names.UNROUTED} must be empty, and holds {count(unrouted, 'message')} of any org")
    for login, peers in (live.connections or {}).items():
        if names.org_of_login(settings.vhost, login) == org:
            found.append(f"{login} is connected from {some(peers)}")
    return found


def _queues_by_org(live: Live) -> dict[int, dict[str, LiveQueue]]:
    queues: dict[int, dict[str, LiveQueue]] = {}
    for name, queue in live.queues.items():
        if (org := names.org_of(name)) is not None:
            queues.setdefault(org, {})[name] = queue
    return queues


def _record(fleet: Fleet, org: Org) -> OrgRecord:
    return fleet.records.get(org.id) or OrgRecord(org.id)
