"""The snapshots and images that a release stored open whole."""

import subprocess
import tempfile
from pathlib import Path

import pytest
from support.cow import KINDS, contents, cow_policy, kinds_of

from governor import SANDBOX_WORKSPACE, ApplyConflict, Sandbox, Snapshot
from release import store

ARCHIVES = sorted(Path(__file__).parent.glob("*/store.tar.gz"))
NAMED = {"edited": "modified", "deleted": "deleted", "added": "added"}
AUTOMATIC = NAMED | {"script": "modified", "link": "added", "folder/replaced": "deleted", "folder/new": "added"}
SCRIPTS = {"named": store.BEFORE_THE_NAMED, None: store.BEFORE_THE_NAMED + store.BEFORE_THE_AUTOMATIC}
both_snapshots = pytest.mark.parametrize("name", ["named", None], ids=["named", "automatic"])


@pytest.fixture(autouse=True, params=ARCHIVES, ids=lambda path: path.parent.name)
def project(request, monkeypatch):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as top:
        store.unpack(request.param, Path(top))
        monkeypatch.setenv("GOVERNOR_STORE_DIR", f"{top}/store")
        yield Path(top, "project")


def snapshot(name):
    (found,) = (one for one in Snapshot.list() if one.name == name)
    return found


def sh(script, folder, stdin=None):
    done = subprocess.run(["sh", "-ec", script], cwd=folder, env=store.ENV, input=stdin, stdout=subprocess.PIPE)
    done.check_returncode()
    return done.stdout.decode()


@pytest.fixture
def plain(name, tmp_path):
    """A plain checkout, in which the commands before that snapshot have run."""
    (folder := tmp_path / "plain").mkdir()
    sh(store.CHECKOUT + SCRIPTS[name], folder)
    return folder


def test_all_are_listed(project, cli):
    listed = [(one.name, one.agent, one.bind_cow) for one in Snapshot.list()]
    folders = (str(project),)
    assert listed == [
        ("named", "sample", folders),
        (None, "sample", folders),
        ("private", "sample", ()),
        ("on-image", "sample", ()),
    ]
    assert [image["name"] for image in cli("image", "list", "--json").json] == ["sample:1"]


@both_snapshots
def test_its_changes(name, project):
    assert kinds_of(snapshot(name).changes(), project) == (NAMED if name else AUTOMATIC)


@both_snapshots
def test_its_diff_is_a_patch_to_the_same_files(name, project, plain):
    sh("git apply", project, stdin=snapshot(name).diff())
    assert contents(project) == contents(plain)


@both_snapshots
def test_apply_brings_the_files_and_the_commit(name, project, plain):
    snapshot(name).apply()
    state = "git fsck --no-progress; git log --format='%s %T %D'; git status --short"
    assert contents(project) == contents(plain)
    assert sh(state, project) == sh(state, plain)


@both_snapshots
def test_a_file_that_the_user_has_edited_since_is_still_a_conflict(name, project):
    sh("sed -i 's/^2$/mine/' edited", project)
    before = contents(project)
    with pytest.raises(ApplyConflict, match="edited"):
        snapshot(name).apply()
    assert contents(project) == before


def test_what_the_user_has_done_to_other_files_since_is_kept(project):
    sh("echo mine | tee untouched new", project)
    snapshot(None).apply()
    assert sh("cat untouched new added", project).split() == ["mine", "mine", "final"]


@both_snapshots
@pytest.mark.parametrize("kind", KINDS)
def test_a_sandbox_opens_from_it(name, kind, project, plain):
    state = "ls -F . folder; cat added edited; git log --format='%s %T %D'; git status --short"
    with Sandbox(cow_policy(kind, project), snapshot=snapshot(name), env=store.ENV, keep_changes=False) as box:
        assert box.run(state).stdout.decode() == sh(state, plain)
        assert kinds_of(box.changes(), project) == (NAMED if name else AUTOMATIC)


def test_home_and_tmp_are_as_they_were():
    with Sandbox(SANDBOX_WORKSPACE, snapshot="private") as box:
        assert box.run("cat ~/.config/file /tmp/file").stdout == b"home\ntmp\n"


def test_the_image_opens_with_its_settings_and_all_its_layers():
    with Sandbox(store.with_a_shell("sample:1")) as box:
        said = box.run(store.shell("echo $SAMPLE $PWD; cat deleted link upper; stat -c %a upper; test ! -e hidden"))
    assert (said.stdout.split(), said.ok) == (b"yes /etc lower lower upper 600".split(), True)


def test_the_snapshot_on_the_image_opens_after_the_image_is_removed_and_the_store_pruned(cli):
    cli("image", "rm", "sample:1")
    cli("prune")
    with Sandbox(store.with_a_shell("sample:1"), snapshot="on-image") as box:
        said = box.run(store.shell("cat changed kept upper /tmp/file; test ! -e deleted; test ! -e hidden"))
    assert (said.stdout.split(), said.ok) == (b"changed lower upper tmp".split(), True)
