"""From a snapshot to a plan. Every command gets its findings and its steps here."""

import hashlib
from collections.abc import Collection, Iterator
from dataclasses import replace

from orgpipes.checks import drift, health, mistakes, obstacles, owners, removal, retry_loop
from orgpipes.checks.finding import PHASES, Finding, gravest_first
from orgpipes.config.stack import Config, Settings
from orgpipes.plan.steps import (
    Add,
    DropLine,
    DropOldExchange,
    DropPolicy,
    MigrateRecords,
    Plan,
    Remove,
    RunPulumi,
    Snapshot,
    Step,
    StoreLine,
    Unblock,
)
from orgpipes.plan.wanted import Wanted, extra_queue_of, fleet_on, hold_back, without_backoff_changes
from orgpipes.routes import Database
from orgpipes.stack.last_deploy import changes_since_last_deploy
from orgpipes.stack.state import State, component_name
from orgpipes.text import count, some
from orgpipes.topology import names
from orgpipes.topology.fleet import Fleet, fail_binding
from orgpipes.topology.live import Live
from orgpipes.topology.policies import WITHHELD_SECONDS, delayed_orgs, growing_first, imposed_keys, strongest
from orgpipes.topology.records import (
    StackRecord,
    blocked_fail_queues,
    blocked_line,
    latest_records,
    lines_after_deploy,
    managing_stack,
    settings_lines,
)
from orgpipes.topology.values import Binding, Login, Policy, describe, is_safeguard, org_of_value

MOST_ORGS_PLANNED_ALONE = 100  # for more, it is quicker to plan the whole fleet

# The rules that need only what is wanted and what is live. `plan_fleet` adds those that need more.
CHECKS = (
    health.sick_broker,
    owners.new_owners,
    owners.renamed_owners,
    obstacles.queue_limit,
    obstacles.rival_policies,
    obstacles.carried_keys,
    obstacles.operator_policies,
    obstacles.conflicts,
    retry_loop.dead_ends,
    retry_loop.broken_loops,
    retry_loop.kept_dead_letters,
    retry_loop.unkept_dead_letters,
    retry_loop.expiring_queues,
    mistakes.unrouted,
    mistakes.uncaught,
    health.backlogs,
    health.blocked_fail_queues,
    health.unrouted_messages,
    health.unapplied_retry_limits,
    mistakes.unmatched_keys,
    owners.rotations,
    owners.retired_passwords,
    owners.broken_backup,
    mistakes.doubtful_config,
    mistakes.old_action_schemas,
    mistakes.stale_standby,
)


def plan_for(snapshot: Snapshot, only: Collection[int] | None = None) -> Plan:
    """Work out the findings and the steps.

    With `only`, the plan may be a quick one that has just those orgs' additions.
    """
    database, live, config = snapshot.database, snapshot.live, snapshot.config
    if not config.settings.topology:
        return _without_topology(snapshot)
    if live is None or database is None:
        return _from_what_is_known(snapshot)
    # A plan for some orgs holds no policy, and no route may come before the delay.
    if only is not None and len(only) <= MOST_ORGS_PLANNED_ALONE and delayed_orgs(live.policies) >= set(only):
        return _for_some_orgs(snapshot, database, live, frozenset(only))
    return plan_fleet(snapshot, fleet_on(snapshot, database, live), live)


