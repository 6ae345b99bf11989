"""Snapshots, restores and forks, and the store that holds them."""

import os
import re
import signal
import socket
import time

import psutil
import pytest
from support.callers import GOVERNOR, call
from support.command import keeper_pid
from support.cow import contents, cow_policy, kinds_of
from support.waiting import until

from cow.test_changes import EDITED, EDITS, OVERLAY, ran
from governor import SANDBOX_WORKSPACE, Sandbox, SandboxGone, SandboxNotAvailable, SandboxPolicyError, Snapshot
from governor.snapshot import stored_snapshot

SET = 'echo {0} >a; echo {0} >~/h; echo {0} >"${{TMPDIR:-/tmp}}/t"'
GET = 'cat a ~/h "${TMPDIR:-/tmp}/t" | tr -d "\n"'


@pytest.mark.parametrize("is_busy", [False, True], ids=["idle", "with a process"])
def test_a_snapshot_holds_the_folder_home_and_tmp(open_cow, box, is_busy):
    writer = (
        box.start("exec 3>>log; while read -r word; do echo $word >&3; echo ok; done", stdin=-1) if is_busy else None
    )
    ran(box, SET.format(1))
    first = box.snapshot("first")
    if writer:  # It goes on, and what it writes to its open file doesn't reach the snapshot.
        os.write(writer.stdin.fileno(), b"later\n")
        assert writer.stdout.readline() == b"ok\n"
    ran(box, SET.format(2) + "; touch ~/more")
    second = box.snapshot()
    box.restore("first")
    assert ran(box, f"{GET}; cat log 2>/dev/null; ls ~") == "111h\n"
    assert not writer or writer.wait().outcome == "cancelled"
    first.remove()
    assert ran(box, GET) == "111" and ran(open_cow(snapshot=second.id[:8]), GET) == "222"


def test_forks_are_apart_and_leave_no_snapshot(box):
    ran(box, SET.format(0))
    with box.fork() as one, box.fork(agent="other") as two:
        ran(one, SET.format(1))
        box.close()
        assert (ran(one, GET), ran(two, GET)) == ("111", "000")
    assert [snapshot.id for snapshot in Snapshot.list()] == [box.id]


def test_a_sandbox_with_no_bind_can_be_forked():
    with Sandbox(SANDBOX_WORKSPACE, backend="portable") as box:
        ran(box, SET.format(1))
        with box.fork() as fork:
            assert ran(fork, GET) == "111"


def test_many_snapshots_are_merged_into_few_layers(box, store):
    snapshots = []
    for number in range(30):
        ran(box, f"echo {number} >a; rm -rf src; mkdir src; echo x >src/{number}")
        snapshots.append(box.snapshot())
    assert len(stored_snapshot(snapshots[-1]).manifest().uses()) < 16
    for number in (29, 14, 0):
        box.restore(snapshots[number])
        assert ran(box, "cat a; ls src") == f"{number}\n{number}\n"


@pytest.mark.parametrize("folder", [".", "~", "src"])
def test_a_deleted_file_stays_gone_when_layers_are_merged(box, folder):
    box.restore(box.snapshot())
    ran(box, f"cd {folder}; mkdir -p d/e; touch d/gone d/kept d/e/gone")
    box.restore(box.snapshot())
    ran(box, f"cd {folder}; rm d/gone d/e/gone")
    for number in range(20):
        ran(box, f"cd {folder}; touch {number}-{{1..9}}")
        box.snapshot()
    assert ran(box, f"cd {folder}; ls d d/e; rm -r d").split() == ["d:", "e", "kept", "d/e:"]


ATTRIBUTES = """
import os, sys
paths = [".", "a", "src", "src/c", os.environ["HOME"] + "/h"]
if sys.argv[1] == "set":
    open(paths[-1], "w").close()
    for path in paths:
        os.setxattr(path, "user.note", b"\\xff" + os.path.basename(path).encode())
    os.removexattr("src/deep", "user.host")
    os.chmod("src/c", 0o400)
for path in [*paths, "b", "src/deep"]:
    print({name: os.getxattr(path, name) for name in os.listxattr(path) if name.startswith("user.")})
"""


