"""Each request is cut short at each of its steps that change the disk, by a kill or by a full disk.

Of steps that leave the same behind, only some are tried. EVERY_STEP=1 tries them all.
"""

import bisect
import contextlib
import ctypes
import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
from collections import Counter

import pytest
from support.callers import GOVERNOR, call
from support.command import status_of
from support.cow import contents, cow_policy, kinds_of
from support.forked import in_a_fork
from support.git_states import git_state
from support.insides import prune, sweep
from support.views import git, make_files
from support.waiting import until

from governor import ApplyConflict, Sandbox, SandboxGone, SandboxPolicyError, Snapshot, undo
from governor.errors import EXPECTED

pytestmark = [pytest.mark.native, pytest.mark.root]  # Only root may trace a keeper, or mount a disk.

EVERY_STEP = bool(os.environ.get("EVERY_STEP"))
START = {"a": "old\n", "d/b": "old\n"}
FIRST, SECOND = "echo new >a", "rm -r d; echo new >d; echo x >~/h"
EARLIER, LATER = {"a": "modified"}, {"a": "modified", "d": "modified", "d/b": "deleted"}
TAKE_ROOM = "mkdir,mkdirat,link,linkat,rename,renameat,sendfile,copy_file_range,mknodat"
FAULTS = {
    "kill": (TAKE_ROOM + ",rmdir,unlink,umount2,move_mount", "signal=KILL"),
    "full disk": (TAKE_ROOM, "error=ENOSPC"),
}


def some_of(steps, one_in):
    return list(steps)[:: 1 if EVERY_STEP else one_in]


def leftovers(store):
    """What a store still holds once all that it has for users is pruned."""
    sweep()
    prune(store, older_than_s=0)
    return list(store.glob("*/*"))


def injections(log, fault):
    """For each call in an earlier trace, the options with which strace makes it fail."""
    counts = Counter(re.findall(r"(?m)^(\d+) +(\w+)\(", log))
    assert counts.total() >= 3
    steps = {(name, nth) for (_, name), count in counts.items() for nth in range(1, count + 1)}
    onwards = "+" if fault == "full disk" else ""
    blow = FAULTS[fault][1]
    return [("-e", f"trace={name}", "-e", f"inject={name}:{blow}:when={nth}{onwards}") for name, nth in sorted(steps)]


@contextlib.contextmanager
def traced(box, log, *options):
    """Gives the pid of the keeper, whose forks are traced too."""
    pid = status_of(box.id)["keeper_pid"]
    argv = ["strace", "-f", "-o", log, "-p", str(pid), *options]
    with subprocess.Popen(argv, stderr=subprocess.PIPE) as strace:
        assert b"attached" in strace.stderr.readline()
        try:
            yield pid
        finally:
            strace.terminate()
            try:
                strace.wait(5)
            except subprocess.TimeoutExpired:
                # strace can't detach from a keeper that is in vfork while it holds the child. Its death frees both.
                strace.kill()


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("action", ["snapshot", "restore", "close"])
def test_nothing_is_lost_or_left_half_made(kind, on_disk, store, action, fault):
    work = make_files(on_disk / "work", START)
    log = on_disk / "trace"
    users_files = contents(work)

    def attempt(*options):
        with Sandbox(cow_policy(kind, work), backend="portable") as box:
            box.run(FIRST)
            earlier = box.snapshot()
            assert box.run(SECOND).ok
            with traced(box, log, *options) as keeper_pid, contextlib.suppress(*EXPECTED):
                getattr(box, action)(*[earlier] * (action == "restore"))
            if "SIGKILL" in log.read_text():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(keeper_pid, signal.SIGKILL)
            check(box, earlier)
        assert not leftovers(store)
        return log.read_text()

    def check(box, earlier):
        assert contents(work) == users_files
        try:
            holder = box if box.run("true").ok else None
        except SandboxGone:
            holder = None
        if not holder:
            box.close()
            until(lambda: sweep() >= 0 and Snapshot.list() and not list((store / "boxes").iterdir()))
            holder = Snapshot.get(box.id)
        assert kinds_of(holder.changes(), work) in (LATER, EARLIER if action == "restore" else LATER)
        for snapshot in Snapshot.list():
            if snapshot.id != box.id:
                assert kinds_of(snapshot.changes(), work) == (EARLIER if snapshot == earlier else LATER)

    for options in injections(attempt("-e", f"trace={FAULTS[fault][0]}"), fault):
        attempt(*options)


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("is_first", [True, False], ids=["first opening", "later opening"])
def test_a_base_that_was_cut_short_is_never_used(on_disk, store, is_first, fault):
    work = on_disk / "work"
    log = on_disk / "trace"
    policy = cow_policy("overlay", work)
    statuses = []

    def attempt(*options):
        shutil.rmtree(work, ignore_errors=True)
        make_files(work, START | {"gone": "old\n"})
        if not is_first:
            Sandbox(policy, backend="portable").close()
        (work / "gone").unlink()
        make_files(work, {"a": "new\n", "e/f": "new\n"})
        users_files = contents(work)
        # The filter makes strace quicker, but under it strace injects no signal.
        strace = ["strace", "-f", *([] if fault == "kill" else ["--seccomp-bpf"]), "-o", log, *options]
        done = call([*strace, *GOVERNOR, "run", "--cow", work, "--", "true"], "portable", cwd=work)
        assert "Traceback" not in done.stderr
        statuses.append(done.returncode)
        assert contents(work) == users_files
        with Sandbox(policy, backend="portable") as box:
            assert box.run("grep -r . | sort").stdout == b"a:new\nd/b:old\ne/f:new\n"
            assert box.changes() == []
        assert not leftovers(store)
        return log.read_text()

    # The process that takes the base is the one that names the cache. Another that makes as many calls is hit too.
    whole_log = attempt("-e", f"trace={FAULTS[fault][0]}")
    pid = re.search(r"(?m)^(\d+) .*/bases/\w", whole_log)[1]
    for options in some_of(injections("\n".join(re.findall(rf"(?m)^{pid} .*", whole_log)), fault), one_in=3):
        attempt(*options)
    assert statuses[0] == 0 and any(statuses)


