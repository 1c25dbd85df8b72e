"""Which messages a command is about, and what their bodies say of action, campaign and person."""

import json
import re
import shlex
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any

from orgpipes.broker.message import ID_DIGITS, QueuedMessage, is_work_queue
from orgpipes.errors import Refusal
from orgpipes.topology import names

UNITS = {"y": 365 * 86_400, "w": 7 * 86_400, "d": 86_400, "h": 3600, "m": 60, "s": 1}

# In an action or an event about a user; in an event about a supporter; in an invitation and for its sender.
_PEOPLE = (("contact",), ("supporter", "contact"), ("confirm",), ("confirm", "creator"))
_REFERENCE = r"[\w+/=-]+"


@dataclass(frozen=True)
class Selection:
    now: float = field(default_factory=time.time)
    origins: tuple[str, ...] = ()
    older_than: int | None = None
    newer_than: int | None = None
    retried_more_than: int | None = None
    ids: tuple[str, ...] = ()
    action_ids: tuple[int, ...] = ()
    orgs: tuple[int, ...] = ()
    campaigns: tuple[str, ...] = ()
    contacts: frozenset[str] = field(default=frozenset(), repr=False)  # personal data: never print it

    @property
    def takes_all(self) -> bool:
        """Whether it takes every message of its orgs."""
        return self == Selection(self.now, orgs=self.orgs)

    @property
    def asks_by_age_or_id(self) -> bool:
        return self.older_than is not None or self.newer_than is not None or bool(self.ids or self.action_ids)

    @property
    def options(self) -> str:
        """Spell it as a command's options, each after a space. Ages, ids and contacts are left out."""
        given = (
            *(("--org", org) for org in self.orgs),
            *(("--queue", origin) for origin in self.origins),
            *(("--campaign", campaign) for campaign in self.campaigns),
            ("--retried-more-than", self.retried_more_than),
        )
        return "".join(f" {option} {shlex.quote(str(value))}" for option, value in given if value is not None)

    def __contains__(self, message: QueuedMessage) -> bool:
        """A message of unknown age is neither older nor newer than anything."""
        age = message.age(self.now)
        return (
            (not self.orgs or message.org in self.orgs)
            and (not self.origins or message.origin in self.origins)
            and (self.retried_more_than is None or message.retries > self.retried_more_than)
            and (self.older_than is None or (age is not None and age > self.older_than))
            and (self.newer_than is None or (age is not None and age <= self.newer_than))
            and (not self.ids or message.id in self.ids)
            and (not self.action_ids or summarise(message.body).action_id in self.action_ids)
            and (not self.campaigns or summarise(message.body).campaign in self.campaigns)
            and (not self.contacts or is_about(message.body, self.contacts))
        )


class UnmatchedSelectors:
    """Finds the values of --org, --queue, --id, --action and --campaign that name nothing.

    That takes a read of the messages, as they can outlast their org's objects and the queue they failed in.
    It is no error for a --contact to have none: that is the answer that an erasure request hopes for.
    """

    def __init__(self, selection: Selection, live_queues: Collection[str]) -> None:
        self._work_queues = [
            name
            for name in live_queues
            if is_work_queue(name) and (not selection.orgs or names.org_of(name) in (None, *selection.orgs))
        ]
        self._orgs = set(selection.orgs).difference(map(names.org_of, live_queues))
        self._origins = set(selection.origins).difference(self._work_queues)
        self._ids, self._action_ids = set(selection.ids), set(selection.action_ids)
        self._campaigns = set(selection.campaigns)

    def note(self, selected: Iterable[QueuedMessage]) -> None:
        for message in selected:
            self._orgs -= {message.org}
            self._origins.discard(message.origin)
            if self._ids:
                self._ids.discard(message.id)
            if self._action_ids or self._campaigns:
                summary = summarise(message.body)
                self._action_ids -= {summary.action_id}
                self._campaigns -= {summary.campaign}

    def error(self) -> str:
        """Describe the first one, or return "" if each value named something."""
        if self._orgs:
            return f"The broker has no queue and no such message of org {min(self._orgs)}. Check the id."
        if self._origins:
            origin = min(self._origins)
            nearest = get_close_matches(origin, self._work_queues, n=1)
            hint = f"The nearest is {nearest[0]}." if nearest else "See: orgpipes retries list --detail"
            return f"--queue {origin} matches no work queue of the chosen orgs, and no message. {hint}"
        if self._campaigns:
            return (
                f"--campaign {min(self._campaigns)!r} matches no message. Give the campaign's whole name, as "
                "orgpipes retries show prints it. If its messages are parked, add --parked."
            )
        missing = [f"--id {id}" for id in self._ids] + [f"--action {id}" for id in self._action_ids]
        if missing:
            return (
                f"{min(missing)} matches no message. If it is being retried right now, run again; "
                "if it is parked, add --parked."
            )
        return ""


