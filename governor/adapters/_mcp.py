"""An MCP server on stdio, whose tools work in one sandbox and one shell."""

import asyncio
import errno
import itertools
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

from governor._policy.quantities import format_size, format_time
from governor._text.for_model import cut_in_middle
from governor._version import VERSION
from governor.adapters import _description, _replies
from governor.adapters._extras import needs_extra
from governor.adapters._settings import within_wall_limit
from governor.errors import EXPECTED, SandboxGone
from governor.policy import SandboxPolicy
from governor.sandbox_async import AsyncSandbox
from governor.snapshot import Snapshot

with needs_extra("mcp"):
    import anyio
    from mcp.server.mcpserver import Context, MCPServer
    from mcp.types import CallToolResult, TextContent, ToolAnnotations
    from pydantic import Field

_MOST_READ_BYTES = 256 << 10  # More would crowd all else out of a model's context.
_PROGRESS_EVERY_S = 5
_FILE_PATH = "An absolute path, or one relative to the starting folder, whatever folder the shell is in."

_Reply = tuple[str, bool]  # the text, and whether the call succeeded


class _Tools:
    def __init__(self, policy: SandboxPolicy, options: dict[str, Any]) -> None:
        self._policy = policy
        self._options = options
        self._replacing = asyncio.Lock()
        self._notice = ""

    async def open(self, snapshot: Snapshot | None = None) -> None:
        sandbox = AsyncSandbox(self._policy, snapshot=snapshot, **self._options)
        await sandbox.open()
        self.sandbox, self._shell = sandbox, sandbox.shell()

    async def run(
        self,
        context: Context,
        command: Annotated[str, Field(description="Shell text, of one line or many.")],
        timeout: Annotated[float | None, Field(gt=0, description="Seconds. It can only lower the time limit.")] = None,
    ) -> CallToolResult:
        async def call() -> _Reply:
            timeout_s = within_wall_limit(timeout, self._policy.wall_seconds)
            result = await self._shell.run(command, timeout=timeout_s)
            reply = result.for_model() or "[no output]"
            if timeout is not None and timeout_s is not None and timeout_s < timeout:
                reply = _replies.followed_by(reply, f"[timeout can't go above the limit of {format_time(timeout_s)}]")
            return reply, result.ok

        progress = asyncio.create_task(_report_progress(context))
        try:
            return await self._answer(call)
        finally:
            progress.cancel()

    async def read_file(self, path: Annotated[str, Field(description=_FILE_PATH)]) -> CallToolResult:
        async def call() -> _Reply:
            try:
                return (await self.sandbox.read(path, max_bytes=_MOST_READ_BYTES)).decode(), True
            except UnicodeDecodeError:
                return f"{path} is not UTF-8 text. To look at it, run `file`, `iconv` or `od`.", False
            except OSError as error:
                if error.errno != errno.EFBIG:
                    raise
                return f"{path} is over {format_size(_MOST_READ_BYTES)}. For a part, run `sed -n` or `grep`.", False

        return await self._answer(call)

    async def write_file(self, path: Annotated[str, Field(description=_FILE_PATH)], content: str) -> CallToolResult:
        async def call() -> _Reply:
            await self.sandbox.write(path, content)
            return f"Wrote {len(content.encode()):,} bytes to {path}.", True

        return await self._answer(call)

    async def diff(self) -> CallToolResult:
        async def call() -> _Reply:
            patch = b"".join([await self.sandbox.diff(bind) for bind in self._policy.bind_cow])
            return cut_in_middle(patch.decode(errors="replace"), _MOST_READ_BYTES) or "[no changes]", True

        return await self._answer(call)

    async def _answer(self, call: Callable[[], Awaitable[_Reply]]) -> CallToolResult:
        sandbox = self.sandbox
        try:
            try:
                reply, succeeded = await call()
            except SandboxGone as error:  # Nothing was started, so the call is safe to repeat.
                await self._replace(sandbox, error)
                reply, succeeded = await call()
        except EXPECTED as error:
            reply, succeeded = _replies.file_error(error) if isinstance(error, OSError) else str(error), False
        notice, self._notice = self._notice, ""
        return CallToolResult(content=[TextContent(type="text", text=notice + reply)], is_error=not succeeded)

    async def _replace(self, lost: AsyncSandbox, why: SandboxGone) -> None:
        async with self._replacing:
            if self.sandbox is lost:  # Another call may have replaced it meanwhile.
                await lost.close()
                # The lost one's changes are a snapshot by now, if it had any.
                kept = next((one for one in await asyncio.to_thread(Snapshot.list) if one.id == lost.id), None)
                await self.open(kept)
                self._notice = (
                    f"[governor] {why} This call ran in a new sandbox, starting in {self.sandbox.workdir}. "
                    "The shell's state, background processes and temporary files are gone.\n"
                )


async def _report_progress(context: Context) -> None:
    """Clients give up on a call that is silent for a minute. Nothing is sent to one that gave no progress token."""
    for waited_s in itertools.count(_PROGRESS_EVERY_S, _PROGRESS_EVERY_S):
        await asyncio.sleep(_PROGRESS_EVERY_S)
        await context.report_progress(waited_s, message=f"Running for {format_time(waited_s)}")


async def serve(policy: SandboxPolicy, **options: Any) -> None:
    """Until the client disconnects. The sandbox opens first, so a bad policy fails the start and not a call."""
    tools = _Tools(policy, options)
    await tools.open()
    try:
        sandbox = tools.sandbox
        files = _description.files(policy, sandbox.isolation, sandbox.workdir)
        network = _description.network(policy, sandbox.isolation)
        server = MCPServer("governor", version=VERSION, log_level="WARNING")
        server.add_tool(
            tools.run,
            description="Run a command in a sandbox, and get its output, its exit code and any limit that it hit. "
            "The folder, variables and functions carry over to the next call, and so do processes started with `&`. "
            "There is no terminal and no input. Long output is cut in the middle.\n"
            f"{_description.limits(policy)}\n{files}\n{network}",
            annotations=ToolAnnotations(open_world_hint=_description.reaches_out(policy)),
        )
        server.add_tool(
            tools.read_file,
            description=f"Read a UTF-8 text file of up to {format_size(_MOST_READ_BYTES)} in the sandbox.\n{files}",
            annotations=ToolAnnotations(read_only_hint=True, open_world_hint=False),
        )
        server.add_tool(
            tools.write_file,
            description=f"Create or replace a text file in the sandbox. Missing folders are made.\n{files}",
            annotations=ToolAnnotations(idempotent_hint=True, open_world_hint=False),
        )
        if policy.bind_cow:
            server.add_tool(
                tools.diff,
                description="Show all that has been changed in the project's folders so far, as a patch. "
                "The user's own files stay as they are until the user applies it.",
                annotations=ToolAnnotations(read_only_hint=True, open_world_hint=False),
            )
        await server.run_stdio_async()
    finally:
        with anyio.CancelScope(shield=True):
            await tools.sandbox.close()
