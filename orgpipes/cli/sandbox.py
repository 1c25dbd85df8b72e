"""`orgpipes sandbox`: local servers for the project in the current folder."""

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
