"""Write fleet.json and agent.json: python dashboards/generate.py [FOLDER]"""

import json
import sys
from pathlib import Path

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as styles
from grafana_foundation_sdk.models import dashboard as models
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

SOURCE = models.DataSourceRef(type_val="prometheus", uid="${datasource}")
# A series has `user` only from `governor serve --all-users`. Where it has none, matching and grouping by it do nothing.
WHERE_FROM = "instance, user"
ON = " on {{instance}} {{user}}"
EXPORTERS = 'up{job="governor",instance=~"$instance"}'
HOST = 'instance=~"$instance",user=~"$user"'
FLEET = HOST + ',pool=~"$pool"'
AGENT = FLEET + ',agent="$agent"'
KILLED = 'outcome!~"exited|cancelled"'
AGENT_URL = (
    "/d/governor-agent?var-agent=${__value.raw:percentencode}"
    "&${datasource:queryparam}&${instance:queryparam}&${user:queryparam}&${pool:queryparam}&${__url_time_range}"
)


def summed(expression: str, by: str | None = "") -> str:
    """Hosts and users stay apart, except in a grand total, for which `by` is None."""
    if by is None:
        return f"sum({expression})"
    return f"sum by ({', '.join(filter(None, (WHERE_FROM, by)))}) ({expression})"


def gauge(metric: str, where: str, by: str | None = "") -> str:
    return summed(f"governor_{metric}{{{where}}}", by)


def rate(metric: str, where: str, by: str = "") -> str:
    return summed(f"rate(governor_{metric}{{{where}}}[$__rate_interval])", by)


def count(metric: str, where: str, by: str | None = "") -> str:
    """Over the dashboard's time range. increase() extrapolates, so it is rounded."""
    return f"round({summed(f'increase(governor_{metric}{{{where}}}[$__range])', by)})"


def quantiles(metric: str) -> dict[str, str]:
    buckets = rate(f"{metric}_bucket", AGENT, "le")
    return {name: f"histogram_quantile({share}, {buckets})" for name, share in (("median", 0.5), ("95%", 0.95))}


def steps(*levels: tuple[float, str]) -> dashboard.ThresholdsConfig:
    thresholds = [models.Threshold(value=value, color=color) for value, color in ((None, "green"), *levels)]
    return dashboard.ThresholdsConfig().mode(models.ThresholdsMode.ABSOLUTE).steps(thresholds)


def query(expression: str, ref_id: str = "A") -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(SOURCE).ref_id(ref_id).expr(expression)


def number(title: str, about: str, expression: str, unit: str = "short", alarming: bool = False) -> stat.Panel:
    panel = stat.Panel().title(title).description(about).datasource(SOURCE).unit(unit).span(3).height(4)
    panel.reduce_options(common.ReduceDataOptions().calcs(["lastNotNull"])).graph_mode(styles.BigValueGraphMode.NONE)
    return panel.thresholds(steps((1, "red")) if alarming else steps()).with_target(query(expression).instant())


def graph(title: str, about: str, lines: dict[str, str], unit: str, span: int = 12) -> timeseries.Panel:
    panel = timeseries.Panel().title(title).description(about).datasource(SOURCE).unit(unit).min(0).span(span).height(8)
    legend = common.VizLegendOptions().show_legend(True).display_mode(styles.LegendDisplayMode.LIST)
    panel.legend(legend.placement(styles.LegendPlacement.BOTTOM)).fill_opacity(10)
    for ref_id, (name, expression) in zip("ABCD", lines.items(), strict=False):
        panel.with_target(query(expression, ref_id).legend_format(name + ON).range())
    return panel


def fullness(title: str, about: str, lines: dict[str, str], span: int = 12) -> timeseries.Panel:
    line = common.GraphThresholdsStyleConfig().mode(styles.GraphTresholdsStyleMode.DASHED)
    panel = graph(title, about, lines, "percentunit", span)
    return panel.axis_soft_max(1).thresholds(steps((0.9, "red"))).thresholds_style(line)


