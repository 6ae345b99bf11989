"""Writing a stored image back out in the OCI layout, for buildah to build on."""

from __future__ import annotations

import hashlib
import json
import os
import stat
import tarfile

from governor._files.trees import Tree, joined, split
from governor._images.oci import ARCHITECTURE
from governor._images.unpacking import digest_of
from governor._linux.user_ids import callers_ids
from governor._protocol.specs import Image
from governor._store.store import Store

_KIND = "application/vnd.oci.image."


def key_of(image: Image) -> str:
    """Two images with the same key are the same to build on."""
    return hashlib.sha256(json.dumps([image.layers, _settings(image)]).encode()).hexdigest()[:32]


def export(store: Store, image: Image, folder: str) -> dict[str, str]:
    """Gives each layer by the digest of its new tar."""
    os.makedirs(blobs := f"{folder}/blobs/sha256")

    def entry(kind: str, digest: str) -> dict[str, object]:
        return {"mediaType": _KIND + kind, "digest": digest, "size": os.path.getsize(f"{blobs}/{digest[7:]}")}

    def document(kind: str, value: object) -> dict[str, object]:
        digest = hashlib.sha256(data := json.dumps(value).encode()).hexdigest()
        with open(f"{blobs}/{digest}", "wb") as file:
            file.write(data)
        return entry(kind, f"sha256:{digest}")

    digests = []
    for layer in image.layers:
        _pack(store.files_of(layer), draft := f"{folder}/draft")
        digests.append(digest_of(draft))
        os.rename(draft, f"{blobs}/{digests[-1][7:]}")
    config = {
        "os": "linux",
        "architecture": ARCHITECTURE,
        "config": _settings(image),
        "rootfs": {"type": "layers", "diff_ids": digests},
        "history": [{"created": "1970-01-01T00:00:00Z", "created_by": "governor"} for _ in digests],
        "created": "1970-01-01T00:00:00Z",
    }
    parts = {"config": document("config.v1+json", config), "layers": [entry("layer.v1.tar", one) for one in digests]}
    manifest = document("manifest.v1+json", {"schemaVersion": 2, **parts})
    for name, value in (
        ("index.json", {"schemaVersion": 2, "manifests": [manifest]}),
        ("oci-layout", {"imageLayoutVersion": "1.0.0"}),
    ):
        with open(f"{folder}/{name}", "w") as text:
            json.dump(value, text)
    return dict(zip(digests, image.layers, strict=True))


def _settings(image: Image) -> dict[str, object]:
    return {
        "Env": image.env,
        "WorkingDir": image.workdir,
        "User": image.user,
        "Entrypoint": image.entrypoint or None,
        "Cmd": image.command or None,
        "Shell": image.shell or None,
        "OnBuild": image.on_build or None,
    }


def _pack(folder: str, path: str) -> None:
    ids, first_names = callers_ids(), dict[int, str]()
    with Tree(folder) as tree, tarfile.open(path, "w", format=tarfile.PAX_FORMAT) as tar:
        for name, entry in sorted(tree.walk(), key=lambda pair: pair[0].split("/")):
            if entry.is_whiteout:
                tar.addfile(tarfile.TarInfo(joined(split(name)[0], f".wh.{split(name)[1]}")))
                continue
            member = tarfile.TarInfo(name)
            member.mode, member.mtime = stat.S_IMODE(entry.mode), entry.mtime_ns // 10**9
            member.uid, member.gid = ids.inside(entry.uid, entry.gid)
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
