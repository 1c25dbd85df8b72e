"""What Proca's database says, as far as routing depends on it."""

from pydantic import BaseModel


class Org(BaseModel, frozen=True):
    id: int
    name: str = ""
    action_schema_version: int | None = 2
    supporter_confirm: bool = False
    campaign_supporter_confirm: bool = False  # on any campaign that the org owns
    custom_supporter_confirm: bool = False
    custom_action_confirm: bool = False
    custom_action_deliver: bool = False
    custom_event_deliver: bool = False
    has_email_backend: bool = False
    push_backend: str | None = None
    event_backend: str | None = None
    inserted_at: str | None = None  # None where the role may not read it

    @property
    def confirms_supporters(self) -> bool:
        return self.supporter_confirm or self.campaign_supporter_confirm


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