def listing(title: str, about: str, expression: str, column: str, span: int = 12) -> table.Panel:
    panel = table.Panel().title(title).description(about).datasource(SOURCE).span(span).height(8).no_value("none")
    panel.with_target(query(expression).instant().format(PromQueryFormat.TABLE))
    columns = {"excludeByName": {"Time": True}, "renameByName": {"Value": column}}
    panel.with_transformation(models.DataTransformerConfig(id_val="organize", options=columns))
    panel.sort_by([common.TableSortByFieldState().display_name(column).desc(True)])
    link = [{"title": "This agent's dashboard", "url": AGENT_URL}]
    return panel.override_by_name("agent", [models.DynamicConfigValue(id_val="links", value=link)])


def choice(name: str, where: str, many: bool = True) -> dashboard.QueryVariable:
    variable = dashboard.QueryVariable(name).id(name).label(name.capitalize()).datasource(SOURCE)
    variable.query(f"label_values({where}, {name})").sort(models.VariableSort.ALPHABETICAL_ASC)
    variable.refresh(models.VariableRefresh.ON_TIME_RANGE_CHANGED)
    if many:  # ".*" also takes in the series that have no pool or no user
        everything = models.VariableOption(selected=True, text="All", value="$__all")
        variable.multi(True).include_all(True).all_value(".*").current(everything)
    return variable


def board(name: str, rows: dict[str, list], *own_variables: dashboard.QueryVariable) -> dashboard.Dashboard:
    built = dashboard.Dashboard(f"Governor: {name}").uid(f"governor-{name}").tags(["governor"])
    built.time("now-1h", "now").refresh("30s").tooltip(models.DashboardCursorSync.CROSSHAIR)
    others = dashboard.DashboardLink("Governor").type(models.DashboardLinkType.DASHBOARDS).tags(["governor"])
    built.link(others.include_vars(True).keep_time(True))
    source = dashboard.DatasourceVariable("datasource").id("datasource").label("Data source")
    # This is the one in provisioning/. Where there is none such, Grafana takes its first Prometheus.
    provisioned = models.VariableOption(selected=True, text="Prometheus (Governor)", value="governor-prometheus")
    built.with_variable(source.type("prometheus").current(provisioned))
    for variable in (
        choice("instance", "governor_records_missed_total"),
        choice("user", 'governor_records_missed_total{instance=~"$instance"}'),
        choice("pool", f"governor_runs_active{{{HOST}}}"),
        *own_variables,
    ):
        built.with_variable(variable)
    ids = iter(range(1, 1000))
    for title, panels in rows.items():
        built.with_row(dashboard.Row(title).id(next(ids)))
        for panel in panels:
            built.with_panel(panel.id(next(ids)))
    return built


def headline(where: str) -> list[stat.Panel]:
    return [
        number("Live runs", "Now.", gauge("runs_active", where, None)),
        number("Memory in use", "By the live runs and sandboxes.", gauge("memory_bytes", where, None), "bytes"),
        number("Runs ended", "In the time range.", count("runs_total", where, None)),
        number(
            "Runs killed",
            "In the time range: ended neither by themselves nor on request.",
            count("runs_total", f"{where},{KILLED}", None),
            alarming=True,
        ),
    ]


def endings(where: str, by: str) -> list:
    return [
        listing(
            "Killed, and why",
            "Runs in the time range that did not end by themselves. `governor history` has each one's message.",
            count("runs_total", f'{where},outcome!="exited"', f"{by}, outcome") + " > 0",
            "Runs",
            span=8,
        ),
        listing(
            "Limits hit",
            "In the time range, fatally or not. The owner says whose limit it was.",
            count("limit_hits_total", where, f"{by}, limit, owner") + " > 0",
            "Hits",
            span=8,
        ),
        graph(
            "Runs ending",
            "A minute, by outcome.",
            {"{{outcome}}": f"60 * {rate('runs_total', where, 'outcome')} > 0"},
            "opm",
            span=8,
        ).show_points(styles.VisibilityMode.ALWAYS),
    ]


