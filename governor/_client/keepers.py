"""This process's templates and keepers."""

from __future__ import annotations

import _thread
import atexit
import os
import sys
import time

from governor._client.settings import backend_name, environment
from governor._linux.waiting import wait_until
from governor._protocol.connection import Connection
from governor.errors import SandboxNotAvailable, SandboxPolicyError

# What a helper's behaviour depends on. A change to any of it gets a template of its own.
_SETTINGS = (
    *(b"GOVERNOR_STATE_DIR", b"GOVERNOR_CGROUP_ROOT", b"GOVERNOR_HISTORY_BYTES", b"GOVERNOR_RECORD_COMMAND"),
    *(b"HOME", b"XDG_STATE_HOME", b"XDG_RUNTIME_DIR", b"DBUS_SESSION_BUS_ADDRESS", b"DBUS_SYSTEM_BUS_ADDRESS"),
)
_FOR_PYTHON = (b"PATH", b"PYTHONHOME", b"PYTHONPYCACHEPREFIX", b"LD_LIBRARY_PATH", b"LANG", b"LC_ALL", b"LC_CTYPE")
_BOOT = (
    "import gc, os, sys; gc.disable(); sys.path += os.environ['GOVERNOR_PATH'].split(os.pathsep); "
    "from governor._keeper.processes.template import main; main(int(sys.argv[1]), sys.argv[2])"
)
_MOST_TEMPLATES = 3
_SETTLED_AFTER_RUNS = 3
_EXIT_WAIT_S = 10

_lock = _thread.RLock()
_templates: dict[tuple[object, ...], TemplateLink] = {}  # The most recently used one comes last.
_busy: set[KeeperLink] = set()
_unreaped: list[int] = []


class KeeperLink:
    def __init__(self, template: TemplateLink, channel: Connection, name: str) -> None:
        self.template = template
        self.channel = channel
        self.name = name
        self.is_ready = False
        self.backend: str | None = None  # This stays None if the backend that was asked for is not available.
        self.reason = ""
        self.rlimits: object = None  # The hard limits that it was allowed to take on, if any.
        self.is_in_our_session = True  # Only such a keeper can start a command in our process group.


class TemplateLink:
    def __init__(self, backend: str) -> None:
        self.idle: list[KeeperLink] = []
        self.sweep_due = 0.0
        self._last_rlimits: object = None
        self._runs_with_those = 0  # This counts the runs in a row that have had those hard limits.
        self.channel, their_fd = Connection.pair()
        try:
            self.pid = _spawn_template(backend, their_fd)
        except BaseException:
            self.channel.close()
            raise
        finally:
            os.close(their_fd)

    def keeper_for(self, rlimits: object, modules: tuple[str, ...], needs_our_session: bool) -> KeeperLink:
        for index in range(len(self.idle) - 1, -1, -1):
            keeper = self.idle[index]
            if keeper.rlimits in (rlimits, None) and (keeper.is_in_our_session or not needs_our_session):
                return self.idle.pop(index)
        return self.new_keeper(modules)

    def has_settled_on(self, rlimits: object) -> bool:
        """Count a run. A keeper that takes on its hard limits can serve no others, which pays only for a series."""
        if rlimits != self._last_rlimits:
            self._last_rlimits = rlimits
            self._runs_with_those = 0
        self._runs_with_those += 1
        return self._runs_with_those >= _SETTLED_AFTER_RUNS

    def new_keeper(self, modules: tuple[str, ...], starts_proxy: bool = False) -> KeeperLink:
        from governor._protocol.messages import NewKeeper  # A new template boots during this slow import.

        channel, their_fd = Connection.pair()
        keeper = KeeperLink(self, channel, os.urandom(6).hex())
        try:
            self.channel.tell_whole(NewKeeper(keeper.name, modules, starts_proxy), [their_fd])
        except BaseException:
            channel.close()
            raise
        finally:
            os.close(their_fd)
        return keeper

    def close(self) -> None:
        """Let go of the template, which then exits when its last keeper has."""
        self.channel.close()
        while self.idle:
            self.idle.pop().channel.close()
        _unreaped.append(self.pid)

    def should_sweep(self) -> bool:
        now = time.monotonic()
        if now < self.sweep_due:
            return False
        self.sweep_due = now + 1
        return True

    def note_sweep(self, keepers: int) -> None:
        """A sweep looks at every live keeper, so the more there are, the rarer it is."""
        self.sweep_due = time.monotonic() + 0.1 + 0.01 * keepers


def acquire(
    backend: str, rlimits: object, modules: tuple[str, ...] = (), needs_our_session: bool = False
) -> KeeperLink:
    """An idle keeper, or a new one that has yet to say that it is ready."""
    identity = (os.getuid(), os.geteuid(), os.getgid(), os.getegid(), *os.getgroups(), os.getsid(0))
    key = (identity, backend, *map(environment().get, _SETTINGS), _cgroup_root_id())
    with _lock:
        if _unreaped:
            _reap()
        template = _templates.pop(key, None)
        try:
            keeper = template and template.keeper_for(rlimits, modules, needs_our_session)
        except ConnectionError:  # The template has died.
            assert template
            template.close()
            template = None
            keeper = None
        finally:
            if template:
                _templates[key] = template
        if not keeper:
            for index, old_key in enumerate(list(_templates)[::-1], 1):
                if index >= _MOST_TEMPLATES or old_key[0] != identity:
                    _templates.pop(old_key).close()
            template = TemplateLink(backend)
            _templates[key] = template
            keeper = template.new_keeper(modules)
        _busy.add(keeper)
        return keeper


