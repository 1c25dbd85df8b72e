"""Picks what identifies an action, or a person, out of the JSON that Proca publishes."""

import json
from dataclasses import dataclass
from typing import Any

# In an action or an event about a user; in an event about a supporter; in an invitation and for its sender.
_PEOPLE = (("contact",), ("supporter", "contact"), ("confirm",), ("confirm", "creator"))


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


def contacts_in(body: bytes) -> set[str]:
    """Find the email addresses and contact references by which a message names its person."""
    payload = _parse(body)
    people = [_at(payload, *path) for path in _PEOPLE]
    people.append(_parse(_at(payload, "contact", "payload")))  # schema 1 has the details as JSON in a string
    values = (_at(person, key) for person in people for key in ("email", "contactRef", "ref"))
    return {normalised_contact(value) for value in values if isinstance(value, str)}


def normalised_contact(text: str) -> str:
    """An address matches in any letter case. A reference is base64, in which the case counts."""
    return text.strip().casefold() if "@" in text else text.strip()


def _parse(text: object) -> Any:
    try:
        return json.loads(text) if isinstance(text, bytes | str) else None
    except (ValueError, RecursionError):
        return None


def _at(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value
