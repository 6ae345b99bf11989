"""A folder on an overlay can be renamed, and the result is what a plain folder gives."""

import itertools
import os
import platform
import subprocess
import sys

import psutil
import pytest
from support import insides
from support.callers import call, script
from support.command import keeper_pid
from support.cow import contents, cow_policy, kinds_of
from support.host import CHECKOUT
from support.sandboxes import said
from support.views import git, make_files, workspace
from support.waiting import until

from governor import SANDBOX_WORKSPACE, Sandbox, run_sandboxed

SCRIPT = CHECKOUT / "tests/fixtures/renames.py"
CASES = (
    *("plain", "into_another_folder", "changed_before", "by_descriptors", "through_links", "over_folders"),
    *("exchanges", "refusals", "without_the_right", "open_files_go_along", "from_many_threads"),
)
# Unlike `mv`, this doesn't copy a folder that it can't rename.
RENAME = "python3 -Sc 'import os, sys; os.rename(*sys.argv[1:])'"
SHUTIL_MOVE = "python3 -Sc 'import shutil, sys; shutil.move(*sys.argv[1:])'"
ON_X86_64 = pytest.mark.skipif(
    platform.machine() != "x86_64", reason="elsewhere a process has to enter the folder again"
)


@pytest.fixture
def kind():
    return "overlay"


def answerers():
    return [one for one in psutil.Process().children(recursive=True) if name_of(one) == "governor-rename"]


def name_of(process):
    try:
        return process.name()
    except psutil.NoSuchProcess:
        return None


@pytest.mark.parametrize("case", [*CASES, pytest.param("from_inside", marks=ON_X86_64)])
def test_a_rename_does_what_it_does_in_a_plain_folder(case, on_disk, open_cow):
    for name in ("plain", "cow"):
        (on_disk / name).mkdir()
        subprocess.run([sys.executable, "-S", SCRIPT, "make"], cwd=on_disk / name, check=True)
    argv, source = ["python3", "-S", "-", case], SCRIPT.read_bytes()
    expected = run_sandboxed(argv, workspace(on_disk / "plain"), stdin=source, backend="portable")
    assert expected.ok, expected.stderr
    before = contents(on_disk / "cow")
    box = open_cow(on_disk / "cow")
    result = box.run(argv, stdin=source)
    assert result.enforced["bind_cow"] == "overlay"
    assert (result.stderr, result.stdout.splitlines()) == (b"", expected.stdout.splitlines())
    assert contents(on_disk / "cow") == before
    listing = "find . -printf '%p %M\\n' | LC_ALL=C sort"
    seen = box.run(listing).stdout
    with box.fork() as fork:
        assert fork.run(listing).stdout == seen


@pytest.mark.also_in_guest
def test_git_moves_a_folder_and_apply_follows(repo, open_cow):
    box = open_cow()
    assert said(box, "git mv src lib && git status --short") == "R src/c -> lib/c R src/deep/d -> lib/deep/d"
    box.snapshot()
    said(box, "git mv lib/deep deep")
    box.apply()
    assert sorted(contents(repo)) == [".gitignore", "a", "b", "deep", "deep/d", "lib", "lib/c"]


@pytest.mark.backends("cgroup", "systemd")
@pytest.mark.slow_in_guest
@pytest.mark.verdict
def test_a_one_off_run_can_rename_a_folder_on_the_kernel_backends(work, run):
    # Unlike `mv`, this has no way round a rename that fails.
    assert run(["python3", "-c", "import os; os.rename('src', 'lib')"], cow_policy("overlay", work)).ok


@pytest.mark.also_in_guest
@pytest.mark.parametrize("are_objects_shared", [False, True])
def test_git_clones_the_checkout_into_itself(repo, open_cow, on_disk, are_objects_shared):
    if are_objects_shared:  # A file with a second link gets a new inode number on root's overlay too.
        git(repo, "clone", "-q", ".", on_disk / "sibling")
    box = open_cow()
    assert said(box, "git clone -q . copy && git -C copy fsck && cat copy/src/c") == "three"
    assert said(box, "git clone -q --local copy second && cp -al .git linked && link a hard && stat -c %h hard") == "2"


