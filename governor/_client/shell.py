"""Carrying a shell's state from one call to the next, with no shell alive in between.

A call is a new shell with two extra descriptors. From the first it reads the lines that restore the state, and the
user's text. To the second it writes its state as it exits, in sections that each end with a NUL:

    the variables that it started with (only until one call has told us), then
    the folder, the umask, the stack of `pushd`, the variables, the aliases, the functions

Only the variables that differ from those at the start are restored, which keeps a call cheap.
"""

from __future__ import annotations

import dataclasses
import os
import re
import sys
from contextlib import closing

from governor._client.output import OnOutput
from governor._client.sandbox_core import SandboxCore
from governor._client.session import OnEvent
from governor._client.steps import Steps
from governor._client.streams import PIPE
from governor._values.limits import Limits, checked
from governor.errors import SandboxNotAvailable, SandboxPolicyError
from governor.result import SandboxResult

_PIPE_BYTES = 1 << 20  # the most that an ordinary user's pipe can hold
_MOST_STATE_BYTES = 64 << 20
_SECTIONS = 7
_NOT_SAVED = " The shell could not save its state, so this call's changes to the folder and variables are dropped."

# One declaration, as `declare -p` or `export -p` prints it. A quoted value may span lines.
_VARIABLE = re.compile(
    rb"""^((?:declare -\S+|export) (\w+)"""
    rb"""(?:[^\n"'$\\]++|"(?:[^"\\]++|\\.)*+"|\$'(?:[^'\\]++|\\.)*+'|'[^']*+'|\\.|\$)*+\n)""",
    re.DOTALL | re.MULTILINE,
)
# The shell keeps these itself, or they are the wrapper's.
_NOT_STATE = re.compile(
    rb"_|__governor_\w+|BASH(OPTS|PID|_(ALIASES|ARG[CV]0?|CMDS|COMMAND|EXECUTION_STRING|LINENO|SOURCE|SUBSHELL))"
    rb"|BASH_(MONOSECONDS|REMATCH|TRAPSIG|XTRACEFD)|DIRSTACK|EPOCH(REALTIME|SECONDS)|E?UID|FUNCNAME|GROUPS|HISTCMD"
    rb"|LINENO|PIPESTATUS|PPID|PWD|S?RANDOM|SECONDS|SHELLOPTS"
)


def _one_line(script: str) -> str:
    """The shell numbers the lines of the user's text from the line that its `eval` stands on."""
    return " ".join(line.strip() for line in script.strip().splitlines())


# The text may replace the EXIT trap, so the other ways out save too: its end, `exit`, and an error under `set -e`.
# Errors go to /dev/null while the state is saved, since `set -x` would trace that too.
# Saving removes the function, and a search for a missing command would cost a fork.
_BASH_SAVE = '{ ${__governor_text+"__governor_save"}; } 2>/dev/null;'
_BASH = _one_line(rf"""
    __governor_save() {{
        __governor_status=$?;
        [[ $BASH_SUBSHELL == 0 ]] || return 0;
        builtin set +euvx +o posix;
        builtin trap '' XFSZ;
        builtin unset -v __governor_text;
        builtin unset -f __governor_save exit;
        {{
            builtin printf '\0'; builtin pwd;
            builtin printf '\0'; builtin umask;
            builtin printf '\0'; builtin printf '%q ' "${{DIRSTACK[@]}}";
            builtin printf '\0'; builtin declare -p;
            builtin printf '\0'; builtin alias -p;
            builtin printf '\0'; builtin declare -f;
            builtin printf '\0';
        }} >&27;
        return 0;
    }};
    exit() {{ {_BASH_SAVE} builtin exit "${{@-$__governor_status}}"; }};
    IFS= read -r -d '' __governor_restore <&26;
    IFS= read -r -d '' __governor_text <&26;
    exec 26<&-;
    trap '{_BASH_SAVE}' EXIT;
    trap '{{ case $- in *e*) __governor_save;; *) ((0));; esac; }} 2>/dev/null &&
        builtin exit "$__governor_status"' ERR;
    builtin eval "$__governor_restore";
    builtin unset -v __governor_restore BASH_EXECUTION_STRING;
    builtin shopt -s expand_aliases;
    builtin eval "$__governor_text";
    {_BASH_SAVE}
    builtin trap - ERR;
    builtin exit "$__governor_status"
""")

