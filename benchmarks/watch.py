"""Measures `orgpipes watch --apply --metrics` at its default pace, and prints Markdown tables.

Each fleet gets fresh servers. With no option it takes about seven minutes.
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
import psutil

from benchmarks.topology_site import ORGPIPES, Command, Site, timed
from orgpipes.sandbox import engine, servers
from orgpipes.sandbox.processes import Processes, exit_on_signals, free_port

Rows = Iterator[tuple[str, str]]
Change = Callable[[], Callable[[], bool]]  # it gives a function that tells whether the route is live

FLAG_CHANGES = 20
UNBINDS = 8
SCRAPE_EVERY_SECONDS = 15


class Watch:
    """A running watcher."""

    def __init__(self, command: Command, client: httpx.Client) -> None:
        self.command, self._client = command, client
        command.wait_until(lambda: "Watching" in command.log.read_text())

    def scrape(self) -> str:
        return self._client.get("/metrics").raise_for_status().text

    def time_to_live(self, change: Change, times: int, longest_gap: float) -> str:
        gaps, seconds = random.Random(1), []
        for _ in range(times):
            time.sleep(gaps.uniform(0, longest_gap))  # so that changes fall anywhere between two reads
            seconds.append(timed(partial(self.command.wait_until, change())).seconds)
        return f"median {statistics.median(seconds):.1f} s, worst of {times} {max(seconds):.1f} s"


@contextmanager
def watching(site: Site, *options: str) -> Iterator[Watch]:
    address = f"127.0.0.1:{free_port()}"
    with (
        site.running(ORGPIPES, "watch", "--apply", "--metrics", address, *options) as command,
        httpx.Client(base_url=f"http://{address}", trust_env=False, timeout=60) as client,
    ):
        watch = Watch(command, client)
        # The watcher builds the fleet. Once these two changes are live, it has finished.
        command.wait_until(site.turn_a_flag_on())
        command.wait_until(unbind_a_route(site))
        yield watch


def unbind_a_route(site: Site) -> Callable[[], bool]:
    route = next(row for row in site.definitions["bindings"] if row["routing_key"] == "#")
    path = f"bindings/{site.name}/e/{route['source']}/q/{route['destination']}"
    api = site.servers.rabbitmq.api()
    api.delete(f"{path}/%2523").raise_for_status()
    return lambda: bool(api.get(path).raise_for_status().json())


def unbinds(site: Site) -> Rows:
    with watching(site) as watch:
        back = watch.time_to_live(partial(unbind_a_route, site), UNBINDS, longest_gap=2)
    yield "Unbound route back", f"{back} (target at 300 orgs: 5 s)"


def rest_and_flags(site: Site, broker: psutil.Process, rest_seconds: int) -> Rows:
    with watching(site) as watch:
        process, scrapes, megabytes = watch.command.process, [], []

        def rest() -> None:
            for _ in range(max(rest_seconds // SCRAPE_EVERY_SECONDS, 1)):
                time.sleep(SCRAPE_EVERY_SECONDS)
                scrapes.append(timed(watch.scrape).seconds)
                megabytes.append(process.memory_info().rss / 1e6)

        own, broker_watched = _shares_of_a_core(rest, process, broker)
        yield "At rest: the watcher", f"{own:.1%} of a core (target at 1,000 orgs: 10%)"
        yield "At rest: its memory", f"{min(megabytes):.0f} to {max(megabytes):.0f} MB"
        series = sum(not line.startswith("#") for line in watch.scrape().splitlines())
        yield "Scrape", f"worst of {len(scrapes)} {max(scrapes):.2f} s, {series:,} series"
        live = watch.time_to_live(site.turn_a_flag_on, FLAG_CHANGES, longest_gap=1)
        yield "Flag to live route", f"{live} (target: 2 s)"
        yield "Unbound route back", watch.time_to_live(partial(unbind_a_route, site), 2, longest_gap=0)
    (broker_alone,) = _shares_of_a_core(lambda: time.sleep(15), broker)
    yield "At rest: the broker", f"{broker_watched:.1%} of a core, and {broker_alone:.1%} with no watcher"


def flags_during_looks(site: Site) -> Rows:
    with watching(site, "--broker-interval", "0.1") as watch:
        live = watch.time_to_live(site.turn_a_flag_on, FLAG_CHANGES, longest_gap=1)
        yield "Flag to live route, with a full look always running", f"{live} (target: 2 s)"
        yield "Memory", f"{watch.command.process.memory_info().rss / 1e6:.0f} MB"


def _shares_of_a_core(wait: Callable[[], None], *processes: psutil.Process) -> list[float]:
    before = [sum(process.cpu_times()[:2]) for process in processes]
    seconds = timed(wait).seconds
    after = [sum(process.cpu_times()[:2]) for process in processes]
    return [(end - start) / seconds for start, end in zip(before, after, strict=True)]


@contextmanager
def _fleet(orgs: int, tools: engine.SandboxEngine, scratch: str) -> Iterator[tuple[Site, psutil.Process]]:
    """Give a fleet in the database, and the process of its empty broker."""
    with Processes.create() as processes:
        started = servers.start(processes)
        site = Site(Path(tempfile.mkdtemp(dir=scratch)), started, tools, orgs)
        broker = processes.running("rabbitmq")
        assert broker
        print(
            f"\n| {orgs:,} orgs | RabbitMQ {started.rabbitmq.version()}, {os.cpu_count()} cores |\n|---|---|"
        )
        yield site, broker


def _print(rows: Rows) -> None:
    for work, result in rows:
        print(f"| {work} | {result} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unbind-orgs", type=int, default=300, help="the fleet for unbinds; 0 for none")
    parser.add_argument("--orgs", type=int, default=1000, help="the fleet for all else")
    parser.add_argument("--rest-seconds", type=int, default=240, help="at rest; it must span full looks")
    parser.add_argument("--busy", action="store_true", help="also time flags while looks never pause")
    arguments = parser.parse_args()
    exit_on_signals()
    with tempfile.TemporaryDirectory() as scratch:
        tools = engine.prepare(Path(scratch, "engine"))
        if arguments.unbind_orgs:
            with _fleet(arguments.unbind_orgs, tools, scratch) as (site, _):
                _print(unbinds(site))
        with _fleet(arguments.orgs, tools, scratch) as (site, broker):
            _print(rest_and_flags(site, broker, arguments.rest_seconds))
            if arguments.busy:
                _print(flags_during_looks(site))


if __name__ == "__main__":
    main()