def fleet() -> dashboard.Dashboard:
    def top(expression: str) -> dict[str, str]:
        return {"{{agent}}": f"topk(10, {expression})"}

    def top_groups(expression: str) -> dict[str, str]:
        labelled = f'label_replace({expression}, "group", "$1", "agent", "([^/]*).*")'
        return {"{{group}}": f"topk(10, {summed(labelled, 'group')})"}

    def pool_share(use: str, limit: str) -> dict[str, str]:
        return {"{{pool}}": f"governor_pool_{use}{{{FLEET}}} / governor_pool_{limit}{{{FLEET}}}"}

    nearest = listing(
        "Nearest to a limit",
        "Use over limit, of each agent's live run that is nearest to it.",
        f"topk(20, max by ({WHERE_FROM}, agent, pool, limit) (governor_limit_usage_ratio{{{FLEET}}}))",
        "Used",
    )
    bar = {"cellOptions": {"type": "gauge", "mode": "basic"}}
    nearest.unit("percentunit").min(0).max(1).thresholds(steps((0.8, "orange"), (0.95, "red")))
    nearest.override_by_name("Used", [models.DynamicConfigValue(f"custom.{key}", value) for key, value in bar.items()])
    stalls = f"topk(10, {rate('stall_seconds_total', FLEET, 'agent, resource')})"
    waits = f"histogram_quantile(0.95, {rate('pool_wait_seconds_bucket', FLEET, 'pool, le')})"
    sizes = {"reserved": "memory_reserved_bytes", "lent": "memory_lent_bytes", "used": "memory_bytes"}
    promises = {"{{pool}}: " + name: gauge(f"pool_{metric}", FLEET, "pool") for name, metric in sizes.items()}
    open_sandboxes = gauge("sandboxes_active", FLEET, "agent")
    by_group = "The ten largest. Agents that are named GROUP/NAME, as a compose project's containers are, are summed."
    rows = {
        "Overview": [
            number("Exporters down", "The row Hosts names them.", f"sum(1 - {EXPORTERS})", alarming=True),
            *headline(FLEET),
            number("Waiting now", "In pools' queues.", gauge("pool_waiting", FLEET, None)),
            number("Failed starts", "In the time range.", count("start_failures_total", HOST, None), alarming=True),
            number(
                "Runs not counted",
                "They left the capped history before the service read them.",
                count("records_missed_total", HOST, None),
                alarming=True,
            ),
        ],
        "Who is near a limit?": [
            nearest,
            graph("Memory", "The ten largest agents.", top(gauge("memory_bytes", FLEET, "agent")), "bytes"),
        ],
        "Who was killed, and why?": endings(FLEET, "agent, pool"),
        "Who is throttled?": [
            graph("CPU", "Cores in use.", top(rate("cpu_seconds_total", FLEET, "agent")), "short", span=8),
            graph(
                "Throttled",
                "Seconds a second for which cpu_cores held the agent back. Needs a cgroup backend.",
                top(rate("cpu_throttled_seconds_total", FLEET, "agent")),
                "short",
                span=8,
            ),
            graph("Stalled", "Seconds a second spent waiting.", {"{{agent}}: {{resource}}": stalls}, "short", span=8),
        ],
        "Is a pool full?": [
            fullness("Pool memory", "Use over the ceiling.", pool_share("memory_bytes", "memory_limit_bytes")),
            fullness("Pool tasks", "Use over the ceiling.", pool_share("tasks", "tasks_limit")),
        ],
        "Who is waiting?": [
            graph("Waiting", "In each pool's queue.", {"{{pool}}": gauge("pool_waiting", FLEET, "pool")}, "short"),
            graph(
                "Time in the queue", "Of those admitted: the 95th percentile, from buckets.", {"{{pool}}": waits}, "s"
            ),
        ],
        "Who is held for memory?": [
            graph(
                "Held", "Frozen until their pool can lend.", top(gauge("runs_held", FLEET, "agent")), "short", span=8
            ),
            graph("Time held", "Seconds a second.", top(rate("held_seconds_total", FLEET, "agent")), "short", span=8),
            graph("Reserved, lent and used", "Of each pool's memory.", promises, "bytes", span=8),
        ],
        "Sandboxes and the network": [
            graph("Sandboxes", "Open ones, of the ten agents with the most.", top(open_sandboxes), "short"),
            listing(
                "Connections refused",
                "By the proxy, in the time range. `governor show` names the hosts.",
                count("network_denials_total", FLEET, "agent, pool") + " > 0",
                "Refused",
            ),
        ],
        "Compose projects and other groups": [
            graph("Memory by group", by_group, top_groups(gauge("memory_bytes", FLEET, "agent")), "bytes"),
            graph("CPU by group", by_group, top_groups(rate("cpu_seconds_total", FLEET, "agent")), "short"),
        ],
        "Hosts": [
            listing(
                "Exporters that are down",
                "Their limits still hold, but their runs are missing from every other panel.",
                f"count by (instance) ({EXPORTERS} == 0)",
                "Down",
            ),
            graph("Live runs by host", "And by user.", {"runs": gauge("runs_active", FLEET)}, "short"),
            graph(
                "Starts",
                "A minute, by backend. Starts on `portable` where none are expected mean that a host fell back.",
                {
                    "{{backend}}": f"60 * {rate('starts_total', HOST, 'backend')}",
                    "{{backend}}, failed": f"60 * {rate('start_failures_total', HOST, 'backend')} > 0",
                },
                "opm",
            ),
            graph("Written", "To storage.", top(rate("written_bytes_total", FLEET, "agent")), "Bps"),
        ],
    }
    return board("fleet", rows)


