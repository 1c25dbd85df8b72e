"""The whole topology through a proxy that refuses what newer brokers than the sandbox's refuse."""

from orgpipes.plan import executor
from orgpipes.plan.gather import read
from orgpipes.plan.planner import plan_for
from tests.broker.proxy import omitting, todays_limits
from tests.broker.support import proxy_for
from tests.topology.support import SECRET


def test_orgs_that_outgrow_one_pattern_all_get_their_delay_and_logins_need_no_hash(site):
    ids = range(10**18, 10**18 + 52)  # 1,039 bytes, as 260 ids of three digits are
    site.sql("INSERT INTO orgs (id, name) SELECT id, id::text FROM unnest(%s::bigint[]) id", [list(ids)])
    orgs = {str(id): {"retryDelaySeconds": 600} for id in ids}
    orgs[str(ids[0])]["client"] = True
    site.configure(orgs=orgs, clientSecret=SECRET, systemDeliver=False)

    with proxy_for(site, todays_limits, omitting("password_hash")) as proxy:
        config = site.config({"RABBITMQ_ENDPOINT": proxy.endpoint})
        plan = executor.add(plan_for(read(config))).plan
        executor.restore(config, plan.fleet.orgs[ids[0]].logins)
        findings = plan_for(read(config)).verify_findings

    assert [finding.code for finding in findings] == ["health-hidden"]
    queues = site.api.get(f"queues/{site.vhost}?disable_stats=true").json()
    delays = {queue["name"]: queue["effective_policy_definition"] for queue in queues}
    assert [delays[f"org.{id}.fail"] for id in ids] == [{"message-ttl": 600_000}] * 52
