"""The job's variables, defined once: the Pulumi program renders them and the job reads them back."""

import re
from collections.abc import Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    AwareDatetime,
    BaseModel,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from republisher_job.contract.message import MAX_KEY_BYTES, original
from republisher_job.contract.rawjson import Malformed, compile_template
from republisher_job.errors import CannotRunError

MEMORY_LIMIT_MIB = 1024  # what the Job declares, and what the benchmark checks
LONGEST_LEASE_SECONDS = 20  # a killed run's inputs come back after this, plus the subscription's backoff
DEFAULT_IDLE_SECONDS = 30
# A half-sent input can wait 62 days: 31 in its subscription, and 31 more as a dead letter.
DEFAULT_LEDGER_DAYS = 70
LEDGER_OFF = "off"
ALL_REPEATS = "repeats"  # as a value of `only`
PREFIX = "REPUBLISHER_"
PLACEHOLDER = re.compile(r"\{([^{}]+)\}")


def _name_of(kind: str, template: bool = False) -> AfterValidator:
    def check(text: str) -> str:
        filled = PLACEHOLDER.sub("xxx", text) if template else text
        if not re.fullmatch(rf"(projects/[^/\s]+/{kind}s/)?[A-Za-z][\w.~+%-]{{2,254}}", filled, re.ASCII):
            raise ValueError(f"give the name or the full projects/... path of a {kind}")
        return text

    return AfterValidator(check)


TopicName = Annotated[str, _name_of("topic")]
TopicTemplate = Annotated[str, _name_of("topic", template=True)]
Subscription = Annotated[str, _name_of("subscription")]
Text = Annotated[str, Field(min_length=1)]


