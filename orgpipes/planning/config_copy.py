"""The copy of the config that a stack keeps in an output, from which a preview takes the old values."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

from pydantic import SecretStr
from pydantic.alias_generators import to_camel, to_snake

from orgpipes.planning.stamps import slow_hash
from orgpipes.settings.config import Config
from orgpipes.settings.republisher import IDLE_SECONDS, LedgerBucket, RepublisherSettings
from orgpipes.settings.stack import OrgSettings, Settings
from republisher_job.settings import JobSettings

DEPLOYED_CONFIG = "deployedConfig"
VERSION = 1
NOT_SET = "(not set)"

# A provider's key or property with such a name counts as a secret, even if it was set without --secret.
SECRET_NAME = re.compile(r"password|secret|token|credential|key]?$|url|endpoint|proxy", re.IGNORECASE)


@dataclass(frozen=True)
class ConfigCopy:
    keys: dict[str, str]  # by path, those that differ from their default
    # A hash for each top-level key, since Pulumi does not say which part of a block is secret.
    secrets: dict[str, str]

    @classmethod
    def of(cls, config: Config) -> Self:
        plain = dict(_paths(_dump(config.settings, exclude_defaults=True)))
        if (republisher := config.settings.republisher) and republisher.ledger:
            plain["republisher.ledger"] = "true"
        keys = {path: text for path, text in plain.items() if text != default_of(path)} | dict(config.foreign)

        secret_keys = config.secret_keys | set(filter(SECRET_NAME.search, config.foreign))
        secrets = {}
        for key in sorted(secret_keys):
            parts = {path: keys.pop(path) for path in list(keys) if key in (path, top_level_key(path))}
            value = getattr(config.settings, to_snake(key), None)
            secrets[key] = slow_hash(
                [key, value.get_secret_value() if isinstance(value, SecretStr) else parts]
            )
        return cls(keys, secrets)

    @classmethod
    def stored_in(cls, outputs: Mapping[str, Any]) -> Self | None:
        """Give None where there is no copy, or one in a later release's format."""
        stored = outputs.get(DEPLOYED_CONFIG)
        if not isinstance(stored, dict) or stored.get("version") != VERSION:
            return None
        return cls(stored["keys"], stored["secrets"])

    def value(self, path: str) -> str:
        return self.keys.get(path, default_of(path))


def config_output(config: Config) -> dict[str, Any] | None:
    """Give the output's value. A stack that holds neither half has no outputs."""
    if not (config.settings.topology or config.settings.republisher):
        return None
    copy = ConfigCopy.of(config)
    return {"version": VERSION, "keys": copy.keys, "secrets": copy.secrets}


def top_level_key(path: str) -> str:
    """Give `orgs` for orgs.7.client. A key of another namespace, such as gcp:region, is not split."""
    first = path.partition(".")[0]
    return path if ":" in first else first


def default_of(path: str) -> str:
    return _defaults().get(re.sub(r"^orgs\.\d+\.", "orgs.N.", path), NOT_SET)


def as_text(value: object) -> str:
    if value is None:
        return NOT_SET
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)


@cache
def _defaults() -> dict[str, str]:
    job = JobSettings().model_dump(mode="json", exclude={"topic_name"}) | {"idle_seconds": IDLE_SECONDS}
    republisher = RepublisherSettings.model_construct(project="", region="").model_dump(
        mode="json", by_alias=True, exclude={"project", "region"}
    )
    republisher["job"] = {to_camel(name): value for name, value in job.items()}
    republisher["ledger"] = LedgerBucket().model_dump(by_alias=True)
    orgs = {"N": OrgSettings().model_dump(mode="json", by_alias=True)}
    return dict(_paths(_dump(Settings()) | {"orgs": orgs, "republisher": republisher}))


def _dump(settings: Settings, *, exclude_defaults: bool = False) -> dict[str, Any]:
    secrets = {name for name, value in settings if isinstance(value, SecretStr)}
    return settings.model_dump(mode="json", by_alias=True, exclude=secrets, exclude_defaults=exclude_defaults)


def _paths(block: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    """Give each value with its path. A list is one value."""
    for key, value in block.items():
        if isinstance(value, dict):
            yield from _paths(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", as_text(value)
