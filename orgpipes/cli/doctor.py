"""`orgpipes doctor`: what stands between this shell and a first deploy."""

from pathlib import Path
from typing import Annotated

import typer

from orgpipes.cli.options import Stack
from orgpipes.errors import Refusal


def doctor(
    read_only: Annotated[
        bool, typer.Option("--read-only", help="Ask only for the rights that a preview or verify needs.")
    ] = False,
    stack: Stack = None,
) -> None:
    """Try everything that a deploy needs, and give each fix. Changes nothing. Exits with 1 on a fault."""
    from orgpipes.doctor.doctor import diagnose
    from orgpipes.engine.command import Engine

    if not Path("Pulumi.yaml").exists():
        raise Refusal("There is no Pulumi.yaml here. Go to the project's folder, or run: orgpipes init DIR")
    failed = False
    for diagnosis in diagnose(Engine(stack), read_only=read_only):
        print(diagnosis.in_colour(), flush=True)
        failed |= diagnosis.status == "FAIL"
    raise typer.Exit(1 if failed else 0)
