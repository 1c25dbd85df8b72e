"""The stack config: its keys, what each connection takes from it, and how it is read."""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from itertools import pairwise
from typing import Annotated, Literal, Self
from urllib.parse import unquote

from pydantic import Field, SecretStr, ValidationError, field_validator, model_validator
from pydantic_core import ErrorDetails

from orgpipes.config.model import Block
from orgpipes.config.republisher import RepublisherSettings
from orgpipes.errors import Refusal
from orgpipes.routes import table_queues

# What each connection needs, and nothing else


@dataclass(frozen=True)
class DatabaseSettings:
    url: str = field(repr=False)
    campaigns_of: frozenset[int] = frozenset()  # the orgs whose campaigns' names are needed


@dataclass(frozen=True)
class ManagementSettings:
    """The same values that the Pulumi provider uses."""

    vhost: str
    endpoint: str = field(repr=False)  # a mistyped one may hold a password
    username: str
    password: str = field(repr=False)
    insecure: bool = False
    cacert_file: str = ""
    clientcert_file: str = ""
    clientkey_file: str = ""
    proxy: str = field(default="", repr=False)
    creates_vhost: bool = False  # a missing vhost is then no error
    has_logins: bool = False  # the broker's users are read only then


@dataclass(frozen=True)
class AmqpSettings:
    vhost: str
    url: str = field(repr=False)
    other_vhost: str = ""  # the URL's vhost, where that is not the stack's
    cacert_file: str = ""
    clientcert_file: str = ""
    clientkey_file: str = ""


# The keys


Delay = Annotated[int, Field(ge=1, le=7 * 24 * 3600)]
RetryLimit = Annotated[int, Field(ge=0)]  # 0 means no limit

# On a fail queue these drop messages, or send them away from the retry loop or round it early.
DISCARDING_KEYS = frozenset(
    {"expires", "max-length", "max-length-bytes", "overflow", "delivery-limit"}
    | {"dead-letter-exchange", "dead-letter-routing-key"}
)


class Tier(Block):
    depth: Annotated[int, Field(ge=1)]
    delay_seconds: Delay


class RetryPolicy(Block):
    priority: Annotated[int, Field(ge=0, le=1_000_000_000)] = 10
    carry: dict[str, str | int] = Field(default_factory=dict)
    shadow: tuple[str, ...] = ()

    @field_validator("carry")
    @classmethod
    def _carry_nothing_harmful(cls, carry: dict[str, str | int]) -> dict[str, str | int]:
        if "message-ttl" in carry:
            raise ValueError("message-ttl is the retry delay; set retryDelaySeconds instead")
        if harmful := sorted(DISCARDING_KEYS & carry.keys()):
            raise ValueError(
                f"{harmful[0]} can discard waiting messages; list it in retryPolicy.shadow instead"
            )
        return carry


class MassRemoval(Block):
    max_orgs: Annotated[int, Field(ge=0)] = 25
    max_share: Annotated[float, Field(ge=0, le=1)] = 0.1
    always_allow: Annotated[int, Field(ge=0)] = 3


class ExtraQueue(Block):
    name: str
    exchanges: tuple[Literal["confirm.supporter", "confirm.action", "deliver", "event"], ...] = ()
    keys: tuple[str, ...] = ("#",)
    retry: bool = True  # false declares it with no arguments, as a queue made by hand may have

    @field_validator("keys")
    @classmethod
    def _keys_are_topic_patterns(cls, keys: tuple[str, ...]) -> tuple[str, ...]:
        if not keys:
            raise ValueError("list at least one key, or leave `keys` out")
        for key in keys:
            if len(key.encode()) > 255 or not all(re.fullmatch(r"[*#]|[\w-]+", w) for w in key.split(".")):
                raise ValueError(
                    f"{key!r} is not a binding key. Join words, * and # with dots, as in '*.CAMPAIGN'"
                )
            if key.split(".").count("#") > 2:
                raise ValueError(f"{key!r} has more than two #, which RabbitMQ 4.3 refuses")
        return keys


class OrgSettings(Block):
    retry_delay_seconds: Delay | None = None
    retry_limit: RetryLimit | None = None
    extra_queues: tuple[ExtraQueue, ...] = ()
    client: bool = False
    client_password_version: Annotated[int, Field(ge=1)] = 1
    client_logins: Annotated[tuple[Annotated[int, Field(ge=1)], ...], Field(min_length=1)] = (1,)


_NO_OVERRIDES = OrgSettings()


