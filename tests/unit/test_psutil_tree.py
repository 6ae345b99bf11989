"""The process tree of macOS, on real processes here. A tree reaps every child, so each gets an interpreter."""

import textwrap

from support import callers

PRELUDE = """
import subprocess, time
from governor._linux import census, without_proc
census.Descendants = without_proc.PsutilDescendants
box = census.Census("1", is_lasting=False)
tree = box.unclaimed
def plant(script, lines):
    root = subprocess.Popen(misbehave(script), stdout=PIPE, start_new_session=True)
    box.plant(tree, root.pid)
    return root, [int(root.stdout.readline()) for _ in range(lines)]
def until(condition):
    deadline = time.monotonic() + 30
    while box.reap() or not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)
def pids():
    return sorted(member.pid for member in tree.members())
"""


def holds(code):
    return callers.words(callers.script(PRELUDE + textwrap.dedent(code) + "print('held')")) == ["held"]


def test_it_finds_measures_and_kills_a_family():
    assert holds("""
        root, children = plant("children 2 hog 8 spin 0.05 pid sleep 20", lines=2)
        assert pids() == sorted([root.pid, *children]) and not tree.is_empty()
        assert all(member.group == member.session == root.pid for member in tree.members())
        assert all(8 << 20 < without_proc.resident_bytes(pid)[0] < 16 << 20 for pid in children)
        assert 0.06 <= tree.cpu_s() < 1
        assert tree.kill() == 3
        until(tree.is_empty)
        assert root.stdout.read() == b"" and tree.root_status == 9
        assert without_proc.resident_bytes(root.pid) == (0, 0, 0)
    """)


def test_it_finds_orphans_by_their_group_and_counts_threads():
    assert holds("""
        root, _ = plant("storm 2", lines=1)
        until(lambda: tree.root_status is not None)
        assert len(pids()) == 2 and not tree.is_empty()
        tree.kill()
        until(tree.is_empty)
        assert root.stdout.read() == b""

        box = census.Census("2", is_lasting=False)
        tree = box.unclaimed
        root, _ = plant("threads 3 sleep 20", lines=1)
        assert [member.threads for member in tree.members()] == [4]
        tree.signal(signal.SIGTERM)
        until(tree.is_empty)
        assert tree.root_status == signal.SIGTERM
    """)
