"""A plan as a reviewer reads it: first what changes, then the findings."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from orgpipes.checks.finding import Finding, contents
from orgpipes.plan.runs import NOTHING, Run
from orgpipes.plan.steps import WHAT_A_RUN_WILL_DO, Add, DropPolicy, MigrateRecords, Plan, digest_of
from orgpipes.report import findings
from orgpipes.routes import Database
from orgpipes.stack.last_deploy import NOT_SET, SECRET_NAME, as_text, top_level_key
from orgpipes.stack.state import ORG, REPUBLISHER, SHARED, TOKENS
from orgpipes.terminal import labelled
from orgpipes.text import count, markdown, printable, some, with_stack
from orgpipes.topology import names
from orgpipes.topology.live import Live, LiveQueue
from orgpipes.topology.policies import imposed_keys
from orgpipes.topology.records import org_titles
from orgpipes.topology.values import Binding, Exchange, Login, Policy, Queue, describe

# A pull request comment has a size limit.
SHOWN_ORGS = 50
SHOWN_STEPS = 100
SHOWN_ORGS_AT_FIRST = 3  # of those that only gain routes, in a stack's first deploy
SHOWN_KEYS = 100
SHOWN_KEYS_AT_FIRST = 8  # there every key is new

_FOR_EVERY_ORG = ("vhost", "systemDeliver", "catchUnrouted", "retryBackoff", "retryPolicy")
_DELAY_KEYS = ("retryDelaySeconds", "retryBackoff", "orgs")

# Besides stops and errors, these findings tell what the run will do, or leave undone.
_ABOUT_THE_RUN = WHAT_A_RUN_WILL_DO | {"stale-standby", "logins-hidden", "leftover-routes"}
# These come from an org's flags or its settings, so they are news when the run changes those.
_FROM_FLAGS_OR_SETTINGS = frozenset(
    {"unrouted-confirm", "retry-unrouted"}
    | {"override-unused", "key-matches-nothing", "unlisted-route", "password-retired", "rotation"}
)
# These are about what becomes of our policies, so they are news when the run writes one.
_FROM_POLICIES = frozenset({"policy-delay-replaced", "retry-withheld", "operator-policy"})


@dataclass
class _OrgRow:
    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    queue_contents: list[str] = field(default_factory=list)  # one for each removed route
    messages: int = 0  # in the queues that lose a route


def plan_as_text(plan: Plan, runs: list[Run], steps: Sequence[str] = (), *, is_preview: bool = False) -> str:
    """`steps` has what Pulumi will do beyond the plan.

    A preview only counts the standing findings. The log of a real deploy lists them.
    """
    rows, more = _rows(plan)
    lines = list(_summary(plan, runs, steps))
    for title, row in rows.items():
        lines += [title, *(f"  + {route}" for route in row.added)]
        lines += [
            f"  - {route} ({queue})" for route, queue in zip(row.removed, row.queue_contents, strict=True)
        ]
    lines = [printable(line) for line in (*lines, *more)]

    in_view, standing = _split_findings(plan) if is_preview else (plan.findings_for(), [])
    lines += [labelled(level, line) for level, line in findings.lines(in_view)]
    if standing:
        lines.append(with_stack(f"{_standing_summary(standing)} `orgpipes verify` lists them."))
    lines.append(findings.tally(plan.findings_for()))
    return _without_secret_names("\n".join(lines), plan) + f"\nPlan digest: {digest_of(plan)}"


def plan_as_markdown(plan: Plan, runs: list[Run], steps: Sequence[str] = ()) -> str:
    rows, more = _rows(plan)
    table = ["| Org | Routes added | Routes removed | Their queues, which stay |", "|---|---|---|---|"]
    for title, row in rows.items():
        cells = ("<br>".join(map(markdown, cell)) for cell in (row.added, row.removed, row.queue_contents))
        table.append(f"| {markdown(title)} | {' | '.join(cells)} |")
    in_view, standing = _split_findings(plan)
    folded = (
        f"<details><summary>{_standing_summary(standing)}</summary>\n\n{_as_list(standing)}\n\n</details>"
    )
    parts = [
        "### orgpipes plan",
        "\n".join(f"- {markdown(line)}" for line in _summary(plan, runs, steps)),
        "\n".join(table) if rows else "",
        *more,
        findings.tally(plan.findings_for()),
        _as_list(in_view),
        folded if standing else "",
    ]
    text = "\n\n".join(part for part in parts if part)
    return _without_secret_names(text, plan) + f"\n\nPlan digest: {digest_of(plan)}"


def _as_list(found: Sequence[Finding]) -> str:
    return "\n".join(f"- **{level}** {markdown(line)}" for level, line in findings.lines(found))


def _split_findings(plan: Plan) -> tuple[list[Finding], list[Finding]]:
    """Return the findings that a reviewer of this run must see, and the standing ones."""
    changed_orgs = {names.org_of(route.source) for route in (*_routes_added(plan), *_routes_removed(plan))}
    changed_orgs |= {int(path.split(".")[1]) for path in plan.changes.keys if path.startswith("orgs.")}
    writes_policy = any(names.is_our_policy(step.value.name) for step in plan.each(Add))

    def is_in_view(finding: Finding) -> bool:
        if finding.code in _FROM_FLAGS_OR_SETTINGS:
            return finding.org in changed_orgs and not plan.changes.is_first_deploy
        if finding.code in _FROM_POLICIES:
            return writes_policy
        return finding.level in ("stop", "error") or finding.code in _ABOUT_THE_RUN

    found = plan.findings_for()
    return list(filter(is_in_view, found)), [finding for finding in found if not is_in_view(finding)]


def _standing_summary(standing: Sequence[Finding]) -> str:
    counts = Counter(finding.code for finding in standing)  # the gravest codes come first
    return f"Standing findings: {some((f'{number:,} {code}' for code, number in counts.items()), 6)}."


def _without_secret_names(text: str, plan: Plan) -> str:
    """Hide the vhost and the broker's address if they were set with --secret. Any line may name them."""
    config = plan.snapshot.config
    for key, value in {
        "vhost": config.settings.vhost,
        "rabbitmq:endpoint": config.provider.get("endpoint"),
    }.items():
        if value and key in config.secret_keys:
            text = text.replace(value, "(secret)").replace(markdown(value), "(secret)")
    return text


