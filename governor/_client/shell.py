"""Carrying a shell's state from one call to the next, with no shell alive in between.

A call is a new shell with extra descriptors. From one it reads the lines that restore the state, and the user's
text. To another it writes its state as it exits, in sections that each end with a NUL:

    the variables that it started with (only until one call has told us), then
    the folder, the umask, the stack of `pushd`, the `shopt` options, the variables, the aliases, the functions

Only the variables that differ from those at the start are restored, which keeps a call cheap.

A shell that is killed saves nothing, and the next call must still not run in a folder that the user has left. So in
bash, `cd`, `pushd` and `popd` are functions that also write the new folders to a pipe, as one line. Each then takes the
line before it out of the pipe, which therefore never fills.
"""

from __future__ import annotations

import dataclasses
import os
import re
import sys
from contextlib import closing, suppress

from governor._client.arguments import CommandArguments
from governor._client.events import OnEvent
from governor._client.handle import check_callable
from governor._client.lease import Lease
from governor._client.member import MemberSession
from governor._client.output import OnOutput
from governor._client.pump import checked_input
from governor._client.scripts import SH_READER, file_with, is_bash, quoted, quoted_on_one_line
from governor._client.steps import Steps
from governor._client.streams import DEVNULL, PIPE, Streams
from governor._linux.constants import F_SETPIPE_SZ
from governor._policy.limits import Limits, checked
from governor.errors import SandboxNotAvailable, SandboxPolicyError
from governor.result import SandboxResult

_PIPE_BYTES = 1 << 20  # This is the most that an ordinary user's pipe can hold.
_MOST_STATE_BYTES = 64 << 20
_SECTIONS = 8
_NOT_SAVED = " The shell could not save its state, so this call's changes to variables and functions are dropped."
_ONLY_FOLDER = " The shell stays in the folder that this call had reached. Any other changes to its state are dropped."
_FOLDER_UNKNOWN = " The shell could not save its state, and may have lost track of its folder."

# Text that may change the folder without a line in the pipe. sh has no such pipe.
_UNSEEN_MOVE_IN_BASH = re.compile(rb"\b(builtin|command|unset\s+-f)\s+(cd|pushd|popd)\b")
_UNSEEN_MOVE_IN_SH = re.compile(rb"\b(cd|chdir)\b|(^|[;&|\n])\s*\.\s")
_OPTIONS = re.compile(rb'^declare -\S+ BASHOPTS="(.*)"$', re.MULTILINE)
# As `declare -f` prints them. The user may have functions of the same names, which don't mention ours.
_WRAPPER = re.compile(rb"^(?:cd|pushd|popd|__governor_\w+) \(\) \n\{ \n(?:.*\n)*?\}\n", re.MULTILINE)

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
_BASH_FOLDERS = """builtin printf -v __governor_folders '%q ' "${OLDPWD-}" "${PWD-}" "${DIRSTACK[@]:1}" &&
    builtin printf '%s\\n' "$__governor_folders" >&25"""
