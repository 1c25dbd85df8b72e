"""The `republisher` command. A flag overrides the variable of the same name for one run."""

import os
import sys
from collections.abc import Callable
from inspect import Parameter, Signature
from pathlib import Path
from typing import Annotated, Any

import typer

from republisher_job import __version__
from republisher_job.contract.message import original
from republisher_job.errors import CannotRunError
from republisher_job.log import log, printable
from republisher_job.settings import JobSettings, split_pair, variable

app = typer.Typer(
    help="Replay personalisation results as one request a contact. With no command, `run`.",
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,  # they can show message bodies
    rich_markup_mode=None,
)

FILES_HELP = "A FILE is a file, a folder, a gs:// object or prefix, or - for standard input."
ALL, RUN = ("run", "inspect", "submit"), ("run",)
SENDING, RENDERING = ("run", "submit"), ("run", "inspect")
# Each flag's name, the commands that take it, its type, its value in the help, and its help.
FLAGS: tuple[tuple[str, tuple[str, ...], Any, str | None, str], ...] = (
    ("project", SENDING, str, "ID", "The Google Cloud project."),
    ("subscription", RUN, str, "NAME", "Drain this subscription instead."),
    ("input_topic", ("submit",), str, "NAME", "The republisher's own topic."),
    ("topic_name", RENDERING, str, "NAME", "The output topic, or a {mode}.{group} template."),
    ("dry_run", SENDING, bool, None, "Report, and send nothing."),
    ("show_outputs", RUN, bool, None, "In a dry run, log one input's output bodies."),
    ("attribute", ALL, list[str], "NAME=VALUE", "Add to inputs that lack it. Repeatable."),
    ("where", RUN, list[str], "NAME=VALUE", "Only inputs with this attribute. Repeatable."),
    ("only", RUN, list[str], "ID", "Only this input, or `repeats`. Repeatable."),
    ("published_after", RUN, str, "TIME", "Only inputs from this time on."),
    ("published_before", RUN, str, "TIME", "Only inputs before this time."),
    ("max_inputs", RUN, int, "N", "Stop after this many matching inputs."),
    ("contacts_per_second", RUN, float, "N", "Limit the whole execution's rate."),
    ("idle_seconds", RUN, float, "N", "End after this long with nothing new."),
    ("ledger", RUN, str, "FOLDER|gs://...|off", "Remember sent contacts here."),
    ("repeats", ALL, str, "CHOICE", "For a request that was sent before: keep, send, send-new or discard."),
    ("resend", RUN, bool, None, "Send contacts even if the ledger has them."),
    ("request_field", ALL, str, "KEY", "The key that holds the original request."),
    ("contacts_field", ALL, str, "KEY", "The request's key that lists the contacts."),
    ("contact_id_field", ALL, str, "KEY", "The key of a contact's id, or a path such as contact.id."),
    ("failures_field", ALL, str, "KEY", "The key under data that lists failed contacts."),
    ("output_template", RENDERING, str, "JSON", "Reshape each output."),
    ("strict", ALL, bool, None, "Treat an input that would be held as malformed."),
    ("send_anyway", ALL, bool, None, "Send inputs whose failures or attributes are in doubt."),
    ("accept_lowercase_keys", ALL, bool, None, "Accept a log sink's rows, whose keys are lower-case."),
    ("ignore_mode", RUN, bool, None, "Send mode=bulk to a tx topic, and the reverse."),
    ("ignore_ordering", RUN, bool, None, "The subscription has no message ordering."),
)
_FILE = typer.Argument(metavar="FILE", hidden=True)  # its own line of help would show its Python type


def _command_with_flags(function: Callable[..., None]) -> Callable[..., None]:
    """Register a command. Typer reads the signature, so its rows of FLAGS take the place of `**flags`."""
    *parameters, _ = Signature.from_callable(function).parameters.values()
    for name, commands, kind, metavar, text in FLAGS:
        if function.__name__ in commands:
            option = typer.Option(None, help=text, metavar=metavar, show_default=False)
            parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=option, annotation=kind))
    function.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return app.command(epilog=FILES_HELP)(function)


