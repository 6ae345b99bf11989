"""Each check of the sandbox soak passes on Governor as it is, and fails once the call that it watches is broken."""

import contextlib
import random
import subprocess
import time

import pytest
from support.policies import strict
from support.programs import GIB, misbehave

from governor import Network, Sandbox, SandboxGone, SandboxNotAvailable
from soak.sandboxes import networks, pools, remains, work
from soak.sandboxes.blows import Blows, Kill
from soak.sandboxes.checkouts import USERS_LINE, Checkout, line_of
from soak.sandboxes.containers import Harness, Task
from soak.sandboxes.homes import HomeFile
from soak.sandboxes.servers import Servers
from soak.sandboxes.tally import Fault, Mishap, Tally, Unreachable
from soak.sandboxes.visits import Visit, busybox
from soak.sandboxes.work import Work

pytestmark = pytest.mark.native

POLICY = strict().replace(**pools.LIMITS)


@pytest.fixture
def visit(tmp_path, monkeypatch):
    monkeypatch.setenv("GOVERNOR_BACKEND", "portable")
    monkeypatch.setenv("GOVERNOR_STORE_DIR", str(tmp_path / "store"))
    return Visit(Tally(0), random.Random(1), "soak")


@pytest.fixture
def checkout(tmp_path, visit):
    checkout = Checkout(tmp_path)
    checkout.move_on(visit.chance)
    return checkout


@contextlib.contextmanager
def working(visit, checkout, **options):
    with visit.opened(Sandbox, POLICY.with_binds(cow=[checkout.path]), **options) as visit.box:
        yield Work(visit, checkout, checkout.path.with_name("plain"))


@pytest.fixture
def folder(visit, checkout):
    with working(visit, checkout) as folder:
        yield folder


def nothing(*arguments, **options):
    return []


def test_a_listing_that_differs_from_the_plain_folders_is_a_fault(visit, folder):
    folder.edit()
    snapshot = visit.box.snapshot()
    for line in ("touch agent/came-back", "rm shared-*", "mv agent renamed", "mkfifo agent/whiteout", "chmod 700 user"):
        folder.compare()
        visit.run(busybox("sh", "-ec", line))
        with pytest.raises(Fault, match="the listing inside differs"):
            folder.compare()
        visit.box.restore(snapshot)


def test_a_base_that_lacks_the_users_last_changes_is_a_fault(visit, checkout):
    with working(visit, checkout) as folder:
        folder.compare()
        checkout.move_on(visit.chance)
        with pytest.raises(Fault, match="the listing inside differs"):
            Work(visit, checkout, folder.plain).compare()


def test_a_change_of_the_hosts_folder_without_an_apply_is_a_fault(folder, checkout):
    folder.let_user_edit()
    (checkout.path / "leaked").touch()
    with pytest.raises(Fault, match="the host's folder"):
        folder.compare()


@pytest.mark.parametrize(
    ("scene", "method", "words"),
    [
        ("restore", "restore", "the listing inside"),
        ("discard", "discard", "the listing inside"),
        ("review", "changes", "the list of changes lacks"),
        ("merge", "apply", "the host's folder"),
        ("conflict", "apply", "no conflict"),
    ],
)
def test_a_call_that_does_nothing_is_a_fault(folder, monkeypatch, scene, method, words):
    folder.snapshot()
    folder.commit()
    getattr(folder, scene)()
    folder.commit()
    monkeypatch.setattr(Sandbox, method, nothing)
    with pytest.raises(Fault, match=words):
        getattr(folder, scene)()


def test_a_fork_that_shares_its_parents_files_is_a_fault(visit, folder, monkeypatch):
    folder.fork()
    monkeypatch.setattr(Sandbox, "fork", lambda box, **options: Sandbox.attach(box.id))
    with pytest.raises(Fault, match="the listing inside"):
        folder.fork()


