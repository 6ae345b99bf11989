"""The folders in which deepagents keeps what is too long for a model's context.

It names them at the root, where a sandbox can't write. So they lie in a private folder, and paths are rewritten on the
way in and out. The files of a large edit go there too, since Landlock refuses /tmp.
"""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import os
import re
import threading
from collections.abc import Callable
from typing import Any, TypeVar

from governor.errors import EXPECTED
from governor.sandbox import Sandbox

_FOLDERS = r"/(?:large_tool_results|conversation_history|blobs)(?![\w.-])"
_EDITS = r"/tmp/\.deepagents_edit_\w+"
_IN_COMMAND = re.compile(rf"""(?<![^\s'"=<>(]){_FOLDERS}""")
_T = TypeVar("_T")


class Spill:
    def __init__(self, sandbox: Callable[[], Sandbox]) -> None:
        self._sandbox = sandbox
        self._folder = ""
        self._making = threading.Lock()

    def path(self, path: str) -> str:
        return self._made() + path if re.match(f"{_FOLDERS}|{_EDITS}", path) else path

    def command(self, text: str, is_own: bool) -> str:
        """A model's command may name those folders. deepagents' own has the paths of an edit in base64."""
        if not self._folder:
            return text
        if not is_own:
            return _IN_COMMAND.sub(lambda found: self._folder + found[0], text)
        return re.sub(r"L3RtcC8uZGVlcGFnZW50c19lZGl0[\w+/]+=*", self._moved_in_base64, text)

    def shown(self, result: _T) -> _T:
        """The result of a file tool, with the paths that deepagents knows. A file's content is left as it is."""

        def restored(value: Any) -> Any:
            if isinstance(value, list):
                return [one | {"path": restored(one["path"])} if isinstance(one, dict) else one for one in value]
            return value.replace(self._folder, "") if isinstance(value, str) else value

        if self._folder and dataclasses.is_dataclass(result):
            for name in ("path", "error", "entries", "matches"):
                if getattr(result, name, None):
                    setattr(result, name, restored(getattr(result, name)))
        return result

    def remove(self) -> None:
        """With isolation, it goes with the sandbox."""
        if self._folder and self._sandbox().isolation == "none":
            with contextlib.suppress(*EXPECTED):
                self._sandbox().run(["rm", "-rf", self._folder])

    def _made(self) -> str:
        with self._making:
            if not self._folder:  # /var/tmp is on disk, while a sandbox's /tmp takes its memory.
                made = self._sandbox().run('mktemp -d "${TMPDIR:-/var/tmp}/deepagents-XXXXXX" || mktemp -d')
                self._folder = os.fsdecode(made.stdout).strip()
            return self._folder

    def _moved_in_base64(self, found: re.Match[str]) -> str:
        return base64.b64encode(os.fsencode(self._folder) + base64.b64decode(found[0])).decode()
