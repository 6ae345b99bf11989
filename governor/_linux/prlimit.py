"""Reading and changing another process's rlimits, also on conda's builds of Python that lack `resource.prlimit`."""

from __future__ import annotations

import ctypes
import functools
import resource
from collections.abc import Callable
from typing import Any

from governor._linux.calls import checked

_Bounds = ctypes.c_int64 * 2  # These are signed, because such a Python's RLIM_INFINITY is -1.


def _through_libc(pid: int, which: int, bounds: tuple[int, int] | None = None) -> tuple[int, int]:
    old = _Bounds()
    checked(_function()(pid, which, bounds and _Bounds(*bounds), old))
    return old[0], old[1]


@functools.cache
def _function() -> Any:
    return ctypes.PyDLL(None, use_errno=True).prlimit64


prlimit: Callable[..., tuple[int, int]] = getattr(resource, "prlimit", _through_libc)
