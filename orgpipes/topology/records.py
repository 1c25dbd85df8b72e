"""What orgpipes must remember for longer than Pulumi's state does, as lines of text.

The broker keeps each line as a binding key of the exchange `orgpipes.records`. There it outlives its org,
every broker user can read it, and `watch --apply` needs no state. The greatest of an org's lines counts,
so two writers cannot undo each other. Each line begins with its format's version.
"""

import hashlib
import json
import re
import secrets
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import cache

from pydantic import ValidationError

from orgpipes.config.stack import Config, OrgSettings, Settings
from orgpipes.errors import Refusal
from orgpipes.routes import Database, Org
from orgpipes.text import printable
from orgpipes.topology.values import EVERYTHING, Binding, is_table_route

NAME_BYTES = 100  # a binding key has 255 at most

_RUN = secrets.token_hex(4)  # so that one run never withdraws the announcement of another by mistake
_ORG = re.compile(
    r"v1 org=(\d+) owner=(\d+) serial=(\d+) password=(\d+) login=(\d+) inserted=(\S*) name=(.*)"
)
_STACK = re.compile(r"v1 stack serial=(\d+) claim=(\S+) name=(\S+)")
_UNBINDING = re.compile(r"v1 unbinding run=\w+ (\S+) -> (\S+)")
_BLOCKED = re.compile(r"v1 blocked org=(\d+) .*")
_LATER_VERSION = re.compile(r"v(?!1 |2 settings )\d+ ")


@dataclass(frozen=True, order=True)
class OrgRecord:
    """Whom an id stands for, and which passwords are dead. Of two records of one id, the greater counts."""

    org: int
    owner: int = 1  # rises when the id passes to another org
    serial: int = 1  # rises with every other change
    password_version: int = 1  # lower versions never work again
    first_login: int = 1  # nor do logins with a lower number
    inserted_at: str = ""  # empty until a role that may read it has been used
    name: str = ""

    @property
    def line(self) -> str:
        return (
            f"v1 org={self.org} owner={self.owner} serial={self.serial} password={self.password_version} "
            f"login={self.first_login} inserted={self.inserted_at} name={self.name}"
        )

    def is_of_another(self, org: Org) -> bool:
        """Tell whether the database's org is certainly not the recorded one."""
        return bool(self.inserted_at and org.inserted_at) and self.inserted_at != org.inserted_at

    def password_subject(self, vhost: str, login: int) -> str:
        """Give the text from which a login's password is derived. Stacks rely on it, so it never changes."""
        subject = f"{vhost}/{self.org}/{self.password_version}"
        if login > 1:
            subject += f"/login-{login}"
        if self.owner > 1:
            subject += f"/owner-{self.owner}"
        return subject


@dataclass(frozen=True, order=True)
class StackRecord:
    """Which stack manages the vhost. Names are PROJECT/STACK. Of two records, the greater counts."""

    serial: int
    claim: str  # made when it took the vhost. Its state has that too, and keeps it through a rename.
    name: str

    @property
    def line(self) -> str:
        return f"v1 stack serial={self.serial} claim={self.claim} name={self.name}"


def managing_stack(lines: Iterable[str]) -> StackRecord | None:
    matches = filter(None, map(_STACK.fullmatch, lines))
    return max((StackRecord(int(match[1]), match[2], match[3]) for match in matches), default=None)


def lines_about(orgs: Collection[int], lines: Iterable[str]) -> frozenset[str]:
    """Keep these orgs' records and the stack's."""
    starts = ("v1 stack ", *(f"v1 {kind}={org} " for org in orgs for kind in ("org", "blocked org")))
    return frozenset(line for line in lines if line.startswith(starts))


def latest_records(lines: Iterable[str]) -> dict[int, OrgRecord]:
    latest: dict[int, OrgRecord] = {}
    for record in filter(None, map(_parse, lines)):
        latest[record.org] = _merge(record, latest[record.org]) if record.org in latest else record
    return latest


