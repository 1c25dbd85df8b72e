"""From Pulumi's flat map of strings, and the variables, to validated settings."""

import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from difflib import get_close_matches

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from orgpipes.errors import Refusal
from orgpipes.settings.connections import AmqpSettings, DatabaseSettings, ManagementSettings
from orgpipes.settings.stack import Settings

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
        _provider(foreign, environ),
        foreign,
        _allow_removal(environ),
        environ.get("ORGPIPES_ALLOW_BROKER_VERSION", ""),
        environ.get("ORGPIPES_EXPECT", "").strip(),
        _allow_new_owner(environ),
        stack and f"{project}/{stack.rpartition('/')[2]}",
        environ.get("ORGPIPES_ALLOW_NEW_STACK", "").strip(),
        frozenset(secret_keys),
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