# An error inside a function would name the function's line. So a move that fails is tried again in a subshell, and its
# error is printed with the caller's line.
_BASH_MOVES = " ".join(
    f"""{name}() {{
        {{ builtin {name} "$@" && __governor_moved && return 0; builtin local -; builtin set +x; }} 2>/dev/null;
        __governor_failed {name} "$@";
    }};"""
    for name in ("cd", "pushd", "popd")
)
# Inside a function, `declare -p` shows its local variables. Unsetting one uncovers the next of that name, so a subshell
# prints them all again from the innermost to the global one, and the last of each name counts.
_BASH_GLOBALS = """
    [[ ${FUNCNAME[*]:1} == "" || ${FUNCNAME[*]:1} == exit ]] || (
        __governor_depth=("${FUNCNAME[@]}");
        builtin mapfile -t __governor_names < <(builtin compgen -v);
        for __governor_name in "${__governor_names[@]}"; do
            [[ $__governor_name == __governor_* || -R $__governor_name ]] && continue;
            builtin declare -g "$__governor_name";
            for __governor_level in "${__governor_depth[@]}"; do
                builtin declare -p "$__governor_name" && builtin unset -v "$__governor_name" || break;
            done;
        done
    );
"""
_BASH = _one_line(rf"""
    __governor_moved() {{
        [[ $BASH_SUBSHELL == 0 ]] && {_BASH_FOLDERS} && builtin read -r -u 24 __governor_folders;
        return 0;
    }};
    __governor_failed() {{
        builtin local why;
        why=$(builtin "$@" 2>&1 >/dev/null) || why=${{why#*: line *: }};
        builtin printf '%s: line %s: %s\n' "${{BASH_SOURCE[2]:-$0}}" "${{BASH_LINENO[1]}}" "$why" >&2;
        return 1;
    }};
    {_BASH_MOVES}
    __governor_save() {{
        __governor_status=$?;
        [[ $BASH_SUBSHELL == 0 ]] || return 0;
        __governor_options=$BASHOPTS;
        builtin set +euvx +o posix;
        {_BASH_FOLDERS};
        builtin trap '' XFSZ;
        builtin unset -v __governor_text;
        builtin unset -f __governor_save exit;
        {{
            builtin printf '\0'; builtin pwd -L;
            builtin printf '\0'; builtin umask;
            builtin printf '\0'; builtin printf '%q ' "${{DIRSTACK[@]}}";
            builtin printf '\0%s\0' "$__governor_options"; builtin declare -p; {_BASH_GLOBALS}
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
    builtin eval "$__governor_restore";
    builtin unset -v __governor_restore BASH_EXECUTION_STRING;
    builtin trap '{_BASH_SAVE}' EXIT;
    builtin trap '{{ case $- in *e*) __governor_save;; *) ((0));; esac; }} 2>/dev/null &&
        builtin exit "$__governor_status"' ERR;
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
            command printf '\0\0\0\0'; export -p;
            command printf '\0\0\0';
        } >&9;
    };
    <read>
    eval "$__governor_restore";
    unset __governor_restore __governor_line __governor_newline;
    trap '{ __governor_save; } 2>/dev/null' EXIT;
    eval "$__governor_text" 9>&-;
    { __governor_save; } 2>/dev/null;
    exit "$__governor_status"
""").replace("<read>", SH_READER)

# The arguments are the stack of `pushd`, of which the first is the current folder.
_PUSH_FOLDERS = b'while (($# > 1)); do builtin pushd -n -- "${!#}" >/dev/null; set -- "${@:1:$#-1}"; done; set --\n'


