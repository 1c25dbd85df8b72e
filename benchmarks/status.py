"""Times `status` and `verify` on a large fleet with backlogs, and prints a Markdown table.

The baseline is what any such report needs: the queues, exchanges and bindings, listed in turn.
"""

import argparse
import json
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import pika

from benchmarks.topology_site import KINDS, ORGPIPES, Site, timed
from orgpipes.config.stack import parse
from orgpipes.plan import executor
from orgpipes.plan.gather import read
from orgpipes.plan.planner import plan_for
from orgpipes.sandbox import engine, postgres, servers
from orgpipes.sandbox.processes import exit_on_signals
from orgpipes.stack.state import parse as parse_state

RUNS = 3
COMMANDS = (("status",), ("status", "--org", "org-5"), ("verify",))
LISTS = {
    "queues": {"columns": "name,messages,consumers"},
    "exchanges": {"disable_stats": "true"},
    "bindings": {},
}


def grow(site: Site, orgs: int) -> None:
    """Deploy one org of each kind, and then add the others to the database, the broker and the state."""
    site.run(ORGPIPES, "deploy")
    others = range(site.orgs + 1, orgs + 1)
    with site.servers.postgres.connect(site.name) as database:
        for org in others:
            postgres.add_org(database, org, **KINDS[org % len(KINDS)])
    executor.add(plan_for(read(parse("orgpipes", {"orgpipes:vhost": site.name}, site.env))))
    _copy_in_state(site, others)


def _copy_in_state(site: Site, orgs: range) -> None:
    """Give each org a copy of the resources of its kind. Pulumi would take minutes to record them."""
    (path,) = site.folder.glob(".sandbox/*/.pulumi/stacks/*/dev.json")
    state = json.loads(path.read_text())
    resources = state["checkpoint"]["latest"]["resources"]
    deployed = list(resources)
    for org in orgs:
        model = (org - 1) % len(KINDS) + 1
        own = [each for each in deployed if f"::org.{model} " in f"{each['urn']} {each.get('parent')} "]
        resources += json.loads(re.sub(rf"(org|wrk|cus|\*|%2A)\.{model}\b", rf"\1.{org}", json.dumps(own)))
    path.write_text(json.dumps(state, indent=4))
    assert orgs[-1] in parse_state(path.read_bytes()).topologies


def fill(site: Site, orgs: int) -> None:
    """Give a quarter of the orgs a backlog, and wait until the broker has counted every queue."""
    with pika.BlockingConnection(pika.URLParameters(site.env["AMQP_URL"])) as connection:
        channel = connection.channel()
        for org in range(1, orgs + 1, len(KINDS)):
            for _ in range(org % 17 + 1):
                channel.basic_publish(f"org.{org}.deliver", "petition.campaign", b"{}")
    with site.servers.rabbitmq.api() as api:
        while True:
            time.sleep(6)
            rows = api.get(f"queues/{site.name}", params={"columns": "messages"}, timeout=None).json()
            if all("messages" in row for row in rows):
                return


def list_by_hand(site: Site) -> None:
    with site.servers.rabbitmq.api() as api:
        for kind, params in LISTS.items():
            api.get(f"{kind}/{site.name}", params=params, timeout=None).raise_for_status().json()


def run(site: Site, *words: str) -> None:
    done = subprocess.run([ORGPIPES, *words], cwd=site.folder, env=site.env, capture_output=True, text=True)
    if "backlog-unread" not in done.stdout or "error" in done.stdout or done.stderr:
        sys.exit(f"`{words[0]}` must report the backlogs and no error:\n{done.stdout[-3000:]}{done.stderr}")


def measure(action: Callable[[], None]) -> tuple[list[float], float]:
    """Give the time of each run, and the mean CPU time of the processes that it started."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    seconds = [timed(action).seconds for _ in range(RUNS)]
    return seconds, (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before) / RUNS


def report(site: Site) -> None:
    baseline = statistics.median(measure(partial(list_by_hand, site))[0])
    print(
        f"| Work | Median of {RUNS} | Worst | To the baseline | CPU, with Pulumi's |\n|---|---|---|---|---|"
    )
    print(f"| List queues, exchanges and bindings (baseline) | {baseline:.2f} s | | | |")
    for words in COMMANDS:
        seconds, cpu = measure(partial(run, site, *words))
        median = statistics.median(seconds)
        figures = f"{median:.2f} s | {max(seconds):.2f} s | {median / baseline:.2f}x | {cpu:.2f} s"
        print(f"| `{' '.join(words)}` | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--orgs", type=int, default=1000, help="the size of the fleet, at least 5")
    orgs = parser.parse_args().orgs
    exit_on_signals()
    with tempfile.TemporaryDirectory() as scratch, servers.running() as started:
        tools = engine.prepare(Path(scratch, "engine"))
        site = Site(Path(tempfile.mkdtemp(dir=scratch)), started, tools, len(KINDS))
        grow(site, orgs)
        fill(site, orgs)
        print(
            f"{orgs:,} orgs, RabbitMQ {started.rabbitmq.version()}, Pulumi {tools.version()}, "
            f"file backend, {os.cpu_count()} cores. The target for `status` is 3 s at 1,000 orgs.\n"
        )
        report(site)


if __name__ == "__main__":
    main()
