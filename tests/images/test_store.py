"""Getting images into the store, from sound sources and from bad ones."""

import json
import os
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import callers, insides
from support.command import json_of, output_of, pull
from support.images import busybox_root, digest_of, entry, folder, link, on_image, tar_of, write_layout
from support.insides import Store, obtain_image
from support.sandboxes import said

from governor import SandboxNotAvailable, SandboxPolicy, SandboxPolicyError, run_sandboxed


def layers_in(store):
    return {path.name for path in (store / "layers").iterdir()}


def refusal(image, store, kind=SandboxPolicyError):
    with pytest.raises(kind) as raised:
        run_sandboxed(["true"], on_image(image))
    assert not [path for part in ("layers", "boxes", "images", "trash") for path in (store / part).iterdir()]
    return str(raised.value)


@pytest.mark.parametrize("compression", ["", "+gzip", "+zstd"])
def test_layers_come_to_what_their_tars_say(make_image, open_image, compression):
    files = [entry(f"srv/{name}") for name in ("gone", "stays", "swapped/old", "emptied/old", "was-a-folder/old")]
    second = tar_of(
        entry("srv/.wh.gone"),
        entry("srv/emptied/new"),
        entry("srv/emptied/.wh..wh..opq"),
        entry("srv/swapped/new"),
        entry("srv/.wh.swapped"),
        entry("srv/was-a-folder", b"first"),
        entry("srv/was-a-folder", b"second", mode=0o4711, mtime=86400),
        link("srv/twin", "srv/was-a-folder", tarfile.LNKTYPE),
        entry("srv/pipe", kind=tarfile.FIFOTYPE),
        folder("locked", mode=0o500),
        entry("locked/caf\udce9", mode=0),
    )
    box = open_image(make_image(tar_of(*files), second, tar_of(), second, compression=compression))
    found = "./emptied/new ./pipe ./stays ./swapped/new ./twin ./was-a-folder"
    assert said(box, "cd /srv; find . ! -type d | sort") == found
    assert said(box, "stat -c '%h %a %Y' /srv/twin; cat /srv/twin /locked/*") == "2 4711 86400 second"


@pytest.mark.many_ids
def test_owners_are_kept_and_one_beyond_the_range_is_nobody(make_image, open_image):
    box = open_image(make_image(tar_of(entry("a", owner=33, mode=0o2755), entry("b", owner=197609))))
    assert said(box, "stat -c '%u:%g %a' /a /b") == "33:33 2755 65534:65534 644"


def test_a_layer_is_unpacked_once_for_all_images_and_callers(make_image, store):
    images = [make_image(tar_of(entry("n", b"%d" % n)), name=f"image{n}") for n in range(3)]
    with ThreadPoolExecutor(9) as threads:
        results = list(threads.map(lambda image: run_sandboxed(["cat", "/n"], on_image(image)), images * 3))
    assert [result.stdout for result in results] == [b"0", b"1", b"2"] * 3 and len(layers_in(store)) == 4
    callers.words([*callers.GOVERNOR, "image", "rm", images[0]])
    listed = json.loads(callers.call([*callers.GOVERNOR, "image", "list", "--json"]).stdout)
    assert [image["name"] for image in listed] == images[1:] and len(layers_in(store)) == 3


def test_every_kind_of_file_is_a_source_and_a_changed_one_is_read_again(make_image, on_disk, monkeypatch):
    monkeypatch.chdir(on_disk)
    layout = make_image(tar_of(entry("n", b"yes")))
    for kind in ("oci-archive", "docker-archive"):
        subprocess.run(["skopeo", "copy", "-q", layout, f"{kind}:{kind}.tar"], check=True)
    (root := on_disk / "root").mkdir()
    subprocess.run(["tar", "-x", "--no-same-owner", "-C", root], input=busybox_root(), check=True)
    (root / "n").write_text("yes")
    subprocess.run(["tar", "-czf", "root.tar.gz", "--owner=0", "--group=0", "-C", root, "."], check=True)
    for source in (
        f"{layout}:latest",
        "oci-archive:oci-archive.tar",
        "docker-archive:docker-archive.tar",
        "./root",
        root,
        "root.tar.gz",
    ):
        assert run_sandboxed(["sh", "-c", "cat /n; stat -c %u /n"], on_image(source)).stdout == b"yes0\n", source
    (root / "n").write_text("new")
    assert run_sandboxed(["cat", "/n"], on_image(root)).stdout == b"new"
    assert callers.words([*callers.GOVERNOR, "image", "pull", "./root", "--tag", "mine"]) == ["mine:latest"]
    assert run_sandboxed(["cat", "/n"], on_image("mine")).stdout == b"new"
    with pytest.raises(SandboxPolicyError, match=r"Write (oci: or oci|docker)-archive: before its path"):
        run_sandboxed(["true"], on_image("docker-archive.tar"))


