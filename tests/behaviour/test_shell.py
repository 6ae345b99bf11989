"""A shell whose state lasts from call to call, blocking and with asyncio."""

import asyncio
import contextlib
import os
import shlex
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support.command import written_records
from support.programs import FIXTURES, MIB, misbehave, survivors
from support.waiting import until

from governor import (
    SANDBOX_WORKSPACE,
    AsyncSandbox,
    Outcome,
    Sandbox,
    SandboxGone,
    SandboxNotAvailable,
    SandboxPolicy,
    SandboxPolicyError,
)

ISOLATED = SANDBOX_WORKSPACE.with_binds(ro=[FIXTURES]).replace(wall_seconds=90)
PLAIN = SandboxPolicy(wall_seconds=90)
NO_SHELL = [path for path in ("/usr/lib", "/lib", "/lib64", "/usr/bin/env", "/bin/cat") if os.path.exists(path)]
HANG = shlex.join(misbehave("sleep 200"))


@pytest.fixture
def open_box():
    with contextlib.ExitStack() as boxes:
        yield lambda policy=ISOLATED, **options: boxes.enter_context(Sandbox(policy, **options))


@pytest.fixture(params=[ISOLATED, PLAIN], ids=["bwrap", "plain"])
def shell(request, open_box):
    return open_box(request.param, extra_env={"GIVEN": "two\nlines"}).shell()


@pytest.fixture
def sh(open_box):
    """A shell in a sandbox with no bash."""
    policy = ISOLATED.replace(bind_ro=["/bin/sh", *NO_SHELL])
    return open_box(policy, extra_env={"GIVEN": "two\nlines"}).shell()


def said(shell, text, **options):
    result = shell.run(text, **options)
    assert result.ok and not result.stderr, result
    return result.stdout.decode().removesuffix("\n")


def test_the_folder_variables_functions_aliases_and_umask_last(shell):
    said(shell, "cd /usr; pushd bin; umask 027; plain=1; export shown=2; list=(a 'b c'); declare -A map=([k]=v)")
    said(shell, "greet() { echo hello $1; }; alias hi='greet you'; declare -n link=plain; readonly fixed=3")
    assert said(shell, 'echo $PWD $(umask) $plain "${list[1]}" ${map[k]} $link $fixed') == "/usr/bin 0027 1 b c v 1 3"
    assert said(shell, "hi; sh -c 'echo ${plain-private} $shown'") == "hello you\nprivate 2"
    assert said(shell, "cd -; popd") == "/usr\n/usr"
    assert not shell.run("fixed=4").ok


def test_what_is_removed_stays_removed(shell):
    assert said(shell, 'f() { :; }; alias a=b; own=1; echo "$GIVEN"') == "two\nlines"
    said(shell, "unset -f f; unalias a; unset own GIVEN; export -n HOME")
    assert (
        said(shell, "type -t f a; echo ${own-no} ${GIVEN-no} ${HOME:+kept}; env | grep -c ^HOME=; :") == "no no kept\n0"
    )


def test_two_shells_and_the_sandbox_share_no_state(open_box):
    box = open_box()
    said(box.shell(), "cd /usr; export word=mine")
    assert said(box.shell(), "echo $PWD $word") == said(box, "echo $PWD $word") == box.workdir


@pytest.mark.native
def test_a_venv_is_activated_and_deactivated(open_box):
    shell = open_box(ISOLATED.with_python()).shell()
    path = said(shell, f"{sys.executable} -m venv --without-pip venv; echo $PATH")
    said(shell, "source venv/bin/activate")
    assert said(shell, "python -c 'import sys; print(sys.prefix)'").endswith("/venv")
    said(shell, "deactivate")
    assert said(shell, "echo $PATH$VIRTUAL_ENV; type -t deactivate; :") == path


@pytest.mark.parametrize(
    ("ending", "exit_code", "stdout"),
    [
        ("exit 7", 7, b""),
        ("false; exit", 1, b""),
        ("quit() { exit 7; }; quit", 7, b""),
        ("(cd /; exit 7)", 7, b""),
        ("set -e; false; echo on", 1, b""),
        ("set -u; : $missing", 127, b""),
        ("\nif then", 2, b""),
        ("\necho 'never closed", 2, b""),
        ("cat <<END\nnever closed", 0, b"never closed\n"),
        ("exec >/dev/null 2>&1 3>&1 9>&1", 0, b""),
        ("trap 'echo bye $?' EXIT", 0, b"bye 0\n"),
        ("trap 'echo bye $?' EXIT; exit 7", 7, b"bye 7\n"),
        ("set -e; trap 'echo bye $?' EXIT; false", 1, b"bye 1\n"),
        ("set -o posix -a -C -f; IFS=_; PATH=; exit 7", 7, b""),
        ("cd() { :; }; declare() { :; }; printf() { :; }; alias builtin=: eval=:", 0, b""),
    ],
)
def test_the_state_lasts_however_a_call_ends(open_box, ending, exit_code, stdout):
    shell = open_box().shell()
    result = shell.run(f"cd /usr; word=kept; {ending}".replace("; \n", "\n"))
    assert (result.outcome, result.exit_code, result.stdout) == (Outcome.EXITED, exit_code, stdout)
    for _ in range(2):
        assert said(shell, 'echo "$PWD $word"') == "/usr kept"


