"""The blocking API and the asyncio one behind the same blocking face, so that one test serves both."""

import asyncio
import contextlib
import inspect
import signal
import threading
from concurrent.futures import CancelledError

import pytest

import governor


class Blocking:
    run = staticmethod(governor.run_sandboxed)
    process = governor.SandboxedProcess
    sandbox = governor.Sandbox
    attach = governor.Sandbox.attach

    def send(self, process, data):
        process.stdin.write(data)
        process.stdin.flush()

    def cancel(self, call, when):
        """Make a call, and cancel it in this flavour's way once `when()` has returned."""

        def press_ctrl_c():
            try:
                when()
            finally:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        presser = threading.Thread(target=press_ctrl_c)
        with pytest.raises(KeyboardInterrupt):
            presser.start()
            call()
        presser.join()

    def close(self):
        pass


class OnLoop:
    """Each call is made, and awaited, on an event loop that has a thread of its own."""

    def __init__(self):
        self._loop = asyncio.new_event_loop()
        self._errors = []
        self._loop.set_exception_handler(lambda loop, context: self._errors.append(context))
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self._task_of = {}  # By the thread that waits for it.
        self.run = self.function(governor.run_sandboxed_async)
        self.process = self.function(governor.AsyncSandboxedProcess)
        self.attach = self.function(governor.AsyncSandbox.attach)
        self.sandbox = self.function(lambda *given, **named: governor.AsyncSandbox(*given, **named).open())

    def function(self, function):
        async def made(caller, given, named):
            self._task_of[caller] = asyncio.current_task()
            value = function(*given, **named)
            return self.wrapped(await value if inspect.isawaitable(value) else value)

        def call(*given, **named):
            coroutine = made(threading.current_thread(), given, named)
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()

        return call

    def wrapped(self, value):
        kinds = (governor.AsyncSandbox, governor.AsyncSandboxedProcess, asyncio.StreamReader, asyncio.StreamWriter)
        return _Face(value, self) if isinstance(value, kinds) else value

    def send(self, process, data):
        process.stdin.write(data)
        process.stdin.drain()

    def cancel(self, call, when):
        def cancel_task():
            try:
                when()
            finally:
                self._loop.call_soon_threadsafe(lambda: self._task_of[threading.main_thread()].cancel())

        (canceller := threading.Thread(target=cancel_task)).start()
        with pytest.raises(CancelledError):
            call()
        canceller.join()

    def close(self):
        with contextlib.closing(self._loop):
            self.function(self._loop.shutdown_default_executor)()
            left = self.function(lambda: asyncio.all_tasks() - {asyncio.current_task()})()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
        assert not left and not self._errors


class _Face:
    def __init__(self, target, flavour):
        self._target, self._flavour = target, flavour

    def __getattr__(self, name):
        member = getattr(self._target, name)
        return self._flavour.function(member) if callable(member) else self._flavour.wrapped(member)

    def __enter__(self):
        return self.__getattr__("__aenter__")()

    def __exit__(self, *error):
        return self.__getattr__("__aexit__")(*error)
