"""A state folder on a small tmpfs that can be filled up."""

import contextlib
import errno
import itertools
import math
import os
import shutil
import subprocess
import time
from pathlib import Path

from support import host
from support.insides import state_dir, state_files


class StateFolder:
    """The mount is in a namespace of its holder's, and ends with it. Everyone else reaches in through /proc."""

    def __init__(self, mount_point, size_bytes):
        line = f'mount -t tmpfs -o size={size_bytes},nr_inodes=200 soak "$0" && echo && exec cat'
        self.holder = subprocess.Popen(
            ["unshare", "--mount", *["--map-root-user"] * (not host.IS_ROOT), "sh", "-c", line, mount_point],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        if not self.holder.stdout.readline():
            raise SystemExit("The soak needs a mount namespace. Allow user namespaces, or run it as root.")
        self._ballast = Path(f"/proc/{self.holder.pid}/root{mount_point}/ballast")
        self.path = self._ballast.with_name("state")
        self._full_spells = []  # [from, until]

    @property
    def is_full(self):
        return bool(self._full_spells) and self._full_spells[-1][1] == math.inf

    def was_full(self, since, until):
        return any(start <= until and since <= end for start, end in self._full_spells)

    def fill(self, of_files):
        """Leave no room for another block, and if asked none for another file."""
        self._full_spells.append([time.monotonic(), math.inf])
        self._ballast.mkdir()
        with _until_full(), open(self._ballast / "blocks", "wb", buffering=0) as file:
            while True:
                file.write(bytes(1 << 20))
        with _until_full():
            for number in itertools.count() if of_files else ():
                (self._ballast / str(number)).touch()

    def make_room(self):
        if self.is_full:
            shutil.rmtree(self._ballast)
            self._full_spells[-1][1] = time.monotonic()

    def leftovers(self):
        assert state_dir() == str(self.path)
        return state_files("live") + state_files("pools")

    def history_lines(self):
        return [line for path in sorted(self.path.glob("history/*.jsonl")) for line in path.read_bytes().splitlines()]

    def close(self):
        self.holder.communicate()


@contextlib.contextmanager
def _until_full():
    try:
        yield
    except OSError as error:
        assert error.errno == errno.ENOSPC, os.strerror(error.errno)
