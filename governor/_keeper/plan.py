"""The limits of a command that don't depend on the backend: its rlimits, and what the keeper itself watches."""

from __future__ import annotations

import fcntl
import os

from governor._kernel import mark, procfs
from governor._limits import rlimits
from governor._values.quantities import format_size
from governor.errors import SandboxPolicyError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from governor._protocol.specs import StreamSpec
    from governor._values.limits import Limits

CANNOT_COUNT_WRITES = "write_bytes needs /proc/PID/io, which this host lacks."
_AS_RLIMITS = ("fsize_bytes", "nofile", "core_size", "address_space_bytes", "stack_bytes")


class Plan:
    def __init__(self, limits: Limits, callers_rlimits: tuple[tuple[int, int], ...], number: int) -> None:
        """`limits` is lowered in place to what the hard limits allow. `number` is the command's mark."""
        self.enforced: dict[str, str] = {}
        self.unenforced: dict[str, str] = {}  # A warning for each field.
        exact, lowered = rlimits.exact(limits)
        self.rlimits = rlimits.inherited(callers_rlimits) | exact
        for name in _AS_RLIMITS:
            if name in limits and name in rlimits.EXACT:
                self.enforced[name] = "rlimit"
            elif name in limits:
                self._cannot(name, f"{name} has no effect on this system.")
        if lowered:
            self.unenforced |= rlimits.lowered_notes(limits, lowered)
            limits |= lowered
        if "cpu_seconds" in limits:
            which, self.rlimits[which] = rlimits.cpu_backstop(limits["cpu_seconds"])
        self.rlimits |= mark.as_rlimit(number)
        self.note_watched(limits)

    def note_watched(self, limits: Limits) -> None:
        for name in ("wall_seconds", "write_bytes"):
            self.enforced.pop(name, None)
            if name in limits:
                self.enforced[name] = "watchdog"
        if "write_bytes" in limits and not procfs.COUNTS_WRITES:
            self._cannot("write_bytes", CANNOT_COUNT_WRITES)

    def note_output(self, limits: Limits, streams: StreamSpec, kill_on: tuple[str, ...]) -> None:
        if "output_bytes" in limits and streams.captures:
            self.enforced["output_bytes"] = "watchdog"
        elif "output_bytes" in limits and "output" in kill_on and not streams.has_output_pipe:
            self._cannot("output_bytes", "output_bytes bounds only what is captured. Leave stdout or stderr as PIPE.")

    def check_logs(self, limits: Limits, streams: StreamSpec, fds: dict[int, int]) -> None:
        """RLIMIT_FSIZE bounds where in a file a write may land, so a long log ends a command at its first line."""
        for number, name in ((1, "stdout"), (2, "stderr")):
            if "fsize_bytes" in limits and number in streams.file_numbers:
                appends = fcntl.fcntl(fds[number], fcntl.F_GETFL) & os.O_APPEND
                at_bytes = os.fstat(fds[number]).st_size if appends else os.lseek(fds[number], 0, os.SEEK_CUR)
                if at_bytes and at_bytes >= limits["fsize_bytes"]:
                    why = (
                        f"{name} is a file that is already past fsize_bytes ({format_size(limits['fsize_bytes'])}), "
                        "so the command can't add to it. Use a new file or a pipe, or raise the limit."
                    )
                    if number == 1:
                        raise SandboxPolicyError(why)
                    self.unenforced[name] = why  # Most commands never write there.

    def _cannot(self, name: str, why: str) -> None:
        self.enforced[name], self.unenforced[name] = "none", why