def test_a_folder_of_a_snapshot_can_be_renamed_though_the_sandbox_began_with_no_overlay():
    with Sandbox(workspace(), backend="portable") as box:
        filters = "grep Seccomp_filters /proc/self/status | cut -f2"
        before = int(said(box, filters))
        said(box, "mkdir -p src/deep && echo one >src/deep/a")
        box.restore(box.snapshot())
        assert int(said(box, filters)) == before + 1
        assert said(box, f"{RENAME} src lib && cat lib/deep/a") == "one"


@pytest.mark.also_in_guest
@ON_X86_64
def test_processes_go_along_with_their_working_folder(repo, open_cow):
    box = open_cow()
    writing = "echo up; while test ! -e stop; do cat d >>log || exit; done; basename $(dirname $(pwd -P))"
    shell = box.shell()
    with box.start(f"cd src/deep; {writing}", stdout=subprocess.PIPE) as writer:
        assert writer.stdout.readline() == b"up\n"
        waiting = "sh -c 'cd deep; touch ../../ready; exec cat ../../fifo d'"
        shell.run("mkfifo fifo; cd src")
        result = shell.run(f"""
            {waiting} &
            until test -e ../ready; do sleep 0.01; done
            git mv ../src ../lib && cat c && touch deep/stop && echo go >../fifo; wait
        """)
        assert (result.stdout, result.stderr) == (b"three\ngo\nfour\n", b"")
        assert (writer.stdout.read(), writer.wait().returncode) == (b"lib\n", 0)


# Each looks at its working folder without a break until its input ends, and prints whatever it finds wrong.
WATCHING = """
import os, select, subprocess, sys, threading, time

def look():  # It goes by names, since a listing holds a descriptor of the folder, and that is known to go stale.
    if not all(map(os.path.exists, ["0", "100", "200", "d"])):
        os.write(1, b"files were missing\\n")
        os._exit(1)

def is_wanted():
    return not select.select([0], [], [], 0)[0] and time.monotonic() < deadline

def keep_looking():
    while is_wanted():
        look()

def threads():
    thread = threading.Thread(target=keep_looking)
    thread.start()
    thread.join()

def forks():  # Each process hands over to a child, so a list of processes is soon out of date.
    while is_wanted():
        look()
        if os.fork():
            os._exit(0)

def vforks():
    while is_wanted():
        subprocess.run(["sh", "-c", "cat d >/dev/null || echo d was missing"])

deadline = time.monotonic() + 60
print("up", flush=True)
globals()[sys.argv[1]]()
look()
print("done")
"""