class JobSettings(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    """Constructing one never reads the environment; `from_env` does. Field `x` is REPUBLISHER_X."""

    project: str = ""  # GOOGLE_CLOUD_PROJECT; only `inspect` can do without
    subscription: Subscription = "event-pers.republisher"
    input_topic: TopicName = "event-pers.republisher"  # where `submit` publishes
    topic_name: TopicTemplate = "event-pers.push.request-publisher.tx.default"  # may hold {mode} and {group}
    allowed_topics: tuple[TopicName, ...] = ()  # all that a topic_name template may become
    errors_topic: TopicName = "event-pers.errors"

    request_field: Text = "originalRequest"
    contacts_field: Text = "data"  # the request's list of contacts
    contact_id_field: Text = "contactId"  # a key, or a path such as contact.id
    # A key or path under data, or /PATH from the top of the message. Unset, `failures` is read.
    # Giving it confirms that an input's other lists and maps are not failures, so it has no default.
    failures_field: Text | None = None
    strict: bool = False
    output_template: Text | None = None
    dedup_attribute: Text | None = None
    ledger: Text | None = None  # a folder, gs://BUCKET/PREFIX or off; unset, the user's state folder
    ledger_days: int = Field(DEFAULT_LEDGER_DAYS, ge=1, le=36_500)  # how long its bucket keeps an object

    max_outstanding_messages: int = Field(10, ge=1, le=1000)
    subscription_num_goroutines: int = Field(10, ge=1, le=100)
    idle_seconds: float = Field(DEFAULT_IDLE_SECONDS, gt=0)
    timeout_seconds: float | None = Field(None, gt=0)  # the Job's task timeout; the run stops before it
    max_malformed_in_a_row: int = Field(20, ge=1)

    # Overrides for one run.
    where: tuple[str, ...] = ()  # NAME=VALUE
    only: tuple[str, ...] = ()  # ids of inputs
    published_after: AwareDatetime | None = None
    published_before: AwareDatetime | None = None
    max_inputs: int | None = Field(None, ge=1)
    contacts_per_second: float | None = Field(None, gt=0)
    dry_run: bool = False
    show_outputs: bool = False  # a dry run logs what its first input becomes, bodies included
    resend: bool = False  # send the contacts that the ledger has, too
    # What becomes of another message with a request that was sent before.
    repeats: Literal["keep", "send", "send-new", "discard"] = "keep"
    ignore_mode: bool = False  # send mode=bulk to a tx topic, and the reverse
    ignore_ordering: bool = False  # the subscription has no message ordering, and the job may not read that
    send_anyway: bool = False  # send the inputs that the message contract holds
    accept_lowercase_keys: bool = False  # send what a log sink stored, although it changed the keys' case

    @field_validator("allowed_topics", "where", mode="before")
    @classmethod
    def _split(cls, value: object) -> object:
        text = ",".join(value) if isinstance(value, list | tuple) else value  # a repeated flag
        return [part.strip() for part in text.split(",") if part.strip()] if isinstance(text, str) else text

    @field_validator("only", mode="before")
    @classmethod
    def _split_variable(cls, value: object) -> object:
        """A flag's value stays whole, since a file's name may hold a comma."""
        return [part.strip() for part in value.split(",")] if isinstance(value, str) else value

    @field_validator("published_after", "published_before", mode="before")
    @classmethod
    def _written_out(cls, value: object) -> object:
        # pydantic would read 20260301 as seconds since 1970.
        if isinstance(value, str) and not re.fullmatch(r"\d{4}-.*[T ].*(Z|[+-]\d\d:?\d\d)", value, re.I):
            raise ValueError("give a time with its zone, such as 2026-03-01T09:30:00Z")
        return value

    @field_validator("output_template")
    @classmethod
    def _compiles(cls, text: str | None) -> str | None:
        try:
            compile_template(text or "{}")
        except Malformed as error:
            raise ValueError(error) from None
        return text

    @field_validator("dedup_attribute")
    @classmethod
    def _publishable(cls, name: str | None) -> str | None:
        if name and (len(name.encode()) > MAX_KEY_BYTES or not original({name: ""})):
            raise ValueError(f"give a name of up to {MAX_KEY_BYTES} bytes that Google does not reserve")
        return name

    @field_validator("ledger")
    @classmethod
    def _folder_or_bucket(cls, place: str | None) -> str | None:
        # A mistyped address would become a new, empty folder, and everything would be sent again.
        if place and re.match(r"""["']|\w+:""", place) and not re.match(r"gs://[^/]", place):
            raise ValueError("give a folder or gs://BUCKET/PREFIX, without quotes")
        return LEDGER_OFF if place and place.lower() == LEDGER_OFF else place

    @field_validator("where")
    @classmethod
    def _pairs(cls, pairs: tuple[str, ...]) -> tuple[str, ...]:
        return tuple("=".join(split_pair(pair)) for pair in pairs)

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if PLACEHOLDER.search(self.topic_name) and not self.allowed_topics:
            raise ValueError(
                f"{PREFIX}TOPIC_NAME is a template, so list its topics in {PREFIX}ALLOWED_TOPICS"
            )
        if self.published_after and self.published_before and self.published_after >= self.published_before:
            raise ValueError(f"{PREFIX}PUBLISHED_AFTER must be earlier than {PREFIX}PUBLISHED_BEFORE")
        if self.show_outputs and not self.dry_run:
            raise ValueError("--show-outputs needs --dry-run")
        return self

    def path(self, kind: Literal["topics", "subscriptions"], name: str) -> str:
        return name if name.startswith("projects/") else f"projects/{self.project}/{kind}/{name}"

    def to_env(self) -> dict[str, str]:
        """Render every setting that has a value as the variables that `from_env` reads."""
        values = self.model_dump(mode="json").items()
        return {variable(field): _text(value) for field, value in values if value not in (None, "", [])}

    @classmethod
    def from_env(cls, environ: Mapping[str, str], **flags: Any) -> Self:
        """Read the variables. Flags win over them, and an empty variable counts as unset."""
        fields = {variable(field): field for field in cls.model_fields}
        for name in environ:
            # A mistyped DRY_RUN must not become a real run.
            if name.upper().startswith(PREFIX) and name not in fields:
                nearest = get_close_matches(name.upper(), fields, n=1, cutoff=0)[0]
                raise CannotRunError(f"{name} is not a setting. Did you mean {nearest}?")
        values = {field: text for name, field in fields.items() if (text := environ.get(name, "").strip())}
        try:
            return cls.model_validate(values | {key: flag for key, flag in flags.items() if flag is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            field = problem["loc"][0] if problem["loc"] else None
            subject = f"{variable(str(field))} is {problem['input']!r}: " if field else ""
            raise CannotRunError(f"{subject}{problem['msg'].removeprefix('Value error, ')}.") from None


def split_pair(text: str) -> tuple[str, str]:
    name, equals, value = (part.strip() for part in text.partition("="))
    if not (name and equals):
        raise ValueError("write NAME=VALUE")
    if re.search("[\ud800-\udfff]", text):
        raise ValueError("write it in UTF-8")
    return name, value


def variable(field: str) -> str:
    return "GOOGLE_CLOUD_PROJECT" if field == "project" else PREFIX + field.upper()


def _text(value: object) -> str:
    match value:
        case bool():
            return str(value).lower()
        case list():
            return ",".join(value)
        case float():
            return str(value).removesuffix(".0")
    return str(value)
