"""Sentences for a run that failed at a limit which real tools often meet."""

from __future__ import annotations

from governor._verdict.evidence import Evidence

# The values of the strict and default profiles, which suit one small program and not a build.
_TIGHT = {"pids": ("nproc", (16, 64)), "memory": ("memory_bytes", (512 << 20,))}
_WORKSPACE = "Real toolchains need more: use the workspace profile (SANDBOX_WORKSPACE, or --profile workspace)."


def on_profile(evidence: Evidence) -> tuple[str, ...]:
    """Return the advice for a failed run, if it hit a limit that has one of the values in `_TIGHT`."""
    tight = [limit for limit, (name, values) in _TIGHT.items() if evidence.limits.get(name) in values]
    # Users often choose 512 MiB themselves, so only the limit on tasks shows that this is one of those profiles.
    return (_WORKSPACE,) if "pids" in tight and any(map(evidence.own, tight)) else ()


def on_open_files(source: str, nofile: int) -> str:
    """Return a hint about RLIMIT_NOFILE, in which `source` says what points to it.

    The kernel doesn't count refusals at that limit, so it can never be a run's outcome.
    """
    return f"{source} too many files open (nofile is {nofile}). Close some or raise the limit."
