"""Inspect's own checks of a sandbox provider."""

import pytest
from inspect_ai.util import SandboxUserUnsupportedError
from inspect_ai.util._sandbox.self_check import *  # noqa: F403
from support.command import pull
from support.images import DEBIAN

from governor.adapters.inspect_ai import GovernorSandboxEnvironment

pytestmark = pytest.mark.anyio
AS_NOBODY = "user: nobody, working_dir: /tmp, command: sleep infinity, network_mode: none"
EXPECTED_FAILURES = {
    "test_exec_as_user": "it adds an account as root, and runs commands as both",
    "test_read_file_as_user": "it adds an account as root, and reads files as both",
    "test_write_file_as_user": "it adds an account as root, and writes files as both",
}


@pytest.fixture(scope="module")
def debian():
    pull(DEBIAN, "debian:12")
    return "debian:12"


@pytest.fixture(params=["host", pytest.param("image", marks=pytest.mark.many_ids)])
async def sandbox_env(request, tmp_path, debian):
    # Three checks expect a file's mode to stop the default user. It doesn't stop root, here as in Docker.
    (compose := tmp_path / "compose.yaml").write_text(f"services: {{default: {{image: '{debian}', {AS_NOBODY}}}}}")
    config = str(compose) if request.param == "image" else None
    if not config and (reason := EXPECTED_FAILURES.get(request.node.originalname)):
        request.applymarker(pytest.mark.xfail(reason=reason, raises=SandboxUserUnsupportedError, strict=True))
    environments = await GovernorSandboxEnvironment.sample_init("self-check", config, {})
    yield environments["default"]
    await GovernorSandboxEnvironment.sample_cleanup("self-check", config, environments, False)
