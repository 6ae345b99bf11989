"""What runs, handles and sandboxes promise. Every test runs on the blocking API, and again on the asyncio one."""

import contextlib
import errno
import os
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from subprocess import DEVNULL, PIPE, STDOUT

import psutil
import pytest
from support import callers, flavours
from support.command import json_of, waiters_for
from support.programs import FIXTURES, MIB, misbehave, sh, survivors
from support.waiting import until

from governor import (
    SANDBOX_WORKSPACE,
    AsyncSandbox,
    BudgetWarning,
    LimitHit,
    Outcome,
    Pool,
    Sandbox,
    SandboxGone,
    SandboxNotAvailable,
    SandboxPolicy,
    SandboxPolicyError,
)

PLAIN = SandboxPolicy(wall_seconds=90)
ISOLATED = SANDBOX_WORKSPACE.with_binds(ro=[FIXTURES]).replace(wall_seconds=90)
HANG = misbehave("say up sleep 200")
# The caller's side is the same on every backend, so only the tests that take `backend` run on each.
PORTABLE = {"backend": "portable"}


@pytest.fixture(params=[flavours.Blocking, flavours.OnLoop], ids=["sync", "async"])
def api(request):
    with contextlib.closing(request.param()) as api:
        yield api


@pytest.fixture
def box(api):
    with api.sandbox(ISOLATED, **PORTABLE) as box:
        yield box


class Alone:
    """One-off runs, called as a sandbox's commands are."""

    def __init__(self, api, policy, **options):
        self._api, self._policy, self._options = api, policy, options

    def run(self, argv, **options):
        return self._api.run(argv, self._policy, **self._options | options)

    def start(self, argv, **options):
        return self._api.process(argv, self._policy, **self._options | options)


@pytest.fixture(params=["alone", "in a sandbox"])
def place_for(request, api):
    """Gives something with `run` and `start`, for a policy and the options that a sandbox and a handle share."""
    with contextlib.ExitStack() as boxes:

        def place_for(policy=PLAIN, **options):
            if request.param == "alone":
                return Alone(api, policy, **PORTABLE | options)
            return boxes.enter_context(api.sandbox(policy, **PORTABLE | options))

        yield place_for


@pytest.fixture
def place(place_for):
    return place_for()


def record_of(result):
    [record] = [record for record in json_of("history") if record["run_id"] == result.run_id]
    return record


