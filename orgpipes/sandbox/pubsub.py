"""Google's Pub/Sub emulator on loopback, if the Cloud SDK has it."""

import shutil
import socket
import subprocess
from pathlib import Path

from orgpipes.sandbox.processes import Processes, free_port

PROJECT = "orgpipes-sandbox"
HOW_TO_INSTALL = (
    "The Pub/Sub emulator needs Java and the Google Cloud SDK: "
    "install both, then run `gcloud components install pubsub-emulator`."
)


def find() -> Path | None:
    """The emulator's jar, if Java can run it. It is started directly, as gcloud would go online."""
    gcloud, java = shutil.which("gcloud"), shutil.which("java")
    if not java or subprocess.run([java, "-version"], capture_output=True).returncode:
        return None
    sdks = [Path(gcloud).resolve().parent.parent] if gcloud else []
    sdks += [Path("/usr/lib/google-cloud-sdk"), Path.home() / "google-cloud-sdk"]
    return next(
        (jar for sdk in sdks for jar in sdk.glob("platform/pubsub-emulator/lib/*emulator*.jar")), None
    )


def start(processes: Processes, jar: Path) -> str:
    """Returns `host:port`, for PUBSUB_EMULATOR_HOST."""
    port = free_port()
    java = ["java", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-Djava.net.preferIPv4Stack=true"]
    processes.spawn("pubsub", [*java, "-jar", jar, "--host=127.0.0.1", f"--port={port}"])
    processes.wait_for("pubsub", lambda: socket.create_connection(("127.0.0.1", port)).close(), OSError)
    return f"127.0.0.1:{port}"
