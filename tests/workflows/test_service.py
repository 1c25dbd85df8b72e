"""The watcher's Dockerfile and compose service. No test has a Docker engine."""

import json
import re
import subprocess
import sys

import pytest

from orgpipes.sandbox.programs import install
from orgpipes.templates import scaffold


@pytest.fixture
def written(tmp_path):
    scaffold.write(tmp_path, "orgpipes @ git+https://example.org/orgpipes@abc")
    return tmp_path


def instructions(folder, name):
    """Give the arguments of each such instruction in the Dockerfile."""
    text = (folder / "Dockerfile").read_text().replace("\\\n", "")
    return re.findall(rf"^{name} (.*)", text, re.MULTILINE)


def test_the_image_gets_the_pins_and_the_real_stacks_config_and_no_other_file(written):
    for name in ("Pulumi.prod.yaml", "Pulumi.dev.yaml", "prod.env", "org-7.jsonl"):
        (written / name).touch()

    def matching(patterns):
        return {path.name for pattern in patterns for path in written.glob(pattern)}

    copies = [line.split()[:-1] for line in instructions(written, "COPY") if "--from" not in line]
    copied = matching(source for sources in copies for source in sources)
    ignored = matching((written / ".dockerignore").read_text().splitlines())
    assert copied - ignored == {"requirements.txt", "constraints.txt", "Pulumi.yaml", "Pulumi.prod.yaml"}
    assert ignored == {"Pulumi.dev.yaml", "prod.env", "org-7.jsonl"}


@pytest.mark.slow
def test_compose_runs_the_watcher_with_its_stacks_variables_and_no_privileges(written):
    compose = written / "compose.yaml"
    compose.write_text(compose.read_text().replace("/etc/orgpipes/", f"{written}/"))
    (written / "prod.env").write_text("RABBITMQ_PASSWORD='a #b'\n")
    (program, *_) = install("docker-compose").glob("**/docker-compose")
    done = subprocess.run(
        [program, "config", "--format", "json"], cwd=written, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")

    service = json.loads(done.stdout)["services"]["watch"]
    command = json.loads(instructions(written, "ENTRYPOINT")[0]) + service["command"]
    assert " ".join(command) == "orgpipes watch --apply --metrics 0.0.0.0:9464 --stack prod"
    assert service["environment"] == {"RABBITMQ_PASSWORD": "a #b"}
    assert [(port["host_ip"], port["target"]) for port in service["ports"]] == [("127.0.0.1", 9464)]
    assert instructions(written, "USER") == ["65532:65532"] and "user" not in service
    assert (service["read_only"], service["cap_drop"]) == (True, ["ALL"])


def test_the_image_drops_the_sandboxs_installer_and_the_watcher_loads_without_it(written):
    assert instructions(written, "RUN")[-1].endswith("pip uninstall --yes py-rattler")
    code = (
        "import importlib, pkgutil, sys; sys.modules['rattler'] = None\n"
        "import orgpipes.cli.app, orgpipes.watch as watch\n"
        "for module in pkgutil.iter_modules(watch.__path__, 'orgpipes.watch.'):\n"
        "    importlib.import_module(module.name)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
