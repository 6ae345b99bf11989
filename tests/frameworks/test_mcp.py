"""`governor mcp`, through the official client."""

import os
import signal
import subprocess
import sys
from contextlib import asynccontextmanager

import anyio
import pytest
from mcp import Client, StdioServerParameters
from support.callers import GOVERNOR, call
from support.programs import FIXTURES, survivors
from support.waiting import until

from frameworks.troubles import HANG, keeper_dies_during_hang, limits, recorded
from governor import Sandbox, SandboxGone

pytestmark = pytest.mark.anyio
SMALL = ("--memory", "96M", "--tasks", "32", "--allow-host", "allowed.test")


@asynccontextmanager
async def connected(*flags):
    arguments = ["-m", "governor", "mcp", "--ro", str(FIXTURES), *map(str, flags)]
    async with Client(StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))) as client:
        yield client


async def reply(client, tool="run", *, fails=False, **arguments):
    result = await client.call_tool(tool, arguments)
    assert result.is_error == fails, result.content
    return result.content[0].text


async def eventually(condition):
    return await anyio.to_thread.run_sync(until, condition)


async def test_the_tools_state_the_limits_the_folders_and_the_network(tmp_path):
    async with connected(*SMALL, "--timeout", "45s", "--rw", tmp_path) as client:
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
    arguments = {name: list(tool.input_schema["properties"]) for name, tool in tools.items()}
    assert arguments == {"run": ["command", "timeout"], "read_file": ["path"], "write_file": ["path", "content"]}
    for fact in ("96 MiB", "32 processes", "45 s", f"kept: {tmp_path}", "Network: closed", "allowed.test"):
        assert fact in tools["run"].description
    assert str(tmp_path) in tools["write_file"].description


async def test_the_tools_share_one_sandbox_and_one_shell(tmp_path):
    async with connected("--rw", tmp_path) as client:
        await reply(client, "write_file", path="notes/a.txt", content="café\r\n")
        assert await reply(client, command="cd notes; name=a") == "[no output]"
        assert await reply(client, command="cp $name.txt b.txt; pwd; cat") == f"{tmp_path}/notes\n"
        assert await reply(client, "read_file", path="notes/b.txt") == "café\r\n"
        assert await reply(client, command="echo no; exit 3", fails=True) == "no\n[exit code 3]"
    assert (tmp_path / "notes/b.txt").exists()


async def test_a_bad_call_gets_its_cause_and_the_server_goes_on():
    async with connected() as client:
        await reply(client, command=r"printf '\377' > binary; truncate -s 1M large; mkfifo pipe")
        for path, cause in [("no", "No such file"), ("binary", "UTF-8"), ("large", "256 KiB"), ("pipe", "pipe")]:
            assert cause in await reply(client, "read_file", path=path, fails=True)
        assert "Read-only" in await reply(client, "write_file", path="/usr/new", content="", fails=True)
        assert "NUL" in await reply(client, command="echo \0", fails=True)
        assert "greater than 0" in await reply(client, command="true", timeout=0, fails=True)
        assert await reply(client, command="echo fine") == "fine\n"


@limits
async def test_the_verdict_reaches_the_model(trouble, words, control):
    async with connected(*SMALL) as client:
        assert words in await reply(client, command=trouble, fails=True)
        assert words not in await reply(client, command=control)


async def test_the_model_can_lower_the_time_limit_and_cannot_raise_it():
    async with connected("--timeout", "2s") as client:
        assert "(limit 0.5 s)" in await reply(client, command=HANG, timeout=0.5, fails=True)
        raised = await reply(client, command=HANG, timeout=1000, fails=True)
        assert "(limit 2 s)" in raised and "can't go above" in raised


async def test_a_cancelled_call_is_ended_and_the_shell_goes_on():
    async with connected() as client:
        await reply(client, command="word=kept")
        async with anyio.create_task_group() as calls:
            calls.start_soon(client.call_tool, "run", {"command": f"word=dropped; {HANG}"})
            await eventually(survivors)
            calls.cancel_scope.cancel()
        await eventually(lambda: not survivors())
        assert await reply(client, command="echo $word") == "kept\n"


async def test_a_disconnect_ends_the_sandbox():
    async with connected("--agent", "leaver") as client:
        await reply(client, command=f"{HANG} &")
        await eventually(survivors)
    assert not survivors()
    with pytest.raises(SandboxGone):
        Sandbox.attach(recorded("leaver")[0]["sandbox"])


async def test_after_a_loss_the_next_call_opens_another_sandbox_and_says_so():
    async with connected() as client:
        await reply(client, command="word=old")
        with keeper_dies_during_hang():
            assert "Retry" in await reply(client, command=HANG, fails=True)
        notice, output = (await reply(client, command="echo ${word-new}")).splitlines()
        assert "new sandbox" in notice and output == "new"
        assert await reply(client, command="echo again") == "again\n"


@pytest.mark.parametrize("ending", ["end of input", signal.SIGINT, signal.SIGTERM])
def test_the_server_ends_with_its_command_still_running(ending):
    hello = '"protocolVersion":"2025-06-18","capabilities":{},"clientInfo":{"name":"t","version":"1"}'
    messages = [
        f'"id":1,"method":"initialize","params":{{{hello}}}',
        '"method":"notifications/initialized"',
        f'"id":2,"method":"tools/call","params":{{"name":"run","arguments":{{"command":"{HANG}"}}}}',
    ]
    argv = [*GOVERNOR, "mcp", "--ro", FIXTURES]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        for message in messages:
            print(f'{{"jsonrpc":"2.0",{message}}}', file=server.stdin, flush=True)
        until(survivors, 120)
        server.stdin.close() if ending == "end of input" else server.send_signal(ending)
        assert server.wait(60) == (0 if ending == "end of input" else -ending)
        until(lambda: not survivors())
        assert all(line.startswith('{"jsonrpc"') for line in server.stdout)


def test_a_bad_policy_fails_the_start_and_prints_nothing_on_stdout():
    done = call([*GOVERNOR, "mcp", "--rw", "/nowhere"])
    assert (done.returncode, done.stdout) == (1, "")
    assert "/nowhere" in done.stderr and "Traceback" not in done.stderr


async def test_a_long_call_reports_progress(tmp_path):
    async def on_progress(*_):
        (tmp_path / "heard").touch()

    async with connected("--rw", tmp_path) as client:
        arguments = {"command": "until [ -e heard ]; do sleep 0.1; done", "timeout": 40}
        assert not (await client.call_tool("run", arguments, progress_callback=on_progress)).is_error
