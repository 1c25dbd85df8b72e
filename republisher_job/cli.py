"""The `republisher` command. A flag overrides the variable of the same name for one run."""

import os
import sys
from pathlib import Path
from typing import Annotated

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


def _option(text: str, metavar: str | None = None) -> typer.models.OptionInfo:
    return typer.Option(help=text, metavar=metavar, show_default=False)  # type: ignore[no-any-return]


FILES_HELP = "A FILE is a file, a folder, a gs:// object or prefix, or - for standard input."
_FILE = typer.Argument(metavar="FILE", hidden=True)  # its own line of help would show its Python type
Files = Annotated[list[str], _FILE]
Supplied = Annotated[list[str] | None, _option("Add to inputs that lack it. Repeatable.", "NAME=VALUE")]
Project = Annotated[str | None, _option("The Google Cloud project.", "ID")]
RequestField = Annotated[str | None, _option("The key that holds the original request.", "KEY")]
ContactsField = Annotated[str | None, _option("The request's key that lists the contacts.", "KEY")]
IdField = Annotated[str | None, _option("The key of a contact's id, or a path such as contact.id.", "KEY")]
FailuresField = Annotated[str | None, _option("The key under data that lists failed contacts.", "KEY")]
LowercaseKeys = Annotated[bool | None, _option("Accept a log sink's rows, whose keys are lower-case.")]
Strict = Annotated[bool | None, _option("Treat an input that would be held as malformed.")]
SendAnyway = Annotated[bool | None, _option("Send inputs whose failures or attributes are in doubt.")]
Template = Annotated[str | None, _option("Reshape each output.", "JSON")]
OutputTopic = Annotated[str | None, _option("The output topic, or a {mode}.{group} template.", "NAME")]
Repeats = Annotated[
    str | None, _option("For a request that was sent before: keep, send, send-new or discard.", "CHOICE")
]
DryRun = Annotated[bool | None, _option("Report, and send nothing.")]


def _print_version(asked: bool) -> None:
    if asked:
        print(f"republisher {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", help="Print the version.", callback=_print_version, is_eager=True)
    ] = False,
) -> None:
    pass


@app.command(epilog=FILES_HELP)
def run(
    context: typer.Context,
    project: Project = None,
    subscription: Annotated[str | None, _option("Drain this subscription instead.", "NAME")] = None,
    where: Annotated[
        list[str] | None, _option("Only inputs with this attribute. Repeatable.", "NAME=VALUE")
    ] = None,
    only: Annotated[list[str] | None, _option("Only this input, or `repeats`. Repeatable.", "ID")] = None,
    published_after: Annotated[str | None, _option("Only inputs from this time on.", "TIME")] = None,
    published_before: Annotated[str | None, _option("Only inputs before this time.", "TIME")] = None,
    max_inputs: Annotated[int | None, _option("Stop after this many matching inputs.", "N")] = None,
    contacts_per_second: Annotated[float | None, _option("Limit the whole execution's rate.", "N")] = None,
    idle_seconds: Annotated[float | None, _option("End after this long with nothing new.", "N")] = None,
    dry_run: DryRun = None,
    topic_name: OutputTopic = None,
    contact_id_field: IdField = None,
    failures_field: FailuresField = None,
    strict: Strict = None,
    output_template: Template = None,
    files: Annotated[list[str] | None, _FILE] = None,
    attribute: Supplied = None,
    ledger: Annotated[str | None, _option("Remember sent contacts here.", "FOLDER|gs://...|off")] = None,
    repeats: Repeats = None,
    resend: Annotated[bool | None, _option("Send contacts even if the ledger has them.")] = None,
    show_outputs: Annotated[bool | None, _option("In a dry run, log one input's output bodies.")] = None,
    ignore_mode: Annotated[bool | None, _option("Send mode=bulk to a tx topic, and the reverse.")] = None,
    ignore_ordering: Annotated[bool | None, _option("The subscription has no message ordering.")] = None,
    request_field: RequestField = None,
    contacts_field: ContactsField = None,
    send_anyway: SendAnyway = None,
    accept_lowercase_keys: LowercaseKeys = None,
) -> None:
    """Replay the files, or else drain the subscription, then exit."""
    from republisher_job.run.task import run

    sys.setswitchinterval(0.001)  # or each confirmation waits 5 ms for the thread that reads inputs
    try:
        if files and subscription:
            raise CannotRunError("Give files or --subscription, not both.")
        if attribute and not files:
            raise CannotRunError("--attribute is for files. To choose among inputs, use --where.")
        settings = _settings(context, connects=True)
        raise typer.Exit(run(settings, files or (), _supplied(attribute), _command(context, settings)))
    except CannotRunError as refusal:
        log("ERROR", "error", str(refusal))
        raise typer.Exit(2) from None


