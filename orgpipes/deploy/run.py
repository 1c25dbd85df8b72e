"""One `orgpipes deploy`: plan, put the additions on the broker, then bring Pulumi's state in line."""

import json
import re
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from orgpipes import terminal
from orgpipes.checks.finding import Finding
from orgpipes.config.stack import Config
from orgpipes.deploy import review
from orgpipes.errors import Refusal
from orgpipes.plan import executor
from orgpipes.plan.gather import read, routes_to_keep_now
from orgpipes.plan.planner import plan_for
from orgpipes.plan.runs import Run, pulumi_runs
from orgpipes.plan.steps import Add, Plan, why_not_the_reviewed_plan
from orgpipes.report.findings import lines
from orgpipes.stack.command import Engine, StackLockedError, hand_over
from orgpipes.stack.state import State, parse
from orgpipes.terminal import say
from orgpipes.text import count, printable, some
from orgpipes.topology.values import describe

LOCK_POLL_SECONDS = 2
MOST_ROUNDS = 4  # a flag that keeps changing must not keep a deploy going
_CANNOT_RUN = ("vhost-changed", "topology-protected")  # stops with exit code 2

# A file or bucket backend rewrites the whole state at every step. RabbitMQ's creates can be repeated, so a
# killed run needs no checkpoints to recover; Google Cloud's cannot.
_NO_CHECKPOINTS = {"PULUMI_EXPERIMENTAL": "true", "PULUMI_SKIP_CHECKPOINTS": "true"}
_CHECKPOINTS = {"PULUMI_SKIP_CHECKPOINTS": ""}
# Pulumi's log also lists what stays the same, and what is under way.
_UNCHANGED = r"    \w+:\w+:\w+ \S+( -> \S+( \(\S+\))?)?( running)?"
_UNDER_WAY = r" [-+~] .*ing \(0s\)(\[retain\])?"
_NOISE = re.compile(rf"({_UNCHANGED}|{_UNDER_WAY}) *\n")
_UP = ("up", "--yes", "--suppress-outputs", "--suppress-progress")
_LOCKED = ("stack is currently locked", "Another update is currently in progress")


class DeployFailedError(Exception):
    """The deploy ran and did not do all that was asked, which is exit code 1."""


@dataclass(frozen=True)
class DeployOptions:
    preview: bool = False
    markdown: bool = False
    unreviewed: bool = False
    wait_seconds: float = 0
    started: float = field(default_factory=time.monotonic)


def deploy(config: Config, engine: Engine, read_state: Callable[[], State], options: DeployOptions) -> None:
    plan = _plan(config, read_state, options)
    for finding in plan.stops():
        if finding.code in _CANNOT_RUN:
            raise Refusal(finding.sentence)
    runs = _runs(plan, engine)
    asks_pulumi = options.preview and not (plan.stops() or config.expect)
    steps = _further_steps(runs, engine, plan.changes.secret_keys) if asks_pulumi else []
    if options.markdown:
        print(review.plan_as_markdown(plan, runs, steps), flush=True)
    else:
        print(review.plan_as_text(plan, runs, steps, is_preview=options.preview), flush=True)
    _refuse_if_unfit(plan, has_begun=False)
    try:
        failure = plan.failure if options.preview else _carry_out(plan, runs, engine, options)
    except Refusal as refusal:
        has_begun = plan.each(Add) or plan.notices or any(step.phase == "add" for step in plan.steps)
        if isinstance(refusal, StackLockedError) and not has_begun:
            raise  # exit code 2 says that nothing was changed
        failure = str(refusal)
    if failure:
        raise DeployFailedError(failure)


