"""Pulumi's side: the engine, its plugins, the pinned versions, the state and the stack's secrets."""

import json
import os
import re
import shutil
import tempfile
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from orgpipes.doctor.diagnosis import Diagnosis
from orgpipes.engine import state
from orgpipes.engine.command import Engine
from orgpipes.errors import Refusal
from orgpipes.settings.stack import Settings
from orgpipes.templates.scaffold import CONSTRAINTS_FILE, ENGINE_FILE

OLDEST_ENGINE = (3, 125)
BACKEND_FIX = (
    "Name the backend in PULUMI_BACKEND_URL or with `pulumi login`, and check that your login may read it.\n"
    "Choose the stack with --stack. Create a new one with `pulumi stack init NAME`."
)
SECRETS_FIX = (
    "For a passphrase, set PULUMI_CONFIG_PASSPHRASE. For Cloud KMS, enable cloudkms.googleapis.com "
    "and grant roles/cloudkms.cryptoKeyDecrypter on the key."
)


def check_engine(engine: Engine) -> Diagnosis:
    try:
        found = replace(engine, stack=None).ask("version").strip().removeprefix("v")
    except Refusal as refusal:
        return Diagnosis("FAIL", "engine", str(refusal))
    pin = Path(ENGINE_FILE)
    pinned = pin.read_text("utf-8-sig", "replace").strip().removeprefix("v") if pin.is_file() else found
    if tuple(map(int, re.findall(r"\d+", found)[:2])) < OLDEST_ENGINE:
        oldest = ".".join(map(str, OLDEST_ENGINE))
        return Diagnosis("FAIL", "engine", f"Pulumi {found} is too old. Install {oldest} or later.")
    if found != pinned:
        return Diagnosis(
            "note", "engine", f"Pulumi {found}; the workflows install {pinned}, from {ENGINE_FILE}."
        )
    return Diagnosis("ok", "engine", f"Pulumi {found}")


def check_pins() -> Diagnosis:
    """Compare the providers with their pins. After a deploy with other ones, scheduled runs refuse."""
    constraints = Path(CONSTRAINTS_FILE)
    if not constraints.is_file():
        return Diagnosis(
            "note", "pins", f"There is no {CONSTRAINTS_FILE}. To pin versions, run: orgpipes init ."
        )
    lines = constraints.read_text("utf-8-sig", "replace")
    for provider, pinned in re.findall(r"^pulumi[-_](rabbitmq|gcp)==([\w.]+)", lines, re.MULTILINE):
        installed = version(f"pulumi-{provider}")
        if installed != pinned:
            fact = f"pulumi-{provider} is {installed}, and {CONSTRAINTS_FILE} pins {pinned}."
            fix = f"Run: pip install -r requirements.txt -c {CONSTRAINTS_FILE}"
            return Diagnosis("FAIL", "pins", f"{fact} {fix}")
    return Diagnosis("ok", "pins", f"No provider differs from {CONSTRAINTS_FILE}.")


def check_plugins(engine: Engine, settings: Settings) -> Diagnosis:
    providers = {"rabbitmq": settings.topology, "gcp": settings.republisher is not None}
    needed = {name: version(f"pulumi-{name}") for name, is_used in providers.items() if is_used}
    try:
        listed = json.loads(replace(engine, stack=None).ask("plugin", "ls", "--json"))
    except Refusal as refusal:
        return Diagnosis("FAIL", "plugins", str(refusal))
    installed = {(plugin["name"], plugin["version"]) for plugin in listed}
    commands = [
        f"pulumi plugin install resource {name} {wanted}"
        for name, wanted in needed.items()
        if (name, wanted) not in installed and not shutil.which(f"pulumi-resource-{name}")
    ]
    if not commands:
        return Diagnosis("ok", "plugins", ", ".join(f"{name} {wanted}" for name, wanted in needed.items()))
    if os.environ.get("PULUMI_DISABLE_AUTOMATIC_PLUGIN_ACQUISITION", "").lower() in ("true", "1"):
        return Diagnosis("FAIL", "plugins", "\n".join(["Missing, and downloads are off. Run:", *commands]))
    return Diagnosis(
        "note", "plugins", "\n".join(["The first deploy downloads them. To try now:", *commands])
    )


def check_state(engine: Engine) -> Diagnosis:
    try:
        export = engine.export()
    except Refusal as refusal:
        return Diagnosis("FAIL", "state", f"{refusal}\n{BACKEND_FIX}")
    try:
        state.parse(export)
    except Refusal as refusal:
        return Diagnosis("FAIL", "state", str(refusal))
    return Diagnosis("ok", "state", f"The stack {engine.name()} can be read.")


def check_secrets(engine: Engine) -> Diagnosis:
    """Encrypt a value in a copy of the config, since a deploy needs the key even with no secret set."""
    try:
        with tempfile.TemporaryDirectory() as folder:
            original, copy = Path(f"Pulumi.{engine.name()}.yaml"), Path(folder, "config.yaml")
            copy.write_bytes(original.read_bytes() if original.is_file() else b"{}")
            engine.ask("config", "set", "--secret", "--config-file", str(copy), "doctor:trial", "trial")
    except Refusal as refusal:
        return Diagnosis("FAIL", "secrets", f"{refusal}\n{SECRETS_FIX}")
    return Diagnosis("ok", "secrets", "The stack's key opens.")