class TestRuns:
    def test_text_goes_in_and_both_streams_and_the_code_come_out(self, place):
        result = place.run(sh("cat; echo err >&2; exit 3"), stdin="naïve ☃")
        assert (result.stdout.decode(), result.stderr, result.returncode) == ("naïve ☃", b"err\n", 3)
        assert result.outcome is Outcome.EXITED and record_of(result)["exit_code"] == 3
        assert place.run(["cat"]).stdout == b""

    def test_more_than_a_pipe_holds_goes_both_ways(self, place):
        data = os.urandom(3 * MIB)
        assert place.run(["cat"], stdin=data).stdout == data
        assert place.run(["true"], stdin=data).ok

    def test_streams_can_be_merged_dropped_or_sent_to_a_file(self, place, tmp_path):
        both = sh("echo out; echo err >&2")
        assert place.run(both, stderr=STDOUT).stdout == b"out\nerr\n"
        with open(tmp_path / "log", "w") as log:
            result = place.run(both, stdout=log, stderr=DEVNULL)
        assert (result.stdout, result.stderr, (tmp_path / "log").read_text()) == (b"", b"", "out\n")

    def test_cwd_and_extra_env_are_for_one_call(self, place):
        where = sh('echo "$PWD:$GIVEN"')
        assert place.run(where, cwd="/usr", extra_env={"GIVEN": "x"}).stdout == b"/usr:x\n"
        assert not place.run(where).stdout.startswith(b"/usr:") and place.run(where).stdout.endswith(b":\n")

    def test_a_timeout_gives_a_result(self, place):
        result = place.run(misbehave("sleep 200"), timeout="0.2s")
        assert result.timed_out and "timed out" in result.for_model() and not survivors()
        assert place.run(misbehave("sleep 0.3")).ok

    def test_on_output_hears_each_stream_before_the_end(self, place, tmp_path):
        heard = {"stdout": b"", "stderr": b""}

        def hear(stream, data):
            heard[stream] += data
            (tmp_path / "heard").touch()

        line = "echo first; until [ -e heard ]; do sleep 0.02; done; echo err >&2; echo last"
        result = place.run(sh(line), cwd=tmp_path, on_output=hear)
        assert heard == {"stdout": result.stdout, "stderr": result.stderr} and result.stdout == b"first\nlast\n"

    def test_on_output_also_hears_what_the_result_does_not_keep(self, place_for):
        sizes = []
        place = place_for(PLAIN.replace(output_bytes="1K"))
        result = place.run(misbehave("flood 2"), on_output=lambda stream, data: sizes.append(len(data)))
        assert sum(sizes) == 2 * MIB == result.stdout_dropped + 1024

    @pytest.mark.parametrize("argv", [HANG, misbehave("say bye")], ids=["running", "ending"])
    def test_an_on_output_that_raises_cancels_the_command(self, place_for, argv):
        def fail(stream, data):
            raise BrokenPipeError("mine")

        place = place_for(PLAIN.replace(output_bytes="1K"))
        with pytest.raises(BrokenPipeError, match="mine"):
            place.run(argv, on_output=fail)
        assert not survivors() and place.run(["true"]).ok

    def test_only_the_async_calls_await_on_output(self, api, place):
        heard = []

        async def hear(stream, data):
            heard.append(data)

        if isinstance(api, flavours.OnLoop):
            assert place.run(["echo", "hi"], on_output=hear).ok and heard == [b"hi\n"]
        else:
            with pytest.raises(SandboxPolicyError, match="coroutine"):
                place.run(["echo", "hi"], on_output=hear)

    def test_a_cancelled_run_is_gone_before_the_cancellation_goes_on(self, api, place):
        api.cancel(lambda: place.run(HANG), when=lambda: until(survivors))
        assert not survivors() and place.run(["true"]).ok

    def test_a_program_that_cannot_start_raises(self, place):
        with pytest.raises(FileNotFoundError, match="no-such-program"):
            place.run(["no-such-program"])
        with pytest.raises(FileNotFoundError, match="/no/such"), place.start(["true"], cwd="/no/such"):
            pass
        with pytest.raises(PermissionError):
            place.run(["/etc/passwd"])

    def test_bad_arguments_are_named(self, place):
        for argv, options, cause in [
            ([], {}, "argv is empty"),
            (["echo", 1], {}, "argv takes strings"),
            (["echo", "a\0"], {}, "NUL"),
            (["true"], {"stdin": 5}, "stdin must be"),
            (["true"], {"stdout": "log"}, "stdout must be"),
            (["true"], {"extra_env": {"A=B": ""}}, "extra_env"),
            (["true"], {"timeout": -1}, "wall_seconds"),
            (["true"], {"timeout": "soon"}, "soon"),
            (["true"], {"on_output": "print"}, "on_output must be"),
        ]:
            with pytest.raises(SandboxPolicyError, match=cause):
                place.run(argv, **options)