def test_a_fork_beside_a_server_has_the_extended_attributes(open_cow, work):
    for path in ("b", "src/deep"):
        os.setxattr(work / path, "user.host", b"1")
    box = open_cow()
    box.start("sleep 60")
    before = box.run(["python3", "-c", ATTRIBUTES, "set"]).stdout
    assert before.count(b"user.note") == 5 and before.count(b"user.host") == 1
    with box.fork() as fork:
        assert fork.run(["python3", "-c", ATTRIBUTES, "get"]).stdout == before


def test_a_fork_with_too_little_room_for_tmp_says_so():
    with Sandbox(SANDBOX_WORKSPACE.replace(tmp_bytes=8 << 20), backend="portable") as box:
        ran(box, "head -c 4M /dev/urandom >/tmp/large")
        with pytest.raises(SandboxPolicyError, match=r"don't fit in /tmp.*tmp_bytes"):
            box.fork(policy=SANDBOX_WORKSPACE.replace(tmp_bytes=1 << 20))
        box.fork().close()


@OVERLAY
def test_a_shell_and_a_published_port_last_through_a_restore(open_cow, kind):
    box = open_cow()
    shell, port = box.shell(), box.publish(8000)
    shell.run("cd src; word=kept")
    box.restore(box.snapshot())
    assert shell.run("echo $word; cat c").stdout == b"kept\nthree\n"
    serve = "import socket; s = socket.create_server(('', 8000)); print(flush=True); s.accept()[0].send(b'hi')"
    box.start(["/usr/bin/python3", "-c", serve]).stdout.readline()
    with socket.create_connection(("127.0.0.1", port), 30) as connection:
        assert connection.recv(2) == b"hi"


def test_a_snapshot_leaves_a_pause_in_place(box):
    ticker = box.start("while :; do echo; sleep 0.05; done")
    box.pause()
    box.snapshot()
    assert psutil.Process(ticker.pid).status() == "stopped"
    box.resume()
    box.snapshot()
    assert psutil.Process(ticker.pid).status() != "stopped"


def test_a_snapshot_of_a_copy_opens_on_an_overlay_and_the_other_way_round(work):
    snapshot = None
    for kind, line in (("copy", EDITS), ("overlay", "rm -r src; mkdir src"), ("copy", "true")):
        with Sandbox(cow_policy(kind, work), snapshot=snapshot, backend="portable") as box:
            ran(box, line)
            snapshot = box.snapshot()
    gone = {"src/c": "deleted", "src/deep/d": "deleted"}
    assert kinds_of(snapshot.changes(), work) == {path: how for path, how in EDITED.items() if "src" not in path} | gone


def test_the_changes_of_a_sandbox_whose_keeper_was_killed_are_kept(box, work):
    ran(box, EDITS)
    os.kill(keeper_pid(box.id), signal.SIGKILL)
    (snapshot,) = until(Snapshot.list)
    assert snapshot.id == box.id and kinds_of(snapshot.changes(), work) == EDITED


@OVERLAY
def test_each_mistake_gets_a_clear_error(box, kind, store, monkeypatch):
    snapshot = box.snapshot("mine")
    for action, words in [
        (lambda: Snapshot.get("none"), "No snapshot has the name"),
        (lambda: box.restore("none"), "No snapshot has the name"),
        (lambda: box.snapshot("mine"), "has the name 'mine' already"),
        (lambda: box.snapshot("a\nb"), "printable"),
        (lambda: Sandbox(SANDBOX_WORKSPACE, snapshot=snapshot), "Give it the same folders"),
        (lambda: (snapshot.remove(), box.restore(snapshot)), "has been removed"),
    ]:
        with pytest.raises(SandboxPolicyError, match=words):
            action()
    ran(box, "head -c 100K /dev/zero >large")
    box.snapshot()
    monkeypatch.setenv("GOVERNOR_STORE_BYTES", "10K")
    with pytest.raises(SandboxNotAvailable, match="governor prune"):
        box.fork()
    box.close()
    (store / "version").write_text("3\n")
    with pytest.raises(SandboxNotAvailable, match="Upgrade Governor"):
        Snapshot.list()


