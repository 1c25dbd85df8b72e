"""An org's flags and the routes that they ask for, spelled out here and not taken from the product."""

CHOICES = {
    "email": (None, "ses"),
    "push": (None, "sqs", "webhook"),
    "event": (None, "sqs", "webhook"),
    "supporter_confirm": (False, True),
    "custom_supporter_confirm": (False, True),
    "custom_action_confirm": (False, True),
    "custom_action_deliver": (False, True),
    "custom_event_deliver": (False, True),
}
ALL_OFF = {flag: values[0] for flag, values in CHOICES.items()}
STAGES = ("confirm.supporter", "confirm.action", "deliver", "event")
TABLE = (
    ("confirm.supporter", "wrk.N.email.supporter", {"email": "ses", "supporter_confirm": True}),
    ("confirm.supporter", "cus.N.confirm.supporter", {"custom_supporter_confirm": True}),
    ("confirm.action", "cus.N.confirm.action", {"custom_action_confirm": True}),
    ("deliver", "wrk.N.email.supporter", {"email": "ses"}),
    ("deliver", "wrk.N.sqs", {"push": "sqs"}),
    ("deliver", "wrk.N.webhook", {"push": "webhook"}),
    ("deliver", "cus.N.deliver", {"custom_action_deliver": True}),
    ("event", "wrk.N.sqs", {"event": "sqs"}),
    ("event", "wrk.N.webhook", {"event": "webhook"}),
    ("event", "cus.N.deliver", {"custom_event_deliver": True}),
)


def rows_for(flags):
    """The stage and queue of each row of the table that these flags ask for."""
    return [(stage, queue) for stage, queue, needs in TABLE if needs.items() <= flags.items()]


def routes_for(orgs):
    """The exchange and queue of each route. `orgs` has each org's flags by its id."""
    return {route(org, *row) for org, flags in orgs.items() for row in rows_for(flags)}


def route(org, stage, queue):
    return f"org.{org}.{stage}", queue.replace("N", str(org))


def org_of(name):
    """The id in the name of an exchange or queue, if it has one."""
    kind, _, rest = name.partition(".")
    number = rest.partition(".")[0]
    return int(number) if kind in ("org", "cus", "wrk") and number.isdigit() else None


def is_work_queue(name):
    return name.startswith(("cus.", "wrk."))
