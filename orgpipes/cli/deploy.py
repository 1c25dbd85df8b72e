import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Annotated, Literal

import typer

from orgpipes import process
from orgpipes.cli.options import Stack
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
