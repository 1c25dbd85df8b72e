"""Which logins a run changes on purpose, and which someone has changed on the broker."""

from collections.abc import Mapping

from orgpipes.checks import drift
from orgpipes.engine.last_deploy import changes_since_last_deploy
from orgpipes.engine.state import State
from orgpipes.engine.urns import component_name
from orgpipes.planning import records
from orgpipes.planning.steps import Add
from orgpipes.settings.config import Config
from orgpipes.topology.fleet import Fleet
from orgpipes.topology.live import Live
from orgpipes.topology.names import LOGIN_TAG
from orgpipes.topology.records import latest_records
from orgpipes.topology.values import Login, Topology


def login_changes(
    declared: Mapping[int | None, Topology],
    deployable: Mapping[int | None, Topology],
    fleet: Fleet,
    live: Live,
    state: State,
    config: Config,
) -> tuple[tuple[Login, ...], tuple[Login, ...], list[Add]]:
    """Give the logins that Pulumi creates, those that get a new password, and the steps that set logins.

    Every password that replaces another is set by a step, since Pulumi would leave the connections open.
    """
    new = (
        login for org, part in declared.items() for login in part.logins if login not in state.of(org).logins
    )
    rotated = new_passwords(declared, fleet, state, config)
    ours = {name for name, user in live.users.items() if LOGIN_TAG in user.tags}
    replaced = [login for login in rotated if login.name in ours]
    changing_owner, steps = records.changing_owner(fleet, live), [Add(login, "record") for login in replaced]
    for org, part in deployable.items():
        for login in (login for login in part.logins if login not in replaced):
            is_wrong = bool(drift.missing(Topology(logins=(login,)), org, live, config.settings))
            if login in state.of(org).logins and is_wrong:
                steps.append(Add(login, "record", is_repair=True))
            elif login.name in ours and (is_wrong or org in changing_owner):
                steps.append(Add(login, "record"))
    return tuple(new), tuple(rotated), steps


def new_passwords(
    declared: Mapping[int | None, Topology], fleet: Fleet, state: State, config: Config
) -> list[Login]:
    existing = {
        org: logins
        for org, topology in declared.items()
        if org is not None
        and (logins := [login for login in topology.logins if login in state.of(org).logins])
    }
    if not existing:
        return []
    is_new_secret = "clientSecret" in changes_since_last_deploy(state, config, None).keys
    last_records = latest_records(state.client_records)

    def is_changing(org: int) -> bool:
        record = fleet.records.get(org)
        if is_new_secret or record is None:  # a stale database may lack the org
            return is_new_secret
        last_version = state.outputs.get(component_name(org), {}).get("clientPasswordVersion")
        last_owner = last_records[org].owner if org in last_records else 1
        return (last_version, last_owner) != (record.password_version, record.owner)

    return [login for org, logins in existing.items() if is_changing(org) for login in logins]
