"""Carries a plan out on the broker. `deploy`, `pulumi up` and `watch --apply` change it through nothing else.

    add(plan)                             the add phase
    unblock(plan), before_pulumi(plan)    the pulumi phase, in which the command itself then runs Pulumi
    remove(config, values)                the remove phase

What the broker refuses becomes a finding of a new plan, which does without it. Raising Refusal is left for a
broker that does not answer, and for a route that cannot be put back.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from orgpipes import proca
from orgpipes.broker import writer
from orgpipes.broker.amqp import AmqpConnection
from orgpipes.broker.management import Management
from orgpipes.broker.survey import survey
from orgpipes.checks.finding import Finding
from orgpipes.checks.health import delay_seconds
from orgpipes.config.stack import Config
from orgpipes.errors import Refusal
from orgpipes.messages.mover import clear_fail_queue
from orgpipes.plan.gather import routes_to_keep_now
from orgpipes.plan.planner import plan_for
from orgpipes.plan.steps import (
    Add,
    DropLine,
    DropOldExchange,
    DropPolicy,
    MigrateRecords,
    Plan,
    Step,
    StoreLine,
    Unblock,
)
from orgpipes.text import some
from orgpipes.topology import names
from orgpipes.topology.fleet import password_of, routes_wanted
from orgpipes.topology.live import LAG_SECONDS, Live, LiveQueue
from orgpipes.topology.records import blocked_fail_queues, blocked_line, unbinding_lines
from orgpipes.topology.values import Binding, Policy, Removable, Value, is_safeguard


@dataclass
class AddOutcome:
    plan: Plan  # the one to go on with, which is another after a refusal
    done: list[Step] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)  # those that the first plan did not have


def add(plan: Plan) -> AddOutcome:
    """Carry out the add phase, or after a stop only what cannot wait."""
    if plan.stops(["add"]):
        return _add_in_spite_of_a_stop(plan)
    outcome = AddOutcome(plan)
    if not any(step.phase == "add" for step in plan.steps):
        return outcome
    additions = plan.each(Add, ["add"])
    with Management(plan.snapshot.config.management) as api:
        _create(api, outcome, [step for step in additions if not _is_delay_or_route(step.value)])
        # After a refused shared object, the routes that do not need it are still added.
        if not any(finding.level == "stop" for finding in outcome.findings):
            # What the lines say must be on the broker before the delays and routes that they are about.
            lines = outcome.plan.each(StoreLine, ["add"])
            trouble = _tidy(api, lines)
            outcome.done += [] if trouble else lines
            outcome.findings += trouble
            # The policies are the newest plan's: without a safeguard, an org may have to lose its delay.
            policies = [step for step in outcome.plan.each(Add, ["add"]) if isinstance(step.value, Policy)]
            bindings = [step for step in additions if isinstance(step.value, Binding)]
            _create(api, outcome, [step for step in policies + bindings if _is_delay_or_route(step.value)])
        if not outcome.plan.stops(["add"]):
            spent = outcome.plan.each(DropPolicy, ["add"])
            writer.remove(api, [step.policy for step in spent])
            outcome.done += spent
            for old in outcome.plan.each(DropOldExchange):
                api.call("DELETE", "exchanges", api.vhost, old.name, allow=(404,))
    return outcome


def unblock(plan: Plan, say: Callable[[str], None] = lambda _: None) -> str:
    """Clear the fail queues that the plan lists, after its add phase. Gives what is left undone, or ""."""
    config, orgs = plan.snapshot.config, [step.org for step in plan.each(Unblock)]
    if not orgs:
        return ""
    try:
        live = survey(config.management)
        holding = _holding_messages(orgs, live, config)
    except Refusal as refusal:
        return _not_cleared(dict.fromkeys(plan.blocked_fail_queues or orgs, str(refusal)))
    problems = {}
    for org in holding:
        try:
            had_delay = delay_seconds(names.fail(org), plan.snapshot.live or live) is not None
            cleared = clear_fail_queue(config.amqp, live, org, had_delay)
        except Refusal as refusal:  # one org's trouble must not cost the others their retries
            problems[org] = str(refusal)
            continue
        say(f"{names.fail(org)}: {cleared.parked:,} parked, {cleared.retried:,} retried.")
        if cleared.problem:
            problems[org] = cleared.problem
    no_longer_blocked = blocked_fail_queues(live.records).intersection(orgs).difference(problems)
    _perform(config, [DropLine(blocked_line(org)) for org in no_longer_blocked])
    # Or a `verify` or a deploy that follows at once would find these queues still blocked.
    _wait_for_statistics([org for org in holding if org not in problems], live, config, lambda held: not held)
    return _not_cleared(problems)


def _not_cleared(problems: dict[int, str]) -> str:
    queues_by_problem = defaultdict(list)
    for org, problem in problems.items():
        queues_by_problem[problem].append(names.fail(org))
    return "\n".join(
        f"{some(queues)} could not be cleared of old rejections, which block retries. {problem}"
        for problem, queues in queues_by_problem.items()
    )


def _holding_messages(orgs: list[int], live: Live, config: Config) -> list[int]:
    """Count over AMQP if there is a URL, since statistics lag. A run with nothing to move needs none."""
    orgs = [org for org in orgs if names.fail(org) in live.queues]
    if not config.amqp.url:
        depths = _wait_for_statistics(orgs, live, config, lambda held: held is not None)
        return [org for org, held in depths.items() if held != 0]
    with AmqpConnection(config.amqp) as connection:
        return [org for org in orgs if connection.count(names.fail(org))[0]]


def _wait_for_statistics(
    orgs: list[int], live: Live, config: Config, is_awaited: Callable[[int | None], bool]
) -> dict[int, int | None]:
    """Give the depths of these orgs' fail queues, once each is as awaited or the usual lag is over."""
    deadline = time.monotonic() + 2 * LAG_SECONDS
    while True:
        depths = {org: live.queues.get(names.fail(org), LiveQueue()).messages for org in orgs}
        if all(map(is_awaited, depths.values())) or time.monotonic() >= deadline:
            return depths
        time.sleep(1)
        live = survey(config.management)


