"""Which lines a run writes to the broker's records, and when. `topology/records.py` has their format."""

import hashlib
from collections.abc import Collection
from dataclasses import dataclass, field, replace

from orgpipes.checks import owners, stack
from orgpipes.engine.state import State
from orgpipes.planning.snapshot import Snapshot
from orgpipes.planning.steps import DropLine, MigrateRecords, Step, StoreLine
from orgpipes.topology.deployed_settings import lines_after_deploy, settings_lines
from orgpipes.topology.fleet import Fleet
from orgpipes.topology.live import Live
from orgpipes.topology.records import StackRecord, announced_unbinds, latest_records, managing_stack
from orgpipes.topology.values import Binding


@dataclass
class RecordSteps:
    steps: list[Step] = field(default_factory=list)
    claim: str = ""


def lines_for(snapshot: Snapshot, fleet: Fleet, live: Live) -> RecordSteps:
    """Plan the records of the stack and of the orgs.

    The add phase says only whom a new id stands for. Its config may not have been deployed, so it retires no
    password. A new name or a lost record waits for a run that has warned of it.
    """
    lines = _claim(snapshot, live)
    if snapshot.state is not None and lines.claim:  # a deploy, and never the watcher
        lines.steps += _settings(snapshot, live, lines.claim)
    if stack.needs_migration(live):
        lines.steps.append(MigrateRecords())
    known, waiting_for_password = latest_records(live.records), changing_owner(fleet, live)
    lost = owners.without_record(fleet.orgs, live, snapshot.state.urns if snapshot.state else ())
    for org, record in fleet.records.items():
        if record == known.get(org):
            continue
        if org in waiting_for_password or org in lost or (org in known and record.owner == known[org].owner):
            lines.steps.append(StoreLine(record.line, "record"))
        else:
            owner_alone = replace(record, password_version=1, first_login=1)
            lines.steps.append(StoreLine(owner_alone.line, "add"))
            if owner_alone != record:
                lines.steps += [StoreLine(record.line, "record"), DropLine(owner_alone.line)]
    return lines


def changing_owner(fleet: Fleet, live: Live) -> set[int]:
    """Find the orgs whose old owner has a password that works until the record phase."""
    known = latest_records(live.records)
    with_logins = (org for org, topology in fleet.orgs.items() if topology.logins and org in known)
    return {org for org in with_logins if fleet.records[org].owner > known[org].owner}


def announcements(
    live: Live, state: State, leaving: Collection[Binding]
) -> tuple[list[DropLine], tuple[str, ...]]:
    """Sort other runs' announcements: those of unbinds that are over, and those of routes we want."""
    announced = announced_unbinds(live.records)
    if not announced:
        return [], ()
    recorded = {route for deployed in state.topologies.values() for route in deployed.routes}
    spent = [DropLine(line) for line, route in announced.items() if route not in recorded]
    return spent, tuple(
        line for line, route in announced.items() if route in recorded and route not in leaving
    )


def _settings(snapshot: Snapshot, live: Live, claim: str) -> list[Step]:
    """Tell watchers this run's settings before it acts on them, so that none undoes its work."""
    found, wanted = settings_lines(live.records), lines_after_deploy(snapshot.config, claim, live.records)
    return [
        *(StoreLine(line, "add") for line in sorted(wanted - found)),
        *map(DropLine, sorted(found - wanted)),
    ]


def _claim(snapshot: Snapshot, live: Live) -> RecordSteps:
    name, found = snapshot.config.stack, managing_stack(live.records)
    if not name:
        return RecordSteps(claim=snapshot.claimed_as)
    if found is None or not stack.is_managing(found, snapshot.config, snapshot.claimed_as):
        serial = found.serial + 1 if found else 1
        # A name can be used again for another broker's stack, so the claim also says where it was made.
        where = (name, serial, snapshot.config.management.endpoint, snapshot.config.settings.vhost)
        taken = StackRecord(serial, hashlib.sha256(repr(where).encode()).hexdigest()[:12], name)
        return RecordSteps([StoreLine(taken.line, "add")], claim=taken.claim)
    if found.name != name:
        renamed = replace(found, serial=found.serial + 1, name=name)
        return RecordSteps([StoreLine(renamed.line, "record")], claim=found.claim)
    return RecordSteps(claim=found.claim)