class TestHandles:
    def test_it_talks_both_ways_and_gives_one_result(self, api, place):
        with place.start(["cat"], stdin=PIPE) as process:
            api.send(process, b"one\n")
            assert process.stdout.readline() == b"one\n" and process.poll() is None
            assert psutil.Process(process.pid).name() == "cat"
            result = process.communicate("twö")
            assert (result.stdout.decode(), result.run_id) == ("twö", process.run_id)
            assert process.wait() == process.poll() == result and process.usage() == result.usage

    def test_a_wait_that_times_out_leaves_it_running(self, place):
        with place.start(HANG) as process:
            assert process.stdout.readline() == b"up\n"
            for wait in (process.wait, process.communicate):
                with pytest.raises(subprocess.TimeoutExpired):
                    wait(timeout=0.05)
            process.send_signal(signal.SIGUSR1)
            assert process.communicate().exit_code == -signal.SIGUSR1

    def test_a_cancelled_wait_leaves_it_running_and_the_block_ends_it(self, api, place):
        with place.start(HANG) as process:
            assert process.stdout.readline() == b"up\n"
            api.cancel(process.wait, when=lambda: pause(0.3))
            assert process.poll() is None and survivors()
        assert process.poll().outcome is Outcome.CANCELLED and not survivors()

    def test_it_is_paused_changed_and_ended(self, place):
        with place.start(HANG) as process:
            process.stdout.readline()
            process.pause()
            until(lambda: psutil.Process(process.pid).status() == psutil.STATUS_STOPPED)
            process.resume()
            process.update(wall_seconds="0.1s")
            assert process.wait(60).timed_out
            process.kill()
            with pytest.raises(ProcessLookupError):
                process.pause()

    def test_it_can_have_a_terminal(self, place):
        with place.start(sh('echo up; read word </dev/tty; echo "got $word"'), pty=True) as process:
            assert process.stdout.readline() == b"up\r\n" and process.stderr is None
            assert b"got it" in process.communicate("it\n").stdout

    def test_input_after_stdin_was_closed_raises(self, place):
        with place.start(["cat"], stdin=PIPE) as process:
            process.stdin.close()
            with pytest.raises(SandboxPolicyError, match="open stdin"):
                process.communicate(b"would be lost")
            assert process.communicate().ok

    def test_output_that_is_cut_after_the_end_leaves_the_verdict_alone(self, place_for):
        place, argv = place_for(PLAIN.replace(output_bytes=100, kill_on=("output",))), ["head", "-c1000", "/dev/zero"]
        with place.start(argv) as process:
            waited, read = process.wait(), process.communicate()
        assert waited.outcome == read.outcome == record_of(read)["outcome"] == "exited"
        assert (waited.message, waited.stdout_dropped, read.stdout_dropped) == (read.message, 0, 900)
        assert place.run(argv).outcome is Outcome.OUTPUT

    def test_events_name_their_run_and_a_callback_that_fails_does_no_harm(self, place_for, caplog):
        events = []

        def hear(event):
            events.append(event)
            raise ValueError("mine")

        place = place_for(PLAIN.replace(memory_bytes="48M"), on_event=hear)
        with place.start(misbehave("hog 200 sleep 200")) as process:
            assert process.wait().outcome is Outcome.MEMORY
        assert {(type(event), event.limit, event.run_id) for event in events} == {(LimitHit, "memory", process.run_id)}
        assert "on_event failed" in caplog.text


