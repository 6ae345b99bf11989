"""Files and listeners of a test's own, for tests/fixtures/attempts.py to try."""

import contextlib
import secrets
import socket
from pathlib import Path

_PROGRAM = Path(__file__).resolve().parents[1] / "fixtures/attempts.py"
NETWORK = {"tcp", "udp"}
READING = {"read-only:read", "read-only:list"}
# All that works in a writable folder on every kernel.
WRITING = {
    f"writable:{verb}"
    for verb in ("read", "list", "write", "overwrite", "create", "mkdir", "mkfifo", "link", "rename", "delete")
}


class Places:
    def __init__(self, folder):
        self.folders = self.writable, self.read_only, self.outside = [folder / name for name in ("rw", "ro", "out")]
        for place in self.folders:
            place.mkdir(parents=True)
            (place / "file").write_text("content")
        self._listeners = contextlib.ExitStack()
        abstract = secrets.token_hex(8)
        port = self._listen(socket.AF_INET, ("127.0.0.1", 0)).getsockname()[1]
        self._listen(socket.AF_UNIX, str(self.outside / "bus"))
        self._listen(socket.AF_UNIX, f"\0{abstract}")
        self.argv = ["/usr/bin/python3", "-SIc", _PROGRAM.read_text(), *map(str, (*self.folders, port, abstract))]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._listeners.close()

    def are_untouched(self):
        """Whether the two folders that must not change are as they were made."""
        left = {path for place in (self.read_only, self.outside) for path in place.iterdir()}
        files = {self.read_only / "file", self.outside / "file"}
        return left == {*files, self.outside / "bus"} and all(file.read_text() == "content" for file in files)

    def _listen(self, family, address):
        listener = self._listeners.enter_context(socket.socket(family))
        listener.bind(address)
        listener.listen()
        return listener


def expected_under_landlock(abi, deny_network):
    """Exactly the attempts that work."""
    works = {*READING, *WRITING, "socketpair", *(() if deny_network else NETWORK)}
    if abi >= 2:
        works.add("move")
    if abi >= 3:
        works |= {f"writable:truncate{how}" for how in ("", "-reading", "-modeless", "-openat2")}
    if abi >= 9:
        works.add("own-socket")
    return works
