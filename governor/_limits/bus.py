"""The few calls that Governor makes to systemd: through pystemd, or `busctl` where that isn't installed.

Root talks to the system manager, and everyone else to their own.
"""

from __future__ import annotations

import errno
import os
import signal
import sys
import time
from functools import cache
from typing import Any

from governor._text.names import escaped

Property = tuple[str, str, Any]  # A property is its name, its D-Bus type and its value.

_SERVICE = "org.freedesktop.systemd1"
_PATH = "/org/freedesktop/systemd1"
_MANAGER = "org.freedesktop.systemd1.Manager"
_PATIENCE_S = 60
# A call that fails with one of these messages is retried. The bus limits each user's connections, systemd leaves the
# bus for a moment when it re-executes, and a bus that restarts drops every connection. dbus-daemon and dbus-broker word
# these errors differently.
_PASSING = (
    *("maximum number of active connections", "disconnected from message bus", "Remote peer disconnected"),
    *("Connection reset by peer", "Transport endpoint is not connected", "Broken pipe"),
    "timed out",  # On a busy host, systemd can be away for longer than a call waits.
)


class BusError(Exception):
    """systemd refused, or could not be reached."""


@cache
def load_pystemd() -> Any:
    """pystemd's D-Bus module, or None."""
    try:
        from pystemd import dbuslib
    except ImportError:
        return None
    return dbuslib


def slim_pystemd() -> None:
    """Make `load_pystemd` skip pystemd's `__init__`, which imports lxml and so doubles the time.

    This leaves a stub of the package in `sys.modules`, so call it only in Governor's helpers, never in the caller.
    """
    from importlib.machinery import PathFinder

    if "pystemd" not in sys.modules and (spec := PathFinder.find_spec("pystemd")) and spec.submodule_search_locations:
        package = sys.modules["pystemd"] = type(sys)("pystemd")
        package.__path__ = spec.submodule_search_locations


class Bus:
    """A connection to systemd. It connects on first use, and again after `close`."""

    def __init__(self, avoid_pystemd: bool = False, is_system: bool = False) -> None:
        self._avoids_pystemd = avoid_pystemd
        self.is_user = os.geteuid() != 0 and not is_system
        self._address = _lingering_bus() if self.is_user else None
        self._connection: Any = None

    def close(self) -> None:
        if self._connection is not None:
            self._connection.close()
        self._connection = None

    def start_transient(self, unit: str, properties: list[Property]) -> None:
        self._call("StartTransientUnit", ("s", unit), ("s", "fail"), ("a(sv)", properties), ("a(sa(sv))", []))

    def set_properties(self, unit: str, properties: list[Property]) -> None:
        self._call("SetUnitProperties", ("s", unit), ("b", True), ("a(sv)", properties))

    def start(self, unit: str) -> None:
        self._call("StartUnit", ("s", unit), ("s", "replace"))

    def stop(self, unit: str) -> None:
        self._call("StopUnit", ("s", unit), ("s", "replace"))

    def manager_cgroup(self) -> str:
        return self._get(_PATH, _MANAGER, "ControlGroup")

    def active_state(self, unit: str) -> str:
        return self._get(_unit_path(unit), f"{_SERVICE}.Unit", "ActiveState")

    def is_settled(self, unit: str) -> bool:
        """Whether the unit has no job waiting or running."""
        # The value is (id, path), and the path is / when there is none.
        return "/job/" not in self._get(_unit_path(unit), f"{_SERVICE}.Unit", "Job")

    def is_delegated(self, unit: str) -> bool:
        interface = f"{_SERVICE}.{unit.rpartition('.')[2].title()}"
        return self._get(_unit_path(unit), interface, "Delegate") == "true"

    def delegated_subgroup(self, service: str) -> str:
        """Raises BusError before systemd 254, which has no such setting."""
        return self._get(_unit_path(service), f"{_SERVICE}.Service", "DelegateSubgroup")

    def _call(self, method: str, *arguments: tuple[str, Any]) -> None:
        self._request(_PATH, _MANAGER, method, arguments)

    def _get(self, path: str, interface: str, name: str) -> str:
        return self._request(path, "org.freedesktop.DBus.Properties", "Get", (("s", interface), ("s", name)))

    def _request(self, path: str, interface: str, method: str, arguments: tuple[tuple[str, Any], ...]) -> str:
        """Call a method, retrying after temporary errors, and return the reply's single value as text."""
        deadline, pause_s = time.monotonic() + _PATIENCE_S, 0.01
        send = self._through_busctl if self._avoids_pystemd or not load_pystemd() else self._through_pystemd
        while True:
            try:
                return send(path, interface, method, arguments)
            except BusError as error:
                self.close()
                if time.monotonic() > deadline or not any(words in str(error) for words in _PASSING):
                    raise
            time.sleep(pause_s)
            pause_s = min(2 * pause_s, 0.5)

    def _through_pystemd(self, path: str, interface: str, method: str, arguments: tuple[tuple[str, Any], ...]) -> str:
        from pystemd.dbusexc import DBusBaseError

        tokens = [token for kind, value in arguments for token in _tokens(kind, value)]
        # Signals are blocked during the call, because sd-bus gives up on EINTR.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            if self._connection is None:
                if self._address:
                    connection = load_pystemd().DBusAddress(self._address.encode())
                else:
                    connection = load_pystemd().DBus(user_mode=self.is_user)
                connection.open()
                self._connection = connection
            names = (name.encode() for name in (_SERVICE, path, interface, method))
            body = self._connection.call_method(*names, tokens).body
        except DBusBaseError as error:
            detail = error.err_message.decode() if isinstance(error.err_message, bytes) else error.err_message
            number = errno.ECONNRESET if -error.errno == errno.ENOTCONN else -error.errno
            raise BusError(f"{detail} ({os.strerror(number)})") from None
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        return body.decode() if isinstance(body, bytes) else str(body).lower()

    def _through_busctl(self, path: str, interface: str, method: str, arguments: tuple[tuple[str, Any], ...]) -> str:
        which = f"--address={self._address}" if self._address else "--user" if self.is_user else "--system"
        argv = ["busctl", which, "--json=short", "--", "call", _SERVICE, path]
        argv += [interface, method, "".join(kind for kind, _ in arguments)]
        argv += [word for kind, value in arguments for word in _words(kind, value)]
        read_fd, write_fd = os.pipe()
        with open(read_fd, "rb") as pipe:
            try:
                streams = [(os.POSIX_SPAWN_DUP2, write_fd, 1), (os.POSIX_SPAWN_DUP2, write_fd, 2)]
                pid = os.posix_spawnp("busctl", [word.encode() for word in argv], os.environ, file_actions=streams)
            except OSError as error:
                raise BusError(f"busctl did not start ({error.strerror})") from None
            finally:
                os.close(write_fd)
            reply = pipe.read().decode(errors="replace").strip()
        if os.waitpid(pid, 0)[1]:
            raise BusError(reply)
        # A reply looks like {"type":"v","data":[{"type":"s","data":"active"}]}. The only character that is escaped in
        # the values that we ask for is the backslash.
        return reply.rpartition('"data":')[2].rstrip("]}").strip('"').replace("\\\\", "\\")


