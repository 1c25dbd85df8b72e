"""A project with code of its own beside orgpipes."""

import hashlib
import re

import pytest

from orgpipes.api import Org, OrgArgs, Refusal
from orgpipes.stack.command import EngineProcess
from orgpipes.stack.user_program import code_digest
from tests.support.site import ROOT
from tests.topology.support import SECRET, config, fleet, text

STOCK = (ROOT / "__main__.py").read_text()
OWN_QUEUE = """\
import pulumi, pulumi_rabbitmq
def declare():
    pulumi_rabbitmq.Queue("mine", name="mine", vhost=pulumi.Config().get("vhost"), settings={"durable": True})
    pulumi.export("mine", pulumi.Output.secret("hunter2"))
"""


def test_only_a_change_of_the_users_code_changes_its_digest(tmp_path):
    def digest_with(name, code):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(code.encode())
        return code_digest(tmp_path)

    assert digest_with("__main__.py", "from stacks.program import run\n\nrun()\n") is None
    assert digest_with("__main__.py", f"# ours\n{STOCK}") is None
    first = digest_with("__main__.py", f"{STOCK}import mine\n")
    assert digest_with("__main__.py", f"\ufeff{STOCK}import mine\n".replace("\n", "\r\n")) == first
    assert digest_with("venv/pyvenv.cfg", "") == digest_with("venv/a.py", "x = 1") == first
    assert digest_with("mine/queues.py", "x = 1") not in (first, None)


def test_the_codes_digest_does_not_depend_on_how_this_python_spells_it(tmp_path):
    (tmp_path / "__main__.py").write_text("""x = f"{d['k']}"\n""")  # 3.12 unparses this otherwise than 3.11
    assert (
        code_digest(tmp_path)
        == hashlib.sha256(ascii(("__main__.py", [b'''x = f"{d['k']}"'''])).encode()).hexdigest()
    )


@pytest.mark.parametrize("passwords", [{}, {"proca-org-1": ""}, "a string"])
def test_a_login_without_a_password_is_refused(passwords):
    topology = fleet([Org(id=1)], config(clientSecret=SECRET, orgs={"1": {"client": True}})).orgs[1]
    with pytest.raises(Refusal, match="The login proca-org-1 has no password"):
        OrgArgs(1, topology, "proca", None, passwords)
    args = OrgArgs(1, topology, "proca", None, {"proca-org-1": "given"}, "live/")
    assert (args.passwords, args.prefix, "given" in repr(args)) == ({"proca-org-1": "given"}, "live/", False)


def test_own_folders_and_resources_are_deployed_beside_ours(site):
    site.add_org(1)
    for folder in ("components", "stacks"):
        (site.dir / folder).mkdir()
        (site.dir / folder / "__init__.py").touch()
    (site.dir / "components/mine.py").write_text(OWN_QUEUE)
    (site.dir / "__main__.py").write_text(f"from components import mine\nmine.declare()\n{STOCK}")

    site.orgpipes("deploy")
    assert site.depth("mine") == 0
    site.set_org(1, push="sqs")
    assert "everything" not in text(site.orgpipes("deploy"))
    assert site.outputs()["mine"] == "hunter2"

    (site.dir / "stacks/program.py").touch()
    refused = text(site.pulumi("preview", check=False))
    assert "stacks/program.py hides a part of orgpipes's own package `stacks`" in refused
    assert "Traceback" not in refused


def test_the_manuals_program_declares_two_vhosts(make_site):
    site, other = make_site(), make_site()
    site.add_org(1, custom_action_deliver=True)
    other.add_org(1, push="sqs")
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.DOTALL)
    example = example.replace('"live", "staging"', f'"{site.vhost}", "{other.vhost}"')
    (site.dir / "__main__.py").write_text(example)

    site.up(env={f"{each.vhost}_url".upper(): each.env["DATABASE_URL"] for each in (site, other)})

    assert site.routes() == {("org.1.deliver", "cus.1.deliver")}
    assert other.routes() == {("org.1.deliver", "wrk.1.sqs")}
    outputs = [resource["outputs"] for resource in site.state() if resource["type"] == "orgpipes:index:Org"]
    assert sorted(output["queues"][-1] for output in outputs) == ["cus.1.deliver", "wrk.1.sqs"]


@pytest.mark.parametrize(
    ("command", "is_partial"),
    [
        ("up --yes --refresh --stack prod -stest", False),
        ("--non-interactive preview --diff", False),
        ("up --stack refresh", False),
        ("up -m destroy", False),
        ("--cwd destroy up -ym --target -s=t --message=-t", False),
        ("up -dt urn", True),
        ("up -dx urn", True),
        ("--cwd up refresh", True),
        ("up --a-later-flag", True),
        ("up --target=urn", True),
        ("up -yt urn", True),
        ("up --exclude urn", True),
        ("up --plan plan.json", True),
        ("refresh --run-program", True),
        ("destroy --run-program", True),
    ],
)
def test_which_commands_ask_for_less_than_the_whole_stack(command, is_partial):
    assert EngineProcess("pulumi", tuple(command.split())).is_partial == is_partial
