"""Letting `async with box.fork()` stand for `async with await box.fork()`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Coroutine, Generator
from contextlib import AbstractAsyncContextManager
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T", bound=AbstractAsyncContextManager[Any])


class Entering(Coroutine[Any, Any, T]):
    """It is a whole coroutine, and not only awaitable, so that `asyncio.create_task` takes it too."""

    def __init__(self, coroutine: Coroutine[Any, Any, T]) -> None:
        self._coroutine = coroutine

    def __await__(self) -> Generator[Any, None, T]:
        return self._coroutine.__await__()

    def send(self, value: Any) -> Any:
        return self._coroutine.send(value)

    def throw(self, *error: Any) -> Any:
        return self._coroutine.throw(*error)

    def close(self) -> None:
        self._coroutine.close()

    async def __aenter__(self) -> T:
        self._entered = await self._coroutine
        await self._entered.__aenter__()
        return self._entered

    async def __aexit__(self, *error: Any) -> None:
        await self._entered.__aexit__(*error)


def also_for_async_with(method: Callable[P, Coroutine[Any, Any, T]]) -> Callable[P, Entering[T]]:
    @functools.wraps(method)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> Entering[T]:
        return Entering(method(*args, **kwargs))

    return wrapper
