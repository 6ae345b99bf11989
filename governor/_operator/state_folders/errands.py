"""Calls that go on side by side, so that one that hangs holds up neither the others nor the next round."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Hashable, Mapping
from typing import Generic, TypeVar

_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value")


class _Errand(threading.Thread, Generic[_Value]):
    result: _Value | Exception

    def __init__(self, call: Callable[[], _Value]) -> None:
        super().__init__(daemon=True)
        self._call = call
        self.began_at = time.monotonic()
        self.took_s: float | None = None

    def run(self) -> None:
        try:
            self.result = self._call()
        except Exception as error:
            self.result = error
        self.took_s = time.monotonic() - self.began_at


class Errands(Generic[_Key, _Value]):
    """Runs rounds of calls, each call on a thread. Rounds that are started from several threads take turns."""

    def __init__(self, patience_s: float) -> None:
        self.patience_s = patience_s
        self._unfinished: dict[_Key, _Errand[_Value]] = {}
        self._lock = threading.Lock()

    def run(self, calls: Mapping[_Key, Callable[[], _Value]]) -> dict[_Key, _Value | Exception]:
        """Run the calls, and return what each returned or raised. Those that take over `patience_s` are left out.

        Such a call keeps running, and a later round returns its result. Rounds don't wait for that key again until one
        of its calls has finished in time.
        """
        with self._lock:
            results: dict[_Key, _Value | Exception] = {}
            awaited = {}
            self._unfinished = {key: errand for key, errand in self._unfinished.items() if key in calls}
            for key, call in calls.items():
                last = self._unfinished.get(key)
                if last is not None and last.took_s is None:
                    continue
                errand = self._unfinished[key] = _Errand(call)
                errand.start()
                if last is not None and (last.took_s or 0) >= self.patience_s:
                    results[key] = last.result
                else:
                    awaited[key] = errand
            for key, errand in awaited.items():
                errand.join(errand.began_at + self.patience_s - time.monotonic())
                if errand.took_s is not None:
                    results[key] = self._unfinished.pop(key).result
            return {key: results[key] for key in calls if key in results}
