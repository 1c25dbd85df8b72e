"""What a run can have of the wanted fleet on this broker, given its owners, its room and its errors."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from orgpipes.checks import owners
from orgpipes.checks.finding import Finding
from orgpipes.checks.obstacles import share_out
from orgpipes.checks.retry_loop import is_somebody_elses, withheld_delays
from orgpipes.config.stack import Config, Settings
from orgpipes.plan.steps import blocked_by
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
    Topology,
    Value,
    describe,
    is_safeguard,
    keeps_dead_letters,
    org_of_value,
)


def fleet_on(
    database: Database,
    live: Live,
    state: State | None,
    config: Config,
    *,
    slowed: Collection[int] = (),
    refused: Collection[Value] = (),
) -> Fleet:
    """Work out the wanted fleet, less the safeguards that the broker has no room for or has `refused`."""
    settings = config.settings
    remembered = live
    if state is not None:
        # The state has a copy of the clients' records, so that dead passwords stay dead on a rebuilt broker.
        remembered = replace(live, records=with_copies(live.records, state.client_records))
        guessed = _owners_by_name(database, remembered, state, config)
        remembered = replace(live, records=remembered.records.union(record.line for record in guessed))
    known = latest_records(remembered.records)
    changed = {org.id for org in database.orgs if org.id in known and known[org.id].is_of_another(org)}
    deployed, candidates = state.urns if state else (), () if database.stale_reason else changed
    new_owners = owners.may_change_owner(config.allow_new_owner, deployed, candidates, live, settings)

    fleet = fleet_for(database, settings, remembered, slowed=slowed, new_owners=new_owners)
    no_room = set(share_out(fleet, live).others)
    if names.UNROUTED in no_room or any(is_safeguard(v) and not keeps_dead_letters(v) for v in refused):
        fleet = fleet.without_unrouted_queue()
    if any(keeps_dead_letters(value) and org_of_value(value) is None for value in refused):
        fleet = replace(fleet.without_dead_letters(fleet.orgs), shared=replace(fleet.shared, dead_letters=()))

    held_back = {org_of_value(value) for value in refused if not extra_queue_of(value)}
    held_back |= changed - new_owners
    fleet = fleet.without_dead_letters(
        [
            org
            for org in fleet.orgs
            if org in held_back or names.dead(org) in no_room or is_somebody_elses(org, live)
        ]
    )
    return fleet.with_policies(withheld_delays(fleet, live, settings), settings, live.policies)


def without_backoff_changes(fleet: Fleet, live: Live, settings: Settings) -> Fleet:
    """Leave each org in the tier that it is in. A queue that has just grown or shrunk is no fault."""
    if not settings.retry_backoff:
        return fleet
    steady = replace(fleet, delays=fleet.delays | delays_for(fleet.orgs, settings, live, backoff=False))
    return steady.with_policies(fleet.spared, settings, live.policies)


def less_what_errors_hold_back(
    fleet: Fleet, live: Live, state: State | None, findings: Sequence[Finding]
) -> dict[int | None, Topology]:
    """Leave out what an error holds back. The result goes by org id, with None for the shared part."""
    # Creating a vhost that exists would reset its description, its tags and its default queue type.
    is_their_vhost = live.vhost_exists and not (state and state.of(None).vhosts)
    parts: dict[int | None, Topology] = {
        None: replace(fleet.shared, vhosts=()) if is_their_vhost else fleet.shared
    }
    blocked = blocked_by(findings)
    parts |= {org: topology for org, topology in fleet.orgs.items() if org not in blocked}
    for finding in findings:
        if finding.only and finding.org in parts:
            parts[finding.org] = Topology.of(
                value for value in parts[finding.org] if _subject(value) != finding.only
            )
    return parts


def with_what_must_stay(
    parts: dict[int | None, Topology],
    fleet: Fleet,
    live: Live,
    state: State,
    settings: Settings,
    findings: Sequence[Finding],
) -> dict[int | None, Topology]:
    """Give Pulumi these parts, and beside them, as the state has it, whatever must not be removed."""
    parts, blocked = dict(parts), blocked_by(findings)
    held_back = {finding.only for finding in findings if finding.only}
    for org, deployed in state.topologies.items():
        is_frozen = org in blocked or bool(fleet.database.stale_reason)
        if org is None or not (is_frozen or (held_back and org in parts)):
            continue
        # The state has no password, so a login that stays is the config's. One that it has dropped goes.
        existing = {login.name for login in deployed.logins}
        logins = [
            login for login in _wanted_logins(org, fleet, live, state, settings) if login.name in existing
        ]
        kept = (
            value
            for value in replace(deployed, logins=tuple(logins))
            if is_frozen or _subject(value) in held_back
        )
        by_name = {describe(value): value for value in (*kept, *parts.get(org, ()))}
        joined = Topology.of(by_name.values())
        parts[org] = replace(
            joined, logins=tuple(sorted(joined.logins, key=lambda login: names.login_number(login.name)))
        )
    return parts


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


def _owners_by_name(database: Database, live: Live, state: State, config: Config) -> Iterator[OrgRecord]:
    """Stand in for a lost record where the id had another name at the last deploy, and still has messages."""
    if not has_recorded_owners(state):
        return  # the first release kept no records, so a new name may be an old rename
    known = latest_records(live.records)
    for org in database.orgs:
        last_name = state.outputs.get(component_name(org.id), {}).get("name", printable(org.name))
        if org.id in known or last_name == printable(org.name) or not org.inserted_at:
            continue
        if owners.holds_anything(org.id, live, config.settings):
            name = recorded_name(org.model_copy(update={"name": last_name}))
            yield OrgRecord(org.id, inserted_at="unknown", name=name)
