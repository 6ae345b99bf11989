"""Taking saved images out of their tar file. skopeo would choose among the archive's images without asking."""

from __future__ import annotations

import os
import re
from typing import Any, NamedTuple

from governor._images import tar_stream
from governor._images.oci import Blob, names_in, read_config, read_document, read_layout
from governor._images.unpacking import Allowance, digest_of
from governor._protocol.specs import Image
from governor._text.names import printable
from governor.errors import SandboxPolicyError

_PART = re.compile(r"index\.json|blobs/sha256/[0-9a-f]{64}")


def extract_layout(archive: str, folder: str, allowance: Allowance) -> None:
    """Only the index and the blobs are taken, so the archive has no say in where anything is written."""
    os.makedirs(f"{folder}/blobs/sha256")
    with tar_stream.opened(archive) as stream:
        for member, chunks in stream.members():
            allowance.spend(max(member.size, 0), 1)
            name = os.path.normpath(member.name)
            if member.isfile() and _PART.fullmatch(name):
                with open(f"{folder}/{name}", "wb") as file:
                    file.writelines(chunks)
        stream.finish()


class SavedImage(NamedTuple):
    image: Image  # It has no name and no layers yet.
    blobs: list[Blob]
    names: list[str]


def read_saved(archive: str, folder: str, allowance: Allowance) -> list[SavedImage]:
    """All the images of a tar file in Docker's format or in OCI's. Their blobs are put in the folder."""
    files = _extract_flat(archive, folder, allowance)
    try:
        if "manifest.json" in files:
            return [_read_dockers(entry, files) for entry in read_document(files["manifest.json"], None)]
        layout = f"{folder}/layout"
        os.makedirs(f"{layout}/blobs/sha256")
        for name in filter(_PART.fullmatch, files):
            os.link(files[name], f"{layout}/{name}")
        names = names_in(layout)
        return [SavedImage(*read_layout(layout, f"@{at}", ""), [name] if name else []) for at, name in enumerate(names)]
    except SandboxPolicyError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError, FileNotFoundError) as error:
        why = "it has no manifest.json and no index.json" if isinstance(error, OSError) else printable(repr(error))
        raise SandboxPolicyError(f"It is not a whole saved image ({why:.200}). Make one with `docker save`.") from None


def _read_dockers(entry: Any, files: dict[str, str]) -> SavedImage:
    config_path = files[os.path.normpath(entry["Config"])]
    paths = [files[os.path.normpath(name)] for name in entry.get("Layers") or []]
    layers = [(path, digest_of(path)) for path in paths]
    image, blobs = read_config("", digest_of(config_path), read_document(config_path, None), layers)
    return SavedImage(image, blobs, list(entry.get("RepoTags") or []))


def _extract_flat(archive: str, folder: str, allowance: Allowance) -> dict[str, str]:
    """Gives where each of the archive's files now is. They are numbered, so it has no say in that."""
    files: dict[str, str] = {}
    links = {}
    with tar_stream.opened(archive) as stream:
        for member, chunks in stream.members():
            allowance.spend(max(member.size, 0), 1)
            name = os.path.normpath(member.name)
            if member.isfile():
                files[name] = f"{folder}/part-{allowance.files}"
                with open(files[name], "wb") as file:
                    file.writelines(chunks)
            elif member.issym():  # Docker writes a layer that occurs twice as a link to the first.
                links[name] = os.path.normpath(os.path.join(os.path.dirname(name), member.linkname))
        stream.finish()
    return {name: files[target] for name, target in links.items() if target in files} | files
