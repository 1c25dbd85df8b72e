"""What a run can have of the wanted fleet on this broker, given its owners, its room and its errors.

`fleet_for` builds the fleet, once. `fleet_on` leaves out the safeguards and delays that this broker cannot
have, and the checks judge the result. `hold_back` then leaves out what their errors forbid.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from orgpipes.checks import owners
from orgpipes.checks.finding import Finding
from orgpipes.checks.obstacles import share_out
from orgpipes.checks.retry_loop import is_somebody_elses, withheld_delays
from orgpipes.config.stack import Settings
from orgpipes.plan.steps import Snapshot, blocked_by
from orgpipes.routes import Database, Org
from orgpipes.stack.last_deploy import has_recorded_owners
from orgpipes.stack.state import State, component_name
from orgpipes.text import printable
from orgpipes.topology import names
from orgpipes.topology.fleet import Fleet, delays_for, fleet_for, wanted_for
from orgpipes.topology.live import Live
from orgpipes.topology.records import OrgRecord, latest_records, recorded_name, with_copies
from orgpipes.topology.values import (
    Binding,
    Login,
    Parts,
    Topology,
    Value,
    describe,
    is_safeguard,
    keeps_dead_letters,
    org_of_value,
)


@dataclass(frozen=True)
class Wanted:
    fleet: Fleet
    blocked: frozenset[int]  # the orgs that an error keeps as the state has them
    changing_owner: frozenset[int]  # those whose old owner has a password that works until the pulumi phase
    to_add: Parts  # what may go on the broker
    declared: Parts  # for Pulumi: that, and whatever its state must not lose. Empty without the state.


def fleet_on(snapshot: Snapshot, database: Database, live: Live) -> Fleet:
    """Work out the wanted fleet, less the safeguards that the broker has no room for or has refused."""
    config, settings, refused = snapshot.config, snapshot.config.settings, snapshot.refused
    remembered = _remembered(database, live, snapshot.state, settings) if snapshot.state else live
    known = remembered.org_records
    changed = {org.id for org in database.orgs if org.id in known and known[org.id].is_of_another(org)}
    new_owners = set() if database.stale_reason else owners.accepted(changed, snapshot.deployed, live, config)

    fleet = fleet_for(database, settings, remembered, slowed=snapshot.slowed, new_owners=new_owners)
    no_room = set(share_out(fleet, live).others)
    if names.UNROUTED in no_room or any(is_safeguard(v) and not keeps_dead_letters(v) for v in refused):
        fleet = fleet.without_unrouted_queue()
    if any(keeps_dead_letters(value) and org_of_value(value) is None for value in refused):
        fleet = replace(fleet.without_dead_letters(fleet.orgs), shared=replace(fleet.shared, dead_letters=()))

    held_back = {org_of_value(value) for value in refused if not extra_queue_of(value)}
    held_back |= changed - new_owners
    held_back |= {org for org in fleet.orgs if names.dead(org) in no_room or is_somebody_elses(org, live)}
    fleet = fleet.without_dead_letters(fleet.orgs.keys() & held_back)
    return fleet.with_policies(withheld_delays(fleet, live, settings), settings, live.policies)


def without_backoff_changes(fleet: Fleet, live: Live, settings: Settings) -> Fleet:
    """Leave each org in the tier that it is in. A queue that has just grown or shrunk is no fault."""
    if not settings.retry_backoff:
        return fleet
    steady = replace(fleet, delays=fleet.delays | delays_for(fleet.orgs, settings, live, backoff=False))
    return steady.with_policies(fleet.spared, settings, live.policies)


def hold_back(snapshot: Snapshot, fleet: Fleet, live: Live, findings: Sequence[Finding]) -> Wanted:
    """Leave out what an error holds back, but have Pulumi keep that as the state has it."""
    state, blocked = snapshot.state, blocked_by(findings)
    # Creating a vhost that exists would reset its description, its tags and its default queue type.
    is_their_vhost = live.vhost_exists and not (state and state.of(None).vhosts)
    to_add: dict[int | None, Topology] = {
        None: replace(fleet.shared, vhosts=()) if is_their_vhost else fleet.shared
    }
    to_add |= {org: topology for org, topology in fleet.orgs.items() if org not in blocked}
    for finding in findings:
        if finding.only and finding.org in to_add:
            to_add[finding.org] = Topology.of(
                value for value in to_add[finding.org] if _subject(value) != finding.only
            )

    declared = _declared(to_add, fleet, live, state, snapshot.config.settings, findings) if state else {}

    known = live.org_records
    with_logins = (org for org, topology in fleet.orgs.items() if topology.logins and org in known)
    changing_owner = frozenset(org for org in with_logins if fleet.records[org].owner > known[org].owner)
    return Wanted(fleet, blocked, changing_owner, to_add, declared)


def _declared(
    to_add: Parts, fleet: Fleet, live: Live, state: State, settings: Settings, findings: Sequence[Finding]
) -> Parts:
    declared, blocked = dict(to_add), blocked_by(findings)
    held_back = {finding.only for finding in findings if finding.only}
    for org, deployed in state.topologies.items():
        is_frozen = org in blocked or bool(fleet.database.stale_reason)
        if org is not None and (is_frozen or (held_back and org in to_add)):
            # The state has no password, so a login that stays is the config's. One that it has dropped goes.
            existing = {login.name for login in deployed.logins}
            logins = _wanted_logins(org, fleet, live, state, settings)
            staying = replace(deployed, logins=tuple(login for login in logins if login.name in existing))
            kept = (value for value in staying if is_frozen or _subject(value) in held_back)
            declared[org] = _joined(*kept, *to_add.get(org, ()))
    return declared


def _joined(*values: Value) -> Topology:
    """Of two values with one name, the later counts."""
    joined = Topology.of({describe(value): value for value in values}.values())
    logins = sorted(joined.logins, key=lambda login: names.login_number(login.name))
    return replace(joined, logins=tuple(logins))


def _wanted_logins(org: int, fleet: Fleet, live: Live, state: State, settings: Settings) -> tuple[Login, ...]:
    """An org that a stale database lacks keeps the passwords of its record."""
    if org in fleet.orgs:
        return fleet.orgs[org].logins
    record = latest_records(with_copies(live.records, state.client_records)).get(org)
    return wanted_for(Org(id=org), settings, record).logins


def extra_queue_of(value: Value) -> str:
    """Name the extra queue that this object is or leads to. Gives "" for any other."""
    return _subject(value) if names.is_extra_queue(_subject(value)) else ""


def _subject(value: Value) -> str:
    return value.destination if isinstance(value, Binding) else value.name


def _remembered(database: Database, live: Live, state: State, settings: Settings) -> Live:
    """Fill in from the state what the broker's records have lost.

    The state has a copy of the clients' records, so that dead passwords stay dead on a rebuilt broker. And an
    id that had another name at the last deploy, and still has messages, is taken for that other org's.
    """
    live = replace(live, records=with_copies(live.records, state.client_records))
    if not has_recorded_owners(state):
        return live  # the first release kept no records, so a new name may be an old rename
    last_names = {}
    for org in database.orgs:
        last_name = state.outputs.get(component_name(org.id), {}).get("name", printable(org.name))
        if org.inserted_at and org.id not in live.org_records and last_name != printable(org.name):
            last_names[org.id] = last_name
    guessed = [
        OrgRecord(org, inserted_at="unknown", name=recorded_name(Org(id=org, name=last_names[org]))).line
        for org, left in owners.left_of_old_orgs(last_names, live, settings).items()
        if left
    ]
    return replace(live, records=live.records.union(guessed)) if guessed else live