@app.callback(invoke_without_command=True)
def _options(version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False) -> None:
    if version:
        print(f"republisher {__version__}")
        raise typer.Exit


@_command_with_flags
def run(files: Annotated[list[str] | None, _FILE] = None, **flags: Any) -> None:
    """Replay the files, or else drain the subscription, then exit."""
    from republisher_job.run.task import run

    sys.setswitchinterval(0.001)  # or each confirmation waits 5 ms for the thread that reads inputs
    try:
        if files and flags["subscription"]:
            raise CannotRunError("Give files or --subscription, not both.")
        if flags["attribute"] and not files:
            raise CannotRunError("--attribute is for files. To choose among inputs, use --where.")
        settings = _settings(flags, connects=True)
        command = _whole_command(files or [], flags, settings)
        raise typer.Exit(run(settings, files or [], _supplied(flags["attribute"]), command))
    except CannotRunError as refusal:
        log("ERROR", "error", str(refusal))
        raise typer.Exit(2) from None


@_command_with_flags
def inspect(files: Annotated[list[str], _FILE], **flags: Any) -> None:
    """Print what the job would send for these files. Sends nothing."""
    from republisher_job.replay import inspect

    raise typer.Exit(inspect(files, _supplied(flags["attribute"]), _settings(flags, connects=False)))


@_command_with_flags
def submit(
    files: Annotated[list[str], _FILE],
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Send the good records even so.")] = False,
    **flags: Any,
) -> None:
    """Publish the messages in these files to the republisher's topic, if all are good."""
    from republisher_job.replay import submit

    raise typer.Exit(submit(files, _supplied(flags["attribute"]), _settings(flags, connects=True), skip_bad))


def _settings(flags: dict[str, Any], connects: bool) -> JobSettings:
    settings = JobSettings.from_env(os.environ, **{key: flags[key] for key in flags if key != "attribute"})
    if connects and not settings.project:
        raise CannotRunError("No project. Set GOOGLE_CLOUD_PROJECT or pass --project.")
    return settings


def _whole_command(files: list[str], flags: dict[str, Any], settings: JobSettings) -> list[str]:
    """Write this run as a whole command, less the flags that would keep it from settling repeats."""
    assignments, words = [], [f"--attribute={pair}" for pair in flags["attribute"] or ()]
    variables, defaults = settings.to_env(), JobSettings()
    left_out = {"only", "repeats", "subscription"} if files else {"only", "repeats"}
    for name, value in settings:
        flag, text = name.replace("_", "-"), variables.get(variable(name), "")
        if name not in settings.model_fields_set or name in left_out:
            continue
        if name not in flags:
            assignments += [f"{variable(name)}={text}"] if value != getattr(defaults, name) else []
        elif isinstance(value, bool):
            words.append(f"--{flag}" if value and name != "resend" else f"--no-{flag}")
        else:
            words.append(f"--{flag}={text}")
    prefix = ["env", *assignments] if assignments else []
    return [*prefix, "republisher", "run", *files, *words]


def _supplied(pairs: list[str] | None) -> dict[str, str]:
    try:
        attributes = dict(map(split_pair, pairs or ()))
    except ValueError as error:
        raise CannotRunError(f"For --attribute, {error}.") from None
    if reserved := attributes.keys() - original(attributes).keys():
        raise CannotRunError(f"The attribute name {min(reserved)} is reserved. Choose another.")
    return attributes


def _implies_run(first: str) -> bool:
    """Say whether the first argument is one of `run`'s. A mistyped command is not taken for a file."""
    if first in (*ALL, "-h", "--help", "--version") or first.endswith("-completion"):
        return False
    return not first.isalpha() or Path(first).exists()


def main() -> None:
    arguments = sys.argv[1:]
    # Console overrides replace the Job's arguments, `run` included.
    if not arguments or _implies_run(arguments[0]):
        arguments.insert(0, "run")
    try:
        app(arguments, prog_name="republisher")
    except CannotRunError as refusal:
        print(printable(str(refusal)), file=sys.stderr)
        sys.exit(2)
