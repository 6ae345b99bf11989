"""What an Inspect task asks of its sandbox, where Inspect doesn't pass that on.

Under `--sandbox governor`, a task that names Docker and no config arrives just as one that names Governor. Only the
first expects an image, and would be scored wrongly on the host's programs. Inspect has no interface that tells them
apart, so the task is taken from the frames of Inspect's that are waiting for the sandbox.
"""

from __future__ import annotations

import traceback

from inspect_ai import Task
from inspect_ai.dataset import Sample
from inspect_ai.util import SandboxEnvironmentSpec

from governor._text.names import quoted
from governor.adapters._containers import ImageSource
from governor.errors import SandboxPolicyError

_DEFAULT_IMAGE = "python:3.12-bookworm"  # That of Inspect's Docker sandbox, which gives it no network.
_ON_THE_HOST = ("governor", "local")


def expected_image(metadata: dict[str, str], has_config: bool) -> ImageSource | None:
    """For a sample whose policy has no image. None if its task expects none. `has_config` is about Governor's."""
    declared = _declared_sandbox(metadata)
    if declared is None or declared.type in _ON_THE_HOST:
        return None
    asks = f"The task asks for the sandbox {quoted(declared.type)}"
    if has_config:
        raise SandboxPolicyError(
            f"{asks}, and this policy has no image. Pass `--sandbox governor` alone, or give it an image."
        )
    if declared.config is not None:
        config = declared.config if isinstance(declared.config, str) else type(declared.config).__name__
        raise SandboxPolicyError(
            f"{asks} with {quoted(config)}, which Governor can't read. "
            "Pass `--sandbox governor:FILE` with a Dockerfile or a compose file, or a profile that has an image."
        )
    return ImageSource(name=_DEFAULT_IMAGE)


def _declared_sandbox(metadata: dict[str, str]) -> SandboxEnvironmentSpec | None:
    for frame, _ in traceback.walk_stack(None):
        task, sample = frame.f_locals.get("task"), frame.f_locals.get("sample")
        if isinstance(task, Task) and isinstance(sample, Sample):
            return task.sandbox or sample.sandbox
    # If an eval's task can't be found, an image is the guess that can't give a wrong score.
    is_in_an_eval = "__sample_id__" in metadata
    return SandboxEnvironmentSpec("docker") if is_in_an_eval else None
