"""The program of a build's governed run. It drives buildah from inside namespaces of its own.

A Dockerfile's steps then have no more rights on the host than an image's root has, can signal no process outside the
build, see neither the host's /sys nor its disks, and have a network of their own.
It reads a pickled `BuildOrder`, and leaves a `BuildReport`.

Only buildah reads the Dockerfile, so only buildah knows which images it needs:

1. buildah builds, and may not pull. It stops at the first image that it lacks, and names it.
2. If that image is stored, buildah is given it and starts again. The steps that it has done come from its cache.
3. Otherwise this program ends. Its caller, who has the user's logins, pulls the image and starts it again.
"""

from __future__ import annotations

import contextlib
import json
import os
import pickle
import re
import resource
import subprocess
import sys
from typing import Any, NamedTuple

from governor._files.trees import Tree
from governor._images import build_log
from governor._images.build_inputs import Inputs
from governor._images.build_network import enter_own_network
from governor._images.buildah import Buildah, BuildahProgram, write_names
from governor._images.export import export, key_of
from governor._images.oci import ARCHITECTURE
from governor._isolation import seccomp
from governor._isolation.bubblewrap.image import APT_WITH_ONE_ID
from governor._isolation.syscalls import MACHINES
from governor._linux import calls, mounting
from governor._linux.user_ids import become_root_of, callers_ids
from governor._policy.binds import holds
from governor._policy.images import checked_name, spellings_of
from governor._protocol.messages import OwnNetwork
from governor._protocol.specs import Image
from governor._store.disk import remove_folder, write_whole
from governor._store.store import Store
from governor._text.names import printable
from governor.errors import SandboxNotAvailable, SandboxPolicyError

OWN_FAILURE = 120  # The host is why, and not the Dockerfile.

# These may find a bind where there is none, as in a comment. That costs only time.
_MAY_BIND = re.compile(r"--mount=(?!type=(cache|tmpfs|secret|ssh)\b)")
_MAY_BIND_STAGE = re.compile(r"--mount=\S*from=")
_PLATFORM = {
    f"{side}{name}": value
    for side in ("TARGET", "BUILD")
    for name, value in {"PLATFORM": f"linux/{ARCHITECTURE}", "OS": "linux", "ARCH": ARCHITECTURE}.items()
}


class BuildOrder(NamedTuple):
    program: BuildahProgram
    store: str
    work: str  # It holds a `layout` to write the image to, and gets the `report`.
    inputs: Inputs
    stored: list[Image]
    bases: dict[str, Image]  # Those that the Dockerfile is known to need, by the names that it has for them.
    network: OwnNetwork
    keeper_fd: int  # This is a connection to the run's own keeper, which is to be sent `network`.


class BuildReport(NamedTuple):
    bases: dict[str, Image]
    to_pull: str | None = None  # The rest is only there if this is None.
    image_id: str = ""
    known_layers: dict[str, str] = {}  # The bases', by the digests of their tars.  # noqa: RUF012 - it is never changed
    settings: dict[str, Any] = {}  # In Docker's format, since the OCI layout has no place for some.  # noqa: RUF012


class _Failed(Exception):
    """The Dockerfile is why. buildah has said more."""


