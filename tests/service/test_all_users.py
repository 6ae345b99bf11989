"""Root's view of other users' runs, on a made-up host. test_whole_host.py has real units."""

import contextlib
import json
import marshal
import os
import re
import urllib.error

import pytest
from support.callers import GOVERNOR
from support.made_up_host import USERS_PYTHON, MadeUpHost
from support.waiting import until

from service.records import record
from service.scraping import serving_all

pytestmark = pytest.mark.root
RUN_TRUE = (USERS_PYTHON, "-c", "import governor; governor.run_sandboxed(['true'], agent='brief', backend='portable')")


@pytest.fixture
def host():
    with contextlib.closing(MadeUpHost(["ann", "bob", "eve"])) as made:
        yield made


def plant(host, user, name, content=None, state=None):
    """A file in a user's state folder, made with that user's rights."""
    path = (state or host.state(user)) / name
    assert host.call(user, "sh", "-ec", 'umask 77; mkdir -p "${1%/*}"; : >"$1"', "-", path).returncode == 0
    if content is not None:
        path.write_bytes(content)
    return path


def framed(value):
    body = marshal.dumps(value, 4)
    return len(body).to_bytes(4, "little") + body


def health(service):
    try:
        return service.get("/healthz")
    except urllib.error.HTTPError as error:
        return error.read().decode()


def kill_helpers(host, user):
    """Stop them all before any dies, or the others would clean up. These signals stay inside the made-up host."""
    for signal in ("-STOP", "-KILL"):
        host.call("root", "pkill", signal, "-u", host.uids[user], "-f", "python")


def test_root_sees_and_steers_every_users_runs(host):
    moved = host.home("bob") / "elsewhere"
    ann, (anns,) = host.sleepers("ann", "coder")
    bob, (bobs,) = host.sleepers("bob", "coder", GOVERNOR_STATE_DIR=moved)
    _, (roots,) = host.sleepers("root", "chores")

    assert [(run["run_id"], "user" in run) for run in host.json("ps")] == [(roots, False)]
    everyone = {anns: "ann", bobs: "bob", roots: "root"}
    for words in (["ps"], ["top", "--interval", "50ms"]):
        assert {run["run_id"]: run["user"] for run in host.json(*words, "--all-users")} == everyone
    assert re.search(rf"{bobs} +bob +coder .* running", host.governor("ps", "--all-users").stdout)
    assert host.governor("kill", anns).returncode == 1

    assert host.json("pause", "--all-users", anns) == [{"run_id": anns, "agent": "coder", "pool": None, "user": "ann"}]
    shown = host.json("show", "--all-users", anns)
    assert (shown["state"], shown["user"]) == ("paused", "ann")
    assert host.json("resume", "--all-users", anns)
    (changed,) = host.json("set", "--all-users", anns, "--memory", "32M")
    assert (changed["limits"]["memory_bytes"], changed["user"]) == (32 << 20, "ann")
    assert len(host.json("kill", "--all-users", "--agent", "coder")) == 2
    assert [caller.stdout.readline() for caller in (ann, bob)] == ["cancelled\n"] * 2

    assert [run["run_id"] for run in host.json("ps", "--all-users")] == [roots]
    assert host.call("eve", *RUN_TRUE).returncode == 0
    past = host.json("history", "--all-users")
    assert [(run["user"], run["outcome"]) for run in past if run["user"] != "bob"] == [
        ("ann", "cancelled"),
        ("eve", "exited"),
    ]
    assert {"ann", "eve"} <= {one["user"] for one in host.json("history", "--all-users", "--summary")}
    assert all(path.lstat().st_uid == host.uids["ann"] for path in host.home("ann").rglob("*"))


