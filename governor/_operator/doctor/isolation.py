"""Trying each kind of isolation, and saying which one the workspace profile gets."""

from __future__ import annotations

import os
import shutil
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path

from governor._isolation.landlock import abi
from governor._operator.doctor.finding import Finding, failed, try_out
from governor._state.location import store_dir
from governor.errors import EXPECTED
from governor.policy import SANDBOX_STRICT, SANDBOX_WORKSPACE

# The script first writes and reads a file of its own. That control shows that the later attempts fail because they are
# refused.
_TRIAL = """
echo mine >own && cat own || exit
cat "$1"; echo changed >"$1"; rm -f "$1"
[ -z "$2" ] || { (: <>"/dev/tcp/127.0.0.1/$2") && echo connected; }
exit 0
"""


def isolation_findings() -> Iterator[Finding]:
    yield (bubblewrap := _bubblewrap_finding())
    yield _landlock_finding()
    yield _workspace_finding(bubblewrap)
    yield _cow_finding()
    yield _image_finding()


def _image_finding() -> Finding:
    """Try an image that holds only links to the host's programs, which are bound into it under /host."""
    from governor._images import catalog
    from governor._linux.user_ids import ONE_ID_FIX, callers_ids
    from governor._store.store import Store

    name, tops = "images", [path for path in ("/usr", "/bin", "/lib", "/lib64") if os.path.exists(path)]
    try:
        with tempfile.TemporaryDirectory() as root:
            for top in tops:
                os.symlink(f"host{top}", root + top)
            places = {top: f"/host{top}" for top in tops}
            try:
                result = try_out(
                    ["id", "-u"], SANDBOX_WORKSPACE.replace(image=root, bind_ro=tops, bind_at=places), "portable"
                )
            finally:
                if catalog.find(root):
                    catalog.remove(Store(store_dir()), root)
    except EXPECTED as error:
        return failed(name, error)
    if result.stdout != b"0\n":
        return Finding(name, False, f"A test program could not run as an image's root. {result.message}")
    lacks = {"pulling": "skopeo", "building": "buildah", "some layers": "zstd"}
    missing = {what: program for what, program in lacks.items() if not shutil.which(program)}
    fixes = [f"For {what}, install {program}." for what, program in missing.items()]
    if not callers_ids().others:
        return Finding(name, True, "They have root, but no other user.", " ".join([ONE_ID_FIX, *fixes]))
    return Finding(name, True, "They have root and other users.", " ".join(fixes) or None)


def _cow_finding() -> Finding:
    name = "bind_cow"
    fix = "An overlay needs bubblewrap, Linux 5.11, and a GOVERNOR_STORE_DIR on a local disk that is no overlay itself."
    try:
        with tempfile.TemporaryDirectory(dir="/var/tmp" if os.access("/var/tmp", os.W_OK) else None) as folder:
            (file := Path(folder, "file")).write_text("mine")
            result = try_out(["rm", "file"], SANDBOX_WORKSPACE.with_binds(cow=[folder]), "portable", folder)
            was_held = result.ok and file.exists()
    except EXPECTED as error:
        return failed(name, error)
    if not was_held:
        detail = f"A test program could not work in a copy-on-write folder. {result.message}"
        return Finding(name, False, detail, fix)
    if result.enforced["bind_cow"] == "overlay":
        return Finding(name, True, "It gets an overlay, so a folder is copied once and later sandboxes share that.")
    return Finding(name, True, "Each sandbox gets a copy, which takes as long as the folder is large.", fix)


def _bubblewrap_finding() -> Finding:
    try:
        result = try_out(["sh", "-c", "test ! -e /var/lib && readlink /proc/self/ns/net"], SANDBOX_STRICT, "portable")
    except EXPECTED as error:
        return failed("bubblewrap", error)
    if not result.ok or result.stdout.decode().strip() == os.readlink("/proc/self/ns/net"):
        return Finding("bubblewrap", False, f"The strict profile did not isolate a test program. {result.message}")
    detail = "The strict profile hid the host's files and network."
    if result.enforced.get("tmp_bytes") == "none":
        fix = "Install bubblewrap 0.7 or newer, not setuid, first on PATH."
        return Finding("bubblewrap", True, f"{detail} This bwrap can't enforce tmp_bytes.", fix)
    return Finding("bubblewrap", True, detail)


def _landlock_finding() -> Finding:
    from governor._isolation.landlock.abi import abi_of_host

    try:
        version = abi_of_host()
        with tempfile.TemporaryDirectory() as folder, socket.socket() as listener:
            (work := Path(folder, "work")).mkdir()
            (secret := Path(folder, "secret")).write_text("secret")
            policy = SANDBOX_STRICT.replace(use_bubblewrap=False, use_landlock=True, bind_rw=[work])
            # bash can open a TCP connection without another program, and sh can't.
            bash = shutil.which("bash", path="/usr/bin:/bin")
            port = _listen(listener) if bash else ""
            result = try_out([bash or "sh", "-c", _TRIAL, "sh", str(secret), port], policy, "portable", str(work))
            was_held = result.stdout == b"mine\n" and secret.exists() and secret.read_text() == "secret"
    except EXPECTED as error:
        return failed("landlock", error)
    if not was_held:
        return Finding("landlock", False, f"It did not isolate a test program. {result.message}", "Use bubblewrap.")
    return Finding(
        "landlock",
        True,
        f"ABI {version} kept a test program from the host's files{' and network' if port else ''}.\n"
        f"An agent can still: {'; '.join(abi.left_open(version))}.\n"
        f"These don't work: {'; '.join(abi.broken(version))}.",
    )


def _listen(listener: socket.socket) -> str:
    """Listen on loopback, and return the port. It is empty if loopback is down."""
    try:
        listener.bind(("127.0.0.1", 0))
        listener.listen()
    except OSError:
        return ""
    return str(listener.getsockname()[1])


def _workspace_finding(bubblewrap: Finding) -> Finding:
    name = "workspace profile"
    try:
        kind = try_out(["true"], SANDBOX_WORKSPACE, "portable").isolation
    except EXPECTED:
        return Finding(
            name, False, "It can't start, as neither kind of isolation works.", bubblewrap.fix or "See above."
        )
    if kind == "bubblewrap":
        return Finding(name, True, "It gets bubblewrap.")
    fix = f"bubblewrap adds a private /tmp and loopback, allow_hosts, hide and protect_git. {bubblewrap.fix or ''}"
    return Finding(name, True, "It gets Landlock.", fix.strip())
