"""Names the commands, lays out their help, and turns a refusal into a message and exit code 2."""

import sys
from typing import Annotated, Any

import typer
from typer.core import TyperArgument, TyperCommand

from orgpipes import process
from orgpipes.cli import deploy, messages, reports, sandbox
from orgpipes.errors import Refusal
from orgpipes.terminal import say


class PlainHelpCommand(TyperCommand):
    """Typer's own help shows each argument's Python type, and cuts summaries short."""

    def get_short_help_str(self, limit: int = 45) -> str:
        """Give the whole first sentence, for the list of commands."""
        return " ".join((self.help or "").split()).partition(". ")[0].removesuffix(".") + "."

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *self._arguments()]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        options = (param for param in self.get_params(ctx) if not isinstance(param, TyperArgument))
        records = [record for option in options if (record := option.get_help_record(ctx))]
        for title, rows in (("Arguments", list(self._arguments().items())), ("Options", records)):
            if rows:
                with formatter.section(title):
                    formatter.write_dl(rows)

    def _arguments(self) -> dict[str, str]:
        """Give each argument's help, by the name that the usage line has for it."""
        arguments = (param for param in self.params if isinstance(param, TyperArgument))
        return {each.metavar or str(each.name).upper(): each.help or "" for each in arguments}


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
    deploy.watch,
    messages.prune,
    messages.leftovers,
    reports.doctor,
    sandbox.init,
    sandbox.demo,
):
    app.command()(command)
app.add_typer(messages.app, name="retries")
app.add_typer(sandbox.app, name="sandbox")
for group in (app, messages.app, sandbox.app):
    for registered in group.registered_commands:
        registered.cls = PlainHelpCommand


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
        say(f"error: {refusal}")
        sys.exit(2)
