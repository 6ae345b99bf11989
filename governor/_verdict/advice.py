"""Sentences for a run that failed at a limit which real tools often meet."""

from __future__ import annotations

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


def on_open_files(source: str, nofile: int) -> str:
    """The kernel counts no refusal at RLIMIT_NOFILE, so this is never the outcome, and says where it comes from."""
    return f"{source} too many files open (nofile is {nofile}). Close some or raise the limit."
