"""A plan: what it is made from, its findings, its steps in their order, and its digest.

A command chooses the phases that it carries out.
"""

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import TypeVar

from orgpipes.checks.finding import PHASES, Finding, Phase
from orgpipes.config.stack import Config
from orgpipes.routes import Database
from orgpipes.stack.last_deploy import Changes, changes_since_last_deploy
from orgpipes.stack.state import CLAIMED_AS, State
from orgpipes.text import count, printable, some
from orgpipes.topology import names
from orgpipes.topology.fleet import Fleet
from orgpipes.topology.live import Live
from orgpipes.topology.values import (
    Binding,
    Login,
    Parts,
    Policy,
    Removable,
    Value,
    describe,
    keeps_dead_letters,
    org_of_value,
)

DIGEST_HALF = 8  # characters


@dataclass(frozen=True)
class Snapshot:
    """What a plan is made from.

    A source that was not read is None. That means unknown, never empty: nothing is concluded from it.
    """

    config: Config
    database: Database | None = None
    live: Live | None = None
    state: State | None = None
    own_code: str | None = None  # a hash of the user's own code, if the project has any
    slowed: frozenset[int] = frozenset()  # the orgs that the retry limit wants one backoff tier further up
    refused: Mapping[Value, str] = field(default_factory=dict)  # what the broker would not create, and why
    is_reviewed: bool = True  # otherwise its settings are not passed on to watchers
    remembered_claim: str = ""  # a watcher's `Plan.claim` from before, which stands in for the state's

    @property
    def deployed(self) -> Collection[int | None]:
        """Give the orgs that the state is known to list."""
        return self.state.urns if self.state else ()

    @property
    def claimed_as(self) -> str:
        """Give the claim that this stack made when it took its vhost, if that is known."""
        return str(self.state.outputs.get(CLAIMED_AS, "")) if self.state else self.remembered_claim


# A difference is told in one of two ways: `verify` says how things stand, and a run says what it will do.
HOW_THINGS_STAND = frozenset(
    {"missing-route", "missing-object", "extra-route", "extra-object", "rejections-dropped"}
    | {"retired-queue", "messages-waiting", "messages-parked"}
)
WHAT_A_RUN_WILL_DO = frozenset({"drift", "route-going", "login-going"})


@dataclass(frozen=True, slots=True)
class Add:
    """Create an object on the broker, or correct a policy or a login. That is never left to Pulumi."""

    value: Value
    phase: Phase = "add"
    is_repair: bool = False  # the state has it, so Pulumi would not notice that it is gone


@dataclass(frozen=True, slots=True)
class DropPolicy:
    """Delete a policy of ours that no org needs any more."""

    policy: Policy
    phase: Phase = "add"


@dataclass(frozen=True, slots=True)
class DropOldExchange:
    """Delete an exchange that all orgs' dead letters once passed. By now an org with a delay has its own."""

    name: str
    phase: Phase = "add"


@dataclass(frozen=True, slots=True)
class StoreLine:
    """Add a line to the broker's records."""

    line: str
    phase: Phase


@dataclass(frozen=True, slots=True)
class DropLine:
    line: str
    phase: Phase = "pulumi"


@dataclass(frozen=True, slots=True)
class MigrateRecords:
    phase: Phase = "pulumi"


@dataclass(frozen=True, slots=True)
class Unblock:
    """Clear a fail queue of the messages that no delay will send back: park the old, and retry the rest."""

    org: int
    messages: int | None  # by the statistics, which lag; None without them
    phase: Phase = "pulumi"


@dataclass(frozen=True)
class RunPulumi:
    """Have Pulumi bring its state in line."""

    declared: Parts
    new_logins: tuple[Login, ...] = ()
    new_passwords: tuple[Login, ...] = ()
    contested: tuple[str, ...] = ()  # another run's announcements to unbind a route that this one wants
    phase: Phase = "pulumi"

    @property
    def logins(self) -> list[Login]:
        return [login for topology in self.declared.values() for login in topology.logins]


@dataclass(frozen=True, slots=True)
class Remove:
    """Unbind a route or delete a login. Pulumi does that in the pulumi phase, for what its state lists."""

    value: Removable
    phase: Phase
    is_live: bool = True  # otherwise it only leaves the state


