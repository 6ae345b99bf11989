"""The program of a build's governed run. It drives buildah from inside namespaces of its own.

A Dockerfile's steps then have no more rights on the host than an image's root has, can signal no process outside the
build, and see neither the host's /sys nor its disks. It reads a pickled `Order` from its input.
"""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import subprocess
import sys
from typing import NamedTuple

from governor._images.export import export
from governor._isolation import seccomp
from governor._isolation.syscalls import MACHINES
from governor._kernel import calls, mounting
from governor._kernel.user_ids import become_root_of, callers_ids
from governor._protocol.specs import Image
from governor._store.layout import Store, remove_folder, write_whole
from governor.errors import SandboxNotAvailable

OWN_FAILURE = 120  # The host is why, and not the Dockerfile.


class Order(NamedTuple):
    buildah: str
    store: str
    work: str  # It holds a `layout` to write the image to, and gets its `id` and the `known` layers.
    arguments: list[str]  # For `buildah bud`.
    bases: list[Image]  # The Dockerfile names each by its `local_name`.
    built_before: list[str]  # An image with one of these ids needn't be written again.


def local_name(base: Image) -> str:
    return f"localhost/governor-base:{base.id[:32]}"


def main() -> None:
    order: Order = pickle.load(sys.stdin.buffer)
    try:
        become_root_of(ids := callers_ids())
        mounting.make_own_namespace()
        mounting.cover_with_tmpfs(b"/sys")
        mounting.make_own_dev()
        calls.unshare(calls.NEW_PIDS)
        if pid := os.fork():
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        mounting.mount_own_proc()
        mounting.protect_hosts_nodes()
        if not ids.others and (machine := os.uname().machine) in MACHINES:
            seccomp.install(seccomp.filter_for_one_id(machine))
        _build(order, has_one_id=not ids.others)
    except (OSError, SandboxNotAvailable) as error:
        print(error, file=sys.stderr)
        sys.exit(OWN_FAILURE)
    except subprocess.CalledProcessError as error:
        sys.exit(1 if "bud" in error.cmd else OWN_FAILURE)


def _build(order: Order, has_one_id: bool) -> None:
    store, work = Store(order.store), order.work
    cache = f"{store.path}/builds/{'one-id' if has_one_id else 'all-ids'}"
    os.makedirs(cache, exist_ok=True)
    options = ["--root", f"{cache}/storage", "--runroot", f"{cache}/run", "--storage-driver", "overlay"]
    options += ["--storage-opt", "overlay.ignore_chown_errors=true"] * has_one_id
    env = os.environ | {"_CONTAINERS_USERNS_CONFIGURED": "done", "TMPDIR": work}

    def buildah(*words: str, stdout: int | None = None) -> str:
        argv = [order.buildah, *options, *words]
        return subprocess.run(
            argv, cwd=work, env=env, stdin=subprocess.DEVNULL, stdout=stdout, check=True, text=True
        ).stdout

    known: dict[str, str] = {}
    for image in order.bases:
        with store.turn_for(name := local_name(image)):
            if not os.path.exists(note := f"{cache}/base-{image.id}.json"):
                layers = export(store, image, f"{work}/base")
                buildah("tag", buildah("pull", "--quiet", "oci:base", stdout=subprocess.PIPE).split()[-1], name)
                remove_folder(f"{work}/base")
                write_whole(note, json.dumps(layers).encode())
        with open(note, "rb") as file:
            known |= json.load(file)
    write_whole(f"{work}/known", json.dumps(known).encode())
    buildah(
        "bud", "--layers", "--format=docker", "--isolation=chroot", "--pull-never", "--iidfile=id", *order.arguments
    )
    with open(f"{work}/id") as text:
        image_id = text.read()
    if image_id not in order.built_before:
        for digest in known:  # As for the stored blobs: buildah writes none that is there.
            with contextlib.suppress(FileExistsError):
                os.close(os.open(f"{work}/layout/blobs/sha256/{digest[7:]}", os.O_CREAT | os.O_EXCL, 0o600))
        buildah("push", "--quiet", "--disable-compression", image_id.removeprefix("sha256:"), "oci:layout:image")
