"""Flags, settings and credentials that are valid, and probably not what was meant."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator

from orgpipes.checks.finding import Finding
from orgpipes.config.stack import Settings
from orgpipes.text import some
from orgpipes.topology import names
from orgpipes.topology.fleet import Fleet
from orgpipes.topology.live import Live
from orgpipes.topology.policies import catches_unrouted
from orgpipes.topology.safeguards import covered_exchanges, rival_policy
from orgpipes.topology.values import EVERYTHING, is_table_route

_WILDCARDS = {"*": r"\.[^.]*", "#": r"(\.[^.]*)*"}
_NO_PASSIVE_DECLARE = ("4.2.6", "4.3.0")  # these ask for the permission to configure


def doubtful_config(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    if other := settings.other_amqp_vhost():
        fact = f"is this stack's, but the AMQP URL names {other!r}."
        remedy = "If Proca uses that one, set `vhost`. If not, correct amqpUrl or AMQP_URL."
        yield Finding("vhost-mismatch", f"vhost {settings.vhost!r}", fact, remedy)
    for org in sorted(settings.orgs.keys() - fleet.orgs.keys()):
        fact = "configures an org that is not in the database."
        yield Finding("override-unused", f"orgs.{org}", fact, f"Run: pulumi config rm --path orgs.{org}", org)
    if live.users_hidden:
        fact = "are hidden from this broker user, so they are not checked, and a run that changes one fails."
        yield Finding("logins-hidden", "client logins", fact, "Deploy as a user with the administrator tag.")
    if live.version.partition("+")[0] in _NO_PASSIVE_DECLARE and any(t.logins for t in fleet.orgs.values()):
        fact = (
            "refuses a passive declare to the client logins, so a client that checks its queue cannot start."
        )
        yield Finding(
            "logins-cannot-declare", f"RabbitMQ {live.version}", fact, "Upgrade to the next release."
        )


def old_action_schemas(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    for org in fleet.database.orgs:
        if org.action_schema_version == 1 and (
            custom := [queue.name for queue in fleet.orgs[org.id].queues if queue.name.startswith("cus.")]
        ):
            yield Finding(
                "action-schema",
                some(custom),
                "gets messages of action schema 1, every one of which @proca/queue 6.3.0 rejects.",
                "Ask the org which client it runs. For that one, set its action_schema_version to 2.",
                org.id,
            )


def stale_standby(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    if reason := fleet.database.stale_reason:
        fact = f"is a standby that may be behind: {reason}. Routes are added, and nothing is removed."
        remedy = "Let it catch up, or point databaseUrl or DATABASE_URL at the primary."
        yield Finding("stale-standby", "the database", fact, remedy)


def unmatched_keys(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    """Report binding keys that no action can match. Events have other keys, so their queues are left out."""
    for org in sorted(settings.orgs.keys() & fleet.orgs.keys()):
        campaigns = fleet.database.campaign_names.get(org, ())
        for queue in settings.orgs[org].extra_queues:
            if not queue.exchanges or "event" in queue.exchanges:
                continue
            for key in queue.keys:
                if key != EVERYTHING and not _can_match(key, campaigns):
                    yield Finding(
                        "key-matches-nothing",
                        f"the key {key} of {queue.name}",
                        f"matches none of the org's campaigns ({some(campaigns) or 'it has none'}).",
                        "Routing keys are ACTION_TYPE.CAMPAIGN, so write *.CAMPAIGN for one campaign.",
                        org,
                    )


def _can_match(key: str, campaigns: Collection[str]) -> bool:
    """An action type can be any word, but one that is a campaign's name means the key is back to front."""
    words = key.split(".")
    pattern = re.compile("".join(_WILDCARDS.get(word) or re.escape(f".{word}") for word in words))
    action_types = {"petition", *(word for word in words if word not in _WILDCARDS)}.difference(campaigns)
    return any(pattern.fullmatch(f".{kind}.{campaign}") for kind in action_types for campaign in campaigns)


def uncaught(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    """Report where catchUnrouted is on and can have no effect."""
    if not settings.catch_unrouted:
        return
    if not fleet.catches_unrouted:
        fact = (
            "has no room under max-queues or another of the broker's limits, so what finds no route is lost."
        )
        yield Finding("safeguard-missing", names.UNROUTED, fact, "Raise the limit, and deploy again.")
        return
    exchanges = defaultdict(list)
    for org in fleet.orgs:
        for exchange in covered_exchanges(org):
            if rival := rival_policy(exchange, fleet.shared.policies, live):
                exchanges[rival.name].append(exchange)
    for policy, covered in exchanges.items():
        yield Finding(
            "safeguard-missing",
            f"policy {policy}",
            f"applies to {some(covered, 3)}, and is left in place, so ours catches nothing there.",
            f"Keep it off those exchanges, add alternate-exchange={names.UNROUTED} to one that covers only "
            "them, or set catchUnrouted to false.",
        )


def unrouted(fleet: Fleet, live: Live, settings: Settings) -> Iterator[Finding]:
    """Report the three ways in which Proca publishes to an exchange with no queue.

    Proca would unbind any route added for these, so they can only be reported.
    """
    bound = {route.source for route in fleet.routes()}
    bound |= live.other_sources | {binding.source for binding in live.bindings if not is_table_route(binding)}

    def check(org: int, stage: str, cause: str, remedy: str) -> Iterator[Finding]:
        exchange = names.exchange(org, stage)
        if org in fleet.orgs and exchange not in bound:
            fate = f"goes to {names.UNROUTED}" if catches_unrouted(exchange, live) else "vanishes"
            fact = f"has no queue, so what Proca sends there {fate}: {cause}."
            yield Finding("unrouted-confirm", exchange, fact, remedy, org)

    for page in fleet.database.placements:
        campaign = f"campaign {page.campaign_id} ({page.campaign_name})"
        if page.action_confirm:
            yield from check(
                page.org,
                "confirm.action",
                f"the org has a page in {campaign}, which has action_confirm",
                f"Turn custom_action_confirm on for org {page.org}, or action_confirm off for the campaign.",
            )
        if page.supporter_confirm and page.owner != page.org:
            yield from check(
                page.org,
                "confirm.supporter",
                f"the org has a partner page in {campaign}, which has supporter_confirm",
                f"Give org {page.org} supporter_confirm and an email backend, or custom_supporter_confirm.",
            )
    for org in fleet.database.orgs:
        if org.confirms_supporters:
            yield from check(
                org.id,
                "confirm.supporter",
                "supporter_confirm is on, with neither an email backend nor a custom queue",
                f"Give org {org.id} an email backend, or turn custom_supporter_confirm on.",
            )
