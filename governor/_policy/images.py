"""The ways in which a policy can name an image."""

from __future__ import annotations

import os
import re

from governor._text.names import quoted
from governor.errors import SandboxPolicyError

FILE_KINDS = ("oci", "oci-archive", "docker-archive")

_DEFAULT_REGISTRY = ("", "docker.io", "index.docker.io")
_MOST_CHARACTERS = 4096
_PART = r"[a-z0-9]+(?:(?:[._]|__|-+)[a-z0-9]+)*+"
_NAME = rf"(?:[A-Za-z0-9.-]+(?::[0-9]+)?/)?{_PART}(?:/{_PART})*(:\w[\w.-]{{0,127}})?(@sha256:[0-9a-f]{{64}})?"
_TAR = r"\.(tar(\.\w+)?|tgz|txz)$"


def checked_image(value: object) -> str:
    """Its one spelling: a name with its tag, or a source on this host with its whole path."""
    if not isinstance(value, (str, os.PathLike)):
        raise SandboxPolicyError(f"image takes a name or a path, not {quoted(value)}.")
    text = str.__str__(os.fsdecode(value)).strip().removeprefix("docker://")
    if not text or "\0" in text or len(text) > _MOST_CHARACTERS:
        raise SandboxPolicyError(f"image: {quoted(text)} is no name and no path. Write one such as 'debian:12'.")
    kind, colon, rest = text.partition(":")
    if colon and rest and kind in FILE_KINDS:
        path, colon, tag = rest.partition(":")
        return f"{kind}:{_whole(path)}{colon}{tag}"
    if isinstance(value, os.PathLike) or text.startswith(("/", ".", "~")) or (not colon and re.search(_TAR, text)):
        return _whole(text)
    return checked_name(text, "image")


def checked_name(text: object, what: str = "tag") -> str:
    if not isinstance(text, str) or len(text) > 400 or not (found := re.fullmatch(_NAME, text, re.ASCII)):
        raise SandboxPolicyError(
            f"{what}: {quoted(text)} is not an image's name. A name is in lower case, as in 'debian:12' or "
            "'registry.example/team/task:v2'. A path starts with ./ or /."
        )
    if text.partition(":")[0] in FILE_KINDS:
        raise SandboxPolicyError(f"{what}: {quoted(text)} would be read as a file. Choose another name.")
    return text if found[1] or found[2] else f"{text}:latest"


def spellings_of(image: str) -> list[str]:
    """The checked names that mean the same image, as Docker reads them. The first is the same for all of them."""
    if path_in(image):
        return [image]
    registry, rest = split_registry(without_spare_tag(image))
    if registry not in _DEFAULT_REGISTRY:
        return [f"{registry}/{rest}"]
    short = rest.removeprefix("library/") if rest.count("/") == 1 else rest
    paths = [short] if "/" in short else [short, f"library/{short}"]
    names = [f"{host}/{path}" if host else path for host in _DEFAULT_REGISTRY for path in paths]
    return [name for name in names if split_registry(name)[0] in _DEFAULT_REGISTRY]


def split_registry(name: str) -> tuple[str, str]:
    """The registry that a name starts with, which is empty if it has none, and the rest of the name."""
    first, slash, rest = name.partition("/")
    is_host = first == "localhost" or "." in first or ":" in first or first != first.lower()
    return (first, rest) if slash and is_host else ("", name)


def without_spare_tag(name: str) -> str:
    """Beside a digest, a tag has no say in which image is meant."""
    return re.sub(r":[\w.-]+@", "@", name)


def path_in(image: str) -> str | None:
    """The file or the folder that a checked image comes from. None for a name."""
    kind, _, rest = image.partition(":")
    return image if image.startswith("/") else rest.partition(":")[0] if kind in FILE_KINDS else None


def _whole(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))
