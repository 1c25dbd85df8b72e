"""Histories on real servers. See docs/develop/testing.md."""

import logging
import os
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

from tests.soak.history import play
from tests.soak.steps import Script, Step, script_for

SHORT = [
    Step("add_org", org=1, by_proca=True, custom_action_deliver=True, custom_action_confirm=True),
    Step("add_org", org=11, by_proca=False, custom_action_deliver=True, event="sqs"),
    Step("consumer_requeues", org=1),
    Step("start_watcher"),
    Step("set_flag", org=11, event="webhook"),
    Step("take_backup"),
    Step("kill_watcher"),
    Step("consumer_requeues", org=1),
    Step("set_consumers", org=11, behaviour="down"),
    Step("set_policy", pattern=".*", definition={"max-length": 2}, priority=0),
    Step("consumer_crashes", org=11),
    Step("interrupted_move", org=1, command="park", how="cut", after_bytes=900),
    Step("cut_connections"),
    Step("move", org=11, command="save --parked"),
    Step("import_backup"),
    Step("move", org=1, command="release --parked"),
]


@pytest.fixture(autouse=True)
def quiet_pika(caplog):
    """It logs every message that has no route."""
    caplog.set_level(logging.CRITICAL, "pika")


def test_a_short_history_loses_nothing(site):
    result = play(Script(seed=0, queue_type="quorum", retry_limit=0, steps=SHORT), site)

    assert not result.faults, result.report()
    assert result.totals["messages"] > 20


def seeds_from(text):
    """Read "3", "3,8" or "1-20". No text gives 20 seeds from a random start."""
    if not text:
        first = random.SystemRandom().randrange(1_000, 1_000_000)
        return range(first, first + 20)
    bounds = [part.split("-") for part in text.split(",")]
    return [seed for pair in bounds for seed in range(int(pair[0]), int(pair[-1]) + 1)]


def spelled(totals):
    return ", ".join(f"{number:,} {name.replace('_', ' ')}" for name, number in totals.items())


@pytest.mark.soak
def test_random_histories_lose_nothing(make_site):
    seeds, length = seeds_from(os.environ.get("SEEDS")), int(os.environ.get("STEPS") or 30)

    def play_seed(seed):
        site = make_site()
        try:
            return play(script_for(seed, length), site)
        finally:
            site.close()

    totals, failed = Counter(), []
    pool = ThreadPoolExecutor(int(os.environ.get("JOBS") or 4))
    try:
        for future in as_completed([pool.submit(play_seed, seed) for seed in seeds]):
            result = future.result()
            totals.update(result.totals)
            print(f"Seed {result.script.seed}: {spelled(result.totals)}", flush=True)
            if result.faults:
                failed.append(result.script.seed)
                print(result.report(), end="\n\n", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    print(f"{len(seeds)} histories: {spelled(totals)}")
    if failed:
        pytest.fail(f"make soak SEEDS={','.join(map(str, sorted(failed)))} STEPS={length}", pytrace=False)
