"""The dashboards and alerts, against a real Prometheus that scrapes a real service."""

import contextlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
import urllib.parse
from pathlib import Path

import pytest
from pytest import approx
from support.host import CHECKOUT
from support.insides import BUCKETS
from support.programs import MIB, misbehave
from support.waiting import until

from governor import Pool
from service.agents import AWKWARD, AWKWARD_SPELT, fail_to_start, waiting
from service.records import append
from service.scraping import fetch, serving

DASHBOARDS = CHECKOUT / "dashboards"
HERE = Path(__file__).parent
WINDOW_S = 600  # longer than the test, so a rate is the whole load over this
VARIABLES = {"$instance": ".*", "$pool": ".*", "$agent": "worker", "$__range": "10m", "$__rate_interval": "10m"}
VARIABLES["$user"] = ".*"


class Prometheus:
    def __init__(self, address):
        self._address = address

    def get(self, path, **parameters):
        return json.loads(fetch(f"http://{self._address}/api/v1/{path}?{urllib.parse.urlencode(parameters)}"))["data"]

    def query(self, expression, at=""):
        """{the values of a series' labels: its value}"""
        found = self.get("query", query=filled(expression), time=at)["result"]
        return {
            " ".join(value for name, value in sorted(one["metric"].items()) if name not in ("instance", "job")): float(
                one["value"][1]
            )
            for one in found
        }

    def next_scrape(self):
        """Wait for a scrape that starts after this call, and give its time."""
        now = time.time()
        return until(lambda: (at := self.query("timestamp(up)").get("", 0)) > now and at, 60)


def filled(expression):
    return re.sub(r"\$[a-z_]+", lambda variable: VARIABLES[variable[0]], expression)


@contextlib.contextmanager
def scraping(service, folder, *others):
    """The shipped configuration, but for the targets' ports and the interval."""
    shipped = (DASHBOARDS / "prometheus/prometheus.yml").read_text()
    targets = '", "'.join(one.address for one in (service, *others))
    (folder / "prometheus.yml").write_text(shipped.replace("127.0.0.1:9877", targets).replace("15s", "1s"))
    shutil.copy(DASHBOARDS / "prometheus/alerts.yml", folder)
    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0"]
    log = folder / "log"
    with log.open("w") as output, subprocess.Popen(["prometheus", *options], cwd=folder, stderr=output) as process:
        try:
            until(lambda: "ready to receive" in log.read_text(), 60)
            yield Prometheus(re.search(r'"Listening on" address=(\S+)', log.read_text())[1])
        finally:
            process.kill()


