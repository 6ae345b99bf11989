"""Reading one file of a stored image from its layers, with nothing mounted."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence

from governor._files.trees import Entry, Tree, joined
from governor._protocol.specs import Image
from governor._state.location import store_dir
from governor._store.store import Store

_MOST_LINKS = 40


def read_files(image: Image, paths: Sequence[str], most_bytes: int) -> list[bytes]:
    """The start of each file, or nothing if it can't be read. Symlinks lead where they do inside the image."""
    store = Store(store_dir())
    with contextlib.ExitStack() as stack:
        layers = [stack.enter_context(Tree(store.files_of(one), may_unlock=False)) for one in reversed(image.layers)]
        return [_read(layers, path, most_bytes) for path in paths]


def _read(layers: list[Tree], path: str, most_bytes: int) -> bytes:
    try:
        found = _resolve(layers, path)
        if not found:
            return b""
        with found[0].open(found[1]) as file:
            return file.read(most_bytes)
    except OSError:
        return b""


def _resolve(layers: list[Tree], path: str) -> tuple[Tree, str] | None:
    """The layer that has the regular file, and its path there. The top layer comes first in `layers`."""
    names = path.split("/")
    folders = [("", layers)]  # From the root down, each with the layers that show in it.
    links = 0
    while names and links <= _MOST_LINKS:
        name = names.pop(0)
        if name == ".." and len(folders) > 1:
            folders.pop()
        if name in ("", ".", ".."):
            continue
        here = joined(folders[-1][0], name)
        entry, showing = _look_up(folders[-1][1], here)
        if entry and entry.is_folder:
            folders.append((here, showing))
        elif entry and entry.is_link:
            folder_fd, _ = showing[0].locate(here)
            target = os.readlink(name, dir_fd=folder_fd)
            names = target.split("/") + names
            folders = folders[:1] if target.startswith("/") else folders
            links += 1
        else:
            return (showing[0], here) if entry and entry.is_file and not names else None
    return None


def _look_up(layers: list[Tree], path: str) -> tuple[Entry | None, list[Tree]]:
    """The top entry at that path, and the layers that show there. Only folders are merged."""
    top = None
    showing: list[Tree] = []
    for layer in layers:
        entry = layer.entry(path)
        if not entry:
            continue
        if top and not entry.is_folder:
            break
        top = top or entry
        showing.append(layer)
        if not entry.is_folder or layer.is_opaque(path):
            break
    return top, showing