def plan_fleet(snapshot: Snapshot, fleet: Fleet, live: Live) -> Plan:
    config, settings, state = snapshot.config, snapshot.config.settings, snapshot.state
    findings = [*_stack_findings(snapshot), *_check(fleet, live, config), *_refusals(snapshot)]
    findings += owners.unrecorded_owners(fleet, live, snapshot.deployed)
    wanted = hold_back(snapshot, fleet, live, findings)
    in_state = state.topologies if state else None
    going = removal.removals_for(fleet, live, config, wanted.blocked, in_state, wanted.declared)
    leaving = [value for value in going.from_state if isinstance(value, Binding)]

    additions = _additions(wanted, live, state)
    claim, records = _records(wanted, live, snapshot)
    steps: list[Step] = [*additions, *_no_longer_needed(fleet, live), *records]
    steps += _unblocking(wanted, live, additions, findings)
    if state is None:  # the other two phases need it; a fail queue can be cleared without
        steps = [step for step in steps if step.phase == "add" or isinstance(step, Unblock)]
    else:
        over, contested = removal.announcements(live, state.topologies, leaving)
        new_logins, new_passwords = _changed_logins(wanted, state, config)
        logins = _logins_to_set(wanted, live, state, settings, new_passwords)
        steps = [*logins, *steps, *map(DropLine, over)]  # logins first: some routes wait for them
        steps.append(RunPulumi(wanted.declared, new_logins, new_passwords, tuple(contested)))
        steps += (
            Remove(value, "pulumi", isinstance(value, Login) or live.has(value)) for value in going.from_state
        )
        steps += (Remove(value, "remove") for value in going.unlisted)
        steps.sort(key=lambda step: PHASES.index(step.phase))

    findings += [*going.findings, *_drift(steps)]
    steady = without_backoff_changes(fleet, live, settings)
    findings += drift.missing_objects(steady, live, settings, wanted.blocked)
    findings += drift.unlisted_routes(fleet, live, settings, leaving)
    findings += retry_loop.dropped_rejections(fleet, live)
    findings += drift.retired_queues(fleet, live)
    return Plan(snapshot, gravest_first(findings), tuple(steps), fleet, claim)


def _no_longer_needed(fleet: Fleet, live: Live) -> Iterator[Step]:
    """Only a deploy takes a safeguard's policy away: a watcher's config may not have been reviewed."""
    for policy in removal.unwanted_policies(fleet, live):
        yield DropPolicy(policy, "pulumi" if is_safeguard(policy) else "add")
    yield from (DropOldExchange(name) for name in names.OLD_DEAD_EXCHANGES if name in live.exchanges)


def _additions(wanted: Wanted, live: Live, state: State | None) -> list[Add]:
    """List what the broker lacks, logins aside. A new owner's routes wait for its new password."""
    steps = []
    for org, topology in wanted.to_add.items():
        missing = [value for value in topology if not (isinstance(value, Login) or live.has(value))]
        policies = growing_first([value for value in missing if isinstance(value, Policy)], live.policies)
        for value in (*policies, *(value for value in missing if not isinstance(value, Policy))):
            is_repair = state is not None and state.has(org, value)
            must_wait = org in wanted.changing_owner and value in topology.routes
            steps.append(Add(value, "pulumi" if must_wait else "add", is_repair))
    # Even an org that an error keeps as it is gets this binding back.
    unbound = (org for org in sorted(wanted.blocked) if retry_loop.is_fail_queue_unbound(org, live))
    return steps + [Add(fail_binding(org)) for org in unbound]


def _unblocking(wanted: Wanted, live: Live, additions: list[Add], findings: list[Finding]) -> list[Step]:
    """Plan to clear each fail queue that is blocked, or that gets its first delay in this run.

    A delay applies only to messages that arrive after it, and only the first in a queue can expire. A line on
    the broker keeps the task for the next run, in case this one cannot do it.
    """
    fleet, noted = wanted.fleet, blocked_fail_queues(live.records)
    blocked = noted | {finding.org for finding in findings if finding.code == "fail-queue-blocked"}
    writes_delay = any(names.is_our_policy(step.value.name) for step in additions)
    # The statistics may not show a new org's first rejections yet. For a whole fleet, lines take too long.
    are_few = len(fleet.orgs.keys() - delayed_orgs(live.policies)) <= MOST_ORGS_PLANNED_ALONE
    steps: list[Step] = [DropLine(blocked_line(org)) for org in sorted(noted - fleet.orgs.keys())]
    for org in fleet.orgs:
        queue = live.queues.get(names.fail(org))
        if queue is None or org in fleet.spared:
            continue
        gains_delay = writes_delay and not _has_delay(org, fleet, live)
        if gains_delay and (queue.messages != 0 or are_few) and org not in noted:
            steps.append(StoreLine(blocked_line(org), "add"))
        if (gains_delay or org in blocked) and org not in wanted.blocked:
            steps.append(Unblock(org, queue.messages))
    return steps


