"""Names the commands, and turns a refusal into a message and exit code 2."""

import sys
from typing import Annotated

import typer

from orgpipes import process
from orgpipes.cli import deploy, prune, reports, retries, sandbox, watch
from orgpipes.cli.help import use_plain_help
from orgpipes.errors import Refusal

app = typer.Typer(
    help="Proca's RabbitMQ topology, from the org flags in its database.",
    epilog="Exit codes: 0 fine, 1 findings or a failed run, 2 could not run.",
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # rich's help names each option's Python type, and is slow to import
)
for command in (
    reports.status,
    reports.show,
    reports.verify,
    deploy.deploy,
    watch.watch,
    prune.prune,
    prune.leftovers,
    reports.doctor,
    sandbox.init,
    sandbox.demo,
):
    app.command()(command)
app.add_typer(retries.app, name="retries")
app.add_typer(sandbox.app, name="sandbox")
use_plain_help(app)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"orgpipes {version('orgpipes')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", is_eager=True, callback=_print_version)
    ] = False,
) -> None:
    pass


def main() -> None:
    process.skip_the_command_line_of_httpx()
    try:
        app()
    except Refusal as refusal:
        print(f"error: {refusal}", file=sys.stderr)
        sys.exit(2)
