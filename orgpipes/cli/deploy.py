"""The commands that change the topology: `deploy` and `watch`."""

import re
import shutil
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Annotated, Literal

import typer

from orgpipes import process
from orgpipes.cli.options import Stack
from orgpipes.errors import Refusal
from orgpipes.terminal import say


def deploy(
    preview: Annotated[bool, typer.Option("--preview", help="Print the plan and change nothing.")] = False,
    format: Annotated[Literal["text", "markdown"], typer.Option()] = "text",
    expect: Annotated[
        str, typer.Option(metavar="DIGEST", help="Refuse unless this is the plan's digest.")
    ] = "",
    stack: Stack = None,
    unreviewed: Annotated[
        bool, typer.Option("--unreviewed", help="Refuse to do more than follow the database.")
    ] = False,
    wait: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="How long to wait for another run's lock.")
    ] = 60,
) -> None:
    """Put new routes on the broker at once, then run Pulumi for just the orgs that differ."""
    started = time.monotonic()
    from orgpipes.stack.command import Engine

    process.collect_garbage_rarely()
    engine = Engine(stack)
    with ThreadPoolExecutor() as pool:
        # Both wait for Pulumi, so they start before the heavy imports.
        export, config = pool.submit(engine.export), pool.submit(engine.config)
        from orgpipes.deploy import run
        from orgpipes.stack.state import parse

        state = pool.submit(lambda: parse(export.result()))  # while the broker answers
        options = run.DeployOptions(preview, format == "markdown", unreviewed, wait, started)
        try:
            reviewed = replace(config.result(), expect=expect.strip() or config.result().expect)
            run.deploy(reviewed, engine, state.result, options)
        except run.DeployFailedError as failure:
            say(f"error: {failure}")
            raise typer.Exit(1) from None


Command = Annotated[
    list[str] | None,
    typer.Argument(metavar="[-- COMMAND]", help="Run after each change, as given, with no shell."),
]
Interval = Annotated[
    float, typer.Option(min=0.1, max=3600, metavar="SECONDS", help="The time between polls of the database.")
]
AtStart = Annotated[bool, typer.Option("--at-start", help="Also run COMMAND once now, for missed changes.")]
Apply = Annotated[bool, typer.Option("--apply", help="Add what is missing at once, and enforce retryLimit.")]
BrokerInterval = Annotated[
    float | None,
    typer.Option(
        min=0.1,
        max=3600,
        metavar="SECONDS",
        help="A fixed time between looks at the broker. Default: as often as their cost allows.",
    ),
]
Metrics = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Serve /metrics and /healthz.")]


def watch(
    command: Command = None,
    interval: Interval = 1,
    at_start: AtStart = False,
    stack: Stack = None,
    apply: Apply = False,
    broker_interval: BrokerInterval = None,
    metrics: Metrics = None,
) -> None:
    """Follow the database: add new routes at once, serve metrics, or run COMMAND after each change."""
    if not (command or apply or metrics):
        raise Refusal("Say what to do: --apply, --metrics HOST:PORT or -- COMMAND. They can be combined.")
    if at_start and not command:
        raise Refusal("--at-start runs COMMAND, and none is given. --apply always starts with a full look.")
    if command and not shutil.which(command[0]):
        raise Refusal(
            "The command is not a program on PATH. Give it word by word: orgpipes watch -- orgpipes deploy"
        )
    address = None if metrics is None else _host_and_port(metrics)

    # Before the slow imports: as a container's process 1, a program without a handler ignores SIGTERM.
    signal.signal(signal.SIGTERM, _exit_once_work_in_hand_is_done)

    from orgpipes.watch.service import Service, WatchOptions
    from orgpipes.watch.task import in_one_format, log

    options = WatchOptions(command or (), interval, at_start, apply, broker_interval, address)
    with in_one_format():
        try:
            Service(stack, options).run()
        except Refusal as refusal:
            log(f"error: {refusal}", "error")
            raise typer.Exit(2) from None


def _exit_once_work_in_hand_is_done(*_: object) -> None:
    """Interrupt the main thread, which only waits. It then lets the writes and moves in hand finish."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    sys.exit(0)


def _host_and_port(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[(?P<ipv6>[^]]+)\]|(?P<host>[^:/\s]+)):(?P<port>[0-9]{1,5})", text)
    if not match or not 0 < int(match["port"]) < 65536:
        raise Refusal("--metrics takes HOST:PORT, such as 127.0.0.1:9464, or 0.0.0.0:9464 for every address.")
    return match["ipv6"] or match["host"], int(match["port"])
