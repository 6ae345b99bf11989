"""Renaming an image's folders. tests/cow/test_renames.py has the kinds of rename that need no image."""

import pytest
from support.images import entry, folder, tar_of
from support.sandboxes import said


@pytest.fixture
def image(make_image):
    return make_image(
        tar_of(
            folder("srv/data", 0o2755, owner=1000),
            entry("srv/data/tool", b"tool\n", mode=0o4755, owner=1001),
            folder("home/app", 0o700, owner=1000),
            folder("home/app/project", owner=1000),
            folder("home/app/project/roots", 0o700),
            entry("home/app/project/roots/file", b"root's\n", mode=0o600),
        )
    )


def test_a_folder_of_the_image_is_renamed_and_not_copied(open_image, image):
    box = open_image(image)
    before = said(box, "cd /srv; stat -c '%A %u %g %Y' data data/tool")
    assert said(box, "cd /; mv srv moved; cd moved; stat -c '%A %u %g %Y' data data/tool") == before
    box.snapshot()
    assert said(box, "exec 3>>/moved/data/tool; mv /moved /srv; echo more >&3; cat /srv/data/tool") == "tool more"


@pytest.mark.many_ids
def test_an_images_user_renames_with_its_own_rights(open_image, image, store):
    box = open_image(image)
    assert b"Permission denied" in box.run("mv /srv/data /srv/mine", user="app").stderr
    assert len(list(store.glob("layers/*/files/srv/data/tool"))) == 1
    # A copy would fail, since this user can't read all that is in the folder.
    assert said(box, "cd /home/app; mv project new; stat -c '%U %a' new new/roots", user="app") == "app 755 root 700"
    assert said(box, "cat /home/app/new/roots/file") == "root's"


def test_a_bind_goes_along_with_a_folder_of_the_image(open_image, image, work):
    box = open_image(image, bind_rw=[work], bind_at={work: "/srv/data/work"})
    assert said(box, "mv /srv /moved && cat /moved/data/work/a", cwd="/") == "one"
    snapshot = box.snapshot()
    assert said(box, "mv /moved/data /data && cat /data/work/a", cwd="/") == "one"
    assert b"busy" in box.run("mv /data /dev/shm", cwd="/").stderr
    box.restore(snapshot)
    assert said(box, "cat /srv/data/work/a") == "one"
    assert (work / "a").read_text() == "one\n"


def test_a_bind_within_a_copy_on_write_folder_goes_along_with_both(open_image, image, work):
    (work / "pkg/out").mkdir(parents=True)
    (work / "pkg/out/built").write_text("built\n")
    at = {work: "/srv/work", work / "pkg/out": "/srv/work/pkg/out"}
    box = open_image(image, bind_cow=[work], bind_rw=[work / "pkg/out"], bind_at=at)
    said(box, "mv pkg lib && mv /srv /moved")
    snapshot = box.snapshot()
    assert said(box, "cat /moved/work/lib/out/built", cwd="/") == "built"
    box.discard()
    assert said(box, "cd /moved/work; cat pkg/out/built; mv pkg lib", cwd="/") == "built"
    box.snapshot()
    assert said(box, "cat /moved/work/lib/out/built", cwd="/") == "built"
    box.restore(snapshot)
    assert said(box, "cat /srv/work/pkg/out/built") == "built"
