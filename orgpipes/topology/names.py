"""Broker names. Proca fixes those of exchanges and queues; policies and logins are ours."""

import re

from orgpipes.routes import table_queues

SYSTEM_QUEUE = "system.deliver"
DEFAULT_POLICY = "orgpipes-retry"
NO_DELAY_POLICY = "orgpipes-retry-none"
LOGIN_TAG = "orgpipes"
UNROUTED = "orgpipes.unrouted"  # both the alternate exchange and the queue behind it
UNROUTED_POLICY = "orgpipes-unrouted"
RECORDS = "orgpipes.records"  # an exchange whose binding keys hold what orgpipes must remember
RECORDS_COPY = "orgpipes.records.copy"  # holds them while that exchange is made anew
# An earlier release passed all orgs' dead letters through these two, in this order.
OLD_DEAD_EXCHANGES = ("orgpipes.dead.filter", "orgpipes.dead")
DEAD_POLICY = "orgpipes-dead"
LIMIT_MARKER = "orgpipes.retry-limit."  # begins the name of an empty queue that a limiting watcher holds

STAGES = ("confirm.supporter", "confirm.action", "deliver", "event")

_OWNED = re.compile(r"(?:org|wrk|cus)\.(0|[1-9][0-9]*)\.")
_POLICY = re.compile(rf"{DEFAULT_POLICY}(-none|(-[0-9]+s)?(-[0-9]+)?)")
_LOGIN = re.compile(r"-org-(?P<org>[0-9]+)(-login-(?P<number>[0-9]+))?$")


def exchange(org: int, stage: str) -> str:
    return f"org.{org}.{stage}"


def fail(org: int) -> str:
    """Both the dead-letter exchange and the queue behind it."""
    return f"org.{org}.fail"


def retry(org: int) -> str:
    return f"org.{org}.retry"


def parked(org: int) -> str:
    return f"org.{org}.parked"


def dead(org: int) -> str:
    """Both the exchange and the queue for what RabbitMQ took out of a work queue with no rejection."""
    return f"org.{org}.dead"


def is_for_dead_letters(name: str) -> bool:
    is_shared = name.startswith(DEAD_POLICY) or name in OLD_DEAD_EXCHANGES
    return is_shared or (name.endswith(".dead") and name == dead(org_of(name) or 0))


def overdue(org: int) -> str:
    """Name the queue in which a killed run of the first release may have left messages with no way back."""
    return f"org.{org}.overdue"


def org_of(name: str) -> int | None:
    """The org id in an exchange's or a queue's name. It does not make the object ours."""
    match = _OWNED.match(name)
    return int(match[1]) if match else None


def is_fail_queue(name: str) -> bool:
    return re.fullmatch(r"org\.[0-9]+\.fail", name) is not None


def is_table_queue(name: str) -> bool:
    """Whether this is one of the worker and custom queues that the route table gives some org."""
    org = org_of(name)
    return org is not None and name in table_queues(org)


def is_extra_queue(name: str) -> bool:
    """Whether a wanted queue comes from the config, so that Proca's own routes can do without it."""
    return name.startswith(("cus.", "wrk.")) and not is_table_queue(name)


def is_default_policy(name: str) -> bool:
    """Tell whether this is a part of the default delay's policy."""
    return re.fullmatch(rf"{DEFAULT_POLICY}(-[0-9]+)?", name) is not None


def is_our_policy(name: str) -> bool:
    return _POLICY.fullmatch(name) is not None


def login(vhost: str, org: int, number: int = 1) -> str:
    """Name one of an org's client logins. Users are shared by all vhosts, so the name holds the vhost."""
    first = f"{vhost.replace('/', '_')}-org-{org}"
    return first if number == 1 else f"{first}-login-{number}"


def login_number(name: str) -> int:
    match = _LOGIN.search(name)
    return int(match["number"] or 1) if match else 1


def org_of_login(vhost: str, name: str) -> int | None:
    match = _LOGIN.search(name)
    if match and name == login(vhost, int(match["org"]), login_number(name)):
        return int(match["org"])
    return None