def test_an_ordinary_user_is_refused(cli, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    for command in (["ps"], ["top"], ["history"], ["show", "a"], ["kill", "a"], ["serve"]):
        said = cli(*command, "--all-users")
        assert (said.status, said.out, "--all-users is for root" in said.err) == (1, "", True)


def test_a_service_with_no_home_and_a_private_tmp_is_found(host):
    private = 'mount -t tmpfs tmpfs /var/tmp; exec setpriv --reuid=61999 --regid=61999 --clear-groups "$@"'
    through = ("unshare", "--mount", "sh", "-ec", private, "-")
    service = serving_all(host)
    caller, (run_id, _) = host.sleepers("root", count=2, through=through, PYTHONPATH=host.folder / "lib")
    assert not os.path.exists("/var/tmp/governor-61999")
    assert host.json("kill", "--all-users", run_id)[0]["user"] == "61999"
    until(lambda: service.scrape()("runs_total", user="61999", outcome="cancelled") == 1)

    assert host.json("kill", "--all-users", "--agent", "sleeper")
    assert caller.wait() == 0
    until(lambda: not host.call("root", "pgrep", "-u", "61999").stdout)  # Its delegate would keep the mount alive.
    assert service.scrape()("runs_total", user="61999") >= 1


def test_one_service_counts_and_sweeps_for_all_and_a_restart_counts_nothing_twice(host):
    moved = host.home("bob") / "elsewhere"
    host.sleepers("ann", count=2)
    _, (left,) = host.sleepers("bob", "left", GOVERNOR_STATE_DIR=moved)
    assert host.call("bob", *RUN_TRUE).returncode == 0
    service = serving_all(host)
    metrics = until(lambda: (m := service.settled())("runs_active") == 3 and m("runs_total") == 1 and m)
    assert [metrics("runs_active", user=user) for user in ("ann", "bob")] == [2, 1]
    assert all("user" in sample.labels for sample in metrics.samples)
    series = [(sample.name, *sorted(sample.labels.items())) for sample in metrics.samples]
    assert len(series) == len(set(series))  # Bob's two folders have one set of series.
    host.call("root", "kill", "-9", service.pid)
    service.process.wait()

    kill_helpers(host, "bob")
    assert host.call("root", "pgrep", "-u", host.uids["bob"], "sleep").stdout
    assert [run["state"] for run in host.json("ps", "--all-users", "--agent", "left")] == ["lost"]
    service = serving_all(host)
    until(lambda: service.scrape()("runs_total", user="bob", outcome="lost") == 1)
    assert not host.call("root", "pgrep", "-r", "S", "-u", host.uids["bob"], "sleep").stdout
    metrics = until(lambda: (m := service.settled())("runs_active") == 2 and m)
    assert [metrics(name, user="bob") for name in ("runs_total", "starts_total")] == [2, 2]
    assert host.json("show", "--all-users", left)["outcome"] == "lost"
    assert all(path.lstat().st_uid == host.uids["bob"] for path in host.home("bob").rglob("*"))
    assert health(service) == "ok\n"


def hung(host):
    path = plant(host, "eve", "history/000000000000.jsonl")
    path.unlink()
    assert host.call("eve", "mkfifo", path).returncode == 0
    assert (
        host.call("eve", "sh", "-c", 'mkdir "$1"; mkfifo "$1/a.run"', "-", host.state("eve") / "live").returncode == 0
    )


def huge(host):
    for name in ("history/000000000000.jsonl", "live/a.run"):
        os.truncate(plant(host, "eve", name), 1 << 40)


def malformed(host):
    plant(host, "eve", "live/a.run", framed({"run_id": 7, "started_at": "soon"}))
    plant(host, "eve", "pools/a.pool", framed(({"name": ["x"]}, 7)))
    plant(host, "eve", "history/000000000000.jsonl", b"[" * 100_000 + b"\n\xff\0\n")


@pytest.mark.parametrize("spoil", [hung, huge, malformed])
def test_a_bad_folder_hides_and_delays_no_other(host, spoil):
    _, (anns,) = host.sleepers("ann")
    assert host.call("ann", *RUN_TRUE).returncode == 0
    spoil(host)
    service = serving_all(host)
    asked = [host.start("root", *GOVERNOR, command, "--all-users", "--json") for command in ("ps", "history")]
    live, past = (json.loads(process.stdout.read()) for process in asked)
    assert ([run["run_id"] for run in live], [run["agent"] for run in past]) == ([anns], ["brief"])

    until(lambda: (m := service.scrape())("runs_active", user="ann") == 1 and m("runs_total", user="ann") == 1)
    assert host.json("kill", "--all-users", anns)
    until(lambda: service.scrape()("runs_total", user="ann") == 2)
    assert "ann's" not in health(service)


def test_a_folder_whose_reader_is_stopped_is_named_and_then_read_again(host):
    host.sleepers("ann")
    host.sleepers("eve")
    service = serving_all(host)
    until(lambda: service.scrape()("runs_active") == 2)
    assert host.call("eve", "pkill", "-STOP", "-u", "eve", "-f", "folders.delegate").returncode == 0
    until(lambda: service.scrape()("runs_active", user="ann") == 1 and "eve's state folder" in health(service), 150)
    until(lambda: service.scrape()("runs_active") == 2 and health(service) == "ok\n", 60)


def test_of_a_very_long_history_the_newest_part_is_read(host):
    os.truncate(plant(host, "eve", "history/000000000000.jsonl"), 1 << 40)
    plant(host, "eve", "history/000000000009.jsonl", json.dumps(record(agent="new")).encode() + b"\n")
    done = host.governor("history", "--all-users", "--json")
    assert [run["agent"] for run in json.loads(done.stdout)] == ["new"]
    assert "eve's state folder" in done.stderr and "newest 128 MiB" in done.stderr


def test_root_pointed_at_a_users_folder_has_only_that_users_rights_there(host):
    """The folder's files name a run of root's, as if its keeper had died."""
    _, (anns,) = host.sleepers("ann")
    host.sleepers("root")
    (victim,) = host.json("ps")
    (real,) = host.call("root", "sh", "-c", "grep -l $0 /var/lib/governor/live/*.run", victim["run_id"]).stdout.split()
    copy = plant(host, "ann", "live/planted.run")
    host.call("root", "sh", "-c", 'cat "$0" >"$1"', real, copy)
    secret = host.home("root") / "000000000000.jsonl"
    secret.write_text(json.dumps(record(agent="secret")) + "\n")
    plant(host, "ann", "history/lock").with_name(secret.name).symlink_to(secret)
    pointed = {"GOVERNOR_STATE_DIR": host.state("ann")}

    assert host.governor("run", "--", "true", **pointed).returncode == 0  # A first run sweeps.
    assert copy.exists()
    states = {run["run_id"]: run["state"] for run in host.json("ps", **pointed)}
    assert states == {anns: "running", victim["run_id"]: "lost"}
    told = host.governor("history", **pointed)
    assert (told.returncode, "secret" in told.stdout, "Permission denied" in told.stderr) == (1, False, True)
    assert host.json("kill", victim["run_id"], **pointed) and not copy.exists()
    assert [run["state"] for run in host.json("ps")] == ["running"]
    assert host.json("kill", anns, **pointed)


def test_root_steers_a_users_sandbox_and_sweeps_it_when_it_is_lost(host):
    code = """if True:
        from governor import Sandbox, SandboxPolicy
        box = Sandbox(SandboxPolicy(), backend="portable")
        box.run("sleep 200 &")
        first, second = (box.start(["sleep", "200"]) for _ in range(2))
        print(box.id, first.run_id, second.run_id, box.workdir, flush=True)
        print(first.wait().outcome.value, flush=True)
        input()
    """
    caller = host.start("ann", USERS_PYTHON, "-c", code)
    box, first, second, workdir = caller.stdout.readline().split()
    assert host.json("kill", "--all-users", first)
    assert caller.stdout.readline() == "cancelled\n"
    (entry,) = host.json("ps", "--all-users")
    assert (entry["run_id"], [(run["run_id"], run["user"]) for run in entry["commands"]]) == (box, [(second, "ann")])

    kill_helpers(host, "ann")
    assert host.json("show", "--all-users", second)["outcome"] == "lost"
    assert host.call("root", "test", "-d", workdir).returncode == 0
    assert host.json("kill", "--all-users", box)
    assert not host.call("root", "pgrep", "-r", "S", "-u", "ann", "sleep").stdout
    assert host.call("root", "test", "-d", workdir).returncode == 1
    assert [run["outcome"] for run in host.json("history", "--all-users")] == ["exited", "cancelled", "lost"]