def before_pulumi(plan: Plan) -> list[Finding]:
    """Do what Pulumi cannot: keep the records, repair logins, and shut out a password that is replaced."""
    return _perform(plan.snapshot.config, [step for step in plan.steps if step.phase == "pulumi"])


def close_connections(plan: Plan) -> None:
    """Shut out the old passwords after a run that has left it to Pulumi to change them."""
    if logins := plan.pulumi.new_passwords:
        with Management(plan.snapshot.config.management) as api:
            for login in logins:
                writer.close_connections(api, login)


def announce_unbinds(plan: Plan) -> list[Finding]:
    """Tell other deploys which routes may go. This comes before `routes_to_keep` is asked.

    A deploy that wants one of them then waits for the lock, on any backend, even with nothing else to do.
    """
    steps = [StoreLine(line, "pulumi") for line in unbinding_lines(plan.leaving)]
    return _perform(plan.snapshot.config, steps)


def withdraw_announcements(plan: Plan, others: Iterable[str]) -> None:
    _perform(plan.snapshot.config, [DropLine(line) for line in (*unbinding_lines(plan.leaving), *others)])


def remove(config: Config, values: list[Removable]) -> None:
    """Remove these, except for the routes to keep."""
    if not values:
        return
    routes = [value for value in values if isinstance(value, Binding)]
    staying = routes_to_keep_now(config, routes)
    try:
        with Management(config.management) as api:
            writer.remove(api, [value for value in values if value not in staying])
    finally:
        rebind_if_wanted(config, [route for route in routes if route not in staying])


def rebind_if_wanted(config: Config, routes: list[Binding]) -> list[Binding]:
    """Bind again those whose flag came back on while they were being unbound, and return them."""
    wanted_now = routes_wanted(proca.read(config.database), config.settings, routes) if routes else set()
    back = [route for route in routes if route in wanted_now]
    if back:
        try:
            restore(config, back)
        except Refusal as refusal:
            wanted = some(route.name for route in back)
            raise Refusal(
                f"{wanted} is wanted again, and may not be bound. {refusal} Deploy again."
            ) from None
    return back


def restore(config: Config, values: Iterable[Value]) -> None:
    with Management(config.management) as api:
        writer.restore(api, list(values), lambda login: password_of(login, config.settings))


def _add_in_spite_of_a_stop(plan: Plan) -> AddOutcome:
    outcome = AddOutcome(plan)
    if urgent := plan.urgent_additions:
        with Management(plan.snapshot.config.management) as api:
            _create(api, outcome, urgent)
            outcome.findings += _tidy(api, plan.each(StoreLine, ["add"]))
    return outcome


def _create(api: Management, outcome: AddOutcome, steps: list[Add]) -> None:
    """Note in `outcome` what was done. After a refusal, give it a new plan."""
    plan = outcome.plan
    failures = writer.add(api, (step.value for step in steps), absent=plan.snapshot.refused)
    refused = {failure.value: failure.reason for failure in failures}
    outcome.done += [step for step in steps if step.value not in refused]
    if refused:
        snapshot = replace(plan.snapshot, refused={**plan.snapshot.refused, **refused})
        outcome.plan = plan_for(snapshot, plan.only)
        known = set(plan.findings)
        outcome.findings += [
            finding for finding in outcome.plan.findings_for(["add"]) if finding not in known
        ]


def _is_delay_or_route(value: Value) -> bool:
    return isinstance(value, Binding | Policy) and not is_safeguard(value)


def _perform(config: Config, steps: Sequence[Step]) -> list[Finding]:
    if values := [step.value for step in steps if isinstance(step, Add)]:
        restore(config, values)
    if not any(isinstance(step, DropPolicy | MigrateRecords | StoreLine | DropLine) for step in steps):
        return []
    with Management(config.management) as api:
        return _tidy(api, steps)


def _tidy(api: Management, steps: Sequence[Step]) -> list[Finding]:
    """Carry out those of these steps that are about spent policies and the records. No route needs them."""
    writer.remove(api, [step.policy for step in steps if isinstance(step, DropPolicy)])
    try:
        writer.add_records(api, [step.line for step in steps if isinstance(step, StoreLine)])
        writer.remove_records(api, [step.line for step in steps if isinstance(step, DropLine)])
        if MigrateRecords() in steps:
            writer.migrate_records(api)
    except Refusal as refusal:
        writer.refuse_if_gone(api)
        fact = f"could not be written, so another stack or a reused id may go unnoticed. {refusal}"
        return [Finding("records-refused", names.RECORDS, fact, "Put that right and deploy again.")]
    return []
