"""Callers whose Python is not the usual one: green threads, another event loop, a frozen program, an odd build."""

import sys
import textwrap

import pytest
from support.callers import call, script, words

PATCHES = {
    "gevent": "from gevent import monkey; monkey.patch_all()",
    "eventlet": "import eventlet; eventlet.monkey_patch()",
}
# Each wait ends only if a second green thread gets to run meanwhile.
GREEN = """
    import pathlib, threading, time
    from governor import SANDBOX_DEFAULT, SANDBOX_WORKSPACE, Pool, Sandbox
    folder = pathlib.Path(sys.argv[1])
    policy = SANDBOX_DEFAULT.replace(wall_seconds=30)

    def after_a_green_thread(name, then):
        def answer():
            while not (folder / name).exists():
                time.sleep(0.01)
            (folder / name).unlink()
        threading.Thread(target=answer).start()
        return ["sh", "-c", f"sleep 0.1; : >{folder / name}; while [ -e {folder / name} ]; do sleep 0.01; done; {then}"]

    print(run_sandboxed(after_a_green_thread("run", "echo run"), policy).stdout.decode())
    with SandboxedProcess(after_a_green_thread("line", "echo line; cat"), policy, stdin=PIPE) as agent:
        print(agent.stdout.readline().decode(), agent.usage().cpu_s >= 0, agent.communicate(b"echo").stdout.decode())
    with SandboxedProcess(after_a_green_thread("write", "wc -c"), policy, stdin=PIPE) as agent:
        agent.stdin.write(b"x" * 300_000)
        print(agent.communicate().stdout.decode())
    with SandboxedProcess(after_a_green_thread("wait", "exit 3"), policy) as agent:
        print(agent.wait().exit_code)
    with Sandbox(SANDBOX_WORKSPACE.with_binds(rw=[folder])) as box:
        print(box.run(after_a_green_thread("box", "sleep 60 & echo box"), timeout=30).stdout.decode())

    results, pool = [], Pool("green", max_running=2)
    crowd = [threading.Thread(target=lambda: results.append(run_sandboxed(["true"], pool=pool).ok)) for _ in range(6)]
    [thread.start() for thread in crowd], [thread.join() for thread in crowd]
    print(sum(results))
"""


@pytest.mark.parametrize("library", PATCHES)
def test_no_call_stops_the_other_green_threads(library, tmp_path):
    python, option, code = script(textwrap.dedent(GREEN))
    printed = words([python, option, f"{PATCHES[library]}\n{code}", tmp_path], "portable")
    assert printed == ["run", "line", "True", "echo", "300000", "3", "box", "6"]


def test_under_trio_the_error_names_a_fix_that_works():
    caller = script("""
        import trio
        from governor import SANDBOX_DEFAULT, AsyncSandbox, AsyncSandboxedProcess, run_sandboxed_async

        async def main():
            for begin in (
                lambda: run_sandboxed_async(["true"]),
                lambda: AsyncSandboxedProcess(["true"], SANDBOX_DEFAULT).__aenter__(),
                lambda: AsyncSandbox().open(),
            ):
                try:
                    await begin()
                except SandboxNotAvailable as error:
                    print("trio.to_thread.run_sync" in str(error))
            print((await trio.to_thread.run_sync(run_sandboxed, ["true"])).ok)

        trio.run(main)
    """)
    assert words(caller, "portable") == ["True"] * 4


@pytest.mark.parametrize("use", ["run_sandboxed(['true'])", "SandboxPolicy().with_python(sys.executable)"])
def test_a_frozen_caller_raises_and_never_starts_itself(tmp_path, use):
    program = tmp_path / "program"
    program.write_text(f"#!/bin/sh\n: >{tmp_path}/started\n")
    program.chmod(0o755)
    done = call(script(f"sys.frozen, sys.executable = True, {str(program)!r}; {use}"), "portable")
    assert "frozen" in done.stderr.splitlines()[-1] and not (tmp_path / "started").exists()


def script_lacking(names, folder, code):
    """A caller in whose Python, and in whose helpers', `os` lacks these functions."""
    removal = f"import os; [vars(os).pop(name, None) for name in {names!r}]"
    return script_after(removal, folder, code)


def script_after(change, folder, code):
    """A caller whose Python, and whose helpers', first run the line `change`."""
    # The helpers start with -S, so no sitecustomize would reach them.
    python = folder / "python"
    python.write_text(
        f"#!{sys.executable}\nimport os, sys\nat = sys.argv.index('-c') + 1\n"
        f"sys.argv[at] = {change!r} + '; ' + sys.argv[at]\nos.execv(sys.executable, [sys.executable, *sys.argv[1:]])\n"
    )
    python.chmod(0o755)
    return script(f"{change}\nsys.executable = {str(python)!r}\n{textwrap.dedent(code)}")


def bug_in(function, broken):
    """A line that makes `broken`, of the `os` module, raise wherever that function of Governor's calls it."""
    return (
        f"import os, sys; real = os.{broken}; "
        f"os.{broken} = lambda *a, **k: 1 / 0 if sys._getframe(1).f_code.co_name == {function!r} else real(*a, **k)"
    )


def test_a_python_built_for_an_old_libc_runs_everything(tmp_path):
    """As conda's and uv's are. `make hosts` tries conda's own."""
    code = """
        from governor import SANDBOX_STRICT, Sandbox
        print(run_sandboxed(["sh", "-c", "sleep 60 & exit 3"], SANDBOX_STRICT).exit_code)
        with Sandbox() as box:
            print(box.shell().run("exit 4").exit_code)
    """
    lacking = ("memfd_create", "pidfd_open", "P_PIDFD", "setns", "splice")
    assert words(script_lacking(lacking, tmp_path, code), "portable") == ["3", "4"]


def test_a_failure_of_governors_own_at_the_start_raises_with_its_cause(tmp_path):
    code = """
        from governor import SANDBOX_STRICT, Sandbox
        policy = SANDBOX_STRICT.replace(use_bubblewrap=False, use_landlock=True)
        for begin in (lambda: run_sandboxed(["true"], policy), lambda: Sandbox(policy)):
            try:
                begin()
            except SandboxNotAvailable as error:
                print("ZeroDivisionError" in str(error) and "read_host" in str(error))
    """
    assert words(script_after(bug_in("read_host", "uname"), tmp_path, code), "portable") == ["True", "True"]


@pytest.mark.parametrize(
    ("broken", "use", "function"),
    [
        ("mknod", "Sandbox(policy.with_binds(cow=[work], ro=[work + '/file']))", "_copy_folder"),  # In a short fork.
        ("setsid", "run_sandboxed(['true'], policy.replace(new_session=False))", "_fork_init"),
        ("makedirs", "Sandbox(policy).write('new/file', b'')", "_make_parents"),  # In the spawner.
    ],
)
def test_a_bug_in_a_fork_raises_with_its_traceback(tmp_path, broken, use, function):
    (tmp_path / "work").mkdir()
    (tmp_path / "work/file").touch()
    code = f"""
        from governor import SANDBOX_WORKSPACE as policy, Sandbox
        os.environ["GOVERNOR_STORE_DIR"] = {str(tmp_path / "store")!r}
        work = {str(tmp_path / "work")!r}
        try:
            {use}
        except SandboxNotAvailable as error:
            print(error)
    """
    message = call(script_after(bug_in(function, broken), tmp_path, code), "portable").stdout
    assert "Governor itself failed" in message and f"in {function}\n" in message and "ZeroDivisionError" in message
