"""The limits of the cgroup that the doctor itself is in."""

from __future__ import annotations

from collections.abc import Iterator

from governor._linux.container import limits_over
from governor._operator.doctor.finding import Finding
from governor._policy.quantities import format_size
from governor.config import load_config
from governor.errors import EXPECTED
from governor.policy import PROFILES

_FIX = "A run that reaches the container's limit first is `crowded_out`. Lower the profile's, or raise that."


def container_findings() -> Iterator[Finding]:
    try:
        profiles = load_config().profiles
    except EXPECTED:
        profiles = dict(PROFILES)
    for gauge in limits_over():
        if (limit := gauge.limit()) is None:
            continue
        field, shown = ("memory_bytes", format_size) if gauge.resource == "memory" else ("nproc", "{:,}".format)
        room = max(0, limit - gauge.margin(limit) - (gauge.used() or 0))
        detail = f"{gauge.folder} has a limit of {shown(limit)}. Runs inside it can have {shown(room)} more, together."
        sizes = {name: getattr(profile, field) or 0 for name, profile in profiles.items()}
        if larger := ", ".join(f"{name} ({shown(size)})" for name, size in sizes.items() if size > limit):
            detail += f" These profiles are larger: {larger}."
        yield Finding(f"container: {gauge.resource}", True, detail, _FIX if larger else None)