def agent() -> dashboard.Dashboard:
    def beside_limit(use: str, limit: str) -> dict[str, str]:
        return {"in use": gauge(use, AGENT), "limit": gauge(limit, AGENT)}

    ratios = {"{{limit}}": f"max by ({WHERE_FROM}, limit) (governor_limit_usage_ratio{{{AGENT}}})"}
    cpu = {"cores in use": rate("cpu_seconds_total", AGENT), "throttled": rate("cpu_throttled_seconds_total", AGENT)}
    stalls = {"{{resource}}": rate("stall_seconds_total", AGENT, "resource")}
    held = {"runs": gauge("runs_held", AGENT), "time": rate("held_seconds_total", AGENT)}
    summed_up = "Summed over the live runs and sandboxes."
    rows = {
        "Overview": [panel.span(6) for panel in headline(AGENT)],
        "Is it near a limit?": [
            fullness("Share of each limit", "Of the live run that is nearest to it.", ratios, span=8),
            graph("Memory", summed_up, beside_limit("memory_bytes", "memory_limit_bytes"), "bytes", span=8),
            graph("Tasks", summed_up, beside_limit("tasks", "tasks_limit"), "short", span=8),
        ],
        "Was it killed, and why?": endings(AGENT, "pool"),
        "Is it throttled?": [
            graph("CPU", "Throttled is in seconds a second, and needs a cgroup backend.", cpu, "short", span=8),
            graph("Stalled", "Seconds a second spent waiting.", stalls, "short", span=8),
            graph("Written", "To storage.", {"written": rate("written_bytes_total", AGENT)}, "Bps", span=8),
            graph("Held", "Runs that wait for memory, and the seconds a second that they waited.", held, "short", 24),
        ],
        "What do its runs need?": [
            graph("Running time", "Estimated from buckets.", quantiles("run_duration_seconds"), "s", span=8),
            graph("Peak memory", "Estimated from buckets.", quantiles("run_memory_peak_bytes"), "bytes", span=8),
            graph("Sandboxes", "Open ones.", {"open": gauge("sandboxes_active", AGENT)}, "short", span=8),
        ],
    }
    return board("agent", rows, choice("agent", f"governor_runs_active{{{FLEET}}}", many=False))


if __name__ == "__main__":
    folder = Path(sys.argv[1]) if len(sys.argv) > 1 else Path(__file__).parent
    for view in (fleet, agent):
        text = json.dumps(view().build(), cls=JSONEncoder, indent=2, sort_keys=True)
        (folder / f"{view.__name__}.json").write_text(text + "\n")