def test_the_options_of_set_and_traps_last_for_one_call(shell):
    traced = shell.run("set -eux -o pipefail; trap 'echo bye' EXIT; set -f")
    assert b"governor" not in traced.stderr
    assert said(shell, "false; false | true; echo $? $missing /us[r]") == "0 /usr"


def test_a_call_that_is_killed_or_execs_changes_only_the_folder(backend, open_box):
    shell = open_box(ISOLATED.replace(memory_bytes=64 * MIB), backend=backend).shell()
    said(shell, "cd /usr; word=kept")
    change = "cd /; word=changed;"
    assert shell.run(f"{change} {HANG}", timeout=0.5).outcome is Outcome.WALL_TIME
    assert shell.run(f"{change} {shlex.join(misbehave('hog 200 sleep 60'))}").outcome is Outcome.MEMORY
    assert shell.run(f"{change} kill -TERM $$").outcome is Outcome.SIGNALED
    assert said(shell, f"{change} exec echo replaced") == "replaced"
    assert said(shell, f"echo $PWD $word; {change}") == "/ kept"
    assert said(shell, "echo $PWD $word") == "/ changed"


def test_a_heredoc_stdin_and_the_text_are_kept_apart(shell):
    text = "cat <<'END'\n$HOME `x` \\ ' \"\nEND\nread line; echo $line; cat"
    assert said(shell, text, stdin="one\ntwo") == "$HOME `x` \\ ' \"\none\ntwo"
    assert said(shell, "cat\necho after") == "after"
    assert shell.run("true\nno-such-program").stderr == b"bash: line 2: no-such-program: command not found\n"


def test_a_background_process_goes_on_and_does_not_hold_up_the_call(shell):
    said(shell, f"({HANG}; :) & pid=$!")
    until(survivors)
    assert said(shell, "kill -0 $pid && echo alive; jobs; wait") == "alive"


def test_the_text_is_not_on_the_command_line_where_pkill_would_match_it(shell):
    assert said(shell, "grep -c needle /proc/$$/cmdline; :") == "0"


@pytest.mark.parametrize("locale", ["C", "C.UTF-8"])
def test_every_byte_survives_in_a_variable_a_function_and_a_folder(open_box, locale):
    shell = open_box(extra_env={"LC_ALL": locale}).shell()
    value = bytes(range(1, 256)) + "é\ndeclare -x PATH=\"\n'\\".encode()
    quoted = shlex.quote(os.fsdecode(value))
    folder = shlex.quote("-a 'b\"\n$c\n")
    said(shell, f"mkdir ./{folder}; cd ./{folder}; word={quoted}; list=({quoted}); f() {{ printf %s {quoted}; }}")
    said(shell, "true")
    assert shell.run('printf %s "$word" "$list"; f').stdout == value * 3
    assert said(shell, f"[[ $PWD == */{folder} ]] && echo there") == "there"


def test_text_and_state_may_be_larger_than_an_argument(shell):
    said(shell, f"large={'a' * (2 * MIB)}")
    assert said(shell, "echo ${#large}") == str(2 * MIB)


def test_a_function_that_needs_extglob_is_restored(shell):
    said(shell, "shopt -s extglob\nf() { case $1 in @(a|b)) ;; esac; echo ran; }")
    assert said(shell, "f") == "ran"


def test_a_small_file_size_limit_does_not_touch_the_state(open_box):
    for shell, limits in [
        (open_box(ISOLATED.replace(fsize_bytes=16)).shell(), {}),
        (open_box().shell(), {"fsize_bytes": 16}),
    ]:
        said(shell, "word=kept", **limits)
        assert shell.run("head -c 99 /dev/zero > large", **limits).outcome is Outcome.FILE_SIZE
        assert said(shell, "echo $word", **limits) == "kept"


@pytest.mark.parametrize("fsize_bytes", [16, MIB])
def test_a_state_that_cannot_be_saved_is_reported_and_the_old_one_stays(open_box, fsize_bytes):
    shell = open_box(ISOLATED.replace(fsize_bytes=fsize_bytes)).shell()
    said(shell, "word=kept")
    result = shell.run(f"printf -v word %{2 * MIB}s")
    assert result.ok and "could not save its state" in result.for_model()
    assert said(shell, "echo $word") == "kept"


