"""The manual's tables against the code, and its examples against real servers."""

import json
import re
import shlex

import pytest
import yaml

from orgpipes import proca
from orgpipes.checks.finding import LEVELS
from orgpipes.config import stack as config_module
from orgpipes.config.stack import OrgSettings, Settings
from orgpipes.routes import ROUTES
from tests.support import proca as procas
from tests.support.site import ROOT, eventually
from tests.topology.support import config, publish, reject

DOCS = ROOT / "docs"
MANUAL = sorted(DOCS.rglob("*.md"))
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]


def page(name):
    return (DOCS / f"{name}.md").read_text()


def table(name, header):
    rows = page(name).partition(f"| {header} |")[2].partition("\n\n")[0].splitlines()[2:]
    return [[cell.strip().strip("`") for cell in re.split(r"(?<!\\)\|", row)[1:-1]] for row in rows]


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page(name), re.DOTALL | re.MULTILINE)


def follow(site, name):
    """Run a page's `sh` examples, each of which must succeed."""
    for line in "".join(blocks(name, "sh")).splitlines():
        program, *arguments = shlex.split(line, comments=True)
        if program == "orgpipes":
            site.orgpipes(*arguments)
        else:
            site.run("sh", "-ec", " ".join(f'"{word}"' for word in (program, *arguments)))


def test_the_route_table():
    assert table("topology", "From | To") == [[f"org.N.{r.stage}", r.queue, r.reason] for r in ROUTES]


def test_the_findings_table():
    assert [tuple(row[:2]) for row in table("findings", "Code | Level")] == list(LEVELS.items())


def test_the_config_table_and_pulumi_yaml():
    defaults = {}
    for key, value in Settings().model_dump(by_alias=True, mode="json").items():
        if key == "orgs":
            value = {f"N.{name}": v for name, v in OrgSettings().model_dump(by_alias=True).items()}
        defaults |= {f"{key}.{k}": v for k, v in value.items()} if isinstance(value, dict) else {key: value}
    spelled = [[key, "" if v in (None, "") else json.dumps(v).strip('"')] for key, v in defaults.items()]
    assert [row[:2] for row in table("config", "Key | Default")] == spelled

    declared = yaml.safe_load((ROOT / "Pulumi.yaml").read_text())["config"]
    assert declared.keys() == {field.alias for field in Settings.model_fields.values()}
    assert config(**{key: entry["default"] for key, entry in declared.items()}).settings == Settings()


def test_the_variables_table_and_the_grants():
    source = (ROOT / "orgpipes/config/stack.py").read_text()
    documented = {variable: key for variable, key, _ in table("config", "Variable | Config key")}
    assert documented.keys() == set(re.findall(r'"([A-Z]+_[A-Z_]+)"', source))
    for key, variable in config_module._PROVIDER_VARIABLES.items():
        assert documented[variable] == f"rabbitmq:{key}"
    assert blocks("config", "sql") == [proca.GRANTS + "\n"]


def test_the_sandbox_options_table():
    source = "".join(path.read_text() for path in (ROOT / "orgpipes").rglob("*.py"))
    documented = {row[1] for row in table("develop/testing", "Option of `up` | Variable")}
    assert documented == set(re.findall(r"ORGPIPES_SANDBOX_[A-Z_]+", source))


@pytest.mark.parametrize("path", PAGES, ids=lambda path: path.name)
def test_every_link_leads_somewhere(path):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", path.read_text()):
        headings = re.findall(
            r"^#+ (.*)", (path.parent / target if target else path).read_text(), re.MULTILINE
        )
        anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
        assert not anchor or anchor in anchors


def test_the_readme_lists_every_page():
    listed = re.findall(r"\(docs/(.*?)\)", (ROOT / "README.md").read_text().partition("## Manual")[2])
    assert sorted(DOCS / name for name in listed) == MANUAL


def test_the_examples_run_on_a_broker_that_proca_built(site):
    site.add_org(2, custom_action_deliver=True)
    site.sql("INSERT INTO campaigns (name, org_id) VALUES ('no_to_gmo', 2)")
    channel = site.channel()
    procas.declare(channel, 2, procas.DELIVER)
    publish(channel, "org.2.deliver", "signature")
    reject(channel, "cus.2.deliver")
    names = ("adoption", "config", "topology", "every-day", "findings")
    for name in names:
        for example in blocks(name, "yaml"):
            site.configure(yaml.safe_load(example)["config"])

    follow(site, "adoption")
    assert channel.basic_get("cus.2.deliver", auto_ack=True)[2] == b"signature"  # the deploy retried it
    eventually(lambda: site.orgpipes("verify", check=False).returncode == 0)
    for name in names[1:]:
        follow(site, name)

    assert site.routes() == {
        ("org.2.deliver", "cus.2.deliver"),
        ("org.2.confirm.action", "wrk.2.email.confirm"),
    }
    outputs = site.outputs()
    assert list(outputs["clientPasswords"]) == [f"{site.vhost}-org-2"]
    documented = page("config").partition("## Outputs")[2].replace("org.N", "org.2")
    assert [key for key in (*outputs, *outputs["org.2"]) if f"`{key}`" not in documented] == []
