"""Long work on the store, such as a pull or a build, which must neither hold up the loop nor outlive its request."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, TypeVar

from aiohttp import web

from governor._images import pulling
from governor._store.cancelling import run_on_thread
from governor._store.holder import Holder
from governor._store.store import Store

T = TypeVar("T")
_CHUNK_BYTES = 1 << 20


async def in_own_thread(function: Callable[..., T], *arguments: Any) -> T:
    """Cancelling it stops the work, and waits for that. The loop's own few threads stay free for short calls."""
    executor = ThreadPoolExecutor(1, "governor-store")
    try:
        return await run_on_thread(partial(function, *arguments), executor)
    finally:
        executor.shutdown(wait=False)


@contextlib.asynccontextmanager
async def work_folder(store: Store) -> AsyncIterator[Holder]:
    """A folder in the store for one request. If the engine is killed, a sweep removes it."""
    store.create()
    closer = contextlib.ExitStack()
    try:
        holder, _ = await in_own_thread(closer.enter_context, pulling.work_folder(store))
        yield holder
    finally:
        await asyncio.shield(in_own_thread(closer.close))


async def receive_body(request: web.Request, holder: Holder) -> str:
    """Write the request's body to a file in a work folder, and give its path. It may be as large as an image."""
    allowance = pulling.new_allowance()
    with open(f"{holder.path}/body", "wb") as file, pulling.explaining("The upload", holder.store):
        async for chunk in request.content.iter_chunked(_CHUNK_BYTES):
            allowance.spend(len(chunk), 0)
            await asyncio.to_thread(file.write, chunk)
    return file.name