def pulumi_and_remove(plan: Plan, runs: list[Run], engine: Engine) -> bool:
    """Carry out the last two phases. Returns whether Pulumi succeeded."""
    config = plan.snapshot.config
    engine.refuse_if_locked()
    _tell(executor.before_pulumi(plan))
    _tell(executor.announce_unbinds(plan))
    others: tuple[str, ...] = ()
    try:
        for place, run in enumerate(runs, 1):
            say(f"Pulumi run {place}/{len(runs)}: {_title(run)}.")
            if not _up(run, engine):
                return False
        others = plan.pulumi.contested  # that run has ended, as this one had the lock
        if unlisted := plan.removals(["remove"]):
            say(f"Removing {count(len(unlisted), 'object')} that the state does not list.")
            executor.remove(config, unlisted)
        return True
    finally:
        try:
            for route in executor.rebind_if_wanted(config, plan.leaving):
                say(f"{route.name} is wanted again, so it stays bound.")
        finally:
            executor.withdraw_announcements(plan, others)


def _carry_out(plan: Plan, runs: list[Run], engine: Engine, options: DeployOptions) -> str:
    """Carry the plan out, and say what is left undone.

    It plans again after a lock, after another run's unbind, and when a flag came back on.
    """
    config, rounds, deadline, has_run_pulumi = plan.snapshot.config, 0, None, False
    still_blocked, reviewed = None, set(map(describe, plan.removals()))
    while True:
        if (without_refused := _add(plan, options)) is not plan:
            plan, runs = without_refused, _runs(without_refused, engine)
        if still_blocked is None:
            still_blocked = executor.unblock(plan, say)
        try:
            succeeded = pulumi_and_remove(plan, runs, engine)
        except StackLockedError as lock:
            deadline = _wait_for(lock, deadline, options)
        else:
            rounds += 1
            has_run_pulumi = has_run_pulumi or bool(runs)
            if succeeded and not plan.pulumi.contested:
                if has_run_pulumi:
                    say(f"Recorded after {time.monotonic() - options.started:.1f} s.")
                return " ".join(filter(None, (plan.failure, still_blocked)))
            if not succeeded and not routes_to_keep_now(config, plan.leaving):
                raise DeployFailedError("Pulumi failed. Put right what it reports and deploy again.")
            if rounds == MOST_ROUNDS:
                raise DeployFailedError(_why_unsettled(succeeded))
        plan = _plan(config, lambda: parse(engine.export()), options)
        _tell(plan.stops())
        _refuse_if_unfit(plan, has_begun=True)
        if config.expect and (more := set(map(describe, plan.removals())) - reviewed):
            raise DeployFailedError(f"This run would now also remove {some(sorted(more))}. Review it again.")
        runs = _runs(plan, engine)


def _why_unsettled(succeeded: bool) -> str:
    if succeeded:
        return (
            f"In each of {MOST_ROUNDS} rounds, another run was about to unbind a route that this one wants. "
            "Check that every run reads the same database and config, and deploy again."
        )
    return (
        f"In each of {MOST_ROUNDS} rounds, a flag came back on or the standby fell behind before the unbind. "
        "Those routes stay bound. Deploy again once the database has settled."
    )


def _refuse_if_unfit(plan: Plan, *, has_begun: bool) -> None:
    outcome = "Nothing more was changed." if has_begun else "Nothing was changed."
    if reason := why_not_the_reviewed_plan(plan, has_begun=has_begun):
        raise DeployFailedError(f"{reason} {outcome}")
    if plan.stops():
        raise DeployFailedError(f"The findings marked stop prevent a deploy. {outcome}")
    if not plan.snapshot.is_reviewed and (changes := plan.changes.beyond_the_database):
        raise DeployFailedError(
            f"This run is unreviewed, and would do more than follow the database: {'; '.join(changes)}. "
            f"{outcome} Review `orgpipes deploy --preview`, then deploy with --expect and its digest."
        )


def _add(plan: Plan, options: DeployOptions) -> Plan:
    """Carry out the add phase, and return the plan to go on with."""
    outcome = executor.add(plan)
    if plan.each(Add, ["add"]):
        made = count(sum(isinstance(step, Add) for step in outcome.done), "object")
        which = "The other routes" if outcome.plan.failure != plan.failure else "Routes"
        say(f"{which} are live after {time.monotonic() - options.started:.1f} s. Added {made}.")
    _tell(outcome.findings)
    if outcome.plan.stops():
        raise DeployFailedError("The broker refused a shared object, so nothing was recorded or removed.")
    return outcome.plan


