"""Random changes are made in a sandbox and in a plain copy, and every way of carrying them over must agree."""

import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from hypothesis import strategies as st
from support import insides
from support.cow import contents, cow_policy
from support.views import make_files
from unit.seeded import for_all

from governor import ApplyConflict, Sandbox

pytestmark = pytest.mark.native

NAMES = st.sampled_from(["a", "d", "d", "e", "-x y", "n\nl", "\udcff*"])
PATHS = st.lists(NAMES, min_size=1, max_size=3).map(lambda names: shlex.quote("./" + "/".join(names)))
FORMS = [
    "test -p {0} -o -L {0} || echo {2} >>{0}",
    'rm -rf {0}; mkdir -p "$(dirname {0})"; echo {2} >{0}',
    "rm -rf {0}; mkdir -p {0}",
    "rm -rf {0}",
    "mv -T {0} {1}",
    "test -L {0} || chmod 7{2}5 {0}",
    "rm -rf {0}; ln -s nowhere/{2} {0}",
    "rm -rf {0}; mkfifo {0}",
    "touch -ch {0}",
]
CHANGES = st.builds(str.format, st.sampled_from(FORMS), PATHS, PATHS, st.integers(0, 7))
SCRIPTS = st.lists(CHANGES, min_size=1, max_size=6).map("\n".join)
START = {"a": "1\n", "d/a": "2\n", "d/d/a": "3\n", "d/d/e": "4\n", "e/a": "5\n"}


class Twins:
    """The host's folder, and a plain one that gets each script as well."""

    def __init__(self, parent):
        self.top = Path(tempfile.mkdtemp(dir=parent))
        self.work, self.plain = self.top / "work", self.top / "plain"
        for folder in (self.work, self.plain):
            make_files(folder, START)

    def change(self, box, script):
        box.run(script)
        subprocess.run(["bash", "-c", script], cwd=self.plain, stderr=subprocess.DEVNULL)

    def saved(self):
        subprocess.run(["cp", "-a", self.plain, copy := Path(tempfile.mkdtemp(dir=self.top), "copy")], check=True)
        return copy


def as_git_has_it(tree):
    return {path: (mode[0], mode[3], detail) for path, (mode, detail) in tree.items() if mode[0] in "-l"}


@for_all(script=SCRIPTS, again=SCRIPTS, examples=30)
def test_apply_and_the_patch_give_the_same_tree(kind, on_disk, script, again):
    twins = Twins(on_disk)
    with Sandbox(cow_policy(kind, twins.work), backend="portable") as box:
        twins.change(box, script)
        shutil.copytree(twins.work, patched := twins.top / "patched")
        subprocess.run(["git", "apply", "--allow-empty"], input=box.diff(), cwd=patched, check=True)
        assert as_git_has_it(contents(patched)) == as_git_has_it(contents(twins.plain))
        box.apply()
        assert contents(twins.work) == contents(twins.plain) and box.changes() == []
        twins.change(box, again)
        box.apply()
        assert contents(twins.work) == contents(twins.plain)


@for_all(
    steps=st.lists(st.tuples(SCRIPTS, st.sampled_from(["snapshot", "busy", "restore", "fork"])), max_size=5),
    examples=25,
)
def test_any_sequence_of_snapshots_restores_and_forks_gives_the_same_tree(kind, on_disk, steps):
    twins = Twins(on_disk)
    box = Sandbox(cow_policy(kind, twins.work), backend="portable", keep_changes=False)
    saved = [(box.snapshot(), twins.saved())]
    try:
        for script, action in steps:
            twins.change(box, script)
            if action == "restore":
                snapshot, copy = saved[len(script) % len(saved)]
                box.restore(snapshot)
                twins.plain = copy
                twins.plain = twins.saved()
            elif action == "fork":
                with box:
                    box = box.fork()
            else:
                box.run("sleep 60 &" if action == "busy" else "true")
                saved.append((box.snapshot(), twins.saved()))
        box.apply()
    finally:
        box.close()
    assert contents(twins.work) == contents(twins.plain)


LISTING = "find . -printf '%p %y\\0' 2>&1 | LC_ALL=C sort -z"
# Left to chance, few scripts would delete a file from a folder that an earlier script has made.
NESTED = st.sampled_from(["n/a", "n/d/a", "n/d/e", "d/n/a", "d/n/e"])
COMING_AND_GOING = st.builds(
    str.format, st.sampled_from(['mkdir -p "$(dirname {0})"; touch {0} {0}2', "rm {0}"]), NESTED
)
SHORT_SCRIPTS = st.lists(CHANGES | COMING_AND_GOING, min_size=2, max_size=4).map("\n".join)


@for_all(scripts=st.lists(SHORT_SCRIPTS, min_size=15, max_size=18), examples=6)
def test_merged_layers_show_the_same_tree(on_disk, scripts):
    twins = Twins(on_disk)
    with Sandbox(cow_policy("overlay", twins.work), backend="portable", keep_changes=False) as box:
        for number, script in enumerate(scripts):
            twins.change(box, f"{script}\necho {number} >count")
            snapshot = box.snapshot()
            assert box.run(LISTING).stdout == subprocess.check_output(LISTING, shell=True, cwd=twins.plain)
        assert insides.layer_count(snapshot, twins.work) < len(scripts)
        box.apply()
    assert contents(twins.work) == contents(twins.plain)


@for_all(ours=SCRIPTS, theirs=SCRIPTS, is_users_first=st.booleans(), examples=30)
def test_no_edit_on_the_host_is_ever_lost(kind, on_disk, ours, theirs, is_users_first):
    twins = Twins(on_disk)
    before = contents(twins.work)
    with Sandbox(cow_policy(kind, twins.work), backend="portable", keep_changes=False) as box:
        box.run("true" if is_users_first else ours)
        subprocess.run(["bash", "-c", theirs], cwd=twins.work, stderr=subprocess.DEVNULL)
        box.run(ours if is_users_first else "true")
        edited = contents(twins.work)
        try:
            box.apply()
        except ApplyConflict:
            assert contents(twins.work) == edited
    after = contents(twins.work)
    for path in before.keys() | edited.keys():
        is_folder = (edited.get(path) or before[path])[0][0] == "d"
        if before.get(path) != edited.get(path) and not (is_folder and path not in edited):
            assert after.get(path) == edited.get(path), os.fsencode(path)