@pytest.mark.parametrize(
    "entries",
    [
        lambda outside: [entry("../" * 12 + f"{outside}/file", b"x")],
        lambda outside: [link("out", outside), entry("out/file", b"x")],
        lambda outside: [link("out", outside), entry("out/.wh.file")],
        lambda outside: [link("out", outside), link("in", "out/file", tarfile.LNKTYPE)],
        lambda outside: [link("in", f"{outside}/file", tarfile.LNKTYPE)],
        lambda outside: [entry("a/.wh...")],
    ],
    ids=["dots", "through-a-link", "deleting-through-a-link", "linking-through-a-link", "hard-link", "deleting-dots"],
)
def test_a_layer_that_reaches_out_is_refused(make_image, on_disk, store, entries):
    (outside := on_disk / "outside").mkdir()
    (outside / "file").write_text("mine")
    assert "can't be used" in refusal(make_image(tar_of(*entries(outside))), store)
    assert [(path.read_text(), path.stat().st_nlink) for path in outside.iterdir()] == [("mine", 1)]


def test_absolute_names_devices_and_replaced_links_are_made_harmless(make_image, open_image, on_disk):
    (victim := on_disk / "victim").write_text("mine")
    device = entry("srv/disk", kind=tarfile.BLKTYPE, devmajor=7)
    box = open_image(make_image(tar_of(entry(str(victim), b"its"), device, link("a", victim), entry("a", b"own"))))
    assert said(box, f"cat {victim} /a; ls /srv") == "itsown" and victim.read_text() == "mine"


def test_every_digest_is_checked(on_disk, store):
    layer = tar_of(entry("a", b"right"))
    image = write_layout(path := on_disk / "image", [layer], compression="")
    for blob in sorted((path / "blobs/sha256").iterdir()):
        right = blob.read_bytes()
        blob.write_bytes(right.replace(b"right", b"wrong").replace(b"{", b"{ "))
        assert "doesn't match its digest" in refusal(image, store)
        blob.write_bytes(right)
    with pytest.raises(SandboxPolicyError, match="digest"):
        insides.unpack_layer(
            store, f"{path}/blobs/sha256/{digest_of(layer)[7:]}", digest_of(layer), digest_of(b"other")
        )


def test_an_image_past_the_stated_bounds_is_refused_before_it_is_written(on_disk, store, monkeypatch):
    huge = write_layout(on_disk / "huge", [tar_of(entry("a", size=40 << 30))])
    assert "over 32 GiB" in refusal(huge, store)
    assert "may have 128" in refusal(write_layout(on_disk / "deep", [tar_of()] * 129), store)
    insides.limit_files_in_an_image(monkeypatch, 10)
    assert "over 10 files" in refusal(write_layout(on_disk / "many", [busybox_root()]), store)


def test_other_bad_sources_name_their_cause(make_image, on_disk, store, monkeypatch):
    assert "is for linux/s390x" in refusal(make_image(architecture="s390x"), store)
    assert "does not exist" in refusal(on_disk / "missing", store)
    assert "index.json is missing" in refusal(f"oci:{on_disk}", store)
    assert "holds the store" in refusal(on_disk, store)
    for name, data in (("text", b"hello " * 200), ("short", busybox_root()[:5000]), ("cut", busybox_root()[:1024])):
        (on_disk / name).write_bytes(data)
        assert "damaged" in refusal(on_disk / name, store)
    image = make_image(name="zstd", compression="+zstd")
    monkeypatch.setenv("PATH", "/nowhere")
    with pytest.raises(SandboxNotAvailable, match="zstd, which is not on PATH"):
        obtain_image(image)
    with pytest.raises(SandboxNotAvailable, match="Install the skopeo package"):
        obtain_image("debian:12")


