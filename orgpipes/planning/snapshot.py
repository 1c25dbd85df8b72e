"""Everything that a plan is made from."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from orgpipes.engine.state import State
from orgpipes.engine.urns import CLAIMED_AS
from orgpipes.settings.config import Config
from orgpipes.topology.live import Live
from orgpipes.topology.orgs import Database
from orgpipes.topology.values import Value


@dataclass(frozen=True)
class Snapshot:
    """A source that was not read is None. That means unknown, never empty: nothing is concluded from it."""

    config: Config
    database: Database | None = None
    live: Live | None = None
    state: State | None = None
    own_code: str | None = None  # a hash of the user's own code, if the project has any
    slowed: frozenset[int] = frozenset()  # the orgs that the retry limit wants one backoff tier further up
    refused: Mapping[Value, str] = field(default_factory=dict)  # what the broker would not create, and why
    remembered_claim: str = ""  # a watcher's `Plan.claim` from before, which stands in for the state's

    @property
    def claimed_as(self) -> str:
        """Give the claim that this stack made when it took its vhost, if that is known."""
        return str(self.state.outputs.get(CLAIMED_AS, "")) if self.state else self.remembered_claim
