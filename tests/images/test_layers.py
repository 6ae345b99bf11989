"""What an image's layers hold besides files: deletions and extended attributes."""

import os
import struct
import tarfile

import pytest
from support.images import BUSYBOX, entry, tar_of
from support.sandboxes import said

CAP_DAC_OVERRIDE = 1


def attributes(values):
    return {f"SCHILY.xattr.{name}": value.decode(errors="surrogateescape") for name, value in values.items()}


def test_a_deletion_is_not_listed_where_there_was_nothing_to_delete(make_image, open_image):
    lower = tar_of(entry("srv/opaque/gone"), entry("srv/opaque/below/gone"))
    names = ("opaque/.wh..wh..opq", "opaque/.wh.gone", "opaque/below/.wh.gone", "new/.wh.gone", "new/kept")
    box = open_image(make_image(lower, tar_of(*(entry(f"srv/{name}") for name in names))))
    assert said(box, "cd /srv; find . 2>&1 | sort") == ". ./new ./new/kept ./opaque ./opaque/below"
    assert box.run("rm -r /srv/opaque /srv/new").ok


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


@pytest.mark.many_ids
def test_a_programs_file_capabilities_work_for_the_images_users(make_image, open_image):
    capability = struct.pack("<5I", 0x02000001, 1 << CAP_DAC_OVERRIDE, 0, 0, 0)
    headers = attributes({"security.capability": capability})
    layer = tar_of(
        entry("srv/cat", BUSYBOX.read_bytes(), mode=0o755, pax_headers=headers),
        entry("srv/private", b"read", mode=0o600),
    )
    box = open_image(make_image(layer, User="app"))
    assert not box.run("cat /srv/private").ok
    assert said(box, "/srv/cat /srv/private") == "read"