class Settings(Block):
    database_url: SecretStr = SecretStr("")
    amqp_url: SecretStr = SecretStr("")
    vhost: str = "proca"
    manage_vhost: bool = False
    topology: bool = True
    protect: bool = True
    system_deliver: bool = True
    catch_unrouted: bool = True
    retry_delay_seconds: Delay = 30
    retry_limit: RetryLimit = 0
    retry_backoff: tuple[Tier, ...] = ()
    retry_policy: RetryPolicy = RetryPolicy()
    mass_removal: MassRemoval = MassRemoval()
    orgs: dict[int, OrgSettings] = Field(default_factory=dict)
    client_secret: SecretStr = SecretStr("")
    republisher: RepublisherSettings | None = None

    @field_validator("vhost")
    @classmethod
    def _vhost_fits_an_id(cls, vhost: str) -> str:
        if not vhost or "@" in vhost:
            raise ValueError("the RabbitMQ provider needs a name that is not empty and has no @")
        return vhost

    @field_validator("retry_backoff")
    @classmethod
    def _tiers_rise(cls, tiers: tuple[Tier, ...]) -> tuple[Tier, ...]:
        if any(a.depth >= b.depth or a.delay_seconds >= b.delay_seconds for a, b in pairwise(tiers)):
            raise ValueError("each tier needs a greater depth and a longer delay than the one before")
        return tiers

    @field_validator("orgs")
    @classmethod
    def _extra_queues_are_the_orgs_own(cls, orgs: dict[int, OrgSettings]) -> dict[int, OrgSettings]:
        for org, own in orgs.items():
            extra = [queue.name for queue in own.extra_queues]
            for name in extra:
                if not re.fullmatch(rf"(cus|wrk)\.{org}\.[A-Za-z0-9._-]{{1,200}}", name):
                    raise ValueError(
                        f"the extra queue {name!r} must be cus.{org}.NAME or wrk.{org}.NAME, in a-z 0-9 ._-"
                    )
                if name in table_queues(org) or extra.count(name) > 1:
                    raise ValueError(f"{name} is declared already; remove it from the org's extraQueues")
        return orgs

    @model_validator(mode="after")
    def _clients_have_a_secret(self) -> Self:
        if any(own.client for own in self.orgs.values()) and len(self.client_secret.get_secret_value()) < 32:
            raise ValueError(
                "a client login needs a clientSecret of 32 characters or more. Run: "
                'pulumi config set --secret clientSecret "$(openssl rand -hex 32)"'
            )
        return self

    @property
    def database(self) -> DatabaseSettings:
        with_keys = (
            org for org, own in self.orgs.items() for queue in own.extra_queues if queue.keys != ("#",)
        )
        return DatabaseSettings(self.database_url.get_secret_value().strip(), frozenset(with_keys))

    @property
    def amqp(self) -> AmqpSettings:
        return AmqpSettings(self.vhost, self.amqp_url.get_secret_value().strip(), self.other_amqp_vhost())

    def of(self, org: int) -> OrgSettings:
        return self.orgs.get(org, _NO_OVERRIDES)

    def retry_limit_of(self, org: int) -> int | None:
        own = self.of(org).retry_limit
        return (self.retry_limit if own is None else own) or None

    def other_amqp_vhost(self) -> str:
        """Give the AMQP URL's vhost if it is not the stack's.

        A malformed URL gives none, because what looks like its vhost may be a piece of the password.
        """
        url = self.amqp_url.get_secret_value().strip()
        host = r"(?:\[[^@/]+\]|[^@/?#:]+)(?::[0-9]*)?"
        found = re.fullmatch(rf"amqps?://(?:[^@/?#]*@)?{host}/([^@?#]*)[^@]*", url, re.IGNORECASE)
        return unquote(found[1]) if found and unquote(found[1]) != self.vhost else ""


# From Pulumi's flat map of strings, and the variables, to validated settings


_STRUCTURED = ("retryBackoff", "retryPolicy", "massRemoval", "orgs", "republisher")
_ALWAYS_SECRET = ("databaseUrl", "amqpUrl", "clientSecret")
_URL_VARIABLES = {"databaseUrl": "DATABASE_URL", "amqpUrl": "AMQP_URL"}
# The provider's own keys, and the variables that it falls back on.
_PROVIDER_VARIABLES = {
    "endpoint": "RABBITMQ_ENDPOINT",
    "username": "RABBITMQ_USERNAME",
    "password": "RABBITMQ_PASSWORD",
    "insecure": "RABBITMQ_INSECURE",
    "cacertFile": "RABBITMQ_CACERT",
    "clientcertFile": "RABBITMQ_CLIENTCERT",
    "clientkeyFile": "RABBITMQ_CLIENTKEY",
    "proxy": "RABBITMQ_PROXY",
}


@dataclass(frozen=True)
class Config:
    settings: Settings
    provider: Mapping[str, str] = field(repr=False)  # the RabbitMQ provider's keys, without their prefix
    foreign: Mapping[str, str] = field(repr=False)  # every key outside the project's namespace
    allow_removal: int = 0
    allow_broker_version: str = ""
    expect: str = ""  # the digest of the reviewed plan
    allow_new_owner: frozenset[int] = frozenset()
    stack: str = ""  # PROJECT/STACK; empty where the caller has no stack
    allow_new_stack: str = ""
    # The top-level keys that the stack sets and whose values nobody may see. Ours have no namespace.
    secret_keys: frozenset[str] = field(default=frozenset(), compare=False)

    @property
    def database(self) -> DatabaseSettings:
        return self.settings.database

    @property
    def management(self) -> ManagementSettings:
        provider = self.provider
        return ManagementSettings(
            vhost=self.settings.vhost,
            endpoint=provider["endpoint"],
            username=provider["username"],
            password=provider["password"],
            insecure=provider["insecure"].lower() in ("true", "1"),
            cacert_file=provider["cacertFile"],
            clientcert_file=provider["clientcertFile"],
            clientkey_file=provider["clientkeyFile"],
            proxy=provider["proxy"],
            creates_vhost=self.settings.manage_vhost,
            has_logins=bool(self.settings.client_secret),
        )

    @property
    def amqp(self) -> AmqpSettings:
        """With the management API's certificates, so that one setting serves both ways to the broker."""
        return replace(
            self.settings.amqp,
            cacert_file=self.provider["cacertFile"],
            clientcert_file=self.provider["clientcertFile"],
            clientkey_file=self.provider["clientkeyFile"],
        )