@ON_X86_64
@pytest.mark.parametrize("way", ["threads", "forks", "vforks"])
def test_no_thread_or_new_child_sees_its_working_folder_being_replaced(work, open_cow, way):
    make_files(work / "src/deep", dict.fromkeys(map(str, range(300)), ""))
    box = open_cow()
    box.write("/tmp/watching.py", WATCHING)
    line = f"cd src/deep; python3 -S /tmp/watching.py {way} | cat"
    with box.start(line, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as watcher:
        assert watcher.stdout.readline() == b"up\n"
        said(box, f"{RENAME} src lib")
        watcher.stdin.close()
        assert watcher.stdout.read() == b"done\n"


@ON_X86_64
def test_a_rename_inside_a_folder_succeeds_while_that_folder_is_being_renamed(work, open_cow):
    make_files(work / "src", {f"{number}/file": "" for number in range(60)})
    inside = "import os; [os.rename(str(n), f'new{n}') for n in range(60)]"
    line = f"""
        (cd src; exec python3 -Sc "{inside}") & inside=$!
        until test -e src/new0; do sleep 0.01; done
        {RENAME} src lib && wait $inside && ls lib | grep -c new
    """
    assert said(open_cow(), line, timeout=80) == "60"


@ON_X86_64
def test_processes_go_along_though_their_folder_is_renamed_again_at_once(open_cow):
    renames = "import os; os.rename('src', '0'); [os.rename(str(n), str(n + 1)) for n in range(300)]"
    line = f"""
        cd src; for _ in $(seq 20); do sleep 200 & sleepers="$sleepers $!"; done; cd ..
        python3 -Sc "{renames}"
        for pid in $sleepers; do until cat /proc/$pid/cwd/c 2>/dev/null; do sleep 0.01; done; kill $pid; done
    """
    assert said(open_cow(), line, timeout=30).split() == ["three"] * 20


@ON_X86_64
def test_a_process_that_goes_along_keeps_its_sleep_its_signal_mask_and_its_pause(open_cow):
    line = """
        (cd src; exec sleep 200) & sleeper=$!
        (cd src; exec sleep 200) & paused=$!
        (cd src; while true; do true; done) & busy=$!
        look() { for pid in $sleeper $paused $busy; do grep -E '^(State|SigBlk|TracerPid)' /proc/$pid/status; done; }
        has() { until test "$(look | grep -o "$1" | wc -l)" = $2; do sleep 0.01; done; }
        until grep -q sleep /proc/$paused/comm; do sleep 0.01; done
        kill -STOP $paused; has 'sleeping\\|stopped' 2
        before=$(look); mv src lib; until test "$(look)" = "$before"; do sleep 0.01; done
        for pid in $sleeper $paused $busy; do cat /proc/$pid/cwd/c; kill -KILL $pid; done
    """
    assert said(open_cow(), line, timeout=30) == "three three three"


@pytest.mark.slow_in_guest
@pytest.mark.backends("portable", "systemd")
@ON_X86_64
def test_a_paused_command_goes_along_and_holds_up_nobody(open_cow, backend):
    box = open_cow(backend=backend)
    with box.start("cd src; echo up; read -r word; cat c", stdin=subprocess.PIPE, stdout=subprocess.PIPE) as paused:
        paused.stdout.readline()
        paused.pause()
        assert said(box, "cd src/deep; mv ../../src ../../lib; cat d", timeout=30) == "four"
        box.snapshot()
        paused.resume()
        paused.stdin.close()
        assert paused.stdout.read() == b"three\n"


def test_deep_and_large_folders_can_be_renamed(work, open_cow):
    make_files(work / "src", {f"many/{number}": "" for number in range(1000)})
    longer_than_a_path_may_be = "src" + f"/{'d' * 50}" * 100
    subprocess.run(["mkdir", "-p", longer_than_a_path_may_be], cwd=work, check=True)
    box = open_cow()
    assert said(box, f"{RENAME} src lib && find lib | wc -l && ls -A") == "1105 a b lib"
    box.discard()


def test_a_snapshot_has_each_file_once_while_folders_are_being_renamed(work, open_cow):
    make_files(work, {f"many/{folder}/{number}": "" for folder in range(20) for number in range(40)})
    box = open_cow()
    source = "import os, time; [(os.rename(f'many/{n}', f'many/new{n}'), time.sleep(0.02)) for n in range(20)]"
    with box.start(["python3", "-Sc", source]) as renaming:
        until(answerers)
        snapshots = [box.snapshot() for _ in range(3)]
        assert renaming.wait().ok
    for snapshot in snapshots:
        box.restore(snapshot)
        assert said(box, "find many -type f | wc -l; ls -A many | wc -l") == "800 20"


def test_the_answerer_exists_only_while_there_are_renames(open_cow):
    with open_cow() as box:
        said(box, "cat a")
        assert not answerers()
        said(box, f"{RENAME} src lib")
        until(lambda: not answerers())
        said(box, "mv lib src; mv a c")
        for answerer in answerers():
            answerer.kill()
        said(box, "mv c a")
    until(lambda: not answerers())


def test_a_rename_that_is_killed_leaves_the_folder_whole(work, open_cow):
    make_files(work, {f"src/{folder}/{number}": "" for folder in range(30) for number in range(100)})
    box = open_cow()
    with box.start("exec mv src lib") as moving:
        until(lambda: len(answerers()) > 1)
        moving.kill()
    box.changes()
    assert said(box, "find . -type f | wc -l; ls -A") in ("3004 a b src", "3004 a b lib")


@pytest.mark.root  # Only root may trace a keeper.
def test_a_full_disk_fails_the_rename_and_leaves_the_folder_whole(open_cow, on_disk):
    box = open_cow()
    listing = "find src -printf '%p %M %T@\\n' | sort; ls -A"
    before = said(box, listing)
    keeper = keeper_pid(box.id)
    for number in itertools.count(1):
        pids = [word for pid in (keeper, *(one.pid for one in answerers())) for word in ("-p", str(pid))]
        fault = f"--inject=renameat:error=ENOSPC:when={number}"
        argv = ["strace", "-f", "-o", on_disk / "trace", "--trace=renameat", fault, *pids]
        with subprocess.Popen(argv, stderr=subprocess.PIPE) as strace:
            for _ in pids[::2]:
                strace.stderr.readline()
            result = box.run("mv src lib")
            strace.kill()
        if result.ok:
            break
        assert b"No space left" in result.stderr
        assert said(box, listing) == before
    assert number > 6


def test_under_another_listener_a_bind_that_mv_could_empty_is_refused(work):
    (work / "src/out").mkdir()
    caller = script(f"""
        {insides.import_line("listen_for_metadata_calls")}
        {insides.import_line("forbid_new_privileges")}
        from governor import SANDBOX_WORKSPACE
        import os, threading, time

        forbid_new_privileges()
        (answer,) = listen_for_metadata_calls(os.uname().machine, lambda path: True).values()
        threading.Thread(target=lambda: [answer() or time.sleep(0.001) for _ in range(60_000)], daemon=True).start()
        policy = SANDBOX_WORKSPACE.with_binds(cow=[{str(work)!r}])
        print(run_sandboxed(["cat", "a"], policy).stdout.decode())
        run_sandboxed(["true"], policy.with_binds(rw=[{str(work / "src/out")!r}]))
    """)
    done = call(caller)
    assert done.stdout == "one\n\n" and "renaming a folder" in done.stderr
    assert "SandboxNotAvailable" in done.stderr and f"{work}/src/out" in done.stderr


@pytest.fixture
def with_binds(work, open_cow):
    make_files(work, {"pkg/code": "code\n", "pkg/out/built": "built\n", "pkg/sub/docs/page": "page\n"})
    make_files(work, {"pkg/key": "secret\n", "pkg/keys/key": "secret\n"})
    read_only = [*SANDBOX_WORKSPACE.bind_ro, work / "pkg/sub/docs"]
    return open_cow(bind_rw=[work / "pkg/out"], bind_ro=read_only, hide=[work / "pkg/key*"])


@pytest.mark.parametrize("move", ["mv", SHUTIL_MOVE], ids=["mv", "shutil"])
def test_binds_and_hidden_paths_go_along_with_their_folder(with_binds, work, move, store):
    box, before = with_binds, contents(work)
    look = "cat {0}/code {0}/out/built {0}/sub/docs/page {0}/key; ls {0}/keys; touch {0}/sub/docs/x || echo read-only"
    said(box, f"{move} pkg lib && test ! -e pkg")
    assert said(box, look.format("lib")) == "code built page read-only"
    snapshot = box.snapshot()
    assert said(box, look.format("lib")) == "code built page read-only"
    assert subprocess.run(["grep", "-rqs", "-D", "skip", "secret", store]).returncode
    said(box, f"{move} lib again")
    box.restore(snapshot)
    with box.fork() as fork:
        for each in (box, fork):
            assert said(each, "cat lib/code lib/key pkg/key pkg/out/built; ls lib/out") == "code built"
    said(box, f"{move} pkg again")
    box.discard()
    assert said(box, look.format("pkg")) == "code built page read-only"
    box.snapshot()
    assert said(box, look.format("pkg")) == "code built page read-only"
    assert contents(work) == before


def test_applying_such_a_move_leaves_what_was_bound_or_hidden(with_binds, work):
    said(with_binds, "mv pkg lib && echo new >lib/out/new")
    assert kinds_of(with_binds.apply(), work)["pkg/code"] == "deleted"
    left = [path for path, (mode, _) in contents(work / "pkg").items() if mode[0] == "-"]
    assert sorted(left) == ["key", "keys/key", "out/built", "out/new", "sub/docs/page"]


@pytest.mark.also_in_guest
def test_a_one_off_move_leaves_the_hosts_files_in_a_writable_bind(work):
    make_files(work, {"pkg/out/built": "built\n"})
    policy = cow_policy("overlay", work, bind_rw=[work / "pkg/out"])
    result = run_sandboxed(["sh", "-c", "mv pkg lib && cat lib/out/built"], policy, backend="portable")
    assert (result.stdout, os.listdir(work / "pkg/out")) == (b"built\n", ["built"])


@pytest.mark.parametrize("folder", ["pkg", "pkg/out", "pkg/sub"])
def test_a_folder_with_a_bind_in_it_is_not_moved_to_another_mount(with_binds, work, folder):
    before = contents(work)
    result = with_binds.run(f"mv {folder} /tmp/moved")
    assert b"busy" in result.stderr
    assert "is a mount" in result.message
    assert contents(work) == before
    assert said(with_binds, "cat pkg/code; mv src /tmp/moved; cat /tmp/moved/c") == "code three"