def _rows(plan: Plan) -> tuple[dict[str, _OrgRow], list[str]]:
    """Return the rows by their titles, and a line about the orgs that are left out."""
    live = plan.snapshot.live
    if plan.fleet is None or live is None:
        return {}, []
    rows: dict[int, _OrgRow] = defaultdict(_OrgRow)
    for route in _routes_added(plan):
        rows[names.org_of(route.source) or 0].added.append(route.name)
    for route in _routes_removed(plan):
        row, queue = rows[names.org_of(route.source) or 0], live.queues.get(route.destination, LiveQueue())
        row.removed.append(route.name)
        row.queue_contents.append(contents(queue))
        row.messages += 0 if route.destination == names.SYSTEM_QUEUE else queue.messages or 0

    # Removals first, from the fullest queue down: they are what a reviewer must not miss.
    worst_first = sorted(rows, key=lambda org: (not rows[org].removed, -rows[org].messages, org))
    losing = sum(bool(row.removed) for row in rows.values())
    most = min(SHOWN_ORGS, losing + SHOWN_ORGS_AT_FIRST) if plan.changes.is_first_deploy else SHOWN_ORGS
    more = [f"And {count(len(rows) - most, 'more org')}."] if len(rows) > most else []
    return {title: rows[org] for org, title in _titles(worst_first[:most], plan).items()}, more


