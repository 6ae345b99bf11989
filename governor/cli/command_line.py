"""Taking the values of `--env` out of this process's command line, which every user of the host can read."""

from __future__ import annotations

import os
import sys


def erase_values(settings: list[str]) -> None:
    """Leave only NAME of each NAME=VALUE."""
    names = {os.fsencode(setting): os.fsencode(setting.partition("=")[0]) for setting in settings if "=" in setting}
    if not names or sys.platform != "linux":
        return
    from governor._linux.command_line import rewrite_command_line

    names |= {b"--env=" + setting: b"--env=" + name for setting, name in names.items()}
    rewrite_command_line(lambda words: [names.get(word, word) for word in words])