@pytest.mark.parametrize("name", ["", "Debian", "a b", "--help", "a:b:c", 5, "a\0"])
def test_a_bad_name_is_refused_with_the_policy(name):
    with pytest.raises(SandboxPolicyError, match="image"):
        SandboxPolicy(use_bubblewrap=True, image=name)


def test_a_full_disk_leaves_the_store_sound(make_image, on_disk):
    big, small = make_image(tar_of(entry("big", os.urandom(16 << 20))), name="big"), make_image()
    (disk := on_disk / "disk").mkdir()
    code = f"""
        {insides.import_line("obtain_image")}
        try:
            obtain_image(sys.argv[1])
        except SandboxNotAvailable as error:
            print("fit" if "doesn't fit on the disk" in str(error) else error)
        print(len(obtain_image(sys.argv[2]).layers), len(os.listdir(os.environ["GOVERNOR_STORE_DIR"] + "/layers")))
    """
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=12M none "$0" && exec "$@"', disk]
    assert callers.words([*mount, *callers.script(code), big, small], env={"GOVERNOR_STORE_DIR": disk}) == [
        "fit",
        "1",
        "1",
    ]


def test_a_caller_that_was_late_in_making_the_store_still_waits_for_its_turn(store):
    (first := Store(str(store))).create()
    with first.turn_for("work"):
        (late := Store(str(store)))._lay_out()
        with pytest.raises(BlockingIOError), late.turn_for("work", waits=False):
            pass


@pytest.mark.parametrize("stored", ["ground:1", "docker.io/library/ground:1"])
def test_every_spelling_of_a_name_finds_the_stored_image(make_image, store, monkeypatch, stored):
    first = obtain_image(make_image(), stored)
    monkeypatch.setenv("PATH", "/nowhere")  # Without skopeo, a name that isn't found raises and pulls nothing.
    spellings = ["ground:1", "library/ground:1", "docker.io/ground:1", "index.docker.io/library/ground:1"]
    assert [obtain_image(name).id for name in spellings] == [first.id] * 4
    for other in ("ground:2", "docker.io/team/ground:1", "registry.example/library/ground:1", "localhost/ground:1"):
        with pytest.raises(SandboxNotAvailable, match="skopeo"):
            obtain_image(other)
    pull(make_image(tar_of(entry("n")), name="second"), "library/ground:1")
    [second] = json_of("image", "list")
    assert second["name"] == "library/ground:1" and obtain_image(stored).id == second["id"] != first.id
    output_of("image", "rm", "docker.io/ground:1")
    assert not json_of("image", "list")


def test_beside_a_digest_the_tag_is_no_part_of_the_name(make_image, monkeypatch):
    digest = digest_of(b"manifest")
    image = obtain_image(make_image(), f"docker.io/team/ground:1@{digest}")
    monkeypatch.setenv("PATH", "/nowhere")
    assert obtain_image(f"team/ground@{digest}").id == obtain_image(f"team/ground:2@{digest}").id == image.id


def test_a_sandbox_on_another_spelling_can_be_forked(make_image, open_image):
    pull(make_image(), "docker.io/library/ground:1")
    with open_image("ground:1").fork() as fork:
        assert fork.run("true").ok


def test_a_snapshot_fits_another_spelling_of_its_images_name(make_image, open_image):
    pull(make_image(), "ground:1")
    box = open_image("ground:1")
    box.write("/etc/note", "kept")
    snapshot = box.snapshot()
    assert open_image("docker.io/library/ground:1", snapshot=snapshot).read("/etc/note") == b"kept"
    with pytest.raises(SandboxPolicyError, match="Give it the same image"):
        open_image("docker.io/team/ground:1", snapshot=snapshot)
