"""What an isolated agent sees of the host's files."""

from __future__ import annotations

import errno
import os

from governor.errors import OutsideViewError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_DEFAULT_TMPFS_BYTES = 1 << 30  # where the policy gives neither tmp_bytes nor memory_bytes
_SYSTEM_FOLDERS = ("/bin", "/sbin", "/lib", "/lib32", "/lib64", "/libx32")
# What programs under /usr can't do without, on the Debian, Red Hat and Arch families. None of it is private.
_SYSTEM_SETTINGS = (
    *("/etc/ld.so.cache", "/etc/alternatives", "/etc/localtime", "/etc/timezone"),
    *("/etc/ssl/certs", "/etc/ssl/cert.pem", "/etc/ssl/openssl.cnf", "/etc/ca-certificates/extracted"),
    *("/etc/pki/tls/certs", "/etc/pki/tls/cert.pem", "/etc/pki/tls/openssl.cnf", "/etc/pki/ca-trust/extracted"),
    "/etc/crypto-policies",
)
_MOST_LINKS = 40


class View:
    """Mounts and symlinks by their path in the sandbox. The deepest mount over a path decides what is there."""

    def __init__(self, policy: dict[str, Any]) -> None:
        memory_bytes = policy["memory_bytes"]
        size_bytes = policy["tmp_bytes"] or (max(1, memory_bytes // 2) if memory_bytes else _DEFAULT_TMPFS_BYTES)
        self.tmpfs_bytes: int = size_bytes
        # path: (how, source)
        self._mounts = {"/": ("tmpfs", ""), "/proc": ("proc", ""), "/dev": ("dev", "")}
        self._mounts |= {"/dev/shm": ("tmpfs", ""), "/tmp": ("tmpfs", "")}
        self._links: dict[str, str] = {}
        self.on_disk: list[str] = []
        for path in policy["bind_ro"]:
            self._bind(path, "ro-bind")
        for path in policy["bind_rw"]:  # after those, so that a path in both lists is writable
            self._bind(path, "bind")
        self.has_system = self.shows("/usr")
        if self.has_system:
            network = () if policy["deny_network"] else ("/etc/resolv.conf",)
            for path in (*_SYSTEM_FOLDERS, *_SYSTEM_SETTINGS, *network):
                self.add_if_present(path)
        self.writable = [path for path, (how, _) in self._mounts.items() if how == "bind"]
        self.tmpfs_paths = [path for path, (how, _) in self._mounts.items() if how == "tmpfs"]

    def add_if_present(self, path: str) -> None:
        if path not in self._mounts and os.path.exists(path) and self.hidden_part(path):
            self._bind(path, "ro-bind")

    def put_on_disk(self, path: str, source: str) -> None:
        self._mounts[path] = ("scratch", source)
        self.on_disk.append(path)
        self.writable.append(source)

    def shows(self, path: str) -> bool:
        """Whether the host's file at this path, which has no symlink among its folders, is there in the sandbox."""
        return self._mount_over(path) in ("ro-bind", "bind", "dev-bind")

    def is_private(self, path: str) -> bool:
        return self._mount_over(path) in ("tmpfs", "scratch")

    def hidden_part(self, path: str) -> str | None:
        """The first symlink or target on the way to this absolute path that the sandbox lacks."""
        if self._mounts.get(path, ("", path))[1] not in ("", path):
            return None  # a setting, mounted from wherever its symlink leads
        links, real = trace(path)
        for link in links:
            if link not in self._links and not self.shows(link):
                return link
        return None if self.shows(real) else real

    def require(self, path: str, what: str, hint: str = "") -> None:
        if hidden := self.hidden_part(path):
            # A folder that is a symlink comes along with what is bound through it; a program comes with its folder.
            to_bind = path if (path + "/").startswith(hidden + "/") else hidden
            to_bind = to_bind if os.path.isdir(to_bind) else os.path.dirname(to_bind)
            through = "" if (path + "/").startswith(hidden + "/") else f" leads to {hidden}, which"
            raise OutsideViewError(
                f"{what} {path}{through} is outside the sandbox's view. "
                f"Bind {to_bind} with bind_ro or bind_rw (--ro or --rw){hint}."
            )

    def mount_arguments(self) -> list[str]:
        """Parents first, so that a nested bind wins whatever the order given."""
        arguments = []
        for path, (how, source) in sorted(self._mounts.items(), key=lambda mount: mount[0].rstrip("/").count("/")):
            if how == "tmpfs":  # the root also holds the few files that Governor puts in /etc
                arguments += ["--size", str(max(self.tmpfs_bytes, 64 << 10) if path == "/" else self.tmpfs_bytes)]
            how = "bind" if how == "scratch" else how
            arguments += [f"--{how}", source, path] if source else [f"--{how}", path]
        for link, target in self._links.items():
            if self.is_private(link):
                arguments += ["--symlink", target, link]
        if self._mounts["/dev"][0] == "dev":
            arguments += ["--remount-ro", "/dev"]  # it is a tmpfs too, and can't be given a size
        return arguments

    def _bind(self, path: str, how: str) -> None:
        links, real = trace(path)
        if links and path.startswith("/etc/") and not real.startswith(("/etc/", "/usr/")) and self.is_private(path):
            self._mounts[path] = (how, real)  # as resolv.conf, which must not bring a piece of /run with it
            return
        self._links |= links
        is_device = how == "bind" and (real + "/").startswith("/dev/") and not real.startswith("/dev/shm")
        self._mounts[real] = ("dev-bind" if is_device else how, real)

    def _mount_over(self, path: str) -> str:
        while path not in self._mounts:
            path = path.rpartition("/")[0] or "/"
        return self._mounts[path][0]


def trace(path: str) -> tuple[dict[str, str], str]:
    """Each symlink on the way to an absolute path, with its target, and where they lead."""
    links: dict[str, str] = {}
    real, pending, followed = "", path.split("/")[::-1], 0
    while pending:
        part = pending.pop()
        if part == "..":
            real = real.rpartition("/")[0]
        elif part not in ("", "."):
            try:
                target = links[f"{real}/{part}"] = os.readlink(f"{real}/{part}")
            except OSError:
                real = f"{real}/{part}"
                continue
            if (followed := followed + 1) > _MOST_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            real = "" if target.startswith("/") else real
            pending += target.split("/")[::-1]
    return links, real or "/"
