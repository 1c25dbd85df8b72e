"""Which queues are an org's."""

from orgpipes.topology.live import Live, LiveQueue
from orgpipes.topology.ownership import OrgQueues, queues_by_org
from orgpipes.topology.values import Binding, Policy


def broker(queues, bindings=(), policies=()):
    """`queues` gives each queue's dead-letter exchange."""
    return Live(
        "4.2.5",
        queues={
            name: LiveQueue((("x-dead-letter-exchange", exchange),) if exchange else ())
            for name, exchange in queues.items()
        },
        bindings=frozenset(Binding(source, queue, "#") for source, queue in bindings),
        policies=policies,
    )


def test_an_org_has_both_of_procas_loops_and_our_queues():
    live = broker(
        {
            "cus.1.deliver": "org.1.fail",
            "wrk.1.mtt": "org.1.mtt.fail",
            "org.1.fail": "org.1.retry",
            "org.1.mtt.fail": "org.1.mtt.retry",
            **dict.fromkeys(["org.1.parked", "org.1.dead", "cus.1.confirmed", "cus.11.old"]),
            **dict.fromkeys(["system.deliver", "orgpipes.unrouted", "wrk.mtt.test"]),
        },
        [("org.1.event", "system.deliver")],
    )
    assert queues_by_org(live)[1] == OrgQueues(
        work=["cus.1.confirmed", "cus.1.deliver", "wrk.1.mtt"],
        retrying=["org.1.fail", "org.1.mtt.fail"],
        parked=["org.1.dead", "org.1.parked"],
        shared=["orgpipes.unrouted", "system.deliver"],
    )


def test_the_wiring_of_a_hand_made_queue_outweighs_its_name():
    by_policy = Policy("own", "^mailer$", 0, (("dead-letter-exchange", "org.1.fail"),))
    live = broker(
        {"crm.2.sync": "org.1.fail", "cus.2.copy": None, "mailer": None},
        [("org.1.deliver", "cus.2.copy")],
        (by_policy,),
    )
    assert queues_by_org(live) == {1: OrgQueues(work=["crm.2.sync", "cus.2.copy", "mailer"])}


def test_a_queue_that_two_orgs_feed_is_nobodys_unless_one_of_them_names_it():
    live = broker(
        {"stats": None, "cus.2.deliver": "org.2.fail"},
        [("org.1.deliver", "stats"), ("org.2.deliver", "stats"), ("org.1.deliver", "cus.2.deliver")],
    )
    assert queues_by_org(live) == {
        1: OrgQueues(shared=["cus.2.deliver", "stats"]),
        2: OrgQueues(work=["cus.2.deliver"], shared=["stats"]),
    }