class State:
    """What one call leaves for the next."""

    def __init__(self, program: str | None, workdir: str) -> None:
        if program is None:
            raise SandboxNotAvailable(
                "A shell needs bash or sh, and the sandbox has neither. Pass lists of words to its `run`."
            )
        has_bash = is_bash(program)
        self.has_bash = has_bash
        self.argv = [program, "-c", _BASH, "bash"] if has_bash else [program, "-c", _SH, "sh"]
        self.numbers = (26, 27) if has_bash else (8, 9)
        self._at_start: dict[bytes, bytes] | None = None
        self._options_at_start: set[bytes] = set()
        self._saved = b""
        self._functions = b""
        self._is_astray = False  # A call may have changed the folder, and could not say so.
        # The lines that restore the state are, in order: `_enter`, `_variables`, `_stack` and `_rest`.
        self._enter = b"[ . -ef %s ] || %s" % (quoted(os.fsencode(workdir)), _enter(quoted(os.fsencode(workdir))))
        self._variables = b""
        self._stack = b""
        self._rest = b"shopt -s expand_aliases\n" if has_bash else b""

    def script(self, text: bytes) -> bytes:
        restore = b""
        if self._at_start is None:
            restore = b"%s -p >&%d\n" % (b"declare" if self.has_bash else b"export", self.numbers[1])
        restore += self._enter
        if self._is_astray:
            restore += _refusal(b"'The last call ended before the shell could note its folder'")
        restore += b"{ :\n%s%s%s} 2>/dev/null\n" % (self._variables, self._stack, self._rest)
        if self.has_bash:
            return b"%s\0%s\n" % (restore, text)
        return b"__governor_restore=%s __governor_text=%s\n" % (quoted_on_one_line(restore), quoted_on_one_line(text))

    def adopt(self, saved: bytes) -> bool:
        """Take over what a call saved. False if that is not whole."""
        if saved and saved == self._saved:
            return True
        *sections, rest = saved.split(b"\0", _SECTIONS)
        if len(sections) != _SECTIONS or rest:
            return False
        at_start, folder, umask, stack, options, variables, aliases, functions = sections
        if self._at_start is None:
            self._at_start = _declarations(at_start)
            self._options_at_start = set(b"".join(_OPTIONS.findall(at_start)[:1]).split(b":"))
        self._enter = _enter(quoted(folder.removesuffix(b"\n")))
        self._variables = b"".join(_changes(self._at_start, _declarations(variables)))
        if self.has_bash:
            self._stack = b"set -- %s; %s" % (stack, _PUSH_FOLDERS)
            self._functions = _WRAPPER.sub(lambda found: b"" if b"__governor_" in found[0] else found[0], functions)
            # The functions come late, since one of them may be named `declare`. Some can't be parsed without extglob.
            lines = [b"umask ", umask, aliases]
            if self._functions:
                lines += [b"shopt -s extglob; eval ", quoted(self._functions), b"; builtin shopt -u extglob\n"]
            self._rest = b"".join(lines + _option_changes(self._options_at_start, set(options.split(b":"))))
        self._saved = saved
        self._is_astray = False
        return True

    def adopt_folders(self, folders: bytes, text: bytes, is_final: bool) -> bool:
        """After a call whose state is dropped. `folders` is its last piped line. False if it may have moved on."""
        if folders:
            self._enter = b"set -- %s; shift; %s" % (folders, _enter(b'"$1"'))
            self._stack = b'set -- %s; OLDPWD=$1; [ "$1" ] || unset OLDPWD; shift; %s' % (folders, _PUSH_FOLDERS)
        unseen_move = _UNSEEN_MOVE_IN_BASH if self.has_bash else _UNSEEN_MOVE_IN_SH
        self._saved = b""
        self._is_astray = not is_final and bool(unseen_move.search(text + b"\n" + self._functions))
        return not self._is_astray


def _declarations(listing: bytes) -> dict[bytes, bytes]:
    return {name: line for line, name in _VARIABLE.findall(listing) if not _NOT_STATE.fullmatch(name)}


def _changes(at_start: dict[bytes, bytes], now: dict[bytes, bytes]) -> list[bytes]:
    """Lines that turn the variables of a new shell into these. OLDPWD always needs one, since `cd` has just set it."""
    stale = [name for name, line in at_start.items() if now.get(name) != line]
    fresh = [line for name, line in now.items() if at_start.get(name) != line or name == b"OLDPWD"]
    return [b"unset -v OLDPWD %s\n" % b" ".join(stale), *fresh]


def _option_changes(at_start: set[bytes], now: set[bytes]) -> list[bytes]:
    changes = ((b"-u", at_start - now - {b""}), (b"-s", now - at_start - {b""}))
    return [b"builtin shopt %s %s\n" % (flag, b" ".join(sorted(names))) for flag, names in changes if names]


def _enter(word: bytes) -> bytes:
    """`command` passes over the function `cd`, so that restoring the state is not taken for a move."""
    return b"command cd %s 2>/dev/null || %s" % (word, _refusal(word + b"' is gone, or cannot be entered'"))


