"""Times how soon routes are live and recorded, and prints a Markdown table for each part and size.

With no option it runs every part but `--rest`. Each size gets fresh servers.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import httpx

from benchmarks.topology_site import (
    KEEP_EVERY_WRITE,
    ORGPIPES,
    Command,
    Cost,
    Site,
    older_provider,
    state_writes,
    timed,
)
from orgpipes.sandbox import engine, servers
from orgpipes.sandbox.processes import exit_on_signals, free_port

Rows = Iterator[tuple[str, object]]

WATCH_CHANGES = 30
DEFAULT_SIZES = {"deploy": [100, 1000], "watch": [1000, 10_000], "read": [1000, 10_000]}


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


def watch(site: Site) -> Rows:
    site.import_definitions()
    # Looks at the broker follow each other without a pause, so that every change competes with one.
    with _watching(site, "--broker-interval", "0.1") as (watcher, scrape):
        yield from time_changes(site, watcher, scrape)


def time_changes(site: Site, watcher: Command, scrape: Callable[[], str]) -> Rows:
    pauses, seconds = random.Random(1), []
    for _ in range(WATCH_CHANGES):
        time.sleep(pauses.uniform(0, 1))  # so that commits fall anywhere between two polls
        seconds.append(timed(partial(watcher.wait_until, site.turn_a_flag_on())).seconds)
    yield "Commit to live route: median", Cost(statistics.median(seconds))
    yield f"Commit to live route: worst of {WATCH_CHANGES}", f"{Cost(max(seconds))} (target: 2 s)"
    yield "Scrape: worst of 5", max(timed(scrape) for _ in range(5))
    yield "Series", sum(not line.startswith("#") for line in scrape().splitlines())
    yield "Memory", f"{watcher.process.memory_info().rss / 1e6:.0f} MB"


def rest(site: Site, minutes: int) -> Rows:
    """Count the watcher's own CPU time and memory, with default intervals and a scrape every 15 s."""
    site.import_definitions()
    with _watching(site) as (watcher, scrape):
        process, start = watcher.process, time.monotonic()
        cpu_at_start = sum(process.cpu_times()[:2])
        for minute in range(1, minutes + 1):
            megabytes = 0.0
            for _ in range(4):
                time.sleep(15)
                scrape()
                megabytes = max(megabytes, process.memory_info().rss / 1e6)
            share = (sum(process.cpu_times()[:2]) - cpu_at_start) / (time.monotonic() - start)
            yield f"Minute {minute}", f"{share:.1%} of a core, {megabytes:.0f} MB, {process.num_fds()} files"


def reads(site: Site) -> Rows:
    site.import_definitions()
    for command in ("show", "verify"):
        yield f"`{command}`", _median([site.run(ORGPIPES, command) for _ in range(3)])


@contextmanager
def _watching(site: Site, *options: str) -> Iterator[tuple[Command, Callable[[], str]]]:
    """Start `watch --apply`, and wait until it has looked twice, so that its first additions are over."""
    address = f"127.0.0.1:{free_port()}"
    with (
        site.running(ORGPIPES, "watch", "--apply", "--metrics", address, *options) as watcher,
        httpx.Client(trust_env=False, timeout=60) as client,
    ):

        def scrape() -> str:
            return client.get(f"http://{address}/metrics").raise_for_status().text

        def last_look() -> str:
            time.sleep(2)
            return next(line for line in scrape().splitlines() if 'seconds{source="broker"}' in line)

        watcher.wait_until(lambda: "Watching" in watcher.log.read_text())
        first_look = last_look()
        watcher.wait_until(lambda: last_look() != first_look)
        yield watcher, scrape


def _median(costs: list[Cost]) -> Cost:
    return sorted(costs)[len(costs) // 2]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    for part, text in {
        "deploy": "a first build with its record, one flag, and a new provider version",
        "build": "a first build, until its routes are live",
        "watch": "commit to live route, and a scrape",
        "rest": "the CPU and memory of an idle watcher",
        "read": "show and verify",
    }.items():
        parser.add_argument(f"--{part}", type=int, nargs="*", metavar="ORGS", help=text)
    parser.add_argument("--minutes", type=int, default=60, help="how long --rest runs")
    return parser.parse_args()


def main() -> None:
    arguments = _arguments()
    parts: dict[str, Callable[[Site], Rows]] = {
        "deploy": deploys,
        "build": first_build,
        "watch": watch,
        "rest": partial(rest, minutes=arguments.minutes),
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