class TestSandboxes:
    @pytest.mark.slow_in_guest
    def test_files_and_processes_last_until_it_closes(self, api, backend):
        with api.sandbox(ISOLATED, backend=backend) as box:
            assert box.isolation == "bubblewrap"
            assert (box.unit is not None, box.cgroup is not None) == (backend == "systemd", backend != "portable")
            box.write("/tmp/note", "kept")
            first = box.run(sh("{server} &", server="hog 32 sleep 200"))
            second = box.run("cat /tmp/note; pwd")
            assert second.stdout.decode() == f"kept{box.workdir}\n" and survivors()
            assert first.sandbox == second.sandbox == box.id and first.run_id != second.run_id
            until(lambda: (box.usage().memory_peak_bytes or 0) > 32 * MIB)
            box.pause()
            box.resume()
            box.update(memory_bytes="128M")
            assert box.run(misbehave("hog 200 sleep 200")).outcome is Outcome.MEMORY and survivors()
        assert not survivors()

    def test_a_string_goes_to_bash_however_long_and_a_list_does_not(self, box):
        assert box.run("[[ -n $BASH_VERSION ]] && exit 137").outcome is Outcome.EXITED
        assert box.run("kill -9 $$").outcome is Outcome.SIGNALED
        assert box.run(["echo", "$HOME"]).stdout == b"$HOME\n"
        assert box.run(f"wc -c <<'END'\n{'x' * 300_000}\nEND").stdout == b"300001\n"
        assert box.run("").ok

    def test_read_and_write_start_at_workdir_and_make_folders(self, box):
        box.write("a/b/text", "é")
        box.write("a/bytes", data := os.urandom(3 * MIB))
        assert box.run("cat text", cwd="a/b").stdout.decode() == "é"
        assert box.read(f"{box.workdir}/a/bytes") == box.read("a/bytes", max_bytes="3M") == data
        box.write("a/bytes", b"")
        assert box.read("a/bytes") == b""

    def test_read_and_write_raise_the_usual_errors(self, api):
        with api.sandbox(ISOLATED.replace(fsize_bytes="1K"), **PORTABLE) as box:
            assert box.run("mkfifo fifo; echo four >file").ok
            for call, path, numbers in [
                (box.read, "missing", [errno.ENOENT]),
                (box.read, ".", [errno.EISDIR]),
                (box.read, "fifo", [errno.EINVAL]),
                (box.read, "/dev/zero", [errno.EINVAL]),
                (lambda path: box.read(path, max_bytes=4), "file", [errno.EFBIG]),
                (lambda path: box.write(path, bytes(1025)), "file", [errno.EFBIG]),
                (lambda path: box.write(path, ""), "fifo", [errno.EINVAL]),
                (lambda path: box.write(path, ""), "file/below", [errno.ENOTDIR]),
                (lambda path: box.write(path, ""), "/usr/new", [errno.EROFS, errno.EACCES]),
            ]:
                with pytest.raises(OSError) as raised:
                    call(path)
                assert raised.value.errno in numbers and raised.value.filename == path
            assert box.read("file") == b"four\n"

    def test_budgets_are_for_each_command_and_update_changes_later_ones(self, box):
        box.update(wall_seconds=0.1)
        nap = misbehave("sleep 0.4")
        assert box.run(nap, timeout=None).timed_out and box.run(nap, wall_seconds=None).ok
        with box.start(nap) as unbudgeted, box.start(nap, wall_seconds=0.1) as budgeted:
            assert unbudgeted.wait().ok and budgeted.wait().timed_out

    def test_the_events_of_a_run_are_heard_before_it_returns(self, api):
        events = []
        with api.sandbox(PLAIN, on_event=events.append, **PORTABLE) as box:
            result = box.run(misbehave("sleep 200"), timeout=1)
            [warning] = [event for event in events if isinstance(event, BudgetWarning)]
        assert warning.run_id == result.run_id and warning == BudgetWarning(warning.limit, warning.used, 1)

    @pytest.mark.parametrize("pty", [False, True], ids=["pipes", "terminal"])
    @pytest.mark.parametrize("how", ["read", "communicate", "wait, then read", "nothing"])
    def test_a_handles_output_ends_with_its_command_and_the_background_prints_on(self, box, how, pty):
        server = "(until [ -e go ]; do sleep 0.02; done; {flood} && {flood} >&2 && touch printed) &"
        with box.start(sh(f"trap '' HUP; {server} sleep 0.1; printf all", flood="flood 1"), pty=pty) as process:
            if how == "communicate":
                assert process.communicate().stdout.endswith(b"all")
            elif how == "read":
                assert process.stdout.read() == b"all"
            assert process.wait().ok
            assert box.run("touch go; until [ -e printed ]; do sleep 0.02; done", timeout=60).ok
            if how == "wait, then read":
                assert process.stdout.read() == b"all"

    def test_while_it_is_paused_a_command_waits_and_can_be_cancelled(self, api, box):
        box.pause()
        huge = f"touch cancelled # {'x' * MIB}"
        api.cancel(lambda: box.run(huge), when=lambda: pause(0.3))
        with ThreadPoolExecutor() as threads:
            waiting = threads.submit(box.run, "ls")
            assert pause(0.2) and not waiting.done()
            box.resume()
            assert waiting.result().ok and waiting.result().stdout == b""

    def test_many_callers_use_it_at_once(self, box):
        def use(number):
            box.write(f"file{number}", text := f"{number}\n" * 20_000)
            return box.run(f"cat file{number} -", stdin=text).stdout == box.read(f"file{number}") * 2

        with ThreadPoolExecutor(12) as threads:
            assert all(threads.map(use, range(36)))

    def test_bad_arguments_are_named_and_leave_it_usable(self, api, box):
        for call, cause in [
            (lambda: box.run("true", timeout=1, wall_seconds=1), "only one"),
            (lambda: box.run("true", timeuot=1), "timeuot"),
            (lambda: box.run("true", tmp_bytes="1M"), "tmp_bytes"),
            (lambda: box.run("true", memory_bytes="1T"), "memory_bytes"),
            (lambda: box.run("true", cwd=""), "cwd"),
            (lambda: box.run(None), "command"),
            (lambda: box.run(b"true"), "command"),
            (lambda: box.start("cat", stdin="text"), "stdin"),
            (lambda: box.read(""), "path"),
            (lambda: box.read("file", max_bytes=-1), "max_bytes"),
            (lambda: box.write("file", None), "data"),
            (lambda: box.write("file", 5), "data"),
            (lambda: box.update(nofile=10), "nofile"),
            (lambda: api.attach(None), "id"),
            (lambda: api.sandbox("workspace"), "policy"),
            (lambda: api.sandbox(idle_seconds=0), "idle_seconds"),
            (lambda: api.sandbox(on_event=1), "on_event"),
            (lambda: api.sandbox(pool=1), "pool"),
        ]:
            with pytest.raises(SandboxPolicyError, match=cause):
                call()
        assert box.run("ls").stdout == b""