def _has_delay(org: int, fleet: Fleet, live: Live) -> bool:
    """Somebody else's long message-ttl, such as a host's 28 days, blocks a queue as well as none does."""
    name = names.fail(org)
    milliseconds = imposed_keys(name, live).get("message-ttl")
    if milliseconds is None:
        return False
    seconds = float(milliseconds) / 1000
    ours = (policy for policy in strongest(live.policies, name, live) if names.is_our_policy(policy.name))
    is_ours = any(dict(policy.definition).get("message-ttl") == milliseconds for policy in ours)
    return seconds != WITHHELD_SECONDS if is_ours else seconds <= fleet.delays[org]


def _drift(steps: list[Step]) -> Iterator[Finding]:
    lost: dict[int | None, list[str]] = {}
    for step in steps:
        if isinstance(step, Add) and step.is_repair:
            lost.setdefault(org_of_value(step.value), []).append(describe(step.value))
    for org, objects in lost.items():
        fact = f"{'is' if len(objects) == 1 else 'are'} not on the broker as deployed."
        yield Finding("drift", some(sorted(objects), 3), fact, "This run puts that right.", org)


def _refusals(snapshot: Snapshot) -> Iterator[Finding]:
    for value, reason in snapshot.refused.items():
        code = "safeguard-missing" if is_safeguard(value) else "object-refused"
        fact, remedy = f"was not created. {reason}", "Put that right and deploy again."
        yield Finding(code, describe(value), fact, remedy, org_of_value(value), only=extra_queue_of(value))


def _check(fleet: Fleet, live: Live, config: Config) -> list[Finding]:
    findings = [finding for rule in CHECKS for finding in rule(fleet, live, config.settings)]
    return [*findings, *obstacles.broker_version(live, config.allow_broker_version)]


def _stack_findings(snapshot: Snapshot) -> Iterator[Finding]:
    config, live, state = snapshot.config, snapshot.live, snapshot.state
    if live is not None:
        yield from owners.wrong_stack(managing_stack(live.records), config, snapshot.claimed_as)
    if state is not None and state.urns:
        yield from owners.unbinding_everything(config.settings, state.vhost, state.protected)


def _without_topology(snapshot: Snapshot) -> Plan:
    findings = list(_stack_findings(snapshot))
    deployed = snapshot.state.topologies.values() if snapshot.state else ()
    if routes := sum(len(topology.routes) for topology in deployed):
        fact = f"is false, so {count(routes, 'route')} and every client login will go. The queues stay."
        findings.append(Finding("route-going", "topology", fact, "If that is not meant, set it to true."))
    return Plan(snapshot, findings, (RunPulumi({}),) if snapshot.state else ())


def _from_what_is_known(snapshot: Snapshot) -> Plan:
    """Without the database or the broker there is no step, and no finding about an org."""
    findings = list(_stack_findings(snapshot))
    if (live := snapshot.live) is not None:
        nobody = fleet_on(snapshot, Database(orgs=()), live)
        findings += (finding for finding in _check(nobody, live, snapshot.config) if finding.org is None)
    return Plan(snapshot, gravest_first(findings))


def _for_some_orgs(snapshot: Snapshot, database: Database, live: Live, orgs: frozenset[int]) -> Plan:
    """Plan as if the fleet had no other org, and keep only what does not depend on the others."""
    their_rows = database.model_copy(update={"orgs": tuple(org for org in database.orgs if org.id in orgs)})
    plan = plan_for(
        replace(
            snapshot,
            database=their_rows,
            live=live.part_for(orgs),
            state=None,
            remembered_claim=snapshot.claimed_as,
        )
    )
    findings = [
        finding for finding in plan.findings if finding.code not in ("wrong-database", "override-unused")
    ]
    findings += owners.wrong_database(database, live.org_records)
    steps = tuple(step for step in plan.steps if not _changes_a_policy(step, live))
    return replace(plan, snapshot=snapshot, findings=gravest_first(findings), steps=steps, only=orgs)


def _changes_a_policy(step: Step, live: Live) -> bool:
    """A policy's pattern follows from the whole fleet. Only a missing safeguard can be added."""
    if isinstance(step, Add) and isinstance(step.value, Policy):
        return not is_safeguard(step.value) or any(policy.name == step.value.name for policy in live.policies)
    return isinstance(step, DropPolicy | DropOldExchange)


