"""How `orgpipes deploy` tells the program what to declare.

A partial declaration without matching targets would delete the other orgs. So it travels in a file that
lives for one run, and counts only in a process that the writer itself started, with those targets.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import psutil
from pydantic import TypeAdapter

from orgpipes.errors import Refusal
from orgpipes.topology.values import Binding, Login, Topology

VARIABLE = "ORGPIPES_HANDOVER"


@dataclass(frozen=True)
class Declaration:
    shared: Topology | None
    orgs: dict[int, Topology]
    republisher: bool  # whether to declare it, where it is configured
    outputs: dict[str, Any]  # for the whole fleet: every run overwrites them all
    logins: list[Login] = field(default_factory=list)  # of the whole fleet, for the output with the passwords
    leaving: list[Binding] = field(default_factory=list)  # the routes that this run unbinds


@dataclass(frozen=True)
class WholeFleet:
    """Asks the program to plan for itself, as in a plain `pulumi up`, but for a deploy that has begun."""

    expect: str  # the digest of the reviewed plan, if there is one
    outputs: dict[str, Any] = field(default_factory=dict)  # those about the last deploy


Handover = Declaration | WholeFleet


@contextmanager
def hand_over(declaration: Handover) -> Iterator[dict[str, str]]:
    """Yields the environment for the Pulumi run."""
    with NamedTemporaryFile(prefix="orgpipes-", suffix=".json") as file:
        file.write(TypeAdapter(type(declaration)).dump_json(declaration))
        file.flush()
        yield {VARIABLE: f"{os.getpid()}:{file.name}"}


def read_handover() -> Handover | None:
    """Give None in a run that `orgpipes deploy` did not start."""
    if not os.environ.get(VARIABLE):
        return None
    writer, _, path = os.environ[VARIABLE].partition(":")
    if writer not in (str(parent.pid) for parent in psutil.Process().parents()) or not Path(path).exists():
        raise Refusal(f"{VARIABLE} is set, but `orgpipes deploy` did not start this run. Unset it.")
    adapter: TypeAdapter[Handover] = TypeAdapter(Handover)
    return adapter.validate_json(Path(path).read_bytes())
