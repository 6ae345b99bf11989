"""A store that has been copied, or of which a part is damaged."""

import os
import shutil
import subprocess

import pytest
from support.callers import GOVERNOR, call
from support.cow import cow_policy
from support.images import BUSYBOX, busybox_root, entry, on_image, tar_of, write_layout

from governor import Sandbox, SandboxNotAvailable, SandboxPolicyError, Snapshot, run_sandboxed

WITHOUT_LINKS = "cp -a --no-preserve=links {0} {1}"
EDITS = "rm b; rm -r src; mkdir src; echo new >src/new"
EDITED = b"a src/new"


def governor(*words):
    return call([*GOVERNOR, *words], "portable")


def open_on(work, snapshot=None):
    return Sandbox(cow_policy("overlay", work), snapshot=snapshot, backend="portable", keep_changes=False)


def files_in(work, snapshot):
    with open_on(work, snapshot) as box:
        return box.run("echo a* b* src/* | sed 's/ b\\*//'").stdout.strip()


@pytest.fixture
def two_snapshots(work):
    """The second has the layers of the first, and no others in `work`."""
    with open_on(work) as box:
        box.run(EDITS).check_returncode()
        return box.snapshot("first"), box.snapshot("second")


def replace_by_copy(store, command):
    original = store.rename(store.with_name("original"))
    subprocess.run(command.format(original, store), shell=True, check=True)
    return original


def test_a_copy_without_hard_links_loses_no_layer_that_is_in_use(two_snapshots, work, store):
    replace_by_copy(store, WITHOUT_LINKS)
    assert governor("prune").returncode == 0
    assert files_in(work, "first") == EDITED
    Snapshot.get("first").remove()
    with open_on(work, "second") as box:
        Snapshot.get("second").remove()
        assert governor("prune").returncode == 0
        assert box.run("cat src/new").stdout == b"new\n"
    assert not os.listdir(store / "layers")


def test_an_image_outlasts_its_runs_in_a_copy_without_hard_links(on_disk, store):
    root = tar_of(entry("bin/true", BUSYBOX.read_bytes(), mode=0o755))  # Only root could copy another user's files.
    image = write_layout(on_disk / "image", [root], compression="")
    assert run_sandboxed(["true"], on_image(image)).ok
    layers = os.listdir(store / "layers")
    replace_by_copy(store, WITHOUT_LINKS)
    assert run_sandboxed(["true"], on_image(image)).ok
    assert governor("prune").returncode == 0
    assert os.listdir(store / "layers") == layers
    assert governor("image", "rm", image).returncode == 0


def test_prune_keeps_what_only_a_manifest_names(two_snapshots, work, store):
    for uses in store.glob("snapshots/*/uses"):
        shutil.rmtree(uses)
    assert governor("prune").returncode == 0
    assert files_in(work, "second") == EDITED


@pytest.mark.parametrize(
    ("command", "lost"),
    [
        ("cp -a --no-preserve=xattr,links {0} {1}", "extended attributes"),
        ("mkdir {1}; tar -C {0} -c . | tar -C {1} -xp", "extended attributes"),
        ("cp -a {0} {1}; find {1} -type c -delete", "device files"),  # As rsync leaves it, unless root runs it.
    ],
)
def test_a_copy_without_the_marks_of_deletions_is_refused(two_snapshots, work, store, command, lost):
    layers = sorted(os.listdir(store / "layers"))
    original = replace_by_copy(store, command)
    with pytest.raises(SandboxNotAvailable, match=f"without its {lost}.*cp -a"):
        files_in(work, "first")
    assert lost in governor("prune").stderr
    assert sorted(os.listdir(store / "layers")) == layers
    store.rename(store.with_name("refused"))
    subprocess.run(["cp", "-a", original, store], check=True)
    assert files_in(work, "first") == EDITED


@pytest.mark.parametrize("damage", [b"", b"{}", b"null", b"\0" * 100])
def test_a_damaged_snapshot_is_named_and_keeps_its_layers_while_the_others_work(work, store, damage):
    with open_on(work) as box:
        sound = box.snapshot("sound")
        box.run(EDITS).check_returncode()
        damaged = box.snapshot()
    manifest = store / "snapshots" / damaged.id / "manifest.json"
    content = manifest.read_bytes()
    manifest.write_bytes(damage)
    assert Snapshot.list() == [sound]
    with open_on(work, "sound") as box:
        box.snapshot("another")
    for done in (governor("snapshots"), governor("prune", "--older-than", "0s")):
        assert done.returncode == 0 and damaged.id in done.stderr
    with pytest.raises(SandboxNotAvailable, match=f"{damaged.id}.* is damaged"):
        Snapshot.get(damaged.id)
    manifest.write_bytes(content)
    assert files_in(work, damaged.id) == EDITED


def test_a_damaged_image_keeps_its_layers_until_it_is_removed(on_disk, store):
    image = write_layout(on_disk / "image", [busybox_root()], compression="")
    assert run_sandboxed(["true"], on_image(image)).ok
    (description,) = store.glob("images/*/image.json")
    description.write_bytes(b"")
    assert governor("image", "list").returncode == 0
    pruned = governor("prune")
    assert pruned.returncode == 0 and str(description) in pruned.stderr
    assert os.listdir(store / "layers")
    assert governor("image", "rm", image).returncode == 0


@pytest.mark.native
@pytest.mark.parametrize("refused", ["hide", "bind_ro", "folder"])
def test_a_policy_that_landlock_refuses_stores_no_layer(work, store, on_disk, refused):
    fields = {"hide": {"hide": [str(work / "a")]}, "bind_ro": {"bind_ro": ["/usr", str(work / "src")]}}.get(refused, {})
    with pytest.raises((SandboxNotAvailable, SandboxPolicyError), match=r"Landlock|outside the sandbox's view"):
        run_sandboxed(["true"], cow_policy("copy", work, **fields), cwd=on_disk if refused == "folder" else None)
    assert not list(store.glob("layers/*"))
    assert run_sandboxed(["true"], cow_policy("copy", work)).ok
    assert list(store.glob("layers/*"))
