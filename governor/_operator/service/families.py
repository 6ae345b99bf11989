"""The metrics' names, help and labels."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import accumulate

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from governor._operator.service.totals import BUCKETS, Labels
from governor._operator.state_folders.readings import (
    FIELD_OF,
    Reading,
    Status,
    count_held,
    is_sandbox,
    run_readings,
    sum_known,
    with_commands,
)

_AGENT = ("agent", "pool")
# Each counter's short name in `Totals` maps to its metric's name, help text and labels.
_COUNTERS = {
    "runs": ("runs", "Runs that have ended, by why.", (*_AGENT, "outcome")),
    "hits": ("limit_hits", "Times that a limit was touched, fatally or not.", (*_AGENT, "limit", "owner")),
    "cpu": ("cpu_seconds", "CPU time of past and live runs.", _AGENT),
    "throttled": ("cpu_throttled_seconds", "Time for which cpu_cores held runs back.", _AGENT),
    "written": ("written_bytes", "Bytes that past and live runs wrote to storage.", _AGENT),
    "stall": ("stall_seconds", "Time for which runs waited for a resource.", (*_AGENT, "resource")),
    "held": ("held_seconds", "Time for which runs were frozen, waiting for their pool to lend memory.", _AGENT),
    "denials": ("network_denials", "Connections that the proxy refused, in runs that have ended.", _AGENT),
    "starts": ("starts", "Runs that started.", ("backend",)),
    "start_failures": ("start_failures", "Runs that this host could not start.", ("backend",)),
    "missed": ("records_missed", "Runs that left the capped history before they were counted.", ()),
}
_HISTOGRAMS = {
    "duration": ("run_duration_seconds", "Running time of runs that have ended."),
    "memory_peak": ("run_memory_peak_bytes", "Peak memory of runs that have ended."),
}
_BOUNDS = {short: [*map(floatToGoString, bounds), "+Inf"] for short, bounds in BUCKETS.items()}
# Each limit maps to the name of the metric for its use, that of the metric for the limit, and what they count.
_GAUGES = {
    "memory": ("memory_bytes", "memory_limit_bytes", "memory"),
    "pids": ("tasks", "tasks_limit", "processes and threads"),
}
_PROMISES = {
    "reserved": "The memory that the pool has promised its runs and sandboxes.",
    "lent": "The memory that they have borrowed beyond that.",
}


def counter_families(agents: dict[Labels, dict[str, float]], host: dict[str, float]) -> Iterator[Metric]:
    families = {
        short: CounterMetricFamily(f"governor_{name}_total", summary, labels=labels)
        for short, (name, summary, labels) in _COUNTERS.items()
    }
    for labels, values in (*agents.items(), ((), host)):
        for key, value in values.items():
            short, *own_labels = key.split()
            if short in families:
                families[short].add_metric([*labels, *own_labels], value)
    yield from families.values()


def histogram_families(agents: dict[Labels, dict[str, float]]) -> Iterator[Metric]:
    for short, (name, summary) in _HISTOGRAMS.items():
        family = HistogramMetricFamily(f"governor_{name}", summary, labels=_AGENT)
        for labels, values in agents.items():
            _add_histogram(family, labels, short, values)
        yield family


def queue_families(waiting: dict[str, int], host: dict[str, float]) -> Iterator[Metric]:
    gauge = GaugeMetricFamily("governor_pool_waiting", "Runs and sandboxes in the pool's queue.", labels=["pool"])
    for pool, count in waiting.items():
        gauge.add_metric([pool], count)
    waits = HistogramMetricFamily("governor_pool_wait_seconds", "Time in the queue of those admitted.", labels=["pool"])
    for pool in (key.removeprefix("wait sum ") for key in host if key.startswith("wait sum ")):
        _add_histogram(waits, (pool,), "wait", host, " " + pool)
    yield from (gauge, waits)


def _add_histogram(
    family: HistogramMetricFamily, labels: tuple[str, ...], short: str, values: dict[str, float], suffix: str = ""
) -> None:
    bounds = _BOUNDS[short]
    counts = accumulate(values[f"{short} {index}{suffix}"] for index in range(len(bounds)))
    family.add_metric(labels, list(zip(bounds, counts, strict=True)), values[f"{short} sum{suffix}"])


def live_families(entries_by_agent: dict[Labels, list[Status]]) -> Iterator[Metric]:
    """Yield the gauges of the live runs and sandboxes.

    A sandbox's memory and tasks count once, as a whole. Its commands count as active runs, and in the usage ratios.
    """
    active = GaugeMetricFamily("governor_runs_active", "Live runs, and commands in sandboxes.", labels=_AGENT)
    held = GaugeMetricFamily("governor_runs_held", "Runs that are frozen until their pool has memory.", labels=_AGENT)
    sandboxes = GaugeMetricFamily("governor_sandboxes_active", "Open sandboxes.", labels=_AGENT)
    ratios = GaugeMetricFamily(
        "governor_limit_usage_ratio",
        "Use over limit, of the live run that is nearest to it.",
        labels=(*_AGENT, "limit"),
    )
    sums: dict[tuple[str, ...], dict[str, Reading]] = {}
    for labels, entries in entries_by_agent.items():
        active.add_metric(labels, sum(not is_sandbox(status) for status in with_commands(entries)))
        held.add_metric(labels, sum(map(count_held, entries)))
        sandboxes.add_metric(labels, sum(map(is_sandbox, entries)))
        readings = [run_readings(entry) for entry in entries]
        sums[labels] = {limit: _summed([reading[limit] for reading in readings]) for limit in _GAUGES}
        readings += [run_readings(command) for entry in entries for command in entry.get("commands", ())]
        for limit in FIELD_OF:
            if known := [ratio for reading in readings if (ratio := reading[limit].ratio) is not None]:
                ratios.add_metric([*labels, limit], max(known))
    yield from (active, held, sandboxes, ratios)
    yield from _use_and_limit("governor", "the agent's runs and sandboxes", _AGENT, sums)


def pool_families(pools: dict[str, dict[str, Reading]]) -> Iterator[Metric]:
    yield from _use_and_limit("governor_pool", "the pool", ("pool",), {(name,): use for name, use in pools.items()})
    for short, summary in _PROMISES.items():
        gauge = GaugeMetricFamily(f"governor_pool_memory_{short}_bytes", summary, labels=["pool"])
        for name, use in pools.items():
            if (size_bytes := use[short].used) is not None:
                gauge.add_metric([name], size_bytes)
        yield gauge


def merged(by_user: dict[str, list[Metric]]) -> list[Metric]:
    """Merge the users' metrics into one family for each name, and give every series a `user` label."""
    families: dict[str, Metric] = {}
    for user, metrics in by_user.items():
        for metric in metrics:
            for sample in metric.samples:
                sample.labels["user"] = user
            if families.setdefault(metric.name, metric) is not metric:
                families[metric.name].samples += metric.samples
    return list(families.values())


def _summed(readings: list[Reading]) -> Reading:
    """Add up the readings. If any run has no limit, the sum has no limit either."""
    limits = [reading.limit for reading in readings]
    return Reading(sum_known(reading.used for reading in readings), (None not in limits and sum_known(limits)) or None)


def _use_and_limit(
    prefix: str, whose: str, label_names: tuple[str, ...], readings: dict[tuple[str, ...], dict[str, Reading]]
) -> Iterator[Metric]:
    for limit, (use_name, limit_name, what) in _GAUGES.items():
        families = (
            GaugeMetricFamily(f"{prefix}_{use_name}", f"The {what} in use by {whose}.", labels=label_names),
            GaugeMetricFamily(f"{prefix}_{limit_name}", f"The limit on the {what} of {whose}.", labels=label_names),
        )
        for labels, by_limit in readings.items():
            for family, figure in zip(families, by_limit[limit], strict=True):
                if figure is not None:
                    family.add_metric(labels, figure)
        yield from families
