"""Help in an operator's words. Typer's own shows each argument's Python type, and cuts summaries short."""

from typing import Any

import typer
from typer.core import TyperArgument, TyperCommand


class PlainHelpCommand(TyperCommand):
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


def use_plain_help(app: typer.Typer) -> None:
    """Apply it to every command of an app, and of its groups."""
    for command in app.registered_commands:
        command.cls = PlainHelpCommand
    for group in app.registered_groups:
        if group.typer_instance:
            use_plain_help(group.typer_instance)