def parse_age(text: str | None) -> int | None:
    if text is None:
        return None
    if not (match := re.fullmatch(r"([0-9]{1,12}) ?([ywdhms])", text.strip())):
        raise Refusal(f"{text!r} is not an age. Write a whole number and s, m (minutes), h, d, w or y: 7d.")
    return int(match[1]) * UNITS[match[2]]


def parse_contact(text: str) -> str:
    """Refuse what could match nothing, since that would pass for a person with no messages."""
    contact = _normalised(text)
    is_address = re.fullmatch(r"[^\s@<>,;:\"]+@[^\s@<>,;:\"']+", contact) and contact.isprintable()
    if not is_address and not re.fullmatch(_REFERENCE, contact):
        raise Refusal(
            "A --contact is neither an email address nor a contact reference. Give one for each --contact, "
            "with no name, brackets or mailto: around it."
        )
    return contact


def parse_message_id(text: str) -> str:
    id = text.strip().lower()
    if not re.fullmatch(f"[0-9a-f]{{{ID_DIGITS}}}", id):
        raise Refusal(
            f"{text!r} is not a message's id. Copy the {ID_DIGITS} characters that orgpipes retries show "
            "prints, or give Proca's action id with --action."
        )
    return id


@dataclass(frozen=True)
class ActionSummary:
    """None of this is personal data."""

    action_id: int | None = None
    campaign: str | None = None


def summarise(body: bytes) -> ActionSummary:
    """Read what is there: a failing message may well be malformed."""
    payload = _parse(body)
    # An action has actionId. An event about an action has action.id.
    action_id = _at(payload, "actionId") or _at(payload, "action", "id")
    campaign = _at(payload, "campaign", "name")
    return ActionSummary(
        action_id if type(action_id) is int else None, campaign if isinstance(campaign, str) else None
    )


def is_about(body: bytes, contacts: frozenset[str]) -> bool:
    """Say whether a message is this person's. One that names nobody where Proca does is searched as text."""
    if people := people_in(body):
        return any(person & contacts for person in people)
    text = body.replace(b"\0", b"").decode(errors="replace")  # without the zeros, UTF-16 reads as well
    text = re.sub(r"\\u0040|%40", "@", re.sub(r"\\[nrt]", " ", text))
    return any(_as_a_whole_word(contact).search(text) for contact in contacts)


def references_of(body: bytes, contacts: frozenset[str]) -> set[str]:
    """Find the references that a message gives for this person, and not for another whom it names."""
    people = people_in(body) or _people_in_broken(body)
    known_as = (name for person in people if person & contacts for name in person)
    return {name for name in known_as if "@" not in name and re.fullmatch(_REFERENCE, name)}


def people_in(body: bytes) -> list[set[str]]:
    """List the people whom a message names, each as their email address and contact reference."""
    payload, people = _parse(body), []
    for path in _PEOPLE:
        person = _at(payload, *path)
        details = _parse(_at(person, "payload"))  # schema 1 has them as JSON in a string
        values = (_at(part, key) for part in (person, details) for key in ("email", "contactRef", "ref"))
        if known_as := {_normalised(value) for value in values if isinstance(value, str)} - {""}:
            people.append(known_as)
    return people


def _people_in_broken(body: bytes) -> list[set[str]]:
    """Do the same for a body that is not JSON, as far as a `contact` in it can still be read."""
    contacts = re.findall(r'"contact"\s*:\s*\{([^{}]*)', body.decode(errors="replace"))
    value = re.compile(r'"(?:email|contactRef|ref)"\s*:\s*"([^"]+)"')
    return [set(map(_normalised, value.findall(contact))) for contact in contacts]


def _normalised(contact: str) -> str:
    """An address matches in any letter case. A reference is base64, in which the case counts."""
    return contact.strip().casefold() if "@" in contact else contact.strip()


def _as_a_whole_word(contact: str) -> re.Pattern[str]:
    flags = re.IGNORECASE if "@" in contact else re.NOFLAG
    return re.compile(rf"(?<![\w+-])(?<!\w\.){re.escape(contact)}(?![\w@-]|\.\w)", flags)


def _parse(text: object) -> Any:
    try:
        return json.loads(text) if isinstance(text, bytes | str) else None
    except (ValueError, RecursionError):
        return None


def _at(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value