def test_each_call_is_one_run_that_shows_the_callers_text(open_box, name):
    chunks = []
    result = open_box(agent=name).shell().run("echo shown", on_output=lambda *chunk: chunks.append(chunk))
    assert chunks == [("stdout", b"shown\n")]
    [record] = [record for record in written_records() if record["agent"] == name]
    assert record["run_id"] == result.run_id
    assert "echo shown" in record["command"] and "governor" not in record["command"]


def test_calls_from_threads_take_turns_and_leave_no_descriptor(shell):
    said(shell, "count=0")
    before = len(os.listdir("/proc/self/fd"))
    with ThreadPoolExecutor(4) as threads:
        counts = list(threads.map(lambda _: int(said(shell, "echo $((++count))")), range(20)))
    assert sorted(counts) == list(range(1, 21))
    assert len(os.listdir("/proc/self/fd")) <= before


def test_bad_input_is_refused_and_a_closed_sandbox_says_so(open_box):
    box = open_box()
    shell = box.shell()
    for text, cause in [(["ls"], "shlex.join"), ("a\0", "NUL"), ("\ud800", "not valid")]:
        with pytest.raises(SandboxPolicyError, match=cause):
            shell.run(text)
    for bad in ({"cwd": "/"}, {"memory": "1G"}, {"fsize_bytes": "much"}):
        with pytest.raises(SandboxPolicyError):
            shell.run("true", **bad)
    assert said(shell, "") == ""
    box.close()
    with pytest.raises(SandboxGone):
        shell.run("true")


def test_without_bash_the_folder_and_exported_variables_last(sh):
    said(sh, "cd /usr; private=1; export shown='a\nexport b=\"'\\'; unset GIVEN")
    assert said(sh, 'echo "$PWD ${private-no} $shown ${GIVEN-no}"; read line; echo $line', stdin="in\n") == (
        "/usr no a\nexport b=\"' no\nin"
    )
    assert sh.run("exec 8>/dev/null 9>&8; cd bin; exit 7").exit_code == 7
    assert sh.run("if then").exit_code == 2
    assert said(sh, "pwd") == "/usr/bin"


def test_without_bash_a_call_is_not_run_after_a_killed_one_that_may_have_moved(sh):
    sh.run("kill -9 $$")
    assert said(sh, "echo ran") == "ran"
    sh.run("cd /usr; kill -9 $$")
    assert (sh.run("echo ran").exit_code, said(sh, "echo ran")) == (126, "ran")


def test_without_bash_a_long_text_runs(open_box):
    box = open_box(ISOLATED.replace(bind_ro=["/bin/sh", *NO_SHELL]))
    text = ": 'it'\\''s * long'\n" * 10_000 + "echo 'one\n*  two'"
    assert said(box, text) == said(box.shell(), text) == "one\n*  two"


def test_a_call_that_ran_is_lost_and_not_refused_when_its_keeper_dies_with_news_unread(open_box):
    """SandboxGone would say that it never started, and a caller would run it again."""
    shell = open_box(ISOLATED.replace(output_bytes=16)).shell()
    keepers = []

    def stop_then_kill(_, data):
        if not keepers:
            above = psutil.Process(until(survivors)[0]).parents()
            keepers.append([each for each in above if each.name() == "governor-keeper"][-1])
            keepers.append(keepers[0].parent())  # The template, which would resume it.
            keepers[1].suspend()
            keepers[0].suspend()
            psutil.Process(survivors()[0]).kill()
        elif b"last" in data and keepers[0].is_running():
            keepers[0].kill()
            keepers[1].resume()

    # The cut in its output is reported to a keeper that is stopped.
    result = shell.run(f"echo first; {HANG}; head -c 200000 /dev/zero; echo last", on_output=stop_then_kill)
    assert result.outcome is Outcome.LOST


def test_a_sandbox_with_no_shell_says_so(open_box):
    with pytest.raises(SandboxNotAvailable, match="bash or sh"):
        open_box(ISOLATED.replace(bind_ro=NO_SHELL)).shell()


def test_with_asyncio_calls_take_turns_and_a_cancelled_one_changes_nothing():
    async def main():
        async with AsyncSandbox(ISOLATED) as box:
            shell = box.shell()
            await asyncio.gather(*(shell.run("((++count))") for _ in range(10)))
            hung = asyncio.create_task(shell.run(f"count=0; {HANG}"))
            await asyncio.to_thread(until, survivors)
            hung.cancel()
            await asyncio.wait([hung])
            assert not survivors()
            return await shell.run("echo $count")

    assert asyncio.run(main()).stdout == b"10\n"
