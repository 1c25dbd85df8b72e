"""The stack's outputs about orgs and their logins."""

from typing import Any

from orgpipes.engine.urns import CLAIMED_AS, CLIENT_RECORDS, REPUBLISHER_OUTPUT, component_name
from orgpipes.planning.steps import Plan
from orgpipes.text import printable
from orgpipes.topology.records import latest_records


def outputs_by_org(plan: Plan) -> dict[int, dict[str, Any]]:
    """Each org has an output of its own, because a preview prints a changed output whole."""
    if plan.fleet is None:
        return {}
    declared, last = plan.record.declared, plan.state.outputs
    # An org that a stale database lacks keeps its output.
    unread = (org for org in declared.keys() - plan.fleet.orgs.keys() if org is not None)
    outputs = {org: last[component_name(org)] for org in unread if component_name(org) in last}
    for org in plan.fleet.database.orgs:
        if not (topology := declared.get(org.id)):
            continue
        record = plan.fleet.records[org.id]
        name = record.name if record.is_of_another(org) else printable(org.name)
        output = outputs[org.id] = {"name": name, "actionSchemaVersion": org.action_schema_version or 2}
        if custom := sorted(queue.name for queue in topology.queues if queue.name.startswith("cus.")):
            output["customQueues"] = custom
        if topology.logins:
            output["clientUsername"] = topology.logins[-1].name
            output["clientPasswordVersion"] = record.password_version
        if old := [login.name for login in topology.logins[:-1]]:
            output["oldClientUsernames"] = old
    return outputs


def named(outputs: dict[int, dict[str, Any]]) -> dict[str, Any]:
    return {component_name(org): output for org, output in outputs.items()}


def copies_of_records(plan: Plan) -> dict[str, Any]:
    """Give the outputs with the stack's claim, and the record of every org that has ever had a login."""
    declared, records = plan.record.declared, latest_records(plan.state.client_records)
    for org, record in plan.fleet.records.items() if plan.fleet else ():
        if org in records or (org in declared and declared[org].logins):
            records[org] = record
    copies = {CLIENT_RECORDS: [record.line for record in sorted(records.values())], CLAIMED_AS: plan.claim}
    return {key: value for key, value in copies.items() if value}


def ours(outputs: dict[str, Any]) -> dict[str, Any]:
    """Leave out what is about the last deploy, and what the user's own program exports anew in every run."""
    fixed = (REPUBLISHER_OUTPUT, CLIENT_RECORDS, CLAIMED_AS)
    return {key: value for key, value in outputs.items() if key in fixed or org_of_output(key) is not None}


def org_of_output(key: str) -> int | None:
    kind, _, id = key.partition(".")
    return int(id) if kind == "org" and id.isdecimal() else None
