"""What is known of a container, apart from its live sandbox. It is stored as JSON in the engine's folder."""

from __future__ import annotations

from dataclasses import dataclass, field
from enum import StrEnum

from governor._engine.fields import Json


class State(StrEnum):
    CREATED = "created"
    RUNNING = "running"
    PAUSED = "paused"
    RESTARTING = "restarting"
    EXITED = "exited"
    REMOVING = "removing"


@dataclass
class Record:
    id: str
    name: str  # It has no slash in front.
    image_id: str  # It has no `sha256:` in front.
    config: Json  # This is Docker's Config, with the image's settings filled in.
    host_config: Json
    created_ns: int
    variables: dict[str, str] = field(default_factory=dict)  # These are the client's own, without the image's.
    state: State = State.CREATED
    started_ns: int = 0
    finished_ns: int = 0
    exit_code: int = 0
    error: str = ""
    was_oom_killed: bool = False
    restart_count: int = 0
    snapshot_id: str | None = None  # The snapshot has the container's files as they were when it last stopped.
    mounts: list[Json] = field(default_factory=list)
    networks: dict[str, Json] = field(default_factory=dict)

    @property
    def argv(self) -> list[str]:
        return [*(self.config["Entrypoint"] or ()), *(self.config["Cmd"] or ())]


def snapshot_prefix(container_id: str) -> str:
    """The names of a container's snapshots start with this, so a sweep finds even one that no record names yet."""
    return f"container-{container_id[:12]}-"
