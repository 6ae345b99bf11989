"""Saying that the sandbox is why a command failed, where its error output and the view agree on that."""

from __future__ import annotations

import os

from governor._isolation.bubblewrap.mounts import BINDS, READ_ONLY, SEALED, TMPFS, parents_of
from governor._isolation.bubblewrap.view import View
from governor._policy.binds import holds
from governor._protocol.specs import Policy
from governor._text.names import printable

_MISSING = ("no such file", "not found", "enoent", "does not exist", "cannot open", "can't open", "can't cd to")
_READ_ONLY = ("read-only file system", "erofs")
_BUSY = ("resource busy", "ebusy")
_CROSS_DEVICE = ("cross-device link", "exdev")
_NO_NETWORK = (
    *("network is unreachable", "enetunreach", "temporary failure in name resolution", "temporary failure resolving"),
    *("could not resolve host", "unable to resolve host", "eai_again", "unknownhostexception", "[::1]:53", ".1:53"),
)
_QUOTES = "'\"`\u2018\u2019\u201c\u201d"
_SEPARATORS = str.maketrans(dict.fromkeys(_QUOTES + ":;,()[]<>=\t", " "))
_TO_ONE_QUOTE = str.maketrans(dict.fromkeys(_QUOTES, "'"))
_OWN_FILES = ("/etc/passwd", "/etc/group", "/etc/hosts")
_MOST_LINES = 20
_MOST_WORDS = 24
_MOST_HINTS = 2


