import pytest

from orgpipes import proca
from orgpipes.cli.deploy import watch as watch_command
from orgpipes.errors import Refusal
from orgpipes.watch.service import CommandSchedule, TopologyHasher, WatchOptions
from tests.support.site import eventually
from tests.topology.support import config


def runs(topologies, results=()):
    """The seconds at which the command starts, given one poll a second."""
    watcher, results, started = CommandSchedule(topologies[0]), list(results), []
    for now, topology in enumerate(topologies):
        watcher = watcher.polled(topology)
        if watcher.due(now):
            started.append(now)
            watcher = watcher.started().ended(results.pop(0) if results else True, now)
    return started


def test_a_burst_is_one_run_and_an_endless_one_still_runs():
    assert runs([0, 0, 1, 2, 3, 3, 3, 3]) == [5]
    assert runs(list(range(12))) == [5, 10]


def test_a_failed_command_is_retried_ever_more_slowly_until_it_succeeds():
    assert runs([0, *[1] * 20], [False, False, False]) == [2, 3, 5, 9]


def test_a_new_change_does_not_wait_for_the_retry_of_an_old_one():
    assert runs([0, *[1] * 10, 2, 2], [False] * 9) == [2, 3, 5, 9, 12]


def test_a_flag_that_goes_back_while_the_command_runs_makes_it_run_again():
    running = CommandSchedule(0).polled(1).polled(1).started()
    assert running.polled(2).polled(1).polled(1).ended(True, 9).due(9)


def test_a_poll_follows_a_flag_there_and_back_and_an_org_that_comes_and_goes(site):
    site.add_org(1)
    settings, hasher = config(databaseUrl=site.env["DATABASE_URL"]).settings, TopologyHasher()

    def poll():
        return hasher.hash(proca.read(settings.database), settings)

    first = poll()

    site.set_org(1, push="sqs")
    assert poll() != first
    site.set_org(1, push=None, name="renamed")
    assert poll() == first
    site.add_org(2)
    assert poll() != first
    site.sql("DELETE FROM orgs WHERE id = 2")
    assert poll() == first


def test_watch_runs_for_topology_changes_only_and_outlives_an_outage(site, start_watch):
    site.add_org(1, email="ses")
    calls = site.dir / "calls"
    calls.touch()
    fails_the_first_time = ["sh", "-c", "echo run >> calls; test $(wc -l < calls) -gt 1"]

    def sessions():
        with site.servers.postgres.connect() as admin:
            query = "SELECT sessions FROM pg_stat_database WHERE datname = %s"
            return admin.execute(query, [site.database]).fetchone()[0]

    def allow_connections(allowed):
        with site.servers.postgres.connect() as admin:
            admin.execute(f"ALTER DATABASE {site.database} ALLOW_CONNECTIONS {allowed}")

    watch = start_watch(site, "--", *fails_the_first_time, env={"PULUMI_STACK": ""})  # so Pulumi names it
    site.set_org(1, name="renamed", email="mailjet", action_schema_version=1)
    polled = sessions()
    eventually(lambda: sessions() > polled + 4)
    assert calls.read_text() == ""

    site.sql("INSERT INTO campaigns (org_id, supporter_confirm) VALUES (1, true)")
    watch.says("It succeeded")
    assert calls.read_text().split() == ["run"] * 2

    with site.servers.postgres.connect(site.database) as held:
        allow_connections(False)
        watch.says("Still trying")
        held.execute("UPDATE orgs SET custom_action_deliver = true")
    allow_connections(True)
    watch.says("It succeeded", times=2)
    assert calls.read_text().split() == ["run"] * 3
    assert site.routes() == set()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "Say what to do"),
        ({"apply": True, "at_start": True}, "none is given"),
        ({"command": ["orgpipes deploy"]}, "word by word"),
        *(({"metrics": text}, "HOST:PORT") for text in ("9464", ":9464", "a:0", "a:65536", "http://a:1")),
    ],
)
def test_bad_arguments_are_refused_before_anything_is_read(arguments, message):
    with pytest.raises(Refusal, match=message):
        watch_command(**arguments)


def test_a_config_that_the_options_cannot_serve_is_refused():
    limited = config(orgs={"7": {"retryLimit": 5}})
    with pytest.raises(Refusal, match="AMQP_URL"):
        WatchOptions(apply=True).check(limited)
    WatchOptions(metrics=("127.0.0.1", 9464)).check(limited)
    with pytest.raises(Refusal, match="topology false"):
        WatchOptions(apply=True).check(config(topology="false"))