def release(keeper: KeeperLink, reusable: bool) -> None:
    with _lock:
        if keeper not in _busy:
            return
        _busy.remove(keeper)
        idle = keeper.template.idle
        if reusable and keeper.template.channel.is_open:
            idle.append(keeper)
        else:
            keeper.channel.close()
        while len(idle) > 1 + len(_busy):  # There are spares for a crowd, while there is one.
            idle.pop(0).channel.close()


def warm_up(backend: str | None) -> None:
    """Start a keeper ahead of its first run. What goes wrong here, that run will meet again and report."""
    try:
        release(acquire(backend_name(backend), None), reusable=True)
    except (OSError, SandboxNotAvailable, SandboxPolicyError):
        pass


def warm_up_with_proxy(backend: str | None, modules: tuple[str, ...]) -> None:
    """Start the proxy, and swap the keeper of `warm_up` for one with these modules. Both load while we go on."""
    try:
        plain = acquire(backend_name(backend), None)
        release(plain, reusable=False)
        plain.template.idle.append(plain.template.new_keeper(modules, starts_proxy=True))
    except (OSError, SandboxNotAvailable, SandboxPolicyError):
        pass


def _cgroup_root_id() -> int | None:
    """A cgroup that is made again under the same name has to be prepared again."""
    root = environment().get(b"GOVERNOR_CGROUP_ROOT")
    try:
        return os.stat(root).st_ino if root else None
    except OSError:
        return None


def _spawn_template(backend: str, socket_fd: int) -> int:
    if getattr(sys, "frozen", False):
        raise SandboxNotAvailable(
            "This program is frozen, as by PyInstaller, so sys.executable is the program itself, and Governor's "
            "helpers need a Python. Run it unfrozen, or have it call `governor run` from an ordinary install."
        )
    ours = environment()
    env = {name: ours[name] for name in (*_SETTINGS, *_FOR_PYTHON) if ours.get(name)}
    for name in (b"GOVERNOR_STATE_DIR", b"GOVERNOR_CGROUP_ROOT"):
        if name in env:
            env[name] = os.path.abspath(os.path.expanduser(env[name]))
    if b"GOVERNOR_HISTORY_BYTES" in env:
        from governor._state.journal import history_bytes

        history_bytes()  # A bad value is reported here, where there is someone to tell.
    package_home = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    search_path = [package_home, *(path for path in sys.path if isinstance(path, str) and os.path.isabs(path))]
    env[b"GOVERNOR_PATH"] = os.fsencode(os.pathsep.join(search_path))
    utf8 = f"utf8={int(sys.getfilesystemencoding() == 'utf-8')}"
    argv = [sys.executable, "-S", "-P", "-X", utf8, "-c", _BOOT, str(os.getpid()), backend]
    # The socket becomes descriptor 3 by way of a spare number, since in a daemon it may itself be 3 or below.
    spare_fd = 5 if socket_fd == 4 else 4
    actions: list[tuple[object, ...]] = [(os.POSIX_SPAWN_DUP2, socket_fd, spare_fd), (os.POSIX_SPAWN_DUP2, spare_fd, 3)]
    actions += [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_RDWR, 0) for fd in range(3)]
    try:
        # A group of its own keeps the terminal's Ctrl-C and Ctrl-Z from it.
        return os.posix_spawn(sys.executable, argv, env, file_actions=actions, setpgroup=0)
    except (OSError, ValueError, TypeError) as error:
        raise SandboxNotAvailable(
            f"Governor's helper could not be started with sys.executable, {sys.executable!r}: {error}. "
            "That must be a Python that this user can run, and the user must have room for one more process."
        ) from None


def _reap() -> bool:
    """True when no template is left to wait for."""
    for pid in _unreaped.copy():
        try:
            if not os.waitpid(pid, os.WNOHANG)[0]:
                continue
        except ChildProcessError:
            pass  # The caller ignores SIGCHLD, or has reaped the template itself.
        _unreaped.remove(pid)
    return not _unreaped


def _end_all() -> None:
    """At exit: end every live run, and wait, so that a command leaves nothing behind it."""
    with _lock:
        for keeper in _busy:
            try:
                keeper.channel.finish_sending()
            except OSError:
                pass
        while _templates:
            _templates.popitem()[1].close()
        wait_until(_reap, _EXIT_WAIT_S)


def _forget_all() -> None:
    """Let go of all templates and keepers in the child of a fork, since they are the parent's."""
    global _lock
    _lock = _thread.RLock()
    while _busy:
        _busy.pop().channel.close()
    while _templates:
        _templates.popitem()[1].close()
    _unreaped.clear()


if sys.platform != "win32":
    atexit.register(_end_all)
    # A fork waits for the lock, so that it never inherits a socket that we have yet to list.
    os.register_at_fork(
        before=lambda: _lock.acquire(), after_in_parent=lambda: _lock.release(), after_in_child=_forget_all
    )
