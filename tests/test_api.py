"""`orgpipes.api` is the public interface."""

import re
import subprocess
import sys
from itertools import chain

from orgpipes import api
from tests.support.site import ROOT


def test_every_name_loads_and_the_manual_lists_exactly_those():
    section = (ROOT / "docs/api.md").read_text().partition("## The names")[2].partition("\n## ")[0]
    documented = re.findall(r"^\| `(\w+)", section, re.MULTILINE)
    assert sorted(documented) == sorted(api.__all__) == sorted(chain(*api._HOMES.values()))
    assert all(callable(getattr(api, name)) for name in api.__all__)


def test_importing_it_loads_no_provider_and_no_client():
    code = "import sys; from orgpipes.api import Settings, fleet_for; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert {"pulumi", "pulumi_gcp", "pulumi_rabbitmq", "psycopg", "httpx", "grpc"}.isdisjoint(loaded)
