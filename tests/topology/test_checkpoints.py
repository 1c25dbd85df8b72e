"""A file or bucket backend rewrites the whole state at each checkpoint, so an upgrade must need few."""

from benchmarks.topology_site import KEEP_EVERY_WRITE, older_provider, state_writes
from tests.topology.support import wrap_pulumi

OWN_EXCHANGE = """
import pulumi, pulumi_rabbitmq
pulumi_rabbitmq.Exchange("mine", name="mine", vhost=pulumi.Config().get("vhost"), settings={"type": "topic"})
"""


def test_a_new_provider_takes_few_writes_and_the_users_resources_keep_their_checkpoints(site, tools):
    for org in (1, 2, 3):
        site.add_org(org, custom_action_deliver=True)
    with (site.dir / "__main__.py").open("a") as program:
        program.write(OWN_EXCHANGE)
    site.up(env=older_provider(site.dir / ".older", tools) | {"PULUMI_SKIP_CHECKPOINTS": "true"})
    log = site.dir / "runs"
    env = wrap_pulumi(site, f"""echo "skip=$PULUMI_SKIP_CHECKPOINTS $*" >> '{log}'""")

    site.orgpipes("deploy", env=env | KEEP_EVERY_WRITE)

    assert 0 < state_writes(site.dir) <= 20
    own, ours, whole = log.read_text().splitlines()
    assert own.startswith("skip= ") and "Exchange::mine" in own
    assert ours.startswith("skip=true ") and "--target" in ours and "mine" not in ours
    assert whole.startswith("skip= ") and "--target" not in whole
    state = site.state()
    assert len([each for each in state if each["type"] == "pulumi:providers:rabbitmq"]) == 1
    assert len(state) > 60
    assert [each["urn"] for each in state if "default_3_0_0" in str(each)] == []