def parse(
    project: str,
    config: Mapping[str, str],
    environ: Mapping[str, str],
    stack: str = "",
    encrypted: Collection[str] = (),
) -> Config:
    """`encrypted` has the keys that were set with --secret, or that hold a value which was."""
    prefix = f"{project}:"
    own: dict[str, object] = {}
    foreign = {}
    for key, text in config.items():
        name = key.removeprefix(prefix)
        if name == key:
            foreign[key] = text
        elif name not in _STRUCTURED:
            own[name] = text
        elif value := _structure(name, text):
            own[name] = value
    secret_keys = {key.removeprefix(prefix) for key in encrypted if config.get(key)}
    secret_keys |= {name for name in _ALWAYS_SECRET if own.get(name)}
    for name, variable in _URL_VARIABLES.items():
        own[name] = own.get(name) or environ.get(variable, "")
    try:
        settings = Settings.model_validate(own)
    except ValidationError as error:
        raise Refusal(f"The stack config is invalid. {_explain(error.errors()[0])}") from None
    return Config(
        settings,
        provider=_provider(foreign, environ),
        foreign=foreign,
        allow_removal=_allow_removal(environ),
        allow_broker_version=environ.get("ORGPIPES_ALLOW_BROKER_VERSION", ""),
        expect=environ.get("ORGPIPES_EXPECT", "").strip(),
        allow_new_owner=_allow_new_owner(environ),
        stack=stack and f"{project}/{stack.rpartition('/')[2]}",
        allow_new_stack=environ.get("ORGPIPES_ALLOW_NEW_STACK", "").strip(),
        secret_keys=frozenset(secret_keys),
    )


def _structure(name: str, text: str) -> object:
    try:
        value = json.loads(text or "{}")
    except ValueError:
        value = None
    if not isinstance(value, dict | list):
        raise Refusal(
            f"The stack config is invalid. {name} is a block: set it with `pulumi config set --path`."
        )
    return value


def _explain(error: ErrorDetails) -> str:
    # A place in a list is written [0], as `pulumi config set --path` takes it. An org's id comes as text.
    parts = (f"[{part}]" if isinstance(part, int) else f".{part}" for part in error["loc"] if part != "[key]")
    path = "".join(parts).removeprefix(".")
    message = error["msg"].removeprefix("Value error, ")
    if error["loc"][:1] == ("orgs",) and error["loc"][-1] == "[key]":
        message = "orgs are listed by their numeric id"
    elif error["type"] == "tuple_type":
        message = f"it is a list. Remove it, and set each item: pulumi config set --path '{path}[0]' VALUE"
    elif error["type"] in ("dict_type", "model_type"):
        message = f"it is a block. Remove it, and set each key: pulumi config set --path '{path}.KEY' VALUE"
    return f"{path}: {message}" if path else message[0].upper() + message[1:]


def _provider(foreign: Mapping[str, str], environ: Mapping[str, str]) -> dict[str, str]:
    for key in foreign:
        namespace, _, name = key.partition(":")
        if namespace == "rabbitmq" and name not in _PROVIDER_VARIABLES:
            nearest = get_close_matches(name, _PROVIDER_VARIABLES, n=1, cutoff=0)[0]
            raise Refusal(
                f"The stack config is invalid. Unknown key {key!r}; the nearest is 'rabbitmq:{nearest}'."
            )
    return {
        name: foreign.get(f"rabbitmq:{name}") or environ.get(variable, "")
        for name, variable in _PROVIDER_VARIABLES.items()
    }


def _allow_removal(environ: Mapping[str, str]) -> int:
    text = environ.get("ORGPIPES_ALLOW_REMOVAL", "").strip() or "0"
    if not text.isdecimal():
        raise Refusal(
            f"ORGPIPES_ALLOW_REMOVAL is {text!r}; set it to the number of orgs that may lose routes."
        )
    return int(text)


def _allow_new_owner(environ: Mapping[str, str]) -> frozenset[int]:
    text = environ.get("ORGPIPES_ALLOW_NEW_OWNER", "")
    ids = text.replace(",", " ").split()
    if not all(id.isdecimal() for id in ids):
        raise Refusal(f"ORGPIPES_ALLOW_NEW_OWNER is {text!r}; set it to org ids, such as 7,9.")
    return frozenset(map(int, ids))