def _summary(plan: Plan, runs: list[Run], steps: Sequence[str]) -> Iterator[str]:
    config = plan.snapshot.config
    on_the_broker = [*plan.each(Add), *plan.each(DropPolicy), *plan.each(MigrateRecords), *plan.removals()]
    if not (runs or on_the_broker or plan.notices):
        yield "Nothing to change."
        return
    yield from _config_lines(plan)
    if plan.fleet:
        yield f"On the vhost {config.settings.vhost} at {config.management.endpoint}:"
        yield from _broker_changes(plan)
        yield from _policy_lines(plan)
    if causes := plan.changes.beyond_the_database:
        yield f"Beyond the database: {'; '.join(causes)}."
    yield from _pulumi_runs(runs)
    yield from (f"Pulumi will {step}" for step in steps[:SHOWN_STEPS])
    if len(steps) > SHOWN_STEPS:
        yield f"And {count(len(steps) - SHOWN_STEPS, 'more step')}, which `pulumi preview` lists."


def _pulumi_runs(runs: list[Run]) -> Iterator[str]:
    if batches := [run for run in runs if run.scope == "orgs"]:
        orgs = sum(len(run.orgs) for run in batches)
        if orgs or not batches[0].targets[0].endswith(NOTHING):
            yield f"Pulumi will run for the shared objects and {count(orgs, 'org')}."
        else:
            yield "Pulumi will run for the stack's outputs."
    if any(run.scope == "republisher" and len(run.targets) == 1 for run in runs):
        yield "Pulumi will run for the republisher."
    if any(run.scope in ("topology", "everything") for run in runs):
        yield "Pulumi will run for everything, as the program or its config has changed."


def _broker_changes(plan: Plan) -> Iterator[str]:
    yield f"{count(len(_routes_added(plan)), 'route')} to add, {len(_routes_removed(plan)):,} to remove."
    added, pulumi = [step.value for step in plan.each(Add)], plan.pulumi
    lists = {
        "Exchanges to create": [value.name for value in added if isinstance(value, Exchange)],
        "Queues to create": [value.name for value in added if isinstance(value, Queue)],
        "Logins to create": [login.name for login in pulumi.new_logins],
        "Logins to delete": [value.name for value in plan.removals() if isinstance(value, Login)],
        "Passwords to rotate, which locks out the old ones": [login.name for login in pulumi.new_passwords],
        "Objects to repair": [describe(step.value) for step in plan.each(Add) if step.is_repair],
    }
    for title, listed in lists.items():
        if listed:
            yield f"{title}: {some(listed, 10)}."
    yield from plan.notices
    if plan.each(MigrateRecords):
        yield f"The exchange {names.RECORDS} will be made anew, with all its records."


def _routes_added(plan: Plan) -> list[Binding]:
    return [step.value for step in plan.each(Add) if isinstance(step.value, Binding) and step.value.is_route]


def _routes_removed(plan: Plan) -> list[Binding]:
    return [value for value in plan.removals() if isinstance(value, Binding)]


def _titles(orgs: Collection[int], plan: Plan) -> dict[int, str]:
    database, live = plan.snapshot.database, plan.snapshot.live
    return org_titles(orgs, database or Database(orgs=()), live.records if live else ())


def _which_orgs(orgs: Collection[int], plan: Plan) -> str:
    """Name these orgs, or the rest of the fleet where that is shorter."""
    fleet = plan.fleet
    others = sorted(fleet.orgs.keys() - set(orgs)) if fleet else []
    if len(orgs) > 1 and not others:
        return f"all {len(orgs):,} orgs"
    if len(orgs) > 5 and len(others) < len(orgs):
        return f"{len(orgs):,} orgs: all but {some(_titles(others, plan).values())}"
    return some(_titles(sorted(orgs), plan).values())


def _config_lines(plan: Plan) -> Iterator[str]:
    """Give each changed key, those for the most orgs first, and then what changed in the program."""
    changes = plan.changes
    affected = {path: _orgs_affected(path, plan) for path in changes.keys}
    paths = sorted(affected, key=lambda path: (top_level_key(path) == "orgs", -len(affected[path]), path))
    most = SHOWN_KEYS_AT_FIRST if changes.is_first_deploy else SHOWN_KEYS
    for path in paths[:most]:
        what = " -> ".join(changes.keys[path] or ["changed"])
        yield f"{path}: {what}" + (f", for {_which_orgs(affected[path], plan)}" if affected[path] else "")
    if len(paths) > most:
        yield f"And {count(len(paths) - most, 'more key')}."
    for name, (old, new) in changes.program.items():
        if name.startswith("pulumi-") and NOT_SET not in (old, new):
            yield f"{name}: {old} -> {new}"
    if changes.unknown is not None:
        now_set = f" Set now: {some(changes.unknown, 10)}." if changes.unknown else ""
        yield f"The last deploy kept no copy of its config, so other keys' old values are not known.{now_set}"