def test_a_merge_that_loses_the_users_line_is_a_fault(folder, checkout, monkeypatch):
    apply = Sandbox.apply

    def overwrite(box):
        apply(box)
        [shared] = checkout.path.glob("shared-*")
        shared.write_text(shared.read_text().replace(line_of(checkout.tree, USERS_LINE), "lost"))

    monkeypatch.setattr(Sandbox, "apply", overwrite)
    with pytest.raises(Fault, match="the host's folder"):
        folder.merge()


def test_an_apply_that_leaves_the_agents_commit_behind_is_a_fault(folder, checkout, monkeypatch):
    apply = Sandbox.apply
    folder.commit()
    monkeypatch.setattr(Sandbox, "apply", lambda box: apply(box, [change.path for change in box.changes()]))
    with pytest.raises(Fault, match="should be at"):
        folder.merge()


def test_an_undo_that_does_nothing_is_a_fault(folder, monkeypatch):
    folder.merge()
    folder.undo()
    folder.merge()
    monkeypatch.setattr(work, "undo", nothing)
    with pytest.raises(Fault, match="the host's folder"):
        folder.undo()


def test_a_branch_without_the_agents_work_is_a_fault(folder, monkeypatch):
    folder.branch()
    monkeypatch.setattr(Sandbox, "branch", lambda box, name: "main")
    with pytest.raises(Fault, match="the branch main differs"):
        folder.branch()


def test_changes_that_end_with_their_sandbox_are_a_fault(visit, checkout, monkeypatch):
    monkeypatch.setattr(work, "RESCUE_S", 0.1)
    with working(visit, checkout) as folder:
        folder.commit()
    folder.end()
    checkout.move_on(visit.chance)
    with working(visit, checkout, keep_changes=False) as folder:
        folder.commit()
    with pytest.raises(Fault, match="neither applied nor in a snapshot"):
        folder.end()


def test_a_home_that_does_not_last_is_a_fault(visit, tmp_path, monkeypatch):
    monkeypatch.setenv("GOVERNOR_STATE_DIR", str(tmp_path / "state"))
    file = HomeFile("note")
    for _ in range(2):
        with visit.opened(Sandbox, POLICY.replace(home="one")) as visit.box:
            file.read_and_replace(visit)
    with visit.opened(Sandbox, POLICY.replace(home="another")) as visit.box, pytest.raises(Fault, match="lasting home"):
        file.read_and_replace(visit)


@pytest.fixture
def servers(visit, tmp_path, monkeypatch):
    with contextlib.closing(Servers(tmp_path)) as servers:
        for name, value in servers.variables.items():
            monkeypatch.setenv(name, value)
        with visit.opened(Sandbox, POLICY) as visit.box:
            yield servers


def test_a_live_change_that_is_not_made_is_a_fault(visit, servers, monkeypatch):
    networks.change_live(visit, servers.host_ports)
    update = Sandbox.update
    updates = iter([update, nothing])
    monkeypatch.setattr(Sandbox, "update", lambda box, **fields: next(updates)(box, **fields))
    with pytest.raises(Fault, match="outlived its permission"):
        networks.change_live(visit, servers.host_ports, patience_s=0.1)
    update(visit.box, allow_hosts=[], host_ports=[])
    monkeypatch.setattr(Sandbox, "update", nothing)
    with pytest.raises(Unreachable, match="out of reach"):
        networks.change_live(visit, servers.host_ports)


def test_a_published_port_that_leads_elsewhere_is_a_fault(visit, servers, monkeypatch):
    networks.publish(visit)
    monkeypatch.setattr(Sandbox, "publish", lambda box, port: servers.host_ports[0])
    with pytest.raises(Unreachable, match="a published port"):
        networks.publish(visit)


