"""What changed since the last deploy?

A stack keeps what its last deploy was made from, the database aside, in one output of plain values. One
comparison with it gives a preview's old values, the Pulumi runs that are due, and what `--unreviewed`
refuses. The digest of a review covers the same values.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from importlib.metadata import version
from typing import Any, Self

from pydantic import SecretStr
from pydantic.alias_generators import to_camel, to_snake

from orgpipes.config.republisher import IDLE_SECONDS, LedgerBucket, RepublisherSettings
from orgpipes.config.stack import Config, OrgSettings, Settings
from orgpipes.stack.state import REPUBLISHER_OUTPUT, State
from orgpipes.topology import names
from republisher_job.settings import JobSettings

LAST_DEPLOY = "lastDeploy"
VERSION = 1
# The others are what earlier releases kept in its place. They stay until a deploy has finished.
LAST_DEPLOY_OUTPUTS = (LAST_DEPLOY, "deployedConfig", "topologyStamp", "republisherStamp", "programStamp")

# Raise one when its half declares anything differently: every stack then runs Pulumi once for all of that
# half. A test ties each number to the declared resources.
TOPOLOGY_REVISION = 4
REPUBLISHER_REVISION = 4

NOT_SET = "(not set)"
# A provider's key or property with such a name counts as a secret, even if it was set without --secret.
SECRET_NAME = re.compile(r"password|secret|token|credential|key]?$|url|endpoint|proxy", re.IGNORECASE)

# These reach every RabbitMQ resource without showing in the values that the state has for it.
_FOR_ALL_RESOURCES = re.compile(r"protect|manageVhost|rabbitmq:.*|topologyRevision|pulumi-rabbitmq")
_FOR_THE_REPUBLISHER = re.compile(r"republisher.*|gcp:.*|pulumi-gcp")
# A deploy declares nothing from these.
_NOT_DEPLOYED = re.compile(r"(orgs\.\d+\.)?retryLimit|massRemoval.*|databaseUrl|amqpUrl")


@dataclass(frozen=True)
class DeployInputs:
    config: dict[str, str] = field(default_factory=dict)  # by path, the keys that differ from their default
    # A hash for each top-level key, since Pulumi does not say which part of a block is secret.
    secrets: dict[str, str] = field(default_factory=dict)
    program: dict[str, str] = field(default_factory=dict)  # its revisions, its providers and the user's code

    @classmethod
    def of(cls, config: Config, own_code: str | None) -> Self:
        settings = config.settings
        plain = dict(_paths(_dump(settings, exclude_defaults=True)))
        if settings.republisher:  # always listed, since it is a block or false, and was once off by default
            plain["republisher.ledger"] = as_text(bool(settings.republisher.ledger))
        keys = {path: text for path, text in plain.items() if text != _default(path)} | dict(config.foreign)

        secrets = {}
        for key in sorted(config.secret_keys | set(filter(SECRET_NAME.search, config.foreign))):
            parts = {path: keys.pop(path) for path in list(keys) if key in (path, top_level_key(path))}
            value = getattr(settings, to_snake(key), None)
            secret = value.get_secret_value() if isinstance(value, SecretStr) else parts
            # Each hash is the one that earlier releases stored, so that an upgrade rotates no password.
            secrets[key] = _slow_hash(
                json.dumps(secret if key == "clientSecret" else [key, secret], sort_keys=True)
            )

        program = {"ownCode": _slow_hash(own_code)} if own_code else {}
        if settings.topology:
            program |= {
                "topologyRevision": str(TOPOLOGY_REVISION),
                "pulumi-rabbitmq": version("pulumi-rabbitmq"),
            }
        if settings.republisher:
            program |= {"republisherRevision": str(REPUBLISHER_REVISION), "pulumi-gcp": version("pulumi-gcp")}
        return cls(keys, secrets, program)

    def as_outputs(self, republisher_resources: int) -> dict[str, Any]:
        """Give the output that says that a deploy has finished. A stack that holds nothing has none."""
        if not self.program:
            return {}
        stored = {"version": VERSION, "finished": True, **asdict(self)}
        # The count shows a resource that a failed delete left behind.
        return {LAST_DEPLOY: stored | {"republisherResources": republisher_resources}}

    def value(self, path: str) -> str:
        return self.config.get(path, _default(path))


@dataclass(frozen=True)
class Changes:
    """How a run's inputs differ from those of the last deploy."""

    now: DeployInputs
    keys: dict[str, tuple[str, str] | None]  # by path, the old value and the new; None for a secret
    program: dict[str, tuple[str, str]]
    secret_keys: frozenset[str]  # the top-level keys that are secret, or were
    is_first_deploy: bool
    is_unfinished: bool  # the last deploy applied other inputs in part, and then failed
    has_stray_republisher: bool  # the state has other Google Cloud resources than the last deploy declared
    unknown: tuple[str, ...] | None  # after a release that kept no config: the keys that are set now

    @property
    def reach_all_topology(self) -> bool:
        return self.is_unfinished or "clientSecret" in self.keys or self._has(_FOR_ALL_RESOURCES)

    @property
    def reach_republisher(self) -> bool:
        if "republisherRevision" not in self.now.program:
            return self.has_stray_republisher
        return self.is_unfinished or self.has_stray_republisher or self._has(_FOR_THE_REPUBLISHER)

    @property
    def reach_own_code(self) -> bool:
        """The user's own resources may depend on any key outside our namespace."""
        may_differ = self.is_unfinished or any(":" in path for path in self.keys)
        return "ownCode" in self.program or ("ownCode" in self.now.program and may_differ)

    @property
    def beyond_the_database(self) -> list[str]:
        """Name what makes a run do more than follow the database and the broker."""
        if self.is_first_deploy:
            return ["this is the stack's first deploy"]
        if self.is_unfinished:
            return ["the last deploy did not finish"]
        named_elsewhere = (_NOT_DEPLOYED, _FOR_ALL_RESOURCES, _FOR_THE_REPUBLISHER)
        ours = (path for path in self.keys if ":" not in path and path != "clientSecret")
        others = [path for path in ours if not any(kind.fullmatch(path) for kind in named_elsewhere)]
        reaches_all = self._has(_FOR_ALL_RESOURCES)
        causes = {
            "orgpipes, its RabbitMQ provider, or a key for all resources has changed": reaches_all,
            "clientSecret has changed": "clientSecret" in self.keys,
            "the topology's config has changed": bool(others),
            "the republisher's config, code or provider has changed": self.reach_republisher,
            "the project's own program has changed": self.reach_own_code,
        }
        return [cause for cause, applies in causes.items() if applies]

    def _has(self, kind: re.Pattern[str]) -> bool:
        return any(map(kind.fullmatch, (*self.keys, *self.program)))


