"""Reading an image from a folder in the OCI layout. Every document in it is checked against its digest."""

from __future__ import annotations

import hashlib
import json
import os
import re
from typing import Any, NamedTuple

from governor._protocol.specs import Image
from governor._values.names import printable, quoted
from governor.errors import SandboxPolicyError

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(os.uname().machine, os.uname().machine)
MOST_LAYERS = 128
_MOST_DOCUMENT_BYTES = 4 << 20
_MOST_INDEXES = 4
_TAG = "org.opencontainers.image.ref.name"


class Blob(NamedTuple):
    """A layer as a tar file, which may be compressed."""

    path: str
    digest: str  # Of the file.
    content_digest: str | None  # Of the tar in it. A root's own tar has none to be checked against.
    root_ids: tuple[int, int] = (0, 0)  # These count as root's too.


def read_layout(folder: str, tag: str, name: str) -> tuple[Image, list[Blob]]:
    """The image, which has no layers yet, and the blobs that they are to be made from."""
    try:
        document = _document(f"{folder}/index.json", None)
        entries = document["manifests"]
        if tag or len({entry.get("annotations", {}).get(_TAG) for entry in entries}) > 1:
            entries = _tagged(entries, tag)
        for _ in range(_MOST_INDEXES):
            document = _document(*_blob(folder, _for_this_host(entries)))
            if not (entries := document.get("manifests")):
                break
        config = _document(*_blob(folder, document["config"]))
        if (kind := f"{config['os']}/{config['architecture']}") != f"linux/{ARCHITECTURE}":
            raise _other_architecture([kind])
        digests = map(_checked_digest, config["rootfs"]["diff_ids"])
        blobs = [Blob(*_blob(folder, entry), digest) for entry, digest in zip(document["layers"], digests, strict=True)]
        if len(blobs) > MOST_LAYERS:
            raise SandboxPolicyError(f"It has {len(blobs)} layers, and an image may have {MOST_LAYERS}.")
        return _image(name, document["config"]["digest"], config.get("config") or {}, blobs), blobs
    except SandboxPolicyError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError, FileNotFoundError) as error:
        what = os.path.relpath(error.filename, folder) + " is missing" if isinstance(error, OSError) else repr(error)
        raise SandboxPolicyError(f"It is not a whole OCI image ({printable(what):.200}).") from None


def _image(name: str, digest: str, settings: dict[str, Any], blobs: list[Blob]) -> Image:
    def texts(value: Any) -> list[str]:
        if isinstance(value, str) or any("\0" in word or not isinstance(word, str) for word in value or ()):
            raise ValueError("a setting is not a list of words")
        return list(value or ())

    workdir, user = texts([settings.get("WorkingDir") or "/", settings.get("User") or ""])
    return Image(
        name=name,
        id=digest.removeprefix("sha256:"),
        layers=[],
        ids=[],
        env=texts(settings.get("Env")),
        workdir=os.path.normpath("/" + workdir.lstrip("/")),
        user=user,
        entrypoint=texts(settings.get("Entrypoint")),
        command=texts(settings.get("Cmd")),
        blobs=[blob.digest for blob in blobs],
    )


def _tagged(entries: list[Any], tag: str) -> list[Any]:
    tags = [entry.get("annotations", {}).get(_TAG, "") for entry in entries]
    if not tag or tag not in tags:
        problem = f"It has no tag {quoted(tag)}" if tag else "It holds several images"
        raise SandboxPolicyError(f"{problem}. Add a colon and one of these: {printable(', '.join(tags)):.500}.")
    return [entry for entry, own in zip(entries, tags, strict=True) if own == tag]


def _for_this_host(entries: list[Any]) -> Any:
    kinds = [f"{one['os']}/{one['architecture']}" if (one := entry.get("platform")) else None for entry in entries]
    for entry, kind in zip(entries, kinds, strict=True):
        if kind in (None, f"linux/{ARCHITECTURE}"):
            return entry
    raise _other_architecture(list(map(str, kinds))) if kinds else LookupError("it lists no image")


def _other_architecture(kinds: list[str]) -> SandboxPolicyError:
    return SandboxPolicyError(
        f"It is for {printable(', '.join(kinds)):.200}, and this host is linux/{ARCHITECTURE}. Use a build for that."
    )


def _blob(folder: str, entry: Any) -> tuple[str, str]:
    digest = _checked_digest(entry["digest"])
    return f"{folder}/blobs/{digest.replace(':', '/')}", digest


def _checked_digest(digest: str) -> str:
    if not re.fullmatch("sha256:[0-9a-f]{64}", digest):
        raise ValueError(f"{digest:.80} is no SHA-256 digest")
    return digest


def _document(path: str, digest: str | None) -> Any:
    if os.path.exists(path) and not os.path.isfile(path):
        raise ValueError(f"{os.path.basename(path)} is not a file")
    with open(path, "rb") as file:
        data = file.read(_MOST_DOCUMENT_BYTES + 1)
    if len(data) > _MOST_DOCUMENT_BYTES:
        raise ValueError("one of its documents is over 4 MiB")
    if digest and digest != f"sha256:{hashlib.sha256(data).hexdigest()}":
        raise wrong_digest(digest)
    return json.loads(data)


def wrong_digest(digest: str) -> SandboxPolicyError:
    return SandboxPolicyError(f"It is damaged: the part {digest:.19} doesn't match its digest. Get a new copy.")
