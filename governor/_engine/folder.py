"""An engine's folder, with its socket and its containers' records and logs. The engine locks it while it lives."""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterator

from governor._engine.record import Record, State
from governor._state.location import subfolder
from governor._text.names import printable
from governor.errors import SandboxNotAvailable

_LASTING = "lasting-"


class EngineFolder:
    def __init__(self, name: str) -> None:
        self.name = name
        self.path = os.path.join(subfolder("engines", create=True), name)
        self.lasts = name.startswith(_LASTING)
        self._lock_fd: int | None = None

    @classmethod
    def temporary(cls) -> EngineFolder:
        while True:
            folder = cls(os.urandom(6).hex())
            os.mkdir(folder.path, 0o700)
            if folder._lock():  # Otherwise a sweep has taken the new folder for a dead engine's.
                return folder

    @classmethod
    def lasting(cls, socket_path: str) -> EngineFolder:
        """The folder of every engine that listens at this path."""
        folder = cls(_LASTING + hashlib.sha256(os.fsencode(socket_path)).hexdigest()[:16])
        os.makedirs(folder.path, 0o700, exist_ok=True)
        if not folder._lock():
            raise SandboxNotAvailable(f"An engine serves {printable(socket_path)} already. Stop it, or choose another.")
        return folder

    @classmethod
    def abandoned(cls) -> Iterator[EngineFolder]:
        """Lock and give each temporary folder whose engine has died."""
        parent = subfolder("engines")
        for name in os.listdir(parent) if os.path.isdir(parent) else ():
            folder = cls(name)
            if not folder.lasts and folder._lock():
                try:
                    yield folder
                finally:
                    folder.unlock()

    @classmethod
    def kept_records(cls) -> Iterator[Record]:
        """The containers that engines keep under `--listen`, whether or not those are serving."""
        parent = subfolder("engines")
        for name in os.listdir(parent) if os.path.isdir(parent) else ():
            if name.startswith(_LASTING):
                yield from cls(name).records()

    def of_container(self, container_id: str) -> str:
        return f"{self.path}/containers/{container_id}"

    def save(self, record: Record) -> None:
        folder = self.of_container(record.id)
        os.makedirs(folder, exist_ok=True)
        with open(f"{folder}/record.new", "w") as file:
            file.write(json.dumps(vars(record)))
        os.replace(f"{folder}/record.new", f"{folder}/record.json")

    def records(self) -> list[Record]:
        """The oldest comes first. A record that is missing or cut short is left out."""
        records = []
        with contextlib.suppress(FileNotFoundError):
            for container_id in os.listdir(f"{self.path}/containers"):
                path = f"{self.of_container(container_id)}/record.json"
                with contextlib.suppress(FileNotFoundError, ValueError), open(path) as file:
                    record = Record(**json.load(file))
                    record.state = State(record.state)
                    records.append(record)
        return sorted(records, key=lambda record: record.created_ns)

    def forget(self, container_id: str) -> None:
        shutil.rmtree(self.of_container(container_id), ignore_errors=True)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def unlock(self) -> None:
        if self._lock_fd is not None:
            os.close(self._lock_fd)
            self._lock_fd = None

    def _lock(self) -> bool:
        try:
            self._lock_fd = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
            fcntl.flock(self._lock_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.stat(self.path)  # Whoever had the lock before us may have removed the folder.
        except (BlockingIOError, FileNotFoundError, NotADirectoryError):
            self.unlock()
            return False
        return True
