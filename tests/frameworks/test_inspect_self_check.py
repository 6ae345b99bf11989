"""Inspect's own checks of a sandbox provider."""

import pytest
from inspect_ai.util import SandboxUserUnsupportedError
from inspect_ai.util._sandbox.self_check import *  # noqa: F403
from support.images import DEBIAN, on_image

from governor.adapters.inspect_ai import GovernorConfig, GovernorSandboxEnvironment

pytestmark = pytest.mark.anyio
EXPECTED_FAILURES = {
    "test_exec_as_user": "it adds an account as root, and runs commands as both",
    "test_read_file_as_user": "it adds an account as root, and reads files as both",
    "test_write_file_as_user": "it adds an account as root, and writes files as both",
}


@pytest.fixture(params=["host", pytest.param("image", marks=pytest.mark.many_ids)])
async def sandbox_env(request):
    config = GovernorConfig(policy=on_image(DEBIAN)) if request.param == "image" else None
    if not config and (reason := EXPECTED_FAILURES.get(request.node.originalname)):
        request.applymarker(pytest.mark.xfail(reason=reason, raises=SandboxUserUnsupportedError, strict=True))
    environments = await GovernorSandboxEnvironment.sample_init("self-check", config, {})
    yield environments["default"]
    await GovernorSandboxEnvironment.sample_cleanup("self-check", config, environments, False)