Step = (
    Add | DropPolicy | DropOldExchange | StoreLine | DropLine | MigrateRecords | Unblock | RunPulumi | Remove
)
_Kind = TypeVar("_Kind", bound=Step)


@dataclass(frozen=True)
class Plan:
    snapshot: Snapshot
    findings: list[Finding] = field(default_factory=list)
    steps: tuple[Step, ...] = ()
    fleet: Fleet | None = None  # what is wanted; None without the topology, the database or the broker
    claim: str = ""  # under which this stack holds the vhost, once the plan is carried out
    only: frozenset[int] | None = None  # the orgs of a plan that is not for the whole fleet

    def each(self, kind: type[_Kind], phases: Collection[Phase] = PHASES) -> list[_Kind]:
        return [step for step in self.steps if isinstance(step, kind) and step.phase in phases]

    @property
    def verify_findings(self) -> list[Finding]:
        """Give the findings for a command that changes nothing."""
        if any(finding.code == "wrong-stack" for finding in self.findings):
            return self.stops()  # the others would judge the vhost by another stack's config
        return [finding for finding in self.findings if finding.code not in WHAT_A_RUN_WILL_DO]

    def findings_for(self, phases: Collection[Phase] = PHASES) -> list[Finding]:
        """Give the findings for a run of these phases."""
        relevant = (finding for finding in self.findings if finding.phase is None or finding.phase in phases)
        return [finding for finding in relevant if finding.code not in HOW_THINGS_STAND]

    def stops(self, phases: Collection[Phase] = PHASES) -> list[Finding]:
        return [finding for finding in self.findings_for(phases) if finding.is_stop]

    @property
    def urgent_additions(self) -> list[Add]:
        """Give what keeps the dead letters of the fail queues that our delay already covers.

        A watcher adds these during a stop, unless that says that the vhost or the database is the wrong one.
        """
        live = self.snapshot.live
        if live is None or any(stop.code in ("wrong-stack", "wrong-database") for stop in self.stops()):
            return []
        if not any(policy.name == names.DEFAULT_POLICY for policy in live.policies):
            return []
        steps = [step for step in self.each(Add, ["add"]) if keeps_dead_letters(step.value)]
        return [
            step
            for step in steps
            if (org := org_of_value(step.value)) is None or names.fail(org) in live.queues
        ]

    @property
    def blocked_orgs(self) -> frozenset[int]:
        """Give the orgs that an error keeps as the state has them."""
        return blocked_by(self.findings)

    @property
    def blocked_fail_queues(self) -> dict[int, int]:
        """Give the number of messages in each fail queue that is to be cleared, by org id."""
        return {step.org: step.messages for step in self.each(Unblock) if step.messages}

    @property
    def notices(self) -> list[str]:
        """Say, for both kinds of preview, what a run does on the broker that no list of resources shows."""
        return list(filter(None, (self._unblocking_notice(), self._old_exchanges_notice())))

    def _old_exchanges_notice(self) -> str:
        old, live = [step.name for step in self.each(DropOldExchange)], self.snapshot.live
        if not old or live is None:
            return ""
        fed = {binding.destination for binding in live.bindings if binding.source in old}
        theirs = sorted(name for name in fed if not names.is_for_dead_letters(name))
        notice = f"Exchanges to delete, as each org now has its own: {some(old)}."
        if theirs:
            notice += f" These then get no dead letters, unless you bind them anew: {some(theirs, 10)}."
        return printable(notice)

    def _unblocking_notice(self) -> str:
        uncounted = {step.org: None for step in self.each(Unblock) if step.messages is None}
        depths = self.blocked_fail_queues | uncounted
        if not depths:
            return ""
        queues = some((f"{names.fail(org)} ({count(depths[org], 'message')})" for org in depths), 10)
        lacks = (
            "" if self.snapshot.config.amqp.url else " That needs amqpUrl or AMQP_URL, which is not set here."
        )
        return (
            f"Blocked fail queues to clear: {queues}. "
            f"Messages that failed over 7 days ago are parked, and the rest are retried.{lacks}"
        )

    @property
    def failure(self) -> str:
        """Say why a run fails although it does all that it can. Gives "" if it does not."""
        if self.blocked_orgs:
            blocked = some(sorted(self.blocked_orgs))
            return f"An error keeps these orgs as they are, while the others deploy: {blocked}."
        errors = (finding for finding in self.findings_for() if finding.level == "error")
        if orgs := sorted({finding.org for finding in errors if finding.org is not None}):
            return f"A setting of these orgs cannot be applied, while all else deploys: {some(orgs)}."
        return ""

    @property
    def state(self) -> State:
        """Give the state, for the pulumi phase, which no plan has without it."""
        if self.snapshot.state is None:
            raise ValueError("the state was not read")
        return self.snapshot.state

    @cached_property
    def changes(self) -> Changes:
        return changes_since_last_deploy(self.state, self.snapshot.config, self.snapshot.own_code)

    @property
    def pulumi(self) -> RunPulumi:
        return next(iter(self.each(RunPulumi)), RunPulumi({}))

    @property
    def leaving(self) -> list[Binding]:
        """Give the routes that leave the state, whether or not they are still bound."""
        return [step.value for step in self.each(Remove, ["pulumi"]) if isinstance(step.value, Binding)]

    def removals(self, phases: Collection[Phase] = PHASES) -> list[Removable]:
        """Give what these phases take off the broker."""
        return [step.value for step in self.each(Remove, phases) if step.is_live]