def _orgs_affected(path: str, plan: Plan) -> list[int]:
    def is_affected(org: int) -> bool:
        own = plan.snapshot.config.settings.of(org)
        match path:
            case "retryDelaySeconds":
                return own.retry_delay_seconds is None
            case "retryLimit":
                return own.retry_limit is None
            case "clientSecret":
                return own.client
            case _:
                return path.startswith(f"orgs.{org}.") or top_level_key(path) in _FOR_EVERY_ORG

    return sorted(filter(is_affected, plan.fleet.orgs if plan.fleet else ()))


def _policy_lines(plan: Plan) -> Iterator[str]:
    """Compare the policies that the broker has with those that it will have."""
    live, fleet, secret_keys = plan.snapshot.live, plan.fleet, plan.changes.secret_keys
    is_secret = any(key in secret_keys for key in _DELAY_KEYS)
    written = [step.value for step in plan.each(Add) if isinstance(step.value, Policy)]
    dropped = [step.policy.name for step in plan.each(DropPolicy)]
    if live is None or fleet is None or not (written or dropped):
        return
    before = {policy.name: policy for policy in live.policies}
    after = before | {policy.name: policy for policy in written}
    live_after = replace(live, policies=tuple(after[name] for name in after if name not in dropped))

    orgs_by_change = defaultdict(list)
    for org in fleet.orgs:
        old, new = _delay(org, live), _delay(org, live_after)
        if old != new:
            orgs_by_change["changed" if is_secret else f"{old} -> {new}"].append(org)
    for change, orgs in sorted(orgs_by_change.items(), key=lambda entry: -len(entry[1])):
        yield f"Retry delay {change} for {_which_orgs(orgs, plan)}."

    if created := [policy.name for policy in written if policy.name not in before]:
        yield f"Policies to create: {_policy_names(created, is_secret)}."
    for policy in written:
        if policy.name in before and (differences := _differences(before[policy.name], policy, secret_keys)):
            yield f"Policy {_policy_names([policy.name], is_secret)}: {'; '.join(differences)}."
    if dropped:
        yield f"Policy {_policy_names(dropped, is_secret)} will go."


def _delay(org: int, live: Live) -> str:
    milliseconds = imposed_keys(names.fail(org), live).get("message-ttl", "")
    return f"{int(milliseconds) / 1000:.10g} s" if milliseconds.isdecimal() else "none"


def _policy_names(policies: Sequence[str], is_delay_secret: bool) -> str:
    """The name of a policy for another delay than the default holds that delay."""
    return some(
        (re.sub(r"-[0-9]+s", "-(secret)", name) if is_delay_secret else name for name in policies), 10
    )


def _differences(old: Policy, new: Policy, secret_keys: Collection[str]) -> list[str]:
    """List what changes in a policy. The lines about delays give a retry policy's queues and TTL."""
    before, after = (
        {"priority": str(policy.priority), "apply-to": policy.apply_to, **dict(policy.definition)}
        for policy in (old, new)
    )
    is_retry_policy = names.is_our_policy(new.name)
    differences = [
        f"{key} {before.get(key, NOT_SET)} -> {after.get(key, NOT_SET)}"
        for key in before | after
        if before.get(key) != after.get(key) and not (is_retry_policy and key == "message-ttl")
    ]
    if differences and "retryPolicy" in secret_keys:
        return ["changed"]
    if old.pattern != new.pattern and not is_retry_policy:
        differences.append("the queues or exchanges that it covers change")
    return differences


# The steps of Pulumi's own preview

PulumiStep = dict[str, Any]