class Hints:
    def __init__(self, view: View, policy: Policy, folder: str, search_path: str) -> None:
        self._view = view
        self._folder = folder
        self._search_path = search_path
        self._policy = policy

    def for_output(self, tail: bytes) -> list[str]:
        """Whole sentences, for the last errors first. The output is the agent's, so it is trusted for nothing."""
        kinds = (
            (_READ_ONLY, self._read_only),
            (_BUSY, self._busy),
            (_CROSS_DEVICE, self._cross_device),
            (_NO_NETWORK, self._no_network),
            (() if self._view.has_image else _MISSING, self._missing),
        )
        hints = {}
        lines = os.fsdecode(tail).replace("\0", " ").splitlines()[::-1]
        for signs, explain in kinds:
            for line in [line for line in lines if any(map(line.lower().__contains__, signs))][:_MOST_LINES]:
                try:
                    if hint := explain(line):
                        hints[printable(hint)] = True
                        break
                except OSError:  # A loop of symlinks.
                    pass
        return list(hints)[:_MOST_HINTS]

    def _missing(self, line: str) -> str | None:
        view = self._view
        for path in self._paths_in(line, with_bare_names=False):
            # The host's /proc and /run describe the host, and binding them is no fix to suggest.
            if path.startswith(("/proc/", "/run/", "/var/run/")) or not os.path.exists(path):
                continue
            missing = view.hidden_part(path)
            if not missing or missing in view.mounts.parents or missing in view.mounts.table or path in _OWN_FILES:
                continue
            if view.mounts.point_over(missing) in view.hidden:
                return f"{path} is hidden by the policy's hide."
            if places := view.mounts.places_of(os.path.realpath(path)):
                return f"{path} is at {places[0]} in the sandbox, by bind_at."
            return f"{path} exists on the host but is outside the sandbox's view: bind it with bind_ro or bind_rw."
        return self._missing_program(line)

    def _missing_program(self, line: str) -> str | None:
        """From `bash: cargo: command not found`, or `sh: 1: cargo: not found`."""
        before, _, error = line.rpartition(": ")
        name = before.rpartition(": ")[2]
        if error not in ("command not found", "not found") or "/" in name:
            return None
        for folder in self._search_path.split(":"):
            path = f"{folder}/{name}"
            if folder.startswith("/") and os.path.isfile(path) and (missing := self._view.hidden_part(path)):
                fix = (
                    "use with_python" if name.startswith("python") else f"bind {os.path.dirname(missing)} with bind_ro"
                )
                return f"{path} is on the host's PATH but outside the sandbox's view: {fix}."
        return None

    def _read_only(self, line: str) -> str | None:
        view = self._view
        for path in map(view.real, self._paths_in(line, with_bare_names=True)):
            if line.startswith("sed:") and (hint := self._single_file(line, [path])):
                return hint
            point = view.mounts.point_over(path)
            kind = view.mounts.table[point][0]
            if hint := self._guarded(point):
                return hint
            if kind == READ_ONLY and os.path.isdir(view.on_host(os.path.dirname(path))):
                return f"{point} is bound read-only: to write there, put it in bind_rw."
            if view.is_root_read_only and (kind == SEALED or (kind, point) == (TMPFS, "/")):
                return f"With readonly_root, {path} can't be written: use a folder in bind_rw, /tmp or HOME."
        return None

    def _busy(self, line: str) -> str | None:
        view = self._view
        paths = [view.real(path) for path in self._paths_in(line, with_bare_names=True)]
        for path in paths:
            if path in view.mounts.table:
                below = (point for point in (*view.protected, *view.hidden) if path in (point, *parents_of(point)))
                if hint := self._guarded(next(below, "")):
                    return hint
        return self._single_file(line, paths) or self._mount_within(line, paths)

    def _mount_within(self, line: str, paths: list[str]) -> str | None:
        if not paths or not line.startswith("mv:"):
            return None
        for point in self._view.mounts.table:
            if holds(paths[0], point):
                return f"{point} is a mount, so neither it nor a folder that holds it can be moved there: copy it."
        return None

    def _single_file(self, line: str, paths: list[str]) -> str | None:
        # sed names only its temporary file, which lies beside the one that it couldn't replace.
        view, folders = self._view, set(map(os.path.dirname, paths))
        for point, (kind, source) in view.mounts.table.items():
            is_named = point in paths or (line.startswith("sed:") and os.path.dirname(point) in folders)
            if is_named and kind in BINDS and point not in view.settings and os.path.isfile(source):
                return self._guarded(point) or (
                    f"{point} is bound as a single file, which can be written but not replaced: "
                    f"bind its folder, {os.path.dirname(source)}, instead."
                )
        return None

    def _cross_device(self, line: str) -> str | None:
        mounts = self._view.mounts
        paths = self._paths_in(line, with_bare_names=True)
        points = list(dict.fromkeys(mounts.point_over(self._view.real(path)) for path in paths))
        # Each folder above a hidden path is a mount. git names only the source, which may be outside that folder.
        above = {folder for path in self._view.hidden for folder in parents_of(path) if folder in mounts.table}
        pinned = sorted(above - self._view.before_hiding.table.keys())
        if near := [point for point in pinned if point in points or (len(points) == 1 and holds(points[0], point))]:
            return (
                f"The policy's hide makes {near[0]} a mount of its own, which a link or a rename can't cross: "
                "use plain `mv`, which copies, and then `git add -A` in place of `git mv`."
            )
        if len(points) < 2:
            return None
        return (
            f"{points[0]} and {points[1]} are separate mounts, which a link or a rename can't cross: "
            "copy the file, or bind one folder that holds both."
        )

    def _no_network(self, line: str) -> str | None:
        if not self._policy.deny_network or self._policy.has_openings:
            return None
        return "The network is closed by deny_network: name a host in allow_hosts, or set deny_network=False."

    def _guarded(self, point: str) -> str | None:
        if point in self._view.protected:
            return f"protect_git keeps {point} as it is: pass settings with `git -c`, or set protect_git=False."
        return f"{point} is hidden by the policy's hide." if point in self._view.hidden else None

    def _paths_in(self, line: str, with_bare_names: bool) -> list[str]:
        """Whatever could be a path, the likeliest first. The name of the program that complains is left out."""
        quoted = line.translate(_TO_ONE_QUOTE).split("'")[1:-1:2]
        program, colon, rest = line.partition(": ")
        words = (rest if colon and " " not in program else line).translate(_SEPARATORS).split()
        paths = [word for word in quoted if with_bare_names or "/" in word] + [word for word in words if "/" in word]
        if with_bare_names and not paths:  # As in `sh: 1: cannot create notes: Read-only file system`.
            paths = line.rpartition(": ")[0].split()[-1:]
        return [os.path.normpath(os.path.join(self._folder, path)) for path in paths[:_MOST_WORDS] if path]
