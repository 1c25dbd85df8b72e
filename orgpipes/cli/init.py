"""`orgpipes init`: a Pulumi project that runs the installed program."""

from pathlib import Path
from typing import Annotated

import typer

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
