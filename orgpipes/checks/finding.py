"""What a check returns, and every code that one can have."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from orgpipes.text import count, printable, with_stack
from orgpipes.topology.live import LiveQueue

# stop: nothing is deployed. error: the run fails, or verify does. warning: verify fails. note: nothing fails.
Level = Literal["stop", "error", "warning", "note"]
# add: put on the broker at once. pulumi: run Pulumi, which makes its own removals.
# remove: take off the broker what Pulumi's state does not list.
Phase = Literal["add", "pulumi", "remove"]
PHASES: tuple[Phase, ...] = ("add", "pulumi", "remove")

LEVELS: dict[str, Level] = {
    "wrong-stack": "stop",
    "vhost-changed": "stop",
    "topology-protected": "stop",
    "broker-version": "stop",
    "policy-outranks": "stop",
    "policy-shadowed": "stop",
    "carry-unsupported": "stop",
    "shared-conflict": "stop",
    "retry-dead-end": "stop",
    "mass-removal": "stop",
    "wrong-database": "stop",
    "new-owner": "error",
    "queue-limit": "error",
    "object-refused": "error",
    "conflict": "error",
    "login-taken": "error",
    "rejections-dropped": "error",
    "missing-route": "error",
    "missing-object": "error",
    "broker-alarm": "error",
    "node-down": "error",
    "partition": "error",
    "queue-down": "error",
    "retry-limit-refused": "error",
    "endpoint-down": "warning",
    "statistics-off": "warning",
    "stale-standby": "warning",
    "dead-letters": "warning",
    "extra-route": "warning",
    "extra-object": "warning",
    "unlisted-route": "warning",
    "drift": "warning",
    "route-going": "warning",
    "login-going": "warning",
    "unrouted-confirm": "warning",
    "retry-unrouted": "warning",
    "retry-dropped": "warning",
    "retry-withheld": "warning",
    "queue-expires": "warning",
    "safeguard-missing": "warning",
    "fail-queue-blocked": "warning",
    "backlog-unread": "warning",
    "policy-delay-replaced": "warning",
    "operator-policy": "warning",
    "vhost-mismatch": "warning",
    "override-unused": "warning",
    "unrouted-messages": "warning",
    "retry-limit-unapplied": "warning",
    "owner-renamed": "warning",
    "owner-unrecorded": "warning",
    "records-refused": "warning",
    "backup-broken": "warning",
    "password-retired": "warning",
    "key-matches-nothing": "warning",
    "logins-cannot-declare": "warning",
    "action-schema": "note",
    "health-hidden": "note",
    "messages-waiting": "note",
    "messages-parked": "note",
    "rotation": "note",
    "logins-hidden": "note",
    "leftover-routes": "note",
    "retired-queue": "note",
}
_BLOCKING = ("new-owner", "queue-limit", "object-refused", "conflict")


@dataclass(frozen=True)
class Finding:
    code: str
    object: str
    fact: str  # reads on from the object's name
    remedy: str
    org: int | None = None
    size: int = field(default=0, compare=False)  # such as a backlog's; the largest of a code is shown first
    phase: Phase | None = None  # the phase whose steps it is about; None if it holds whatever a run does
    only: str = ""  # the one extra queue or login that this error holds back, instead of its whole org

    @property
    def level(self) -> Level:
        return LEVELS[self.code]

    @property
    def sentence(self) -> str:
        return printable(f"[{self.code}] {self.object} {self.fact} {with_stack(self.remedy)}")

    @property
    def is_stop(self) -> bool:
        """Every org needs the shared objects, so the refusal of one of those is a stop as well."""
        return self.level == "stop" or (self.code == "object-refused" and self.org is None)

    @property
    def blocks_org(self) -> bool:
        """Tell whether its org must stay as it is. A setting that cannot apply never has that effect."""
        return self.code in _BLOCKING and self.org is not None and not self.only


def gravest_first(findings: Iterable[Finding]) -> list[Finding]:
    order = {code: place for place, code in enumerate(LEVELS)}
    return sorted(findings, key=lambda finding: (order[finding.code], -finding.size))


def contents(queue: LiveQueue) -> str:
    return f"{count(queue.messages, 'message')} and {count(queue.consumers, 'consumer')}"
