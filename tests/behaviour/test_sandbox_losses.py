"""A sandbox loses no file, folder or output, under each kind of isolation."""

import asyncio
import contextlib
import errno
import os
import shlex
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.programs import FIXTURES, MIB, misbehave
from support.waiting import until

from governor import SANDBOX_WORKSPACE, AsyncSandbox, Outcome, Sandbox, SandboxGone, SandboxPolicy

pytestmark = pytest.mark.native

BUBBLEWRAP = SANDBOX_WORKSPACE.with_binds(ro=[FIXTURES])
POLICIES = {
    "bubblewrap": BUBBLEWRAP,
    "landlock": BUBBLEWRAP.replace(use_bubblewrap=False, use_landlock=True),
    "none": SandboxPolicy(),
}


@pytest.fixture(params=POLICIES)
def box(request, tmp_path):
    home = {"HOME": str(tmp_path)} if request.param == "none" else {}
    with Sandbox(POLICIES[request.param].replace(memory_bytes="128M"), extra_env=home, backend="portable") as box:
        assert box.isolation == request.param
        yield box


def said(place, text, **options):
    result = place.run(text, **options)
    assert result.ok and not result.stderr, result
    return result.stdout.decode().removesuffix("\n")


def exists(box, path):
    return box.run(["test", "-e", path]).ok


@pytest.mark.parametrize(
    "ending",
    ["kill -9 $$", "kill $$", "exec true", pytest.param(shlex.join(misbehave("hog 300 sleep 60")), id="hog")],
)
def test_a_shell_stays_in_the_folder_that_a_killed_call_had_reached(box, ending):
    shell = box.shell()
    said(shell, "mkdir -p build/deep; word=kept")
    result = shell.run(f"word=changed; go() {{ cd build; }}; go; pushd deep; (cd /); {ending}")
    assert "other changes" in result.message
    assert said(shell, "echo $word $PWD $OLDPWD").split() == [
        "kept",
        *(box.workdir + x for x in ("/build/deep", "/build")),
    ]
    assert said(shell, "popd >/dev/null; pwd") == f"{box.workdir}/build"


@pytest.mark.parametrize("cd", ["cd", "builtin cd"])
def test_a_cd_outlasts_a_timeout(box, cd):
    shell = box.shell()
    box.write("build/made", "")
    assert shell.run(f"{cd} build && sleep 60", timeout=0.5).outcome is Outcome.WALL_TIME
    assert said(shell, "ls") == "made"


def test_a_cd_outlasts_a_cancellation():
    async def main():
        async with AsyncSandbox(BUBBLEWRAP) as box:
            shell, began = box.shell(), asyncio.Event()
            call = asyncio.create_task(shell.run("cd /usr; echo in; sleep 60", on_output=lambda *_: began.set()))
            await began.wait()
            call.cancel()
            await asyncio.wait([call])
            return await shell.run("pwd")

    assert asyncio.run(main()).stdout == b"/usr\n"


def test_after_a_move_that_the_shell_could_not_follow_the_next_call_is_not_run(box):
    shell = box.shell()
    said(shell, 'mkdir build; touch precious; cd() { builtin cd "$@"; }')
    shell.run("cd build; kill -9 $$")
    refused = shell.run("rm precious")
    assert refused.exit_code == 126 and f"starts in {box.workdir}." in refused.stderr.decode()
    assert said(shell, "ls precious") == "precious"


def test_cd_looks_and_fails_as_it_does_in_bash(box):
    for text in [
        "true\ncd missing; echo $?; popd; cd /usr 2>&-; echo $_ $PWD",
        "set -e; cd missing; echo on",
        "set -u; for i in {1..3000}; do cd /usr/bin; cd /usr/lib; done; ulimit -f 0; cd /; pwd",
        "trap 'cd /usr; pwd' EXIT; exit 3",
    ]:
        ours, theirs = box.shell().run(text), box.run(["bash", "-c", text])
        assert (ours.exit_code, ours.stdout, ours.stderr) == (theirs.exit_code, theirs.stdout, theirs.stderr)
    assert box.shell().run("set -x; cd /usr").stderr.lstrip(b"+") == b" cd /usr\n"


def test_a_call_is_not_run_when_the_shells_folder_is_gone(box):
    shell = box.shell()
    said(shell, "touch precious; mkdir doomed; cd doomed; rmdir ../doomed; word=kept")
    refused = shell.run("rm precious")
    assert refused.exit_code == 126 and f"starts in {box.workdir}." in refused.stderr.decode()
    assert said(shell, "echo $word; ls") == "kept\nprecious"


@pytest.mark.parametrize("kind", ["run", "shell"])
@pytest.mark.parametrize("damage", ["chmod 644 .", 'rmdir "$PWD"'])
def test_a_workdir_that_cannot_be_entered_can_be_repaired(box, kind, damage):
    place, workdir = box.shell() if kind == "shell" else box, box.workdir
    if box.isolation == "none" and os.getuid() == 0:  # Root enters any folder, whatever its mode.
        damage = 'rmdir "$PWD"'
    elif box.isolation != "none":  # The fresh folder itself can't be removed from inside.
        damage = "chmod 644 ."
    said(place, damage)
    refused = place.run(f"touch {workdir}/ran ~/ran")
    assert refused.exit_code == 126 and b"not run" in refused.stderr
    refuge = said(place, "ls -A; touch made; pwd")
    assert refuge != workdir and f" in {refuge}" in refused.stderr.decode()
    assert box.read(f"{refuge}/made") == b"" and said(place, "ls ~/ran 2>/dev/null; :") == ""
    with pytest.raises(OSError, match="workdir can't be entered"):
        box.read("made")
    if place is not box:  # The sandbox's own commands have yet to be warned.
        assert box.run("true").exit_code == 126
    assert workdir in box.run("true").message
    said(place, f"mkdir -p {workdir}; chmod 755 {workdir}")
    assert said(box, "pwd") == workdir