def blocked_by(findings: Collection[Finding]) -> frozenset[int]:
    return frozenset(finding.org for finding in findings if finding.blocks_org and finding.org is not None)


def digest_of(plan: Plan) -> str:
    """Give the digest that ties a deploy to the preview that was reviewed.

    Its first half covers what is asked for, and where. Its second covers what the run removes and repairs,
    which follows from the broker. Message counts, backoff, and how far the additions have got are in neither.
    """
    return _hash(_asked_for(plan)) + _hash(_removed_and_repaired(plan))


def why_not_the_reviewed_plan(plan: Plan, *, has_begun: bool = False) -> str:
    """Give "" if no digest is expected, or this plan has it.

    Once a deploy has begun, only the first half counts, since its own work changes the second.
    """
    expected = plan.snapshot.config.expect
    if not expected:
        return ""
    actual = digest_of(plan)
    is_same_request = expected[:DIGEST_HALF] == actual[:DIGEST_HALF]
    if expected == actual or (has_begun and is_same_request):
        return ""
    if len(expected) != len(actual):
        return f"A plan's digest has {len(actual)} characters. Copy all of it from the preview."
    if is_same_request:
        return (
            "The broker has moved on since that preview, its user could not see the logins, or an "
            "ORGPIPES_ALLOW_* variable differs: this run would remove, repair or clear something else. "
            "Review it again."
        )
    return (
        "The database, the config or the program has moved on since that preview, "
        "or this is another broker. Review it again."
    )


def _asked_for(plan: Plan) -> object:
    inputs = json.dumps(asdict(plan.changes.now), sort_keys=True)
    if plan.fleet is None:
        return inputs
    orgs = [(org.name, org.inserted_at, org.action_schema_version) for org in plan.fleet.database.orgs]
    # Whether an org's dead letters are kept follows from the broker, and can change during a run.
    topologies = [replace(topology, dead_letters=()) for topology in plan.fleet.orgs.values()]
    return inputs, plan.snapshot.config.management.endpoint, orgs, topologies


def _removed_and_repaired(plan: Plan) -> object:
    """Cover what this very run would do, so that no override makes it do more than was reviewed."""
    repaired = (step.value for step in plan.each(Add) if step.is_repair and not _follows_backoff(step.value))
    objects = [sorted(map(describe, values)) for values in (plan.removals(), repaired)]
    return objects, sorted(plan.blocked_orgs), sorted(plan.blocked_fail_queues)


def _follows_backoff(value: Value) -> bool:
    return isinstance(value, Policy) and value.name.startswith(f"{names.DEFAULT_POLICY}-")


def _hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:DIGEST_HALF]
