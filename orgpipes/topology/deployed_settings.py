"""The settings of the last deploy, which it leaves in the broker's records for the watcher to follow.

The watcher has no Pulumi state, and its copy of the config files may be older or newer than the last deploy.
The settings are JSON, cut into lines that fit a binding key. Of several whole versions, the greatest counts.

The lines say `v2` so that earlier releases, which refuse such records, stop instead of undoing the deploy.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace

from pydantic import ValidationError

from orgpipes.config.stack import Config, OrgSettings, Settings
from orgpipes.errors import Refusal
from orgpipes.topology.records import managing_stack

# What the watcher acts on. It never changes a login.
_KEYS = {
    "system_deliver",
    "catch_unrouted",
    "retry_delay_seconds",
    "retry_limit",
    "retry_backoff",
    "retry_policy",
}
_ORG_KEYS = {"retry_delay_seconds", "retry_limit", "extra_queues"}

_PART_LENGTH = 160  # a binding key has 255 bytes at most
_LINE = re.compile(r"v2 settings serial=(\d+) claim=(\S+) id=(\w+) parts=(\d+) part=(\d+) (.*)")


@dataclass(frozen=True, order=True)
class _Version:
    serial: int
    claim: str  # of the stack that deployed it
    text: str

    @property
    def lines(self) -> list[str]:
        # The id keeps apart the lines of two deploys that raced for one serial.
        id = hashlib.sha256(self.text.encode()).hexdigest()[:8]
        parts = [self.text[start : start + _PART_LENGTH] for start in range(0, len(self.text), _PART_LENGTH)]
        head = f"v2 settings serial={self.serial} claim={self.claim} id={id} parts={len(parts)}"
        return [f"{head} part={number} {part}" for number, part in enumerate(parts, start=1)]


def settings_lines(records: Iterable[str]) -> set[str]:
    return set(filter(_LINE.fullmatch, records))


def lines_after_deploy(config: Config, claim: str, records: Iterable[str]) -> set[str]:
    """Give the lines that a deploy of this config leaves, in place of `settings_lines`."""
    text, last = _text_of(config), _latest(records)
    if last and (last.claim, last.text) == (claim, text):
        return set(last.lines)
    return set(_Version(last.serial + 1 if last else 1, claim, text).lines)


def as_deployed(config: Config, records: frozenset[str]) -> Config:
    """Lay the settings of the last deploy over the config, if the vhost's stack has recorded any."""
    last, stack = _latest(records), managing_stack(records)
    if last is None or stack is None or last.claim != stack.claim:
        return config
    try:
        deployed = Settings.model_validate_json(last.text)
    except ValidationError:
        raise Refusal(
            "The last deploy recorded settings that this orgpipes lacks. Upgrade this one."
        ) from None
    update = {key: getattr(deployed, key) for key in deployed.model_fields_set}
    update["orgs"] = _with_logins_of(config.settings.orgs, deployed.orgs)
    return replace(config, settings=config.settings.model_copy(update=update))


def _with_logins_of(own: dict[int, OrgSettings], deployed: dict[int, OrgSettings]) -> dict[int, OrgSettings]:
    default, orgs = OrgSettings(), {}
    for org in own.keys() | deployed.keys():
        update = {key: getattr(deployed.get(org, default), key) for key in _ORG_KEYS}
        orgs[org] = own.get(org, default).model_copy(update=update)
    return {org: settings for org, settings in orgs.items() if settings != default}


def _text_of(config: Config) -> str:
    """Every user of the broker can read this. It tells them little that its queues and policies do not."""
    values = config.settings.model_dump(mode="json", by_alias=True, include=_KEYS)
    orgs = {
        org: own.model_dump(mode="json", by_alias=True, include=_ORG_KEYS, exclude_defaults=True)
        for org, own in config.settings.orgs.items()
    }
    values["orgs"] = {org: own for org, own in orgs.items() if own}
    return json.dumps(values, sort_keys=True, separators=(",", ":"))


def _latest(records: Iterable[str]) -> _Version | None:
    """Pass over a version that lacks a part: its deploy has changed nothing else yet."""
    found: dict[tuple[int, str, str, int], dict[int, str]] = defaultdict(dict)
    for match in filter(None, map(_LINE.fullmatch, records)):
        serial, claim, id, total, number, part = match.groups()
        found[int(serial), claim, id, int(total)][int(number)] = part
    whole = (
        _Version(serial, claim, "".join(part for _, part in sorted(parts.items())))
        for (serial, claim, _, total), parts in found.items()
        if len(parts) == total
    )
    return max(whole, default=None)