def test_a_network_that_is_not_joined_or_not_left_is_a_fault(visit, servers, monkeypatch):
    with Network() as network:
        networks.meet_a_peer(visit, network)
        monkeypatch.setattr(Network, "disconnect", nothing)
        with pytest.raises(Fault, match="still reaches its peer"):
            networks.meet_a_peer(visit, network)
        monkeypatch.setattr(Network, "connect", nothing)
        with pytest.raises(Unreachable, match="a peer on the same network"):
            networks.meet_a_peer(visit, network)


def test_a_pool_that_kills_or_never_holds_is_a_fault(visit, tmp_path, monkeypatch):
    monkeypatch.setenv("GOVERNOR_STATE_DIR", str(tmp_path / "state"))
    pools.burst(visit)
    assert not remains.in_the_history(visit.tally)
    with pytest.raises(Mishap, match="were not held"):
        pools.burst(visit, pool_bytes=GIB, patience_s=0.2)
    with pytest.raises(Fault, match="its pool could have held it"):
        pools.burst(visit, hold_s=1, max_hold_seconds=0)
    assert any("a pool killed" in fault for fault in remains.in_the_history(visit.tally))


def test_only_a_blow_that_hit_the_visit_explains_its_mishap(visit):
    def explains(error, name, **whose):
        blows = Blows(visit.tally)
        blows.kills.append(Kill(name, time.monotonic(), **whose))
        return blows.explain(error, visit)

    visit.keeper_pids.add(100)
    assert explains(SandboxGone(), "governor-spawn", keeper_pid=100)
    assert not explains(SandboxGone(), "governor-spawn", keeper_pid=101)
    assert not explains(SandboxNotAvailable("Governor itself failed."), "governor-spawn", keeper_pid=100)
    assert explains(Unreachable(), "governor-proxy")
    assert not explains(Unreachable(), "governor-proxy", engine_pid=200)
    assert not explains(Mishap(), "governor-proxy")
    assert not explains(SandboxNotAvailable(), "governor-tmpl")
    visit.is_opening = True
    assert explains(SandboxNotAvailable(), "governor-tmpl")


def test_each_promise_of_the_engines_that_is_broken_is_a_fault(visit, tmp_path, monkeypatch):
    """They share one test, since an engine takes a second to start."""
    monkeypatch.setenv("GOVERNOR_STATE_DIR", str(tmp_path / "state"))
    blows = Blows(visit.tally)
    harness = Harness(tmp_path, "soak", blows)
    engine = harness.engine
    try:
        harness.run_task(visit)
        harness.patience_s = 0.1

        with monkeypatch.context() as patch:
            patch.setattr(engine.api, "exec_inspect", lambda exec_id: {"ExitCode": 137})
            with pytest.raises(Fault, match="no helper of the engine's was killed"):
                harness.run_task(visit)
            blows.kills.append(Kill("governor-keeper", time.monotonic(), engine_pid=engine.process.pid))
            with pytest.raises(Fault, match="in silence"):
                harness.run_task(visit)

        task = Task(visit, engine.api, tmp_path / "plain")
        with subprocess.Popen(misbehave(f"tag {task.name} say up read"), stdin=-1, stdout=-1) as survivor:
            survivor.stdout.readline()
            with pytest.raises(Fault, match="has outlived"):
                harness.require_no_process(task)

        task.create()
        engine.api.start(task.name)
        with pytest.raises(Fault, match="still runs"):
            task.check_with_next_engine(engine.api)
        engine.api.exec_start(engine.api.exec_create(task.name, ["rm", "-r", "agent/a"]))
        engine.api.stop(task.name)
        with pytest.raises(Fault, match="after its engine's death"):
            task.check_with_next_engine(engine.api)
        engine.api.remove_container(task.name, force=True)
        with pytest.raises(Fault, match="doesn't have"):
            task.check_with_next_engine(engine.api)

        engine.has_spoiled = True
        with pytest.raises(Fault, match="exited with 0"):
            engine.stop(was_hit=True)
    finally:
        harness.engine.process.kill()
        harness.engine.process.wait()
