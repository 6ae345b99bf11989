"""One cgroup: its files, its processes and its removal."""

from __future__ import annotations

import errno
import os

from governor._linux import files
from governor._linux.waiting import wait_until

CONTROLLERS = ("memory", "pids", "cpu", "io")
_SIGKILL = 9


class Group:
    def __init__(self, path: str) -> None:
        self.path = path
        self.fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)

    @classmethod
    def create(cls, path: str) -> Group:
        os.mkdir(path)
        return cls(path)

    def __enter__(self) -> Group:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)
        self.fd = -1

    def read(self, name: str) -> bytes | None:
        return files.read(name, self.fd)

    def write(self, name: str, data: bytes) -> None:
        files.write(name, data, self.fd)

    def number(self, name: str) -> int | None:
        """Read a file that holds one number. Return None if the file is absent or says `max`."""
        data = self.read(name)
        return int(data) if data and data[0] != ord("m") else None

    def counter(self, name: str, key: bytes) -> int | None:
        return files.field(self.read(name), key + b" ")

    def stall_s(self, name: str, kind: bytes = b"some") -> float | None:
        """From a pressure file: the time for which `some` or all (`full`) of its tasks waited."""
        for line in (self.read(name) or b"").splitlines():
            if line.startswith(kind):
                return int(line.rpartition(b"=")[2]) / 1e6
        return None

    def controllers(self, name: str = "cgroup.controllers") -> tuple[str, ...]:
        listed = (self.read(name) or b"").decode().split()
        return tuple(controller for controller in CONTROLLERS if controller in listed)

    def hand_down(self, controllers: tuple[str, ...]) -> None:
        """Enable controllers for the children. This fails with EBUSY while the group itself holds a process."""
        if controllers:
            self.write("cgroup.subtree_control", " ".join(f"+{name}" for name in controllers).encode())

    def admit(self, pid: int) -> None:
        self.write("cgroup.procs", b"%d" % pid)

    def own_pids(self) -> list[int]:
        """Return the pids in this cgroup itself. A process in another PID namespace is listed as 0."""
        return [int(pid) for pid in (self.read("cgroup.procs") or b"").split()]

    def is_populated(self) -> bool:
        return bool(self.counter("cgroup.events", b"populated"))

    def is_frozen(self) -> bool:
        return bool(self.counter("cgroup.events", b"frozen"))

    def kill(self) -> None:
        """Send SIGKILL to all in and below the group. They are not yet dead on return."""
        try:
            self.write("cgroup.kill", b"1")
        except OSError:  # Either Linux is older than 5.14 and has no cgroup.kill, or the group is gone.
            for folder, _, _ in os.walk(self.path):
                for pid in map(int, (files.read(folder + "/cgroup.procs") or b"").split()):
                    try:
                        if pid > 0:
                            os.kill(pid, _SIGKILL)
                    except OSError:
                        pass

    def empty(self, timeout_s: float) -> bool:
        """Kill until no process is left."""

        def is_empty() -> bool:
            if populated := self.is_populated():
                self.kill()
            return not populated

        return wait_until(is_empty, timeout_s)

    def remove(self, timeout_s: float) -> None:
        """Remove the group, with any process in it and any cgroup that the agent made below it."""
        try:
            os.rmdir(self.path)
        except OSError as error:
            if error.errno == errno.EBUSY and self.empty(timeout_s):
                wait_until(self.remove_if_empty, 2)

    def remove_if_empty(self) -> bool:
        """Try to remove the group and any cgroup below it, and return whether it has gone."""
        try:
            os.rmdir(self.path)
            return True
        except OSError:
            pass
        for folder, _, _ in os.walk(self.path, topdown=False):
            try:
                os.rmdir(folder)
            except OSError:
                pass
        return not os.path.exists(self.path)
