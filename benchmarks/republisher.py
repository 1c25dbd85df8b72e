"""The job's speed and memory on the emulator, beside baselines from the same run. Exit 1 on a missed target.

Run it as `python -m benchmarks.republisher [PART...]`; docs/republisher-benchmark.md explains the method.
"""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import datetime
from importlib import import_module
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple
from uuid import uuid4

import grpc  # type: ignore[import-untyped]
from google.pubsub_v1 import types
from google.pubsub_v1.services.publisher.transports import PublisherGrpcTransport
from google.pubsub_v1.services.subscriber.transports import SubscriberGrpcTransport

from orgpipes.sandbox import pubsub
from orgpipes.sandbox.processes import Processes
from republisher_job import storage
from republisher_job.run.ledger import records
from republisher_job.run.ledger.bucket import WRITES_PER_GROUP
from republisher_job.settings import MEMORY_LIMIT_MIB, JobSettings

WARM_UPS, ROUNDS = 4, 3  # until the emulator's Java is compiled, the compiler takes one of two cores
ROUND_TRIP_SECONDS = 0.03
ATTRIBUTES = {"mode": "tx", "group": "default"}
# A child's ru_maxrss starts from its parent's, so a small process in between does the measuring.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))
"""


@dataclass(frozen=True)
class Result:
    per_second: float
    peak_mib: float
    lines: dict[str, Any]  # the last log line of each event


def contact(number: int) -> dict[str, object]:
    return {"contactId": number, "locale": "en-GB", "fields": {"name": f"Contact {number}", "points": 120}}


def body(campaign: int, contacts: list[dict[str, object]], text: str = "Your order has shipped") -> bytes:
    request = {"campaignId": campaign, "text": text, "data": contacts}
    results = {"success": True, "originalRequest": request, "data": {"failures": []}}
    return json.dumps(results, separators=(",", ":")).encode()


def backlog(inputs: int, contacts: int) -> list[bytes]:
    entries = [contact(number) for number in range(contacts)]
    return [body(campaign, entries) for campaign in range(inputs)]


class Bench:
    def __init__(self, host: str) -> None:
        self.host = host
        self.channel = grpc.insecure_channel(host, [("grpc.max_receive_message_length", -1)])
        self.topics: Any = PublisherGrpcTransport(channel=self.channel)
        self.subscriptions: Any = SubscriberGrpcTransport(channel=self.channel)

    @contextmanager
    def project(self, bodies: list[bytes], expected: int | None) -> Iterator[str]:
        """Fresh topics holding `bodies`. Afterwards the output topic must hold `expected` messages."""
        project = f"projects/b{uuid4().hex}"
        kept = ["input"] if expected is None else ["input", "output"]
        for name in ("input", "output", "errors"):
            self.topics.create_topic(types.Topic(name=f"{project}/topics/{name}"))
        for name in kept:
            self.subscriptions.create_subscription(
                types.Subscription(name=f"{project}/subscriptions/{name}", topic=f"{project}/topics/{name}")
            )
        step = min(1000, 10_000_000 // (len(bodies[0]) + 100)) if bodies else 1
        for start in range(0, len(bodies), step):
            messages = [{"data": data, "attributes": ATTRIBUTES} for data in bodies[start : start + step]]
            self.topics.publish(types.PublishRequest(topic=f"{project}/topics/input", messages=messages))
        yield project
        if expected is not None and (arrived := self.count(f"{project}/subscriptions/output")) != expected:
            sys.exit(f"{arrived} outputs arrived, not {expected}.")
        for name in kept:
            request = types.DeleteSubscriptionRequest(subscription=f"{project}/subscriptions/{name}")
            self.subscriptions.delete_subscription(request)

    def count(self, subscription: str) -> int:
        total = 0
        request = types.PullRequest(subscription=subscription, max_messages=1000, return_immediately=True)
        while received := types.PullResponse.pb(self.subscriptions.pull(request)).received_messages:
            ack_ids = [each.ack_id for each in received]
            self.subscriptions.acknowledge(
                types.AcknowledgeRequest(subscription=subscription, ack_ids=ack_ids)
            )
            total += len(received)
        return total

    def measure(self, arguments: list[str], variables: dict[str, str]) -> tuple[dict[str, Any], float]:
        environ = {"PUBSUB_EMULATOR_HOST": self.host, "NO_GCE_CHECK": "true", "PATH": os.defpath, **variables}
        with tempfile.TemporaryFile() as output:
            command = [sys.executable, "-c", MEASURE, sys.executable, "-m", *arguments]
            failed = subprocess.run(command, env=environ, stdout=output, stderr=output).returncode
            output.seek(0)
            *lines, peak = output.readlines()
        if failed:
            sys.exit(b"".join([*lines[-20:], peak]).decode())
        entries = (json.loads(line) for line in lines if line.startswith(b"{"))
        return {entry["event"]: entry for entry in entries}, float(peak)

    def job(
        self,
        bodies: list[bytes],
        contacts: int,
        keep_outputs: bool = True,
        ledger: str = "",
        **variables: str,
    ) -> Result:
        with self.project(bodies, contacts if keep_outputs else None) as project:
            settings = JobSettings(
                project=project.removeprefix("projects/"),
                subscription="input",
                topic_name="output",
                errors_topic="errors",
                idle_seconds=0.3 if keep_outputs else 5,
                ledger=ledger or None,
            )
            lines, peak = self.measure(["republisher_job"], settings.to_env() | variables)
        summary = lines["summary"]
        if summary["published"] != contacts:
            sys.exit(f"The job published {summary['published']} outputs, not {contacts}.")
        return Result(contacts / summary["working_seconds"], peak, lines)

    def textbook(self, bodies: list[bytes], contacts: int, **variables: str) -> float:
        with self.project(bodies, contacts) as project:
            places = [f"{project}/subscriptions/input", f"{project}/topics/output", str(len(bodies))]
            lines, _ = self.measure(["benchmarks.republisher_textbook", *places], variables)
        return float(contacts / lines["summary"]["working_seconds"])


class Row(NamedTuple):
    case: str
    job: str
    baseline: str
    ratio: str
    met: bool


@contextmanager
def far_away(address: str) -> Iterator[str]:
    command = [sys.executable, "-m", "benchmarks.republisher_delay", address, str(ROUND_TRIP_SECONDS)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as proxy:
        try:
            assert proxy.stdout
            yield proxy.stdout.readline().strip()
        finally:
            proxy.kill()


@contextmanager
def local_storage() -> Iterator[tuple[Any, str]]:
    """Yield an empty bucket on the tests' Cloud Storage, and that server's address."""
    with closing(import_module("tests.republisher.strict_storage").StrictStorage()) as server:
        os.environ["STORAGE_EMULATOR_HOST"] = server.host
        yield storage.client().create_bucket("ledger", project="bench"), server.host.removeprefix("http://")


def compared(case: str, job: float, baseline: float, name: str, target: float) -> Row:
    ratio = f"{job / baseline:.2f}x (at least {target}x)"
    return Row(case, f"{job:,.0f} contacts/s", f"{baseline:,.0f}, {name}", ratio, job >= baseline * target)


def medians(one_round: Callable[[], list[float]]) -> list[float]:
    return [median(speeds) for speeds in zip(*(one_round() for _ in range(ROUNDS)), strict=True)]


def speed(bench: Bench) -> Iterator[Row]:
    hundreds, singles = backlog(1000, 100), backlog(2000, 1)
    for _ in range(WARM_UPS):
        bench.job(hundreds, 100_000)

    def near() -> list[float]:
        with tempfile.TemporaryDirectory() as folder:
            return [
                bench.job(hundreds, 100_000).per_second,
                bench.job(hundreds, 100_000, ledger=folder).per_second,
                bench.textbook(hundreds[:100], 10_000),
                bench.job(singles, 2000).per_second,
                bench.textbook(singles[:300], 300),
            ]

    job, in_folder, textbook, job_one, textbook_one = medians(near)
    yield compared("100 contacts an input", job, textbook, "textbook client", 8)
    yield compared("1 contact an input", job_one, textbook_one, "textbook client", 1)
    yield compared("100 contacts, ledger in a folder", in_folder, job, "no ledger", 0.75)

    with far_away(bench.host) as host, local_storage() as (_, address), far_away(address) as storage_host:

        def far() -> list[float]:
            in_bucket = {
                "ledger": f"gs://ledger/{uuid4()}",
                "STORAGE_EMULATOR_HOST": f"http://{storage_host}",
            }
            return [
                bench.job(hundreds[:300], 30_000, PUBSUB_EMULATOR_HOST=host).per_second,
                bench.job(hundreds[:150], 15_000, True, PUBSUB_EMULATOR_HOST=host, **in_bucket).per_second,
                bench.textbook(hundreds[:100], 10_000, PUBSUB_EMULATOR_HOST=host),
                bench.job(singles[:300], 300, PUBSUB_EMULATOR_HOST=host).per_second,
                bench.textbook(singles[:200], 200, PUBSUB_EMULATOR_HOST=host),
            ]

        job, in_bucket, textbook, job_one, textbook_one = medians(far)
    yield compared("30 ms away, 100 contacts", job, textbook, "textbook client", 1.2)
    yield compared("30 ms away, 1 contact", job_one, textbook_one, "textbook client", 1.2)
    # An input then takes two round trips instead of one, so 0.5x is the most that can be reached.
    yield compared("30 ms away, 100 contacts, ledger in a bucket", in_bucket, job, "no ledger", 0.4)


def large_ledger(bench: Bench) -> Iterator[Row]:
    """Load a million entries at their most costly: each is a request of its own, written five at a time."""
    lines = [records.to_line((b"%032x" % (5 * n + m), 1) for m in range(5)) for n in range(200_000)]
    with tempfile.TemporaryDirectory() as folder, local_storage() as (bucket, address):
        Path(folder, "sent").mkdir()
        Path(folder, "sent/all").write_bytes(records.HEADER + b"".join(lines))
        for start in range(0, len(lines), WRITES_PER_GROUP):
            group = records.HEADER + b"".join(lines[start : start + WRITES_PER_GROUP])
            bucket.blob(f"sent/{start}.all").upload_from_string(group)
        with far_away(address) as host:
            for case, place in ("a folder", folder), ("a bucket 30 ms away", "gs://ledger"):
                result = bench.job(backlog(100, 1), 100, ledger=place, STORAGE_EMULATOR_HOST=f"http://{host}")
                start_line, loaded = result.lines["start"], result.lines["ledger"]
                took = datetime.fromisoformat(loaded["time"]) - datetime.fromisoformat(start_line["time"])
                seconds, peak = took.total_seconds(), result.peak_mib
                yield Row(
                    f"{loaded['contacts']:,} ledger entries in {case}",
                    f"{seconds:.1f} s, {peak:.0f} MiB",
                    f"10 s, {MEMORY_LIMIT_MIB:,} MiB",
                    f"{seconds / 10:.0%}, {peak / MEMORY_LIMIT_MIB:.0%} (under 100%)",
                    seconds < 10 and peak < MEMORY_LIMIT_MIB,
                )


def memory(bench: Bench) -> Iterator[Row]:
    small, large = (bench.job(backlog(n, 100), n * 100, keep_outputs=False).peak_mib for n in (1000, 10_000))
    growth = f"{large / small:.2f}x (at most 1.1x)"
    yield Row(
        "10,000 inputs", f"{large:.0f} MiB", f"{small:.0f} MiB, 1,000 inputs", growth, large <= small * 1.1
    )
    crowd = [contact(number) for number in range(113_000)]
    for what, bodies, contacts in (
        ("Ten 10 MB inputs", [body(n, crowd).ljust(9_999_000) for n in range(10)], 10 * len(crowd)),
        ("1 MB request, 1,000 contacts", [body(1, crowd[:1000], "x" * 1_000_000)], 1000),
    ):
        peak = bench.job(bodies, contacts, keep_outputs=False).peak_mib
        share = f"{peak / MEMORY_LIMIT_MIB:.0%} (under 100%)"
        yield Row(
            what,
            f"{peak:.0f} MiB",
            f"{MEMORY_LIMIT_MIB:,} MiB, the Job's limit",
            share,
            peak < MEMORY_LIMIT_MIB,
        )


PARTS = {"speed": speed, "ledger": large_ledger, "memory": memory}


def main() -> int:
    if not set(sys.argv[1:]) <= PARTS.keys():
        sys.exit(f"Name any of: {', '.join(PARTS)}.")
    if not (jar := pubsub.find()):
        sys.exit(pubsub.HOW_TO_INSTALL)
    print("| Case | The job | Baseline | Ratio (target) |\n|---|---|---|---|")
    missed = False
    with Processes.create() as processes:
        bench = Bench(pubsub.start(processes, jar))
        for part in sys.argv[1:] or PARTS:
            for *cells, met in PARTS[part](bench):
                print(f"| {' | '.join(map(str, cells))}{'' if met else ' **missed**'} |", flush=True)
                missed |= not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
