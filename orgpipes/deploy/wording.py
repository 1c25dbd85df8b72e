"""Changes to the config and to the policies, in a reviewer's words."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from orgpipes.engine.last_deploy import NOT_SET, top_level_key
from orgpipes.planning.steps import Add, DropPolicy, Plan
from orgpipes.settings.stack import OrgSettings
from orgpipes.text import count, some
from orgpipes.topology import names
from orgpipes.topology.live import Live
from orgpipes.topology.matching import strongest
from orgpipes.topology.orgs import Database
from orgpipes.topology.records import org_titles
from orgpipes.topology.values import Policy

SHOWN_KEYS = 100
SHOWN_KEYS_AT_FIRST = 8  # in a stack's first deploy, where every key is new
_FOR_EVERY_ORG = ("vhost", "systemDeliver", "catchUnrouted", "retryBackoff", "retryPolicy")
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


def config_lines(plan: Plan) -> Iterator[str]:
    """Give each changed key, those for the most orgs first, and then what changed in the program."""
    changes = plan.changes
    affected = {path: _orgs_affected(path, plan) for path in changes.keys}
    paths = sorted(affected, key=lambda path: (top_level_key(path) == "orgs", -len(affected[path]), path))
    most = SHOWN_KEYS_AT_FIRST if changes.is_first_deploy else SHOWN_KEYS
    for path in paths[:most]:
        what = " -> ".join(changes.keys[path] or ["changed"])
        yield f"{path}: {what}" + (f", for {which_orgs(affected[path], plan)}" if affected[path] else "")
    if len(paths) > most:
        yield f"And {count(len(paths) - most, 'more key')}."
    for name, (old, new) in changes.program.items():
        if name.startswith("pulumi-") and NOT_SET not in (old, new):
            yield f"{name}: {old} -> {new}"
    if changes.unknown is not None:
        now_set = f" Set now: {some(changes.unknown, 10)}." if changes.unknown else ""
        yield f"The last deploy kept no copy of its config, so other keys' old values are not known.{now_set}"


def _orgs_affected(path: str, plan: Plan) -> list[int]:
    overrides, no_override = plan.snapshot.config.settings.orgs, OrgSettings()

    def is_affected(org: int) -> bool:
        own = overrides.get(org, no_override)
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


def policy_lines(plan: Plan) -> Iterator[str]:
    """Compare the policies that the broker has with those that it will have."""
    live, fleet, secret_keys = plan.snapshot.live, plan.fleet, plan.changes.secret_keys
    is_secret = any(key in secret_keys for key in _DELAY_KEYS)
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
            orgs_by_change["changed" if is_secret else f"{old} -> {new}"].append(org)
    for change, orgs in sorted(orgs_by_change.items(), key=lambda entry: -len(entry[1])):
        yield f"Retry delay {change} for {which_orgs(orgs, plan)}."

    if created := [policy.name for policy in written if policy.name not in before]:
        yield f"Policies to create: {_policy_names(created, is_secret)}."
    for policy in written:
        if policy.name in before and (differences := _differences(before[policy.name], policy, secret_keys)):
            yield f"Policy {_policy_names([policy.name], is_secret)}: {'; '.join(differences)}."
    if dropped:
        yield f"Policy {_policy_names(dropped, is_secret)} will go."


def _delay(org: int, policies: Iterable[Policy], live: Live) -> str:
    applied = strongest(policies, names.fail(org), live)
    milliseconds = dict(applied[0].definition).get("message-ttl", "") if applied else ""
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
