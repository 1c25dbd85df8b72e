"""The three ways in which Proca publishes to an exchange with no queue, and whether that is caught.

Proca would unbind any route added for these, so they can only be reported.
"""

from collections import defaultdict
from collections.abc import Iterator

from orgpipes.checks.finding import Finding
from orgpipes.settings.stack import Settings
from orgpipes.text import some
from orgpipes.topology import names
from orgpipes.topology.fleet import Fleet
from orgpipes.topology.live import Live
from orgpipes.topology.matching import catches_unrouted
from orgpipes.topology.routes import is_table_route
from orgpipes.topology.unrouted import covered_exchanges, rival_policy


def uncaught(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    """Report where catchUnrouted is on and can have no effect."""
    if not settings.catch_unrouted:
        return
    if not fleet.catches_unrouted:
        fact = (
            "has no room under max-queues or another of the broker's limits, so what finds no route is lost."
        )
        yield Finding("unrouted-not-caught", names.UNROUTED, fact, "Raise the limit, and deploy again.")
        return
    exchanges = defaultdict(list)
    for org in fleet.orgs:
        for exchange in covered_exchanges(org):
            if rival := rival_policy(exchange, live):
                exchanges[rival.name].append(exchange)
    for policy, covered in exchanges.items():
        yield Finding(
            "unrouted-not-caught",
            f"policy {policy}",
            f"applies to {some(covered, 3)}, and is left in place, so ours catches nothing there.",
            f"Keep it off those exchanges, add alternate-exchange={names.UNROUTED} to one that covers only "
            "them, or set catchUnrouted to false.",
        )


def unrouted(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    bound = {route.source for route in fleet.routes()}
    bound |= live.other_sources | {binding.source for binding in live.bindings if not is_table_route(binding)}

    def check(code: str, org: int, stage: str, cause: str, remedy: str) -> Iterator[Finding]:
        exchange = names.exchange(org, stage)
        if org in fleet.orgs and exchange not in bound:
            fate = f"goes to {names.UNROUTED}" if catches_unrouted(exchange, live) else "vanishes"
            fact = f"has no queue, so what Proca sends there {fate}: {cause}."
            yield Finding(code, exchange, fact, remedy, org)

    for page in fleet.database.placements:
        campaign = f"campaign {page.campaign_id} ({page.campaign_name})"
        if page.action_confirm:
            yield from check(
                "unrouted-action-confirm",
                page.org,
                "confirm.action",
                f"the org has a page in {campaign}, which has action_confirm",
                f"Turn custom_action_confirm on for org {page.org}, or action_confirm off for the campaign.",
            )
        if page.supporter_confirm and page.owner != page.org:
            yield from check(
                "unrouted-partner-confirm",
                page.org,
                "confirm.supporter",
                f"the org has a partner page in {campaign}, which has supporter_confirm",
                f"Give org {page.org} supporter_confirm and an email backend, or custom_supporter_confirm.",
            )
    for org in fleet.database.orgs:
        if org.confirms_supporters:
            yield from check(
                "unrouted-supporter-confirm",
                org.id,
                "confirm.supporter",
                "supporter_confirm is on, with neither an email backend nor a custom queue",
                f"Give org {org.id} an email backend, or turn custom_supporter_confirm on.",
            )
