"""Which ids of the host an image's users have, and making the user namespace in which they have them."""

from __future__ import annotations

import contextlib
import os
import pwd
from collections.abc import Callable, Iterator
from typing import NamedTuple

from governor._linux import calls, files
from governor.errors import SandboxNotAvailable

NEW_USERS = 0x10000000
NOBODY = 65534
ONE_ID_FIX = (
    "Install the uidmap package, and have root run: usermod --add-subuids 100000-165535 --add-subgids 100000-165535 "
    "$USER, with a range that /etc/subuid doesn't list yet."
)
_OTHERS = 65535
_ROOTS_FIRST = 0x70000001  # Neither useradd nor systemd gives out ids this high.


class IdMap(NamedTuple):
    """How an image's ids map to the host's.

    The image's root is `uid` and `gid` on the host. Its ids 1 to `others` map to ranges that start at `first_uid` and
    `first_gid`.
    """

    uid: int
    gid: int
    first_uid: int = 0
    first_gid: int = 0
    others: int = 0

    def on_host(self, uid: int, gid: int) -> tuple[int, int]:
        """Map the image's ids to the host's.

        An unmapped id becomes nobody's if that is mapped, and otherwise root's.
        """
        uid, gid = (one if 0 <= one <= self.others else NOBODY * (self.others >= NOBODY) for one in (uid, gid))
        return self.first_uid + uid - 1 if uid else self.uid, self.first_gid + gid - 1 if gid else self.gid

    def inside(self, uid: int, gid: int) -> tuple[int, int]:
        """Map the host's ids to the image's. Every id outside the range becomes root's."""
        uid, gid = uid - self.first_uid + 1, gid - self.first_gid + 1
        return uid * (0 < uid <= self.others), gid * (0 < gid <= self.others)


def callers_ids() -> IdMap:
    uid, gid = os.geteuid(), os.getegid()
    if uid == 0:
        first = next((first for first in (_ROOTS_FIRST, 1) if _ids_from(first)), 0)
        return IdMap(0, 0, first, first, min(_ids_from(first), _OTHERS) if first else 0)
    (first_uid, uids), (first_gid, gids) = _subordinate("/etc/subuid", uid), _subordinate("/etc/subgid", uid)
    if (others := min(uids, gids, _OTHERS)) and others <= _ids_from(first_uid) and _mapper("newuidmap"):
        return IdMap(uid, gid, first_uid, first_gid, others)
    return IdMap(uid, gid)


def _ids_from(first: int) -> int:
    """Return how many consecutive uids exist from `first` on. A container's user namespace has only some."""
    ranges = [list(map(int, line.split())) for line in (files.read("/proc/self/uid_map") or b"").splitlines()]
    return max([0, *(start + count - first for start, _, count in ranges if start <= first)])


def new_namespace(ids: IdMap, shifts_others: bool = True, user_ids: tuple[int, int] = (0, 0)) -> int:
    """Make a user namespace with these ids, and return its descriptor. The caller must have one thread.

    Without `shifts_others`, only root's ids are remapped, and the others are the same as on the host. The uid and the
    gid in `user_ids` trade places with root's.
    """
    with _child_after(lambda: calls.unshare(NEW_USERS)) as pid:
        kinds = (("uid", ids.uid, ids.first_uid, user_ids[0]), ("gid", ids.gid, ids.first_gid, user_ids[1]))
        for kind, own, first, traded in kinds:
            if shifts_others:
                ranges = _ranges(own, first, ids.others, traded)
            else:
                ranges = [(0, own, 1), (first, first, ids.others)]
            _map(pid, kind, [one for one in ranges if one[2]])
        return os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)


def nested_namespace(outer_fd: int, others: int, user_ids: tuple[int, int]) -> int:
    """Make one inside a user namespace of ours, with the same ids, but for that user's trading places with root's."""

    def enter() -> None:
        calls.setns(outer_fd)
        calls.setns(new_namespace(IdMap(0, 0, 1, 1, others), user_ids=user_ids))

    with _child_after(enter) as pid:
        return os.open(f"/proc/{pid}/ns/user", os.O_RDONLY)


def network_owned_by(user_namespace_fd: int, set_up: Callable[[], None]) -> int:
    """Make a network namespace that belongs to this user namespace, call `set_up` in it, and return its descriptor."""

    def enter() -> None:
        calls.setns(user_namespace_fd)
        calls.unshare(calls.NEW_NETWORK)
        set_up()

    with _child_after(enter) as pid:
        return os.open(f"/proc/{pid}/ns/net", os.O_RDONLY)


def _ranges(own: int, first: int, others: int, traded: int) -> list[tuple[int, int, int]]:
    """Each range has its first id inside, its first id outside, and its size, which may be 0."""
    if not traded or not others:
        return [(traded, own, 1), (1, first, others)]
    below = (1, first, traded - 1)
    above = (traded + 1, first + traded, others - traded)
    return [(0, first + traded - 1, 1), below, (traded, own, 1), above]


@contextlib.contextmanager
def _child_after(enter: Callable[[], None]) -> Iterator[int]:
    """Give the pid of a fork that has called `enter`, and that lives until the block ends."""
    (ready, is_ready), (gate, open_gate) = os.pipe(), os.pipe()
    if not (pid := os.fork()):
        try:
            os.close(open_gate)
            enter()
            os.write(is_ready, b"!")
            os.read(gate, 1)
        finally:
            os._exit(0)
    os.close(is_ready)
    try:
        if not os.read(ready, 1):
            raise SandboxNotAvailable(
                "An image needs a user namespace, and this host refuses one. `governor doctor` prints the fix."
            )
        yield pid
    finally:
        for fd in (ready, gate, open_gate):
            os.close(fd)
        os.waitpid(pid, 0)


def become_root_of(ids: IdMap) -> None:
    calls.setns(fd := new_namespace(ids))
    os.close(fd)


def _map(pid: int, kind: str, ranges: list[tuple[int, int, int]]) -> None:
    words, mapper = [str(number) for one in ranges for number in one], _mapper(f"new{kind}map")
    try:
        if len(ranges) == 1 and kind == "gid":
            files.write(f"/proc/{pid}/setgroups", b"deny")
        if len(ranges) == 1 or os.geteuid() == 0 or not mapper:
            files.write(f"/proc/{pid}/{kind}_map", b"\n".join(b"%d %d %d" % one for one in ranges))
        elif os.waitpid(os.posix_spawn(mapper, [mapper, str(pid), *words], {}), 0)[1]:
            raise PermissionError(0, f"{mapper} refused")
    except OSError as error:
        raise SandboxNotAvailable(
            f"The image's users could not be given ids ({error.strerror}). "
            f"Check /etc/sub{kind}, and that this program may run setuid programs (NoNewPrivileges=no)."
        ) from None


def _mapper(name: str) -> str | None:
    import shutil  # It is slow to import, and only a box on an image comes here.

    return shutil.which(name, path="/usr/bin:/bin:/usr/local/bin:/run/wrappers/bin")


def _subordinate(path: str, uid: int) -> tuple[int, int]:
    """The first id and the size of this user's largest range."""
    names = {str(uid)}
    try:
        names.add(pwd.getpwuid(uid).pw_name)
    except KeyError:
        pass
    lines = (line.strip().split(":") for line in os.fsdecode(files.read(path) or b"").splitlines())
    own = [
        (int(one[1]), int(one[2]))
        for one in lines
        if len(one) == 3 and one[0] in names and all(map(str.isdigit, one[1:]))
    ]
    return max(own, key=lambda found: found[1], default=(0, 0))
