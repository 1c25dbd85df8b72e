"""Which logins a run changes on purpose, and which someone has changed on the broker."""

from collections.abc import Mapping

from orgpipes.checks import drift
from orgpipes.engine.state import State
from orgpipes.engine.urns import component_name
from orgpipes.planning.stamps import TOPOLOGY_STAMP, TopologyStamp, secret_stamp
from orgpipes.settings.stack import Settings
from orgpipes.topology.fleet import Fleet
from orgpipes.topology.live import Live
from orgpipes.topology.records import latest_records
from orgpipes.topology.values import Login, Topology


def login_changes(
    declared: Mapping[int | None, Topology],
    deployable: Mapping[int | None, Topology],
    fleet: Fleet,
    live: Live,
    state: State,
    settings: Settings,
) -> tuple[tuple[Login, ...], tuple[Login, ...], list[Login]]:
    """Give the logins that Pulumi creates, those whose password it changes, and those that need repair."""
    new = (
        login for org, part in declared.items() for login in part.logins if login not in state.of(org).logins
    )
    rotated = new_passwords(declared, fleet, state, settings)
    repairs = [
        login
        for org, part in deployable.items()
        for login in part.logins
        if login in state.of(org).logins
        and drift.missing(Topology(logins=(login,)), org, live, settings)
        and not (login in rotated and live.has(login))
    ]
    return tuple(new), tuple(rotated), repairs


def new_passwords(
    declared: Mapping[int | None, Topology], fleet: Fleet, state: State, settings: Settings
) -> list[Login]:
    existing = {
        org: logins
        for org, topology in declared.items()
        if org is not None
        and org in fleet.records
        and (logins := [login for login in topology.logins if login in state.of(org).logins])
    }
    if not existing:
        return []
    last_secret = TopologyStamp.parse(state.outputs.get(TOPOLOGY_STAMP)).secret
    is_new_secret = last_secret not in ("", secret_stamp(settings))
    last_records = latest_records(state.client_records)

    def is_changing(org: int) -> bool:
        record = fleet.records[org]
        last_version = state.outputs.get(component_name(org), {}).get("clientPasswordVersion")
        last_owner = last_records[org].owner if org in last_records else 1
        return is_new_secret or (last_version, last_owner) != (record.password_version, record.owner)

    return [login for org, logins in existing.items() if is_changing(org) for login in logins]