def _refusal(why_word: bytes) -> bytes:
    """A line that puts a failure in the place of the user's text, which was meant for another folder."""
    complaint = b"""printf 'governor: %s, so this call was not run. The next one starts in %s.\\n'"""
    return b"""{ %s %s "$PWD" >&2; __governor_text='\\exit 126'; }\n""" % (complaint, why_word)


def calling(
    lease: Lease,
    state: State,
    user: str | None,
    text: str,
    stdin: bytes | str | None,
    timeout: float | str | None,
    on_output: OnOutput | None,
    limits: Limits,
    on_event: OnEvent | None,
) -> Steps[SandboxResult]:
    fsize_bytes = checked("fsize_bytes", limits.get("fsize_bytes", lease.opened.policy.fsize_bytes))
    (script,) = yield from lease.masker.words([_checked(text)])
    with closing(_Files(state, script, fsize_bytes)) as files:
        arguments = CommandArguments(state.argv, lease.opened, None, None, timeout, limits, user)
        check_callable("on_output", on_output, "a stream's name and some bytes")
        data = checked_input(stdin, "stdin")
        streams = Streams(DEVNULL if stdin is None else PIPE, PIPE, PIPE, files.by_number)
        session = MemberSession(lease, arguments, streams, shown_as=text or " ", is_waited_for=True)
        session.on_event = on_event
        session.changes_folder = True
        try:
            result = yield from session.run_to_end(data, on_output)
        except (SandboxPolicyError, SandboxNotAvailable):  # It never started.
            raise
        except BaseException:
            files.keep_folders(is_final=False)
            raise
        return files.finish(result)


class _Files:
    """The files of one call. `by_number` maps each number in the shell to a descriptor of ours."""

    def __init__(self, state: State, text: bytes, fsize_bytes: int | None) -> None:
        self._text = text
        self._state = state
        self._opened: list[int] = []
        try:
            source = file_with(state.script(self._text))
            self._opened.append(source)
            # RLIMIT_FSIZE holds for a file in memory too, and not for a pipe.
            self._uses_pipe = fsize_bytes is not None and fsize_bytes < _PIPE_BYTES
            if self._uses_pipe:
                self._saved, sink = self._wide_pipe()
            else:
                self._saved = self._memory_file()
                sink = self._saved
            self.by_number = dict(zip(state.numbers, (source, sink), strict=True))
            if state.has_bash:
                self.by_number[24], self.by_number[25] = self._pipe()
                os.write(self.by_number[25], b"\n")  # For the first move to take out.
        except BaseException:
            self.close()
            raise

    def finish(self, result: SandboxResult) -> SandboxResult:
        """Keep the state that the call saved. If it was killed or saved none, keep only its folder, and say so."""
        saved = self._read_saved()
        if not result.killed and self._state.adopt(saved):
            return result
        has_begun_to_save = b"\0" in saved
        if not self.keep_folders(is_final=has_begun_to_save and self._state.has_bash):
            note = _FOLDER_UNKNOWN
        elif has_begun_to_save and not result.killed:
            note = _NOT_SAVED
        else:
            note = _ONLY_FOLDER
        return dataclasses.replace(result, message=result.message + note)

    def keep_folders(self, is_final: bool) -> bool:
        lines = []
        if self._state.has_bash:
            with suppress(BlockingIOError):
                lines = os.read(self.by_number[24], _PIPE_BYTES).split(b"\n")[:-1]
        return self._state.adopt_folders(lines[-1] if lines else b"", self._text, is_final)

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
        self._opened.append(file_with(b""))
        return self._opened[-1]

    def _pipe(self) -> tuple[int, int]:
        """Nothing reads it until the call is over, so a state that doesn't fit must fail and not wait."""
        ends = os.pipe()
        self._opened += ends
        for end in ends:
            os.set_blocking(end, False)
        return ends

    def _wide_pipe(self) -> tuple[int, int]:
        ends = self._pipe()
        if sys.platform == "linux":
            import fcntl

            try:
                fcntl.fcntl(ends[0], F_SETPIPE_SZ, _PIPE_BYTES)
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
