"""The manifest of a snapshot or of a live box, which says what layers each of its writable folders is made of."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from governor._store.disk import new_id
from governor._store.volume import IMAGE_KEY, Volume, VolumeKind
from governor.errors import SandboxPolicyError


@dataclass
class Manifest:
    id: str
    agent: str
    created_at: float
    bind_cow: list[str]
    bind_at: dict[str, str]
    hide: list[str]
    keeps_changes: bool = True
    name: str | None = None
    size_bytes: int = 0
    volumes: dict[str, Volume] = field(default_factory=dict)
    image: dict[str, Any] | None = None  # The fields of an `Image`.
    root_ids: list[int] | None = None  # With an image: the uid and the gid on the host of its root.
    bind_rw: list[str] = field(default_factory=list)  # With an image: where its users may have left files.
    # Where the `bind_cow` files come from. Each sandbox that changed them is a **line**, which counts the times that
    # they were saved. A state was made from another if it is at least as far along each of that one's lines.
    lineage: dict[str, int] = field(default_factory=dict)
    line: str | None = None  # For a live box: its own, once it has one.
    saved_layers: list[str] = field(default_factory=list)  # For a live box: those that `lineage` describes.

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Manifest:
        volumes = {}
        for key, each in fields["volumes"].items():
            kind = VolumeKind(each["kind"]) if "kind" in each else _kind_in_key(key)
            volumes[key] = Volume(**each | {"kind": kind})
        fields = fields | {"volumes": volumes}
        return cls(**fields)

    @property
    def user_ids(self) -> list[int] | None:
        """The uid and the gid of the image's user, if that user stands for the caller."""
        return (self.image or {}).get("user_ids")

    def note_saving(self, volumes: Mapping[str, Volume]) -> None:
        """Advance the lineage, unless the files are as they were last saved."""
        layers = cow_layers(volumes)
        if layers != self.saved_layers:
            self.line = self.line or new_id()
            self.lineage = self.lineage | {self.line: self.lineage.get(self.line, 0) + 1}
            self.saved_layers = layers

    def start_from(self, snapshot: Manifest | None) -> None:
        self.lineage = snapshot.lineage if snapshot else {}
        self.line = None
        self.saved_layers = cow_layers(snapshot.volumes) if snapshot else []

    def lacks_a_base(self) -> bool:
        return any(volume.origin for volume in self.volumes.values())

    def cow_volumes(self) -> dict[str, Volume]:
        return {key: volume for key, volume in self.volumes.items() if volume.kind is VolumeKind.COW}

    def uses(self) -> set[str]:
        return {layer for volume in self.volumes.values() for layer in volume.uses()}


def cow_layers(volumes: Mapping[str, Volume]) -> list[str]:
    return [layer for key in sorted(volumes) if volumes[key].kind is VolumeKind.COW for layer in volumes[key].layers]


def check_image_fits(snapshot: Manifest, box: Manifest) -> None:
    if snapshot.image and box.image and snapshot.image["id"] != box.image["id"]:
        raise SandboxPolicyError(
            f"The snapshot is of another version of {box.image['name']}. Open a new sandbox from the snapshot instead."
        )
    if snapshot.image and snapshot.user_ids != box.user_ids:
        raise SandboxPolicyError(
            "The image's user has other ids on the host in the snapshot than in this sandbox, as when only one of the "
            "two has a writable bind. Open a new sandbox from the snapshot instead."
        )
    if snapshot.image and snapshot.root_ids != box.root_ids:
        raise SandboxPolicyError(
            "In the snapshot, the image's root is another user of the host. "
            "Give the policy a first writable bind with the same owner as the snapshot's sandbox had."
        )


def _kind_in_key(key: str) -> VolumeKind:
    """For a manifest that an earlier Governor stored, whose volumes don't name their kind."""
    if key.startswith("/"):
        return VolumeKind.COW
    if key.startswith("tmpfs "):
        return VolumeKind.TMPFS
    if key == IMAGE_KEY:
        return VolumeKind.IMAGE
    return VolumeKind.PRIVATE