# sh has only the descriptors up to 9, which scripts use too, so the text runs with ours closed.
_SH = _one_line(r"""
    __governor_save() {
        __governor_status=$?;
        [ -n "${__governor_text+unsaved}" ] || return 0;
        set +euvx;
        trap '' XFSZ;
        unset __governor_text;
        {
            command printf '\0'; command pwd;
            command printf '\0\0\0'; export -p;
            command printf '\0\0\0';
        } >&9;
    };
    __governor_restore=;
    while IFS= read -r __governor_text; do __governor_restore=$__governor_restore$__governor_text'<newline>'; done <&8;
    exec 8<&-;
    eval "$__governor_restore";
    unset __governor_restore;
    trap '{ __governor_save; } 2>/dev/null' EXIT;
    eval "$__governor_text" 9>&-;
    { __governor_save; } 2>/dev/null;
    exit "$__governor_status"
""").replace("<newline>", "\n")


class State:
    """What one call leaves for the next."""

    def __init__(self, program: str | None) -> None:
        if program is None:
            raise SandboxNotAvailable("A shell needs bash or sh, and the sandbox has neither. Bind /usr.")
        self.has_bash = has_bash = os.path.basename(program) == "bash"
        self.argv = [program, "-c", _BASH, "bash"] if has_bash else [program, "-c", _SH, "sh"]
        self.numbers = (26, 27) if has_bash else (8, 9)
        self._at_start: dict[bytes, bytes] | None = None
        self._saved = b""
        self._restore = b"%s -p >&%d\n" % (b"declare" if has_bash else b"export", self.numbers[1])

    def script(self, text: bytes) -> bytes:
        if self.has_bash:
            return b"%s\0%s\n" % (self._restore, text)
        return b"%s__governor_text=%s\n" % (self._restore, _quoted(text))

    def adopt(self, saved: bytes) -> bool:
        """Take over what a call saved. False if that is not whole."""
        if saved == self._saved:
            return True
        *sections, rest = saved.split(b"\0", _SECTIONS)
        if len(sections) != _SECTIONS or rest:
            return False
        at_start, folder, umask, stack, variables, aliases, functions = sections
        if self._at_start is None:
            self._at_start = _declarations(at_start)
        # The functions come last, since one of them may be named `cd` or `declare`.
        lines = [_change_folder(folder.removesuffix(b"\n")), b"{ :\n"]
        lines += _changes(self._at_start, _declarations(variables))
        if self.has_bash:
            lines += [b"umask ", umask, _push_folders(stack), aliases]
        if functions:
            # A function that was defined under extglob can't be parsed without it.
            lines += [b"shopt -s extglob; eval ", _quoted(functions), b"; builtin shopt -u extglob\n"]
        self._saved, self._restore = saved, b"".join(lines) + b"} 2>/dev/null\n"
        return True


def _quoted(text: bytes) -> bytes:
    return b"'%s'" % text.replace(b"'", b"'\\''")


def _declarations(listing: bytes) -> dict[bytes, bytes]:
    return {name: line for line, name in _VARIABLE.findall(listing) if not _NOT_STATE.fullmatch(name)}


def _changes(at_start: dict[bytes, bytes], now: dict[bytes, bytes]) -> list[bytes]:
    """Lines that turn the variables of a new shell into these. OLDPWD always needs one, since `cd` has just set it."""
    stale = [name for name, line in at_start.items() if now.get(name) != line]
    fresh = [line for name, line in now.items() if at_start.get(name) != line or name == b"OLDPWD"]
    return [b"unset -v OLDPWD %s\n" % b" ".join(stale), *fresh]


def _change_folder(folder: bytes) -> bytes:
    complaint = b"""printf 'governor: %%s is gone, so the shell is back in %%s.\\n' %s "$PWD" >&2"""
    return b"cd %s 2>/dev/null || %s\n" % (_quoted(folder), complaint % _quoted(folder))


