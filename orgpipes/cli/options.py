"""Options that several commands share."""

from typing import Annotated

import typer

Stack = Annotated[str | None, typer.Option("--stack", "-s", help="The stack. Default: the selected one.")]
