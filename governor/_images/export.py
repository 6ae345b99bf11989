"""Writing a stored image back out in the OCI layout, for buildah to build on or for a user to keep."""

from __future__ import annotations

import hashlib
import json
import os
import stat
import tarfile
from typing import Any

from governor._files.trees import Tree, joined, split
from governor._images.oci import ARCHITECTURE, WHOLE_NAME
from governor._images.unpacking import digest_of
from governor._linux.user_ids import callers_ids
from governor._protocol.specs import Image
from governor._store import cancelling
from governor._store.store import Store

_KIND = "application/vnd.oci.image."
_NO_TIME = "1970-01-01T00:00:00Z"


def key_of(image: Image) -> str:
    """Two images with the same key are the same to build on."""
    return hashlib.sha256(json.dumps([image.layers, _settings(image)]).encode()).hexdigest()[:32]


def export(store: Store, image: Image, folder: str) -> dict[str, str]:
    """Write a base for a build. Gives each layer by the digest of its new tar."""
    layout = _Layout(store, folder)
    digests = layout.add_layers(image)
    config = config_with(_settings(image), digests, {"created": _NO_TIME})
    layout.finish([layout.add_manifest(layout.add_document("config.v1+json", config), digests)])
    return dict(zip(digests, image.layers, strict=True))


def save(store: Store, images: list[tuple[Image, list[str]]], folder: str) -> None:
    """Write these images, each with its names, as `docker save` does: an OCI layout with a `manifest.json` in it."""
    layout = _Layout(store, folder)
    index: list[dict[str, Any]] = []
    for_docker = []
    for image, names in images:
        digests = layout.add_layers(image)
        config = layout.add_document("config.v1+json", config_with(settings_of(image), digests, image.details))
        manifest = layout.add_manifest(config, digests)
        index += [manifest | {"annotations": {WHOLE_NAME: name}} for name in names] or [manifest]
        paths = [f"blobs/sha256/{digest[7:]}" for digest in (config["digest"], *digests)]
        for_docker.append({"Config": paths[0], "RepoTags": names, "Layers": paths[1:]})
    layout.finish(index)
    layout.write("manifest.json", for_docker)


def settings_of(image: Image) -> dict[str, Any]:
    """All that the `config` part of the image's config says."""
    workdir = "" if image.workdir == "/" else image.workdir
    return _settings(image) | {"WorkingDir": workdir, "Volumes": {path: {} for path in image.volumes} or None}


def history_for(details: dict[str, Any], layers: int) -> list[dict[str, Any]]:
    """A history that doesn't tell of each layer once is replaced, since other programs would refuse it."""
    history = details.get("history") or []
    if sum(not step.get("empty_layer") for step in history) != layers:
        return [{"created": _NO_TIME, "created_by": "governor"} for _ in range(layers)]
    return list(history)


def config_with(settings: dict[str, Any], digests: list[str], details: dict[str, Any]) -> dict[str, Any]:
    return {
        "os": "linux",
        "architecture": ARCHITECTURE,
        "config": settings,
        "rootfs": {"type": "layers", "diff_ids": digests},
        "history": history_for(details, len(digests)),
        **{key: details[key] for key in ("created", "author", "comment") if details.get(key)},
    }


class _Layout:
    def __init__(self, store: Store, folder: str) -> None:
        self._store = store
        self._folder = folder
        self._blobs = f"{folder}/blobs/sha256"
        self._digests: dict[str, str] = {}  # The key is the layer.
        os.makedirs(self._blobs)

    def add_layers(self, image: Image) -> list[str]:
        draft = f"{self._folder}/draft"
        for layer in image.layers:
            if layer not in self._digests:
                pack(self._store.files_of(layer), draft)
                self._digests[layer] = digest_of(draft)
                os.rename(draft, f"{self._blobs}/{self._digests[layer][7:]}")
        return [self._digests[layer] for layer in image.layers]

    def add_document(self, kind: str, value: object) -> dict[str, Any]:
        digest = hashlib.sha256(json.dumps(value).encode()).hexdigest()
        self.write(f"blobs/sha256/{digest}", value)
        return self._entry(kind, f"sha256:{digest}")

    def add_manifest(self, config: dict[str, Any], digests: list[str]) -> dict[str, Any]:
        layers = [self._entry("layer.v1.tar", digest) for digest in digests]
        return self.add_document("manifest.v1+json", {"schemaVersion": 2, "config": config, "layers": layers})

    def finish(self, manifests: list[dict[str, Any]]) -> None:
        self.write("index.json", {"schemaVersion": 2, "manifests": manifests})
        self.write("oci-layout", {"imageLayoutVersion": "1.0.0"})

    def write(self, name: str, value: object) -> None:
        with open(f"{self._folder}/{name}", "w") as file:
            json.dump(value, file)

    def _entry(self, kind: str, digest: str) -> dict[str, Any]:
        return {"mediaType": _KIND + kind, "digest": digest, "size": os.path.getsize(f"{self._blobs}/{digest[7:]}")}


def _settings(image: Image) -> dict[str, Any]:
    return {
        "Env": image.env,
        "WorkingDir": image.workdir,
        "User": image.user,
        "Entrypoint": image.entrypoint or None,
        "Cmd": image.command or None,
        "Shell": image.shell or None,
        "OnBuild": image.on_build or None,
        **image.details.get("config", {}),
    }


def pack(folder: str, path: str, traded_ids: list[int] | None = None) -> None:
    """Write a layer as a tar. `traded_ids` are those of a user who has root's ids in this layer, as root has theirs."""
    ids = callers_ids()
    traded_uid, traded_gid = traded_ids or (0, 0)
    first_names: dict[int, str] = {}
    with Tree(folder) as tree, tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as tar:
        for name, entry in sorted(tree.walk(), key=lambda pair: pair[0].split("/")):
            if entry.is_whiteout:
                tar.addfile(tarfile.TarInfo(joined(split(name)[0], f".wh.{split(name)[1]}")))
                continue
            if not entry.can_be_copied:
                continue
            cancelling.check()
            member = tarfile.TarInfo(name)
            member.mode, member.mtime = stat.S_IMODE(entry.mode), entry.mtime_ns // 10**9
            uid, gid = ids.inside(entry.uid, entry.gid)
            member.uid = {0: traded_uid, traded_uid: 0}.get(uid, uid)
            member.gid = {0: traded_gid, traded_gid: 0}.get(gid, gid)
            if entry.is_file or entry.is_folder:
                member.pax_headers = {
                    f"SCHILY.xattr.{key}": value.decode(errors="surrogateescape")
                    for key, value in tree.attributes(name).items()
                }
            if entry.is_file and first_names.setdefault(entry.inode, name) == name:
                member.size = entry.size
                with tree.open(name) as file:
                    tar.addfile(member, file)
                continue
            if entry.is_file:
                member.type, member.linkname = tarfile.LNKTYPE, first_names[entry.inode]
            elif entry.is_link:
                member.type, member.linkname = tarfile.SYMTYPE, tree.target(name)
            else:
                member.type = tarfile.DIRTYPE if entry.is_folder else tarfile.FIFOTYPE
            tar.addfile(member)
            if entry.is_folder and tree.is_opaque(name):
                tar.addfile(tarfile.TarInfo(f"{name}/.wh..wh..opq"))