_NO_CHANGE = ("same", "read", "refresh", "create-replacement", "delete-replaced")
_WORST_FIRST = ("delete", "replace", "update")
_SECRET = "[secret]"  # how Pulumi's preview spells any secret
_UNKNOWN = "04da6b54-80e4-46f7-96ec-b56ff0331ba9"  # and any value that it does not know yet


def describe_steps(steps: Sequence[PulumiStep], secret_keys: Collection[str]) -> list[str]:
    """Give a line for each step that the plan lacks, the worst first. Creates of one type share a line."""
    lines, created = [], defaultdict(list)
    for step in sorted(filter(_is_news, steps), key=_rank):
        _, _, types, name = step["urn"].split("::", 3)
        kind = types.rpartition("$")[2]
        if step["op"] == "create":
            created[kind].append(name)
            continue
        is_retained = step["op"] == "delete" and step.get("oldState", {}).get("retainOnDelete")
        action = "forget, and keep," if is_retained else step["op"]
        properties = "; ".join(_changed_properties(step, _may_hold_a_secret(types, secret_keys)))
        lines.append(f"{action} {kind} {name}" + (f" ({properties})" if properties else ""))
    return lines + [f"create {kind} {some(names, 20)}" for kind, names in created.items()]


def _is_news(step: PulumiStep) -> bool:
    """The plan already has our policies, and our own creates and deletes, of which there can be thousands."""
    types, operation = step["urn"].split("::")[2], step["op"]
    is_ours = types.startswith((ORG, SHARED))
    is_planned = is_ours and (operation in ("create", "delete") or types.endswith(TOKENS[Policy]))
    return operation not in _NO_CHANGE and not is_planned and types != "pulumi:pulumi:Stack"


def _rank(step: PulumiStep) -> tuple[int, str]:
    return _WORST_FIRST.index(step["op"]) if step["op"] in _WORST_FIRST else len(_WORST_FIRST), step["urn"]


def _may_hold_a_secret(types: str, secret_keys: Collection[str]) -> bool:
    """Tell whether a resource may be made from a secret key. Pulumi hides only what stayed marked as one."""
    if types.startswith((ORG, SHARED)):  # only a password changes in those
        return True
    if types.startswith(REPUBLISHER):
        return any(key == "republisher" or key.startswith("gcp:") for key in secret_keys)
    # The user's own code can read any key.
    return any(":" in key and not key.startswith("rabbitmq:") for key in secret_keys)


def _changed_properties(step: PulumiStep, hides_values: bool) -> Iterator[str]:
    old_inputs, new_inputs = (step.get(side, {}).get("inputs", {}) for side in ("oldState", "newState"))
    for name in sorted(step.get("diffReasons") or ()):
        old, new = dict(_paths(old_inputs.get(name), name)), dict(_paths(new_inputs.get(name), name))
        changed = sorted(path for path in old | new if old.get(path, NOT_SET) != new.get(path, NOT_SET))
        if not changed:  # a secret looks the same on both sides
            yield f"{name}: changed"
        for path in changed:
            before, after = old.get(path, NOT_SET), new.get(path, NOT_SET)
            is_hidden = hides_values or SECRET_NAME.search(path) or _is_secret(before) or _is_secret(after)
            yield f"{path}: changed" if is_hidden else f"{path}: {before} -> {after}"


def _is_secret(text: str) -> bool:
    return text == _SECRET or ("://" in text and "@" in text)  # a URL with a login


def _paths(value: Any, path: str) -> Iterator[tuple[str, str]]:
    """Give each plain value with its path. A list's entries go by their names, if they have any."""
    if isinstance(value, dict):
        for key in value.keys() - {"__defaults"}:
            yield from _paths(value[key], f"{path}.{key}")
    elif isinstance(value, list) and any(isinstance(entry, dict) for entry in value):
        for place, entry in enumerate(value):
            if isinstance(entry, dict) and entry.keys() - {"__defaults"} == {"name", "value"}:
                yield from _paths(entry["value"], f"{path}[{entry['name']}]")
            else:
                yield from _paths(entry, f"{path}[{place}]")
    else:
        yield path, as_text(value).replace(_UNKNOWN, "(known after the run)")