LINES = "".join(f"{number}\n" for number in range(9))
AGENTS_WORK = """
set -e
export GIT_{AUTHOR,COMMITTER}_{NAME,EMAIL}=agent
git switch -qc side; git commit -q --allow-empty -m aside; git switch -q main
sed -i 1s/.*/agent/ both; git rm -q gone; git commit -qam second
rm -r folder file; echo new >folder; mkdir file; echo new >file/inner; echo new >added
"""


class Landing:
    """A checkout in which the user has an edit, and a snapshot of an agent's work that takes every kind of step."""

    def __init__(self, work, store, action):
        self.work = work
        self.store = store
        self.action = action
        make_files(work, {"both": LINES, "gone": "old\n", "file": "old\n", "folder/inner": "old\n"})
        git(work, "init", "-q", "-b", "main", "--template=")
        git(work, "add", "-A")
        git(work, "commit", "-qm", "first")
        with Sandbox(cow_policy("overlay", work), backend="portable", keep_changes=False) as box:
            box.run(AGENTS_WORK).check_returncode()
            self.snapshot = box.snapshot()
        (work / "both").write_text(LINES + "user\n")
        self.users = git_state(work)
        if action == "undo":
            self.snapshot.apply()
        self.before = git_state(work)

    def act(self):
        if self.action == "undo":
            undo(self.work)
        elif self.action == "branch":
            self.snapshot.branch("work")
        else:
            self.snapshot.apply()

    def state(self):
        """The last commit of a branch has the time at which it was made, so its tree stands for it."""
        state = git_state(self.work)
        if "refs/heads/work" in state.refs:
            state.refs["refs/heads/work"] = git(self.work, "rev-parse", "work^{tree}", "work^")
        return state

    def check_is_users(self):
        """The new branches stay, since they hold the agent's commits."""
        state = git_state(self.work)
        assert state._replace(refs={name: state.refs[name] for name in self.users.refs}) == self.users

    def check_undo(self):
        undo(self.work)
        self.check_is_users()
        with pytest.raises(SandboxPolicyError, match="no apply to undo"):
            undo(self.work)

    def save(self, folder):
        self._saved = {top: folder / f"saved-{number}" for number, top in enumerate((self.work, self.store))}
        for top, copy in self._saved.items():
            subprocess.run(["cp", "-a", top, copy], check=True)

    def rewind(self):
        """The two folders themselves stay, since a snapshot knows the user's by its inode."""
        for top, copy in self._saved.items():
            subprocess.run(["sh", "-c", 'find "$0" -mindepth 1 -delete && cp -a "$1/." "$0"', top, copy], check=True)


def act_step_by_step(landing, before_step):
    """Python announces each call that changes the disk or starts git. `before_step` gets its number."""
    numbers = itertools.count()
    is_in_hook = False

    def hook(event, arguments):
        nonlocal is_in_hook
        is_write = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        is_change = event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir", "os.link", "os.chmod", "os.utime")
        if (is_write or is_change or event == "subprocess.Popen") and not is_in_hook:
            is_in_hook = True
            before_step(next(numbers))
            is_in_hook = False

    sys.addaudithook(hook)
    landing.act()


def steps_worth_a_kill(landing, notes):
    """Each one before which the user's folder or the records of applies have changed, and some of the others."""

    def note(number):
        tops = (landing.work, landing.store / "applies")
        paths = [path for top in tops for path in top.rglob("*") if "objects" not in path.parts]
        listing = frozenset((path, path.lstat().st_ino) for path in paths)
        with open(notes, "a") as file:
            print(hash(listing), file=file)

    assert in_a_fork(act_step_by_step, landing, note) == 0
    seen = notes.read_text().split()
    after_changes = [number for number in range(1, len(seen)) if seen[number] != seen[number - 1]]
    assert after_changes
    return sorted({*after_changes, *some_of(range(len(seen)), one_in=25)})


