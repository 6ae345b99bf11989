"""The service's counters, as plain data with no I/O.

Each run is counted once, no counter ever falls, and the number of series is bounded.

A live run's figures are added as they rise. The amounts added so far are remembered as the run's *credit*, so that its
history record adds only the rest. A sandbox does not count as a run, but each of its commands does. Of the sandbox's
own figures, only what its background processes used beyond those commands is added.
"""

from __future__ import annotations

import zlib
from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Any

from governor._operator.state_folders.readings import Status, is_sandbox, with_commands
from governor._text.names import printable
from governor.result import Outcome

OTHER = "other"
MOST_AGENTS = 200
IDLE_S = 3600.0
BUCKETS: dict[str, tuple[float, ...]] = {
    "duration": (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300, 900, 3600, 14400),
    "memory_peak": tuple(mib << 20 for mib in (4, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 16384, 65536)),
    "wait": (0.01, 0.1, 1, 3, 10, 30, 100, 300, 900, 3600, 14400),
}

_MOST_OTHER_POOLS = 20
_LABEL_CHARACTERS = 120
_MOST_SCRAPERS = 16
# A credit outlasts its run by this long, because a run whose keeper died gets its record only at the next sweep.
_CREDIT_KEPT_S = 600

# A counter's key is its short name and then its own labels' values, with spaces between.
_USAGE_KEYS = {
    "cpu_s": "cpu",
    "throttled_s": "throttled",
    "write_bytes": "written",
    "cpu_stall_s": "stall cpu",
    "memory_stall_s": "stall memory",
    "held_s": "held",
}
_OUTCOME_KEYS = {outcome.value: f"runs {outcome.value}" for outcome in Outcome}
_HIT_KEYS = {
    (limit, owner): f"hits {limit} {owner}"
    for limit in ("memory", "pids", "cpu_time", "wall_time", "file_size", "disk", "output")
    for owner in (("agent", "sandbox", "pool", "host") if limit in ("memory", "pids") else ("agent",))
}
_BUCKET_KEYS = {name: [f"{name} {index}" for index in range(len(bounds) + 1)] for name, bounds in BUCKETS.items()}
_BACKENDS = ("systemd", "cgroup", "portable")
_AGENT_KEYS = (
    *_OUTCOME_KEYS.values(),
    *_HIT_KEYS.values(),
    "denials",
    *(key for name in ("duration", "memory_peak") for key in (*_BUCKET_KEYS[name], f"{name} sum")),
)
_POOL_KEYS = (*_BUCKET_KEYS["wait"], "wait sum")
_HOST_KEYS = ("missed", *(f"{name} {backend}" for name in ("starts", "start_failures") for backend in _BACKENDS))

Labels = tuple[str, str]  # The labels are the agent and the pool.


def label(name: str | None) -> str:
    """Turn a name into a label value, escaped as in the command line's tables and of bounded length.

    A name that is cut ends in a checksum, so that long names with the same beginning stay distinct.
    """
    text = printable(name or "")
    if len(text) <= _LABEL_CHARACTERS:
        return text
    return f"{text[: _LABEL_CHARACTERS - 11]}...{zlib.crc32(text.encode()):08x}"


@dataclass
class Counters:
    """The counters of one agent in one pool, of one pool, or of the host."""

    values: dict[str, float] = field(default_factory=dict)
    # This is the generation in which each counter was created. See `Totals.show` for its use.
    born: dict[str, int] = field(default_factory=dict)
    idle_since: float | None = None  # This is when a scrape first showed the present values.


@dataclass
class _Credit:
    agent: str
    pool: str
    amounts: dict[str, float] = field(default_factory=dict)
    has_started: bool = False
    gone_since: float | None = None
    # Only a sandbox uses this. Its use is measured twice: by its own readings, in `amounts`, and as the sum of its
    # commands, here. The counters have received the larger of the two, so nothing is counted twice, whichever measure
    # arrives late.
    by_commands: dict[str, float] = field(default_factory=dict)


