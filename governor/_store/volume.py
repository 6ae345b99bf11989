"""A volume is one writable folder of a box or of a snapshot. These are its kinds, and the layers that it has."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from enum import StrEnum

IMAGE_KEY = "root"


class VolumeKind(StrEnum):
    """What a volume is to its box. `_keeper/box/volumes.py` makes a `Spot` for each kind, and chooses its key."""

    COW = "cow"  # A `bind_cow` folder. Its key is its path on the host.
    IMAGE = "image"  # The root file system. Its key is `IMAGE_KEY`.
    PRIVATE = "private"  # One of the box's own folders on disk. Its key is the folder's name, such as "home".
    TMPFS = "tmpfs"  # One of the box's own folders in memory. Its key is "tmpfs " and its path in the view.

    @property
    def has_base(self) -> bool:
        """Whether such a volume has files below its own layers: those of the host's folder, or of an image."""
        return self in (VolumeKind.COW, VolumeKind.IMAGE)


@dataclass
class Volume:
    """One writable folder."""

    kind: VolumeKind
    layers: list[str] = field(default_factory=list)  # The lowest comes first.
    base: list[str] = field(default_factory=list)  # The layers of the host's folder or of an image, below the others.
    skipped: list[str] = field(default_factory=list)  # What is hidden in it, or covered by another mount.
    worktree: str | None = None  # If it is a git folder: where in it the HEAD and the index of the checkout are.
    identity: str | None = None  # That of the host's folder, which tells it from another at the same path.
    repository: str | None = None  # If it is a linked worktree: the key of its git folder's volume,
    own_git_folder: str | None = None  # and where in that its HEAD and its index are.
    # A snapshot of format 1 has an `origin` and no base. `_changes/migration.py` turns that into the other two.
    origin: str | None = None
    doubtful: list[str] = field(default_factory=list)  # These paths conflict, whatever they hold.
    spared: list[str] = field(default_factory=list)  # These differ from the base, but not by the sandbox's doing.
    # The rest is for a live box. The folder is either an overlay with `upper` on top, or a plain copy in `tree`.
    upper: str | None = None
    tree: str | None = None
    last_copy: str | None = None  # The layer that was last copied from it, with which the next can share files.

    def uses(self) -> list[str]:
        return [layer for layer in (*self.base, *self.layers, self.origin, self.upper, self.last_copy) if layer]

    def stored(self, layers: list[str]) -> Volume:
        return replace(self, layers=layers, upper=None, tree=None, last_copy=None)
