"""The `republisher` block of the stack config, and what follows from it.

Google checks ranges and names only halfway through a deploy, so they are checked here first.
"""

import re
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, ValidationError, field_validator, model_validator
from pydantic.alias_generators import to_camel

from orgpipes.config.model import Block
from republisher_job.settings import (
    DEFAULT_LEDGER_DAYS,
    LEDGER_OFF,
    LONGEST_LEASE_SECONDS,
    PLACEHOLDER,
    JobSettings,
    variable,
)

ACK_DEADLINE_SECONDS = LONGEST_LEASE_SECONDS
MIN_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS = 5, 20
# Long enough for the inputs that a killed run had leased to come back.
IDLE_SECONDS = ACK_DEADLINE_SECONDS + MAX_BACKOFF_SECONDS + 10
MAX_VARIABLE_BYTES = 32_768  # Cloud Run's limit on a value
LEDGER_PREFIX = "ledger"

# The job's settings that `job` may set.
_CONFIGURABLE = (
    "topic_name",
    "request_field",
    "contacts_field",
    "contact_id_field",
    "failures_field",
    "strict",
    "output_template",
    "dedup_attribute",
    "max_outstanding_messages",
    "subscription_num_goroutines",
    "idle_seconds",
    "max_malformed_in_a_row",
    "contacts_per_second",
)
# Older images refuse these variables, so the job gets them only when they differ from its defaults.
_UNKNOWN_TO_OLDER_IMAGES = ("request_field", "contacts_field", "ledger_days")
# Those that follow from the declared resources. All others belong to one run.
_DERIVED = (
    "project",
    "subscription",
    "input_topic",
    "errors_topic",
    "allowed_topics",
    "timeout_seconds",
    "ledger",
    "ledger_days",
)
JOB_KEYS = {to_camel(name): name for name in _CONFIGURABLE}
_JOB_DEFAULTS = JobSettings()


def _matching(pattern: str, wanted: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"{text!r} is not {wanted}")
        return text

    return AfterValidator(check)


# 230, not Pub/Sub's 255, leaves room for the suffixes below.
_NAME = r"(?!(?i:goog))[A-Za-z][\w.~+%-]{2,229}"
Name = Annotated[
    str,
    _matching(
        _NAME,
        "a short Pub/Sub name: 3 to 230 letters, digits or -_.~+%, starting with a letter but not with goog",
    ),
]
_ID = r"[a-z][a-z0-9-]{4,28}[a-z0-9]"
_ID_RULE = "6 to 30 lower-case letters, digits or hyphens, starting with a letter"
Project = Annotated[str, _matching(rf"([a-z0-9.-]+:)?{_ID}", f"a project id: {_ID_RULE}")]
AccountName = Annotated[str, _matching(_ID, f"a service account name: {_ID_RULE}")]
Region = Annotated[str, _matching(r"[a-z]+-[a-z]+\d+", "a region, such as europe-west1")]
Image = Annotated[
    str,
    _matching(
        r"[a-z0-9][\w.-]*(/[a-z0-9][a-z0-9._-]*)*(:\w[\w.-]{0,127})?(@sha256:[0-9a-f]{64})?",
        "an image, such as REPOSITORY/job:TAG or REPOSITORY/job@sha256:DIGEST",
    ),
]
Member = Annotated[
    str,
    _matching(
        r"(user|group|serviceAccount):[^@\s,]+@[^@\s,]+|principal(Set)?://\S+",
        "a named principal, such as user:ADDRESS, group:ADDRESS or serviceAccount:ADDRESS",
    ),
]
Role = Annotated[
    str, _matching(r"((projects|organizations)/[^/\s]+/)?roles/[\w.]+", "a role, such as roles/NAME")
]
Channel = Annotated[
    str,
    _matching(r"projects/[^/\s]+/notificationChannels/\d+", "projects/PROJECT/notificationChannels/NUMBER"),
]
_BUCKET = r"(?!goog|.*g[o0][o0]gle|[\d.]+$|.*\.\.|.*[^.]{64})[a-z0-9][a-z0-9._-]{1,220}[a-z0-9]"
BucketName = Annotated[
    str,
    _matching(
        _BUCKET,
        "a bucket's name, without gs:// or a path: 3 to 63 lower-case letters, digits or -_., "
        "not starting with goog or holding google",
    ),
]


class LedgerBucket(Block):
    """The bucket in which the job remembers what it sent."""

    bucket: BucketName | None = None
    retention_days: int = Field(DEFAULT_LEDGER_DAYS, ge=1, le=3650)