def test_exec_survives_the_loss_of_the_workdir():
    with Sandbox(SandboxPolicy()) as box:
        said(box, 'rmdir "$PWD"')
        argv = [sys.executable, "-m", "governor", "exec", box.id, "--", "echo", "ran"]
        first, second = (subprocess.run(argv, capture_output=True, stdin=subprocess.DEVNULL) for _ in range(2))
    assert (first.returncode, first.stdout, second.returncode, second.stdout) == (126, b"", 0, b"ran\n")


def test_shopt_options_last(box):
    shell = box.shell()
    said(shell, "mkdir -p a/b; touch a/b/c; shopt -s globstar extglob; shopt -u sourcepath; f() { echo **/c; }")
    for _ in range(2):
        assert said(shell, "f; echo @(a|z); shopt -q sourcepath || echo off") == "a/b/c\na\noff"
    said(shell, "shopt -u globstar")
    assert said(shell, "f") == "**/c"


@pytest.mark.parametrize("ending", ["exit 1", "set -e; false"])
def test_local_variables_do_not_outlast_a_call_that_ends_in_their_function(box, ending):
    shell = box.shell()
    shell.run(f"word=outer; f() {{ local word=inner PATH=/none own=1; made=2; {ending}; }}; f")
    assert said(shell, "env echo $word ${own-unset} $made") == "outer unset 2"


@pytest.mark.parametrize("server", ["", "sleep 200 &"])
def test_output_that_goes_through_a_filter_is_kept(box, server):
    for place in (box, box.shell()):
        for _ in range(8):
            assert said(place, f"exec > >(tee log) 2>&1; echo why; {server}") == "why"
    assert said(box, f"exec > >(sleep 0.05; cat); echo late; {server}") == "late"
    assert said(box, f"exec > >(cat | tee log); seq 100000; {server}").endswith("\n100000")


def test_a_fork_can_use_a_shell_that_another_thread_is_in(box):
    shell = box.shell()
    with ThreadPoolExecutor() as threads:
        busy = threads.submit(shell.run, "touch began; until [ -e done ]; do sleep 0.02; done", timeout=20)
        until(lambda: exists(box, "began"))
        if not (pid := os.fork()):
            try:
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(10)
                os._exit(shell.run("touch done").exit_code)
            finally:
                os._exit(1)
        assert os.waitpid(pid, 0)[1] == 0 and busy.result().ok


def test_a_string_may_be_larger_than_all_arguments_together(box):
    text = f"read given; echo $given $#; wc -c <<'END'\n{('x' * 63 + chr(10)) * (3 * MIB // 64)}END"
    for place in (box, box.shell()):
        assert said(place, text, stdin="in\n") == f"in 0\n{3 * MIB}"
    with box.start(text) as process:
        assert process.communicate().stdout == b"0\n%d\n" % (3 * MIB)


def test_a_tilde_is_the_sandboxs_home(box):
    box.write("~/notes/x", "mine")
    assert said(box, "cat ~/notes/x; ls") == said(box, "cat x", cwd="~/notes") == "mine"
    assert box.read("~//notes/x") == b"mine" and said(box, "pwd", cwd="~") == said(box, "cd; pwd -P")
    box.write("./~", "literal")
    assert said(box, "ls") == "~"


@pytest.mark.parametrize("old", ["echo old >/tmp/file", "echo old >/tmp/file; truncate -s 3M /tmp/file"])
def test_a_write_that_does_not_fit_leaves_the_old_content(old):
    with Sandbox(BUBBLEWRAP.replace(tmp_bytes="1M")) as box:
        said(box, old)
        before = box.read("/tmp/file")
        with pytest.raises(OSError) as raised:
            box.write("/tmp/file", b"x" * (2 * MIB))
        assert raised.value.errno == errno.ENOSPC and box.read("/tmp/file") == before
        box.write("/tmp/file", "new")
        assert box.read("/tmp/file") == b"new"


def test_a_write_keeps_the_file_itself(box):
    identity = said(box, "echo long text >file; chmod 750 file; ln file hard; ln -s file soft; stat -c %i,%a,%u file")
    for text in ("short", "longer than it ever was"):
        box.write("soft", text)
        assert said(box, "cat hard; stat -c %i,%a,%u file") == text + identity
    said(box, "chmod 200 file")
    box.write("file", "blind")
    assert said(box, "chmod 600 file; cat file") == "blind"


def test_a_file_that_is_bound_alone_can_be_written(tmp_path):
    (file := tmp_path / "file").write_text("long text")
    with Sandbox(BUBBLEWRAP.with_binds(rw=[file])) as box:
        box.write(file, "new")
    assert file.read_text() == "new"


def test_the_idle_clock_stands_still_during_a_pause():
    def has_ended():
        with contextlib.suppress(SandboxGone):
            return not box.usage()
        return True

    with Sandbox(SandboxPolicy(), idle_seconds=1) as box:
        box.pause()
        time.sleep(1.3)
        box.resume()
        assert not has_ended()
        until(has_ended)