class Totals:
    def __init__(self, most_agents: int = MOST_AGENTS, idle_s: float = IDLE_S) -> None:
        self._most_agents = most_agents
        self._idle_s = idle_s
        self._agents: dict[Labels, Counters] = {}
        self._pools: dict[str, Counters] = {}
        self._host = Counters()
        self._credits: dict[str, _Credit] = {}
        self._generation = 0
        self._has_newborn = False
        # Each scraper has already been shown the counters that were created before the generation stored here.
        self._scrapers: dict[str, int] = {}
        self._begin(self._host, _HOST_KEYS)

    def count_live(self, runs: list[Status], now: float) -> None:
        """Add what the live runs have used since they were last seen."""
        for credit in self._credits.values():
            credit.gone_since = now if credit.gone_since is None else credit.gone_since
        # Commands are counted before their sandbox, because the sandbox's first reading includes what they have used.
        for run in sorted(with_commands(runs), key=is_sandbox):
            credit = self._credits.get(run["run_id"]) or _Credit(*self._labels_for(run))
            self._credits[run["run_id"]] = credit
            credit.gone_since = None
            if "usage" in run:
                (self._count_sandbox if is_sandbox(run) else self._count_progress)(run, credit)

    def count_record(self, record: Status) -> None:
        if record["kind"] == "sandbox":
            return
        credit = self._credits.pop(record["run_id"], None)
        if record["kind"] == "start_failure":
            self._add(self._host, f"start_failures {_backend_of(record)}", 1)
            return
        credit = credit or _Credit(*self._labels_for(record))
        counters = self._count_progress(record, credit)
        self._add(counters, _OUTCOME_KEYS.get(record["outcome"], f"runs {OTHER}"), 1)
        self._add(counters, "denials", _denials(record))
        self._observe(counters, "duration", record["duration_s"])
        self._observe(counters, "memory_peak", record["usage"]["memory_peak_bytes"])

    def count_missed(self, count: int) -> None:
        self._add(self._host, "missed", count)

    def labels_of_live(self, run_id: str) -> Labels | None:
        """Return a live run's labels, or None once the run's history record has been counted."""
        credit = self._credits.get(run_id)
        return (credit.agent, credit.pool) if credit else None

    @property
    def has_agents(self) -> bool:
        return bool(self._agents)

    def show(self, scraper: str | None, now: float) -> tuple[dict[Labels, dict[str, float]], dict[str, float]]:
        """Return the agents' counters and the host's, for one scrape.

        The host's include each pool's histogram of waits, under keys of the form `wait KEY POOL`.

        Prometheus's increase() misses a counter's first step unless it saw a 0 before it. So a counter that is new to
        this scraper is shown as 0. For a scraper without a name, a counter is new if nobody has been shown it.
        """
        self._expire(now)
        known_before = self._scrapers.pop(scraper or "", self._generation)
        self._generation += self._has_newborn
        self._has_newborn = False
        if scraper:
            self._scrapers = dict([*self._scrapers.items(), (scraper, self._generation)][-_MOST_SCRAPERS:])

        def shown(counters: Counters) -> dict[str, float]:
            values = {key: value if counters.born[key] < known_before else 0 for key, value in counters.values.items()}
            if counters.idle_since is None and values == counters.values:
                counters.idle_since = now
            return values

        host = shown(self._host)
        for name, counters in self._pools.items():
            host |= {f"{key} {name}": value for key, value in shown(counters).items()}
        return {labels: shown(counters) for labels, counters in self._agents.items()}, host

    def to_dict(self) -> dict[str, Any]:
        return {
            "agents": [[*labels, vars(counters)] for labels, counters in self._agents.items()],
            "pools": {name: vars(counters) for name, counters in self._pools.items()},
            "host": vars(self._host),
            "credits": {run_id: vars(credit) for run_id, credit in self._credits.items()},
            "generation": self._generation,
            "scrapers": self._scrapers,
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self._agents = {(agent, pool): Counters(**counters) for agent, pool, counters in saved["agents"]}
        self._pools = {name: Counters(**counters) for name, counters in saved.get("pools", {}).items()}
        self._host = Counters(**saved["host"])
        self._credits = {run_id: _Credit(**credit) for run_id, credit in saved["credits"].items()}
        self._generation, self._scrapers = saved["generation"], saved["scrapers"]

    def _labels_for(self, run: Status) -> Labels:
        agent, pool = label(run["agent"]), label(run["pool"])
        choices = (((agent, pool), 0), ((OTHER, pool), _MOST_OTHER_POOLS))
        for labels, extra_room in choices:
            if labels in self._agents or len(self._agents) < self._most_agents + extra_room:
                break
        else:
            labels = (OTHER, OTHER)
        if labels not in self._agents:
            self._agents[labels] = self._begin(Counters(), _AGENT_KEYS)
        return labels

    def _count_progress(self, run: Status, credit: _Credit) -> Counters:
        if not credit.has_started:
            credit.has_started = True
            self._add(self._host, f"starts {_backend_of(run)}", 1)
            if not run.get("sandbox"):
                self._count_wait(run, credit)
        sandbox = self._credits.get(run.get("sandbox") or "")
        counters = self._agents[credit.agent, credit.pool]
        amounts = [(key, run["usage"].get(name)) for name, key in _USAGE_KEYS.items()]
        if run.get("is_in_runs_usage"):  # It joined a run, whose cgroup counts all of its use but what it wrote.
            amounts = [(key, amount) for key, amount in amounts if key == "written"]
        for hit in run["hits"]:
            amounts.append((_HIT_KEYS.get((hit["limit"], hit["owner"]), f"hits {OTHER} {OTHER}"), hit["count"]))
        for key, amount in amounts:
            if amount is not None and amount >= (before := credit.amounts.get(key, 0)):
                credit.amounts[key] = amount
                rise = amount - before
                if sandbox and key in sandbox.by_commands:
                    rise = _raise(sandbox.by_commands, key, sandbox.by_commands[key] + rise, sandbox.amounts[key])
                self._add(counters, key, rise)
        return counters

    def _count_sandbox(self, sandbox: Status, credit: _Credit) -> None:
        """Add what a sandbox has used beyond its commands.

        The first reading only sets a baseline, because the commands that ended before it are counted from their
        records.
        """
        if not credit.has_started:
            credit.has_started = True
            self._count_wait(sandbox, credit)
        for name, key in _USAGE_KEYS.items():
            if (amount := sandbox["usage"].get(name)) is None:
                continue
            if key not in credit.amounts:
                credit.amounts[key] = credit.by_commands[key] = amount
            elif amount > credit.amounts[key]:
                rise = _raise(credit.amounts, key, amount, credit.by_commands[key])
                self._add(self._agents[credit.agent, credit.pool], key, rise)

    def _count_wait(self, run: Status, credit: _Credit) -> None:
        if credit.pool and run.get("waited_s") is not None:
            if credit.pool not in self._pools:
                self._pools[credit.pool] = self._begin(Counters(), _POOL_KEYS)
            self._observe(self._pools[credit.pool], "wait", run["waited_s"])

    def _observe(self, counters: Counters, histogram: str, figure: float | None) -> None:
        if figure is not None:
            self._add(counters, _BUCKET_KEYS[histogram][bisect_left(BUCKETS[histogram], figure)], 1)
            self._add(counters, histogram + " sum", figure)

    def _begin(self, counters: Counters, keys: tuple[str, ...]) -> Counters:
        counters.values.update(dict.fromkeys(keys, 0))
        counters.born.update(dict.fromkeys(keys, self._generation))
        self._has_newborn = True
        return counters

    def _add(self, counters: Counters, key: str, amount: float) -> None:
        if key not in counters.values:
            self._begin(counters, (key,))
        if amount:
            counters.values[key] += amount
            counters.idle_since = None

    def _expire(self, now: float) -> None:
        """Drop old credits, and the series of agents and pools that have long been idle.

        An agent's idle time starts at a scrape, so that no count is dropped before it has been shown.
        """
        for run_id, credit in list(self._credits.items()):
            if credit.gone_since is not None and now - credit.gone_since > _CREDIT_KEPT_S:
                del self._credits[run_id]
        busy = {(credit.agent, credit.pool) for credit in self._credits.values()}
        for labels, counters in list(self._agents.items()):
            if labels not in busy and counters.idle_since is not None and now - counters.idle_since > self._idle_s:
                del self._agents[labels]
        for name in self._pools.keys() - {pool for _, pool in self._agents}:
            del self._pools[name]


def _raise(amounts: dict[str, float], key: str, amount: float, other: float) -> float:
    """Raise one of two measures of the same use to `amount`, and return how much the larger of the two rose."""
    before, amounts[key] = amounts[key], amount
    return max(amount, other) - max(before, other)


def _denials(record: Status) -> int:
    """Return how many connections the proxy refused in a run.

    Commands that overlap in a sandbox list the same refusals in `denied`, whereas `new_denials` counts each only once.
    """
    count = record.get("new_denials", sum(denial["count"] for denial in record.get("denied", ())))
    return count if type(count) is int and 0 <= count < 1 << 64 else 0


def _backend_of(run: Status) -> str:
    return run["backend"] if run["backend"] in (*_BACKENDS, "auto") else OTHER
