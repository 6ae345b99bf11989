"""Room in the store for one review. It counts as a live box, so a sweep removes it if its process dies."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack

from governor._changes.room import noticing_full_disk
from governor._files.copying import make_like
from governor._store.disk import new_id
from governor._store.holder import Holder
from governor._store.stack import Layer, OpenLayers, Version
from governor._store.store import Store


class Scratch:
    def __init__(self, holder: Holder, closer: ExitStack) -> None:
        self.holder = holder
        self.closer = closer
        self.layers = OpenLayers(holder.store, closer)
        self._numbers = itertools.count()
        self._has_layer = False

    def new_path(self) -> str:
        return f"{self.holder.path}/{next(self._numbers)}"

    def new_folder(self) -> str:
        path = self.new_path()
        os.mkdir(path)
        return path

    @functools.cached_property
    def layer(self) -> Layer:
        """It holds the versions that no other layer has, each under a number."""
        self._has_layer = True
        return self.layers[self.holder.new_layer()]

    def new_name(self) -> str:
        """For a file in `layer`."""
        return str(next(self._numbers))

    def kept(self, version: Version) -> Version:
        """The same version in a layer, where it stays whatever happens on the host."""
        if isinstance(version.tree, Layer):
            return version
        name = self.new_name()
        if version.entry.is_folder:
            self.layer.make_folder(name)
            self.layer.set_folder(name, version.entry, with_attributes=version.tree.attributes(version.path))
        else:
            make_like(version.tree, version.path, version.entry, self.layer.folder(""), name)
        return Version(self.layer, name, version.entry)

    def seal(self) -> None:
        if self._has_layer:
            self.holder.store.seal(self.layer.id)


@contextlib.contextmanager
def scratch_in(store: Store) -> Iterator[Scratch]:
    store.create()
    holder = store.holder("boxes", new_id())
    with ExitStack() as closer:
        closer.callback(os.close, holder.make_locked())
        closer.callback(holder.remove)
        with noticing_full_disk(store.path):
            yield Scratch(holder, closer)
