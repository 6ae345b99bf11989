"""Handing text to a shell through a file in memory, since the kernel bounds the size of a program's arguments."""

from __future__ import annotations

import os

MOST_ARGUMENT_BYTES = (128 << 10) - 1

# sh can read only a line at a time, and joining many lines takes it quadratic time. So it gets one line, made with
# `quoted_on_one_line`, which this runs.
SH_READER = "IFS= read -r __governor_line <&8; exec 8<&-; __governor_newline='\n'; eval \"$__governor_line\";"
_SH = SH_READER + ' eval "unset __governor_line __governor_newline __governor_text; $__governor_text"'
_BASH = 'IFS= read -r -d "" __governor_text <&8; exec 8<&-; eval "unset __governor_text; $__governor_text"'
NUMBER = 8  # The descriptor that both of these read.


def is_bash(program: str) -> bool:
    return os.path.basename(program) == "bash"


def quoted(text: bytes) -> bytes:
    return b"'%s'" % text.replace(b"'", b"'\\''")


def quoted_on_one_line(text: bytes) -> bytes:
    return quoted(text).replace(b"\n", b"'$__governor_newline'")


def for_long_text(program: str, text: bytes) -> tuple[list[bytes], bytes]:
    """An argv that does what `program -c text` would, and what it must find in the file at descriptor NUMBER."""
    if is_bash(program):
        return [os.fsencode(program), b"-c", _BASH.encode()], text
    return [os.fsencode(program), b"-c", _SH.encode()], b"__governor_text=%s\n" % quoted_on_one_line(text)


def file_with(content: bytes) -> int:
    from governor._linux.calls import memory_file  # That module doesn't load on Windows, and this one must.

    fd = memory_file()
    try:
        rest = memoryview(content)
        while rest:
            rest = rest[os.pwrite(fd, rest, len(content) - len(rest)) :]
    except BaseException:
        os.close(fd)
        raise
    return fd
