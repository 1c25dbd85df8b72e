"""How the config differs from the last deployed one, and which orgs each key affects."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from orgpipes.engine.state import State
from orgpipes.planning.config_copy import ConfigCopy, as_text, top_level_key
from orgpipes.planning.steps import Plan
from orgpipes.settings.stack import OrgSettings
from orgpipes.topology import names

_FOR_EVERY_ORG = ("vhost", "systemDeliver", "catchUnrouted", "retryBackoff", "retryPolicy")


@dataclass(frozen=True)
class KeyChange:
    path: str
    values: tuple[str, str] | None  # the old and the new; None for a secret
    orgs: tuple[int, ...] = ()


@dataclass(frozen=True)
class ConfigChanges:
    keys: tuple[KeyChange, ...] = ()
    secret_keys: frozenset[str] = (
        frozenset()
    )  # the top-level keys that are secret, or were at the last deploy
    is_first_deploy: bool = False
    # If the stack has no copy of its last config: the keys that are set, and whose old value is not known.
    unknown: tuple[str, ...] | None = None


def config_changes(plan: Plan) -> ConfigChanges:
    config, state = plan.snapshot.config, plan.state
    new, old, unknown = ConfigCopy.of(config), ConfigCopy.stored_in(state.outputs), None
    if state.is_empty or not (old or state.urns or state.republisher_resources):
        old = ConfigCopy({}, {})
    elif old is None:
        known = dict(_shown_by_the_resources(state))
        old = ConfigCopy(new.keys | known, new.secrets)
        unknown = tuple(path for path in (*new.keys, *new.secrets) if path not in known)

    secret_keys = frozenset({*old.secrets, *new.secrets})
    changes = [
        KeyChange(key, None, _orgs_affected(key, plan))
        for key in secret_keys
        if old.secrets.get(key) != new.secrets.get(key)
    ]
    changes += [
        KeyChange(path, (old.value(path), new.value(path)), _orgs_affected(path, plan))
        for path in old.keys.keys() | new.keys.keys()
        if old.value(path) != new.value(path) and secret_keys.isdisjoint((path, top_level_key(path)))
    ]
    changes.sort(key=lambda change: (top_level_key(change.path) == "orgs", -len(change.orgs), change.path))
    return ConfigChanges(tuple(changes), secret_keys, state.is_empty, unknown)


def _shown_by_the_resources(state: State) -> Iterator[tuple[str, str]]:
    """Give the keys whose last value can be read from the state itself."""
    for policy in state.of(None).policies:
        if policy.name == names.DEFAULT_POLICY:
            yield "retryDelaySeconds", as_text(int(dict(policy.definition)["message-ttl"]) // 1000)
            yield "retryPolicy.priority", as_text(policy.priority)
            yield "protect", as_text(state.protected)
            yield "vhost", as_text(state.vhost)
    if state.republisher_resources:
        yield "republisher.image", as_text(state.image)


def _orgs_affected(path: str, plan: Plan) -> tuple[int, ...]:
    if one_org := re.match(r"orgs\.(\d+)\.", path):
        return (int(one_org[1]),)
    overrides, no_override = plan.snapshot.config.settings.orgs, OrgSettings()

    def is_affected(own: OrgSettings) -> bool:
        match path:
            case "retryDelaySeconds":
                return own.retry_delay_seconds is None
            case "retryLimit":
                return own.retry_limit is None
            case "clientSecret":
                return own.client
            case _:
                return top_level_key(path) in _FOR_EVERY_ORG

    fleet = plan.fleet.orgs if plan.fleet else ()
    return tuple(org for org in sorted(fleet) if is_affected(overrides.get(org, no_override)))