def with_copies(lines: Iterable[str], copies: Collection[str]) -> frozenset[str]:
    """Add copies of the records, such as the state's, to the broker's own.

    Where the records are gone, `watch` may take the org that it finds for an id's first owner.
    A copy knows better.
    """
    if not copies:
        return frozenset(lines)
    copied = latest_records(copies)

    def is_contradicted(line: str) -> bool:
        record = _parse(line)
        if record is None or not (copy := copied.get(record.org)) or copy.owner != record.owner:
            return False
        return bool(copy.inserted_at) and record.inserted_at not in ("", copy.inserted_at)

    return frozenset([*copies, *(line for line in lines if not is_contradicted(line))])


def _merge(one: OrgRecord, other: OrgRecord) -> OrgRecord:
    """Keep the later record. A password that either has as dead stays dead, in case their writers raced."""
    earlier, later = sorted((one, other))
    return _with_dead_passwords_of(earlier, later) if earlier.owner == later.owner else later


def _with_dead_passwords_of(other: OrgRecord, record: OrgRecord) -> OrgRecord:
    return replace(
        record,
        password_version=max(record.password_version, other.password_version),
        first_login=max(record.first_login, other.first_login),
    )


@cache  # `watch` goes through the same lines at every change
def _parse(line: str) -> OrgRecord | None:
    if _LATER_VERSION.match(line):
        raise Refusal("A later version of orgpipes has written records to this vhost. Upgrade this one.")
    if not (match := _ORG.fullmatch(line)):
        return None
    *numbers, inserted_at, name = match.groups()
    org, owner, serial, password_version, first_login = map(int, numbers)
    return OrgRecord(org, owner, serial, password_version, first_login, inserted_at, name)


def record_for(
    org: Org, settings: Settings, known: OrgRecord | None = None, accept_new_owner: bool = False
) -> OrgRecord:
    """Work out the record that a run leaves. An id keeps its recorded owner until a new one is accepted."""
    fresh = OrgRecord(
        org.id,
        password_version=settings.of(org.id).client_password_version,
        first_login=min(settings.of(org.id).client_logins),
        inserted_at=org.inserted_at or "",
        name=recorded_name(org),
    )
    if known is None:
        return fresh
    if known.is_of_another(org) and accept_new_owner:
        return replace(fresh, owner=known.owner + 1)
    record = _with_dead_passwords_of(fresh, known)
    if not known.is_of_another(org):
        record = replace(record, inserted_at=known.inserted_at or fresh.inserted_at, name=fresh.name)
    return known if record == known else replace(record, serial=known.serial + 1)


def recorded_name(org: Org) -> str:
    return printable(org.name).encode()[:NAME_BYTES].decode(errors="ignore")


def org_titles(orgs: Iterable[int], database: Database, lines: Iterable[str]) -> dict[int, str]:
    """Name orgs for people. A deleted one has the name that was recorded, if any was."""
    names = {org: f"{record.name}, deleted" for org, record in latest_records(lines).items() if record.name}
    names |= {org.id: org.name for org in database.orgs}
    return {org: f"org {org} ({names.get(org, 'deleted')})" for org in orgs}


def blocked_line(org: int) -> str:
    """Note that the fail queue held messages when it got its delay. Statistics take a minute to show that."""
    return f"v1 blocked org={org} until=cleared"


def blocked_fail_queues(lines: Iterable[str]) -> set[int]:
    return {int(match[1]) for match in map(_BLOCKED.fullmatch, lines) if match}


def unbinding_lines(routes: Iterable[Binding]) -> list[str]:
    """Announce that this process is about to unbind those of these routes that a flag can bring back."""
    return [f"v1 unbinding run={_RUN} {route.name}" for route in routes if is_table_route(route)]


def announced_unbinds(lines: Iterable[str]) -> dict[str, Binding]:
    matches = ((line, _UNBINDING.fullmatch(line)) for line in lines)
    return {line: Binding(match[1], match[2], EVERYTHING) for line, match in matches if match}


