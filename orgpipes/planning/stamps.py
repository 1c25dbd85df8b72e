"""Outputs that tell `deploy` what the last complete run was made from."""

import hashlib
import json
from functools import cache
from importlib.metadata import version
from typing import NamedTuple, Self

from orgpipes.settings.config import Config
from orgpipes.settings.stack import Settings

TOPOLOGY_STAMP = "topologyStamp"
REPUBLISHER_STAMP = "republisherStamp"
PROGRAM_STAMP = "programStamp"

# Raise one when its half declares anything differently: every stack then runs Pulumi once for all of that
# half. A test ties each number to the declared resources.
TOPOLOGY_REVISION = 3
REPUBLISHER_REVISION = 3

# The keys that shape the topology. `orgpipes deploy` applies them to just the orgs that they affect.
_SHAPING_KEYS = {
    "system_deliver",
    "catch_unrouted",
    "retry_delay_seconds",
    "retry_backoff",
    "retry_policy",
    "orgs",
}


class TopologyStamp(NamedTuple):
    resources: str = ""  # of what changes any resource without showing in its values
    secret: str = ""  # of clientSecret
    config: str = ""  # of the keys that shape the topology

    @classmethod
    def parse(cls, text: str | None) -> Self:
        """The first release's stamp has only the first part."""
        return cls(*(text or "").split("-", 2))

    @property
    def text(self) -> str:
        return "-".join(self)


def topology_stamp(config: Config) -> str:
    settings = config.settings
    options = [settings.protect, settings.manage_vhost, _keys_in("rabbitmq:", config)]
    shaping = settings.model_dump(mode="json", include=_SHAPING_KEYS, exclude_defaults=True)
    return TopologyStamp(
        slow_hash([TOPOLOGY_REVISION, version("pulumi-rabbitmq"), *options]),
        secret_stamp(settings),
        hashlib.sha256(json.dumps(shaping, sort_keys=True).encode()).hexdigest()[:8],
    ).text


def secret_stamp(settings: Settings) -> str:
    return slow_hash(settings.client_secret.get_secret_value()) if settings.client_secret else "none"


def republisher_stamp(config: Config, resources: int) -> str:
    """It covers the number of resources, so that one left behind by a failed delete is noticed."""
    block = config.settings.republisher.model_dump_json() if config.settings.republisher else None
    return slow_hash(
        [REPUBLISHER_REVISION, version("pulumi-gcp"), block, resources, _keys_in("gcp:", config)]
    )


def program_stamp_with_config(code: str | None, config: Config) -> str | None:
    """The user's own resources may depend on any key outside our namespace."""
    return code and slow_hash([code, dict(config.foreign)])


def _keys_in(namespace: str, config: Config) -> dict[str, str]:
    return {key: value for key, value in config.foreign.items() if key.startswith(namespace)}


def slow_hash(inputs: object) -> str:
    """Slow and short, because the inputs include secrets and outputs are plain."""
    return _scrypt(json.dumps(inputs, sort_keys=True))


@cache
def _scrypt(text: str) -> str:
    return hashlib.scrypt(text.encode(), salt=b"orgpipes", n=2**14, r=8, p=1, dklen=4).hex()
