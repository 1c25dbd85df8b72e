"""The commands for getting started: `init`, `sandbox` and `demo`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

app = typer.Typer(help="Run Postgres, RabbitMQ and Pub/Sub on this machine.", no_args_is_help=True)


@app.command()
def up(
    rabbitmq: Annotated[
        str | None,
        typer.Option(metavar="VERSION", help="The broker. Default: ORGPIPES_SANDBOX_RABBITMQ, else 4.2."),
    ] = None,
    pulumi: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="A folder with another engine. Default: ORGPIPES_SANDBOX_PULUMI."),
    ] = None,
    queue_type: Annotated[
        str | None,
        typer.Option(metavar="TYPE", help="classic or quorum. Default: ORGPIPES_SANDBOX_QUEUE_TYPE."),
    ] = None,
) -> None:
    """Start the servers with a few orgs, and select the stack `dev`."""
    from orgpipes.sandbox.processes import exit_on_signals
    from orgpipes.sandbox.workspace import Sandbox

    exit_on_signals()
    Sandbox(Path.cwd()).up(rabbitmq, pulumi, queue_type)
    typer.echo('Next: eval "$(orgpipes sandbox env)" && pulumi up', err=True)


@app.command()
def env() -> None:
    """Print the variables that point this shell at the sandbox, for `eval`."""
    from orgpipes.sandbox.workspace import Sandbox

    for name, value in Sandbox(Path.cwd()).env().items():
        print(f"export {name}={shlex.quote(value)}")


@app.command()
def down() -> None:
    """Stop the servers, and discard their data and the sandbox's stacks."""
    from orgpipes.sandbox.workspace import Sandbox

    typer.echo("The sandbox is down." if Sandbox(Path.cwd()).down() else "No sandbox is here.", err=True)


Folder = Annotated[Path, typer.Argument(metavar="DIR", help="Created if it is missing.")]
ExtraStacks = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="Also write workflows for this stack, such as staging. Repeatable."),
]


def init(folder: Folder, extra_stack: ExtraStacks = None) -> None:
    """Write a Pulumi project, its GitHub workflows and the watcher's Dockerfile. Existing files are kept."""
    from orgpipes.templates import scaffold

    requirement = scaffold.installed_requirement()
    for name, outcome in scaffold.write(folder, requirement, extra_stack or ()).items():
        typer.echo(f"{outcome:<9} {name}")
    if not requirement or "file://" in requirement:
        typer.echo(
            "note: this orgpipes came from a source that CI cannot reach. "
            "For the workflows and the Dockerfile, put its git URL in requirements.txt.",
            err=True,
        )
    typer.echo("Next, in that folder: orgpipes sandbox up", err=True)


def demo() -> None:
    """Deploy a few orgs to local servers, retry a message, flip a flag, replay, and clean up."""
    from orgpipes.sandbox import demo as tour
    from orgpipes.sandbox.processes import exit_on_signals

    exit_on_signals()
    tour.run()