def _plan(config: Config, read_state: Callable[[], State], options: DeployOptions) -> Plan:
    is_reviewed = not options.unreviewed or bool(config.expect)
    return plan_for(replace(read(config, read_state), is_reviewed=is_reviewed))


def _runs(plan: Plan, engine: Engine) -> list[Run]:
    return pulumi_runs(plan, plan.state.prefix or engine.urn_prefix())


def _tell(findings: list[Finding]) -> None:
    for level, line in lines(findings):
        say(terminal.labelled(level, line) if sys.stderr.isatty() else f"{level}: {line}")


def _wait_for(lock: StackLockedError, deadline: float | None, options: DeployOptions) -> float:
    """Pause before the next try, and return the time at which to give up."""
    if deadline is None:
        deadline = time.monotonic() + options.wait_seconds
        if options.wait_seconds:
            say(f"Another run has locked the stack. Waiting up to {options.wait_seconds:g} s for it.")
    if time.monotonic() >= deadline:
        holder = "\n".join(map(printable, str(lock).splitlines()))
        raise StackLockedError(
            f"{holder}\nThe stack is locked. The wanted routes are live, but that run may still unbind one. "
            "If it is still going, deploy again when it has ended. "
            "If it was killed, run `pulumi cancel --yes`, then deploy again; nothing is lost."
        )
    time.sleep(LOCK_POLL_SECONDS)
    return deadline


@contextmanager
def _start_pulumi(run: Run, engine: Engine, *arguments: str, **env: str) -> Iterator[subprocess.Popen[str]]:
    """Start a Pulumi command for just this run's part of the stack."""
    arguments += tuple(f"--target={urn}" for urn in run.targets)
    with hand_over(run.handover) as variables, engine.start(*arguments, env=env | variables) as process:
        yield process


def _title(run: Run) -> str:
    if run.scope == "orgs":
        return count(len(run.orgs), "org")
    if run.scope == "republisher":
        return "the republisher" if len(run.targets) == 1 else "the resources with a new provider"
    return "all of RabbitMQ's resources" if run.scope == "topology" else "everything"


def _up(run: Run, engine: Engine) -> bool:
    """Run `pulumi up`, and pass its log on. Returns whether it succeeded."""
    flags = [] if run.scope == "republisher" else ["--skip-preview"]
    env = _NO_CHECKPOINTS if run.scope in ("orgs", "topology") else _CHECKPOINTS
    with _start_pulumi(run, engine, *_UP, *flags, **env) as process:
        log = iter(process.stdout or ())
        for line in log:
            if any(sign in line for sign in _LOCKED):
                raise StackLockedError("".join([line, *log]).strip().removeprefix("error: "))
            if not _NOISE.fullmatch(line):
                sys.stderr.write(line)
    return process.returncode == 0


def _further_steps(runs: list[Run], engine: Engine, secret_keys: Collection[str]) -> list[str]:
    """Ask Pulumi for the steps that the plan cannot tell: Google Cloud's, and those of the user's own code.

    The last run covers all that the earlier ones do beyond the plan, so one preview is enough.
    """
    if not runs or runs[-1].scope == "orgs":
        return []
    with _start_pulumi(runs[-1], engine, "preview", "--json") as process:
        output, _ = process.communicate()
    try:
        report, _ = json.JSONDecoder().raw_decode(output, output.index("{\n"))
    except ValueError:
        raise Refusal(f"`pulumi preview` failed: {output.strip()}") from None
    if process.returncode:
        errors = (entry["message"] for entry in report.get("diagnostics", []) if entry["severity"] == "error")
        raise Refusal(f"`pulumi preview` failed: {''.join(errors).strip()}")
    return review.describe_steps(report.get("steps", []), secret_keys)
