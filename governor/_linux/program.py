"""Finding the program as exec would, before anything starts."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator, Mapping


def candidates(name: bytes, env: Mapping[bytes, bytes], cwd_fd: int | None = None) -> Iterator[bytes]:
    """Each executable file that the name could mean, in PATH's order. Raises as `subprocess` does if there is none."""
    folders = [b""] if b"/" in name else env.get(b"PATH", b"/bin:/usr/bin").split(b":")
    number, found = errno.ENOENT, False
    for folder in folders:
        path = folder + b"/" + name if folder else name
        if os.access(path, os.X_OK, dir_fd=cwd_fd) and stat.S_ISREG(os.stat(path, dir_fd=cwd_fd).st_mode):
            found = True
            yield path
    if found:
        return
    for folder in folders:
        try:
            os.stat(folder + b"/" + name if folder else name, dir_fd=cwd_fd)
            number = errno.EACCES
        except OSError as error:
            # Only an explicit path reports its error. EACCES from a folder on PATH would suggest that the program
            # exists.
            if not folder and error.errno:
                number = error.errno
    raise OSError(number, os.strerror(number), os.fsdecode(name))


def interpreter_of(path: str, cwd_fd: int | None = None) -> list[str]:
    """A script's `#!` line as words, or a dynamic program's loader. Empty for anything else."""
    try:
        with open(path, "rb", opener=lambda name, flags: os.open(name, flags, dir_fd=cwd_fd)) as file:
            head = file.read(4096)
            if head.startswith(b"#!"):
                line = head[2:256].partition(b"\n")[0].partition(b"\0")[0]
                return [os.fsdecode(word) for word in line.replace(b"\t", b" ").split(b" ") if word]
            if head.startswith(b"\x7fELF\x02\x01"):  # This is a 64-bit, little-endian ELF file.
                table, entry_bytes, entries = _number(head, 32, 8), _number(head, 54, 2), _number(head, 56, 2)
                for entry in range(table, table + entries * entry_bytes, entry_bytes or 1):
                    if _number(head, entry, 4) == 3:  # PT_INTERP
                        file.seek(_number(head, entry + 8, 8))
                        return [os.fsdecode(file.read(4096).partition(b"\0")[0])]
    except (OSError, ValueError, OverflowError):
        pass
    return []


def explained(error: OSError, path: bytes, cwd_fd: int | None) -> OSError:
    """Return a clearer error if the program's interpreter is missing, which exec reports as a missing program."""
    words = interpreter_of(os.fsdecode(path), cwd_fd)
    if words and not os.access(words[0], os.F_OK, dir_fd=cwd_fd):
        return missing_interpreter(words[0], error.filename)
    return error


def missing_interpreter(interpreter: str, program: str) -> OSError:
    fix = ". Save the script with Unix line endings" if interpreter.endswith("\r") else ""
    return OSError(errno.ENOENT, f"Its interpreter {interpreter!r} does not exist{fix}", program)


def _number(data: bytes, offset: int, size: int) -> int:
    return int.from_bytes(data[offset : offset + size], "little")
