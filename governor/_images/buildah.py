"""The buildah program: what its version can do, and running it on the storage that a build uses.

A build's buildah has three storages. It writes only to the first.

- `steps` has the image that each step left. That is buildah's cache.
- `bases` has the stored images that have been built on, under no name that a Dockerfile would use.
- `names` is the build's own. It holds only a list that says which of the bases each name means, so builds that run at
  once don't disturb each other. `buildah tag` couldn't do that, and takes no name with a digest.
"""

from __future__ import annotations

import json
import os
import re
import select
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from governor._linux import calls
from governor._policy.images import without_spare_tag
from governor._store.disk import write_whole
from governor._text.names import printable
from governor.errors import SandboxNotAvailable

_NO_IMAGE = "0" * 64
_CHUNK_BYTES = 1 << 16
# Under this policy `FROM oci:/path` or `FROM docker-daemon:name` reads nothing from the host.
_ANY = [{"type": "insecureAcceptAnything"}]
_POLICY = {"default": [{"type": "reject"}], "transports": {"containers-storage": {"": _ANY}}}


class BuildahProgram(NamedTuple):
    path: str
    version: tuple[int, int]

    @property
    def version_text(self) -> str:
        return f"{self.version[0]}.{self.version[1]}"

    @property
    def is_old(self) -> bool:
        """An old one's cache may overlook what a step mounts and what a here-document says."""
        return self.version < (1, 43)

    @property
    def drops_writes_to_volumes(self) -> bool:
        return self.version < (1, 37)


def find() -> str:
    path = shutil.which("buildah")
    if not path:
        raise SandboxNotAvailable("Building an image takes buildah, which is not on PATH. Install the buildah package.")
    return os.path.abspath(path)


def with_version(path: str) -> BuildahProgram:
    done = subprocess.run([path, "--version"], stdin=subprocess.DEVNULL, capture_output=True, text=True)
    found = re.search(r"version (\d+)\.(\d+)", done.stdout)
    if not found:
        said = printable(done.stderr.strip()[-300:] or f"status {done.returncode}")
        raise SandboxNotAvailable(f"{printable(path)} doesn't tell its version ({said}). Install buildah again.")
    return BuildahProgram(path, (int(found[1]), int(found[2])))


class Buildah:
    """For the root of a user namespace. It keeps its own files in `work`, which is its working folder too."""

    def __init__(self, program: BuildahProgram, work: str, has_one_id: bool) -> None:
        self._program = program
        self._work = work
        self._has_one_id = has_one_id
        self._env = os.environ | {
            "_CONTAINERS_USERNS_CONFIGURED": "done",
            "CONTAINERS_CONF_OVERRIDE": _settings_without_network(work),
            "TMPDIR": work,
        }
        self._env.pop("REGISTRY_AUTH_FILE", None)  # It pulls nothing, but would fail if that file were missing.
        self.closed_policy = f"--signature-policy={work}/closed-policy.json"
        self.open_policy = f"--signature-policy={work}/open-policy.json"
        write_whole(f"{work}/closed-policy.json", json.dumps(_POLICY).encode())
        write_whole(f"{work}/open-policy.json", json.dumps({"default": _ANY}).encode())

    def on(self, storage: str, read_only: Sequence[str] = (), driver: str = "overlay") -> list[str]:
        """The start of a command line that works on this storage."""
        argv = [self._program.path, f"--root={storage}", f"--runroot={storage}-run", f"--storage-driver={driver}"]
        argv.append(f"--short-name-alias-conf={self._work}/aliases.conf")  # Only root can lock the usual one.
        for folder in read_only:
            _lay_out(folder)
            argv.append(f"--storage-opt=overlay.imagestore={folder}")
        if self._has_one_id:
            argv.append(f"--storage-opt={driver}.ignore_chown_errors=true")
        return argv

    def ask(self, *argv: str) -> str:
        """Gives what it printed, or raises CalledProcessError."""
        done = subprocess.run(
            argv, cwd=self._work, env=self._env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, check=True
        )
        return os.fsdecode(done.stdout).strip()

    def lines_of(self, *argv: str) -> Iterator[bytes]:
        """All that it prints, as it comes. At the end it raises CalledProcessError if buildah failed."""
        process = subprocess.Popen(
            argv,
            cwd=self._work,
            env=self._env,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        assert process.stdout
        output_fd = process.stdout.fileno()
        exit_fd = calls.open_pidfd(process.pid)  # A server that a step has left running keeps the pipe open.
        watched = [fd for fd in (output_fd, exit_fd) if fd is not None]
        rest = b""
        while output_fd in select.select(watched, [], [])[0]:
            chunk = os.read(output_fd, _CHUNK_BYTES)
            if not chunk:
                break
            lines = (rest + chunk).splitlines(keepends=True)
            is_whole = lines[-1].endswith((b"\n", b"\r")) or len(lines[-1]) > _CHUNK_BYTES
            rest = b"" if is_whole else lines.pop()
            yield from lines
        if rest:
            yield rest
        if exit_fd is not None:
            os.close(exit_fd)
        process.stdout.close()
        if process.wait():
            raise subprocess.CalledProcessError(process.returncode, argv)


def write_names(storage: str, bases: str, ids: Mapping[str, str]) -> None:
    """Make a storage in which each name means the image that has that id in the storage `bases`."""
    records: dict[str, dict[str, object]] = {_NO_IMAGE: {"id": _NO_IMAGE}}
    if ids:
        with open(f"{bases}/overlay-images/images.json", "rb") as file:
            records |= {record["id"]: record for record in json.load(file)}
    meanings: dict[str, str] = {}
    for name in ids:
        # buildah would take `team/python:3` for a `python:3` that it can't find, so that name is made to mean nothing.
        while "/" in name:
            name = name.partition("/")[2]
            meanings[name] = _NO_IMAGE
    for name, image_id in ids.items():
        meanings[name] = image_id
        meanings[without_spare_tag(name)] = image_id
    images = [
        records[image_id] | {"names": [name for name in meanings if meanings[name] == image_id]}
        for image_id in set(meanings.values())
    ]
    _lay_out(storage)
    write_whole(f"{storage}/overlay-images/images.json", json.dumps(images).encode())


def _lay_out(storage: str) -> None:
    """buildah can't open a read-only storage that lacks its locks."""
    for kind in ("images", "layers"):
        os.makedirs(f"{storage}/overlay-{kind}", exist_ok=True)
        os.close(os.open(f"{storage}/overlay-{kind}/{kind}.lock", os.O_CREAT | os.O_RDONLY, 0o644))


def _settings_without_network(work: str) -> str:
    """No step uses buildah's own network, but a newer buildah looks for its helper anyway. It gets an empty one."""
    folder = f"{work}/network"
    os.makedirs(folder, exist_ok=True)
    os.close(os.open(f"{folder}/netavark", os.O_CREAT | os.O_RDONLY, 0o700))
    quoted = json.dumps(folder, ensure_ascii=False)
    settings = f"[engine]\nhelper_binaries_dir = [{quoted}]\n[network]\nnetwork_config_dir = {quoted}\n"
    write_whole(f"{work}/containers.conf", os.fsencode(settings))
    return f"{work}/containers.conf"