@app.command(epilog=FILES_HELP)
def inspect(
    context: typer.Context,
    files: Files,
    attribute: Supplied = None,
    repeats: Repeats = None,
    topic_name: OutputTopic = None,
    contact_id_field: IdField = None,
    failures_field: FailuresField = None,
    strict: Strict = None,
    output_template: Template = None,
    request_field: RequestField = None,
    contacts_field: ContactsField = None,
    send_anyway: SendAnyway = None,
    accept_lowercase_keys: LowercaseKeys = None,
) -> None:
    """Print what the job would send for these files. Sends nothing."""
    from republisher_job.replay import inspect

    raise typer.Exit(inspect(files, _supplied(attribute), _settings(context, connects=False)))


@app.command(epilog=FILES_HELP)
def submit(
    context: typer.Context,
    files: Files,
    attribute: Supplied = None,
    repeats: Repeats = None,
    skip_bad: Annotated[bool, typer.Option("--skip-bad", help="Send the good records even so.")] = False,
    project: Project = None,
    input_topic: Annotated[str | None, _option("The republisher's own topic.", "NAME")] = None,
    dry_run: DryRun = None,
    contact_id_field: IdField = None,
    failures_field: FailuresField = None,
    strict: Strict = None,
    request_field: RequestField = None,
    contacts_field: ContactsField = None,
    send_anyway: SendAnyway = None,
    accept_lowercase_keys: LowercaseKeys = None,
) -> None:
    """Publish the messages in these files to the republisher's topic, if all are good."""
    from republisher_job.replay import submit

    raise typer.Exit(submit(files, _supplied(attribute), _settings(context, connects=True), skip_bad))


def _settings(context: typer.Context, connects: bool) -> JobSettings:
    flags = {
        name: flag for name, flag in context.params.items() if name in JobSettings.model_fields and flag != ()
    }
    settings = JobSettings.from_env(os.environ, **flags)
    if connects and not settings.project:
        raise CannotRunError("No project. Set GOOGLE_CLOUD_PROJECT or pass --project.")
    return settings


def _command(context: typer.Context, settings: JobSettings) -> list[str]:
    """Write this run as a whole command, less the flags that would keep it from settling repeats."""
    assignments, flags = [], [f"--attribute={pair}" for pair in context.params["attribute"] or ()]
    variables, defaults = settings.to_env(), JobSettings()
    for name, value in settings:
        flag, text = name.replace("_", "-"), variables.get(variable(name), "")
        if name not in settings.model_fields_set or name in ("only", "repeats"):
            continue
        if name not in context.params:
            assignments += [f"{variable(name)}={text}"] if value != getattr(defaults, name) else []
        elif isinstance(value, bool):
            flags.append(f"--{flag}" if value and name != "resend" else f"--no-{flag}")
        else:
            flags.append(f"--{flag}={text}")
    prefix = ["env", *assignments] if assignments else []
    return [*prefix, "republisher", "run", *(context.params["files"] or ()), *flags]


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
    if first in ("run", "inspect", "submit", "-h", "--help", "--version") or first.endswith("-completion"):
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
