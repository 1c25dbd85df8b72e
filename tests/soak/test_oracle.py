"""The soak's own judgement, and the reach of its seeds. No server is needed."""

from tests.soak.history import History
from tests.soak.ledger import Copy, Ledger, Published
from tests.soak.steps import WEIGHTS, script_for


def ledger_with(*copies, queues=("cus.7.deliver",)):
    ledger = Ledger()
    ledger.published[ledger.next_number()] = Published(7, "org.7.deliver", frozenset(queues), step=3)
    ledger.copies += copies
    return ledger


ACKED = Copy(1, "cus.7.deliver", "acked in step 4", 7)
PARKED = Copy(1, "cus.7.deliver", "org.7.parked", 7)


def test_a_double_for_one_queue_does_not_hide_the_loss_for_another():
    verdict = ledger_with(ACKED, PARKED, queues=("cus.7.deliver", "wrk.7.sqs")).verdict()

    assert verdict.lost == ["message 1 (step 3, org.7.deliver) for wrk.7.sqs"]
    assert verdict.unexplained_doubles == [
        "message 1 (step 3, org.7.deliver) for cus.7.deliver: acked in step 4, org.7.parked"
    ]


def test_a_message_that_was_routed_to_no_known_queue_must_still_be_somewhere():
    assert ledger_with(queues=()).verdict().lost == ["message 1 (step 3, org.7.deliver) for any queue"]
    assert ledger_with(Copy(1, None, "orgpipes.unrouted", 7), queues=()).verdict().lost == []


def test_another_orgs_queue_is_no_keeping():
    verdict = ledger_with(Copy(1, "cus.7.deliver", "org.77.dead", 77)).verdict()

    assert verdict.misplaced == ["message 1 (step 3, org.7.deliver) is in org.77.dead"]


def test_an_interrupted_move_explains_one_double_of_its_own_org():
    ledger = ledger_with(ACKED, PARKED)
    ledger.allow_a_double(8)
    assert len(ledger.verdict().unexplained_doubles) == 1

    ledger.allow_a_double(7)
    assert (ledger.verdict().doubles, ledger.verdict().unexplained_doubles) == (1, [])

    ledger.copies.append(PARKED)
    assert len(ledger.verdict().unexplained_doubles) == 1


def test_a_seed_gives_the_same_steps_and_twenty_seeds_take_every_kind():
    assert repr(script_for(5, 30)) == repr(script_for(5, 30))
    taken = {step.name for seed in range(1, 21) for step in script_for(seed, 30).steps}
    assert taken == WEIGHTS.keys() - {"new_org_fails"} | {"fail_some"}
    assert all(hasattr(History, name) for name in taken)