@pytest.mark.parametrize("action", ["apply", "branch", "undo"])
def test_a_second_call_finishes_what_a_killed_caller_began(on_disk, store, action):
    landing = Landing(on_disk / "checkout", store, action)
    landing.save(on_disk)
    steps = steps_worth_a_kill(landing, on_disk / "notes")
    finished = landing.state()

    def kill_at(step):
        print("killed before step", step)
        landing.rewind()
        die = lambda number: number == step and os.kill(os.getpid(), signal.SIGKILL)  # noqa: E731
        assert in_a_fork(act_step_by_step, landing, die) == -signal.SIGKILL
        state = landing.state()
        for path in landing.before.files.keys() | finished.files.keys():
            versions = (landing.before.files.get(path), finished.files.get(path))
            # A file and a folder can't replace each other in one step.
            assert state.files.get(path) in versions or (path in ("file", "folder") and path not in state.files)
        return state

    for step in steps:
        state = kill_at(step)
        try:
            landing.act()
        except SandboxPolicyError:  # The name is taken, or there is nothing to undo.
            assert action != "apply" and state == finished
        assert landing.state() == finished
        if action == "apply":
            landing.check_undo()
        assert not leftovers(store)
    for step in some_of(steps, one_in=3) if action == "apply" else ():  # The user may also give up on it.
        kill_at(step)
        with contextlib.suppress(SandboxPolicyError):
            undo(landing.work)
        landing.check_is_users()
        assert not leftovers(store)
    for step in some_of(steps, one_in=3):  # Or the user only prunes, which clears away the drafts.
        kill_at(step)
        assert not leftovers(store)
        assert contents(landing.work).keys() <= landing.before.files.keys() | finished.files.keys()


CLONE_NEWNS = 0x20000
PAGE_BYTES = 4096


def leave_room(disk, unit, count):
    """Shrink a tmpfs until only that many pages or inodes are free."""
    status = os.statvfs(disk)
    pages = f"size={(status.f_blocks - status.f_bfree + count) * PAGE_BYTES}"
    inodes = f"nr_inodes={status.f_files - status.f_ffree + count}"
    subprocess.run(["mount", "-o", f"remount,{pages if unit == 'pages' else inodes}", disk], check=True)


def small_disk(folder):
    """A tmpfs, in a mount namespace that ends with this process. Call it only in a fork."""
    assert ctypes.CDLL(None).unshare(CLONE_NEWNS) == 0
    subprocess.run(["mount", "--make-rprivate", "/"], check=True)
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m,nr_inodes=9999,mode=755", "small", folder], check=True)
    return folder


def act_on_a_growing_disk(top, action, full_folder, unit):
    disk = small_disk(top / full_folder)
    landing = Landing(top / "checkout", top / "store", action)
    landing.save(top)
    landing.act()
    finished = landing.state()

    def is_enough(count):
        print("with", count, unit, "free", flush=True)
        landing.rewind()
        leave_room(disk, unit, count)
        try:
            landing.act()
        except ApplyConflict as error:
            assert re.search("room|is full", str(error))
            has_failed = True
        else:
            has_failed = False
        leave_room(disk, unit, 5000)
        assert landing.state() == (landing.before if has_failed else finished)
        if has_failed and (EVERY_STEP or count == 0):
            landing.act()
            assert landing.state() == finished
        assert not leftovers(landing.store)
        return not has_failed

    # The search ends with just too little room, where the request fails at the latest step that it can.
    counts = range(256)
    assert not is_enough(0)
    least = next(filter(is_enough, counts)) if EVERY_STEP else bisect.bisect_left(counts, True, key=is_enough)
    assert least in counts


@pytest.mark.parametrize("unit", ["pages", "inodes"])
@pytest.mark.parametrize("full_folder", ["checkout", "store"])
@pytest.mark.parametrize("action", ["apply", "branch", "undo"])
def test_on_a_full_disk_all_is_written_or_nothing(on_disk, action, full_folder, unit):
    assert in_a_fork(act_on_a_growing_disk, on_disk, action, full_folder, unit) == 0


def apply_a_live_sandbox_on_a_full_store(kind, work, store, unit):
    disk = small_disk(store)
    before = contents(work)
    with Sandbox(cow_policy(kind, work), backend="portable", keep_changes=False) as box:
        box.run(FIRST)
        leave_room(disk, unit, 0)
        with pytest.raises(ApplyConflict, match=r"room|is full"):
            box.apply()
        assert contents(work) == before
        leave_room(disk, unit, 5000)
        assert kinds_of(box.apply(), work) == EARLIER


@pytest.mark.parametrize("unit", ["pages", "inodes"])
def test_a_live_sandbox_keeps_its_work_when_the_store_is_too_full_to_apply(kind, work, store, unit):
    assert in_a_fork(apply_a_live_sandbox_on_a_full_store, kind, work, store, unit) == 0