def main() -> None:
    order: BuildOrder = pickle.load(sys.stdin.buffer)
    try:
        ids = callers_ids()
        become_root_of(ids)
        mounting.make_own_namespace()
        _protect_context(order)
        mounting.cover_with_tmpfs(b"/sys")
        _cover_roots_settings()
        mounting.make_own_dev()
        calls.unshare(calls.NEW_PIDS)
        pid = os.fork()
        if pid:
            os.close(order.keeper_fd)
            sys.exit(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        mounting.mount_own_proc()
        enter_own_network(order.network, order.keeper_fd, order.work)
        mounting.protect_hosts_nodes()
        machine = os.uname().machine
        if not ids.others and machine in MACHINES:
            seccomp.install(seccomp.filter_for_one_id(machine))
        os.umask(0o022)
        report = _Build(order, has_one_id=not ids.others).run()
        write_whole(f"{order.work}/report", pickle.dumps(report))
    except _Failed:
        sys.exit(1)
    except SandboxPolicyError as error:
        sys.exit(str(error))
    except (OSError, SandboxNotAvailable) as error:
        print(error, file=sys.stderr)
        sys.exit(OWN_FAILURE)
    except subprocess.CalledProcessError:
        sys.exit(OWN_FAILURE)


def _protect_context(order: BuildOrder) -> None:
    """Make the context read-only, and show it at `source` too, since buildah takes `[` in a path for a pattern."""
    source = f"{order.work}/source"
    os.makedirs(source, exist_ok=True)
    mounting.bind(order.store, order.store)  # It stays writable if it lies in the context.
    mounting.bind(order.inputs.context, order.inputs.context, is_read_only=True)
    mounting.bind(order.inputs.context, source)
    for path in order.inputs.hidden:
        if os.path.isdir(f"{source}/{path}"):
            mounting.cover_with_tmpfs(os.fsencode(f"{source}/{path}"))


def _cover_roots_settings() -> None:
    """A new buildah takes itself for root here, and gives up if it may not look for root's settings."""
    home = os.path.expanduser("~root")
    for folder in (home, f"{home}/.config", f"{home}/.config/containers"):
        if os.path.isdir(folder) and not os.access(folder, os.X_OK):
            mounting.cover_with_tmpfs(os.fsencode(folder))


class _Build:
    def __init__(self, order: BuildOrder, has_one_id: bool) -> None:
        self._order = order
        self._work = order.work
        self._has_one_id = has_one_id
        self._store = Store(order.store)
        self._cache = f"{order.store}/builds/{order.program.version_text}-{'one-id' if has_one_id else 'all-ids'}"
        self._buildah = Buildah(order.program, order.work, has_one_id)
        self._bases = dict(order.bases)
        self._known_layers: dict[str, str] = {}
        os.makedirs(self._cache, exist_ok=True)

    def run(self) -> BuildReport:
        while True:
            ids = {name: self._id_of(image) for name, image in self._bases.items()}
            write_names(f"{self._work}/names", f"{self._cache}/bases", ids)
            name = self._attempt()
            if name is None:
                return self._finish()
            if name in self._bases:
                raise SandboxPolicyError(
                    f"buildah doesn't take the stored {name}. Check that the step asks for no other platform than "
                    f"linux/{ARCHITECTURE}."
                )
            wanted = spellings_of(checked_name(name, "FROM"))
            image = next((image for image in self._order.stored if image.name in wanted), None)
            if not image:
                return BuildReport(self._bases, to_pull=name)
            self._bases[name] = image

    def _id_of(self, base: Image) -> str:
        """The id that buildah has for a stored image. It is handed over the first time."""
        name = f"governor-base-{key_of(base)}"
        path = f"{self._cache}/{name}.json"
        with self._store.turn_for(name):
            if not os.path.exists(path):
                layers = export(self._store, base, f"{self._work}/{name}")
                pull = [*self._buildah.on(f"{self._cache}/bases"), "pull", "--quiet", self._buildah.open_policy]
                image_id = self._buildah.ask(*pull, f"oci:{name}").split()[-1]
                remove_folder(f"{self._work}/{name}")
                write_whole(path, json.dumps({"id": image_id, "layers": layers}).encode())
        with open(path, "rb") as file:
            note = json.load(file)
        self._known_layers |= note["layers"]
        return str(note["id"])

    def _attempt(self) -> str | None:
        """Gives the name of an image that buildah lacks, or None if it has built."""
        argv = [*self._on_steps(), "bud", "--layers", "--format=docker", "--isolation=chroot", "--pull-never"]
        argv += ["--iidfile=id", self._buildah.closed_policy, *self._options(), *self._context()]
        missing = None
        has_volume = False
        try:
            for line in self._buildah.lines_of(*argv):
                text = line.decode(errors="replace")
                missing = build_log.missing_image_in(text)
                if missing:
                    continue
                sys.stdout.buffer.write(line)
                sys.stdout.buffer.flush()
                instruction = build_log.instruction_in(text)
                if instruction in ("FROM", "VOLUME"):
                    has_volume = instruction == "VOLUME"
                elif instruction == "RUN" and has_volume and self._order.program.drops_writes_to_volumes:
                    raise SandboxPolicyError(
                        f"buildah {self._order.program.version_text} would drop what this step writes to a VOLUME. "
                        f"Move VOLUME below the last RUN, or use buildah 1.37 or later. {build_log.NEWER_BUILDAH}"
                    )
        except subprocess.CalledProcessError:
            if not missing:
                raise _Failed from None
            return missing
        return None

    def _instructions(self) -> str:
        triggers = [trigger for base in self._bases.values() for trigger in base.on_build]
        return "\n".join([self._order.inputs.dockerfile, *triggers])

    def _on_steps(self) -> list[str]:
        """Where buildah's cache could take another build's step for ours, the build gets a cache of its own.

        Even a new buildah overlooks a change to a mounted stage, if that stage has itself come from the cache.
        """
        text = self._instructions()
        is_too_old = self._order.program.is_old and (_MAY_BIND.search(text) or "<<" in text)
        folder = self._work if is_too_old or _MAY_BIND_STAGE.search(text) else self._cache
        return self._buildah.on(f"{folder}/steps", [f"{self._cache}/bases", f"{self._work}/names"])

    def _options(self) -> list[str]:
        inputs = self._order.inputs
        options = list(inputs.options)
        arguments = inputs.arguments
        if self._order.program.is_old:  # Its FROM sees the platform's arguments only if they are declared.
            declarations = "".join(f"ARG {name}\n" for name in _PLATFORM)
            options.append(f"--file={self._written('platform', declarations)}")
            arguments = _PLATFORM | arguments
        options.append(f"--file={self._written('Dockerfile', inputs.dockerfile)}")
        options += [f"--build-arg={name}={value}" for name, value in arguments.items()]
        for name, kind in (("nofile", resource.RLIMIT_NOFILE), ("nproc", resource.RLIMIT_NPROC)):
            soft, hard = resource.getrlimit(kind)
            options.append(f"--ulimit={name}={soft}:{hard}")  # Left to itself, buildah tries to raise them.
        if self._has_one_id:
            apt_settings = self._written("apt.conf", APT_WITH_ONE_ID.decode())
            options.append(f"--volume={apt_settings}:/etc/apt/apt.conf.d/00-one-id:ro")
        return options

    def _context(self) -> list[str]:
        """An ignore file holds only for COPY and ADD, and a bind may be written to. So a bind gets a copy."""
        inputs = self._order.inputs
        ignoring = f"--ignorefile={self._written('ignored', inputs.ignored)}"
        source = f"{self._work}/source"
        if not inputs.hidden and not _MAY_BIND.search(self._instructions()):
            return [ignoring, source]
        link = f"{self._work}/copy"
        if not os.path.exists(link):
            buildah = self._buildah.on(f"{self._work}/copies", driver="vfs")
            container = self._buildah.ask(*buildah, "from", self._buildah.closed_policy, "scratch")
            self._buildah.ask(*buildah, "copy", "--quiet", ignoring, f"--contextdir={source}", container, source, "/")
            folder = self._buildah.ask(*buildah, "mount", container)
            with Tree(folder) as tree:
                for path in inputs.hidden:
                    tree.remove(path)
                if self._order.program.is_old:
                    self._refuse_mounted_links(tree)
            os.symlink(folder, link)
        return [f"--ignorefile={self._written('nothing-ignored', '')}", os.readlink(link)]

    def _refuse_mounted_links(self, context: Tree) -> None:
        """An old buildah follows a link in a mount's source on the host, and would show a step what lies there."""
        mounts = " ".join(re.findall(r"--mount=\S+", self._instructions()))
        words = set(re.split(r"[\s,=/\"']", mounts))
        for path, entry in context.walk():
            is_named = os.path.basename(path) in words or "$" in mounts
            if entry.is_link and is_named and not holds(context.root, os.path.realpath(f"{context.root}/{path}")):
                raise SandboxPolicyError(
                    f"{printable(path)} is a link that leads out of the context, and a step may mount it. buildah "
                    f"{self._order.program.version_text} would follow it on the host. Replace it with a copy, or use "
                    f"buildah 1.43 or later. {build_log.NEWER_BUILDAH}"
                )

    def _written(self, name: str, text: str) -> str:
        path = f"{self._work}/{name}"
        write_whole(path, os.fsencode(text))
        return path

    def _finish(self) -> BuildReport:
        with open(f"{self._work}/id") as file:
            image_id = file.read()
        report = BuildReport(self._bases, image_id=image_id, known_layers=self._known_layers)
        if any(image.stamp == image_id for image in self._order.stored):
            return report
        for digest in self._known_layers:  # As for the stored blobs: buildah writes none that is there.
            with contextlib.suppress(FileExistsError):
                os.close(os.open(f"{self._work}/layout/blobs/sha256/{digest[7:]}", os.O_CREAT | os.O_EXCL, 0o600))
        buildah = self._on_steps()
        name = image_id.removeprefix("sha256:")
        options = ["--quiet", "--disable-compression", self._buildah.open_policy]
        self._buildah.ask(*buildah, "push", *options, name, "oci:layout:image")
        settings = json.loads(self._buildah.ask(*buildah, "inspect", "--type=image", name))["Docker"]["config"]
        return report._replace(settings=settings)