def changes_since_last_deploy(state: State, config: Config, own_code: str | None) -> Changes:
    new, stored, unknown = DeployInputs.of(config, own_code), _stored(state.outputs), None
    if stored:
        old = DeployInputs(stored["config"], stored["secrets"], stored["program"])
    else:
        old, unknown = _from_earlier_release(state, new)
    secret_keys = frozenset({*old.secrets, *new.secrets})
    keys: dict[str, tuple[str, str] | None] = {
        key: None for key in secret_keys if old.secrets.get(key) != new.secrets.get(key)
    }
    for path in old.config.keys() | new.config.keys():
        if old.value(path) != new.value(path) and secret_keys.isdisjoint((path, top_level_key(path))):
            keys[path] = old.value(path), new.value(path)
    program = {
        name: (old.program.get(name, NOT_SET), new.program.get(name, NOT_SET))
        for name in sorted(old.program | new.program)
        if old.program.get(name) != new.program.get(name)
    }
    if config.settings.republisher:
        is_stray = state.republisher_resources != stored.get("republisherResources")
    else:
        is_stray = state.republisher_resources > 0 or REPUBLISHER_OUTPUT in state.outputs
    is_unfinished = not stored.get("finished", True)
    return Changes(new, keys, program, secret_keys, state.is_empty, is_unfinished, is_stray, unknown)


def last_deploy_outputs(state: State) -> dict[str, Any]:
    return {key: state.outputs[key] for key in LAST_DEPLOY_OUTPUTS if key in state.outputs}


def amended(outputs: dict[str, Any], **fields: object) -> dict[str, Any]:
    """Change these fields of the output, where there is one."""
    stored = _stored(outputs)
    return outputs | {LAST_DEPLOY: stored | fields} if stored else outputs


def has_recorded_owners(state: State) -> bool:
    """Tell whether the last deploy recorded whom each id stands for, which the first release did not."""
    return LAST_DEPLOY in state.outputs or "-" in state.outputs.get("topologyStamp", "")


def top_level_key(path: str) -> str:
    """Give `orgs` for orgs.7.client. A key of another namespace, such as gcp:region, is not split."""
    first = path.partition(".")[0]
    return path if ":" in first else first


def as_text(value: object) -> str:
    if value is None:
        return NOT_SET
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)


def _stored(outputs: Mapping[str, Any], name: str = LAST_DEPLOY) -> dict[str, Any]:
    """Give nothing where the output is missing, or in a later release's format."""
    stored = outputs.get(name)
    return stored if isinstance(stored, dict) and stored.get("version") == VERSION else {}


def _from_earlier_release(state: State, new: DeployInputs) -> tuple[DeployInputs, tuple[str, ...] | None]:
    """Give what is known of the last deploy, and the keys whose old value is not, if it kept no config.

    Its program is not known, so all of Pulumi's runs are due once.
    """
    if not (state.urns or state.republisher_resources or last_deploy_outputs(state)):
        return DeployInputs(), None
    if copy := _stored(state.outputs, "deployedConfig"):
        old, unknown = DeployInputs(copy["keys"], copy["secrets"]), None
    else:
        known = dict(_shown_by_the_resources(state))
        old = DeployInputs(new.config | known, new.secrets)
        unknown = tuple(path for path in (*new.config, *new.secrets) if path not in known)
    if stamp := re.fullmatch(r"\w+-(?P<secret>\w+)-\w+", state.outputs.get("topologyStamp", "")):
        secrets = old.secrets | {"clientSecret": stamp["secret"]}
        old = replace(old, secrets={key: hashed for key, hashed in secrets.items() if hashed != "none"})
    if "programStamp" in state.outputs:
        old = replace(old, program={"ownCode": state.outputs["programStamp"]})
    return old, unknown


def _shown_by_the_resources(state: State) -> Iterator[tuple[str, str]]:
    for policy in state.of(None).policies:
        if policy.name == names.DEFAULT_POLICY:
            yield "retryDelaySeconds", as_text(int(dict(policy.definition)["message-ttl"]) // 1000)
            yield "retryPolicy.priority", as_text(policy.priority)
            yield "protect", as_text(state.protected)
            yield "vhost", as_text(state.vhost)
    if state.republisher_resources:
        yield "republisher.image", as_text(state.image)


def _default(path: str) -> str:
    return _defaults().get(re.sub(r"^orgs\.\d+\.", "orgs.N.", path), NOT_SET)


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


@cache
def _slow_hash(text: str) -> str:
    """Slow and short, because the text holds a secret and outputs are plain."""
    return hashlib.scrypt(text.encode(), salt=b"orgpipes", n=2**14, r=8, p=1, dklen=4).hex()
