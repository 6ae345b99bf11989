"""pydantic-ai's own conformance suite, and whole agent runs."""

import gc
from contextlib import AsyncExitStack

import pytest
from pydantic_ai import Agent, RunContext
from pydantic_ai.models.test import TestModel as Model
from pydantic_ai.workspaces import (
    Workspace,
    WorkspaceOutputLimitError,
    WorkspaceRef,
    WorkspaceTimeoutError,
    WorkspaceUnavailableError,
    conformance,
)

from frameworks.scripted import for_pydantic_ai
from frameworks.troubles import FLOOD, HANG, SMALL, keeper_dies_during_hang, limits, recorded
from governor.adapters.pydantic_ai import GovernorWorkspace

pytestmark = pytest.mark.anyio


class TestConformance(conformance.WorkspaceBackendSuite):
    @pytest.fixture
    async def fresh_backend(self):
        async with AsyncExitStack() as stack:
            yield lambda: stack.push_async_exit(GovernorWorkspace())

    @pytest.fixture
    def backend(self, fresh_backend):
        return fresh_backend()

    @pytest.fixture
    def attach_backend(self):
        return lambda ref: GovernorWorkspace(ref=ref)

    @pytest.fixture
    def destroy_environment(self):
        return GovernorWorkspace.close


@pytest.fixture
async def workspace():
    async with GovernorWorkspace(SMALL) as workspace:
        yield workspace


async def bash(context: RunContext, command: str):
    return await context.workspace.run(command, shell=True)


async def test_an_agent_with_the_test_model_works_in_the_sandbox_under_its_own_name(workspace):
    agent = Agent(Model(), name="note-taker")

    @agent.tool
    async def take_note(context: RunContext) -> str:
        await context.workspace.write_text("note.txt", "remember")
        return (await context.workspace.run(["cat", "note.txt"])).stdout

    result = await agent.run("Go.", workspace=workspace)
    assert "remember" in result.output
    assert {record["sandbox"] for record in recorded("note-taker")} == {workspace.ref.id}


@limits
async def test_the_verdict_reaches_the_model(workspace, trouble, words, control):
    told = await Agent(for_pydantic_ai(trouble), tools=[bash]).run("Go.", workspace=workspace)
    quiet = await Agent(for_pydantic_ai(control), tools=[bash]).run("Go.", workspace=workspace)
    assert words in told.output
    assert '"exit_code":0' in quiet.output and '"stderr":""' in quiet.output


async def test_a_timeout_and_a_flood_are_the_frameworks_own_errors(workspace):
    with pytest.raises(WorkspaceTimeoutError, match="timed out") as timed_out:
        await workspace.run(HANG, shell=True, timeout=2)
    assert timed_out.value.stdout == "waiting\n"
    with pytest.raises(WorkspaceOutputLimitError) as flooded:
        await workspace.run(FLOOD, shell=True)
    assert flooded.value.limit == SMALL.output_bytes


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), float("inf")])
async def test_a_bad_timeout_is_a_value_error(workspace, timeout):
    with pytest.raises(ValueError):
        await workspace.run(["true"], timeout=timeout)


async def test_a_lost_sandbox_ends_the_run_and_is_no_reply(workspace):
    with keeper_dies_during_hang(), pytest.raises(WorkspaceUnavailableError):
        await Agent(for_pydantic_ai(HANG), tools=[bash]).run("Go.", workspace=workspace)


async def test_a_ref_outlasts_its_backend_and_keeps_the_sandboxs_limits():
    maker = GovernorWorkspace(SMALL.replace(wall_seconds=3))
    await maker.write_bytes("/tmp/kept", b"yes")
    ref = maker.ref
    del maker
    gc.collect()
    async with GovernorWorkspace(ref=ref) as attached:
        with pytest.raises(WorkspaceTimeoutError):
            await attached.run(HANG, shell=True, timeout=1000)
    assert await attached.read_bytes("/tmp/kept") == b"yes"
    await attached.close()


def test_bad_arguments_are_refused_before_first_use():
    with pytest.raises(TypeError, match="'agnet'"):
        GovernorWorkspace(agnet="x")
    with pytest.raises(ValueError, match="Did you mean 'workspace'"):
        GovernorWorkspace("workspcae")
    with pytest.raises(ValueError, match="'local'"):
        GovernorWorkspace(ref=WorkspaceRef(provider="local", id="/"))


@pytest.mark.parametrize("method", ["move", "copy"])
async def test_move_and_copy_keep_modes_and_links(workspace, method):
    await workspace.run("mkdir a; touch a/key; chmod 600 a/key; ln -s key a/link", shell=True)
    await getattr(Workspace(workspace), method)("a", "new/b")
    listed = await workspace.run("stat -c '%n %a %F' new/b/*; ls -A . new", shell=True)
    assert listed.stdout.startswith("new/b/key 600 regular empty file\nnew/b/link 777 symbolic link\n")
    assert listed.stdout.split()[9:] == [".:", *["a"] * (method == "copy"), "new", "new:", "b"]
    with pytest.raises(OSError, match="Read-only"):
        await getattr(Workspace(workspace), method)("new/b/key", "/usr/key")