def test_the_commands_show_apply_restore_and_prune(work, store):
    def governor(*words, status=0):
        done = call([*GOVERNOR, *words], "portable", cwd=work)
        assert done.returncode == status, done.stderr
        return done.stdout + done.stderr

    before, said = contents(work), governor("run", "--quiet", "--cow", ".", "--", "sh", "-c", EDITS)
    (run,) = set(re.findall(r"governor \w+ (\w+)", said))
    assert "6 changes (3 added, 1 deleted, 2 modified)" in said and contents(work) == before
    assert "+more" in governor("diff", run) and "5 files changed" in governor("diff", run, "--stat")
    box = governor("open", "--quiet", "--from", run).strip()
    try:
        governor("snapshot", box, "--name", "good")
        governor("discard", box)
        assert governor("diff", box) == ""
        governor("restore", box[:6], "good")
        (work / "a").write_text("mine")
        assert "--force" in governor("apply", box, status=1)
        assert "Applied 2 changes" in governor("apply", box, "src")
    finally:
        governor("kill", box)
    assert "Removed 2 snapshots" in governor("prune", "--older-than", "0s") and "good" in governor("snapshots")
    governor("discard", "good")
    assert "No open sandbox and no snapshot" in governor("diff", run, status=1)


@pytest.mark.parametrize("path", ["/dev/null/store", "/proc/store"])
def test_a_store_that_cannot_be_made_gets_a_clear_error(work, monkeypatch, path):
    monkeypatch.setenv("GOVERNOR_STORE_DIR", path)
    with pytest.raises(SandboxNotAvailable, match=f"{path} can't be used .* Set GOVERNOR_STORE_DIR"):
        Sandbox(SANDBOX_WORKSPACE.with_binds(cow=[work]))


def test_a_fork_whose_parent_ends_meanwhile_says_so(open_cow):
    class Ending(dict):
        def items(self):  # The fork reads its variables after its parent has saved the files for it.
            parent.close()
            return super().items()

    parent = open_cow()
    with pytest.raises(SandboxGone, match="ended in the middle of that fork"):
        parent.fork(extra_env=Ending(A="b"))


MAPPER = """
import mmap, os, sys
paths = ["a", os.path.expanduser("~/h"), os.environ.get("TMPDIR", "/tmp") + "/t"]
maps = [mmap.mmap(os.open(path, os.O_RDWR), 0) for path in paths]
for line in sys.stdin.buffer:
    for each in maps:
        each[:2] = line
    print(flush=True)
"""


def test_a_snapshot_holds_what_was_written_through_a_mapping(box):
    """Only the first such write to a page changes the file's times."""
    ran(box, SET.format(0))
    mapper = box.start(["/usr/bin/python3", "-c", MAPPER], stdin=-1)
    for word in (b"1\n", b"2\n"):
        os.write(mapper.stdin.fileno(), word)
        assert mapper.stdout.readline() == b"\n"
        time.sleep(0.05)
        snapshot = box.snapshot()
    assert b"+2" in box.diff()
    box.restore(snapshot)
    assert box.run(GET).stdout == b"222"


def test_a_snapshot_neither_reads_nor_counts_the_holes_of_a_sparse_file(work):
    """Reading them all would take hours, and counting them would fill the store for everyone."""
    with Sandbox(cow_policy("overlay", work, fsize_bytes=None), backend="portable") as box:
        ran(box, "truncate -s 8T /tmp/sparse && echo end >>/tmp/sparse")
        time.sleep(0.05)
        box.snapshot()
        box.restore(box.snapshot())
        assert box.run("tail -c4 /tmp/sparse").stdout == b"end\n"


@pytest.mark.parametrize(
    ("command", "what", "where"),
    [
        ("rm -r src; echo file >src", "file", "src"),
        ("rm src/c; mkdir src/c", "folder", "src/c"),
        ("mv src other; ln -s other src", "symlink", "src"),
    ],
)
def test_a_snapshot_with_something_else_where_a_file_is_hidden_says_what_is_in_the_way(work, command, what, where):
    with Sandbox(cow_policy("overlay", work), backend="portable") as box:
        ran(box, command)
        snapshot = box.snapshot()
    hiding, words = cow_policy("overlay", work, hide=[work / "src/c"]), f"has a {what} at {work / where}\\. Change"
    with pytest.raises(SandboxPolicyError, match=words):
        Sandbox(hiding, snapshot=snapshot, backend="portable")
    with Sandbox(hiding, backend="portable") as box, pytest.raises(SandboxGone, match=words):
        box.restore(snapshot)
