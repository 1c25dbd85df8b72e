"""Builds the Grafana dashboard that `orgpipes init` writes. After a change, run: python dashboard/build.py"""

from pathlib import Path

from grafana_foundation_sdk.builders import bargauge, common, dashboard, prometheus, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models.common import DataSourceRef, LegendDisplayMode, VizOrientation
from grafana_foundation_sdk.models.dashboard import DashboardCursorSync, VariableRefresh, VariableSort

TARGET = Path(__file__).parents[1] / "orgpipes/templates/dashboard.json"
PROMETHEUS = DataSourceRef(type_val="prometheus", uid="${prometheus}")
WORST = 10
ORG = '{org="$org"}'
NOT_NOTES = 'level!="note"'


def once(series: str) -> str:
    """Count a series once, however many watchers report it."""
    return f"max without (instance) ({series})"


def per_minute(counter: str) -> str:
    return f"60 * {once(f'rate({counter}[$__rate_interval])')}"


def with_names(by_org: str) -> str:
    """Add the label `name`. An org that has left the database has none, and is still listed."""
    named = "max by (org, name) (orgpipes_org_info)"
    return f"({by_org}) * on (org) group_left (name) topk by (org) (1, {named}) or on (org) ({by_org})"


def worst_orgs(title: str, description: str, series: str) -> bargauge.Panel:
    query = f"sort_desc(topk({WORST}, {with_names(f'sum by (org) ({series}) > 0')}))"
    return (
        bargauge.Panel()
        .title(title)
        .description(description)
        .datasource(PROMETHEUS)
        .with_target(
            prometheus.Dataquery().ref_id("A").expr(query).instant().legend_format("{{org}} {{name}}")
        )
        .reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"]))
        .display_name("${__field.labels.org} ${__field.labels.name}")  # or a single bar has no name
        .orientation(VizOrientation.HORIZONTAL)
        .decimals(0)
        .min(0)
        .no_value("none")
        .span(8)
        .height(8)
    )


def over_time(title: str, description: str, queries: dict[str, str]) -> timeseries.Panel:
    """`queries` goes by legend."""
    panel = (
        timeseries.Panel()
        .title(title)
        .description(description)
        .datasource(PROMETHEUS)
        .legend(common.VizLegendOptions().show_legend(True).display_mode(LegendDisplayMode.LIST))
        .interval("1m")  # the watcher reads the broker's counts every 30 s
        .min(0)
        .span(8)
        .height(8)
    )
    for letter, (legend, query) in zip("ABC", queries.items(), strict=False):
        panel.with_target(prometheus.Dataquery().ref_id(letter).expr(query).range().legend_format(legend))
    return panel


def fleet_panels() -> list[bargauge.Panel | timeseries.Panel]:
    return [
        worst_orgs("Most queued", "Messages in the org's work queues.", once("orgpipes_waiting_messages")),
        worst_orgs("Most retrying", "Messages in the org's fail queue.", once("orgpipes_retrying_messages")),
        worst_orgs("Most parked", "Messages that nothing retries.", once("orgpipes_parked_messages")),
        worst_orgs(
            "Most rejected in the last hour",
            "Deliveries that ended without an ack.",
            once("increase(orgpipes_rejected_messages_total[1h])"),
        ),
        worst_orgs(
            "Most findings",
            "What `orgpipes verify` would report, without its notes.",
            once(f'orgpipes_org_findings{{org!="",{NOT_NOTES}}}'),
        ),
        over_time(
            "What the watcher can read",
            "1 while a source can be read. At 0, a gap in another panel means unknown, not zero.",
            {"{{source}}": "min by (source) (orgpipes_source_up)"},
        ),
    ]


def org_panels() -> list[timeseries.Panel]:
    return [
        over_time(
            "Published a minute",
            "What Proca sent to each of the org's exchanges, whether or not it had a route.",
            {"{{stage}}": per_minute(f"orgpipes_published_messages_total{ORG}")},
        ),
        over_time(
            "Acked a minute",
            "What the consumer of each work queue has finished.",
            {"{{queue}}": per_minute(f"orgpipes_acked_messages_total{ORG}")},
        ),
        over_time(
            "Rejected a minute",
            "Deliveries that ended without an ack: rejected, requeued, or held by a consumer that crashed.",
            {"{{queue}}": per_minute(f"orgpipes_rejected_messages_total{ORG}")},
        ),
        over_time(
            "Queued",
            "Messages in each work queue.",
            {"{{queue}}": once(f"orgpipes_waiting_messages{ORG}")},
        ),
        over_time(
            "Consumers",
            "Nothing leaves a queue that has none.",
            {"{{queue}}": once(f"orgpipes_consumers{ORG}")},
        ),
        over_time(
            "Retrying, parked and unrouted",
            "Messages that are in none of the org's work queues.",
            {word: once(f"orgpipes_{word}_messages{ORG}") for word in ("retrying", "parked", "unrouted")},
        ),
        over_time(
            "Dead letters",
            "Parked by RabbitMQ itself, because of a work queue's limit.",
            {"{{cause}}": once(f"orgpipes_dead_letters{ORG}")},
        ),
        over_time(
            "Findings",
            "`orgpipes verify --org` gives each one's remedy.",
            {"{{code}}": once(f'orgpipes_org_findings{{org="$org",{NOT_NOTES}}}')},
        ),
    ]


def build() -> str:
    org_by_name = (
        dashboard.QueryVariable("org")
        .label("Org")
        .datasource(PROMETHEUS)
        .query("query_result(max by (name, org) (orgpipes_org_info))")
        .regex('/name="(?<text>.*)", ?org="(?<value>[0-9]+)"/')
        .refresh(VariableRefresh.ON_DASHBOARD_LOAD)
        .sort(VariableSort.ALPHABETICAL_CASE_INSENSITIVE_ASC)
    )
    board = (
        dashboard.Dashboard("orgpipes")
        .uid("orgpipes")
        .description("The fleet's worst orgs, and one org over time. From `orgpipes watch --metrics`.")
        .time("now-2d", "now")
        .refresh("1m")
        .tooltip(DashboardCursorSync.CROSSHAIR)
        .with_variable(dashboard.DatasourceVariable("prometheus").label("Prometheus").type("prometheus"))
        .with_variable(org_by_name)
    )
    number = 0
    for title, panels in (("The worst orgs", fleet_panels()), ("Org ${org:text}", org_panels())):
        board.with_row(dashboard.Row(title).id(number := number + 1))
        for panel in panels:
            board.with_panel(panel.id(number := number + 1))
    return JSONEncoder(indent=2, sort_keys=True).encode(board.build()) + "\n"


if __name__ == "__main__":
    TARGET.write_text(build())