class TestEndings:
    def test_after_close_every_use_says_why(self, box):
        with box.start(HANG) as process:
            process.stdout.readline()
            box.close()
            assert process.wait().outcome is Outcome.CANCELLED
        box.close()
        uses = [(box.run, "true"), (box.start, "true"), (box.read, "a"), (box.write, "a", ""), (box.usage,)]
        for use, *arguments in [*uses, (box.pause,), (box.resume,), (lambda: box.update(nproc=9),)]:
            with pytest.raises(SandboxGone, match=f"{box.id} has ended: it was closed"):
                use(*arguments)
        assert issubclass(SandboxGone, SandboxNotAvailable)

    def test_a_run_that_is_under_way_gets_its_result(self, box):
        with ThreadPoolExecutor() as threads:
            running = threads.submit(box.run, HANG)
            until(survivors)
            closings = [threads.submit(box.close) for _ in range(3)]
            assert running.result().outcome is Outcome.CANCELLED and "sandbox" in running.result().message
            assert [closing.result() for closing in closings] == [None] * 3

    def test_a_command_keeps_it_from_idling_and_a_background_process_does_not(self, api):
        with api.sandbox(PLAIN, idle_seconds="1.5s", **PORTABLE) as box:
            assert box.run(sh("{server} & sleep 2", server="sleep 200")).ok and survivors()
            until(lambda: not is_listed(box))
            with pytest.raises(SandboxGone, match=r"idle for 1\.5 s"):
                box.run("true")
            assert not survivors()

    def test_an_operators_kill_is_named(self, box):
        callers.words([*callers.GOVERNOR, "kill", box.id])
        with pytest.raises(SandboxGone, match="stopped by"):
            box.read("file")

    def test_leaving_an_attached_block_lets_go_and_its_close_ends_it(self, api, box):
        with api.attach(box.id) as guest:
            assert (guest.id, guest.workdir, guest.isolation) == (box.id, box.workdir, box.isolation)
            guest.write("note", "shared")
        assert box.read("note") == b"shared"
        api.attach(box.id).close()
        for use in (box.usage, guest.usage, lambda: api.attach(box.id), lambda: api.attach("nonsense")):
            with pytest.raises(SandboxGone, match="has ended"):
                use()

    def test_another_process_attaches_and_hears_of_its_makers_death(self, api, spawn):
        code = """
            from governor import Sandbox
            box = Sandbox()
            box.write("note", "hi")
            print(box.id, flush=True)
            input()
        """
        maker = spawn(callers.script(code), "portable")
        with api.attach(maker.stdout.readline().strip()) as box, box.start("cat note; echo; sleep 200") as process:
            assert process.stdout.readline() == b"hi\n"
            box.usage()
            maker.kill()
            assert process.wait().outcome is Outcome.CANCELLED
            with pytest.raises(SandboxGone, match="the process that made it has ended"):
                box.run("true")

    def test_a_pool_admits_it_once_and_has_its_place_back_when_it_idles_out(self, api, name):
        pool = Pool(name, max_running=1)
        with api.sandbox(PLAIN, pool=pool, idle_seconds=1.5, **PORTABLE) as box, ThreadPoolExecutor() as threads:
            with box.start(HANG):
                next_in_line = threads.submit(api.run, ["true"], PLAIN, pool=pool, **PORTABLE)
                until(lambda: waiters_for(name))
                assert box.run("true").ok and not next_in_line.done()
            assert next_in_line.result(60).ok and not is_listed(box)

    def test_an_opening_that_is_cancelled_in_the_queue_leaves_it(self, api, name):
        def waiters():
            return waiters_for(name)

        options = {"pool": Pool(name, max_running=1), **PORTABLE}
        with api.sandbox(PLAIN, **options):
            api.cancel(lambda: api.sandbox(PLAIN, **options), when=lambda: until(waiters))
        api.sandbox(PLAIN, **options).close()


