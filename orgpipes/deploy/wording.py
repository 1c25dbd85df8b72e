"""Changes to the config and to the policies, in a reviewer's words."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from orgpipes.planning.config_changes import ConfigChanges, KeyChange
from orgpipes.planning.config_copy import NOT_SET
from orgpipes.planning.steps import Add, DropPolicy, Plan
from orgpipes.text import count, some
from orgpipes.topology import names
from orgpipes.topology.delays import WITHHELD_SECONDS
from orgpipes.topology.live import Live
from orgpipes.topology.matching import strongest
from orgpipes.topology.orgs import Database
from orgpipes.topology.records import org_titles
from orgpipes.topology.values import Policy

SHOWN_KEYS = 100
SHOWN_KEYS_AT_FIRST = 8  # in a stack's first deploy, where every key is new
_DELAY_KEYS = ("retryDelaySeconds", "retryBackoff", "orgs")


def titles(orgs: Collection[int], plan: Plan) -> dict[int, str]:
    database, live = plan.snapshot.database, plan.snapshot.live
    return org_titles(orgs, database or Database(orgs=()), live.records if live else ())


def which_orgs(orgs: Collection[int], plan: Plan) -> str:
    """Name these orgs, or the rest of the fleet where that is shorter."""
    fleet = plan.fleet
    others = sorted(fleet.orgs.keys() - set(orgs)) if fleet else []
    if len(orgs) > 1 and not others:
        return f"all {len(orgs):,} orgs"
    if len(orgs) > 5 and len(others) < len(orgs):
        return f"{len(orgs):,} orgs: all but {some(titles(others, plan).values())}"
    return some(titles(sorted(orgs), plan).values())


def config_lines(changes: ConfigChanges, plan: Plan) -> Iterator[str]:
    most = SHOWN_KEYS_AT_FIRST if changes.is_first_deploy else SHOWN_KEYS
    yield from (_key_line(change, plan) for change in changes.keys[:most])
    if len(changes.keys) > most:
        yield f"And {count(len(changes.keys) - most, 'more key')}."
    if changes.unknown is not None:
        now_set = f" Set now: {some(changes.unknown, 10)}." if changes.unknown else ""
        yield f"The last deploy kept no copy of its config, so other keys' old values are not known.{now_set}"


def _key_line(change: KeyChange, plan: Plan) -> str:
    what = " -> ".join(change.values) if change.values else "changed"
    affected = [org for org in change.orgs if plan.fleet and org in plan.fleet.orgs]
    return f"{change.path}: {what}" + (f", for {which_orgs(affected, plan)}" if affected else "")


def policy_lines(plan: Plan, secret_keys: Collection[str]) -> Iterator[str]:
    """Compare the policies that the broker has with those that it will have."""
    live, fleet = plan.snapshot.live, plan.fleet
    written = [step.value for step in plan.each(Add) if isinstance(step.value, Policy)]
    dropped = [step.policy.name for step in plan.each(DropPolicy)]
    if live is None or fleet is None or not (written or dropped):
        return
    before = {policy.name: policy for policy in live.policies}
    after = {name: policy for name, policy in before.items() if name not in dropped}
    after |= {policy.name: policy for policy in written}

    orgs_by_change = defaultdict(list)
    for org in fleet.orgs:
        old, new = _delay(org, live.policies, live), _delay(org, after.values(), live)
        if old != new:
            is_secret = any(key in secret_keys for key in _DELAY_KEYS)
            orgs_by_change["changed" if is_secret else f"{old} -> {new}"].append(org)
    for change, orgs in sorted(orgs_by_change.items(), key=lambda entry: -len(entry[1])):
        yield f"Retry delay {change} for {which_orgs(orgs, plan)}."

    if created := [policy.name for policy in written if policy.name not in before]:
        yield f"Policies to create: {_policy_names(created)}."
    for policy in written:
        if policy.name in before and (differences := _differences(before[policy.name], policy, secret_keys)):
            yield f"Policy {_policy_names([policy.name])}: {'; '.join(differences)}."
    if dropped:
        yield f"Policy {_policy_names(dropped)} will go."


def _delay(org: int, policies: Iterable[Policy], live: Live) -> str:
    applied = strongest(policies, names.fail(org), live)
    milliseconds = dict(applied[0].definition).get("message-ttl", "") if applied else ""
    if not milliseconds.isdecimal() or int(milliseconds) == WITHHELD_SECONDS * 1000:
        return "none"
    return f"{int(milliseconds) / 1000:.10g} s"


def _policy_names(policies: Sequence[str]) -> str:
    """Only count the policies of other delays. Their names hold a delay that may be secret."""
    named = [name for name in policies if name == names.DEFAULT_POLICY or not names.is_our_policy(name)]
    if others := len(policies) - len(named):
        named.append(f"{names.DEFAULT_POLICY}-* for {count(others, 'other delay')}")
    return ", ".join(named)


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