def promtool(*arguments, text=None):
    done = subprocess.run(["promtool", *arguments], input=text, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def board(name):
    return json.loads((DASHBOARDS / f"{name}.json").read_text())


def test_the_committed_dashboards_are_the_generators(tmp_path):
    subprocess.run([sys.executable, DASHBOARDS / "generate.py", tmp_path], check=True)
    for name in ("fleet", "agent"):
        assert board(name) == json.loads((tmp_path / f"{name}.json").read_text())
        assert set(re.findall(r'"uid": "(.*?)"', json.dumps(board(name)))) == {"${datasource}", f"governor-{name}"}


def test_links_keep_the_variables_and_the_data_source_is_the_provisioned_one():
    provisioned = (DASHBOARDS / "provisioning/datasources/governor.yml").read_text()
    source, *shared = board("fleet")["templating"]["list"]
    assert f"uid: {source['current']['value']}\n" in provisioned
    assert [source, *shared] == board("agent")["templating"]["list"][:-1]
    for name in ("fleet", "agent"):
        assert [(link["includeVars"], link["keepTime"]) for link in board(name)["links"]] == [(True, True)]
        (url,) = set(re.findall(r'"url": "(/d/.*?)"', json.dumps(board(name))))
        assert all(f"${{{variable['name']}:queryparam}}" in url for variable in (source, *shared))


def test_each_alert_fires_and_stays_quiet_for_its_control():
    promtool("test", "rules", HERE / "alerts.test.yml")
    alerts = set(re.findall(r"- alert: (\w+)", (DASHBOARDS / "prometheus/alerts.yml").read_text()))
    assert alerts == set(re.findall(r'alertname="(\w+)"', (HERE / "alerts.test.yml").read_text()))


@pytest.mark.backends("portable")
def test_every_dashboard_query_gives_the_right_values_for_a_known_load(run, start, tmp_path):
    with (
        serving() as service,
        scraping(service, tmp_path) as prometheus,
        Pool("evals", memory_bytes=512 * MIB, nproc=100) as pool,
        tempfile.TemporaryDirectory(dir=CHECKOUT / "build") as on_disk,  # /tmp may be in memory
    ):
        prometheus.next_scrape()
        worker = {"agent": "worker", "pool": pool, "memory_bytes": 64 * MIB, "nproc": 10}
        results = [run(misbehave(f"spin 0.05 files {on_disk} 1 1024"), **worker) for _ in range(3)]
        results.append(run(misbehave("hog 200 sleep 60"), **worker))
        results.append(run(misbehave("sleep 60"), agent=AWKWARD, wall_seconds=0.05))
        assert [result.outcome for result in results] == ["exited"] * 3 + ["memory", "wall_time"]
        fail_to_start()
        live = waiting(start, "hog 32", memory_reserved_bytes=16 * MIB, **worker)
        # Only a cgroup throttles, and this host may have none: this record is of a real run on one.
        recorded = json.loads((HERE / "samples/history-v1.jsonl").read_bytes().splitlines()[0])
        append(recorded | {"agent": "worker", "pool": "evals"})

        service.get("/metrics")  # as a person with curl would, which must not hide the first OOM kill
        prometheus.next_scrape()
        at = prometheus.next_scrape() + 0.001
        answers = {
            (name, panel["title"], target["refId"]): prometheus.query(target["expr"], at)
            for name in ("fleet", "agent")
            for panel in board(name)["panels"]
            for target in panel.get("targets", ())
        }
        ended = [result.to_dict() for result in results[:4]] + [recorded]
        expected = right_answers(ended, results[4].to_dict(), vars(live.usage()))
        assert answers.keys() == expected.keys()
        assert {key: (answers[key], right) for key, right in expected.items() if answers[key] != right} == {}

        choices = {}
        for variable in board("fleet")["templating"]["list"][1:] + board("agent")["templating"]["list"][1:]:
            series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            choices[variable["name"]] = prometheus.get(f"label/{label}/values", **{"match[]": filled(series)})
        assert choices.pop("user") == []
        assert choices == {"instance": [service.address], "pool": ["evals"], "agent": [AWKWARD_SPELT, "worker"]}
        until(lambda: prometheus.query('ALERTS{alertname="GovernorAgentOutOfMemory",agent="worker"}'))

        exposed = service.get("/metrics")
        assert promtool("check", "metrics", text=exposed) == ""
        documented = re.findall(r"`(governor_\w+)`", (CHECKOUT / "docs/operating.md").read_text())
        assert set(re.findall(r"# TYPE (\w+)", exposed)) == set(documented)


class Between:
    def __init__(self, low, high):
        self.low, self.high = low, high

    def __eq__(self, value):
        return self.low <= value <= self.high

    def __repr__(self):
        return f"{self.low}..{self.high}"


def right_answers(ended, sleeper, live_usage):
    """From the results that the callers got. `ended` are the worker's five runs."""

    def rate(name, usages=(live_usage, *(one["usage"] for one in ended))):
        return approx(sum(usage[name] or 0 for usage in usages) / WINDOW_S, rel=0.05, abs=1e-5)

    def a_minute(count):
        return approx(count * 60 / WINDOW_S, rel=0.01)

    def bucket_of(figure, bounds):
        return next(Between(low, high) for low, high in zip((0, *bounds), bounds, strict=False) if figure <= high)

    durations = sorted(one["duration_s"] for one in ended)
    peaks = sorted(peak for one in ended if (peak := one["usage"]["memory_peak_bytes"]) is not None)
    memory = Between(32 * MIB, 35 * MIB)
    shares = {"memory": Between(0.5, 0.55), "pids": 0.1, "wall_time": Between(0.001, 0.9)}
    stalls = {"cpu": rate("cpu_stall_s"), "memory": rate("memory_stall_s")}
    odd = AWKWARD_SPELT
    odd_group = odd.partition("/")[0]

    def of_sleeper(name, key=odd):
        return {} if sleeper["usage"][name] is None else {key: rate(name, [sleeper["usage"]])}

    fleet = {
        "Live runs": [{"": 1}],
        "Memory in use": [{"": memory}],
        "Runs ended": [{"": 6}],
        "Runs killed": [{"": 2}],
        "Failed starts": [{"": 1}],
        "Runs not counted": [{"": 0}],
        "Nearest to a limit": [{f"worker {limit} evals": share for limit, share in shares.items()}],
        "Memory": [{"worker": memory, odd: 0}],
        "Killed, and why": [{"worker memory evals": 1, f"{odd} wall_time": 1}],
        "Limits hit": [{"worker memory agent evals": 1, f"{odd} wall_time agent": 1}],
        "Runs ending": [{"exited": a_minute(4), "memory": a_minute(1), "wall_time": a_minute(1)}],
        "CPU": [{"worker": rate("cpu_s")} | of_sleeper("cpu_s")],
        "Memory by group": [{"worker": memory, odd_group: 0}],
        "CPU by group": [{"worker": rate("cpu_s")} | of_sleeper("cpu_s", odd_group)],
        "Throttled": [{"worker": rate("throttled_s")}],
        "Stalled": [
            {f"worker {kind}": stall for kind, stall in stalls.items()} | of_sleeper("cpu_stall_s", f"{odd} cpu")
        ],
        "Pool memory": [{"evals": Between(32 / 512, 35 / 512)}],
        "Pool tasks": [{"evals": 0.01}],
        "Exporters down": [{"": 0}],
        "Exporters that are down": [{}],
        "Live runs by host": [{"": 1}],
        "Waiting now": [{"": 0}],
        "Waiting": [{"evals": 0}],
        "Time in the queue": [{"evals": Between(0, 1)}],
        "Held": [{"worker": 0, odd: 0}],
        "Time held": [{"worker": 0, odd: 0}],
        "Reserved, lent and used": [{"evals": 16 * MIB}, {"evals": Between(16 * MIB, 48 * MIB)}, {"evals": memory}],
        "Sandboxes": [{"worker": 0, odd: 0}],
        "Connections refused": [{}],
        "Starts": [{"portable": a_minute(6), "systemd": a_minute(1), "cgroup": 0}, {"cgroup": a_minute(1)}],
        "Written": [{"worker": rate("write_bytes")} | of_sleeper("write_bytes")],
    }
    agent = {
        "Live runs": [{"": 1}],
        "Memory in use": [{"": memory}],
        "Runs ended": [{"": 5}],
        "Runs killed": [{"": 1}],
        "Share of each limit": [shares],
        "Sandboxes": [{"": 0}],
        "Held": [{"": 0}, {"": 0}],
        "Memory": [{"": memory}, {"": 64 * MIB}],
        "Tasks": [{"": 1}, {"": 10}],
        "Killed, and why": [{"memory evals": 1}],
        "Limits hit": [{"memory agent evals": 1}],
        "Runs ending": [{"exited": a_minute(4), "memory": a_minute(1)}],
        "CPU": [{"": rate("cpu_s")}, {"": rate("throttled_s")}],
        "Stalled": [stalls],
        "Written": [{"": rate("write_bytes")}],
        "Running time": [{"": bucket_of(durations[rank], BUCKETS["duration"])} for rank in (2, -1)],
        "Peak memory": [{"": bucket_of(peaks[rank], BUCKETS["memory_peak"])} for rank in ((len(peaks) - 1) // 2, -1)],
    }
    return {
        (name, title, ref_id): answer
        for name, panels in (("fleet", fleet), ("agent", agent))
        for title, answers in panels.items()
        for ref_id, answer in zip("ABC", answers, strict=False)
    }