def _lingering_bus() -> str | None:
    """Return the address of this user's bus if the environment doesn't lead to it, and otherwise None.

    cron and sudo name no bus, and su leaves another user's. The bus is used only if the user's manager lingers. Any
    other manager stops at the user's last logout, and would take the runs with it.
    """
    import pwd

    uid = os.geteuid()
    named = os.environ.get("DBUS_SESSION_BUS_ADDRESS") or f"unix:path={os.environ.get('XDG_RUNTIME_DIR', '')}/bus"
    if not named.startswith("unix:path=") or _is_owned(named.removeprefix("unix:path=").partition(",")[0], uid):
        return None
    try:
        lingers = os.path.exists(f"/var/lib/systemd/linger/{pwd.getpwuid(uid).pw_name}")
    except KeyError:
        return None
    return f"unix:path=/run/user/{uid}/bus" if lingers else None


def _is_owned(path: str, uid: int) -> bool:
    try:
        return os.stat(path).st_uid == uid
    except OSError:
        return False


def _unit_path(unit: str) -> str:
    return f"{_PATH}/unit/{escaped(unit)}"


def _tokens(kind: str, value: Any) -> list[tuple[int, Any]]:
    """A value as pystemd takes it: a flat row of (type, value), where -1 closes a container."""
    end = (-1, None)
    if kind == "(sv)":
        name, inner, content = value
        return [(ord("r"), b"sv"), *_tokens("s", name), (ord("v"), inner.encode()), *_tokens(inner, content), end, end]
    if kind == "(st)":
        return [(ord("r"), b"st"), *_tokens("s", value[0]), *_tokens("t", value[1]), end]
    if kind[0] == "a":
        return [(ord("a"), kind[1:].encode()), *(token for item in value for token in _tokens(kind[1:], item)), end]
    return [(ord(kind), value.encode() if kind == "s" else value)]


def _words(kind: str, value: Any) -> list[str]:
    """A value as busctl takes it."""
    if kind == "(sv)":
        return [value[0], value[1], *_words(value[1], value[2])]
    if kind == "(st)":
        return [value[0], str(value[1])]
    if kind[0] == "a":
        return [str(len(value)), *(word for item in value for word in _words(kind[1:], item))]
    return [str(value).lower() if kind == "b" else str(value)]
