"""Reading an image from a folder in the OCI layout. Every document in it is checked against its digest."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections import Counter
from typing import Any, NamedTuple

from governor._policy.images import spellings_of
from governor._protocol.specs import Image
from governor._text.names import printable, quoted
from governor.errors import SandboxNotAvailable, SandboxPolicyError

ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(os.uname().machine, os.uname().machine)
MOST_LAYERS = 128
_MOST_DOCUMENT_BYTES = 4 << 20
_MOST_INDEXES = 4
_MOST_CHOICES = 64
_TAG = "org.opencontainers.image.ref.name"
WHOLE_NAME = "io.containerd.image.name"  # `docker save` writes it, and only the part after the colon as the tag.
_OTHER_SETTINGS = {"Labels": dict, "ExposedPorts": dict, "Healthcheck": dict, "StopSignal": str}
_MANIFEST_TYPES = (
    "application/vnd.oci.image.manifest.v1+json",
    "application/vnd.oci.image.index.v1+json",
    "application/vnd.docker.distribution.manifest.v2+json",
    "application/vnd.docker.distribution.manifest.list.v2+json",
)
_CONFIG_TYPES = ("application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json")


class Blob(NamedTuple):
    """A layer as a tar file, which may be compressed."""

    path: str
    digest: str  # Of the file.
    content_digest: str | None  # Of the tar in it. A root's own tar has none to be checked against.
    root_ids: tuple[int, int] = (0, 0)  # These count as root's too.


def read_layout(folder: str, tag: str, name: str) -> tuple[Image, list[Blob]]:
    """The image, which has no layers yet, and the blobs that they are to be made from."""
    try:
        entries = _chosen(folder, read_document(f"{folder}/index.json", None)["manifests"], tag)
        for _ in range(_MOST_INDEXES):
            document = read_document(*_blob(folder, _for_this_host(entries)))
            if "manifests" not in document:
                break
            entries = _images_among(folder, document["manifests"])
        config = read_document(*_blob(folder, document["config"]))
        files = [_blob(folder, entry) for entry in document.get("layers") or []]
        return read_config(name, document["config"]["digest"], config, files)
    except SandboxPolicyError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError, FileNotFoundError) as error:
        what = os.path.relpath(error.filename, folder) + " is missing" if isinstance(error, OSError) else repr(error)
        raise SandboxPolicyError(f"It is not a whole OCI image ({printable(what):.200}).") from None


def read_config(name: str, digest: str, config: Any, files: list[tuple[str, str]]) -> tuple[Image, list[Blob]]:
    """As `read_layout`, from an image's config and the path and the digest of each layer's file."""
    kind = f"{config['os']}/{config['architecture']}"
    if kind != f"linux/{ARCHITECTURE}":
        raise _other_architecture([kind])
    digests = map(_checked_digest, config["rootfs"].get("diff_ids") or [])
    blobs = [Blob(*file, content_digest) for file, content_digest in zip(files, digests, strict=True)]
    if len(blobs) > MOST_LAYERS:
        raise SandboxPolicyError(f"It has {len(blobs)} layers, and an image may have {MOST_LAYERS}.")
    return image_of(name, digest, config)._replace(blobs=[blob.digest for blob in blobs]), blobs


def mentions_build_settings(folder: str, image: Image) -> bool:
    """Whether the image's history speaks of SHELL, ONBUILD or HEALTHCHECK, which the OCI format has no place for."""
    with open(f"{folder}/blobs/sha256/{image.id}", "rb") as file:
        return bool(re.search(rb"SHELL|ONBUILD|HEALTHCHECK", file.read()))


def with_build_settings(image: Image, blobs: list[Blob], original_config: str) -> Image:
    """Take those three from the file that has the image's config in Docker's format."""
    try:
        config = read_document(original_config, None)
        if (config["rootfs"].get("diff_ids") or []) != [blob.content_digest for blob in blobs]:
            raise SandboxNotAvailable("It was replaced while it was being pulled. Try it again.")
        return with_dockers_settings(image, config.get("config") or {})
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise SandboxPolicyError(f"Its config can't be read ({printable(repr(error)):.200}).") from None


def with_dockers_settings(image: Image, settings: dict[str, Any]) -> Image:
    """Add what only a config in Docker's format says."""
    details = image.details | {"config": _other_settings(settings)}
    return image._replace(
        shell=_texts(settings.get("Shell")), on_build=_texts(settings.get("OnBuild")), details=details
    )


def _other_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        key: settings[key] for key, kind in _OTHER_SETTINGS.items() if settings.get(key) and type(settings[key]) is kind
    }


