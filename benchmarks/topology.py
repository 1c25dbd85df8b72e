"""Times how soon routes are live and recorded, and prints a Markdown table for each part and size.

With no option it runs `--deploy` and `--read`. Each size gets fresh servers.
"""

import argparse
import os
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.topology_site import (
    KEEP_EVERY_WRITE,
    ORGPIPES,
    Cost,
    Site,
    older_provider,
    state_writes,
    timed,
)
from orgpipes.sandbox import engine, servers
from orgpipes.sandbox.processes import exit_on_signals

Rows = Iterator[tuple[str, object]]

DEFAULT_SIZES = {"deploy": [100, 1000], "read": [1000, 10_000]}


def first_build(site: Site, record: bool = False) -> Rows:
    baseline = timed(site.import_definitions)
    yield "Definitions import (baseline)", baseline
    site.empty_vhost()
    with site.running(ORGPIPES, "deploy") as deploy:
        live = deploy.wait_until(site.has_every_binding)
        yield "First build: all routes live", f"{live}, {live.seconds / baseline.seconds:.2f}x (target: 2x)"
        if record:
            yield "First build: recorded", deploy.finish()


def one_flag(site: Site) -> Rows:
    """The fleet must be recorded already."""
    idle, live, recorded = [], [], []
    for _ in range(3):
        idle.append(site.run(ORGPIPES, "deploy"))
        is_live = site.turn_a_flag_on()
        with site.running(ORGPIPES, "deploy") as deploy:
            live.append(deploy.wait_until(is_live))
            recorded.append(deploy.finish())
    ratio = _median(live).seconds / _median(idle).seconds
    yield "Deploy with nothing to do (baseline)", _median(idle)
    yield "One flag: route live", f"{_median(live)}, {ratio:.2f}x (target: 1.5x)"
    yield "One flag: recorded", _median(recorded)


def deploys(site: Site) -> Rows:
    """Build the fleet with what passes for an older provider, so that the last deploy is an upgrade."""
    upgraded = site.env | KEEP_EVERY_WRITE
    site.env |= older_provider(site.folder / ".older", site.tools)
    yield from first_build(site, record=True)
    yield from one_flag(site)
    site.env = upgraded
    yield "New provider version: recorded", site.run(ORGPIPES, "deploy")
    yield "New provider version: writes of the state", f"{state_writes(site.folder)} (target: 20)"


def reads(site: Site) -> Rows:
    site.import_definitions()
    for command in ("show", "verify"):
        yield f"`{command}`", _median([site.run(ORGPIPES, command) for _ in range(3)])


def _median(costs: list[Cost]) -> Cost:
    return sorted(costs)[len(costs) // 2]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for part, text in {
        "deploy": "a first build with its record, one flag, and a new provider version",
        "build": "a first build, until its routes are live",
        "read": "show and verify",
    }.items():
        parser.add_argument(f"--{part}", type=int, nargs="*", metavar="ORGS", help=text)
    return parser.parse_args()


def main() -> None:
    arguments = _arguments()
    parts: dict[str, Callable[[Site], Rows]] = {
        "deploy": deploys,
        "build": first_build,
        "read": reads,
    }
    chosen = {part: sizes for part in parts if (sizes := getattr(arguments, part)) is not None}
    exit_on_signals()
    with tempfile.TemporaryDirectory() as scratch:
        tools = engine.prepare(Path(scratch, "engine"))
        plugin = "official" if tools.official_rabbitmq else "offline"
        print(f"Pulumi {tools.version()}, {plugin} RabbitMQ plugin, file backend, {os.cpu_count()} cores.")
        for part, sizes in (chosen or DEFAULT_SIZES).items():
            for orgs in sizes:
                with servers.running() as started:
                    site = Site(Path(tempfile.mkdtemp(dir=scratch)), started, tools, orgs)
                    print(f"\n| --{part} {orgs} | RabbitMQ {started.rabbitmq.version()} |\n|---|---|")
                    for work, result in parts[part](site):
                        print(f"| {work} | {result} |", flush=True)


if __name__ == "__main__":
    main()