class Topic(Block):
    """A topic that the job publishes to. A bare name means one that exists already."""

    name: Name
    create: bool = False

    @model_validator(mode="before")
    @classmethod
    def _bare_name(cls, given: object) -> object:
        return {"name": given} if isinstance(given, str) else given


class ErrorsTopic(Topic):
    name: Name = _JOB_DEFAULTS.errors_topic


class RepublisherSettings(Block):
    project: Project
    region: Region
    image: Image | None = None
    name: AccountName = "republisher"
    input_topic: Name = _JOB_DEFAULTS.input_topic
    request_topics: tuple[Topic, ...] = Field(
        (Topic(name=_JOB_DEFAULTS.topic_name),), min_length=1, max_length=100
    )
    errors_topic: ErrorsTopic = ErrorsTopic()
    drain_subscriptions: tuple[Name, ...] = ()
    ledger: LedgerBucket | Literal[False] = LedgerBucket()
    read_buckets: tuple[BucketName, ...] = ()
    adopt: tuple[str, ...] = ()
    operators: tuple[Member, ...] = ()
    # The console shows no topic, subscription or log on the strength of a grant on that one resource.
    operator_project_roles: tuple[Role, ...] = ("roles/pubsub.viewer", "roles/logging.viewer")
    notification_channels: tuple[Channel, ...] = Field((), max_length=16)
    backlog_alert_hours: int = Field(24, ge=1, le=30 * 24)
    max_delivery_attempts: int = Field(100, ge=5, le=100)
    tasks: int = Field(1, ge=1, le=10_000)
    timeout_seconds: int = Field(3600, ge=120, le=7 * 24 * 3600)
    job: dict[str, Any] = Field(default_factory=dict)

    @property
    def dead_letter_topic(self) -> str:
        return f"{self.input_topic}.dead-letter"

    @property
    def created_topics(self) -> list[str]:
        optional = [topic.name for topic in (self.errors_topic, *self.request_topics) if topic.create]
        return [self.input_topic, self.dead_letter_topic, *optional]

    @property
    def retaining_subscriptions(self) -> dict[str, str]:
        """The subscription that keeps each topic's messages. Without one, Pub/Sub would drop them."""
        created = [topic.name for topic in self.request_topics if topic.create]
        return {
            topic: f"{topic}.retained" for topic in (self.dead_letter_topic, self.errors_topic.name, *created)
        }

    @property
    def subscriptions(self) -> list[str]:
        """The subscriptions that the stack creates. The job's own has the same name as its topic."""
        return [self.input_topic, *self.retaining_subscriptions.values()]

    @property
    def dead_letter_subscriptions(self) -> list[str]:
        """The subscriptions that operators may read, and that the job may drain besides its own."""
        ours = [
            self.retaining_subscriptions[topic] for topic in (self.dead_letter_topic, self.errors_topic.name)
        ]
        return [*ours, *self.drain_subscriptions]

    @property
    def watched_subscriptions(self) -> list[str]:
        """The subscriptions that the backlog alert watches.

        An errors topic that others publish to always has an old backlog, so it is left out.
        """
        topics = [self.dead_letter_topic, *([self.errors_topic.name] if self.errors_topic.create else [])]
        return [self.input_topic, *(self.retaining_subscriptions[topic] for topic in topics)]

    @property
    def ledger_bucket(self) -> str | None:
        if not self.ledger:
            return None
        project = self.project.rpartition(":")[2]  # without the domain that an old project may have
        return self.ledger.bucket or f"{project}-{self.name}-ledger"

    @property
    def ledger_url(self) -> str | None:
        return f"gs://{self.ledger_bucket}/{LEDGER_PREFIX}" if self.ledger else None

    @property
    def apis(self) -> list[str]:
        apis = ["artifactregistry", "iam", "pubsub", "run"]
        if self.notification_channels:
            apis.append("monitoring")
        if self.ledger or self.read_buckets:
            apis.append("storage")
        return apis

    def import_id(self, path: str) -> str | None:
        """Give the id under which Pulumi imports a resource, if `adopt` lists it."""
        if path not in self.adopt:
            return None
        if path.startswith("buckets/"):
            return f"{self.project}/{path.removeprefix('buckets/')}"
        if path.startswith("repositories/"):
            return f"projects/{self.project}/locations/{self.region}/{path}"
        return f"projects/{self.project}/{path}"

    @property
    def job_settings(self) -> JobSettings:
        defaults = {"topic_name": self.request_topics[0].name, "idle_seconds": IDLE_SECONDS}
        derived = {
            "project": self.project,
            "subscription": self.input_topic,
            "input_topic": self.input_topic,
            "errors_topic": self.errors_topic.name,
            "allowed_topics": [topic.name for topic in self.request_topics],
            "timeout_seconds": self.timeout_seconds,
            "ledger": self.ledger_url or LEDGER_OFF,
            "ledger_days": self.ledger.retention_days if self.ledger else DEFAULT_LEDGER_DAYS,
        }
        chosen = {JOB_KEYS[key]: value for key, value in self.job.items()}
        return JobSettings.model_validate(defaults | chosen | derived)

    @property
    def job_variables(self) -> dict[str, str]:
        """The job's environment.

        The job refuses a variable that it does not know, so an older image must not be given newer ones.
        """
        settings = self.job_settings
        declared = {variable(name) for name in (*_CONFIGURABLE, *_DERIVED, "dry_run")}
        for name in _UNKNOWN_TO_OLDER_IMAGES:
            if getattr(settings, name) == getattr(_JOB_DEFAULTS, name):
                declared.remove(variable(name))
        return {name: value for name, value in settings.to_env().items() if name in declared}

    @field_validator("ledger", mode="before")
    @classmethod
    def _true_false_or_a_bucket(cls, given: object) -> LedgerBucket | Literal[False]:
        word = str(given).lower()  # stack config may give a boolean as text
        if given is None or word == "true":
            return LedgerBucket()
        if word in ("false", LEDGER_OFF):
            return False
        return LedgerBucket.model_validate({"bucket": given} if isinstance(given, str) else given)

    @field_validator("job")
    @classmethod
    def _known_job_keys(cls, given: dict[str, Any]) -> dict[str, Any]:
        for key in given.keys() - JOB_KEYS:
            if key in map(to_camel, _DERIVED):
                raise ValueError(f"{key!r} follows from the keys of republisher itself; set it there")
            if key in map(to_camel, JobSettings.model_fields):
                raise ValueError(f"{key!r} is for one run; give it as an override when you start the job")
            nearest = get_close_matches(key, JOB_KEYS, n=1, cutoff=0)[0]
            raise ValueError(f"unknown key {key!r}; the nearest known one is {nearest!r}")
        return given

    @model_validator(mode="after")
    def _names_are_distinct(self) -> Self:
        topics = [self.input_topic, self.dead_letter_topic, self.errors_topic.name]
        topics += [topic.name for topic in self.request_topics]
        for kind, names in ("topic", topics), ("subscription", self.subscriptions):
            if twice := [name for name in names if names.count(name) > 1]:
                raise ValueError(f"the {kind} {twice[0]!r} is named twice; give each role its own")
        return self

    @model_validator(mode="after")
    def _ledger_has_a_valid_name(self) -> Self:
        if self.ledger_bucket and not re.fullmatch(_BUCKET, self.ledger_bucket):
            raise ValueError(f"Google would refuse a bucket named {self.ledger_bucket!r}; set ledger.bucket")
        return self

    @model_validator(mode="after")
    def _adopts_only_what_it_declares(self) -> Self:
        declared = [f"topics/{name}" for name in self.created_topics]
        declared += [f"subscriptions/{name}" for name in self.subscriptions]
        declared += [f"repositories/{self.name}"]
        declared += [f"buckets/{self.ledger_bucket}"] if self.ledger else []
        if unknown := [path for path in self.adopt if path not in declared]:
            raise ValueError(f"adopt lists {unknown[0]!r}; this stack creates only {', '.join(declared)}")
        return self

    @model_validator(mode="after")
    def _job_can_run(self) -> Self:
        try:
            settings = self.job_settings
        except ValidationError as error:
            problem = error.errors()[0]
            key = ".".join(["job", *(to_camel(str(part)) for part in problem["loc"][:1])])
            raise ValueError(f"{key}: {problem['msg'].removeprefix('Value error, ')}") from None
        literal_parts = PLACEHOLDER.split(settings.topic_name)[::2]
        pattern = ".+".join(map(re.escape, literal_parts))
        if not any(re.fullmatch(pattern, name) for name in settings.allowed_topics):
            raise ValueError(f"job.topicName {settings.topic_name!r} matches none of requestTopics; add it")
        if settings.idle_seconds >= self.timeout_seconds:
            raise ValueError("job.idleSeconds must be less than timeoutSeconds, or every run times out")
        for name, value in self.job_variables.items():
            if len(value.encode()) > MAX_VARIABLE_BYTES:
                raise ValueError(f"{name} would be over Cloud Run's {MAX_VARIABLE_BYTES:,} bytes; shorten it")
        return self
