"""What an image's layers hold besides files: deletions and extended attributes."""

import os
import struct
import tarfile

import pytest
from support.command import pull
from support.images import BUSYBOX, entry, tar_of
from support.sandboxes import said

from governor import SandboxNotAvailable, Snapshot

CAP_DAC_OVERRIDE = 1


def attributes(values):
    return {f"SCHILY.xattr.{name}": value.decode(errors="surrogateescape") for name, value in values.items()}


def test_a_deletion_is_not_listed_where_there_was_nothing_to_delete(make_image, open_image):
    lower = tar_of(entry("srv/opaque/gone"), entry("srv/opaque/below/gone"))
    names = ("opaque/.wh..wh..opq", "opaque/.wh.gone", "opaque/below/.wh.gone", "new/.wh.gone", "new/kept")
    box = open_image(make_image(lower, tar_of(*(entry(f"srv/{name}") for name in names))))
    assert said(box, "cd /srv; find . 2>&1 | sort") == ". ./new ./new/kept ./opaque ./opaque/below"
    assert box.run("rm -r /srv/opaque /srv/new").ok


def test_a_store_needs_its_devices_once_an_image_has_a_deletion(make_image, store):
    lower = tar_of(entry("srv/gone"))
    pull(make_image(lower))
    assert not (store / "has-devices").exists()
    pull(make_image(lower, tar_of(entry("srv/.wh.gone"))))
    aside = (store / "device").rename(store.with_name("device"))
    with pytest.raises(SandboxNotAvailable, match="without its device files"):
        Snapshot.list()
    aside.rename(store / "device")


def test_a_layer_keeps_its_attributes_but_cannot_bring_the_overlays_own(make_image, open_image, store):
    headers = attributes({"user.note": b"\xff\0one", "user.overlay.opaque": b"y"})
    layer = tar_of(
        entry("srv", kind=tarfile.DIRTYPE, mode=0o555, pax_headers=headers),
        entry("srv/noted", mode=0o444, pax_headers=headers),
    )
    box = open_image(make_image(tar_of(entry("srv/lower")), layer))
    assert said(box, "ls /srv") == "lower noted"
    (noted,) = store.glob("layers/*/files/srv/noted")
    assert os.getxattr(noted, "user.note") == os.getxattr(noted.parent, "user.note") == b"\xff\0one"


@pytest.fixture(params=["no bind", "the caller's", pytest.param("another's", marks=pytest.mark.root)])
def binds(request, work):
    """Whose the writable bind is decides which ids the image's users have on the host."""
    if request.param == "another's":
        os.chown(work, 4321, 4321)
    return [] if request.param == "no bind" else [work]


@pytest.mark.many_ids
def test_a_programs_file_capabilities_work_for_the_images_users(make_image, open_image, binds):
    capability = struct.pack("<5I", 0x02000001, 1 << CAP_DAC_OVERRIDE, 0, 0, 0)
    headers = attributes({"security.capability": capability})
    layer = tar_of(
        entry("srv/cat", BUSYBOX.read_bytes(), mode=0o755, pax_headers=headers),
        entry("srv/private", b"read", mode=0o600),
    )
    box = open_image(make_image(layer, User="app"), bind_rw=binds)
    assert not box.run("cat /srv/private").ok
    assert said(box, "/srv/cat /srv/private") == "read"


@pytest.mark.many_ids
def test_an_acl_names_the_images_own_users(make_image, open_image, binds):
    owner, named_user, group, mask, others = 1, 2, 4, 0x10, 0x20
    rules = [(owner, 6, -1), (named_user, 4, 1000), (group, 0, -1), (mask, 4, -1), (others, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *rule) for rule in rules)
    shared = entry("srv/shared", b"read", mode=0o640, pax_headers=attributes({"system.posix_acl_access": acl}))
    box = open_image(make_image(tar_of(shared), User="app"), bind_rw=binds)
    assert said(box, "cat /srv/shared") == "read" and not box.run("cat /srv/shared", user="other").ok


def test_a_root_that_is_a_folder_keeps_its_attributes(work, store):
    os.setxattr(work / "a", "user.note", b"kept")
    pull(work)
    [layer] = (store / "layers").iterdir()
    assert os.getxattr(layer / "files/a", "user.note") == b"kept"
