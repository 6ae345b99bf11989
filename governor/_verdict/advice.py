"""Sentences for a run that failed at a limit which real tools often meet."""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from governor._verdict.evidence import Evidence

# The values of the strict and default profiles, which suit one small program and not a build.
_TIGHT = {"pids": ("nproc", (16, 64)), "memory": ("memory_bytes", (512 << 20,))}
_WORKSPACE = "Real toolchains need more: use the workspace profile (SANDBOX_WORKSPACE, or --profile workspace)."


def on_profile(evidence: Evidence) -> tuple[str, ...]:
    """For a run that failed after it met one of those values."""
    for limit, (name, values) in _TIGHT.items():
        if evidence.own(limit) and evidence.limits.get(name) in values:
            return (_WORKSPACE,)
    return ()


def on_open_files(evidence: Evidence, was_seen: bool, output_tail: bytes | None) -> str | None:
    """The kernel counts no refusal at RLIMIT_NOFILE, so this is never the outcome, and says where it comes from."""
    # "Too many open files in system" is the host's limit, and not the run's.
    said = (output_tail or b"").lower().replace(b"too many open files in system", b"")
    if "nofile" not in evidence.limits or not (was_seen or b"too many open files" in said or b"emfile" in said):
        return None
    source = "One of its processes was seen with" if was_seen else "Its output says that it had"
    return f"{source} too many files open (nofile is {evidence.limits['nofile']}). Close some or raise the limit."