def _push_folders(stack: bytes) -> bytes:
    """`stack` is a list of quoted words, of which the first is the current folder."""
    return (
        b'set -- %s; while (($# > 1)); do pushd -n -- "${!#}" >/dev/null; set -- "${@:1:$#-1}"; done; set --\n' % stack
    )


def calling(
    sandbox: SandboxCore,
    state: State,
    text: str,
    stdin: bytes | str | None,
    timeout: float | str | None,
    on_output: OnOutput | None,
    limits: Limits,
    on_event: OnEvent | None,
) -> Steps[SandboxResult]:
    fsize_bytes = checked("fsize_bytes", limits.get("fsize_bytes", sandbox._opened.policy.fsize_bytes))
    with closing(_Files(state, text, fsize_bytes)) as files:
        result = yield from sandbox._running(
            state.argv,
            stdin,
            None,
            None,
            timeout,
            on_output,
            PIPE,
            PIPE,
            limits,
            on_event,
            text or " ",
            files.by_number,
        )
        return files.finish(result)


class _Files:
    """The two files of one call. `by_number` maps each number in the shell to a descriptor of ours."""

    def __init__(self, state: State, text: str, fsize_bytes: int | None) -> None:
        script = state.script(_checked(text))
        self._state = state
        self._opened: list[int] = []
        try:
            source = self._memory_file()
            with open(source, "wb", closefd=False) as file:
                file.write(script)
            os.lseek(source, 0, os.SEEK_SET)
            # RLIMIT_FSIZE holds for a file in memory too, and not for a pipe.
            self._uses_pipe = fsize_bytes is not None and fsize_bytes < _PIPE_BYTES
            self._saved, sink = self._pipe() if self._uses_pipe else (self._memory_file(),) * 2
        except BaseException:
            self.close()
            raise
        self.by_number = dict(zip(state.numbers, (source, sink), strict=True))

    def finish(self, result: SandboxResult) -> SandboxResult:
        """Keep the state that the call saved, unless it was killed. The result says so if the state was cut short."""
        if result.killed:
            return result
        saved = self._read_saved()
        if b"\0" not in saved or self._state.adopt(saved):  # After `exec`, no section has been written.
            return result
        return dataclasses.replace(result, message=result.message + _NOT_SAVED)

    def close(self) -> None:
        while self._opened:
            os.close(self._opened.pop())

    def _read_saved(self) -> bytes:
        if self._uses_pipe:
            try:
                return os.read(self._saved, _PIPE_BYTES)
            except BlockingIOError:
                return b""
        saved = os.pread(self._saved, min(os.fstat(self._saved).st_size, _MOST_STATE_BYTES), 0)
        os.ftruncate(self._saved, 0)  # A background process keeps the file open, and would keep its pages.
        return saved

    def _memory_file(self) -> int:
        from governor._kernel.calls import memory_file  # It loads ctypes, which few callers need.

        self._opened.append(memory_file())
        return self._opened[-1]

    def _pipe(self) -> tuple[int, int]:
        """Nothing reads it until the call is over, so a state that doesn't fit must fail and not wait."""
        ends = os.pipe()
        self._opened += ends
        for end in ends:
            os.set_blocking(end, False)
        if sys.platform == "linux":
            import fcntl

            try:
                fcntl.fcntl(ends[0], fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
            except PermissionError:  # This user's pipes hold too much already. The usual size fits most states.
                pass
        return ends


def _checked(text: object) -> bytes:
    if not isinstance(text, str):
        raise SandboxPolicyError(
            f"A shell runs text, not a {type(text).__name__}. For an argv, use shlex.join, or the sandbox's own run."
        )
    if "\0" in text:
        raise SandboxPolicyError("The text holds a NUL byte, which no shell can read. Pass such data on stdin.")
    try:
        return os.fsencode(text)
    except UnicodeError:
        raise SandboxPolicyError(f"The text is not valid in {sys.getfilesystemencoding()}.") from None
