"""The engine that started this program. Pulumi tells a program neither its state nor its targets."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import psutil

_UPDATES = ("up", "update", "watch", "preview", "pre")
# The flags of those commands that leave the run whole. Any other, such as --target or --plan, may narrow it.
_WITH_VALUE = """
    -c -C -m -p -s -v --client --color --config --config-file --cwd --event-log --exec-agent --exec-kind
    --import-file --memprofilerate --message --otel-traces --output --parallel --path --policy-pack
    --policy-pack-config --profiling --replace --save-plan --secrets-provider --stack --tracing
    --tracing-header --verbose
""".split()  # noqa: SIM905
_WITHOUT_VALUE = """
    -d -e -f -j -Q -r -y --attach-debugger --config-path --continue-on-error --copilot --debug --diff
    --disable-integrity-checking --emoji --expect-no-changes --fully-qualify-stack-names --ignore-protect
    --json --logflow --logtostderr --neo --neo-task-on-failure --non-interactive --refresh --run-program
    --show-config --show-full-output --show-policy-remediations --show-reads --show-replacement-steps
    --show-sames --show-secrets --skip-config-validation --skip-plugin-pre-install --skip-preview --strict
    --suppress-outputs --suppress-permalink --suppress-progress --urns --yes
""".split()  # noqa: SIM905
_NARROWING_VARIABLES = ("PULUMI_OPTION_TARGET", "PULUMI_OPTION_EXCLUDE", "PULUMI_OPTION_PLAN")


@dataclass(frozen=True)
class EngineProcess:
    program: str = "pulumi"
    arguments: tuple[str, ...] | None = None  # None where the process was not found

    @property
    def is_partial(self) -> bool:
        """Tell whether the user may have asked for less than an update of the whole stack."""
        if self.arguments is None or any(name.startswith(_NARROWING_VARIABLES) for name in os.environ):
            return True
        return _command_if_whole(self.arguments) not in _UPDATES


def _command_if_whole(arguments: Iterable[str]) -> str | None:
    """Read the arguments as Pulumi does, and give the command. Gives None after a flag that is not listed."""
    words, rest = [], iter(arguments)
    for argument in rest:
        if not argument.startswith("-"):
            words.append(argument)
            continue
        for flag, has_value_attached in _flags(argument):
            if flag not in (*_WITH_VALUE, *_WITHOUT_VALUE):
                return None
            if flag in _WITH_VALUE:
                if not has_value_attached:
                    next(rest, None)
                break
    return words[0] if words else None


def _flags(argument: str) -> list[tuple[str, bool]]:
    """Split one argument into its flags, each with whether anything follows it there. -ys is two flags."""
    name, equals, _ = argument.partition("=")
    if name.startswith("--"):
        return [(name, bool(equals))]
    return [(f"-{letter}", place < len(argument)) for place, letter in enumerate(name[1:], 2)]


def find_engine() -> EngineProcess:
    """Find the parent of the language host, whatever its name. Failing that, name the `pulumi` on PATH."""
    try:
        for ancestor in psutil.Process().parents():
            command = ancestor.cmdline()
            if command and Path(command[0]).name.startswith("pulumi-language-"):
                engine = psutil.Process(ancestor.ppid())
                return EngineProcess(engine.exe(), tuple(engine.cmdline()[1:]))
    except psutil.Error:
        pass
    return EngineProcess()
