"""docs/google-cloud.md says what the code does."""

import re
from pathlib import Path
from textwrap import dedent

import pytest
import yaml

from components.republisher import outputs_for
from orgpipes.config.republisher import JOB_KEYS, RepublisherSettings
from orgpipes.config.stack import Settings
from tests.google_cloud.declared import BASE, FULL, declare

PAGE = (Path(__file__).parents[2] / "docs/google-cloud.md").read_text()
EXAMPLES = [yaml.safe_load(dedent(text)) for text in re.findall(r"```yaml\n(.*?)```", PAGE, re.S)]


def table(section):
    """Its first two columns."""
    text = PAGE.split(f"\n## {section}\n")[1].split("\n## ")[0]
    return dict(re.findall(r"^\| `(\S+)` \| (.*?) \|", text, re.M))


def test_the_config_tables_list_every_key():
    fields = RepublisherSettings.model_fields.values()
    assert list(table("Config")) == [field.alias for field in fields]
    assert re.findall(r"`(\w+)`", PAGE.split("`job` takes ")[1].split(".")[0]) == list(JOB_KEYS)
    required = [key for key, default in table("Config").items() if default == "required"]
    assert required == [field.alias for field in fields if field.is_required()]


def test_spelling_out_the_documented_defaults_changes_nothing():
    documented = {
        key: None if default == "none" else yaml.safe_load(default.strip("`"))
        for key, default in table("Config").items()
        if default != "required"
    }
    assert RepublisherSettings(**BASE | documented) == RepublisherSettings(**BASE)


def test_the_outputs_table_lists_every_output():
    assert table("Outputs").keys() == {
        *outputs_for(RepublisherSettings(**BASE)),
        *outputs_for(RepublisherSettings(**FULL)),
    }


@pytest.mark.parametrize(("example", "resources"), list(zip(EXAMPLES, [27, 46], strict=True)))
def test_the_examples_declare_their_resources(example, resources):
    config = {"republisher": example["config"]["orgpipes:republisher"]}
    assert Settings(**config).republisher.ledger
    assert len(declare(config["republisher"])) == resources