def _texts(value: Any) -> list[str]:
    if isinstance(value, str) or any("\0" in word or not isinstance(word, str) for word in value or ()):
        raise ValueError("a setting is not a list of words")
    return list(value or ())


def image_of(name: str, digest: str, config: dict[str, Any]) -> Image:
    """The image that a config describes, with no layers yet."""
    settings = config.get("config") or {}
    details = {key: str(config.get(key) or "") for key in ("created", "author", "comment")}
    workdir, user = _texts([settings.get("WorkingDir") or "/", settings.get("User") or ""])
    return Image(
        name=name,
        id=digest.removeprefix("sha256:"),
        layers=[],
        ids=[],
        env=_texts(settings.get("Env")),
        workdir=_from_root(workdir),
        user=user,
        entrypoint=_texts(settings.get("Entrypoint")),
        command=_texts(settings.get("Cmd")),
        volumes=list(map(_from_root, _texts(settings.get("Volumes")))),
        shell=_texts(settings.get("Shell")),
        on_build=_texts(settings.get("OnBuild")),
        details=details
        | {"config": _other_settings(settings), "history": list(map(dict, config.get("history") or []))},
    )


def _from_root(path: str) -> str:
    return os.path.normpath("/" + path.lstrip("/"))


def names_in(folder: str) -> list[str]:
    """The name of each entry of a layout's index, which is empty if it has no whole one."""
    entries = read_document(f"{folder}/index.json", None)["manifests"]
    return [name if ":" in name else "" for name in map(_name_of, entries)]


def _chosen(folder: str, listed: list[Any], tag: str) -> list[Any]:
    """Those entries of the layout's own index that the tag means. Several are one image for several platforms."""
    entries = [entry for at, entry in enumerate(listed) if not tag or tag == f"@{at}" or _is_named(entry, tag)]
    if tag and not entries:
        raise _asking_which(f"It has no tag {quoted(tag)}", listed, listed)
    entries = _images_among(folder, entries)
    is_one_image = len({entry["digest"] for entry in entries}) == 1
    has_one_name = len(set(map(_name_of, entries))) == 1
    if not is_one_image and not (has_one_name and all(map(_platform_of, entries))):
        raise _asking_which("It holds several images", entries, listed)
    return entries


def _asking_which(problem: str, entries: list[Any], listed: list[Any]) -> SandboxPolicyError:
    """An entry that has no name of its own is offered by its place in the index."""
    names = Counter(map(_name_of, listed))
    choices = []
    for entry in entries[:_MOST_CHOICES]:
        name = _name_of(entry)
        choices.append(name if name and names[name] == 1 else f"@{listed.index(entry)}")
    return SandboxPolicyError(f"{problem}. Add a colon and one of these: {printable(', '.join(choices)):.500}.")


def _name_of(entry: Any) -> str:
    notes = entry.get("annotations") or {}
    return str(notes.get(WHOLE_NAME) or notes.get(_TAG) or "")


def _is_named(entry: Any, tag: str) -> bool:
    notes = entry.get("annotations") or {}
    spellings = spellings_of(tag if ":" in tag else f"{tag}:latest")
    return notes.get(_TAG) == tag or notes.get(WHOLE_NAME) in spellings


def _images_among(folder: str, entries: list[Any]) -> list[Any]:
    """An index may also list signatures, SBOMs and types that are yet to be invented."""

    def is_image(entry: Any) -> bool:
        if entry.get("mediaType") not in (None, *_MANIFEST_TYPES):
            return False
        if _platform_of(entry):
            return _platform_of(entry) != "unknown/unknown"
        path, digest = _blob(folder, entry)
        if len(entries) > _MOST_CHOICES or not os.path.exists(path):
            return True
        config = read_document(path, digest).get("config") or {}
        return config.get("mediaType") in (None, *_CONFIG_TYPES)

    images = list(filter(is_image, entries))
    if not images:
        raise SandboxPolicyError("It holds no image, at most other things such as an SBOM. Check its name.")
    return images


def _platform_of(entry: Any) -> str:
    platform = entry.get("platform")
    return f"{platform['os']}/{platform['architecture']}" if platform else ""


def _for_this_host(entries: list[Any]) -> Any:
    kinds = list(map(_platform_of, entries))
    for kind in (f"linux/{ARCHITECTURE}", ""):
        if kind in kinds:
            return entries[kinds.index(kind)]
    raise _other_architecture(kinds)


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


def read_document(path: str, digest: str | None) -> Any:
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
