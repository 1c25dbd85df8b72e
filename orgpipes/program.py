"""What a project's `__main__.py` calls. It works where the project has its own folder named `stacks`."""

import pulumi

from orgpipes import process
from orgpipes.errors import Refusal
from orgpipes.stack.user_program import share_folder_name


def run() -> None:
    process.collect_garbage_rarely()  # already for the imports
    try:
        share_folder_name("stacks")
    except Refusal as refusal:
        raise pulumi.RunError(str(refusal)) from None
    from stacks.program import run as run_program

    run_program()