FORKS = {
    "sync": """
        from governor import Sandbox
        with Sandbox() as box:
            box.run("true")
            if is_fork := os.fork() == 0:
                box.write("note", box.run("echo fork").stdout)
            else:
                os.wait()
                print(box.run("cat note").stdout.decode())
    """,
    "async": """
        import asyncio
        from governor import AsyncSandbox
        async def in_fork():
            async with box:
                await box.write("note", (await box.run("echo fork")).stdout)
        box = asyncio.run(AsyncSandbox().open())
        asyncio.run(box.run("true"))
        if os.fork() == 0:
            asyncio.run(in_fork())
        else:
            os.wait()
            print(asyncio.run(box.run("cat note")).stdout.decode())
    """,
}


@pytest.mark.parametrize("flavour", FORKS)
def test_a_fork_can_use_a_sandbox_and_neither_its_block_nor_its_exit_ends_it(flavour):
    assert callers.words(callers.script(FORKS[flavour]), "portable") == ["fork"]


def test_the_two_sandboxes_have_the_same_members():
    def members(kind):
        return {name for name in dir(kind) if not name.startswith("_")}

    assert members(AsyncSandbox) == members(Sandbox) | {"open"}


def test_an_async_sandbox_says_that_it_must_be_opened_and_opens_once():
    with contextlib.closing(flavours.OnLoop()) as api:
        box = api.wrapped(AsyncSandbox(PLAIN, **PORTABLE))
        for use, *arguments in [(box.run, "ls"), (box.start, "ls"), (box.read, "a"), (box.write, "a", "")]:
            with pytest.raises(SandboxPolicyError, match="not open"):
                use(*arguments)
        with box, pytest.raises(SandboxPolicyError, match="opens once"):
            box.open()


def is_listed(box):
    return any(entry["run_id"] == box.id for entry in json_of("ps"))


def pause(time_s):
    """For where nothing shows that a call has begun to wait. If it has yet to, the test only proves less."""
    time.sleep(time_s)
    return True
