"""What Proca's database says about an org, and the routes that follow from it.

A new flag is a field of `Org` and a row of `ROUTES`. The query, the grants and all else follow from those.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

from pydantic import BaseModel


class Org(BaseModel, frozen=True):
    id: int
    name: str = ""
    action_schema_version: int | None = 2
    # Columns of the table orgs
    supporter_confirm: bool = False
    custom_supporter_confirm: bool = False
    custom_action_confirm: bool = False
    custom_action_deliver: bool = False
    custom_event_deliver: bool = False
    # What the query works out
    campaign_supporter_confirm: bool = False  # on any campaign that the org owns
    has_email_backend: bool = False
    push_backend: str | None = None
    event_backend: str | None = None
    inserted_at: str | None = None  # None where the role may not read it

    @property
    def confirms_supporters(self) -> bool:
        return self.supporter_confirm or self.campaign_supporter_confirm


@dataclass(frozen=True)
class Route:
    stage: str
    queue: str  # with N for the org id
    reason: str
    when: Callable[[Org], bool]

    def queue_of(self, org: int) -> str:
        return self.queue.replace("N", str(org))


# fmt: off
ROUTES = (
    Route("confirm.supporter", "wrk.N.email.supporter", "email backend and supporter_confirm",
          lambda org: org.has_email_backend and org.confirms_supporters),
    Route("confirm.supporter", "cus.N.confirm.supporter", "custom_supporter_confirm",
          lambda org: org.custom_supporter_confirm),
    Route("confirm.action", "cus.N.confirm.action", "custom_action_confirm",
          lambda org: org.custom_action_confirm),
    Route("deliver", "wrk.N.email.supporter", "email backend", lambda org: org.has_email_backend),
    Route("deliver", "wrk.N.sqs", "push backend is sqs", lambda org: org.push_backend == "sqs"),
    Route("deliver", "wrk.N.webhook", "push backend is webhook", lambda org: org.push_backend == "webhook"),
    Route("deliver", "cus.N.deliver", "custom_action_deliver", lambda org: org.custom_action_deliver),
    Route("event", "wrk.N.sqs", "event backend is sqs", lambda org: org.event_backend == "sqs"),
    Route("event", "wrk.N.webhook", "event backend is webhook", lambda org: org.event_backend == "webhook"),
    Route("event", "cus.N.deliver", "custom_event_deliver", lambda org: org.custom_event_deliver),
)
# fmt: on


@cache
def table_queues(org: int) -> tuple[str, ...]:
    """Name every work queue that some setting of its flags gives the org."""
    return tuple(dict.fromkeys(route.queue_of(org) for route in ROUTES))


class Placement(BaseModel, frozen=True):
    """A campaign that asks for confirmation, and an org with a page in it. That org's exchanges are used."""

    campaign_id: int
    campaign_name: str
    owner: int | None
    org: int
    supporter_confirm: bool
    action_confirm: bool


class Database(BaseModel, frozen=True):
    """One snapshot."""

    orgs: tuple[Org, ...]
    placements: tuple[Placement, ...] = ()
    # By org id, the campaigns that it owns or has a page in. Read only for orgs with binding keys.
    campaign_names: dict[int, tuple[str, ...]] = {}
    stale_reason: str = ""  # why this standby may be behind its primary; empty for a current database
