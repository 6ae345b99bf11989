import contextlib
import os
import resource
import socket
import urllib.error

import psutil
import pytest
from support.programs import MIB, misbehave
from support.waiting import until

from service.agents import AWKWARD, AWKWARD_SPELT, is_gone, orphans, waiting
from service.records import append, record
from service.scraping import serving

pytestmark = pytest.mark.backends("portable")  # test_units.py has the others


def test_a_20_ms_run_and_an_oom_kill_between_two_scrapes_are_counted(run):
    with serving() as service:
        assert service.scrape()("runs_total") is None
        assert run(misbehave("sleep 0.02"), agent=AWKWARD).ok
        assert run(misbehave("hog 200 sleep 60"), agent="greedy", memory_bytes=32 * MIB).outcome == "memory"
        assert service.scrape()("runs_total", agent="greedy", outcome="memory") == 0
        for metrics in (service.scrape(), service.scrape()):
            assert metrics("runs_total", agent=AWKWARD_SPELT, outcome="exited") == 1
            assert metrics("runs_total", agent="greedy", outcome="memory") == 1
            assert metrics("limit_hits_total", agent="greedy", limit="memory", owner="agent") == 1
            assert (metrics("runs_total"), metrics("starts_total", backend="portable")) == (2, 2)


def test_sigkill_of_the_service_loses_no_run_and_counts_none_twice(run, start):
    long = waiting(start, "spin 0.2", then="spin 0.1", agent="long")
    with serving() as service:
        run(misbehave("exit 0"), agent="short")
        before = service.settled()
    run(misbehave("exit 0"), agent="short")
    result = long.communicate()
    with serving() as service:
        after = service.scrape()
    assert result.ok
    assert 0.15 < before("cpu_seconds_total", agent="long") < result.usage.cpu_s
    assert after("cpu_seconds_total", agent="long") == pytest.approx(result.usage.cpu_s)
    assert [(m("runs_total"), m("runs_active"), m("starts_total")) for m in (before, after)] == [(1, 1, 2), (3, 0, 3)]


def test_the_service_sweeps_up_after_a_dead_keeper_and_leaves_live_runs_alone(start, backend):
    bystander = waiting(start)
    (left,) = orphans(backend)
    assert not is_gone(left["orphan_pid"])
    with serving() as service:
        until(lambda: service.scrape()("runs_total", agent="left", outcome="lost") == 1)
        assert is_gone(left["orphan_pid"])
    assert bystander.communicate().ok


def test_agents_past_the_cap_count_as_other_and_idle_ones_expire():
    append(*(record(agent=name) for name in "abcd"))
    with serving("--max-agents", "2", "--expire", "50ms") as service:
        metrics = service.settled()
        assert (metrics.labels("agent"), metrics("runs_total", agent="other")) == ({"a", "b", "other"}, 2)
        until(lambda: not service.scrape().labels("agent"))


def host_and_port(service):
    host, _, port = service.address.rpartition(":")
    return host, int(port)


def test_it_tells_systemd_when_ready_outlasts_bad_clients_and_stops_cleanly(monkeypatch, cli):
    name = f"governor-test-{os.getpid()}"
    monkeypatch.setenv("NOTIFY_SOCKET", "@" + name)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("\0" + name)
        manager.settimeout(60)
        with serving() as service:
            assert manager.recv(100) == b"READY=1"
            address = host_and_port(service)
            with socket.create_connection(address), socket.create_connection(address) as babbler:
                babbler.sendall(b"\xff\0 nonsense\r\n\r\n")
                assert service.get("/healthz") == "ok\n"
            with pytest.raises(urllib.error.HTTPError, match="404"):
                service.get("/")
            assert "choose another with --listen" in cli("serve", "--listen", service.address).err
            service.process.terminate()
            assert (service.process.wait(), service.process.stderr.read()) == (0, "")


def test_totals_that_cannot_be_saved_show_in_the_health_but_are_still_served(state):
    with serving() as service:
        (state / "service/totals.new").mkdir()
        append(record())
        assert service.settled()("runs_total") == 1
        with pytest.raises(urllib.error.HTTPError, match="503") as raised:
            service.get("/healthz")
        assert b"saving the totals failed" in raised.value.read()
        (state / "service/totals.new").rmdir()
        service.scrape()
        assert service.get("/healthz") == "ok\n"


def test_ten_thousand_idle_connections_cost_no_thread_and_delay_no_scrape():
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with serving() as service, contextlib.ExitStack() as stack:
        resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
        stack.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        address, process = host_and_port(service), psutil.Process(service.process.pid)
        idle = []
        for number in range(min(10_000, limits[1] - 500)):
            idle.append(stack.enter_context(socket.create_connection(address, 60)))
            idle[-1].sendall(b"GET /metrics HT" * (number % 2))
            if not number % 1000:
                assert service.get("/healthz") == "ok\n"
        assert service.scrape()("records_missed_total") == 0
        assert process.num_threads() < 10 and process.num_fds() < 256 + 20
        assert idle[0].recv(1) == b""

        with socket.create_connection(address, 60) as slow:
            slow.sendall(b"GET /healthz HTTP/1.1\r\n")
            assert service.get("/healthz") == "ok\n"
            slow.sendall(b"\r\n")
            assert slow.recv(100).startswith(b"HTTP/1.0 200")
        with socket.create_connection(address, 60) as endless:
            endless.sendall(b"GET /" + b"x" * 17_000)
            assert endless.recv(100).startswith(b"HTTP/1.0 431")