# The settings of the last deploy, for the watcher to follow. It has no Pulumi state, and its copy of the
# config files may be older or newer than that deploy.
#
# They are JSON, cut into lines that fit a binding key. Of several whole versions, the greatest counts. The
# lines say `v2` so that earlier releases, which refuse such records, stop instead of undoing the deploy.

# What the watcher acts on. It never changes a login.
_WATCHED_KEYS = {
    "system_deliver",
    "catch_unrouted",
    "retry_delay_seconds",
    "retry_limit",
    "retry_backoff",
    "retry_policy",
}
_WATCHED_ORG_KEYS = {"retry_delay_seconds", "retry_limit", "extra_queues"}

_PART_LENGTH = 160  # a binding key has 255 bytes at most
_SETTINGS = re.compile(r"v2 settings serial=(\d+) claim=(\S+) id=(\w+) parts=(\d+) part=(\d+) (.*)")


@dataclass(frozen=True, order=True)
class _SettingsRecord:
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
    return set(filter(_SETTINGS.fullmatch, records))


def lines_after_deploy(config: Config, claim: str, records: Iterable[str]) -> set[str]:
    """Give the lines that a deploy of this config leaves, in place of `settings_lines`."""
    text, last = _text_of(config), _latest_settings(records)
    if last and (last.claim, last.text) == (claim, text):
        return set(last.lines)
    return set(_SettingsRecord(last.serial + 1 if last else 1, claim, text).lines)


def as_deployed(config: Config, records: frozenset[str]) -> Config:
    """Lay the settings of the last deploy over the config, if the vhost's stack has recorded any."""
    last, stack = _latest_settings(records), managing_stack(records)
    if last is None or stack is None or last.claim != stack.claim:
        return config
    try:
        deployed = Settings.model_validate_json(last.text)
    except ValidationError:
        raise Refusal(
            "The last deploy recorded settings that this orgpipes lacks. Upgrade this one."
        ) from None
    update = {key: getattr(deployed, key) for key in deployed.model_fields_set}
    update["orgs"] = _with_logins_of(config.settings, deployed)
    return replace(config, settings=config.settings.model_copy(update=update))


def _with_logins_of(own: Settings, deployed: Settings) -> dict[int, OrgSettings]:
    default, orgs = OrgSettings(), {}
    for org in own.orgs.keys() | deployed.orgs.keys():
        update = {key: getattr(deployed.of(org), key) for key in _WATCHED_ORG_KEYS}
        orgs[org] = own.of(org).model_copy(update=update)
    return {org: settings for org, settings in orgs.items() if settings != default}


def _text_of(config: Config) -> str:
    """Every user of the broker can read this. It tells them little that its queues and policies do not."""
    values = config.settings.model_dump(mode="json", by_alias=True, include=_WATCHED_KEYS)
    orgs = {
        org: own.model_dump(mode="json", by_alias=True, include=_WATCHED_ORG_KEYS, exclude_defaults=True)
        for org, own in config.settings.orgs.items()
    }
    values["orgs"] = {org: own for org, own in orgs.items() if own}
    return json.dumps(values, sort_keys=True, separators=(",", ":"))


def _latest_settings(records: Iterable[str]) -> _SettingsRecord | None:
    """Pass over a version that lacks a part: its deploy has changed nothing else yet."""
    found: dict[tuple[int, str, str, int], dict[int, str]] = defaultdict(dict)
    for match in filter(None, map(_SETTINGS.fullmatch, records)):
        serial, claim, id, total, number, part = match.groups()
        found[int(serial), claim, id, int(total)][int(number)] = part
    whole = (
        _SettingsRecord(serial, claim, "".join(part for _, part in sorted(parts.items())))
        for (serial, claim, _, total), parts in found.items()
        if len(parts) == total
    )
    return max(whole, default=None)
