"""Docker's volumes, which are folders in the store, and which of an engine's containers use each."""

from __future__ import annotations

import os
import re
import time
from typing import Any

from governor._engine.errors import BadRequest, Conflict, NotFound
from governor._engine.events import Events
from governor._engine.folder import EngineFolder
from governor._engine.jobs import in_own_thread
from governor._engine.record import State
from governor._engine.times import rfc3339
from governor._state.location import store_dir
from governor._store.named_volumes import NamedVolume, named_volumes, remove_temporary
from governor._store.store import Store
from governor._text.names import printable, quoted

ANONYMOUS = "com.docker.volume.anonymous"
_NAME = re.compile("[a-zA-Z0-9][a-zA-Z0-9_.-]{1,254}")


class Volumes:
    """Unless `is_lasting`, an anonymous volume is temporary: it goes with this engine, or with the next one's sweep."""

    def __init__(self, events: Events, is_lasting: bool) -> None:
        self._events = events
        self._is_lasting = is_lasting
        self._users: dict[str, set[str]] = {}  # The ids of the containers that have each volume.
        self._held_fds: dict[str, int] = {}  # Those volumes are held, and so are the temporary ones.
        self._temporary: set[str] = set()

    def all(self) -> list[dict[str, Any]]:
        return list(filter(None, map(_description_of, named_volumes(Store(store_dir())))))

    def get(self, name: str) -> dict[str, Any]:
        found = _description_of(self.named(name)) if _NAME.fullmatch(name) else None
        if not found:
            raise NotFound(f"get {printable(name)}: no such volume")
        return found

    def named(self, name: str) -> NamedVolume:
        return NamedVolume(Store(store_dir()), name)

    def is_used(self, name: str) -> bool:
        return bool(self._users.get(name))

    def create(self, name: str | None, labels: dict[str, str] | None) -> str:
        """Gives its name. A volume that has that name already stays as it is."""
        if name:
            check_name(name)
        is_temporary = not name and not self._is_lasting
        if not name:
            name = os.urandom(32).hex()
            labels = {**(labels or {}), ANONYMOUS: ""}
        volume = self.named(name)
        if volume.read():
            return name
        fd = volume.make({"created_ns": time.time_ns(), "labels": labels, "is_temporary": is_temporary})
        if is_temporary:
            self._temporary.add(name)
            self._held_fds[name] = fd
        else:
            os.close(fd)
        self._events.add("volume", "create", name, {"driver": "local"})
        return name

    def take(self, name: str, container_id: str) -> None:
        self._hold(name)
        self._users.setdefault(name, set()).add(container_id)

    def release(self, name: str, container_id: str) -> None:
        self._users.get(name, set()).discard(container_id)
        if not self.is_used(name) and name not in self._temporary:
            self._let_go(name)

    async def remove(self, name: str) -> None:
        self.get(name)
        if self.is_used(name):
            users = ", ".join(sorted(self._users[name]))
            raise Conflict(f"remove {name}: volume is in use - [{users}]. Remove those containers first.")
        keeper = await in_own_thread(_kept_container_with, name)
        if keeper:
            raise Conflict(
                f"remove {name}: volume is in use by the container {keeper}, which an engine keeps under --listen. "
                "Remove that container first."
            )
        self._let_go(name)
        if not await in_own_thread(self.named(name).remove):
            raise Conflict(f"remove {name}: volume is in use by another `governor docker`. Let that one end first.")
        self._events.add("volume", "destroy", name, {"driver": "local"})

    def close(self) -> None:
        """It blocks while it removes the temporary volumes, and those that a killed engine has left."""
        for name in list(self._held_fds):
            self._let_go(name)
        remove_temporary(Store(store_dir()))

    def _hold(self, name: str) -> None:
        if name not in self._held_fds:
            try:
                self._held_fds[name] = self.named(name).hold()
            except FileNotFoundError:
                raise NotFound(f"get {name}: no such volume") from None

    def _let_go(self, name: str) -> None:
        self._users.pop(name, None)
        self._temporary.discard(name)
        if name in self._held_fds:
            os.close(self._held_fds.pop(name))


def _kept_container_with(name: str) -> str | None:
    """An engine that isn't serving holds no lock on its containers' volumes."""
    for record in EngineFolder.kept_records():
        has_it = any((mount["kind"], mount["source"]) == ("volume", name) for mount in record.mounts)
        if has_it and record.state is not State.REMOVING:
            return record.name
    return None


def check_name(name: str) -> None:
    if not _NAME.fullmatch(name):
        raise BadRequest(
            f"{quoted(name)} can't be a volume's name, which takes letters, digits, `_`, `.` and `-`. "
            "For a folder of the host's, give its absolute path."
        )


def _description_of(volume: NamedVolume) -> dict[str, Any] | None:
    fields = volume.read()
    if not fields:
        return None
    return {
        "Name": volume.name,
        "Driver": "local",
        "Mountpoint": volume.files,
        "CreatedAt": rfc3339(fields["created_ns"]),
        "Labels": fields["labels"],
        "Scope": "local",
        "Options": None,
    }