def _records(wanted: Wanted, live: Live, snapshot: Snapshot) -> tuple[str, list[Step]]:
    """Give the stack's claim, and the steps that write the broker's records.

    The add phase says only whom a new id stands for. Its config may not have been deployed, so it retires no
    password. A new name or a lost record waits for a run that has warned of it.
    """
    claim, steps = _claim(snapshot, live)
    if snapshot.state is not None and snapshot.is_reviewed and claim:  # never in the watcher
        steps += _settings(snapshot, live, claim)
    if owners.needs_migration(live):
        steps.append(MigrateRecords())
    known, lost = live.org_records, owners.without_record(wanted.fleet.orgs, live, snapshot.deployed)
    for org, record in wanted.fleet.records.items():
        if record == known.get(org):
            continue
        has_same_owner = org in known and record.owner == known[org].owner
        if has_same_owner or org in lost or org in wanted.changing_owner:
            steps.append(StoreLine(record.line, "pulumi"))
        else:
            owner_alone = replace(record, password_version=1, first_login=1)
            steps.append(StoreLine(owner_alone.line, "add"))
            if owner_alone != record:
                steps += [StoreLine(record.line, "pulumi"), DropLine(owner_alone.line)]
    return claim, steps


def _settings(snapshot: Snapshot, live: Live, claim: str) -> list[Step]:
    """Tell watchers this run's settings before it acts on them, so that none undoes its work."""
    found, wanted = settings_lines(live.records), lines_after_deploy(snapshot.config, claim, live.records)
    return [
        *(StoreLine(line, "add") for line in sorted(wanted - found)),
        *map(DropLine, sorted(found - wanted)),
    ]


def _claim(snapshot: Snapshot, live: Live) -> tuple[str, list[Step]]:
    name, found = snapshot.config.stack, managing_stack(live.records)
    if not name:
        return snapshot.claimed_as, []
    if found is None or not owners.is_managing(found, snapshot.config, snapshot.claimed_as):
        serial = found.serial + 1 if found else 1
        # A name can be used again for another broker's stack, so the claim also says where it was made.
        where = (name, serial, snapshot.config.management.endpoint, snapshot.config.settings.vhost)
        taken = StackRecord(serial, hashlib.sha256(repr(where).encode()).hexdigest()[:12], name)
        return taken.claim, [StoreLine(taken.line, "add")]
    if found.name != name:
        renamed = replace(found, serial=found.serial + 1, name=name)
        return found.claim, [StoreLine(renamed.line, "pulumi")]
    return found.claim, []


def _changed_logins(
    wanted: Wanted, state: State, config: Config
) -> tuple[tuple[Login, ...], tuple[Login, ...]]:
    """Give the logins that Pulumi creates, and those that get a new password."""
    logins = [
        (org, login) for org, part in wanted.declared.items() if org is not None for login in part.logins
    ]
    new = tuple(login for org, login in logins if login not in state.of(org).logins)
    existing = [(org, login) for org, login in logins if login in state.of(org).logins]
    if not existing:
        return new, ()
    is_new_secret = "clientSecret" in changes_since_last_deploy(state, config, None).keys
    last_records = latest_records(state.client_records)

    def has_new_record(org: int) -> bool:
        record = wanted.fleet.records.get(org)
        if record is None:  # a stale database may lack the org
            return False
        last_version = state.outputs.get(component_name(org), {}).get("clientPasswordVersion")
        last_owner = last_records[org].owner if org in last_records else 1
        return (last_version, last_owner) != (record.password_version, record.owner)

    return new, tuple(login for org, login in existing if is_new_secret or has_new_record(org))


def _logins_to_set(
    wanted: Wanted, live: Live, state: State, settings: Settings, new_passwords: Collection[Login]
) -> list[Add]:
    """A password that replaces another is set by a step, since Pulumi would leave the connections open."""
    ours = {name for name, user in live.users.items() if names.LOGIN_TAG in user.tags}
    replaced = [login for login in new_passwords if login.name in ours]
    steps = [Add(login, "pulumi") for login in replaced]
    for org, part in wanted.to_add.items():
        for login in (login for login in part.logins if login not in replaced):
            is_wrong = drift.is_missing(login, live, settings)
            if login in state.of(org).logins and is_wrong:
                steps.append(Add(login, "pulumi", is_repair=True))
            elif login.name in ours and (is_wrong or org in wanted.changing_owner):
                steps.append(Add(login, "pulumi"))
    return steps
