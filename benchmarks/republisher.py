"""The job's speed and memory on the emulator, beside baselines from the same run. Exit 1 on a missed target.

Run it as `python -m benchmarks.republisher [PART...]`; docs/develop/figures.md explains the method.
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
from republisher_job.run.ledger import HEADER, to_line
from republisher_job.run.ledger_bucket import WRITES_PER_GROUP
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
        names = "input", "output", "errors"
        for name in names:
            topic = f"{project}/topics/{name}"
            self.topics.create_topic(types.Topic(name=topic))
            # A filter that matches nothing keeps uncounted outputs out of the emulator's memory.
            unwanted = "attributes:nothing" if name == "output" and expected is None else ""
            self.subscriptions.create_subscription(
                types.Subscription(name=f"{project}/subscriptions/{name}", topic=topic, filter=unwanted)
            )
        step = min(1000, 10_000_000 // (len(bodies[0]) + 100)) if bodies else 1
        for start in range(0, len(bodies), step):
            messages = [{"data": data, "attributes": ATTRIBUTES} for data in bodies[start : start + step]]
            self.topics.publish(types.PublishRequest(topic=f"{project}/topics/input", messages=messages))
        yield project
        if expected is not None and (arrived := self.count(f"{project}/subscriptions/output")) != expected:
            sys.exit(f"{arrived} outputs arrived, not {expected}.")
        for name in names:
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
        ledger: str = "off",
        file: Path | None = None,
        **variables: str,
    ) -> Result:
        with self.project(bodies, contacts if keep_outputs else None) as project:
            settings = JobSettings(
                project=project.removeprefix("projects/"),
                subscription="input",
                topic_name="output",
                errors_topic="errors",
                idle_seconds=0.3 if keep_outputs else 5,
                ledger=ledger,
            )
            lines, peak = self.measure(["republisher_job", str(file or "run")], settings.to_env() | variables)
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
    yield compared("100 contacts, ledger in a folder", in_folder, job, "no ledger", 0.85)

    with far_away(bench.host) as host:

        def far() -> list[float]:
            return [
                bench.job(hundreds[:300], 30_000, PUBSUB_EMULATOR_HOST=host).per_second,
                bench.textbook(hundreds[:100], 10_000, PUBSUB_EMULATOR_HOST=host),
                bench.job(singles[:300], 300, PUBSUB_EMULATOR_HOST=host).per_second,
                bench.textbook(singles[:200], 200, PUBSUB_EMULATOR_HOST=host),
            ]

        job, textbook, job_one, textbook_one = medians(far)
    yield compared("30 ms away, 100 contacts", job, textbook, "textbook client", 1.2)
    yield compared("30 ms away, 1 contact", job_one, textbook_one, "textbook client", 1.2)


def far_bucket(bench: Bench) -> Iterator[Row]:
    hundreds = backlog(400, 100)
    with far_away(bench.host) as host, local_storage() as (_, address), far_away(address) as storage_host:
        far = {"PUBSUB_EMULATOR_HOST": host, "STORAGE_EMULATOR_HOST": f"http://{storage_host}"}

        def one_round() -> list[float]:
            places = "off", f"gs://ledger/{uuid4()}"
            return [bench.job(hundreds, 40_000, True, place, None, **far).per_second for place in places]

        one_round()  # to warm up
        job, in_bucket = medians(one_round)
    yield compared("30 ms away, 100 contacts, ledger in a bucket", in_bucket, job, "no ledger", 0.8)


def large_ledger(bench: Bench) -> Iterator[Row]:
    """Load a million entries at their most costly: each is a request of its own, with two keys."""
    lines = [to_line((b"%032x" % (10 * n + m), 1) for m in range(10)) for n in range(200_000)]
    with tempfile.TemporaryDirectory() as folder, local_storage() as (bucket, address):
        Path(folder, "sent").mkdir()
        Path(folder, "sent/all").write_bytes(HEADER + b"".join(lines))
        for start in range(0, len(lines), WRITES_PER_GROUP):
            group = HEADER + b"".join(lines[start : start + WRITES_PER_GROUP])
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
    with tempfile.TemporaryDirectory() as folder:
        for what, bodies, contacts, log_rows in largest_inputs():
            file = Path(folder, "log") if log_rows else None
            if file:
                file.write_bytes(b"\n".join(log_rows))
            peak = bench.job(bodies, contacts, False, f"{folder}/{uuid4()}", file).peak_mib
            limit = f"{MEMORY_LIMIT_MIB:,} MiB, the Job's limit"
            share = f"{peak / MEMORY_LIMIT_MIB:.0%} (under 100%)"
            yield Row(what, f"{peak:.0f} MiB", limit, share, peak < MEMORY_LIMIT_MIB)


def largest_inputs() -> Iterator[tuple[str, list[bytes], int, list[bytes]]]:
    """Yield the allowed inputs that cost most: a name, the messages, their contacts, or else a log's rows."""
    tiny: list[dict[str, object]] = [{"contactId": 1}] * 620_000
    yield "Ten 10 MB inputs of tiny contacts", [body(n, tiny) for n in range(10)], 10 * len(tiny), []
    crowd = [contact(number) for number in range(1000)]
    yield "1 MB request, 1,000 contacts", [body(1, crowd, "x" * 1_000_000)], 1000, []
    yield "Ten 10 MB requests, 5 contacts", [body(n, crowd[:5], "x" * 9_990_000) for n in range(10)], 50, []
    keys: dict[str, object] = {"contactId": 1, **{f"{number:x}": {} for number in range(900_000)}}
    yield "Ten 10 MB inputs with a map of 900,000 keys", [body(n, [keys]) for n in range(10)], 10, []
    padding = ("x" * 22_000_000 + "\N{GRINNING FACE}").encode()  # one such character quadruples a str
    rows = [b'{"note":"%s","jsonPayload":%s}' % (padding, body(n, tiny[:500_000])) for n in range(6)]
    yield "Six JSON log rows of 30 MB with an emoji", [], 6 * 500_000, rows
    rows = [b'%s,"%s"' % (padding, body(n, tiny[:500_000]).replace(b'"', b'""')) for n in range(6)]
    yield "Six CSV log rows of 31 MB with an emoji", [], 6 * 500_000, [b"insertId,jsonPayload.payload", *rows]


PARTS = {"speed": speed, "bucket": far_bucket, "ledger": large_ledger, "memory": memory}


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
