"""A release's store of snapshots and images, with the checkout that it is about: how it is made, and unpacked."""

import json
import os
import shutil
import subprocess
import time
import zlib
from pathlib import Path

from support import insides
from support.images import BUSYBOX, entry, folder, link, on_image, tar_of, write_layout

from governor import SANDBOX_WORKSPACE, Sandbox
from release.promises import say

TOP = Path("/var/tmp/governor-sample")  # Where the samples were made.
# The overlay's `origin` is a handle of an inode, which means nothing on another disk.
_ATTRIBUTES = ["--xattrs", "--xattrs-include=user.*", "--xattrs-exclude=user.overlay.origin"]
TAR = ["tar", *_ATTRIBUTES, "--no-same-owner", "--numeric-owner", "-pz"]
ENV = {"PATH": "/usr/bin:/bin", "GIT_CONFIG_GLOBAL": "/dev/null"}
CHECKOUT = """
    git init -q -b main --template=
    git config user.name Sample
    git config user.email sample@example.org
    mkdir folder
    seq 30 >edited
    echo old | tee deleted untouched script folder/replaced >/dev/null
    git add -A
    git commit -qm base
"""
BEFORE_THE_NAMED = """
    sed -i 's/^2$/two/' edited
    git rm -q deleted
    git commit -qam 'by the agent'
    echo draft >added
"""
BEFORE_THE_AUTOMATIC = """
    echo final >added
    chmod +x script
    ln -s edited link
    rm -r folder
    mkdir folder
    echo new >folder/new
"""
IN_PRIVATE_FOLDERS = "mkdir ~/.config; echo home >~/.config/file; echo tmp >/tmp/file"
ON_THE_IMAGE = "echo changed >/etc/changed; rm /etc/deleted; echo tmp >/tmp/file"
LAYERS = [
    tar_of(
        folder("etc"),
        folder("tmp", 0o1777),
        *(entry(f"etc/{name}", b"lower\n") for name in ("changed", "deleted", "hidden", "kept")),
    ),
    tar_of(entry("etc/.wh.hidden"), entry("etc/upper", b"upper\n", mode=0o600), link("etc/link", "kept")),
]


def with_a_shell(image):
    """The image is kept small by having no programs, so busybox is bound into it."""
    return on_image(image, bind_ro=[BUSYBOX], bind_at={str(BUSYBOX): "/busybox"})


def shell(script):
    return ["/busybox", "sh", "-ec", script]


def record(archive):
    TOP.mkdir()
    try:
        os.environ["GOVERNOR_STORE_DIR"] = str(TOP / "store")
        _record_checkout(TOP / "project")
        with Sandbox(SANDBOX_WORKSPACE, env=ENV, agent="sample") as box:
            box.run(["sh", "-ec", IN_PRIVATE_FOLDERS]).check_returncode()
            box.snapshot("private")
        _record_image()
        subprocess.run([*TAR, "-cf", archive, "project", "store"], cwd=TOP, check=True)
    finally:
        shutil.rmtree(TOP)


def _record_checkout(project):
    project.mkdir()
    subprocess.run(["sh", "-ec", CHECKOUT], cwd=project, env=ENV, check=True)
    with Sandbox(SANDBOX_WORKSPACE.with_binds(cow=[project]), env=ENV, agent="sample") as box:
        box.run(["sh", "-ec", BEFORE_THE_NAMED]).check_returncode()
        box.snapshot("named")
        box.run(["sh", "-ec", BEFORE_THE_AUTOMATIC]).check_returncode()


def _record_image():
    source = write_layout(TOP / "layout", LAYERS, Env=["PATH=/bin", "SAMPLE=yes"], WorkingDir="/etc")
    say("image", "pull", source, "--tag", "sample:1")
    busybox = shutil.copy(BUSYBOX, TOP)  # The manifest names the source of each bind that is moved.
    policy = on_image("sample:1", bind_ro=[busybox], bind_at={busybox: "/busybox"})
    with Sandbox(policy, agent="sample") as box:
        box.run(shell(ON_THE_IMAGE)).check_returncode()
        box.snapshot("on-image")


def unpack(archive, top):
    """Leave `store` and `project` in `top`, as if this user had made them there and had not touched them since.

    A store knows the checkout by its path, inodes and times of change, and an image by its user's ids. No archive can
    carry those over, so they are written anew. Nothing else is.
    """
    subprocess.run([*TAR, "-xf", archive], cwd=top, check=True)
    for path in top.glob("store/*/*/*.json"):
        text = path.read_text().replace(str(TOP), str(top))
        path.write_text(json.dumps(json.loads(text, object_hook=_with_own_ids)))
    for opened in top.glob("store/layers/*/files/opened"):
        _renew_origin(opened.parent, top / "project")


def _with_own_ids(fields):
    ids = insides.callers_ids()
    if fields.get("ids"):
        fields["ids"] = list(ids)
    if fields.get("root_ids"):
        fields["root_ids"] = [ids.uid, ids.gid]
    return fields


def _renew_origin(origin, project):
    listings = json.loads(zlib.decompress((origin / "folders").read_bytes()))
    for path, listing in listings.items():
        listing[0] = (project / path).stat().st_ino
    (origin / "folders").write_bytes(zlib.compress(json.dumps(listings).encode()))
    (origin / "opened").write_text(str(time.time_ns()))
    time.sleep(0.02)  # Files are stamped by a clock that lags by up to a tick, and an edit must count as later.
